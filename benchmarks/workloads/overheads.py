"""Costs that are not arithmetic: one call, building a graph, and compiling a loop."""

import numpy as np

CALLS = 1000


def _many_calls(function):
    x = np.ones(8, np.float32)
    return lambda: [np.asarray(function(x)) for _ in range(CALLS)][-1]


def ours(factor):
    import pag_ipu as pag

    return _many_calls(pag.compile(lambda x: x * 2))


def jax(factor):
    from jax import jit

    return _many_calls(jit(lambda x: x * 2))


def chain(factor):
    """Build a chain of 10,000 ops, times the factor, and its gradient."""
    import pag_ipu as pag

    def step():
        with pag.popxl.Ir().main_graph:
            tape = pag.Tape()
            y = x = tape.wrap(pag.popxl.variable(np.ones(4, np.float32)), requires_grad=True)
            for _ in range(5000 * factor):
                y = -(y + x)
            tape.backward(y.sum())
        return tape.grad(x).size

    return step


def compile_loop(factor):
    """Trace, compile and run the gradient of a loop of 10 steps, times the factor."""
    import pag_ipu as pag

    def loss(weight, xs):
        return pag.scan(lambda h, x: (pag.ops.tanh(h @ weight + x), None), xs[0], xs)[0].sum()

    return lambda: pag.compile(pag.grad(loss))(np.eye(4) / 2, np.ones((10 * factor, 2, 4))).size
