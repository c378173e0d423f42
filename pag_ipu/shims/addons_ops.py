"""PopXL versions of the C++ ops of popxl-addons, served in place of the extension modules that it would compile."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable

import numpy as np

from pag_ipu.compat.transposes import TRANSPOSES
from pag_ipu.emulator import popxl
from pag_ipu.emulator.popxl import Tensor, ops
from pag_ipu.emulator.popxl.ops import collectives
from pag_ipu.shims import alias

_ALL_REDUCE = "the add-ons' replicated_all_reduce"


def _all_reduce(t: Tensor, reduction: Any, group: Any, same_inputs: bool = False, same_gradients: bool = False) -> Any:
    """Unlike PopXL's own it has a gradient. What is already the same on all replicas is passed on as it is."""
    if reduction not in ("add", "mean"):
        raise popxl.errors.popart_exception(f"{_ALL_REDUCE} takes only `add` and `mean`, not {reduction!r}.")
    result: Any = ops.identity(t) if same_inputs else collectives.replicated_all_reduce(t, reduction, group)
    # Under this name it is neither folded nor differentiated as the op that it is made of.
    result._producer.name, result._folded = _ALL_REDUCE, False
    vars(result)["_transposed"] = reduction, group, same_gradients, same_inputs
    return result


def _strided_all_reduce(t: Tensor, reduction: Any, stride: int, size: int, *same: bool) -> Tensor:
    return _all_reduce(t, reduction, t.ir.replica_grouping(stride, size), *same)


def _strided_all_gather(t: Tensor, stride: int, size: int) -> Tensor:
    group = t.ir.replica_grouping(stride, size)
    return collectives.replicated_all_gather(t if t.meta_shape else t.flatten(), group=group)


def _strided_reduce_scatter(t: Tensor, reduction: Any, stride: int, size: int, is_shard: bool) -> Tensor:
    return collectives.replicated_reduce_scatter(t, reduction, t.ir.replica_grouping(stride, size), is_shard)


def _sharded_cross_entropy(logits: Tensor, labels: Tensor, group: Any, **tuning: Any) -> Tensor:
    """Each replica has some of the classes, and labels counted from its first. All get the whole loss."""
    x = ops.cast(logits, popxl.float32)
    peak = collectives.replicated_all_reduce(ops.max(x.detach(), 1, keepdims=True), "max", group)
    shifted = x - peak.detach()
    classes = popxl.constant(np.arange(x.shape[1]), popxl.int32)
    is_label = ops.equal(ops.cast(labels, popxl.int32).reshape((-1, 1)), classes).detach()
    parts = ops.exp(shifted), ops.where(is_label, shifted, popxl.constant(0.0))
    total, picked = (_all_reduce(ops.sum(part, 1), "add", group, same_gradients=True) for part in parts)
    return ops.cast(ops.log(total) - picked, logits.dtype)


def _cross_entropy_across_ipus(*arguments: Any) -> Tensor:
    """The same with a shard on each IPU of one replica. Labels count from the first shard, which gets the loss."""
    *tensors, ipus = arguments
    pairs = list(zip(ipus, tensors, tensors[len(ipus) :]))

    def each(function: Callable[..., Tensor], *lists: Any) -> list[Tensor]:
        results = []
        for (ipu, logits, labels), *others in zip(pairs, *lists):
            with popxl.ipu(ipu):
                results.append(function(logits, labels, *others))
        return results

    def at_label(logits: Tensor, labels: Tensor, shifted: Tensor, first: int) -> Tensor:
        classes = popxl.constant(first + np.arange(logits.shape[1]), popxl.int32)
        is_label = ops.equal(ops.cast(labels, popxl.int32).reshape((-1, 1)), classes).detach()
        return ops.sum(ops.where(is_label, shifted, popxl.constant(0.0)), 1)

    peaks = each(lambda x, _: ops.cast(ops.max(x.detach(), 1, keepdims=True), popxl.float32))
    with popxl.ipu(ipus[0]):
        peak = ops.maximum(*[t if t.ipu == ipus[0] else t.copy_to_ipu(ipus[0]) for t in peaks])
        peaks = [peak if ipu == ipus[0] else peak.copy_to_ipu(ipu) for ipu in ipus]
    shifted = each(lambda x, _, peak: ops.cast(x, popxl.float32) - peak.detach(), peaks)
    sums = each(lambda x, _, shifted: ops.sum(ops.exp(shifted), 1), shifted)
    at_labels = each(at_label, shifted, np.cumsum([0, *[logits.shape[1] for _, logits, _ in pairs]]))
    total, picked = (collectives.all_reduce(parts, ipus)[0] for parts in (sums, at_labels))
    with popxl.ipu(ipus[0]):
        return ops.cast(ops.log(total) - picked, tensors[0].dtype)


