"""What `diff` does, with two saved files or with two programs."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.request import Request, output_for
from gradtrace_cli.comparing.orders import PLAINER, Order, Side
from gradtrace_cli.model.errors import GradtraceError, NeedsOwnRunError, Outcome
from gradtrace_cli.queries.diff import LiveCommands
from gradtrace_cli.targets.kinds import TargetKind, identify
from gradtrace_cli.targets.options import Invocation
from gradtrace_cli.targets.own_commands import own_command

if TYPE_CHECKING:
    from gradtrace_cli.comparing.revisions import Revision
    from gradtrace_cli.run.child import Host
    from gradtrace_cli.run.guard.workspace import Workspace

ORDER_OPTION = "--order-of-run"  # tells a child that is no fork which run it is
_USUAL_STEPS = 3


@dataclass
class Wishes:
    """The options of `diff` that are about running the sides."""

    a_args: str | None = None
    b_args: str | None = None
    a_ranks: int | None = None
    b_ranks: int | None = None
    rev: str | None = None
    against: Sequence[str] | None = None
    steps: int | None = None
    map: Sequence[str] | None = None

    @property
    def given(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value not in (None, [], ())]


def diff_targets(shared: Shared, first: str | None, second: str | None, wishes: Wishes, rtol: float | None) -> Outcome:
    if rtol is not None and not 0 <= rtol < math.inf:
        raise GradtraceError(f"--rtol must be a finite number that is not negative, and is {rtol}.")
    if second is None and not {"--a-args", "--b-args", "--a-ranks", "--b-ranks", "--rev", "--against"} & {
        *wishes.given
    }:
        raise GradtraceError(
            "diff needs two sides. Name two targets, or one with --a-args, --b-args, --b-ranks, --rev or --against."
        )
    names = first, second or first
    saved = [name for name in names if name and identify(Invocation(name), True).kind is TargetKind.TRACE]
    if not saved:
        requests = [Request(_with_target(shared, name)) for name in names]
        return _diff_programs(shared, _sides(requests, wishes), wishes, rtol)
    if len(saved) == 1:
        raise GradtraceError(
            f"{saved[0]} is a saved file, and the other side is a program. Compare two programs, or `record` both."
        )
    if for_programs := wishes.given:
        raise GradtraceError(f"{for_programs[0]} is for programs, and {saved[0]} is a saved file.")
    return _diff_files(shared, Path(saved[0]), Path(saved[1]), rtol)


def carry_out(shared: Shared, file: str) -> Outcome:
    """In a child that has come to the command line by itself."""
    from gradtrace_cli.comparing.runs import read_order

    return _start(shared, read_order(file), file, "", None)


def _with_target(shared: Shared, name: str | None) -> Shared:
    return replace(shared, running=replace(shared.running, target=name))


def _diff_files(shared: Shared, first: Path, second: Path, rtol: float | None) -> int:
    from gradtrace_cli.model.formats.header import is_history
    from gradtrace_cli.model.formats.history_file import load_history
    from gradtrace_cli.model.formats.trace_file import load_trace
    from gradtrace_cli.queries.diff import compare
    from gradtrace_cli.queries.history_diff import compare_histories
    from gradtrace_cli.report.diff import DiffReport
    from gradtrace_cli.report.history_diff import HistoryDiffReport

    if is_history(first) != is_history(second):
        history, trace = (first, second) if is_history(first) else (second, first)
        raise GradtraceError(
            f"{history} is the history of a run, and {trace} is one backward call. Compare two histories or two traces."
        )
    if is_history(first):
        a, b = load_history(first), load_history(second)
        live = _live_commands(*(own_command(one.summary.run_key) or one.summary.command for one in (a, b)))
        return output_for(shared).show(HistoryDiffReport(compare_histories(a, b, rtol, live.both)))
    traces = load_trace(first), load_trace(second)
    live = _live_commands(*(own_command(t.about.get("run_key", "")) or t.about.get("command", "") for t in traces))
    return output_for(shared).show(DiffReport(compare(*traces, rtol, live)))


def _live_commands(first: str, second: str) -> LiveCommands:
    """From the command lines that two files were made with."""
    (a, a_words), (b, b_words) = _program_in(first, "A.py"), _program_in(second, "B.py")
    targets = a if a == b and (a_words != b_words or "-m" in a) else [*a, *b]
    own = [
        word
        for flag, words in (("--a-args", a_words), ("--b-args", b_words))
        if words
        for word in (flag, shlex.join(words))
    ]
    both = _command(targets, a_words) if a_words == b_words else _command([*targets, *own], [])
    return LiveCommands(
        both, (_command([*a, "--against", "eager"], a_words), _command([*b, "--against", "eager"], b_words))
    )


def _program_in(command: str, unknown: str) -> tuple[list[str], list[str]]:
    """The target, and the script's arguments."""
    try:
        words = shlex.split(command) or [unknown]
    except ValueError:  # the file may be anyone's
        words = [unknown]
    return words[: 2 if words[0] == "-m" else 1], words[words.index("--") + 1 :] if "--" in words else []


