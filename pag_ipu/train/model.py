"""Everything that a trainer keeps on the device, and the parameters as its functions see them."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from typing import Any, Mapping, Sequence

import numpy as np
import optree

from pag_ipu.backend import popxl
from pag_ipu.core.deferred import deferred
from pag_ipu.core.primitive import linear
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import as_dtype, as_tensor, convert, widen
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.parameters import Parameters, State, matching
from pag_ipu.runtime.store import Store
from pag_ipu.train.update.buckets import Holders
from pag_ipu.train.update.sharded_optimizer import ChunkLayout

# Nothing reads its result unless the table is used whole, so it costs neither code nor memory.
_cast_table = linear(
    "cast",
    lambda table, dtype: popxl.ops.cast(table, dtype),
    lambda g, table, dtype: Rows(g.indices, widen(g.values)) if isinstance(g, Rows) else widen(g),
    passes_rows=True,
)


class Model(Parameters):
    """The parameters, with the untrained state and the optimiser's beside them. Floats are kept in float32.

    Attributes:
        halves: the names of the parameters that are computed with in float16.
        trained: those that the optimiser updates.
        slots: for each of those, the variables of its optimiser state.
        prefix: what the names of that state begin with in the store, which several trainers may share.
    """

    def __init__(self, store: Store, params: Any, state: Any, sharded: Any, remote: Any, offload: Any) -> None:
        """It is ready for use after `choose`."""
        self.replicas, self.prefix = store.replicas, ""
        super().__init__(store, params, sharded, None if state is None else State(store, state))
        self.layouts = {name: variable.layout for name, variable in self.variables.items()}
        given = zip(self.names, optree.tree_leaves(params))
        self._given_half = {name for name, leaf in given if getattr(leaf, "dtype", None) == np.float16}
        self.remote = set(matching("remote", remote, self.names))
        self.offloaded = {x for x in matching("offload", offload, self.names) if 0 not in self.layouts[x].shape}
        self.offloaded -= self.remote
        for name, variable in self.variables.items():
            table, offloaded = variable.name if name in self.remote else None, name in self.offloaded
            self.variables[name] = dataclasses.replace(variable, table=table, offloaded=offloaded)
            store.variables[variable.name] = self.variables[name]
        self._trained_by_any: set[str] = set()
        self._sharers = itertools.count(1)

    def shared(self) -> Model:
        """The same arrays for another trainer, which makes choices of its own."""
        other = copy.copy(self)
        other.prefix = f"shared{next(self._sharers)}/"
        return other

    def choose(self, dtype: Any, sparse: Any, frozen: Any, trainable: Any) -> None:
        if dtype is not None and not as_dtype(dtype).is_floating_point:
            raise TypeError(f"dtype must be float16 or float32, not {as_dtype(dtype).name}")
        floats = [name for name in self.names if self.layouts[name].dtype.kind == "f"]
        self.half = dtype is not None and as_dtype(dtype) == popxl.float16
        self.halves = set(floats) if self.half else self._given_half if dtype is None else set()
        wanted = set(self.names if trainable is None else matching("trainable", trainable, self.names))
        wanted -= set(matching("frozen", frozen, self.names))
        self.trained = [name for name in floats if name in wanted and 0 not in self.layouts[name].shape]
        self._trained_by_any.update(self.trained)
        self.sparse = set(matching("sparse", sparse, self.names)) | self.remote
        for name in sorted(self.sparse):
            layout = self.layouts[name]
            if name not in floats or not layout.shape or 0 in layout.shape:
                raise ValueError(f"sparse parameter {name!r} must be a float table, not {layout.dtype}{layout.shape}")
            if name in self.offloaded:
                raise ValueError(f"offload= loads all of {name!r}, which is sparse; remote= loads only its rows")
        self.slots: dict[str, dict[str, Variable]] = {}

    def _held_as(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if dtype.kind == "f" else dtype

    def held_name(self, executable: Executable, name: str) -> str:
        """A float16 weight that nobody trains needs no master copy on the device."""
        variable = self.variables[name]
        is_halved = name in self.halves and name not in self._trained_by_any
        return executable.halved(variable.name) if is_halved else variable.name

    def holders(self, name: str) -> Holders:
        return Holders(self.replicas, self.layouts[name].grouping)

    def is_divided(self, name: str) -> bool:
        return any(isinstance(variable.layout, ChunkLayout) for variable in self.slots[name].values())

    def arguments(
        self, executable: Executable, blocks: Mapping[str, Tensor], state: Sequence[Tensor], args: Sequence[Any]
    ) -> list[Any]:
        """Floats are in the dtype of the computation."""
        computed = {name: self._as_computed(executable, name, master) for name, master in blocks.items()}
        return super().arguments(executable, computed, state, args)

    def _as_computed(self, executable: Executable, name: str, master: Tensor) -> Tensor:
        """A sparse parameter is cast after each lookup."""
        variable = self.variables[name]
        dtype = popxl.float16 if name in self.halves else as_dtype(variable.dtype)
        if variable.table is not None:
            return executable.table(variable.table).as_tensor(master, dtype)
        if variable.offloaded:
            return executable.off_chip(self.held_name(executable, name)).as_tensor(master, dtype)
        if master.dtype == dtype:
            return as_tensor(master)
        if name not in self.sparse:
            return deferred(master, dtype, lambda: convert(master, dtype))
        table = deferred(master, dtype, lambda: _cast_table(master, dtype=dtype))
        table._value.variable = variable.looked_up_by(lambda rows, gaps: convert(take(master, rows, 0, gaps), dtype))
        return table
