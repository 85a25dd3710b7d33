"""Picks samples with a healthy gradient from torch's own tests of its operators."""

from functools import cache
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DTYPE = torch.float32
MOST_TRIED = 40

OPERATORS = {
    info.full_name: info for info in op_db if info.supports_autograd and DTYPE in info.supported_backward_dtypes("cpu")
}


def _is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def loss_of(results):
    """Random weights keep a result with a constant sum, such as a softmax, from having no gradient."""
    results = [result.to_dense() for result in tree_leaves(results) if _is_differentiable(result)]
    results = [torch.view_as_real(result.resolve_conj()) if result.is_complex() else result for result in results]
    first, second = (sum((result * torch.randn(result.shape)).sum() for result in results) for _ in range(2))
    return first + second


def _bind(info, sample):
    """The operator as a function of the sample's differentiable tensors, and fresh copies of those."""
    values, layout = tree_flatten((sample.input, sample.args, sample.kwargs))
    values = [
        value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value
        for value in values
    ]

    def operator(leaves):
        remaining = iter(leaves)
        filled = [next(remaining) if _is_differentiable(value) else value for value in values]
        first, args, kwargs = tree_unflatten(filled, layout)
        return sample.output_process_fn_grad(info.op(first, *args, **kwargs))

    return operator, [value for value in values if _is_differentiable(value)]


def _is_healthy(info, sample):
    """Every input gets a finite gradient that is more than rounding, so any finding would be false."""
    operator, leaves = _bind(info, sample)
    torch.manual_seed(0)
    try:
        loss = loss_of(operator(leaves))
        gradients = torch.autograd.grad(loss, leaves)
        return bool(loss.isfinite()) and all(g.isfinite().all() and g.norm() > 1e-3 for g in gradients)
    except (RuntimeError, TypeError):
        return False


@cache
def healthy_samples(name):
    """The first healthy sample and the last, which has more of the optional arguments."""
    info = OPERATORS[name]
    torch.manual_seed(0)
    samples = list(islice(info.sample_inputs("cpu", DTYPE, requires_grad=True), MOST_TRIED))
    healthy = [sample for sample in samples if _is_healthy(info, sample)]
    return healthy[:1] + healthy[1:][-1:]


def load(name, number):
    return _bind(OPERATORS[name], healthy_samples(name)[number])
