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

from gradtrace_cli.cli.main import run

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONSOLE = re.compile(r"(?ms)^```console\n(.*?)^```")
EXAMPLE = re.compile(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)")
NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(?:e-?\d+)?")


def printed_by(command):
    program, *words = shlex.split(command)
    out, err, piped = io.StringIO(), io.StringIO(), ""
    if program == "printf":
        piped, _, program, *words = words
    stdin = mock.patch("sys.stdin", io.StringIO(piped.replace("\\n", "\n")))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), stdin:
        if program == "python":
            runpy.run_path(words[0], run_name="__main__")
        else:
            assert run(words) in (0, 1), err.getvalue()
    return out.getvalue()


def words_and_numbers(text):
    """Bars and rules follow from the numbers, and notes go to standard error."""
    text = re.sub(r"(?m)^note: .*$|[─█▒▏▎▍▌▋▊▉▁▂▃▄▅▆▇]", "", text)
    return NUMBER.sub("0", text).split(), [float(number.replace(",", "")) for number in NUMBER.findall(text)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CONSOLE.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_commands_print_what_the_page_shows(page):
    shutil.copytree(ROOT / "sample_models", "sample_models")
    for command, shown in EXAMPLE.findall("".join(CONSOLE.findall(page.read_text("utf-8")))):
        (words, numbers), (expected_words, expected_numbers) = map(words_and_numbers, (printed_by(command), shown))
        assert words == expected_words, command
        # Another processor may round the last digit the other way.
        assert numbers == pytest.approx(expected_numbers, rel=0.01, abs=0.101), command


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_python_examples_run_and_their_assertions_hold(page, write):
    source = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")))
    runpy.run_path(str(write(source, "example.py")))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def refresh(page):
    def refreshed(block):
        examples = (f"$ {command}\n{printed_by(command)}" for command, _ in EXAMPLE.findall(block[1]))
        return f"```console\n{''.join(examples)}```"

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(ROOT / "sample_models", "sample_models")
        page.write_text(CONSOLE.sub(refreshed, page.read_text("utf-8")), "utf-8")
        os.chdir(ROOT)


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]]:
        refresh(path)
