"""Transposes, which XLA does an element at a time, and compiles anew for each shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .code import Code, Pointer, Value
from .launch import launch
from .vectors import transposed

# Elements. Below the first, XLA's own transpose is as good; the second is one task's share.
_SMALLEST, _TASK = 1 << 10, 1 << 15
_BAND = 64


class _Axis(NamedTuple):
    length: Any
    # In the source and in the target.
    step: Any
    pace: Any


def _square(corner: Pointer, into: Pointer, step: Value, pace: Value, rows: Any, columns: Any) -> None:
    code = corner.code
    square = [(corner + code.least(k, columns - 1) * step).load(rows) for k in range(code.lanes)]
    for k, row in enumerate(transposed(square)):
        with code.when(k < rows):
            (into + k * pace).store(row, columns)


def _transpose(code: Code, task: Value, source: Pointer, target: Pointer, sizes: Any, keeps_rows: bool) -> None:
    """A block is a band of the target's innermost axis, by a strip of the axis `across`."""
    others, across, inner, band, strip, share, blocks = sizes
    bands, strips = (inner.length + band - 1) // band, (across.length + strip - 1) // strip
    for block in code.loop(task * share, code.least(task * share + share, blocks)):
        left, top, rest = block % bands * band, block // bands % strips * strip, block // (bands * strips)
        right, bottom = code.least(left + band, inner.length), code.least(top + strip, across.length)
        read, written = source, target
        for axis in reversed(others):
            index, rest = rest % axis.length, rest // axis.length
            read, written = read + index * axis.step, written + index * axis.pace
        for i in code.loop(top, bottom, 1 if keeps_rows else code.lanes):
            for j in code.loop(left, right, code.lanes):
                corner, into = read + (j * inner.step + i * across.step), written + (i * across.pace + j)
                rows, columns = code.least(bottom - i, code.lanes), code.least(right - j, code.lanes)
                is_whole = columns.equals(code.lanes) if keeps_rows else (rows + columns).equals(2 * code.lanes)
                for flag, lengths in ((is_whole, (code.lanes, code.lanes)), (is_whole ^ 1, (rows, columns))):
                    with code.when(flag):
                        if keeps_rows:
                            into.store(corner.load(lengths[1]), lengths[1])
                        else:
                            _square(corner, into, inner.step, across.pace, *lengths)


def transpose_copy(x: jax.Array, factors: Sequence[tuple[int, int]]) -> jax.Array | None:
    """The array whose axes have these lengths, and these steps in the memory of `x`. None if XLA suits it better."""
    if x.dtype != np.float32 or not _SMALLEST <= x.size < 2**31:
        return None
    shape = tuple(length for length, _ in factors)
    *others, inner = (_Axis(*factor, math.prod(shape[axis + 1 :])) for axis, factor in enumerate(factors))
    keeps_rows = inner.step == 1
    across = others.pop(-1 if keeps_rows else [axis.step for axis in others].index(1))
    band = min(inner.length, _TASK if keeps_rows else _BAND)
    strip = min(across.length, _TASK // max(band, _BAND))
    blocks = (
        math.ceil(inner.length / band) * math.ceil(across.length / strip) * math.prod(axis.length for axis in others)
    )
    share = _TASK // (band * strip)
    sizes = (others + [_Axis(1, 0, 0)] * (2 - len(others)), across, inner, band, strip, share, blocks)
    return launch(_transpose, [x], [shape], sizes=sizes, tasks=math.ceil(blocks / share), keeps_rows=keeps_rows)[0]
