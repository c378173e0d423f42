"""Special functions, as formulas in float32. Polynomials are fitted on the host, to float64 values."""

from __future__ import annotations

import functools
import math
import operator
import statistics
from typing import Any, Callable

import numpy as np
from numpy.polynomial import Polynomial

from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.arithmetic import div, mod
from pag_ipu.ops.composed import with_slopes
from pag_ipu.ops.exponential import erfc, exp, expm1, log, log1p
from pag_ipu.ops.formulas import fitted, in_float32, polynomial
from pag_ipu.ops.logic import where
from pag_ipu.ops.piecewise import floor, isinf, maximum, minimum, sign
from pag_ipu.ops.powers import pow as power
from pag_ipu.ops.powers import sqrt
from pag_ipu.ops.trigonometric import sin, tan

# The Bernoulli numbers B2, B4 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)
# Terms that are added one by one, before an asymptotic series is accurate.
_SHIFT = 8
# The double exponential rule, for an integrand on (0, inf) that dies away at a rate of about 1.
_STEPS = np.linspace(-3, 3.2, 48)
NODES = np.exp(_STEPS - np.exp(-_STEPS))
WEIGHTS = NODES * (1 + np.exp(-_STEPS)) * (_STEPS[1] - _STEPS[0])


def _host_erfcx(x: float) -> float:
    if x < 20:
        return math.erfc(x) * math.exp(x * x)
    return polynomial(1 / (2 * x * x), [1, -1, 3, -15, 105, -945]) / (x * math.sqrt(math.pi))


def _host_bessel(order: int, x: float) -> float:
    """`I(order, x) / exp(x)`, by the midpoint rule, which is exact to float64 for this periodic integrand."""
    angles = (np.arange(512) + 0.5) * (math.pi / 512)
    return float(np.mean(np.exp(x * (np.cos(angles) - 1)) * np.cos(order * angles)))


_host_ndtri = statistics.NormalDist().inv_cdf
_lgamma_factor = fitted(lambda x: math.lgamma(x) / ((x - 1) * (x - 2)), 1, 3, 11)
_erfcx_factor = fitted(lambda t: _host_erfcx(1 / t - 2) / t, 0, 1 / 2, 11)
_i0e_factor = fitted(lambda t: _host_bessel(0, 1 / t - 4) / t**0.5, 0, 1 / 4, 15)
_i1e_factor = fitted(lambda t: _host_bessel(1, 1 / t - 4) / (1 - 4 * t) / t**0.5, 0, 1 / 4, 15)
_quantile_middle = fitted(lambda square: _host_ndtri(0.5 + square**0.5) / square**0.5, 0, 0.35**2, 9)
_quantile_tail = fitted(lambda v: -_host_ndtri(math.exp(-math.exp(v))), 0.6, 4.7, 11)


def _half_turns(x: Tensor) -> Tensor:
    """An angle whose tangent is that of pi x, without the error of a large product."""
    return (x - floor(x + 0.5)) * math.pi


def _stirling_remainder(x: Tensor) -> Tensor:
    return polynomial(1 / (x * x), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) / x


