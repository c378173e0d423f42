"""Gaussian process regression on scikit-learn's diabetes data, with a length for each feature.

The kernel's parameters maximise the marginal likelihood, whose gradient goes through a Cholesky factor.
"""

import dataclasses

import numpy as np
from sklearn import datasets

import pag_ipu as pag
from pag_ipu import ops

STEPS, TRAINING_ROWS = 60, 300


@dataclasses.dataclass
class Kernel:
    log_lengths: np.ndarray
    log_signal: float
    log_noise: float

    def __call__(self, a, b):
        gaps = (a[:, None] - b) * ops.exp(-self.log_lengths)
        return ops.exp(self.log_signal - ops.square(gaps).sum(-1) / 2)

    def factor(self, x):
        return ops.linalg.cholesky(self(x, x) + ops.exp(self.log_noise) * ops.eye(len(x)))


def loss(kernel, x, y):
    """The negative log marginal likelihood, for each example."""
    lower = kernel.factor(x)
    white = ops.linalg.solve_triangular(lower, y, lower=True)
    return ops.mean(white * white / 2 + ops.log(ops.diag(lower))) + np.log(2 * np.pi) / 2


def predict(kernel, x, y, new):
    lower = kernel.factor(x)
    white, links = (ops.linalg.solve_triangular(lower, b, lower=True) for b in (y, kernel(x, new)))
    return white @ links, ops.sqrt(ops.exp(kernel.log_signal) + ops.exp(kernel.log_noise) - (links * links).sum(0))


def main():
    x, y = ((part - part.mean(0)) / part.std(0) for part in datasets.load_diabetes(return_X_y=True))
    (x, new), (y, wanted) = np.split(x, [TRAINING_ROWS]), np.split(y, [TRAINING_ROWS])
    trainer = pag.Trainer(loss, Kernel(np.zeros(x.shape[1]), 0.0, 0.0), pag.optim.Adam(0.1))
    losses = trainer.steps(STEPS, *pag.whole((x, y)))
    mean, deviation = predict(trainer.params, x, y, new)
    explained, covered = (
        1 - np.mean((mean - wanted) ** 2) / wanted.var(),
        np.mean(abs(mean - wanted) < 1.96 * deviation),
    )
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}; held out, R2 is {explained:.2f} and 95% bands hold {covered:.0%}")
    assert explained > 0.45 and 0.9 < covered < 1


if __name__ == "__main__":
    main()
