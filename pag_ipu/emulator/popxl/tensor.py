"""Tensors, their operators, and the functions that make variables, constants and graph inputs."""

from __future__ import annotations

import math
import operator
import sys
from collections import abc
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Literal, NamedTuple, cast

import numpy as np

from . import dtypes
from ._operators import Operators
from .context import gcg
from .errors import PublicOnly, UndefinedValue, left_out, refuse
from .remote_buffer import RemoteBuffer
from .typing_ import NewAliasAnnotation
from .utils import to_numpy

if TYPE_CHECKING:
    from ._program import Op
    from .graph import Graph
    from .ir import Ir
    from .replica_grouping import ReplicaGrouping

# Numbers, nested lists, NumPy arrays and torch tensors.
HostTensor = Any
HostScalarTensor = Any
TensorLike = Any
RetrievalMode = Literal["one_per_group", "all_replicas"]

# Set by the package, once the ops are defined.
ops = cast("Operators[Tensor]", None)


class TensorSpec(abc.Mapping):
    """A tensor's shape and dtype, which `Ir.create_graph` takes in place of the tensor."""

    def __init__(self, shape: tuple[int, ...], dtype: dtypes.dtype, meta_shape: tuple[int, ...] = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        self.meta_shape = meta_shape

    def to_tuple(self) -> tuple[tuple[int, ...], dtypes.dtype, tuple[int, ...]]:
        return self.shape, self.dtype, self.meta_shape

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(self, self.to_tuple()))

    def __iter__(self) -> Iterator[str]:
        return iter(("shape", "dtype", "meta_shape"))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec({', '.join(f'{key}={value}' for key, value in self.items())})"


