"""The kernels that are in memory. Each is freed with the last program that calls it.

XLA cannot forget a handler, so it knows only one, which finds a call's kernel in `TABLE` by the key in its header.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

# Rows of a key and an address. A search starts at the key modulo their number, and a free row has the key 0.
ROWS = 1 << 16
TABLE = np.zeros((ROWS, 2), np.uint64)

_by_key: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()
# The next program is likely to call these too.
_recent: collections.OrderedDict[int, Kernel] = collections.OrderedDict()
_MOST_RECENT = 64
_recordings: list[set[Kernel]] = []
_for_good: set[Kernel] = set()


class Kernel:
    """`tasks` is what the function that wrote it returned."""

    def __init__(self, key: int, library: Any, tasks: Any) -> None:
        self.key, self.tasks = key, tasks
        row = next((row % ROWS for row in range(key, key + ROWS) if not TABLE[row % ROWS, 0]), None)
        if row is None:
            raise MemoryError(f"The programs that are alive have {ROWS} kernels among them, which is the limit.")
        TABLE[row] = key, library["task"]
        weakref.finalize(self, _free, row, library).atexit = False
        _by_key[key] = self


def _free(row: int, library: Any) -> None:
    TABLE[row, 0] = 0
    library.close()


def find(key: int) -> Kernel | None:
    return _by_key.get(key)


def use(kernel: Kernel) -> None:
    for recorded in _recordings:
        recorded.add(kernel)
    _recent[kernel.key] = kernel
    _recent.move_to_end(kernel.key)
    if len(_recent) > _MOST_RECENT:
        _recent.popitem(last=False)


@contextlib.contextmanager
def recording() -> Iterator[set[Kernel]]:
    """The kernels that are used in the block. Keep them for as long as the program that was traced in it."""
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def keep_for_good(kernels: Iterable[Kernel]) -> None:
    """For a run that goes on with nobody waiting for its end."""
    _for_good.update(kernels)
