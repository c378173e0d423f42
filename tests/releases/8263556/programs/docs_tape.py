"""The examples of docs/tape.md."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops, popxl

ir = popxl.Ir()
with ir.main_graph, popxl.in_sequence():
    x_stream, dw_stream = popxl.h2d_stream((2, 3), popxl.float32), popxl.d2h_stream((3,), popxl.float32)
    tape = pag.Tape()
    w = tape.wrap(popxl.variable(np.zeros(3, np.float32)), requires_grad=True)
    x = tape.wrap(popxl.ops.host_load(x_stream))
    tape.backward(ops.sum(ops.sigmoid(x @ w)))
    popxl.ops.host_store(dw_stream, tape.grad(w).unwrap())

with popxl.Session(ir, "ipu_model") as session:
    assert np.allclose(session.run({x_stream: np.ones((2, 3), np.float32)})[dw_stream], 0.5)

third = pag.compile(pag.grad(pag.grad(pag.grad(ops.sin))))
assert np.isclose(third(1.0), -np.cos(1.0))

hessian = pag.compile(pag.hessian(lambda v: v[0] ** 2 * v[1]))
assert np.allclose(hessian(np.array([3.0, 2.0])), [[4, 6], [6, 0]])

square = pag.custom_op(
    lambda x: popxl.ops.mul(x, x),
    {0: lambda g, out, x: 2 * x * g},
    jvp=lambda tangents, out, x: 2 * x * tangents[0],
)
pag.check_grads(square, [np.array([0.5, -2.0])], order=2)

straight_through = pag.custom_vjp(ops.round, {0: lambda g, out, x: g})
assert pag.compile(pag.grad(straight_through))(0.3) == 1
