"""The lookup into a table whose rows are divided among replicas."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pag_ipu.core.origin import op
from pag_ipu.core.scope import current_scope
from pag_ipu.core.state import has_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.collectives import all_gather, all_to_all, reduce_scatter
from pag_ipu.ops.creation import arange, cast, zeros
from pag_ipu.ops.faults import FAULT, flag_fault
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import NO_ROW, checked_indices, take
from pag_ipu.ops.operands import as_tensor, known_data
from pag_ipu.ops.replicas import Group, Grouping, as_grouping, replica_index
from pag_ipu.ops.shape import reshape, sum
from pag_ipu.ops.sorting import argsort


def _check_unambiguous(table: Tensor) -> None:
    """What is computed from a parameter has no layout, and all the replicas may be the wrong guess."""
    for name, variable in current_scope().parameters.items():
        layout = variable.layout
        if layout.grouping not in (None, as_grouping(None)) and layout.block_shape[layout.axis] == len(table):
            raise ValueError(
                f"the table is not a parameter as it was given, so its group is unknown, and {name!r} has blocks of "
                f"its length over {layout.grouping}; pass group= and num_rows="
            )


def _by_broadcast(table: Tensor, indices: Tensor, group: Grouping) -> Tensor:
    local = all_gather(indices, group=group, axis=0) - replica_index(group) * len(table)
    mine = (local >= 0) & (local < len(table))
    # Others' rows are marked as no row at all, so that a sparse optimiser does not count them as looked up.
    rows = take(table, where(mine, local, NO_ROW), axis=0, gaps=True)
    rows = where(reshape(mine, (-1, *[1] * (table.ndim - 1))), rows, 0)
    return cast(reduce_scatter(rows, group=group, axis=0), table.dtype)


def _by_exchange(table: Tensor, indices: Tensor, group: Grouping, capacity: int) -> Tensor:
    """Each rank is sent `capacity` requests, padded with `NO_ROW`, and sends as many rows back."""
    count, owners = len(indices), indices // len(table)
    # The keys all differ, so the order is the same on any device.
    order = argsort(owners * count + arange(count))
    bounds = sum(owners < reshape(arange(group.size + 1), (-1, 1)), axis=1)
    starts, ends = bounds[:-1], bounds[1:]
    if has_state(FAULT):
        flag_fault(ends - starts > capacity, IndexError, f"more than capacity={capacity} indices lie on one rank")
    in_order = reshape(starts, (-1, 1)) + arange(capacity)
    asked = in_order < reshape(ends, (-1, 1))
    local = take(indices - owners * len(table), take(order, where(asked, in_order, 0), axis=0), axis=0)
    requests = all_to_all(reshape(where(asked, local, NO_ROW), -1), group=group)
    rows = all_to_all(take(table, requests, axis=0, gaps=True), group=group)
    slots = argsort(order) - take(starts, owners, axis=0)
    return take(rows, owners * capacity + where(slots < capacity, slots, 0), axis=0)


def _check_capacity(capacity: int, indices: Tensor, block: int, ranks: int) -> None:
    known = known_data(indices)
    needed = -(-indices.size // ranks) if known is None else np.bincount(known.ravel() // block, minlength=1).max()
    if capacity < needed:
        raise ValueError(
            f"capacity is {capacity}, but one of the {ranks} ranks has at least {needed} of the {indices.size} indices"
        )


@op
def sharded_gather(
    table: Any, indices: Any, *, group: Any = None, num_rows: int | None = None, capacity: int | None = None
) -> Tensor:
    """`whole[indices]`, where `table` is this replica's block of the rows of `whole`. Each replica has its own indices.

    Rank k of `group` holds the k-th block of `ceil(num_rows / G)` rows. For a parameter of `compile` or a `Trainer`,
    both are known. Otherwise they default to all the replicas and to full blocks. The gradient stays rows.

    For K indices and rows of D elements, a replica receives K(G-1) indices and K·D(G-1) elements, and as many
    elements again in the backward pass. `capacity` is a promise that at most so many of a replica's indices lie on any
    one rank, repeats included. Then G·capacity indices and rows travel by `all_to_all` instead. A broken promise is a
    fault, as an index out of range is.
    """
    table = as_tensor(table)
    if not table.ndim:
        raise ValueError(f"the table must have rows, but is {table._value}")
    block, layout = len(table), table._value.variable.layout if table._value.variable else None
    if layout is None and group is None:
        _check_unambiguous(table)
    if layout is not None and layout.axis != 0:
        raise ValueError(f"the table must be sharded on axis 0, not on axis {layout.axis}")
    if group is None and layout is not None and num_rows in (None, layout.shape[0]):
        group = layout.grouping or Group(size=1)
    grouping = as_grouping(group)
    if layout is not None and layout.grouping is not None:
        if grouping != layout.grouping or num_rows not in (None, layout.shape[0]):
            raise ValueError(f"the table has {layout.shape[0]} rows, sharded over {layout.grouping}; pass neither")
        num_rows = layout.shape[0]
    num_rows = block * grouping.size if num_rows is None else operator.index(num_rows)
    if -(-num_rows // grouping.size) != block:
        raise ValueError(f"{num_rows} rows over {grouping.size} replicas do not make blocks like {table._value}")

    indices = checked_indices(indices, num_rows)
    if not indices.size or not table.size:
        return zeros((*indices.shape, *table.shape[1:]), table.dtype)
    if capacity is not None:
        _check_capacity(operator.index(capacity), indices, block, grouping.size)
    if grouping.size == 1:
        return take(table, indices, axis=0)
    flat = reshape(indices, -1)
    if capacity is None:
        rows = _by_broadcast(table, flat, grouping)
    else:
        rows = _by_exchange(table, flat, grouping, min(operator.index(capacity), indices.size))
    return reshape(rows, (*indices.shape, *table.shape[1:]))
