"""Memory for a program's large temporaries that lasts from one run to the next.

XLA asks the system for its temporaries at each run, and past 32 MB every page of them is a fault. But it lays a
temporary in any donated array whose contents are dead. So a large program takes spare arrays that it never reads, and
gives them back from a kernel that writes nothing and runs last. A spare array that XLA does not use takes no memory.

Large results are written to spare arrays too. The caller gets that very memory, which is spare again once dropped.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..popxl._analysis import Summary
from ..popxl.graph import Graph
from ..popxl.tensor import Tensor
from .kernels.native.launch import launch

# In words of four bytes. The C library keeps a total below the second for reuse by itself.
_SMALLEST, _SMALLEST_TOTAL = 1 << 16, 1 << 23

# Only the latest program keeps its arrays, by their positions, so that idle ones hold no memory.
_kept: weakref.WeakKeyDictionary[Any, dict[int, jax.Array]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _words(t: Tensor) -> int:
    return t.nelms * np.dtype(t.dtype.as_numpy()).itemsize // 4


def _most_live(summary: Summary, outputs: Sequence[Tensor], callees: dict[Graph, Counter[int]]) -> Counter[int]:
    """For each size, the most tensors that are live at once."""
    live: set[Tensor] = set()
    sizes: Counter[int] = Counter()
    most: Counter[int] = Counter()

    def need(tensors: Sequence[Tensor]) -> None:
        for storage in {storage for t in tensors for storage in t._storages} - live:
            if storage._producer is not None and _words(storage) >= _SMALLEST:
                live.add(storage)
                sizes[_words(storage)] += 1

    need(outputs)
    for op in reversed(summary.live_ops):
        need(op.inputs)
        most |= sum((callees[graph] for graph in op.called_graphs), sizes)
        for t in live.intersection(op.outputs):
            live.remove(t)
            sizes[_words(t)] -= 1
    return most


def plan(summaries: dict[Graph, Summary], main: Graph) -> list[int]:
    """The sizes of the spare arrays. `summaries` has each graph after those that it calls."""
    counts: dict[Graph, Counter[int]] = {}
    for graph, summary in summaries.items():
        counts[graph] = _most_live(summary, graph._outputs, counts)
    # One more of each size, since XLA's order of ops is not quite the graph's.
    sizes = sorted([*counts[main].elements(), *counts[main]])
    return sizes if sum(sizes) >= _SMALLEST_TOTAL else []


def _blank(*buffers: Any) -> int:
    return 0


def blanks(sizes: Sequence[int], after: Sequence[jax.Array] = ()) -> list[jax.Array]:
    """Arrays of undefined contents, which exist only once all of `after` does."""
    waits = [x for x in after if x.dtype != np.float16]
    return launch(_blank, waits, [(size,) for size in sizes]) if sizes else []


def opaque(x: jax.Array) -> jax.Array:
    """`x`, of four bytes an element, as a value that XLA cannot fuse across."""
    return launch(_blank, [x.view(np.float32)], [x.shape], {0: 0})[0].view(x.dtype)


def take(owner: Any, count: int, make: Callable[[], list[jax.Array]]) -> list[jax.Array]:
    with _lock:
        arrays = _kept.pop(owner, {})
        _kept.clear()
    if len(arrays) < count:
        arrays = dict(enumerate(make())) | arrays
    return [arrays[position] for position in range(count)]


def keep(owner: Any, arrays: dict[int, jax.Array]) -> None:
    with _lock:
        _kept[owner] = arrays


def drop(owner: Any) -> None:
    _kept.pop(owner, None)


def can_lend(shape: tuple[int, ...], dtype: Any) -> bool:
    return dtype == np.float32 and math.prod(shape) >= _SMALLEST


class Loan:
    """A flat result as memory that NumPy may read and write. Nothing else holds that array meanwhile."""

    def __init__(self, owner: Any, position: int, array: jax.Array, shape: tuple[int, ...]) -> None:
        self._owner, self._position, self._array = weakref.ref(owner), position, array.block_until_ready()
        data = array.unsafe_buffer_pointer(), False
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": array.dtype.str, "data": data}

    def __del__(self) -> None:
        # Without the lock, which this thread may be holding when the collector runs.
        owner = self._owner()
        if owner is not None:
            _kept.get(owner, {})[self._position] = self._array
