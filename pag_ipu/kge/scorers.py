"""How plausible a triple is, given the rows of its head, relation and tail. A higher score is more plausible."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from pag_ipu import Tensor, ops


class Scorer:
    """A score in two steps: `match(query(head, relation), tail)`. Only queries travel between replicas.

    Both work on the last axis and broadcast over the others. That is all that a subclass needs. The two ways of
    scoring every pair then hold a (rows, candidates, width) tensor, so override them where a product will do.

    Attributes:
        entity_parts, relation_parts: the width of a row, as a multiple of the rank.
        scale: the standard deviation of the first weights.
        is_distance: whether scores are at most 0, so that the log-sigmoid loss must add its margin to them.
    """

    entity_parts = relation_parts = 1
    scale = 0.05
    is_distance = False

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define query(head, relation)")

    def match(self, query: Tensor, tail: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define match(query, tail)")

    def match_tails(self, queries: Tensor, tails: Tensor) -> Tensor:
        """Every query against every tail: (queries, tails)."""
        return self.match(queries[:, None], tails[None])

    def match_relations(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        """Every pair of a head and its tail under every relation: (pairs, relations)."""
        pairs = (len(heads), len(relations))
        heads, relations = (ops.broadcast_to(x, (*pairs, x.shape[-1])) for x in (heads[:, None], relations[None]))
        return self.match(self.query(heads, relations), tails[:, None])

    def penalty(self, rows: Tensor) -> Tensor:
        """The size of each row of entities, in float32. By default it is the squared L2 norm."""
        return ops.sum(rows * rows, -1)

    def relation_penalty(self, rows: Tensor) -> Tensor:
        return self.penalty(rows)

    def initial_relations(self, noise: np.ndarray) -> np.ndarray:
        """The first relation table, from standard normal noise of its shape."""
        return noise * self.scale


class DistMult(Scorer):
    """sum(h r t), with the N3 penalty of Lacroix et al. (2018)."""

    scale = 1e-3

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head * relation

    def match(self, query: Tensor, tail: Tensor) -> Tensor:
        return ops.sum(query * tail, -1)

    def match_tails(self, queries: Tensor, tails: Tensor) -> Tensor:
        return queries @ tails.T

    def match_relations(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        return (heads * tails) @ relations.T

    def penalty(self, rows: Tensor) -> Tensor:
        return ops.sum(rows * rows * ops.abs(rows), -1)


class ComplEx(DistMult):
    """Re sum(h r conj(t)). Rows hold their real parts and then their imaginary parts."""

    entity_parts = relation_parts = 2

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return _complex_product(ops.split(head, 2, axis=-1), ops.split(relation, 2, axis=-1))

    def match_relations(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        real, imaginary = ops.split(heads, 2, axis=-1)
        return _complex_product((real, -imaginary), ops.split(tails, 2, axis=-1)) @ relations.T

    def penalty(self, rows: Tensor) -> Tensor:
        real, imaginary = ops.split(rows, 2, axis=-1)
        squared = real * real + imaginary * imaginary
        return ops.sum(squared * ops.sqrt(squared + 1e-30), -1)


class _Distance(Scorer):
    is_distance = True

    def __init__(self, norm: int) -> None:
        self.norm = norm

    def match(self, query: Tensor, tail: Tensor) -> Tensor:
        return -ops.norm(query - tail, self.norm, axis=-1)

    def match_tails(self, queries: Tensor, tails: Tensor) -> Tensor:
        return -(ops.l1_distance if self.norm == 1 else ops.l2_distance)(queries, tails)


class TransE(_Distance):
    """-|h + r - t|."""

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head + relation

    def match_relations(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        return self.match_tails(tails - heads, relations)


class RotatE(_Distance):
    """-|h exp(i r) - t|, where the norm is over the real and imaginary parts side by side."""

    entity_parts = 2

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return _complex_product(ops.split(head, 2, axis=-1), (ops.cos(relation), ops.sin(relation)))

    def relation_penalty(self, rows: Tensor) -> Tensor:
        return ops.zeros(len(rows))

    def initial_relations(self, noise: np.ndarray) -> np.ndarray:
        return noise * np.pi


class TransH(Scorer):
    """-|P(h - t) + d| in L2, where P projects onto a plane. A relation's row holds d and then the plane's normal."""

    relation_parts = 2
    is_distance = True

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        shift, normal = ops.split(relation, 2, axis=-1)
        normal = normal / ops.maximum(ops.norm(normal, axis=-1, keepdims=True), 1e-4)
        return ops.concat([_projected(head, normal) + shift, normal], -1)

    def match(self, query: Tensor, tail: Tensor) -> Tensor:
        point, normal = ops.split(query, 2, axis=-1)
        return -ops.norm(point - _projected(tail, normal), axis=-1)

    def match_tails(self, queries: Tensor, tails: Tensor) -> Tensor:
        # For a unit normal w, |q - t + (w.t) w|^2 = |q - t|^2 + (w.t)(2 w.q - w.t), so no tail is projected.
        point, normal = ops.split(ops.cast(queries, np.float32), 2, axis=-1)
        tails = ops.cast(tails, np.float32)
        height, apart = normal @ tails.T, ops.l2_distance(point, tails)
        squared = apart * apart + height * (2 * ops.sum(normal * point, -1, keepdims=True) - height)
        return -ops.sqrt(ops.maximum(squared, 1e-12))


class _Function(Scorer):
    def __init__(self, score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self._score = score

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return ops.concat([head, relation], -1)

    def match(self, query: Tensor, tail: Tensor) -> Tensor:
        head, relation = ops.split(query, 2, axis=-1)
        scores, wanted = self._score(head, relation, tail), np.broadcast_shapes(query.shape[:-1], tail.shape[:-1])
        if scores.shape != wanted:
            raise ValueError(
                f"a scorer given heads of shape {head.shape} and tails of shape {tail.shape} must return {wanted}, "
                f"not {scores.shape}; reduce over axis -1 alone"
            )
        return scores


SCORERS: dict[str, Scorer] = {
    "complex": ComplEx(),
    "distmult": DistMult(),
    "transe": TransE(2),
    "transe-l1": TransE(1),
    "transh": TransH(),
    "rotate": RotatE(2),
    "rotate-l1": RotatE(1),
}
CUSTOM = "custom"


def as_scorer(model: Any) -> Scorer:
    if isinstance(model, Scorer):
        return model
    if isinstance(model, str) and model in SCORERS:
        return SCORERS[model]
    if callable(model) and not isinstance(model, type):
        return _Function(model)
    raise ValueError(
        f"the model must be one of {', '.join(SCORERS)}, a function of (head, relation, tail) or an instance of a "
        f"kge.Scorer, not {model!r}"
    )


def broadcasts(scorer: Scorer) -> bool:
    """Whether scoring every pair holds a whole row for each."""
    return type(scorer).match_tails is Scorer.match_tails


def _complex_product(a: Any, b: Any) -> Tensor:
    (a_real, a_imaginary), (b_real, b_imaginary) = a, b
    return ops.concat([a_real * b_real - a_imaginary * b_imaginary, a_real * b_imaginary + a_imaginary * b_real], -1)


def _projected(x: Tensor, normal: Tensor) -> Tensor:
    return x - ops.sum(x * normal, -1, keepdims=True) * normal
