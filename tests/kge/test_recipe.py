import numpy as np

from pag_ipu import kge
from pag_ipu.kge import migration
from tests.kge.test_objective import random_graph


def chosen(entities, relations, triples, **given):
    return kge.Recipe(**given).completed(entities, triples, 2, relations=relations)


def test_the_recipe_follows_the_statistics():
    dense, sparse = chosen(20_000, 300, 400_000), chosen(20_000, 10, 50_000)
    assert dense.warmup > sparse.warmup == 0 and dense.penalty < sparse.penalty
    assert dense.relation_weight > chosen(20_000, 30, 400_000).relation_weight
    assert chosen(4_000, 30, 1_000_000).epochs < chosen(4_000, 30, 30_000).epochs
    assert chosen(3_000, 30, 30_000).rank > chosen(3_000, 30, 300_000).rank == chosen(300, 30, 30_000).rank
    assert chosen(20_000, 300, 400_000, lr=0.01, warmup=0).warmup == 0


def test_a_checkpoint_that_has_no_recipe_keeps_the_rank_that_it_had():
    asked = migration.with_former_defaults(kge.Recipe(), {"--batch": "1/120 of an epoch"}, 3_000)
    assert chosen(3_000, 30, 30_000, **asked.given()).rank == 512


def test_the_rate_starts_low_with_a_warm_up():
    trainer = kge.Training(random_graph(), kge.Recipe(rank=2, batch=18, epochs=2, lr=1, warmup=0.25)).trainer
    assert trainer.lr < 0.25 and np.isclose(kge.Training(random_graph(), kge.Recipe(rank=2, lr=1)).trainer.lr, 1)
