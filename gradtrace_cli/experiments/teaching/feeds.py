"""Finds the sequences that a model reads: tokens that it looks up, and rows of features that a layer takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.entries import Slot, TapeEntry, reached_from
from gradtrace_cli.experiments.tape import Tape
from gradtrace_cli.model import operations

_MOST_FEEDS = 8
_LOOKUPS = ("embedding", "one_hot")
_LAYERS = {"linear", "bilinear", "rms_norm", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}.union(
    operations.LOOKUPS, operations.RECURRENT_LAYERS, operations.ATTENTION_LAYERS, operations.NORM_LAYERS
)


@dataclass(eq=False)
class Feed:
    """A batch of sequences, where the first layers read it. Either of the axes of its `grid` may be time."""

    slot: Slot
    readers: list[TapeEntry]  # the calls through which it reaches them
    values: Tensor
    feature_axis: int | None  # None for tokens

    @property
    def by_position(self) -> Tensor:
        """With the features last. A token is one feature."""
        return self.values[..., None] if self.feature_axis is None else self.values.movedim(self.feature_axis, -1)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.by_position.shape[:2])

    @property
    def tokens(self) -> Tensor | None:
        """Also for features that are one-hot."""
        rows = self.by_position
        if self.feature_axis is None:
            return self.values
        is_one_hot = ((rows == 0) | (rows == 1)).all() & (rows.sum(-1) == 1).all()
        return rows.argmax(-1) if is_one_hot else None


class FeedReplaced(Change):
    """A change of what the first layers read. Masks and targets that are made from the same data stay as they are."""

    def __init__(self, feed: Feed, by_position: Tensor) -> None:
        self._slot, self._readers = feed.slot, feed.readers
        self._values = by_position[..., 0] if feed.feature_axis is None else by_position.movedim(-1, feed.feature_axis)

    def call(self, entry: TapeEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if entry in self._readers:
            taped = entry.arguments[0]
            args = [
                self._values.contiguous() if was is self._slot else arg for was, arg in zip(taped, args, strict=True)
            ]
        return entry.function(*args, **kwargs)


def from_weights(tape: Tape) -> set[Slot]:
    """The modules' own tensors, and all that is computed from them."""
    held = (slot for entry in tape.entries for slot in entry.inputs)
    return reached_from(tape.entries, filter(tape.is_state_slot, held))


def feeds_of(tape: Tape) -> list[Feed]:
    weighted = tape.shared(from_weights)
    feeds: dict[Slot, Feed] = {}
    for entry in tape.entries:
        slot = next(iter(entry.arguments[0]), None)
        if not isinstance(slot, Slot) or slot in weighted:
            continue
        is_tokens = entry.name in _LOOKUPS and len(slot.shape) == 2
        is_features = len(slot.shape) == 3 and slot.dtype.is_floating_point and is_layer(entry, weighted)
        if slot in feeds and (is_tokens or is_features):
            feeds[slot].readers.append(entry)
        elif (is_tokens or is_features) and len(feeds) < _MOST_FEEDS:
            axis = None if is_tokens else 1 if "conv" in entry.name else 2
            feeds[slot] = Feed(slot, [entry], tape.value(slot), axis)
    return list(feeds.values())


def before_preparing(feed: Feed, tape: Tape) -> Feed | None:
    """For features that the model computes from an input of the same shape, as by centring them: that input."""
    before = tape.up_to([feed.slot])
    source = next(
        (slot for slot in before.inputs if (slot.shape, slot.dtype) == (feed.slot.shape, feed.slot.dtype)), None
    )
    if feed.feature_axis is None or source is None:
        return None
    readers = [entry for entry in before.entries if source in entry.inputs and entry.outputs[0].dtype == source.dtype]
    return Feed(source, readers, tape.value(source), feed.feature_axis)


def is_layer(entry: TapeEntry, weighted: set[Slot]) -> bool:
    """Whether a call mixes features, as a product with a weight does. A bias or a scale does not."""
    if entry.name in ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"):
        return entry.inputs[-1] in weighted and not (entry.name == "einsum" and entry.inputs[0] not in weighted)
    has_layers_name = entry.name in _LAYERS or any(word in entry.name for word in ("conv", "Transformer", "Attention"))
    return entry.is_opaque or has_layers_name


def other_values(by_position: Tensor, where: Tensor, taken_from: Tensor) -> Tensor:
    """With the positions `where` given other values, from among those at the positions `taken_from`.

    The masks are on the CPU, and so is the work, since each pick by a mask would wait for a device.
    """
    changed = by_position.to("cpu", copy=True)
    pool, old = changed[taken_from], changed[where]
    first, second = (pool[torch.randint(len(pool), (len(old),), device="cpu")] for _ in range(2))
    unlike_first = pool[(pool != pool[0]).any(-1)][:1]
    new = torch.where((first == old).all(-1, keepdim=True), second, first)
    for fallback in (pool[:1], unlike_first):  # one of these two differs from any value
        if len(fallback):
            new = torch.where((new == old).all(-1, keepdim=True), fallback, new)
    changed[where] = new
    return changed.to(by_position.device)
