"""Filtered ranks over heads and tails."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable

import numpy as np

from kge.triples import Graph, with_reciprocals


def filtered_rank(scores: np.ndarray, answer: int, true_answers: list[int]) -> float:
    """The rank of `answer` among the false candidates. A tie gets the mean of the ranks that it spans."""
    if np.isnan(scores).any():
        raise FloatingPointError("a score is NaN, so training has diverged; lower --lr")
    rivals = np.delete(scores, true_answers)
    return 1 + np.count_nonzero(rivals > scores[answer]) + np.count_nonzero(rivals == scores[answer]) / 2


def evaluate(predict: Callable[[np.ndarray], np.ndarray], graph: Graph, split: str, replicas: int) -> dict[str, float]:
    """`predict` takes each replica's triples, and gives each replica's block of the scores for all of them."""
    queries = with_reciprocals(graph.splits[split], len(graph.relations))
    asked = set(map(tuple, queries[:, :2].tolist()))
    answers = defaultdict(list)
    for head, relation, tail in with_reciprocals(
        np.concatenate(list(graph.splits.values())), len(graph.relations)
    ).tolist():
        if (head, relation) in asked:
            answers[head, relation].append(tail)
    share = max(min(1 << 24, 1024 * len(graph.entities)) // len(graph.entities) // replicas, 1)
    ranks = []
    for start in range(0, len(queries), share * replicas):
        batch = queries[start : start + share * replicas]
        scores = np.concatenate(predict(np.resize(batch, (replicas, share, 3))), axis=1)[:, : len(graph.entities)]
        ranks += [filtered_rank(row, t, answers[h, r]) for row, (h, r, t) in zip(scores, batch.tolist())]
    hits = {f"{split}_hits_at_{k}": float(np.mean(np.array(ranks) <= k)) for k in (1, 10)}
    return {f"{split}_mrr": float(np.mean(1 / np.array(ranks))), **hits}
