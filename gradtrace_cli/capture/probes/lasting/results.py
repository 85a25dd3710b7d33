"""Follows what becomes of the result of an evaluation: whether it is scored, and whether it is trained on.

That tells a validation from the other passes without grad mode: a GAN's samples and an agent's actions are held against
no target, and the results of teachers, references and target networks go into the next loss.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.model.trace import Site
from gradtrace_cli.torch_compat.tensors import base_of

_LOSSES = re.compile(r".*_loss|.*cross_entropy.*")
_COMPARES = re.compile(r"eq|ne|isclose")
_SUBTRACTS = re.compile(r"r?sub|subtract")
_MEASURES = re.compile(r"abs|pow|square|(linalg_)?(vector_)?norm")
_SUMMARISES = re.compile(r"mean|sum|std|var|median|quantile|cov|histc|bincount")


class Stage(Enum):
    """What a tensor is to the evaluation that it was computed from."""

    PREDICTION = auto()
    DIFFERENCE = auto()  # from a target
    ERROR = auto()  # of each sample, or whether each is right
    OTHER = auto()  # it only depends on the predictions


Trail = dict[int, Stage]  # by the number of an evaluation


class Results:
    """The tensors that were computed from the results of some evaluations."""

    def __init__(self) -> None:
        self._trails = WeakIdKeyDictionary()
        self.scored_at: dict[int, Site] = {}  # by evaluation

    def add_predictions(self, evaluation: int, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._trails[tensor] = {**self._trails.get(tensor, {}), evaluation: Stage.PREDICTION}

    def behind(self, tensors: Iterable[Tensor]) -> set[int]:
        return {evaluation for tensor in tensors for evaluation in self._trails.get(tensor, ())}

    def in_graphs(self) -> set[int]:
        """The evaluations that may yet reach a loss."""
        return self.behind([tensor for tensor in self._trails if tensor.requires_grad])

    def follow(self, call: OperationCall, hidden: Iterable[int]) -> None:
        """The `hidden` evaluations have had their results put into another model, whose errors are not theirs."""
        inputs, outputs = call.inputs, call.outputs
        trails: list[Trail] = [self._trails.get(tensor, {}) for tensor in inputs]
        if not any(trails) or not outputs:
            return
        targets = [tensor for tensor, trail in zip(inputs, trails, strict=True) if not trail and tensor.numel() > 1]
        merged: Trail = {}
        for tensor, trail in zip(inputs, trails, strict=True):
            for evaluation, stage in trail.items():
                after = _stage_after(call.operation.name, stage, tensor, targets, outputs[0])
                if merged.get(evaluation) is not Stage.ERROR:
                    merged[evaluation] = after
        merged.update((evaluation, Stage.OTHER) for evaluation in hidden if evaluation in merged)
        for evaluation, stage in merged.items():
            if stage is Stage.ERROR and outputs[0].numel() == 1:
                self.scored_at.setdefault(evaluation, call.origin.where.site)
        for output in outputs:
            self._trails[output] = merged
            if call.writes and (base := base_of(output)) is not None:
                self._trails[base] = {**self._trails.get(base, {}), **merged}


def measures_error(name: str) -> bool:
    """Fewer than all losses: a divergence is also taken between two models, which scores neither."""
    return bool(_LOSSES.fullmatch(name))


def _stage_after(name: str, stage: Stage, operand: Tensor, targets: list[Tensor], output: Tensor) -> Stage:
    if stage is Stage.DIFFERENCE:
        return Stage.ERROR if _MEASURES.fullmatch(name) else Stage.PREDICTION
    if stage is not Stage.PREDICTION:
        return stage
    if targets and (measures_error(name) or _COMPARES.fullmatch(name)):
        return Stage.ERROR
    if _SUBTRACTS.fullmatch(name) and any(target.shape == operand.shape for target in targets):
        return Stage.DIFFERENCE
    if _SUMMARISES.fullmatch(name) and output.shape[:1] != operand.shape[:1]:  # over the samples
        return Stage.OTHER
    return stage
