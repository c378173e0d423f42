"""Groups of replicas, and each replica's place in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import current_record
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.inplace import resident
from pag_ipu.ops.operands import as_dtype, as_tensor, convert
from pag_ipu.ops.placement import current_ipu


@dataclass(frozen=True)
class Group:
    """Replicas in groups of `size`, whose members are `stride` apart. By default, as many as the stride allows."""

    stride: int = 1
    size: int | None = None

    def __post_init__(self) -> None:
        for field, number in (("stride", self.stride), ("size", 1 if self.size is None else self.size)):
            if not isinstance(number, (int, np.integer)) or number < 1:
                raise ValueError(f"a Group's {field} must be a positive integer, not {number!r}")


@dataclass(frozen=True)
class Grouping:
    """A `Group` for a known number of replicas."""

    replicas: int
    stride: int
    size: int

    @property
    def ranks(self) -> list[int]:
        """Each replica's rank within its group."""
        return [replica // self.stride % self.size for replica in range(self.replicas)]

    @property
    def leaders(self) -> list[int]:
        """For each replica, the first member of its group."""
        return [replica - rank * self.stride for replica, rank in enumerate(self.ranks)]

    def to_popxl(self) -> Any:
        return popxl.gir().replica_grouping(stride=self.stride, group_size=self.size)


def as_grouping(group: Any, replicas: int | None = None) -> Grouping:
    """Resolve None, a `Group` or PopXL's grouping, by default for the graph being built."""
    if not replicas and current_scope().no_replicas:
        raise NotImplementedError(current_scope().no_replicas)
    replicas = replicas or current_record().graph.ir.replication_factor
    if group is None:
        group = Group()
    if isinstance(group, popxl.ReplicaGrouping):
        if not group.is_const:
            raise ValueError("collectives need a grouping with one stride, and this one is irregular")
        group = Group(group.stride, group.group_size)
    if not isinstance(group, (Group, Grouping)):
        raise TypeError(f"a group is a pag.Group or a popxl.ReplicaGrouping, not a {type(group).__name__}")
    size = int(group.size or max(replicas // group.stride, 1))
    if replicas % (group.stride * size):
        raise ValueError(f"groups of {size} with stride {group.stride} do not divide {replicas} replicas")
    return Grouping(replicas, int(group.stride) if size > 1 else 1, size)


def _emit_deal(numbers: Any) -> Any:
    # Every replica offers the same list, and replica r is dealt the sum of the r-th entries.
    dealt = popxl.ops.collectives.replicated_reduce_scatter(numbers, "add")
    return popxl.ops.reshape(popxl.ops.div(dealt, popxl.constant(numbers.shape[0], numbers.dtype)), ())


_deal = Primitive("deal", _emit_deal, collective=True)


def per_replica(numbers: Sequence[int], times: np.ndarray | None = None) -> Tensor:
    """An int32 scalar that is `numbers[r]` on replica r; or that `times` an array of integers, in the array's dtype."""
    plain = np.array(numbers, np.int32)
    data = plain if times is None else np.multiply.outer(plain.astype(times.dtype), times)
    if len(set(numbers)) == 1:
        return as_tensor(data[0])
    scope = current_scope()
    # A raw subgraph cannot see the main graph's variables.
    if not scope.in_reach:
        dealt = _deal(as_tensor(plain))
        return dealt if times is None else convert(dealt, as_dtype(data.dtype)) * times
    key = ("replica numbers", data.shape, data.tobytes(), current_ipu())

    def variable() -> Any:
        return popxl.variable(data, name="replica", replica_grouping=popxl.gir().replica_grouping(group_size=1))

    if key not in scope.shared:
        scope.shared[key] = resident(key, variable, data.shape[1:], as_dtype(data.dtype))._value
    return Tensor(scope.shared[key])


@op
def replica_index(group: Any = None) -> Tensor:
    """This replica's rank within its group, as an int32 scalar."""
    return per_replica(as_grouping(group).ranks)
