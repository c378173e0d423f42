"""Checks that the ops share."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import TYPE_CHECKING, Any, Callable, Iterable

import numpy as np

from .. import dtypes
from .._program import Op, Shape, derived_name
from ..context import gcg
from ..errors import left_out, refuse, user_line
from ..tensor import Tensor

if TYPE_CHECKING:
    from ..graph import Graph


def check_in_graph(graph: Graph, *args: object, **tensors: Tensor) -> None:
    """Raise unless every keyword argument is a tensor of `graph`."""
    if args:
        raise TypeError("Pass the tensors by keyword.")
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            raise TypeError(f"The input `{name}` is not a Tensor but a {type(t)}: {t}. {_at_user_line()}")
        if t._graph is not graph:
            raise ValueError(
                f"The input tensor `{name}` is not in the current Graph {graph.name}: {t} belongs to another, "
                f"and graphs cannot capture tensors. {_at_user_line()}"
            )


def check_tensor_ipu_and_tile_set(*args: object, **tensors: Tensor) -> None:
    """Raise if two of the keyword arguments are known to lie on different IPUs or tile sets."""
    if args:
        raise TypeError("Pass the tensors by keyword.")
    placed = [(name, t) for name, t in tensors.items() if t._ipu is not None]
    for name, t in placed[1:]:
        first_name, first = placed[0]
        if t._ipu != first._ipu:
            difference = f"IPUs: {first._ipu} != {t._ipu}. Move one with `ipu_copy`"
        elif t._tile_set != first._tile_set:
            difference = f"tile sets: {first._tile_set} != {t._tile_set}. Move one with `io_tile_copy`"
        else:
            continue
        raise ValueError(f"The inputs `{first_name}` and `{name}` are on different {difference}. {_at_user_line()}")


def handle_negative_axis(t: Tensor, axis: int) -> int:
    return axis + t.rank if axis < 0 else axis


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    return t if t.dtype is data_type else cast(t, data_type)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Convert the elements; floats become integers by truncation."""
    _operands(t=t)
    if data_type in (dtypes.float8_143, dtypes.float8_152):
        raise TypeError(f"cast cannot produce {data_type}.")
    if not isinstance(data_type, dtypes.dtype):
        raise TypeError(f"cast needs a popxl.dtype, not {data_type!r}.")
    op = Op("cast", [t], {"dtype": data_type.as_numpy()})
    return op.output(t.shape, data_type, t.meta_shape, derived_name(t, f"_{data_type.name}"))


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    left_out("float8 (pow2scale_cast_to_fp8)")


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    left_out("float8 (pow2scale_cast_from_fp8)")


def _keeping_arguments(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The op, with its arguments by name left on its result as `_made_with`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        result = function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        vars(result)["_made_with"] = bound.arguments
        return result

    return call


def _at_user_line() -> str:
    return "(At {}:{}.)".format(*user_line())


def _operands(**tensors: Tensor) -> None:
    check_in_graph(gcg(), **tensors)
    if len(tensors) > 1:
        check_tensor_ipu_and_tile_set(**tensors)


def _tensors_among(**values: object) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _ints(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _axis(name: str, t: Tensor, axis: int, negative: bool = True) -> int:
    axis = operator.index(axis)
    lowest = -t.rank if negative else 0
    if not lowest <= axis < t.rank:
        refuse(name, f"axis {axis} is not among the axes {lowest} to {t.rank - 1} that it accepts for {t}.")
    return axis % t.rank


def _broadcast(name: str, *shapes: Shape) -> Shape:
    if len(set(shapes) - {()}) <= 1:
        return max(shapes)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        pass
    refuse(name, f"the shapes {' and '.join(map(str, shapes))} do not broadcast.")


def _meta_shape(name: str, *tensors: Tensor) -> Shape:
    shapes = {t.meta_shape for t in tensors} - {()}
    if len(shapes) > 1:
        refuse(name, f"the operands are shards of different shapes, {sorted(shapes)}.")
    return shapes.pop() if shapes else ()


def _dtype_problem(*tensors: Tensor) -> str | None:
    if all(t.dtype is tensors[0].dtype for t in tensors):
        return None
    return f"the dtypes {' and '.join(t.dtype.name for t in tensors)} differ, and PopXL does not promote."


def _same_dtype(name: str, *tensors: Tensor) -> None:
    problem = _dtype_problem(*tensors)
    if problem:
        refuse(name, problem)


def _float_problem(*tensors: Tensor) -> str | None:
    for t in tensors:
        if not t.dtype.is_floating_point:
            return f"it needs float16 or float32, not {t.dtype.name}."
    return None


def _number_problem(t: Tensor) -> str | None:
    return "it needs numbers, not bool; cast first." if t.dtype is dtypes.bool else None


def _index_problem(indices: Tensor) -> str | None:
    if indices.dtype in (dtypes.int32, dtypes.uint32):
        return None
    return f"indices must be int32 or uint32, not {indices.dtype.name}."


def _shape_problem(role: str, t: Tensor, shape: Shape) -> str | None:
    return None if t.shape == shape else f"{role} has the shape {t.shape}, and needs {shape}."


def _factor_problem(**factors: object) -> str | None:
    for name, factor in _tensors_among(**factors).items():
        if factor.nelms != 1:
            return f"`{name}` must have one element, not the shape {factor.shape}."
    return None
