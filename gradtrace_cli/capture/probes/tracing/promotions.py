"""Makes tensors require grad for `--from`, and keeps the script from noticing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.forward import Forward
from gradtrace_cli.capture.live_graph import walk_back
from gradtrace_cli.capture.operations import Operation, Role
from gradtrace_cli.capture.records import TensorRecord, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import (
    AccumulateGrad,
    base_of,
    creation_order,
    grad_fn_of,
    next_creation_order,
    send_without_history,
)


def only_through_promotion(forward: Forward, tensors: Sequence[Tensor]) -> bool:
    """Whether these tensors, which require grad, would not in a plain run."""
    if not forward.promoted or not tensors:
        return False
    nodes = (node for node, _ in walk_back(map(grad_fn_of, tensors)))
    leaves = itertools.chain(
        (t for t in tensors if t.is_leaf), (n.variable for n in nodes if type(n) is AccumulateGrad)
    )
    return all(forward.records.get(leaf) in forward.promoted for leaf in leaves)


class Promotions(Probe):
    """A probe that makes tensors require grad, and shields the operations which would then fail."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._promoted = self.forward.promoted
        self._last_written: dict[TensorRecord, int] = {}  # nodes made before this used an earlier value of the tensor

    def install(self, patches: Patches) -> None:
        patches.wrap(DataLoader, "__iter__", self._start_loading)

    def promote(self, tensor: Tensor, name: str) -> None:
        if not tensor.requires_grad and not tensor.is_inference():
            tensor.requires_grad_(True)
            self._promoted[self.records.of(tensor)] = name

    def prepare_operation(self, call: OperationCall) -> None:
        if self._promoted:
            call.function = partial(self._shielded, call.operation, call.function)

    def start_afresh(self) -> None:
        """The gradients are dropped, or an optimizer would train a frozen parameter, and clipping would count it."""
        for freed in [record for record in self._promoted if record.tensor is None]:
            del self._promoted[freed]
        for leaf in self.leaves():
            leaf.grad = None

    def remarks_about(self, built: TraceBuilder) -> Iterator[str]:
        trace = built.trace
        promoted = {index: record for index, record in built.records.items() if record in self._promoted}
        if promoted:
            names = ", ".join(dict.fromkeys(self._promoted[record] for record in promoted.values()))
            yield f"{names} did not require grad, so gradtrace turned that on."
        for index, record in promoted.items():
            users = (built.graph.nodes[trace.edges[edge].consumer] for edge in trace.uses[index])
            if any(creation_order(user) < self._last_written.get(record, 0) for user in users):
                yield (
                    f"{trace.name_of(index)} was changed in place between its uses. Its gradient is the sum over its "
                    "values, as if each change had been made under torch.no_grad()."
                )

    def _start_loading(self, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        """Workers cannot send tensors that have history."""
        if not (loader.num_workers and self._promoted):
            return original(loader)
        with self.session.aside(), Patches() as undo:
            held = [t for t in tensors_in(getattr(loader.dataset, "__dict__", ())) if t.requires_grad]
            if only_through_promotion(self.forward, held):
                send_without_history(undo)
                self.forward.remarks.add(
                    "No gradient passes back through DataLoader workers. Name the batch, not the data set."
                )
            for leaf in self.leaves():
                undo.callback(leaf.requires_grad_, leaf.requires_grad)
                leaf.requires_grad_(False)
            return original(loader)

    def _shielded(self, operation: Operation, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an operation that was legal before gradtrace made a tensor require grad."""
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if kwargs.get("out") is not None:
            with torch.no_grad():
                return function(*args, **kwargs)
        if first is None or not first.requires_grad:
            return function(*args, **kwargs)
        if operation.role is Role.ESCAPE or (operation.name == "deepcopy" and not first.is_leaf):
            return function(first.detach(), *args[1:], **kwargs)
        if operation.role is Role.SET_REQUIRES_GRAD:
            turns_on = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if self._stands_in_for_flag(first, turns_on):
                return first
        elif (operation.in_place or kwargs.get("inplace")) and operation.role is Role.COMPUTE:
            base = self._promoted_leaf_under(first)
            if base is not None:
                return self._written(base, lambda: function(*args, **kwargs), list(tensors_in((args[1:], kwargs))))
        return function(*args, **kwargs)

    def _stands_in_for_flag(self, tensor: Tensor, turns_on: bool) -> bool:
        """The script sets `requires_grad`. True if torch would refuse that, because of a promotion's history."""
        if tensor.is_leaf:
            if turns_on:
                self._promoted.pop(self.records.of(tensor), None)  # it is the script's own from here on
            return False
        if not only_through_promotion(self.forward, [tensor]):
            return False
        if turns_on:
            tensor.retain_grad()  # the script takes it for a leaf, and may read its .grad
        return True

    def _promoted_leaf_under(self, tensor: Tensor) -> Tensor | None:
        """The promoted leaf that a tensor is, or is a view of."""
        base = tensor if self._is_promoted(tensor) else base_of(tensor)
        return base if base is not None and base.is_leaf and self._is_promoted(base) else None

    def _written(self, leaf: Tensor, write: Callable[[], Any], operands: list[Tensor]) -> Any:
        record, learning = self.records.of(leaf), [tensor for tensor in operands if tensor.requires_grad]
        if learning and torch.is_grad_enabled() and not only_through_promotion(self.forward, learning):
            # The write gives it a real history, which a leaf cannot have. A copy takes over as the leaf.
            earlier = leaf.requires_grad_(False).clone()
            self.promote(earlier, self._promoted.pop(record))
            leaf.copy_(earlier)
            return write()
        self._last_written[record] = next_creation_order()
        with torch.no_grad():
            return write()

    def _is_promoted(self, tensor: Tensor) -> bool:
        return self.records.get(tensor) in self._promoted

    def leaves(self) -> list[Tensor]:
        return [tensor for record in self._promoted if (tensor := record.tensor) is not None and tensor.is_leaf]
