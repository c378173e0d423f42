"""Rows added into a table. Rows that a gather took are read where they came from, as in message passing."""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .layouts import Value as Rows
from .layouts import plain
from .native.code import Code, Pointer, Value
from .native.launch import launch

# Elements. Below this, compiling a kernel takes longer than it could save.
_SMALLEST = 1 << 16
_MOST_TASKS, _AHEAD = 8, 8


class Gathered(NamedTuple):
    table: Rows
    indices: Rows


def _add_rows(code: Code, task: Value, *buffers: Pointer, sizes: Any, width: int) -> None:
    """A task goes through all the indices in order, and adds the rows that fall in its share of the table."""
    (_, targets, values, *sources, table), (count, length, share) = buffers, sizes
    low, high = task * share, code.least(task * share + share, length)

    def places(number: Value) -> tuple[Value, Pointer, Pointer]:
        target, source = (targets + number).index(), (sources[0] + number).index() if sources else number
        return (target >= low) & (target < high), values + source * width, table + target * width

    for number in code.loop(0, count):
        is_own, *rows = places(code.least(number + _AHEAD, count - 1))
        with code.when(is_own):
            for offset in range(0, min(width, 256), 16):
                for row in rows:
                    (row + offset).prefetch()
        is_own, row, total = places(number)
        with code.when(is_own):
            for at, lanes in code.pieces(width, code.lanes):
                (total + at).store((total + at).load(lanes) + (row + at).load(lanes), lanes)


def add_rows(gathered: Gathered | None, check: Any, values: Rows, indices: Rows, **attrs: Any) -> jax.Array | None:
    shape, width = attrs["shape"], math.prod(attrs["shape"][1:])
    is_plain_sum = attrs["whole_slices"] and attrs["reduction"] == "sum" and attrs["axis"] == 0
    if not is_plain_sum or values.dtype != np.float32 or width < 8 or math.prod(values.shape) < _SMALLEST:
        return None
    check(plain(indices), shape[0])
    targets = plain(indices).astype(np.int32)
    operands = [jnp.zeros(shape, np.float32) if attrs["initial"] is None else attrs["initial"], targets]
    if gathered is None:
        operands.append(plain(values))
    else:
        operands += [
            plain(gathered.table),
            plain(gathered.indices).astype(np.int32).clip(0, gathered.table.shape[0] - 1),
        ]
    tasks = min(os.cpu_count() or 1, _MOST_TASKS)
    sizes = (targets.size, shape[0], math.ceil(shape[0] / tasks))
    return launch(_add_rows, operands, [shape], {0: 0}, sizes=sizes, tasks=tasks, width=width)[0]
