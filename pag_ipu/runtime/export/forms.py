"""The ONNX form of each primitive, by name. Floats arrive as float32, and a result is then cast to its own dtype."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from pag_ipu.core.record import Node
from pag_ipu.ops.lookup import NO_ROW
from pag_ipu.runtime.export.graph import Graph

# `form(graph, node, *inputs, **params)` gives a name, or one for each output.
Form = Callable[..., Any]

_DIRECT = {
    **{name: name.capitalize() for name in ["neg", "add", "sub", "mul", "div", "pow", "floor", "ceil", "abs", "sign"]},
    **{name: name.capitalize() for name in ["exp", "log", "erf", "sqrt", "relu", "sigmoid", "softplus"]},
    **{name: name.capitalize() for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "equal", "greater"]},
    **{f"arc{name}": f"A{name}" for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{"logical_and": "And", "logical_or": "Or", "logical_not": "Not", "isnan": "IsNaN", "isinf": "IsInf"},
    **{"matmul": "MatMul", "identity": "Identity", "branch": "Identity"},
}


def _direct(op: str) -> Form:
    return lambda g, node, *inputs, **params: g.node(op, inputs, 1)


def _where(g: Graph, node: Node, condition: str, a: str, b: str) -> str:
    if node.outputs[0].dtype.name == "bool":  # ONNX Runtime selects no bools.
        return g.Or(g.And(condition, a), g.And(g.Not(condition), b))
    return g.Where(condition, a, b)


def _guarded_mul(g: Graph, node: Node, a: str, b: str, both: bool) -> str:
    return g.Where(g.Or(g.Equal(a, 0.0), g.Equal(b, 0.0)) if both else g.Equal(a, 0.0), 0.0, g.Mul(a, b))


def _in_float64(formula: Callable[..., str]) -> Form:
    """For a formula that would cancel or overflow in float32. It gets a float64 1 first."""
    return lambda g, node, *xs: g.cast(formula(g, np.ones(()), *[g.cast(x, np.float64) for x in xs]), np.float32)


def _near_zero(form: Form) -> Form:
    """For a function that is `x` itself, to float32's accuracy, where even float64 would cancel."""
    return lambda g, node, x: g.Where(g.Less(g.Abs(x), 1e-8), x, form(g, node, x))


def _arctan2(g: Graph, node: Node, y: str, x: str) -> str:
    angle = g.Where(g.Equal(y, 0.0), 0.0, g.Atan(g.Div(y, x)))
    return g.Add(angle, g.Where(g.Less(x, 0.0), g.Where(g.Less(y, 0.0), -math.pi, math.pi), 0.0))


