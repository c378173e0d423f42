"""Ops that take indices from tensors. An index out of range is an error when the op runs."""

from __future__ import annotations

from typing import Iterable, Literal

from .._program import Op, Shape
from ..errors import refuse
from ..tensor import Constant, Tensor, Variable
from .utils import (
    _axis,
    _dtype_problem,
    _index_problem,
    _ints,
    _number_problem,
    _operands,
    _shape_problem,
    _tensors_among,
)

ScatterReductionType = Literal["sum", "min", "max", "none"]


def _gather(name: str, t: Tensor, indices: Tensor, axis: int, group_size: int, zero_OOR: bool) -> Tensor:
    _operands(t=t, indices=indices)
    given, axis = axis, _axis(name, t, axis)
    # The SDK takes the remainder of a negative axis after making it unsigned.
    if given % 2**64 % t.rank != axis:
        refuse(name, f"PopXL misreads the negative axis {given} at rank {t.rank}; pass {axis}.")
    grouped = group_size > 1
    if grouped and (axis == 0 or t.shape[0] != group_size or indices.shape[:1] != (group_size,)):
        refuse(name, f"axis 0 of both inputs must count the {group_size} groups, and cannot be gathered.")
    problem = _index_problem(indices)
    if zero_OOR and t._folded and indices._folded:
        problem = "the SDK gathers constants on the host and ignores zero_OOR there. Gather with NumPy."
    attrs = {"axis": axis, "grouped": grouped, "zero_out_of_range": bool(zero_OOR)}
    op = Op("gather", [t, indices], attrs, name=name, problem=problem)
    return op.output((*t.shape[:axis], *indices.shape[grouped:], *t.shape[axis + 1 :]), t.dtype)


def gather(
    t: Tensor, indices: Tensor, axis: int = 0, available_memory_proportion: float | None = None, zero_OOR: bool = False
) -> Tensor:
    """Like `np.take`, but negative indices do not wrap. `zero_OOR` gives zero times slice 0 for a bad index."""
    return _gather("gather", t, indices, axis, 1, zero_OOR)


def tied_gather(
    t: Tensor, indices: Tensor, axis: int = 0, available_memory_proportion: float | None = None, zero_OOR: bool = False
) -> Tensor:
    return _gather("tied_gather", t, indices, axis, 1, zero_OOR)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """One gather for each of the `group_size` entries on axis 0 of `t` and `indices`."""
    return _gather("groupedgather", t, indices, axis, group_size, zero_OOR)


def _fit_problem(indices: Shape, values: Shape, result: Shape, axis: int) -> str | None:
    if len(indices) != len(values) or len(values) != len(result):
        return f"the indices {indices}, values {values} and result {result} need one rank."
    too_long = [i for i, size in enumerate(indices) if size > values[i] or (i != axis and size > result[i])]
    return f"the indices {indices} exceed the values {values} or the result {result}." if too_long else None


