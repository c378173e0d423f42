"""Random numbers drawn on the device.

A draw is fresh for each call, loop step and replica, follows from the program's `seed`, and is the same when it is
recomputed. Unlike dropout, it is not switched off for evaluation. As in `ops.dropout`, the replicas of a group
`same_across` share a draw, and `seed=`, a `uint32[2]`, gives the same numbers whenever it is used.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.state import has_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import random as _seeds
from pag_ipu.ops import special
from pag_ipu.ops.composed import with_slopes
from pag_ipu.ops.faults import FAULT, flag_fault
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import as_axis, as_dtype, as_float, as_shape, as_tensor, is_tensor, known_data, widen
from pag_ipu.ops.probabilities import shifted

__all__ = [
    "bernoulli",
    "categorical",
    "gamma",
    "loggamma",
    "normal",
    "permutation",
    "randint",
    "truncated_normal",
    "uniform",
]

# A float32 draw from the unit interval has this many bits.
_BITS = 24
_DIGIT = 1 << 16
# Each try at a gamma variate succeeds over 95 times in 100, so all fail under twice in 100 million draws.
_GAMMA_TRIES = 6


def _unit(shape: Sequence[int], seed: Any, same_across: Any) -> Tensor:
    """Uniform in (0, 1). Poplar's own range includes both ends."""
    if not math.prod(shape):
        _seeds.as_seed(seed, same_across)
        return ops.zeros(shape)
    drawn = _seeds.draw(_seeds.uniform, tuple(shape), seed, same_across)
    return ops.clip(drawn, 2.0 ** -(_BITS + 1), 1 - 2.0**-_BITS)


