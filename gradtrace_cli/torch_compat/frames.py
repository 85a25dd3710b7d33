"""What the names of torch's own functions on a call stack mean."""

from __future__ import annotations

from types import FrameType

import torch

from gradtrace_cli.torch_compat.features import in_some_versions

# These are only compared with names on the stack. Under another name, a cut is described in more general words.
in_some_versions("_load_from_state_dict", "_save_to_state_dict", "_higher_order_ops", "_contextlib")

# Functions that cut a history on the user's behalf: the kind of cut, and the name that the user knows.
CUTTING_FUNCTIONS = {
    "sample": ("sample", ".sample()"),
    "load": ("copy", "load_state_dict()"),
    "_load_from_state_dict": ("copy", "load_state_dict()"),
    "_save_to_state_dict": ("copy", "state_dict()"),
    "__deepcopy__": ("copy", "copy.deepcopy()"),
    "vector_to_parameters": ("copy", "vector_to_parameters()"),
}
# Under a torch function mode, this makes a function of torch's enter itself a second time.
REDISPATCH = "handle_torch_function"


def is_in_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def is_control_flow(frame: FrameType) -> bool:
    """Whether a frame belongs to one of torch's operators that take functions."""
    return str(frame.f_globals.get("__name__")).startswith(("torch._higher_order_ops", "torch.nn.attention"))


def is_leaving_block(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__exit__"


def is_entering_no_grad(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__enter__" and isinstance(frame.f_locals.get("self"), torch.no_grad)


def decorated_function(frame: FrameType) -> object:
    """The function under `@torch.no_grad()`, if this is the decorator's frame. Its name differs between versions."""
    return frame.f_locals.get("func") if frame.f_code.co_filename.endswith("_contextlib.py") else None
