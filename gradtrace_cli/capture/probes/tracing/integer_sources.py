"""Follows every integer tensor to what is made from it, for the shell and `gt.trace`, which get a name late."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.records import Identity
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model import operations

_MOST_SOURCES = 64  # of one tensor; a running total of a data set's labels would have them all


@dataclass(eq=False)
class _Source:
    tensor: weakref.ref[Tensor]
    made: list[Identity] = field(default_factory=list)
    is_followed: bool = True  # all the way


class IntegerSources(Probe):
    """A probe that finds, for each integer tensor, the first differentiable tensors made from it."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._sources = WeakIdKeyDictionary()  # by integer tensor
        self._behind = WeakIdKeyDictionary()  # by tensor without history: the sources that it was made from
        self._used: set[_Source] = set()  # in this forward pass
        self._has_met_integers = False

    def after_operation(self, call: OperationCall) -> None:
        sources: set[_Source] = set()
        for tensor in call.inputs:
            if not tensor.requires_grad and (self._has_met_integers or not tensor.is_floating_point()):
                sources.update(self._of(tensor))
        if not sources:
            return
        for output in call.outputs:
            if output.requires_grad:
                self._used |= sources
                for source in sources:
                    source.made.append(self.records.identify(output))
            elif call.operation.name in operations.LOOKUPS or len(sources) > _MOST_SOURCES:
                for source in sources:  # a command would have made a frozen embedding's result require grad
                    source.is_followed = False
            else:
                self._behind[output] = sources

    def start_afresh(self) -> None:
        for source in self._used:
            source.made.clear()
        self._used.clear()

    def first_made_from(self, tensor: Tensor, built: TraceBuilder) -> int | None:
        """The first tensor of the graph that was made from it, if that is known."""
        source = self._sources.get(tensor)
        made = source.made if source is not None and source.is_followed else []
        return next((built.index_of_holder(*found) for found in made if built.node_of(found) is not None), None)

    def add_all_to(self, built: TraceBuilder) -> None:
        """Lets each integer tensor of a trace stand for the first differentiable one that was made from it."""
        snapshot = built.snapshot
        for index, tensor in list(snapshot.objects.items()):
            if not tensor.requires_grad and (made := self.first_made_from(tensor, built)) is not None:
                snapshot.made_from_integers.setdefault(index, made)

    def _of(self, tensor: Tensor) -> list[_Source]:
        behind = self._behind.get(tensor, ())
        found = [source for source in behind if source.is_followed and source.tensor() is not None]
        if not (tensor.is_floating_point() or tensor.is_complex()):
            self._has_met_integers = True
            found.append(self._sources.setdefault(tensor, _Source(weakref.ref(tensor))))
        return found
