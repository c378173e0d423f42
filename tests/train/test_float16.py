"""float16 training gives float32's gradients, or stops and says why."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from tests.marks import in_ci

ROWS, WIDTH, TOKENS = 8, 4, 40_000

COLLECTIVES = {
    "none": lambda h: h,
    "all_reduce": lambda h: h + ops.all_reduce(h) / 4,
    "all_gather": lambda h: h + ops.all_gather(h, axis=0)[::-1][: len(h)] / 2,
    "broadcast": lambda h: h * ops.tanh(ops.broadcast(h)),
}


def in_scan(sums):
    def run(h, mask):
        def add(totals, rows):
            return tuple(total + part for total, part in zip(totals, sums(*rows))), None

        return pag.scan(add, (ops.zeros((), h.dtype),) * 2, (h[:, None], mask[:, None]))[0]

    return run


BODIES = {
    "none": lambda sums: sums,
    "checkpoint": pag.checkpoint,
    "subgraph": pag.subgraph,
    "cond": lambda sums: (
        lambda h, mask: pag.cond(mask.min() >= 0, sums, lambda h, mask: (h[0, 0], mask[0, 0]), h, mask)
    ),
    "scan": in_scan,
    "vmap": lambda sums: lambda h, mask: [x.sum() for x in pag.vmap(sums)(h[:, None], mask[:, None])],
}


def gradients_of_a_random_mix(seed, dtype):
    """Each example has many tokens, of which a very unequal number count, so sums and counts pass 65,504."""
    rng = np.random.default_rng(seed)
    replicas, accumulate = int(rng.choice([2, 4])), int(rng.integers(1, 4))
    collective, body = list(COLLECTIVES.values())[seed % 4], list(BODIES.values())[seed % 6]
    sharded, staged = bool(seed % 3 == 0 or rng.integers(2)), bool(rng.integers(2))
    params = {"table": rng.normal(size=(ROWS, WIDTH)), "w": rng.normal(size=(WIDTH, WIDTH)) / 2}
    size = 3 * replicas * accumulate
    shares = rng.choice([0, 0.01, 0.3, 1], size // 3).repeat(3) + np.eye(size)[0]
    batch = rng.integers(ROWS, size=size), np.float32(np.arange(TOKENS) < TOKENS * shares[:, None])

    def sums(h, mask):
        return (((h * h).mean(1, keepdims=True) * mask).sum(), mask.sum())

    def loss(p, ids, mask):
        h = collective(ops.sharded_gather(p["table"], ids) if sharded else p["table"][ids])
        with pag.stage(int(staged)):
            return pag.Mean(*body(sums)(ops.tanh(h @ p["w"]), mask))

    options = {"replicas": replicas, "accumulate": accumulate, "pipeline": staged, "sharded": ["table"] * sharded}
    with pag.Trainer(loss, params, pag.optim.SGD(1.0), dtype=dtype, **options) as trainer:
        value = trainer.step(*batch)
        while trainer.skipped_steps == trainer.step_count:
            value = trainer.step(*batch)
        return value, np.concatenate([params[name] - trainer.params[name] for name in params])


@pytest.mark.parametrize("seed", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_mean_of_unequal_counts(seed):
    (loss, half), (expected_loss, single) = (gradients_of_a_random_mix(seed, x) for x in (np.float16, np.float32))
    np.testing.assert_allclose(loss, expected_loss, rtol=3e-3)
    np.testing.assert_allclose(half, single, atol=1e-2 * np.abs(single).max())


@pytest.mark.slow
@pytest.mark.parametrize("seed", in_ci([0, 2, 3, *range(5, 24)], [0, 2, 3, 5]))
def test_more_means_of_unequal_counts(seed):
    test_a_mean_of_unequal_counts(seed)


def test_a_count_that_depends_on_a_weight_is_refused():
    trainer = pag.Trainer(lambda w: pag.Mean(*pag.checkpoint(lambda: (w * w, w * 2))()), np.ones(()), pag.optim.SGD())
    with pytest.raises(ValueError, match="count of a pag.Mean depends on a trained parameter"):
        trainer.report()


def squares(**options):
    options = {"dtype": np.float16, **options}
    return pag.Trainer(lambda w, x: ((x @ w) ** 2).mean(), np.float32([1, 2, 3]), pag.optim.SGD(1e-3), **options)


def test_an_infinite_loss_is_skipped_at_any_scale_and_ends_the_run():
    trainer, x = squares(), np.full((2, 3), 100.0)
    for _ in range(63):
        trainer.step(x)
    with pytest.raises(FloatingPointError, match="no progress for 64 steps: the loss is"):
        trainer.step(x)
    assert (trainer.skipped_steps, trainer.params.tolist()) == (64, [1, 2, 3])
    trainer.step(x / 100)
    assert trainer.skipped_steps == 64


@pytest.mark.parametrize(
    "loss, scale, cause",
    [
        (lambda w, x: (w * x * 4).sum(), 2.0**15, "not finite at a loss scale of 32768"),
        (lambda w, x: ops.sqrt(w * x).sum(), None, "not finite at a loss scale of 6.1"),
        (lambda w, x: ops.sqrt(w * x).sum() / 30_000, None, "zero in float16"),
    ],
)
def test_a_gradient_that_no_scale_suits_ends_the_run(loss, scale, cause):
    trainer = pag.Trainer(loss, np.zeros(1), pag.optim.SGD(1), dtype=np.float16, loss_scale=scale)
    with pytest.raises(FloatingPointError, match=cause):
        trainer.steps(100, np.ones(100))


def test_a_value_that_float16_cannot_hold_is_refused_unless_it_is_kept():
    def loss(w, x, y):
        return (ops.cast(w * x, np.float32) + ops.cast(y["large"], np.float32)).mean()

    trainer, x = pag.Trainer(loss, np.zeros(()), pag.optim.SGD(0), dtype=np.float16, replicas=2), np.ones(2)
    for large in (np.array([-np.inf, 7e4]), np.float32([np.nan, -7e4]), 1e30, pag.whole(np.array([65520.0]))):
        for call in (trainer.step, trainer.evaluate, trainer.compile(loss)):
            with pytest.raises(ValueError, match=r"\['large'\]: it holds .* pag.keep_dtype"):
                call(x, {"large": large})
    assert trainer.step_count == 0
    assert trainer.step(x, pag.keep_dtype(pag.whole({"large": np.array([70_000.0, 70_002.0])}))) == 70_001
    compiled = trainer.compile(lambda w, x: x)
    assert [compiled(mark(x)).dtype for mark in (pag.keep_dtype, np.array)] == [np.float32, np.float16]
    with pytest.raises(ValueError, match="keep_dtype"):
        compiled(x * 7e4)


@pytest.mark.parametrize(
    "saved, resumed",
    [(lambda step: 0.01, 1.0), (lambda step: 1.0, 1.0), (None, 0.5), (None, lambda step: 0.5)],
)
def test_a_resumed_run_says_if_its_learning_rate_is_another(tmp_path, saved, resumed):
    def trainer(lr):
        return pag.Trainer(lambda w, x: (w * x).sum(), np.zeros(1), pag.optim.SGD(lr))

    first = trainer(1.0)
    if saved is not None:
        first.lr = saved
    first.save(tmp_path / "run")
    with pytest.warns(UserWarning, match="was saved with a learning rate of"):
        trainer(resumed).load(tmp_path / "run")


def test_an_absurd_number_of_replicas_is_refused():
    with pytest.raises(ValueError, match="at most 4096"):
        squares(replicas=10**9)
    with pytest.raises(ValueError, match="at most 4096"):
        pag.compile(abs, replicas=10**9)


def test_debug_nans_lets_the_scale_recover_from_an_overflow():
    trainer = pag.Trainer(
        lambda w, x: (w * x * 8).sum(), np.ones(1), pag.optim.SGD(0.125), dtype=np.float16, debug_nans=True
    )
    for _ in range(4):
        trainer.step(np.ones(1))
    assert (trainer.skipped_steps, trainer.loss_scale, trainer.params[0]) == (3, 2**12, 0)
