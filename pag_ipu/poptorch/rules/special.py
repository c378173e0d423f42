"""Special functions, as formulas in float32. Polynomials are fitted on the host, to torch's float64 functions."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import numpy as np
import torch
from numpy.polynomial import Polynomial

from pag_ipu import ops
from pag_ipu.control.custom import custom_vjp
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.formulas import fitted, in_float32, polynomial
from pag_ipu.poptorch.rules.table import add

# The Bernoulli numbers B2, B4 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)
# Terms that are added one by one, before an asymptotic series is accurate.
_SHIFT = 8
# The double exponential rule, for an integrand on (0, inf) that dies away at a rate of about 1.
_STEPS = np.linspace(-3, 3.2, 48)
NODES = np.exp(_STEPS - np.exp(-_STEPS))
WEIGHTS = NODES * (1 + np.exp(-_STEPS)) * (_STEPS[1] - _STEPS[0])


def _host(name: str, x: float) -> float:
    return float(getattr(torch.special, name)(torch.tensor(x, dtype=torch.float64, device="cpu")))


_lgamma_factor = fitted(lambda x: math.lgamma(x) / ((x - 1) * (x - 2)), 1, 3, 11)
_erfcx_factor = fitted(lambda t: _host("erfcx", 1 / t - 2) / t, 0, 1 / 2, 11)
_i0e_factor = fitted(lambda t: _host("i0e", 1 / t - 4) / t**0.5, 0, 1 / 4, 15)
_i1e_factor = fitted(lambda t: _host("i1e", 1 / t - 4) / (1 - 4 * t) / t**0.5, 0, 1 / 4, 15)
_quantile_middle = fitted(lambda square: _host("ndtri", 0.5 + square**0.5) / square**0.5, 0, 0.35**2, 9)
_quantile_tail = fitted(lambda v: -_host("ndtri", math.exp(-math.exp(v))), 0.6, 4.7, 11)


def with_slopes(function: Callable[..., Tensor], *slopes: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """`function`, whose derivative by input i is `slopes[i](out, *inputs)` and not that of its approximation."""

    def term(slope: Any, derivative: Tensor, *operands: Tensor) -> Tensor:
        return chain(derivative, slope(*operands))

    def forward(tangents: Any, *operands: Tensor) -> Tensor:
        return functools.reduce(ops.add, [term(*each, *operands) for each in zip(slopes, tangents) if each[0]])

    rules = {place: slope and functools.partial(term, slope) for place, slope in enumerate(slopes)}
    return lambda *inputs: custom_vjp(function, rules, forward)(*inputs)


def _half_turns(x: Tensor) -> Tensor:
    """An angle whose tangent is that of pi x, without the error of a large product."""
    return (x - ops.floor(x + 0.5)) * math.pi


def _stirling_remainder(x: Tensor) -> Tensor:
    return polynomial(1 / (x * x), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) / x


def _lgamma(x: Tensor) -> Tensor:
    size = ops.abs(x)
    # The roots at 1 and 2 are factors, so that the result is accurate beside them.
    below_one = size < 1
    lowered = ops.where(below_one, size, size - 1)
    small = lowered * (lowered - 1) * _lgamma_factor(lowered + 1) - ops.where(below_one, ops.log(size), 0)
    large = (size - 0.5) * (ops.log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_remainder(size)
    positive = ops.where(size < 3, small, large)
    reflected = math.log(math.pi) - ops.log(size) - ops.log(ops.abs(ops.sin(_half_turns(x)))) - positive
    return ops.where(ops.isinf(x), np.inf, ops.where(x < 0, reflected, positive))


def _digamma(x: Tensor) -> Tensor:
    near = ops.where(x < 0, 1 - x, x)
    far = near + _SHIFT
    series = polynomial(1 / (far * far), [0, *[b / (2 * n) for n, b in enumerate(_BERNOULLI[:3], 1)]])
    positive = (
        ops.log(far)
        - 0.5 / far
        - series
        - functools.reduce(ops.add, [1 / near] + [1 / (near + k) for k in range(1, _SHIFT)])
    )
    reflected = ops.where(x == ops.floor(x), np.nan, positive - math.pi / ops.tan(_half_turns(x)))
    return ops.where(x < 0, reflected, positive)


def _hurwitz(s: Any, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` for positive `q`, by Euler and Maclaurin."""
    far, rising, tail = q + _SHIFT, s, 0.5
    for n, b in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (b / math.factorial(2 * n)) / far ** (2 * n - 1)
        rising = rising * (s + 2 * n - 1) * (s + 2 * n)
    near = ops.pow(q[..., None] + np.arange(_SHIFT), -(s[..., None] if isinstance(s, Tensor) else s))
    return near.sum(-1) + ops.pow(far, -s) * tail + ops.pow(far, 1 - s) / (s - 1)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    fraction = q - ops.floor(q)
    negative_terms = (1 - 2 * ops.mod(s, 2)) * (_hurwitz(s, 1 - fraction) - _hurwitz(s, 1 - ops.minimum(q, 0)))
    total = _hurwitz(s, ops.where(q > 0, q, fraction)) + ops.where(q > 0, 0, negative_terms)
    total = ops.where((q <= 0) & (fraction == 0), np.inf, ops.where((q < 0) & (s != ops.floor(s)), np.nan, total))
    return ops.where(s == 1, np.inf, ops.where(s < 1, np.nan, total))


