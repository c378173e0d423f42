"""Pairwise distances and their gradients. Like the portable bodies, the kernels subtract before they multiply."""

import math

import jax
import jax.numpy as jnp

from . import register
from .native import machine
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import lane_counts, pack_columns

# Terms. Below this, compiling a kernel takes longer than it could save.
_SMALLEST = 1 << 14
_DEPTH, _BAND, _BLOCK, _UNROLL = 256, 512, 128, 4


def _distance(code: Code, task: Value, a: Pointer, b: Pointer, out: Pointer, shape: tuple[int, ...], p: int) -> int:
    """A task takes a band of rows of `a` against a panel of rows of `b`, which it first turns into columns."""
    m, n, k = shape
    width, tile = code.lanes * 2, 8 if code.registers == 32 else 4
    panels, panel = math.ceil(n / width), code.scratch(_DEPTH * width)
    left, top = task % panels * width, task // panels * _BAND
    for j, columns in code.pieces(n, width, left, left + width):
        registers = lane_counts(columns, code.lanes)
        for first, depth in code.pieces(k, _DEPTH):
            pack_columns(b + (j * k + first), k, columns, depth, panel, width)
            for i, rows in code.pieces(m, tile, top, top + _BAND):
                totals = [[code.variable() for _ in registers] for _ in range(rows)]
                corner = a + (i * k + first)
                for step in code.loop(0, depth):
                    others = [(panel + step * width + offset).load() for offset, _ in registers]
                    for row in range(rows):
                        element = (corner + step + row * k).broadcast()
                        for total, other in zip(totals[row], others):
                            gap = element - other
                            total.set(total + abs(gap) if p == 1 else code.fma(gap, gap, total))
                for row in range(rows):
                    for (offset, count), total in zip(registers, totals[row]):
                        _accumulate(out + (i * n + j) + (row * n + offset), total, count, first > 0)
    return panels * math.ceil(m / _BAND)


def _accumulate(place: Pointer, term: Value, count: int, adds: Value | bool) -> None:
    total = place.code.variable(term)
    with place.code.when(adds):
        total.set(total + place.load(count))
    place.store(total, count)


def _signed(weight: Value, gap: Value) -> Value:
    """`weight * sign(gap)`, and 0 if the gap is NaN."""
    code = weight.code
    flipped = weight.viewed_as(code.integers) ^ (gap.viewed_as(code.integers) & -(2**31))
    return code.select(gap.differs(0), flipped.viewed_as(code.floats), 0)


def _twice_the_sign(gap: Value) -> Value:
    """In one AVX2 instruction, since the bits of 2.0, negated as an integer, are those of -2.0. Not for NaN or -0.0."""
    code = gap.code
    operands = f"{code.lift(2.0).viewed_as(code.integers)}, {gap.viewed_as(code.integers)}"
    return code.call(code.integers, "llvm.x86.avx2.psign.d", operands).viewed_as(code.floats)


def _pull(
    code: Code,
    task: Value,
    w: Pointer,
    a: Pointer,
    b: Pointer,
    for_a: Pointer,
    for_b: Pointer,
    shape: tuple[int, ...],
    p: int,
    doubled: bool = False,
) -> int:
    """A task owns a slab of columns of both results, so that no two tasks add to one place."""
    m, n, k = shape
    scale = 0.5 if doubled else 1.0
    width, tile = code.lanes * 2, 5 if code.registers == 32 else 2
    packed, sums = code.scratch(_BLOCK * width), code.scratch(_BLOCK * width)
    for left, columns in code.pieces(k, width, task * width, task * width + width):
        registers = lane_counts(columns, code.lanes)
        for first, block in code.pieces(n, _BLOCK):
            for j in code.loop(0, block):
                for offset, count in registers:
                    (packed + j * width + offset).store((b + ((first + j) * k + left) + offset).load(count))
                    (sums + j * width + offset).store(0)
            for i, rows in code.pieces(m, tile):
                places = [
                    (row, i * k + left + (row * k + offset), lane, count)
                    for row in range(rows)
                    for lane, (offset, count) in enumerate(registers)
                ]
                # Adding zero turns -0.0 into 0.0, so that no gap is -0.0.
                own = [(a + at).load(count) + 0.0 for _, at, _, count in places]
                totals = [code.variable() for _ in places]
                corner = w + (i * n + first)
                for row in range(rows):
                    (a + i * k + left + (tile + row) * k).prefetch()
                    (for_a + i * k + left + row * k).prefetch()
                for start, steps in code.pieces(block, _UNROLL):
                    for row in range(rows):
                        (corner + start + (tile + row) * n).prefetch()
                    for j in (start + step for step in range(steps)):
                        others = [(packed + j * width + offset).load() for offset, _ in registers]
                        theirs = [(sums + j * width + offset).load() for offset, _ in registers]
                        weights = [(corner + j + row * n).broadcast() for row in range(rows)]
                        for (row, _, lane, _), x, total in zip(places, own, totals):
                            gap = x - others[lane]
                            if p == 1 and not doubled:
                                term = _signed(weights[row], gap)
                                total.set(total + term)
                                theirs[lane] = theirs[lane] + term
                            else:
                                slope = _twice_the_sign(gap) if doubled else gap
                                total.set(code.fma(weights[row], slope, total))
                                theirs[lane] = code.fma(weights[row], slope, theirs[lane])
                        for (offset, _), their in zip(registers, theirs):
                            (sums + j * width + offset).store(their)
                for (_, at, _, count), total in zip(places, totals):
                    _accumulate(for_a + at, total * scale, count, first > 0)
            for j in code.loop(0, block):
                for offset, count in registers:
                    their = (sums + j * width + offset).load()
                    (for_b + ((first + j) * k + left) + offset).store(their * -scale, count)
    return math.ceil(k / width)


def _pull_by_signs(code: Code, task: Value, moderate: Pointer, *buffers: Pointer, shape: tuple[int, ...]) -> int:
    """L1's `_pull` in four instructions a term in place of seven, if no number is NaN or near overflow."""
    w, a, b, for_a, for_b = buffers
    for doubled in (False, True):
        with code.when(moderate.index().equals(int(doubled))):
            tasks = _pull(code, task, w, a, b, for_a, for_b, shape, 1, doubled)
    return tasks


@register("distance")
def distance(a: jax.Array, b: jax.Array, *, p: int) -> list[jax.Array] | None:
    shape = (len(a), *b.shape)
    if math.prod(shape) < _SMALLEST:
        return None
    (total,) = launch(_distance, [a, b], [shape[:2]], shape=shape, p=p)
    return [total if p == 1 else jnp.sqrt(total)]


@register("distance_pull")
def pull(w: jax.Array, a: jax.Array, b: jax.Array, *, p: int, wanted: str) -> list[jax.Array] | None:
    shape = (len(a), *b.shape)
    if math.prod(shape) < _SMALLEST:
        return None
    if p == 1 and machine.host().lanes == 8 and "+avx2" in machine.host().features:
        moderate = jnp.isfinite(sum(jnp.vdot(x, x, preferred_element_type=jnp.float32) for x in (w, a, b)))
        results = launch(_pull_by_signs, [moderate.astype(jnp.int32), w, a, b], [a.shape, b.shape], shape=shape)
    else:
        results = launch(_pull, [w, a, b], [a.shape, b.shape], shape=shape, p=p)
    return [result for result, letter in zip(results, wanted) if letter == "y"]
