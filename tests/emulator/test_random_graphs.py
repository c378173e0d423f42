"""Random graphs of views, in-place ops, calls, loops and collectives, against the same steps in NumPy."""

import random

import numpy as np
import pytest

from pag_ipu.emulator import popxl
from tests.emulator.graphs import run

ops = popxl.ops
REPLICAS = 4


class InPopxl:
    add, sin, copy = map(staticmethod, (ops.add, ops.sin, ops.identity))
    transposed, transposed_copy = map(staticmethod, (ops.transpose_, ops.transpose))

    def flipped(self, x):
        return ops.slice_(x, step=-1, axis=0)

    def add_in_place(self, x, y):
        return ops.add_(x, ops.sin(y))

    def write_row(self, x, y):
        ops.var_updates.copy_var_update_(ops.slice_(x, 1, 2, axis=0), ops.slice(y, 0, 1, axis=0))
        return x

    def mean(self, x, stride):
        return ops.collectives.replicated_all_reduce(x, "mean", popxl.gir().replica_grouping(stride, 2))

    def repeat(self, body, count, carry, other, by_ref):
        graph = popxl.gir().create_empty_graph()
        with graph, popxl.in_sequence():
            inputs = [popxl.graph_input(carry.shape, carry.dtype, by_ref=each) for each in (False, by_ref)]
            popxl.graph_output(
                ops.identity(body(inputs[0], inputs[1] if by_ref or count is None else ops.identity(inputs[1])))
            )
        carry = ops.identity(carry)
        return (ops.call(graph, carry, other) if count is None else ops.repeat(graph, count, carry, other))[0]


class InNumpy:
    """Arrays lead with the replicas."""

    add, sin, copy = map(staticmethod, (np.add, np.sin, np.copy))

    def transposed(self, x):
        return x.swapaxes(1, 2)

    def transposed_copy(self, x):
        return x.swapaxes(1, 2).copy()

    def flipped(self, x):
        return x[:, ::-1]

    def add_in_place(self, x, y):
        x += np.sin(y)
        return x

    def write_row(self, x, y):
        x[:, 1] = y[:, 0].copy()
        return x

    def mean(self, x, stride):
        return (x + x[np.arange(REPLICAS) ^ stride]) / 2

    def repeat(self, body, count, carry, other, by_ref):
        carry = carry.copy()
        for _ in range(1 if count is None else count):
            carry = body(carry, other if by_ref else other.copy()).copy()
        return carry


def steps(xp, seed, values, depth):
    rng, values = random.Random(seed), list(values)
    for _ in range(8):
        x, y, inner_seed = rng.choice(values), rng.choice(values), rng.random()
        kind = rng.choice(
            ["sin", "transposed", "transposed_copy", "flipped", "add", "add_in_place", "write_row", "mean"]
            + ["repeat"] * 2 * depth
        )
        if kind == "repeat":

            def body(*inputs, seed=inner_seed):
                return steps(xp, seed, inputs, depth - 1)[-1]

            values.append(xp.sin(xp.repeat(body, rng.choice([None, 0, 1, 2]), x, y, rng.random() < 0.5)))
        else:
            more = {"add": [y], "add_in_place": [y], "write_row": [y], "mean": [rng.choice([1, 2])]}
            values.append(getattr(xp, kind)(x, *more.get(kind, [])))
    return values


@pytest.mark.parametrize("first", [0, *[pytest.param(first, marks=pytest.mark.slow) for first in range(8, 120, 8)]])
def test_compiled_equals_numpy(first):
    seeds, data = (
        range(first, first + 8),
        np.random.default_rng(first).uniform(-1, 1, (2, REPLICAS, 3, 3)).astype(np.float32),
    )

    def program(xp, *inputs):
        return [value for seed in seeds for value in steps(xp, seed, map(xp.copy, inputs), depth=2)]

    found = run(lambda *inputs: program(InPopxl(), *inputs), *data, replicas=REPLICAS)
    np.testing.assert_allclose(found, program(InNumpy(), *data), atol=1e-4)
