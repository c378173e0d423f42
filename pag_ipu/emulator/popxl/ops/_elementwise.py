"""Ops that work element by element. Those ending in `_` overwrite their first argument."""

from __future__ import annotations

from typing import Any

from .. import dtypes
from .._program import Op
from ..errors import refuse
from ..tensor import Tensor, TensorLike, constant
from .utils import (
    _broadcast,
    _dtype_problem,
    _factor_problem,
    _float_problem,
    _meta_shape,
    _number_problem,
    _operands,
    _same_dtype,
    _shape_problem,
    _tensors_among,
    cast_if_needed,
)


def _unary(name: str, t: Tensor, integers: bool = False, **attrs: Any) -> Tensor:
    _operands(t=t)
    op = Op(name.rstrip("_"), [t], attrs, name=name, problem=_number_problem(t) if integers else _float_problem(t))
    return op.output_in_place() if name.endswith("_") else op.output_like(t)


def _combine(name: str, inputs: list[Tensor], dtype: dtypes.dtype, problem: str | None = None) -> Tensor:
    shape = _broadcast(name, *(t.shape for t in inputs))
    meta_shape = _meta_shape(name, *inputs)
    return Op(name, inputs, problem=problem).output(shape, dtype, meta_shape)


def _arithmetic(name: str, lhs: Tensor, rhs: Tensor) -> Tensor:
    _operands(lhs=lhs, rhs=rhs)
    _same_dtype(name, lhs, rhs)
    return _combine(name, [lhs, rhs], lhs.dtype, _number_problem(lhs))


def _logical(name: str, **tensors: Tensor) -> Tensor:
    _operands(**tensors)
    return _combine(name, [cast_if_needed(t, dtypes.bool) for t in tensors.values()], dtypes.bool)


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _arithmetic("add", lhs, rhs)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    _operands(lhs=lhs, rhs=rhs)
    _same_dtype("add_", lhs, rhs)
    problem = _shape_problem("the tensor written", lhs, _broadcast("add_", lhs.shape, rhs.shape))
    return Op("add", [lhs, rhs], name="add_", problem=problem or _number_problem(lhs)).output_in_place()


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _arithmetic("sub", lhs, rhs)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Multiply. A float32 scalar may scale a float16 tensor; no other dtypes mix."""
    _operands(lhs=lhs, rhs=rhs)
    for t, scale in ((lhs, rhs), (rhs, lhs)):
        if t.dtype is dtypes.float16 and scale.dtype is dtypes.float32 and scale.nelms == 1:
            return _combine("mul", [lhs, rhs], dtypes.float16)
    return _arithmetic("mul", lhs, rhs)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Divide; integers round towards zero."""
    return _arithmetic("div", lhs, rhs)


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The remainder with the sign of `lhs`, as in C."""
    return _arithmetic("fmod", lhs, rhs)


def pow(t: Tensor, e: TensorLike) -> Tensor:
    """Raise to a power. A number `e` keeps its own dtype, which must be that of `t`."""
    e = e if isinstance(e, Tensor) else constant(e)
    _operands(t=t, e=e)
    _same_dtype("pow", t, e)
    return _combine("pow", [t, e], t.dtype, _float_problem(t))


def maximum(*ts: Tensor) -> Tensor:
    """The largest of tensors of one shape; this does not broadcast."""
    _operands(**{f"ts_{i}": t for i, t in enumerate(ts)})
    if len({t.shape for t in ts}) != 1:
        refuse("maximum", f"it does not broadcast, so it needs one shape, not {[t.shape for t in ts]}.")
    _same_dtype("maximum", *ts)
    return _combine("maximum", list(ts), ts[0].dtype, _number_problem(ts[0]))


def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    _operands(lhs=lhs, rhs=rhs)
    return _combine("equal", [lhs, rhs], dtypes.bool, _dtype_problem(lhs, rhs))


def greater(input: Tensor, other: Tensor) -> Tensor:
    _operands(input=input, other=other)
    return _combine("greater", [input, other], dtypes.bool, _dtype_problem(input, other))


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _logical("logical_and", lhs=lhs, rhs=rhs)


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _logical("logical_or", lhs=lhs, rhs=rhs)


def logical_not(t: Tensor) -> Tensor:
    return _logical("logical_not", t=t)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    _operands(condition=condition, lhs=lhs, rhs=rhs)
    _same_dtype("where", lhs, rhs)
    return _combine("where", [cast_if_needed(condition, dtypes.bool), lhs, rhs], lhs.dtype)


def _scaled_add(name: str, X: Tensor, Y: Tensor, a: float | Tensor, b: float | Tensor) -> Op:
    _operands(X=X, Y=Y, **_tensors_among(a=a, b=b))
    problem = _shape_problem("`Y`", Y, X.shape) or _factor_problem(a=a, b=b) or _number_problem(X)
    if _float_problem(X, Y):
        problem = problem or _dtype_problem(X, Y)
    if not isinstance(b, Tensor) if isinstance(a, Tensor) else isinstance(b, Tensor) and a != 1:
        problem = problem or "`a` and `b` must both be tensors or both be numbers, unless `a` is the number 1."
    return Op("scaled_add", [X, Y], {"a": a, "b": b}, name=name, problem=problem)


def scaled_add(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """`a * X + b * Y`, without broadcasting."""
    return _scaled_add("scaled_add", X, Y, a, b).output_like(X)


def scaled_add_(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    return _scaled_add("scaled_add_", X, Y, a, b).output_in_place()


def isnan(t: Tensor) -> Tensor:
    _operands(t=t)
    return _combine("isnan", [t], dtypes.bool, _float_problem(t))


def isinf(t: Tensor) -> Tensor:
    _operands(t=t)
    return _combine("isinf", [t], dtypes.bool, _float_problem(t))


def isfinite(t: Tensor) -> Tensor:
    _operands(t=t)
    return _combine("isfinite", [t], dtypes.bool, _float_problem(t))


def clip(t: Tensor, min: float = float("-inf"), max: float = float("inf")) -> Tensor:
    """Limit to bounds that are Python numbers."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        raise TypeError("The bounds of clip are Python numbers, not tensors.")
    return _unary("clip", t, integers=True, low=float(min), high=float(max))


