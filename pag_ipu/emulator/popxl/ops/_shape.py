"""Ops that rearrange elements. Those ending in `_` return views, and the others copy."""

from __future__ import annotations

import math
import operator
from typing import Any, Iterable, Literal, Sequence

from .. import dtypes
from .._program import Op, Shape, derived_name
from ..errors import refuse
from ..tensor import Tensor, _as_shape
from .utils import _axis, _ints, _operands, handle_negative_axis


def _result(op: Op, shape: Iterable[int], name: str | None = None, meta_shape: Shape = ()) -> Tensor:
    if op.name.endswith("_"):
        return op.output_view(shape, meta_shape, name)
    return op.output(shape, op.inputs[0].dtype, meta_shape, name)


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: Literal["zero", "undef"] = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A fresh tensor each time the op runs. An `"undef"` one holds garbage, which here is NaN or a large integer."""
    if init_type not in ("zero", "undef"):
        raise ValueError(f"The init_type is 'zero' or 'undef', not {init_type!r}.")
    sizes = _as_shape(shape)
    op = Op("init", [], {"shape": sizes, "dtype": dtype.as_numpy(), "defined": init_type == "zero"})
    return op.output(sizes, dtype, tuple(meta_shape or ()), name or "t")


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    _operands(t=t)
    return Op("identity", [t]).output_like(t, output_name or f"identity_{derived_name(t, '')}")


rename = identity


def detach(t: Tensor) -> Tensor:
    _operands(t=t)
    return Op("identity", [t], name="detach").output_like(t)


def detach_(t: Tensor) -> Tensor:
    _operands(t=t)
    return Op("identity", [t], name="detach_").output_view(t.shape, t.meta_shape)


def _reshape(name: str, t: Tensor, shape: Any) -> Tensor:
    _operands(t=t)
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"{name} needs its shape as a tuple or a list, not {type(shape)}.")
    sizes = _ints(shape)
    if any(size == 0 or size < -1 for size in sizes):
        raise ValueError(f"Invalid shape value in reshape: each size is positive or -1, unlike {shape}.")
    if sizes.count(-1) > 1:
        raise ValueError(f"Reshape shape can contain at most one '-1' value, unlike {shape}.")
    inferred = t.nelms // abs(math.prod(sizes))
    sizes = tuple(inferred if size == -1 else size for size in sizes)
    if math.prod(sizes) != t.nelms:
        refuse(name, f"the shape {tuple(shape)} cannot hold the {t.nelms} elements of {t}.")
    return _result(Op("reshape", [t], {"shape": sizes}, name=name), sizes, derived_name(t, "_reshaped"))


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape("reshape", t, shape)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape("reshape_", t, shape)


def flatten(t: Tensor) -> Tensor:
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: list[int] | None = None) -> Tensor:
    """Remove the given axes of length 1, or all of them."""
    units = [axis for axis, size in enumerate(t.shape) if size == 1]
    dropped = units if axes is None else [handle_negative_axis(t, axis) for axis in axes]
    if len(set(dropped)) < len(dropped):
        raise ValueError(f"The axes {axes} of squeeze contain duplicates.")
    if not set(dropped) <= set(units):
        raise ValueError(f"squeeze removes only axes of length 1, and {axes} are not such axes of {t}.")
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in dropped])


def _transpose(name: str, t: Tensor, permutation: Iterable[int] | None) -> Tensor:
    _operands(t=t)
    order = _ints(reversed(range(t.rank)) if permutation is None else permutation)
    beyond = tuple(axis for axis in order if axis >= t.rank)
    if beyond:
        raise ValueError(f"Values in permutation must be less than the rank {t.rank}, unlike {beyond}.")
    if sorted(order) != list(range(t.rank)):
        refuse(name, f"{order} is not a permutation of the axes 0 to {t.rank - 1}.")
    op = Op("transpose", [t], {"permutation": order}, name=name)
    return _result(op, [t.shape[axis] for axis in order], derived_name(t, "_T"))


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Permute the axes; by default, reverse them."""
    return _transpose("transpose", t, permutation)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose("transpose_", t, permutation)


