"""Attention's products on float16 operands, which an IPU multiplies four times as fast as float32.

Scores and the gradients of weights can overflow float16 although the result is modest, so they leave their products
in float32. The reverse rule has float16 operands too. Every other derivative is that of the same function in float32.
Where only float16 weights are kept, the softmax's gradient is float16 too, of operands that are centred and scaled.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.library import library
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, broadcasting
from pag_ipu.ops.creation import full, ones, stop_gradient
from pag_ipu.ops.kernels import fused, rules_of, spell_wanted, spread
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import convert, plain_cast, widen
from pag_ipu.ops.piecewise import abs, clip, maximum
from pag_ipu.ops.probabilities import softmax_backward
from pag_ipu.ops.products import TUNING, emit_product, product
from pag_ipu.ops.random import dropped
from pag_ipu.ops.reductions import max
from pag_ipu.ops.shape import concat, reshape, split, swapaxes

_SMALLEST, _ROOMY, _LARGEST = 2.0**-14, 2.0**14, 65504.0


def _emit_product(a: Any, b: Any, *rounded: Any, scale: float, wide: bool, **tuning: Any) -> Any:
    a = rounded[0] if rounded else a
    if scale < 1 and math.frexp(scale)[0] == 0.5:  # A power of two rounds nothing, and the operand is the smaller.
        a, scale = a * scale, 1
    result = emit_product(a, b, output_type=popxl.float32 if wide else None, **tuning)
    return result if scale == 1 else result * scale


def _in_float32(a: Tensor, b: Tensor, *rounded: Tensor, scale: float, wide: bool, **tuning: Any) -> Tensor:
    result = product(widen(a), widen(b))
    return convert(result if scale == 1 else result * scale, popxl.float32 if wide else b.dtype)


def _write_product(g: Writer, node: Node, a: str, b: str, *rounded: str, scale: float, **options: Any) -> str:
    return g.Mul(g.MatMul(a, b), scale)


# `a @ b * scale`, in float32 if `wide`. A float32 `a` is followed, as a third input, by itself rounded to float16.
half_product = Primitive(
    "half_matmul",
    _emit_product,
    *rules_of(_in_float32),
    constant_inputs=frozenset([2]),
    costly=True,
    onnx=_write_product,
    flops=product.flops,
    is_tunable=True,
    batch=lambda batch, *inputs, **params: batch.apply(*batch.aligned(len(batch.node.outputs[0].shape))),
)


# A loop over layers saves these, and not the float32 scores, which take twice the memory.
round_weights = dataclasses.replace(plain_cast, costly=True, role=None, keeps_variable=False, batch=broadcasting)


def _centred(value: Tensor, weights: Tensor, largest: Tensor) -> Tensor:
    """Less the mean of what the queries see. The scores' gradient ignores that, and it uses up float16's digits."""
    *batch, queries, _ = weights.shape
    times = functools.partial(half_product, scale=1.0, wide=False)
    centre = stop_gradient(times(times(full((*batch, 1, queries), 1 / queries, value.dtype), weights), value))
    return value - where(abs(centre) + largest < _LARGEST, centre, 0)


def _gradients(g: Tensor, *saved: Tensor, lean: bool, wanted: str, rounds: bool, **options: Any) -> list[Tensor]:
    """Those that are `wanted` of the query, the key, the value and the scores.

    With `lean` the products have float16 operands. With `rounds` the first three are float16, and otherwise float32.
    """
    query, key, value, weights, rounded, *seed = saved
    grouped, dtype = options["grouped"], key.dtype if rounds else popxl.float32

    def times(a: Tensor, b: Tensor, wide: bool = True) -> Tensor:
        tuning = {key: x for key, x in options.items() if key in TUNING[: 1 if wide else 2]}
        return (half_product if lean else _in_float32)(a, b, scale=1.0, wide=wide, **tuning)

    def by_group(a: Tensor, shared: Tensor) -> Tensor:
        return reshape(a, (*a.shape[:-3], shared.shape[-3], -1, a.shape[-1])) if grouped else a

    def drop(x: Tensor) -> Tensor:
        if seed and x.dtype != weights.dtype:  # The mask of PopXL's op may differ between dtypes.
            return x * widen(drop(ones(x.shape, weights.dtype)))
        return dropped(x, seed[0], options["p"], options["is_hidden"]) if seed else x

    for_query, for_key, for_value, for_scores = (letter == "y" for letter in wanted)
    gradients = []
    if for_query or for_key or for_scores:
        # The gradient of the scores is rounded to float16 for its products, so it must not be tiny or huge.
        axes, values, stays_half = (-3, -2, -1)[not grouped :], value, lean and weights.dtype == value.dtype
        peak = max(abs(g), axes, keepdims=True) + _SMALLEST if lean else ones((), g.dtype)
        if weights.dtype == value.dtype:
            largest = max(abs(value), axes, keepdims=True)
            values = value if seed else _centred(value, by_group(weights, value), largest)
        if stays_half:
            # Nor may the gradient of the weights overflow, whose every term could be as large as this allows.
            most = 2 * widen(largest) * (value.shape[-1] / (1 - options["p"] or 1))
            peak = convert(clip(widen(peak) * maximum(most, 1) / _ROOMY, _SMALLEST, _LARGEST), g.dtype)
        of_weights = times(by_group(g / peak, value), swapaxes(values, -1, -2), wide=not stays_half)
        of_weights = drop(reshape(of_weights, weights.shape))
        scores = softmax_backward(of_weights, convert(weights, of_weights.dtype), scale=1.0, guarded=False)
        size = widen(peak)
    if for_query or for_key:
        rows = by_group(convert(scores, key.dtype) if lean else scores, key)
        parts = [times(rows, key)] if for_query else []
        parts += [times(swapaxes(rows, -1, -2), by_group(query, key))] if for_key else []
        joined = convert(concat(parts, -2) * (size * options["scale"]), dtype)
        gradients = list(split(joined, [part.shape[-2] for part in parts], -2))
    if for_query:
        gradients[0] = reshape(gradients[0], (*weights.shape[:-1], -1))
    if for_value:
        mixed = by_group(rounded if lean else drop(weights), value)
        gradients.append(times(swapaxes(mixed, -1, -2), by_group(g, value), wide=not rounds))
    return gradients + [widen(scores) * size] if for_scores else gradients


def _gradient_flops(node: Node) -> int:
    (g, query, _, _, weights), wanted = node.inputs[:5], node.params["wanted"]
    of_values = (wanted[2] == "y") + ("y" in wanted[:2] + wanted[3])
    return 2 * math.prod(weights.shape) * (of_values * g.shape[-1] + wanted[:2].count("y") * query.shape[-1])


_backward = dataclasses.replace(
    fused(
        "attention_grad",
        lambda *xs, **options: _gradients(*xs, lean=False, **options),
        flops=_gradient_flops,
        constant_inputs=frozenset([5]),
        is_tunable=True,
    ),
    emit=fused("attention_grad", lambda *xs, **options: _gradients(*xs, lean=True, **options)).emit,
)


def _vjp(call: Call, gradients: Sequence[Any], needed: Sequence[bool]) -> list[Tangent]:
    wanted = spell_wanted(needed[1:5])
    if "y" not in wanted:
        return [None] * len(needed)
    # What is still to be summed, over blocks or over an axis that was broadcast, stays in float32.
    result, *operands = call.inputs[:4]
    rounds = all(x.dtype == result.dtype and x.shape[:-2] == result.shape[:-2] for x in operands)
    parts = _backward(gradients[0], *call.inputs[5:], wanted=wanted, rounds=rounds, **call.params)
    return [None, *spread(parts, wanted), *[None] * len(needed[5:])]


def _batch(batch: Batch, *inputs: Tensor, **params: Any) -> Any:
    # The long way back would round the gradient of float16 weights as it is, with no guard.
    is_guarded = inputs[8].dtype == popxl.float16
    return library.with_mapped_rules(batch, *inputs, **params) if is_guarded else batch.whole(0)


# The first input, which is attention's result, with a shorter way back. Its gradient goes straight to the next four:
# the query, key and value, perhaps widened, and what was added to the scores. The rest is what `_gradients` reads.
with_half_gradients = Primitive(
    "half_attention",
    lambda result, *others, **params: result,
    _vjp,
    lambda call, tangents: tangents[:1],
    forwards=True,
    batch=_batch,
)
