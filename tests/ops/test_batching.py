"""`vmap` of every op, and of its gradient, against a Python loop. Each input is mapped alone, and then all are."""

import numpy as np
import optree
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.control.mapping import batch_by_loop
from pag_ipu.core.library import library
from tests.ops import harness, table

ROWS = [row for module in table.families().values() for row in module.ROWS if row.name != "dropout"]
SIZE = 3
# One or two for each kind of rule.
QUICK = ("where", "concat", "max", "matmul", "gather", "conv", "layer_norm", "setitem")
# A distance has no rule for two sets of rows that both differ from element to element.
MAY_LOOP = ("l1_distance", "l2_distance")


def elements(array, rng):
    """Arrays like this one. Its values change places, and floats shrink a little, so that all stay in the domain."""
    if array.dtype.kind == "f":
        return [rng.permutation(array.ravel()).reshape(array.shape) * (1 - step / 256) for step in range(SIZE)]
    return [np.roll(array, step, 0) if array.ndim else array for step in range(SIZE)]


def choices_of_axes(arrays, every_axis):
    alone = [
        [axis if other == place else None for other in range(len(arrays))]
        for place, array in enumerate(arrays)
        for axis in (range(array.ndim + 1) if every_axis else [place % (array.ndim + 1)])
    ]
    return alone + ([[-1] * len(arrays)] if len(arrays) > 1 else [])


def check(case, every_axis=False, dtype="float32"):
    rng = np.random.default_rng(0)
    variants = [harness.in_dtype(elements(array, rng), dtype) for array in case.arrays]
    choices = choices_of_axes(case.arrays, every_axis)

    def one(xs):
        return harness.our_derivatives(case.ours, xs, first_order=True)

    def mapped(inputs, axes):
        """The gradient inside `vmap` and outside it, where the elements' cotangents are those of `one`."""
        batched = pag.vmap(case.ours, (axes,))
        floats = harness.floats_among(inputs)
        values, pull_back = pag.vjp(lambda xs: harness.floats_among(batched(harness.merged(inputs, xs))), floats)
        seeds = [ops.full_like(y, harness.direction(y.shape[1:], 100 + place)) for place, y in enumerate(values)]
        return pag.vmap(one, (axes,))(inputs), pull_back(seeds)[0]

    arguments = [
        [each[0] if axis is None else np.stack(each, axis) for each, axis in zip(variants, axes)] for axes in choices
    ]
    with pag.compile(lambda arguments: list(map(mapped, arguments, choices))) as compiled:
        found = compiled(arguments)
    with pag.compile(one) as plain:
        for axes, (inside, outside) in zip(choices, found):
            loop = [plain([each[0 if a is None else i] for each, a in zip(variants, axes)]) for i in range(SIZE)]
            expected = optree.tree_map(lambda *rows: np.stack(rows), *loop)
            float_axes = [axis for axis, array in zip(axes, case.arrays) if array.dtype.kind == "f"]
            pairs = list(zip(optree.tree_leaves(inside), optree.tree_leaves(expected), strict=True))
            for got, rows, axis in zip(outside, expected.get("reverse", []), float_axes):
                pairs.append((got, rows.sum(0) if axis is None else np.moveaxis(rows, 0, axis)))
            scale = harness.largest(optree.tree_leaves(expected)) or 1
            for got, want in pairs:
                assert (got.shape, got.dtype) == (want.shape, want.dtype), (case.label, axes)
                atol = harness.TOLERANCE[dtype] * case.tolerance * scale
                np.testing.assert_allclose(got, want, rtol=0, atol=atol, err_msg=f"{case.label} on axes {axes}")


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, id=row.name, marks=() if row.name in QUICK else pytest.mark.slow) for row in ROWS],
)
def test_vmap_equals_a_loop(row, monkeypatch):
    def refusing(batch):
        assert row.name in MAY_LOOP, f"{batch.node.primitive.name} has no batching rule"
        return batch_by_loop(batch)

    monkeypatch.setattr(library, "batch_by_loop", refusing)
    for case in harness.cases_of(row)[:1]:
        if case.arrays:
            check(case, every_axis=row.name not in QUICK)
