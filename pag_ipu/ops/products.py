"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import size
from pag_ipu.core.definition import Role
from pag_ipu.core.lowering import may_use_views
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import linear
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, merged
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.operands import as_float, same_dtype, widen
from pag_ipu.ops.shape import reshape, swapaxes

# PopXL's options for a product, which a primitive that `is_tunable` takes.
TUNING = ("available_memory_proportion", "partials_type")


def _product_for(x: Tensor, a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
    if np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) != x.shape[:-2]:
        # The products are then summed over a batch axis, and may overflow float16 although their sum fits.
        return product(widen(a), widen(b), **{key: value for key, value in options.items() if key != "partials_type"})
    return product(a, b, **options)


def _batch_product(batch: Batch, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    # A shared operand meets all the elements in one product, so that its gradient is one product too.
    if not batch.mapped[1]:
        result = batch.apply(merged(a, a.ndim - 3), b)
        return batch.unmerged(result, result.ndim - 2)
    if not batch.mapped[0]:
        result = batch.apply(a, merged(b, b.ndim - 2))
        return batch.unmerged(result, result.ndim - 1)
    a, b = batch.aligned(len(batch.node.outputs[0].shape))
    # One example's gradient of a weight is an outer product, which has nothing to sum.
    return a * b if a.shape[-1] == 1 else batch.apply(a, b)


def emit_product(a: Any, b: Any, **options: Any) -> Any:
    """The SDK would copy the operands and the result of a product below rank 3, so it gets views of that rank."""
    if not may_use_views():
        return popxl.ops.matmul(a, b, **options)
    result = popxl.ops.matmul(*[x if x.rank > 2 else popxl.ops.reshape_(x, (1, *x.shape)) for x in (a, b)], **options)
    return result if max(a.rank, b.rank) > 2 else popxl.ops.reshape_(result, result.shape[1:])


# Both operands have rank 2 or more.
product = linear(
    "matmul",
    emit_product,
    lambda g, a, b, **options: _product_for(a, g, swapaxes(b, -1, -2), options),
    lambda g, a, b, **options: _product_for(b, swapaxes(a, -1, -2), g, options),
    costly=True,
    onnx="MatMul",
    flops=lambda node: 2 * size(node.outputs[0]) * node.inputs[0].shape[-1],
    role=Role.PRODUCT,
    is_tunable=True,
    batch=_batch_product,
)


@op
def matmul(a: Any, b: Any, *, available_memory_proportion: float | None = None, partials_type: Any = None) -> Tensor:
    """`np.matmul`. The options are PopXL's, and reach the products of the backward pass too.

    A NaN in an operand spreads through the sums, even where the gradient that it meets is zero.
    """
    a, b = map(as_float, same_dtype(a, b))
    if not a.ndim or not b.ndim:
        raise ValueError(f"needs operands of rank 1 or more, but got {a._value} and {b._value}; use `*` for a scalar")
    inner = b.shape[0 if b.ndim == 1 else -2]
    if a.shape[-1] != inner:
        raise ValueError(f"{a._value} and {b._value} must agree in the summed axis, but have {a.shape[-1]} and {inner}")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of {a._value} and {b._value} do not broadcast") from None
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    if not a.size or not b.size:
        return zeros(shape, a.dtype)

    if b.ndim == 1:
        b = reshape(b, (inner, 1))
    if a.ndim == 1 or b.ndim == 2:
        # As one matrix, so that the gradient of shared weights is one product and not a batch to be summed.
        a = reshape(a, (-1, inner))
    options = dict(zip(TUNING, (available_memory_proportion, partials_type)))
    return reshape(product(a, b, **{key: value for key, value in options.items() if value is not None}), shape)
