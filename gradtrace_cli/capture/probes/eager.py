"""Runs compiled code eagerly, and TorchScript unoptimized, so that each operation has a node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.jit import torchscript_optimized
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.wrappers import has_compiled_anything, is_compiler_loaded

_REMARK = "torch.compile was set to run eagerly, to show each operation. Compiled code may round differently."


class EagerCode(Probe):
    def install(self, patches: Patches) -> None:
        patches.enter_context(torchscript_optimized(False))
        patches.wrap(torch, "compile", self._compile)
        # Setting the stance imports the compiler, which takes a second, so it waits until there is a need.
        if is_compiler_loaded():
            patches.enter_context(torch.compiler.set_stance("force_eager"))
            if has_compiled_anything():
                self.forward.remarks.add(_REMARK)

    def _compile(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.session.listening and _REMARK not in self.forward.remarks:
            self.session.undo_at_exit(torch.compiler.set_stance("force_eager"))
            self.forward.remarks.add(_REMARK)
        return original(*args, **kwargs)
