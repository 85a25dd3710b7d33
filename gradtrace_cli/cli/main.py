"""The `gradtrace` program. Commands import what they need only when they run, so that --help is quick."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from gradtrace_cli import __version__
from gradtrace_cli.cli.commands import check, diff, record, render, shell, watch, why
from gradtrace_cli.cli.commands.questions import question_command
from gradtrace_cli.cli.execution import execute
from gradtrace_cli.cli.help import GroupedCommands
from gradtrace_cli.cli.process import Process
from gradtrace_cli.report.questions import QUESTIONS
from gradtrace_cli.targets.options import SpawnedRank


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


def run(arguments: Sequence[str], owned: bool = False, spawned: SpawnedRank | None = None) -> int:
    """Runs one command and gives its exit code."""
    process = Process(owned, arguments, functools.partial(run, list(arguments), True))
    if spawned is not None:
        process.become(spawned)
    execute(_program_command(), process)
    if owned and process.ran_user_code:
        process.leave(process.outcome)
    return process.exit_code(process.outcome)


def main() -> None:
    sys.exit(run(sys.argv[1:], owned=True))
