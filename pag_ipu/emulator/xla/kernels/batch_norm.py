"""Batch norm and its gradient, over channels-last memory.

Each takes two kernels. In the first, a task sums over its own rows. In the second, it joins all those sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import layouts, register
from .layer_norm import kept_for_backward
from .layouts import Laid, channels_first, channels_last
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import accurate_sums, chain, lane_counts

# Elements. Below the first, compiling a kernel takes longer than it could save; the second is one task's least share.
_SMALLEST, _TASK = 1 << 12, 1 << 15
_MOST_TASKS, _SAMPLE = 16, 128

Register = tuple[Any, int]


def _parts(rows: int, width: int) -> list[int]:
    """How many rows each task has."""
    tasks = max(min(rows * width // _TASK, _MOST_TASKS, rows), 1)
    return [(task + 1) * rows // tasks - task * rows // tasks for task in range(tasks)]


def _bounds(task: Value, rows: int, width: int) -> tuple[Value, Value]:
    tasks = len(_parts(rows, width))
    return task * rows // tasks, (task + 1) * rows // tasks


def _strips(code: Code, width: int) -> Iterator[list[Register]]:
    for left, columns in code.pieces(width, code.lanes * code.registers // 8):
        yield [(left + offset, count) for offset, count in lane_counts(columns, code.lanes)]


def _summed(bounds: tuple[Value, Value], number: int, terms: Callable[[Value], Sequence[Value]]) -> list[Any]:
    return accurate_sums(bounds[0].code, *bounds, 1, number, terms)


def _moments(code: Code, task: Value, x: Pointer, means: Pointer, squares: Pointer, rows: int, width: int) -> int:
    start, stop = _bounds(task, rows, width)
    for strip in _strips(code, width):
        centres = [code.lift(0) for _ in strip]

        def gaps(row: Value, strip: list[Register] = strip, centres: list[Value] = centres) -> list[Value]:
            return [(x + (row * width + at)).load(count) - centre for (at, count), centre in zip(strip, centres)]

        # The mean is taken about that of the first rows, so that a constant channel's is that constant.
        for end in (code.least(start + _SAMPLE, stop), stop):
            own = code.emit(code.floats, f"sitofp {code.splat(end - start)} to {code.floats}")
            centres[:] = [
                centre + total / own for centre, total in zip(centres, _summed((start, end), len(strip), gaps))
            ]

        spreads = _summed((start, stop), len(strip), lambda row: [gap * gap for gap in gaps(row)])
        for (at, count), centre, square in zip(strip, centres, spreads):
            (means + (task * width + at)).store(centre, count)
            (squares + (task * width + at)).store(square, count)
    return len(_parts(rows, width))


def _batch_norm(code: Code, task: Value, *buffers: Pointer, rows: int, width: int, eps: float) -> int:
    x, weight, bias, means, squares, y, *statistics = buffers
    parts, settled = _parts(rows, width), [code.scratch(width + code.lanes) for _ in range(2)]
    for at, count in code.pieces(width, code.lanes):
        centres = [(means + (part * width + at)).load(count) for part in range(len(parts))]
        mean = sum((centre - centres[0]) * (own / rows) for centre, own in zip(centres, parts)) + centres[0]
        within = sum((squares + (part * width + at)).load(count) for part in range(len(parts)))
        variance = (within + sum((c - mean) * (c - mean) * own for c, own in zip(centres, parts))) * (1 / rows)
        inverse = 1 / code.intrinsic("sqrt", variance + eps)
        for place, value in zip(settled, (mean, inverse * (weight + at).load(count))):
            (place + at).store(value)
        with code.when(task.equals(0)):
            for place, value in zip(statistics, (inverse, mean, variance)):
                (place + at).store(value, count)
    for row in code.loop(*_bounds(task, rows, width)):
        for at, count in code.pieces(width, code.lanes):
            mean, scale, shift, value = ((each + at).load(count) for each in (*settled, bias, x + row * width))
            (y + (row * width + at)).store(code.fma(value - mean, scale, shift), count)
    return len(parts)


def _sizes(x: Laid) -> dict[str, Any] | None:
    width = x.shape[1]
    suits = x.data.size >= _SMALLEST and 4 <= width <= 1 << 14
    return {"rows": math.prod(x.shape) // width, "width": width} if suits else None


@register("batch_norm", laid=True)
def batch_norm(x: Laid, *affine: Laid, groups: int, eps: float) -> list[layouts.Value] | None:
    sizes = _sizes(x)
    if sizes is None:
        return None
    images, channels = channels_last(x), x.shape[1:2]
    moments = launch(_moments, [images], [(len(_parts(**sizes)), sizes["width"])] * 2, **sizes)
    inputs = [
        images,
        *(map(Laid.array, affine) if affine else [jnp.full(channels, fill, np.float32) for fill in (1, 0)]),
        *moments,
    ]
    y, inverse, mean, variance = launch(_batch_norm, inputs, [images.shape, *[channels] * 3], eps=float(eps), **sizes)
    centred, left = kept_for_backward(images, mean)
    return [channels_first(y), channels_first(centred), left, inverse, mean, variance]


def _batch_norm_sums(code: Code, task: Value, *buffers: Pointer, rows: int, width: int) -> int:
    g, x, inverse, mean, *sums = buffers
    for strip in _strips(code, width):

        def terms(row: Value, strip: list[Register] = strip) -> list[Value]:
            loaded = [[(p + at).load(n) for p in (g + row * width, x + row * width, inverse, mean)] for at, n in strip]
            return [
                term for own, value, scale, centre in loaded for term in (chain(own, (value - centre) * scale), own)
            ]

        for place, total in enumerate(_summed(_bounds(task, rows, width), 2 * len(strip), terms)):
            at, count = strip[place // 2]
            (sums[place % 2] + (task * width + at)).store(total, count)
    return len(_parts(rows, width))


def _batch_norm_grad(code: Code, task: Value, *buffers: Pointer, rows: int, width: int) -> int:
    g, x, inverse, mean, weight, alongs, levels, for_x, *for_affine = buffers
    tasks, settled = len(_parts(rows, width)), [code.scratch(width + code.lanes) for _ in range(2)]
    for at, count in code.pieces(width, code.lanes):
        for parts, place, result in zip((alongs, levels), settled, for_affine):
            total: Any = sum((parts + (part * width + at)).load(count) for part in range(tasks))
            (place + at).store(total * (1 / rows))
            with code.when(task.equals(0)):
                (result + at).store(total, count)
    for row in code.loop(*_bounds(task, rows, width)):
        for at, count in code.pieces(width, code.lanes):
            sources = (g + row * width, x + row * width, inverse, mean, weight, *settled)
            own, value, scale, centre, gain, along, level = ((each + at).load(count) for each in sources)
            pulled = chain((own - level - chain(along, (value - centre) * scale)) * gain, scale)
            (for_x + (row * width + at)).store(pulled, count)
    return tasks


@register("batch_norm_grad", laid=True)
def batch_norm_grad(
    g: Laid, x: Laid, mean: Laid, inverse: Laid, *weight: Laid, groups: int, eps: float, wanted: str
) -> list[layouts.Value] | None:
    sizes = _sizes(x)
    if sizes is None:
        return None
    gain = weight[0].array() if weight else jnp.ones(mean.shape, np.float32)
    inputs: list[jax.Array] = [channels_last(g), channels_last(x), inverse.array(), mean.array(), gain]
    sums = launch(_batch_norm_sums, inputs[:4], [(len(_parts(**sizes)), sizes["width"])] * 2, **sizes)
    for_x, *others = launch(_batch_norm_grad, [*inputs, *sums], [inputs[0].shape, *[mean.shape] * 2], **sizes)
    results: list[layouts.Value] = [channels_first(for_x), *others]
    return [each for each, letter in zip(results, wanted) if letter == "y"]
