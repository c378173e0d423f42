"""Views, rearrangements and indexing."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import known_data
from pag_ipu.ops.scatter import flat_places, indices_into
from pag_ipu.poptorch.rules.table import add


def _along(x: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _split(results: Sequence[Any], x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    return ops.split(x, [part.shape[dim] for part in results], dim)


def _unbind(results: Sequence[Any], x: Tensor, dim: int = 0) -> list[Tensor]:
    return [ops.squeeze(part, dim) for part in ops.split(x, len(results), dim)]


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    windows = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return ops.moveaxis(ops.gather(x, windows, dim), dim % x.ndim + 1, -1)


def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    return ops.broadcast_to(ops.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims]), shape)


add(
    {
        "alias detach lift_fresh view_of": lambda x: x,
        "t": ops.transpose,
        "permute": ops.transpose,
        "transpose": lambda x, first, second: ops.swapaxes(x, first, second) if x.ndim else x,
        "select": lambda x, dim, index: x[_along(x, dim, index)],
        "slice": lambda x, dim=0, start=None, end=None, step=1: x[_along(x, dim, slice(start, end, step))],
        "diagonal": ops.diagonal,
        "unfold": _unfold,
        "broadcast_in_dim": _broadcast_in_dim,
    },
    is_view=True,
)


def _reshape(result: Any, x: Tensor, *how: Any) -> Tensor:
    if result.dtype.is_floating_point != x.dtype.is_floating_point:
        raise TypeError("an IPU cannot view the bits of a tensor as another dtype")
    return ops.reshape(x, result.shape)


add(
    {
        "view _unsafe_view _reshape_alias squeeze unsqueeze collapse_view split_dim": _reshape,
        "expand": lambda result, x, *size: ops.broadcast_to(x, result.shape),
        "split split_with_sizes unsafe_split unsafe_split_with_sizes": _split,
        "unbind": _unbind,
    },
    is_view=True,
    sees_result=True,
)


def pairs_by_axis(x: Tensor, padding: Sequence[int]) -> np.ndarray:
    """Torch lists padding from the last axis back."""
    return np.array([*padding, *[0] * (2 * x.ndim - len(padding))], int).reshape(-1, 2)[::-1]


def _constant_pad(x: Tensor, padding: Sequence[int], value: Any = 0) -> Tensor:
    pairs = pairs_by_axis(x, padding)
    cropped = x[tuple(slice(max(-low, 0), size + min(high, 0)) for (low, high), size in zip(pairs.tolist(), x.shape))]
    return ops.pad(cropped, np.maximum(pairs, 0), constant_values=value)


def _index(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate:
        places = ops.arange(x.size).reshape(x.shape)[_index(indices)]
        return ops.scatter_add(x.ravel(), places.ravel(), ops.broadcast_to(values, places.shape).ravel())
    written = ops.identity(x)
    written[_index(indices)] = values
    return written


def _fitted(x: Tensor, like: Tensor, free: int | None = None) -> Tensor:
    """Torch lets an index be shorter than the tensors that go with it."""
    return x[tuple(slice(None if axis == free else size) for axis, size in enumerate(like.shape))]


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool = False) -> Tensor:
    dim %= x.ndim
    region = tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))
    places = flat_places(x[region], indices_into(x, dim, index), dim)
    values = _fitted(source, index) if isinstance(source, Tensor) else ops.cast(source, x.dtype)
    written = ops.identity(x)
    written[region] = _index_put(x[region].ravel(), [places], values, accumulate).reshape(x[region].shape)
    return written


def _embedding(
    table: Tensor, indices: Tensor, padding_index: int = -1, by_count: bool = False, *sparse: bool
) -> Tensor:
    if by_count:
        raise NotImplementedError("scale_grad_by_freq is not supported")
    rows = ops.gather(table, indices)
    return rows if padding_index < 0 else ops.where((indices == padding_index)[..., None], rows.detach(), rows)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    known = known_data(index)
    return ops.gather(x, index.ravel() if known is None else known.ravel(), dim)


add(
    {
        "cat": lambda parts, dim=0: ops.concat([part for part in parts if part.shape != (0,)] or parts, dim),
        "stack": ops.stack,
    },
    promotes="result",
)
add(
    {
        "flip rev": ops.flip,
        "roll": lambda x, shifts, dims=(): ops.roll(x, shifts, dims or None),
        "repeat": ops.tile,
        "tril": ops.tril,
        "triu": ops.triu,
        "constant_pad_nd": _constant_pad,
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, by: ops.pad(x, pairs_by_axis(x, by), "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, by: ops.pad(x, pairs_by_axis(x, by), "edge"),
        "embedding": _embedding,
        "index_select": _index_select,
        "index _unsafe_index": lambda x, indices: x[_index(indices)],
        "index_put _unsafe_index_put": _index_put,
        "_index_put_impl": lambda x, indices, values, accumulate=False, unsafe=False: _index_put(
            x, indices, values, accumulate
        ),
        "index_add": lambda x, dim, index, source, alpha=1: ops.scatter_add(x, index, source * alpha, dim),
        "gather": lambda x, dim, index, sparse_grad=False: ops.take_along_axis(
            _fitted(x, index, dim % x.ndim), index, dim
        ),
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, accumulate=True),
    }
)
add({"scatter": _scatter}, overloads=["src", "value"])
