"""What the user's code does to a gradient must not depend on the loss scale."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, optim, popxl

X = np.float32([[0.25, 1.5, -0.5]])


def hooked(x, hook=lambda g: ops.clip(g, -1, 1)):
    x = x * 1
    x.register_hook(hook)
    return x


def with_rule(rule):
    return pag.custom_vjp(lambda x: x * 1, {0: lambda g, out, x: rule(g, x)})


def after_a_gradient_of_its_own(w):
    shared = pag.subgraph(lambda x: hooked(x, _clip))
    return shared(w) + 0 * ops.stop_gradient(pag.grad(lambda x: shared(x).sum())(w))


def _clip(g):
    return ops.clip(g, -1, 1)


_raw_double = pag.custom_op(lambda g, x: popxl.ops.mul(g, x), {(0, 1): None})
CLIPPED = [0.25, 1, -0.5]
CASES = {
    "hook": (hooked, CLIPPED),
    "hook with a float16 tensor": (lambda w: hooked(w, lambda g: ops.minimum(g, w + 1)), CLIPPED),
    "hook with a pull-back": (lambda w: hooked(w, lambda g: pag.vjp(ops.tanh, w)[1](_clip(g))[0]), CLIPPED),
    "tiny gradient": (lambda w: hooked(hooked(w, lambda g: g * 2.0**26), _clip) * 2.0**-13 * 2.0**-13, X[0]),
    "checkpoint": (pag.checkpoint(hooked), CLIPPED),
    "subgraph": (after_a_gradient_of_its_own, CLIPPED),
    "scan": (lambda w: pag.scan(lambda carry, x: (carry, hooked(x)), (), w)[1], CLIPPED),
    "vmap": (pag.vmap(hooked), CLIPPED),
    "rule that clips": (with_rule(lambda g, x: _clip(g)), CLIPPED),
    "rule that normalises": (with_rule(lambda g, x: g / ops.max(g)), X[0] / 1.5),
    "rule that takes a sign": (with_rule(lambda g, x: ops.sign(g)), [1, 1, -1]),
    "rule that adds": (with_rule(lambda g, x: g + 0.25), X[0] + 0.25),
    "rule that ignores it": (with_rule(lambda g, x: ops.ones_like(x)), [1, 1, 1]),
    "linear rule in PopXL": (with_rule(lambda g, x: _raw_double(g, x + 0.5)), X[0] / 2),
}


def test_hooks_and_rules_see_true_gradients():
    def loss(params, x):
        return sum(ops.sum(CASES[name][0](w) * x) for name, w in params.items())

    params = {name: np.zeros(3) for name in CASES}
    trainer = pag.Trainer(loss, params, optim.SGD(1.0), dtype=np.float16, accumulate=2)
    trainer.step(X.repeat(2, axis=0))
    for name, w in trainer.params.items():
        np.testing.assert_allclose(-w, CASES[name][1], rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("stages", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_clipping_does_not_hide_an_overflow(stages):
    def loss(w, x):
        with pag.stage(int(stages)):
            return ops.sum(hooked(w, lambda g: ops.clip(g, -3.5, 3.5)) * x)

    trainer = pag.Trainer(loss, np.zeros(3), optim.SGD(1.0), dtype=np.float16)
    trainer.steps(2, 2 * X.repeat(2, axis=0))
    assert trainer.skipped_steps == 1
    assert trainer.params.tolist() == [-0.5, -3, 1]
