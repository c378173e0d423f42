"""PopXL's differentiable ops, said again in ours. The tape's rules for these give their gradients.

A twin is `twin(op, results, *inputs, **attrs)`, on float32, and may leave its result in any shape. Where the SDK's
convention at a tie or a bound is not the tape's, the twin picks the elements as the SDK does, by the forward `results`.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence, Tuple

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.emulator.popxl._program import Op

Ints = Tuple[int, ...]
Pads = Sequence[Tuple[int, int]]
Results = Sequence[Tensor]

# The SDK's floor under the probability that the gradient of its loss divides by.
_SMALLEST_PROBABILITY = {"float32": 1e-10, "float16": 6.104e-05}


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, results, *inputs, **attrs: function(*inputs, **attrs)


def _along(vector: Any, axis: int, rank: int) -> Tensor:
    return ops.reshape(vector, (-1, *[1] * (rank - axis - 1)))


def _attaining(x: Tensor, extreme: Tensor) -> Tensor:
    """On the SDK, every element that ties gets the whole gradient."""
    return ops.where(x == extreme, x, 0)


def _extreme(op: Op, results: Results, x: Tensor, axes: Ints) -> Tensor:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return ops.sum(_attaining(x, results[0].reshape(kept)), axes)


def _clip(op: Op, results: Results, x: Tensor, low: float, high: float) -> Tensor:
    bounds = np.array([low, high])
    if op.outputs[0].dtype.name == "float16":
        with np.errstate(over="ignore"):
            bounds = bounds.astype(np.float16)
    return ops.where((results[0] == float(bounds[0])) | (results[0] == float(bounds[1])), 0, x)


def _median(x: Tensor, axes: Ints) -> Tensor:
    columns = ops.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[axis] for axis in axes), -1)
    return ops.sort(columns, 0)[(len(columns) - 1) // 2]


def _gather(x: Tensor, indices: Tensor, axis: int, grouped: bool, zero_out_of_range: bool) -> Tensor:
    if grouped:
        return ops.stack([_gather(table, rows, axis - 1, False, zero_out_of_range) for table, rows in zip(x, indices)])
    rows = ops.ravel(indices)
    if not zero_out_of_range:
        return ops.gather(x, rows, axis)
    valid = (rows >= 0) & (rows < x.shape[axis])
    return ops.where(_along(valid, axis, x.ndim), ops.gather(x, ops.where(valid, rows, 0), axis), 0)


def _scatter(op: Op, results: Results, values: Tensor, indices: Tensor, initial: Tensor | None, **attrs: Any) -> Tensor:
    shape, axis, extent = attrs["shape"], attrs["axis"], attrs.get("extent", indices.shape)
    stride = math.prod(shape[axis + 1 :])
    starts = np.arange(math.prod(shape)).reshape(shape)
    starts = starts[tuple(slice(1 if i == axis else size) for i, size in enumerate(extent))]
    places = ops.ravel(ops.broadcast_to(indices.reshape(attrs.get("index_shape", extent)) * stride + starts, extent))
    written, result = ops.ravel(values[tuple(map(slice, extent))]), ops.ravel(results[0])
    total = ops.zeros(result.shape) if initial is None else ops.ravel(initial)
    if attrs["reduction"] == "none":
        # Every write to a place gets that place's gradient, whichever of them won.
        total = ops.where(ops.scatter_add(ops.zeros(result.shape), places, 1.0) > 0, 0, total)
    elif attrs["reduction"] != "sum":
        total, written = _attaining(total, result), _attaining(written, ops.gather(result, places))
    return ops.scatter_add(total, places, written)


def _dynamic_slice(x: Tensor, index: Tensor, axes: Ints, shape: Ints) -> Tensor:
    for axis, start in zip(axes, ops.ravel(index)):
        x = ops.gather(x, start + np.arange(shape[axis]), axis)
    return x


def _dynamic_update(x: Tensor, index: Tensor, update: Tensor, axes: Ints, shape: Ints) -> Tensor:
    update, inside = update.reshape(shape), ops.full((), True)
    for axis, start in zip(axes, ops.ravel(index)):
        offsets = ops.arange(x.shape[axis]) - start
        within = (offsets >= 0) & (offsets < shape[axis])
        update, inside = ops.gather(update, ops.where(within, offsets, 0), axis), inside & _along(within, axis, x.ndim)
    return ops.where(inside, update, x)


def _onehot(indices: Tensor, values: Tensor, shape: Ints, axis: int) -> Tensor:
    hit = ops.expand_dims(indices, axis) == _along(ops.arange(shape[axis]), axis, len(shape))
    return ops.where(hit, values[1], values[0])


def _nll_loss(
    op: Op, results: Results, x: Tensor, labels: Tensor, ignore_index: int | None, reduction: str, log_prob: bool
) -> Tensor:
    if not log_prob:
        floor = _SMALLEST_PROBABILITY[op.inputs[0].dtype.name]
        x = ops.log(x + ops.stop_gradient(ops.maximum(x, floor) - x))
    ignored = -1 if ignore_index is None else ignore_index
    losses = ops.nll_loss(x.reshape(-1, x.shape[-1]), ops.ravel(labels), ignore_index=ignored, reduction="none")
    if reduction == "mean":
        losses = losses / ops.maximum(ops.cast(labels != ignored, np.float32).sum(), 1)
    return losses if reduction == "none" else losses.sum()


def _padded(x: Tensor, pads: Pads, fill: float = 0) -> Tensor:
    return ops.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)


def _conv(x: Tensor, weight: Tensor, strides: Ints, pads: Pads, dilations: Ints, groups: int) -> Tensor:
    return ops.conv(_padded(x, pads), weight, stride=strides, dilation=dilations, groups=groups)


def _average_pool(x: Tensor, window: Ints, strides: Ints, pads: Pads) -> Tensor:
    means, filled = (ops.avg_pool(_padded(t, pads), window, strides) for t in (x, ops.ones((1, 1, *x.shape[2:]))))
    return means / filled


def _max_pool(op: Op, results: Results, x: Tensor, window: Ints, strides: Ints, pads: Pads) -> Tensor:
    x, peaks, axes = _padded(x, pads, -np.inf), results[0], range(3, 3 + 2 * len(window), 2)
    for axis, size, stride, count in zip(axes, window, strides, peaks.shape[2:]):
        x = ops.gather(x, np.arange(count)[:, np.newaxis] * stride + np.arange(size), axis - 1)
    return _extreme(op, results, x, tuple(axes))


def _interpolate(x: Tensor, taps: Sequence[Any]) -> Tensor:
    for axis, _, indices, weights in taps:
        read = ops.gather(x, indices, axis)
        if weights is not None:
            read = read * weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        x = read.sum(axis)
    return x


_SAME = ["add", "sub", "mul", "div", "pow", "fmod", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "relu", "where"]
_FROM_INPUTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in [*_SAME, "identity", "reshape", "cumsum"]},
    "negate": ops.neg,
    "swish": ops.silu,
    "gelu": functools.partial(ops.gelu, approximate="tanh"),
    "geluerf": ops.gelu,
    "cast": lambda x, dtype: x,
    "sum": lambda x, axes: ops.sum(x, axes),
    "mean": lambda x, axes: ops.mean(x, axes),
    "prod": lambda x, axes: ops.prod(x, axes),
    "logsumexp": lambda x, axes: ops.logsumexp(x, axes),
    "logsum": lambda x, axes: ops.log(ops.sum(x, axes)),
    "sumsquare": lambda x, axes: ops.sum(ops.square(x), axes),
    "l1": lambda x, axes: ops.norm(x, 1, axes),
    "l2": lambda x, axes: ops.norm(x, 2, axes),
    "median": _median,
    "transpose": lambda x, permutation: ops.transpose(x, permutation),
    "slice": lambda x, lower, upper, flipped: ops.flip(x[tuple(map(slice, lower, upper))], flipped),
    "subsample": lambda x, strides: x[tuple(slice(None, None, step) for step in strides)],
    "split": ops.split,
    **dict.fromkeys(["concat", "concat_"], lambda *parts, axis: ops.concat(parts, axis)),
    **dict.fromkeys(["gather", "tied_gather", "groupedgather"], _gather),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update": _dynamic_update,
    "onehot": _onehot,
    "matmul": ops.matmul,
    "softmax": lambda x, axes: ops.softmax(x.reshape(*x.shape[: axes[0]], -1)),
    "group_norm": lambda x, weight, bias, groups, eps: ops.group_norm(x, groups, weight, bias, eps),
    "conv": _conv,
    "average_pool": _average_pool,
    "interpolate": _interpolate,
}
TWINS: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _FROM_INPUTS.items()},
    "maximum": lambda op, results, *xs: sum(_attaining(x, results[0]) for x in xs),
    "max": _extreme,
    "min": _extreme,
    "max_pool": _max_pool,
    "clip": _clip,
    "topk": lambda op, results, x, k, axis, largest: ops.take_along_axis(x, results[1], axis),
    "scatter": _scatter,
    "scatter_reduce": _scatter,
    "nll_loss": _nll_loss,
}
