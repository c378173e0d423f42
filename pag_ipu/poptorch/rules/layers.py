"""Products, convolutions, pools, norms, attention and losses."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.rules.table import add

_REDUCTIONS = ("none", "mean", "sum")


def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _convolution(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    if transposed:
        return ops.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


def _pool(
    pool: Callable[..., Tensor], rank: int, x: Tensor, kernel: Sequence[int], stride: Any = (), *more: Any
) -> Tensor:
    return pool(x, list(kernel) * (rank // len(kernel)), stride or None, *more)


def _max_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """As in torch, the first of tied maxima is chosen and gets the whole gradient."""
    batch, space = x.shape[:-rank], x.shape[-rank:]
    shape = _pool(ops.max_pool, rank, x, kernel, stride, padding, dilation, ceil_mode).shape
    per_axis = [np.broadcast_to(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    places, inside = np.zeros((1,) * 2 * rank, int), np.array(True)
    for axis, (k, step, pad, spacing) in enumerate(zip(*per_axis)):
        starts = np.arange(shape[axis - rank]).reshape(-1, *[1] * (2 * rank - axis - 1)) * step - pad
        along = starts + np.arange(k).reshape(-1, *[1] * (rank - axis - 1)) * spacing
        places, inside = places * space[axis] + along, inside & (along >= 0) & (along < space[axis])
    windows = (int(np.prod(shape[-rank:])), -1)
    places, inside = np.where(inside, places, 0).reshape(windows), inside.reshape(windows)
    values = ops.where(inside, ops.gather(x.reshape(*batch, -1), places, -1), -np.inf)
    chosen = ops.argmax(values, -1, keepdims=True) == np.arange(places.shape[1])
    return ops.where(chosen, values, 0).sum(-1), ops.where(chosen, places, 0).sum(-1)


def _adaptive_average(x: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        length, cells = x.shape[axis], np.arange(count)
        places = np.arange(length)[:, None]
        covered = (places >= cells * length // count) & (places < -(-(cells + 1) * length // count))
        x = ops.moveaxis(ops.moveaxis(x, axis, -1) @ (covered / covered.sum(0)), -1, axis)
    return x


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    affine = [None if each is None else each.ravel() for each in (weight, bias)]
    return ops.layer_norm(x.reshape(-1, int(np.prod(shape))), *affine, eps)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    affine = [None if each is None else ops.cast(each, x.dtype) for each in (weight, bias)]
    return ops.batch_norm(x, mean, variance, *affine, *options)


def _running_statistics(args: Sequence[Any]) -> Sequence[int]:
    first = sum(argument is not None for argument in args[:3])
    return (first, first + 1) if args[5] and args[3] is not None else ()


def _attention(*operands: Any, attn_mask: Any = None, scale: float | None = None) -> Tensor:
    query, key, value, *options = operands
    dropout_p, is_causal = options + [0.0, False][len(options) :]
    return ops.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, query.shape[-3] != key.shape[-3])


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    hidden = ops.all(x == -np.inf, dim, keepdims=True)
    return ops.where(hidden, 0, ops.softmax(ops.where(hidden, 0, x), dim))


def _nll(x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Tensor:
    labels = target.reshape(()) if x.ndim == 1 else target
    return ops.nll_loss(x, labels, weight, ignore_index, _REDUCTIONS[reduction], axis=min(x.ndim - 1, 1))


def _cdist(a: Tensor, b: Tensor, p: float = 2, *mode: Any) -> Tensor:
    if a.ndim == b.ndim == 2 and p in (1, 2):
        return ops.l1_distance(a, b) if p == 1 else ops.l2_distance(a, b)
    return ops.norm(a[..., None, :] - b[..., None, :, :], p, -1)


def _regression(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, target, reduction=1, *more: loss(x, target, _REDUCTIONS[reduction], *more)


add({name: _regression(getattr(ops, name)) for name in ("mse_loss", "huber_loss", "smooth_l1_loss")}, promotes="result")
add({f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank) for rank in (2, 3)})
add({f"avg_pool{rank}d": functools.partial(_pool, ops.avg_pool, rank) for rank in (2, 3)})
add({"native_batch_norm": _batch_norm}, may_write=_running_statistics)
add(
    {
        "mm bmm mv dot": ops.matmul,
        "addmm baddbmm addmv": _add_product,
        "convolution": _convolution,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": _adaptive_average,
        "native_layer_norm": _layer_norm,
        "native_group_norm": lambda x, weight, bias, batch, channels, space, groups, eps: ops.group_norm(
            x, groups, weight, bias, eps
        ),
        "_scaled_dot_product_flash_attention_for_cpu": _attention,
        "_safe_softmax": _safe_softmax,
        "_cdist_forward _euclidean_dist": _cdist,
        "nll_loss_forward nll_loss2d_forward": _nll,
        "binary_cross_entropy": lambda x, y, weight=None, reduction=1: ops.binary_cross_entropy(
            x, y, weight, _REDUCTIONS[reduction]
        ),
        "binary_cross_entropy_with_logits": lambda x, y, weight=None, pos_weight=None, reduction=1: (
            ops.binary_cross_entropy_with_logits(x, y, weight, _REDUCTIONS[reduction], pos_weight)
        ),
    }
)
