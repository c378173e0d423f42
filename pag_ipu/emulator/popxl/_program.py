"""The ops of a graph, and the one function that adds them.

A tensor is a storage seen through views. Its `_home` is the tensor that says where its elements live: itself if it
owns a storage or is a view, and the overwritten tensor's home if it is the result of an in-place op. `_storages` are
the owners underneath. Ops are kept in creation order, which respects both data and `in_sequence` edges.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence, Tuple

from .context import get_current_context
from .errors import PublicOnly, popart_exception, refuse, user_line

if TYPE_CHECKING:
    from .dtypes import dtype
    from .graph import Graph
    from .tensor import Tensor

Shape = Tuple[int, ...]

# The SDK evaluates these functions on the host when all their inputs are constants.
_FOLDED = {
    *("add", "sub", "mul", "div", "fmod", "floor", "prod", "cast", "identity", "detach", "gather", "groupedgather"),
    *("concat", "concat_", "reshape", "reshape_", "slice", "slice_", "transpose"),
}


class Op:
    """One operation. `kind` selects its lowering, and `name` is the PopXL function that made it."""

    __slots__ = (
        "kind",
        "name",
        "graph",
        "index",
        "inputs",
        "positional",
        "attrs",
        "outputs",
        "writes",
        "is_view",
        "after",
        "ipu",
        "tile_set",
        "line",
        "problem",
    )

    def __init__(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        writes: tuple[int, ...] = (),
        problem: str | None = None,
    ) -> None:
        """Append an op to the current graph.

        Args:
            attrs: keywords of the lowering. Those that are tensors become inputs too, after the positional ones.
            writes: positions of the inputs that the op overwrites.
            problem: a fault that the SDK finds only when it compiles, so making a `Session` raises it.
        """
        context = get_current_context()
        self.graph: Graph = context.graph
        self.kind = kind
        self.name = name or kind
        if self.graph.ir._compiled:
            refuse(self.name, "this Ir already has a Session, so it can take no more ops.")
        self.index = len(self.graph._ops)
        self.attrs = attrs or {}
        self.positional = len(inputs)
        self.inputs: tuple[Tensor, ...] = (*inputs, *(v for v in self.attrs.values() if is_tensor(v)))
        self.outputs: tuple[Tensor, ...] = ()
        self.writes = writes
        self.is_view = False
        self.ipu = context.ipu_id
        self.tile_set = "io" if context.io_tile_set else "compute"
        self.line = user_line()
        self.problem = problem
        self.after = context._predecessors(self)
        self.graph._ops.append(self)
        for t in self.inputs:
            t._used = True
            t._suggest_place(self.ipu, self.tile_set)
        for hook in (*context._hooks.values(), *self.graph._hooks.values()):
            hook(PublicOnly())

    def read(self, t: Tensor, ipu: int | None, tile_set: str | None) -> None:
        """Add a positional input that is read somewhere other than where the op runs."""
        self.inputs += (t,)
        self.positional += 1
        t._used = True
        t._suggest_place(ipu, tile_set)

    def output(self, shape: Iterable[int], dtype: dtype, meta_shape: Shape = (), name: str | None = None) -> Tensor:
        """Add a result with a storage of its own."""
        t = self.graph._add_tensor(name or f"{self.name}_out", tuple(shape), dtype, meta_shape)
        t._producer = self
        t._ipu = self.ipu
        t._tile_set = self.tile_set
        t._folded = self.name in _FOLDED and all(x._folded for x in self.inputs)
        self.outputs += (t,)
        return t

    def output_like(self, t: Tensor, name: str | None = None) -> Tensor:
        return self.output(t.shape, t.dtype, t.meta_shape, name)

    def output_in_place(self) -> Tensor:
        """Add a result that overwrites the first input."""
        target = self.inputs[0]
        t = self.output_like(target)
        t._home = target._home
        t._storages = target._storages
        t._folded = False
        self.writes = (0,)
        return t

    def output_view(self, shape: Iterable[int], meta_shape: Shape = (), name: str | None = None) -> Tensor:
        """Add a result that shares its elements with the inputs."""
        t = self.output(shape, self.inputs[0].dtype, meta_shape, name)
        t._storages = tuple(dict.fromkeys(storage for x in self.inputs for storage in x._storages))
        self.is_view = True
        return t

    @property
    def is_erased(self) -> bool:
        """Whether making a session on the SDK folds or replaces this op, and forgets its place in `in_sequence`."""
        return self.kind == "conv_transpose" or any(t._folded for t in self.outputs)

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return self.attrs.get("graphs", ())

    def error(self, reason: str) -> popart_exception:
        return popart_exception(f"{self}: {reason}")

    def __str__(self) -> str:
        return f"{self.name} at {self.line[0]}:{self.line[1]}"


def is_tensor(value: object) -> bool:
    return hasattr(type(value), "_suggest_place")


def derived_name(t: Tensor, suffix: str) -> str:
    """A name after `t`'s, bounded so that a long chain of ops does not grow it for ever."""
    return t.name[-100:] + suffix
