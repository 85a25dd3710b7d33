"""Silencing by comment and by pyproject.toml, and the formats for editors and for GitHub."""

import io
import runpy
from pathlib import Path

import pytest

SCRIPT = """
import torch
first, second, spare = (torch.nn.Linear(2, 2) for _ in range(3))
def step():
    h = first(torch.ones(3, 2)).detach(){comment}
    return second(h).square().sum()
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01)
"""
TRAINS = "for _ in range(3):\n    optimizer.zero_grad()\n    step().backward()\n    optimizer.step()\n"
ASSERTS = "import gradtrace_cli as gt\ngt.assert_gradients_ok(step, first, second, optimizer)\n"


@pytest.fixture
def faulty(write):
    return lambda comment="", name="train.py", end=TRAINS: write(SCRIPT.format(comment=comment) + end, name)


@pytest.mark.parametrize(
    "comment",
    [
        "  # gradtrace: ignore[cut]",
        "  #gradtrace:ignore[ zero , CUT ]",
        "  # noqa  # GradTrace: Ignore [future-leak, cut]  since it is meant",
        "  # gradtrace: ignore",
        "  # gradtrace: ignore[zero]  # gradtrace: ignore[cut]",
    ],
)
def test_a_comment_silences_its_line(gradtrace, faulty, comment):
    faulty(comment)
    result = gradtrace("check train.py --json")
    assert (result.code, result.json["findings"], result.json["silenced"]) == (0, [], 1)
    assert "1 silenced" in gradtrace("check train.py").out


def test_a_comment_silences_no_other_kind_and_no_other_line(gradtrace, faulty):
    faulty("  # gradtrace: ignore[zero]", end="# gradtrace: ignore[cut]\n" + TRAINS)
    result = gradtrace("check train.py --json")
    assert (result.code, result.json["silenced"]) == (1, 0)


def test_a_comment_is_still_there_in_a_saved_trace(gradtrace, faulty):
    faulty("  # gradtrace: ignore[cut]", end=TRAINS)
    assert gradtrace("record train.py -o run.gtrace").code == 0
    assert gradtrace("check run.gtrace --json").json["findings"] == []


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ('[tool.gradtrace]\nignore = ["cut", "spike"]', []),
        ('\ufeff[tool.gradtrace]\r\nignore = "Cut"\r\n', []),
        ('[tool.gradtrace]\nignore = ["cut:first.bias"]', [["first.weight"]]),
        ('[tool.ruff]\nignore = ["cut"]', [["first.weight", "first.bias"]]),
    ],
)
def test_the_nearest_table_above_the_script_counts(gradtrace, faulty, write, settings, left):
    faulty(name="project/code/train.py")
    write("[project]\nname = 'code'", "project/code/pyproject.toml")
    Path("project/pyproject.toml").write_bytes(settings.encode())
    found = gradtrace("check project/code/train.py --json").json["findings"]
    assert [finding["tensors"] for finding in found] == left


@pytest.mark.parametrize(
    ("settings", "comment", "said"),
    [
        ('[tool.gradtrace]\nignore = ["unussed"]', "", "no kind 'unussed'. Did you mean unused?"),
        ('[tool.gradtrace]\nignores = ["cut"]', "", "no key 'ignores'. Did you mean ignore?"),
        ("[tool.gradtrace]\nignore = 3", "", "takes a list"),
        ("[tool.gradtrace\n", "", "Cannot read"),
        ("", "  # gradtrace: ignore[cutt]", "train.py:4: there is no kind 'cutt'. Did you mean cut?"),
        ("", "  # gradtrace: ignore(zero)", "train.py:4: the kinds go in square brackets"),
    ],
)
def test_a_slip_is_an_error_before_the_script_runs(gradtrace, faulty, write, settings, comment, said):
    faulty(comment, end="print('it ran')\n" + TRAINS)
    write(settings, "pyproject.toml")
    result = gradtrace("check train.py")
    assert result.code == 2 and said in " ".join(result.err.split()) and "it ran" not in result.err


def test_the_assertion_keeps_both_conventions(faulty, write):
    with pytest.raises(AssertionError, match="cut"):
        runpy.run_path(str(faulty(name="tests/plain.py", end=ASSERTS)))
    runpy.run_path(str(faulty("  # gradtrace: ignore[cut]", "tests/commented.py", ASSERTS)))
    write('[tool.gradtrace]\nignore = ["cut"]', "tests/pyproject.toml")
    runpy.run_path("tests/plain.py")


