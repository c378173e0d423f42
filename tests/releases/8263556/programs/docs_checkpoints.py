"""The examples of docs/checkpoints.md."""

import numpy as np

import pag_ipu as pag


def make_trainer(replicas):
    return pag.Trainer(lambda w, x: ((x @ w - 1) ** 2).mean(), np.zeros(3), pag.optim.Adam(0.1), replicas=replicas)


first = make_trainer(2)
first.step(np.ones((4, 3)))
first.save("run.safetensors", metadata={"next_batch": 1})

second = make_trainer(4)
assert second.load("run.safetensors") == {"next_batch": 1}
assert second.step_count == 1 and np.array_equal(second.params, first.params)
