"""Every command that gradtrace suggests is run as it was printed."""

import re
import shlex

import pytest

SUGGESTED = re.compile(r"`(gradtrace [^`]*)`|^  (gradtrace .*)$", re.MULTILINE)
SCRIPT = """
    import sys
    import torch
    assert sys.argv[1:] == ["two words"]
    batch = {"x y": torch.ones(2, requires_grad=True)}
    dead, tiny = (torch.ones(2, requires_grad=True) for _ in range(2))
    for step in range(12):
        h = batch["x y"] + 0 * dead + 1e-12 * tiny
        for _ in range(8):
            h = h + h * 1.0
        out = h.sum() * (step + 1)
        (2 * out).backward()
"""


def suggestions_in(result):
    return [shlex.split(quoted or alone)[1:] for quoted, alone in SUGGESTED.findall(result.out + result.err)]


@pytest.mark.parametrize(
    "command",
    [
        """paths --from 'batch["x y"]' --step 2 --to out""",
        """ancestry --from 'batch["x y"]' --from 'h#2' --seed 3 --eval""",
        "ancestry --from dead --step 12",
        "flow --from dead --step 2",
        "grads --of qqqqq",
        "leaves --to qqqqq#2",
        "leaves --edit 'qqqqq via out: zero'",
        "why --of tiny",
    ],
)
def test_suggestions_run_as_printed(command, write, gradtrace, monkeypatch):
    write(SCRIPT, "my train.py")
    suggested = suggestions_in(gradtrace(f"{command} 'my train.py' -- 'two words'"))
    assert suggested
    monkeypatch.setenv("GRADTRACE_TARGET", "another.py")
    for words in suggested:
        result = gradtrace(*words)
        assert result.code in (0, 1) and result.out, (words, result.err)


def test_a_suggestion_is_about_the_same_call_and_root(write, gradtrace):
    write(SCRIPT)
    first = gradtrace("""paths train.py --from 'batch["x y"]' --step 3 --to out -- 'two words'""")
    command, *rest = suggestions_in(first)[0]
    assert gradtrace(command, "--json", *rest).json["total"]["values"] == [3 * 256] * 2


@pytest.mark.parametrize(("asked", "factor"), [("", 2), ("--step 2", 2), ("--step=3", 3)])
def test_a_saved_trace_gives_the_command_for_a_live_run(asked, factor, write, gradtrace):
    write(SCRIPT)
    gradtrace("record train.py --step 2 --to out -o run.gtrace -- 'two words'")
    refusal = gradtrace(f"""paths run.gtrace --from 'batch["x y"]' --json {asked}""")
    (words,) = suggestions_in(refusal)
    assert refusal.code == 2 and sum(word.startswith("--step") for word in words) == 1
    assert gradtrace(*words).json["total"]["values"] == [factor * 256] * 2


def test_help_lists_each_command_under_a_question(gradtrace):
    listed = gradtrace("--help").out.partition("Show this message and exit.")[2]
    groups = {block.splitlines()[0]: re.findall(r"(?m)^  (\w+) ", block) for block in listed.strip().split("\n\n")}
    assert all(title.endswith("?") for title in groups) and "..." not in listed
    assert groups["Why does my model not learn?"][:2] == ["check", "why"]


def test_a_choice_is_taken_in_any_letter_case(sample, gradtrace):
    sample("branches.py")
    for command in (
        "paths branches.py --from x --by {edge} --reduce {sum} --device {cpu} --edit 'x {via} b1: {scale} 2' --json",
        "leaves branches.py --sort {rms} --json",
        "check branches.py --ignore {cut} --json",
    ):
        upper = re.sub(r"\{(\w+)\}", lambda word: word[1].upper(), command)
        answers = [gradtrace(text).json for text in (upper, re.sub("[{}]", "", command))]
        assert str(answers[0]).lower() == str(answers[1]).lower()
