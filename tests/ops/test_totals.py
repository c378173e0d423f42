"""float16 sums and counts past 65,504, inside results that fit."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from tests.control import unrolled

COUNT = 1 << 17
RNG = np.random.default_rng(0)
X, MASK = np.float16(RNG.uniform(1, 3, (2, COUNT))), np.float16(RNG.random((2, COUNT)) < 0.75)


def _accumulated(x, mask):
    total = x[0].sum()
    total += x[1].sum()
    return total / COUNT


def _carried(start):
    def mean(x, mask):
        def add_row(sums, rows):
            total, count = pag.checkpoint(lambda a, b: (a + rows[0].sum(-1), b * 1 + rows[1].sum(-1)))(*sums)
            return (total, count), rows[1].sum()

        rows = [each.reshape(2, *start, -1) for each in (x * mask, mask)]
        (total, count), counts = pag.scan(add_row, (ops.zeros(start, x.dtype),) * 2, rows)
        return total.sum() / count.sum() + x.sum() / counts.sum()

    return mean


def _branched(x, mask):
    count = pag.cond(mask[0].max() > 0, lambda n: n + mask[1].sum(), lambda n: ops.ones_like(n), mask[0].sum())
    return x.sum() / count


def _looped(x, mask):
    def step(i, total):
        return total + x[i].sum(), [mask[i].sum()] * 3, i < 1

    total, (last, summed, stacked), _, _ = pag.loop(step, ops.zeros((), x.dtype), 3, ["last", "sum", "all"])
    (_, count), _, _ = pag.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + mask.sum()), (0, mask.sum()), 3)
    return total / (last + summed + stacked[0] + count)


MEANS = [
    lambda x, mask: ops.div(*pag.checkpoint(lambda x: ((x * mask).sum(), mask.sum()))(x)),
    lambda x, mask: pag.subgraph(ops.div)(x.sum(), mask.sum()),
    lambda x, mask: x.sum() / pag.vmap(lambda row, more: row.sum() + more, (0, None))(mask, mask.sum()).sum(),
    lambda x, mask: x.mean() + mask.sum() / pag.custom_vjp(lambda a: a.sum(), {0: None})(mask),
    lambda x, mask: ops.div(*ops.stack([x.sum(), mask.sum(keepdims=True).T[0, 0]])),
    _carried(()),
    _carried((2,)),
    _branched,
    _looped,
    lambda x, mask: -(x * mask).sum() / mask.sum(),
    lambda x, mask: (-(x * mask).sum(1) / mask.sum(1).clip(min=1)).mean(),
    lambda x, mask: (x * mask / ops.maximum(mask.sum().detach(), 1) * 1024).sum(),
    lambda x, mask: (0.5 * x.sum(1).sum() - abs(mask.sum())) / ((mask > 0).sum().astype(x.dtype) + 1e-6),
    lambda x, mask: ops.where(mask.sum() > 0, ops.mse_loss(x, mask, "sum"), 0) * (1 / COUNT),
    lambda x, mask: ops.sqrt((x * x).sum()) + x.sum() ** 0.5 + ops.log(x.sum()),
    lambda x, mask: (x.sum().astype("float32") / mask.sum().astype("float32")).astype(x.dtype),
    lambda x, mask: ops.all_reduce(x.sum()) / ops.all_reduce(mask.sum()),
    lambda x, mask: (pag.vmap(lambda row: ops.l1_loss(row, 0, "sum"))(x) / COUNT).sum(),
    lambda x, mask: pag.checkpoint(lambda x: x.sum() / mask.sum())(x),
    _accumulated,
]


def test_means_and_their_derivatives_are_those_of_float32():
    def derivatives(mean, x, mask):
        value, pull_back = pag.vjp(lambda x: mean(x, mask), x)
        tangent = pag.jvp(lambda x: mean(x, mask), (x,), (x,))[1]
        assert value.dtype == tangent.dtype == x.dtype
        return value, tangent, pull_back(ops.full_like(value, 32))[0][:, :8]

    compiled = pag.compile(lambda x, mask: [derivatives(mean, x, mask) for mean in MEANS], replicas=2)
    halves, singles = (compiled(dtype([X, X]), dtype([MASK, 1 - MASK])) for dtype in (np.float16, np.float32))
    for number, results in enumerate(zip(halves, singles)):
        for found, expected in zip(*results):
            np.testing.assert_allclose(found, expected, rtol=3e-3, err_msg=f"mean {number}")


def test_a_total_is_still_a_float16_tensor_with_a_gradient_and_hooks():
    def program(x):
        tape = pag.Tape()
        x = tape.wrap(x, requires_grad=True)
        total = x.sum()
        total.register_hook(lambda g: g * 3)
        with pytest.raises(TypeError, match="one dtype"):
            total + ops.ones(())
        return total, tape.gradients(total / 1024, [total, x])

    unrolled.assert_trees_close(pag.compile(program)(X), (np.inf, [3 / 1024, np.full(X.shape, 3 / 1024)]))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_trainer_takes_a_mean_whose_parts_overflow(accumulate):
    def loss(bias, labels, mask):
        logits = ops.broadcast_to(bias, (len(labels), 4))
        mean = pag.Mean(ops.cross_entropy(logits, labels, reduction="sum") + 0.1 * (bias * bias).sum(), mask.sum())
        return mean, {"loss": mean}

    labels = np.where(MASK.ravel(), 0, -100)
    options = {"dtype": "float16", "accumulate": accumulate, "has_aux": True}
    with pag.Trainer(loss, np.zeros(4), pag.optim.SGD(1), **options) as trainer:
        unrolled.assert_trees_close(trainer.step(labels, MASK.ravel()), (np.log(4), {"loss": np.log(4)}), 1e-4)
        np.testing.assert_allclose(trainer.params, [0.75, -0.25, -0.25, -0.25], rtol=2e-3)
