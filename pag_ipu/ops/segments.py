"""The greatest or least of the rows that share an index."""

from __future__ import annotations

from typing import Any, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Call, Primitive, Tangent, or_zeros
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import cast
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import batch_by_table, emit_into_rows, index_add, take, write_into_rows
from pag_ipu.ops.piecewise import isnan


def _attained(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Which elements of the table and of the values are the extreme, and how many share each."""
    (table, indices, values), (extremes,) = call.inputs, call.outputs
    kept, won = (table == extremes) | isnan(table), (values == take(extremes, indices, axis=0)) | isnan(values)
    return kept, won, index_add(cast(kept, popxl.float32), indices, cast(won, popxl.float32))


def _vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    kept, won, count = _attained(call)
    shares = gradients[0] / count
    return [
        where(kept, shares, 0) if needed[0] else None,
        None,
        where(won, take(shares, call.inputs[1], axis=0), 0) if needed[2] else None,
    ]


def _jvp(call: Call, tangents: Sequence[Any]) -> list[Tangent]:
    (kept, won, count), (table, indices, values) = _attained(call), call.inputs
    own, arriving = where(kept, or_zeros(tangents[0], table), 0), where(won, or_zeros(tangents[2], values), 0)
    return [index_add(own, indices, arriving) / count]


# As `index_add`, with a `reduction` of "max" or "min", for 32-bit types. Ties share the gradient.
index_extreme = Primitive("index_extreme", emit_into_rows, _vjp, _jvp, onnx=write_into_rows, batch=batch_by_table)
