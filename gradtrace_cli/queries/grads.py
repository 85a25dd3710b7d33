"""The gradient of any named tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from gradtrace_cli.model.naming import every_name
from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.common.picking import pick_many, single_names
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.question import Answer, Flag, Question, Save

_MOST_EXPLAINED = 20


@dataclass
class NamedGrad:
    step: TensorInfo
    grad: Grad | None
    aliases: list[str]
    why_not: str | None = None


@dataclass
class Grads(Answer):
    tensors: list[NamedGrad]
    chosen: bool


@dataclass
class GradsQuestion(Question[Grads]):
    """Show any intermediate's gradient. Bare, list every name."""

    of: Annotated[list[str] | None, Flag("--of", "NAME", "Only this tensor, or a glob such as '*.mlp'.")] = None
    save: Save = None
    one_pass = True

    @property
    def sources(self) -> Sequence[str]:
        return single_names(self.of)

    def answer(self, inquiry: Inquiry) -> Grads:
        trace = inquiry.trace
        wanted = _chosen(inquiry, self.of) if self.of else _named(trace)
        inquiry.measure_and_save(self.save, wanted)
        aliases: dict[int, dict[str, None]] = defaultdict(dict)
        for tensor, alias in every_name(trace):
            aliases[tensor][alias] = None
        explains = bool(self.of) and len(wanted) < _MOST_EXPLAINED
        rows = []
        for name, tensor in wanted.items():
            absent = not trace.uses[tensor] and tensor not in trace.roots
            why_not = describe_absence(trace, tensor, name) if absent and explains else None
            others = [alias for alias in aliases[tensor] if alias != name]
            rows.append(NamedGrad(describe_tensor(trace, tensor, name), trace.tensors[tensor].grad, others, why_not))
        return Grads(trace, inquiry.remarks, rows, bool(self.of))


def _chosen(inquiry: Inquiry, names: Sequence[str]) -> dict[str, int]:
    chosen = {}
    for name in names:
        chosen.update(pick_many(inquiry, name) or {name: inquiry.source(name)})
    return chosen


def _named(trace: Trace) -> dict[str, int]:
    """Intermediates and inputs in forward order, then parameters, then what the loss does not depend on."""

    def rank(index: int) -> int:
        tensor = trace.tensors[index]
        if tensor.node is None:
            return 2
        return 1 if tensor.facts and tensor.facts.parameter else 0

    named = [index for index, tensor in enumerate(trace.tensors) if tensor.name is not None]
    return {trace.name_of(index): index for index in sorted(named, key=rank)}
