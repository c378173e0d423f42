"""`pag.compile`'s arguments, and the members of what it returns."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops


def affine(x, repeats, *, shift):
    """Scale, then shift."""
    return {"y": x * repeats + shift["by"], "rest": (None, [ops.sum(x, name="total")])}


f = pag.compile(fn=affine, static_argnums=(1,), device="ipu_model")
assert (f.__name__, f.__doc__, f.__wrapped__, f.params) == ("affine", "Scale, then shift.", affine, None)
result = f(np.arange(3.0), 2, shift={"by": 1.0})
assert result["y"].tolist() == [1, 3, 5] and result["y"].dtype == np.float32 and result["rest"] == (None, [3])
assert f(np.arange(2.0), 3, shift={"by": 0.5})["y"].tolist() == [0.5, 3.5]
assert result["y"].tolist() == [1, 3, 5] and f.report().ops["forward"] > 0

table = np.arange(10.0).reshape(5, 2)
with pag.compile(
    lambda params, ids: (ops.sharded_gather(params["table"], ids), params["table"], pag.shard_rows("table")),
    replicas=2,
    params={"table": table},
    sharded=["table"],
) as lookup:
    ids = np.array([[4, 0], [1, 1]])
    rows, blocks, _ = lookup(ids)
    assert np.array_equal(rows, table[ids]) and blocks.shape == (2, 3, 2)
    lookup.params = {"table": -table}
    assert np.array_equal(lookup(ids[:, :1])[0], -table[ids[:, :1]])
assert np.array_equal(lookup.params["table"], -table) and np.array_equal(lookup(ids)[0], -table[ids])
lookup.close()

assert pag.compile(lambda x: ops.all_reduce(x), replicas=1)(np.ones((1, 2))).shape == (1, 2)


def draws(seed):
    with pag.compile(lambda x: ops.dropout(x, 0.5), seed=seed) as drop:
        return [drop(np.ones(64)).tolist() for _ in range(2)]


first, second = draws(1)
assert first != second and set(first) == {0, 2} and draws(1) == [first, second] != draws(2)
