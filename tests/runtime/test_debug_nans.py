"""`debug_nans` names what reaches a result, and nothing that is discarded."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops


def test_only_what_reaches_the_result_is_named():
    def f(x, y, z):
        def step(h, _):
            return ops.where(x > 0, ops.sqrt(x), ops.arccos(y)) + h * ops.exp(z), None

        scores = ops.where(np.array([True, False]), pag.scan(step, ops.ones(2), length=2)[0], -np.inf)
        return pag.cond(z < 0, lambda: ops.log(z * scores[0]), lambda: (ops.softmax(scores) * scores[0]).sum())

    run = pag.compile(pag.value_and_grad(f), debug_nans=True)
    assert np.isfinite(run(np.array([-1.0, 4]), np.array([0.0, 7]), 0.0)[1]).all()
    for x, y, z, words in [
        ([-1.0, 4], [7.0, 0], 0.0, "arccos: gave the first NaN"),
        ([1.0, -4], [7.0, 7], 99.0, "exp: gave the first infinity"),
        ([1.0, -4], [7.0, 0], -1.0, "log: gave the first NaN"),
        ([-1.0, 4], [np.nan, 0], 0.0, "arccos: gave the first NaN"),
    ]:
        with pytest.raises(FloatingPointError, match=f"^{words}.*test_debug_nans.py"):
            run(np.array(x), np.array(y), z)


def test_a_trainer_checks_gradients_that_leave_the_chip():
    def loss(p, x):
        return ops.sqrt(p["w"] * x).sum() + ops.where(x > 9, ops.log(x - 9), 0).sum()

    trainer = pag.Trainer(loss, {"w": np.ones(1)}, pag.optim.SGD(0.1), accumulate=2, offload="w", debug_nans=True)
    trainer.step(np.ones(2))
    with pytest.raises(FloatingPointError, match="^gradient of sqrt: gave the first infinity"):
        trainer.step(np.array([1.0, 0]))
    assert trainer.step_count == 1
