"""Carries out one command line, for the program and for its shell."""

from collections.abc import Callable

from gradtrace_cli.cli.process import Process


def execute(program: Callable[..., object], process: Process) -> None:
    """Leaves the result in `process.outcome`."""
    try:
        program(args=process.arguments, prog_name="gradtrace", obj=process)
    except SystemExit as ended:  # typer ends with this after help, a usage error or a command
        if ended.code and not isinstance(ended.__context__, BrokenPipeError):
            process.outcome = int(ended.code)
            if type(ended.__context__).__name__ == "NoSuchOption" or "extra argument" in str(ended.__context__):
                process.say("A script's own arguments go after --, as in `gradtrace leaves train.py -- --lr 0.1`.")
