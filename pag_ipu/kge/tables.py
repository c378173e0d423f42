"""The parameters, and the rows of entities that are made from them. No replica holds more than its shard."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from pag_ipu import Tensor, ops
from pag_ipu.kge.recipe import Recipe

# The parameters that have a row for each entity.
SHARDED = ("entity", "features")


def shapes(recipe: Recipe, entities: int, relations: int, features: int = 0) -> dict[str, tuple[int, int]]:
    """Each relation has a second row, for its inverse."""
    width = recipe.rank * recipe.scorer.entity_parts
    plain = {"entity": (entities, width), "relation": (2 * relations, recipe.rank * recipe.scorer.relation_parts)}
    return {**plain, "features": (entities, features), "projection": (features, width)} if features else plain


def initial(recipe: Recipe, entities: int, relations: int, features: np.ndarray | None) -> dict[str, np.ndarray]:
    rng, wanted = np.random.default_rng(recipe.seed), shapes(recipe, entities, relations)
    entity = rng.standard_normal(wanted["entity"], np.float32)
    entity *= recipe.scorer.scale
    relation = recipe.scorer.initial_relations(rng.standard_normal(wanted["relation"], np.float32))
    params = {"entity": entity, "relation": relation}
    if features is not None:
        params.update(features=features, projection=np.zeros((features.shape[1], entity.shape[1]), np.float32))
    return params


def embedded(params: Any, look_up: Callable[[Any], Any] = lambda table: table) -> Any:
    """The entities that `look_up` takes from a table, each with the projection of its features added."""
    rows = look_up(params["entity"])
    return rows + look_up(params["features"]) @ params["projection"] if "features" in params else rows


def local_rows(params: Any, rows: Tensor) -> Tensor:
    return embedded(params, lambda table: table[rows])


def fetched_rows(params: Any, entities: Tensor) -> Tensor:
    return embedded(params, lambda table: ops.sharded_gather(table, entities))


def wide(x: Tensor) -> Tensor:
    return x if x.dtype.name == "float32" else ops.cast(x, np.float32)
