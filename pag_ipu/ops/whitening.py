"""Layer, group and batch norm on PopART's `group_norm` and its gradient op.

That op takes the variance as a difference of squares, and keeps the mean in the input's dtype. Both lose the spread of
values that lie far from zero, so it is given centred ones. These are what the backward pass keeps, in place of the
input, with the mean that is left in them and the inverse of their deviation.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, as_composite, by_rows
from pag_ipu.ops.creation import stop_gradient
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.gradient_ops import Differentiated, emitted_as, in_dtype, is_zero, zero_where
from pag_ipu.ops.kernels import fused, spell_wanted, spread
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import convert, widen
from pag_ipu.ops.powers import rsqrt
from pag_ipu.ops.products import emit_product
from pag_ipu.ops.reductions import corrected_mean, plain_mean, sum_of_squares
from pag_ipu.ops.shape import reshape, sum, swapaxes

raw = popxl.ops
# As `groups`: each channel is a group, over the whole batch.
BY_CHANNEL = 0
# One over more than this is subnormal in float16.
_WIDEST_PRODUCT = 1 << 14


def _statistics_dtype(dtype: Any, eps: float) -> Any:
    """The inverse deviation of equal elements is `eps ** -0.5`, which float16 may not hold."""
    return dtype if eps > 65_000.0**-2 else popxl.float32


def _rows(x: Tensor, groups: int) -> Tensor:
    """A row for each group."""
    return reshape(x, (len(x) * groups, -1)) if groups else reshape(swapaxes(x, 0, 1), (x.shape[1], -1))


def _from_rows(rows: Tensor, like: Tensor, groups: int) -> Tensor:
    return (
        reshape(rows, like.shape) if groups else swapaxes(reshape(rows, (len(rows), len(like), *like.shape[2:])), 0, 1)
    )


def along_channels(parameter: Tensor, x: Tensor) -> Tensor:
    return reshape(widen(parameter), (x.shape[1], *[1] * (x.ndim - 2)))


def _moments(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the rows less that, and the variance."""
    mean = corrected_mean(rows, (1,))
    return mean, rows - mean, sum_of_squares(rows - mean, axes=(1,)) * (1 / rows.shape[1])


def _whiten(x: Tensor, *affine: Tensor, groups: int, eps: float) -> list[Tensor]:
    """The result, and the three that the backward pass keeps. Batch norm adds its mean and variance, in float32."""
    rows = _rows(widen(x), groups)
    mean, deviations, variance = _moments(rows)
    inverse, shift = rsqrt(variance + eps), widen(convert(stop_gradient(mean), x.dtype))
    y = _from_rows(deviations * inverse, x, groups)
    if affine:
        y = y * along_channels(affine[0], x) + along_channels(affine[1], x)
    kept = [convert(each, _statistics_dtype(x.dtype, eps)) for each in (mean - shift, inverse)]
    columns = [reshape(each, -1) for each in (*kept, *([] if groups else [mean, variance]))]
    return [convert(y, x.dtype), convert(_from_rows(rows - shift, x, groups), x.dtype), *columns]


def _whiten_grad(g: Tensor, x: Tensor, *rest: Tensor, groups: int, eps: float, wanted: str) -> list[Tensor]:
    """`x` is centred. `rest` is its two statistics, which this takes afresh, and then the weight if there is one."""
    _, deviations, variance = _moments(_rows(widen(x), groups))
    g, inverse = widen(g), rsqrt(variance + eps)
    normal, gradients = deviations * inverse, []
    if wanted[0] == "y":
        scaled = _rows(g * along_channels(rest[2], x) if rest[2:] else g, groups)
        along = plain_mean(chain(scaled, normal), axes=(1,))
        levelled = scaled - plain_mean(scaled, axes=(1,)) - chain(along, normal)
        # As from PopART's op, a row with a NaN and any gradient gives NaN, though its weight be zero.
        is_spoilt = (inverse != inverse) & (sum(abs(_rows(g, groups)), 1, keepdims=True) != 0)
        gradients.append(_from_rows(where(is_spoilt, math.nan, chain(levelled, inverse)), x, groups))
    parts = chain(g, _from_rows(normal, x, groups)), g
    gradients += [sum(part, [0, *range(2, x.ndim)]) for part, letter in zip(parts, wanted[1:]) if letter == "y"]
    return [convert(gradient, x.dtype) for gradient in gradients]


def _view(x: Any, shape: tuple[int, ...]) -> Any:
    """A view has no gradient under a user's own `autodiff`, so layer norm is left with none."""
    return x if tuple(x.shape) == shape else raw.reshape_(x, shape)


