"""Layer norm and RMS norm, with their gradients. Each row is finished while it is in the cache."""

from typing import Any

import jax

from . import register
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.rows import count_tasks, own_rows, row_sums, suits
from .native.vectors import chain


def _mean_about(row: Pointer, width: int, centre: Any, squared: bool = False) -> Value:
    def terms(at: Value, count: int) -> list[Value]:
        gap = (row + at).load(count) - centre
        return [gap * gap if squared else gap]

    return row_sums(row.code, width, 1, terms)[0] * (1 / width)


def _normalise(code: Code, task: Value, x: Pointer, *buffers: Pointer, rows: int, width: int, **options: Any) -> int:
    *affine, y, inverses, means = buffers
    for row in own_rows(code, task, rows, width):
        source, mean = x + row * width, code.lift(0)
        # The second pass takes off the first one's rounding, so that a constant row's mean is that constant.
        for _ in range(2 if options["centre"] else 0):
            mean = mean + _mean_about(source, width, mean)
        inverse = 1 / code.intrinsic("sqrt", _mean_about(source, width, mean, squared=True) + options["eps"])
        for at, count in code.pieces(width, code.lanes):
            normal = ((source + at).load(count) - mean) * inverse
            result = code.fma(normal, *[(each + at).load(count) for each in affine]) if affine else normal
            (y + (row * width + at)).store(result, count)
        (inverses + row).store(inverse, 1)
        (means + row).store(mean, 1)
    return count_tasks(rows, width)


@register("normalise")
def normalise(x: jax.Array, *affine: jax.Array, eps: float, centre: bool) -> list[jax.Array] | None:
    if not suits(x):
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

    def terms(at: Value, count: int) -> list[Value]:
        gradient, normal, weight = parts(at, count)
        own = chain(gradient, normal), gradient
        for each, term in zip(sums, own):
            (each + at).store((each + at).load(count) + term, count)
        return [term * weight for term in own]

    for row in own_rows(code, task, rows, width):
        inverse, mean = (inverses + row).broadcast(), (rest[0] + row).broadcast() if centre else 0
        along, level = (total * (1 / width) for total in row_sums(code, width, 2, terms))
        for at, count in code.pieces(width, code.lanes):
            gradient, normal, weight = parts(at, count)
            levelled = gradient * weight - level if centre else gradient * weight
            (for_x + (row * width + at)).store(chain(levelled - chain(along, normal), inverse), count)
    return count_tasks(rows, width)


@register("normalise_grad")
def normalise_grad(g: jax.Array, *rest: jax.Array, centre: bool, wanted: str) -> list[jax.Array] | None:
    if not suits(g):
        return None
    rows, width = g.shape
    shapes = [g.shape, *[(count_tasks(rows, width), width)] * 2]
    for_x, *sums = launch(_normalise_grad, [g, *rest], shapes, rows=rows, width=width, centre=centre)
    return [x for x, letter in zip([for_x, *[each.sum(0) for each in sums]], wanted) if letter == "y"]
