"""Matrix products, normalisations and losses."""

from __future__ import annotations

import math
from typing import Literal

from .. import dtypes
from .._program import Op
from ..errors import left_out, refuse
from ..tensor import Tensor
from .utils import (
    _axis,
    _broadcast,
    _dtype_problem,
    _factor_problem,
    _float_problem,
    _index_problem,
    _operands,
    _shape_problem,
    _tensors_among,
)

REDUCTION_TYPE = Literal["mean", "sum", "none"]


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Like `np.matmul`. The emulator always accumulates in float32."""
    _operands(lhs=lhs, rhs=rhs)
    if partials_type not in (None, dtypes.float16, dtypes.float32):
        raise ValueError(f"The partials_type is float16 or float32, not {partials_type}.")
    if not lhs.rank or not rhs.rank or lhs.shape[-1] != rhs.shape[-2:][0]:
        refuse("matmul", f"the shapes {lhs.shape} and {rhs.shape} have no common inner axis.")
    batch = _broadcast("matmul", lhs.shape[:-2], rhs.shape[:-2])
    shape = (*batch, *lhs.shape[-2:-1], *rhs.shape[1:][-1:])
    op = Op("matmul", [lhs, rhs], problem=_dtype_problem(lhs, rhs) or _float_problem(lhs))
    return op.output(shape, output_type or lhs.dtype)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    left_out("float8 (matmul_pow2scaled)")


def softmax(t: Tensor, axis: int) -> Tensor:
    """Normalise over `axis` and all later axes together."""
    _operands(t=t)
    axes = tuple(range(_axis("softmax", t, axis), t.rank))
    return Op("softmax", [t], {"axes": axes}, problem=_float_problem(t)).output_like(t)


def _channel_problem(t: Tensor, **per_channel: Tensor) -> str | None:
    if t.rank < 2:
        return f"it needs a batch axis and a channel axis, not the shape {t.shape}."
    for name, parameter in per_channel.items():
        if parameter.shape != t.shape[1:2]:
            return _shape_problem(f"`{name}`", parameter, t.shape[1:2])
    return _float_problem(t, *per_channel.values())


def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-05) -> Tensor:
    """Normalise each example's groups of channels, which lie on axis 1."""
    _operands(t=t, weight=weight, bias=bias)
    problem = _channel_problem(t, weight=weight, bias=bias) or _dtype_problem(t, weight, bias)
    if not problem and t.shape[1] % num_groups:
        problem = f"{num_groups} groups do not divide {t.shape[1]} channels."
    op = Op("group_norm", [t, weight, bias], {"groups": num_groups, "eps": eps}, problem=problem)
    result = op.output_like(t)
    # Only `autodiff` brings these out.
    for statistic in ("mean", "inv_std_dev"):
        op.output((math.prod(t.shape[:1]) * num_groups,), t.dtype, name=f"group_norm_{statistic}")
    return result


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-05) -> Tensor:
    """`group_norm` with one group: the statistics span every axis but the first."""
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-05, momentum: float = 0.9
) -> Tensor:
    _operands(t=t, scale=scale, bias=bias, mean=mean, var=var)
    problem = _channel_problem(t, scale=scale, bias=bias, mean=mean, var=var)
    return Op("batch_norm_inference", [t, scale, bias, mean, var], {"eps": epsilon}, problem=problem).output_like(t)


def _loss(
    name: str, probs: Tensor, labels: Tensor, ignore_index: int | None, reduction: str, **attrs: float | Tensor
) -> tuple[Op, Tensor]:
    _operands(probs=probs, labels=labels, **_tensors_among(**attrs))
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"Not a valid reduction: {reduction}. Choose mean, sum or none.")
    problem = (
        _float_problem(probs)
        or _index_problem(labels)
        or _shape_problem("`labels`", labels, probs.shape[:-1])
        or (None if reduction == "none" else _factor_problem(**attrs))
    )
    op = Op(name, [probs, labels], {"ignore_index": ignore_index, "reduction": reduction, **attrs}, problem=problem)
    return op, op.output(labels.shape if reduction == "none" else (), probs.dtype, name="loss")


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """The negative log likelihood of `labels`, with classes on the last axis."""
    return _loss("nll_loss", probs, labels, ignore_index, reduction, log_prob=log_prob)[1]


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the logits whose softmax is `probs`."""
    op, loss = _loss("nll_loss_with_softmax_grad", probs, labels, ignore_index, reduction, loss_grad=loss_grad)
    return loss, op.output_like(probs, "dx")
