"""Builds evidence by hand, for testing rules without torch. Line numbers are all that a site needs."""

from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.model.evidence import Backward, Group, LeafState, OptimizerFacts
from gradtrace_cli.model.trace import Cut, Edge, Grad, Location, Node, Site, Tensor, TensorFacts, Trace
from gradtrace_cli.model.updates import GradEvent


def line(number):
    return Site((Location("train.py", number),))


def optimizer(*keys, key=100):
    return OptimizerFacts(key, line(key), [Group(list(keys))])


class Graph:
    """A backward call. A leaf's key, and its line, is its index."""

    def __init__(self):
        self.trace, self.evidence = Trace(), []

    def leaf(self, name, grad=1.0, reached=True, frozen_at=None, model="model", **state):
        index = len(self.trace.tensors)
        facts = TensorFacts(index, frozen_at is None, True, True, "", model, line(index), frozen_at and line(frozen_at))
        if reached and frozen_at is None:
            self._add("AccumulateGrad", index, grad, (4,), name).facts = facts
        else:
            self.trace.add_tensor(Tensor(None, 0, (4,), name=name, facts=facts))
        self.evidence.append(LeafState(index, facts, **state))
        return index

    def op(self, grad_fn, at, inputs, grad=1.0, shape=(4,), name=None):
        """`inputs` gives the norm of the gradient that goes back to each input, in the order of their slots."""
        node = self._add(grad_fn, at, grad, shape, name).node
        for slot, (tensor, norm) in enumerate(inputs.items()):
            self.trace.edges.append(Edge(tensor, node, slot, Grad(norm, (4,), nans=int(norm != norm))))
        self.trace.roots = [len(self.trace.tensors) - 1]
        return self.trace.roots[0]

    def cut(self, kind, at, upstream, into, added=False):
        consumers = tuple(self.trace.tensors[tensor].node for tensor in into)
        cut = Cut(kind, kind, line(at), line(at), upstream=tuple(upstream), consumers=consumers, feeds_root=True)
        cut.added_at = consumers if added else ()
        self.trace.cuts.append(cut)

    def backward(self, *evidence, **fields):
        return Backward(self.trace, evidence=[*self.evidence, *evidence], **{"ran": "error" not in fields, **fields})

    def _add(self, grad_fn, at, grad, shape, name):
        self.trace.nodes.append(Node(grad_fn, len(self.trace.nodes), line(at)))
        found = Grad(grad, shape, nans=int(grad != grad))
        self.trace.add_tensor(Tensor(len(self.trace.nodes) - 1, 0, shape, "float32", name=name, grad=found))
        return self.trace.tensors[-1]


def event(action, at, norms, by=None, **fields):
    return GradEvent(action, line(at), norms, by, **fields)


def step(by, at=50):
    return event("step", at, dict.fromkeys(by.keys, 1.0), by)


def judge(rule, *happenings, ended=False):
    """What one rule alone makes of some backward calls and events."""
    checker = Checker([rule])
    for happening in happenings:
        if isinstance(happening, Backward):
            checker.add_backward(happening)
        else:
            checker.add_event(happening)
    return checker.findings(ended)


def said(findings):
    return [(finding.severity, finding.location.line) for finding in findings]