def _lgamma_value(x: Tensor) -> Tensor:
    size = abs(x)
    # The roots at 1 and 2 are factors, so that the result is accurate beside them.
    below_one = size < 1
    lowered = where(below_one, size, size - 1)
    small = lowered * (lowered - 1) * _lgamma_factor(lowered + 1) - where(below_one, log(size), 0)
    large = (size - 0.5) * (log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_remainder(size)
    positive = where(size < 3, small, large)
    reflected = math.log(math.pi) - log(size) - log(abs(sin(_half_turns(x)))) - positive
    return where(isinf(x), np.inf, where(x < 0, reflected, positive))


def _digamma_value(x: Tensor) -> Tensor:
    near = where(x < 0, 1 - x, x)
    far = near + _SHIFT
    series = polynomial(1 / (far * far), [0, *[b / (2 * n) for n, b in enumerate(_BERNOULLI[:3], 1)]])
    positive = (
        log(far)
        - 0.5 / far
        - series
        - functools.reduce(operator.add, [1 / near] + [1 / (near + k) for k in range(1, _SHIFT)])
    )
    reflected = where(x == floor(x), np.nan, positive - math.pi / tan(_half_turns(x)))
    return where(x < 0, reflected, positive)


def _hurwitz(s: Any, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` for positive `q`, by Euler and Maclaurin."""
    far, rising, tail = q + _SHIFT, s, 0.5
    for n, b in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (b / math.factorial(2 * n)) * far ** (1 - 2 * n)
        rising = rising * (s + 2 * n - 1) * (s + 2 * n)
    near = power(q[..., None] + np.arange(_SHIFT), -(s[..., None] if isinstance(s, Tensor) else s))
    return near.sum(-1) + power(far, -s) * tail + power(far, 1 - s) / (s - 1)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    fraction = q - floor(q)
    negative_terms = (1 - 2 * mod(s, 2)) * (_hurwitz(s, 1 - fraction) - _hurwitz(s, 1 - minimum(q, 0)))
    total = _hurwitz(s, where(q > 0, q, fraction)) + where(q > 0, 0, negative_terms)
    total = where((q <= 0) & (fraction == 0), np.inf, where((q < 0) & (s != floor(s)), np.nan, total))
    return where(s == 1, np.inf, where(s < 1, np.nan, total))


def _polygamma(n: int, x: Tensor) -> Tensor:
    def value(x: Tensor) -> Tensor:
        if not n:
            return _digamma_value(x)
        positive = _hurwitz(n + 1, where(x < 0, 1 - x, x)) * float((-1) ** (n + 1) * math.factorial(n))
        # Every derivative of the cotangent is a polynomial in it.
        derivative = Polynomial([0, math.pi])
        for _ in range(n):
            derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
        reflected = positive * (-1) ** n - polynomial(1 / tan(_half_turns(x)), list(map(float, derivative.coef)))
        return where(x < 0, where(x == floor(x), (-1) ** (n + 1) * np.inf, reflected), positive)

    return with_slopes(value, lambda out, x: _polygamma(n + 1, x))(x)


def _quantile(offset: Tensor, tail: Tensor) -> Tensor:
    """Of the normal distribution, at `0.5 + offset`. `tail` is the smaller of that chance and its opposite."""
    far = where(tail == 0, np.inf, _quantile_tail(log(-log(tail))))
    return where(abs(offset) < 0.35, offset * _quantile_middle(offset * offset), sign(offset) * far)


def _erfcx_value(x: Tensor) -> Tensor:
    t = 1 / (abs(x) + 2)
    positive = t * _erfcx_factor(t)
    return where(x < 0, 2 * exp(x * x) - positive, positive)


def _erfcx_slope(out: Tensor, x: Tensor) -> Tensor:
    # Far out, the two terms of the exact form cancel.
    far = polynomial(1 / (2 * x * x), [0, -1, 3, -15, 105, -945, 10395]) * (2 / math.sqrt(math.pi))
    return where(x > 6, far, 2 * x * out - 2 / math.sqrt(math.pi))


def _log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return where(x < -1, log(_erfcx(-t) / 2) - t * t, log1p(erfc(t) * -0.5))


def _i0e_value(x: Tensor) -> Tensor:
    t = 1 / (abs(x) + 4)
    return sqrt(t) * _i0e_factor(t)


def _i1e_value(x: Tensor) -> Tensor:
    t = 1 / (abs(x) + 4)
    return where(isinf(x), 0, x * t * sqrt(t) * _i1e_factor(t))


def _i1_slope(i0: Tensor, i1: Tensor, x: Tensor) -> Tensor:
    return where(x == 0, 0.5, i0 - i1 / x)


_lgamma = with_slopes(_lgamma_value, lambda out, x: _polygamma(0, x))
_erfcx: Callable[..., Tensor] = with_slopes(_erfcx_value, _erfcx_slope)
_ndtri = with_slopes(
    lambda p: _quantile(p - 0.5, minimum(p, 1 - p)), lambda out, p: exp(out * out / 2) * math.sqrt(2 * math.pi)
)
_erfinv = with_slopes(
    lambda y: _quantile(y / 2, (1 - abs(y)) / 2) * math.sqrt(0.5),
    lambda out, y: exp(out * out) * (math.sqrt(math.pi) / 2),
)
_i0e: Callable[..., Tensor] = with_slopes(_i0e_value, lambda out, x: _i1e(x) - sign(x) * out)
_i1e: Callable[..., Tensor] = with_slopes(_i1e_value, lambda out, x: _i1_slope(_i0e(x), out, x) - sign(x) * out)
_i0: Callable[..., Tensor] = with_slopes(lambda x: _i0e_value(x) * exp(abs(x)), lambda out, x: _i1(x))
_i1: Callable[..., Tensor] = with_slopes(
    lambda x: _i1e_value(x) * exp(abs(x)), lambda out, x: _i1_slope(_i0(x), out, x)
)


def gamma_density(a: Tensor, x: Tensor) -> Tensor:
    """`x ** a * exp(-x) / gamma(a)`. For large `a` the terms that would cancel are taken out first."""
    excess = (x - a) / a
    large = a * (log1p(excess) - excess) + log(a / (2 * math.pi)) / 2 - _stirling_remainder(a)
    return exp(where((a > 3) & (excess > -0.5), large, a * log(x) - x - _lgamma(a)))


def gamma_tail(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A quadrature of the gamma distribution in `log(x)`, from `x` away from the bulk.

    It gives whether that is downwards, and on a last axis the nodes' offsets and their masses over `gamma_density`.
    """
    is_lower = x < maximum(a, 1)
    rate = where(is_lower, -maximum(a - x, 0) - minimum(a, sqrt(a)), x - a + 2 * sqrt(x))
    rate, a, x = rate.detach()[..., None], a[..., None], x[..., None]
    offsets = div(NODES, rate)
    return is_lower, offsets, exp(a * offsets - x * expm1(offsets)) * WEIGHTS / abs(rate)


def _incomplete_gamma(lower: bool, a: Tensor, x: Tensor) -> Tensor:
    is_lower, _, masses = gamma_tail(a, x)
    tail = where((x == 0) | isinf(x) | isinf(a), 0, gamma_density(a, x) * masses.sum(-1))
    share = where(a == 0, float(lower), where(is_lower == lower, tail, 1 - tail))
    return where((a < 0) | (x < 0) | ((a == 0) & (x == 0)), np.nan, share)


@op
def lgamma(x: Any) -> Tensor:
    """The logarithm of the size of the gamma function."""
    return in_float32(_lgamma, x)


@op
def erfinv(x: Any) -> Tensor:
    """The inverse of `erf`."""
    return in_float32(_erfinv, x)


@op
def erfcx(x: Any) -> Tensor:
    """`exp(x * x) * erfc(x)`, which does not underflow."""
    return in_float32(_erfcx, x)


@op
def ndtri(x: Any) -> Tensor:
    """The quantile of the standard normal distribution."""
    return in_float32(_ndtri, x)


@op
def log_ndtr(x: Any) -> Tensor:
    """The logarithm of the standard normal distribution function, accurate in both tails."""
    return in_float32(_log_ndtr, x)


@op
def i0(x: Any) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""
    return in_float32(_i0, x)


@op
def i0e(x: Any) -> Tensor:
    """`i0(x) / exp(abs(x))`, which does not overflow."""
    return in_float32(_i0e, x)


@op
def i1(x: Any) -> Tensor:
    """The modified Bessel function of the first kind and order 1."""
    return in_float32(_i1, x)


@op
def i1e(x: Any) -> Tensor:
    """`i1(x) / exp(abs(x))`, which does not overflow."""
    return in_float32(_i1e, x)


@op
def digamma(x: Any) -> Tensor:
    """The derivative of `lgamma`."""
    return polygamma(0, x)


@op
def polygamma(n: int, x: Any) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    if operator.index(n) < 0:
        raise ValueError(f"n must be 0 or more, but is {n}")
    return in_float32(functools.partial(_polygamma, n), x)


@op
def zeta(s: Any, q: Any = 1.0) -> Tensor:
    """Hurwitz's zeta function, the sum of `(q + k) ** -s` over k from 0, for `s` above 1."""
    return in_float32(_zeta, s, q)


@op
def gammainc(a: Any, x: Any) -> Tensor:
    """The regularised lower incomplete gamma function: the chance that a gamma variate of shape `a` is below `x`."""
    return in_float32(functools.partial(_incomplete_gamma, True), a, x)


@op
def gammaincc(a: Any, x: Any) -> Tensor:
    """`1 - gammainc(a, x)`, accurate where that is small."""
    return in_float32(functools.partial(_incomplete_gamma, False), a, x)
