"""The `gradtrace` program. Commands import what they need only when they run, so that --help is quick."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gradtrace_cli import __version__
from gradtrace_cli.cli.commands import check, diff, record, render, shell, watch, why
from gradtrace_cli.cli.commands.questions import question_command
from gradtrace_cli.cli.execution import execute
from gradtrace_cli.cli.help import GroupedCommands
from gradtrace_cli.cli.process import Process
from gradtrace_cli.model.errors import Unwinding
from gradtrace_cli.report.questions import QUESTIONS
from gradtrace_cli.run import CHILD_VARIABLE

if TYPE_CHECKING:
    from gradtrace_cli.run.child import Child


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gradtrace {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Shows where the gradients of a PyTorch model go, without a change to its script.

    Start with `gradtrace check train.py` if the model will not learn, or else `gradtrace leaves train.py`.
    """


@functools.cache
def _program_command() -> Callable[..., object]:
    app = typer.Typer(
        cls=GroupedCommands,
        callback=_program,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (question, report) in QUESTIONS.items():
        app.command(name)(question_command(question, report))
    for command in (why.why, check.check, watch.watch, render.render, shell.shell, record.record, diff.diff):
        app.command()(command)
    return typer.main.get_command(app)


def run(words: Sequence[str], child: "Child | None" = None) -> int:
    """Carries out one command line and gives its exit code, or below 0 the signal that ended it."""
    process = Process(words, run_in)
    if child is not None:
        process.become(child)
    try:
        execute(_program_command(), process)
    except Unwinding as fork:
        raise SystemExit(fork.code) from None
    return process.finish().code


def run_in(child: "Child") -> int:
    """For a child that is no fork of its parent, and so must come to the target by itself."""
    return run(child.assignment.words, child)


def main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(sys.argv[0])):  # where Python would put the script's folder
        del sys.path[0]
    if CHILD_VARIABLE in os.environ:
        from gradtrace_cli.run.child import Child

        sys.exit(run_in(Child.from_environment()))
    code = run(sys.argv[1:])
    if code < 0:  # whoever started gradtrace sees the signal that ended the script
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
