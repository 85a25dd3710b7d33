"""The quick ways through `paths` and `flow`, against plain autograd on each branch of a model."""

import pytest
import torch
from torch import nn

import gradtrace_cli as gt
from gradtrace_cli.replay.low_rank import LowRankGradient
from gradtrace_cli.torch_compat.nodes import shows_saved_tensors


class TwoBranches(nn.Module):
    def __init__(self, stem, width):
        super().__init__()
        self.stem, self.left, self.right = stem, nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        h = self.stem(x)
        return self.left(h).sin().sum(), self.right(h).cos().sum()


def flat_gradient(loss, tensors):
    gradients = torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.to_dense().flatten() for gradient in gradients]).double()


def shares_of_branches(losses, tensors):
    left, right = (flat_gradient(loss, tensors) for loss in losses)
    total = left + right
    return [(part @ total / (total @ total)).item() for part in (left, right)]


def flow_of_branches(t, source=None):
    shares = {row.module: row.share for row in t.flow(source).modules}
    return [shares["left"], shares["right"]]


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}, {"sparse": True}], ids=str)
def test_flow_through_an_embedding_whose_table_is_used_again(settings):
    torch.manual_seed(0)
    model, ids = TwoBranches(nn.Embedding(5, 4, **settings), 4), torch.tensor([[0, 1, 1, 3], [3, 3, 2, 1]])
    table = model.stem.weight

    def losses():
        left, right = model(ids)
        return left, right, (table + 1).square().sum()  # so the padding's row has a gradient too

    left, right, penalty = (flat_gradient(loss, [table]) for loss in losses())
    total = left + right + penalty
    with gt.trace(model) as t:
        sum(losses()).backward()
    expected = [(part @ total / (total @ total)).item() for part in (left, right)]
    assert flow_of_branches(t, table) == pytest.approx(expected, rel=1e-5)
    assert "extra backward passes" not in str(t.flow(table).remarks)


def test_large_matrix_products():
    torch.manual_seed(0)
    model, x = TwoBranches(nn.Linear(300, 300), 300), torch.randn(200, 300, requires_grad=True)
    from_x, from_all = (shares_of_branches(model(x), tensors) for tensors in ([x], [x, *model.parameters()]))
    with gt.trace(model) as t:
        sum(model(x)).backward()
    assert flow_of_branches(t) == pytest.approx(from_all, rel=1e-5)
    assert sorted(row.share for row in t.paths(x).rows) == pytest.approx(sorted(from_x), rel=1e-5)


PROJECTIONS = {
    "linear": lambda x, weight: nn.functional.linear(x, weight.T, weight[0]),
    "a view of a product": lambda x, weight: (x.flatten(0, 1) @ weight).view(3, 2, 9),
    "a scaled product": lambda x, weight: torch.addmm(weight[0], x.flatten(0, 1), weight, alpha=2),
    "a view that moves the columns": lambda x, weight: (x.flatten(0, 1) @ weight[:, :6]).view(4, 9),
}


@pytest.mark.parametrize("top", [1, 10])
@pytest.mark.parametrize("projection", PROJECTIONS)
def test_paths_through_the_pieces_of_one_product(projection, top):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 5, requires_grad=True), torch.randn(5, 9)

    def terms():
        first, _, second, third = PROJECTIONS[projection](x, weight).split([2, 1, 4, 2], -1)
        return first.sin().sum(), second.cos().sum(), second.tanh().sum(), third.square().sum()

    parts = sorted((flat_gradient(term, [x]) for term in terms()), key=torch.norm, reverse=True)
    with gt.trace() as t:
        sum(terms()).backward()
    found = t.paths(x, top=top)
    for row, part in zip(found.rows, parts[:top], strict=True):
        assert torch.tensor(row.grad.values).flatten().tolist() == pytest.approx(part.tolist(), abs=1e-4)
    assert not found.remarks


SHOWS_SAVED = shows_saved_tensors()  # older torch takes the long way


@pytest.fixture
def spared(monkeypatch):
    """The weights whose gradient `flow` has held as two factors."""
    weights, init = [], LowRankGradient.__init__
    monkeypatch.setattr(LowRankGradient, "__init__", lambda own, *args: weights.append(args[0]) or init(own, *args))
    return weights


class Tied(TwoBranches):
    """The table is also the head of both branches, and the left one is entered twice."""

    def forward(self, ids, head_learns=True):
        h, head = self.stem(ids), self.stem.weight if head_learns else self.stem.weight.detach()
        ends = self.left(self.left(h).tanh()), self.right(h)
        return [nn.functional.linear(end, head).div(8).sin().sum() for end in ends]


@pytest.mark.parametrize("size", [1, 1e-25, 1e20])
@pytest.mark.parametrize("settings", [{}, {"padding_idx": 1}, {"sparse": True}], ids=str)
def test_flow_from_weights_that_multiply_few_rows(settings, size, spared):
    torch.manual_seed(0)
    model, ids = Tied(nn.Embedding(90, 70, **settings), 70), torch.tensor([[0, 1], [3, 3]])
    parameters = list(model.parameters())
    total = flat_gradient(sum(model(ids)), parameters)
    norm = total.norm().item()
    expected = [(flat_gradient(loss, parameters) @ total).item() / norm**2 for loss in model(ids, head_learns=False)]
    with gt.trace(model) as t:
        (sum(model(ids)) * size).backward()
    assert flow_of_branches(t) == pytest.approx(expected, rel=1e-5)
    assert len(spared) == (3 if SHOWS_SAVED else 0)
    assert t.flow().norm == pytest.approx(norm * size, rel=1e-5, abs=0) and not t.flow().remarks


def test_flow_from_a_weight_whose_rows_nearly_cancel(spared):
    torch.manual_seed(0)
    model = TwoBranches(nn.Identity(), 32)
    x = torch.randn(32) + 1e-3 * torch.randn(2, 32)
    with gt.trace(model) as t:
        (model.left(x) * torch.tensor([[1.0], [-1.0]])).sum().backward()
    exact = (x[0].double() - x[1].double()).norm().item() * 32**0.5
    assert t.flow(model.left.weight).norm == pytest.approx(exact, rel=1e-5)
    assert len(spared) == (1 if SHOWS_SAVED else 0)


def test_an_infinite_gradient_of_a_table_stays_infinite():
    table = nn.Embedding(30, 30)
    with gt.trace(table) as t:
        (table(torch.tensor([2])) * torch.inf).sum().backward()
    assert t.flow().norm == torch.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flow_through_a_layer_norm_of_narrow_values(dtype):
    torch.manual_seed(0)
    model, x = TwoBranches(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), 8), torch.randn(5, 8)
    model.stem[1].to(dtype).weight.data.uniform_(0.5, 2)
    with gt.trace(model) as t, torch.autocast("cpu"):
        losses = model(x)
        sum(losses).backward()
    assert flow_of_branches(t) == pytest.approx(shares_of_branches(losses, list(model.parameters())), abs=0.02)
    assert not t.flow().remarks


def test_a_hook_that_is_added_after_the_trace_is_seen():
    x = torch.ones(3, requires_grad=True)
    with gt.trace() as t:
        h = 2 * x
        (h + x).sum().backward()
    h.register_hook(lambda gradient: 5 * gradient)
    assert [row.grad.values for row in t.paths(x).rows] == [[10.0] * 3, [1.0] * 3]
