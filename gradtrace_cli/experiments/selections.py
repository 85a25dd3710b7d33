"""Remembers how each batch and target was picked out of the data: by which slices, views and casts.

The prelude has these calls too, but forgets them at each backward call and step, and has a value only by replaying
all that led to it. A batch often outlives both, as when a GAN's two losses read it, so this record lasts as long as
its tensor does, and holds what that was picked from.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.model import operations
from gradtrace_cli.torch_compat.tensors import base_of

_PICKING = operations.VIEWS | operations.CASTS | {"getitem", "pad", "masked_fill", "index_select"}
_MOST_LINKS = 8
_MOST_HELD = 1 << 22  # elements of a source that a copy keeps alive


@dataclass
class Picking:
    """One step, such as a slice or a cast, that made a tensor without history from the elements of `source`."""

    source: Tensor
    earlier: Picking | None  # how that was picked
    call: OperationCall
    output: int
    depth: int

    def applied_to(self, tensor: Tensor) -> Tensor:
        """The same picking, from another tensor of the source's shape."""
        call = self.call
        if call.operation.name in operations.CASTS | {"masked_fill"}:
            return tensor
        return list(tensors_in(call.function(tensor, *call.args[1:], **call.kwargs)))[self.output]

    def chain(self) -> Iterator[Picking]:
        """This one, and those before it."""
        link: Picking | None = self
        while link is not None:
            yield link
            link = link.earlier


class Selections:
    """The record of how tensors without history were picked from others. An entry goes when its tensor does."""

    def __init__(self) -> None:
        self._links = WeakIdKeyDictionary()
        self._batches = WeakIdKeyDictionary()  # whether a tensor's rows are samples

    def add(self, call: OperationCall) -> None:
        name, source, outputs = call.operation.name, next(iter(call.args), None), call.outputs
        if name == "stack" and outputs:
            self._batches[outputs[0]] = _axis_of_stack(call) == 0
        if name not in _PICKING or not isinstance(source, Tensor) or call.writes or len(outputs) > _MOST_LINKS:
            return
        earlier = self.of(source)
        depth = 1 if earlier is None else earlier.depth + 1
        if name == "getitem" and outputs and _draws_rows(call.args[1]):
            self._batches[outputs[0]] = True
        for at, output in enumerate(outputs):
            is_cheap = base_of(output) is not None or source.numel() <= _MOST_HELD
            if output is not source and is_cheap and depth <= _MOST_LINKS:
                self._links[output] = Picking(source, earlier, replace(call, result=None, frame=None), at, depth)

    def of(self, tensor: Tensor) -> Picking | None:
        link: Picking | None = self._links.get(tensor)
        return link

    def starts_with_samples(self, tensor: Tensor) -> bool:
        """Whether its first axis was made by stacking examples, as a DataLoader does, or by drawing rows."""
        link = self.of(tensor)
        if self._batches.get(tensor):
            return True
        if link is None or link.call.operation.name not in operations.CASTS | {"getitem"}:
            return False
        return link.source.shape[:1] == tensor.shape[:1] and self.starts_with_samples(link.source)

    def forget(self) -> None:
        self._links.clear()


def _axis_of_stack(call: OperationCall) -> object:
    return call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else 0)


def _draws_rows(index: object) -> bool:
    return isinstance(index, Tensor) and index.dim() == 1
