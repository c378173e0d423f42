"""One replica's loss on a batch, and the trainer that minimises it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops
from pag_ipu.kge.batches import Bucketed, Pooled
from pag_ipu.kge.losses import IGNORED, LOSSES
from pag_ipu.kge.recipe import OPTIMIZERS, Recipe
from pag_ipu.kge.tables import SHARDED, embedded, fetched_rows, local_rows, wide


class Objective(NamedTuple):
    recipe: Recipe
    entities: int
    replicas: int

    def loss(self, params: Any, batch: Pooled | Bucketed) -> Tensor:
        relation = params["relation"][batch.triples[:, 1]]
        if isinstance(batch, Bucketed):
            head, tail, losses = self._bucketed(params, batch, relation)
            return ops.mean((losses + self._extras(params, batch, head, relation, tail)) * wide(batch.weights))
        head, tail = (fetched_rows(params, batch.triples[:, column]) for column in (0, 2))
        query = self.recipe.scorer.query(head, relation)
        if batch.negatives is None:
            # Every query travels to every replica, which scores it against its own shard.
            scores = wide(self.recipe.scorer.match_tails(ops.all_gather(query, axis=0), embedded(params)))
            tails = ops.all_gather(batch.triples[:, 2], axis=0)
            losses = pag.parallel.vocab_parallel_cross_entropy(scores, tails, vocab_size=self.entities)
        else:
            rows = ops.all_gather(fetched_rows(params, batch.negatives), axis=0)
            log_counts = ops.where(batch.triples[:, 2:] == ops.all_gather(batch.negatives, axis=0), IGNORED, 0.0)
            losses = self._contrast(query, tail, wide(self.recipe.scorer.match_tails(query, rows)), log_counts)
        return ops.mean(losses + self._extras(params, batch, head, relation, tail))

    def _bucketed(self, params: Any, batch: Bucketed, relation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Heads stay put, and one all-to-all brings the tails. Shared negatives come with them."""
        scorer, size, rows = self.recipe.scorer, len(relation), local_rows(params, batch.rows)
        head, width = rows[:size], rows.shape[1]
        query = scorer.query(head, relation)
        if self.recipe.sampling == "shared":
            arrived = ops.all_to_all(rows[size:])
            tail = arrived.reshape(self.replicas, -1, width)[:, : size // self.replicas].reshape(size, width)
            false = scorer.match_tails(query, arrived)
        else:
            # Unshared negatives stay put too: the queries go to them, and only scores come back.
            tail, queries = ops.all_to_all(rows[size : 2 * size]), ops.all_gather(query, axis=0)
            scores = scorer.match(queries[:, None], rows[2 * size :].reshape(len(queries), -1, width))
            false = ops.all_to_all(scores, concat_axis=1)

        # The head is always a negative. It is seldom drawn, and under a symmetric relation it scores highest of all.
        heads, tails = batch.triples[:, :1], batch.triples[:, 2:]
        drawn = ops.where((batch.candidates == heads) | (batch.candidates == tails), IGNORED, wide(batch.log_counts))
        log_counts = ops.concat([drawn, ops.where(heads == tails, IGNORED, 0.0)], 1)
        false = ops.concat([wide(false), wide(scorer.match(query, head))[:, None]], 1)
        return head, tail, self._contrast(query, tail, false, log_counts)

    def _contrast(self, query: Tensor, tail: Tensor, false: Tensor, log_counts: Tensor) -> Tensor:
        true = wide(self.recipe.scorer.match(query, tail))
        return LOSSES[self.recipe.loss](true, false, log_counts, self.recipe.margin, self.recipe.adversarial)

    def _extras(self, params: Any, batch: Any, head: Tensor, relation: Tensor, tail: Tensor) -> Any:
        """Each triple's penalty, and its loss at naming the relation (Chen et al., 2021)."""
        recipe, scorer = self.recipe, self.recipe.scorer
        total: Any = 0
        if recipe.relation_weight:
            scores = wide(scorer.match_relations(head, params["relation"], tail))
            total += recipe.relation_weight * ops.cross_entropy(scores, batch.triples[:, 1], reduction="none")
        if recipe.penalty:
            sizes = scorer.penalty(wide(head)) + scorer.relation_penalty(wide(relation)) + scorer.penalty(wide(tail))
            total += recipe.penalty * sizes
        return total


def make_trainer(objective: Objective, params: Any, steps: int, remote: bool, device: Any) -> pag.Trainer:
    """Its step takes a batch and a tree of flags, and returns the loss and the flags as the first process gave them."""
    recipe, tables = objective.recipe, [name for name in SHARDED if name in params]
    if remote and not recipe.negatives:
        raise ValueError("a remote table is read a row at a time, so --remote needs --negatives above 0")
    schedule = functools.partial(pag.optim.linear_schedule, steps=steps, warmup=int(recipe.warmup * steps))
    slower = {}
    if "projection" in params:
        # Adagrad first moves every element by the whole rate, and a row sums one for each feature.
        slower["projection"] = {"lr": schedule(recipe.lr / params["projection"].shape[0] ** 0.5)}
    return pag.Trainer(
        lambda params, batch, flags: (objective.loss(params, batch), flags),
        params,
        OPTIMIZERS[recipe.optimizer](schedule(recipe.lr), per_parameter=slower),
        replicas=objective.replicas,
        sharded=tables,
        sparse=tables if recipe.negatives else [],
        remote=tables if remote else [],
        # The rows of a step then wait on the chip with their state. Sharding the dense state makes room for them.
        shard_optimizer=remote,
        frozen=tables[1:],
        has_aux=True,
        dtype=np.float16 if recipe.float16 else None,
        device=device,
    )
