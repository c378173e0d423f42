"""Ops that communicate between replicas, or between the IPUs of one replica."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, Literal

from ... import dtypes
from ..._program import Op, derived_name
from ...context import gcg
from ...errors import left_out, refuse
from ...replica_grouping import ReplicaGrouping
from ...tensor import Tensor
from ..utils import _axis, _dtype_problem, _operands, check_in_graph

__all__ = [
    "CommGroup",
    "CommGroupType",
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_reduce_scatter",
    "replicated_slice",
]

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
_REDUCTIONS = ("add", "mean", "mul", "min", "max", "and", "or", "square_add")
_DTYPES = (dtypes.float16, dtypes.float32, dtypes.int32, dtypes.uint32)


class CommGroupType(Enum):
    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


class CommGroup:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        left_out("CommGroup, which no PopXL op accepts; use `ir.replica_grouping`")


def _problem(t: Tensor, reduction: str | None) -> str | None:
    if reduction is not None and reduction not in _REDUCTIONS:
        raise ValueError(f"Not a valid op: {reduction}. Choose from {', '.join(_REDUCTIONS)}.")
    if reduction == "mul":
        return "PopXL computes the mean for the reduction `mul`. Gather the values and use `prod`."
    if reduction in ("and", "or"):
        return None if t.dtype is dtypes.bool else f"the reduction `{reduction}` needs bool, not {t.dtype.name}."
    return None if t.dtype in _DTYPES else f"collectives take float16, float32, int32 or uint32, not {t.dtype.name}."


def _group(name: str, t: Tensor, group: ReplicaGrouping | None) -> ReplicaGrouping:
    _operands(t=t)
    if group is None:
        return t.ir.replica_grouping()
    if not group.is_const:
        raise NotImplementedError(f"{name} cannot use {group}, which has no single stride.")
    return group


def _rearranged_axis(name: str, t: Tensor, axis: int) -> int:
    if axis < 0:
        refuse(name, f"PopXL mishandles the negative axis {axis}; pass {axis + t.rank}.")
    return _axis(name, t, axis)


def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: Literal["new_axis", "concat", "meta_shape", "auto"] = "auto",
) -> Tensor:
    """The group's tensors in rank order: stacked, joined on `axis`, or as the whole of which they are shards."""
    name = "replicated_all_gather"
    group = _group(name, t, group)
    if not isinstance(axis, int):
        raise ValueError(f"The axis must be an int, not {axis!r}. Pass the group by keyword.")
    if output_shape == "auto":
        output_shape = "meta_shape" if t.meta_shape else "concat"
    if output_shape == "meta_shape":
        axis, shape = 0, t.meta_shape
        if math.ceil(math.prod(shape) / group.group_size) != t.nelms:
            refuse(name, f"{group.group_size} shards like {t} do not make up the meta_shape {shape}.")
    elif output_shape not in ("new_axis", "concat"):
        raise ValueError(f"The output_shape is 'new_axis', 'concat', 'meta_shape' or 'auto', not {output_shape!r}.")
    elif t.rank == 0:
        raise IndexError(f"{name} cannot gather the scalar {t}; reshape it to (1,).")
    elif output_shape == "new_axis":
        if axis > 0:
            refuse(name, f"PopXL scrambles the data for `new_axis` with axis {axis}. Gather on axis 0 and transpose.")
        axis, shape = _rearranged_axis(name, t, axis), (group.group_size, *t.shape)
    else:
        axis = _rearranged_axis(name, t, axis)
        shape = (*t.shape[:axis], group.group_size * t.shape[axis], *t.shape[axis + 1 :])
    op = Op(name, [t], {"group": group, "axis": axis, "shape": shape}, problem=_problem(t, None))
    return op.output(shape, t.dtype, name=derived_name(t, "_all_gathered"))


def _all_reduce(name: str, t: Tensor, op: CollectiveOps, group: ReplicaGrouping | None) -> Op:
    attrs = {"group": _group(name, t, group), "reduction": op}
    return Op("replicated_all_reduce", [t], attrs, name=name, problem=_problem(t, op))


