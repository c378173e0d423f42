"""Softmax and cross-entropy, with their gradients. Each row is finished while it is in the cache."""

import math
from typing import Any

import jax

from . import register
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.rows import count_tasks, own_rows, row_sums, suits
from .native.vectors import chain, exp


def _exponentials(source: Pointer, target: Pointer, shift: Value, width: int) -> Value:
    """Store `exp(source - shift)` for a row, and give its sum."""

    def stored(at: Value, count: int) -> list[Value]:
        weights = exp((source + at).load(count) - shift)
        (target + at).store(weights, count)
        return [weights]

    return row_sums(source.code, width, 1, stored)[0]


def _softmax(
    code: Code, task: Value, x: Pointer, y: Pointer, rows: int, width: int, scale: float, queries: int, masked: bool
) -> int:
    """With `queries`, that many rows make a causal matrix."""
    for row in own_rows(code, task, rows, width):
        source, target = x + row * width, y + row * width
        peaks = code.variable(-math.inf)
        for at, count in code.pieces(width, code.lanes):
            scores = code.select(code.first(count), (source + at).load(count) * scale, -math.inf)
            if queries:
                later = code.vector("i32", range(code.lanes)) > code.splat(row % queries - at)
                scores = code.select(later, -math.inf, scores)
            (target + at).store(scores, count)
            peaks.set(code.intrinsic("maximum", peaks, scores))
        peak = code.largest(peaks)
        inverse = 1 / _exponentials(target, target, peak, width)
        for at, count in code.pieces(width, code.lanes):
            weights = (target + at).load(count) * inverse
            (target + at).store(code.select(peak.equals(-math.inf), 0, weights) if masked else weights, count)
    return count_tasks(rows, width)


@register("softmax")
def softmax(x: jax.Array, *, scale: float, causal: bool, masked: bool) -> list[jax.Array] | None:
    if not suits(x):
        return None
    options: dict[str, Any] = {"scale": float(scale), "queries": x.shape[-2] if causal else 0, "masked": masked}
    return launch(_softmax, [x], [x.shape], rows=x.size // x.shape[-1], width=x.shape[-1], **options)


def _softmax_grad(
    code: Code, task: Value, g: Pointer, y: Pointer, out: Pointer, rows: int, width: int, scale: float
) -> int:
    def weighted(at: Value, count: int) -> list[Value]:
        return [chain(*[(each + (row * width + at)).load(count) for each in (g, y)])]

    for row in own_rows(code, task, rows, width):
        (total,) = row_sums(code, width, 1, weighted)
        for at, count in code.pieces(width, code.lanes):
            gradient, weights = ((each + (row * width + at)).load(count) for each in (g, y))
            (out + (row * width + at)).store((chain(gradient, weights) - chain(total, weights)) * scale, count)
    return count_tasks(rows, width)


@register("softmax_grad")
def softmax_grad(g: jax.Array, y: jax.Array, *, scale: float, guarded: bool) -> list[jax.Array] | None:
    if not suits(y):
        return None
    options: dict[str, Any] = {"rows": y.size // y.shape[-1], "width": y.shape[-1], "scale": float(scale)}
    return launch(_softmax_grad, [g, y], [y.shape], **options)


def _softmax_loss(
    code: Code, task: Value, x: Pointer, labels: Pointer, *buffers: Pointer, rows: int, width: int
) -> int:
    sums, picked, weights = buffers
    for row in own_rows(code, task, rows, width):
        source, target, label = x + row * width, weights + row * width, (labels + row).index()
        peaks = code.variable(-math.inf)
        for at, count in code.pieces(width, code.lanes):
            scores = code.select(code.first(count), (source + at).load(count), -math.inf)
            peaks.set(code.select(scores > peaks, scores, peaks))
        peak = code.largest(peaks)
        shift = code.select(abs(peak) < math.inf, peak, 0)
        total = _exponentials(source, target, shift, width)
        inverse = 1 / total
        for at, count in code.pieces(width, code.lanes):
            (target + at).store((target + at).load(count) * inverse, count)
        (sums + row).store(total, 1)
        (picked + row).store(0, 1)
        with code.when((label >= 0) & (label < width)):
            (picked + row).store((source + label).broadcast() - shift, 1)
    return count_tasks(rows, width)


@register("softmax_loss")
def softmax_loss(x: jax.Array, labels: jax.Array) -> list[jax.Array] | None:
    if not suits(x):
        return None
    rows, width = x.shape
    shapes = [(rows,), (rows,), x.shape]
    sums, picked, weights = launch(_softmax_loss, [x, labels.astype("int32")], shapes, rows=rows, width=width)
    return [jax.lax.log(sums) - picked, weights]
