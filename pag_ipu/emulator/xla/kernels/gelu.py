"""GELU and its gradient, each with one exponential."""

import math

import numpy as np

from . import register
from .layouts import Laid
from .native.code import Code, Pointer, Value
from .native.launch import launch
from .native.vectors import chain, exp, polynomial

_SMALLEST, _TASK = 1 << 14, 1 << 14
# Past this the slope is 0 or 1 in float32.
_FLAT = 12


def _tail_coefficients() -> list[float]:
    """P(X > x) is `exp(-x**2 / 2) * t` times this polynomial in `t = 3 / (x + 3)`."""
    x = np.linspace(0, 14, 1000)
    ratios = [math.erfc(each / math.sqrt(2)) / 2 * math.exp(each * each / 2) * (each + 3) / 3 for each in x]
    return list(map(float, np.polynomial.Polynomial.fit(3 / (x + 3), ratios, 9).convert().coef))


def _gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """The factor of `x` in GELU, and its derivative."""
    if approximate == "none":
        bell, t = exp(x * x * -0.5), 3 / (abs(x) + 3)
        tail = bell * t * polynomial(t, _tail_coefficients())
        return x.code.select(x > 0, 1 - tail, tail), bell * (1 / math.sqrt(2 * math.pi))
    scale = 2 * math.sqrt(2 / math.pi)
    gate = 1 / (exp(x * (x * x * (-scale * 0.044715) - scale)) + 1)
    return gate, gate * (1 - gate) * (x * x * (scale * 3 * 0.044715) + scale)


def _gelu(code: Code, task: Value, *buffers: Pointer, size: int, approximate: str) -> int:
    """Given a gradient before `x`, it gives that times the slope."""
    for at, count in code.pieces(size, code.lanes, task * _TASK, task * _TASK + _TASK):
        *gradient, x = ((each + at).load(count) for each in buffers[:-1])
        gate, density = _gate(x, approximate)
        result = chain(gradient[0], gate + code.select(abs(x) > _FLAT, 0, x * density)) if gradient else x * gate
        (buffers[-1] + at).store(result, count)
    return math.ceil(size / _TASK)


@register("gelu", laid=True)
@register("gelu_grad", laid=True)
def gelu(*operands: Laid, approximate: str) -> list[Laid] | None:
    x = operands[-1]
    if x.data.size < _SMALLEST:
        return None
    (y,) = launch(_gelu, list(map(x.like, operands)), [x.data.shape], size=x.data.size, approximate=approximate)
    return [Laid(y, x.axes)]
