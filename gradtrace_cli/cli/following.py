"""What `watch` does, with a script or with a kept history."""

from __future__ import annotations

import os
import shlex
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gradtrace_cli.cli.live_line import LiveLine
from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.process import Process
from gradtrace_cli.cli.request import Request
from gradtrace_cli.cli.suggestions import on_the_run
from gradtrace_cli.model.errors import GradtraceError, UnknownNameError
from gradtrace_cli.model.globs import glob_pattern
from gradtrace_cli.model.history import History, Step
from gradtrace_cli.model.history_file import load_history, save_history
from gradtrace_cli.model.spelling import Variable, parse_name
from gradtrace_cli.monitoring.outlets import HistoryFile, Outlet
from gradtrace_cli.queries.history import watched
from gradtrace_cli.report.tensorboard import TensorBoardLog
from gradtrace_cli.report.watch import WatchReport
from gradtrace_cli.targets.kinds import Kind
from gradtrace_cli.targets.options import Host


def follow(
    shared: Shared, path: Path | None, globs: Sequence[str], steps: int | None, until_alert: bool, board: Path | None
) -> int:
    if path is not None and path.suffix.lower() != ".gtrace":
        raise GradtraceError(f"-o {path} must end in .gtrace. `render` draws a history that has been kept.")
    for glob in globs:
        glob_pattern(glob)
    request = Request(shared, path)
    process, options = request.process, request.options
    if request.is_saved:
        if steps or until_alert or options.to or options.seed:
            raise GradtraceError("--steps, --until-alert, --to and --seed are for a script, and this run is over.")
        return _show_kept(request, globs, path, board)
    if request.target.kind not in (Kind.SCRIPT, Kind.MODULE):
        raise GradtraceError(f"watch follows a training script, and {options.invocation} is a bare model.")
    losses = [_variable(name) for name in options.to]
    outlets: list[Outlet] = []
    if not process.rank:
        outlets += [HistoryFile(path)] if path else []
        outlets += [TensorBoardLog(board)] if board else []
        outlets += [LiveLine(process.err)] if LiveLine.suits(process.err) else []

    def report(history: History) -> int:
        try:
            answer = watched(history, globs)
        except UnknownNameError as error:  # a typing mistake must not cost the report on a long run
            answer = watched(history)
            answer.remarks.append(f"{error} All are shown.")
        return request.show(WatchReport(answer))

    process.before_user_code()
    _let_the_script_end_by_itself(process)

    from gradtrace_cli.monitoring.script_run import Limits, ScriptRun
    from gradtrace_cli.monitoring.watcher import Setup

    leave = process.leave if process.owned else None
    host = Host(request.output.progress, process.say, leave, process.write, process.rerun, process.spawned)
    command = process.suggestions.run.encode(errors="backslashreplace").decode()
    setup = Setup(partial(_look_at, command), process.say, outlets, command, losses)
    return ScriptRun(request.target, options, Limits(steps, until_alert), host, report).run(setup)


def _show_kept(request: Request, globs: Sequence[str], path: Path | None, board: Path | None) -> int:
    history = load_history(Path(request.target.where))
    report = WatchReport(watched(history, globs))
    if path is not None:
        save_history(history, path)
    if board is not None:
        try:
            TensorBoardLog(board).close(history, history)
        except OSError as error:
            raise GradtraceError(f"Cannot write to {board}: {error.strerror}.") from error
    return request.show(report)


def _variable(name: str) -> Variable:
    variable = parse_name(name).variable
    if variable is None:
        raise GradtraceError(f"For watch, --to names a variable that holds the loss, and '{name}' is none.")
    return variable


def _let_the_script_end_by_itself(process: Process) -> None:
    """It may save a checkpoint on Ctrl-C, and leave threads and files for Python's own exit to finish."""
    if process.owned:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if process.spawned is None:  # a spawned rank has no other way to give its exit code
        process.ran_user_code = False


def _look_at(run: str, words: Sequence[str], _: Step) -> str:
    ranks = os.environ.get("LOCAL_WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in os.environ else None
    program = f"torchrun --nproc-per-node {ranks} -m gradtrace_cli" if ranks else "gradtrace"
    return f"To see that step in full:\n  {program} {shlex.join(on_the_run(words, run))}"
