"""What gradtrace knows about operations: one table for every part of the program.

An operation goes by its plain name. That is the same for the function that the user calls (`view`, `view_`) and for
its node (`ViewBackward0`), and where the two differ, both are listed.
"""

from __future__ import annotations

import re
from functools import cache

LEAF_NODE = "AccumulateGrad"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Every element is kept, in the same order.
RESHAPES = _names("view view_as reshape reshape_as reshape_alias flatten unflatten ravel squeeze unsqueeze alias")
# Every element is kept once, in any order.
REARRANGEMENTS = RESHAPES | _names("t T mT transpose permute movedim swapaxes contiguous")
# Elements are picked or repeated, and none is computed.
VIEWS = REARRANGEMENTS | _names("expand expand_as as_strided select slice narrow split chunk unbind detach data clone")

ADDITIONS = _names("add radd sub rsub subtract stack")
# The result is a sum of the inputs' elements, each with a fixed weight.
SUMS = ADDITIONS | REARRANGEMENTS | _names("neg sum mean cat to clone expand")
SCALINGS = _names("mul div")
STATISTICS = _names("mean sum std var std_mean var_mean norm linalg_vector_norm linalg_norm")
MATRIX_PRODUCTS = _names("mm addmm bmm baddbmm mv addmv dot convolution linear")  # MPS has a node for linear
PRODUCTS = MATRIX_PRODUCTS | {"mul"}
RECURRENT_LAYERS = _names("mkldnn_rnn_layer cudnn_rnn miopen_rnn lstm gru rnn_tanh rnn_relu")

FLAT = _names("round floor ceil trunc sign sgn heaviside floor_divide")
SAMPLING = _names("bernoulli normal poisson uniform")
RECTIFIERS = _names("relu threshold")
CLAMPS = _names(
    "clamp clamp_min clamp_max hardtanh hardsigmoid hardswish hardshrink softshrink maximum minimum max min"
)
SATURATING = _names("sigmoid tanh softplus gelu silu elu erf exp")
SOFTMAXES = _names("softmax log_softmax safe_softmax")
BATCH_NORMS = _names("batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_legit batch_norm_with_update")
NORM_LAYERS = BATCH_NORMS | _names("layer_norm group_norm instance_norm")
NORMALISATIONS = SOFTMAXES | NORM_LAYERS | {"attention"}
MASKS = _names("where masked_fill index index_select gather slice select copy_slices index_put embedding")
LOOKUPS = _names("embedding embedding_bag")
CASTS = _names("to type type_as float double half bfloat16 long int cuda cpu pin_memory clone contiguous detach data")
# They give a tensor new values, whatever it held.
FILLS = _names("normal uniform fill zero kaiming_uniform constant")
ATTENTION_LAYERS = _names("multi_head_attention_forward scaled_dot_product_attention")
DISTANCE_LOSSES = _names("mse_loss l1_loss smooth_l1_loss huber_loss")

# Which input of a node is only added to its result.
BIAS_SLOTS = {"addmm": 0, "addmv": 0, "baddbmm": 0, "convolution": 2, "linear": 2, **dict.fromkeys(NORM_LAYERS, 2)}

# Operations whose derivative is infinite or undefined somewhere, and the saved value that shows where.
SINGULAR_AT = {
    **dict.fromkeys(_names("log log2 log10 log1p acos asin atanh acosh pow erfinv logit"), "self"),
    **dict.fromkeys(_names("sqrt rsqrt reciprocal std norm linalg_vector_norm hypot exp"), "result"),
    **dict.fromkeys(_names("div atan2 xlogy"), "other"),
}

_IRREGULAR = {LEAF_NODE: "leaf", "ToCopyBackward0": "to", "UnsafeViewBackward0": "view", "CopyBackwards": "copy"}


@cache
def operation_of(grad_fn: str) -> str:
    """The plain name for a built-in node: `layer_norm` for NativeLayerNormBackward0."""
    if grad_fn in _IRREGULAR:
        return _IRREGULAR[grad_fn]
    stem = re.sub(r"Backward\d*$", "", grad_fn.rsplit("::", 1)[-1]).removeprefix("Native")
    if stem.startswith("ScaledDotProduct"):
        return "attention"
    stem = re.sub(r"(?<=[0-9])D", "d", stem)  # or MaxPool2D would be max_pool2_d
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stem).lower()


@cache
def is_loss(op: str) -> bool:
    return any(word in op for word in ("loss", "entropy", "kl_div"))