class Tensor(PublicOnly):
    """A value in a graph. `==` compares identity, and `+=` overwrites the tensor on the device."""

    _graph: Graph
    _name: str
    _shape: tuple[int, ...]
    _dtype: dtypes.dtype
    _meta_shape: tuple[int, ...]
    _home: Tensor
    _storages: tuple[Tensor, ...]
    _producer: Op | None = None
    _ipu: int | None = None
    _tile_set: str | None = None
    _used = False
    _folded = False

    def __init__(self) -> None:
        raise RuntimeError("A popxl.Tensor cannot be constructed; use `variable`, `constant` or an op.")

    @classmethod
    def _create(
        cls, graph: Graph, name: str, shape: tuple[int, ...], dtype: dtypes.dtype, meta_shape: tuple[int, ...]
    ) -> Tensor:
        self = object.__new__(cls)
        self._graph = graph
        self._name = name
        self._shape = shape
        self._dtype = dtype
        self._meta_shape = meta_shape
        self._home = self
        self._storages = (self,)
        return self

    def _suggest_place(self, ipu: int | None, tile_set: str | None) -> None:
        """A tensor that no op produces lies on the lowest IPU that reads it."""
        if self._producer is None and ipu is not None and (self._ipu is None or ipu < self._ipu):
            self._ipu = ipu
            self._tile_set = tile_set

    @property
    def id(self) -> str:
        return f"{self.scope}/{self._name}" if self.scope else self._name

    @property
    def name(self) -> str:
        return self._name

    @property
    def scope(self) -> str:
        return self._graph.name

    @property
    def dtype(self) -> dtypes.dtype:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """The whole tensor's shape, if this is one replica's shard of it."""
        return self._meta_shape

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self._shape, self._dtype, self._meta_shape)

    @property
    def rank(self) -> int:
        return len(self._shape)

    @property
    def nelms(self) -> int:
        return math.prod(self._shape)

    @property
    def location_info(self) -> Any:
        left_out("location_info, which is one of the SDK's private objects")

    @property
    def ipu(self) -> int:
        if self._ipu is None:
            raise UndefinedValue(f"{self} is on no IPU until an op uses it.")
        return self._ipu

    @property
    def tile_set(self) -> str:
        if self._tile_set is None:
            raise UndefinedValue(f"{self} is on no tile set until an op uses it.")
        return self._tile_set

    @property
    def ir(self) -> Ir:
        return self._graph.ir

    @property
    def in_sync_with_ipu(self) -> bool:
        return True

    def strides(self, shape: Iterable[int] | None = None) -> tuple[int, ...]:
        """The distance in bytes between neighbours along each axis."""
        sizes = self._shape if shape is None else tuple(shape)
        return tuple(self._dtype.as_numpy().itemsize * math.prod(sizes[i + 1 :]) for i in range(len(sizes)))

    @property
    def T(self) -> Tensor:
        return ops.transpose(self)

    @property
    def T_(self) -> Tensor:
        return ops.transpose_(self)

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        return ops.transpose(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        return ops.transpose_(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        return ops.reshape(self, shape)

    def reshape_(self, shape: Iterable[int]) -> Tensor:
        return ops.reshape_(self, shape)

    def flatten(self) -> Tensor:
        return ops.flatten(self)

    def flatten_(self) -> Tensor:
        return ops.flatten_(self)

    def detach(self) -> Tensor:
        return ops.detach(self)

    def detach_(self) -> Tensor:
        return ops.detach_(self)

    def diag(self) -> Tensor:
        if self.rank != 2:
            raise ValueError(f"diag needs a matrix, not {self}.")
        return ops.subsample(self.flatten(), self._shape[1] + 1)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        return ops.ipu_copy(self, destination, source)

    def _ensure_tensor(self, value: TensorLike, dtype: dtypes.dtype | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        t = constant(value, dtype or self._dtype)
        if t.nelms == 0:
            raise ValueError(f"The operand {value!r} has no elements.")
        return t

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self._dtype} {self._shape}]"

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self._shape:
            raise ValueError(f"{self} is a scalar, so it has no length.")
        return self._shape[0]

    def __add__(self, other: TensorLike) -> Tensor:
        return ops.add(self, self._ensure_tensor(other))

    def __radd__(self, other: TensorLike) -> Tensor:
        return ops.add(self._ensure_tensor(other), self)

    def __iadd__(self, other: TensorLike) -> Tensor:
        ops.add_(self, self._ensure_tensor(other))
        return self

    def __sub__(self, other: TensorLike) -> Tensor:
        return ops.sub(self, self._ensure_tensor(other))

    def __rsub__(self, other: TensorLike) -> Tensor:
        return ops.sub(self._ensure_tensor(other), self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return ops.mul(self, self._ensure_tensor(other))

    def __rmul__(self, other: TensorLike) -> Tensor:
        return ops.mul(self._ensure_tensor(other), self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return ops.pow(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return ops.pow(constant(other), self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return ops.div(self, self._ensure_tensor(other))

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return ops.div(self._ensure_tensor(other), self)

    def __mod__(self, other: TensorLike) -> Tensor:
        return ops.fmod(self, self._ensure_tensor(other))

    def __rmod__(self, other: TensorLike) -> Tensor:
        return ops.fmod(self._ensure_tensor(other), self)

    def __neg__(self) -> Tensor:
        return ops.negate(self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(self, self._ensure_tensor(other))

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(self._ensure_tensor(other), self)

    def __and__(self, other: TensorLike) -> Tensor:
        return ops.logical_and(self, self._ensure_tensor(other))

    def __rand__(self, other: TensorLike) -> Tensor:
        return ops.logical_and(self._ensure_tensor(other), self)

    def __or__(self, other: TensorLike) -> Tensor:
        return ops.logical_or(self, self._ensure_tensor(other))

    def __ror__(self, other: TensorLike) -> Tensor:
        return ops.logical_or(self._ensure_tensor(other), self)

    def __invert__(self) -> Tensor:
        return ops.logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        """Ints and slices slice, integer tensors gather on axis 0, and a boolean mask zeroes the rest."""
        if not isinstance(key, (bool, str)):
            parts = key if isinstance(key, tuple) else (key,)
            if all(isinstance(part, (int, slice)) for part in parts):
                return self._sliced(parts)
            if isinstance(key, (Tensor, abc.Iterable)) and not isinstance(key, tuple):
                index = key if isinstance(key, Tensor) else constant(key)
                if index.dtype.is_int:
                    return ops.gather(self, index)
                if index.dtype is dtypes.bool:
                    return ops.where(index, self, constant(0, self._dtype))
        raise TypeError(f"An index is made of ints and slices, or is an integer or boolean tensor; got {key!r}.")

    def _sliced(self, parts: tuple[int | slice, ...]) -> Tensor:
        ranges = [slice(part, part + 1) if isinstance(part, int) else part for part in parts]
        steps = [1 if part.step is None else part.step for part in ranges]
        directions = [max(-1, min(step, 1)) for step in steps]
        result = ops.slice(self, [part.start for part in ranges], [part.stop for part in ranges], directions)
        if steps != directions:
            result = ops.subsample(result, [abs(step) for step in steps])
        dropped = [axis for axis, part in enumerate(parts) if isinstance(part, int)]
        return ops.squeeze(result, dropped) if dropped else result

    __iter__ = None
    __contains__ = None
    __array_ufunc__ = None


class _RemoteEntry(NamedTuple):
    buffer: RemoteBuffer
    offset: int
    sharded: bool


class Variable(Tensor):
    """A tensor that keeps its value from run to run, and that the host can read and write."""

    _data: np.ndarray
    _replica_grouping: ReplicaGrouping
    _retrieval_mode: RetrievalMode
    _remote: _RemoteEntry | None = None
    # The on-chip tensor that stands for a `replica_sharded_variable`.
    _shard: Tensor | None = None
    _in_sync = True

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        return ops.ipu_copy(self, dst, src)

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._replica_grouping

    @property
    def retrieval_mode(self) -> RetrievalMode:
        return self._retrieval_mode

    @property
    def shape_on_replica(self) -> tuple[int, ...]:
        return self._shape

    @property
    def shape_on_host(self) -> tuple[int, ...]:
        """With several groups, there is a leading axis of one value per group."""
        return self._data.shape

    @property
    def in_sync_with_ipu(self) -> bool:
        return self._in_sync


class Constant(Tensor):
    """A tensor whose value is fixed when the graph is built."""

    _data: np.ndarray
    _folded = True

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        return ops.ipu_copy(self, dst, src)


def _as_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if any(size < 0 for size in sizes):
        raise ValueError(f"The shape {sizes} has a negative size.")
    return sizes


def variable(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable of the main graph. With several groups of replicas, `data` holds one value per group on axis 0."""
    graph = gcg()
    if graph is not graph.main_graph:
        raise ValueError(
            f"A variable can be made only in the main graph, not in {graph.name}. "
            "Pass it in as a graph input, or use a constant."
        )
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(f"Invalid retrieval_mode: {retrieval_mode}")
    array = to_numpy(data, dtype, downcast, not isinstance(data, np.memmap), log2_scale, nan_on_overflow)
    grouping = replica_grouping or graph.ir.replica_grouping()
    if isinstance(array, np.memmap) and not grouping.is_const:
        notice = "you have passed np.memmap data and a non-const replica grouping"
        print(f"popxl.variable: {notice}, so the file is copied and will not be updated.", file=sys.stderr)
        array = np.array(array)
    shape = array.shape
    if grouping.num_groups > 1:
        if shape[:1] != (grouping.num_groups,):
            refuse("variable", f"axis 0 of the data, {shape}, must count the {grouping.num_groups} replica groups.")
        shape = shape[1:]
    t = graph._add_tensor(name, shape, dtypes.dtype.as_dtype(array), cls=Variable)
    t._data = array
    t._replica_grouping = grouping
    t._retrieval_mode = retrieval_mode or "one_per_group"
    return t


def remote_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable that lives in one entry of a remote buffer."""
    t = variable(data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow)
    t._remote = _RemoteEntry(remote_buffer, offset, sharded=False)
    return t


def remote_replica_sharded_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A remote variable of which each replica's buffer holds one flat shard."""
    if gcg().ir.replication_factor == 1:
        raise ValueError("A replica sharded variable needs a replication factor greater than 1.")
    t = variable(data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow)
    if remote_buffer.meta_shape not in ((), t.shape):
        raise ValueError(
            f"Remote buffer {remote_buffer.remote_buffer_id} has the meta_shape {remote_buffer.meta_shape}, "
            f"so it cannot hold shards of shape {t.shape}."
        )
    remote_buffer.meta_shape = t.shape
    t._remote = _RemoteEntry(remote_buffer, offset, sharded=True)
    return t


def replica_sharded_buffer(
    shape: tuple[int, ...],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A remote buffer for shards of variables whose shape on the host is `shape`."""
    grouping = (replica_grouping or gcg().ir.replica_grouping()).const_rg
    shards = grouping.group_size if shard_over is None else shard_over
    if grouping.group_size % shards:
        raise ValueError(f"shard_over, {shards}, must divide the replica group size, {grouping.group_size}.")
    whole = tuple(shape[1:] if grouping.num_groups > 1 else shape)
    buffer = RemoteBuffer((math.ceil(math.prod(whole) / shards),), dtype, entries)
    buffer.meta_shape = whole
    buffer._shard_over = shards
    return buffer


def replica_sharded_variable(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """A remote sharded variable, and this replica's shard of it, which stays on the chip between runs."""
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    buffer = replica_sharded_buffer(array.shape, dtypes.dtype.as_dtype(array), replica_grouping, shard_over)
    t = remote_replica_sharded_variable(array, buffer, 0, dtype, name, downcast, replica_grouping, retrieval_mode)
    shard = t._shard = gcg()._add_tensor(f"{t.name}_rts", buffer.tensor_shape, t.dtype, buffer.meta_shape)
    return t, shard


def constant(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A constant of the current graph."""
    array = to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    t = gcg()._add_tensor(name, array.shape, dtype or dtypes.dtype.as_dtype(array), cls=Constant)
    t._data = array
    return t


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph. With `by_ref`, writes to it reach the caller's tensor."""
    graph = gcg()
    t = graph._add_tensor(name, _as_shape(shape), dtype, tuple(meta_shape or ()))
    graph._inputs.append(t)
    if by_ref:
        graph._by_ref_inputs.add(t)
    return t


def graph_output(t: Tensor) -> None:
    """Append an output to the current graph."""
    graph = gcg()
    ops.utils.check_in_graph(graph, t=t)
    graph._outputs.append(t)


if TYPE_CHECKING:
    TensorByRef = Tensor
else:
    TensorByRef = NewAliasAnnotation("TensorByRef", Tensor)
