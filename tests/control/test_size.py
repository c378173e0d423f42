"""What loops and subgraphs cost in code and in memory."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.emulator import inspect
from tests.graphs import executable_of, live_ops, temporary_bytes

pytestmark = pytest.mark.emulator_only("it looks inside the program")


def recurrence(length, **memory):
    def loss(weight, start):
        return pag.scan(lambda h, _: (ops.tanh(h @ weight), None), start, length=length, **memory)[0].sum()

    return executable_of(pag.grad(loss), np.ones((16, 16)), np.ones((32, 16)))


def test_the_graph_does_not_grow_with_the_steps():
    assert len(inspect.list_ops(recurrence(10).ir)) == len(inspect.list_ops(recurrence(10_000).ir))


def test_checkpoints_cut_the_saved_state():
    assert temporary_bytes(recurrence(4096, checkpoint_every=64)) * 16 <= temporary_bytes(recurrence(4096))


def test_with_swapping_no_tensor_holds_more_than_k_steps():
    operations = live_ops(recurrence(100, swap_interval=4))
    assert max(np.prod(spec.shape) for op in operations for spec in op.outputs) == 4 * 32 * 16
    assert {"remote_store", "remote_load"} <= {op.kind for op in operations}


def test_what_nothing_needs_is_left_out_and_what_does_not_change_is_hoisted():
    def program(weight, xs):
        return pag.scan(
            lambda c, x: ((c[0] * ops.exp(weight) + x @ weight, ops.sin(c[1])), None), (weight, weight), xs
        )[0][0]

    operations = live_ops(executable_of(program, np.ones((2, 2)), np.ones((5, 2, 2))))
    assert {op.graph for op in operations if op.kind in ("exp", "matmul")} == {""}


def stack(wrap):
    @wrap
    def layer(x, up, down):
        return x + ops.gelu(x @ up) @ down

    def loss(weights, x):
        for pair in weights:
            x = layer(x, *pair)
        return ops.sum(x * x)

    return executable_of(pag.grad(loss), [(np.ones((32, 128)), np.ones((128, 32)))] * 48, np.ones((256, 32)))


@pytest.mark.parametrize("wrap, products", [(pag.subgraph, 6), (pag.checkpoint, 7)])
def test_48_layers_hold_one_layers_code(wrap, products):
    assert [op.kind for op in live_ops(stack(wrap))].count("matmul") == products


@pytest.mark.slow
def test_48_checkpointed_layers_take_a_third_of_the_memory():
    assert temporary_bytes(stack(pag.checkpoint)) * 3 <= temporary_bytes(stack(lambda layer: layer))
