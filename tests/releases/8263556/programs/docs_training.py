"""The examples of docs/training.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

rng = np.random.default_rng(0)
params = {"table": rng.normal(size=(100, 8)), "head": {"w": np.zeros((8, 2)), "b": np.zeros(2)}}
ids = rng.integers(100, size=32)


def loss_fn(params, ids, labels):
    logits = ops.sharded_gather(params["table"], ids) @ params["head"]["w"] + params["head"]["b"]
    return ops.cross_entropy(logits, labels)


optimizer = pag.optim.AdamW(0.05, max_grad_norm=1.0, per_parameter={"*.b": {"weight_decay": 0}})
trainer = pag.Trainer(loss_fn, params, optimizer, replicas=2, accumulate=2, sharded=["table"], sparse=["table"])
losses = [trainer.step(ids, ids % 2) for _ in range(30)]
assert trainer.evaluate(ids, ids % 2) < losses[0] / 10

ir = pag.popxl.Ir()
with ir.main_graph, pag.popxl.in_sequence():
    variable = pag.popxl.variable(np.float32([1, -2]))
    sgd, tape = pag.optim.SGD(0.25), pag.Tape()
    state = sgd.init([variable])
    w = tape.wrap(variable, requires_grad=True)
    sgd.update_([variable], tape.gradients((w * w).sum(), [w]), state)

with pag.popxl.Session(ir, "ipu_model") as session:
    session.run()
assert session.get_tensor_data(variable).tolist() == [0.5, -1]
