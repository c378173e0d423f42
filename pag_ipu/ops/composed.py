"""Loops and stated derivatives, for ops that are composed of other ops. What they build is credited to that op."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

from pag_ipu.core.library import library
from pag_ipu.core.origin import attributed, current_origin
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.transforms import vjp
from pag_ipu.ops.creation import zeros_like
from pag_ipu.ops.elementwise import chain


def within_op(function: Callable[..., Any]) -> Callable[..., Any]:
    origin = current_origin("loop")

    def call(*args: Any) -> Any:
        with attributed(origin):
            return function(*args)

    return call


def looped(step: Callable[[Any, Any], Any], start: Any, xs: Any = None, **options: Any) -> tuple[Any, Any]:
    """`pag.scan`."""
    return library.scan(within_op(step), start, xs, **options)


def with_slopes(function: Callable[..., Tensor], *slopes: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """`function`, whose derivative by input i is `slopes[i](out, *inputs)` and not that of its approximation."""

    def term(slope: Any, derivative: Tensor, *operands: Tensor) -> Tensor:
        return chain(derivative, slope(*operands))

    def forward(tangents: Any, *operands: Tensor) -> Tensor:
        return functools.reduce(operator.add, [term(*each, *operands) for each in zip(slopes, tangents) if each[0]])

    rules = {place: slope and functools.partial(term, slope) for place, slope in enumerate(slopes)}
    return lambda *inputs: library.custom_vjp(function, rules, forward)(*inputs)


def with_tangent(function: Callable[[Tensor], Any], tangent: Callable[[Tensor, Any, Tensor], Any], x: Tensor) -> Any:
    """`function(x)`, whose derivative along `dx` is `tangent(dx, out, x)`. Reverse mode is the transpose of that."""

    def backward(g: Any, out: Any, x: Tensor) -> Tensor:
        return vjp(within_op(lambda dx: tangent(dx, out, x)), zeros_like(x))[1](g)[0]

    return library.custom_vjp(lambda x: function(x), {0: backward}, lambda dxs, out, x: tangent(dxs[0], out, x))(x)