class _Grouped:
    """Views of raw tensors of one shape, as PopART's op takes them and as rows. Batch norm's is one example."""

    def __init__(self, x: Any, groups: int) -> None:
        self._shape, self.is_by_channel = tuple(x.shape), groups == BY_CHANNEL
        self._order = (1, 0, *range(2, x.rank))
        self.groups, self.channels = groups or x.shape[1], x.shape[1]
        self.count = x.shape[0] * groups or self.channels
        self.for_op = (1, self.channels, x.nelms // self.channels) if self.is_by_channel else self._shape

    def rows(self, x: Any) -> Any:
        return _view(raw.transpose_(x, self._order) if self.is_by_channel else x, (self.count, x.nelms // self.count))

    def restored(self, x: Any) -> Any:
        if self.is_by_channel:
            return raw.transpose_(_view(x, tuple(self._shape[axis] for axis in self._order)), self._order)
        return _view(x, self._shape)

    def affine(self, given: Sequence[Any], dtype: Any) -> list[Any]:
        defaults = [popxl.constant(np.full(self.channels, fill), dtype) for fill in (1, 0)[len(given) :]]
        return [*[in_dtype(each, dtype) for each in given], *defaults]

    def op(self, rows: Any, affine: Sequence[Any], eps: float) -> tuple[Differentiated, list[Any]]:
        """With its inputs."""
        inputs = [_view(rows, self.for_op), *self.affine(affine, rows.dtype)]
        return Differentiated("group_norm", inputs, num_groups=self.groups, eps=eps), inputs

    def normalised(self, rows: Any, affine: Sequence[Any], eps: float) -> list[Any]:
        """The result, the inverse deviation and the mean."""
        op, inputs = self.op(rows, affine, eps)
        return op.forward(*inputs)


def _column(x: Any) -> Any:
    return _view(x, (-1, 1))


def _rough_means(rows: Any, view: _Grouped) -> Any:
    """As a column. Each is within a rounding or two of the true mean."""
    width = rows.shape[1]
    if rows.dtype == popxl.float32:
        rough = raw.mean(rows, [1], keepdims=True)
        return rough + raw.mean(rows - rough, [1], keepdims=True)
    # PopART's `mean` rounds the sum to float16, where it may overflow. A product and a norm scale it first.
    if width > _WIDEST_PRODUCT or view.is_by_channel:
        return _column(view.normalised(rows, [], 1.0)[2])
    shares = popxl.constant(np.full((1, width, 1), 1 / width), rows.dtype)
    return raw.detach_(_column(emit_product(rows, shares, partials_type=popxl.float32)))


def _emit_whiten(x: Any, *affine: Any, groups: int, eps: float) -> list[Any]:
    view = _Grouped(x, groups)
    rows = view.rows(x)
    shift = _rough_means(rows, view)
    centred = rows - shift
    y, inverse, mean = view.normalised(in_dtype(centred, _statistics_dtype(x.dtype, eps)), affine, eps)
    results = [view.restored(in_dtype(y, x.dtype)), view.restored(centred), mean, inverse]
    if groups == BY_CHANNEL:
        shift, mean, inverse = (in_dtype(each, popxl.float32) for each in (_view(shift, (-1,)), mean, inverse))
        results += [shift + mean, raw.relu(1 / (inverse * inverse) - eps)]
    return results


def _emit_whiten_grad(g: Any, x: Any, mean: Any, inverse: Any, *weight: Any, **options: Any) -> list[Any]:
    view = _Grouped(x, options["groups"])
    kept = raw.concat_([_column(inverse), _column(mean), view.rows(in_dtype(x, mean.dtype))], 1)
    kept = zero_where(is_zero(view.rows(g), 1), kept)
    statistics = [_view(raw.slice_(kept, place, place + 1, axis=1), (-1,)) for place in range(2)]
    op, inputs = view.op(raw.slice_(kept, 2, kept.shape[1], axis=1), weight, options["eps"])
    for_x, *others = op.backward(_view(view.rows(in_dtype(g, mean.dtype)), view.for_op), inputs, [None, *statistics])
    gradients = zip([view.restored(for_x), *others], options["wanted"])
    return [in_dtype(each, x.dtype) for each, letter in gradients if letter == "y"]


def _batch(batch: Batch, *inputs: Tensor, groups: int, eps: float) -> Any:
    return (groups and by_rows(batch, *inputs, rows=1)) or as_composite(batch)


def _batch_grad(batch: Batch, *inputs: Tensor, groups: int, eps: float, wanted: str) -> Any:
    # The weight's and the bias's gradients are sums over one element's rows.
    return (groups and "y" not in wanted[1:] and by_rows(batch, *inputs, rows=4)) or as_composite(batch)


def _primitive(name: str) -> Primitive:
    composite = fused(f"{name}_grad", _whiten_grad, batch=_batch_grad, constant_inputs=frozenset([2, 3]))
    gradient = emitted_as(composite, _emit_whiten_grad)

    def backward(call: Call, g: Tensor, needed: Sequence[bool]) -> list[Tangent]:
        wanted = spell_wanted(needed)
        return spread(gradient(g, *call.outputs[1:4], *call.inputs[1:2], wanted=wanted, **call.params), wanted)

    return emitted_as(fused(name, _whiten, backward, batch=_batch), _emit_whiten)


# Each takes `(x, *affine, groups=, eps=)`, with channels on axis 1. The second is for `groups=BY_CHANNEL`.
normalise, batch_normalise = _primitive("normalise"), _primitive("batch_norm")
