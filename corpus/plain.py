"""The oracle: programs are run by plain Python and plain autograd, with none of gradtrace."""

import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch

RESULT = Path("result.pt")


@dataclass
class Gradient:
    """The gradient of `watched` at the first backward call. `of_loss` says that the root is the variable `loss`."""

    value: torch.Tensor
    of_loss: bool


class _Reached(BaseException):
    pass


def _run(program, module):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    module.__file__ = str(program.path)
    main, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        with (
            mock.patch.object(sys, "argv", [str(program.path), *program.arguments]),
            mock.patch.object(sys, "path", [str(program.path.parent), *sys.path]),
        ):
            exec(compile(program.path.read_bytes(), str(program.path), "exec"), vars(module))
    finally:
        sys.modules["__main__"] = main


def take_result():
    """The file is removed, so that no run can pass on what an earlier one saved."""
    result = torch.load(RESULT)
    RESULT.unlink()
    return result


def plain_result(program):
    _run(program, ModuleType("__main__"))
    return take_result()


@lru_cache(maxsize=1)
def plain_gradient(program):
    module, found = ModuleType("__main__"), []
    backward, grad = torch.autograd.backward, torch.autograd.grad

    def at_backward(*args, **kwargs):
        with mock.patch.multiple(torch.autograd, backward=backward, grad=grad):
            backward(*args, **kwargs)
        found.append(module.watched.grad)
        raise _Reached

    def at_grad(*args, **kwargs):
        if not kwargs.get("create_graph") and hasattr(module, "loss"):
            raise _Reached
        return grad(*args, **kwargs)

    with mock.patch.multiple(torch.autograd, backward=at_backward, grad=at_grad), suppress(_Reached):
        _run(program, module)
    RESULT.unlink(missing_ok=True)
    (value,) = found or grad(module.loss, module.watched)
    assert value is not None and value.isfinite().all() and value.any(), "The program's own gradient is not healthy."
    return Gradient(value, of_loss=not found)
