"""Updating only the rows of a table that were looked up."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.inplace import in_place, overwrite
from pag_ipu.ops.lookup import NO_ROW, index_add, take
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.replicas import per_replica
from pag_ipu.runtime.remote import RemoteTable
from pag_ipu.train.update.buckets import Holders
from pag_ipu.train.update.dense import EMA, Access, Part, Slots, whole_of

_sort = Primitive("sort", lambda x: popxl.ops.topk(x, x.shape[0], 0, False, True))
_add_rows = in_place(
    "add_rows", lambda table, indices, values: popxl.ops.var_updates.sparse_accumulate_(table, values, indices)
)


def merge_duplicates(rows: Rows) -> tuple[Rows, Tensor]:
    """The same gradient with each row named once, and where each was. The freed places have `NO_ROW` and zeros."""
    count = len(rows.indices)
    if count == 1:
        return Rows(rows.indices, widen(rows.values)), ops.arange(1)
    indices, order = _sort(rows.indices)
    first = indices != ops.concat([np.array([-1], np.int32), indices[:-1]])
    # A running maximum, by doubling, gives each place the start of its run. PopXL's cumsum is quadratic.
    start = ops.where(first, np.arange(count, dtype=np.int32), 0)
    for shift in (2**power for power in range((count - 1).bit_length())):
        start = ops.maximum(start, ops.concat([ops.zeros(shift, np.int32), start[:-shift]]))
    destination = index_add(ops.zeros(count, np.int32), order, start)
    summed = index_add(ops.zeros(rows.values.shape), destination, widen(rows.values))
    return Rows(ops.where(first, indices, NO_ROW), summed), order


def _rows_of(table: Any, indices: Tensor, change: Callable[[Tensor], Tensor]) -> Access:
    """A write adds `change` of the rows' difference."""
    # The free places add zeros to row 0, since PopXL has no index that is safe to ignore.
    indices, read = ops.where(indices == NO_ROW, 0, indices), []

    def load() -> Tensor:
        read.append(widen(take(as_tensor(table), indices, axis=0)))
        return read[-1]

    def store(new: Tensor) -> Tensor:
        return widen(overwrite(table, _add_rows, indices, convert(change(new - read[-1]), table.dtype)))

    return Access(load, store)


def _only_where(named: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: ops.where(named.reshape(-1, *[1] * (x.ndim - 1)), x, 0)


def sparse_part(
    name: str, gradient: Rows, table: Any, slots: Mapping[str, Any], holders: Holders | None = None
) -> Part:
    """The rows that a gradient names. The others keep their weights and optimiser state, but all the average moves.

    With `holders`, each row's change is worked out by the one of them that keeps that row's optimiser state.
    """
    (indices, values), _ = merge_duplicates(gradient)
    own = indices
    if holders is not None:
        length = next(len(held) for slot, held in slots.items() if slot != EMA)
        local = indices - per_replica(holders.ranks) * length
        own = ops.where((indices != NO_ROW) & (local >= 0) & (local < length), local, NO_ROW)
    counted = _only_where(own != NO_ROW)
    weight = _rows_of(table, indices, counted if holders is None else lambda x: holders.all_reduce(counted(x)))
    held = {slot: whole_of(x) if slot == EMA else _rows_of(x, own, counted) for slot, x in slots.items()}
    return Part(name, values, weight, held, values.shape, values.ndim, False, counted=counted, copies=holders and 1)


def remote_part(
    name: str,
    gradient: Rows,
    variable: Variable,
    slots: Mapping[str, Variable],
    table_of: Callable[[Any], RemoteTable],
    looked_up: Tensor | None,
) -> Part:
    """The same where the weights and slots are columns of remote tables, whose entries move whole.

    `looked_up` has the indices as the reverse walk gave them, unless other replicas' have joined those.
    """
    (indices, values), order = merge_duplicates(gradient)
    tables = list(dict.fromkeys(table_of(held.table) for held in (variable, *slots.values())))
    columns: Slots = {}

    def column(held: Variable) -> Access:
        return Access(lambda: columns[held.name], lambda new: columns.update({held.name: new}) or new)

    def load() -> Tensor:
        for table in tables:
            loaded = table.already_loaded(looked_up) if looked_up is not None else None
            entries = table.read(indices) if loaded is None else take(loaded, order, axis=0)
            columns.update({held.name: entries[:, place] for place, held in enumerate(table.columns)})
        return columns[variable.name]

    def store(weight: Tensor) -> Tensor:
        columns[variable.name] = weight
        for table in tables:
            table.write(indices, ops.stack([columns[held.name] for held in table.columns], axis=1))
        return weight

    held, counted = {slot: column(x) for slot, x in slots.items()}, _only_where(indices != NO_ROW)
    return Part(name, values, Access(load, store), held, values.shape, values.ndim, False, counted=counted)
