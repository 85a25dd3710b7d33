"""Follows the `.grad` of one optimizer's parameters from backward to the step."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from gradtrace_cli.model.history import Track
from gradtrace_cli.monitoring.readings import Gradient, Loss, Reading
from gradtrace_cli.numerics.gauge import Gauge, Numbers
from gradtrace_cli.torch_compat.shards import local_gradient, local_weights, piece_of, stored_gradient
from gradtrace_cli.torch_compat.straight_path import StraightPath
from gradtrace_cli.torch_compat.training import shard_of, write_marks

MOST_CALLS = 4096  # in one step; an optimizer that never steps would collect them for ever

_GRAD = attrgetter("grad")


class OptimizerMeter:
    """The norms of one optimizer's gradients, as backward leaves them and as the step uses them."""

    def __init__(self, parameters: list[Tensor], track: Track, gauge: Gauge) -> None:
        self.parameters, self.track = parameters, track
        self.identities = set(map(id, parameters))
        self.losses: deque[Loss] = deque(maxlen=MOST_CALLS)  # those whose gradient is in `.grad`
        self.expects_thorough = True  # of the next `read`. It only saves time.
        self._gauge = gauge
        self.has_pieces = any(map(piece_of, parameters))  # which are slower to get at
        self._shards = tuple(map(shard_of, parameters))
        self._gradient: Gradient | None = None
        self._marks: list[tuple[int, int]] = []  # of the gradients, when they were measured
        self._is_clipping = False  # from the first clipping after a backward call until the step
        self._was_changed_unmarked = False  # once the script has written through `.data`, the marks prove nothing
        self._path: StraightPath | None = None  # from the backward call at which they were measured

    def weights(self) -> list[Tensor]:
        return list(map(local_weights, self.parameters)) if self.has_pieces else self.parameters

    def before_backward(self) -> None:
        marks = self._marks_of(self._gradients())
        if marks != self._marks:  # they were cleared
            self.losses.clear()
            self._gradient, self._marks = None, marks

    def after_backward(self, losses: Sequence[Loss], scale: Numbers | None) -> bool:
        """Gives whether the call reached these parameters."""
        is_reached = self._measure_if_changed(scale)
        if is_reached:
            self.losses += losses
            self._is_clipping = False
            self._path = StraightPath() if self.expects_thorough or self._was_changed_unmarked else None
        return is_reached

    def before_clipping(self) -> None:
        """Whatever has changed the gradient since backward, such as a division or an all-reduce, was not clipping."""
        if not self._is_clipping:
            self._is_clipping = True
            self._measure_if_changed(None)

    def read(self, scale: Numbers | None, thorough: bool) -> Reading:
        """Call as the step begins. `scale` is the factor that is still in the gradients.

        Unless `thorough`, gradients whose marks show no write since they were measured are not measured again.
        """
        gradients, arrived = self._gradients(), self._gradient
        marks = self._marks_of(gradients)
        is_untouched = marks == self._marks
        if arrived is not None and is_untouched and not (thorough or self._was_changed_unmarked):
            used = arrived
        elif arrived is not None and is_untouched and self._path and self._path.has_led_here():
            used = Gradient(arrived.norms, scale)
        else:
            used = Gradient(self._gauge.norms(gradients), scale)
        if arrived is None or (not is_untouched and self._are_others(marks)):
            arrived = used
        elif is_untouched and used.norms != arrived.norms:  # through `.data`
            self._was_changed_unmarked = True
        reading = Reading(self.track, list(self.losses), arrived, used, shards=self._shards)
        if len(marks) < len(gradients):
            reading.frozen = [at for at, parameter in enumerate(self.parameters) if not parameter.requires_grad]
        self.losses.clear()
        self._gradient, self._marks, self._is_clipping, self._path = None, marks, False, None
        return reading

    def _gradients(self) -> list[Tensor | None]:
        return list(map(local_gradient if self.has_pieces else _GRAD, self.parameters))

    def _marks_of(self, gradients: list[Tensor | None]) -> list[tuple[int, int]]:
        return write_marks(list(map(stored_gradient, self.parameters)) if self.has_pieces else gradients)

    def _are_others(self, marks: list[tuple[int, int]]) -> bool:
        """A gradient that the script has put there itself is not a clipped form of the one that backward left."""
        return bool(marks) and [mark[0] for mark in marks] != [mark[0] for mark in self._marks]

    def _measure_if_changed(self, scale: Numbers | None) -> bool:
        gradients = self._gradients()
        marks = self._marks_of(gradients)
        if marks == self._marks:
            return False
        self._gradient, self._marks = Gradient(self._gauge.norms(gradients), scale), marks
        return True
