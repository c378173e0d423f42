import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, parallel

TENSOR = pag.Group(size=2)


def column(w, x):
    return parallel.column_parallel_linear(x, w, group=TENSOR)


def report(layer, **options):
    trainer = pag.Trainer(lambda *args: layer(*args).sum(), np.ones((3, 3)), pag.optim.SGD(), replicas=4, **options)
    return trainer.report(np.ones((8, 3)), np.zeros(8, int))


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x, ids: column(w, ops.tanh(x @ w)),
        lambda w, x, ids: pag.checkpoint(column)(w, x),
        lambda w, x, ids: pag.scan(lambda h, _: (column(w, h), ()), x, None, length=2)[0],
        lambda w, x, ids: pag.cond(ids[0] > 0, lambda: column(w, x), lambda: x),
        lambda w, x, ids: pag.vmap(lambda row: column(w, row))(x),
        lambda w, x, ids: column(w, ops.all_gather(x, group=pag.Group(stride=2), axis=0)),
        lambda w, x, ids: parallel.local_block(x @ w, 1, group=TENSOR),
        lambda w, x, ids: parallel.vocab_parallel_embedding(w, ids, group=TENSOR),
        lambda w, x, ids: parallel.vocab_parallel_cross_entropy(x @ w, ids, group=TENSOR),
    ],
)
def test_ranks_with_different_examples_are_refused(layer):
    for options in ({}, {"accumulate": 2, "data_group": TENSOR}):
        with pytest.raises(ValueError, match=r"different examples; give it data_group=pag.Group\(stride=2\)"):
            report(layer, **options)
    assert report(layer, data_group=pag.Group(stride=2)).ops["backward"]


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x, ids: column(w, ops.all_gather(x, group=TENSOR, axis=0)),
        lambda w, x, ids: column(w, pag.subgraph(ops.all_reduce)(x)),
        lambda w, x, ids: x[:, :2] @ parallel.local_block(w, group=TENSOR),
    ],
)
def test_what_is_the_same_in_spite_of_them_is_not(layer):
    assert report(layer).ops["backward"]
