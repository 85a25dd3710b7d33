"""Checks a command's options, finds its target, and gets it something to ask."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtrace_cli.cli.options import Running, Shared
from gradtrace_cli.cli.output import Output, ProgressBar
from gradtrace_cli.cli.process import Process
from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.findings.kinds import Ignore
from gradtrace_cli.findings.rules import KINDS
from gradtrace_cli.findings.settings import check_comments_in, project_ignores
from gradtrace_cli.model.edits import parse_edit
from gradtrace_cli.model.errors import GradtraceError, Outcome
from gradtrace_cli.model.files import check_writable, on_real_disk
from gradtrace_cli.model.formats.trace_file import load_trace
from gradtrace_cli.model.replacing import FileKind, check_replaceable, keep_if_history
from gradtrace_cli.model.sharing import lacks_arguments
from gradtrace_cli.model.trace import MOST_NODES
from gradtrace_cli.names.indexing import INDEXED_ROOTS, Selection
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.report.base import Report
from gradtrace_cli.targets import remembered
from gradtrace_cli.targets.input_specs import parse_input
from gradtrace_cli.targets.kinds import TargetKind, identify
from gradtrace_cli.targets.options import Invocation, RunOptions, parse_seeds
from gradtrace_cli.targets.own_commands import WITHOUT_ARGUMENTS, own_command
from gradtrace_cli.targets.watched_runs import find_watched

if TYPE_CHECKING:
    from gradtrace_cli.findings.why import Why
    from gradtrace_cli.run.child import Host
    from gradtrace_cli.run.policies.base import CommandPolicy
    from gradtrace_cli.run.state import RunState


def output_for(shared: Shared) -> Output:
    formats = shared.formats
    if formats.json and formats.csv:
        raise GradtraceError("--json and --csv cannot be combined. Choose one.")
    chosen = "json" if formats.json else "csv" if formats.csv else "table"
    return Output(shared.process, ProgressBar(shared.process), chosen, formats.everything)


def _are_the_roots(inquiry: Inquiry, names: Sequence[str]) -> bool:
    asked = list(map(inquiry.selection, names))
    if INDEXED_ROOTS in inquiry.trace.about:
        return "".join(",".join(names).split()) == "".join(inquiry.trace.about[INDEXED_ROOTS].split())
    return asked == list(map(Selection, inquiry.trace.roots))


class OutputFile(NamedTuple):
    """A file that the user has asked for."""

    path: Path
    replaces: FileKind | None = None  # the only kind of file that may be there already; None for any
    override: str = "add --force to replace it"


def _check_output(output: OutputFile, read: Sequence[str]) -> None:
    path = output.path
    if path.exists() and any(os.path.exists(file) and path.samefile(file) for file in read):
        raise GradtraceError(f"Writing to {path} would overwrite the target or its data. Use another name.")
    if output.replaces is not None:
        check_replaceable(path, output.replaces, output.override)
    check_writable(path)


def _invocation_of(running: Running, process: Process) -> Invocation:
    if running.target and running.module:
        raise GradtraceError(
            f"There are two targets: {running.target} and -m {running.module}. A script's arguments go after --."
        )
    named = running.target or running.module or ""
    invocation = Invocation(
        named, bool(running.module), process.script_arguments, running.inputs or [], running.weights
    )
    if not named:
        invocation, which = remembered.default_target(invocation)
        if process.child is None:  # or else the parent has said it
            process.note(which)
    return invocation


def _data_files(invocation: Invocation) -> list[str]:
    files = [parse_input(spec).file for spec in invocation.inputs]
    if invocation.weights and not os.path.isfile(invocation.weights):
        raise GradtraceError(f"--weights: there is no file {invocation.weights}.")
    return [file for file in (*files, invocation.weights) if file]


def _options_of(running: Running, invocation: Invocation) -> RunOptions:
    for name in running.to or ():
        parse_name(name)
    return RunOptions(
        invocation,
        to=running.to or [],
        step=running.step,
        seeds=parse_seeds(running.seed),
        device=running.device and running.device.lower(),
        train=running.train,
        reduce=running.reduce.value if running.reduce else None,
        edits=[parse_edit(text) for text in running.edit or ()],
        most_nodes=running.max_nodes or MOST_NODES,
        unpickle=running.unpickle,
        write=running.write,
        write_to=running.write_to or [],
        allow_programs=running.allow_programs,
    )


class Request:
    """A command's target and options. All that can be found wrong without running it is found when this is made."""

    def __init__(self, shared: Shared, writes: OutputFile | None = None) -> None:
        self.process = process = shared.process
        self.output = output_for(shared)
        running = shared.running
        invocation = _invocation_of(running, process)
        self._data_files = _data_files(invocation)
        self.options = _options_of(running, invocation)
        process.suggestions.run = remembered.command_line(invocation, self.options.flags)
        self.target = identify(invocation, running.unpickle)
        if process.child is not None:  # the parent has done the rest
            return
        if writes is not None:
            self.check_output(writes)
        if running.target or running.module:
            remembered.remember(invocation)

    def check_output(self, output: OutputFile) -> None:
        on_real_disk(_check_output, output, [self.target.where, *self._data_files])

    def make_way_for(self, output: OutputFile) -> None:
        """Call just before it is written: another program may have made a file of that name meanwhile."""
        self.check_output(output)
        if (kept := on_real_disk(keep_if_history, output.path)) is not None:
            self.process.say(f"note: {kept}")

    def project_ignores(self, kinds: Collection[str] = KINDS) -> list[Ignore]:
        """Those of the project that the target is in. A module's is the one in the working folder."""
        path = Path(self.target.where)
        if path.suffix.lower() == ".py":
            check_comments_in(path)
        return project_ignores(path.parent if path.is_file() else Path(), kinds)

    @property
    def is_saved(self) -> bool:
        return self.target.kind is TargetKind.TRACE

    def show(self, report: Report[Any]) -> int:
        return self.output.show(report)

    def ask(
        self,
        answer: Callable[[Inquiry], int],
        sources: Sequence[str] = (),
        needs_graph: bool = False,
        one_pass: bool = False,
        judged: bool = False,
        detailed: bool = False,
    ) -> Outcome:
        """Gives the exit code of `answer`. With `judged`, the trace has its gradients and its findings."""
        for name in sources:
            parse_name(name)
        if self.is_saved:
            return answer(self.saved_inquiry())

        progress, script = self.output.progress, self.process.waiting_script

        def respond(state: RunState) -> int:
            from gradtrace_cli.run.answers import inquiry_of

            code = answer(inquiry_of(state, progress, needs_graph, one_pass and script is None))
            state.ranks.gather(patient=True)
            return code

        def make_policy(state: RunState, finish: Callable[[], None]) -> CommandPolicy:
            from gradtrace_cli.run.policies.asking import Asking

            return Asking(state, finish, sources, detailed)

        if script is not None:
            with closing(progress), (script.judged if judged else script.asked)(self.options, sources) as state:
                return respond(state)
        return self.run(make_policy, respond, self.options.step, Checker() if judged else None)

    def run(
        self,
        make_policy: Callable[[RunState, Callable[[], None]], CommandPolicy],
        respond: Callable[[RunState], int],
        last_call: int | None,
        checker: Checker | None = None,
        why: Why | None = None,
    ) -> Outcome:
        """The first two are called in the child, which alone has torch. `last_call` is the one that the user named."""
        from gradtrace_cli.cli.launching import diagnostic_job, in_child

        process, progress, options = self.process, self.output.progress, self.options
        watched = on_real_disk(find_watched, options, last_call) if last_call else None
        hidden = watched.files.new() if watched and not options.write else []
        has_watchs_loss = not (process.rank or options.to or options.edits)

        def work(host: Host) -> Outcome:
            with closing(progress), host.child.importing_torch():  # the script may have bars of its own
                progress("Loading torch", 0, 0)
                from gradtrace_cli.run.state import RunState
                from gradtrace_cli.run.target_run import TargetRun, Task

            task = Task(RunState(options, checker, why), make_policy, respond, watched if has_watchs_loss else None)
            return TargetRun(self.target, task, host).run()

        return in_child(process, progress, diagnostic_job(process, self.target, options, hidden), work)

    def saved_inquiry(self) -> Inquiry:
        trace, options = load_trace(Path(self.target.where)), self.options
        suggestions = self.process.suggestions
        suggestions.saved, suggestions.run = self.target.where, trace.about.get("command", "TARGET")
        if (own := own_command(trace.about.get("run_key", ""))) is not None:
            suggestions.run = own
        again = suggestions.command([word for word in self.process.arguments if word != self.target.where], live=True)
        caveat = f"{WITHOUT_ARGUMENTS} " if lacks_arguments(again) else ""
        inquiry = Inquiry(trace, how_to_run=f"{caveat}Run this where the model is:\n  {again}")
        invocation = options.invocation
        changes = {
            "--edit": options.edits,
            "--step": options.step not in (1, int(step) if (step := trace.about.get("step", "")).isdecimal() else 1),
            "--device": options.device,
            "--train or --eval": options.train is not None,
            "--input": invocation.inputs,
            "--weights": invocation.weights,
            "--reduce": options.reduce,
            "--seed": any(options.seeds),
            "Another --to": options.to and not _are_the_roots(inquiry, options.to),
        }
        for flag, given in changes.items():
            if given:
                raise inquiry.needs_graph(flag)
        return inquiry
