"""NumPy's basic and integer-array indexing, for reading and for writing. Neither makes a view."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import shape as shapes
from pag_ipu.ops.batching import Batch, merged
from pag_ipu.ops.creation import arange, zeros
from pag_ipu.ops.inplace import assign
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import end_to_end
from pag_ipu.ops.operands import as_tensor, broadcast_shape, host_array, is_tensor, known_data
from pag_ipu.ops.rearrange import flip, pad_axis, ravel, spread, subsample
from pag_ipu.ops.row_updates import with_row
from pag_ipu.ops.scatter import combined_index, indices_into, merged_axes, take_checked
from pag_ipu.ops.shape import concat, moveaxis, reshape


def _write_largest(g: Writer, node: Node, values: str, indices: str, size: int) -> str:
    return g.ScatterElements(g.zeros([size], popxl.int32), indices, values, reduction="max")


def _batch_largest(batch: Batch, values: Tensor, indices: Tensor, size: int) -> Tensor:
    places = merged(end_to_end(batch, 1, size))
    return batch.unmerged(batch.apply(merged(batch.whole(0)), places, size=batch.size * size))


_largest_by_index = Primitive(
    "largest_by_index",
    lambda values, indices, size: popxl.ops.scatter_reduce(values, indices, "max", axis_size=size),
    onnx=_write_largest,
    batch=_batch_largest,
)


class Selection(NamedTuple):
    """An index in two steps: a range on every axis, and then a lookup in what is left."""

    ranges: list[range]
    # The shape after the ranges, with the axes of None added and those of integers removed.
    basic_shape: list[int]
    # The axes of that shape that arrays index, their indices as one, and where its axes go in the result.
    looked_up: list[int]
    indices: Tensor | None
    position: int

    @property
    def shape(self) -> tuple[int, ...]:
        others = [size for axis, size in enumerate(self.basic_shape) if axis not in self.looked_up]
        found = () if self.indices is None else self.indices.shape
        return (*others[: self.position], *found, *others[self.position :])


def _is_mask(entry: Any) -> bool:
    return entry.dtype == popxl.bool if isinstance(entry, Tensor) else getattr(entry, "dtype", None) == np.dtype(bool)


def _entry(item: Any) -> Any:
    """One part of an index as None, an ellipsis, a slice, an int, an array, or a Tensor that is no constant."""
    if item is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        if any(map(is_tensor, (item.start, item.stop, item.step))):
            raise TypeError("a slice's bounds must be known while the graph is built; use ops.multi_slice for a window")
        return item
    if is_tensor(item) and known_data(as_tensor(item)) is None:
        return as_tensor(item)
    array = host_array(known_data(as_tensor(item)) if is_tensor(item) else item)
    if (array.size and array.dtype.kind not in "biu") or (not array.ndim and array.dtype.kind == "b"):
        raise TypeError(f"an index holds integers, slices, None, ... and integer or bool arrays, but got {item!r}")
    return array if array.ndim else operator.index(array)


def _entries(index: Any) -> list[Any]:
    return [_entry(item) for item in (index if isinstance(index, tuple) else [index])]


def _axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


def _select(x: Tensor, entries: list[Any]) -> Selection:
    ellipses = sum(entry is Ellipsis for entry in entries)
    spare = x.ndim - sum(map(_axes_taken, entries))
    if ellipses > 1:
        raise IndexError("an index can hold only one ellipsis")
    if spare < 0:
        raise IndexError(f"{x._value} has {x.ndim} axes, but the index is for {x.ndim - spare}")

    ranges: list[range] = []
    basic_shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    # NumPy counts integers among the arrays when it decides where their axes go.
    lookups: dict[int, int] = {}
    for place, entry in enumerate(entries if ellipses else [*entries, Ellipsis]):
        axis = len(ranges)
        if entry is None:
            basic_shape.append(1)
        elif entry is Ellipsis or isinstance(entry, slice):
            spans = map(range, x.shape[axis : axis + spare]) if entry is Ellipsis else [range(x.shape[axis])[entry]]
            ranges.extend(spans)
            basic_shape.extend(map(len, ranges[axis:]))
        elif isinstance(entry, int):
            if not -x.shape[axis] <= entry < x.shape[axis]:
                raise IndexError(f"index {entry} is out of range for axis {axis} of {x._value}")
            lookups[place] = len(basic_shape)
            ranges.append(range(entry % x.shape[axis], entry % x.shape[axis] + 1))
        else:
            lookups[place] = len(basic_shape)
            for along, indices in enumerate(_true_places(x, entry, axis) if _is_mask(entry) else [entry], axis):
                arrays[len(basic_shape)] = indices_into(x, along, indices)
                ranges.append(range(x.shape[along]))
                basic_shape.append(x.shape[along])
    if not arrays:
        return Selection(ranges, basic_shape, [], None, 0)
    broadcast_shape(*arrays.values())
    combined = combined_index(list(arrays.values()), [basic_shape[axis] for axis in arrays])
    adjacent = max(lookups) - min(lookups) < len(lookups)
    return Selection(ranges, basic_shape, list(arrays), combined, lookups[min(lookups)] if adjacent else 0)


def _check_mask(x: Tensor, mask: Any, axis: int) -> None:
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not fit {x._value} from axis {axis} on")


def _true_places(x: Tensor, mask: Any, axis: int) -> tuple[np.ndarray, ...]:
    if isinstance(mask, Tensor):
        raise TypeError(
            f"how many elements a {mask._value} tensor picks is not known while the graph is built; use ops.where"
        )
    _check_mask(x, mask, axis)
    return np.nonzero(mask)


def _read_range(x: Tensor, span: range, axis: int) -> Tensor:
    if len(span) < 2:
        return shapes.slice(x, span.start, span.start + 1 if span else span.start, axis=axis)
    if span.step < 0:
        return flip(_read_range(x, span[::-1], axis), axis)
    return subsample(shapes.slice(x, span[0], span[-1] + 1, axis=axis), span.step, axis)


def _write_range(x: Tensor, span: range, axis: int, part: Tensor) -> Tensor:
    if span.step < 0:
        span, part = span[::-1], flip(part, axis)
    start, stop = span[0], span[-1] + 1
    if stop - start == len(span):
        return concat([shapes.slice(x, 0, start, axis=axis), part, shapes.slice(x, stop, None, axis=axis)], axis)
    spaced = shapes.slice(spread(part, span.step, axis), 0, stop - start, axis=axis)
    written = np.isin(np.arange(x.shape[axis]), span).reshape(shapes.resized((1,) * x.ndim, axis, -1))
    return where(written, pad_axis(spaced, start, x.shape[axis] - stop, axis), x)


def _write_looked_up(region: Tensor, selection: Selection, values: Tensor) -> Tensor:
    """Each place fetches the last value that names it, so that value alone is written and gets the gradient."""
    assert selection.indices is not None
    at, axes, count = selection.position, selection.looked_up, selection.indices.size
    table = merged_axes(region, axes, at)
    values = reshape(values, shapes.resized(table.shape, at, count))
    if count == 1 and table.dtype in (popxl.float16, popxl.float32, popxl.int32):
        table = with_row(table, ravel(selection.indices), values, axis=at)
    else:
        last = _largest_by_index(arange(1, count + 1), ravel(selection.indices), size=table.shape[at])
        named = last > 0
        fetched = take_checked(values, last - named, at)
        table = where(reshape(named, shapes.resized((1,) * table.ndim, at, -1)), fetched, table)
    unmerged = reshape(table, (*table.shape[:at], *[region.shape[axis] for axis in axes], *table.shape[at + 1 :]))
    return moveaxis(unmerged, range(at, at + len(axes)), axes)


@op
def getitem(x: Tensor, index: Any) -> Tensor:
    selection = _select(x, _entries(index))
    # The axis that loses most goes first, which leaves the least to copy.
    shares = [len(span) / max(length, 1) for span, length in zip(selection.ranges, x.shape)]
    for axis in np.argsort(shares, kind="stable").tolist():
        x = _read_range(x, selection.ranges[axis], axis)
    x = reshape(x, selection.basic_shape)
    if selection.indices is None:
        return x
    return take_checked(merged_axes(x, selection.looked_up, selection.position), selection.indices, selection.position)


def _write_masked(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    _check_mask(x, mask, 0)
    row_shape = (1, *x.shape[mask.ndim :])
    given = as_tensor(value).shape
    if len(given) >= len(row_shape) and any(size != 1 for size in given[: len(given) - len(row_shape) + 1]):
        raise ValueError(
            f"a mask that is a tensor writes one value to every place it picks, but got shape {given}; use ops.where"
        )
    row = reshape(assign(zeros(row_shape, x.dtype), value), row_shape[1:])
    return where(reshape(mask, mask.shape + (1,) * row.ndim), row, x)


@op
def setitem(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x[index] = value`, with `value` cast, summed and broadcast as in `assign`."""
    entries = _entries(index)
    if len(entries) == 1 and isinstance(entries[0], Tensor) and _is_mask(entries[0]):
        return x._rebind(_write_masked(x, entries[0], value))
    selection = _select(x, entries)
    result = assign(zeros(selection.shape, x.dtype), value)
    if not result.size:
        return x
    regions = [x]
    for axis, span in enumerate(selection.ranges):
        regions.append(_read_range(regions[-1], span, axis))
    if selection.indices is not None:
        result = _write_looked_up(reshape(regions[-1], selection.basic_shape), selection, result)
    result = reshape(result, regions[-1].shape)
    for axis in reversed(range(x.ndim)):
        result = _write_range(regions[axis], selection.ranges[axis], axis, result)
    return x._rebind(result)
