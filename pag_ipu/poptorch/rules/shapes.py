"""Views and rearrangements."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.primitive import alias
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.recording import dtype_of
from pag_ipu.poptorch.rules.table import add


def _along(x: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _split(results: Sequence[Any], x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    return ops.split(x, [part.shape[dim] for part in results], dim)


def _unbind(results: Sequence[Any], x: Tensor, dim: int = 0) -> list[Tensor]:
    return [ops.squeeze(part, dim) for part in ops.split(x, len(results), dim)]


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    x = x if x.ndim else x.reshape(1)
    windows = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return ops.moveaxis(ops.gather(x, windows, dim), dim % x.ndim + 1, -1)


def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    return ops.broadcast_to(ops.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims]), shape)


add(
    {
        "alias detach lift_fresh prims.view_of": lambda x: x,
        "t": ops.transpose,
        "permute prims.transpose": ops.transpose,
        "transpose": lambda x, first, second: ops.swapaxes(x, first, second) if x.ndim else x,
        "select": lambda x, dim, index: x[_along(x, dim, index)],
        "slice": lambda x, dim=0, start=None, end=None, step=1: x[_along(x, dim, slice(start, end, step))],
        "diagonal": ops.diagonal,
        "unfold": _unfold,
        "prims.broadcast_in_dim": _broadcast_in_dim,
    },
    is_view=True,
)


def _reshape(result: Any, x: Tensor, *how: Any) -> Tensor:
    if dtype_of(result.dtype) != x.dtype or result.numel() != x.size:
        raise NotImplementedError("PopXL cannot view the bits of a tensor as another dtype")
    return ops.reshape(x, result.shape)


add(
    {
        "view _unsafe_view _reshape_alias squeeze unsqueeze": _reshape,
        "prims.collapse_view prims.split_dim prims.squeeze": _reshape,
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


def _cropped(x: Tensor, pairs: np.ndarray) -> Tensor:
    """Negative padding cuts."""
    return x[tuple(slice(max(-low, 0), size + min(high, 0)) for (low, high), size in zip(pairs.tolist(), x.shape))]


def _constant_pad(x: Tensor, padding: Sequence[int], value: Any = 0) -> Tensor:
    pairs, fill = pairs_by_axis(x, padding), np.array(value).astype(x.dtype.as_numpy())
    return _cropped(ops.pad(x, np.maximum(pairs, 0), constant_values=fill), pairs)


def _edge_pad(mode: str, x: Tensor, padding: Sequence[int]) -> Tensor:
    pairs = pairs_by_axis(x, padding)
    return _cropped(ops.pad(x, np.maximum(pairs, 0), mode), pairs)


def written(x: Tensor, index: Any, part: Tensor) -> Tensor:
    result = alias(x)
    result[index] = part
    return result


def _diagonal_scatter(x: Tensor, part: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    steps = np.arange(part.shape[-1])
    index = (..., steps + max(-offset, 0), steps + max(offset, 0))
    return ops.moveaxis(written(ops.moveaxis(x, (first, second), (-2, -1)), index, part), (-2, -1), (first, second))


add(
    {
        "cat": lambda parts, dim=0: ops.concat([part for part in parts if part.shape != (0,)] or parts, dim),
        "stack": ops.stack,
    },
    promotes="result",
)
add(
    {
        "flip prims.rev": ops.flip,
        "roll": lambda x, shifts, dims=(): ops.roll(x, shifts, dims or None),
    },
    lifts_scalars=True,
)
add(
    {
        "repeat": ops.tile,
        "tril": ops.tril,
        "triu": ops.triu,
        "constant_pad_nd": _constant_pad,
        "reflection_pad1d reflection_pad2d reflection_pad3d": functools.partial(_edge_pad, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": functools.partial(_edge_pad, "edge"),
        "select_scatter": lambda x, part, dim, index: written(x, _along(x, dim, index), part),
        "slice_scatter": lambda x, part, dim=0, start=None, end=None, step=1: written(
            x, _along(x, dim, slice(start, end, step)), part
        ),
        "diagonal_scatter": _diagonal_scatter,
    }
)