def test_concise_is_one_line_for_each_finding(gradtrace, faulty):
    faulty()
    result = gradtrace("check train.py --format concise")
    first, summary = result.out.splitlines()
    said = ".detach() takes this tensor out of the autograd graph, so no gradient flows back through it."
    assert first == f"train.py:4: error[cut] {said}"
    assert (result.code, summary) == (1, "1 finding in 3 backward calls and 3 optimizer steps.")
    assert gradtrace("check train.py --format CONCISE --ignore cut").out.endswith("steps, 1 silenced.\n")


def test_github_annotations_keep_the_users_text_as_text(gradtrace, faulty, folder, monkeypatch):
    faulty(name="a,b::c 100%\n::stop-commands::x/train.py")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(folder.parent))
    result = gradtrace("check", "a,b::c 100%\n::stop-commands::x/train.py", "--format", "github")
    annotation, _ = result.out.splitlines()
    file = "work/a%2Cb%3A%3Ac 100%25%0A%3A%3Astop-commands%3A%3Ax/train.py"
    assert annotation.startswith(f"::error file={file},line=4,title=gradtrace (cut)::.detach() takes")
    assert "%0AFix: " in annotation


def test_one_format_at_a_time(gradtrace, faulty):
    faulty()
    result = gradtrace("check train.py --format concise --csv")
    assert result.code == 2 and "cannot be combined" in result.err


def test_watch_keeps_the_projects_list(gradtrace, write):
    write(SCRIPT.format(comment="") + TRAINS.replace("step().backward()", "(step() / 0).backward()"))
    assert gradtrace("watch train.py --json").code == 1
    write('[tool.gradtrace]\nignore = ["nonfinite", "cut"]', "pyproject.toml")
    result = gradtrace("watch train.py --json")
    assert (result.code, [alert["kind"] for alert in result.json["ignored"]]) == (0, ["nonfinite"])


SILENCERS = [("  # gradtrace: ignore[cut]", ""), ("", '[tool.gradtrace]\nignore = ["cut"]')]


@pytest.mark.parametrize(("comment", "settings"), SILENCERS)
@pytest.mark.slow
def test_every_command_that_shows_findings_obeys(gradtrace, render, faulty, write, monkeypatch, comment, settings):
    faulty(end=TRAINS)
    assert "the gradient stops here" in render("train.py").text
    faulty(comment)
    write(settings, "pyproject.toml")
    assert gradtrace("record train.py -o run.gtrace").out.endswith("0 findings, 1 silenced.\n")
    for target in ("train.py", "run.gtrace"):
        seen = render(target)
        assert "1 silenced" in seen.text and "1 silenced finding" in seen.notes
        assert "the gradient stops here" not in seen.text
        result = gradtrace(f"why {target} --of first.weight --json")
        assert (result.code, result.json["silenced"]) == (0, 1)
    monkeypatch.setattr("sys.stdin", io.StringIO("check\nwhy --of first.weight\nrender\n"))
    assert gradtrace("shell train.py").out.count("1 silenced") == 3


@pytest.mark.parametrize(("comment", "settings"), SILENCERS)
def test_a_trace_obeys_in_each_of_its_answers(faulty, write, comment, settings):
    write(settings, "pyproject.toml")
    end = "import gradtrace_cli as gt\nwith gt.trace(first, second, optimizer) as t:\n    step().backward()\n"
    trace = runpy.run_path(str(faulty(comment, end=end)))["t"]
    assert trace.findings == []
    for report in (trace.check(), trace.why("first.weight")):
        assert (report.findings, report.to_dict()["silenced"]) == ([], 1)
    drawn = trace.render().dot()
    assert "1 silenced" in drawn and "the gradient stops here" not in drawn


def test_a_note_can_be_silenced_too(gradtrace, faulty):
    faulty(end="first.requires_grad_(False)\n" + TRAINS)
    assert "note[frozen]" in gradtrace("check train.py --format concise").out
    out = gradtrace("check train.py --format concise --ignore frozen").out
    assert "note[frozen]" not in out and "1 silenced" in out


def test_a_picture_of_a_history_keeps_the_projects_list(gradtrace, write):
    write(SCRIPT.format(comment="") + TRAINS.replace("step().backward()", "(step() / 0).backward()"))
    assert gradtrace("watch train.py -o run.gtrace").code == 1
    write('[tool.gradtrace]\nignore = ["nonfinite"]', "pyproject.toml")
    assert gradtrace("render run.gtrace -o run.html").code == 0
    assert "(1 ignored)" in Path("run.html").read_text("utf-8")
