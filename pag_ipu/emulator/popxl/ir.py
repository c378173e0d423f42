"""The program: a main graph, its subgraphs and its replication."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, List, Literal, Tuple

from . import _settings
from .errors import PublicOnly, left_out
from .graph import Graph
from .module import Module
from .replica_grouping import ReplicaGrouping
from .tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output

if TYPE_CHECKING:
    from .remote_buffer import RemoteBuffer
    from .streams import DeviceToHostStream, HostToDeviceStream

_IR_NUMBERS = itertools.count()
_BY_REF_SEQUENCES = (List[TensorByRef], Tuple[TensorByRef])


class Ir(PublicOnly):
    """A program that runs on each of `replication` replicas."""

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        # With PopDist, a session's streams are those of this process's replicas only.
        self._instances = _settings.processes if replication == "popdist" else 1
        # As `backend.spreading` has it.
        self._spreading = "own" if replication == "popdist" else "alike"
        # Set for the programs of pag_ipu, which may leave no two writes to the scheduler.
        self._orders_all_calls = False
        self._id = next(_IR_NUMBERS)
        self._compiled = False
        self._cache_dir = os.environ.get("POPXL_CACHE_DIR")
        # The SDK has these among its private options.
        self._nan_on_overflow = False
        self._stochastic_rounding = False
        self._tensor_numbers = itertools.count()
        self._main_graph = Graph._create(self, "")
        self._subgraphs: list[Graph] = []
        self._remote_buffers: list[RemoteBuffer] = []
        self._num_host_transfers = 1
        self.replication_factor = _settings.count_replicas() if replication == "popdist" else replication

    @property
    def id(self) -> int:
        return self._id

    @property
    def main_graph(self) -> Graph:
        return self._main_graph

    @property
    def num_host_transfers(self) -> int:
        """How many times each stream is moved in one run."""
        return self._num_host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._num_host_transfers = self._setting("num_host_transfers", value)

    @property
    def replication_factor(self) -> int:
        return self._replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        self._replicas = self._setting("replication_factor", value)

    @property
    def instance_replication_factor(self) -> int:
        return self._replicas // self._instances

    def _setting(self, name: str, value: int) -> int:
        if self._compiled:
            raise RuntimeError(f"{self} already has a Session, so its {name} cannot change.")
        if value < 1 or value != int(value):
            raise ValueError(f"The {name} must be a positive integer, not {value}.")
        return int(value)

    def create_graph(self, fn: Callable[..., Any] | Module, *args: Any, **kwargs: Any) -> Graph:
        """Call `fn` once to build a subgraph. Tensors and specs among the arguments become its inputs."""
        if isinstance(fn, Module):
            name, signature = type(fn).__qualname__, inspect.signature(fn.build)
        elif callable(fn) and hasattr(fn, "__qualname__"):
            name, signature = fn.__qualname__, inspect.signature(fn)
        else:
            raise TypeError(f"create_graph needs a function or a popxl.Module, not {type(fn)}.")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"The arguments do not match the signature of {name}: {error}.") from error
        bound.apply_defaults()

        with self.create_empty_graph(name) as graph:
            for key, value in bound.arguments.items():
                bound.arguments[key] = _with_graph_inputs(signature.parameters[key], value)
            result = fn(*bound.args, **bound.kwargs)
            outputs = [] if result is None else [result] if isinstance(result, Tensor) else result
            if not isinstance(outputs, Iterable) or not all(isinstance(t, Tensor) for t in outputs):
                raise ValueError(f"{name} must return None, a tensor or a flat sequence of tensors, not {result!r}.")
            if iter(outputs) is outputs:
                raise ValueError(f"{name} returned an iterator, whose tensors the SDK would drop. Return a tuple.")
            for t in outputs:
                graph_output(t)
        return graph

    def create_empty_graph(self, name: str | None = None) -> Graph:
        base = (name or "graph").replace(".<locals>", "")
        graph = Graph._create(self, f"{base}_subgraph({len(self._subgraphs)})")
        self._subgraphs.append(graph)
        return graph

    def dot_checkpoint(self, check: str, save_dir: Path | str | None = None) -> None:
        left_out("dot_checkpoint, which draws the SDK's private ops")

    def _streams(self, kind: str) -> set[Any]:
        graphs = (self._main_graph, *self._subgraphs)
        return {op.attrs["stream"] for graph in graphs for op in graph._ops if op.kind == kind}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """The streams that some op stores to."""
        return self._streams("host_store")

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """The streams that some op loads from."""
        return self._streams("host_load")

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas that lie `stride` apart; by default, as large as the stride allows."""
        return ReplicaGrouping._from_params(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: list[int]) -> ReplicaGrouping:
        """The grouping that puts replica `r` in group `assignment[r]`."""
        return ReplicaGrouping._from_assignment(self, assignment)

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Ir):
            raise TypeError(f"A popxl.Ir cannot be compared with {type(value)}.")
        return self is value

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"


def _with_graph_inputs(parameter: inspect.Parameter, value: Any) -> Any:
    """An argument of `create_graph`, with its tensors replaced by inputs of the current graph."""
    hint = parameter.annotation
    if isinstance(hint, str) and "TensorByRef" in hint:
        raise TypeError(
            f"The annotation of `{parameter.name}` is a string, so the SDK would miss its TensorByRef and pass it by "
            "value. Remove `from __future__ import annotations`, or use `graph_input(by_ref=True)`."
        )
    by_ref = hint is TensorByRef
    if isinstance(value, (Tensor, TensorSpec)):
        return graph_input(value.shape, value.dtype, parameter.name, by_ref, value.meta_shape)
    if parameter.kind is parameter.VAR_KEYWORD:
        items = value
    elif isinstance(value, (tuple, list)):
        items = {f"{parameter.name}_{i}": item for i, item in enumerate(value)}
        if parameter.kind is not parameter.VAR_POSITIONAL:
            by_ref = hint in _BY_REF_SEQUENCES
    else:
        return value
    are_tensors = [isinstance(item, (Tensor, TensorSpec)) for item in items.values()]
    if not any(are_tensors):
        return value
    if not all(are_tensors):
        raise TypeError(f"The argument `{parameter.name}` mixes tensors with other values: {value}.")
    inputs = {name: graph_input(t.shape, t.dtype, name, by_ref, t.meta_shape) for name, t in items.items()}
    return inputs if isinstance(value, dict) else list(inputs.values())
