"""Train a mixture of eight experts on four replicas, dropping no token, and compare its losses with one replica's."""

from __future__ import annotations

from typing import Any

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops, parallel

STEPS, TOKENS, EXPERTS, WIDTH = 60, 64, 8, 8


def loss(params: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    scores, experts = ops.topk(x @ params["router"], 2)
    inputs, routing = parallel.dispatch(x, experts, EXPERTS, capacity=len(x))
    outputs = ops.gelu(inputs @ params["up"]) @ params["down"]
    return ops.mse_loss(parallel.combine(outputs, routing, ops.softmax(scores)), y), routing.dropped


def losses(replicas: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    shapes = {"router": (WIDTH, EXPERTS), "up": (EXPERTS, WIDTH, 16), "down": (EXPERTS, 16, WIDTH)}
    params = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    x = rng.normal(size=(STEPS * TOKENS, WIDTH))
    with pag.Trainer(
        loss, params, pag.optim.Adam(0.02), replicas=replicas, sharded=["up", "down"], has_aux=True
    ) as trainer:
        curve, dropped = trainer.steps(STEPS, x, np.abs(x[:, ::-1]))
    assert not dropped.any()
    return curve


if __name__ == "__main__":
    alone, divided = losses(1), losses(4)
    gap = abs(divided - alone).max()
    print(f"the loss falls from {divided[0]:.3f} to {divided[-1]:.3f}, within {gap:.1e} of one replica's")
    np.testing.assert_allclose(divided, alone, rtol=1e-4)
    assert divided[-1] < 0.3 * divided[0]
