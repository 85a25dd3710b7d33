"""What `watch` does, with a script or with a kept history."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gradtrace_cli.cli.live_line import LiveLine
from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.request import OutputFile, Request
from gradtrace_cli.cli.suggestions import on_the_run
from gradtrace_cli.findings.alerts.ignoring import Ignores, parse_ignores, with_ignores
from gradtrace_cli.model.errors import GradtraceError, Outcome, UnknownNameError
from gradtrace_cli.model.formats.history_file import load_history
from gradtrace_cli.model.history import ALERT_KINDS, History, Step, Summary
from gradtrace_cli.model.sharing import lacks_arguments, restore_commands
from gradtrace_cli.monitoring.outlets import HistoryFile, Outlet
from gradtrace_cli.monitoring.tracked_names import tracked_variables
from gradtrace_cli.names.globs import check_glob
from gradtrace_cli.names.spelling import Variable, parse_name
from gradtrace_cli.queries.watched import watched
from gradtrace_cli.report.tensorboard import TensorBoardLog
from gradtrace_cli.report.watch import WatchReport
from gradtrace_cli.targets.kinds import TargetKind
from gradtrace_cli.targets.own_commands import WITHOUT_ARGUMENTS, keep_command, own_command

if TYPE_CHECKING:
    from gradtrace_cli.run.child import Host


def follow(
    shared: Shared,
    path: Path | None,
    globs: Sequence[str],
    steps: int | None,
    until_alert: bool,
    board: Path | None,
    track: Sequence[str],
    ignore: Sequence[str],
) -> Outcome:
    if path is not None and path.suffix.lower() != ".gtrace":
        raise GradtraceError(f"-o {path} must end in .gtrace. `render` draws a history that has been kept.")
    for glob in globs:
        check_glob(glob)
    tracked, ignores = tracked_variables(track), parse_ignores(ignore)
    request = Request(shared, OutputFile(path) if path else None)
    ignores = [*ignores, *request.project_ignores(ALERT_KINDS)]
    process, options = request.process, request.options
    if request.is_saved:
        if steps or until_alert or track or options.to or any(options.seeds):
            raise GradtraceError(
                "--steps, --until-alert, --track, --to and --seed are for a script, and this run is over."
            )
        return _show_kept(request, globs, path, board, ignores)
    if request.target.kind not in (TargetKind.SCRIPT, TargetKind.MODULE):
        raise GradtraceError(f"watch follows a training script, and {options.invocation} is a bare model.")
    losses = [_variable(name) for name in options.to]

    def report(history: History) -> int:
        try:
            answer = watched(history, globs)
        except UnknownNameError as error:  # a typing mistake must not cost the report on a long run
            answer = watched(history)
            answer.remarks.append(f"{error} All are shown.")
        return request.show(WatchReport(answer))

    def work(host: Host) -> Outcome:
        with host.child.importing_torch():
            from gradtrace_cli.monitoring.script_run import Limits, ScriptRun
            from gradtrace_cli.monitoring.watcher import Setup

        outlets: list[Outlet] = []
        if not process.rank:
            outlets += [HistoryFile(path, process.note)] if path else []
            outlets += [TensorBoardLog(board)] if board else []
            outlets += [LiveLine(process.err)] if LiveLine.suits(process.err) else []
        command = process.suggestions.run.encode(errors="backslashreplace").decode()
        summary = Summary(command=command, run_key=keep_command(command) if path else "")
        setup = Setup(_look_at, process.say, outlets, summary, losses, tracked=tracked, ignores=ignores)
        return ScriptRun(request.target, options, Limits(steps, until_alert), host, report).run(setup)

    from gradtrace_cli.cli.launching import in_child, users_own_job

    job = users_own_job(process, keeps_stdout=request.output.format == "table")
    return in_child(process, request.output.progress, job, work)


def _show_kept(request: Request, globs: Sequence[str], path: Path | None, board: Path | None, ignores: Ignores) -> int:
    history = load_history(Path(request.target.where))
    history.summary.alerts = with_ignores(history.summary.alerts, ignores, history.parameters)
    if (command := own_command(history.summary.run_key)) is not None:
        restore_commands(history.summary, command)
    report = WatchReport(watched(history, globs))
    if any(lacks_arguments(alert.fix) for alert in history.summary.alerts):
        report.remarks.append(WITHOUT_ARGUMENTS)
    if path is not None:
        HistoryFile(path, request.process.note).save(history)
    if board is not None:
        try:
            TensorBoardLog(board).close(history, history)
        except OSError as error:
            raise GradtraceError(f"Cannot write to {board}: {error.strerror}.") from error
    return request.show(report)


def _variable(name: str) -> Variable:
    variable = parse_name(name).variable
    if variable is None:
        raise GradtraceError(
            f"For watch, --to names a variable that holds the loss, and '{name}' is not a variable's name."
        )
    return variable


def _look_at(summary: Summary, words: Sequence[str], _: Step) -> str:
    ranks = os.environ.get("LOCAL_WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in os.environ else None
    program = f"torchrun --nproc-per-node {ranks} -m gradtrace_cli" if ranks else "gradtrace"
    seeds = summary.seeds if len(set(summary.seeds)) > 1 else summary.seeds[:1]
    seeded = [*words, "--seed", ",".join(map(str, seeds))] if any(seeds) else words
    return f"To see that step in full:\n  {program} {shlex.join(on_the_run(seeded, summary.command))}"
