"""Activations, with the arguments and meanings of `torch.nn.functional`.

The smooth ones are primitives, so that the `abs` and `where` which keep their formulas from overflowing put no kink
into their derivatives.
"""

from __future__ import annotations

import math
from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import along, broadcasting
from pag_ipu.ops.elementwise import chain, elementwise
from pag_ipu.ops.exponential import emit_log1p, erf, exp, expm1
from pag_ipu.ops.formulas import above, choose, in_float32
from pag_ipu.ops.gradient_ops import Differentiated, emitted_as, is_zero, zero_where
from pag_ipu.ops.kernels import fused, kernel
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_axis, as_choices, as_float, convert, same_dtype, widen
from pag_ipu.ops.piecewise import abs, clip
from pag_ipu.ops.shape import reshape, split
from pag_ipu.ops.trigonometric import tanh

raw = popxl.ops
_GELUS = {"none": "geluerf", "tanh": "gelu"}


def _emit_sigmoid(x: Any) -> Any:
    small = raw.exp(-raw.abs(x))
    return choose(above(x, 0), 1, small) / (small + 1)


def _emit_softplus(x: Any) -> Any:
    return raw.relu(x) + emit_log1p(raw.exp(-raw.abs(x)))


def _silu_grad(g: Tensor, x: Tensor) -> Tensor:
    gate = _sigmoid(widen(x))
    return convert(chain(widen(g), gate + gate * (1 - gate) * widen(x)), g.dtype)


def _emit_silu_grad(g: Any, x: Any) -> Any:
    return zero_where(is_zero(g), Differentiated("swish", [x]).backward(g, [x])[0])


def _silu_rule(call: Call, derivatives: Any, needed: Any = None) -> list[Tangent]:
    return [_silu_backward(derivatives[0], *call.inputs)]


def _gelu_in_ops(x: Tensor, approximate: str) -> Tensor:
    wide = widen(x)
    if approximate == "none":
        gate = erf(wide * math.sqrt(0.5))
    else:
        gate = tanh((wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi))
    return convert(wide * 0.5 * (gate + 1), x.dtype)


def _gelu_grad(g: Tensor, x: Tensor, approximate: str) -> Tensor:
    # Past 12 the slope is 0 or 1 in float32, and the terms below could only overflow.
    is_infinite, x, wide = abs(x) == math.inf, clip(widen(x), -12, 12), widen(g)
    if approximate == "none":
        slope = 0.5 + 0.5 * erf(x * math.sqrt(0.5)) + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        slope = where(is_infinite, math.nan, slope)  # As from PopART's op, and from torch.
    else:
        # 0.5 * (1 + tanh(u)) is sigmoid(2 * u).
        scale = 2 * math.sqrt(2 / math.pi)
        gate = _sigmoid(x * (scale + x * x * (scale * 0.044715)))
        slope = gate + gate * (1 - gate) * x * (scale + x * x * (scale * 3 * 0.044715))
    return convert(chain(wide, slope), g.dtype)


def _emit_gelu_grad(g: Any, x: Any, approximate: str) -> Any:
    if approximate == "tanh" and x.dtype == popxl.float32:
        x = raw.clip(x, -12, 12)  # Its cube could overflow.
    return zero_where(is_zero(g), Differentiated(_GELUS[approximate], [x]).backward(g, [x])[0])


def _gelu_rule(call: Call, derivatives: Any, needed: Any = None) -> list[Tangent]:
    return [_gelu_backward(derivatives[0], *call.inputs, **call.params)]


def _between(x: Any, low: float, high: float) -> Any:
    return choose(above(low, x), low, choose(above(x, high), high, x))


def _emit_hardtanh(x: Any, low: float, high: float) -> Any:
    # PopART would move an infinite bound to the largest float16.
    return raw.clip(x, low, high) if math.isfinite(low) and math.isfinite(high) else _between(x, low, high)


def _hardtanh_rule(call: Call, derivatives: Any, needed: Any = None) -> list[Tangent]:
    (out,), low, high = call.outputs, call.params["low"], call.params["high"]
    return [where((out == low) | (out == high), 0, derivatives[0])]


