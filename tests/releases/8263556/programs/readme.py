"""The examples of README.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops


def loss(w, x):
    return ops.mean((ops.tanh(x @ w) - 0.5) ** 2)


w, x = np.zeros((3, 2)), np.random.default_rng(0).uniform(size=(8, 3))
gradient = pag.compile(pag.grad(loss))(w, x)

trainer = pag.Trainer(loss, w, pag.optim.Adam(0.02), replicas=4)
losses = [trainer.step(x) for _ in range(100)]
assert losses[-1] < losses[0] / 10
