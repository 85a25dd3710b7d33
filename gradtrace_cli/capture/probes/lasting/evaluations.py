"""Looks closely at the first few evaluations that each line makes, however late in the run they come."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.models import kind_of
from gradtrace_cli.capture.probes.lasting.effects import EffectTest
from gradtrace_cli.capture.probes.lasting.follower import Follower
from gradtrace_cli.capture.probes.lasting.model_facts import key_of, parameters_in
from gradtrace_cli.capture.probes.lasting.results import Results, measures_error
from gradtrace_cli.capture.probes.lasting.stale_copies import StaleCopies
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.loop.events import NOTHING, Around, CountedCall, ModelCall, OptimizerStep
from gradtrace_cli.model.modes import CopyUpdated, Evaluation, Resampled
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.wrappers import unwrap_module

_LOOKS_AT_A_LINE = 2
_MOST_OPERATIONS = 5_000  # that are followed between two backward calls, and on to the end of the pass
_MOST_LOOKS = 64
_SAMPLES_ON_PURPOSE = 5  # a script that only wonders whether its results vary takes fewer

_Line = tuple[int, CodePosition, bool]  # the model's key, the place of the call, and the model's mode


class Evaluations(Follower):
    """The probe that sees what an evaluation does inside the model, and what becomes of its result."""

    provides = (Evaluation, CopyUpdated, Resampled)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._looks: Counter[_Line] = Counter()
        self._copies = StaleCopies(self.forward)
        self._stale: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._differentiated: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._with_dropout: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._facts: weakref.WeakKeyDictionary[nn.Module, tuple[bool, int | None]] = weakref.WeakKeyDictionary()
        self._has_optimizers = False  # without any, the script updates its weights by hand
        # Since the last backward call
        self._open: dict[_Line, Evaluation] = {}
        self._optimizers: dict[int, int | None] = {}  # by the id of an evaluation, that of its model
        self._results, self._operations = Results(), 0
        self._inputs: Counter[object] = Counter()
        self._trained_ran = False
        # During a pass
        self._running: Evaluation | None = None
        self._test: EffectTest | None = None
        self._hidden: list[int] = []

    def around_model(self, call: ModelCall) -> Around:
        if not self.session.listening:
            return NOTHING
        model = unwrap_module(call.model)
        self.safely(self._before_pass, model, torch.is_grad_enabled())
        self.session.settle_mode()
        return self._seeing_pass(model, call) if self._open or self._with_dropout else NOTHING

    @contextmanager
    def _seeing_pass(self, model: nn.Module, call: ModelCall) -> Iterator[None]:
        try:
            yield
            self.safely(self._after_pass, model, call)
        finally:
            self._running, self._test, self._hidden = None, None, []

    def prepare_operation(self, call: OperationCall) -> None:
        if self._test is not None:
            self.safely(self._test.before, call)

    def after_operation(self, call: OperationCall) -> None:
        if self._open:
            self.safely(self._follow, call)

    @contextmanager
    def around_backward(self, counted: CountedCall) -> Iterator[None]:
        if self._open:
            self.safely(self._close, self._results.behind(tensors_in(counted.call.roots)))
        self._inputs.clear()
        self._trained_ran = False
        yield

    def step_began(self, step: OptimizerStep) -> None:
        self._has_optimizers = True
        if step.outer is None:
            self.safely(self._copies.before_step, step.optimizer)

    def sum_up(self, has_ended: bool) -> None:
        for evaluation in self._open.values():
            evaluation.is_last_word = has_ended and not self._trained_ran
        self.safely(self._close, set() if has_ended else None)
        for model in list(self._stale):
            self.safely(self._look_for_update, model)

    def _before_pass(self, model: nn.Module, has_grad: bool) -> None:
        has_weights, optimizer = self._facts_of(model)
        if not has_weights:  # a loss or an activation
            return
        self._trained_ran |= optimizer is not None
        if self._operations > _MOST_OPERATIONS:
            self._close(None)
        # Two models that one optimizer trains are parts of one.
        self._hidden = [number for number, other in self._optimizers.items() if other is None or other != optimizer]
        if model.training and has_grad:
            self._differentiated.add(model)
            return
        line = (key_of(model), self.here(), model.training)
        if line not in self._open and self._looks[line] < _LOOKS_AT_A_LINE and self._looks.total() < _MOST_LOOKS:
            self._begin_look(model, line, optimizer)
        self._running = self._open.get(line)

    def _facts_of(self, model: nn.Module) -> tuple[bool, int | None]:
        """Whether it has parameters, and the key of an optimizer that trains it."""
        facts = self._facts.get(model)
        if facts is None or not self.forward.backward_calls:  # its optimizer may be made yet
            facts = self._facts[model] = bool(parameters_in(model)), self._optimizer_of(model)
        return facts

    def _optimizer_of(self, model: nn.Module) -> int | None:
        keys = self.forward.optimizer_keys()
        return min((keys[id(parameter)] for parameter in parameters_in(model) if id(parameter) in keys), default=None)

    def _begin_look(self, model: nn.Module, line: _Line, optimizer: int | None) -> None:
        keys = [self.records.of(parameter).key for parameter in parameters_in(model)]
        evaluation = self._open[line] = Evaluation(key_of(model), kind_of(model), keys, line[1].site, model.training)
        evaluation.is_adapted = self._has_optimizers and optimizer is None and model in self._differentiated
        self._looks[line] += 1
        self._optimizers[id(evaluation)] = optimizer
        evaluation.stale = self._copies.state_of(model) if self._optimizer_of(model) is None else None
        if evaluation.stale is not None:
            self._stale.add(model)
        elif model in self._stale:
            self._look_for_update(model)
        self._test = EffectTest(model)
        self.session.attend(self)

    def _follow(self, call: OperationCall) -> None:
        self._operations += 1
        self._results.follow(call, self._hidden)
        if self._test is not None:
            self._test.after(call)
        if self._running is not None and measures_error(call.operation.name) and call.outputs[0].numel() == 1:
            self._running.scored_at = call.origin.where.site  # the model was given its labels

    def _after_pass(self, model: nn.Module, call: ModelCall) -> None:
        if self._running is not None:
            self._results.add_predictions(id(self._running), tensors_in(call.result))
            self._running.effects += self._test.found.values() if self._test else ()
            if any(effect.is_random for effect in self._running.effects):
                self._with_dropout.add(model)
        if model in self._with_dropout and not (model.training and _has_graph(call.result)):
            self._count_input(model, next(tensors_in((call.args, call.kwargs)), None))

    def _count_input(self, model: nn.Module, batch: Tensor | None) -> None:
        """Samples are drawn by one pass after another, or by one pass over copies of the input."""
        if batch is None or not is_plain(batch) or not batch.dim() or not batch.numel() or batch.is_complex():
            return
        rows = batch.reshape(len(batch), -1).float()
        prints = (rows * torch.linspace(1, 2, rows.shape[1], device=rows.device)).sum(1).tolist()
        seen = key_of(model), hash(tuple(prints))
        self._inputs[seen] += 1
        copies = Counter(prints).values()
        is_tiled = len(set(copies)) == 1 and min(copies) >= _SAMPLES_ON_PURPOSE
        if is_tiled or self._inputs[seen] >= _SAMPLES_ON_PURPOSE:
            self._with_dropout.discard(model)
            self.session.emit(Resampled(key_of(model)))

    def _close(self, trained_on: set[int] | None) -> None:
        """`trained_on` is None if no loss has come yet to tell."""
        trained_on = self._results.in_graphs() if trained_on is None else trained_on
        for evaluation in self._open.values():
            evaluation.scored_at = evaluation.scored_at or self._results.scored_at.get(id(evaluation))
            evaluation.feeds_training = id(evaluation) in trained_on
            self.session.emit(evaluation)
        self._open, self._optimizers, self._results, self._operations = {}, {}, Results(), 0
        self.session.attend(self, False)

    def _look_for_update(self, model: nn.Module) -> None:
        if self._copies.state_of(model) is None:
            self._stale.discard(model)
            self.session.emit(CopyUpdated(key_of(model)))


def _has_graph(result: object) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(result))
