"""Updating only the rows of a table that were looked up."""

from __future__ import annotations

from typing import Any, Mapping, Protocol

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.origin import placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.ops.inplace import overwrite
from pag_ipu.ops.lookup import NO_ROW, index_add, take
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.train.update import Piece, Slots

_sort = Primitive("sort", lambda x: popxl.ops.topk(x, x.shape[0], 0, False, True))
_add_rows = Primitive(
    "add_rows", lambda table, indices, values: popxl.ops.var_updates.sparse_accumulate_(table, values, indices)
)


def merge_duplicates(rows: Rows) -> Rows:
    """The same gradient with each row named once. The places that this frees have `NO_ROW` and zeros."""
    count = len(rows.indices)
    if count == 1:
        return Rows(rows.indices, widen(rows.values))
    indices, order = _sort(rows.indices)
    first = indices != ops.concat([np.array([-1], np.int32), indices[:-1]])
    # A running maximum, by doubling, gives each place the start of its run. PopXL's cumsum is quadratic.
    start = ops.where(first, np.arange(count, dtype=np.int32), 0)
    for shift in (2**power for power in range((count - 1).bit_length())):
        start = ops.maximum(start, ops.concat([ops.zeros(shift, np.int32), start[:-shift]]))
    destination = index_add(ops.zeros(count, np.int32), order, start)
    summed = index_add(ops.zeros(rows.values.shape), destination, widen(rows.values))
    return Rows(ops.where(first, indices, NO_ROW), summed)


def per_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(-1, *[1] * (like.ndim - 1))


class Table(Protocol):
    def read(self, indices: Tensor) -> Tensor: ...

    def add(self, indices: Tensor, values: Tensor) -> None: ...


class OnChip:
    """A table in a PopXL variable."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def read(self, indices: Tensor) -> Tensor:
        return widen(take(as_tensor(self._variable), indices, axis=0))

    def add(self, indices: Tensor, values: Tensor) -> None:
        overwrite(self._variable, _add_rows, indices, convert(values, self._variable.dtype))


class RowPiece(Piece):
    """The rows that a gradient names. The others keep their weights and their optimiser state."""

    def __init__(self, name: str, gradient: Rows, table: Table, slots: Mapping[str, Table]) -> None:
        self._table, self._slot_tables = table, slots
        with placed(ipu_holding(gradient.values)):
            indices, values = merge_duplicates(gradient)
            state_rows = self._state_rows(indices)
            self._named = per_row(state_rows != NO_ROW, values)
            # The free places add zeros to row 0, since PopXL has no index that is safe to ignore.
            self._indices, self._slot_indices = (ops.where(x == NO_ROW, 0, x) for x in (indices, state_rows))
            held = {slot: table.read(self._slot_indices) for slot, table in slots.items()}
            super().__init__(name, values, self._table.read(self._indices), held)

    def _state_rows(self, indices: Tensor) -> Tensor:
        """Where the optimiser state of these rows is, or `NO_ROW` if another replica has it."""
        return indices

    def counted(self, x: Tensor) -> Tensor:
        return ops.where(self._named, x, 0)

    def commit(self, change: Tensor, slots: Slots, go: Tensor | None) -> None:
        wanted = self._named if go is None else self._named & go
        self._subtract(ops.where(wanted, change, 0))
        for slot, new in slots.items():
            self._slot_tables[slot].add(self._slot_indices, ops.where(wanted, new - self.slots[slot], 0))

    def _subtract(self, change: Tensor) -> None:
        self._table.add(self._indices, -change)
