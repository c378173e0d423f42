"""The circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math
from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.lowering import beside_sequence
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.elementwise import elementwise
from pag_ipu.ops.exponential import emit_expm1, emit_log1p
from pag_ipu.ops.formulas import above, choose, either, fitted, in_float32, same
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float
from pag_ipu.ops.powers import hypot, rsqrt

_arctan_factor = fitted(lambda square: math.atan(math.sqrt(square)) / math.sqrt(square), 0, 1, 9)
# From here on, 1 is lost beside x**2 in float32.
_LARGE = 4096


def _is_negative(x: Any) -> Any:
    """True for -0.0 too."""
    return above(0, choose(same(x, 0), 1 / x, x))


def _emit_arctan2(y: Any, x: Any) -> Any:
    rise, run = either.abs(y), either.abs(x)
    steep = above(rise, run)
    slope = choose(same(rise, run), either.sign(rise), choose(steep, run, rise) / choose(steep, rise, run))
    angle = slope * _arctan_factor(slope * slope)
    angle = choose(steep, math.pi / 2 - angle, angle)
    angle = choose(_is_negative(x), math.pi - angle, angle)
    return choose(_is_negative(y), -angle, angle)


def _emit_arctan(x: Any) -> Any:
    with beside_sequence():
        return _emit_arctan2(x, popxl.constant(1, popxl.float32))


def _other_leg(x: Any) -> Any:
    return either.sqrt((1 - x) * (1 + x))


def _emit_arcsinh(x: Any) -> Any:
    size = either.abs(x)
    moderate = emit_log1p(size + size * size / (either.sqrt(size * size + 1) + 1))
    return either.sign(x) * choose(above(size, _LARGE), either.log(size) + math.log(2), moderate)


def _emit_arccosh(x: Any) -> Any:
    moderate = emit_log1p(either.sqrt(x - 1) * either.sqrt(x + 1) + (x - 1))
    return choose(above(x, _LARGE), either.log(x) + math.log(2), moderate)


def _over_squared_radius(leg: Tensor, other: Tensor) -> Tensor:
    radius = hypot(leg, other)
    return where(radius == 0, 0, leg / radius / radius)


_sin = elementwise("sin", popxl.ops.sin, lambda out, x: cos(x), onnx="Sin")
_cos = elementwise("cos", popxl.ops.cos, lambda out, x: -sin(x), onnx="Cos")
_tan = elementwise("tan", lambda x: popxl.ops.sin(x) / popxl.ops.cos(x), lambda out, x: out * out + 1, onnx="Tan")
_arcsin = elementwise(
    "arcsin", lambda x: _emit_arctan2(x, _other_leg(x)), lambda out, x: rsqrt((1 - x) * (1 + x)), onnx="Asin"
)
_arccos = elementwise(
    "arccos", lambda x: _emit_arctan2(_other_leg(x), x), lambda out, x: -rsqrt((1 - x) * (1 + x)), onnx="Acos"
)
_arctan = elementwise("arctan", _emit_arctan, lambda out, x: 1 / (x * x + 1), onnx="Atan")
_arctan2 = elementwise(
    "arctan2",
    _emit_arctan2,
    lambda out, y, x: _over_squared_radius(x, y),
    lambda out, y, x: -_over_squared_radius(y, x),
)
_sinh = elementwise("sinh", lambda x: (emit_expm1(x) - emit_expm1(-x)) * 0.5, lambda out, x: cosh(x), onnx="Sinh")
_cosh = elementwise("cosh", lambda x: (popxl.ops.exp(x) + popxl.ops.exp(-x)) * 0.5, lambda out, x: sinh(x), onnx="Cosh")
_tanh = elementwise("tanh", popxl.ops.tanh, lambda out, x: 1 - out * out, wide=True, onnx="Tanh")
_arcsinh = elementwise("arcsinh", _emit_arcsinh, lambda out, x: 1 / hypot(x, 1), onnx="Asinh")
_arccosh = elementwise("arccosh", _emit_arccosh, lambda out, x: rsqrt(x - 1) * rsqrt(x + 1), onnx="Acosh")
_arctanh = elementwise(
    "arctanh", lambda x: (emit_log1p(x) - emit_log1p(-x)) * 0.5, lambda out, x: 1 / ((1 - x) * (1 + x)), onnx="Atanh"
)


@op
def sin(x: Any) -> Tensor:
    """The sine of `x` in radians."""
    return _sin(as_float(x))


@op
def cos(x: Any) -> Tensor:
    """The cosine of `x` in radians."""
    return _cos(as_float(x))


@op
def tan(x: Any) -> Tensor:
    """The tangent of `x` in radians. float16 is worked in float32."""
    return in_float32(_tan, x)


@op
def arcsin(x: Any) -> Tensor:
    """The angle within ±pi/2 whose sine is `x`. It is NaN outside [-1, 1], and infinitely steep at the ends."""
    return in_float32(_arcsin, x)


@op
def arccos(x: Any) -> Tensor:
    """The angle from 0 to pi whose cosine is `x`. It is NaN outside [-1, 1], and infinitely steep at the ends."""
    return in_float32(_arccos, x)


@op
def arctan(x: Any) -> Tensor:
    """The angle within ±pi/2 whose tangent is `x`."""
    return in_float32(_arctan, x)


@op
def arctan2(y: Any, x: Any) -> Tensor:
    """The angle of the point `(x, y)`. The gradient at the origin is 0."""
    return in_float32(_arctan2, y, x)


@op
def sinh(x: Any) -> Tensor:
    """The hyperbolic sine, accurate near 0. float16 is worked in float32."""
    return in_float32(_sinh, x)


@op
def cosh(x: Any) -> Tensor:
    """The hyperbolic cosine. float16 is worked in float32."""
    return in_float32(_cosh, x)


@op
def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent. Its gradient comes from the result, and so is 0 once that rounds to ±1."""
    return _tanh(as_float(x))


@op
def arcsinh(x: Any) -> Tensor:
    """The inverse of `sinh`, accurate near 0 and without overflow for large `x`."""
    return in_float32(_arcsinh, x)


@op
def arccosh(x: Any) -> Tensor:
    """The inverse of `cosh`, from 0 up. It is NaN below 1, and infinitely steep at 1."""
    return in_float32(_arccosh, x)


@op
def arctanh(x: Any) -> Tensor:
    """The inverse of `tanh`. It is infinite at ±1, and NaN beyond."""
    return in_float32(_arctanh, x)
