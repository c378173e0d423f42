"""Powers and roots."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.arithmetic import div
from pag_ipu.ops.elementwise import chain, elementwise
from pag_ipu.ops.exponential import log
from pag_ipu.ops.float32_sums import keeps_totals
from pag_ipu.ops.formulas import above, choose, either, in_float32, same
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float, as_tensor, convert, is_tensor

# Up to here, products are more exact than PopXL's pow, and cheaper.
_MOST_FACTORS = 8


def _emit_whole_power(x: Any, exponent: int) -> Any:
    if exponent == 1:
        return x
    root = _emit_whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _emit_cbrt(x: Any) -> Any:
    size = either.abs(x)
    guess = either.pow(size, 1 / 3)
    # One step of Newton's method makes up for the rounding of 1/3.
    step = (size / (guess * guess) - guess) / 3
    return either.sign(x) * choose(either.isfinite(step), guess + step, guess)


def _emit_hypot(a: Any, b: Any) -> Any:
    a, b = either.abs(a), either.abs(b)
    larger, smaller = choose(above(a, b), a, b), choose(above(a, b), b, a)
    ratio = choose(same(a, b), 1, smaller / larger)
    return larger * either.sqrt(ratio * ratio + 1)


_whole_power = elementwise(
    "whole_power", _emit_whole_power, lambda out, x, exponent: pow(x, exponent - 1) * exponent, wide=True
)
_pow = elementwise(
    "pow",
    popxl.ops.pow,
    lambda out, a, b: chain(b, _pow(a, b - 1)),
    lambda out, a, b: out * log(where((a == 0) & (b >= 0), 1, a)),
    onnx="Pow",
)
_sqrt = elementwise("sqrt", popxl.ops.sqrt, lambda out, x: 0.5 / out, wide=True, onnx="Sqrt")
_rsqrt = elementwise("rsqrt", lambda x: 1 / either.sqrt(x), lambda out, x: out / x * -0.5, wide=True)
_cbrt = elementwise("cbrt", _emit_cbrt, lambda out, x: (1 / 3) / (out * out))
_hypot = elementwise(
    "hypot", _emit_hypot, lambda out, a, b: where(out == 0, 0, a / out), lambda out, a, b: where(out == 0, 0, b / out)
)


@op
@keeps_totals
def pow(a: Any, b: Any) -> Tensor:
    """`a ** b`. An integer tensor takes only a plain integer from 0 up as its exponent.

    At `a = 0` the gradient of `a` is the limit (1 for `b = 1`, and 0 for `b = 0`), and that of `b` is 0.
    """
    if isinstance(b, (int, float, np.integer, np.floating)):
        a = as_tensor(a) if is_tensor(a) or isinstance(b, (int, np.integer)) else as_float(a)
        if a.dtype.is_floating_point:
            if b in range(_MOST_FACTORS + 1):
                return _multiplied_out(a, int(b))
        elif isinstance(b, (int, np.integer)) and b >= 0:
            return _multiplied_out(convert(a, popxl.int32) if a.dtype == popxl.bool else a, int(b))
    return in_float32(_pow, a, b)


def _multiplied_out(x: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return where(False, x, 1)
    if exponent > 2 and x.dtype == popxl.float16:
        return in_float32(_whole_power, x, exponent=exponent)
    return x if exponent == 1 else _whole_power(x, exponent=exponent)


@op
def square(x: Any) -> Tensor:
    """`x * x`, for floats and integers."""
    return pow(x, 2)


@op
def exp2(x: Any) -> Tensor:
    """`2 ** x`. float16 is worked in float32."""
    return in_float32(_pow, 2.0, x)


@op
def reciprocal(x: Any) -> Tensor:
    """`1 / x`. An integer tensor raises."""
    return div(1, as_float(x))


@op
@keeps_totals
def sqrt(x: Any) -> Tensor:
    """The slope at 0 is infinite, but a gradient of zero that arrives there stays zero."""
    return _sqrt(as_float(x))


@op
@keeps_totals
def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`."""
    return _rsqrt(as_float(x))


@op
def cbrt(x: Any) -> Tensor:
    """The slope at 0 is infinite, but a gradient of zero that arrives there stays zero."""
    return in_float32(_cbrt, x)


@op
def hypot(a: Any, b: Any) -> Tensor:
    """`sqrt(a**2 + b**2)` without overflow. The gradient at the origin is 0."""
    return in_float32(_hypot, a, b)
