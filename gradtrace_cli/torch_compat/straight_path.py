"""Tells when a script has gone straight from backward to the step, so that nothing can have changed a gradient.

    loss.backward()
    optimizer.step()

In any other case it takes a second read of all gradients to know, since torch does not count a write through `.data`.
"""

from __future__ import annotations

import dis
import sys
from types import CodeType

# Between the script's line and our hook, these only pass the call on. If torch moves them, no path counts as straight.
_PASSING_ON = (
    *("gradtrace_cli.", "contextlib", "torch._dynamo.eval_frame"),
    *("torch._tensor", "torch.autograd", "torch.optim.optimizer", "torch.optim.lr_scheduler"),
)
_PREPARING_A_CALL = ("POP_TOP", "LOAD_", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")

_VERDICTS: dict[tuple[int, int, int], tuple[CodeType, bool]] = {}  # by the code's id, since hashing it is slow


class StraightPath:
    """The way from one call of backward to a step. Make it in a hook of that call."""

    def __init__(self) -> None:
        self._code, self._start = _running_call()

    def has_led_here(self) -> bool:
        """Call from a hook of the step."""
        code, end = _running_call()
        if code is not self._code:
            return False
        key = id(code), self._start, end
        if key not in _VERDICTS:
            _VERDICTS[key] = code, _is_next_call(code, self._start, end)
        return _VERDICTS[key][1]


def _running_call() -> tuple[CodeType, int]:
    frame = sys._getframe()
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_PASSING_ON):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _is_next_call(code: CodeType, first: int, second: int) -> bool:
    way = [instruction for instruction in dis.get_instructions(code) if first < instruction.offset <= second]
    if not way or any(instruction.is_jump_target for instruction in way):
        return False
    return all(instruction.opname.startswith(_PREPARING_A_CALL) for instruction in way[:-1])
