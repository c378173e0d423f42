"""Random numbers, from `pag.random`. Each rule takes torch's result first, for its shape and dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pag_ipu import ops, random
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import special
from pag_ipu.ops.operands import widen
from pag_ipu.ops.sorting import search
from pag_ipu.poptorch.recording import dtype_of
from pag_ipu.poptorch.rules.checks import refuse_if
from pag_ipu.poptorch.rules.reductions import running
from pag_ipu.poptorch.rules.table import add

# A Poisson variate lies within this of its estimate from the normal distribution.
_POISSON_REACH = 5


def _unit(result: Any) -> Tensor:
    """Never 0 or 1."""
    return random.uniform(tuple(result.shape))


def _uniform(result: Any, x: Any = None, low: float = 0.0, high: float = 1.0) -> Tensor:
    return random.uniform(tuple(result.shape), low, high, dtype=dtype_of(result.dtype))


def _normal(result: Any, mean: Any = 0.0, std: Any = 1.0, *size: Any, dtype: Any = None) -> Tensor:
    """In torch, no gradient reaches the mean or the deviation."""
    if isinstance(std, Tensor):
        refuse_if(std < 0, "std cannot be negative")
    return random.normal(tuple(result.shape), ops.stop_gradient(mean), ops.stop_gradient(std), dtype=np.float32)


def _between(result: Any, *bounds: Any) -> Tensor:
    """From 0, or the first bound, to below the last. With no upper one, over all that the dtype holds exactly."""
    dtype = np.dtype(dtype_of(result.dtype).as_numpy())
    most = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max
    low, high = (0, None, *bounds)[-2:] if len(bounds) == 2 else (0, *bounds, None)[:2]
    return random.randint(tuple(result.shape), low, min(most + 1, 2**31 - 1) if high is None else high)


def _multinomial(result: Any, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    weights = widen(weights.detach())
    refuse_if(~ops.all((weights >= 0) & ops.isfinite(weights), -1), "a chance is negative, infinite or NaN")
    refuse_if(ops.max(weights, -1) <= 0, "the chances of a row are all zero")
    if count == 1 or not replacement:
        # The first arrivals in a race with exponential times.
        speeds = ops.log(weights) - ops.log(-ops.log(_unit(weights)))
        return ops.argmax(speeds, -1) if count == 1 else ops.topk(speeds, count)[1]
    # A running sum's rounding must not leave room for a class that has no chance.
    (ends,) = running(lambda a, b: [ops.maximum(a, b)], [ops.where(weights > 0, ops.cumsum(weights, -1), 0)], -1)
    return search(ends, _unit(result) * ends[..., -1:], right=False)


def _dirichlet(result: Any, a: Tensor, *generator: Any) -> Tensor:
    limits = np.finfo(a.dtype.as_numpy())
    return ops.clip(ops.softmax(random.loggamma(widen(a.detach()))), float(limits.tiny), float(1 - limits.epsneg))


def _dirichlet_slope(result: Any, x: Tensor, a: Tensor, total: Tensor) -> Tensor:
    """As for a gamma draw, but for a beta variate by its logit, and divided by `1 - x` as torch's backward expects."""
    x, a, total = (widen(each)[..., None] for each in (x, a, total))
    gap, least = a - total * x, ops.minimum(a, total - a)
    rate = ops.where(gap > 0, -1, 1.0) * (ops.abs(gap) + ops.minimum(least, ops.sqrt(least)))
    offsets = special.NODES / rate.detach()
    shrunk = ops.logaddexp(ops.log1p(-x), ops.log(x) + offsets)
    scores = ops.log(x) + offsets - shrunk - special.polygamma(0, a) + special.polygamma(0, total)
    return (ops.exp(a * offsets - total * shrunk) * scores * special.WEIGHTS * x / rate.detach()).sum(-1)


def _poisson(result: Any, rate: Tensor, *generator: Any) -> Tensor:
    """By inverting the distribution function, of which only the values near an estimate are needed."""
    rate, u = widen(rate.detach()), _unit(result)
    refuse_if(~(rate >= 0), "a rate cannot be negative or NaN")
    z = special.ndtri(u)
    least = ops.maximum(ops.round(rate + z * ops.sqrt(rate) + (z * z - 1) / 6) - _POISSON_REACH, 0)
    counts = least[..., None] + np.arange(2 * _POISSON_REACH)
    chances = special.gamma_density(counts + 1, rate[..., None]) / rate[..., None]
    below = ops.gammaincc(least, rate)[..., None] + ops.cumsum(chances, -1)
    return ops.where(rate == 0, 0, least + ops.cast(below < u[..., None], np.float32).sum(-1))


def _dropout(results: Any, x: Tensor, p: float, train: bool | None) -> tuple[Any, Any]:
    if train is False:
        return x, True
    kept = random.bernoulli(1 - p, x.shape)
    return ops.where(kept, x * (1 / (1 - p) if p < 1 else 0), 0), kept


def _rrelu(
    result: Any,
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    *generator: Any,
) -> Tensor:
    return ops.where(x > 0, x, x * (_uniform(result, x, low, high) if training else (low + high) / 2))


add(
    {
        "rand rand_like": lambda result, *args, **options: _uniform(result),
        "uniform": _uniform,
        "randn randn_like": lambda result, *args, **options: _normal(result),
        "normal": lambda result, *args, **options: _normal(result, *args),
        "normal_ normal_functional": lambda result, x, *args, **options: _normal(result, *args),
        "randint": lambda result, *args, **options: _between(result, *args[:-1]),
        "randint_like random": lambda result, x, *bounds, **options: _between(result, *bounds),
        "randperm": lambda result, n, **options: random.permutation(n),
        "bernoulli": lambda result, x, p=None: random.bernoulli(x if p is None else p, tuple(result.shape)),
        "bernoulli_": lambda result, x, p=0.5: random.bernoulli(p, x.shape),
        "multinomial": _multinomial,
        "exponential": lambda result, x, rate=1.0: ops.log(_unit(result)) * (-1 / rate),
        "geometric": lambda result, x, p: ops.ceil(ops.log(_unit(result)) / math.log1p(-p)),
        "cauchy": lambda result, x, median=0.0, sigma=1.0: ops.tan((_unit(result) - 0.5) * math.pi) * sigma + median,
        "log_normal": lambda result, x, mean=1.0, std=2.0: ops.exp(_normal(result, mean, std)),
        "poisson": _poisson,
        "_standard_gamma": lambda result, a, *generator: random.gamma(a),
        "_sample_dirichlet": _dirichlet,
        "_dirichlet_grad": _dirichlet_slope,
        "native_dropout": _dropout,
        "rrelu_with_noise": _rrelu,
    },
    sees_result=True,
)