def _shape_for(shape: int | Sequence[int], **parameters: Tensor) -> tuple[int, ...]:
    shape = as_shape(shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {shape} has a negative size")
    for name, x in parameters.items():
        if x.ndim > len(shape) or any(have not in (1, want) for have, want in zip(x.shape[::-1], shape[::-1])):
            raise ValueError(f"{name} is {x._value}, which does not broadcast to shape {shape}")
    return shape


def _floats(dtype: Any, *parameters: Any) -> tuple[Any, list[Tensor]]:
    """The result's dtype, and the parameters in float32."""
    if dtype is None:
        given = [x.dtype for x in parameters if is_tensor(x)]
        dtype = popxl.float16 if given and all(each == popxl.float16 for each in given) else popxl.float32
    if not as_dtype(dtype).is_floating_point:
        raise TypeError(f"dtype must be float16 or float32, not {as_dtype(dtype).name}; for integers, use randint")
    return dtype, [widen(as_float(x)) for x in parameters]


def _require(holds: Any, message: str, *parameters: Tensor) -> None:
    """Constants are checked now, and under `compile` or a `Trainer` other tensors are checked by the run."""
    data = list(map(known_data, parameters))
    if all(each is not None for each in data):
        if not np.all(holds(*data)):
            raise ValueError(f"{message}, but got {' and '.join(map(str, data))}")
    elif has_state(FAULT) and all(x.size for x in parameters):
        flag_fault(~holds(*parameters), ValueError, message)


@op
def uniform(
    shape: int | Sequence[int],
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    dtype: Any = None,
    seed: Any = None,
    same_across: Any = None,
) -> Tensor:
    """Uniform from `low` up to, but never at, `high`. The bounds broadcast to `shape`, and have gradients.

    `dtype` defaults to that of the bounds that are tensors, or else float32.
    """
    dtype, (low, high) = _floats(dtype, low, high)
    unit = _unit(_shape_for(shape, low=low, high=high), seed, same_across)
    x = ops.cast(low + unit * (high - low), dtype)
    # What rounds up to `high` wraps round to `low`, which rounding leaves short by as much. Its gradient stays.
    value = ops.stop_gradient(ops.where(x == ops.cast(high, dtype), ops.cast(low, dtype), x))
    constant = known_data(low) is not None and known_data(high) is not None
    return value if constant else value + (x - ops.stop_gradient(x))


@op
def normal(
    shape: int | Sequence[int],
    mean: Any = 0.0,
    std: Any = 1.0,
    *,
    dtype: Any = None,
    seed: Any = None,
    same_across: Any = None,
) -> Tensor:
    """`mean + std * z` for a standard normal `z`. Both broadcast to `shape`, and have gradients.

    `dtype` defaults to that of the parameters that are tensors, or else float32.
    """
    dtype, (mean, std) = _floats(dtype, mean, std)
    shape = _shape_for(shape, mean=mean, std=std)
    # By Box and Muller. The IPU's own normal is a sum of twelve 5-bit integers, with 373 values and thin tails.
    first, second = _unit((2, (math.prod(shape) + 1) // 2), seed, same_across)
    radius, angle = ops.sqrt(ops.log(first) * -2), second * (2 * math.pi)
    both = ops.concat([radius * ops.cos(angle), radius * ops.sin(angle)])
    return ops.cast(mean + std * both[: math.prod(shape)].reshape(shape), dtype)


def _normal_quantile(log_chance: Tensor) -> Tensor:
    """For chances up to about a half. Where `ndtri` would underflow, Newton's method mends an asymptotic guess."""
    far = -ops.sqrt(-2 * log_chance - ops.log(-4 * math.pi * log_chance))
    for _ in range(2):
        far = far - (ops.log_ndtr(far) - log_chance) * ops.erfcx(far * -math.sqrt(0.5)) * math.sqrt(math.pi / 2)
    return ops.where(log_chance < -60, far, ops.ndtri(ops.exp(log_chance)))


def _between(unit: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The quantile `unit` of a standard normal within bounds, worked from the nearer tail."""
    ends = [ops.log(1 - unit), ops.log(unit)]
    below, above = (
        ops.logaddexp(ends[0] + ops.log_ndtr(lower * sign), ends[1] + ops.log_ndtr(upper * sign)) for sign in (1, -1)
    )
    x = _normal_quantile(ops.minimum(below, above)) * ops.where(below < above, 1, -1.0)
    return ops.minimum(ops.maximum(x, lower), upper)


@op
def truncated_normal(
    shape: int | Sequence[int],
    lower: Any = -2.0,
    upper: Any = 2.0,
    *,
    dtype: Any = None,
    seed: Any = None,
    same_across: Any = None,
) -> Tensor:
    """A standard normal, given that it lies from `lower` to `upper`. Those may be infinite, and have gradients."""
    dtype, (lower, upper) = _floats(dtype, lower, upper)
    _require(lambda lower, upper: ~(lower >= upper), "lower must be below upper", lower, upper)
    unit = _unit(_shape_for(shape, lower=lower, upper=upper), seed, same_across)

    def slope(x: Tensor, share: Tensor, bound: Tensor) -> Tensor:
        return share * ops.exp((x - bound) * (x + bound) / 2)

    slopes = (lambda x, unit, lower, upper: slope(x, 1 - unit, lower)), lambda x, unit, _, upper: slope(x, unit, upper)
    return ops.cast(with_slopes(_between, None, *slopes)(unit, lower, upper), dtype)


def _log_gamma_slope(log_x: Tensor, draw: Tensor, a: Tensor) -> Tensor:
    """How the logarithm of a draw moves with `a` at a fixed quantile (Figurnov, Mohamed and Mnih, 2018)."""
    is_lower, offsets, masses = special.gamma_tail(a, ops.exp(log_x))
    moved = (masses * (offsets + (log_x - ops.digamma(a))[..., None])).sum(-1)
    return ops.where(is_lower, -moved, moved)


@op
def loggamma(
    a: Any, shape: int | Sequence[int] | None = None, *, dtype: Any = None, seed: Any = None, same_across: Any = None
) -> Tensor:
    """The logarithm of a `gamma` draw, which does not underflow for small `a`. Its softmax is a Dirichlet draw."""
    dtype, (a,) = _floats(dtype, a)
    shape = _shape_for(a.shape if shape is None else shape, a=a)
    _require(lambda a: ~(a <= 0), "a must be above 0", a)
    # By Marsaglia and Tsang, for `a + 1`, and then scaled down to `a`.
    units, fixed = _unit((2 * _GAMMA_TRIES + 1, *shape), seed, same_across), a.detach()
    d, z = fixed + 2 / 3, ops.ndtri(units[:_GAMMA_TRIES])
    step = z * ops.rsqrt(9 * d)
    logs = 3 * ops.log1p(step)
    accepted = (step > -1) & (ops.log(units[_GAMMA_TRIES:-1]) < z * z / 2 + d * (logs - ops.expm1(logs)))
    chosen = ops.where(accepted & (ops.cumsum(accepted, 0) == 1), logs, 0).sum(0)
    draw = ops.log(d) + chosen + ops.log(units[-1]) / fixed
    return ops.cast(with_slopes(lambda draw, a: draw, None, _log_gamma_slope)(draw, a), dtype)


@op
def gamma(
    a: Any, shape: int | Sequence[int] | None = None, *, dtype: Any = None, seed: Any = None, same_across: Any = None
) -> Tensor:
    """Gamma variates of scale 1, never 0. `a` broadcasts to `shape` and by default gives it, and has a gradient."""
    dtype, (a,) = _floats(dtype, a)
    draw = ops.exp(loggamma(a, shape, seed=seed, same_across=same_across))
    return ops.cast(ops.maximum(draw, float(np.finfo(as_dtype(dtype).as_numpy()).tiny)), dtype)


@op
def randint(shape: int | Sequence[int], low: Any, high: Any, *, seed: Any = None, same_across: Any = None) -> Tensor:
    """int32 from `low` up to, but never at, `high`. The bounds broadcast to `shape`.

    Over any range, the chances of two values differ by at most one part in 65,536.
    """
    for bound in (low, high):
        if bound.dtype.is_floating_point if is_tensor(bound) else np.asarray(bound).dtype.kind == "f":
            raise TypeError(f"low and high must be integers, but got {as_tensor(bound)._value}")
    low, high = ops.cast(low, np.int32), ops.cast(high, np.int32)
    shape = _shape_for(shape, low=low, high=high)
    _require(operator.lt, "low must be below high", low, high)
    start = ops.cast(low, np.uint32)
    span = ops.cast(high, np.uint32) - start
    upper, lower = span // _DIGIT, ops.fmod(span, _DIGIT)
    # The whole part of `span` times a 48-bit fraction, by long multiplication in digits whose products fit 32 bits.
    first, *others = ops.cast(_unit((3, *shape), seed, same_across) * _DIGIT, np.uint32)
    offset = first * upper + first * lower // _DIGIT
    for digit in others:
        offset = digit * upper + offset // _DIGIT + (digit * lower + ops.fmod(offset, _DIGIT)) // _DIGIT
    return ops.cast(start + offset, np.int32)


@op
def bernoulli(p: Any, shape: int | Sequence[int] | None = None, *, seed: Any = None, same_across: Any = None) -> Tensor:
    """bool that is true with probability `p`, which broadcasts to `shape` and by default gives it."""
    p = as_float(p)
    shape = _shape_for(p.shape if shape is None else shape, p=p)
    # A NaN passes, so that a step whose float16 overflowed is skipped like any other.
    _require(lambda p: ~((p < 0) | (p > 1)), "p must be a probability", p)
    return _unit(shape, seed, same_across) < widen(p)


@op
def categorical(logits: Any, axis: int = -1, *, seed: Any = None, same_across: Any = None) -> Tensor:
    """int32 indices along `axis`, with the chances `softmax(logits, axis)`. A logit of `-inf` is never drawn."""
    logits = as_float(logits)
    if not logits.ndim or not logits.shape[as_axis(axis, logits.ndim)]:
        raise ValueError(f"needs an axis with one class or more, but got {logits._value}")
    # Shifted, or large logits would round the Gumbel noise away.
    level, _ = shifted(widen(ops.stop_gradient(logits)), axis)
    return ops.argmax(level - ops.log(-ops.log(_unit(logits.shape, seed, same_across))), axis)


@op
def permutation(n: int, *, seed: Any = None, same_across: Any = None) -> Tensor:
    """The int32 numbers below `n`, in a random order."""
    if not isinstance(n, (int, np.integer)):
        raise TypeError(f"n must be an integer, not {n!r}; to shuffle x, take x[permutation(len(x))]")
    # Equal keys keep their order, so long permutations are sorted by several sets of keys in turn.
    rounds = math.ceil(3 * math.log2(max(n, 2)) / _BITS)
    order, *others = ops.argsort(_unit((rounds, *_shape_for(n)), seed, same_across))
    for other in others:
        order = take(order, other, axis=0)
    return order
