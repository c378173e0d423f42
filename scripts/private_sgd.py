"""DP-SGD on scikit-learn's digits: each example's gradient is clipped, and noise is added to their sum.

It shows the mechanism. It keeps no account of the privacy spent, and the device's generator is not a cryptographic one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pag_ipu as pag
from pag_ipu import Tensor, ops

STEPS, BATCH, RATE, MOST_NORM, NOISE = 300, 128, 1.0, 1.0, 1.5


def logits(weights: Any, x: Any) -> Tensor:
    return ops.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def clipped_gradient(weights: Any, x: Tensor, label: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """One example's gradient, cut to `MOST_NORM`, and the norm that it had."""
    gradient = pag.grad(lambda weights: ops.cross_entropy(logits(weights, x), label))(weights)
    norm = ops.sqrt(sum((g * g).sum() for g in gradient.values()))
    return {name: g * (MOST_NORM / ops.maximum(norm, MOST_NORM)) for name, g in gradient.items()}, norm


def step(data: Any, weights: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """It gives the share of the examples that were clipped."""
    chosen = pag.random.permutation(len(data["x"]))[:BATCH]
    gradients, norms = pag.vmap(clipped_gradient, (None, 0, 0))(weights, data["x"][chosen], data["label"][chosen])
    noisy = {name: pag.random.normal(g.shape[1:], g.sum(0), NOISE * MOST_NORM) for name, g in gradients.items()}
    return (norms > MOST_NORM).mean(), {name: weights[name] - RATE / BATCH * noisy[name] for name in weights}


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, test_x, label, test_label = train_test_split(images / 16 - 0.5, labels, random_state=0)
    rng = np.random.default_rng(0)
    start = {"w1": rng.normal(0, 0.1, (64, 32)), "b1": np.zeros(32), "w2": np.zeros((32, 10)), "b2": np.zeros(10)}
    train = pag.compile(step, params={"x": x, "label": label}, state=start)
    clipped = np.mean([train() for _ in range(STEPS)])
    accuracy = (pag.compile(logits)(train.state, test_x).argmax(1) == test_label).mean()
    print(f"{clipped:.0%} of the gradients were clipped; the test accuracy is {accuracy:.1%}")
    assert accuracy > 0.85


if __name__ == "__main__":
    main()
