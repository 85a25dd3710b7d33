"""Checks a command's options, finds its target, and gets it something to ask."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.output import Output, ProgressBar
from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.model.edits import parse_edit
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.files import check_writable
from gradtrace_cli.model.indexing import INDEXED_ROOTS, Selection
from gradtrace_cli.model.spelling import parse_name
from gradtrace_cli.model.storage import load_trace
from gradtrace_cli.model.trace import MOST_NODES
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.report.base import Report
from gradtrace_cli.run.plan import Plan
from gradtrace_cli.targets import remembered
from gradtrace_cli.targets.input_specs import parse_input
from gradtrace_cli.targets.kinds import Kind, identify
from gradtrace_cli.targets.options import Host, Invocation, RunOptions

if TYPE_CHECKING:
    from gradtrace_cli.run.target_run import TargetRun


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


class Request:
    """Everything that can be found wrong without running the target is found when this is made."""

    def __init__(self, shared: Shared, writes: Path | None = None) -> None:
        self.process = process = shared.process
        self.output = output_for(shared)
        running = shared.running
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
            process.note(which)
        files = (*(parse_input(spec).file for spec in invocation.inputs), invocation.weights)
        self._data_files = [file for file in files if file]
        if invocation.weights and not os.path.isfile(invocation.weights):
            raise GradtraceError(f"--weights: there is no file {invocation.weights}.")
        for name in running.to or ():
            parse_name(name)
        self.options = RunOptions(
            invocation,
            running.to or [],
            running.step,
            running.seed,
            running.device and running.device.lower(),
            running.train,
            running.reduce.value if running.reduce else None,
            [parse_edit(text) for text in running.edit or ()],
            running.max_nodes or MOST_NODES,
            running.unpickle,
        )
        process.suggestions.run = remembered.command_line(invocation, self.options.flags)
        self.target = identify(invocation, running.unpickle)
        if writes is not None:
            self.check_output(writes)
        if named:
            remembered.remember(invocation)

    def check_output(self, path: Path) -> None:
        read = (self.target.where, *self._data_files)
        if path.exists() and any(os.path.exists(file) and path.samefile(file) for file in read):
            raise GradtraceError(f"Writing to {path} would overwrite the target or its data. Use another name.")
        check_writable(path)

    @property
    def is_saved(self) -> bool:
        return self.target.kind is Kind.TRACE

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
    ) -> int:
        """Gives the exit code of `answer`. With `judged`, the trace has its gradients and its findings."""
        for name in sources:
            parse_name(name)
        if self.is_saved:
            return answer(self.saved_inquiry())

        def respond(run: TargetRun) -> int:
            from gradtrace_cli.run.answers import inquiry_of

            code = answer(inquiry_of(run, needs_graph, one_pass))
            run.ranks.gather(patient=True)
            return code

        checker = Checker() if judged else None
        return self.run(Plan(self.options, sources, checker, stops_before_backward=True, detailed=detailed), respond)

    def run(self, plan: Plan, respond: Callable[[TargetRun], int]) -> int:
        process, progress = self.process, self.output.progress
        try:
            if process.standstill is not None:
                return process.standstill.answer(plan, respond, progress)
            progress("Loading torch", 0, 0)
            process.before_user_code()

            def leave(outcome: int | BaseException) -> None:
                progress.close()
                process.leave(outcome)

            from gradtrace_cli.run.target_run import TargetRun

            leaving = leave if process.owned else None
            host = Host(progress, process.say, leaving, process.write, process.rerun, process.spawned)
            run = TargetRun(self.target, plan, host, respond)
            process.stop_script = run.prepare_to_stop
            progress.close()  # the script may have bars of its own
            return run.run()
        finally:
            progress.close()

    def saved_inquiry(self) -> Inquiry:
        trace, options = load_trace(Path(self.target.where)), self.options
        suggestions = self.process.suggestions
        suggestions.saved, suggestions.run = self.target.where, trace.about.get("command", "TARGET")
        again = suggestions.command([word for word in self.process.arguments if word != self.target.where], live=True)
        inquiry = Inquiry(trace, how_to_run=f"Run this where the model is:\n  {again}")
        invocation = options.invocation
        changes = {
            "--edit": options.edits,
            "--step": options.step not in (1, int(step) if (step := trace.about.get("step", "")).isdecimal() else 1),
            "--device": options.device,
            "--train or --eval": options.train is not None,
            "--input": invocation.inputs,
            "--weights": invocation.weights,
            "--reduce": options.reduce,
            "--seed": options.seed,
            "Another --to": options.to and not _are_the_roots(inquiry, options.to),
        }
        for flag, given in changes.items():
            if given:
                raise inquiry.needs_graph(flag)
        return inquiry
