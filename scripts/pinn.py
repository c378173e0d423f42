"""A physics-informed network for u'' = -pi^2 sin(pi x) with u(0) = u(1) = 0, whose solution is sin(pi x)."""

from __future__ import annotations

from typing import Any

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops

STEPS, POINTS, WIDTH = 2000, 32, 16


def solution(params: Any, x: Tensor) -> Tensor:
    return x * (1 - x) * (ops.tanh(x[:, None] * params["scale"] + params["shift"]) @ params["mix"])


def residual(params: Any, x: Tensor) -> Tensor:
    slope = pag.grad(lambda x: solution(params, x).sum())
    _, curvature = pag.jvp(slope, [x], [ops.ones_like(x)])
    return ops.mean((curvature + np.pi**2 * ops.sin(np.pi * x)) ** 2)


def main() -> None:
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=WIDTH) for name in ("scale", "shift", "mix")}
    trainer = pag.Trainer(residual, params, pag.optim.Adam(pag.optim.cosine_schedule(0.05, STEPS)))
    trainer.steps(STEPS, rng.uniform(size=STEPS * POINTS))
    x = np.linspace(0, 1, 101)
    error = np.abs(trainer.compile(solution)(x) - np.sin(np.pi * x)).max()
    print(f"the largest error against the exact solution is {error:.1e}")
    assert error < 2e-3


if __name__ == "__main__":
    main()
