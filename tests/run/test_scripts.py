"""A script runs as under `python`, up to the chosen backward call and no further."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = "import torch\nw = torch.tensor(2.0, requires_grad=True)\n"
ONCE = START + "loss = 3 * w\nloss.backward()\n"
LOOP = START + "for step in range(1, 4):\n    loss = step * w\n    loss.backward()\nopen('finished', 'w').close()\n"


def gradient(result):
    assert result.code == 0, result.err
    return next(leaf["grad"]["values"][0] for leaf in result.json["leaves"] if leaf["name"] == "w")


@pytest.fixture
def script(write):
    return lambda body, name="train.py": write(START + textwrap.dedent(body), name)


@pytest.mark.parametrize("target", [["tools/é 1/show.py"], ["-m", "pkg.show"], ["-m", "pkg"]])
@pytest.mark.slow
def test_a_script_sees_what_python_shows_it(target, write, gradtrace_process):
    source = """
        import json, os, sys
        import sibling
        seen = [sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, __doc__]
        seen += [sys.modules["__main__"].__dict__ is globals(), sibling.__file__, os.getcwd(), input()]
        json.dump(seen, open("seen.json", "w"))
        if "torch" not in sys.modules:
            sys.exit()
    """
    for name in ("tools/é 1/show.py", "pkg/show.py", "pkg/__main__.py"):
        write(textwrap.dedent(source) + ONCE, name)
    for name in ("tools/é 1/sibling.py", "sibling.py", "pkg/__init__.py"):
        write("", name)
    arguments = ["--step", "two words", "--", "-h"]
    subprocess.run([sys.executable, *target, *arguments], input=b"typed\n", check=True)
    expected = json.loads(Path("seen.json").read_text())
    Path("seen.json").unlink()
    assert gradient(gradtrace_process("leaves", *target, "--json", "--write", "--", *arguments, input="typed\n")) == 3
    assert json.loads(Path("seen.json").read_text()) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + ONCE.encode(),
        ONCE.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\nPK = 'é'\nassert PK == '\\xe9'\n{ONCE}".encode("latin-1"),
        f"PKG = 1\n{ONCE}".encode(),
    ],
)
def test_encodings(content, gradtrace):
    Path("entraîne moi.py").write_bytes(content)
    assert gradient(gradtrace("leaves 'entraîne moi.py' --json")) == 3
    assert gradtrace("grads 'entraîne moi.py' --of '3 * w' --json").json["tensors"][0]["op"] == "mul"


def test_argparse_and_seed(script, gradtrace):
    script("""
        import argparse, random, numpy

        parser = argparse.ArgumentParser()
        parser.add_argument("--gain", type=float)
        gain = parser.parse_args().gain or random.random() + numpy.random.rand() + torch.rand(()).item()
        (gain * w).backward()
    """)
    assert gradient(gradtrace("leaves train.py --json -- --gain 7")) == 7
    drawn = [gradient(gradtrace(f"leaves train.py --json {seed}")) for seed in ("", "--seed 0", "--seed 1")]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_it_stops_at_the_step(step, write, gradtrace):
    write(LOOP)
    assert gradient(gradtrace(f"leaves train.py --step {step} --json")) == step
    assert not Path("finished").exists()


def test_output_is_not_moved_by_a_change_of_folder(script, folder, gradtrace):
    script("""
        import os

        os.mkdir("runs")
        os.chdir("runs")
        try:
            (3 * w).backward()
        finally:
            os.mkdir("cleaned")
    """)
    assert gradtrace("leaves train.py --save g.safetensors").code == 0
    assert (sorted(os.listdir(folder)), os.listdir("runs")) == (["g.safetensors", "runs", "train.py"], ["cleaned"])


def test_calls_pass_until_to_is_bound(script, gradtrace):
    script("(3 * w).backward()\nlater = 5 * w\n(2 * later).backward()")
    assert gradient(gradtrace("leaves train.py --to later --json")) == 5


def test_to_may_be_a_tensor_that_the_script_drops(script, gradtrace):
    script("""
        def losses():
            side = torch.stack([5 * w, 6 * w])
            return 3 * w

        losses().backward()
    """)
    result = gradtrace("leaves train.py --to side --json")
    assert gradient(result) == 11
    assert "--reduce sum" in result.err
    assert gradient(gradtrace("leaves train.py --to side --reduce mean --json")) == 5.5


def test_which_calls_of_autograd_grad_count(script, gradtrace):
    script("""
        other = torch.ones((), requires_grad=True)
        torch.autograd.grad(w**2, w, create_graph=True)
        torch.autograd.grad(5 * other, other)
        torch.autograd.grad(7 * w, w)
    """)
    assert gradtrace("leaves train.py --json").json["leaves"][0]["grad"]["values"] == [5]
    assert gradtrace("grads train.py --of w --json").json["tensors"][0]["grad"]["values"] == [7]


@pytest.mark.parametrize(
    "body",
    [
        "loss = 3 * w",
        "loss = 3 * w\nraise SystemExit",
        "import sys\ndef main():\n    loss = 3 * w\n    sys.exit(0)\nmain()",
        "import sys\ndef main():\n    (3 * w).backward()\nsys.exit(main())",
        "try:\n    (3 * w).backward()\nexcept Exception:\n    open('finished', 'w')",
        "try:\n    (3 * w).backward()\nexcept BaseException as error:\n    raise RuntimeError from error",
    ],
)
def test_ways_to_end(body, script, gradtrace_forked):
    script(body)
    assert gradient(gradtrace_forked("leaves train.py --json --write")) == 3
    assert not Path("finished").exists()


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n    try:\n        (3 * w).backward()\n    except:\n        print('skipped')",
        "from torch import save\ntry:\n    (3 * w).backward()\nfinally:\n    save(w, 'best.pt')",
        "from safetensors.torch import save_file\ntry:\n    (3 * w).backward()\nexcept:\n    save_file({}, 'best.pt')",
        "import atexit\natexit.register(lambda: open('best.pt', 'w'))\n(3 * w).backward()",
        "import threading, time\ndef train():\n    time.sleep(0.2)\n    (3 * w).backward()\n"
        "    torch.save(w, 'best.pt')\nthreading.Thread(target=train).start()",
    ],
    ids=["bare except", "finally", "safetensors", "atexit", "thread"],
)
def test_a_stopped_script_cannot_go_on_or_save(body, script, gradtrace_forked):
    script(body)
    Path("best.pt").write_text("trained")
    assert gradient(gradtrace_forked("leaves train.py --json --write")) == 3
    assert Path("best.pt").read_text() == "trained"


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_training_in_a_forked_child_is_refused(script, gradtrace_forked):
    script("""
        import multiprocessing

        child = multiprocessing.get_context("fork").Process(target=lambda: (3 * w).backward())
        child.start()
        child.join()
        torch.save(w, "best.pt")
    """)
    result = gradtrace_forked("leaves train.py")
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("error: The script trains in child processes")
    assert not Path("best.pt").exists()


@pytest.mark.slow
def test_whatever_the_script_prints_goes_to_standard_error(script, gradtrace_process):
    script("""
        import os
        log = open("log.txt", "w")
        log.write("buffered")
        print("from Python")
        os.system("echo from a child")
        (3 * w).backward()
    """)
    result = gradtrace_process("leaves train.py --json --write")
    assert gradient(result) == 3
    assert result.err == "from Python\nfrom a child\n"
    assert Path("log.txt").read_text() == "buffered"


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.slow
def test_ctrl_c_ends_a_script_that_catches_it(script, folder):
    script("""
        import time
        try:
            print("ready", flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            torch.save(w, "interrupted.pt")
    """)
    command = [sys.executable, "-m", "gradtrace_cli", "record", "train.py", "-o", "run.gtrace"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(120), process.stderr.read()) == (130, "Interrupted.\n")
    assert os.listdir(folder) == ["train.py"]


def test_the_default_target(script, write, folder, gradtrace, monkeypatch):
    assert "There is no target" in gradtrace("leaves").err
    write(ONCE, "model.py")
    result = gradtrace("leaves --json")
    assert (gradient(result), "./model.py" in result.err) == (3, True)

    script("import sys\n(float(sys.argv[1]) * w).backward()")
    gradtrace("leaves train.py -- 7")
    result = gradtrace("leaves --json")
    assert (gradient(result), "train.py -- 7, the target last used" in result.err) == (7, True)
    assert gradient(gradtrace("leaves --json -- 8")) == 8
    assert sorted(os.listdir(folder)) == ["model.py", "train.py"]

    monkeypatch.chdir(write("", "elsewhere/empty.txt").parent)
    assert "There is no target" in gradtrace("leaves").err
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GRADTRACE_TARGET", "model.py")
    result = gradtrace("leaves --json")
    assert (gradient(result), "GRADTRACE_TARGET" in result.err) == (3, True)


@pytest.mark.parametrize(("flag", "expected"), [("", 0), ("--eval", 1)])
def test_eval_applies_to_a_scripts_model(flag, expected, script, gradtrace):
    script("model = torch.nn.Dropout(1.0)\nmodel(w).backward()")
    assert gradient(gradtrace(f"leaves train.py --json {flag}")) == expected
