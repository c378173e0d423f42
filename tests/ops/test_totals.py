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


MEANS = [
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
