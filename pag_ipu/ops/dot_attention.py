"""Scaled dot-product attention.

Short sequences take two products and a softmax. Long ones take the same three for one block of queries at a time, in a
loop whose derivatives compute a block's weights again. A block sees every key, so its softmax is the plain one.
Between the two, float16 keeps its weights in float16 alone, and makes them a block at a time.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.library import library
from pag_ipu.core.origin import op
from pag_ipu.core.scope import is_training
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import arange, broadcast_to, stop_gradient
from pag_ipu.ops.half_attention import half_product, round_weights, with_half_gradients
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float, as_tensor, convert, is_tensor, same_dtype, widen
from pag_ipu.ops.probabilities import row_softmax
from pag_ipu.ops.products import matmul
from pag_ipu.ops.random import as_probability, derive_seed, dropout_seed, dropped
from pag_ipu.ops.rearrange import pad_axis
from pag_ipu.ops.shape import concat, moveaxis, reshape, slice, split, swapaxes

# The most queries in a block. Blocks are used from `LONG` queries and keys on: at the usual width of 64, shorter scores
# take less memory than the arguments and the result, so are not worth a loop and a second product.
BLOCK, LONG = 128, 256
# Up to so many queries and keys, float16 keeps its weights. At two bytes each, a query's take less than the six bytes
# each of a short sequence of `LONG`, and the backward pass is spared a product and a float32 softmax.
KEPT = 512
_FEWEST_BLOCKS = 4
_MOST_LOOPS = 4


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    *batch, heads, length, width = x.shape
    copies = query.shape[-3] // heads
    repeated = broadcast_to(reshape(x, (*batch, heads, 1, length, width)), (*batch, heads, copies, length, width))
    return reshape(repeated, (*batch, heads * copies, length, width))


def _product(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, grouped: bool) -> Tensor:
    """If `grouped`, each head of `b` meets the rows of all its heads of `a` in one product, so it is never repeated."""
    if not grouped:
        return multiply(a, b)
    *batch, heads, rows, inner = a.shape
    result = multiply(reshape(a, (*batch, b.shape[-3], -1, inner)), b)
    return reshape(result, (*result.shape[:-3], heads, rows, b.shape[-1]))


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    found = f"{query._value}, {key._value} and {value._value}"
    if min(query.ndim, key.ndim, value.ndim) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise ValueError(f"needs shapes (..., L, E), (..., S, E) and (..., S, V), but got {found}")
    for x in (key, value) if grouped else ():
        if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
            raise ValueError(f"with enable_gqa, the heads on axis -3 of {x._value} must divide those of {query._value}")
    of_key, of_value = ((*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in (key, value))
    try:
        np.broadcast_shapes(query.shape[:-2], of_key, of_value)
    except ValueError:
        raise ValueError(f"the batch axes of {found} do not broadcast") from None
    return (*np.broadcast_shapes(query.shape[:-2], of_key), query.shape[-2], key.shape[-2])


def _as_mask(attn_mask: Any, scores: tuple[int, ...]) -> Tensor:
    mask = as_tensor(attn_mask, None if is_tensor(attn_mask) or np.asarray(attn_mask).dtype.kind != "f" else np.float32)
    if mask.dtype != popxl.bool and not mask.dtype.is_floating_point:
        raise TypeError(f"attn_mask must be bool, or floats to add to the scores, but is {mask._value}")
    if mask.ndim > len(scores) or any(have not in (1, want) for have, want in zip(mask.shape[::-1], scores[::-1])):
        raise ValueError(f"attn_mask {mask._value} does not broadcast to the scores, of shape {scores}")
    return mask


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return where(mask, scores, -np.inf) if mask.dtype == popxl.bool else scores + widen(mask)


class _Options(NamedTuple):
    scale: float
    grouped: bool
    # Of dropout, and whether its seed comes from the hidden one.
    p: float
    is_hidden: bool
    in_loop: bool = False


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: Tensor | bool, options: _Options) -> Tensor:
    """In float32. For a block, `causal` is which scores are hidden."""
    scale, transposed = options.scale, swapaxes(key, -1, -2)
    if query.dtype == popxl.float16 and query.size and key.size:
        first = functools.partial(half_product, scale=scale, wide=True)
        scores, scale = _product(first, query, transposed, options.grouped), 1.0
    elif mask is None and not options.in_loop:
        scores = _product(matmul, widen(query), widen(transposed), options.grouped)
    else:
        scores, scale = _product(matmul, widen(query) * scale, widen(transposed), options.grouped), 1.0
    if mask is not None:
        scores = _masked(scores, mask)
    if isinstance(causal, Tensor):
        scores, causal = where(causal, -np.inf, scores), False
    return row_softmax(scores, scale=scale, causal=causal, masked=mask is not None) if scores.size else scores


def _half_weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, options: _Options) -> Tensor:
    """Only a block of them is ever in float32."""
    length, keys, blocks = query.shape[-2], key.shape[-2], []
    for rows in np.array_split(np.arange(length), math.ceil(length / BLOCK)):
        start, stop = int(rows[0]), int(rows[-1]) + 1
        seen, own = min(stop, keys) if causal else keys, mask
        if own is not None and own.shape[-2:-1] == (length,):
            own = slice(own, start, stop, axis=-2)
        own = slice(own, 0, seen, axis=-1) if own is not None and own.ndim else own
        later = causal and arange(seen) > reshape(arange(start, stop), (-1, 1))
        block = _weights(slice(query, start, stop, axis=-2), slice(key, 0, seen, axis=-2), own, later, options)
        blocks.append(pad_axis(round_weights(block, dtype=query.dtype), 0, keys - seen, block.ndim - 1))
    return concat(blocks, -2)


def _mixed(
    operands: Sequence[Tensor], weights: Tensor, mask: Tensor | None, seed: Tensor | None, options: _Options
) -> Tensor:
    """The values' weighted sums. In a loop the operands go on with the key and value in float32."""
    query, key, value, *wide = operands
    kept = weights if seed is None or not weights.size else dropped(weights, seed, options.p, options.is_hidden)
    if query.dtype != popxl.float16 or not all(x.size for x in operands):
        return convert(_product(matmul, kept, widen(value), options.grouped), value.dtype)
    rounded = convert(stop_gradient(kept), value.dtype)

    def mix(a: Tensor, b: Tensor) -> Tensor:
        return half_product(a, b, *[reshape(rounded, a.shape)] * (a.dtype != b.dtype), scale=1.0, wide=False)

    result = _product(mix, kept, value, options.grouped)
    if result.shape[:-1] != weights.shape[:-1]:  # The value has batch axes that the scores lack.
        return result
    added = mask if mask is not None and mask.dtype != popxl.bool else as_tensor(False)
    read = [query, key, value, weights, rounded, *([] if seed is None else [seed])]
    return with_half_gradients(result, query, *(wide or [key, value]), added, *read, **options._asdict())


