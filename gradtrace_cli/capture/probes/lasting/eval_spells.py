"""Notices when a model is trained in eval mode, and what it was put in that mode for."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.capture.live_graph import edge_of, walk_back
from gradtrace_cli.capture.models import kind_of
from gradtrace_cli.capture.probes.lasting.follower import Follower
from gradtrace_cli.capture.probes.lasting.model_facts import key_of, parameters_in, random_state
from gradtrace_cli.capture.records import next_order, tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.loop.events import NOTHING, Around, CountedCall, ModelCall, OptimizerStep
from gradtrace_cli.model.modes import EvalSpell
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import Root, grad_fn_of, version_of
from gradtrace_cli.torch_compat.wrappers import unwrap_module

_MARK_KEY = "gradtrace.pass"
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_DRAWS, _MOVES = "drew random numbers", "updated its running statistics"
_MOST_NODES = 2_000  # between a loss and the model's result


@dataclass(eq=False)
class _Spell:
    module: weakref.ref[nn.Module]  # whose eval() was called
    where: CodePosition
    facts: EvalSpell


class EvalSpells(Follower):
    """The probe that follows each model from a call of its `eval()` to the next of its `train()`."""

    provides = (EvalSpell,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._spells: weakref.WeakKeyDictionary[nn.Module, _Spell] = weakref.WeakKeyDictionary()  # of every part
        self._meant_to_train: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # By model and mode, what its first pass with grad mode on did.
        self._deeds: weakref.WeakKeyDictionary[nn.Module, dict[bool, set[str]]] = weakref.WeakKeyDictionary()
        self._with_graph: list[tuple[_Spell, CodePosition, int]] = []  # the passes since the last backward call
        self._trained: dict[_Spell, CodePosition] = {}  # since the last step, as is the next
        self._run_in_train_mode: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._steps = 0

    def mode_set(self, module: nn.Module, training: bool) -> None:
        if self.session.listening:
            self.safely(self._end_spell if training else self._begin_spell, unwrap_module(module))

    def around_model(self, call: ModelCall) -> Around:
        if not self.session.listening:
            return NOTHING
        model = unwrap_module(call.model)
        is_repeat = model.training and model in self._run_in_train_mode  # as of a cell, at each time step
        return NOTHING if is_repeat else self._seeing_pass(model, call)

    @contextmanager
    def _seeing_pass(self, model: nn.Module, call: ModelCall) -> Iterator[None]:
        has_grad = torch.is_grad_enabled()
        before = self.safely(self._state_if_new, model) if has_grad else None
        yield
        self.safely(self._after_pass, model, call.result, has_grad, before)

    @contextmanager
    def around_backward(self, counted: CountedCall) -> Iterator[None]:
        if self._with_graph:
            self.safely(self._sort_passes, counted.call.roots)
        yield

    def step_ended(self, step: OptimizerStep) -> None:
        if step.outer is None:
            self._steps += 1
            trained, self._trained = self._trained, {}
            for spell, where in trained.items():
                self.safely(self._count_step, spell, where, step)
            self._run_in_train_mode.clear()

    def _sort_passes(self, roots: Sequence[Root]) -> None:
        """A pass that the loss does not depend on is a validation without no_grad."""
        passes, self._with_graph = self._with_graph, []
        unreached = {mark for _, _, mark in passes}
        nodes = walk_back([edge[0] for edge in map(edge_of, roots) if edge is not None])
        for count, (node, _) in enumerate(nodes):
            unreached.discard(node.metadata.get(_MARK_KEY))
            if count == _MOST_NODES:
                unreached.clear()
            if not unreached:
                break
        for spell, where, mark in passes:
            if mark in unreached:
                _note_evaluation(spell, where)
            else:
                self._trained[spell] = where

    def _end_spell(self, module: nn.Module) -> None:
        self._meant_to_train.add(module)
        for part in module.modules():
            self._spells.pop(part, None)

    def _begin_spell(self, module: nn.Module) -> None:
        where, spell = self.here(), self._spells.get(module)
        if spell is None:
            was_meant = not self._meant_to_train.isdisjoint(module.modules())
            facts = EvalSpell(key_of(module), kind_of(module), where.site, self._steps, was_meant)
            spell = _Spell(weakref.ref(module), where, facts)
            self._spells.update(dict.fromkeys(module.modules(), spell))
        elif spell.module() is not module:
            return
        elif spell.facts.evaluated_at is None and where is not spell.where and not spell.facts.was_meant_to_train:
            spell.facts.is_setting = True
        elif spell.facts.steps:
            spell.facts.repeats += 1
        elif where is not spell.where:  # what follows this call tells what it is for
            spell.facts.evaluated_at = None

    def _state_if_new(self, model: nn.Module) -> tuple[bytes, list[int]] | None:
        return None if model.training in self._deeds.setdefault(model, {}) else _state_of(model)

    def _after_pass(self, model: nn.Module, result: object, has_grad: bool, before: tuple[object, ...] | None) -> None:
        if before is not None:
            changes = zip((_DRAWS, _MOVES), before, _state_of(model), strict=True)
            self._deeds[model][model.training] = {deed for deed, old, new in changes if old != new}
        if model.training:
            if has_grad:
                self._run_in_train_mode.add(model)
                self._meant_to_train.add(model)
        elif (spell := self._spells.get(model)) is not None:
            node = next(filter(None, map(grad_fn_of, tensors_in(result))), None)
            if node is not None:
                self._with_graph.append((spell, self.here(), node.metadata.setdefault(_MARK_KEY, next_order())))
            elif not has_grad:
                _note_evaluation(spell, self.here())

    def _count_step(self, spell: _Spell, where: CodePosition, step: OptimizerStep) -> None:
        """A part that is kept in eval mode while the model around it trains is frozen, and not forgotten."""
        module, facts = spell.module(), spell.facts
        parts = list(module.modules()) if module is not None else []
        if module is None or any(part.training or part in self._run_in_train_mode for part in parts):
            return
        stepped = set(map(id, parameters_of(step.optimizer)))
        own = [parameter for parameter in parameters_in(module) if id(parameter) in stepped and parameter.requires_grad]
        if not own:
            return
        facts.steps += 1
        if facts.steps == 1:
            facts.trained_at, facts.keys = where.site, [self.records.of(parameter).key for parameter in own]
            facts.layers = sorted({type(part).__name__ for part in parts if _depends_on_mode(part)})
            both = [deeds for part in parts if len(deeds := self._deeds.get(part, {})) == 2]
            facts.lost = sorted({deed for deeds in both for deed in deeds[True] - deeds[False]})
            self.session.emit(facts)


def _note_evaluation(spell: _Spell, where: CodePosition) -> None:
    """A validation calls eval() each time. A script that relies on the mode to last has set it on purpose."""
    facts = spell.facts
    if not facts.steps:
        facts.evaluated_at = facts.evaluated_at or where.site
    elif not facts.repeats and facts.evaluated_at == where.site:
        facts.is_setting = True


def _state_of(model: nn.Module) -> tuple[bytes, list[int]]:
    return random_state(), [version_of(buffer) for buffer in model.buffers()]


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, _DROPOUTS):
        return layer.p > 0
    if isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)):
        return layer.dropout > 0
    return vars(layer).get("track_running_stats") is True
