"""The examples of docs/parallelism.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops, parallel

rng = np.random.default_rng(0)
params, x = {"up": rng.normal(size=(4, 8)), "down": rng.normal(size=(8, 4))}, rng.normal(size=(6, 4))
tensor, data = pag.Group(size=2), pag.Group(stride=2)


def loss(params, x):
    hidden = ops.relu(parallel.column_parallel_linear(x, params["up"], group=tensor))
    return ops.mse_loss(parallel.row_parallel_linear(hidden, params["down"], group=tensor), x)


sharded = {"up": pag.Shard(1, tensor), "down": pag.Shard(0, tensor)}
four = pag.Trainer(loss, params, pag.optim.SGD(0.01), replicas=4, sharded=sharded, data_group=data)
one = pag.Trainer(lambda p, x: ops.mse_loss(ops.relu(x @ p["up"]) @ p["down"], x), params, pag.optim.SGD(0.01))
assert np.allclose([four.step(x) for _ in range(3)], [one.step(x) for _ in range(3)], rtol=1e-5)


def branches(x):
    results = []
    for ipu, copy in zip([0, 1, 1], pag.fan_out(x, [0, 1, 1])):
        with pag.popxl.ipu(ipu):
            results.append(copy * copy)
    return pag.fan_in(results, ipu=0).sum()


assert pag.compile(pag.grad(branches))(np.ones(2)).tolist() == [6, 6]
