"""Reading and writing at the places that tensors of indices, or masks, name."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.definition import Role
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import checked_indices, index_add
from pag_ipu.ops.operands import as_tensor, known_data, widen
from pag_ipu.ops.scatter import take_checked
from pag_ipu.ops.shape import resized
from pag_ipu.poptorch.rules.checks import refuse_if, strict_indices
from pag_ipu.poptorch.rules.refusals import DATA_SHAPE
from pag_ipu.poptorch.rules.shapes import written
from pag_ipu.poptorch.rules.sorting import search
from pag_ipu.poptorch.rules.table import add


def _unexpanded(x: Tensor) -> Tensor:
    """`x` with length 1 on the axes along which it is known only to repeat."""
    data, value = known_data(x), x._value
    if data is not None:
        for axis in range(x.ndim):
            first = data.take([0], axis)
            data = first if (data == first).all() else data
        return as_tensor(data)
    while value.node is not None and value.node.primitive.role in (Role.BROADCAST, Role.SAME):
        value = value.node.inputs[0]
    return Tensor(value).reshape((1,) * (x.ndim - len(value.shape)) + value.shape)


class Rows(NamedTuple):
    """What `gather` and `scatter` name, as rows of a matrix. An index that was expanded names whole slices.

    The axes in `order` up to `named` number the rows, and the others lie along them.
    """

    indices: Tensor
    order: list[int]
    named: int

    @classmethod
    def of(cls, x: Tensor, dim: int, index: Tensor) -> Rows:
        least = _unexpanded(index)
        least = ops.broadcast_to(least, resized(least.shape, dim, index.shape[dim]))
        named = [axis for axis, size in enumerate(least.shape) if axis == dim or size > 1]
        outer, inner = (math.prod(least.shape[span]) for span in (slice(dim), slice(dim + 1, None)))
        indices = strict_indices(x, dim, least).reshape(outer, -1, inner)
        if outer * inner > 1:
            indices = indices * inner + (np.arange(outer)[:, None, None] * x.shape[dim] * inner + np.arange(inner))
        return cls(indices.ravel(), named + [axis for axis in range(x.ndim) if axis not in named], len(named))

    def matrix(self, x: Tensor) -> Tensor:
        moved = x.transpose(self.order)
        return moved.reshape(math.prod(moved.shape[: self.named]), -1)

    def restored(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.reshape([shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())


def region(index: Tensor, free: int | None = None) -> tuple[slice, ...]:
    """Torch lets an index be shorter than the tensors that go with it."""
    return tuple(slice(None if axis == free else size) for axis, size in enumerate(index.shape))


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    dim %= x.ndim
    x = x[region(index, dim)]
    rows = Rows.of(x, dim, index)
    return rows.restored(take_checked(rows.matrix(x), rows.indices), index.shape)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take_checked(x, strict_indices(x, dim % x.ndim, index), dim % x.ndim)


def embedding(table: Tensor, indices: Tensor, padding_index: int = -1, by_count: bool = False, *sparse: bool) -> Tensor:
    indices = strict_indices(table, 0, indices)
    rows = take_checked(table, indices)
    if by_count:
        counts = take_checked(index_add(ops.zeros(len(table)), indices.ravel(), ops.ones(indices.size)), indices)
        rows = rows.detach() + ops.cast(widen(rows - rows.detach()) / counts[..., None], rows.dtype)
    return rows if padding_index < 0 else ops.where((indices == padding_index)[..., None], rows.detach(), rows)


def one_hot(indices: Tensor, classes: int) -> Tensor:
    return ops.one_hot(checked_indices(indices, classes, "a class", wraps=False), classes)


def bincount(indices: Tensor, weights: Tensor | None, bins: int) -> Tensor:
    """As in PopTorch, the least number of bins is also the most."""
    terms = ops.ones(indices.shape, np.int32) if weights is None else widen(weights)
    return ops.scatter_add(ops.zeros(bins, terms.dtype), checked_indices(indices, bins, "a bin", wraps=False), terms)


def _entry(index: Tensor | None) -> Any:
    if index is None:
        return slice(None)
    if index.dtype not in (popxl.bool, popxl.uint8, popxl.int32):
        raise IndexError(f"a tensor that indexes must be int64, int32, uint8 or bool, but got {index._value}")
    if index.dtype == popxl.int32:
        return index
    data = known_data(index)
    return ops.cast(index, bool) if data is None else data != 0


def _is_traced_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == popxl.bool


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    entries = tuple(map(_entry, indices))
    if any(map(_is_traced_mask, entries)):
        raise NotImplementedError(DATA_SHAPE)
    return x[entries]


def _dealt(mask: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """The slices of `values` in turn, at the places where the vector `mask` holds."""
    return take_checked(values, ops.clip(ops.cumsum(mask) - 1, 0, max(values.shape[axis] - 1, 0)), axis)


def _put_masked(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    before, covered, after = x.shape[:axis], x.shape[axis : axis + mask.ndim], x.shape[axis + mask.ndim :]
    if covered != mask.shape:
        raise IndexError(f"the mask {mask._value} does not match {x._value} from axis {axis} on")
    x, mask = x.reshape(*before, mask.size, *after), mask.ravel()
    values = values.reshape(((1,) * x.ndim + values.shape)[-x.ndim :])
    if values.shape[axis] != 1:
        refuse_if(
            mask.sum() != values.shape[axis], f"the mask must pick {values.shape[axis]} places, one for each value"
        )
        values = _dealt(mask, values, axis)
    return ops.where(mask.reshape(-1, *[1] * len(after)), x + values if accumulate else values, x)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    entries, values = tuple(map(_entry, indices)), ops.cast(values, x.dtype)
    given = [axis for axis, index in enumerate(indices) if index is not None]
    if any(map(_is_traced_mask, entries)):
        if len(given) > 1:
            raise NotImplementedError(f"a mask that is paired with other indices picks a list of places: {DATA_SHAPE}")
        return _put_masked(x, given[0], entries[given[0]], values, accumulate)
    if not accumulate:
        return written(x, entries, values)
    # Only the axes that are indexed are numbered, so that the others are added as whole slices.
    indexed = sum(entry.ndim if isinstance(entry, np.ndarray) else 1 for entry in entries[: given[-1] + 1])
    head, tail = x.shape[:indexed], x.shape[indexed:]
    places = ops.arange(math.prod(head)).reshape(head)[entries[: given[-1] + 1]]
    slices = ops.broadcast_to(values, places.shape + tail).reshape(places.size, *tail)
    return ops.scatter_add(x.reshape(math.prod(head), *tail), places.ravel(), slices)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    mask = _unexpanded(ops.broadcast_to(mask, shape))
    varying = max([axis + 1 for axis, size in enumerate(mask.shape) if size > 1], default=0)
    width = math.prod(shape[varying:])
    mask = ops.broadcast_to(mask.reshape(mask.shape[:varying]), shape[:varying]).ravel()
    rows = source.ravel()[: source.size // width * width].reshape(source.size // width, width)
    refuse_if(mask.sum() > len(rows), f"the mask picks more places than the source's {source.size} elements")
    return ops.where(mask[:, None], _dealt(mask, rows), ops.broadcast_to(x, shape).reshape(-1, width))


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    named = ops.scatter_add(ops.zeros(x.shape[dim], np.int32), index, 1) > 0
    return ops.where(named.reshape(resized((1,) * x.ndim, dim % x.ndim, -1)), ops.cast(value, x.dtype).reshape(()), x)


def _repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    if output_size is None:
        raise NotImplementedError("the length of its result depends on the data; pass output_size")
    refuse_if(ops.any(repeats < 0) | (repeats.sum() != output_size), f"the repeats must add up to {output_size}")
    return ops.minimum(search(ops.cumsum(repeats), ops.arange(output_size), right=True), repeats.size - 1)


add({"gather": _gather, "index_select": _index_select, "index_fill": _index_fill}, lifts_scalars=True)
add({"repeat_interleave": _repeat_interleave}, overloads=["Tensor"])
add(
    {
        "embedding": embedding,
        "index _unsafe_index": _index,
        "take": lambda x, index: ops.gather(x.ravel(), index),
        "index_put _unsafe_index_put _index_put_impl": _index_put,
        "put": lambda x, index, source, accumulate=False: _index_put(
            x.ravel(), [index.ravel()], source.ravel(), accumulate
        ),
        "masked_scatter": _masked_scatter,
    }
)