def _scaled_square_sum(t: Tensor, scale: Tensor) -> Tensor:
    return ops.sumsquare(ops.cast(t, popxl.float32).flatten()) * scale


def _distributed_layer_norm(t: Tensor, weight: Tensor, bias: Tensor, epsilon: float, group: Any) -> Tensor:
    """Each replica has some of the features."""

    def mean(x: Tensor) -> Tensor:
        return _all_reduce(ops.mean(x, 1, keepdims=True), "mean", group)

    x = ops.cast(t, popxl.float32)
    centred = x - mean(x)
    return ops.cast(centred / ops.sqrt(mean(centred * centred) + epsilon), t.dtype) * weight + bias


def _rotary_embedding(t: Tensor, sin: Tensor, cos: Tensor, width: int) -> Tensor:
    """Neighbouring pairs among the first `width` features of [batch, position, head, feature] are turned."""
    pairs = t[:, :, :, :width].reshape((*t.shape[:3], width // 2, 2))
    real, imaginary = ops.split(pairs, 2, 4)
    sin, cos = (x.detach().reshape((*x.shape[:2], 1, -1, 1)) for x in (sin, cos))
    turned = ops.concat([real * cos - imaginary * sin, imaginary * cos + real * sin], 4).reshape((*t.shape[:3], width))
    return turned if width == t.shape[3] else ops.concat([turned, t[:, :, :, width:]], 3)


_STRIDED = "replicated_strided_collectives"
# By extension module, its class and what builds that op. The arguments are the tensors, and then the C++ op's own.
_OPS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "cross_entropy_sharded_loss.crossentropysharded": ("CrossEntropyShardedOp", _sharded_cross_entropy),
    "cross_entropy_sharded_wr_loss.crossentropysharded_wr": ("CrossEntropyShardedOp", _cross_entropy_across_ipus),
    "grad_reduce_square_add.grad_reduce_square_add": ("GradReduceSquareAddOp", _scaled_square_sum),
    "layer_norm_distributed.layer_norm_distributed": ("LayerNormDistributedOp", _distributed_layer_norm),
    "replicated_all_reduce_TP.replicated_all_reduce_TP": ("ReplicatedAllReduceTPOp", _all_reduce),
    f"{_STRIDED}.replicated_all_gather_strided": ("ReplicatedAllGatherStridedOp", _strided_all_gather),
    f"{_STRIDED}.replicated_all_reduce_strided": ("ReplicatedAllReduceStridedOp", _strided_all_reduce),
    f"{_STRIDED}.replicated_reduce_scatter_strided": ("ReplicatedReduceScatterStridedOp", _strided_reduce_scatter),
    "rotary_pos_embed.rotary_pos_embed": ("RotaryPosEmbedOp", _rotary_embedding),
}
_LEFT_OUT = (
    "fp8_mse_scale.fp8_mse_scale_impl",
    "group_quantize_decompress.group_quantize_decompress_binding",
    "linear_layout.linear_layout_impl",
    "static_sparse_ops.dense_sparse_matmul_impl",
)


def _op_class(build: Callable[..., Tensor]) -> Any:
    def create(graph: Any, inputs: dict[int, str], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        args = args if "settings" in kwargs else args[:-1]
        kwargs.pop("settings", None)
        result = build(*map(graph.graph.get_tensor, inputs.values()), *args, **kwargs)
        return SimpleNamespace(outTensor=lambda index: result)

    return SimpleNamespace(createOpInGraph=create)


def install() -> None:
    """With the extension modules already imported, cppimport has nothing to build. The others raise when used."""
    TRANSPOSES[_ALL_REDUCE] = lambda op, g: [_all_reduce(g, *vars(op.outputs[0])["_transposed"])]
    for path in _LEFT_OUT:
        alias.serve(f"popxl_addons.ops.{path}", {}, alias.Mentionable)
    for path, (name, build) in _OPS.items():
        alias.serve(f"popxl_addons.ops.{path}_binding", {name: _op_class(build)})
