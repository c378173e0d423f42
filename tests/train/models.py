import numpy as np
import optree

import pag_ipu as pag
from pag_ipu import ops


def initial():
    rng = np.random.default_rng(0)
    return {"table": rng.normal(size=(7, 3)), "head": {"w": rng.normal(size=(3, 2)), "b": rng.normal(size=2)}}


def loss(params, ids, targets):
    return ops.mse_loss(
        ops.tanh(ops.sharded_gather(params["table"], ids)) @ params["head"]["w"] + params["head"]["b"], targets
    )


def batch(step, size=8):
    rng = np.random.default_rng(step)
    return rng.integers(7, size=size), rng.normal(size=(size, 2))


def trainer(optimizer=None, **options):
    return pag.Trainer(loss, initial(), optimizer or pag.optim.Adam(0.05), **options)


def trained(trainer, steps=range(4)):
    return [trainer.step(*batch(step)) for step in steps], trainer.params


def assert_close(found, expected, tolerance=2e-5):
    optree.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), found, expected)
