"""The program as a shell sees it."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

COMMANDS = ["leaves", "ancestry", "fanin", "grads", "paths", "flow", "why", "check", "render", "record", "diff"]
PROGRAM = [sys.executable, "-m", "gradtrace_cli"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a terminal or a pipe")


@pytest.fixture
def recorded(sample, gradtrace):
    """A saved trace, since reading one starts far sooner than torch does."""
    sample("branches.py")
    assert gradtrace("record branches.py -o run.gtrace").code == 0
    return "run.gtrace"


def test_help_does_not_import_torch():
    program = (
        "import sys; from gradtrace_cli.cli.main import run\n"
        f"codes = [run([*command.split(), '--help']) for command in {['', *COMMANDS]}]\n"
        "sys.exit(any(codes) or 'torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert all(f"Usage: gradtrace {command} " in shown for command in COMMANDS)


def test_version(gradtrace_process):
    result = gradtrace_process("--version")
    assert (result.code, result.out) == (0, f"gradtrace {version('gradtrace')}\n")


@pytest.mark.parametrize(("typed", "offered"), [("f", ["fanin", "flow"]), ("paths --fr", ["--from"])])
@pytest.mark.slow
def test_completion(typed, offered, gradtrace_process):
    words = {"COMP_WORDS": f"gradtrace {typed}", "COMP_CWORD": str(len(typed.split()))}
    result = gradtrace_process("", env={**os.environ, **words, "_GRADTRACE_COMPLETE": "complete_bash"})
    assert result.out.split() == offered


@posix_only
@pytest.mark.parametrize("command", ["leaves branches.py", "leaves run.gtrace --json", "--help"])
@pytest.mark.slow
def test_a_closed_pipe_is_no_error(command, recorded):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, *command.split()], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@posix_only
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
@pytest.mark.slow
def test_colour_on_a_terminal(no_color, coloured, recorded):
    ours, theirs = os.openpty()
    settings = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([*PROGRAM, "leaves", recorded], stdout=theirs, env=settings, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"gradient" in shown
    assert (b"\x1b[" in shown) == coloured


def test_an_output_that_is_not_unicode(recorded, gradtrace_process):
    result = gradtrace_process(f"fanin {recorded}", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert result.code == 0
    assert result.out.isascii()
    assert "?" not in result.out
    assert "15" in result.out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named(recorded):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PROGRAM, "leaves", recorded], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "error: Cannot write the result: No space left on device.\n")
