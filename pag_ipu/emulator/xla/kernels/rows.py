"""Softmax, its loss and layer norm, with their gradients. Each row is finished while it is in the cache."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from . import register
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import chain, exp

# Elements. Below the first, compiling a kernel takes longer than it could save; the second is one task's share.
_SMALLEST, _TASK = 1 << 14, 1 << 14


def _share(width: int) -> int:
    return max(_TASK // width, 8)


def _own_rows(code: Code, task: Value, rows: int, width: int) -> Iterator[Value]:
    return code.loop(task * _share(width), code.least((task + 1) * _share(width), rows))


def _tasks(rows: int, width: int) -> int:
    return math.ceil(rows / _share(width))


def _suits(x: jax.Array) -> bool:
    return x.size >= _SMALLEST and x.shape[-1] >= 8


def _softmax(
    code: Code, task: Value, x: Pointer, y: Pointer, rows: int, width: int, scale: float, queries: int, masked: bool
) -> int:
    """With `queries`, that many rows make a causal matrix."""
    for row in _own_rows(code, task, rows, width):
        source, target = x + row * width, y + row * width
        peaks, totals = code.variable(-math.inf), code.variable()
        for at, count in code.pieces(width, code.lanes):
            scores = code.select(code.first(count), (source + at).load(count) * scale, -math.inf)
            if queries:
                later = code.vector("i32", range(code.lanes)) > code.splat(row % queries - at)
                scores = code.select(later, -math.inf, scores)
            (target + at).store(scores, count)
            peaks.set(code.intrinsic("maximum", peaks, scores))
        peak = code.largest(peaks)
        for at, count in code.pieces(width, code.lanes):
            weights = exp((target + at).load(count) - peak)
            (target + at).store(weights, count)
            totals.add(weights, count)
        inverse = 1 / code.total(totals)
        for at, count in code.pieces(width, code.lanes):
            weights = (target + at).load(count) * inverse
            (target + at).store(code.select(peak.equals(-math.inf), 0, weights) if masked else weights, count)
    return _tasks(rows, width)


@register("softmax")
def softmax(x: jax.Array, *, scale: float, causal: bool, masked: bool) -> list[jax.Array] | None:
    if not _suits(x):
        return None
    options: dict[str, Any] = {"scale": float(scale), "queries": x.shape[-2] if causal else 0, "masked": masked}
    return launch(_softmax, [x], [x.shape], rows=x.size // x.shape[-1], width=x.shape[-1], **options)


def _softmax_grad(
    code: Code, task: Value, g: Pointer, y: Pointer, out: Pointer, rows: int, width: int, scale: float
) -> int:
    for row in _own_rows(code, task, rows, width):
        totals = code.variable()
        for at, count in code.pieces(width, code.lanes):
            totals.add(chain(*[(each + (row * width + at)).load(count) for each in (g, y)]), count)
        total = code.total(totals)
        for at, count in code.pieces(width, code.lanes):
            gradient, weights = ((each + (row * width + at)).load(count) for each in (g, y))
            (out + (row * width + at)).store((chain(gradient, weights) - chain(total, weights)) * scale, count)
    return _tasks(rows, width)


@register("softmax_grad")
def softmax_grad(g: jax.Array, y: jax.Array, *, scale: float) -> list[jax.Array] | None:
    if not _suits(y):
        return None
    options: dict[str, Any] = {"rows": y.size // y.shape[-1], "width": y.shape[-1], "scale": float(scale)}
    return launch(_softmax_grad, [g, y], [y.shape], **options)


def _softmax_loss(
    code: Code, task: Value, x: Pointer, labels: Pointer, *buffers: Pointer, rows: int, width: int
) -> int:
    sums, picked, slopes = buffers
    for row in _own_rows(code, task, rows, width):
        source, target, label = x + row * width, slopes + row * width, (labels + row).index()
        peaks, totals = code.variable(-math.inf), code.variable()
        for at, count in code.pieces(width, code.lanes):
            scores = code.select(code.first(count), (source + at).load(count), -math.inf)
            peaks.set(code.select(scores > peaks, scores, peaks))
        peak = code.largest(peaks)
        shift = code.select(abs(peak) < math.inf, peak, 0)
        for at, count in code.pieces(width, code.lanes):
            weights = exp((source + at).load(count) - shift)
            (target + at).store(weights, count)
            totals.add(weights, count)
        total = code.total(totals)
        inverse = 1 / total
        for at, count in code.pieces(width, code.lanes):
            (target + at).store((target + at).load(count) * inverse, count)
        (sums + row).store(total, 1)
        (picked + row).store(0, 1)
        with code.when((label >= 0) & (label < width)):
            (picked + row).store((source + label).broadcast() - shift, 1)
            (target + label).store((target + label).broadcast() - 1, 1)
    return _tasks(rows, width)


@register("softmax_loss")
def softmax_loss(x: jax.Array, labels: jax.Array) -> list[jax.Array] | None:
    if not _suits(x):
        return None
    rows, width = x.shape
    shapes = [(rows,), (rows,), x.shape]
    sums, picked, slopes = launch(_softmax_loss, [x, labels.astype("int32")], shapes, rows=rows, width=width)
    return [jax.lax.log(sums) - picked, slopes]


def _normalise(code: Code, task: Value, x: Pointer, *buffers: Pointer, rows: int, width: int, **options: Any) -> int:
    *affine, y, inverses, means = buffers
    for row in _own_rows(code, task, rows, width):
        source, totals, squares = x + row * width, code.variable(), code.variable()
        for at, count in code.pieces(width, code.lanes) if options["centre"] else ():
            totals.add((source + at).load(count), count)
        mean = code.total(totals) * (1 / width)
        for at, count in code.pieces(width, code.lanes):
            centred = (source + at).load(count) - mean
            squares.add(centred * centred, count)
        inverse = 1 / code.intrinsic("sqrt", code.total(squares) * (1 / width) + options["eps"])
        for at, count in code.pieces(width, code.lanes):
            normal = ((source + at).load(count) - mean) * inverse
            result = code.fma(normal, *[(each + at).load(count) for each in affine]) if affine else normal
            (y + (row * width + at)).store(result, count)
        (inverses + row).store(inverse, 1)
        (means + row).store(mean, 1)
    return _tasks(rows, width)


@register("normalise")
def normalise(x: jax.Array, *affine: jax.Array, eps: float, centre: bool) -> list[jax.Array] | None:
    if not _suits(x):
        return None
    options: dict[str, Any] = {"rows": len(x), "width": x.shape[1], "eps": float(eps), "centre": centre}
    return launch(_normalise, [x, *affine], [x.shape, (len(x), 1), (len(x), 1)], **options)[: 2 + centre]


def _normalise_grad(code: Code, task: Value, *buffers: Pointer, rows: int, width: int, centre: bool) -> int:
    """Each task sums its own rows' terms of the weight's and the bias's gradients."""
    g, x, inverses, *rest, for_x, for_weight, for_bias = buffers
    sums = [each + task * width for each in (for_weight, for_bias)]
    for at, count in code.pieces(width, code.lanes):
        for each in sums:
            (each + at).store(0, count)

    def parts(at: Value, count: int) -> tuple[Value, Value, Any]:
        gradient, value = ((each + (row * width + at)).load(count) for each in (g, x))
        return gradient, (value - mean) * inverse, (rest[centre] + at).load(count) if rest[centre:] else 1

    for row in _own_rows(code, task, rows, width):
        inverse, mean = (inverses + row).broadcast(), (rest[0] + row).broadcast() if centre else 0
        levels, alongs = code.variable(), code.variable()
        for at, count in code.pieces(width, code.lanes):
            gradient, normal, weight = parts(at, count)
            for total, each, term in zip((alongs, levels), sums, (chain(gradient, normal), gradient)):
                total.add(term * weight, count)
                (each + at).store((each + at).load(count) + term, count)
        level, along = code.total(levels) * (1 / width) if centre else 0, code.total(alongs) * (1 / width)
        for at, count in code.pieces(width, code.lanes):
            gradient, normal, weight = parts(at, count)
            (for_x + (row * width + at)).store(chain(gradient * weight - level - chain(along, normal), inverse), count)
    return _tasks(rows, width)


@register("normalise_grad")
def normalise_grad(g: jax.Array, *rest: jax.Array, centre: bool, wanted: str) -> list[jax.Array] | None:
    if not _suits(g):
        return None
    rows, width = g.shape
    shapes = [g.shape, *[(_tasks(rows, width), width)] * 2]
    for_x, *sums = launch(_normalise_grad, [g, *rest], shapes, rows=rows, width=width, centre=centre)
    return [x for x, letter in zip([for_x, *[each.sum(0) for each in sums]], wanted) if letter == "y"]
