"""Layer, RMS, group and batch norm. Statistics are taken in float32, from centred values."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Tangent
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, as_composite, by_rows
from pag_ipu.ops.creation import stop_gradient
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.inplace import assign
from pag_ipu.ops.kernels import fused, spell_wanted, spread
from pag_ipu.ops.operands import as_float, convert, same_dtype, widen
from pag_ipu.ops.powers import rsqrt, sqrt
from pag_ipu.ops.reductions import corrected_mean, plain_mean, sum_of_squares
from pag_ipu.ops.shape import reshape, sum


def _row_mean(x: Tensor) -> Tensor:
    return plain_mean(x, axes=(1,))


def _normalise_rows(x: Tensor, *affine: Tensor, eps: float, centre: bool) -> tuple[Tensor, ...]:
    """The normalised rows, and as columns the inverse of their deviation and, with `centre`, their mean."""
    wide = widen(x)
    means = [corrected_mean(wide, (1,))] if centre else []
    centred = wide - means[0] if centre else wide
    inverse = math.sqrt(x.shape[1]) / sqrt(sum_of_squares(centred, axes=(1,)) + eps * x.shape[1])
    y = centred * inverse
    if affine:
        y = y * widen(affine[0]) + widen(affine[1])
    return convert(y, x.dtype), inverse, *means


def _normalise_grad(g: Tensor, x: Tensor, inverse: Tensor, *rest: Tensor, centre: bool, wanted: str) -> list[Tensor]:
    """`rest` is the mean, with `centre`, and then the weight, if there is one."""
    g, weight = widen(g), rest[centre:]
    normal = (widen(x) - rest[0] if centre else widen(x)) * inverse
    product = chain(g, normal)
    gradients = []
    if wanted[0] == "y":
        scaled, along = (part * widen(weight[0]) if weight else part for part in (g, product))
        level = scaled - _row_mean(scaled) if centre else scaled
        gradients.append(chain(level - chain(_row_mean(along), normal), inverse))
    gradients += [sum(part, 0) for part, letter in zip((product, g), wanted[1:]) if letter == "y"]
    return [convert(gradient, x.dtype) for gradient in gradients]


def _backward(call: Call, g: Tensor, needed: Sequence[bool]) -> list[Tangent]:
    wanted, centre = spell_wanted(needed), call.params["centre"]
    return spread(_grad(g, call.inputs[0], *call.outputs[1:], *call.inputs[1:2], centre=centre, wanted=wanted), wanted)


def _batch(batch: Batch, *inputs: Tensor, **params: Any) -> Any:
    return by_rows(batch, *inputs, rows=1) or as_composite(batch)


def _batch_grad(batch: Batch, *inputs: Tensor, centre: bool, wanted: str) -> Any:
    # The weight's and the bias's gradients are sums over one element's rows.
    return ("y" not in wanted[1:] and by_rows(batch, *inputs, rows=3 + centre)) or as_composite(batch)


_grad = fused("normalise_grad", _normalise_grad, batch=_batch_grad)
_normalise = fused("normalise", _normalise_rows, _backward, batch=_batch)


def _channel_sum(x: Tensor) -> Tensor:
    return sum(x, [0, *range(2, x.ndim)])


def _normalise_channels(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> tuple[Tensor, ...]:
    """Batch norm's result, and each channel's inverse deviation, mean and variance."""
    wide, axes = widen(x), (0, *range(2, x.ndim))
    mean = corrected_mean(wide, axes)
    centred = wide - mean
    variance = reshape(sum_of_squares(centred, axes=axes), -1) * (x.shape[1] / x.size)
    inverse = rsqrt(variance + eps)
    y = centred * _along_channels(inverse * widen(weight), x) + _along_channels(bias, x)
    return convert(y, x.dtype), inverse, reshape(mean, -1), variance


def _channels_grad(g: Tensor, x: Tensor, inverse: Tensor, mean: Tensor, weight: Tensor, *, wanted: str) -> list[Tensor]:
    g, share, inverse = widen(g), x.shape[1] / x.size, _along_channels(inverse, x)
    normal = (widen(x) - _along_channels(mean, x)) * inverse
    sums = [_channel_sum(chain(g, normal)), _channel_sum(g)]
    gradients = [total for total, letter in zip(sums, wanted[1:]) if letter == "y"]
    if wanted[0] == "y":
        along, level = (_along_channels(total * share, x) for total in sums)
        gradients.insert(0, chain((g - level - chain(along, normal)) * _along_channels(weight, x), inverse))
    return [convert(gradient, x.dtype) for gradient in gradients]


def _channels_backward(call: Call, g: Tensor, needed: Sequence[bool]) -> list[Tangent]:
    wanted, (x, weight, _) = spell_wanted(needed), call.inputs
    return spread(_batch_norm_grad(g, x, *call.outputs[1:3], weight, wanted=wanted), wanted)


_batch_norm_grad = fused("batch_norm_grad", _channels_grad)
_batch_norm = fused("batch_norm", _normalise_channels, _channels_backward)


def _per_channel(what: str, parameter: Any, x: Tensor, axis: int) -> Tensor:
    _, parameter = same_dtype(x, parameter)
    if parameter.shape != (x.shape[axis],):
        raise ValueError(f"{what} must have shape {(x.shape[axis],)} to suit {x._value}, but is {parameter._value}")
    return parameter


def _affine(weight: Any, bias: Any, x: Tensor, axis: int) -> list[Tensor]:
    given = {"weight": (weight, np.ones), "bias": (bias, np.zeros)}
    return [_per_channel(what, fill(x.shape[axis]) if p is None else p, x, axis) for what, (p, fill) in given.items()]


def _over_last_axis(x: Any, weight: Any, bias: Any, eps: float, centre: bool) -> Tensor:
    x = as_float(x)
    if not x.ndim:
        raise ValueError(f"needs a tensor of rank 1 or more, but got {x._value}")
    affine = [] if weight is None and bias is None else _affine(weight, bias, x, -1)
    if not x.size:
        return x
    return reshape(_normalise(reshape(x, (-1, x.shape[-1])), *affine, eps=float(eps), centre=centre)[0], x.shape)


@op
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Give the last axis mean 0 and variance 1, then scale by `weight` and add `bias`."""
    return _over_last_axis(x, weight, bias, eps, centre=True)


