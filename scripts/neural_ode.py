"""A neural ODE whose solver picks its steps at run time, with its gradient checked against the exact one."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops


def solve(field: Callable[[Tensor], Tensor], start: Tensor, tolerance: float) -> tuple[Tensor, Tensor, Tensor]:
    """The state at time 1, the steps tried, and whether they sufficed, by Bogacki and Shampine's method."""

    def attempt(carry: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        left, step, y = carry
        step = ops.minimum(step, left)
        first = field(y)
        second = field(y + step / 2 * first)
        third = field(y + step * 0.75 * second)
        ahead = y + step / 9 * (2 * first + 3 * second + 4 * third)
        with pag.no_grad():
            error = ops.max(abs(step / 72 * (6 * second + 8 * third - 5 * first - 9 * field(ahead)))) / tolerance
        accepted, growth = error <= 1, ops.clip(0.9 * error ** (-1 / 3), 0.2, 4)
        return ops.where(accepted, left - step, left), step * growth, ops.where(accepted, ahead, y)

    (_, _, end), steps, finished = pag.while_loop(lambda carry: carry[0] > 0, attempt, (1.0, 0.1, start), 256)
    return end, steps, finished


def check_against_the_exact_gradient() -> None:
    """For y' = Ay, the gradient of sum(y(1)) is a block of the exponential of [[A.T, 1 y0.T], [0, A.T]]."""

    def total(matrix: Tensor, start: Tensor) -> Any:
        end, *count = solve(lambda y: matrix @ y, start, 1e-5)
        return end.sum(), count

    gradient_of, start = pag.compile(pag.grad(total, has_aux=True)), np.array([1.0, 0.5])
    for speed in (1, 4):
        matrix = np.array([[-0.3, speed], [-speed, -0.1]])
        block = np.block([[matrix.T, np.outer(np.ones(2), start)], [np.zeros((2, 2)), matrix.T]])
        exact = np.linalg.matrix_power(np.eye(4) + block / 2**30, 2**30)[:2, 2:]
        gradient, (steps, finished) = gradient_of(matrix, start)
        error = np.abs(gradient - exact).max()
        print(f"speed {speed}: {steps} steps, and the gradient is off by {error:.1e}")
        assert finished and error < 1e-3


def learn_a_rotation() -> None:
    def loss(params: Any, starts: Tensor, ends: Tensor) -> Tensor:
        return ops.mse_loss(solve(lambda y: ops.tanh(y @ params[0]) @ params[1], starts, 1e-3)[0], ends)

    rng = np.random.default_rng(0)
    trainer = pag.Trainer(loss, [rng.normal(0, 0.3, shape) for shape in [(2, 16), (16, 2)]], pag.optim.Adam(0.02))
    starts = rng.uniform(-1, 1, (200 * 32, 2))
    losses = trainer.steps(200, starts, starts @ np.array([[0, 1], [-1, 0]]))
    print(f"learning a quarter turn: the loss falls from {losses[0]:.3f} to {losses[-1]:.5f}")
    assert losses[-1] < losses[0] / 100


if __name__ == "__main__":
    check_against_the_exact_gradient()
    learn_a_rotation()
