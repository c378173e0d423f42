"""Evenly spaced points, and diagonal matrices."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import cast
from pag_ipu.ops.formulas import in_float32
from pag_ipu.ops.logic import equal, where
from pag_ipu.ops.operands import as_dtype, as_tensor, is_tensor
from pag_ipu.ops.piecewise import floor
from pag_ipu.ops.rearrange import diagonal, pad


@op
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    """`num` evenly spaced points on a new first axis. The ends may be tensors, which broadcast and get gradients."""
    if operator.index(num) < 0:
        raise ValueError(f"num must be 0 or more, but is {num}")
    if not is_tensor(start) and not is_tensor(stop):
        return as_tensor(np.linspace(start, stop, num, endpoint, dtype=dtype and as_dtype(dtype).as_numpy()))

    def between(start: Tensor, stop: Tensor) -> Tensor:
        share = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * max(start.ndim, stop.ndim))
        return start * (1 - share) + stop * share

    points = in_float32(between, start, stop)
    return points if dtype is None else cast(points if as_dtype(dtype).is_floating_point else floor(points), dtype)


@op
def diag(x: Any, k: int = 0) -> Tensor:
    """The matrix with a vector on its `k`-th diagonal, or that diagonal of a matrix."""
    x, k = as_tensor(x), operator.index(k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"needs a vector or a matrix, but got {x._value}; for a stack, use ops.diagonal or pag.vmap")
    places = np.arange(len(x) + abs(k))
    return where(equal(places[:, None] + k, places), pad(x, [(max(k, 0), max(-k, 0))]), False)
