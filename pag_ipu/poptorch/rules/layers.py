"""Norms, attention and losses."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.poptorch.rules.table import add

_REDUCTIONS = ("none", "mean", "sum")


def _statistics(x: Tensor, axes: Any, eps: float, tracked: bool = False) -> tuple[Callable[[], Tensor], ...]:
    """The mean and the inverse of the deviation. Torch gives them a gradient only in a group norm."""

    def values() -> Tensor:
        return widen(x if tracked else x.detach())

    return lambda: ops.mean(values(), axes), lambda: ops.rsqrt(ops.var(values(), axes) + eps)


def _in_dtype_of(x: Tensor, *parameters: Any) -> list[Any]:
    return [None if each is None else ops.cast(each, x.dtype).ravel() for each in parameters]


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    rows = x.reshape(math.prod(x.shape[: x.ndim - len(shape)]), math.prod(shape))
    return ops.layer_norm(rows, *_in_dtype_of(x, weight, bias), eps), *_statistics(rows, 1, eps)


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple[Any, ...]:
    batch, channels, space, groups, eps = sizes
    rows = x.reshape(batch * groups, channels // groups * space)
    return ops.group_norm(x, groups, *_in_dtype_of(x, weight, bias), eps), *_statistics(rows, 1, eps, True)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> tuple[Any, ...]:
    training, _, eps = options
    y = ops.batch_norm(x, mean, variance, *_in_dtype_of(x, weight, bias), *options)
    if training:
        return y, *_statistics(x, [0, *range(2, x.ndim)], eps)
    return y, mean.detach, lambda: ops.rsqrt(variance.detach() + eps)


def _running_statistics(args: Sequence[Any]) -> Sequence[int]:
    first = sum(argument is not None for argument in args[:3])
    return (first, first + 1) if args[5] and args[3] is not None else ()


def _attention(*operands: Any, attn_mask: Any = None, scale: float | None = None) -> Tensor:
    query, key, value, *options = operands
    dropout_p, is_causal = options + [0.0, False][len(options) :]
    return ops.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, query.shape[-3] != key.shape[-3])


def _nll(x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> tuple[Any, ...]:
    labels = target.reshape(()) if x.ndim == 1 else target

    def total_weight() -> Tensor:
        counted = labels != ignore_index
        return ops.where(counted, 1.0 if weight is None else weight[ops.where(counted, labels, 0)], 0).sum()

    return ops.nll_loss(x, labels, weight, ignore_index, _REDUCTIONS[reduction], axis=min(x.ndim - 1, 1)), total_weight


def _regression(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, target, reduction=1, *more: loss(x, target, _REDUCTIONS[reduction], *more)


add({name: _regression(getattr(ops, name)) for name in ("mse_loss", "huber_loss", "smooth_l1_loss")}, promotes="result")
add({"native_batch_norm": _batch_norm}, may_write=_running_statistics)
add(
    {
        "binary_cross_entropy": lambda x, y, weight=None, reduction=1: ops.binary_cross_entropy(
            x, y, weight, _REDUCTIONS[reduction]
        ),
        "binary_cross_entropy_with_logits": lambda x, y, weight=None, pos_weight=None, reduction=1: (
            ops.binary_cross_entropy_with_logits(x, y, weight, _REDUCTIONS[reduction], pos_weight)
        ),
    },
    promotes="result",
)
add(
    {
        "native_layer_norm": _layer_norm,
        "native_group_norm": _group_norm,
        "_scaled_dot_product_flash_attention_for_cpu": _attention,
        "nll_loss_forward nll_loss2d_forward": _nll,
    }
)
