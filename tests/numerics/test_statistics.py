"""Shares at junctions, by each route through the meter, against float64 arithmetic on the branches themselves."""

import math

import pytest
import torch

import gradtrace_cli as gt


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("size", "factors"),
    [
        (5000, [1, 1e-5]),
        (5000, [1, -0.999]),
        (5000, [3, 1, 2]),
        (5000, [1e-30, 2e-30]),
        (100, [1] * 600),
        (3, [1] * 600),
    ],
    ids=["lopsided", "cancelling", "three", "tiny", "many", "many with values"],
)
def test_branch_shares_and_cosines(size, factors, hooked):
    torch.manual_seed(0)
    common = torch.randn(size)
    branches = [factor * (common + 0.01 * torch.randn(size)) for factor in factors]
    w = torch.zeros(size, requires_grad=True)
    if hooked:
        w.register_hook(lambda grad: 2 * grad)
    with gt.trace() as t:
        sum((w * branch).sum() for branch in branches).backward()
    total = w.grad.double()
    expected = sorted((b.double().norm().item(), (b.double() @ total / (total @ total)).item()) for b in branches)
    [junction] = t.fanin("w").junctions
    found = sorted((branch.grad.norm, branch.share) for branch in junction.branches)
    assert [norm for norm, _ in found] == pytest.approx([norm for norm, _ in expected], rel=1e-6, abs=0)
    assert sorted(share for _, share in found) == pytest.approx(sorted(share for _, share in expected), rel=1e-4)
    assert (junction.adjustment is not None) == hooked


@pytest.mark.parametrize("angle", [0.3, 1.0, 1.5707, 2.5, 3.14])
@pytest.mark.parametrize("ratio", [1.0, 0.5, 0.01])
def test_two_large_branches_keep_their_digits_at_any_angle(angle, ratio):
    """Their shares come from three norms where that is safe, and from the values where it is not."""
    first, other = torch.linalg.qr(torch.randn(20_000, 2, generator=torch.Generator().manual_seed(0)))[0].T
    branches = [first.clone(), ratio * (math.cos(angle) * first + math.sin(angle) * other)]
    w = torch.zeros(20_000, requires_grad=True)
    with gt.trace() as t:
        sum((w * branch).sum() for branch in branches).backward()
    total = w.grad.double()
    expected = sorted((branch.double() @ total / (total @ total)).item() for branch in branches)
    found = sorted(branch.share for branch in t.fanin("w").junctions[0].branches)
    cancels = angle == 3.14 and ratio == 1  # float32 has rounded the sum itself
    assert found == pytest.approx(expected, rel=1e-2 if cancels else 2e-6, abs=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_huge_branch_that_is_mostly_zero_has_its_share(transposed):
    """A tied embedding's is such a one, and only its filled rows are read again."""
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(4201, 1000, generator=generator)
    few = torch.zeros(4201, 1000)
    few[[0, 77, 4200]] = dense[[0, 77, 4200]] + torch.randn(3, 1000, generator=generator)
    if transposed:
        dense = dense.T.contiguous().T
    w = torch.zeros(4201, 1000, requires_grad=True)
    with gt.trace() as t:
        torch.autograd.backward([w.view_as(w), w.view_as(w)], [few, dense])
    total = (few + dense).double()
    expected = [((branch * total).sum() / total.square().sum()).item() for branch in (few, dense)]
    assert sorted(branch.share for branch in t.fanin("w").junctions[0].branches) == pytest.approx(expected, rel=1e-5)
