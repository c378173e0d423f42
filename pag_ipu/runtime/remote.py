"""Tables that live off the chip, in PopXL remote buffers, and are read and changed a row at a time.

PopXL moves one whole entry of a buffer per load, and the host reaches an entry only through a variable of its own.
So an entry is one row while the variables stay few, and otherwise a page of several.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.control.emission import inputs_like, new_graph, set_outputs
from pag_ipu.core.origin import restoring
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.lookup import real_rows
from pag_ipu.ops.off_chip import off_chip
from pag_ipu.ops.operands import as_tensor, convert
from pag_ipu.ops.shape import reshape
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.weights import Pages

MOST_ENTRIES = 4096

raw = popxl.ops


class RemoteTable:
    """This replica's block of the float32 weight `name`."""

    def __init__(self, executable: Executable, name: str, grouping: Any) -> None:
        data = executable.weights.read(name)
        axis = int(grouping is not None and grouping.num_groups > 1)
        self.shape = data.shape[axis:]
        self.page_rows = -(-self.shape[0] // MOST_ENTRIES)
        pages = Pages([], axis, self.shape[0], self.page_rows)
        with restoring(executable.ir.main_graph):
            contents = pages.divide(data)
            self.buffer = popxl.remote_buffer((self.page_rows, *self.shape[1:]), popxl.float32, len(contents))
            for entry, page in enumerate(contents):
                pages.variables.append(popxl.remote_variable(page, self.buffer, entry, replica_grouping=grouping))
        executable.variables[name] = pages

    def read(self, indices: Tensor) -> Tensor:
        return _load_rows(as_tensor(0.0), indices, table=self, gaps=False)

    def add(self, indices: Tensor, values: Tensor) -> None:
        _add_to_rows(indices, values, table=self)


def _for_each_row(table: RemoteTable, indices: Any, rows: Any, visit: Callable[..., None]) -> Any:
    """Call `visit(rows, position, entry, page, row in the page)` for each index, in a loop. It gives `rows` back."""
    start = raw.init((1,), popxl.int32)
    with restoring(popxl.in_sequence()):
        with new_graph("remote_rows") as graph:
            (position, all_indices), (all_rows,) = inputs_like([start, indices]), inputs_like([rows], by_ref=True)
            index = raw.dynamic_slice(all_indices, position, [0], [1], False)
            entry = raw.reshape(index / table.page_rows, ())
            visit(all_rows, position, entry, raw.remote_load(table.buffer, entry), index % table.page_rows)
            set_outputs([position + 1])
        raw.repeat(graph, indices.shape[0], start, indices, rows)
        return raw.reshape_(rows, rows.shape)


def _emit_load(anchor: Any, indices: Any, table: RemoteTable, gaps: bool) -> Any:
    def copy_out(rows: Any, position: Any, entry: Any, page: Any, row: Any) -> None:
        raw.dynamic_update_(rows, position, raw.dynamic_slice(page, row, [0], [1], False), [0], [1], False)

    rows = raw.init((indices.shape[0], *table.shape[1:]), popxl.float32)
    return _for_each_row(table, real_rows(indices) if gaps else indices, rows, copy_out)


def _emit_add(indices: Any, values: Any, table: RemoteTable) -> tuple[()]:
    def add_in(rows: Any, position: Any, entry: Any, page: Any, row: Any) -> None:
        total = raw.dynamic_slice(page, row, [0], [1], False) + raw.dynamic_slice(rows, position, [0], [1], False)
        raw.remote_store(table.buffer, entry, raw.dynamic_update(page, row, total, [0], [1], False))

    _for_each_row(table, indices, raw.identity(values), add_in)
    return ()


# The anchor is a scalar that is not read. It stands for the table on the tape, and gets its gradient, as rows.
_load_rows = Primitive(
    "remote_rows", _emit_load, lambda call, gradients, needed: [Rows(call.inputs[1], gradients[0]), None], costly=True
)
_add_to_rows = Primitive("remote_add", _emit_add)


def remote_tensor(variable: Variable, anchor: Tensor, dtype: Any, table: Callable[[], Any]) -> Tensor:
    shape = variable.layout.block_shape

    def look_up(indices: Tensor, gaps: bool) -> Tensor:
        rows = _load_rows(anchor, reshape(indices, np.prod(indices.shape, dtype=int)), table=table(), gaps=gaps)
        return convert(reshape(rows, indices.shape + shape[1:]), dtype)

    return off_chip(variable.looked_up_by(look_up), dtype)
