"""Ranking and top-k, on the shards. Each replica scans its own entities a window at a time, for all the queries."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops
from pag_ipu.kge.scorers import Scorer, broadcasts
from pag_ipu.kge.tables import fetched_rows, local_rows, wide

_MOST_QUERIES, _MOST_ROWS, _MOST_SCORES = 512, 8192, 1 << 21
_DIVERGED = "a score is not finite, so training has diverged; lower --lr"


class Known(NamedTuple):
    """Pairs of a query's position and an entity that is no rival for it, in order of position."""

    queries: np.ndarray
    entities: np.ndarray

    @classmethod
    def among(cls, triples: list[np.ndarray], queries: np.ndarray, relations: int) -> Known:
        """The answers that `triples` give to rows of (entity, relation), where relations from `relations` up invert."""
        asked = queries[:, 0].astype(np.int64) * 2 * relations + queries[:, 1]
        found = [np.zeros((2, 0), np.int64)]
        for part in triples:
            for given, answer, offset in ((0, 2, 0), (2, 0, relations)):
                near = part[np.isin(part[:, given], queries[:, 0])].astype(np.int64)
                found.append(np.stack([near[:, given] * 2 * relations + near[:, 1] + offset, near[:, answer]]))
        pairs = np.concatenate(found, 1)
        keys, answers = pairs[:, np.argsort(pairs[0])]
        first, end = np.searchsorted(keys, asked), np.searchsorted(keys, asked, "right")
        positions = np.repeat(np.arange(len(queries)), end - first)
        return cls(positions, answers[np.arange(len(positions)) + (end - np.cumsum(end - first))[positions]])


