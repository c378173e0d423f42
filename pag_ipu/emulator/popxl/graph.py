"""Graphs: lists of ops with inputs and outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from . import dtypes
from .context import _Hooks, get_current_context
from .errors import PublicOnly, left_out, popart_exception
from .tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from ._program import Op
    from .ir import Ir


class Graph(PublicOnly):
    """`Ir.main_graph`, or a subgraph from `Ir.create_graph`. Inside `with graph:`, new ops are added to it."""

    _ir: Ir
    _name: str
    _ops: list[Op]
    _tensors: dict[str, Tensor]
    _inputs: list[Tensor]
    _outputs: list[Tensor]
    _by_ref_inputs: set[Tensor]
    _hooks: _Hooks
    _made_by_autodiff = False
    # Whether its gradient graph must be given to `autodiff`.
    _needs_own_gradient = False

    def __init__(self) -> None:
        raise TypeError("A popxl.Graph cannot be constructed; use `ir.create_graph` or `ir.create_empty_graph`.")

    @classmethod
    def _create(cls, ir: Ir, name: str) -> Graph:
        self = object.__new__(cls)
        self._ir = ir
        self._name = name
        self._ops = []
        self._tensors = {}
        self._inputs = []
        self._outputs = []
        self._by_ref_inputs = set()
        self._hooks = _Hooks()
        return self

    def _add_tensor(
        self,
        name: str | None,
        shape: tuple[int, ...],
        dtype: dtypes.dtype,
        meta_shape: tuple[int, ...] = (),
        cls: type[Tensor] = Tensor,
    ) -> Any:
        if not isinstance(dtype, dtypes.dtype):
            raise TypeError(f"A popxl.dtype is needed, not {dtype!r}.")
        if dtype is dtypes.float8_143 or dtype is dtypes.float8_152:
            left_out("float8")
        base = unique = "/".join((*get_current_context()._name_scope, name or "t"))
        while unique in self._tensors:
            unique = f"{base}__t{next(self._ir._tensor_numbers)}"
        t = self._tensors[unique] = cls._create(self, unique, shape, dtype, meta_shape)
        return t

    @property
    def name(self) -> str:
        return self._name

    @property
    def id(self) -> str:
        return self._name

    @property
    def ir(self) -> Ir:
        return self._ir

    @property
    def main_graph(self) -> Graph:
        return self._ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {t.name: t for t in self._inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(dict.fromkeys(graph for op in self._ops for graph in op.called_graphs))

    def get_tensor(self, tensor_id: str) -> Tensor:
        prefix = f"{self._name}/" if self._name else ""
        t = self._tensors.get(tensor_id[len(prefix) :])
        if t is None or t.id != tensor_id:
            raise popart_exception(f"{self} has no tensor with the id {tensor_id!r}.")
        return t

    def register_op_created_hook(self, fn: Callable[[Any], Any]) -> int:
        """Call `fn` for each op added to this graph. Its argument is private to the SDK, so here it is opaque."""
        return self._hooks.add(fn)

    def remove_op_created_hook(self, handle: int) -> None:
        self._hooks.remove(handle)

    def __contains__(self, value: Tensor) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"A graph contains only popxl.Tensor objects, not {type(value)}.")
        return value._graph is self

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Graph):
            raise TypeError(f"A popxl.Graph cannot be compared with {type(value)}.")
        return self is value

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"

    def __enter__(self) -> Graph:
        get_current_context().push_graph(self)
        return self

    def __exit__(self, *exc: object) -> None:
        get_current_context().pop_graph()
