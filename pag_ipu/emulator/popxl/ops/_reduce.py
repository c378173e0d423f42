"""Reductions and scans. `axis=None` reduces every axis, and an empty list reduces none."""

from __future__ import annotations

from typing import Iterable

from .. import dtypes
from .._program import Op, Shape
from ..errors import refuse
from ..tensor import Tensor
from .utils import _axis, _float_problem, _number_problem, _operands

_FLOAT_ONLY = ("l2", "logsum", "logsumexp")


def _reduced(t: Tensor, axes: Iterable[int], keepdims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(t.shape) if keepdims or axis not in axes)


def _reduce(name: str, t: Tensor, axis: int | Iterable[int] | None, keepdims: bool) -> Tensor:
    _operands(t=t)
    given = range(t.rank) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = tuple(sorted(_axis(name, t, each) for each in given))
    if len(set(axes)) < len(axes):
        refuse(name, f"the axes {axis} contain duplicates.")
    problem = _float_problem(t) if name in _FLOAT_ONLY else _number_problem(t)
    return Op(name, [t], {"axes": axes}, problem=problem).output(_reduced(t, axes, keepdims), t.dtype)


def _arg_extreme(name: str, t: Tensor, dim: int, keepdim: bool) -> Tensor:
    _operands(t=t)
    axis = _axis(name, t, dim)
    op = Op(name, [t], {"axis": axis}, problem=_number_problem(t))
    return op.output(_reduced(t, [axis], keepdim), dtypes.int32)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _arg_extreme("argmax", t, dim, keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _arg_extreme("argmin", t, dim, keepdim)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """Inclusive running sums. The SDK uses a matmul, so a NaN or an infinity turns the earlier sums to NaN."""
    _operands(t=t)
    return Op("cumsum", [t], {"axis": _axis("cumsum", t, dim)}, problem=_float_problem(t)).output_like(t)


def topk(
    t: Tensor, k: int, axis: int, largest: bool, sorted: bool, available_memory_proportion: float | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along `axis`, and their int32 indices."""
    _operands(t=t)
    axis = _axis("topk", t, axis, negative=False)
    if not 0 < k <= t.shape[axis]:
        refuse("topk", f"k is {k}, and axis {axis} has {t.shape[axis]} elements.")
    shape = (*t.shape[:axis], int(k), *t.shape[axis + 1 :])
    op = Op("topk", [t], {"k": int(k), "axis": axis, "largest": largest}, problem=_number_problem(t))
    return op.output(shape, t.dtype, name="topk_out_value"), op.output(shape, dtypes.int32, name="topk_out_indices")


def histogram(t: Tensor, levels: list[float], absolute_of_input: bool) -> Tensor:
    """How many elements fall below the first level, between each two, and from the last level up."""
    _operands(t=t)
    if any(low >= high for low, high in zip(levels, levels[1:])):
        raise ValueError(f"The levels {levels} of histogram are not a monotonically increasing list.")
    attrs = {"levels": tuple(levels), "absolute": absolute_of_input}
    return Op("histogram", [t], attrs, problem=_float_problem(t)).output([len(levels) + 1], dtypes.uint32)


def lamb_square(t: Tensor) -> Tensor:
    """The sum of all squares, in float32."""
    _operands(t=t)
    op = Op("sumsquare", [t], {"axes": tuple(range(t.rank))}, name="lamb_square", problem=_float_problem(t))
    return op.output((), dtypes.float32)


def sum(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("sum", t, axis, keepdims)


def mean(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("mean", t, axis, keepdims)


def max(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", t, axis, keepdims)


def min(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", t, axis, keepdims)


def prod(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("prod", t, axis, keepdims)


def median(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("median", t, axis, keepdims)


def sumsquare(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("sumsquare", t, axis, keepdims)


def l1(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("l1", t, axis, keepdims)


def l2(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("l2", t, axis, keepdims)


def logsum(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("logsum", t, axis, keepdims)


def logsumexp(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduce("logsumexp", t, axis, keepdims)
