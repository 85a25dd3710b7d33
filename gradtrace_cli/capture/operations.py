"""Sorts torch's functions by what they mean for a value's history."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.model import operations


class Role(Enum):
    """What a torch function is for: computing a tensor, or one of the special things that probes look out for."""

    COMPUTE = auto()
    IGNORE = auto()  # reads no values: shapes, flags, printing
    GRAD_MODE = auto()
    READ_GRAD = auto()
    SET_GRAD = auto()
    SET_REQUIRES_GRAD = auto()
    SET_DATA = auto()
    DETACH_IN_PLACE = auto()
    NEEDS_HISTORY = auto()  # raises on a tensor that does not require grad
    ESCAPE = auto()  # gives the values as Python or NumPy objects


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ROLES = {
    **dict.fromkeys(("backward", "grad"), Role.IGNORE),
    **dict.fromkeys(("requires_grad_", "set requires_grad"), Role.SET_REQUIRES_GRAD),
    **dict.fromkeys(("register_hook", "retain_grad"), Role.NEEDS_HISTORY),
    **dict.fromkeys(_words("item tolist numpy __array__ __float__ __int__ __index__ __complex__"), Role.ESCAPE),
    **dict.fromkeys(
        _words(
            "size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage storage "
            "get_device __len__ __hash__ __repr__ __format__ __bool__ __contains__ __reduce_ex__ __setstate__ __dir__ "
            "_is_view device has_names _has_compatible_shallow_copy_type _parse_to _assert _is_all_true _is_any_true"
        ),
        Role.IGNORE,
    ),
    "_set_grad_enabled": Role.GRAD_MODE,
    "get grad": Role.READ_GRAD,
    "set grad": Role.SET_GRAD,
    "set data": Role.SET_DATA,
    "detach_": Role.DETACH_IN_PLACE,
}
_COMPUTED_PROPERTIES = _words("data T mT H mH real imag")
_TAKES_FORM_FROM_SECOND = _words("type_as expand_as view_as reshape_as to")
_FORM_ONLY = re.compile(r"(zeros|ones|empty|full|rand|randn|randint)_like|new(_(zeros|ones|empty\w*|full|tensor))?")
_IN_PLACE_OPERATOR = re.compile(r"__i(add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)__")
# Arithmetic that can turn finite float32 numbers into NaN or inf short of a plain overflow.
_RISKY = re.compile(r"div|log|exp$|expm1|sqrt|pow|^a(cos|sin|tanh)|std|var|^norm|softmax|mean|reciprocal|loss|entropy")


@dataclass(frozen=True, slots=True)
class Operation:
    """What gradtrace knows about one torch function: its name, its role, and what it reads and writes."""

    name: str
    role: Role = Role.COMPUTE
    in_place: bool = False
    adds: bool = False
    reads: slice | None = None  # which positional arguments' values it uses, if not all
    is_view: bool = False
    risky: bool = False  # it can make NaN or inf out of ordinary numbers
    custom: type | None = None  # the autograd.Function that it applies

    def writes(self, kwargs: Mapping[str, object]) -> bool:
        """Whether a call's result goes into a tensor that exists already."""
        return self.in_place or (bool(kwargs) and (kwargs.get("inplace") is True or kwargs.get("out") is not None))

    def outputs_of(self, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> list[Tensor]:
        if type(result) is Tensor:
            return [result]
        return self.written_to(args, kwargs) if self.writes(kwargs) else list(tensors_in(result))

    def written_to(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        """The tensors that a call changes in place."""
        if self.in_place or kwargs.get("inplace") is True:
            return list(tensors_in(args[0] if args else next(iter(kwargs.values()), None)))
        if self.name in ("batch_norm", "instance_norm"):  # the running statistics are the operands without history
            return [tensor for tensor in tensors_in((args[1:], kwargs)) if not tensor.requires_grad]
        if self.name in operations.LOOKUPS and kwargs.get("max_norm") is not None:
            return list(tensors_in(args[1:2]))
        return list(tensors_in(kwargs["out"])) if "out" in kwargs else []


def describe_function(function: object) -> Operation:
    name = getattr(function, "__name__", None) or type(function).__name__
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = getattr(function, "__self__", None)
        attribute = getattr(descriptor, "__name__", "")
        if name == "__get__" and attribute in _COMPUTED_PROPERTIES:
            return describe_name(attribute)
        return Operation(attribute, _ROLES.get(f"{name.strip('_')} {attribute}", Role.IGNORE))
    return describe_name(name.split(".")[0])  # an overload is called "add.Tensor"


def describe_name(name: str) -> Operation:
    operator = _IN_PLACE_OPERATOR.fullmatch(name)
    plain = operator[1] if operator else name.strip("_")
    reads = slice(1, None) if _FORM_ONLY.fullmatch(name) else slice(1) if name in _TAKES_FORM_FROM_SECOND else None
    return Operation(
        name=plain,
        role=_ROLES.get(name, Role.IGNORE if name.startswith("is_") else Role.COMPUTE),
        in_place=bool(operator) or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")),
        adds=plain in operations.ADDITIONS,
        reads=reads,
        is_view=name in operations.VIEWS,
        risky=bool(_RISKY.search(plain)),
    )
