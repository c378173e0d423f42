"""Costs that are not arithmetic: one call, building a graph, and compiling."""

import os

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


def _without_cache():
    os.environ["PAG_IPU_CACHE"] = "0"


def compile_loop(factor):
    """Trace, compile and run the gradient of a loop of 10 steps, times the factor."""
    import pag_ipu as pag

    _without_cache()

    def loss(weight, xs):
        return pag.scan(lambda h, x: (pag.ops.tanh(h @ weight + x), None), xs[0], xs)[0].sum()

    return lambda: pag.compile(pag.grad(loss))(np.eye(4) / 2, np.ones((10 * factor, 2, 4))).size


def first_step(factor, stages):
    """Trace, compile and take one step of 12 layers on 32 micro-batches, over so many IPUs."""
    import pag_ipu as pag

    _without_cache()

    def loss(weights, x):
        for number, weight in enumerate(weights):
            with pag.stage(number * stages // len(weights)):
                x = x + pag.ops.tanh(x @ weight)
                mean = x.mean()
        return mean

    def step():
        trainer = pag.Trainer(loss, [np.eye(8)] * 12, pag.optim.Adam(), accumulate=32, pipeline=stages > 1)
        return trainer.step(np.ones((32 * factor, 8)))

    return step


def reattached(factor, keeps_program):
    """A call of a wrapped torch layer after the device was given up, by `detachFromDevice` or by `destroy`."""
    import torch

    from pag_ipu import poptorch

    _without_cache()
    torch.manual_seed(0)
    model = poptorch.inferenceModel(torch.nn.Linear(64, 64))

    def step():
        result = model(torch.ones(64 * factor, 64))
        model.detachFromDevice() if keeps_program else model.destroy()
        model.attachToDevice()
        return result.numpy()

    return step