# ONNX Runtime's Relu keeps the sign of -0.0.
_relu = elementwise("relu", raw.relu, lambda out, x: out > 0, onnx=lambda g, node, x: g.Abs(g.Relu(x)))
_hardtanh = Primitive(
    "hardtanh",
    _emit_hardtanh,
    _hardtanh_rule,
    _hardtanh_rule,
    composite=_between,
    batch=broadcasting,
    linear_in=(),
)
_sigmoid = elementwise("sigmoid", _emit_sigmoid, lambda out, x: out * (1 - out), onnx="Sigmoid")
_softplus = elementwise("softplus", _emit_softplus, lambda out, x: _sigmoid(x), onnx="Softplus")
_silu_backward = emitted_as(fused("silu_grad", _silu_grad, batch=along()), _emit_silu_grad)
_silu = Primitive(
    "silu",
    raw.swish,
    _silu_rule,
    _silu_rule,
    onnx=lambda g, node, x: g.Mul(x, g.Sigmoid(x)),
    batch=broadcasting,
    linear_in=(),
)
_gelu_backward = emitted_as(fused("gelu_grad", _gelu_grad, batch=along()), _emit_gelu_grad)
_gelu = Primitive(
    "gelu",
    kernel("gelu", lambda x, approximate: getattr(raw, _GELUS[approximate])(x)),
    _gelu_rule,
    _gelu_rule,
    composite=_gelu_in_ops,
    batch=broadcasting,
)


@op
def relu(x: Any) -> Tensor:
    """`x` above 0, and 0 elsewhere. The gradient at 0 is 0."""
    return _relu(as_float(x))


@op
def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """`x` above 0, and `negative_slope * x` elsewhere. The slope at 0 is `negative_slope`."""
    x = as_float(x)
    return where(x > 0, x, x * negative_slope)


@op
def prelu(x: Any, weight: Any) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each channel on axis 1."""
    x, weight = map(as_float, same_dtype(x, weight))
    if weight.ndim > 1 or (weight.size != 1 and weight.shape != x.shape[1:2]):
        raise ValueError(f"the weight must have 1 element or one for each channel of {x._value}, not {weight._value}")
    return where(x > 0, x, x * reshape(weight, () if weight.size == 1 else (weight.size, *[1] * (x.ndim - 2))))


@op
def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`x` limited to two numbers. Unlike that of `clip`, the gradient exactly at a bound is 0."""
    x = as_float(x)
    if min_val > max_val:
        raise ValueError(f"min_val {min_val} is greater than max_val {max_val}")
    low, high = (float(as_choices(x, bound)[1]) for bound in (min_val, max_val))
    return _hardtanh(x, low=low, high=high)


@op
def relu6(x: Any) -> Tensor:
    """`x` limited to [0, 6]. The gradient at either bound is 0."""
    return hardtanh(x, 0, 6)


@op
def hardsigmoid(x: Any) -> Tensor:
    """`x / 6 + 0.5`, limited to [0, 1]. The gradient at ±3 is 0."""
    return in_float32(lambda x: hardtanh(x, -3, 3) / 6 + 0.5, x)


@op
def hardswish(x: Any) -> Tensor:
    """`x * hardsigmoid(x)`. The gradient is 0 at -3, and 1 at 3."""
    return in_float32(lambda x: x * hardsigmoid(x), x)


@op
def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * expm1(x)` elsewhere. The slope at 0 is `alpha`."""
    return in_float32(lambda x: where(x > 0, x, expm1(x) * alpha), x)


@op
def celu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * expm1(x / alpha)` elsewhere. The slope at 0 is 1."""
    if alpha == 0:
        raise ValueError("alpha cannot be 0")
    return in_float32(lambda x: where(x > 0, x, expm1(x / alpha) * alpha), x)


@op
def selu(x: Any) -> Tensor:
    """`elu` with the fixed `alpha` and scale that keep a mean of 0 and a variance of 1."""
    return in_float32(lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805, x)


@op
def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`, without overflow. float16 is worked in float32."""
    return in_float32(_sigmoid, x)


@op
def log_sigmoid(x: Any) -> Tensor:
    """`log(sigmoid(x))`, finite for every finite `x`."""
    return in_float32(lambda x: -_softplus(-x), x)


@op
def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is past `threshold`."""

    def smooth(x: Tensor) -> Tensor:
        scaled = x if beta == 1 else x * beta
        y = _softplus(scaled) if beta == 1 else _softplus(scaled) / beta
        # From 20 on, float32 cannot tell the two apart.
        return y if threshold >= 20 else where(scaled > threshold, x, y)

    return in_float32(smooth, x)


@op
def softsign(x: Any) -> Tensor:
    """`x / (1 + abs(x))`. float16 is worked in float32."""
    return in_float32(lambda x: x / (1 + abs(x)), x)


@op
def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x = as_float(x)
    return _silu(x) if x.size else x


@op
def mish(x: Any) -> Tensor:
    """`x * tanh(softplus(x))`. float16 is worked in float32."""
    return in_float32(lambda x: x * tanh(_softplus(x)), x)


@op
def gelu(x: Any, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`; with `approximate="tanh"`, the usual approximation."""
    x = as_float(x)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', but is {approximate!r}")
    return _gelu(x, approximate=approximate) if x.size else x


@op
def glu(x: Any, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second. float16 is worked in float32."""
    x = as_float(x)
    value, gate = split(x, 2, as_axis(axis, x.ndim))
    return in_float32(lambda value, gate: value * sigmoid(gate), value, gate)
