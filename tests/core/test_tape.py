import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from pag_ipu.emulator import inspect
from tests.graphs import building, run


def leaf(tape, *values):
    return tape.wrap(popxl.variable(np.float32(values)), requires_grad=True)


def test_gradients_accumulate_beside_the_users_own_calls(device):
    with building() as ir:
        tape = pag.Tape()
        x, unused = leaf(tape, 1, 2), leaf(tape, 0)
        y = x * tape.wrap(popxl.ops.negate(x.unwrap()))
        tape.backward(y, root_grad=[1, 10])
        first = tape.grad(x)
        stored_nothing = tape.gradients(ops.sum(x * x), [x])[0]
        tape.backward(ops.sum(y * 100))
        assert tape.grad(unused, check=False) is None
        outputs = [first, stored_nothing, tape.grad(x), tape.grad(y)]
    np.testing.assert_array_equal(run(ir, outputs, device), [[-1, -20], [2, 4], [-101, -220], [101, 110]])


def test_the_low_level_hooks(device):
    with building() as ir:
        tape = pag.Tape()
        x = leaf(tape, 2)
        y = tape.wrap(popxl.ops.mul(x.unwrap(), popxl.constant(np.float32([1, 3]))), requires_grad=True)
        tape.add_backward_op(lambda tape: tape.add_grad(x, pag.broadcast_grad(tape.grad(y) * [1, 3], x)))
        z = y * y
        z.register_hook(lambda g: g * 2)
        tape.add_grad(z, [1, 1])
        tape.backward()
    assert run(ir, [tape_grad(ir, tape, x)], device) == [80]


def tape_grad(ir, tape, x):
    with ir.main_graph:
        return tape.grad(x)


def test_several_tapes_with_pauses(device):
    with building() as ir:
        inner, outer = pag.Tape(), pag.Tape()
        x = inner.wrap(leaf(outer, 3), requires_grad=True)
        with inner.pause():
            square = x * x
        with pag.no_grad():
            constant = x * 1
        inner.backward(ops.sum(square * x * constant))
        outer.backward(ops.sum(inner.grad(x)))
        outputs = [inner.grad(x), outer.grad(x)]
    assert run(ir, outputs, device) == [27, 18]


def test_rows_and_a_tape_inside_a_repeat_body(device):
    def halve(w):
        tape = pag.Tape()
        w = tape.wrap(w, requires_grad=True)
        tape.backward(ops.sum(w * w))
        return (w - tape.grad(w) / 4).unwrap()

    with building() as ir:
        start = popxl.variable(np.float32([8, 16]))
        tape = pag.Tape()
        table = tape.wrap(popxl.ops.repeat(ir.create_graph(halve, start), 3, start)[0], requires_grad=True)
        tape.backward(ops.sum(table[[1, 1]] ** 2))
        rows = tape.grad(table, sparse=True)
    np.testing.assert_array_equal(run(ir, [table, *rows], device), [[1, 2], [1, 1], [4, 4]])


@pytest.mark.emulator_only("it lists the graph's ops")
def test_an_input_that_needs_no_gradient_adds_no_backward_op():
    with building() as ir:
        tape = pag.Tape()
        data = ops.sin(popxl.variable(np.ones((2, 2), np.float32)))
        tape.backward(ops.sum(data @ leaf(tape, [1], [2])))
    kinds = [op.kind for op in inspect.list_ops(ir)]
    assert kinds.count("matmul") == 2 and "cos" not in kinds


def test_a_long_chain_hits_no_recursion_limit():
    with building():
        tape = pag.Tape()
        y = x = leaf(tape, 1)
        for _ in range(5000):
            y = -y
        tape.backward(y.sum())
        assert tape.grad(x).shape == (1,)


with building():
    FROM_ANOTHER_GRAPH = leaf(pag.Tape(), 1)


@pytest.mark.parametrize(
    "misuse, error, words",
    [
        (lambda tape, x: tape.backward(x), ValueError, r"backward: the root is float32\[2\], not a scalar"),
        (lambda tape, x: tape.backward(x, [1.0]), ValueError, r"root_grad is float32\[1\], but must be float32\[2\]"),
        (lambda tape, x: tape.grad(x), ValueError, "no gradient has reached"),
        (lambda tape, x: tape.grad(ops.ones(2)), ValueError, "depends on nothing that this tape wrapped"),
        (lambda tape, x: tape.wrap(ops.arange(2), True), TypeError, "only floats"),
        (lambda tape, x: x + FROM_ANOTHER_GRAPH, ValueError, "add: .*belongs to another graph"),
        (lambda tape, x: x + ops.ones(2, np.float16), TypeError, "add: operands must have one dtype"),
        (lambda tape, x: x.unwrap() + x, TypeError, "wrap it"),
        (lambda tape, x: 1 if x[0] > 0 else 2, TypeError, "pag.cond"),
        (lambda tape, x: pag.grad(lambda n: n)(1), TypeError, "int32.*no derivative"),
    ],
)
def test_misuse_names_the_line_and_the_next_graph_builds(misuse, error, words):
    with pytest.raises(error, match=words + r".*test_tape.py:\d+"), building():
        tape = pag.Tape()
        misuse(tape, leaf(tape, 1, 2))
    with building():
        assert leaf(pag.Tape(), 1).shape == (1,)


def test_a_gradient_that_is_asked_for_after_the_graph_is_still_its_tensor():
    with pag.popxl.Ir().main_graph:
        tape = pag.Tape()
        x = tape.wrap(pag.popxl.variable(np.ones(4, np.float32)), requires_grad=True)
        tape.backward((x * x).sum())
    assert isinstance(tape.grad(x).unwrap(), pag.popxl.Tensor)
