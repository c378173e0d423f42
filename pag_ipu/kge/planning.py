"""What a training step would cost on a graph of a given size, with no data and no table in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

import pag_ipu as pag
from pag_ipu.kge import tables
from pag_ipu.kge.batches import blank_batch
from pag_ipu.kge.objective import Objective, make_trainer
from pag_ipu.kge.recipe import Recipe, check_number


def plan(
    entities: int, relations: int, *, replicas: int = 1, features: int = 0, remote: bool = False, **settings: Any
) -> dict[str, Any]:
    """The bytes of one step on one replica, read from the report of the very program that `train` would build.

    Args:
        features: how many each entity has.
        settings: the fields of a `Recipe`. `batch` and `negatives` are totals over the replicas.

    Returns:
        `collective_bytes` received from other replicas, `remote_bytes` moved to and from remote memory, `peak_bytes`
        live on the chip, `stream_bytes` to and from the host, `table_bytes` in this replica's shard of the weights and
        features, and `flops`, with the `batch`, `negatives` and `rank` that they are for.
    """
    for name, value, least in (("entities", entities, 1), ("relations", relations, 1), ("features", features, 0)):
        check_number(name, value, least)
    if max(entities, 2 * relations) >= 2**31:
        raise ValueError("rows are numbered in int32, so there must be fewer than 2**31 entities and 2**30 relations")
    recipe = Recipe(**settings).completed(entities, 10 * entities, replicas, remote, relations)
    shapes = tables.shapes(recipe, entities, relations, features)
    params = {name: pag.ArraySpec(shape, np.float32) for name, shape in shapes.items()}
    trainer = make_trainer(Objective(recipe, entities, replicas), params, 1, remote, None)
    report = trainer.report(blank_batch(recipe, replicas), (False, False))
    off_chip = sum(each.bytes for each in report.collectives if each.kind.startswith("remote"))
    return {
        "collective_bytes": sum(each.bytes for each in report.collectives) - off_chip,
        "remote_bytes": off_chip,
        "peak_bytes": max(report.peak_bytes.values()),
        "stream_bytes": sum(each.bytes for each in report.streams),
        "table_bytes": 4 * -(-entities // replicas) * (shapes["entity"][1] + features),
        "flops": sum(report.flops.values()),
        **{name: getattr(recipe, name) for name in ("batch", "negatives", "rank")},
    }
