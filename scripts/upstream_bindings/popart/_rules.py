"""For each PopART op, the emulator's: `rule(op, its inputs' twins, *arguments of the constructor)`."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu.emulator.popxl import ops
from pag_ipu.emulator.popxl.ops._random import create_random_seed

from ._values import ints, to_dtype

Rule = Callable[..., Any]
collectives = ops.collectives


def _direct(function: Rule, arguments: int = 0) -> Rule:
    """For an op that takes its inputs, and then the constructor's first `arguments`."""
    return lambda op, xs, *args: function(*xs, *args[:arguments])


def _reduction(function: Rule) -> Rule:
    return lambda op, xs, axes, keepdims: function(xs[0], axes.value, keepdims)


def _pool(function: Rule, x: Any, kernel: list[int], field: Any) -> Any:
    return function(x, kernel, getattr(field, "strides", None), getattr(field, "pads", None))


def _slice(function: Rule) -> Rule:
    return lambda op, xs, starts_, ends_, axes_, steps_: function(xs[0], *map(ints, (starts_, ends_, steps_, axes_)))


def _group(op: Any, grouping: Any) -> Any:
    return op.graph.ir.twin.replica_grouping(*grouping.args[1:])


def _reducing(function: Rule) -> Rule:
    def rule(op: Any, xs: list[Any], operator: type, grouping: Any, *flags: bool) -> Any:
        return function(xs[0], operator.__name__.lower().replace("logical", ""), _group(op, grouping), *flags)

    return rule


def _all_gather(op: Any, xs: list[Any], grouping: Any, info: Any) -> Any:
    return ops.reshape(collectives.replicated_all_gather(xs[0], group=_group(op, grouping)), info.shape())


def _scatter_reduce(op: Any, xs: list[Any], axis_: int, axis_size_: int, reduction_: type, **rest: Any) -> Any:
    reduction = reduction_.__name__.lower().replace("noreduction", "none")
    return ops.scatter_reduce(*xs[:2], reduction, xs[2] if len(xs) > 2 else None, axis_, axis_size_)


def _sparse_accumulate(op: Any, xs: list[Any], kind: type, factor: Any, axis: int) -> Any:
    if kind.__name__ != "Add":
        raise NotImplementedError("the stand-in has no sparse_accumulate_ with a factor")
    return ops.var_updates.sparse_accumulate_(*xs[:3], axis)


def _optional(op: Any, index: int, otherwise: Any = None) -> Any:
    """An input that may be left out for a number, which an `OptimizerValue` may hold."""
    return op.inputs[index].twin if index in op.inputs else getattr(otherwise, "value", otherwise)


def _scaled_add(function: Rule) -> Rule:
    return lambda op, xs, a, b: function(*xs[:2], _optional(op, 2, a), _optional(op, 3, b))


def _accumulate(op: Any, xs: list[Any], kind: type, factor: Any) -> Any:
    suffix = {"DampenedAddSquare": "square_", "MovingAverage": "moving_average_", "Add": "", "DampenedAdd": ""}
    suffix["MovingAverageSquare"] = "moving_average_square_"
    return getattr(ops.var_updates, f"accumulate_{suffix[kind.__name__]}")(*xs[:2], _optional(op, 2, factor))


def _adam_updater(op: Any, xs: list[Any], mode: type, *rates: Any) -> Any:
    tensors = [_optional(op, index) for index in (1, 2, 0, 3)]
    return ops.var_updates.adam_updater(*tensors, *[_optional(op, index, rate) for index, rate in enumerate(rates, 4)])


_SAME_NAME = (
    "Abs Add Ceil Cos Detach Div Equal Exp Floor Fmod Gelu GeluErf Greater Identity Log Mul Negate Pow Relu "
    "Sign Sin Sqrt Swish Tanh Where"
)
_REDUCTIONS = "L1 LogSumExp Max Mean Min Prod Sum SumSquare"

