"""Matrix products, which read transposed operands where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ...popxl._program import Op
from ...popxl.tensor import Tensor
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import lane_counts, pack_columns

Ints = tuple[int, ...]

# Multiply-adds. Below the first, compiling a kernel takes longer than it could save; the second is one task's share.
_SMALLEST, _TASK = 1 << 20, 1 << 22
_TILE_ROWS = 6
# A panel of the right operand is so deep, and meets so many rows of the left, as the caches hold.
_DEPTH, _BAND = 512, 512
_PACKED_DEPTH, _PACKED_BAND, _STRIP = 256, 256, 48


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
    for k in code.loop(0, depth):
        left, right = a + k * a_step, panel + k * panel_step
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
    packs = a_step != 1
    depth = _even(k, _PACKED_DEPTH if packs else _DEPTH, code.lanes)
    height = _even(m, _PACKED_BAND, _STRIP) if packs else _even(m, max(_BAND, _TASK // (k * width)), _TILE_ROWS)
    bands = math.ceil(m / height)
    breadth = _even(n, min(4 * width, math.prod(batch) * bands * n // 4), width) if packs else width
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
                for i, rows in code.pieces(m, _STRIP, top, top + height):
                    source, into = a_at + ((first + step) * a_step + i), strips + ((i - top) * depth + step * _STRIP)
                    for offset, count in lane_counts(rows, code.lanes):
                        (source + (offset + 4 * a_step)).prefetch()
                        (into + offset).store((source + offset).load(count))
            for j, columns in code.pieces(n, width, left, left + breadth):
                _pack(b_at + (first * b_step + j * b_column), panel, columns, terms, (b_step, b_column), width)
                for i, rows in code.pieces(m, _TILE_ROWS, top, top + height):
                    if packs:
                        corner, steps = strips + ((i - top - i % _STRIP) * depth + i % _STRIP), (1, _STRIP)
                    else:
                        corner, steps = a_at + (i * a_row + first), (a_row, 1)
                    into = c_at + (i * c_row + j)
                    _tile(corner, panel, into, rows, columns, terms, first > 0, (*steps, width, c_row))
    return math.ceil(blocks / share)


def _strides(shape: Ints, order: Sequence[int], rank: int) -> Ints:
    """The strides, 0 along an axis that is broadcast, of an array whose axes lie in memory in `order`."""
    sizes = [shape[axis] for axis in order]
    own = [math.prod(sizes[order.index(axis) + 1 :]) for axis in range(len(shape))]
    return (
        (0,) * (rank - len(shape))
        + tuple(0 if size == 1 else step for size, step in zip(shape[:-2], own))
        + tuple(own[-2:])
    )


def matmul(a: jax.Array, b: jax.Array, orders: Sequence[Sequence[int]], replicas: int) -> jax.Array | None:
    """`a @ b`, or None if XLA's own product suits it better.

    `orders` says how the axes of `a`, `b` and the result had best lie in memory. XLA cancels the transposes made
    here against those which that advice came from; any order gives the same result.
    """
    if min(a.ndim, b.ndim) < 2:
        return None
    shape = (*lax.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if math.prod(shape) * a.shape[-1] < _SMALLEST or shape[-1] < 8:
        return None
    shapes = (a.shape, b.shape, shape)
    # Rows must be contiguous, or for an operand columns.
    orders = [
        list(order) if order[-1] >= len(order) - innermost else sorted(order)
        for order, innermost in zip(orders, (2, 2, 1))
    ]
    strides = tuple(_strides(own, order, len(shape)) for own, order in zip(shapes, orders))
    operands = [lax.transpose(x, order) for x, order in zip((a, b), orders)]
    stored = tuple(shape[axis] for axis in orders[2])
    (result,) = launch(_matmul, replicas, operands, [stored], shape=(*shape, a.shape[-1]), strides=strides)
    return lax.transpose(result, [orders[2].index(axis) for axis in range(len(shape))])


def _stored_order(t: Tensor) -> list[int]:
    """The axes of `t` in the order that they had before the transposes which made it."""
    order = list(range(t.rank))
    while t._producer is not None and t._producer.kind == "transpose":
        permutation = t._producer.attrs["permutation"]
        order, t = [permutation[axis] for axis in order], t._producer.inputs[0]
    return sorted(range(len(order)), key=order.__getitem__)


def product_of(op: Op, a: jax.Array, b: jax.Array) -> jax.Array | None:
    """The result of a `matmul` op, laid out for the transpose that follows it, if one does."""
    (result,) = op.outputs
    turns = [
        later
        for later in op.graph._ops[op.index : op.index + 16]
        if later.kind == "transpose" and later.inputs[0] is result
    ]
    order = turns[0].attrs["permutation"] if turns else range(result.rank)
    return matmul(a, b, [*map(_stored_order, op.inputs[:2]), order], op.graph.ir.replication_factor)
