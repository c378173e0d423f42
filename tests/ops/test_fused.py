"""PopART's fused ops: that programs use them, and that they cost neither accuracy nor the gradient conventions."""

import collections
import math

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.emulator.popxl._analysis import called_graphs
from pag_ipu.ops.pools import pooled_maxima
from tests.graphs import executable_of
from tests.ops.table import torch

F = torch.nn.functional
counts = pytest.mark.emulator_only("it reads the emulator's graphs")


def batch_norm(x, library=ops):
    return library.batch_norm(x, None, None, training=True)


def popxl_ops(function, *arguments):
    ir = executable_of(function, *arguments).ir
    return [op for graph in called_graphs(ir) if graph is not ir.main_graph for op in graph._ops], ir


def pulled(function):
    def with_gradient(x, g):
        y, pull_back = pag.vjp(function, x)
        return y, *pull_back(g)

    return with_gradient


def passes(graph, size):
    """How many times the ops other than products write `size` bytes."""
    plain = [op for op in graph._ops if not (op.is_view or op.called_graphs or op.kind in ("matmul", "host_load"))]
    own = sum(t.nelms * np.dtype(t.dtype.as_numpy()).itemsize for op in plain for t in op.outputs) / size
    return own + sum(passes(callee, size) for op in graph._ops for callee in op.called_graphs)


@counts
@pytest.mark.parametrize(
    "function, kind, most",
    [
        (ops.gelu, "geluerf_grad", 4),
        (lambda x: ops.gelu(x, "tanh"), "gelu_grad", 4),
        (ops.silu, "swish_grad", 4),
        (ops.softmax, "softmax_grad", 7.5),
        (ops.layer_norm, "group_norm_grad", 4.5),
        (lambda x: ops.group_norm(x, 2), "group_norm_grad", 4.5),
        (batch_norm, "group_norm_grad", 5.5),
        (lambda x: ops.dropout(x, 0.1), "dropout", 2.5),
        (lambda x: ops.cross_entropy(x, np.zeros((2, 4, 64), int)), "nll_loss_with_softmax_grad", 9),
        (lambda x: ops.avg_pool(x, 2), "average_pool_grad", 9.5),
        (lambda x: pooled_maxima(x, 3, 2, 1, 1, False, first=True), "max_pool", 28),
    ],
)
def test_float16_forward_and_backward_write_little(function, kind, most):
    x = np.zeros((2, 4, 64, 64), np.float16)
    found, ir = popxl_ops(pulled(function), x, np.zeros(_shape_of(function, x), np.float16))
    assert kind in {op.kind for op in found}
    assert passes(ir.main_graph, x.nbytes) <= most


def _shape_of(function, x):
    shapes = []
    executable_of(lambda x: shapes.append(function(x).shape) or x, x)
    return shapes[0]


@counts
@pytest.mark.parametrize("length", [16, 256, 520])
def test_float16_attention_has_float16_operands_and_one_op_for_each_of_its_draws(length):
    def loss(x, bias):
        for _ in range(2):
            x = pag.checkpoint(lambda x: ops.attention(x, x[:1], x[:1], bias, 0.1, enable_gqa=True))(x)
        return x.sum()

    arguments = np.zeros((2, length, 8), np.float16), np.zeros((length, length), np.float16)
    found, _ = popxl_ops(pag.grad(loss, (0, 1)), *arguments)
    assert {t.dtype.name for op in found if op.kind == "matmul" for t in op.inputs} == {"float16"}
    # On an IPU, two of either would disagree for one seed.
    graphs = collections.Counter(kind for kind, _ in {(op.kind, op.graph) for op in found})
    assert graphs["dropout"] == graphs["create_random_seed"] == 1


def assert_close_to_torch(results, function, arrays, g):
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y = function(*inputs)
    for found, wanted in zip(results, [y, *torch.autograd.grad(y, inputs, torch.tensor(g, dtype=torch.float64))]):
        wanted = wanted.numpy(force=True)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=3e-3 * abs(wanted).max() + 2.0**-24)


