"""Everything that a trainer keeps on the device, and the parameters as its functions see them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Mapping, Sequence

import numpy as np
import optree

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core import trees
from pag_ipu.core.primitive import linear
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import as_dtype, as_tensor, convert, device_array, widen
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.parameters import Layout, Parameters, leaf_names, matching
from pag_ipu.runtime.remote import RemoteTable, remote_tensor
from pag_ipu.train.buckets import Holders
from pag_ipu.train.divided import ChunkLayout

# Nothing reads its result unless the table is used whole, so it costs neither code nor memory.
_cast_table = linear(
    "cast",
    lambda table, dtype: popxl.ops.cast(table, dtype),
    lambda g, table, dtype: Rows(g.indices, widen(g.values)) if isinstance(g, Rows) else widen(g),
    passes_rows=True,
)


def _master(leaf: Any) -> Any:
    return np.asarray(leaf, np.float32) if getattr(leaf, "dtype", None) == np.float16 else leaf


def weight_key(path: str) -> str:
    """The name in `Weights` of the array that a checkpoint has under `path`."""
    return path[len("params/") :] if path.startswith("params/") else f"<{path}>"


class Model(Parameters):
    """The parameters, with the untrained state and the optimiser's beside them.

    Attributes:
        arrays: the layout of each array, by its path in a checkpoint.
        trained: the names of the parameters that the optimiser updates.
    """

    def __init__(
        self, params: Any, state: Any, replicas: int, dtype: Any, sharded: Any, sparse: Any, remote: Any, frozen: Any
    ) -> None:
        super().__init__(optree.tree_map(_master, params), sharded, replicas)
        self.replicas = replicas
        self.half = dtype is not None and as_dtype(dtype) == popxl.float16
        if dtype is not None and not as_dtype(dtype).is_floating_point:
            raise TypeError(f"dtype must be float16 or float32, not {as_dtype(dtype).name}")
        floats = [name for name in self.names if self.layouts[name].dtype.kind == "f"]
        given = dict(zip(self.names, optree.tree_leaves(params)))
        given_half = {name for name in floats if dtype is None and getattr(given[name], "dtype", None) == np.float16}
        self.halves = set(floats) if self.half else given_half
        fixed = set(matching("frozen", frozen, self.names))
        self.trained = [name for name in floats if name not in fixed and 0 not in self.layouts[name].shape]
        self.remote = set(matching("remote", remote, self.names))
        self.sparse = set(matching("sparse", sparse, self.names)) | self.remote
        for name in sorted(self.sparse):
            layout = self.layouts[name]
            if name not in floats or not layout.shape or 0 in layout.shape:
                raise ValueError(f"sparse parameter {name!r} must be a float table, not {layout.dtype}{layout.shape}")

        self.arrays: dict[str, Layout | ChunkLayout] = {f"params/{name}": self.layouts[name] for name in self.names}
        self.slots: dict[str, list[str]] = {}
        self.has_state = state is not None
        leaves, self.state_structure = optree.tree_flatten(state)
        self.state_paths = [f"state/{name}" for name in leaf_names(self.state_structure)]
        if len(set(self.state_paths)) < len(leaves):
            raise ValueError("two leaves of state have the same name, since a name is a path joined by dots")
        for path, leaf in zip(self.state_paths, leaves):
            self.add(path, leaf)

    def holders(self, name: str) -> Holders:
        return Holders(self.replicas, self.layouts[name].grouping)

    def add(self, path: str, value: Any) -> None:
        """Keep one more array, the same on every replica."""
        array = np.array(device_array(value), order="C")
        self.arrays[path] = Layout(array.shape, array.dtype)
        self.weights.write({weight_key(path): array})

    def add_slots(self, name: str, slots: Mapping[str, float], divided: bool) -> None:
        """Keep optimiser state for a parameter. With `divided`, each of its holders keeps a part."""
        layout: Layout | ChunkLayout = dataclasses.replace(self.layouts[name], dtype=np.dtype(np.float32))
        if divided and self.holders(name).size > 1 and name not in self.remote:
            layout = ChunkLayout(self.layouts[name], self.holders(name), by_rows=name in self.sparse)
        self.slots[name] = list(slots)
        for slot, first in slots.items():
            self.arrays[f"optimizer/{slot}/{name}"] = layout
            # Zeros take no memory until they are written.
            array = np.full(layout.host_shape, first, np.float32) if first else np.zeros(layout.host_shape, np.float32)
            self.weights.write({weight_key(f"optimizer/{slot}/{name}"): array})

    def is_divided(self, name: str) -> bool:
        return any(isinstance(self.arrays[f"optimizer/{slot}/{name}"], ChunkLayout) for slot in self.slots[name])

    def read(self, path: str) -> np.ndarray:
        """A whole copy."""
        return self.arrays[path].from_blocks(self.weights.read(weight_key(path)))

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.weights.write({weight_key(path): self.arrays[path].to_blocks(array) for path, array in arrays.items()})

    def get_state(self) -> Any:
        return trees.unflatten(self.state_structure, [self.read(path) for path in self.state_paths])

    def set_state(self, state: Any) -> None:
        arrays = {}
        for path, leaf in zip(self.state_paths, trees.leaves_like("state", state, self.state_structure)):
            layout = self.arrays[path]
            arrays[path] = device_array(leaf, layout.dtype)
            if arrays[path].shape != layout.shape:
                raise ValueError(f"{path} has shape {layout.shape}, but the new value has {arrays[path].shape}")
        self.write(arrays)

    def held(self, executable: Executable, path: str) -> Tensor:
        """This replica's part of an array, in the program being built."""
        return executable.variable(weight_key(path), self.arrays[path].variable_grouping())

    def variable(self, executable: Executable, name: str) -> Tensor:
        if name not in self.remote:
            return super().variable(executable, name)
        self.building = executable
        return as_tensor(0.0)

    def table(self, executable: Executable, path: str) -> RemoteTable:
        """An array of a remote parameter, in the program being built."""
        cache = executable.tables
        if ("remote", path) not in cache:
            cache["remote", path] = RemoteTable(executable, weight_key(path), self.arrays[path].variable_grouping())
        return cache["remote", path]

    def state_variables(self, executable: Executable) -> list[Tensor]:
        return [self.held(executable, path) for path in self.state_paths]

    def as_computed(self, name: str, master: Tensor) -> Tensor:
        """A parameter in the dtype that it is computed in. A sparse one is cast after each lookup."""
        seen = master
        if name in self.remote:
            dtype = popxl.float16 if name in self.halves else popxl.float32
            table = functools.partial(self.table, self.building, f"params/{name}")
            seen = remote_tensor(Variable(name, self.layouts[name]), master, dtype, table)
        elif name in self.halves and name in self.sparse:
            seen = _cast_table(master, dtype=popxl.float16)
            seen._value.variable = Variable(
                name,
                self.layouts[name],
                look_up=lambda indices, gaps: convert(take(master, indices, 0, gaps), popxl.float16),
            )
        elif name in self.halves:
            seen = convert(master, popxl.float16)
        return self.described(name, Tensor(seen._value))

    def call_arguments(self, masters: Mapping[str, Tensor], state: Sequence[Tensor], args: Sequence[Any]) -> list[Any]:
        """`params`, then `state` if there is any, then `args` with their floats in the dtype of the computation."""
        params = self.nest({name: self.as_computed(name, masters[name]) for name in self.names})
        fresh = [Tensor(x._value) for x in state]
        states = [trees.unflatten(self.state_structure, fresh)] if self.has_state else []
        return [params, *states, *[self._as_computed_data(argument) for argument in args]]

    def _as_computed_data(self, argument: Any) -> Any:
        if not self.half or not any(isinstance(leaf, Tensor) for leaf in optree.tree_leaves(argument)):
            return argument
        return optree.tree_map(lambda x: ops.cast(x, np.float16) if x.dtype == popxl.float32 else x, argument)

    def arguments(self, executable: Executable, args: Sequence[Any]) -> list[Any]:
        return self.call_arguments(self.variables(executable), self.state_variables(executable), args)
