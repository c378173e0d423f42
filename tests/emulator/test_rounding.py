"""The IPU's float16 modes: overflow that clips or gives NaN, and stochastic rounding."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu.emulator import inspect, popxl
from pag_ipu.emulator.popxl.ops._random import _round_stochastically
from tests.emulator.graphs import build, f32, run

ops = popxl.ops


@pytest.mark.parametrize(
    "mode, asks_for_nan, beyond", [("", True, np.inf), ("clip", False, 65504), ("clip", True, np.nan)]
)
def test_overflow(monkeypatch, mode, asks_for_nan, beyond):
    def program(x, wide):
        popxl.gir()._nan_on_overflow = asks_for_nan
        column = x.reshape((2, 1))
        table = ops.var_updates.sparse_accumulate_(x * 200, x * 200, popxl.constant([0, 1]))
        overflows = [x * 300, column @ ops.abs(column[:1]), ops.cast(x, popxl.float32) * 1e3, table]
        overflows = [ops.cast(y, popxl.float16).flatten() for y in overflows]
        return [*overflows, ops.exp(x), ops.cast(wide, popxl.float16)]

    monkeypatch.setenv("PAG_IPU_OVERFLOW", mode)
    *overflows, exp, kept = run(program, np.float16([300, -300]), f32(65519, -np.inf, np.nan, 1e-9))
    np.testing.assert_array_equal(overflows, [[beyond, -beyond]] * 4)
    np.testing.assert_array_equal(exp, [beyond, 0])
    np.testing.assert_array_equal(kept, [65504, -np.inf, np.nan, 0])


def test_an_unknown_overflow_mode_is_named(monkeypatch):
    monkeypatch.setenv("PAG_IPU_OVERFLOW", "saturate")
    with pytest.raises(ValueError, match="PAG_IPU_OVERFLOW is 'saturate'"):
        run(ops.exp, f32(1))


@pytest.mark.parametrize("kernels", "01")
def test_stochastic_rounding_is_unbiased_and_follows_the_seed(monkeypatch, kernels):
    monkeypatch.setenv("PAG_IPU_KERNELS", kernels)

    def program(x, seed):
        _round_stochastically(seed)
        total = ops.init((2000,), popxl.float16) + 2048
        # To the nearest, each half would be lost. With one noise for every pass, all would go up or none.
        counted = ops.repeat(popxl.gir().create_graph(lambda t: t + 0.5, total), 100, total)[0]
        return ops.cast(x, popxl.float16), ops.cast(x, popxl.float16), counted

    inexact, exact = f32(1 + 2**-12, -3.0007, 2 - 2**-12, 1e-8, 3.3e-6, 65500), f32(-0.0, 0.375, np.inf, np.nan, 2**-24)
    x = np.tile(np.concatenate([inexact, exact]), (20000, 1))
    ir, inputs, outputs = build(program, x, np.uint32([0, 0]))
    with popxl.Session(ir) as session:
        runs = [session.run(dict(zip(inputs, [x, np.uint32([seed, 0])]))) for seed in (1, 1, 2)]
    rounded, again, counted = (runs[0][stream] for stream in outputs)

    draws, spacing = rounded[:, : len(inexact)].astype(float), f32(2**-10, 2**-9, 2**-10, 2**-24, 2**-24, 32)
    assert (np.abs(draws - inexact) < spacing).all()
    # A draw's deviation is at most half the spacing, so this is four standard errors.
    assert (np.abs(draws.mean(0) - inexact) < 2 * spacing / len(x) ** 0.5).all()
    assert rounded[:, len(inexact) :].tobytes() == np.tile(exact.astype(np.float16), (len(x), 1)).tobytes()
    assert abs(counted.mean(dtype=float) - 2098) < 1 and 7 < counted.std(dtype=float) < 10
    assert rounded.tobytes() == runs[1][outputs[0]].tobytes()
    assert rounded.tobytes() not in (runs[2][outputs[0]].tobytes(), again.tobytes())


@pytest.mark.emulator_only("it names a kernel")
def test_a_kernels_results_are_rounded_stochastically_too():
    row = np.random.default_rng(0).standard_normal(16).astype(np.float16)
    x, exact = np.tile(row, (4096, 1)), np.exp(row.astype(float)) / np.exp(row.astype(float)).sum()
    with pag.compile(pag.ops.softmax, stochastic_rounding=True) as softmax:
        draws = softmax(x).astype(float)
        assert "softmax" in inspect.kernels_used(popxl.Session(softmax.report(x).ir))
    spacing = np.spacing(exact.astype(np.float16)).astype(float)
    assert (np.abs(draws - exact) < spacing).all()
    assert (np.abs(draws.mean(0) - exact) < 2 * spacing / len(x) ** 0.5).all()
