"""The lookup into a table whose rows are divided among replicas."""

from __future__ import annotations

import operator
from typing import Any

from pag_ipu.core.origin import op
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.collectives import all_gather, reduce_scatter
from pag_ipu.ops.creation import cast, zeros
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import NO_ROW, checked_indices, take
from pag_ipu.ops.operands import as_tensor
from pag_ipu.ops.replicas import Group, as_grouping, replica_index
from pag_ipu.ops.shape import reshape


def _check_unambiguous(table: Tensor) -> None:
    """What is computed from a parameter has no layout, and all the replicas may be the wrong guess."""
    for name, variable in current_scope().parameters.items():
        layout = variable.layout
        if layout.grouping not in (None, as_grouping(None)) and layout.block_shape[layout.axis] == len(table):
            raise ValueError(
                f"the table is not a parameter as it was given, so its group is unknown, and {name!r} has blocks of "
                f"its length over {layout.grouping}; pass group= and num_rows="
            )


@op
def sharded_gather(table: Any, indices: Any, *, group: Any = None, num_rows: int | None = None) -> Tensor:
    """`whole[indices]`, where `table` is this replica's block of the rows of `whole`. Each replica has its own indices.

    Rank k of `group` holds the k-th block of `ceil(num_rows / G)` rows. For a parameter of `compile` or a `Trainer`,
    both are known. Otherwise they default to all the replicas and to full blocks. The gradient stays rows.

    For K indices and rows of D elements, a replica receives K(G-1) indices and K·D(G-1) elements, and as many
    elements again in the backward pass.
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
    if grouping.size == 1:
        return take(table, indices, axis=0)
    local = all_gather(reshape(indices, -1), group=grouping, axis=0) - replica_index(grouping) * block
    mine = (local >= 0) & (local < block)
    # Others' rows are marked as no row at all, so that a sparse optimiser does not count them as looked up.
    rows = take(table, where(mine, local, NO_ROW), axis=0, gaps=True)
    rows = where(reshape(mine, (-1, *[1] * (table.ndim - 1))), rows, 0)
    return reshape(cast(reduce_scatter(rows, group=grouping, axis=0), table.dtype), (*indices.shape, *table.shape[1:]))
