"""Runs the examples in the README and the docs. `python tests/test_docs.py PAGE...` refreshes their output."""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from in_process import run

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?ms)^```(console|diff)\n(.*?)^```")
EXAMPLE = re.compile(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)")
# A command that is shown without its output: on a line of a block, or in backticks if it names a script.
_START = r"(?:gradtrace [a-z]+|torchrun|python sample_models\S+) "
RECIPE = re.compile(rf"(?ms)^```(?:sh)?\n(.*?)^```|^```\w+\n.*?^```|`({_START}[^`\n]*\.py\b[^`\n]*)`")
# These start processes, or need a repository or a download, so only installed_manual.py runs them.
ONLY_WHEN_INSTALLED = re.compile(r"torchrun|--[ab]-ranks|--rev|gpt2")
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md" and page.parent.name != "dev"]
LINK = re.compile(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)')
NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(?:e-?\d+)?")


def pages_with(pattern):
    return [
        pytest.param(page, id=page.relative_to(ROOT).as_posix())
        for page in PAGES
        if re.search(pattern, page.read_text("utf-8"))
    ]


def printed_by(command, shown=""):
    program, *words = shlex.split(command)
    out, err, piped = io.StringIO(), io.StringIO(), ""
    if program == "printf":
        piped, _, program, *words = words
    stdin = mock.patch("sys.stdin", io.StringIO(piped.replace("\\n", "\n")))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), stdin:
        if program == "python":
            with mock.patch("sys.argv", words):
                runpy.run_path(words[0], run_name="__main__")
        else:
            assert run(words) in (0, 1), err.getvalue()
    return cut_like(shown, out.getvalue())


def cut_like(shown, printed):
    """Cut short as the page cuts it, with a last line of three dots."""
    if shown.endswith("\n...\n"):
        return "".join(printed.splitlines(keepends=True)[: shown.count("\n") - 1]) + "...\n"
    return printed


def make_edit(diff):
    """A block of three lines: the file, a line of it, and what that becomes."""
    header, old, new = diff.splitlines()
    path = Path(header.removeprefix("--- "))
    source = path.read_text("utf-8")
    assert source.count(old[1:]) == 1, old
    path.write_text(source.replace(old[1:], new[1:]), "utf-8")


def examples_in(page):
    """Each command with its output, once the edits above it are made."""
    for kind, block in BLOCK.findall(page.read_text("utf-8")):
        if kind == "diff":
            make_edit(block)
        else:
            yield from EXAMPLE.findall(block)


def recipes_in(page):
    """Without the lines that install or test the project itself, and the one that gives the syntax."""
    for block, inline in RECIPE.findall(page.read_text("utf-8")):
        for line in filter(None, (block or inline).splitlines()):
            if not line.startswith(("pip ", "make ", "gradtrace COMMAND ")):
                yield re.sub(" +#.*", "", line)


def python_in(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")))


def words_and_numbers(text):
    """Bars and rules follow from the numbers, and notes go to standard error."""
    text = re.sub(r"(?m)^note: .*$|[─█▒▏▎▍▌▋▊▉▁▂▃▄▅▆▇]", "", text)
    return NUMBER.sub("0", text).split(), [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def assert_as_shown(printed, shown, command):
    (words, numbers), (expected_words, expected_numbers) = words_and_numbers(printed), words_and_numbers(shown)
    assert words == expected_words, command
    # Another processor may round the last digit the other way.
    assert numbers == pytest.approx(expected_numbers, rel=0.01, abs=0.101), command


@pytest.mark.parametrize("page", pages_with(BLOCK))
@pytest.mark.slow
def test_commands_print_what_the_page_shows(page):
    shutil.copytree(ROOT / "sample_models", "sample_models")
    for command, shown in examples_in(page):
        assert_as_shown(printed_by(command, shown), shown, command)


@pytest.mark.parametrize("page", pages_with("```python"))
def test_python_examples_run_and_their_assertions_hold(page, write):
    runpy.run_path(str(write(python_in(page), "example.py")))


@pytest.mark.parametrize("page", [page for page in MANUAL if any(recipes_in(page))], ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_that_are_shown_without_their_output_run(page):
    shutil.copytree(ROOT / "sample_models", "sample_models")
    for command in recipes_in(page):
        if not ONLY_WHEN_INSTALLED.search(command):
            printed_by(command)


@pytest.mark.parametrize("page", pages_with(LINK))
def test_links_lead_somewhere(page):
    for file, anchor in LINK.findall(page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], file


def test_pages_that_the_source_names_exist():
    folders = ["gradtrace_cli", "sample_models", "benchmarks", "corpus", "tests"]
    sources = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in sources for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def refresh(page):
    def refreshed(block):
        if block[1] == "diff":
            make_edit(block[2])
            return block[0]
        examples = (f"$ {command}\n{printed_by(command, shown)}" for command, shown in EXAMPLE.findall(block[2]))
        return f"```console\n{''.join(examples)}```"

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(ROOT / "sample_models", "sample_models")
        page.write_text(BLOCK.sub(refreshed, page.read_text("utf-8")), "utf-8")
        os.chdir(ROOT)
        torch.set_default_dtype(torch.float32)


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]]:
        refresh(path)
