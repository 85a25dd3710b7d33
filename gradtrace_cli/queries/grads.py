"""The gradient of any named tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradtrace_cli.model.naming import every_name
from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.subject import Subject


@dataclass
class NamedGrad:
    step: TensorInfo
    grad: Grad | None
    aliases: list[str]
    why_not: str | None = None


@dataclass
class Grads:
    trace: Trace
    tensors: list[NamedGrad]
    chosen: bool


def find_grads(subject: Subject, of: Sequence[str] = (), save: Path | None = None) -> Grads:
    trace = subject.trace
    wanted = _chosen(subject, of) if of else _named(trace)
    subject.record(tensors=set(wanted.values()) if save else ())
    if save:
        subject.save(save, wanted, {})
    aliases: dict[int, dict[str, None]] = defaultdict(dict)
    for tensor, alias in every_name(trace):
        aliases[tensor][alias] = None
    rows = []
    for name, tensor in wanted.items():
        absent = bool(of) and not trace.uses[tensor] and tensor not in trace.roots
        why_not = describe_absence(trace, tensor, name) if absent and len(wanted) < 20 else None
        others = [alias for alias in aliases[tensor] if alias != name]
        rows.append(NamedGrad(describe_tensor(trace, tensor, name), trace.tensors[tensor].grad, others, why_not))
    return Grads(trace, rows, bool(of))


def _chosen(subject: Subject, names: Sequence[str]) -> dict[str, int]:
    chosen = {}
    for name in names:
        if name.endswith("#*"):
            chosen.update({f"{name[:-1]}{n}": value for n, value in enumerate(subject.resolver.tensors(name), 1)})
        else:
            chosen[name] = subject.source(name)
    return chosen


def _named(trace: Trace) -> dict[str, int]:
    """Intermediates and inputs in forward order, then parameters, then what the loss does not depend on."""

    def rank(index: int) -> int:
        tensor = trace.tensors[index]
        return 2 if tensor.node is None else bool(tensor.facts and tensor.facts.parameter)

    named = [index for index, tensor in enumerate(trace.tensors) if tensor.name is not None]
    return {trace.name_of(index): index for index in sorted(named, key=rank)}
