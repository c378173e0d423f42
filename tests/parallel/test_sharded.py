import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from tests.parallel.harness import Case, Layout, check


@pytest.mark.parametrize("layout", [Layout(4, 1, 4), Layout(4, 2, 2)], ids=str)
def test_lookup_equals_the_unsharded_one(layout):
    indices = np.array([[6, 0, 6], [3, -1, 2]])

    def local(group, table):
        return ops.sharded_gather(table, indices, group=group, num_rows=7)

    check(layout, {"lookup": Case(local, lambda table: table[indices], [((7, 2), 0)], None)})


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
