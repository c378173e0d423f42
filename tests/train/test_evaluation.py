"""`evaluate` on any number of examples, `gradients`, and functions with a state of their own."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops

rng = np.random.default_rng(0)


@pytest.mark.parametrize("is_mean", [False, True])
def test_every_example_counts_once(is_mean):
    traces = []

    def loss(w, x, mask):
        traces.append(x.shape)
        errors = (x * w) ** 2
        masked = pag.Mean((errors * mask).sum(), mask.sum())
        return masked if is_mean else errors.mean(), (errors, errors.mean(), masked, (mask > 0).sum())

    trainer = pag.Trainer(loss, 2.0, pag.optim.SGD(), replicas=3, accumulate=2, has_aux=True)
    for count, options in (1, {}), (59, {}), (203, {}), (120, {"batch_size": 50}):
        x, mask = rng.normal(size=count), np.arange(count) % 3 / 2
        errors = 4 * x * x
        means = errors.mean(), (errors * mask).sum() / (mask.sum() or 1)
        found, (each, *rest) = trainer.evaluate(x, mask, **options)
        np.testing.assert_allclose([found, *each, *rest], [means[is_mean], *errors, *means, (mask > 0).sum()], 1e-5)
    assert len(traces) == 2


def test_averaged_weights_and_a_functions_own_state(tmp_path):
    trainer = pag.Trainer(lambda w, x: (w * x).mean(), 1.0, pag.optim.SGD(0.5, ema=0.5))
    running = trainer.compile(lambda w, total, x: (total + w * x,) * 2, state=0.0)
    assert running(2.0) == 2
    trainer.step(np.ones(1))
    assert [trainer.evaluate(np.ones(1), ema=ema) for ema in (True, False)] == [0.75, 0.5]
    trainer.save(tmp_path / "run")
    assert running(2.0) == 3
    trainer.load(tmp_path / "run")
    assert running.state == 3 and b"function" not in (tmp_path / "run").read_bytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_gradients_are_those_of_the_step(dtype):
    params = {name: rng.normal(size=(5, 2)) for name in ("rows", "far", "split", "away", "fixed")}

    def loss(p, ids):
        h = (
            p["rows"][ids] * p["far"][ids]
            + ops.all_gather(p["split"]).reshape(-1, 2)[ids]
            + p["away"][0] * p["fixed"][0]
        )
        return pag.Mean(ops.dropout(h * h, 0.5).sum() * 4, (ids > 0).sum())

    options = {"sparse": "rows", "remote": "far", "sharded": "split", "offload": "away", "frozen": "fixed"}
    scale = pag.optim.LossScale(2.0**16) if dtype == np.float16 else None
    trainer = pag.Trainer(
        loss, params, pag.optim.SGD(1.0), replicas=2, accumulate=2, dtype=dtype, loss_scale=scale, **options
    )
    ids, before = np.array([0, 1, 1, 4, 2, 0, 4, 4]), trainer.params
    gradients = trainer.gradients(ids)
    assert trainer.step_count == 0 and all(np.array_equal(before[name], x) for name, x in trainer.params.items())
    while trainer.step_count == trainer.skipped_steps:
        gradients = trainer.gradients(ids)
        trainer.step(ids)
    for name, after in trainer.params.items():
        np.testing.assert_allclose(gradients[name], before[name] - after, 1e-5, 1e-5)


def test_a_function_compiled_in_float16():
    run = pag.compile(lambda w, x, y: (w * x, y), params=np.ones(2), dtype=np.float16)
    assert [x.dtype for x in run(np.ones(2), pag.keep_dtype(1e6))] == [np.float16, np.float32]
    with pytest.raises(ValueError, match="65504"):
        pag.compile(lambda w: w, params=np.array([1e6]), dtype=np.float16)
