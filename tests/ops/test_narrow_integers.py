"""Ops on the integer types for which PopLibs has few codelets. The emulator refuses what it lacks."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.emulator import inspect
from tests.graphs import executable_of
from tests.ops import harness
from tests.ops.test_table import ROWS


@pytest.mark.emulator_only("it checks graphs without making a session")
@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32"])
def test_no_op_needs_a_missing_codelet(dtype):
    checked = 0
    for case in [case for row in ROWS for case in harness.cases_of(row)[:2]]:
        try:
            ir = executable_of(case.ours, [np.zeros(x.shape, dtype) for x in case.arrays]).ir
        except (TypeError, ValueError):  # It needs floats.
            continue
        inspect.check(ir)
        checked += bool(case.arrays)
    assert checked > 100


def running(x):
    return pag.scan(lambda total, row: (total + row, total), ops.zeros_like(x[0]), x)[1]


PROGRAMS = {
    "wrapping": lambda np, x: x * x + x - 100,
    "negation": lambda np, x: -x,
    "division": lambda np, x: x // 7 + x % 7,
    "abs and sign": lambda np, x: np.abs(x) + np.sign(x),
    "comparisons": lambda np, x: (x > 3) ^ (x == 2) ^ (x <= x[::-1]),
    "selection": lambda np, x: np.where(x > 3, np.maximum(x, 90), np.clip(x, 1, 2)),
    "broadcast": lambda np, x: np.broadcast_to(x, (2, *x.shape)) + np.zeros_like(x),
    "lookup": lambda np, x: x[[2, 0, 2]],
    "sum": lambda np, x: np.sum(x, 0).astype(x.dtype),
    "scan": lambda np, x: running(x) if np is ops else np.cumsum(x, 0, x.dtype) - x,
}


def test_values_wrap_around_as_in_numpy():
    limits = map(np.iinfo, ["int8", "uint8", "int16", "uint16", "uint32"])
    arrays = [np.array([[each.max, 2], [each.max - 1, 0], [each.min // 2, 77]], each.dtype) for each in limits]
    results = pag.compile(lambda xs: [{name: f(ops, x) for name, f in PROGRAMS.items()} for x in xs])(arrays)
    for x, found in zip(arrays, results):
        for name, program in PROGRAMS.items():
            np.testing.assert_array_equal(found[name], program(np, x), f"{name}, {x.dtype}", strict=True)
