"""Evaluation on any number of examples: the runs that take them, in a few shapes, and their exact mean."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from pag_ipu.core import trees
from pag_ipu.runtime.arguments import Marked
from pag_ipu.train.batches import BatchType, Division, Mean

# Each shape holds this many times the examples of the next, so a million examples need at most seven programs.
_RATIO = 8


class Run(NamedTuple):
    """Examples for one run. If there are fewer than micro-batches and replicas, all of those get the same one."""

    start: int
    stop: int
    copies: int = 1


def runs_for(count: int, pieces: int, batch_size: int | None) -> Iterator[Run]:
    sizes = [pieces * _RATIO**power for power in reversed(range(count.bit_length()))]
    if batch_size is not None:
        largest = max(batch_size // pieces, 1) * pieces
        sizes = [largest, *[size for size in sizes if size < largest]]
    start = 0
    for size in sizes:
        while count - start >= size:
            yield Run(start, start + size)
            start += size
    yield from (Run(index, index + 1, pieces) for index in range(start, count))


def example_count(batch: BatchType) -> int | None:
    """None unless the arrays that are divided agree on it."""
    counts = {part.shape[0] for part in batch.parts if part.divided}
    return counts.pop() if len(counts) == 1 else None


def batch_for(run: Run, args: Sequence[Any], batch: BatchType, arrays: Sequence[np.ndarray]) -> Any:
    return batch.structure.unflatten(
        Marked(array[run.start : run.stop].repeat(run.copies, 0), kept=part.kept) if part.divided else leaf
        for leaf, array, part in zip(trees.leaves_of(args), arrays, batch.parts)
    )


def _is_mean(x: Any) -> bool:
    return type(x) is Mean


def merged(runs: Sequence[Run], division: Division, summaries: Sequence[np.ndarray], auxes: Sequence[Any]) -> Any:
    """The loss and aux as if one run had taken all the examples. Each of `auxes` is as `Division.stacked` gives it."""
    examples = np.array([run.stop - run.start for run in runs], np.float64)
    # After the loss, a summary has the count of a `Mean`.
    weights = np.array([x[1] / run.copies if len(x) > 1 else n for x, run, n in zip(summaries, runs, examples)])
    loss = np.dot([x[0] for x in summaries], weights / weights.sum()) if weights.sum() else 0

    def merge(*stacks: Any) -> Any:
        if _is_mean(stacks[0]):
            sums = [
                [x.sum((1, 2), np.float64, keepdims=True) / run.copies for x in mean] for mean, run in zip(stacks, runs)
            ]
            return division.combined(Mean(*map(sum, zip(*sums))), False)
        parts = [division.combined(x, False) if run.copies == 1 else x[0, 0, 0] for x, run in zip(stacks, runs)]
        if stacks[0].ndim > 3:
            return np.concatenate(parts)
        return np.float32(np.dot(parts, examples / examples.sum())) if stacks[0].dtype.kind == "f" else np.sum(parts)

    leaves, structures = zip(*[trees.split(aux, _is_mean) for aux in auxes])
    return np.float32(loss), structures[0].unflatten(map(merge, *leaves))


def combined(division: Division, stacked: Any, several: bool, copies: int) -> Any:
    """A leaf of aux, from a run in which each example came so many times in a row."""
    x = division.combined(stacked, several)
    if copies == 1 or _is_mean(stacked):
        return x
    return x[::copies] if x.ndim else x if x.dtype.kind == "f" else x // copies
