"""Strided views of values that have no strides, and writes through a view to what it shows."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np
import torch

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.stand_ins import tensors_in

# `write(whole, part)` gives `whole` with `part` in the place that the view shows.
Write = Callable[[Tensor, Tensor], Tensor]

_IN_ORDER = frozenset(
    ["alias", "detach", "lift_fresh", "view_of", "view", "_unsafe_view", "_reshape_alias"]
    + ["squeeze", "unsqueeze", "collapse_view", "split_dim"]
)


def reshaped(whole: Tensor, part: Tensor) -> Tensor:
    return ops.reshape(part, whole.shape)


def _at(dim: int, index: Any, whole: Tensor, part: Tensor) -> Tensor:
    whole[(slice(None),) * (dim % whole.ndim) + (index,)] = part
    return whole


def scattered(positions: np.ndarray, whole: Tensor, part: Tensor) -> Tensor:
    """`positions` has, for each element of `part`, its number in `whole`."""
    flat = ops.ravel(whole)
    flat[positions.ravel()] = ops.ravel(part)
    return ops.reshape(flat, whole.shape)


def writer(name: str, func: Any, args: Sequence[Any], kwargs: Any, results: Sequence[Any], place: int) -> Write:
    """The way back through result number `place` of a view op. `args` and `results` are meta tensors."""
    source, result = args[0], results[place]

    def argument(position: int, default: Any) -> Any:
        return args[position] if position < len(args) else default

    if name in _IN_ORDER or not source.ndim:
        return reshaped
    if name == "t":
        return lambda whole, part: ops.transpose(part)
    if name == "transpose":
        return lambda whole, part: ops.swapaxes(part, args[1], args[2])
    if name == "permute":
        return lambda whole, part: ops.transpose(part, np.argsort(np.mod(args[1], source.ndim)).tolist())
    if name == "select":
        return functools.partial(_at, args[1], args[2])
    if name == "unbind":
        return functools.partial(_at, argument(1, 0), place)
    if name == "slice":
        return functools.partial(_at, argument(1, 0), slice(argument(2, None), argument(3, None), argument(4, 1)))
    if "split" in name:
        dim = argument(2, 0)
        start = sum(part.shape[dim] for part in results[:place])
        return functools.partial(_at, dim, slice(start, start + result.shape[dim]))

    def by_numbers(whole: Tensor, part: Tensor) -> Tensor:
        numbers = torch.arange(source.numel()).reshape(source.shape)
        return scattered(tensors_in(func(numbers, *args[1:], **kwargs))[place].numpy(), whole, part)

    return by_numbers


def _places(t: torch.Tensor) -> np.ndarray:
    """Where each element lies in the storage."""
    steps = (index * stride for index, stride in zip(np.indices(t.shape, sparse=True), t.stride()))
    return sum(steps, np.array(t.storage_offset()))


def strided(source: torch.Tensor, view: torch.Tensor) -> tuple[Callable[[Tensor], Tensor], Write] | None:
    """How to read and write `view`, given a tensor of the same storage. None if that lacks some of its elements."""
    old, new = ([axis for axis in zip(t.shape, t.stride()) if axis[0] != 1] for t in (source, view))
    if source.storage_offset() == view.storage_offset() and sorted(old) == sorted(new) and len(set(old)) == len(old):
        order = [old.index(axis) for axis in new]
        return (
            lambda x: ops.transpose(ops.reshape(x, [size for size, _ in old]), order),
            lambda whole, part: ops.transpose(ops.reshape(part, [size for size, _ in new]), np.argsort(order).tolist()),
        )
    held, wanted = _places(source).ravel(), _places(view)
    if not np.isin(wanted, held).all():
        return None
    by_place = np.argsort(held)
    positions = by_place[np.searchsorted(held, wanted, sorter=by_place)]
    return lambda x: ops.gather(ops.ravel(x), positions), functools.partial(scattered, positions)
