"""One step of MAML, a gradient through steps of gradient descent, checked against PyTorch. It needs torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

import pag_ipu as pag

INNER_STEPS, INNER_RATE = 3, 0.05


def task_loss(xp: Any, weights: Any, x: Any, y: Any) -> Any:
    return ((xp.tanh(x @ weights[0] + weights[1]) @ weights[2] - y) ** 2).mean()


def adapted_loss(weights: Any, support: Any, query: Any) -> pag.Tensor:
    def descend(weights: Any, _: None) -> Any:
        gradients = pag.grad(task_loss, 1)(pag.ops, weights, *support)
        return [w - INNER_RATE * g for w, g in zip(weights, gradients)], None

    return task_loss(pag.ops, pag.scan(descend, weights, length=INNER_STEPS)[0], *query)


def in_pytorch(weights: Any, support: Any, query: Any) -> Any:
    adapted = start = [torch.tensor(w, requires_grad=True) for w in weights]
    for _ in range(INNER_STEPS):
        gradients = torch.autograd.grad(
            task_loss(torch, adapted, *map(torch.tensor, support)), adapted, create_graph=True
        )
        adapted = [w - INNER_RATE * g for w, g in zip(adapted, gradients)]
    return torch.autograd.grad(task_loss(torch, adapted, *map(torch.tensor, query)), start)


def main() -> None:
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.5, shape) for shape in [(1, 20), (20,), (20, 1)]]
    support, query = ((x, 2 * np.sin(x + 1)) for x in rng.uniform(-3, 3, (2, 10, 1)))
    ours = pag.compile(pag.grad(adapted_loss))(weights, support, query)
    error = max(np.abs(a - b.numpy()).max() for a, b in zip(ours, in_pytorch(weights, support, query)))
    print(f"the meta-gradient differs from PyTorch's by at most {error:.1e}")
    assert error < 1e-5


if __name__ == "__main__":
    main()
