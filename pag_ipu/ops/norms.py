"""Layer, RMS, group and batch norm. Statistics are summed in float32, from centred values."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Tangent
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, as_composite, by_rows
from pag_ipu.ops.creation import stop_gradient
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.gradient_ops import emitted_as, in_dtype, is_zero, zero_where
from pag_ipu.ops.inplace import assign
from pag_ipu.ops.kernels import fused, spell_wanted, spread
from pag_ipu.ops.operands import as_float, convert, same_dtype, widen
from pag_ipu.ops.powers import rsqrt, sqrt
from pag_ipu.ops.reductions import plain_mean, sum_of_squares
from pag_ipu.ops.shape import reshape, sum
from pag_ipu.ops.whitening import BY_CHANNEL, along_channels, batch_normalise, normalise

raw = popxl.ops


def _divide_by_rms(x: Tensor, *weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The rows over their root mean square, and the inverse of that as a column. PopART has no op for it."""
    wide = widen(x)
    inverse = math.sqrt(x.shape[1]) / sqrt(sum_of_squares(wide, axes=(1,)) + eps * x.shape[1])
    return convert(wide * inverse * widen(weight[0]) if weight else wide * inverse, x.dtype), inverse


def _rms_grad(g: Tensor, x: Tensor, inverse: Tensor, *weight: Tensor, wanted: str) -> list[Tensor]:
    g, normal, gradients = widen(g), widen(x) * inverse, []
    product = chain(g, normal)
    if wanted[0] == "y":
        scaled, along = (part * widen(weight[0]) if weight else part for part in (g, product))
        gradients.append(chain(scaled - chain(plain_mean(along, axes=(1,)), normal), inverse))
    return [convert(gradient, x.dtype) for gradient in gradients + [sum(product, 0)] * (wanted[1:] == "y")]


def _emit_rms_grad(g: Any, x: Any, inverse: Any, *weight: Any, wanted: str) -> list[Any]:
    """The same, with one guard for each row and not three for each element."""
    unused, dtype, gradients = is_zero(g, 1), x.dtype, []
    inverse, g = zero_where(unused, inverse), in_dtype(g, popxl.float32)
    normal = in_dtype(zero_where(unused, x), popxl.float32) * inverse
    scaled = g * in_dtype(weight[0], popxl.float32) if weight else g
    if wanted[0] == "y":
        gradients.append((scaled - raw.mean(scaled * normal, [1], keepdims=True) * normal) * inverse)
    if wanted[1:] == "y":
        gradients.append(raw.sum(g * normal, [0]))
    return [in_dtype(gradient, dtype) for gradient in gradients]


def _rms_backward(call: Call, g: Tensor, needed: Sequence[bool]) -> list[Tangent]:
    wanted = spell_wanted(needed)
    return spread(_rms_gradients(g, call.inputs[0], call.outputs[1], *call.inputs[1:], wanted=wanted), wanted)


def _batch(batch: Batch, *inputs: Tensor, **params: Any) -> Any:
    return by_rows(batch, *inputs, rows=1) or as_composite(batch)


def _batch_grad(batch: Batch, *inputs: Tensor, wanted: str) -> Any:
    # The weight's gradient is a sum over one element's rows.
    return (wanted[1:] != "y" and by_rows(batch, *inputs, rows=3)) or as_composite(batch)


_rms_gradients = emitted_as(fused("normalise_grad", _rms_grad, batch=_batch_grad), _emit_rms_grad)
_rms_norm = fused("normalise", _divide_by_rms, _rms_backward, batch=_batch)


def _per_channel(what: str, parameter: Any, x: Tensor, axis: int) -> Tensor:
    _, parameter = same_dtype(x, parameter)
    if parameter.shape != (x.shape[axis],):
        raise ValueError(f"{what} must have shape {(x.shape[axis],)} to suit {x._value}, but is {parameter._value}")
    return parameter


