"""Elementwise ops, random numbers and reductions."""

from __future__ import annotations

import math
from typing import Any, Callable

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.random import next_seed, uniform
from pag_ipu.poptorch.rules.table import add

_SAME_NAME = """mul neg abs sign floor ceil trunc exp exp2 expm1 log log1p log2 log10 logaddexp erf erfc sqrt rsqrt
    reciprocal pow hypot fmod floor_divide sin cos tan sinh cosh tanh maximum minimum nan_to_num round relu sigmoid silu
    mish gelu softplus leaky_relu hardtanh hardsigmoid hardswish celu"""


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.div(a, b)
    return ops.floor_divide(a if rounding_mode == "floor" else a - ops.fmod(a, b), b)


add({name: getattr(ops, name) for name in _SAME_NAME.split()}, promotes="result")
_INVERTED = ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]
add({f"a{name}": getattr(ops, f"arc{name}") for name in _INVERTED}, promotes="result")
add(
    {
        "add": lambda a, b, alpha=1: ops.add(a, _scaled(b, alpha)),
        "sub": lambda a, b, alpha=1: ops.sub(a, _scaled(b, alpha)),
        "rsub": lambda a, b, alpha=1: ops.sub(b, _scaled(a, alpha)),
        "div true_divide": _divide,
        "remainder": ops.mod,
        "sgn": ops.sign,
        "clamp clamp_min": ops.clip,
        "clamp_max": lambda x, most: ops.clip(x, None, most),
        "elu": lambda x, alpha=1, scale=1, input_scale=1: ops.where(x > 0, x, ops.elu(x * input_scale, alpha)) * scale,
        "where": ops.where,
        "masked_fill": lambda x, mask, value: ops.where(mask, ops.cast(value, x.dtype), x),
        "addcmul": lambda x, a, b, value=1: x + a * b * value,
        "addcdiv": lambda x, a, b, value=1: x + a / b * value,
        "lerp": lambda a, b, weight: a + (b - a) * weight,
        "bitwise_and": Tensor.__and__,
        "bitwise_or": Tensor.__or__,
        "bitwise_xor": Tensor.__xor__,
        "bitwise_not": Tensor.__invert__,
    },
    promotes="result",
)
add(
    {
        **{"eq": ops.equal, "ne": ops.not_equal, "lt": ops.less, "gt": ops.greater},
        **{"le": ops.less_equal, "ge": ops.greater_equal},
    },
    promotes="common",
)
add(
    {
        name: getattr(ops, name)
        for name in ["logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite", "glu"]
    }
)
add(
    {
        "log_sigmoid_forward": ops.log_sigmoid,
        "_prelu_kernel": lambda x, weight: ops.where(x > 0, x, x * weight),
        "clone _to_copy convert_element_type lift_fresh_copy": lambda x, *dtype, **options: x,
        "copy copy_to fill": lambda x, value, *non_blocking: value,
        "zero": lambda x: 0,
    }
)


def _uniform(result: Any) -> Tensor:
    return uniform(next_seed(), shape=tuple(result.shape))


def _normal(result: Any) -> Tensor:
    return ops.sqrt(ops.log1p(-_uniform(result)) * -2) * ops.cos(_uniform(result) * (2 * math.pi))


add(
    {
        "bernoulli": lambda result, x, p=None: _uniform(result) < ops.cast(x if p is None else p, "float32"),
        "rand rand_like": lambda result, *args, **options: _uniform(result),
        "randn randn_like": lambda result, *args, **options: _normal(result),
        "uniform": lambda result, x, low=0.0, high=1.0: _uniform(result) * (high - low) + low,
    },
    sees_result=True,
)
add(
    {"normal": lambda result, x, mean=0.0, std=1.0: _normal(result) * std + mean},
    sees_result=True,
    overloads=["default"],
)


def _axes(x: Tensor, dim: Any) -> Any:
    """To torch, no axes means all, and a scalar has one."""
    return None if dim is None or dim == [] or not x.ndim else dim


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim=None, keepdim=False, dtype=None: function(x, _axes(x, dim))


def _extreme(position: Callable[..., Tensor], whole: Callable[..., Tensor]) -> Callable[..., Any]:
    def along(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None or not x.ndim:
            return whole(x), 0
        # Along an axis, torch gives the whole gradient to the element that it names.
        indices = position(x, dim, keepdims=True)
        return ops.take_along_axis(x, indices, dim), indices

    return along


def _variance(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
        return function(x, _axes(x, dim), ddof=1 if correction is None else correction)

    return apply


add({name: _reduction(getattr(ops, name)) for name in ("sum", "mean", "prod", "logsumexp")}, promotes="result")
add({name: _reduction(getattr(ops, name)) for name in ("any", "all", "argmax", "argmin")})
add({"var": _variance(ops.var), "std": _variance(ops.std)}, overloads=["correction"])
add(
    {
        "amax": _reduction(ops.max),
        "amin": _reduction(ops.min),
        "max": _extreme(ops.argmax, ops.max),
        "min": _extreme(ops.argmin, ops.min),
        "topk": lambda x, k, dim=-1, largest=True, sorted=True: ops.topk(x, k, dim, largest),
        "sort": lambda x, dim=-1, descending=False: ops.topk(x, x.shape[dim], dim, descending),
    },
    overloads=["default", "dim"],
)
add(
    {
        "cumsum": lambda x, dim, dtype=None: ops.cumsum(x, _axes(x, dim)),
        "cumprod": lambda x, dim, dtype=None: ops.cumprod(x, _axes(x, dim)),
        "linalg_vector_norm norm": lambda x, p=2, dim=None, keepdim=False, dtype=None: ops.norm(x, p, _axes(x, dim)),
        "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
        "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
    },
    promotes="result",
)
