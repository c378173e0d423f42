"""Gradients that other autograd systems have got wrong, each with the whole kind that it stands for."""

import functools
import math

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops

NAN, INF = math.nan, math.inf


def slope(function):
    return pag.grad(lambda x: ops.sum(function(x)))


def half(*values):
    return np.array(values, np.float16)


def written_after_use(x):
    y = ops.exp(x)
    loss = y * y
    y += 1
    return loss


def dropout_gradient_less_mask(x):
    seed = pag.next_seed()
    return slope(lambda x: ops.dropout(x, 0.5, seed=seed))(x) - ops.dropout(ops.ones_like(x), 0.5, seed=seed)


def discarded(function):
    """Both modes and second order, at a point whose result is thrown away."""

    def derivatives(x):
        def kept(x):
            return ops.where([False, True], function(x), 0) + function(x)[1]

        forward = pag.jvp(kept, [x], [ops.ones_like(x)])[1]
        return ops.stack([slope(kept)(x)[0], slope(slope(kept))(x)[0], ops.cast(ops.isnan(forward).sum(), x.dtype)])

    return derivatives


POINTS = [[1.0, 2.0], [4.0, 6.0]]
CASES = {
    "zero distance, left": (slope(lambda a: ops.l2_distance(a, POINTS)), POINTS[:1], [[-0.6, -0.8]]),
    "zero distance, right": (slope(lambda b: ops.l2_distance(POINTS[:1], b)), POINTS, [[0, 0], [0.6, 0.8]]),
    "zero L1 distance": (slope(lambda b: ops.l1_distance(POINTS[:1], b)), POINTS, [[0, 0], [1, 1]]),
    "zero norm": (slope(ops.norm), [0.0, 0.0], [0, 0]),
    "zero deviation": (slope(ops.std), [2.0, 2.0], [0, 0]),
    "square at zero": (slope(lambda x: x**2), [0.0, -3.0], [0, -6]),
    "powers at zero": (slope(lambda x: x ** np.arange(3.0)), [0.0] * 3, [0, 1, 0]),
    "first power in float16": (slope(lambda x: x**1), half(0, 2), [1, 1]),
    "log_sigmoid at zero": (slope(ops.log_sigmoid), [0.0], [0.5]),
    "log_sigmoid at zero, again": (slope(slope(ops.log_sigmoid)), [0.0], [-0.25]),
    "sigmoid at zero": (slope(ops.sigmoid), [0.0], [0.25]),
    "logaddexp at a tie, again": (slope(slope(lambda x: ops.logaddexp(x, 1.0))), [1.0], [0.25]),
    "softplus in the tails": (slope(ops.softplus), [95.0, -95.0], [1, 0]),
    "log_sigmoid does not level off": (lambda x: ops.log(slope(ops.log_sigmoid)(x)), [30.0], [-30]),
    "discarded root": (slope(lambda x: ops.where(x > 0, ops.sqrt(x), 0)), [-1.0, 4.0], [0, 0.25]),
    "exactly zero": (slope(lambda x: ops.sin(x) ** 2), [0.0], [0]),
    "exactly zero, again": (slope(slope(lambda x: ops.sin(x) ** 2)), [0.0], [2]),
    "zero factor, again": (slope(slope(lambda x: x * ops.sin(x))), [0.0], [2]),
    "product with a zero": (slope(ops.prod), [0.0, 2.0, 3.0], [6, 0, 0]),
    "infinite mask": (slope(lambda x: ops.softmax(x + [0, -INF, 0])[0]), [1.0, 5.0, 2.0], [0.196612, 0, -0.196612]),
    "infinite mask, log": (slope(lambda x: ops.logsumexp(x + [0, -INF])), [1.0, 5.0], [1, 0]),
    "ignored labels": (
        slope(lambda x: ops.cross_entropy(x, [0, -100])),
        [[0, math.log(3)], [5, 1]],
        [[-0.75, 0.75], [0, 0]],
    ),
    "ignored NaN": (slope(lambda x: ops.cross_entropy(x, [0, -100])), [[0, 0], [NAN, 1]], [[-0.5, 0.5], [0, 0]]),
    "repeated indices": (slope(lambda x: x[[2, 0, 2, 2]] * [1, 10, 100, 1000]), [1.0] * 3, [10, 0, 1101]),
    "dropout's mask": (dropout_gradient_less_mask, [0.0, 0.0, -3.0, 3.0] * 8, [0] * 32),
    "dropout's mask in float16": (dropout_gradient_less_mask, half(*[0] * 32), [0] * 32),
    "unused outputs": (slope(lambda x: ops.split(x, [2, 2, 1])[1] ** 2), [1.0, 2, 3, 4, 5], [0, 0, 6, 8, 0]),
    "tied max": (slope(ops.max), [4.0, 1.0, 4.0], [0.5, 0, 0.5]),
    "tied maximum": (slope(lambda x: ops.maximum(x, x)), [4.0], [1]),
    "tied pool": (slope(lambda x: ops.max_pool(x, 2)), [[[4.0, 4.0]]], [[[0.5, 0.5]]]),
    "axis of length 1, left": (slope(lambda x: x * [[3, 4, 5]]), [[1.0], [2.0]], [[12], [12]]),
    "axis of length 1, right": (slope(lambda x: [[1], [2]] * x), [[3.0, 4.0, 5.0]], [[3, 3, 3]]),
    "write after a save": (slope(written_after_use), [0.0, 1.0], [2, 14.778112]),
    "float16 sum that cancels": (ops.sum, half(6e4, 6e4, -6e4), 6e4),
    "float16 mean": (ops.mean, half(6e4, 6e4), 6e4),
    "float16 norm": (ops.norm, half(300, 400), 500),
    "float16 gradients that cancel": (slope(lambda x: x * half(6e4, 6e4, -6e4)), half(0), [6e4]),
    "float16 uses that cancel": (slope(lambda x: x * -6e4 + x * 6e4 + x * 6e4), half(0), [6e4]),
    "float16 quotient": (slope(lambda x: 512 / x), half(512), [-1 / 512]),
    "float16 repeated rows": (slope(lambda x: x[np.zeros(4096, int)]), half(0), [4096]),
    **{
        f"discarded {function.__name__} at {point}": (discarded(function), [point, 0.5], [0, 0, 0])
        for function, point in [
            *[(each, -1.0) for each in (ops.log, ops.sqrt, ops.rsqrt, ops.log1p)],
            *[(each, 0.0) for each in (ops.log, ops.sqrt, ops.cbrt, ops.reciprocal)],
            *[(each, NAN) for each in (ops.tanh, ops.gelu, ops.silu, ops.square, ops.abs)],
            *[(each, 200.0) for each in (ops.exp, ops.sinh, ops.arcsin, ops.arctanh)],
        ]
    },
}


