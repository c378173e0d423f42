"""Updating only the rows of a table that were looked up."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.origin import placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.inplace import overwrite
from pag_ipu.ops.lookup import NO_ROW, index_add, take
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.runtime.remote import RemoteTable
from pag_ipu.train.update.dense import EMA, Piece, Slots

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


def _read(table: Any, indices: Tensor) -> Tensor:
    return widen(take(as_tensor(table), indices, axis=0))


def _add(table: Any, indices: Tensor, values: Tensor) -> None:
    overwrite(table, _add_rows, indices, convert(values, table.dtype))


class RowPiece(Piece):
    """The rows that a gradient names, of tables in variables. The others keep their weights and optimiser state.

    The average of the weights is the exception: all of it moves at every step.
    """

    def __init__(self, name: str, gradient: Rows, table: Any, slots: Mapping[str, Any]) -> None:
        with placed(ipu_holding(gradient.values)):
            indices, values = merge_duplicates(gradient)
            state_rows = self._state_rows(indices)
            self._named = per_row(state_rows != NO_ROW, values)
            # The free places add zeros to row 0, since PopXL has no index that is safe to ignore.
            self._indices, self._slot_indices = (ops.where(x == NO_ROW, 0, x) for x in (indices, state_rows))
            super().__init__(name, values, table, slots)
        self.is_whole = False
        self._loaded: Slots = {}

    def _state_rows(self, indices: Tensor) -> Tensor:
        """Where the optimiser state of these rows is, or `NO_ROW` if another replica has it."""
        return indices

    def counted(self, x: Tensor) -> Tensor:
        return ops.where(self._named, x, 0)

    def read(self) -> tuple[Tensor, Tensor]:
        self._weight = _read(self.variable, self._indices)
        return self._weight, self.gradient

    def load(self, slot: str) -> Tensor:
        self._loaded[slot] = super().load(slot) if slot == EMA else _read(self.slots[slot], self._slot_indices)
        return self._loaded[slot]

    def store(self, slot: str, new: Tensor) -> None:
        if slot == EMA:
            super().store(slot, new)
        else:
            _add(self.slots[slot], self._slot_indices, self.counted(new - self._loaded[slot]))

    def commit(self, weight: Tensor) -> Tensor:
        self._move(self.counted(weight - self._weight))
        return widen(as_tensor(self.variable))

    def _move(self, change: Tensor) -> None:
        _add(self.variable, self._indices, change)


class RemoteRowPiece(Piece):
    """The same where the weights and slots are columns of remote tables, whose entries move whole."""

    def __init__(
        self,
        name: str,
        gradient: Rows,
        variable: Variable,
        slots: Mapping[str, Variable],
        table: Callable[[Any], RemoteTable],
    ) -> None:
        with placed(ipu_holding(gradient.values)):
            self._indices, values = merge_duplicates(gradient)
            super().__init__(name, values, variable, slots)
        self.is_whole = False
        self._tables = list(dict.fromkeys(table(held.table) for held in (variable, *slots.values())))
        self._columns: Slots = {}

    def counted(self, x: Tensor) -> Tensor:
        return ops.where(per_row(self._indices != NO_ROW, x), x, 0)

    def read(self) -> tuple[Tensor, Tensor]:
        for table in self._tables:
            entries = table.read(self._indices)
            self._columns.update({column.name: entries[:, place] for place, column in enumerate(table.columns)})
        return self._columns[self.variable.name], self.gradient

    def load(self, slot: str) -> Tensor:
        return self._columns[self.slots[slot].name]

    def store(self, slot: str, new: Tensor) -> None:
        self._columns[self.slots[slot].name] = new

    def commit(self, weight: Tensor) -> Tensor:
        self._columns[self.variable.name] = weight
        for table in self._tables:
            table.write(self._indices, ops.stack([self._columns[column.name] for column in table.columns], axis=1))
        return weight
