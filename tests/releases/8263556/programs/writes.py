"""`ops.write_` moves a compiled function's parameters on, for every shape of argument and across `close`."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops


def count(params, x):
    return ops.write_(params["total"], params["total"] + x.sum())


counter = pag.compile(count, params={"total": np.zeros(())})
assert [counter(np.ones(n)) for n in (2, 2, 3, 2)] == [2, 4, 7, 9] and counter.params == {"total": 9}
counter.close()
assert counter(np.ones(3)) == 12
counter.params = {"total": 100.0}
assert counter(np.ones(2)) == 102


def descend(w, x):
    loss, gradient = pag.value_and_grad(lambda w: ((w - x) ** 2).sum())(w)
    ops.write_(w, w - 0.125 * ops.all_reduce(gradient))
    return loss


with pag.compile(descend, params=np.zeros(2), replicas=2) as step:
    x = np.array([[1.0, 3.0], [3.0, 5.0]])
    assert step(x).tolist() == [10, 34] and step(x).tolist() == [1, 13]
assert step.params.tolist() == [1.5, 3]


def double(params):
    return ops.write_(params["table"], 2 * params["table"]).sum()


sharded = pag.compile(double, params={"table": np.arange(3.0)}, sharded="table", replicas=2)
assert sharded().tolist() == [2, 4] and sharded.params["table"].tolist() == [0, 2, 4]

# A trainer goes on from what a function of its own wrote, as in weight clipping.
trainer = pag.Trainer(lambda w, x: (w * x).sum(), np.zeros(2), pag.optim.SGD(1.0))
clip = trainer.compile(lambda w: ops.write_(w, ops.clip(w, -1, 1)))
for _ in range(2):
    trainer.step(np.array([3.0, -0.25]))
    clip()
assert trainer.params.tolist() == [-1, 0.5] and trainer.evaluate(np.ones(2)) == -0.5
