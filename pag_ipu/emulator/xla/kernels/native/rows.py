"""For kernels that finish a row at a time: each task's share of the rows, and accurate sums along one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .code import Code, Value
from .vectors import accurate_sums

# Elements. Below the first, compiling a kernel takes longer than it could save; the second is one task's share.
_SMALLEST, _TASK = 1 << 14, 1 << 14


def suits(x: jax.Array) -> bool:
    return x.size >= _SMALLEST and x.shape[-1] >= 8


def _share(width: int) -> int:
    return max(_TASK // width, 8)


def own_rows(code: Code, task: Value, rows: int, width: int) -> Iterator[Value]:
    return code.loop(task * _share(width), code.least((task + 1) * _share(width), rows))


def count_tasks(rows: int, width: int) -> int:
    return math.ceil(rows / _share(width))


def row_sums(code: Code, width: int, number: int, terms: Callable[[Any, int], Sequence[Value]]) -> list[Value]:
    """`number` sums along a row, each in every lane. `terms(at, count)` gives their terms for one register."""
    whole = width - width % code.lanes
    totals = accurate_sums(code, 0, whole, code.lanes, number, lambda at: terms(at, code.lanes))
    for total, term in zip(totals, terms(whole, width - whole) if whole < width else ()):
        total.add(term, width - whole)
    return list(map(code.total, totals))
