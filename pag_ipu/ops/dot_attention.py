"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import broadcast_to
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float, as_tensor, broadcast_shape, convert, is_tensor, same_dtype, widen
from pag_ipu.ops.probabilities import row_softmax
from pag_ipu.ops.products import matmul
from pag_ipu.ops.random import dropout
from pag_ipu.ops.shape import reshape, swapaxes


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ValueError(f"with enable_gqa, the heads on axis -3 of {x._value} must divide those of {query._value}")
    *batch, heads, length, width = x.shape
    copies = query.shape[-3] // heads
    repeated = broadcast_to(reshape(x, (*batch, heads, 1, length, width)), (*batch, heads, copies, length, width))
    return reshape(repeated, (*batch, heads * copies, length, width))


def _as_mask(attn_mask: Any, scores: Tensor) -> Tensor:
    mask = as_tensor(attn_mask, None if is_tensor(attn_mask) or np.asarray(attn_mask).dtype.kind != "f" else np.float32)
    if mask.dtype != popxl.bool and not mask.dtype.is_floating_point:
        raise TypeError(f"attn_mask must be bool, or floats to add to the scores, but is {mask._value}")
    if broadcast_shape(scores, mask) != scores.shape:
        raise ValueError(f"attn_mask {mask._value} does not broadcast to the scores, {scores._value}")
    return mask


@op
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    seed: Any = None,
) -> Tensor:
    """`scaled_dot_product_attention`: `(..., L, E), (..., S, E), (..., S, V) -> (..., L, V)`.

    A bool `attn_mask` is true where a query may look, and a float one is added to the scores. It combines with
    `is_causal`. A query that may look nowhere gives zeros. `dropout_p` and `seed` are those of `ops.dropout`.
    """
    query, key, value = map(as_float, same_dtype(query, key, value))
    if min(query.ndim, key.ndim, value.ndim) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise ValueError(
            f"needs shapes (..., L, E), (..., S, E) and (..., S, V), but got {query._value}, {key._value} and "
            f"{value._value}"
        )
    if enable_gqa:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)

    # Scores, and the gradients of weights, can overflow float16 although the result is modest.
    scores = matmul(widen(query), swapaxes(widen(key), -1, -2))
    if attn_mask is not None:
        mask = _as_mask(attn_mask, scores)
        scores, scale = scores * scale, 1.0
        scores = where(mask, scores, -np.inf) if mask.dtype == popxl.bool else scores + widen(mask)
    if scores.size:
        scores = row_softmax(scores, scale=scale, causal=bool(is_causal), masked=attn_mask is not None)
    return convert(matmul(dropout(scores, dropout_p, seed=seed), widen(value)), value.dtype)
