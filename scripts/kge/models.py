"""ComplEx and TransE on an entity table whose rows are divided among the replicas.

No replica holds the whole table. A head's row is fetched from its owner, and then every query travels to every
replica, which scores it against its own block.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops


@dataclass(frozen=True)
class Model:
    name: str
    entities: int
    rank: int
    penalty: float
    relation_weight: float

    def initial(self, relations: int, seed: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(seed)
        width, scale = (2 * self.rank, 1e-3) if self.name == "complex" else (self.rank, 0.05)
        rows = {"entity": self.entities, "relation": 2 * relations}
        return {name: rng.standard_normal((count, width), np.float32) * scale for name, count in rows.items()}

    def _query(self, head: Tensor, relation: Tensor) -> Tensor:
        return _complex_product(head, relation) if self.name == "complex" else head + relation

    def _scores(self, queries: Tensor, candidates: Tensor) -> Tensor:
        return queries @ candidates.T if self.name == "complex" else -ops.l2_distance(queries, candidates)

    def block_scores(self, params: Any, head: Tensor, relation: Tensor) -> Tensor:
        """Every replica's queries against this replica's entities."""
        return self._scores(ops.all_gather(self._query(head, relation), axis=0), params["entity"])

    def predict(self, params: Any, triples: Tensor) -> Tensor:
        return self.block_scores(
            params, ops.sharded_gather(params["entity"], triples[:, 0]), params["relation"][triples[:, 1]]
        )

    def loss(self, params: Any, triples: Tensor, negatives: Tensor | None) -> Tensor:
        """A softmax over all entities, or over the tail and `negatives`, of which each replica fetches its share."""
        head, tail = (ops.sharded_gather(params["entity"], triples[:, column]) for column in (0, 2))
        relation = params["relation"][triples[:, 1]]
        if negatives is None:
            scores, tails = self.block_scores(params, head, relation), ops.all_gather(triples[:, 2], axis=0)
            loss = pag.parallel.vocab_parallel_cross_entropy(scores, tails, vocab_size=self.entities)
        else:
            query = self._query(head, relation)
            true = (ops.sum(query * tail, 1) if self.name == "complex" else -ops.norm(query - tail, axis=1))[:, None]
            others = self._scores(query, ops.all_gather(ops.sharded_gather(params["entity"], negatives), axis=0))
            others = ops.where(triples[:, 2:] == ops.all_gather(negatives, axis=0), -np.inf, others)
            loss = ops.cross_entropy(ops.concat([true, others], 1), np.zeros(len(triples), np.int32))
        if self.relation_weight:
            # Chen et al. (2021): also learn to name the relation between two entities.
            pair = _complex_product(head, tail, conjugate=True) if self.name == "complex" else tail - head
            loss += self.relation_weight * ops.cross_entropy(self._scores(pair, params["relation"]), triples[:, 1])
        return loss + sum(map(self._size, (head, relation, tail))) * (self.penalty / len(triples))

    def _size(self, rows: Tensor) -> Tensor:
        """For ComplEx, the N3 norm of Lacroix et al. (2018)."""
        if self.name != "complex":
            return ops.sum(rows * rows)
        real, imaginary = ops.split(rows, 2, axis=1)
        squared = real * real + imaginary * imaginary
        return ops.sum(squared * ops.sqrt(squared + 1e-30))


def _complex_product(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """Rows hold their real parts and then their imaginary parts. `conjugate` applies to `a`."""
    (a_real, a_imaginary), (b_real, b_imaginary) = ops.split(a, 2, axis=1), ops.split(b, 2, axis=1)
    a_imaginary = -a_imaginary if conjugate else a_imaginary
    return ops.concat([a_real * b_real - a_imaginary * b_imaginary, a_real * b_imaginary + a_imaginary * b_real], 1)