def replicated_all_reduce(t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return _all_reduce("replicated_all_reduce", t, op, group).output_like(t, derived_name(t, "_all_reduce"))


def replicated_all_reduce_(t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return _all_reduce("replicated_all_reduce_", t, op, group).output_in_place()


def _scatter(name: str, t: Tensor, reduction: str | None, group: ReplicaGrouping | None, sharded: bool) -> Tensor:
    group = _group(name, t, group)
    attrs = {"group": group, "reduction": reduction}
    op = Op("replicated_reduce_scatter", [t], attrs, name=name, problem=_problem(t, reduction))
    shape = [math.ceil(t.nelms / group.group_size)]
    return op.output(shape, t.dtype, t.shape if sharded else (), derived_name(t, "_reduce_scattered"))


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Rank `k`'s chunk of the flattened reduction, whose tail is padded with zeros."""
    return _scatter("replicated_reduce_scatter", t, op, group, configure_output_for_replicated_tensor_sharding)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """This replica's shard of a tensor that the whole group holds."""
    return _scatter("replica_sharded_slice", t, None, group, sharded=True)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """This replica's share of `axis`, which is dropped if its length is the group size."""
    name = "replicated_slice"
    group = _group(name, t, group)
    axis = _rearranged_axis(name, t, axis)
    share, remainder = divmod(t.shape[axis], group.group_size)
    if remainder:
        raise ValueError(f"{name} cannot divide an axis of {t.shape[axis]} among {group.group_size} replicas.")
    if share == 1 and axis > 0:
        refuse(name, f"PopXL fails or misorders the other axes when it drops axis {axis}. Move that axis first.")
    shape = t.shape[1:] if share == 1 else (*t.shape[:axis], share, *t.shape[axis + 1 :])
    op = Op(name, [t], {"group": group, "axis": axis}, problem=_problem(t, None))
    return op.output(shape, t.dtype, name=derived_name(t, "_replicated_slice"))


def _across_ipus(name: str, ts: list[Tensor], ipus: list[int] | None, op: CollectiveOps) -> list[Tensor]:
    check_in_graph(gcg(), **{f"ts_{i}": t for i, t in enumerate(ts)})
    problem = _problem(ts[0], op) or _dtype_problem(*ts)
    if ipus is None:
        if any(t._ipu is None for t in ts):
            raise ValueError(f"{name} cannot infer the IPU of every tensor; pass `ipus`.")
        ipus = [t.ipu for t in ts]
    if len(ipus) != len(ts):
        raise ValueError(f"{name} got {len(ts)} tensors and {len(ipus)} IPUs.")
    if op != "add" or len({t.shape for t in ts}) > 1 or len(set(ipus)) < len(ipus):
        refuse(name, "it only adds, and needs tensors of one shape on distinct IPUs.")
    node = Op("all_reduce", [], {"identical": name == "all_reduce_identical_inputs"}, name=name, problem=problem)
    for i, (t, ipu) in enumerate(zip(ts, ipus)):
        node.read(t, ipu, node.tile_set)
        node.output_like(t, f"all_reduce_out_{i}")._ipu = ipu
    return list(node.outputs)


def all_reduce(ts: list[Tensor], ipus: list[int] | None = None, op: CollectiveOps = "add") -> list[Tensor]:
    """The sum of tensors on different IPUs of one replica, on each of those IPUs."""
    return _across_ipus("all_reduce", ts, ipus, op)


def all_reduce_identical_inputs(
    ts: list[Tensor], ipus: list[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Copies of the inputs: on the SDK only the gradient of this op reduces."""
    return _across_ipus("all_reduce_identical_inputs", ts, ipus, op)


def all_reduce_identical_grad_inputs(
    ts: list[Tensor], ipus: list[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    return _across_ipus("all_reduce_identical_grad_inputs", ts, ipus, op)