@pytest.mark.slow
def test_float16_norms_are_accurate_far_from_zero_and_with_a_tiny_eps():
    rng = np.random.default_rng(0)
    noise, g = rng.normal(size=(2, 8, 256))
    pairs = [
        (ops.layer_norm, lambda x: F.layer_norm(x, [256])),
        (lambda x: ops.layer_norm(x, eps=1e-12), lambda x: F.layer_norm(x, [256], eps=1e-12)),
        (lambda x: ops.group_norm(x, 4), lambda x: F.group_norm(x, 4)),
        (batch_norm, lambda x: batch_norm(x, F)),
    ]
    program = pag.compile(lambda x, g: [pulled(ours)(x, g) for ours, _ in pairs])
    outlier_first = np.where(np.arange(256), noise, 3000)
    for x, scale in [(noise + 1000, 1), (outlier_first, 1), (noise * 1e-5, 1e-3), (noise * 0 + 0.7, 1e-3)]:
        x, scaled = np.float16(x), np.float16(g * scale)
        for results, (_, theirs) in zip(program(x, scaled), pairs):
            assert_close_to_torch(results, theirs, [x], scaled)


@pytest.mark.parametrize(
    "length, attend",
    [(128, ops.attention), (256, ops.attention), pytest.param(256, pag.vmap(ops.attention), marks=pytest.mark.slow)],
)
def test_float16_attention_is_accurate_where_its_scores_or_their_gradients_do_not_fit(length, attend):
    def with_gradients(g, *qkv):
        y, pull_back = pag.vjp(attend, *qkv)
        return y, *pull_back(g)

    program, (g, q, k, v) = pag.compile(with_gradients), np.random.default_rng(0).normal(size=(4, 2, length, 16))
    lean = np.eye(16)[0] * 600
    for arrays in [(g * 1e-4, q, k, v), (g * 300, q / 8, k / 8, v * 300), (g, q, k, v + 300), (g / 8, q, k, v * 1e4)]:
        first, *others = map(np.float16, arrays)
        assert_close_to_torch(program(first, *others), F.scaled_dot_product_attention, others, first)
    q[..., 0] = k[..., 0] = 0
    huge = [np.float16(x) for x in (q + lean, k + lean, v)]
    expected = F.scaled_dot_product_attention(*[torch.tensor(x, dtype=torch.float64) for x in huge])
    np.testing.assert_allclose(program(np.float16(g), *huge)[0], expected, atol=0.01)


@pytest.mark.parametrize("long", [256, 4])
def test_the_mask_of_float16_attention_is_the_same_going_back(monkeypatch, long):
    monkeypatch.setattr(ops.dot_attention, "LONG", long)

    def gradients(*qkv):
        def loss(*qkv):
            return ops.sin(ops.attention(*qkv, dropout_p=0.5)).sum()

        # One draw serves both: the reverse rule, and the forward one along the gradient that it gave.
        (_, slopes), along = pag.jvp(pag.value_and_grad(loss, (0, 1, 2)), qkv, qkv)
        return sum((a * b).astype(np.float32).sum() for a, b in zip(slopes, qkv)), along[0]

    reverse, forward = pag.compile(gradients)(*np.float16(np.random.default_rng(0).normal(size=(3, 2, 6, 4))))
    assert reverse == pytest.approx(forward, rel=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_discarded_row_of_nan_sends_nothing_back(dtype):
    def gradients(x, w):
        rows = [ops.layer_norm, ops.rms_norm, lambda x, w: batch_norm(x.T).T * 1]
        rows += [lambda x, w, f=f: f(x) for f in (ops.gelu, ops.silu, ops.softmax)]
        return [pag.grad(lambda x, w, f=f: ops.sin(f(x, w)[1:]).sum(), (0, 1))(x, w) for f in rows]

    program, x, w = pag.compile(gradients), dtype(np.arange(12).reshape(3, 4) % 5), np.ones(4, dtype)
    expected = program(x, w)
    x[0, 1] = math.nan
    np.testing.assert_equal(program(x, w), expected)


def test_a_loss_is_exact_for_a_label_of_vanishing_probability():
    loss, gradient = pag.compile(pag.value_and_grad(lambda x: ops.cross_entropy(x, [1])))(np.float16([[900, -900, 0]]))
    assert loss == 1800 and gradient.tolist() == [[1, -1, 0]]
