"""Attention in blocks: against the table's oracle with tiny blocks, and its memory at real lengths."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.emulator import inspect
from pag_ipu.ops import dot_attention
from tests.graphs import step_of
from tests.ops import harness
from tests.ops.rows.layers import _attention
from tests.ops.table import Row, booleans, normal, sample

BLIND_ROW = booleans(2, 1, 7, 5) & (np.arange(7) != 2)[:, None]
SAMPLES = [
    sample(normal(2, 4, 7, 3), normal(2, 2, 5, 3), normal(2, 1, 5, 2), BLIND_ROW, is_causal=True, enable_gqa=True),
    sample(normal(2, 5, 3), normal(1, 9, 3), normal(1, 9, 2), normal(5, 9), scale=-0.5, is_causal=True),
    sample(normal(8, 2), normal(3, 4, 2), normal(2, 1, 4, 3), normal(3, 1, 4)),
    sample(normal(11, 2), normal(3, 2), normal(3, 1), np.array([True, False, True])),
    sample(normal(17, 2), normal(15, 2), normal(15, 1), booleans(17, 1), is_causal=True),
]
CASES = harness.cases_of(Row("attention", _attention, *SAMPLES))


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(dot_attention, "BLOCK", 2)
    monkeypatch.setattr(dot_attention, "LONG", 3)
    monkeypatch.setattr(dot_attention, "KEPT", 0)


@pytest.mark.parametrize(
    "case, dtype",
    [
        pytest.param(case, dtype, id=f"{case.label}-{dtype}", marks=[pytest.mark.slow] * bool(number or half))
        for number, case in enumerate(CASES)
        for half, dtype in enumerate(["float32", "float16"])
    ],
)
def test_value_and_derivatives(tiny_blocks, case, dtype):
    harness.compare(case, dtype, harness.run([case], dtype)[0])


@pytest.mark.parametrize(
    "case", [pytest.param(x, id=x.label, marks=[pytest.mark.slow] * bool(number)) for number, x in enumerate(CASES)]
)
def test_value_and_derivatives_with_weights_kept_in_float16(tiny_blocks, monkeypatch, case):
    monkeypatch.setattr(dot_attention, "KEPT", 20)
    harness.compare(case, "float16", harness.run([case], "float16")[0])


def test_dropout_is_the_same_in_every_pass_and_differs_between_blocks(tiny_blocks):
    # With equal scores and the identity for values, the result is the mask, and so is the values' gradient.
    def masks(value):
        attend = lambda v: ops.attention(ops.zeros((8, 1)), ops.zeros((64, 1)), v, dropout_p=0.25)  # noqa: E731
        first, pull_back = pag.vjp(attend, value)
        return first, pull_back(ops.eye(8, 64))[0].T[:8], pag.jvp(attend, (value,), (value,))

    result, gradient, (other, tangent) = pag.compile(masks)(np.eye(64))
    np.testing.assert_allclose(np.unique(result), [0, 1 / 48], rtol=1e-6)
    assert abs((result == 0).mean() - 0.25) < 0.06
    assert np.array_equal(result, gradient) and np.array_equal(other, tangent)
    assert len({row.tobytes() for row in [*result, *other]}) == 16


def test_a_nan_that_no_query_sees_reaches_no_value(tiny_blocks):
    key = np.where(np.arange(8)[:, None] < 5, normal(8, 2), np.nan)
    loss = lambda v, q, k: ops.attention(q, k, v, is_causal=True).sum()  # noqa: E731
    assert np.isfinite(pag.compile(pag.grad(loss))(normal(8, 2), normal(5, 2), key)).all()


def attention_loss(weights, x, padding):
    query, shared = x * weights, (x * weights)[:, :2]
    return ops.attention(query, shared, shared, padding, 0.1, is_causal=True, enable_gqa=True).sum()


def penalised(weights, *batch):
    return ops.square(pag.grad(attention_loss)(weights, *batch)).sum()


def batch_of(length):
    return np.zeros((1, 4, length, 16), np.float32), np.ones((1, 1, 1, length), bool)


@pytest.mark.parametrize("loss, length", [(attention_loss, 64), (attention_loss, 1000), (penalised, 512)])
def test_four_times_the_length_takes_under_six_times_the_memory(loss, length):
    trainer = pag.Trainer(loss, np.ones(16), pag.optim.SGD(0.1))
    short, long = (trainer.report(*batch_of(size)).peak_bytes[0] for size in (length, 4 * length))
    assert long < 6 * short


def test_a_causal_mask_saves_work():
    x = np.zeros((2048, 4), np.float32)
    causal, full = (pag.compile(lambda x, c=c: ops.attention(x, x, x, is_causal=c)).report(x) for c in (True, False))
    assert causal.flops["forward"] == full.flops["forward"] * 5 / 8


@pytest.mark.slow
@pytest.mark.emulator_only("it lists the program's ops")
def test_layers_share_their_code_and_no_tensor_is_square():
    def layers(count):
        def loss(weights, x):
            x = x * weights
            for _ in range(count):
                x = ops.attention(x, x, x)
            return x.sum()

        trainer = pag.Trainer(loss, np.ones(4), pag.optim.SGD(0.1))
        return inspect.list_ops(step_of(trainer, np.ones((1, 512, 4))).session.ir, live_only=True)

    one, five = layers(1), layers(5)
    assert sum(op.kind == "matmul" for op in one) == sum(op.kind == "matmul" for op in five) == 7
    assert max(np.prod(tensor.shape) for op in five for tensor in op.outputs) == 128 * 512


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 512])
def test_on_a_second_ipu_in_a_loop_of_layers_with_float16(monkeypatch, kept):
    monkeypatch.setattr(dot_attention, "KEPT", kept)

    def loss(weights, x):
        x, weights = pag.fan_out(x, [1])[0], pag.fan_out(weights, [1])[0]
        with pag.popxl.ipu(1):
            layer = lambda h, w: (h + ops.attention(h * w, h, h, is_causal=True), None)  # noqa: E731
            return ops.square(pag.scan(layer, x, weights)[0]).mean()

    arguments = normal(3, 4).astype(np.float16), normal(2, 300, 4).astype(np.float16)
    blocked = pag.compile(pag.grad(loss))(*arguments)
    monkeypatch.setattr(dot_attention, "LONG", 301)
    whole = pag.compile(pag.grad(loss))(*arguments)
    np.testing.assert_allclose(blocked, whole, atol=4e-3 * np.abs(whole).max())
