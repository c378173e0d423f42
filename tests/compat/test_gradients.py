"""Every op that PopXL's autodiff differentiates, against PyTorch."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pag_ipu.compat.op_gradients import TWINS
from pag_ipu.emulator import popxl
from tests.compat.harness import graph_of, ops, run_all, weights_like
from tests.emulator.graphs import build, f32, floats, i32

pytestmark = pytest.mark.emulator_only("the SDK has an autodiff of its own")

X, Y, ROW = floats(2, 3, 4), floats(2, 3, 4, seed=1), floats(4, seed=2)
POSITIVE = np.abs(X) + 0.5
IMAGE = floats(2, 4, 5, 6)
PROBS = torch.softmax(torch.tensor(X), -1).numpy()
LABELS = i32([0, 3, 1], [1, 1, 2])
PLACES = i32([[0, 1, 1, 0], [2, 0, 0, 1]], [[1, 1, 0, 2], [0, 2, 1, 0]])
TIED = f32([1, 3, 3], [2, 2, 0])
BOXES = f32([1, 0.5, 9, 7], [4.2, 3.1, 4.6, 3.3], [6, 2, 15, 13])


def const(value, dtype=None):
    return popxl.constant(value, dtype)


def updated(x, start, update):
    x = x.clone()
    x[:, start[1] : start[1] + 2, start[0] : start[0] + 3] = update
    return x


def nll(x, labels, **options):
    return F.nll_loss(x.reshape(-1, 4), labels.reshape(-1), **options)


def roi_align(x, images):
    """Two bins down, three across and two samples each way, through `grid_sample`."""
    pooled = []
    for image, (left, top, right, bottom) in zip(images, BOXES / 2):
        ys = top + max(bottom - top, 1) * (torch.arange(4.0).double() + 0.5) / 4
        xs = left + max(right - left, 1) * (torch.arange(6.0).double() + 0.5) / 6
        grid = torch.stack(torch.meshgrid(xs / 2.5 - 1, ys / 2 - 1, indexing="xy"), -1)
        samples = F.grid_sample(x[image, None], grid[None], padding_mode="border", align_corners=True)
        pooled.append(F.avg_pool2d(samples * (ys[:, None] <= 5) * (xs <= 6), 2))
    return torch.cat(pooled)


def branches(x, y, taken):
    then, otherwise = graph_of(lambda a, b: ops.tanh(a * b) * a, x, y), graph_of(lambda a: ops.sin(ops.exp(a)), x)
    return ops.conditional(taken, then, otherwise, [x, y], [x])


def nested(x, y):
    inner = graph_of(lambda a, b: (ops.tanh(a * b) * b, ops.exp(a)), x, y)
    outer = graph_of(lambda a: ops.call(inner, ops.sin(a), a)[0], x)
    first, second = ops.call(inner, x, x)
    return ops.call(outer, first * y)[0] + second


# A PopXL function, its oracle, and their inputs.
ELEMENTWISE = {
    **{name: (getattr(ops, name), getattr(torch, name), X, ROW) for name in ("add", "sub", "mul", "div")},
    **{name: (getattr(ops, name), getattr(torch, name), X) for name in ("abs", "exp", "sin", "cos", "tanh", "relu")},
    **{name: (getattr(ops, name), getattr(torch, name), X) for name in ("floor", "ceil", "sign")},
    **{name: (getattr(ops, name), getattr(torch, name), POSITIVE) for name in ("sqrt", "log", "log2")},
    "pow": (ops.pow, torch.pow, POSITIVE, ROW),
    "pow by a number": (lambda x: x**3.0, lambda x: x**3, X),
    "fmod": (lambda x: x % 0.7, lambda x: torch.fmod(x, 0.7), X),
    "negate": (ops.negate, torch.neg, X),
    "swish": (ops.swish, F.silu, X),
    "gelu": (ops.gelu, functools.partial(F.gelu, approximate="tanh"), X),
    "geluerf": (ops.geluerf, F.gelu, X),
    "where": (ops.where, torch.where, X > 0, Y, ROW),
    "a mask from a comparison": (
        lambda x: x * ops.cast(ops.greater(x, const(0.5)), x.dtype),
        lambda x: x * (x > 0.5),
        X,
    ),
    "detach": (lambda x: x * x.detach() + x.detach_(), lambda x: x * x.detach() + x.detach(), X),
    "one tensor twice": (lambda x: x * x, lambda x: x * x, X),
    "an input as an output": (lambda x: (x, ops.identity(x)), lambda x: (x, x), X),
    "an output that is used again": (lambda x: (y := ops.exp(x), y * x), lambda x: (x.exp(), x.exp() * x), X),
    "a float32 scale": (ops.mul, torch.mul, X.astype(np.float16), f32(0.5).reshape(())),
    "cast": (lambda x: ops.cast(x, popxl.float16), lambda x: x, TIED),
    "maximum": (ops.maximum, lambda *xs: torch.stack(xs).amax(0), X, Y, -X),
    "clip": (lambda x: ops.clip(x, -0.3, 0.6), lambda x: x.clamp(-0.3, 0.6), X),
}
REDUCTIONS = {
    "sum": (lambda x: ops.sum(x, [0, 2], True), lambda x: x.sum((0, 2), True), X),
    "sum of nothing": (lambda x: ops.sum(x, []), lambda x: x, X),
    "mean": (ops.mean, torch.mean, X),
    "prod": (lambda x: ops.prod(x, 1), lambda x: x.prod(1), TIED),
    "max": (lambda x: ops.max(x, [0, 2]), lambda x: x.amax((0, 2)), X),
    "min": (lambda x: ops.min(x, 1, True), lambda x: x.amin(1, True), X),
    "median": (lambda x: ops.median(x, [0, 2]), lambda x: x.transpose(0, 1).flatten(1).median(1)[0], X),
    "sumsquare": (lambda x: ops.sumsquare(x, 1), lambda x: x.square().sum(1), X),
    "l1": (lambda x: ops.l1(x, -1), lambda x: x.abs().sum(-1), X),
    "l2": (lambda x: ops.l2(x, 0), lambda x: x.norm(dim=0), X),
    "logsum": (lambda x: ops.logsum(x, 1), lambda x: x.sum(1).log(), POSITIVE),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: x.logsumexp(1), X),
    "cumsum": (lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1), X),
    "topk": (lambda x: ops.topk(x, 2, 1, False, True), lambda x: x.topk(2, 1, False), X),
}
SHAPES = {
    "reshape": (lambda x: x.reshape((4, -1)), lambda x: x.reshape(4, -1), X),
    "transpose": (lambda x: x.transpose((1, 2, 0)), lambda x: x.permute(1, 2, 0), X),
    "slice": (lambda x: x[1, 1:, ::-1], lambda x: x[1, 1:].flip(1), X),
    "subsample": (lambda x: x[:, ::2, 1::2], lambda x: x[:, ::2, 1::2], X),
    "split": (lambda x: ops.split(x, [1, 2, 1], 2)[1:], lambda x: x.split([1, 2, 1], 2)[1:], X),
    "concat": (lambda x, y: ops.concat([x, y, x], 1), lambda x, y: torch.cat([x, y, x], 1), X, Y),
    "a concatenated view": (lambda x, y: ops.exp(ops.concat_([x, y], 2)), lambda *xs: torch.cat(xs, 2).exp(), X, Y),
    "gather": (lambda x, i: ops.gather(x, i, 2), lambda x, i: x[:, :, i], X, LABELS),
    "tied_gather": (ops.tied_gather, lambda x, i: x[i], ROW, LABELS),
    "gather out of range": (
        lambda x, i: ops.gather(x, i, 1, zero_OOR=True),
        lambda x, i: x[:, i.clamp(0, 2)] * ((i >= 0) & (i < 3))[:, None],
        X,
        i32(2, 3, -1, 2),
    ),
    "groupedgather": (
        lambda x, i: ops.groupedgather(x, i, 2, 2),
        lambda x, i: torch.stack([x[k][:, i[k]] for k in range(2)]),
        X,
        LABELS,
    ),
    "scatter": (
        lambda x, i, y: ops.scatter(x, i, y, 2),
        lambda x, i, y: x.scatter(2, i, y[:1, :2, :2]),
        X,
        i32([[3, 0], [1, 2]]),
        Y,
    ),
    "scatter_reduce of slices": (
        lambda x, i: ops.scatter_reduce(x, i, "sum", axis=1, axis_size=5),
        lambda x, i: x.new_zeros(2, 5, 4).index_add(1, i, x),
        X,
        i32(4, 0, 4),
    ),
    **{
        f"scatter_reduce by {ours}": (
            lambda y, i, x, ours=ours: ops.scatter_reduce(y[:, :2], i, ours, x, 1),
            lambda y, i, x, theirs=theirs: x.scatter_reduce(1, i, y[:, :2], theirs),
            Y,
            PLACES,
            X,
        )
        for ours, theirs in (("sum", "sum"), ("max", "amax"), ("min", "amin"))
    },
    "dynamic_slice": (
        lambda x, i: ops.dynamic_slice(x, i, [2, 1], [3, 2], False),
        lambda x, i: x[:, i[1] : i[1] + 2, i[0] : i[0] + 3],
        X,
        np.uint32([1, 0]),
    ),
    "dynamic_update": (
        lambda x, i, y: ops.dynamic_update(x, i, y, [2, 1], [3, 2], False),
        updated,
        X,
        i32(0, 1),
        floats(2, 2, 3),
    ),
    "onehot": (
        lambda i, values: ops.onehot(i, const(4), values, 1),
        lambda i, values: values[F.one_hot(i, 4).transpose(1, 2)],
        LABELS,
        f32(0.1, 0.7),
    ),
}
LAYERS = {
    "matmul": (ops.matmul, torch.matmul, X, floats(5, 1, 4, 2)),
    "matmul by a vector": (ops.matmul, torch.matmul, X, ROW),
    "matmul in float16": (ops.matmul, torch.matmul, X.astype(np.float16), floats(4, 2).astype(np.float16)),
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: x.flatten(1).softmax(1).reshape(x.shape), X),
    "group_norm": (lambda *xs: ops.group_norm(*xs, 2), lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, ROW, -ROW),
    "nll_loss": (lambda p, i: ops.nll_loss(p, i, 1), lambda p, i: nll(p.log(), i, ignore_index=1), PROBS, LABELS),
    "nll_loss of logs": (
        lambda x, i: ops.nll_loss(x, i, reduction="none", log_prob=True),
        lambda x, i: nll(x, i, reduction="none").reshape(2, 3),
        X,
        LABELS.astype(np.uint32),
    ),
    "conv": (
        lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 2, 1), (1, 2), 2),
        lambda x, w: F.conv2d(F.pad(x, (0, 1, 1, 2)), w, None, (2, 1), 0, (1, 2), 2),
        IMAGE,
        floats(6, 2, 3, 2),
    ),
    "max_pool": (
        lambda x: ops.max_pool(x, (3, 2), (2, 1), (1, 1, 1, 1)),
        lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1),
        IMAGE,
    ),
    "average_pool": (
        lambda x: ops.average_pool(x, (3, 3), (2, 2), (1, 1, 1, 1), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        IMAGE,
    ),
    "interpolate": (lambda x: ops.interpolate(x, (1, 1, 2, 3)), lambda x: F.interpolate(x, None, (2, 3)), IMAGE),
    "interpolate down": (
        lambda x: ops.interpolate(x, (1, 1, 1, 0.5), "nearest", "floor", "asymmetric"),
        lambda x: F.interpolate(x, None, (1, 0.5)),
        IMAGE,
    ),
    "cubic": (
        lambda x: ops.interpolate(x, (1, 1, 1.5, 0.7), "cubic"),
        lambda x: F.interpolate(x, None, (1.5, 0.7), "bicubic"),
        IMAGE,
    ),
    "roi_align": (lambda x, i: ops.roi_align(x, const(BOXES), i, (2, 3), 0.5, 2), roi_align, IMAGE, i32(1, 0, 1)),
    "nested calls": (nested, lambda x, y: ((z := (x * x).tanh() * x * y).sin() * z).tanh() * z + x.exp(), X, Y),
    "the then branch": (branches, lambda x, y, _: (x * y).tanh() * x, X, Y, np.array(True)),
    "the else branch": (branches, lambda x, y, _: x.exp().sin() + 0 * y, X, Y, np.array(False)),
}
FAMILIES = {"elementwise": ELEMENTWISE, "reductions": REDUCTIONS, "shapes": SHAPES, "layers": LAYERS}


def by_torch(oracle, arrays):
    inputs = [torch.tensor(a.astype({"f": np.float64, "b": bool}.get(a.dtype.kind, np.int64))) for a in arrays]
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    outputs = oracle(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    roots = [y for y in outputs if y.is_floating_point()]
    seeds = [torch.tensor(weights_like(y.shape, place)).double() for place, y in enumerate(roots)]
    return [y.detach() for y in outputs], torch.autograd.grad(roots, leaves, seeds)


@functools.lru_cache
def results_of(family):
    return run_all({name: (function, arrays) for name, (function, _, *arrays) in FAMILIES[family].items()})


@pytest.mark.parametrize("family, name", [(family, name) for family in FAMILIES for name in FAMILIES[family]])
def test_against_torch(family, name):
    _, oracle, *arrays = FAMILIES[family][name]
    tolerance = 2e-3 if any(array.dtype == np.float16 for array in arrays) else 2e-5
    for found, expected in zip(results_of(family)[name], by_torch(oracle, arrays)):
        assert [a.shape for a in found] == [tuple(b.shape) for b in expected]
        for a, b in zip(found, expected):
            np.testing.assert_allclose(a, b.numpy(), rtol=tolerance, atol=tolerance)
    assert [g.dtype for g in results_of(family)[name][1]] == [a.dtype for a in arrays if a.dtype.kind == "f"]


def test_every_twin_has_a_case():
    names = set()
    for family in FAMILIES.values():
        for function, _, *arrays in family.values():
            names.update(op.name for op in build(function, *arrays)[0].main_graph._ops)
    assert set(TWINS) - names == set()


def test_ties_and_bounds_go_as_on_the_sdk():
    cases = {
        "max": (lambda x: ops.max(x, 1), [TIED]),
        "maximum": (lambda x: ops.maximum(x, const(TIED[:, ::-1].copy())), [TIED]),
        "max_pool": (lambda x: ops.max_pool(x.reshape((1, 2, 3)), (3,)), [TIED]),
        "clip": (lambda x: ops.clip(x, 1, 3), [TIED]),
        "scatter": (lambda x: ops.scatter(const(f32(0, 0)), const(i32(1, 1, 0)), x[0]), [TIED]),
        "nll_loss": (lambda x: ops.nll_loss(x, const(i32(0, 2)), reduction="none"), [TIED]),
    }
    found = {name: grads[0] for name, (_, grads) in run_all(cases).items()}
    pair, each = weights_like(2), weights_like((2, 3))
    np.testing.assert_array_equal(found["max"], pair[:, None] * [[0, 1, 1], [1, 1, 0]])
    np.testing.assert_array_equal(found["max_pool"], found["max"])
    np.testing.assert_array_equal(found["maximum"], each * [[0, 1, 1], [1, 1, 0]])
    np.testing.assert_array_equal(found["clip"], each * [[0, 0, 0], [1, 1, 0]])
    np.testing.assert_array_equal(found["scatter"], [pair[[1, 1, 0]], [0, 0, 0]])
    np.testing.assert_allclose(found["nll_loss"], -pair[:, None] * [[1, 0, 0], [0, 0, 1e10]], rtol=1e-6)


def test_a_dropout_and_its_gradient_share_a_mask():
    seed, x = np.uint32([1, 2]), np.ones((8, 16), np.float32)
    cases = {
        "whole": (lambda x, seed: ops.dropout(x, seed, 0.5), [x, seed]),
        "rows": (lambda x, seed: ops.shaped_dropout(x, seed, (8, 1), 0.5), [x, seed]),
    }
    for (mask,), (gradient,) in run_all(cases).values():
        assert set(mask.ravel()) == {0, 2}
        np.testing.assert_array_equal(gradient, mask * weights_like(x.shape))
