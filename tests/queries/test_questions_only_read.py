"""Any questions, in any order, give the same answers and leave the program as it was."""

import gc
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtrace_cli as gt


class Image(torch.Tensor):
    pass


class Counting(nn.Module):
    """Its forward pass has every kind of state."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("written", torch.zeros(4))
        self.register_buffer("assigned", torch.zeros(4))

    def forward(self, h):
        self.calls += 1
        self.written += h.detach().mean(0)
        self.assigned = self.assigned + 1
        random.random(), np.random.rand()
        return h.tanh()


class Program:
    def __init__(self):
        torch.manual_seed(0)
        self.model = model = nn.ModuleDict(
            {
                "block": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), Counting()),
                "skip": nn.Identity(),
                "spare": nn.Linear(4, 4),
            }
        )
        self.x = x = torch.randn(8, 4, requires_grad=True)
        far = [[[[torch.ones(2)]]]]  # beyond the search for names  # noqa: F841
        with gt.trace(model, edit="x via scaled: scale 2") as self.trace:
            scaled = x * 3
            hidden = scaled + checkpoint(model.block, scaled, use_reentrant=False)
            hidden.retain_grad()
            hidden.register_hook(lambda g: g.clamp(-0.05, 0.05) + 0 * torch.rand(()))
            image = model.skip(hidden * 1).as_subclass(Image)
            image.retain_grad()
            loss = (image * image).mean() + hidden.sin().mean()
            loss.backward()
        self.retained, self.loss = [hidden, image], loss

    def state(self):
        gradients = [t.grad for t in (self.x, *self.retained, *self.model.parameters())]
        tensors = [*gradients, *self.model.state_dict().values(), torch.get_rng_state()]
        values = [None if tensor is None else tensor.tolist() for tensor in tensors]
        return values, self.model.block[3].calls, random.getstate(), np.random.get_state()[1:3][1]


def saved(program):
    program.trace.save("asked.gtrace")
    with open("asked.gtrace", "rb") as file:
        return file.read()


QUESTIONS = {
    "leaves": lambda p: p.trace.leaves(),
    "grads": lambda p: p.trace.grads(),
    "grads of a far name": lambda p: p.trace.grads("far[0][0][0][0]"),
    "grads of a stranger": lambda p: p.trace.grads(torch.ones(3)),
    "grads by module": lambda p: p.trace.grads(sort="ratio", depth=1),
    "grads along an axis": lambda p: p.trace.grads("hidden[2:]", "x", along=0),
    "paths from a part": lambda p: p.trace.paths("x[1]"),
    "flow from a part": lambda p: p.trace.flow("x[:, 0]"),
    "grad": lambda p: p.trace.grad("scaled").tolist(),
    "ancestry": lambda p: p.trace.ancestry("x", "hidden"),
    "fanin": lambda p: p.trace.fanin(),
    "paths": lambda p: p.trace.paths("x"),
    "paths via a module with no node": lambda p: p.trace.paths("scaled", via="skip"),
    "paths by edge": lambda p: p.trace.paths("hidden", by="edge"),
    "paths by length": lambda p: p.trace.paths("x", by="length"),
    "flow": lambda p: p.trace.flow(),
    "split by term": lambda p: p.trace.split("term"),
    "split by a named term": lambda p: p.trace.split(term="image", of="x"),
    "split by sample": lambda p: p.trace.split("sample", norms=True, top=2),
    "split by position": lambda p: p.trace.split("sample", at="hidden[1:]", axis=1, of="x"),
    "memory": lambda p: p.trace.memory("module"),
    "check": lambda p: p.trace.check(),
    "why": lambda p: p.trace.why("spare.weight"),
    "render": lambda p: p.trace.render(source="x").dot(),
    "save": saved,
    "plain paths": lambda p: gt.paths(p.x, p.loss),
    "plain branches": lambda p: [branch.grad.tolist() for branch in gt.branch_grads(p.x, p.loss)],
}


def frozen(answer):
    return answer.to_json() if hasattr(answer, "to_json") else answer


@pytest.fixture(scope="module")
def asked_alone():
    return {}


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(sorted(QUESTIONS)), min_size=4, max_size=12))
@pytest.mark.slow
def test_any_questions_in_any_order_give_the_same_answers_and_change_nothing(asked_alone, names):
    for name in set(names) - {*asked_alone, "save"}:
        asked_alone[name] = frozen(QUESTIONS[name](Program()))
    program = Program()
    expected = {**asked_alone, "save": saved(program)}  # a file holds keys that differ from run to run
    before = program.state()
    answers = [QUESTIONS[name](program) for name in names]
    # They are read only now, so that a later question has had its chance to change an earlier answer.
    assert [frozen(answer) for answer in answers] == [expected[name] for name in names]
    assert program.state() == before


def test_a_retained_gradient_stays_wherever_the_program_keeps_it_and_after_gc_freeze():
    x = torch.tensor(2.0, requires_grad=True)
    kept = {"layers": [[x * number for number in range(100)]]}
    for tensor in kept["layers"][0]:
        tensor.retain_grad()
    del tensor
    loss = sum(kept["layers"][0])
    gc.freeze()
    try:
        assert len(gt.branch_grads(x, loss)) == 100
    finally:
        gc.unfreeze()
    assert all(tensor.grad is None for tensor in kept["layers"][0])


def test_no_question_scans_the_garbage_collector(monkeypatch):
    program = Program()
    monkeypatch.delattr(gc, "get_objects")
    assert all(QUESTIONS[name](program) for name in ("grad", "paths", "flow", "plain paths", "plain branches"))
