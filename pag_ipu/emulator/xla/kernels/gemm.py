"""GEMM: matrix products on the vector units, which read transposed operands where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ...popxl._program import Op
from . import amx_gemm, layouts
from .layouts import Laid
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import lane_counts, pack_columns

Ints = tuple[int, ...]

# Multiply-adds. Below the first, compiling a kernel takes longer than it could save; the second is one task's share.
_SMALLEST, _TASK = 1 << 20, 1 << 22
_TILE_ROWS = 6
# The floats in a line of the cache.
_LINE = 16
_FEW_RESULTS, _PARTS = 1 << 14, 8
# A panel of the right operand is so deep, and meets so many rows of the left, as the caches hold.
_DEPTH, _BAND = 512, 512
_PACKED_DEPTH, _PACKED_BAND, _PACKED_BREADTH = 256, 256, 256


def _tile(
    a: Pointer, panel: Pointer, c: Pointer, rows: int, columns: int, depth: int, adds: Any, strides: Ints
) -> None:
    """`rows` by `columns` of the result, held in registers while `depth` terms are summed."""
    code, (a_row, a_step, panel_step, c_row) = a.code, strides
    registers = lane_counts(columns, code.lanes)
    totals = [[code.variable() for _ in registers] for _ in range(rows)]
    for i in range(rows):
        for offset, _ in registers:
            (c + (i * c_row + offset)).prefetch()
    for first, terms in code.pieces(depth, _LINE if a_step == 1 else depth):
        # The next tile's rows are too short for the CPU to foresee. In step with ours they could evict those.
        for i in range(rows if a_step == 1 else 0):
            (a + ((first + 8 * _LINE) % depth + (rows + i) * a_row)).prefetch()
        for k in code.loop(0, terms):
            left, right = a + (first + k) * a_step, panel + (first + k) * panel_step
            factors = [(right + offset).load() for offset, _ in registers]
            for i, row in enumerate(totals):
                element = (left + i * a_row).broadcast()
                for total, factor in zip(row, factors):
                    total.set(code.fma(element, factor, total))
    places = [
        (c + (i * c_row + offset), count, total)
        for i, row in enumerate(totals)
        for (offset, count), total in zip(registers, row)
    ]
    with code.when(adds):
        for place, count, total in places:
            total.set(total + place.load(count))
    for place, count, total in places:
        place.store(total, count)


def _pack(b: Pointer, panel: Pointer, columns: int, depth: int, strides: Ints, width: int) -> None:
    if strides[1] != 1:
        pack_columns(b, strides[1], columns, depth, panel, width)
        return
    for k in b.code.loop(0, depth):
        for offset, count in lane_counts(columns, b.code.lanes):
            (b + ((k + 8) * strides[0] + offset)).prefetch()
            (panel + (k * width + offset)).store((b + (k * strides[0] + offset)).load(count))


def _even(total: int, most: int, unit: int) -> int:
    """A size, of whole units, that divides `total` into nearly equal pieces of about `most` or less."""
    return math.ceil(total / math.ceil(total / max(most, unit)) / unit) * unit


def _matmul(code: Code, task: Value, a: Pointer, b: Pointer, c: Pointer, shape: Ints, strides: tuple[Ints, ...]) -> int:
    """`shape` is `(*batch, m, n, k)`. The strides are those of `a`, `b` and `c`, each in its own order of axes."""
    *batch, m, n, k = shape
    (a_row, a_step), (b_step, b_column), (c_row, _) = (own[-2:] for own in strides)
    width = code.lanes * (4 if code.registers == 32 else 2)
    # The rows of a transposed `a` would evict each other from the cache, so they are packed, for several panels.
    packs, strip = a_step != 1, math.lcm(_TILE_ROWS, code.lanes)
    depth = _even(k, _PACKED_DEPTH if packs else _DEPTH, code.lanes)
    height = _even(m, _PACKED_BAND, strip) if packs else _even(m, max(_BAND, _TASK // (k * width)), _TILE_ROWS)
    bands = math.ceil(m / height)
    breadth = _even(n, min(_PACKED_BREADTH, math.prod(batch) * bands * n // 4), width) if packs else width
    groups = math.ceil(n / breadth)
    blocks = math.prod(batch) * bands * groups
    share = _even(blocks, _TASK // (height * k * breadth), 1)
    panel, strips = code.scratch(depth * width), code.scratch(depth * height * packs)

    for block in code.loop(task * share, code.least(task * share + share, blocks)):
        left, top, matrix = block % groups * breadth, block // groups % bands * height, block // (groups * bands)
        a_at, b_at, c_at = a, b, c
        for axis in reversed(range(len(batch))):
            index, matrix = matrix % batch[axis], matrix // batch[axis]
            a_at, b_at, c_at = (at + index * own[axis] for at, own in zip((a_at, b_at, c_at), strides))
        for first, terms in code.pieces(k, depth):
            for step in code.loop(0, terms) if packs else ():
                for i, rows in code.pieces(m, strip, top, top + height):
                    source, into = a_at + ((first + step) * a_step + i), strips + ((i - top) * depth + step * strip)
                    for offset, count in lane_counts(rows, code.lanes):
                        (source + (offset + 4 * a_step)).prefetch()
                        (into + offset).store((source + offset).load(count))
            for j, columns in code.pieces(n, width, left, left + breadth):
                _pack(b_at + (first * b_step + j * b_column), panel, columns, terms, (b_step, b_column), width)
                for i, rows in code.pieces(m, _TILE_ROWS, top, top + height):
                    if packs:
                        corner, steps = strips + ((i - top - i % strip) * depth + i % strip), (1, strip)
                    else:
                        corner, steps = a_at + (i * a_row + first), (a_row, 1)
                    into = c_at + (i * c_row + j)
                    _tile(corner, panel, into, rows, columns, terms, first > 0, (*steps, width, c_row))
    return math.ceil(blocks / share)


def _matmul_if(code: Code, task: Value, wanted: Pointer, old: Pointer, *buffers: Pointer, **params: Any) -> int:
    """The result takes the memory of `old`, which is left as it is unless the product is `wanted`."""
    a, b, c = buffers
    with code.when(wanted.index() > 0):
        tasks = _matmul(code, task, a, b, c, **params)
    return tasks


def _operand(x: Laid, rank: int) -> tuple[jax.Array, Ints]:
    """Memory in which its rows or its columns are contiguous, and its strides, which are 0 where it is broadcast."""
    if any(len(axis) > 1 for axis in x.axes) or not any(step == 1 for axis in x.axes[-2:] for _, step in axis):
        x = Laid.of(x.array())
    strides = [axis[0][1] if axis else int(place >= len(x.axes) - 2) for place, axis in enumerate(x.axes)]
    return x.data, (0,) * (rank - len(strides)) + tuple(strides)


def matmul(a: layouts.Value, b: layouts.Value, order: Sequence[int] | None = None) -> Laid | None:
    """`a @ b`, or None if XLA's own product suits it better. The result's axes had best lie in memory in `order`."""
    if min(len(a.shape), len(b.shape)) < 2:
        return None
    shape = (*lax.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    rank = len(shape)
    order = list(range(rank) if order is None or order[-1] < rank - 2 else order)
    if order[-1] == rank - 2:
        swap = [*range(rank - 2), rank - 1, rank - 2]
        turned = [Laid.of(x).reshape(*[1] * (rank - len(x.shape)), *x.shape).transpose(*swap) for x in (b, a)]
        result = matmul(turned[0], turned[1], [swap[axis] for axis in order])
        return matmul(a, b) if result is None else result.transpose(*swap)
    if math.prod(shape) * a.shape[-1] < _SMALLEST or shape[-1] < 8:
        return None
    parts = math.gcd(a.shape[-1], _PARTS)
    if math.prod(shape[:-2]) == 1 and math.prod(shape) <= _FEW_RESULTS and a.shape[-1] >= _PARTS * _DEPTH and parts > 1:
        # There are too few results to share among threads, so the terms are shared.
        left = Laid.of(a).reshape(shape[-2], parts, a.shape[-1] // parts).transpose(1, 0, 2)
        sums = matmul(left, Laid.of(b).reshape(parts, a.shape[-1] // parts, shape[-1]))
        return sums and Laid.of(sums.array().sum(0).reshape(shape))
    operands, strides = zip(*[_operand(Laid.of(x), rank) for x in (a, b)])
    stored, places = [shape[axis] for axis in order], [order.index(axis) for axis in range(rank)]
    own = tuple(math.prod(stored[place + 1 :]) for place in places)
    sizes, strides = (*shape, a.shape[-1]), (*strides, own)
    if amx_gemm.suits(*sizes[-3:]):
        data, is_extreme = amx_gemm.multiply(operands, tuple(stored), sizes, strides)
        inputs = [is_extreme.astype("int32"), data, *operands]
        (data,) = launch(_matmul_if, inputs, [tuple(stored)], {1: 0}, shape=sizes, strides=strides)
    else:
        (data,) = launch(_matmul, operands, [tuple(stored)], shape=sizes, strides=strides)
    return Laid.of(data).transpose(*places)


def order_after(op: Op) -> Sequence[int] | None:
    """The permutation of the transpose that follows an op, if one does."""
    shown = [op.outputs[0]]
    for later in op.graph._ops[op.index : op.index + 16]:
        if later.kind == "reshape" and later.inputs[0] is shown[0] and (1, *later.outputs[0].shape) == shown[0].shape:
            shown.append(later.outputs[0])
        elif later.kind == "transpose" and any(later.inputs[0] is x for x in shown):
            added = shown[0].rank - later.inputs[0].rank
            return [*range(added), *[axis + added for axis in later.attrs["permutation"]]]
    return None
