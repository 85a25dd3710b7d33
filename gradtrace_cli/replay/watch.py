"""Lets a program's own backward calls run, records each, and passes what it saw to the judge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from gradtrace_cli.capture import evidence
from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.old_graphs import Leftovers
from gradtrace_cli.capture.session import Session
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.findings.judge import Judge
from gradtrace_cli.model.errors import TargetError
from gradtrace_cli.model.evidence import Observation
from gradtrace_cli.replay.paused import PausedProgram
from gradtrace_cli.replay.subject import LiveSubject


class Watch:
    def __init__(self, session: Session) -> None:
        self.judge = Judge()
        self.on_observation: Callable[[Observation, LiveSubject], None] | None = None
        self._session = session
        self._leftovers = Leftovers()
        session.optimizers.on_step = self.judge.step
        session.optimizers.lacks_gradient = self.judge.lacks_gradient

    def backward(self, paused: PausedProgram, subject: LiveSubject, keep_graph: bool = False) -> Any:
        """Run the program's own call. Whatever it raises is raised, after it has been looked into."""
        call = replace(paused.user_call, keep_graph=paused.user_call.keep_graph or keep_graph)
        seen = self._begin(paused, subject)
        seen.asked = [self._snapshot.index_of(tensor) for tensor in call.inputs] or None
        recorder = self._recorder(seen, subject)
        try:
            result = subject.watch(
                recorder, partial(self._session.run, call, paused.where), replace(call, seeds=paused.call.seeds)
            )
        except RuntimeError as error:
            self._end(seen, subject, paused, error, recorder)
            raise
        self._end(seen, subject, paused)
        return result

    def own_backward(self, paused: PausedProgram, subject: LiveSubject, sketching: bool = False) -> None:
        """For a root that the program does not, or will not, run backward from."""
        seen = self._begin(paused, subject)
        recorder = self._recorder(seen, subject)
        recorder.meter.sketching = sketching
        try:
            if subject.has_graph:
                subject.run_own_backward(recorder, keep_graph=True)
        except TargetError as error:
            self._end(seen, subject, paused, error.__cause__, recorder)
            raise
        self._end(seen, subject, paused)

    def last_look(self, paused: PausedProgram, subject: LiveSubject, error: BaseException | None = None) -> None:
        """The program has ended or died, and its variables may still explain something."""
        seen = self._begin(paused, subject)
        if error is not None:
            seen.error = str(error)
            seen.failure = evidence.find_failure(self._snapshot, seen.error)
            notes = list(self._session.observer.records.by_id.values())
            poisons = (
                note.poison for note in notes if note.poison and note.poison.nans and note.poison.source != "data"
            )
            # torch checks its arguments in places, and then a NaN shows as a complaint about them.
            if any(word in seen.error.lower() for word in ("nan", "between 0 and 1", "constraint", "finite")):
                seen.root_nonfinite = next(poisons, None)
        self._deliver(seen, subject)

    def _begin(self, paused: PausedProgram, subject: LiveSubject) -> Observation:
        assert subject.snapshot is not None
        snapshot = self._snapshot = subject.snapshot
        observer = self._session.observer
        seen = Observation(subject.trace, scaled=paused.scale != 1, optimizers=self._session.optimizers.describe_all())
        seen.grad_reads = [(snapshot.index_of_holder(*held), where.site) for where, held in observer.grad_reads.items()]
        observer.grad_reads.clear()
        evidence.describe_leaves(seen, snapshot)
        evidence.describe_layers(seen, snapshot)
        seen.accumulators = self._leftovers.accumulators(snapshot)
        seen.carried = self._leftovers.carried(snapshot, paused.where)
        return seen

    def _recorder(self, seen: Observation, subject: LiveSubject) -> Recorder:
        recorder, values = subject.new_recorder(), self._session.observer.values
        if values is not None and values.everything:
            recorder.after_node = partial(evidence.note_singular_value, seen, self._snapshot)
        return recorder

    def _end(
        self,
        seen: Observation,
        subject: LiveSubject,
        paused: PausedProgram,
        error: BaseException | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        snapshot, trace = self._snapshot, seen.trace
        seen.ran = error is None and subject.has_graph
        if error is not None and recorder is not None:
            seen.error = str(error)
            if "modified by an inplace operation" in seen.error:
                seen.overwrite = evidence.find_overwrite(snapshot, seen.error, recorder.ran)
            stuck = (
                at for at, node in enumerate(trace.nodes) if node.grad_fn == "NotImplemented" and not recorder.ran[at]
            )
            seen.stuck_at = max(stuck, default=None) if "not implemented" in seen.error else None
        self._describe_values(seen, snapshot, paused)
        evidence.find_backward_returns(seen, snapshot)
        if self.judge.calls == 1:  # once is enough, and gt.trace seldom gets this far
            seen.never_stepped = evidence.find_never_stepped(snapshot)
        self._leftovers.mark(snapshot, paused.where, paused.call.accumulate_grad)
        self._deliver(seen, subject)

    def _describe_values(self, seen: Observation, snapshot: Snapshot, paused: PausedProgram) -> None:
        seen.poison = {
            at: origin.poison for at, origin in enumerate(snapshot.origins) if origin is not None and origin.poison
        }
        roots = [snapshot.objects.get(root) for root in seen.trace.roots]
        for root in roots if all(r is not None for r in roots) else paused.user_call.roots:
            if isinstance(root, Tensor):
                note = self._session.observer.records.get(root)
                seen.root_nonfinite = seen.root_nonfinite or (note.poison if note else None)
                seen.root_is_zero = root.numel() == 1 and not root.is_meta and root.item() == 0

    def _deliver(self, seen: Observation, subject: LiveSubject) -> None:
        self.judge.observe(seen)
        if self.on_observation is not None:
            self.on_observation(seen, subject)
        del self._snapshot  # it holds the graph


def judge_once(subject: LiveSubject, paused: PausedProgram) -> None:
    """Give a trace its gradients, and the findings that one backward call can show."""
    watch = Watch(paused.session)
    try:
        watch.own_backward(paused, subject, sketching=True)
    except TargetError as error:
        subject.trace.note(f"{str(error).splitlines()[0]} The gradients past that point are missing.")
    subject.trace.findings = watch.judge.findings()
