"""Elementwise ops."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import as_choices, as_tensor, same_dtype, widen
from pag_ipu.poptorch.recording import dtype_of
from pag_ipu.poptorch.rules.table import add

_SAME_NAME = """mul neg abs sign floor ceil trunc exp exp2 expm1 log log1p log2 log10 logaddexp erf erfc sqrt rsqrt
    reciprocal hypot fmod floor_divide sin cos tan sinh cosh tanh maximum minimum round relu sigmoid silu
    mish gelu softplus leaky_relu hardsigmoid hardswish celu"""


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.div(a, b)
    if rounding_mode == "trunc" and same_dtype(a, b)[0].dtype.is_floating_point:
        return ops.trunc(ops.div(a, b))
    return ops.floor_divide(a if rounding_mode == "floor" else a - ops.fmod(a, b), b)


def _power(a: Any, b: Any) -> Tensor:
    if any(isinstance(x, Tensor) and x.dtype.is_floating_point for x in (a, b)):
        return ops.pow(a, b)
    # Integers are multiplied out by squaring, since a float32 power has only 24 bits.
    bits = b.bit_length() if isinstance(b, int) else 31
    base, exponent = (ops.cast(x, np.int32) for x in (a, b))
    total, rest = as_tensor(1), ops.abs(exponent)
    for _ in range(bits):
        total, base, rest = ops.where(ops.fmod(rest, 2) == 1, total * base, total), base * base, rest // 2
    return ops.where((exponent < 0) & (ops.abs(a) != 1), 0, total)


def _limit(x: Tensor, bound: Any) -> Any:
    """A number beyond 32 bits, such as the largest int64, limits nothing."""
    if not isinstance(bound, int) or not x.dtype.is_int:
        return bound
    return min(max(bound, -(2**31)), 2**31 - 1)


def _clamp(x: Tensor, least: Any = None, most: Any = None) -> Tensor:
    return ops.clip(x, _limit(x, least), _limit(x, most))


def _hardtanh(x: Tensor, least: float = -1, most: float = 1) -> Tensor:
    return ops.hardtanh(x, least, most) if x.dtype.is_floating_point else ops.clip(x, int(least), int(most))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    y = ops.elu(x, alpha) if input_scale == 1 else ops.where(x > 0, x, ops.expm1(x * input_scale) * alpha)
    return _scaled(y, scale)


def _signbit(x: Any) -> Tensor:
    x = as_tensor(x)
    return (x < 0) | (1 / x.detach() < 0) if x.dtype.is_floating_point else ops.cast(x, np.int32) < 0


def _copysign(a: Tensor, b: Any) -> Tensor:
    return ops.where(_signbit(b), -ops.abs(a), ops.abs(a))


def _times_log(log: Callable[[Tensor], Tensor], x: Any, y: Any) -> Tensor:
    x, y = same_dtype(x, y)
    logarithm = log(y)
    return ops.where((x == 0) & ~ops.isnan(y) & ~ops.isfinite(logarithm), 0, x * logarithm)


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    size = ops.abs(widen(x.detach()))
    ordinary = ops.isfinite(size) & (size > 0)
    guess = ops.cast(ops.clip(ops.floor(ops.log2(ops.where(ordinary, size, 1))), -126, 126), np.int32)
    # Exact powers come from a table, and the rounded logarithm may be out by one.
    scaled = widen(x) * take(as_tensor(2.0 ** -np.arange(-126, 127)), guess + 126, axis=0)
    steps = ops.cast(ops.abs(scaled) >= 1, np.int32) + (ops.abs(scaled) >= 2)
    return scaled * take(as_tensor([1, 0.5, 0.25]), steps, axis=0), ops.where(ordinary, guess + steps, 0)


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = widen(x) if eps is None else ops.clip(widen(x), eps, 1 - eps)
    return ops.log(x / (1 - x))


def _lerp(a: Tensor, b: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    if not isinstance(weight, Tensor):
        return a + (b - a) * weight if weight < 0.5 else b + (b - a) * (weight - 1)
    near = weight < 0.5
    return ops.where(near, a, b) + (b - a) * ops.where(near, weight, weight - 1)


add({name: getattr(ops, name) for name in _SAME_NAME.split()}, promotes="result")
_INVERTED = ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]
add({f"a{name}": getattr(ops, f"arc{name}") for name in _INVERTED}, promotes="result")
add(
    {
        "add": lambda a, b, alpha=1: ops.add(a, _scaled(b, alpha)),
        "sub": lambda a, b, alpha=1: ops.sub(a, _scaled(b, alpha)),
        "rsub": lambda a, b, alpha=1: ops.sub(b, _scaled(a, alpha)),
        "div true_divide": _divide,
        "pow": _power,
        "remainder": ops.mod,
        "sgn": ops.sign,
        "clamp clamp_min": _clamp,
        "clamp_max": lambda x, most: _clamp(x, None, most),
        "hardtanh": _hardtanh,
        "elu": _elu,
        "nan_to_num": lambda x, nan=None, *infinities: ops.nan_to_num(x, nan or 0.0, *infinities),
        "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
        "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
        "lerp": _lerp,
        "copysign": _copysign,
        "fmax": lambda a, b: ops.where((a >= b) | ops.isnan(b), a, b),
        "fmin": lambda a, b: ops.where((a <= b) | ops.isnan(b), a, b),
        "angle": lambda x: ops.where(ops.isnan(x), np.nan, ops.cast(x < 0, x.dtype) * math.pi),
        "xlogy": functools.partial(_times_log, ops.log),
        "special_xlog1py": functools.partial(_times_log, ops.log1p),
        "logit": _logit,
    },
    promotes="result",
)
add(
    {
        **{"eq": ops.equal, "ne": ops.not_equal, "lt": ops.less, "gt": ops.greater},
        **{"le": ops.less_equal, "ge": ops.greater_equal},
    },
    promotes="common",
)
add(
    {
        name: getattr(ops, name)
        for name in ["logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite", "glu"]
    }
)
add(
    {"where": lambda result, mask, a, b: ops.where(mask, *[ops.cast(x, dtype_of(result.dtype)) for x in (a, b)])},
    sees_result=True,
)
add(
    {
        "masked_fill": lambda x, mask, value: ops.where(mask, ops.cast(as_choices(x, value)[1], x.dtype), x),
        "signbit": _signbit,
        "frexp": _frexp,
        "log_sigmoid_forward": lambda x: (ops.log_sigmoid(x), lambda: 0),
        "_prelu_kernel": lambda x, weight: ops.where(x > 0, x, x * weight),
        "clone _to_copy lift_fresh_copy prims.convert_element_type": lambda x, *dtype, **options: x,
        "copy fill prims.copy_to": lambda x, value, *non_blocking: value,
        "zero": lambda x: 0,
    }
)
