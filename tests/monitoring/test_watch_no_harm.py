"""Under `watch`, nothing is lost and the training always goes on."""

import errno
import gc
import math
import os
import signal
import subprocess
import sys
import time
import weakref
from array import array
from pathlib import Path

import pexpect
import pyte
import pytest
import torch

import gradtrace_cli as gt
from gradtrace_cli.model.formats.history_file import load_history
from gradtrace_cli.model.history import Alert, History, Parameter, Step, Track
from gradtrace_cli.model.thinning import MOST_STEPS, NEAR_AN_ALERT, RECENT_STEPS, thin
from gradtrace_cli.monitoring import outlets, recorder
from gradtrace_cli.monitoring.meter import OptimizerMeter

SCRIPT = """
import os, pathlib, sys, time, torch
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1, 31):
    optimizer.zero_grad()
    (model(torch.randn(8, 3)) - 5).square().mean().backward()
    optimizer.step()
    if step == 20:
        EVENT
pathlib.Path("finished").touch()
"""


@pytest.mark.parametrize(
    ("event", "code", "ending"),
    [
        ("1 / 0", 3, "crashed"),
        ("sys.exit(4)", 4, "crashed"),
        ("sys.exit()", 0, "finished"),
        ("os._exit(0)", 0, "finished"),
    ],
)
def test_however_the_script_ends_there_is_a_report_and_a_file(event, code, ending, write, gradtrace):
    write(SCRIPT.replace("EVENT", event))
    result = gradtrace("watch train.py -o run.gtrace --json")
    assert (result.code, result.json["steps"], result.json["ending"]) == (code, 20, ending)
    assert gradtrace("watch run.gtrace --json").json["history"] == result.json["history"]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_a_signal_leaves_a_file_that_opens(name, write, gradtrace):
    write(SCRIPT.replace("EVENT", "time.sleep(600)"))
    command = [sys.executable, "-m", "gradtrace_cli", "watch", "train.py", "-o", "run.gtrace"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            # The steps reach the file while the script is stuck.
            while not Path("run.gtrace").exists() or load_history(Path("run.gtrace")).summary.steps < 20:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            process.send_signal(getattr(signal, name))
            out, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    kept = gradtrace("watch run.gtrace --json")
    assert kept.json["history"]["step"] == list(range(1, 21))
    assert ("The script was interrupted" in out) == (name == "SIGINT")
    assert ("it was killed" in kept.err) == (name != "SIGINT")
    assert process.returncode == (130 if name == "SIGINT" else -getattr(signal, name))


def test_a_full_disk_stops_the_writing_and_not_the_training(write, gradtrace, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(outlets, "save_history", full)
    monkeypatch.setattr(recorder, "_SECONDS_BETWEEN_WRITES", 0.01)
    write(SCRIPT.replace("EVENT", "time.sleep(0.2)"))
    result = gradtrace("watch train.py -o run.gtrace --json")
    assert (result.code, result.json["steps"]) == (2, 30)
    assert "No space left on device" in result.err
    assert Path("finished").exists()


def test_a_fault_of_ours_stops_the_watching_and_not_the_training(write, gradtrace, monkeypatch):
    read, calls = OptimizerMeter.read, iter(range(9))
    monkeypatch.setattr(OptimizerMeter, "read", lambda *args, **kwargs: (next(calls), read(*args, **kwargs))[1])
    write(SCRIPT.replace("EVENT", "pass"))
    result = gradtrace("watch train.py --json")
    assert (result.code, result.json["steps"]) == (2, 9)
    assert "Watching stopped after step 9, and the training went on" in result.err
    assert Path("finished").exists()


def test_a_step_that_raises_does_not_hide_the_later_ones(write, gradtrace):
    write(SCRIPT.replace("EVENT", "try: optimizer.step(lambda: 1 / 0)\n        except ZeroDivisionError: pass"))
    assert gradtrace("watch train.py --json").json["steps"] == 30


def test_an_earlier_file_stays_if_there_is_nothing_to_put_in_it(write, gradtrace):
    write("1 / 0")
    Path("run.gtrace").write_text("earlier")
    assert gradtrace("watch train.py -o run.gtrace").code == 3
    assert Path("run.gtrace").read_text() == "earlier"


def test_nothing_of_the_program_is_kept_alive():
    def train():
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        batch = torch.ones(2, 3)
        seen = weakref.ref(batch)
        model(batch).sum().backward()
        optimizer.step()
        del batch
        assert seen() is None
        return weakref.ref(model.weight)

    with gt.watch() as run:
        weight = train()
        gc.collect()
        assert weight() is None
    assert run.steps == 1


@pytest.mark.slow
def test_a_million_steps_are_thinned_to_the_extremes_and_those_near_an_alert():
    history, norms = History([Track("SGD", (Parameter("w", 0, True, False),))]), array("d", [1.0])
    history.summary.alerts = [Alert("spike", 5000, 5000, [], "", "")]
    odd, most = {123_457: 9.0, 654_321: -9.0, 777_777: math.nan}, 0
    for n in range(1, 1_000_001):
        history.steps.append(Step(n, 0, n, odd.get(n, math.sin(n)), [], 1.0, None, None, norms, None, None))
        if len(history.steps) > MOST_STEPS:
            thin(history)
            most = max(most, len(history.steps))
    kept = {step.number for step in history.steps}
    assert most < 0.6 * MOST_STEPS
    assert kept >= {1, *odd, *range(5000 - NEAR_AN_ALERT, 5001 + NEAR_AN_ALERT)}
    assert kept >= set(range(1_000_001 - RECENT_STEPS, 1_000_001))


@pytest.mark.slow
def test_a_long_run_keeps_a_small_file_and_says_so(write, gradtrace):
    write(SCRIPT.replace("EVENT", "pass").replace("31", str(MOST_STEPS + 10)))
    result = gradtrace("watch train.py -o run.gtrace --json")
    assert result.json["steps"] == MOST_STEPS + 9
    assert len(load_history(Path("run.gtrace")).steps) == len(result.json["history"]["step"]) < MOST_STEPS
    assert f"of {MOST_STEPS + 9:,} steps are kept" in result.err


def test_the_growing_file_is_rewritten_before_it_is_large():
    history, norms = History([Track("SGD", (Parameter("w", 0, True, False),))]), array("d", [1.0])
    file, sizes = outlets.HistoryFile(Path("run.gtrace"), print), []
    for start in range(1, 60_000, 1000):
        steps = [Step(n, 0, n, 1.0, [], 1.0, None, None, norms, None, None) for n in range(start, start + 1000)]
        history.steps += steps
        history.summary.steps = steps[-1].number
        thin(history)
        file.write(history, History(steps=steps, summary=history.summary))
        sizes.append(os.path.getsize("run.gtrace"))
    assert max(sizes[30:]) < 1.2 * max(sizes[:10])
    assert load_history(Path("run.gtrace")).steps[-1].number == 60_000


TALKING = """
for line in range(12):
    print(f"epoch {line}")
print("a bar at 50%", end="", flush=True)
while not pathlib.Path("go on").exists():
    time.sleep(0.02)
print()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_the_live_line_stays_below_the_scripts_output_and_is_taken_away(write, monkeypatch):
    write(SCRIPT.replace("EVENT", f"exec({TALKING!r})"))
    monkeypatch.setenv("TERM", "xterm")
    screen = pyte.Screen(80, 8)
    emulator, command = pyte.ByteStream(screen), ["-m", "gradtrace_cli", "watch", "train.py"]
    with pexpect.spawn(sys.executable, command, dimensions=(8, 80), timeout=120) as terminal:
        while "step 20" not in screen.display[-1] or "50%" not in screen.display[-2]:
            emulator.feed(terminal.read_nonblocking(4096))
        assert [line.rstrip() for line in screen.display[:-1]] == [
            *map("epoch {}".format, range(6, 12)),
            "a bar at 50%",
        ]
        Path("go on").touch()
        emulator.feed(terminal.read())
    assert screen.margins in (None, (0, 7))
    assert not any("gradtrace  step" in line for line in screen.display)


@pytest.mark.slow
def test_spawned_ranks_are_watched_together(write, gradtrace_process):
    write("""
        import os, torch
        from torch import distributed, nn

        def train(rank, store):
            distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(5):
                optimizer.zero_grad()
                (0 * model(torch.ones(1, 1)).sum() + 2 * rank).backward()
                optimizer.step()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, args=(os.path.abspath("store"),), nprocs=2)
            open("after", "w")
    """)
    result = gradtrace_process("watch train.py --json")
    assert (result.code, result.json["history"]["loss"]) == (0, [1] * 5)
    assert Path("after").exists()
