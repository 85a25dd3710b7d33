"""Pushes a tangent forward through one node, given only its backward and what it saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.model import operations
from gradtrace_cli.replay.passes import Passes, plus
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.nodes import call_backward_of, custom_backward, saved_value
from gradtrace_cli.torch_compat.products import matrix_product
from gradtrace_cli.torch_compat.tensors import AutogradNode, Gradients


def _product(node: AutogradNode, left: Tensor | None, right: Tensor | None, left_name: str) -> Tensor | None:
    first = None if left is None else matrix_product(left, saved_value(node, "mat2"))
    return plus(first, None if right is None else matrix_product(saved_value(node, left_name), right))


def _mm(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    return _product(node, tangents[0], tangents[1], "self")


def _addmm(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    product = _product(node, tangents[1], tangents[2], "mat1")
    if product is not None and saved_value(node, "alpha") != 1:
        product = product * saved_value(node, "alpha")
    return plus(product, None if tangents[0] is None else tangents[0] * saved_value(node, "beta"))


def _convolution(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    image, weight, bias = tangents
    settings = [
        saved_value(node, name) for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    ]
    result = None if bias is None else bias.view(-1, *[1] * len(settings[0]))
    if image is not None:
        result = plus(result, torch.convolution(image, saved_value(node, "weight"), None, *settings))
    if weight is not None:
        result = plus(result, torch.convolution(saved_value(node, "input"), weight, None, *settings))
    return result


def _batch_norm(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    """Its Jacobian by the input is symmetric, so backward gives that part. A double backward costs ten times more."""
    d_image, d_weight, d_bias = tangents
    image = saved_value(node, "input")
    by_channel = (-1, *[1] * (image.dim() - 2))
    result = None if d_image is None else call_backward_of(node, [d_image], None)[0]
    if d_weight is not None:
        mean, inverse_std = saved_value(node, "result1"), saved_value(node, "result2")
        if not saved_value(node, "training"):
            mean = saved_value(node, "running_mean")
            inverse_std = (saved_value(node, "running_var") + saved_value(node, "eps")).rsqrt()
        result = plus(result, (image - mean.view(by_channel)).mul_((d_weight * inverse_std).view(by_channel)))
    return plus(result, None if d_bias is None else d_bias.view(by_channel))


def _attention(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    """The fused kernels have no double backward, so this differentiates the formula."""
    if saved_value(node, "dropout_p"):
        raise NotImplementedError("the dropout mask is known only to the kernel")
    query = saved_value(node, "query")
    dtype = torch.promote_types(query.dtype, torch.float32)

    def spread(tensor: Tensor) -> Tensor:  # grouped queries share key and value heads
        return tensor.to(dtype).repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)

    query, key, value = (spread(saved_value(node, name)) for name in ("query", "key", "value"))
    d_query, d_key, d_value = (None if tangent is None else spread(tangent) for tangent in tangents[:3])
    scale = saved_value(node, "scale") or 1 / math.sqrt(query.shape[-1])
    scores = query @ key.mT * scale
    for mask in (saved_value(node, "attn_mask"), saved_value(node, "attn_bias")):
        scores = scores if mask is None else scores + mask
    if saved_value(node, "is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    weights = scores.softmax(-1).nan_to_num(0.0)
    by_query = None if d_query is None else d_query @ key.mT * scale
    by_key = None if d_key is None else query @ d_key.mT * scale
    by_bias = tangents[3] if len(tangents) > 3 else None
    d_scores = plus(plus(by_query, by_key), by_bias)
    result = None if d_value is None else weights @ d_value
    if d_scores is not None:
        result = plus(result, weights * (d_scores - (weights * d_scores).sum(-1, keepdim=True)) @ value)
    return result


def _embedding(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    """A double backward would first make a gradient of the whole table."""
    indices = saved_value(node, "indices")
    rows = None if tangents[0] is None else torch.embedding(tangents[0], indices)
    if rows is not None and saved_value(node, "scale_grad_by_freq"):
        rows = rows / indices.flatten().bincount()[indices].unsqueeze(-1)
    # Where there is no padding, its index is -1, which torch shows as an unsigned number.
    padding = saved_value(node, "padding_idx")
    if rows is not None and 0 <= padding < 1 << 63:
        rows = rows.masked_fill((indices == padding).unsqueeze(-1), 0)
    return rows


def _layer_norm(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    """Without the weight, its Jacobian is symmetric, so backward's kernel gives that part."""
    values, shape, weight, mean, scale = (
        saved_value(node, name) for name in ("input", "normalized_shape", "weight", "result1", "result2")
    )
    result = None if tangents[1] is None else (values - mean) * scale * tangents[1]
    if tangents[0] is not None:
        ones = None if weight is None else torch.ones_like(weight)  # its type picks the kernel
        backward, only_input = torch.ops.aten.native_layer_norm_backward, [True, False, False]
        normalised = backward(tangents[0], values, shape, mean, scale, ones, None, only_input)[0]
        result = plus(result, normalised if weight is None else normalised * weight)
    return plus(result, tangents[2])


