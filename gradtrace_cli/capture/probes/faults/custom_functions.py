"""Finds the lines at which a custom Function's backward returns nothing usable."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtrace_cli.capture.events import CheckedCall
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.model.evidence import BackwardReturn
from gradtrace_cli.model.trace import norm_or_zero
from gradtrace_cli.source.positions import USER
from gradtrace_cli.source.returns import return_line
from gradtrace_cli.torch_compat.nodes import custom_backward


class BackwardReturns(Probe):
    """A probe that finds the `return` of each custom backward which gave no usable gradient."""

    provides = (BackwardReturn,)

    def after_backward(self, checked: CheckedCall) -> Iterator[BackwardReturn]:
        """For each edge that a custom backward left empty, zero or not finite."""
        trace = checked.seen.trace
        for index, edge in enumerate(trace.edges):
            if trace.nodes[edge.consumer].custom and not 0 < norm_or_zero(edge.grad) < math.inf:
                backward = custom_backward(checked.built.graph.nodes[edge.consumer])
                location = None if backward is None else return_line(backward)
                if location is not None and self.forward.positions.kind_of_file(location.file) == USER:
                    yield BackwardReturn(index, location)
