"""The quick ways through `paths` and `flow`, against plain autograd on each branch of a model."""

import pytest
import torch
from torch import nn

import gradtrace_cli as gt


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


def test_a_hook_that_is_added_after_the_trace_is_seen():
    x = torch.ones(3, requires_grad=True)
    with gt.trace() as t:
        h = 2 * x
        (h + x).sum().backward()
    h.register_hook(lambda gradient: 5 * gradient)
    assert [row.grad.values for row in t.paths(x).rows] == [[10.0] * 3, [1.0] * 3]
