"""Checkpoints of earlier releases, which do not record their recipe. Above all, those of `scripts/train_kge.py`."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from pag_ipu.kge.graph import Graph, reordered
from pag_ipu.kge.recipe import MOST_FOR_FULL_SOFTMAX, Recipe

_SCRIPT = {"rank": 512, "epochs": 15, "batch": 500, "lr": 0.1, "sampling": "pooled", "warmup": 0.0}
_SCRIPT_MODELS = {
    "complex": {"penalty": 0.01, "relation_weight": 0.125},
    "transe": {"penalty": 0.0, "relation_weight": 0.25},
}


def script_graph(graph: Graph) -> Graph:
    """The script had no rows for the entities and relations that training never names, and left out their triples."""
    train, splits = graph.splits["train"], {split: x[graph.seen(x)] for split, x in graph.splits.items()}
    seen = Graph(graph.entities, graph.relations, splits)
    return reordered(seen, np.unique(train[:, ::2]), np.unique(train[:, 1]))


def is_scripts(saved: Mapping[str, Any]) -> bool:
    """The command gave its batch as a share of an epoch."""
    return "recipe" not in saved and isinstance(saved.get("--batch"), int) and saved.get("--model") in _SCRIPT_MODELS


def with_former_defaults(asked: Recipe, saved: Mapping[str, Any], entities: int) -> Recipe:
    """What the flags that were asked for meant when the checkpoint with the metadata `saved` was written."""
    if is_scripts(saved):
        former = {**_SCRIPT, **_SCRIPT_MODELS[saved["--model"]], "negatives": 1024 * (entities > 50_000)}
    else:
        former = {"warmup": 0.0, "lr": 0.1 if asked.optimizer in (None, "adagrad") else None}
        if entities <= MOST_FOR_FULL_SOFTMAX and asked.model in (None, "complex", "distmult"):
            former["rank"] = 512
    return Recipe(**{**former, **asked.given()})
