"""The four operations, and division with a remainder."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Role
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive, linear
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import broadcasting
from pag_ipu.ops.elementwise import elementwise
from pag_ipu.ops.float32_sums import is_total, keeps_totals, unrounded
from pag_ipu.ops.logic import where
from pag_ipu.ops.narrow_ints import in_int32
from pag_ipu.ops.operands import (
    as_float,
    as_tensor,
    broadcastable,
    convert,
    is_tensor,
    overflows_float16,
    same_dtype,
    widen,
    widened,
)

_BOTH, _EACH, _FIRST = [(0, 1)], [(0,), (1,)], [(0,)]

_neg = linear("neg", in_int32(popxl.ops.negate), lambda g, x: -g, onnx="Neg", rounds_once=True, batch=broadcasting)
_add = elementwise(
    "add",
    popxl.ops.add,
    lambda out, a, b: 1,
    lambda out, a, b: 1,
    onnx="Add",
    on_host=np.add,
    rounds_once=True,
    role=Role.SUM,
    linear_in=_BOTH,
)
_sub = elementwise(
    "sub",
    popxl.ops.sub,
    lambda out, a, b: 1,
    lambda out, a, b: -1,
    onnx="Sub",
    on_host=np.subtract,
    rounds_once=True,
    linear_in=_BOTH,
)
_mul = elementwise(
    "mul",
    popxl.ops.mul,
    lambda out, a, b: b,
    lambda out, a, b: a,
    onnx="Mul",
    on_host=np.multiply,
    rounds_once=True,
    role=Role.SCALED,
    linear_in=_EACH,
)
_div = elementwise(
    "div",
    popxl.ops.div,
    lambda out, a, b: 1 / b,
    lambda out, a, b: -(a / b) / b,
    wide=True,
    onnx="Div",
    role=Role.QUOTIENT,
    linear_in=_FIRST,
)
_fmod = elementwise(
    "fmod",
    popxl.ops.fmod,
    lambda out, a, b: 1,
    lambda out, a, b: -_quotient(a, b, out),
    wide=True,
    onnx=lambda g, node, a, b: g.Mod(a, b, fmod=1),
)
_floor = Primitive("floor", popxl.ops.floor, onnx="Floor", batch=broadcasting)


def _numbers(a: Any, b: Any) -> list[Tensor]:
    return [convert(x, popxl.int32) if x.dtype == popxl.bool else x for x in broadcastable(a, b)]


def _underflows_float16(x: Any, number: Any) -> bool:
    """Whether a float16 tensor meets a number that float16 would turn into nearly zero."""
    if not is_tensor(x) or x.dtype != popxl.float16 or not isinstance(number, (int, float, np.number)):
        return False
    return 0 < abs(float(number)) < float(np.finfo(np.float16).tiny)


def _applied(primitive: Primitive, a: Any, b: Any, wide: bool = False) -> Tensor:
    if wide or overflows_float16(a, b):
        return convert(primitive(*_numbers(*widened(a, b))), popxl.float16)
    return primitive(*_numbers(a, b))


def _scaled(primitive: Primitive, a: Any, b: Any) -> Tensor:
    return _applied(primitive, a, b, wide=_underflows_float16(a, b) or _underflows_float16(b, a))


@op
@keeps_totals
def add(a: Any, b: Any) -> Tensor:
    """`a + b`, broadcast. Tensors must have one dtype, which numbers and arrays take. Two bools add as int32."""
    return _applied(_add, a, b)


@op
@keeps_totals
def sub(a: Any, b: Any) -> Tensor:
    """`a - b`, with the broadcasting and dtypes of `add`."""
    return _applied(_sub, a, b)


@op
@keeps_totals
def mul(a: Any, b: Any) -> Tensor:
    """`a * b`, as in `add`. A number that float16 cannot hold meets a float16 tensor in float32."""
    return _scaled(_mul, a, b)


@op
@keeps_totals
def div(a: Any, b: Any) -> Tensor:
    """True division. Integer tensors raise: cast them, or use `//`."""
    if not any(is_tensor(x) and x.dtype.is_floating_point for x in (a, b)):
        if any(is_tensor(x) and x.dtype != popxl.bool for x in (a, b)):
            found = " and ".join(str(as_tensor(x)._value) for x in (a, b))
            raise TypeError(f"`/` needs floats, but got {found}; cast to a float, or use `//`")
        a = as_float(a)
    if is_total(b) and b.size == 1:
        return convert(_div(*_numbers(widen(same_dtype(a, b)[0]) if is_tensor(a) else a, unrounded(b))), popxl.float16)
    return _scaled(_div, a, b)


@op
@keeps_totals
def neg(x: Any) -> Tensor:
    """`-x`. Unsigned integers wrap around, and bool becomes int32."""
    x = as_tensor(x)
    return _neg(x) if x.dtype.is_signed and x.dtype != popxl.bool else sub(0, x)


@op
def fmod(a: Any, b: Any) -> Tensor:
    """The remainder with the sign of `a`, as in C."""
    return _fmod(*_numbers(a, b))


@op
def mod(a: Any, b: Any) -> Tensor:
    """The remainder with the sign of `b`, as in Python."""
    a, b = _numbers(a, b)
    remainder = _fmod(a, b)
    return where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


@op
def floor_divide(a: Any, b: Any) -> Tensor:
    """`a // b`, rounded towards minus infinity, as in Python. The gradient is 0."""
    a, b = _numbers(a, b)
    remainder = _fmod(a, b)
    quotient = _quotient(widen(a), widen(b), widen(remainder))
    return convert(quotient - ((remainder != 0) & ((remainder < 0) != (b < 0))), a.dtype)


def _quotient(a: Tensor, b: Tensor, remainder: Tensor) -> Tensor:
    """The whole number of times that `b` goes into `a`, rounded towards zero."""
    quotient = _div(a - remainder, b)
    return _floor(quotient + 0.5) if a.dtype.is_floating_point else quotient
