"""Notes the random state from which a torch call drew, so that a replay of the call draws the same numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.model import operations
from gradtrace_cli.numerics.layouts import ORDINARY
from gradtrace_cli.torch_compat.accelerators import without_cudnn
from gradtrace_cli.torch_compat.generators import Generators, seed_generators

_NEVER_DRAWING = frozenset().union(
    operations.VIEWS, operations.SUMS, operations.SCALINGS, operations.MATRIX_PRODUCTS, operations.SATURATING
)
_TORCHS_OWN = (type(torch.add), type(Tensor.add))


def may_draw(call: OperationCall) -> bool:
    """False for the commonest calls, since reading the generators twice takes longer than a small operation."""
    if call.operation.name not in _NEVER_DRAWING or type(call.function) not in _TORCHS_OWN:
        return True
    return any(type(tensor) not in ORDINARY for tensor in call.tensors)


@dataclass
class RandomState:
    """The state of the generators that one call may use: its own if it is given one, and otherwise the default ones."""

    state: Tensor | Generators
    own_device: torch.device | None = None  # of the generator that it is given

    @classmethod
    def for_call(cls, kwargs: Mapping[str, Any]) -> RandomState:
        own = kwargs.get("generator")
        return cls(own.get_state(), own.device) if isinstance(own, torch.Generator) else cls(Generators.now())

    def if_drawn_from(self, kwargs: Mapping[str, Any]) -> RandomState | None:
        """After the call: this state if the call drew random numbers, and None if it did not."""
        if isinstance(self.state, Generators):
            return None if self.state.equals(Generators.now()) else self
        return None if torch.equal(self.state, kwargs["generator"].get_state()) else self

    def restore(self, kwargs: dict[str, Any]) -> None:
        """Only inside `isolated`, which puts the default generators back. The user's own is replaced by a copy."""
        if isinstance(self.state, Generators):
            self.state.restore()
        else:
            kwargs["generator"] = torch.Generator(self.own_device).set_state(self.state)


@contextmanager
def recurrent_dropout_repeated(name: str, args: Sequence[Any]) -> Iterator[None]:
    """Around the replay of any call, and only inside `isolated`.

    cuDNN's recurrent layers draw from a state of their own. Two replays would differ, and the script's next step too.
    """
    # The dropout rate is the one float, and the training flag follows it.
    rates = (rate for rate, training in itertools.pairwise(args) if type(rate) is float and training is True)
    if name not in operations.RECURRENT_LAYERS or not args[0].is_cuda or not any(rates):
        yield
        return
    seed_generators(0)
    with without_cudnn():
        yield
