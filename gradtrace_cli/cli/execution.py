"""Carries out one command line, for the program and for its shell."""

from collections.abc import Callable

from gradtrace_cli.cli.process import Process
from gradtrace_cli.model.errors import Ending, Failure


def execute(program: Callable[..., object], process: Process) -> None:
    """Leaves the result in `process.outcome`."""
    try:
        program(args=process.arguments, prog_name="gradtrace", obj=process)
    except SystemExit as ended:  # typer ends with this after help, a usage error or a command
        cause = ended.__context__
        if ended.code and not isinstance(cause, BrokenPipeError):
            message = getattr(cause, "format_message", cause.__str__)()  # typer has shown it
            process.outcome = Ending(int(ended.code), Failure("usage", message))
            if type(cause).__name__ == "NoSuchOption" or "extra argument" in str(cause):
                process.say("A script's own arguments go after --, as in `gradtrace leaves train.py -- --lr 0.1`.")
