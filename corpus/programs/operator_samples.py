"""Picks samples with a healthy gradient from torch's own tests of its operators."""

from functools import cache
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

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


class Sample:
    """Holds its tensors without history, so that each run makes leaves of its own and cuts nothing."""

    def __init__(self, info, sample):
        values, self._layout = tree_flatten((sample.input, sample.args, sample.kwargs))
        self._places = [place for place, value in enumerate(values) if _is_differentiable(value)]
        self._values = tree_map_only(torch.Tensor, torch.Tensor.detach, values)
        self._operator, self._finish = info.op, sample.output_process_fn_grad

    def run(self):
        """The operator's results, and the leaves that they were made from."""
        values = tree_map_only(torch.Tensor, torch.clone, self._values)
        leaves = [values[place].requires_grad_() for place in self._places]
        first, args, kwargs = tree_unflatten(values, self._layout)
        return self._finish(self._operator(first, *args, **kwargs)), leaves


def _is_healthy(sample):
    """Every input gets a finite gradient that is more than rounding, so any finding would be false."""
    torch.manual_seed(0)
    try:
        results, leaves = sample.run()
        loss = loss_of(results)
        gradients = torch.autograd.grad(loss, leaves)
        return bool(loss.isfinite()) and all(g.isfinite().all() and g.norm() > 1e-3 for g in gradients)
    except (RuntimeError, TypeError):
        return False


@cache
def healthy_samples(name):
    """The first healthy sample and the last, which has more of the optional arguments."""
    info = OPERATORS[name]
    torch.manual_seed(0)
    samples = [Sample(info, one) for one in islice(info.sample_inputs("cpu", DTYPE, requires_grad=True), MOST_TRIED)]
    healthy = [sample for sample in samples if _is_healthy(sample)]
    return healthy[:1] + healthy[1:][-1:]
