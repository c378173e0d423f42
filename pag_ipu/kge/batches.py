"""What the host sends for each step. A batch follows from the seed and the step alone, so a resumed run is the same.

Axis 0 of every array is divided among the replicas. With G replicas, replica i holds shard i, which is the i-th block
of `ceil(entities / G)` rows.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Iterator, NamedTuple

import numpy as np

from pag_ipu.kge.recipe import Recipe


class Pooled(NamedTuple):
    """Any triples on any replica, with negatives that all share, or with none for the softmax over all entities."""

    triples: Any
    negatives: Any


class Bucketed(NamedTuple):
    """A replica's b triples, whose heads it holds. They are ordered by the shard of the tail, b / G for each.

    Attributes:
        rows: what the replica reads from its shard. Its heads come first. Then for each peer come that peer's tails,
            each followed by its negatives if those are shared. Unshared negatives come last, for every triple.
        triples: in the numbers of the whole graph.
        weights: of each triple's loss, which make up for drawing equally from buckets that are not equal.
        candidates: the entities that a triple is set against: (candidates,) if shared, and else (b, negatives).
        log_counts: for how many entities each of those stands.
    """

    rows: Any
    triples: Any
    weights: Any
    candidates: Any
    log_counts: Any


def blank_batch(recipe: Recipe, replicas: int) -> Pooled | Bucketed:
    """Zeros in the shapes of a batch."""
    triples = np.zeros((recipe.batch, 3), np.int32)
    if not recipe.bucketed:
        return Pooled(triples, np.zeros(recipe.negatives, np.int32) if recipe.negatives else None)
    shared = recipe.sampling == "shared"
    rows = np.zeros(2 * recipe.batch + recipe.negatives * (1 if shared else recipe.batch), np.int32)
    shape = (recipe.batch + recipe.negatives,) if shared else (recipe.batch, recipe.negatives)
    weights = np.zeros(recipe.batch, np.float32)
    return Bucketed(rows, triples, weights, np.zeros(shape, np.int32), np.zeros(shape, np.float32))


class Batches:
    """Shuffles the triples for each epoch, and goes through them in order."""

    def __init__(self, triples: np.ndarray, entities: int, recipe: Recipe, steps: int) -> None:
        self._triples, self._entities, self._recipe, self._steps = triples, entities, recipe, steps

    def _order(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(self._triples))

    def _batch(self, order: np.ndarray, step: int, rng: np.random.Generator) -> Pooled | Bucketed:
        size, count = self._recipe.batch, self._recipe.negatives
        triples = self._triples[order[np.arange(step * size, (step + 1) * size) % len(order)]]
        return Pooled(triples, rng.integers(self._entities, size=count).astype(np.int32) if count else None)

    def _from(self, first: int) -> Iterator[Pooled | Bucketed]:
        for epoch in range(first // self._steps, self._recipe.epochs):
            order = self._order(np.random.default_rng([self._recipe.seed, epoch]))
            for step in range(max(first - epoch * self._steps, 0), self._steps):
                yield self._batch(order, step, np.random.default_rng([self._recipe.seed, epoch, step + 1]))

    def starting_at(self, first: int) -> Iterator[Pooled | Bucketed]:
        """The batches from step `first` to the end. A thread prepares each while the one before it is in use."""
        batches = self._from(first)
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = thread.submit(next, batches, None)
                yield batch


class BucketedBatches(Batches):
    """BESS (Cattaneo et al., 2022): every pair of shards has the same number of triples in a step."""

    def __init__(self, triples: np.ndarray, entities: int, recipe: Recipe, steps: int, replicas: int) -> None:
        super().__init__(triples, entities, recipe, steps)
        self._replicas, self._block = replicas, -(-entities // replicas)
        self._firsts = np.arange(replicas) * self._block
        self._lengths = np.minimum(entities - self._firsts, self._block)
        if self._lengths[-1] < 1:
            raise ValueError(f"{entities} entities leave the last of {replicas} shards empty; use fewer --replicas")
        buckets = (triples[:, 0] // self._block * replicas + triples[:, 2] // self._block).astype(np.uint32)
        self._by_bucket = np.argsort(buckets, kind="stable").astype(np.uint32)
        self._sizes = np.bincount(buckets, minlength=replicas**2)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._each = recipe.batch // replicas**2
        self._weights = np.repeat(self._sizes / self._sizes.mean(), self._each).astype(np.float32)

        # How often an entity is expected among a triple's candidates: as a uniform draw, or as another's tail.
        shards = np.arange(entities) // self._block
        if recipe.sampling == "shared":
            as_tail = np.bincount(triples[:, 2], self._each / replicas / self._sizes[buckets], entities)
            expected = recipe.negatives / replicas**2 / self._lengths[shards] + as_tail
        else:
            expected = recipe.negatives / replicas / self._lengths[shards]
        self._log_counts = -np.log(expected).astype(np.float32)

    def _order(self, rng: np.random.Generator) -> np.ndarray:
        order = self._by_bucket.copy()
        for start, size in zip(self._starts, self._sizes):
            rng.shuffle(order[start : start + size])
        return order

    def _batch(self, order: np.ndarray, step: int, rng: np.random.Generator) -> Bucketed:
        shards, each, firsts = self._replicas, self._each, self._firsts[:, None]
        turns = np.arange(step * each, (step + 1) * each) % np.maximum(self._sizes, 1)[:, None]
        triples = self._triples[order.take(self._starts[:, None] + turns, mode="clip")]
        # An empty bucket has triples of no weight, between the first rows of its shards.
        for bucket in np.flatnonzero(self._sizes == 0):
            triples[bucket] = self._firsts[bucket // shards], 0, self._firsts[bucket % shards]
        heads, tails = (triples[..., column].reshape(shards, shards, each) for column in (0, 2))

        def draw(groups: int, count: int) -> np.ndarray:
            return firsts + rng.integers(self._lengths[:, None], size=(groups, shards, count))

        if self._recipe.sampling == "shared":
            candidates = np.concatenate([tails, draw(shards, self._recipe.negatives // shards**2)], 2)
            read, candidates = [heads, candidates.swapaxes(0, 1)], candidates.reshape(-1)
        else:
            candidates = draw(self._recipe.batch, self._recipe.negatives // shards)
            read = [heads, tails.swapaxes(0, 1), candidates.swapaxes(0, 1)]
            candidates = candidates.reshape(self._recipe.batch, -1)
        rows = np.concatenate([part.reshape(shards, -1) for part in read], 1) - firsts
        rows, candidates = rows.reshape(-1).astype(np.int32), candidates.astype(np.int32)
        return Bucketed(rows, triples.reshape(-1, 3), self._weights, candidates, self._log_counts[candidates])
