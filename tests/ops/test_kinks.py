"""Slopes at the points where a formula would give 0 / 0, or has two sides. All are PyTorch's, unless it gives NaN."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

# A function, a point, and the slope in each argument.
KINKS = [
    (ops.relu, [0], [0]),
    (ops.abs, [0], [0]),
    (ops.leaky_relu, [0], [0.01]),
    (ops.maximum, [1, 1], [0.5, 0.5]),
    (ops.minimum, [1, 1], [0.5, 0.5]),
    (lambda x: ops.clip(x, 0, 1), [1], [1]),
    (ops.hypot, [0, 0], [0, 0]),
    (ops.pow, [0, 2], [0, 0]),
    (ops.pow, [0, 1], [1, 0]),
    (ops.pow, [0, 0], [0, 0]),
]


def test_slopes_at_kinks():
    def slopes(points):
        return [pag.grad(lambda xs, f=f: f(*xs))(list(point)) for (f, _, _), point in zip(KINKS, points)]

    found = pag.compile(slopes)([np.float32(point) for _, point, _ in KINKS])
    np.testing.assert_allclose(np.concatenate(found), np.concatenate([slope for _, _, slope in KINKS]))