def _log_softmax(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    result: Tensor = saved_value(node, "result")
    tangent, axis = tangents[0], saved_value(node, "dim")
    if axis >= 1 << 63:  # torch shows a negative axis as an unsigned number
        axis -= 1 << 64
    return None if tangent is None else tangent - result.exp().mul_(tangent).sum(axis, keepdim=True)


def _add(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    alpha = saved_value(node, "alpha")
    return plus(tangents[0], tangents[1] if tangents[1] is None or alpha == 1 else tangents[1] * alpha)


def _mul(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    first = None if tangents[0] is None else tangents[0] * saved_value(node, "other")
    return plus(first, None if tangents[1] is None else tangents[1] * saved_value(node, "self"))


def _transpose(node: AutogradNode, tangents: Gradients) -> Tensor | None:
    return None if tangents[0] is None else tangents[0].t()


# Written out, these cost half of what a double backward does.
_RULES: dict[str, Callable[[AutogradNode, Gradients], Tensor | None]] = {
    "AddBackward0": _add,
    "MulBackward0": _mul,
    "TBackward0": _transpose,
    "MmBackward0": _mm,
    "AddmmBackward0": _addmm,
    "ConvolutionBackward0": _convolution,
    "NativeBatchNormBackward0": _batch_norm,
    "EmbeddingBackward0": _embedding,
    "NativeLayerNormBackward0": _layer_norm,
    "LogSoftmaxBackward0": _log_softmax,
}
# On real numbers, an elementwise function has a diagonal Jacobian, so its backward is also its forward derivative.
_ELEMENTWISE = tuple(f"{name}Backward0" for name in ("Tanh", "Sigmoid", "Relu", "Gelu", "Silu", "Pow", "Clone"))


class Tangents:
    """Pushes tangents forward through the nodes of one graph, a node at a time."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self._trace = passes, passes.graph.trace
        # The engine walks every node deeper than the tensor that it is asked for. Probes hang from this chain,
        # which is longer than any in the graph, or each double backward would walk the whole model.
        with torch.enable_grad():
            self._anchor = torch.zeros((), requires_grad=True, device="cpu")
            for _ in range(len(self._trace.nodes)):
                self._anchor = -self._anchor

    def push(self, node: int, tangents: dict[int, Tensor], outputs: Sequence[int]) -> Gradients:
        """From the tangents on some of a node's edges, those of some of its outputs. Raises if there is no way."""
        trace = self._trace
        found, made = trace.nodes[node], trace.tensors[outputs[0]]
        first = next(iter(tangents.values()))
        if not found.custom and found.op in operations.RESHAPES and made.shape is not None:
            return [first.reshape(made.shape)]
        if found.grad_fn in _ELEMENTWISE and first.is_floating_point() and first.dtype is getattr(torch, made.dtype):
            return self._passes.call_node(node, [first], list(tangents))
        rule = _attention if found.op == "attention" and not found.custom else _RULES.get(found.grad_fn)
        if rule is not None:
            live = self._passes.graph.nodes[node]
            by_slot = {trace.edges[edge].slot: tangent for edge, tangent in tangents.items()}
            result = rule(live, [by_slot.get(slot) for slot in range(len(live.next_functions))])
            return [None if result is None else result.to(getattr(torch, made.dtype)).expand(made.shape or ())]
        return self._by_double_backward(node, tangents, outputs)

    def _by_double_backward(self, node: int, tangents: dict[int, Tensor], outputs: Sequence[int]) -> Gradients:
        """Backward is u ↦ Jᵀu, so its own backward, whatever u is, gives t ↦ Jt."""
        passes, trace = self._passes, self._trace
        backward: Any = None
        if trace.nodes[node].custom:  # see through once_differentiable; the result is checked by the caller
            backward = getattr(custom_backward(passes.graph.nodes[node]), "__wrapped__", None)
        with torch.enable_grad():
            probes = {tensor: zeros + self._anchor for tensor in outputs if (zeros := passes.zeros(tensor)) is not None}
            if len(probes) < len(outputs):
                raise NotImplementedError("a jagged tensor has no one shape to probe with")
            given = [probes.get(tensor) for tensor in trace.outputs[node]]
            results = passes.call_node(node, given, list(tangents), backward)
        pairs = [(r, t) for r, t in zip(results, tangents.values(), strict=True) if r is not None and r.requires_grad]
        if not pairs:
            return [None] * len(outputs)
        roots, seeds = zip(*pairs, strict=True)
        pushed: Gradients = BackwardCall.for_gradients(roots, seeds, list(probes.values())).run()
        return pushed
