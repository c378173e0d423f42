import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from tests.parallel.harness import Case, Layout, check
from tests.train import models


@pytest.mark.parametrize("layout", [Layout(4, 1, 4), Layout(4, 2, 2)], ids=str)
def test_lookup_equals_the_unsharded_one(layout):
    indices = np.array([[6, 0, 6], [3, -1, 2]])

    def case(capacity):
        def local(group, table):
            return ops.sharded_gather(table, indices, group=group, num_rows=7, capacity=capacity)

        return Case(local, lambda table: table[indices], [((7, 2), 0)], None)

    check(layout, {f"capacity {capacity}": case(capacity) for capacity in (None, 3, 100)})


def test_a_parameter_knows_its_rows_and_its_padding():
    table = np.arange(14.0).reshape(7, 2)

    def look_up(params, indices):
        return ops.sharded_gather(params["t"], indices), pag.shard_rows("t")

    compiled = pag.compile(look_up, replicas=4, params={"t": table}, sharded=["t"])
    indices = np.array([[6], [0], [3], [6]])
    rows, (places, real) = compiled(indices)
    np.testing.assert_array_equal(rows, table[indices])
    assert places.ravel().tolist() == list(range(8)) and real.ravel().tolist() == [True] * 7 + [False]
    with pytest.raises(IndexError, match="sharded_gather.*length 7.*replica 2"):
        compiled(np.array([[6], [0], [7], [6]]))


def with_capacity(params, ids, targets):
    rows = ops.sharded_gather(params["table"], ids, capacity=2)
    return ops.mse_loss(ops.tanh(rows) @ params["head"]["w"] + params["head"]["b"], targets)


@pytest.mark.parametrize("options", [{"sparse": "table", "accumulate": 2}, {"remote": "table", "dtype": "float16"}])
def test_a_capacity_changes_no_result_and_a_broken_promise_changes_nothing(options):
    options = {"replicas": 4, "sharded": "table", **options}
    plain = models.trainer(**options)
    promised = pag.Trainer(with_capacity, models.initial(), pag.optim.Adam(0.05), **options)
    rng, shares = np.random.default_rng(0), 4 * options.get("accumulate", 1)
    for _ in range(3):
        # Row 0 is what padding reads, and Adam would move it if it counted as looked up.
        ids = np.concatenate([rng.permutation([1, 1, 2, 3, 4, 5, 6])[:3] for _ in range(shares)])
        batch = ids, rng.normal(size=(len(ids), 2))
        models.assert_close(promised.step(*batch), plain.step(*batch), 1e-3 if "dtype" in options else 1e-6)
    before = promised.params
    models.assert_close(before, plain.params, 1e-3 if "dtype" in options else 1e-6)
    ids[-3:] = [2, 3, 2]
    with pytest.raises(IndexError, match="sharded_gather: more than capacity=2 indices lie on one rank.*replica 3"):
        promised.step(*batch)
    models.assert_close(promised.params, before, 0)


def test_a_capacity_saves_bytes_in_both_passes_and_must_be_possible():
    def received(capacity):
        def loss(table, ids):
            return ops.sum(ops.sharded_gather(table, ids, capacity=capacity) ** 2)

        trainer = pag.Trainer(loss, pag.ArraySpec((4096, 64), "float32"), pag.optim.SGD(), replicas=16, sharded="")
        return sum(transfer.bytes for transfer in trainer.report(np.zeros(16 * 256, int)).collectives)

    assert received(16) < 0.25 * received(None)
    with pytest.raises(ValueError, match="capacity is 15, but one of the 16 ranks has at least 16 of the 256"):
        received(15)
    with pytest.raises(ValueError, match="capacity is 1, but one of the 2 ranks has at least 2"):
        pag.compile(lambda table: ops.sharded_gather(table, [0, 1], capacity=1), replicas=2)(np.ones((2, 2)))