@op
def rms_norm(x: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square of the last axis. `eps` defaults to float32's resolution."""
    return _over_last_axis(x, weight, None, float(np.finfo(np.float32).eps) if eps is None else eps, centre=False)


def _with_channels(x: Any) -> Tensor:
    x = as_float(x)
    if x.ndim < 2:
        raise ValueError(f"needs a tensor of (batch, channels, ...), but got {x._value}")
    return x


def _along_channels(parameter: Tensor, x: Tensor) -> Tensor:
    return reshape(widen(parameter), (x.shape[1], *[1] * (x.ndim - 2)))


def _scale_and_shift(normal: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
    if weight is not None:
        normal = normal * _along_channels(_per_channel("weight", weight, x, 1), x)
    if bias is not None:
        normal = normal + _along_channels(_per_channel("bias", bias, x, 1), x)
    return convert(normal, x.dtype)


@op
def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise each example's groups of channels, which are on axis 1."""
    x = _with_channels(x)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not divide the {x.shape[1]} channels of {x._value}")
    rows = reshape(widen(x), (x.shape[0] * num_groups, math.prod(x.shape[1:]) // num_groups))
    return _scale_and_shift(reshape(layer_norm(rows, eps=eps), x.shape), x, weight, bias)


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
            normal = (normal - _along_channels(old[0], x)) * _along_channels(rsqrt(old[1] + eps), x)
        return _scale_and_shift(normal, x, weight, bias)

    count = x.size // x.shape[1]
    if count < 2:
        raise ValueError(f"training needs more than one value for each channel, but got {x._value}")
    for what, statistic in running.items():
        if not isinstance(statistic, Tensor):
            raise TypeError(f"{what} is updated in training, so it must be a Tensor, not a {type(statistic).__name__}")
    y, _, mean, variance = _batch_norm(x, *_affine(weight, bias, x, 1), eps=float(eps))
    for statistic, before, now, factor in zip(running.values(), old, (mean, variance), (1, count / (count - 1))):
        assign(statistic, before * (1 - momentum) + stop_gradient(now) * (momentum * factor))
    return y
