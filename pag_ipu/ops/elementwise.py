"""Elementwise primitives, which state each partial derivative once and get both modes from it."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.lowering import lowering_of
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import broadcasting
from pag_ipu.ops.formulas import either
from pag_ipu.ops.logic import where
from pag_ipu.ops.narrow_ints import in_int32
from pag_ipu.ops.operands import convert, known_data, widen


def elementwise(
    name: str, emit: Callable[..., Any], *partials: Callable[..., Any] | None, wide: bool = False, **traits: Any
) -> Primitive:
    """A primitive whose derivative by input i is `partials[i](out, *inputs, **params)`, or zero if that is None.

    A partial is a tensor, a bool mask or a number. With `wide`, float16 rules are worked in float32: ask for it
    when a partial can overflow or vanish although its product with the gradient fits.
    An `emit` that is written in operators and `formulas.either` needs no `onnx`.
    """

    def term(call: Call, position: int, derivative: Tensor) -> Tensor:
        operands: Sequence[Tensor] = call.outputs + call.inputs
        # Terms that are summed over a broadcast axis may cancel, so they too must not overflow first.
        if wide or call.inputs[position].shape != call.outputs[0].shape:
            operands, derivative = [widen(x) for x in operands], widen(derivative)
        partial = partials[position]
        assert partial is not None
        return chain(derivative, partial(*operands, **call.params))

    def vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
        return [term(call, position, gradients[0]) if need else None for position, need in enumerate(needed)]

    def jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        terms = [term(call, position, tangent) for position, tangent in enumerate(tangents) if tangent is not None]
        return [functools.reduce(lambda a, b: widen(a) + widen(b), terms)]

    def composite(*inputs: Tensor, **params: Any) -> Tensor:
        try:
            return emit(*inputs, **params)
        except (AttributeError, TypeError) as error:
            raise NotImplementedError(f"'{name}' has no ONNX form; give it onnx=, or write it in `either`") from error

    traits.setdefault("linear_in", ())
    constant = frozenset(position for position, partial in enumerate(partials) if partial is None)
    return Primitive(
        name, in_int32(emit), vjp, jvp, constant_inputs=constant, composite=composite, batch=broadcasting, **traits
    )


def chain(derivative: Tensor, partial: Tensor | float) -> Tensor:
    """`derivative * partial`, but zero wherever `derivative` is, even if `partial` is NaN or infinite there."""
    if not isinstance(partial, Tensor):
        return derivative if partial == 1 else -derivative if partial == -1 else derivative * partial
    if partial.dtype == popxl.bool:
        return where(partial, derivative, 0)
    partial = convert(partial, derivative.dtype)
    data = known_data(partial)
    if data is not None and np.isfinite(data).all():
        return derivative * partial
    return _guarded_mul(derivative, partial, both=False)


def _emit_guarded_mul(a: Any, b: Any, both: bool) -> Any:
    zero = 0 if isinstance(a, Tensor) else popxl.constant(0, a.dtype)
    # A gradient meets one partial after another.
    lowering = lowering_of(popxl.gcg())
    if isinstance(a, Tensor) or lowering.memo[0] is not a:
        lowering.memo = a, either.equal(a, zero)
    vanishes = lowering.memo[1]
    if both:
        vanishes = either.logical_or(vanishes, either.equal(b, zero))
    return either.where(vanishes, zero, either.mul(a, b))


def _guarded_terms(call: Call, derivatives: Sequence[Tangent]) -> list[Tangent]:
    # These are a product's own rules. Differentiating the mask instead would lose every second derivative at zero.
    a, b = call.inputs
    for_a, for_b = derivatives
    return [
        None if for_a is None else _guarded_mul(for_a, b, both=call.params["both"]),
        None if for_b is None else _guarded_mul(for_b, a, both=True),
    ]


def _guarded_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    return _guarded_terms(call, [gradients[0] if need else None for need in needed])


def _guarded_jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
    terms = [term for term in _guarded_terms(call, tangents) if term is not None]
    return [functools.reduce(Tensor.__add__, terms)]


_guarded_mul = Primitive(
    "guarded_mul",
    _emit_guarded_mul,
    _guarded_vjp,
    _guarded_jvp,
    composite=_emit_guarded_mul,
    rounds_once=True,
    batch=broadcasting,
)
