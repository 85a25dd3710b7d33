"""What gradtrace's own outputs may replace, and what they never lose."""

import io
import os
import stat
from array import array
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from training import training

import gradtrace_cli as gt
from gradtrace_cli.model.formats.history_file import load_history
from gradtrace_cli.model.history import History, Parameter, Step, Track
from gradtrace_cli.monitoring.outlets import HistoryFile


@pytest.fixture(autouse=True)
def script(write):
    write(training())


def steps_in(name):
    return load_history(Path(name)).summary.steps


def test_save_replaces_its_own_gradients_and_weights_only_by_force(gradtrace_forked):
    save_file({"weight": torch.full((1, 8), 7.0)}, "model.safetensors")
    refused = gradtrace_forked("leaves train.py --save model.safetensors")
    assert (refused.code, "--force" in refused.err, load_file("model.safetensors")["weight"][0, 0]) == (2, True, 7)
    assert gradtrace_forked("leaves train.py --save model.safetensors --force").code == 0
    assert gradtrace_forked("grads train.py --of bias --save model.safetensors").code == 0
    assert list(load_file("model.safetensors")) == ["bias"]


def test_weights_that_appear_during_the_run_are_not_replaced(write, gradtrace):
    write(training("torch.save(model.state_dict(), 'new.safetensors')"))
    assert gradtrace("leaves train.py --write --save new.safetensors").code == 2
    assert list(torch.load(Path("new.safetensors").rename("new.pt"))) == ["weight", "bias"]


def test_record_replaces_only_a_trace_and_keeps_a_history_even_by_force(gradtrace):
    Path("other.gtrace").write_text("something else")
    gradtrace("watch train.py -o run.gtrace")
    for name in ("other.gtrace", "run.gtrace"):
        before = Path(name).read_bytes()
        assert (gradtrace(f"record train.py -o {name}").code, Path(name).read_bytes()) == (2, before)
        assert gradtrace(f"record train.py -o {name} --force").code == 0
        assert gradtrace(f"record train.py -o {name}").code == 0
    assert (sorted(os.listdir()), steps_in("run.1.gtrace")) == (
        ["other.gtrace", "run.1.gtrace", "run.gtrace", "train.py"],
        30,
    )


def test_each_earlier_history_is_kept_under_another_name(gradtrace):
    results = [gradtrace(f"watch train.py -o run.gtrace --steps {steps}") for steps in (3, 4, 5)]
    assert [steps_in(f"run{number}.gtrace") for number in (".1", ".2", "")] == [3, 4, 5]
    assert "The earlier run.gtrace is kept as run.2.gtrace." in results[-1].err


def test_two_runs_at_once_with_one_name_both_keep_their_history():
    def run():
        history, file = (
            History([Track("SGD", (Parameter("w", 0, True, False),))]),
            HistoryFile(Path("run.gtrace"), print),
        )
        while True:
            history.summary.steps += 1
            step = Step(history.summary.steps, 0, 1, 1.0, [], 1.0, None, None, array("d", [1.0]), None, None)
            history.steps.append(step)
            file.write(history, History(steps=[step], summary=history.summary))
            yield lambda: file.close(history, History(summary=history.summary))

    first, second = run(), run()
    for close in [next(one) for one in (first, second, first, second, first)][-2:]:
        close()
    assert {name: steps_in(name) for name in os.listdir() if name != "train.py"} == {"run.1.gtrace": 3, "run.gtrace": 2}


@pytest.mark.parametrize(
    "command",
    [
        "render train.py -o out.svg",
        "record train.py -o out.gtrace",
        "watch train.py -o out.gtrace",
        "leaves train.py --save out.st",
    ],
)
def test_a_replaced_file_keeps_its_permissions(command, gradtrace_forked):
    path = Path(command.split()[-1])
    assert gradtrace_forked(command).code == 0
    assert path.stat().st_mode == Path("train.py").stat().st_mode
    path.chmod(0o640)
    assert gradtrace_forked(command).code == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_the_shell_writes_an_answer_only_over_text(gradtrace, monkeypatch):
    torch.save(torch.ones(1), "best.pt")
    Path("notes.txt").write_text("earlier")
    monkeypatch.setattr("sys.stdin", io.StringIO("leaves > best.pt\nleaves > notes.txt\n"))
    assert "best.pt exists, and does not hold text" in gradtrace("shell train.py").err
    assert (torch.load("best.pt"), "2 leaves" in Path("notes.txt").read_text()) == (1, True)


def test_a_picture_replaces_what_is_there(gradtrace_forked):
    Path("graph.svg").write_text("something else")
    assert gradtrace_forked("render train.py -o graph.svg").code == 0
    assert "<svg" in Path("graph.svg").read_text()


def test_the_api_follows_the_same_rules():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gt.watch(model, optimizer) as run:
        for _ in range(2):
            model(torch.ones(2)).backward()
            optimizer.step()
            run.save("run.gtrace")
    with gt.trace(model) as trace:
        model(torch.ones(2)).backward()
    with pytest.raises(gt.GradtraceError, match="force=True"):
        trace.save("run.gtrace")
    trace.save("run.gtrace", force=True)
    assert (sorted(os.listdir()), steps_in("run.1.gtrace")) == (["run.1.gtrace", "run.gtrace", "train.py"], 2)
