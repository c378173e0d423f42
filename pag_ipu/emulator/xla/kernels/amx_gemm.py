"""GEMM in float32 on Intel's matrix unit, AMX, which multiplies only bfloat16.

A float is exactly the sum of three bfloat16. Of the nine products of two floats' parts, the three least come to about
one rounding of float32, and are left out. The other six are summed in float32, in less time than vectors take for one.

That holds only in the middle of float32's range. The unit flushes subnormal parts and products to zero, and parts of
both signs that overflow sum to NaN. So the kernel also says whether its operands were within that range.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .native import machine
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import transposed

Ints = tuple[int, ...]

# A tile is 16 registers. A square of 32 by 32 floats is packed as two tiles for each of its three parts.
_LANES, _SIDE, _TILE, _SQUARE = 16, 32, 256, 6 * 256
# Each product changes the part of one operand only.
_PRODUCTS = ((0, 2), (0, 1), (1, 1), (1, 0), (2, 0), (0, 0))
# The most of the right operand that is kept packed, which must fit a thread's stack and the second cache.
_DEPTH, _BREADTH = 256, 512
# With fewer rows, columns or terms, packing costs more than the unit saves. The second is the most rows in a block.
_NARROWEST, _BAND = 64, 512
# Multiply-adds: those that take as long as packing one float, and one task's share.
_PACKING, _TASK = 40, 1 << 23
_UPPER_HALF, _MAGNITUDE, _INFINITY = -(1 << 16), 0x7FFFFFFF, 0x7F800000
# What is flushed, below 2**-126, is less than one rounding of the first. No sum below the second overflows.
_TINY, _HUGE = 2.0**-100, 2.0**126


class _Sizes(NamedTuple):
    m: Any
    n: Any
    k: Any
    band: Any
    breadth: Any
    depth: Any
    share: Any
    blocks: Any
    # Between the rows in memory of `a`, `b` and `c`.
    strides: Any
    # For each batch axis, its length and those three steps.
    batch: Any


@functools.cache
def _is_granted() -> bool:
    """Linux lets a process use the tiles once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0


def suits(m: int, n: int, k: int) -> bool:
    return min(m, n, k) >= _NARROWEST and "+amx-bf16" in machine.host().features.split(",") and _is_granted()


class _Range:
    """The least magnitude but zero, and the greatest, among what has been packed of an operand."""

    def __init__(self, code: Code) -> None:
        # As bits, which order NaN above infinity, and are not flushed.
        self._least, self._greatest = (code.variable(code.lift(x, code.integers)) for x in (_INFINITY, 0))

    def note(self, x: Value) -> None:
        size = x.viewed_as(x.code.integers) & _MAGNITUDE
        self._least.set(x.code.select((size > 0) & (size < self._least), size, self._least))
        self._greatest.set(x.code.select(size > self._greatest, size, self._greatest))

    def bounds(self) -> tuple[Value, Value]:
        code = self._least.code
        return -code.largest(-self._least.viewed_as(code.floats)), code.largest(self._greatest.viewed_as(code.floats))


def _are_moderate(left: _Range, right: _Range, terms: Value) -> Value:
    (a_least, a_greatest), (b_least, b_greatest), code = left.bounds(), right.bounds(), terms.code
    count = code.emit(code.floats, f"sitofp {code.splat(terms)} to {code.floats}")
    is_normal = (a_least >= _TINY) & (b_least >= _TINY) & (a_least * b_least >= _TINY)
    return is_normal & (a_greatest * b_greatest * count < _HUGE)


def _parts(x: Value) -> list[Value]:
    code = x.code
    high = x.viewed_as(code.integers) & _UPPER_HALF
    rest = x - high.viewed_as(code.floats)
    # It is rounded, so that what is left out has no bias.
    middle = (rest.viewed_as(code.integers) + (1 << 15)) & _UPPER_HALF
    return [high, middle, (rest - middle.viewed_as(code.floats)).viewed_as(code.integers) & _UPPER_HALF]


def _split(square: Pointer, stride: Any, into: Pointer, is_left: bool, seen: _Range) -> None:
    """The unit takes terms in pairs, and each term here is paired with the one 16 after it."""
    code = square.code
    for half in code.loop(0, 2):
        for row in code.loop(0, _LANES):
            first = square + ((half * _LANES + row) * stride if is_left else row * stride + half * _LANES)
            pair = first.load(), (first + (_LANES if is_left else stride * _LANES)).load()
            for x in pair:
                seen.note(x)
            for part, (low, high) in enumerate(zip(*map(_parts, pair))):
                (into + ((2 * part + half) * _TILE + row * _LANES)).store((high | low >> 16).viewed_as(code.floats))


