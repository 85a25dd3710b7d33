"""Hooks the capture of a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradtrace_cli.loop.audience import Audience, Shield
from gradtrace_cli.loop.events import LoopSubscriber
from gradtrace_cli.torch_compat.patches import Patches


def hook_graph_capture(patches: Patches, audience: Audience, shield: Shield) -> None:
    """Subscribers hear before it begins and after it has ended, so that none of their kernels gets into the graph."""

    def begin(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        audience.tell(LoopSubscriber.graph_capture_began)
        try:
            original(*args, **kwargs)
        except BaseException:
            audience.tell(LoopSubscriber.graph_capture_ended)
            raise

    def end(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        finally:
            audience.tell(LoopSubscriber.graph_capture_ended)

    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", shield(begin))
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", shield(end))
