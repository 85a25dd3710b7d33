"""Globs, `.grad` and indices in names."""

import pytest
import torch

import gradtrace_cli as gt

SCRIPT = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(4)]
    model = nn.ModuleDict({"body": nn.ModuleDict({"h": nn.Sequential(*layers)})}).double()
    del layers
    x = torch.randn(40, 5, 3).double()
    h = model.body.h(x)
    out = h.cumsum(1) + x.sin()
    loss = (2 * out).square().mean()
    loss.backward()
"""


def names(result):
    return [tensor["name"] for tensor in result.json["tensors"]]


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.2.weight", [f"body.h.{n}.2.weight" for n in range(4)]),
        ("body.h.?", [f"body.h.{n}" for n in range(4)]),
        ("body.h.[12].0.b*", ["body.h.1.0.bias", "body.h.2.0.bias"]),
        ("h.{0-1,3}.{0}.bias", ["body.h.0.0.bias", "body.h.1.0.bias", "body.h.3.0.bias"]),
        ("model.body.h.3.*.bias", ["body.h.3.0.bias", "body.h.3.2.bias"]),
        ("*.3.2.bias.grad", ["body.h.3.2.bias"]),
        ("2 * out", ["2 * out"]),
    ],
)
def test_a_glob_picks_what_it_matches(gradtrace, write, glob, expected):
    assert names(gradtrace("grads", write(SCRIPT), "--of", glob, "--json")) == expected


def test_a_glob_that_matches_nothing_is_an_error(gradtrace, write):
    result = gradtrace("grads", write(SCRIPT), "--of", "*.mlp")
    assert (result.code, "'*.mlp' matches no name" in result.err) == (2, True)


def test_the_grad_of_a_tensor_means_the_tensor_also_once_it_has_one():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    w.grad = torch.tensor([50.0, 50.0])
    with gt.trace() as t:
        loss = w.square().sum()
        loss.backward()
    assert t.grads("w.grad").tensors[0].grad.values == [2, 4]
