"""Loss scaling under each way in which a device may treat a float16 overflow, and training with stochastic rounding."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import backend, ops

pytestmark = pytest.mark.emulator_only("it chooses how the device overflows")


def trainer(loss, w, **options):
    return pag.Trainer(loss, {"w": w}, pag.optim.SGD(1.0), dtype=np.float16, **options)


@pytest.mark.parametrize(
    "mode, gives_nan, options",
    [
        ("", True, {}),
        ("clip", True, {}),
        ("clip", False, {"accumulate": 2}),
        ("clip", False, {"remote": "w"}),
        ("clip", False, {"offload": "w"}),
    ],
    ids=str,
)
def test_the_scale_falls_until_the_gradient_fits(monkeypatch, mode, gives_nan, options):
    monkeypatch.setenv("PAG_IPU_OVERFLOW", mode)
    if not gives_nan:
        monkeypatch.setattr(backend, "nan_on_overflow", lambda ir: None)
    scaled = trainer(lambda p, x: ops.mean(x @ p["w"][np.arange(2)]), np.zeros((2, 1)), **options)
    for _ in range(4):  # The gradient is 8, so it fits from a scale of 2**12 down.
        scaled.step(np.full((4, 2), 8, np.float32))
    assert (scaled.skipped_steps, scaled.loss_scale, scaled.params["w"].tolist()) == (3, 2**12, [[-8], [-8]])


def test_an_overflow_that_is_scaled_down_again_is_seen(monkeypatch):
    monkeypatch.setenv("PAG_IPU_OVERFLOW", "clip")
    scaled = trainer(lambda p, x: ops.sum(p["w"] / 64 * x), np.zeros(1))
    scaled.step(np.float32([64]))
    assert scaled.skipped_steps == 1


def test_stochastic_rounding_follows_the_seed_in_a_loop_of_steps_and_stays_out_of_evaluation():
    def rounding(seed):
        def loss(p, x):
            return ops.mean(ops.cast(p["w"], np.float32))

        return trainer(loss, np.full(4096, 1 + 2**-12), seed=seed, stochastic_rounding=True)

    single, looped, x = rounding(1), rounding(1), np.ones(2, np.int32)
    assert single.evaluate(x[:1]) == 1
    losses = [single.step(x[:1]) for _ in range(2)]
    assert abs(losses[0] - (1 + 2**-12)) < 2**-15  # Over four standard errors.
    assert looped.steps(2, x).tolist() == losses


def test_a_skipped_step_leaves_no_trace_in_the_optimiser():
    def trained(batches):
        adam = pag.Trainer(lambda w, x: (w * w * x).sum(), np.ones(2), pag.optim.Adam(0.1, (0.5, 0.5)), loss_scale=1)
        for x in batches:
            adam.step(np.float32(x))
        return adam.skipped_steps, adam.params.tolist()

    assert trained([[1, 2], [np.inf, 1], [3, -1]]) == (1, trained([[1, 2], [3, -1]])[1])


def test_steps_after_a_bad_index_in_the_same_run_change_nothing():
    table = pag.Trainer(lambda w, ids: w[ids].sum(), np.zeros(3), pag.optim.SGD(1))
    with pytest.raises(IndexError):
        table.steps(3, np.array([0, 7, 2]))
    assert (table.step_count, table.params.tolist()) == (1, [-1, 0, 0])