def _gelu(g: Graph, node: Node, x: str, approximate: str) -> str:
    if approximate == "none":
        gate = g.Erf(g.Mul(x, math.sqrt(0.5)))
    else:
        gate = g.Tanh(g.Mul(g.Add(x, g.Mul(g.Mul(g.Mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    return g.Mul(g.Mul(x, 0.5), g.Add(gate, 1.0))


def _softmax(g: Graph, node: Node, x: str, scale: float, causal: bool, masked: bool) -> str:
    x = g.Mul(x, scale)
    if causal:
        queries, keys = node.inputs[0].shape[-2:]
        x = g.Where(g.Greater(np.arange(keys), np.arange(queries)[:, None]), -math.inf, x)
    weights = g.Softmax(x, axis=-1)
    return g.Where(g.Equal(g.ReduceMax(x, [-1]), -math.inf), 0.0, weights) if masked else weights


def _take(g: Graph, node: Node, table: str, indices: str, axis: int) -> str:
    return g.Gather(table, g.Where(g.Equal(indices, np.int32(NO_ROW)), np.int32(0), indices), axis=axis)


def _index_add(g: Graph, node: Node, table: str, indices: str, values: str) -> str:
    # Not ScatterND, whose threads in ONNX Runtime race on a repeated index.
    shape = node.inputs[2].shape
    places = g.Expand(g.Reshape(indices, [-1] + [1] * (len(shape) - 1)), shape)
    return g.ScatterElements(table, places, values, reduction="add")


def _window(geometry: Any) -> dict[str, Any]:
    return {"strides": geometry.stride, "pads": geometry.before + geometry.after, "kernel_shape": geometry.kernel}


def _cropped(g: Graph, x: str, start: Any, lengths: Any) -> str:
    """A window of the spatial axes, with zeros past their end."""
    rank = len(lengths)
    padded = g.Pad(x, [0] * (rank + 4) + [low + length for low, length in zip(start, lengths)])
    return g.Slice(padded, start, [low + length for low, length in zip(start, lengths)], list(range(2, rank + 2)))


def _conv(g: Graph, node: Node, x: str, weight: str, geometry: Any) -> str:
    y = g.Conv(x, weight, dilations=geometry.dilation, group=geometry.groups, **_window(geometry))
    return _cropped(g, y, [0] * len(geometry.size), geometry.positions)


def _conv_transpose(g: Graph, node: Node, y: str, weight: str, geometry: Any) -> str:
    x = g.ConvTranspose(y, weight, strides=geometry.stride, dilations=geometry.dilation, group=geometry.groups)
    return _cropped(g, x, geometry.before, geometry.size)


def _conv_weight_grad(g: Graph, node: Node, x: str, y: str, geometry: Any) -> str:
    (batch, channels, *size), groups = node.inputs[0].shape, geometry.groups
    space = list(range(2, len(size) + 2))
    grouped = g.Transpose(g.Reshape(x, [batch, groups, -1, *size]), perm=[2, 1, 0, *[axis + 1 for axis in space]])
    images, filters = g.Reshape(grouped, [channels // groups, -1, *size]), g.Transpose(y, perm=[1, 0, *space])
    pads = geometry.before + geometry.after
    weight = g.Conv(images, filters, strides=geometry.dilation, dilations=geometry.stride, pads=pads, group=groups)
    return g.Transpose(_cropped(g, weight, [0] * len(size), geometry.kernel), perm=[1, 0, *space])


def _differences(g: Graph, a: str, b: str, p: int = 2) -> str:
    differences = g.Sub(g.Unsqueeze(a, [1]), b)
    return g.Sign(differences) if p == 1 else differences


def _distance_pull(g: Graph, node: Node, w: str, a: str, b: str, p: int, wanted: str) -> list[str]:
    terms = g.Mul(g.Unsqueeze(w, [2]), _differences(g, a, b, p))
    sums = [lambda: g.ReduceSum(terms, [1], keepdims=0), lambda: g.Neg(g.ReduceSum(terms, [0], keepdims=0))]
    return [make() for make, letter in zip(sums, wanted) if letter == "y"]


def _whole_power(g: Graph, node: Node, x: str, exponent: int) -> str:
    return x if exponent == 1 else g.Mul(x, _whole_power(g, node, x, exponent - 1))


def _topk(g: Graph, node: Node, x: str, k: int, axis: int, largest: bool) -> str:
    return g.cast(g.node("TopK", [x, [k]], 2, axis=axis, largest=int(largest))[1], np.int32)


def _logaddexp(g: Graph, node: Node, a: str, b: str) -> str:
    return g.Add(g.Max(a, b), g.Softplus(g.Neg(g.Where(g.Equal(a, b), 0.0, g.Abs(g.Sub(a, b))))))


FORMS: dict[str, Form] = {
    **{name: _direct(op) for name, op in _DIRECT.items()},
    "constant": lambda g, node, data: g.constant(data),
    "zeros": lambda g, node, shape, dtype: g.zeros(shape, dtype),
    "cast": lambda g, node, x, dtype: g.cast(x, dtype),
    "ipu_copy": lambda g, node, x, **ipus: x,
    "ipu_all_reduce": lambda g, node, *parts, ipus: [g.Sum(*parts)] * len(parts),
    "broadcast_to": lambda g, node, x, shape: g.Expand(x, shape),
    "reshape": lambda g, node, x, shape: g.Reshape(x, shape),
    "transpose": lambda g, node, x, permutation: g.Transpose(x, perm=permutation),
    "slice": lambda g, node, x, start, stop, axis: g.Slice(x, [start], [stop], [axis]),
    "subsample": lambda g, node, x, step, axis: g.Slice(x, [0], [2**62], [axis], [step]),
    "flip": lambda g, node, x, axes: g.Slice(x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes)),
    "concat": lambda g, node, *parts, axis: g.Concat(*parts, axis=axis),
    "split": lambda g, node, x, sizes, axis: g.node("Split", [x, sizes], len(sizes), axis=axis),
    "sum": lambda g, node, x, axes: g.ReduceSum(x, axes, keepdims=0),
    "max": lambda g, node, x, axes: g.ReduceMax(x, axes),
    "min": lambda g, node, x, axes: g.ReduceMin(x, axes),
    "argmax": lambda g, node, x, dim: g.cast(g.ArgMax(x, axis=dim, keepdims=0), np.int32),
    "argmin": lambda g, node, x, dim: g.cast(g.ArgMin(x, axis=dim, keepdims=0), np.int32),
    "topk": _topk,
    "take": _take,
    "index_add": _index_add,
    "largest_by_index": lambda g, node, values, indices, size: g.ScatterElements(
        np.zeros(size, np.int32), indices, values, reduction="max"
    ),
    "where": _where,
    "guarded_mul": _guarded_mul,
    "extreme": lambda g, node, a, b, largest, tie_share: g.Max(a, b) if largest else g.Min(a, b),
    "fmod": lambda g, node, a, b: g.Mod(a, b, fmod=1),
    "isfinite": lambda g, node, x: g.Less(g.Abs(x), math.inf),
    "whole_power": _whole_power,
    "rsqrt": lambda g, node, x: g.Reciprocal(g.Sqrt(x)),
    "cbrt": lambda g, node, x: g.Mul(g.Sign(x), g.Pow(g.Abs(x), 1 / 3)),
    "hypot": _in_float64(lambda g, one, a, b: g.Sqrt(g.Add(g.Mul(a, a), g.Mul(b, b)))),
    "expm1": _near_zero(_in_float64(lambda g, one, x: g.Sub(g.Exp(x), one))),
    "log1p": _near_zero(_in_float64(lambda g, one, x: g.Log(g.Add(x, one)))),
    "erfc": lambda g, node, x: g.Sub(1.0, g.Erf(x)),
    "logaddexp": _logaddexp,
    "floored_log": lambda g, node, x: g.Max(g.Log(x), -100.0),
    "arctan2": _arctan2,
    "silu": lambda g, node, x: g.Mul(x, g.Sigmoid(x)),
    "gelu": _gelu,
    "softmax": _softmax,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_weight_grad": _conv_weight_grad,
    "max_pool": lambda g, node, x, geometry: g.MaxPool(x, **_window(geometry)),
    "avg_pool": lambda g, node, x, geometry: g.AveragePool(x, **_window(geometry)),
    "distance": lambda g, node, a, b, p: g.node(f"ReduceL{p}", [_differences(g, a, b), [2]], 1, keepdims=0),
    "distance_pull": _distance_pull,
    "distance_push": lambda g, node, s, t, a, b, p: g.ReduceSum(
        g.Mul(_differences(g, s, t), _differences(g, a, b, p)), [2], keepdims=0
    ),
}
