"""Pooling, and the gradient of max pooling, over channels-last memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import layouts, register
from .layouts import Laid, channels_first, channels_last
from .native.code import Code, Pointer, Value
from .native.launch import launch

Ints = tuple[int, ...]

# Elements. Below this, compiling a kernel takes longer than it could save.
_SMALLEST = 1 << 14
_MOST_TASKS = 64


class Windows(NamedTuple):
    """`images` and `results` are channels-last shapes."""

    images: Ints
    results: Ints
    kernel: Ints
    stride: Ints
    before: Ints


def _own(code: Code, task: Value, count: int) -> Iterator[Value]:
    tasks = min(count, _MOST_TASKS)
    return code.loop(task * count // tasks, (task + 1) * count // tasks)


def _ranges(code: Code, position: Any, windows: Windows) -> list[tuple[Value, Value, int]]:
    """For the window of one result, on each axis, where it starts and stops, and the step in memory."""
    ranges = []
    for axis in reversed(range(len(windows.kernel))):
        index, position = position % windows.results[axis + 1], position // windows.results[axis + 1]
        start = code.lift(index * windows.stride[axis] - windows.before[axis], "i64")
        stop = code.least(start + windows.kernel[axis], windows.images[axis + 1])
        ranges.append((code.select(start < 0, 0, start), stop, math.prod(windows.images[axis + 2 :])))
    return ranges[::-1]


def _taps(code: Code, ranges: Sequence[tuple[Value, Value, int]], offset: Any) -> Iterator[Any]:
    if not ranges:
        yield offset
        return
    start, stop, step = ranges[0]
    for index in code.loop(start, stop):
        yield from _taps(code, ranges[1:], offset + index * step)


def _largest(x: Pointer, ranges: Any, corner: Any, count: int) -> Value:
    peak = x.code.variable(-math.inf)
    for at in _taps(x.code, ranges, corner):
        value = (x + at).load(count)
        peak.set(x.code.select(value.is_nan() | (value > peak), value, peak))
    return peak


def _pool(code: Code, task: Value, x: Pointer, y: Pointer, windows: Windows, averages: bool) -> int:
    channels, positions = windows.images[-1], math.prod(windows.results[1:-1])
    for number in _own(code, task, windows.images[0] * positions):
        ranges, image = _ranges(code, number, windows), number // positions * math.prod(windows.images[1:])
        for first, count in code.pieces(channels, code.lanes):
            if averages:
                total, terms = code.variable(), code.variable()
                for at in _taps(code, ranges, image + first):
                    total.set(total + (x + at).load(count))
                    terms.set(terms + 1)
            result = total / terms if averages else _largest(x, ranges, image + first, count)
            (y + (number * channels + first)).store(result, count)
    return min(windows.images[0] * positions, _MOST_TASKS)


def pool(x: layouts.Value, window: Ints, strides: Ints, pads: Any, averages: bool = False) -> Laid | None:
    if math.prod(x.shape) < _SMALLEST:
        return None
    images = channels_last(x)
    positions = [(n + sum(pad) - k) // step + 1 for n, k, step, pad in zip(x.shape[2:], window, strides, pads)]
    results = (x.shape[0], *positions, x.shape[1])
    windows = Windows(images.shape, results, window, strides, tuple(low for low, _ in pads))
    return channels_first(*launch(_pool, [images], [results], windows=windows, averages=averages))


def _max_pool_grad(code: Code, task: Value, g: Pointer, x: Pointer, out: Pointer, windows: Windows, first: bool) -> int:
    """Windows may overlap, so a task has whole images."""
    channels, positions, size = windows.images[-1], math.prod(windows.results[1:-1]), math.prod(windows.images[1:])
    for image in _own(code, task, windows.images[0]):
        for at, count in code.pieces(size, code.lanes):
            (out + (image * size + at)).store(0, count)
        for position in code.loop(0, positions):
            ranges = _ranges(code, position, windows)
            for channel, count in code.pieces(channels, code.lanes):
                corner = image * size + channel
                peak, ties = _largest(x, ranges, corner, count), code.variable()

                def is_peak(at: Value, peak: Value = peak, count: int = count) -> Value:
                    value = (x + at).load(count)
                    return value.equals(peak) | value.is_nan()

                for at in () if first else _taps(code, ranges, corner):
                    ties.set(ties + code.select(is_peak(at), 1.0, 0.0))
                gradient = (g + ((image * positions + position) * channels + channel)).load(count)
                share = code.variable(gradient if first else gradient / ties)
                for at in _taps(code, ranges, corner):
                    chosen = is_peak(at)
                    (out + at).store((out + at).load(count) + code.select(chosen, share, 0), count)
                    if first:
                        share.set(code.select(chosen, 0, share))
    return min(windows.images[0], _MOST_TASKS)


@register("max_pool_grad", laid=True)
def max_pool_grad(
    g: Laid, x: Laid, *, kernel: Ints, stride: Ints, before: Ints, dilation: Ints, first: bool
) -> list[Laid] | None:
    if x.data.size < _SMALLEST or max(dilation) > 1:
        return None
    gradient, images = channels_last(g), channels_last(x)
    windows = Windows(images.shape, gradient.shape, kernel, stride, before)
    return [channels_first(*launch(_max_pool_grad, [gradient, images], [images.shape], windows=windows, first=first))]