def _affine(weight: Any, bias: Any, x: Tensor, axis: int) -> list[Tensor]:
    if weight is None and bias is None:
        return []
    given = {"weight": (weight, np.ones), "bias": (bias, np.zeros)}
    return [_per_channel(what, fill(x.shape[axis]) if p is None else p, x, axis) for what, (p, fill) in given.items()]


def _with_last_axis(x: Any) -> Tensor:
    x = as_float(x)
    if not x.ndim:
        raise ValueError(f"needs a tensor of rank 1 or more, but got {x._value}")
    return x


def _by_rows(primitive: Any, x: Tensor, *parameters: Tensor, **options: Any) -> Tensor:
    return reshape(primitive(reshape(x, (-1, x.shape[-1])), *parameters, **options)[0], x.shape) if x.size else x


@op
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Give the last axis mean 0 and variance 1, then scale by `weight` and add `bias`."""
    x = _with_last_axis(x)
    return _by_rows(normalise, x, *_affine(weight, bias, x, -1), groups=1, eps=float(eps))


@op
def rms_norm(x: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square of the last axis. `eps` defaults to float32's resolution."""
    x = _with_last_axis(x)
    weights = [] if weight is None else [_per_channel("weight", weight, x, -1)]
    return _by_rows(_rms_norm, x, *weights, eps=float(np.finfo(np.float32).eps if eps is None else eps))


def _with_channels(x: Any) -> Tensor:
    x = as_float(x)
    if x.ndim < 2:
        raise ValueError(f"needs a tensor of (batch, channels, ...), but got {x._value}")
    return x


def _scale_and_shift(normal: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
    if weight is not None:
        normal = normal * along_channels(_per_channel("weight", weight, x, 1), x)
    if bias is not None:
        normal = normal + along_channels(_per_channel("bias", bias, x, 1), x)
    return convert(normal, x.dtype)


@op
def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise each example's groups of channels, which are on axis 1."""
    x = _with_channels(x)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not divide the {x.shape[1]} channels of {x._value}")
    affine = _affine(weight, bias, x, 1)
    return normalise(x, *affine, groups=num_groups, eps=float(eps))[0] if x.size else x


def _running(what: str, statistic: Any, x: Tensor) -> Tensor:
    statistic = as_float(statistic)
    if statistic.shape != x.shape[1:2]:
        raise ValueError(f"{what} must have shape {x.shape[1:2]} to suit {x._value}, but is {statistic._value}")
    return widen(stop_gradient(statistic))


@op
def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel, on axis 1, by the running statistics or, in `training`, by this replica's batch.

    In training the running statistics may be None. Otherwise their handles are pointed at the updated values, as by
    `ops.assign`: return them, or store them with `ops.write_`. They get no gradient.
    """
    x = _with_channels(x)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var must both be given; only in training may both be None")
    running = {} if running_mean is None else {"running_mean": running_mean, "running_var": running_var}
    old = [_running(what, statistic, x) for what, statistic in running.items()]
    if not training or not x.size:
        normal = widen(x)
        if x.size:
            normal = (normal - along_channels(old[0], x)) * along_channels(rsqrt(old[1] + eps), x)
        return _scale_and_shift(normal, x, weight, bias)

    count = x.size // x.shape[1]
    if count < 2:
        raise ValueError(f"training needs more than one value for each channel, but got {x._value}")
    for what, statistic in running.items():
        if not isinstance(statistic, Tensor):
            raise TypeError(f"{what} is updated in training, so it must be a Tensor, not a {type(statistic).__name__}")
    y, *_, mean, variance = batch_normalise(x, *_affine(weight, bias, x, 1), groups=BY_CHANNEL, eps=float(eps))
    for statistic, before, now, factor in zip(running.values(), old, (mean, variance), (1, count / (count - 1))):
        assign(statistic, before * (1 - momentum) + stop_gradient(now) * (momentum * factor))
    return y
