"""Reductions and running totals."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.ops.scatter import flat_places, take_checked
from pag_ipu.ops.shape import resized
from pag_ipu.poptorch.rules.table import add


def positions(x: Tensor, axis: int) -> np.ndarray:
    """0, 1, 2 and so on along `axis`, in a shape that broadcasts to `x`."""
    return np.arange(x.shape[axis]).reshape(resized((1,) * x.ndim, axis % x.ndim, -1))


def picked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis` for indices that are known to be in range."""
    return take_checked(x.ravel(), flat_places(x, indices, axis % x.ndim))


def first_extreme(x: Tensor, axis: int, largest: bool = True) -> Tensor:
    """The place along `axis`, which is kept. Torch promises the first of a tie, and an IPU's argmax does not."""
    x, length = x.detach(), x.shape[axis]
    extreme = (ops.max if largest else ops.min)(x, axis, keepdims=True)
    if not x.dtype.is_floating_point:
        return ops.min(ops.where(x == extreme, positions(x, axis), length - 1), axis, keepdims=True)
    # Any NaN comes before them all.
    ranks = ops.where(x == extreme, positions(x, axis), length - 1)
    return ops.min(ops.where(ops.isnan(x), positions(x, axis) - length, ranks), axis, keepdims=True) % length


def running(combine: Callable[..., Sequence[Tensor]], parts: Sequence[Tensor], axis: int) -> Sequence[Tensor]:
    """Each place's `combine(*earlier, *later)` over all the places up to it, in log2(n) steps."""
    reach = 1
    while reach < parts[0].shape[axis]:
        spans = (0, reach), (0, -reach), (reach, None)
        done, earlier, later = ([ops.slice(x, *span, axis=axis) for x in parts] for span in spans)
        parts, reach = [ops.concat(pair, axis) for pair in zip(done, combine(*earlier, *later))], reach * 2
    return parts


def _axes(dim: Any) -> Any:
    """To torch, no axes means all."""
    return None if isinstance(dim, (list, tuple)) and not dim else dim


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim=None, keepdim=False, dtype=None: function(x, _axes(dim))


def _position(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return first_extreme(x.ravel() if dim is None else x, dim or 0, largest)


def _extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return ops.max(x) if largest else ops.min(x)
    # Along an axis, torch gives the whole gradient to the element that it names.
    indices = first_extreme(x, dim, largest)
    return picked(x, indices, dim), indices


def _running_extreme(largest: bool, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    def combine(best: Tensor, best_place: Tensor, new: Tensor, new_place: Tensor) -> list[Tensor]:
        wins = (new >= best if largest else new <= best) | ops.isnan(new)
        return [ops.where(wins, new, best), ops.where(wins, new_place, best_place)]

    _, indices = running(combine, [x.detach(), ops.broadcast_to(positions(x, dim), x.shape)], dim)
    return picked(x, indices, dim), indices


def _spread(function: Callable[..., Tensor], with_mean: bool) -> Callable[..., Any]:
    def apply(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        spread = function(x, _axes(dim), ddof=1 if correction is None else correction)
        return (spread, ops.mean(x, _axes(dim))) if with_mean else spread

    return apply


def vector_norm(x: Tensor, p: float | None = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if p is not None and -math.inf < p < 0:
        return 1 / ops.norm(1 / widen(x), -p, _axes(dim))
    return ops.norm(x, p, _axes(dim))


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    hidden = ops.all(x == -np.inf, dim, keepdims=True)
    return ops.where(hidden, 0, ops.softmax(ops.where(hidden, 0, x), dim))


add(
    {
        **{name: _reduction(getattr(ops, name)) for name in ("sum", "mean", "prod", "logsumexp")},
        "cumsum": lambda x, dim, dtype=None: ops.cumsum(x, dim),
        "cumprod": lambda x, dim, dtype=None: ops.cumprod(x, dim),
        "logcumsumexp _logcumsumexp": lambda x, dim: running(lambda a, b: [ops.logaddexp(a, b)], [widen(x)], dim),
        "linalg_vector_norm norm": vector_norm,
        "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
        "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
        "_safe_softmax": _safe_softmax,
    },
    promotes="result",
    lifts_scalars=True,
)
add(
    {
        "any": lambda x, dim=None, keepdim=False: ops.any(x, dim),
        "all": lambda x, dim=None, keepdim=False: ops.all(x, dim),
        "amax": _reduction(ops.max),
        "amin": _reduction(ops.min),
        "argmax": functools.partial(_position, True),
        "argmin": functools.partial(_position, False),
        "cummax": functools.partial(_running_extreme, True),
        "cummin": functools.partial(_running_extreme, False),
    },
    lifts_scalars=True,
)
add(
    {"max": functools.partial(_extreme, True), "min": functools.partial(_extreme, False)},
    overloads=["default", "dim", "dim_max", "dim_min"],
    lifts_scalars=True,
)
add(
    {
        **{"var": _spread(ops.var, False), "var_mean": _spread(ops.var, True)},
        **{"std": _spread(ops.std, False), "std_mean": _spread(ops.std, True)},
    },
    overloads=["correction"],
    lifts_scalars=True,
)
