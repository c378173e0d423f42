import collections
import contextlib

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from tests.graphs import building, executable_of, live_ops, misplaced, run, step_of
from tests.train.models import assert_close

inspects = pytest.mark.emulator_only("it lists the ops")
X, W = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)


def one_ipu(ipu):
    return contextlib.nullcontext()


def copies(executable):
    """How often each shape reaches each IPU."""
    return collections.Counter((op.inputs[0].shape, op.ipu) for op in live_ops(executable) if op.kind == "ipu_copy")


def skip_and_tie(stage, x, w):
    first = ops.tanh(x @ w)
    with stage(1):
        second = ops.tanh(first) * first
    with stage(2):
        return (second + first) @ w.T


def constant_first(stage, x, w):
    with stage(1):
        with pag.no_grad():
            scale = x * w
        return scale * x * w


def arguments_of_bodies(stage, x, w):
    with stage(1):
        h = pag.checkpoint(lambda x: ops.tanh(x @ w))(x)
    with stage(2):
        return pag.subgraph(lambda a, b: a * b)(h, x) + x


def stages_in_bodies(stage, x, w):
    def two(x, w):
        with stage(2):
            h = ops.tanh(x @ w)
        with stage(1):
            return h @ w

    return pag.checkpoint(two)(x, w) + pag.subgraph(two)(w, x)


def scans(stage, x, w):
    def wandering(h, row):
        with stage(1):
            h = ops.tanh(h @ w + row)
        with stage(2):
            return h * row, h

    with stage(1):
        h, ys = pag.scan(lambda h, row: (ops.tanh(h @ w + row), h), x[0], x, swap_interval=1)
    h, more = pag.scan(wandering, h, ys)
    return h + more


def branches(stage, x, w):
    test = x.sum() < 100
    with stage(1):
        h = pag.cond(test, lambda x: x * w, lambda x: x, x) + pag.cond(~test, lambda x: x * w, lambda x: x, x)
    with stage(2):
        return pag.while_loop(lambda h: h.max() < 1e3, lambda h: ops.tanh(h @ w), h, 2)[0]


def branches_that_span_ipus(stage, x, w):
    def spread(x):
        with stage(1):
            h = ops.tanh(x @ w)
        with stage(2):
            return h, (h * w).sum(), x

    h, total, same = pag.cond(x.sum() < 100, spread, lambda x: (x * 2, x.sum(), x), x)
    with stage(2):
        return h * total + same


def lookups_and_constants(stage, x, w):
    ones, rows = ops.ones(3), x.argmax(1)
    h = x * ones
    with stage(1):
        return h[rows] + w[rows] * ones + ops.zeros(3)


def transforms(stage, x, w):
    with stage(1):
        h = pag.vmap(lambda row: ops.tanh(row @ w))(x)
    with stage(2):
        return pag.grad(lambda h: ops.sin(h @ w).sum())(h) + pag.jvp(ops.sin, (x,), (h,))[1]


PROGRAMS = [
    skip_and_tie,
    constant_first,
    arguments_of_bodies,
    stages_in_bodies,
    scans,
    branches,
    branches_that_span_ipus,
    lookups_and_constants,
    transforms,
]


def differentiated(program, stage):
    return pag.value_and_grad(lambda x, w: ops.sin(program(stage, x, w)).sum(), (0, 1))


def test_stages_change_no_value_and_no_gradient():
    def both(x, w):
        return [[differentiated(program, stage)(x, w) for program in PROGRAMS] for stage in (one_ipu, pag.stage)]

    expected, found = pag.compile(both)(X, W)
    assert_close(found, expected)


@inspects
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_op_reads_from_its_own_ipu(program):
    assert not misplaced(executable_of(differentiated(program, pag.stage), X, W))


@inspects
def test_each_value_crosses_once_even_into_a_body():
    def program(x):
        with pag.stage(1):
            h = pag.checkpoint(ops.sin)(x) * x
            return pag.scan(lambda h, _: (ops.sin(h * x), None), h, length=2)[0].sum()

    assert copies(executable_of(pag.grad(program), np.ones(5))) == {((5,), 1): 1, ((5,), 0): 1}


def layers(ws, x):
    for ipu, w in enumerate(ws):
        with pag.stage(ipu):
            x = pag.checkpoint(lambda x, w: ops.tanh(x @ w))(x, w) if ipu == 2 else ops.tanh(x @ w)
    return x.mean()


@inspects
@pytest.mark.parametrize("options", [{}, {"dtype": np.float16}, {"dtype": np.float16, "accumulate": 2, "replicas": 2}])
def test_weights_and_optimiser_state_live_where_they_are_used(options):
    shapes = [(3, 4), (4, 5), (5, 6)]
    trainer = pag.Trainer(layers, list(map(np.ones, shapes)), pag.optim.Adam(), **options)
    executable = step_of(trainer, np.ones((8, 3)))
    homes = collections.Counter((x.shape[-2:], x.ipu) for x in executable.variables.values() if x.shape)
    assert homes == {(shape, ipu): 3 for ipu, shape in enumerate(shapes)}
    assert not {shape for shape, _ in copies(executable)} & set(shapes)
    assert not misplaced(executable)


def test_float16_with_layers_placed_by_hand():
    def loss(ws, x):
        (h,) = pag.fan_out(ops.tanh(x @ ws[0]), [1])
        with popxl.ipu(1):
            return ops.tanh(h @ ws[1]).mean()

    single, half = (pag.Trainer(loss, [W, W], pag.optim.SGD(0.1), dtype=dtype) for dtype in (None, np.float16))
    assert_close((half.step(X), half.params), (single.step(X), single.params), 2e-3)


@inspects
def test_the_optimisers_scalars_cross_once():
    def count(layers):
        loss = pag.stage(1)(lambda ws, x: sum((x @ w).sum() for w in ws))
        return sum(copies(step_of(pag.Trainer(loss, [W] * layers, pag.optim.Adam()), X)).values())

    assert count(8) == count(1)


def test_a_write_from_another_stage_reaches_the_variable(device):
    with building() as ir:
        variable = popxl.variable(W)
        before = ops.sin(variable)
        with pag.stage(1):
            ops.write_(variable, before * variable)
            after = ops.identity(variable)
        assert after.unwrap().ipu == 1 and variable.ipu == 0
        stored = ops.identity(after), ops.identity(variable)
    assert_close(run(ir, stored, device), [np.sin(W) * W] * 2)


@pytest.mark.parametrize("ipu", [-1, 1.0, "1", None])
def test_a_stage_needs_the_number_of_an_ipu(ipu):
    with building(), pytest.raises(ValueError, match="stage: an IPU is numbered within"), pag.stage(ipu):
        pass