def _as_blocks(x: Tensor, count: int, size: int) -> Tensor:
    """`(..., L, E) -> (count, ..., size, E)`, with zeros for the rows that the last block lacks."""
    padded = pad_axis(x, 0, count * size - x.shape[-2], x.ndim - 2)
    return moveaxis(reshape(padded, (*x.shape[:-2], count, size, x.shape[-1])), -3, 0)


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seed: Tensor | None, causal: bool, options: _Options
) -> Tensor:
    length = query.shape[-2]
    count = max(math.ceil(length / BLOCK), _FEWEST_BLOCKS)
    size = math.ceil(length / count)

    def attend(seen: int, queries: Tensor, number: Tensor, mask: Tensor | None = mask) -> Tensor:
        """One block of queries on the first `seen` keys. The loop takes out what is the same for every block."""
        shared = [slice(x, 0, seen, axis=-2) for x in (key, value)]
        mask = slice(mask, 0, seen, axis=-1) if mask is not None and mask.ndim else mask
        later = causal and arange(seen) > reshape(arange(size), (size, 1)) + number * size
        own_seed = None if seed is None else derive_seed(seed, number)
        weights = _weights(queries, shared[0], mask, later, options)
        # Their gradients are summed over the blocks in float32.
        return _mixed([queries, *shared, *map(widen, shared)], weights, mask, own_seed, options)

    stacks = [_as_blocks(query, count, size), arange(count)]
    if mask is not None and mask.shape[-2:-1] == (length,):
        stacks.append(_as_blocks(mask, count, size))
    # Early queries need no late keys. Each loop is more code, so a few of them skip most of that work.
    loops = min(count // _FEWEST_BLOCKS, _MOST_LOOPS) if causal else 1
    bounds = [count * loop // loops for loop in range(loops + 1)]
    results = []
    for stop, *parts in zip(bounds[1:], *[split(stack, np.diff(bounds)) for stack in stacks]):
        seen = min(stop * size, length, key.shape[-2]) if causal else key.shape[-2]
        results.append(library.map_blocks(functools.partial(attend, seen), parts))
    blocks = moveaxis(concat(results), 0, -3)
    return slice(reshape(blocks, (*blocks.shape[:-3], count * size, value.shape[-1])), 0, length, axis=-2)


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

    From 256 queries and 256 keys on, memory is linear in the length: only the arguments are kept, no more than 128
    rows of the scores exist at once, and the backward pass repeats the first product and the softmax. Up to 512 of
    each, float16 keeps its weights instead, at two bytes a score.
    """
    query, key, value = map(as_float, same_dtype(query, key, value))
    shape = _scores_shape(query, key, value, enable_gqa)
    mask = None if attn_mask is None else _as_mask(attn_mask, shape)
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)
    drops = as_probability(dropout_p) and is_training()
    options = _Options(scale, bool(enable_gqa), float(dropout_p), seed is None)
    seed = dropout_seed(seed) if drops else None
    if min(shape[-2:]) >= LONG and query.size and key.size and value.size:
        # With batch axes that only the value has, there is no guarded way back through float16 weights.
        batch = np.broadcast_shapes(shape[:-2], (*value.shape[:-3], 1) if enable_gqa else value.shape[:-2])
        if query.dtype == popxl.float16 and max(shape[-2:]) <= KEPT and batch == shape[:-2]:
            weights = _half_weights(query, key, mask, bool(is_causal), options)
            return _mixed([query, key, value], weights, mask, seed, options)
        attend = functools.partial(_in_blocks, causal=bool(is_causal), options=options._replace(in_loop=True))
        return library.recomputed(attend, query, key, value, mask, seed)
    if enable_gqa:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    options = options._replace(grouped=False)
    return _mixed([query, key, value], _weights(query, key, mask, bool(is_causal), options), mask, seed, options)
