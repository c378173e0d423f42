"""`vmap` of every op, and of its gradient, against a Python loop. Each input is mapped alone, and then all are."""

import numpy as np
import optree
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.control.vmap import batch_by_loop
from pag_ipu.core.library import library
from tests.marks import in_ci
from tests.ops import harness, table

CASES, COSTLY = (
    {row.name: harness.cases_of(row)[0] for row in table.rows(costly) if row.samples[0].arrays}
    for costly in (False, True)
)
SIZE, CASES_PER_GRAPH = 3, 6
# A distance has no rule for two sets of rows that both differ from element to element.
MAY_LOOP = {"distance", "distance_pull", "distance_push"}


def elements(array, rng, permutes):
    """Arrays like this one. Its values change places, and floats shrink a little, so that all stay in the domain."""
    if array.dtype.kind == "f":
        order = rng.permutation if permutes else np.copy
        return [order(array.ravel()).reshape(array.shape) * (1 - step / 256) for step in range(SIZE)]
    return [np.roll(array, step, 0) if array.ndim else array for step in range(SIZE)]


def choices_of_axes(arrays, every_axis):
    alone = [
        [axis if other == place else None for other in range(len(arrays))]
        for place, array in enumerate(arrays)
        for axis in (range(array.ndim + 1) if every_axis else [place % (array.ndim + 1)])
    ]
    return alone + ([[-1] * len(arrays)] if len(arrays) > 1 else [])


def value_and_gradients(case, xs):
    return harness.our_derivatives(case.ours, xs, first_order=True)


def mapped(case, axes, inputs):
    """The gradient inside `vmap`, and for one choice of each input's axis, outside it with the same cotangents."""
    inside = pag.vmap(lambda xs: value_and_gradients(case, xs), (axes,))(inputs)
    if axes not in choices_of_axes(case.arrays, every_axis=False) or "reverse" not in inside:
        return inside, []
    batched, floats = pag.vmap(case.ours, (axes,)), harness.floats_among(inputs)
    values, pull_back = pag.vjp(lambda xs: harness.floats_among(batched(harness.merged(inputs, xs))), floats)
    seeds = [ops.full_like(y, harness.direction(y.shape[1:], 100 + place)) for place, y in enumerate(values)]
    return inside, pull_back(seeds)[0]


def check(cases, every_axis, permutes=True):
    rng = np.random.default_rng(0)
    variants = [[elements(array, rng, permutes) for array in case.arrays] for case in cases]
    trials = [(number, axes) for number, case in enumerate(cases) for axes in choices_of_axes(case.arrays, every_axis)]
    stacks = [
        [each[0] if axis is None else np.stack(each, axis) for each, axis in zip(variants[number], axes)]
        for number, axes in trials
    ]
    with pag.compile(lambda stacks: [mapped(cases[n], axes, xs) for (n, axes), xs in zip(trials, stacks)]) as compiled:
        found = compiled(stacks)
    with pag.compile(lambda inputs: list(map(value_and_gradients, cases, inputs))) as plain:
        for (number, axes), (inside, outside) in zip(trials, found):
            inputs, loop = [case.arrays for case in cases], []
            for i in range(SIZE):
                inputs[number] = [each[0 if axis is None else i] for each, axis in zip(variants[number], axes)]
                loop.append(plain(inputs)[number])
            compare(cases[number], axes, inside, outside, optree.tree_map(lambda *rows: np.stack(rows), *loop))


def compare(case, axes, inside, outside, expected):
    float_axes = [axis for axis, array in zip(axes, case.arrays) if array.dtype.kind == "f"]
    pairs = list(zip(optree.tree_leaves(inside), optree.tree_leaves(expected), strict=True))
    for got, rows, axis in zip(outside, expected.get("reverse", []), float_axes):
        pairs.append((got, rows.sum(0) if axis is None else np.moveaxis(rows, 0, axis)))
    atol = harness.TOLERANCE["float32"] * case.tolerance * (harness.largest(optree.tree_leaves(expected)) or 1)
    for got, want in pairs:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), (case.label, axes)
        np.testing.assert_allclose(got, want, rtol=0, atol=atol, err_msg=f"{case.label} on axes {axes}")


@pytest.fixture(autouse=True)
def no_loops(monkeypatch):
    def refusing(batch):
        assert batch.node.primitive.name in MAY_LOOP, f"{batch.node.primitive.name} has no batching rule"
        return batch_by_loop(batch)

    monkeypatch.setattr(library, "batch_by_loop", refusing)


def test_some_kinds_of_rule():
    check([CASES[name] for name in ("where", "concat", "max", "matmul", "gather")], every_axis=False)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, len(CASES), CASES_PER_GRAPH), ids=lambda start: list(CASES)[start])
def test_every_op_on_every_axis(start):
    check(list(CASES.values())[start : start + CASES_PER_GRAPH], every_axis=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(COSTLY, ["linalg.cholesky"]))
def test_factorisations_of_matrices_that_keep_their_form(name):
    check([COSTLY[name]], every_axis=False, permutes=False)
