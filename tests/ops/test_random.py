"""Each distribution against its law, and the promises on when draws differ. Every seed is fixed."""

import itertools
import re

import numpy as np
import pytest
from scipy import special, stats

import pag_ipu as pag
from pag_ipu import ops, random

COUNT = 100_000
LOGITS = np.array([0.5, -np.inf, 2, -1, 0], np.float32)
WIDE = (-(2**31), 2**30)


@pytest.fixture(scope="module")
def drawn():
    def draw(bound):
        return {
            "normal": random.normal((COUNT // 5 + 1, 5), 3, 2),
            "half normal": random.normal(COUNT, dtype=np.float16),
            "uniform": random.uniform(COUNT, -1, 3),
            "coarse": random.uniform(COUNT, 1000, 1002, dtype=np.float16),
            "die": random.randint(COUNT, -2, bound),
            "wide": random.randint(COUNT, *WIDE),
            "bernoulli": random.bernoulli(np.array([0, 0.01, 0.7, 1]), (COUNT, 4)),
            "categorical": random.categorical(ops.broadcast_to(LOGITS[:, None] + 2.0**22, (5, COUNT)), axis=0),
            "orders": pag.scan(lambda _, __: (None, random.permutation(4)), None, length=4800)[1],
            "long order": random.permutation(20_000),
            "empty": [random.normal((0, 3)), random.randint(0, 0, 2), random.permutation(0), random.uniform(())],
        }

    return pag.compile(draw)(5)


def follows(counts, chances):
    return stats.chisquare(counts, np.sum(counts) * np.divide(chances, np.sum(chances), dtype=float)).pvalue > 1e-3


def test_normal(drawn):
    z = (drawn["normal"].ravel() - 3) / 2
    assert stats.kstest(z, "norm").pvalue > 1e-3 and stats.kurtosistest(z).pvalue > 1e-3
    # The two halves come from the same uniform numbers.
    halves = z[: len(z) // 2], z[len(z) // 2 + 1 :]
    assert stats.pearsonr(*halves).pvalue > 1e-3 and stats.pearsonr(*np.square(halves)).pvalue > 1e-3
    assert drawn["half normal"].dtype == np.float16
    assert stats.kstest(drawn["half normal"].astype(float), "norm").pvalue > 1e-3


def test_uniform_never_rounds_up_to_high(drawn):
    assert stats.kstest(drawn["uniform"], "uniform", (-1, 4)).pvalue > 1e-3
    values, counts = np.unique(drawn["coarse"], return_counts=True)
    assert values.tolist() == [1000, 1000.5, 1001, 1001.5] and follows(counts, [1] * 4)


def test_randint_is_even_in_its_high_and_low_bits(drawn):
    assert drawn["die"].dtype == np.int32 and follows(np.bincount(drawn["die"] + 2), [1] * 7)
    wide = drawn["wide"].astype(np.int64)
    assert wide.max() < WIDE[1] and follows(np.histogram(wide, 48, WIDE)[0], [1] * 48)
    assert follows(np.bincount(wide % 768), [1] * 768)


def test_bernoulli(drawn):
    never, rare, often, always = drawn["bernoulli"].sum(0)
    assert drawn["bernoulli"].dtype == bool and (never, always) == (0, COUNT)
    assert stats.binomtest(rare, COUNT, 0.01).pvalue > 1e-3 and stats.binomtest(often, COUNT, 0.7).pvalue > 1e-3


def test_categorical(drawn):
    counts, possible = np.bincount(drawn["categorical"]), np.isfinite(LOGITS)
    assert counts[1] == 0 and follows(counts[possible], special.softmax(LOGITS[possible]))


def test_permutation(drawn):
    orders, counts = np.unique(drawn["orders"], axis=0, return_counts=True)
    assert list(map(tuple, orders)) == list(itertools.permutations(range(4))) and follows(counts, [1] * 24)
    order = drawn["long order"]
    assert np.array_equal(np.sort(order), np.arange(20_000)) and stats.pearsonr(order, np.sort(order)).pvalue > 1e-3


def test_empty_and_scalar_shapes(drawn):
    assert [x.shape for x in drawn["empty"]] == [(0, 3), (0,), (0,), ()]


def test_parameters_have_gradients_and_recomputation_draws_the_same():
    def both(a, b):
        def draw(a, b):
            return pag.scan(lambda _, __: (None, (random.normal(3, a, b), random.uniform(3, a, b))), None, length=2)[1]

        (z, u), pull_back = pag.vjp(pag.checkpoint(draw), a, b)
        return z, u, pull_back((ops.ones_like(z), ops.zeros_like(u))), pull_back((ops.zeros_like(z), ops.ones_like(u)))

    z, u, by_normal, by_uniform = pag.compile(both)(np.float32(1), np.full(3, 3, np.float32))
    np.testing.assert_allclose(np.hstack(by_normal), [6, *((z - 1) / 3).sum(0)], atol=1e-5)
    np.testing.assert_allclose(np.hstack(by_uniform), [((3 - u) / 2).sum(), *((u - 1) / 2).sum(0)], atol=1e-5)


def test_draws_differ_by_call_and_replica_and_repeat_by_seed():
    def draw(_):
        return [random.uniform(4, **options) for options in ({}, {"same_across": pag.Group()}, {"seed": [1, 2]})]

    first, again = (pag.compile(draw, replicas=2, seed=7) for _ in range(2))
    own, shared, seeded = np.stack([first(np.zeros(2)), first(np.zeros(2))], 1)
    assert [len(np.unique(x.reshape(4, 4), axis=0)) for x in (own, shared, seeded)] == [4, 2, 1]
    assert np.array_equal(shared[:, 0], shared[:, 1]) and np.array_equal(again(np.zeros(2))[0], own[0])


@pytest.mark.slow
def test_a_resumed_trainer_draws_what_it_would_have(tmp_path):
    def trainer():
        return pag.Trainer(lambda w, x: ops.square(random.normal(3, w) - x).mean(), np.ones(3), pag.optim.SGD(0.1))

    first, resumed, x = trainer(), trainer(), np.ones((1, 3))
    first.step(x)
    first.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    assert [first.step(x) for _ in range(2)] == [resumed.step(x) for _ in range(2)]


@pytest.mark.parametrize(
    "error, words, draw",
    [
        (ValueError, "normal: std is float32[2], which does not broadcast", lambda n: random.normal(3, 0, [1, 2])),
        (TypeError, "uniform: dtype must be float16 or float32", lambda n: random.uniform(3, dtype=int)),
        (ValueError, "uniform: shape (-1,) has a negative size", lambda n: random.uniform(-1)),
        (ValueError, "randint: low must be below high, but got 3 and 3", lambda n: random.randint(2, 3, 3)),
        (ValueError, "low must be below high", lambda n: random.randint(2, 3, n)),
        (TypeError, "randint: low and high must be integers", lambda n: random.randint(2, 0, 2.5)),
        (ValueError, "bernoulli: p must be a probability, but got 1.5", lambda n: random.bernoulli(1.5)),
        (ValueError, "categorical: needs an axis with one class", lambda n: random.categorical(0.0)),
        (TypeError, "permutation: n must be an integer", lambda n: random.permutation(n)),
        (TypeError, "normal: a seed is uint32[2]", lambda n: random.normal(2, seed=3)),
    ],
)
def test_bad_arguments(error, words, draw):
    with pytest.raises(error, match=re.escape(words)):
        pag.compile(draw)(2)


def test_gamma_and_truncated_normal_follow_their_laws_with_gradients():
    shapes, lower, upper = np.array([0.2, 1, 30]), np.array([-2, 0.5, -np.inf, 20]), np.array([1, np.inf, -6, 21])

    def draw(a, lower, upper):
        gammas = pag.jvp(lambda a: random.gamma(a, (20_000, 3)), [a], [np.ones(3)])
        return gammas, pag.jvp(
            lambda *ends: random.truncated_normal((20_000, 4), *ends), [lower, upper], [np.ones(4)] * 2
        )

    (gammas, by_shape), (normals, by_shift) = pag.compile(draw)(shapes, lower, upper)
    chances = [*stats.gamma.cdf(gammas, shapes).T, *stats.truncnorm.cdf(normals, lower, upper).T]
    assert min(stats.kstest(each, "uniform").pvalue for each in chances) > 1e-3
    np.testing.assert_allclose(by_shape.mean(0), 1, rtol=0.04)
    # Moving both bounds moves the mean by 1 less the variance.
    np.testing.assert_allclose(by_shift.mean(0), 1 - stats.truncnorm.var(lower, upper), rtol=0.01)
