"""Elementwise functions with kinks or steps, and the tests for NaN and infinity."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.arithmetic import fmod
from pag_ipu.ops.batching import broadcasting
from pag_ipu.ops.creation import full, zeros
from pag_ipu.ops.elementwise import elementwise
from pag_ipu.ops.float32_sums import keeps_totals
from pag_ipu.ops.formulas import either
from pag_ipu.ops.logic import where
from pag_ipu.ops.narrow_ints import in_int32
from pag_ipu.ops.operands import as_choices, as_tensor, broadcastable, convert, widen


def _write_sign(g: Writer, node: Node, x: str) -> str:
    # ONNX Runtime's Sign drops the sign of -0.0.
    return g.Where(g.Greater(g.Abs(x), 0.0), g.Sign(x), x) if node.inputs[0].dtype.is_floating_point else g.Sign(x)


_abs = elementwise("abs", popxl.ops.abs, lambda out, x: sign(x), onnx="Abs")
_sign = Primitive("sign", in_int32(popxl.ops.sign), onnx=_write_sign, batch=broadcasting)
_floor = Primitive("floor", popxl.ops.floor, onnx="Floor", batch=broadcasting)
_ceil = Primitive("ceil", popxl.ops.ceil, onnx="Ceil", batch=broadcasting)
_isnan = Primitive("isnan", popxl.ops.isnan, onnx="IsNaN", batch=broadcasting)
_isinf = Primitive("isinf", popxl.ops.isinf, onnx="IsInf", batch=broadcasting)
_isfinite = Primitive(
    "isfinite", popxl.ops.isfinite, onnx=lambda g, node, x: g.Less(g.Abs(x), np.inf), batch=broadcasting
)


@op
def isnan(x: Any) -> Tensor:
    """Where `x` is NaN: nowhere, for integers."""
    x = as_tensor(x)
    return _isnan(x) if x.dtype.is_floating_point else zeros(x.shape, bool)


@op
def isinf(x: Any) -> Tensor:
    """Where `x` is plus or minus infinity: nowhere, for integers."""
    x = as_tensor(x)
    return _isinf(x) if x.dtype.is_floating_point else zeros(x.shape, bool)


@op
def isfinite(x: Any) -> Tensor:
    """Where `x` is neither infinite nor NaN: everywhere, for integers."""
    x = as_tensor(x)
    return _isfinite(x) if x.dtype.is_floating_point else full(x.shape, True)


@op
def nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replace NaN and the infinities, which by default become the dtype's limits. They get no gradient."""
    x = as_tensor(x)
    if not x.dtype.is_floating_point:
        return x
    largest = np.finfo(x.dtype.as_numpy()).max
    bounded = where(x == np.inf, largest if posinf is None else posinf, x)
    bounded = where(x == -np.inf, -largest if neginf is None else neginf, bounded)
    return where(_isnan(x), nan, bounded)


@op
@keeps_totals
def abs(x: Any) -> Tensor:
    """The gradient at 0 is 0."""
    x = as_tensor(x)
    return _abs(x) if x.dtype.is_signed and x.dtype != popxl.bool else x


@op
def sign(x: Any) -> Tensor:
    """-1, 0 or 1, in the dtype of `x`. The gradient is 0."""
    x = as_tensor(x)
    return _sign(x) if x.dtype.is_signed and x.dtype != popxl.bool else convert(x != 0, x.dtype)


@op
def floor(x: Any) -> Tensor:
    """The greatest whole number that is at most `x`, in its dtype. The gradient is 0."""
    x = as_tensor(x)
    return _floor(x) if x.dtype.is_floating_point else x


@op
def ceil(x: Any) -> Tensor:
    """The least whole number that is at least `x`, in its dtype. The gradient is 0."""
    x = as_tensor(x)
    return _ceil(x) if x.dtype.is_floating_point else x


@op
def trunc(x: Any) -> Tensor:
    """`x` rounded towards zero, in its dtype. The gradient is 0."""
    x = as_tensor(x)
    return where(x < 0, _ceil(x), _floor(x)) if x.dtype.is_floating_point else x


@op
def round(x: Any, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour, as in NumPy."""
    x = as_tensor(x)
    if not x.dtype.is_floating_point:
        if decimals < 0:
            raise TypeError(f"negative decimals need a float tensor, but got {x._value}; cast it first")
        return x
    if decimals:
        return convert(round(widen(x) * 10.0**decimals) / 10.0**decimals, x.dtype)
    below = _floor(x)
    fraction = widen(x) - widen(below)
    return below + ((fraction > 0.5) | ((fraction == 0.5) & (fmod(below, 2) != 0)))


def _emit_extreme(a: Any, b: Any, largest: bool, tie_share: float) -> Any:
    # PopXL's own maximum does not broadcast, and it has no minimum.
    wins = either.greater(a, b) if largest else either.greater(b, a)
    if a.dtype.is_floating_point:
        wins = either.logical_or(wins, either.isnan(a))
    return either.where(wins, a, b)


def _extreme_terms(call: Call, derivatives: Sequence[Tangent]) -> list[Tangent]:
    # Selected, not multiplied by a mask, so that an infinite derivative on the losing side gives no NaN.
    def term(derivative: Tensor, own: Tensor, other: Tensor) -> Tensor:
        wins = (own > other if call.params["largest"] else own < other) | _isnan(own)
        return where(wins, derivative, where(own == other, derivative * call.params["tie_share"], 0))

    a, b = call.inputs
    return [None if d is None else term(d, *pair) for d, pair in zip(derivatives, [(a, b), (b, a)])]


def _extreme_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    return _extreme_terms(call, [gradients[0] if need else None for need in needed])


def _extreme_jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
    return [functools.reduce(Tensor.__add__, [term for term in _extreme_terms(call, tangents) if term is not None])]


_extreme = Primitive(
    "extreme",
    in_int32(_emit_extreme),
    _extreme_vjp,
    _extreme_jvp,
    composite=_emit_extreme,
    batch=broadcasting,
    linear_in=(),
)


def _pairwise_extreme(a: Any, b: Any, largest: bool, ties: str) -> Tensor:
    if ties not in ("split", "both"):
        raise ValueError(f"ties must be 'split' or 'both', but got {ties!r}")
    a, b = broadcastable(*as_choices(a, b))
    if a.dtype == popxl.bool:
        return a | b if largest else a & b
    return _extreme(a, b, largest=largest, tie_share=0.5 if ties == "split" else 1.0)


@op
@keeps_totals
def maximum(a: Any, b: Any, *, ties: str = "split") -> Tensor:
    """On a tie each side gets half the gradient, or all of it with `ties="both"`. NaN wins."""
    return _pairwise_extreme(a, b, True, ties)


@op
@keeps_totals
def minimum(a: Any, b: Any, *, ties: str = "split") -> Tensor:
    """On a tie each side gets half the gradient, or all of it with `ties="both"`. NaN wins."""
    return _pairwise_extreme(a, b, False, ties)


@op
@keeps_totals
def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit `x` to bounds, which may be tensors. Exactly at a bound, `x` keeps the gradient, as in PyTorch."""
    x = as_tensor(x)
    for bound, is_beyond in ((min, Tensor.__lt__), (max, Tensor.__gt__)):
        if bound is not None:
            is_number = isinstance(bound, (int, float)) and not math.isnan(bound)
            x = where(is_beyond(x, bound) if is_number else is_beyond(x, bound) | isnan(bound), bound, x)
    return x
