"""Pairwise distances and their gradients.

Like the portable bodies, the kernels subtract before they multiply. For L2, matrix products take two thirds of the
time but cancel for near-equal rows, so they are tried first and kept only if little was lost.
"""

import math

import jax
import jax.numpy as jnp

from . import products, register
from .layouts import Laid
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import lane_counts, pack_columns

# Terms. Below this, compiling a kernel takes longer than it could save.
_SMALLEST = 1 << 14
_DEPTH, _BAND, _BLOCK = 256, 512, 128
# Products are tried from this many terms and this width, and kept if no result is that many times below its terms.
_FEWEST_FOR_PRODUCTS, _NARROWEST, _MOST_CANCELLED = 1 << 24, 64, 8
_LEAST_SQUARE = 2.0**-100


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
) -> int:
    """A task owns a slab of columns of both results, so that no two tasks add to one place."""
    m, n, k = shape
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
                own = [(a + at).load(count) for _, at, _, count in places]
                totals = [code.variable() for _ in places]
                corner = w + (i * n + first)
                for row in range(rows):
                    (a + i * k + left + (tile + row) * k).prefetch()
                    (for_a + i * k + left + row * k).prefetch()
                for j in code.loop(0, block):
                    others = [(packed + j * width + offset).load() for offset, _ in registers]
                    theirs = [(sums + j * width + offset).load() for offset, _ in registers]
                    weights = [(corner + j + row * n).broadcast() for row in range(rows)]
                    (corner + (j % tile + tile) * n + j).prefetch()
                    for (row, _, lane, _), x, total in zip(places, own, totals):
                        gap = x - others[lane]
                        if p == 1:
                            term = _signed(weights[row], gap)
                            total.set(total + term)
                            theirs[lane] = theirs[lane] + term
                        else:
                            total.set(code.fma(weights[row], gap, total))
                            theirs[lane] = code.fma(weights[row], gap, theirs[lane])
                    for (offset, _), their in zip(registers, theirs):
                        (sums + j * width + offset).store(their)
                for (_, at, _, count), total in zip(places, totals):
                    _accumulate(for_a + at, total, count, first > 0)
            for j in code.loop(0, block):
                for offset, count in registers:
                    (for_b + ((first + j) * k + left) + offset).store(-(sums + j * width + offset).load(), count)
    return math.ceil(k / width)


def _tries_products(shape: tuple[int, ...], p: int) -> bool:
    return p == 2 and math.prod(shape) >= _FEWEST_FOR_PRODUCTS and min(shape) >= _NARROWEST


def _product(a: Laid | jax.Array, b: Laid | jax.Array) -> jax.Array:
    result = products.matmul(a, b)
    assert result is not None
    return result.array()


def _squares(x: jax.Array, axis: int = 1) -> jax.Array:
    return jnp.sum(x * x, axis, keepdims=True)


@register("distance")
def distance(a: jax.Array, b: jax.Array, *, p: int) -> list[jax.Array] | None:
    shape = (len(a), *b.shape)
    if math.prod(shape) < _SMALLEST:
        return None
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)

    def exact() -> jax.Array:
        (total,) = launch(_distance, [a, b], [shape[:2]], shape=shape, p=p)
        return total if p == 1 else jnp.sqrt(total)

    if not _tries_products(shape, p):
        return [exact()]
    dots, sizes = _product(a, Laid.of(b).transpose(1, 0)), (_squares(a), _squares(b))
    outputs = [shape[:2], (shape[0],)]
    quick, doubts = launch(_from_dots, [dots, *sizes], outputs, {0: 0}, shape=shape[:2])
    return [jax.lax.cond(doubts.any(), exact, lambda: quick)]


def _from_dots(code: Code, task: Value, *buffers: Pointer, shape: tuple[int, ...]) -> int:
    """Distances from dot products and squared lengths, and for each row a count of those that cannot be trusted."""
    (m, n), (dots, own, others, out, doubts) = shape, buffers
    for i in code.loop(task * _BLOCK, code.least(task * _BLOCK + _BLOCK, m)):
        count_of_doubts = code.variable()
        for j, count in code.pieces(n, code.lanes):
            sizes = (own + i).broadcast() + (others + j).load(count)
            squared = code.fma((dots + (i * n + j)).load(count), -2, sizes)
            count_of_doubts.add(code.select(squared * _MOST_CANCELLED > sizes, 0, 1), count)
            (out + (i * n + j)).store(code.intrinsic("sqrt", squared), count)
        (doubts + i).store(code.total(count_of_doubts), 1)
    return math.ceil(m / _BLOCK)


@register("distance_pull")
def pull(w: jax.Array, a: jax.Array, b: jax.Array, *, p: int, wanted: str) -> list[jax.Array] | None:
    shape = (len(a), *b.shape)
    if math.prod(shape) < _SMALLEST:
        return None
    w, a, b = (x.astype(jnp.float32) for x in (w, a, b))
    sides = [side for side, letter in enumerate(wanted) if letter == "y"]

    def exact() -> list[jax.Array]:
        results = launch(_pull, [w, a, b], [a.shape, b.shape], shape=shape, p=p)
        return [results[side] for side in sides]

    if not _tries_products(shape, p):
        return exact()
    quick, is_sound = [], jnp.bool_(True)
    for side in sides:
        weights, own, others = (Laid.of(w).transpose(1, 0), b, a) if side else (w, a, b)
        totals = w.sum(1 - side)[:, None]
        quick.append(totals * own - _product(weights, others))
        # The terms that cancel are those of rows close to this one, so its own length stands for theirs.
        factors = totals * totals + _squares(w, 1 - side).reshape(-1, 1), _squares(own)
        terms = factors[0] * factors[1]
        # Squares that underflow or overflow show nothing, unless the row is one of zeros.
        in_range = (jnp.minimum(terms, jnp.minimum(*factors)) > _LEAST_SQUARE) & (terms < jnp.inf)
        is_zero = (abs(w).sum(1 - side)[:, None] == 0) | (abs(own).sum(1, keepdims=True) == 0)
        is_sound &= jnp.all((_squares(quick[-1]) * _MOST_CANCELLED**2 >= terms) & (in_range | is_zero))
    return jax.lax.cond(is_sound, lambda: quick, exact)