def _command(words: Sequence[str], arguments: Sequence[str]) -> str:
    return shlex.join(["gradtrace", "diff", *words, *(["--", *arguments] if arguments else [])])


def _sides(requests: Sequence[Request], wishes: Wishes) -> tuple[Side, Side]:
    if unknown := [way for way in wishes.against or () if way not in PLAINER]:
        raise GradtraceError(f"--against takes one of {', '.join(PLAINER)}. It got '{unknown[0]}'.")
    if wishes.rev is not None and requests[0].options.write:
        raise GradtraceError(
            "--rev cannot be combined with --write, since A must see the files of that revision. Use --write-to DIR."
        )
    sides = []
    each = zip("AB", requests, (wishes.a_args, wishes.b_args), (wishes.a_ranks, wishes.b_ranks), strict=True)
    for name, request, words, ranks in each:
        try:
            own = shlex.split(words or "")
        except ValueError as error:
            raise GradtraceError(f"--{name.lower()}-args cannot be split as a shell would: {error}.") from None
        if ranks and request.target.kind not in (TargetKind.SCRIPT, TargetKind.MODULE):
            raise GradtraceError(f"--{name.lower()}-ranks is for a script, and {request.target.where} is a bare model.")
        invocation = request.options.invocation
        options = replace(request.options, invocation=replace(invocation, arguments=[*invocation.arguments, *own]))
        sides.append(Side(name, request.target, options, ranks))
    return replace(sides[0], revision=wishes.rev, plainer=tuple(dict.fromkeys(wishes.against or ()))), sides[1]


def _maps(texts: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [tuple(part.strip() for part in text.split("=")) for text in texts]
    for text, pair in zip(texts, pairs, strict=True):
        if len(pair) != 2 or not all(pair):
            raise GradtraceError(
                f"--map takes a module of A and one of B, as in --map encoder=backbone. It got '{text}'."
            )
    return [(pair[0], pair[1]) for pair in pairs]


def _diff_programs(shared: Shared, sides: tuple[Side, Side], wishes: Wishes, rtol: float | None) -> Outcome:
    from gradtrace_cli.comparing.answers import answer_of
    from gradtrace_cli.comparing.procedure import Procedure
    from gradtrace_cli.comparing.revisions import check_out
    from gradtrace_cli.comparing.runs import Aborted, Runs
    from gradtrace_cli.report.live_diff import LiveDiffReport

    process, (a, b) = shared.process, sides
    if process.is_in_shell:
        raise NeedsOwnRunError("This needs a run from the start")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise GradtraceError("diff launches the ranks itself. Run it without torchrun, with --a-ranks or --b-ranks.")
    first = Order(a, wishes.steps or _USUAL_STEPS, maps=_maps(wishes.map or ()), shares_draws="itself" not in a.plainer)
    late_remarks: list[str] = []
    with _scratch_folder() as folder:
        script = a.target.where if os.path.isfile(a.target.where) else None
        revision = None if a.revision is None else check_out(a.revision, script, os.path.join(folder, "revision"))

        def start(order: Order, file: str) -> Outcome:
            outcome = _start(shared, order, file, folder, revision if order.side.revision else None)
            late_remarks.extend(process.late_remarks if not order.purpose else ())
            process.late_remarks = list(dict.fromkeys(late_remarks))
            return outcome

        try:
            found = Procedure(Runs(folder, start, process.say), first, b, rtol).conclude()
        except Aborted as aborted:
            return aborted.outcome
    answer = answer_of(found, a, rtol)
    answer.remarks += revision.remarks if revision else []
    return output_for(shared).show(LiveDiffReport(answer))


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """For what the runs leave for each other. Each run has a scratch folder of its own too."""
    from gradtrace_cli.run.guard.scratch import Scratch, folder_on_disk, users_temp

    scratch, parent = Scratch(folder_on_disk(users_temp()), os.urandom(5).hex()), os.getpid()
    try:
        yield str(scratch.path)
    finally:
        if os.getpid() == parent:  # and not a fork on its way out
            scratch.release()


def _start(shared: Shared, order: Order, file: str, folder: str, revision: Revision | None) -> Outcome:
    from gradtrace_cli.cli.launching import in_child
    from gradtrace_cli.comparing.revisions import Revision, RevisionWorkspace
    from gradtrace_cli.run.runner import Job

    process, side = shared.process, order.side

    def make_workspace() -> Workspace:
        users = [os.getcwd(), os.path.dirname(os.path.realpath(side.target.where))]
        workspace = RevisionWorkspace(users, [*side.options.write_to, folder], side.options.allow_programs, ())
        workspace.show(revision or Revision())
        return workspace

    def work(host: Host) -> Outcome:
        try:
            with host.child.importing_torch():
                from gradtrace_cli.comparing.recording.side_run import SideRun
            return SideRun(order, host).run()
        except Exception as error:  # a fork must not go on with its parent's work
            host.leave(error)

    words = [*process.arguments, ORDER_OPTION, file]
    job = Job(words, process.out, make_workspace, is_diverted=not side.options.write, keeps_stdout=False)
    return in_child(process, output_for(shared).progress, job, work)
