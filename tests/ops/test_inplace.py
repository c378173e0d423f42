import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from tests.graphs import building, run


def test_write_gives_the_gradient_to_the_new_value(device):
    with building() as ir:
        tape = pag.Tape()
        variable = popxl.variable(np.float32([1, 2]))
        x = tape.wrap(popxl.constant(np.float32([3, 4])), requires_grad=True)
        before = ops.identity(variable)
        tape.backward(ops.sum(ops.write_(variable, x * x) * 5))
        outputs = [before, tape.grad(x), tape.wrap(variable)]
    np.testing.assert_array_equal(run(ir, outputs, device), [[1, 2], [30, 40], [9, 16]])


def test_a_rule_that_needs_an_overwritten_variable_names_both_lines():
    with building():
        tape = pag.Tape()
        w = tape.wrap(popxl.variable(np.float32(2)), requires_grad=True)
        loss = ops.sin(w)
        ops.write_(w, 0.0)
        with pytest.raises(RuntimeError, match=r"of sin: .* write_ at .*test_inplace.py:\d+ .*test_inplace.py:\d+"):
            tape.backward(loss)


def test_a_write_comes_after_earlier_reads_outside_in_sequence(device):
    ir = popxl.Ir()
    with ir.main_graph:
        w = pag.Tape().wrap(popxl.variable(np.float32(2)))
        read = w * 10
        ops.write_(w, 7.0)
    assert run(ir, [read, w], device) == [20, 7]


def test_writes_sum_then_broadcast_and_never_reach_another_handle():
    def program(a, b):
        copy, row = ops.identity(b), b[0]
        b += a
        row *= 2
        return b, copy, row, ops.add_to(ops.ones((1, 4)), a, alpha=2, beta=3), ops.assign(ops.zeros(2, int), 2.5)

    b, copy, row, scaled, assigned = pag.compile(program)(np.float32([[1], [2], [3]]), np.ones((1, 4)))
    assert (b.tolist(), copy.tolist(), row.tolist()) == ([[7] * 4], [[1] * 4], [2] * 4)
    assert (scaled.tolist(), assigned.tolist()) == ([[15] * 4], [2, 2])


def test_the_last_write_to_a_place_wins_and_alone_gets_the_gradient():
    def written(x, values, indices):
        x[indices] = values
        return ops.sum(x * [1, 10, 100])

    value, (for_x, for_values) = pag.compile(pag.value_and_grad(written, (0, 1)))(
        np.ones(3), np.float32([2, 3, 4]), np.array([2, 0, 2])
    )
    assert (value, for_x.tolist(), for_values.tolist()) == (413, [0, 10, 0], [0, 1, 100])
