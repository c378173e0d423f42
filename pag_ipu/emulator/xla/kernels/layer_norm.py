"""Layer, group and RMS norm, with their gradients. Each row is finished while it is in the cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
            loaded = [(each + at).load(count) for each in affine]
            result = code.fma(normal, *loaded) if loaded[1:] else normal * loaded[0] if loaded else normal
            (y + (row * width + at)).store(result, count)
        (inverses + row).store(inverse, 1)
        (means + row).store(mean, 1)
    return count_tasks(rows, width)


def kept_for_backward(x: jax.Array, mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` less any shift, and the mean that is left. float32 holds the whole mean well enough to need none."""
    if x.dtype == np.float32:
        return x, mean.ravel()
    shift = mean.astype(x.dtype).astype(np.float32)
    return x.astype(np.float32) - shift, (mean - shift).ravel()


def _as_rows(x: jax.Array, groups: int | None) -> jax.Array:
    return x.reshape(len(x) * (groups or 1), -1)


def _per_channel(parameter: jax.Array, x: jax.Array) -> jax.Array:
    return parameter.astype(np.float32).reshape(-1, *[1] * (x.ndim - 2))


@register("normalise")
def normalise(x: jax.Array, *affine: jax.Array, eps: float, groups: int | None = None) -> list[jax.Array] | None:
    """With no `groups` it is RMS norm, which has no bias."""
    rows = _as_rows(x, groups)
    if not suits(rows):
        return None
    options: dict[str, Any] = {"rows": len(rows), "width": rows.shape[1], "eps": float(eps), "centre": bool(groups)}
    within = affine if rows.shape == x.shape else ()
    y, inverse, mean = launch(_normalise, [rows, *within], [rows.shape, *[(len(rows), 1)] * 2], **options)
    if affine and not within:
        y = y.reshape(x.shape) * _per_channel(affine[0], x) + _per_channel(affine[1], x)
    return [y, *kept_for_backward(rows, mean), inverse] if groups else [y, inverse]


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
def normalise_grad(
    g: jax.Array, x: jax.Array, *rest: jax.Array, wanted: str, groups: int | None = None, eps: float = 0
) -> list[jax.Array] | None:
    rows, centre = _as_rows(x, groups), bool(groups)
    if not suits(rows):
        return None
    statistics, weight = rest[: 1 + centre][::-1], rest[1 + centre :]
    within = weight if rows.shape == x.shape else ()
    scaled = g.astype(np.float32) * _per_channel(weight[0], x) if weight and not within else g
    inputs, (count, width) = [_as_rows(scaled, groups), rows, *statistics, *within], rows.shape
    shapes = [rows.shape, *[(count_tasks(count, width), width)] * 2]
    for_x, *parts = launch(_normalise_grad, inputs, shapes, rows=count, width=width, centre=centre)
    if weight and not within:
        inverse, mean = (each.astype(np.float32)[:, np.newaxis] for each in statistics)
        normal = ((rows.astype(np.float32) - mean) * inverse).reshape(x.shape)
        parts = [jnp.where(g == 0, 0, g * normal), g.astype(np.float32)]
    sums = [each.sum((0, *range(2, each.ndim))) for each in parts]
    return [each for each, letter in zip([for_x, *sums], wanted) if letter == "y"]
