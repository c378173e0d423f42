"""Exponentials, logarithms and the error function."""

from __future__ import annotations

import math
from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.elementwise import elementwise
from pag_ipu.ops.float32_sums import keeps_totals
from pag_ipu.ops.formulas import above, choose, either, fitted, in_float32, polynomial, same
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float
from pag_ipu.ops.piecewise import isinf

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ERF_SERIES = [_ERF_SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(11)]
# erfc(x) * exp(x**2) / t is nearly constant in t = 1 / (x + 2). Past x = 10, erfc is below the range of float32.
_erfc_factor = fitted(lambda t: math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2) / t, 1 / 12, 1 / 2.5, 8)


def emit_expm1(x: Any) -> Any:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return choose(above(0.5, either.abs(x)), series, either.exp(x) - 1)


def emit_log1p(x: Any) -> Any:
    # log(1 + x) = 2 artanh(x / (2 + x)), whose series converges quickly.
    half = x / (x + 2)
    series = half * polynomial(half * half, [2 / n for n in range(1, 15, 2)])
    return choose(above(0.5, either.abs(x)), series, either.log(x + 1))


def _erf_near_zero(x: Any) -> Any:
    return x * polynomial(x * x, _ERF_SERIES)


def _erfc_tail(size: Any) -> Any:
    t = 1 / (size + 2)
    return either.exp(-(size * size)) * (t * _erfc_factor(t))


def _emit_erf(x: Any) -> Any:
    size = either.abs(x)
    return choose(above(1, size), _erf_near_zero(x), either.sign(x) * (1 - _erfc_tail(size)))


def _emit_erfc(x: Any) -> Any:
    size = either.abs(x)
    tail = _erfc_tail(size)
    return choose(above(0.5, size), 1 - _erf_near_zero(x), choose(above(x, 0), tail, 2 - tail))


def _emit_logaddexp(a: Any, b: Any) -> Any:
    gap = choose(same(a, b), 0, either.abs(a - b))
    return choose(above(a, b), a, b) + emit_log1p(either.exp(-gap))


def _share(own: Tensor, other: Tensor) -> Tensor:
    """exp(own) / (exp(own) + exp(other)), from the gap alone, which stays accurate when both are large."""
    return exp(-logaddexp(where(isinf(own) & (own == other), 0, other - own), 0))


_exp = elementwise("exp", popxl.ops.exp, lambda out, x: out, onnx="Exp")
_log = elementwise("log", popxl.ops.log, lambda out, x: 1 / x, wide=True, onnx="Log")
_expm1 = elementwise("expm1", emit_expm1, lambda out, x: exp(x))
_log1p = elementwise("log1p", emit_log1p, lambda out, x: 1 / (x + 1))
_erf = elementwise("erf", _emit_erf, lambda out, x: exp(-(x * x)) * _ERF_SLOPE, onnx="Erf")
_erfc = elementwise("erfc", _emit_erfc, lambda out, x: exp(-(x * x)) * -_ERF_SLOPE)
_logaddexp = elementwise("logaddexp", _emit_logaddexp, lambda out, a, b: _share(a, b), lambda out, a, b: _share(b, a))


@op
def exp(x: Any) -> Tensor:
    """`e ** x`. In float16 it overflows from about 11.09 on."""
    return _exp(as_float(x))


@op
def expm1(x: Any) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return in_float32(_expm1, x)


@op
@keeps_totals
def log(x: Any) -> Tensor:
    """The natural logarithm: -inf at 0, and NaN below. A gradient of zero that arrives there stays zero."""
    return _log(as_float(x))


@op
def log2(x: Any) -> Tensor:
    """The logarithm to base 2, with the conventions of `log`."""
    return in_float32(lambda x: _log(x) / math.log(2), x)


@op
def log10(x: Any) -> Tensor:
    """The logarithm to base 10, with the conventions of `log`."""
    return in_float32(lambda x: _log(x) / math.log(10), x)


@op
def log1p(x: Any) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return in_float32(_log1p, x)


@op
def logaddexp(a: Any, b: Any) -> Tensor:
    """`log(exp(a) + exp(b))` without overflow. It is smooth where `a == b`, at every order."""
    return in_float32(_logaddexp, a, b)


@op
def erf(x: Any) -> Tensor:
    """The error function, accurate near 0. float16 is worked in float32."""
    return in_float32(_erf, x)


@op
def erfc(x: Any) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return in_float32(_erfc, x)
