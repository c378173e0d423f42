"""Random compositions, with shared and unused values, against PyTorch in float64."""

import random

import numpy as np
import pytest
import torch

from pag_ipu import ops
from tests.ops import harness

STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / (b * b + 1),
    lambda xp, a, b: xp.tanh(a @ b),
    lambda xp, a, b: xp.sin(a) - b.T,
    lambda xp, a, b: xp.softmax(a, 0) * b[0],
    lambda xp, a, b: xp.where(a > 0.123, xp.sigmoid(a), b),
    lambda xp, a, b: xp.concat([a[:1], b[[2, 2]]], 0),
    lambda xp, a, b: a - xp.logsumexp(b, 1)[:, None],
    lambda xp, a, b: xp.cumsum(a, 1) * b.mean(),
    lambda xp, a, b: xp.einsum("ij,kj->ki", xp.cos(a), b) / 3,
    lambda xp, a, b: xp.exp(-a * a) + b.detach(),
]


def composition(xp, seed):
    def function(tensors):
        rng, values = random.Random(seed), list(tensors)
        for _ in range(8):
            values.append(rng.choice(STEPS)(xp, rng.choice(values[-3:]), rng.choice(values)))
        return [values[-1], rng.choice(values)]

    return function


@pytest.mark.parametrize("first", [0, *[pytest.param(first, marks=pytest.mark.slow) for first in range(4, 40, 4)]])
def test_value_both_modes_and_second_order(first):
    cases = [
        harness.Case(
            f"seed {seed}",
            composition(ops, seed),
            composition(torch, seed),
            list(np.random.default_rng(seed).uniform(-1, 1, (3, 3, 3)).astype(np.float32).astype(float)),
        )
        for seed in range(first, first + 4)
    ]
    for case, ours in zip(cases, harness.run(cases, "float32")):
        harness.compare(case, "float32", ours)