def polygamma(n: int, x: Tensor) -> Tensor:
    def value(x: Tensor) -> Tensor:
        if not n:
            return _digamma(x)
        positive = _hurwitz(n + 1, ops.where(x < 0, 1 - x, x)) * float((-1) ** (n + 1) * math.factorial(n))
        # Every derivative of the cotangent is a polynomial in it.
        derivative = Polynomial([0, math.pi])
        for _ in range(n):
            derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
        reflected = positive * (-1) ** n - polynomial(1 / ops.tan(_half_turns(x)), list(map(float, derivative.coef)))
        return ops.where(x < 0, ops.where(x == ops.floor(x), (-1) ** (n + 1) * np.inf, reflected), positive)

    return with_slopes(value, lambda out, x: polygamma(n + 1, x))(x)


def _quantile(offset: Tensor, tail: Tensor) -> Tensor:
    """Of the normal distribution, at `0.5 + offset`. `tail` is the smaller of that chance and its opposite."""
    far = ops.where(tail == 0, np.inf, _quantile_tail(ops.log(-ops.log(tail))))
    return ops.where(ops.abs(offset) < 0.35, offset * _quantile_middle(offset * offset), ops.sign(offset) * far)


def _erfcx(x: Tensor) -> Tensor:
    t = 1 / (ops.abs(x) + 2)
    positive = t * _erfcx_factor(t)
    return ops.where(x < 0, 2 * ops.exp(x * x) - positive, positive)


def _erfcx_slope(out: Tensor, x: Tensor) -> Tensor:
    # Far out, the two terms of the exact form cancel.
    far = polynomial(1 / (2 * x * x), [0, -1, 3, -15, 105, -945, 10395]) * (2 / math.sqrt(math.pi))
    return ops.where(x > 6, far, 2 * x * out - 2 / math.sqrt(math.pi))


def _log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return ops.where(x < -1, ops.log(erfcx(-t) / 2) - t * t, ops.log1p(ops.erfc(t) * -0.5))


def _i0e(x: Tensor) -> Tensor:
    t = 1 / (ops.abs(x) + 4)
    return ops.sqrt(t) * _i0e_factor(t)


def _i1e(x: Tensor) -> Tensor:
    t = 1 / (ops.abs(x) + 4)
    return ops.where(ops.isinf(x), 0, x * t * ops.sqrt(t) * _i1e_factor(t))


def _i1_slope(i0: Tensor, i1: Tensor, x: Tensor) -> Tensor:
    return ops.where(x == 0, 0.5, i0 - i1 / x)


