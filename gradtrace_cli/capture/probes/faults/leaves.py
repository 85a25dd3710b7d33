"""Describes the circumstances of each leaf: its values, its module, and what the script did to it."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable, Iterable
from types import FrameType

from torch import Tensor, nn

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.models import NamedParameter
from gradtrace_cli.capture.records import TensorRecord
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.evidence import LeafState
from gradtrace_cli.model.trace import Site
from gradtrace_cli.numerics.layouts import flattened, is_plain
from gradtrace_cli.numerics.transfers import fetched
from gradtrace_cli.source.positions import TORCH, CodePosition
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.shards import local_weights
from gradtrace_cli.torch_compat.tensors import version_of
from gradtrace_cli.torch_compat.wrappers import is_torch_layer

_SAMPLE = 16


class LeafStates(Probe):
    """A probe that describes each leaf which is, or may be meant to be, trained."""

    provides = (LeafState,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._made_in_forward: set[int] = set()  # keys
        self._freezing_defaults: dict[int, tuple[str, str]] = {}
        self._unfreeze_attempts: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "__setattr__", self._set_attribute)

    def after_operation(self, call: OperationCall) -> None:
        if call.operation.name != "Parameter":
            return
        key = self.records.of(call.result).key
        if call.origin.call is not None:
            self._made_in_forward.add(key)
        if not call.result.requires_grad and (default := self._unchosen_flag(call.frame)) is not None:
            self._freezing_defaults[key] = default

    def before_backward(self, checked: CheckedCall) -> Iterable[LeafState]:
        built, models = checked.built, checked.built.snapshot.models
        optimized = {self.records.of(parameter).key for parameter in self.forward.optimized}
        owners = {id(parameter.tensor): parameter for parameter in models.parameters}
        attempts = {id(p): site for module, site in self._unfreeze_attempts.items() for p in module.parameters()}
        found = []
        for index, record in built.records.items():
            if record in self.forward.promoted:  # gradtrace made it require grad, so nothing is meant to train it
                continue
            tensor, facts = record.tensor, built.trace.tensors[index].facts
            if tensor is None or facts is None:
                continue
            if facts.parameter or facts.requires_grad or facts.key in optimized:
                state = LeafState(index, facts)
                state.unfreeze_attempt = attempts.get(id(tensor))
                self._add_history(state, record, owners.get(id(tensor)))
                _add_place_in_model(state, owners.get(id(tensor)), built)
                found.append((state, tensor))
        learning = [(state, local_weights(tensor)) for state, tensor in found if state.facts.requires_grad]
        _read_values([(state, tensor) for state, tensor in learning if is_plain(tensor)])
        return [state for state, _ in found]

    def _add_history(self, state: LeafState, record: TensorRecord, owner: NamedParameter | None) -> None:
        """How the leaf was made, frozen and written to."""
        state.ever_unfrozen = record.ever_unfrozen
        state.made_in_forward = record.key in self._made_in_forward
        state.freezing_default = self._freezing_defaults.get(record.key)
        if record.last_write is not None:
            how, where = record.last_write
            state.written_at, state.loaded = where.site, how == "copy"
        elif owner is not None and record.where is not None:
            state.loaded = is_torch_layer(owner.module)  # such a layer would have drawn its values in place

    def _set_attribute(self, original: Callable[..., None], module: nn.Module, name: str, value: object) -> None:
        original(module, name, value)
        if name == "requires_grad" and value is True and self.session.listening:
            self._unfreeze_attempts[module] = self.session.here().site

    def _unchosen_flag(self, frame: FrameType | None) -> tuple[str, str] | None:
        """If a function of torch's has made a frozen parameter: its name, and a flag that it has on by default and
        that its caller left alone."""
        called = None
        while frame is not None and (kind := self.forward.positions.code_of(frame).kind) <= TORCH:
            called = frame if kind == TORCH else called
            frame = frame.f_back
        if frame is None or called is None:
            return None
        syntax = CodePosition(None, self.forward.positions.code_of(frame), frame.f_lasti).syntax
        names = called.f_code.co_varnames[1 : called.f_code.co_argcount]
        if not isinstance(syntax, ast.Call) or any(keyword.arg is None for keyword in syntax.keywords):
            return None
        given = {*names[: len(syntax.args)], *(keyword.arg for keyword in syntax.keywords)}
        flags = [name for name in names if called.f_locals.get(name) is True]
        return (called.f_code.co_name, flags[0]) if flags and given.isdisjoint(flags) else None


def _add_place_in_model(state: LeafState, owner: NamedParameter | None, built: TraceBuilder) -> None:
    """A leaf is unregistered if it is reached through a model's attribute, and is not among its parameters."""
    holder = owner.model if owner else built.trace.tensors[state.tensor].name or ""
    state.unregistered = any(holder.startswith(f"{variable}.") for variable in built.snapshot.models.variables)
    state.training = owner is None or owner.module.training


def _read_values(leaves: list[tuple[LeafState, Tensor]]) -> None:
    """An update through .data leaves the version as it was, so some values are read too."""
    flats = [flattened(tensor) for _, tensor in leaves]
    samples = fetched([flat[:: max(1, flat.numel() // _SAMPLE)] for flat in flats])
    doubtful = []
    for (state, tensor), flat, sample in zip(leaves, flats, samples, strict=True):
        state.fingerprint = (version_of(tensor), str(sample))
        state.all_zero = False
        if not any(sample):
            doubtful.append((state, flat.any().reshape(1)))
    for (state, _), (has_value,) in zip(doubtful, fetched([found for _, found in doubtful]), strict=True):
        state.all_zero = not has_value
