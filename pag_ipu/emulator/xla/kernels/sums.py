"""Sums over the axes that lead in memory, such as a bias's gradient. XLA's are very slow if the rows are long."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from . import layouts
from .layouts import Laid
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import RUN, carry

# Elements. Below the first, XLA's own sum is as good; the second is one task's least share.
_SMALLEST, _TASK = 1 << 14, 1 << 17
_BAND, _MOST_PARTS = 2048, 16


def _column_sums(code: Code, task: Value, x: Pointer, sums: Pointer, sizes: Any) -> None:
    """A task has a band of the columns, in one of the `parts` of the rows."""
    rows, width, parts = sizes
    part, left = task % parts, task // parts * _BAND
    columns, total, run = code.least(width - left, _BAND), sums + (part * width + left), code.scratch(_BAND)
    stop = (part + 1) * rows // parts
    for at, count in code.pieces(columns, code.lanes):
        (total + at).store(0, count)
        (run + at).store(0)
    for start in code.loop(part * rows // parts, stop, RUN):
        for row in code.loop(start, code.least(start + RUN, stop)):
            for at, count in code.pieces(columns, code.lanes):
                (run + at).store((run + at).load() + (x + (row * width + left + at)).load(count))
        for at, count in code.pieces(columns, code.lanes):
            new, lost = carry((total + at).load(count), (run + at).load())
            (total + at).store(new, count)
            (run + at).store(lost)


def over_rows(x: layouts.Value, axes: tuple[int, ...]) -> Laid | None:
    if x.dtype != np.float32 or not _SMALLEST <= math.prod(x.shape) < 2**31:
        return None
    laid = Laid.of(x)
    kept = tuple(factors for axis, factors in enumerate(laid.axes) if axis not in axes)
    width = math.prod(length for factors in kept for length, _ in factors)
    if width < 8 or any(length * step > width for factors in kept for length, step in factors):
        return None
    data, rows, bands = laid.data, laid.data.size // width, math.ceil(width / _BAND)
    for parts in dict.fromkeys([max(min(data.size // _TASK, _MOST_PARTS // bands, rows), 1), 1]):
        (data,) = launch(_column_sums, [data], [(parts, width)], sizes=(rows, width, parts), tasks=parts * bands)
        rows = parts
    return Laid(data, kept)