lgamma = with_slopes(_lgamma, lambda out, x: polygamma(0, x))
erfcx: Callable[..., Tensor] = with_slopes(_erfcx, _erfcx_slope)
ndtri = with_slopes(
    lambda p: _quantile(p - 0.5, ops.minimum(p, 1 - p)), lambda out, p: ops.exp(out * out / 2) * math.sqrt(2 * math.pi)
)
erfinv = with_slopes(
    lambda y: _quantile(y / 2, (1 - ops.abs(y)) / 2) * math.sqrt(0.5),
    lambda out, y: ops.exp(out * out) * (math.sqrt(math.pi) / 2),
)
i0e: Callable[..., Tensor] = with_slopes(_i0e, lambda out, x: i1e(x) - ops.sign(x) * out)
i1e: Callable[..., Tensor] = with_slopes(_i1e, lambda out, x: _i1_slope(i0e(x), out, x) - ops.sign(x) * out)
i0: Callable[..., Tensor] = with_slopes(lambda x: _i0e(x) * ops.exp(ops.abs(x)), lambda out, x: i1(x))
i1: Callable[..., Tensor] = with_slopes(
    lambda x: _i1e(x) * ops.exp(ops.abs(x)), lambda out, x: _i1_slope(i0(x), out, x)
)


def gamma_density(a: Tensor, x: Tensor) -> Tensor:
    """`x ** a * exp(-x) / gamma(a)`. For large `a` the terms that would cancel are taken out first."""
    excess = (x - a) / a
    large = a * (ops.log1p(excess) - excess) + ops.log(a / (2 * math.pi)) / 2 - _stirling_remainder(a)
    return ops.exp(ops.where((a > 3) & (excess > -0.5), large, a * ops.log(x) - x - lgamma(a)))


def gamma_tail(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A quadrature of the gamma distribution in `log(x)`, from `x` away from the bulk.

    It gives whether that is downwards, and on a last axis the nodes' offsets and their masses over `gamma_density`.
    """
    is_lower = x < ops.maximum(a, 1)
    rate = ops.where(is_lower, -ops.maximum(a - x, 0) - ops.minimum(a, ops.sqrt(a)), x - a + 2 * ops.sqrt(x))
    rate, a, x = rate.detach()[..., None], a[..., None], x[..., None]
    offsets = ops.div(NODES, rate)
    return is_lower, offsets, ops.exp(a * offsets - x * ops.expm1(offsets)) * WEIGHTS / ops.abs(rate)


def incomplete_gamma(lower: bool, a: Tensor, x: Tensor) -> Tensor:
    is_lower, _, masses = gamma_tail(a, x)
    tail = ops.where((x == 0) | ops.isinf(x) | ops.isinf(a), 0, gamma_density(a, x) * masses.sum(-1))
    share = ops.where(a == 0, float(lower), ops.where(is_lower == lower, tail, 1 - tail))
    return ops.where((a < 0) | (x < 0) | ((a == 0) & (x == 0)), np.nan, share)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "lgamma": lgamma,
    "digamma": functools.partial(polygamma, 0),
    "special_zeta": _zeta,
    "erfinv": erfinv,
    "special_ndtri": ndtri,
    "special_erfcx": erfcx,
    "special_log_ndtr": _log_ndtr,
    "i0 special_modified_bessel_i0": i0,
    "special_i1 special_modified_bessel_i1": i1,
    "special_i0e": i0e,
    "special_i1e": i1e,
    "igamma": functools.partial(incomplete_gamma, True),
    "igammac": functools.partial(incomplete_gamma, False),
}
add({names: functools.partial(in_float32, function) for names, function in _FUNCTIONS.items()}, promotes="result")
add(
    {
        "polygamma": lambda n, x: in_float32(functools.partial(polygamma, n), x),
        "polygamma_": lambda x, n: in_float32(functools.partial(polygamma, n), x),
    },
    promotes="result",
)
