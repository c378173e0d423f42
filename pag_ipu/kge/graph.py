"""A knowledge graph in numbers, with the names that they stand for."""

from __future__ import annotations

import difflib
import functools
import heapq
import itertools
from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pag_ipu.kge.files import DataError, normalised

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Names in row order, and for "train", "valid" and "test" an array of (head, relation, tail) rows.

    `notes` says how `read_graph` read each file, and what it left out.
    """

    entities: Sequence[str]
    relations: Sequence[str]
    splits: Mapping[str, np.ndarray]
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.splits.keys() <= set(SPLITS):
            raise DataError(f"the splits must be among {', '.join(SPLITS)}, not {', '.join(self.splits)}")
        splits = {split: np.asarray(self.splits.get(split, np.zeros((0, 3), np.int32))) for split in SPLITS}
        limits = len(self.entities), len(self.relations), len(self.entities)
        for split, triples in splits.items():
            if triples.shape[1:] != (3,) or triples.dtype.kind not in "iu":
                raise DataError(f"{split} must be integers of shape (triples, 3), not {triples.dtype}{triples.shape}")
            if len(triples) and (triples.min() < 0 or any(x.max() >= limit for x, limit in zip(triples.T, limits))):
                raise DataError(f"{split} has a number outside the {limits[0]} entities or the {limits[1]} relations")
        object.__setattr__(self, "splits", {split: np.ascontiguousarray(x, np.int32) for split, x in splits.items()})

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(triples):,} {split}" for split, triples in self.splits.items())
        return f"{len(self.entities):,} entities, {len(self.relations):,} relations; triples: {sizes}"

    @functools.cached_property
    def _degrees(self) -> tuple[np.ndarray, np.ndarray]:
        """How often training names each entity, and each relation."""
        train = self.splits["train"]
        entities = sum(np.bincount(train[:, column], minlength=len(self.entities)) for column in (0, 2))
        return np.asarray(entities), np.bincount(train[:, 1], minlength=len(self.relations))

    def seen(self, triples: np.ndarray) -> np.ndarray:
        """Which triples name only what training does."""
        entities, relations = self._degrees
        return (entities[triples[:, ::2]] > 0).all(1) & (relations[triples[:, 1]] > 0)

    def examples(self) -> list[str]:
        """Three triples of the training split, by name."""
        train = self.splits["train"]
        return [
            f"head {self.entities[h]!r}, relation {self.relations[r]!r}, tail {self.entities[t]!r}"
            for h, r, t in train[:: max(len(train) // 3, 1)][:3]
        ]

    def balanced(self) -> Graph:
        """With the entities in an order in which any equal blocks of rows have nearly equal numbers of triples."""
        degrees = self._degrees[0]
        shuffled = np.random.RandomState(0).permutation(len(degrees))
        busiest = shuffled[np.argsort(-degrees[shuffled], kind="stable")]
        # Multiples of the golden ratio fall evenly into any number of blocks, so this deals the entities out in turn.
        places = np.arange(len(degrees)) * (5**0.5 - 1) / 2 % 1
        return reordered(self, busiest[np.argsort(places)], np.arange(len(self.relations)))


def reordered(graph: Graph, entities: np.ndarray, relations: np.ndarray) -> Graph:
    entity, relation = np.zeros(len(graph.entities), np.int32), np.zeros(len(graph.relations), np.int32)
    entity[entities], relation[relations] = np.arange(len(entities)), np.arange(len(relations))
    return Graph(
        [graph.entities[row] for row in entities.tolist()],
        [graph.relations[row] for row in relations.tolist()],
        {split: renumbered(triples, entity, relation) for split, triples in graph.splits.items()},
        graph.notes,
    )


def renumbered(triples: np.ndarray, entity: np.ndarray, relation: np.ndarray) -> np.ndarray:
    return np.stack([entity[triples[:, 0]], relation[triples[:, 1]], entity[triples[:, 2]]], 1)


def with_inverses(triples: np.ndarray, relations: int) -> np.ndarray:
    """Each triple also backwards, under a relation of its own, so that finding a head is finding a tail."""
    return np.concatenate([triples, triples[:, ::-1] + np.array([0, relations, 0], np.int32)])


class Names:
    """Finds the rows of names."""

    def __init__(self, kind: str, names: Sequence[str]) -> None:
        self._kind, self._rows = kind, dict(zip(names, itertools.count()))

    def rows(self, names: Sequence[str]) -> np.ndarray:
        """-1 for a name that is unknown."""
        return np.fromiter(map(self._rows.get, names, itertools.repeat(-1)), np.int32, len(names))

    def row(self, name: str) -> int:
        tidy = normalised(str(name)).strip()
        for spelling in (name, tidy, tidy.strip("<>")):
            if spelling in self._rows:
                return self._rows[spelling]
        near = ", ".join(map(repr, self._near(tidy.lower()[:200])))
        raise DataError(f"there is no {self._kind} {name!r}" + (f"; the nearest are {near}" if near else ""))

    def _near(self, name: str) -> list[str]:
        # Comparing sequences is slow, so it is left for the names that share the most fragments.
        pieces = [name[start : start + 3] for start in range(0, max(len(name) - 2, 1), len(name) // 8 + 1)]

        def shared(other: str) -> tuple[int, int]:
            return sum(map(other.lower().__contains__, pieces)), -abs(len(other) - len(name))

        def likeness(other: str) -> float:
            return difflib.SequenceMatcher(None, name, other.lower()[-200:]).ratio() + (name in other.lower()) / 2

        best = heapq.nlargest(5, heapq.nlargest(2000, self._rows, key=shared), key=likeness)
        return [other for other in best if likeness(other) > 0.5]