class Search:
    """`compile` is a trainer's, or stands for it. Queries are rows of (entity, relation, answer)."""

    def __init__(self, compile: Callable[..., Any], scorer: Scorer, entities: int, width: int, replicas: int) -> None:
        self._scorer, self._entities, self._replicas = scorer, entities, replicas
        self._block = -(-entities // replicas)
        self._most_scores = max(8 * _MOST_SCORES // width, 1) if broadcasts(scorer) else _MOST_SCORES
        self._most_queries = 32 if broadcasts(scorer) else _MOST_QUERIES
        self.rank_program = compile(self._count_rivals, static_argnums=2)
        self.top_program = compile(self._best, static_argnums=(2, 3))

    def ranks(self, queries: np.ndarray, known: Known) -> np.ndarray:
        """Each answer's rank among the entities not `known`, which it must be. A tie gets the mean of its ranks."""
        counts = np.concatenate([self.rank_program(*batch).sum(0) for batch in self._batches(queries, known)])
        if counts[:, 2].any():
            raise FloatingPointError(_DIVERGED)
        return 1 + counts[: len(queries), 0] + counts[: len(queries), 1] / 2

    def top(self, queries: np.ndarray, known: Known, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Scores and entities, (queries, k) and best first. Where too few are left, the score is -inf."""
        k = min(k, self._entities)
        results = [self.top_program(*batch, k) for batch in self._batches(queries, known)]
        scores, entities, broken = (np.concatenate(part) for part in zip(*results))
        if broken.any():
            raise FloatingPointError(_DIVERGED)
        return scores.reshape(-1, k)[: len(queries)], entities.reshape(-1, k)[: len(queries)]

    def _batches(self, queries: np.ndarray, known: Known) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each replica's queries, the places of the known scores in each of its windows, and a window's length.

        Sizes are powers of two and the same for every batch, so that few programs are compiled.
        """
        share = _power_of_two(-(-min(len(queries), self._most_queries) // self._replicas))
        size = share * self._replicas
        windows = -(-self._block // min(max(self._most_scores // size, 1), _MOST_ROWS))
        length = -(-self._block // windows)
        shard, row = np.divmod(known.entities, self._block)
        batch, position = np.divmod(known.queries, size)
        groups = (batch * self._replicas + shard) * windows + row // length
        order = np.argsort(groups, kind="stable")
        groups, places = groups[order], (position * length + row % length)[order]
        slots = np.arange(len(groups)) - np.searchsorted(groups, groups)
        most, each = _power_of_two(max(slots.max(initial=0) + 1, 64)), self._replicas * windows
        for number, start in enumerate(range(0, len(queries), size)):
            mine = slice(*np.searchsorted(groups, [number * each, (number + 1) * each]))
            hidden = np.full((each, most), -1, np.int32)
            hidden[groups[mine] % each, slots[mine]] = places[mine]
            asked = np.resize(queries[start : start + size].astype(np.int32), (self._replicas, share, 3))
            yield asked, hidden.reshape(self._replicas, windows, most), length

    def _all_queries(self, params: Any, asked: Tensor) -> Tensor:
        head, relation = wide(fetched_rows(params, asked[:, 0])), wide(params["relation"][asked[:, 1]])
        return ops.all_gather(self._scorer.query(head, relation), axis=0)

    def _window(self, params: Any, start: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows from `start` in this shard, their entities, and which of those are not padding."""
        rows = start + np.arange(length, dtype=np.int32)
        entities = rows + ops.replica_index() * self._block
        real = (rows < self._block) & (entities < self._entities)
        return wide(local_rows(params, ops.where(real, rows, 0))), entities, real

    def _count_rivals(self, params: Any, asked: Tensor, hidden: Tensor, length: int) -> Tensor:
        """For each query, how many of this shard's scores are above the answer's, equal to it, and not finite."""
        queries = self._all_queries(params, asked)
        answers = ops.all_gather(wide(fetched_rows(params, asked[:, 2])), axis=0)

        def count(totals: Tensor, window: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
            rows, _, real = self._window(params, window[0], length)
            # The answers are scored by the same op as their rivals, so that equal rows tie.
            scores = self._scorer.match_tails(queries, ops.concat([rows, answers]))
            true = ops.diagonal(scores[:, length:])[:, None]
            rivals = _without(scores[:, :length], real, window[1])
            tests = rivals > true, rivals == true, ~ops.isfinite(scores)
            return totals + ops.stack([ops.sum(ops.cast(test, np.int32), 1) for test in tests], 1), None

        starts = np.arange(len(hidden), dtype=np.int32) * length
        return pag.scan(count, ops.zeros((len(queries), 3), np.int32), (starts, hidden))[0]

    def _best(self, params: Any, asked: Tensor, hidden: Tensor, length: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each shard keeps its best k, and sends them to the replica that asked, which merges them."""
        queries = self._all_queries(params, asked)

        def keep(best: tuple[Tensor, Tensor, Tensor], window: tuple[Tensor, Tensor]) -> tuple[Any, None]:
            rows, entities, real = self._window(params, window[0], length)
            scores = self._scorer.match_tails(queries, rows)
            found, places = ops.topk(_without(scores, real, window[1]), min(k, length))
            merged = _top(ops.concat([best[0], found], 1), ops.concat([best[1], entities[places]], 1), k)
            return (*merged, best[2] | ops.any(~ops.isfinite(scores))), None

        starts, shape = np.arange(len(hidden), dtype=np.int32) * length, (len(queries), k)
        nothing = ops.full(shape, -np.inf), ops.zeros(shape, np.int32), ops.zeros((), bool)
        scores, entities, broken = pag.scan(keep, nothing, (starts, hidden))[0]
        return (*_top(ops.all_to_all(scores, concat_axis=1), ops.all_to_all(entities, concat_axis=1), k), broken)


def _without(scores: Tensor, real: Tensor, places: Tensor) -> Tensor:
    """With -inf in the columns that are not real, and at the flat `places` other than -1."""
    flat = ops.where(real, scores, -np.inf).reshape(-1)
    return ops.scatter_add(flat, ops.maximum(places, 0), ops.where(places < 0, 0.0, -np.inf)).reshape(scores.shape)


def _top(scores: Tensor, entities: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, places = ops.topk(scores, k)
    return best, ops.take_along_axis(entities, places, 1)


def _power_of_two(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()
