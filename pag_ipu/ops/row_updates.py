"""Replacing one slice of a tensor at an index that is a tensor, as a KV cache is filled."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Primitive, jointly_linear
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import as_composite
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.inplace import in_place
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import take
from pag_ipu.ops.shape import resized


def _places(x: Any, axis: int) -> np.ndarray:
    return np.arange(x.shape[axis], dtype=np.int32).reshape(resized((1,) * len(x.shape), axis, -1))


def _transpose(g: Tensor, position: int, x: Tensor, index: Tensor, row: Tensor, axis: int) -> Tensor:
    return take(g, index, axis) if position else with_row(g, index, zeros(row.shape, g.dtype), axis=axis)


# The index is checked, and has shape (1,). The row has length 1 on `axis`.
with_row = jointly_linear(
    "with_row",
    lambda x, index, row, axis: popxl.ops.where(popxl.ops.equal(popxl.constant(_places(x, axis)), index), row, x),
    _transpose,
    composite=lambda x, index, row, axis: where(index == _places(x, axis), row, x),
    batch=as_composite,
)
# For a variable, whose layout PopART chooses to suit these.
row_of = Primitive("row_of", lambda x, index, axis: popxl.ops.dynamic_slice(x, index, [axis], [1], True))
with_row_ = in_place(
    "with_row_", lambda x, index, row, axis: popxl.ops.dynamic_update_(x, index, row, [axis], [1], True)
)
