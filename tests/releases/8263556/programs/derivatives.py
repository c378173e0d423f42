"""The tape's members, the transforms and control flow, with their arguments by name."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops


def cubes(x):
    return (x**3).sum()


def everything(x, table):
    ones, found = ops.ones(x.shape), {}
    (_, found["aux"]), found["grad"] = pag.value_and_grad(lambda a, b: (cubes(b), a), argnums=1, has_aux=True)(ones, x)
    found["jvp"] = pag.jvp(cubes, primals=(x,), tangents=(ones,))[1]
    found["vjp"] = pag.vjp(lambda x: x * x, x)[1](ones)[0]
    found["jacobian"] = pag.jacobian(ops.cumsum)(x)
    found["checkpoint"] = pag.grad(pag.checkpoint(cubes))(x)
    found["subgraph"] = pag.grad(pag.subgraph(cubes))(x)
    found["cond"] = pag.grad(lambda x: pag.cond(x[0] > 0, cubes, ops.sum, x))(x)

    def product(x):
        return pag.scan(lambda c, x: (c * x, c), init=ones[0], xs=x, reverse=True, checkpoint_every=2)[0]

    def power(x):
        return pag.while_loop(cond_fn=lambda c: c < 10, body_fn=lambda c: c * x[1], init=ones[0], max_steps=8)[0]

    found["scan"], found["while"] = pag.grad(product)(x), pag.grad(power)(x)

    tape = pag.Tape()
    w, rows = tape.wrap(x, requires_grad=True), tape.wrap(table, requires_grad=True)
    hidden = w * w
    hidden.register_hook(lambda g: 2 * g)
    with tape.pause():
        paused = w * 5
    with pag.no_grad():
        constant = w * 7
    tape.backward(root=(hidden + paused + constant).sum() + ops.gather(rows, np.array([2, 2])).sum())
    found["tape"], sparse = tape.grad(w), tape.grad(rows, sparse=True)
    assert isinstance(sparse, pag.Rows) and isinstance(w, pag.Tensor) and w.requires_grad
    found["indices"], found["values"] = sparse.indices, sparse.values
    return found


found = pag.compile(everything)(np.array([1.0, 2, 3]), np.zeros((4, 1)))
assert {name: x.tolist() for name, x in found.items()} == {
    **dict.fromkeys(["grad", "checkpoint", "subgraph", "cond"], [3, 12, 27]),
    "aux": [1, 1, 1],
    "jvp": 42,
    "vjp": [2, 4, 6],
    "jacobian": [[1, 0, 0], [1, 1, 0], [1, 1, 1]],
    "scan": [6, 3, 2],
    "while": [0, 32, 0],
    "tape": [4, 8, 12],
    "indices": [2, 2],
    "values": [[1], [1]],
}
