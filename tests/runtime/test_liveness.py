"""Peaks that can be counted on paper. Every tensor that matters has `UNIT` bytes, so scalars vanish in rounding."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops

X = pag.ArraySpec((1000, 1000))
UNIT, MASK = 4_000_000, 0.25


def peak(function, *args):
    return round(pag.compile(function).report(*args).peak_bytes[0] / UNIT, 2)


def chain(x, length=8):
    for _ in range(length):
        x = ops.exp(x)
    return x


@pytest.mark.parametrize("wrap", [lambda f: f, pag.subgraph, lambda f: pag.subgraph(pag.subgraph(f))])
def test_a_call_takes_the_memory_of_its_body(wrap):
    # An op's input and result.
    assert peak(wrap(chain), X) == 2
    # Eight results, a gradient before and after an op, and the mask that keeps a zero gradient from an infinity.
    assert peak(pag.grad(lambda x: wrap(chain)(x).sum()), X) == 8 + 2 + MASK


def test_a_checkpoint_holds_one_stretch_at_a_time():
    def loss(x):
        for _ in range(4):
            x = pag.checkpoint(chain)(x)
        return x.sum()

    # The inputs of the three stretches still to do, the results of the last, and two gradients.
    assert peak(pag.grad(loss), X) == 3 + 8 + 2 + MASK


def test_a_loop_holds_its_stacks_and_its_inputs_throughout():
    def stacked(x):
        addend = ops.sin(x)
        return pag.scan(lambda h, _: (chain(h + addend), h), x, length=10)[1]

    # The argument, the addend, the carry, ten rows, and an op's input and result.
    assert peak(stacked, X) == 3 + 10 + 2


def test_a_branch_takes_its_larger_side():
    def wide(x):
        return ops.broadcast_to(x, (5, *x.shape)).sum(0)

    # The wide side's two tensors.
    assert peak(lambda x, go: pag.cond(go, ops.exp, wide, x), X, True) == 5 + 1


def test_a_constant_is_always_live():
    assert peak(lambda x: chain(x).sum() + ops.sum(np.ones(X.shape, np.float32)), X) == 1 + 2


def test_accumulation_is_seen_through():
    def report(accumulate, wrap=lambda f: f):
        layers = wrap(lambda w, x: ops.tanh(ops.tanh(x @ w) @ w))
        trainer = pag.Trainer(lambda w, x: layers(w, x).sum(), np.eye(8), pag.optim.SGD(0.1), accumulate=accumulate)
        return trainer.report(np.ones((64 * accumulate, 8)))

    assert report(4).saved == report(1).saved and report(4).saved[0].tensor == "float32[64, 8]"
    once, often = report(1, pag.checkpoint).flops, report(4, pag.checkpoint).flops
    assert often == {phase: 4 * count for phase, count in once.items()}


def test_a_report_reads_no_popxl_tensor_after_compiling(monkeypatch):
    """The SDK's session frees the graphs that bodies were traced in."""
    f = pag.compile(pag.grad(lambda xs: pag.scan(lambda c, x: (ops.tanh(c + x), None), ops.zeros(3), xs)[0].sum()))
    before = f.report(np.ones((4, 3)))
    f(np.ones((4, 3)))
    for name in ("ipu", "shape", "dtype", "id", "name"):
        monkeypatch.setattr(pag.popxl.Tensor, name, property(lambda _: pytest.fail("a tensor was read")), raising=False)
    after = f.report()
    assert (after.ops, after.peak_bytes, after.step_time()) == (before.ops, before.peak_bytes, before.step_time())