RULES: dict[str, Rule] = {
    **{f"{name}Op": _direct(getattr(ops, name.lower())) for name in _SAME_NAME.split()},
    **{f"Reduce{name}Op": _reduction(getattr(ops, name.lower())) for name in _REDUCTIONS.split()},
    "AccumulateOp": _accumulate,
    "AdamUpdaterOp": _adam_updater,
    "AdamVarUpdateOp": lambda op, xs, rate, most: ops.var_updates.adam_var_update(
        *xs[:4], _optional(op, 4, rate), _optional(op, 5, most)
    ),
    "AddLhsInplaceOp": _direct(ops.add_),
    "AllReduceOp": lambda op, xs, operator, ipus, **rest: collectives.all_reduce(xs, ipus),
    "AndOp": _direct(ops.logical_and),
    "ArgMaxOp": _direct(ops.argmax, 2),
    "ArgMinOp": _direct(ops.argmin, 2),
    "AveragePoolOp": lambda op, xs, counts_padding, kernel, field: _pool(ops.average_pool, xs[0], kernel, field),
    "CastOp": lambda op, xs, _to: ops.cast(xs[0], to_dtype(_to)),
    "ClipOp": _direct(ops.clip, 2),
    "ConcatOp": lambda op, xs, axis: ops.concat(xs, axis),
    "ConcatInplaceOp": lambda op, xs, axis: ops.concat_(xs, axis),
    "ConvOp": _direct(ops.conv, 4),
    "ConvTransposeOp": lambda op, xs, *args: ops.conv_transpose(*xs, *args[:4], output_padding=args[5]),
    "CopyVarUpdateOp": _direct(ops.var_updates.copy_var_update_),
    "DetachInplaceOp": _direct(ops.detach_),
    "DropoutOp": lambda op, xs, ratio_: ops.dropout(*xs, ratio_),
    "DynamicSliceOp": _direct(ops.dynamic_slice, 3),
    "DynamicUpdateOp": _direct(ops.dynamic_update, 3),
    "DynamicUpdateInplaceOp": _direct(ops.dynamic_update_, 3),
    "GatherOp": lambda op, xs, axis_, zeroOutOfRangeIndices_, **rest: ops.gather(
        *xs, axis_, None, zeroOutOfRangeIndices_
    ),
    "GroupNormOp": lambda op, xs, groups, eps: list(ops.group_norm(*xs, groups, eps)._producer.outputs),
    "HostLoadOp": lambda op, xs, name: ops.host_load(op.graph.ir.stream(name, "h2d")),
    "HostStoreOp": lambda op, xs, name: ops.host_store(op.graph.ir.stream(name, "d2h"), xs[0]),
    "IncrementModOp": _direct(ops.increment_mod, 2),
    "IncrementModInplaceOp": _direct(ops.increment_mod_, 2),
    "InitOp": lambda op, xs, info, kind, how, axis: ops.init(
        *info.spec, None, "zero" if how.__name__ == "Zero" else "undef"
    ),
    "IpuCopyOp": lambda op, xs, source, destination: ops.ipu_copy(xs[0], destination, source),
    "IsInf": _direct(ops.isinf),
    "IsNaN": _direct(ops.isnan),
    "MatMulOp": lambda op, xs, proportion, serialisation, dtype, partials: ops.matmul(
        *xs, output_type=dtype.value and to_dtype(dtype.value)
    ),
    "MaxPoolOp": lambda op, xs, kernel, order, field: _pool(ops.max_pool, xs[0], kernel, field),
    "ModifyRandomSeedOp": _direct(create_random_seed),
    "NlllWithSoftmaxGradDirectOp": lambda op, xs, ignored, reduction: ops.nll_loss_with_softmax_grad(
        *xs, reduction=reduction.__name__.lower().replace("noreduction", "none")
    ),
    "NotOp": _direct(ops.logical_not),
    "OrOp": _direct(ops.logical_or),
    "PrintTensorOp": lambda op, xs, itself, gradient, title, layout: ops.print_tensor(xs[0], title, itself, gradient),
    "RandomNormalOp": lambda op, xs, shape_, mean_, scale_, dataType_: ops.random_normal(
        xs[0], ints(shape_), mean_, scale_, to_dtype(dataType_.value)
    ),
    "RandomUniformOp": lambda op, xs, shape_, low_, high_, dataType_: ops.random_uniform(
        xs[0], ints(shape_), low_, high_, to_dtype(dataType_.value)
    ),
    "RemoteLoadOp": lambda op, xs, number: ops.remote_load(op.graph.ir.buffer(number), xs[1]),
    "RemoteLoadInplaceOp": lambda op, xs, number: ops.remote_load_(op.graph.ir.buffer(number), xs[1], xs[0]),
    "RemoteStoreOp": lambda op, xs, number: ops.remote_store(op.graph.ir.buffer(number), xs[1], xs[0]),
    "ReplicatedAllGatherOp": _all_gather,
    "ReplicatedAllReduceOp": _reducing(collectives.replicated_all_reduce),
    "ReplicatedReduceScatterOp": _reducing(collectives.replicated_reduce_scatter),
    "ReshapeOp": lambda op, xs, shape, allows_zero: ops.reshape(xs[0], ints(shape)),
    "ReshapeInplaceOp": lambda op, xs, shape: ops.reshape_(xs[0], ints(shape)),
    "ScaledAddOp": _scaled_add(ops.scaled_add),
    "ScaledAddLhsInplaceOp": _scaled_add(ops.scaled_add_),
    "ScatterReduceOp": _scatter_reduce,
    "SliceOp": _slice(ops.slice),
    "SliceInplaceOp": _slice(ops.slice_),
    "SoftmaxOp": _direct(ops.softmax, 1),
    "SparseAccumulateOp": _sparse_accumulate,
    "SplitOp": lambda op, xs, axis_, split_: ops.split(xs[0], ints(split_), axis_),
    "SubsampleOp": lambda op, xs, strides_: ops.subsample(xs[0], strides_),
    "SubtractOp": _direct(ops.sub),
    "TopKOp": lambda op, xs, **options: ops.topk(xs[0], **{**options, "available_memory_proportion": None}),
    "TransposeOp": _direct(ops.transpose, 1),
    "TransposeInplaceOp": _direct(ops.transpose_, 1),
}