@functools.lru_cache(None)
def results():
    inputs = {name: np.asarray(x) for name, (_, x, _) in CASES.items()}
    return pag.compile(lambda xs: {name: CASES[name][0](x) for name, x in xs.items()})(inputs)


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    np.testing.assert_allclose(results()[name], CASES[name][2], rtol=2e-6, atol=5e-7)


def test_a_matmul_over_nan_data_still_gives_nan():
    gradient = pag.compile(pag.grad(lambda w, x: (x @ w)[1, 0]))(np.ones((1, 1)), np.array([[NAN], [1]]))
    assert np.isnan(gradient).all()


@pytest.mark.emulator_only("PopXL does not say what a maximum does with NaN")
def test_a_nan_survives_a_large_reduction():
    def reductions(x):
        extremes = [ops.max(x, 1), ops.min(x, 0), ops.max(x), ops.max_pool(x[None, None], 4), ops.logsumexp(x, 1)]
        return [*extremes, *[ops.sum(y, 1) for y in (ops.relu(x), ops.maximum(x, 2), ops.clip(x, 0, 1))]]

    x = np.ones((512, 512), np.float32)
    x[0, 0] = np.nan
    assert [np.flatnonzero(np.isnan(y)).tolist() for y in pag.compile(reductions)(x)] == [[0]] * 8


def test_a_number_past_the_range_of_float16_is_used_whole_or_is_a_mask():
    def masked(x):
        x[:1] = -1e9
        return x

    cases = [
        (lambda x: x + 1e5, [40_000, INF, INF]),
        (lambda x: -1e5 - x, [-40_000, -INF, -INF]),
        (lambda x: x / np.array([1e5, 1, 1]), [-0.6, 1, INF]),
        (lambda x: ops.logaddexp(x, -1e9), [-60_000, 1, INF]),
        (lambda x: ops.where(x > 1e9, x, -1e9), [-INF, -INF, INF]),
        (lambda x: ops.clip(x, 0, 1e9), [0, 1, INF]),
        (lambda x: ops.hardtanh(x, -1e9, 1e9), [-60_000, 1, INF]),
        (lambda x: ops.maximum(x, -1e9), [-60_000, 1, INF]),
        (lambda x: ops.pad(x, (0, 1), constant_values=-1e9), [-60_000, 1, INF, -INF]),
        (masked, [-INF, 1, INF]),
    ]
    results = pag.compile(lambda x: [f(x * 1) for f, _ in cases])(half(-60_000, 1, INF))
    np.testing.assert_equal(results, [half(*expected) for _, expected in cases])


@pytest.mark.parametrize(
    "function, x",
    [
        (lambda x: ops.full_like(x, 1e6), half(1)),
        (lambda x: x * 1e40, np.float32(1)),
        (ops.exp, np.array([INF, 1e300])),
    ],
)
def test_any_other_number_that_would_become_infinite_is_refused(function, x):
    with pytest.raises(ValueError, match=r"the value 1e\+\d+ does not fit in float"):
        pag.compile(function)(x)