def scatter(
    t: Tensor, indices: Tensor, values: Tensor, axis: int = 0, available_memory_proportion: float | None = None
) -> Tensor:
    """A copy of `t` overwritten as by `torch.scatter`. Which of two writes to one place wins is unspecified."""
    _operands(t=t, indices=indices, values=values)
    axis = _axis("scatter", values, axis)
    problem = (
        _index_problem(indices) or _dtype_problem(t, values) or _fit_problem(indices.shape, values.shape, t.shape, axis)
    )
    attrs = {"reduction": "none", "axis": axis, "shape": t.shape, "whole_slices": False, "initial": t}
    return Op("scatter_reduce", [values, indices], attrs, name="scatter", problem=problem).output_like(t)


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReductionType,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """One `scatter_reduce` for each of the `group_size` entries on axis 0."""
    name = "scatter_reduce"
    if reduction not in ("sum", "min", "max", "none"):
        raise ValueError(f"The reduction must be one of 'sum', 'min', 'max' and 'none', not {reduction!r}.")
    _operands(data=data, indices=indices, **_tensors_among(initial_values=initial_values))
    axis = _axis(name, data, axis)
    grouped = group_size > 1
    index_shape = indices.shape
    if indices.rank == 1 + grouped:
        index_shape = (*indices.shape[:grouped], *[1] * (axis - grouped), indices.shape[-1])
    index_shape += (1,) * (data.rank - len(index_shape))
    broadcast = bool(enable_index_broadcast) and indices.shape != data.shape
    if broadcast:
        long_axes = [i for i, size in enumerate(index_shape) if size != 1]
        if long_axes != ([0, axis] if grouped else [axis]) or index_shape[axis] != data.shape[axis]:
            refuse(
                name,
                f"Partial broadcasting of indices is not supported: {indices.shape} is neither the data's shape, "
                f"{data.shape}, nor a vector of two or more along axis {axis}.",
            )

    extent = data.shape if enable_index_broadcast else index_shape
    problem = _index_problem(indices) or _number_problem(data)
    if initial_values is not None:
        shape = initial_values.shape
        problem = problem or _dtype_problem(data, initial_values)
        if enable_index_broadcast and len(shape) == data.rank:
            needed = (*extent[:axis], shape[axis] if axis_size is None else axis_size, *extent[axis + 1 :])
            problem = problem or _shape_problem("`initial_values`", initial_values, needed)
    elif axis_size is not None:
        shape = (*extent[:axis], int(axis_size), *extent[axis + 1 :])
    else:
        raise ValueError("One of initial_values and axis_size must be given to scatter_reduce.")
    attrs = {
        "reduction": reduction,
        "axis": axis,
        "shape": shape,
        "whole_slices": broadcast and not grouped,
        "initial": initial_values,
        "index_shape": index_shape,
        "extent": extent,
    }
    op = Op(name, [data, indices], attrs, problem=problem or _fit_problem(extent, data.shape, shape, axis))
    return op.output(shape, data.dtype)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReductionType,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Combine the elements of `data` that share an index. Without `initial_values`, untouched places hold 0."""
    return grouped_scatter_reduce(data, indices, reduction, initial_values, axis, axis_size, 1, enable_index_broadcast)


def _window(
    name: str, t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int]
) -> tuple[tuple[int, ...], Shape, str | None]:
    """The axes and shape of a dynamic window, and what the SDK would refuse about it when compiling."""
    axes = tuple(_axis(name, t, axis, negative=False) for axis in axes)
    sizes = _ints(sizes)
    if len(axes) != len(sizes) or len(set(axes)) < len(axes):
        refuse(name, f"it needs one size for each distinct axis, not the sizes {sizes} for the axes {axes}.")
    shape = tuple(dict(zip(axes, sizes)).get(axis, size) for axis, size in enumerate(t.shape))
    problem = None
    if index.nelms != len(axes):
        problem = f"`index` has {index.nelms} elements, and needs one for each of the axes {axes}."
    elif any(not 0 < size <= t.shape[axis] for axis, size in zip(axes, sizes)):
        problem = f"a window of {shape} does not fit in {t.shape}."
    return axes, shape, problem


def dynamic_slice(t: Tensor, index: Tensor, axes: list[int], sizes: list[int], no_overlap: bool) -> Tensor:
    """The window of `sizes` that starts at `index` on `axes`."""
    _operands(t=t, index=index)
    window_axes, shape, problem = _window("dynamic_slice", t, index, axes, sizes)
    op = Op("dynamic_slice", [t, index], {"axes": window_axes, "shape": shape}, problem=problem)
    return op.output(shape, t.dtype)


def _dynamic_update(
    name: str, t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int]
) -> Op:
    _operands(t=t, index=index, t_update=t_update)
    window_axes, shape, problem = _window(name, t, index, axes, sizes)
    if (1, *t_update.shape) != shape:
        problem = problem or _shape_problem("`t_update`", t_update, shape)
    attrs = {"axes": window_axes, "shape": shape}
    return Op("dynamic_update", [t, index, t_update], attrs, name=name, problem=problem or _dtype_problem(t, t_update))


def dynamic_update(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """A copy of `t` with `t_update` in the window that starts at `index`."""
    return _dynamic_update("dynamic_update", t, index, t_update, axes, sizes).output_like(t)


def dynamic_update_(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    return _dynamic_update("dynamic_update_", t, index, t_update, axes, sizes).output_in_place()


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """Insert an axis of classes that holds `values[1]` at each index and `values[0]` elsewhere."""
    _operands(t=t, num_classes=num_classes, values=values)
    if not isinstance(num_classes, (Constant, Variable)) or num_classes.nelms != 1:
        refuse("onehot", f"`num_classes` must be one number known while building, not {num_classes}.")
    if not -1 <= axis <= t.rank:
        refuse("onehot", f"the axis is -1 or from 0 to {t.rank}, not {axis}.")
    axis %= t.rank + 1
    shape = (*t.shape[:axis], int(num_classes._data.flat[0]), *t.shape[axis:])
    problem = _index_problem(t) or _shape_problem("`values`", values, (2,))
    num_classes._used = True
    return Op("onehot", [t, values], {"shape": shape, "axis": axis}, problem=problem).output(shape, values.dtype)
