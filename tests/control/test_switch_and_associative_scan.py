import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops

rng = np.random.default_rng(0)


def test_switch_clips_its_index_and_differentiates_the_branch_taken():
    branches = [ops.sin, lambda x: x * x, ops.log]
    run = pag.compile(pag.vmap(pag.value_and_grad(lambda x, index: pag.switch(index, branches, x))))
    values, slopes = run(np.array([-1.0, 0, -3, 2, 4]), np.array([-7, 0, 1, 2, 9]))
    np.testing.assert_allclose(values, [np.sin(-1), 0, 9, np.log(2), np.log(4)], 1e-6)
    np.testing.assert_allclose(slopes, [np.cos(-1), 1, -6, 0.5, 0.25], 1e-6)
    with pytest.raises(TypeError, match=r"switch: branch 2 returns float32\[\] but branch 0 returns float32\[2\]"):
        pag.compile(lambda x: pag.switch(0, [ops.sin, ops.cos, ops.sum], x))(np.ones(2))


def test_an_associative_scan_equals_the_loop():
    def parallel(a, b, reverse):
        pairs = a.T, b.T
        return pag.associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), pairs, -1, reverse=reverse)[1].T

    def serial(a, b, reverse):
        return pag.scan(lambda h, x: (h * x[0] + x[1],) * 2, ops.zeros(2), (a, b), reverse=reverse)[1]

    def outcome(scan, a, b):
        y, pull_back = pag.vjp(lambda a, b: scan(a, b, len(a) % 2), a, b)
        return ops.stack([y, *pull_back(b)])

    pairs = [tuple(rng.normal(size=(2, length, 2))) for length in (1, 6, 11)]
    for ours, wanted in pag.compile(lambda xs: [[outcome(f, *x) for f in (parallel, serial)] for x in xs])(pairs):
        np.testing.assert_allclose(ours, wanted, 1e-5, 1e-5)