clamp = clip


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`(t + increment) % modulus`."""
    return _unary("increment_mod", t, integers=True, increment=float(increment), modulus=float(modulus))


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return _unary("increment_mod_", t, integers=True, increment=float(increment), modulus=float(modulus))


def log2(t: Tensor) -> Tensor:
    return div(log(t), log(constant(2, t.dtype)))


def abs(t: Tensor) -> Tensor:
    return _unary("abs", t, integers=True)


def negate(t: Tensor) -> Tensor:
    return _unary("negate", t, integers=True)


def sign(t: Tensor) -> Tensor:
    return _unary("sign", t, integers=True)


def ceil(t: Tensor) -> Tensor:
    return _unary("ceil", t)


def floor(t: Tensor) -> Tensor:
    return _unary("floor", t)


def sqrt(t: Tensor) -> Tensor:
    return _unary("sqrt", t)


def exp(t: Tensor) -> Tensor:
    return _unary("exp", t)


def exp_(t: Tensor) -> Tensor:
    return _unary("exp_", t)


def log(t: Tensor) -> Tensor:
    return _unary("log", t)


def sin(t: Tensor) -> Tensor:
    return _unary("sin", t)


def cos(t: Tensor) -> Tensor:
    return _unary("cos", t)


def tanh(t: Tensor) -> Tensor:
    return _unary("tanh", t)


def relu(t: Tensor) -> Tensor:
    return _unary("relu", t)


def relu_(t: Tensor) -> Tensor:
    return _unary("relu_", t)


def gelu(t: Tensor) -> Tensor:
    return _unary("gelu", t)


def gelu_(t: Tensor) -> Tensor:
    return _unary("gelu_", t)


def geluerf(t: Tensor) -> Tensor:
    return _unary("geluerf", t)


def geluerf_(t: Tensor) -> Tensor:
    return _unary("geluerf_", t)


def swish(t: Tensor) -> Tensor:
    return _unary("swish", t)


def swish_(t: Tensor) -> Tensor:
    return _unary("swish_", t)
