"""A diagonal state-space model that reads scikit-learn's digits one pixel at a time, through `associative_scan`.

Each state decays and turns at a learned complex rate, as in the linear recurrent unit of Orvieto et al. (2023).
"""

import numpy as np
from sklearn import datasets

import pag_ipu as pag
from pag_ipu import ops

STATES, STEPS, BATCH, TRAINING_ROWS = 32, 300, 32, 1400


def times(a, b):
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def compose(earlier, later):
    """Of two maps `h -> rate * h + push`, where each of those is a (real, imaginary) pair."""
    carried = times(later[0], earlier[1])
    return times(later[0], earlier[0]), (carried[0] + later[1][0], carried[1] + later[1][1])


def loss(params, pixels, labels):
    size = ops.exp(-ops.exp(params["log_decay"])) * ops.ones((1, pixels.shape[1], 1))
    rate = size * ops.cos(params["angle"] / 16), size * ops.sin(params["angle"] / 16)
    push = pixels[..., None] * ops.sqrt(1 - size * size)
    _, states = pag.associative_scan(compose, (rate, (push, ops.zeros_like(push))), axis=1)
    features = ops.concat(states, -1)[:, 31::32].reshape(len(pixels), -1)
    logits = ops.gelu(features @ params["hidden"]) @ params["head"]
    return ops.cross_entropy(logits, labels), ops.mean(logits.argmax(-1) == labels)


def main():
    rng, (pixels, labels) = np.random.default_rng(0), datasets.load_digits(return_X_y=True)
    pixels = (pixels - pixels.mean(0)) / 8
    params = {
        "log_decay": rng.uniform(-4, -2.5, STATES),
        "angle": np.linspace(0, 16 * np.pi, STATES),
        "hidden": rng.normal(size=(4 * STATES, 64)) / 8,
        "head": np.zeros((64, 10)),
    }
    trainer = pag.Trainer(loss, params, pag.optim.Adam(pag.optim.cosine_schedule(0.02, STEPS)), has_aux=True)
    rows = rng.integers(TRAINING_ROWS, size=STEPS * BATCH)
    trainer.steps(STEPS, pixels[rows], labels[rows])
    _, accuracy = trainer.evaluate(pixels[TRAINING_ROWS:], labels[TRAINING_ROWS:])
    print(f"held-out accuracy {accuracy:.1%}")
    assert accuracy > 0.85


if __name__ == "__main__":
    main()
