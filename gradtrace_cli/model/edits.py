"""Reads `--edit "A via B: ACTION"`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from gradtrace_cli.model.errors import GradtraceError

_AMOUNTS_TAKEN = {"zero": 0, "scale": 1, "reverse": 0, "clip": 1, "clipnorm": 1, "nan_to_num": 0}
_ACTIONS = "zero, scale K, reverse, clip K, clipnorm K or nan_to_num"


@dataclass(frozen=True)
class Edit:
    """One `--edit "A via B: ACTION"`: a change to the gradient that a tensor gets from some of its uses."""

    text: str
    tensor: str
    via: str
    action: str
    amount: float = 0.0

    @property
    def linear(self) -> bool:
        return self.action in ("zero", "scale", "reverse")


EditPlan = dict[int, list[Edit]]  # by edge, in the order given


def parse_edit(text: str) -> Edit:
    # The last colon, because a name such as model.py:42 has one too.
    names, colon, action = text.rpartition(":")
    parts = re.split(r"\svia\s", names, maxsplit=1, flags=re.IGNORECASE)
    if not colon or len(parts) != 2 or not all(part.strip() for part in parts) or not action.split():
        raise GradtraceError(f'--edit "{text}" is not of the form "A via B: ACTION", as in "x via b1: scale 0.5".')
    verb, *amounts = action.lower().split()
    if verb not in _AMOUNTS_TAKEN:
        raise GradtraceError(f"--edit: there is no action '{verb}'. Use {_ACTIONS}.")
    if len(amounts) != _AMOUNTS_TAKEN[verb]:
        raise GradtraceError(f"--edit: '{verb}' takes {'one number' if _AMOUNTS_TAKEN[verb] else 'no number'}.")
    try:
        amount = float(amounts[0]) if amounts else 0.0
    except ValueError:
        amount = math.nan
    if not math.isfinite(amount) or (amount < 0 and verb != "scale"):
        kind = "a finite number" if verb == "scale" else "a finite number that is not negative"
        raise GradtraceError(f"--edit: '{verb}' needs {kind}, and got '{amounts[0]}'.")
    return Edit(text.strip(), parts[0].strip(), parts[1].strip(), verb, amount)
