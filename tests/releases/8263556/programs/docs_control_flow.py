"""The examples of docs/control-flow.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops


def newton_sqrt(a):
    root, steps, finished = pag.while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a, max_steps=30)
    return root


assert np.allclose(pag.compile(pag.value_and_grad(newton_sqrt))(4.0), (2, 0.25), atol=1e-4)


def loss(weight, xs, **memory):
    hidden, _ = pag.scan(lambda h, x: (ops.tanh(h @ weight + x), None), ops.zeros(4), xs, **memory)
    return hidden.sum()


weight, xs = np.eye(4) / 2, np.ones((256, 4))
plain = pag.compile(pag.grad(loss))
lean = pag.compile(pag.grad(lambda weight, xs: loss(weight, xs, checkpoint_every=16)))
assert np.allclose(lean(weight, xs), plain(weight, xs))