def _pack(
    source: Pointer,
    stride: Value,
    extent: Sequence[Value],
    into: Pointer,
    is_left: bool,
    transposes: bool,
    seen: _Range,
) -> None:
    """A square of an operand, of which `extent` rows and columns exist. If `transposes`, memory holds its transpose."""
    code, spare = source.code, source.code.scratch(_SIDE * _SIDE)
    rows, columns = extent[::-1] if transposes else extent
    is_whole = (rows >= _SIDE) & (columns >= _SIDE)
    for flag, whole in ((is_whole, True), (is_whole ^ 1, False)):
        with code.when(flag):
            if whole and not transposes:
                _split(source, stride, into, is_left, seen)
                continue
            for top in code.loop(0, _SIDE, _LANES):
                for left in code.loop(0, _SIDE, _LANES):
                    lines = [
                        (source + ((top + row) * stride + left)).load(
                            None if whole else code.select(top + row < rows, columns - left, 0)
                        )
                        for row in range(_LANES)
                    ]
                    corner = spare + (left * _SIDE + top if transposes else top * _SIDE + left)
                    for row, line in enumerate(transposed(lines) if transposes else lines):
                        (corner + row * _SIDE).store(line)
            _split(spare, _SIDE, into, is_left, seen)


def _prefetch(square: Pointer, stride: Value, progress: Value) -> None:
    """The next four of its rows, each time that `progress` grows by a square's side."""
    for row in range(4):
        for offset in (0, _LANES):
            (square + ((progress // 8 % _SIDE + row) * stride + offset)).prefetch()


def _unit(code: Code, instruction: str, *tiles: int, at: Pointer | None = None, stride: int = _LANES) -> None:
    memory = [] if at is None else [f"ptr {at.name}", f"i64 {4 * stride}"] if tiles else [f"ptr {at.name}"]
    code.call("void", f"llvm.x86.{instruction}", ", ".join([*[f"i8 {tile}" for tile in tiles], *memory]))


def _multiply_squares(left: Pointer, right: Pointer) -> None:
    """Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right."""
    code = left.code
    held: dict[int, int] = {}
    for i, j in _PRODUCTS:
        for row, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
            for tile, square, place in ((4 + row, left, 2 * i + row), (6 + column, right, 2 * j + column)):
                if held.get(tile) != place:
                    held[tile] = place
                    # The right operand is read once for each strip, so it is not to displace that from the cache.
                    _unit(code, "tileloadd64" if square is left else "tileloaddt164", tile, at=square + place * _TILE)
            _unit(code, "tdpbf16ps", 2 * row + column, 4 + row, 6 + column)


def _store(c: Pointer, stride: Value, rows: Value, columns: Value, adds: Value) -> None:
    code, sums = c.code, c.code.scratch(_SIDE * _SIDE)
    for tile in range(4):
        _unit(code, "tilestored64", tile, at=sums + (tile // 2 * _SIDE + tile % 2) * _LANES, stride=_SIDE)
    for flag, adding in ((adds, True), (adds ^ 1, False)):
        with code.when(flag):
            for row in code.loop(0, code.least(rows, _SIDE)):
                for offset in (0, _LANES):
                    place, total = c + (row * stride + offset), (sums + (row * _SIDE + offset)).load()
                    place.store(total + place.load(columns - offset) if adding else total, columns - offset)


def _amx_gemm(code: Code, task: Value, *buffers: Pointer, sizes: _Sizes, transposes: tuple[bool, bool]) -> None:
    """For each block, `b` is packed whole, and `a` a strip of 32 rows at a time."""
    m, n, k, band, breadth, depth, share, blocks, (a_stride, b_stride, c_stride), batch = sizes
    (a_row, a_step), (b_step, b_column) = (
        (1, s) if swapped else (s, 1) for s, swapped in zip((a_stride, b_stride), transposes)
    )
    strip, panel = (code.scratch(_DEPTH // _SIDE * squares * _SQUARE) for squares in (1, _BREADTH // _SIDE))
    a_range, b_range = _Range(code), _Range(code)
    # The first palette, and eight tiles of 16 rows of 64 bytes.
    shapes = code.scratch(_LANES)
    shapes.store(code.vector("i32", [1, 0, 0, 0, *[0x400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0]))
    _unit(code, "ldtilecfg", at=shapes)
    bands, groups = (m + band - 1) // band, (n + breadth - 1) // breadth

    def packed(first: Value, term: Value, column: Any = 0) -> Value:
        return (depth * (column // _SIDE) + term - first) * (_SQUARE // _SIDE)

    for block in code.loop(task * share, code.least(task * share + share, blocks)):
        left, top, matrix = block % groups * breadth, block // groups % bands * band, block // (groups * bands)
        a, b, c = buffers[:3]
        for length, *steps in reversed(batch):
            a, b, c = (at + matrix % length * step for at, step in zip((a, b, c), steps))
            matrix //= length
        right = code.least(left + breadth, n)
        for first in code.loop(0, k, depth):
            last = code.least(first + depth, k)
            for outer in code.loop(*((left, right) if transposes[1] else (first, last)), _SIDE):
                for inner in code.loop(*((first, last) if transposes[1] else (left, right)), _SIDE):
                    j, term = (outer, inner) if transposes[1] else (inner, outer)
                    source = b + (term * b_step + j * b_column)
                    place = panel + packed(first, term, j - left)
                    _pack(source, b_stride, (k - term, n - j), place, False, transposes[1], b_range)
            for i in code.loop(top, code.least(top + band, m), _SIDE):
                for term in code.loop(first, last, _SIDE):
                    source = a + (i * a_row + term * a_step)
                    _pack(
                        source, a_stride, (m - i, k - term), strip + packed(first, term), True, transposes[0], a_range
                    )
                for j in code.loop(left, right, _SIDE):
                    into = c + (i * c_stride + j)
                    for tile in range(4):
                        _unit(code, "tilezero", tile)
                    for term in code.loop(first, last, _SIDE):
                        # While the unit works, this square of the result and the next strip are fetched.
                        _prefetch(into, c_stride, term - first)
                        _prefetch(a + ((i + _SIDE) * a_row + term * a_step), a_stride, j - left)
                        _multiply_squares(strip + packed(first, term), panel + packed(first, term, j - left))
                    _store(into, c_stride, m - i, n - j, first > 0)
    _unit(code, "tilerelease")
    (buffers[3] + task).store(code.select(_are_moderate(a_range, b_range, k), 0.0, 1.0), 1)


def _pieces(total: int, most: int) -> set[int]:
    """Sizes, of whole squares, that cut `total` into nearly equal pieces."""
    return {_piece(total, size) for size in range(_NARROWEST, most + 1, _SIDE)}


def _piece(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most) / _SIDE) * _SIDE


def multiply(
    operands: Sequence[jax.Array], stored: Ints, shape: Ints, strides: Sequence[Ints]
) -> tuple[jax.Array, jax.Array]:
    """The product, and whether an operand was so extreme that it cannot be trusted.

    `shape` is `(*batch, m, n, k)`, and `strides` are those of the operands and of the result.
    """
    *batch, m, n, k = shape

    def count(band: int, breadth: int) -> int:
        return math.prod(batch) * math.ceil(m / band) * math.ceil(n / breadth)

    def cost(block: Ints) -> int:
        """Small blocks pack the same rows many times, and large ones leave threads idle."""
        return math.ceil(count(*block) / (os.cpu_count() or 1)) * (math.prod(block) + _PACKING * sum(block))

    band, breadth = min(sorted(itertools.product(_pieces(m, _BAND), _pieces(n, _BREADTH))), key=cost)
    blocks, share = count(band, breadth), max(_TASK // (band * breadth * k), 1)
    transposes = tuple(own[-1] != 1 for own in strides[:2])
    between_rows = [own[-2] if own[-1] == 1 else own[-1] for own in strides]
    axes = [(length, *[own[axis] for own in strides]) for axis, length in enumerate(batch)]
    sizes = _Sizes(m, n, k, band, breadth, _piece(k, _DEPTH), share, blocks, between_rows, axes)
    tasks = math.ceil(blocks / share)
    product, doubts = launch(_amx_gemm, operands, [stored, (tasks,)], sizes=sizes, tasks=tasks, transposes=transposes)
    return product, doubts.any()