def _slice(name: str, t: Tensor, **arguments: Any) -> Tensor:
    _operands(t=t)
    given = {key: [value] if isinstance(value, int) else value for key, value in arguments.items() if value is not None}
    if not given.keys() - {"axis"}:
        return t
    lengths = {key: len(value) for key, value in given.items()}
    count = max(lengths.values())
    if min(lengths.values()) != count:
        raise ValueError(f"All inputs must have same length in {name}, but the lengths are {lengths}.")
    axes = [_axis(name, t, axis, negative=False) for axis in given.get("axis", range(count))]
    if len(set(axes)) < count:
        refuse(name, f"the axes {axes} contain duplicates.")

    lower, upper, shape = [0] * t.rank, list(t.shape), list(t.shape)
    flipped = []
    problem = None
    for axis, start, stop, step in zip(axes, *(given.get(key, [None] * count) for key in ("start", "stop", "step"))):
        step = 1 if step is None else operator.index(step)
        if step == 0:
            refuse(name, "a step cannot be 0.")
        if abs(step) != 1:
            problem = f"only the steps 1 and -1 compile, not {step}; use `subsample`."
        kept = range(t.shape[axis])[start : stop : 1 if step > 0 else -1]
        low, high = (kept.start, kept.stop) if step > 0 else (kept.stop + 1, kept.start + 1)
        if high < low:
            refuse(
                name,
                f"the range {start} to {stop} runs backwards on axis {axis} of {t}, and PopXL would not make it "
                "empty. Note that `t[-1]` means the range -1 to 0; count from the front instead.",
            )
        if step < 0 and high - low > 1:
            flipped.append(axis)
        lower[axis], upper[axis], shape[axis] = low, high, math.ceil((high - low) / abs(step))
    if flipped and t._folded:
        problem = "the SDK slices constants on the host and ignores a negative step there. Reverse it with NumPy."
    attrs = {"lower": tuple(lower), "upper": tuple(upper), "flipped": tuple(flipped)}
    return _result(Op("slice", [t], attrs, name=name, problem=problem), shape)


def slice(
    t: Tensor,
    start: int | Sequence[int | None] | None = None,
    stop: int | Sequence[int | None] | None = None,
    step: int | Sequence[int | None] | None = None,
    axis: int | Sequence[int] | None = None,
) -> Tensor:
    """Take a range of each given axis. With no bounds, this returns `t` itself."""
    return _slice("slice", t, start=start, stop=stop, step=step, axis=axis)


def slice_(
    t: Tensor,
    start: int | Sequence[int | None] | None = None,
    stop: int | Sequence[int | None] | None = None,
    step: int | Sequence[int | None] | None = None,
    axis: int | Sequence[int] | None = None,
) -> Tensor:
    return _slice("slice_", t, start=start, stop=stop, step=step, axis=axis)


def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    """Keep every `strides[i]`-th element of axis `i`."""
    _operands(t=t)
    steps = _ints([strides] if isinstance(strides, int) else strides)
    if len(steps) > t.rank:
        raise ValueError(f"subsample got {len(steps)} strides for the {t.rank} axes of {t}.")
    if any(step < 1 for step in steps):
        refuse("subsample", f"the strides {steps} must be positive.")
    steps += (1,) * (t.rank - len(steps))
    shape = [math.ceil(size / step) for size, step in zip(t.shape, steps)]
    return Op("subsample", [t], {"strides": steps}).output(shape, t.dtype)


def _concat(name: str, ts: list[Tensor], axis: int) -> Tensor:
    if not ts:
        refuse(name, "it needs at least one tensor.")
    _operands(**{f"ts_{i}": t for i, t in enumerate(ts)})
    if len({t.dtype for t in ts}) > 1:
        raise TypeError(f"All inputs to a concat operation must have the same type: {[t.dtype for t in ts]}")
    axis = _axis(name, ts[0], axis)
    if len({(t.rank, t.shape[:axis], t.shape[axis + 1 :]) for t in ts}) > 1:
        refuse(name, f"the shapes {[t.shape for t in ts]} differ outside axis {axis}.")
    shape = list(ts[0].shape)
    shape[axis] = sum(t.shape[axis] for t in ts)
    return _result(Op("concat", ts, {"axis": axis}, name=name), shape)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat("concat", list(ts), axis)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat("concat_", list(ts), axis)


def split(t: Tensor, splits: int | list[int], axis: int = 0) -> list[Tensor]:
    """Cut into `splits` equal parts, or into parts of the listed lengths."""
    _operands(t=t)
    axis = _axis("split", t, axis)
    length = t.shape[axis]
    if isinstance(splits, int):
        if length % splits:
            raise ValueError(f"Split {splits} does not equally divide the {length} elements of axis {axis}.")
        splits = [length // splits] * splits
    sizes = _as_shape(splits)
    if sum(sizes) != length:
        refuse("split", f"the sizes {sizes} do not add up to {length}, the length of axis {axis}.")
    op = Op("split", [t], {"sizes": sizes, "axis": axis})
    return [
        op.output((*t.shape[:axis], size, *t.shape[axis + 1 :]), t.dtype, name=derived_name(t, f"_split_{i}"))
        for i, size in enumerate(sizes)
    ]
