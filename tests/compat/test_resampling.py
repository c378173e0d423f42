"""`interpolate` and `roi_align` in the modes and at the edges that the gradients' cases leave out."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pag_ipu.emulator import inspect, popxl
from tests.emulator.graphs import build, f32, floats, i32, ops, run

IMAGE = floats(1, 2, 4, 6)


def test_interpolate():
    def program(x, n):
        return [
            ops.interpolate(x, (1, 1, 1.7, 0.6), "linear"),
            ops.interpolate(x, (1, 1, 2, 1.5), "linear", coordinate_transformation_mode="align_corners"),
            ops.interpolate(x, (1, 1, 2, 0.5), "cubic", coordinate_transformation_mode="align_corners"),
            *[ops.interpolate(n, (0.5,), nearest_mode=mode) for mode in ("round_prefer_floor", "round_prefer_ceil")],
            *[ops.interpolate(n, (2,), nearest_mode=mode) for mode in ("floor", "ceil")],
            ops.interpolate(n, (0.25,), coordinate_transformation_mode="pytorch_half_pixel"),
        ]

    found, x = run(program, IMAGE, i32(0, 1, 2, 3)), torch.tensor(IMAGE)
    expected = [
        F.interpolate(x, None, (1.7, 0.6), "bilinear"),
        F.interpolate(x, None, (2, 1.5), "bilinear", True),
        F.interpolate(x, None, (2, 0.5), "bicubic", True),
    ]
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, b.numpy(), atol=1e-5)
    assert [a.tolist() for a in found[3:]] == [[0, 2], [1, 3], [0, 0, 0, 1, 1, 2, 2, 3], [0, 1, 1, 2, 2, 3, 3, 3], [0]]


def test_roi_align_off_the_image():
    def program(x, boxes, images):
        return ops.roi_align(x, boxes, images, (1, 1), 1, 1)

    x, boxes = IMAGE.astype(np.float16), np.float16([[-9, -9, -5, -5], [20, 1, 22, 3]])
    np.testing.assert_array_equal(run(program, x, boxes, i32(0, 0))[..., 0, 0], [x[0, :, 0, 0], [0, 0]])
    with pytest.raises(Exception, match="roi_align at"):
        run(program, x, boxes, i32(0, 1))


def pooled(x, boxes=((0, 0, 1, 1),), dtype=popxl.int32, samples=1):
    return ops.roi_align(x, popxl.constant(f32(*boxes)), popxl.constant([0], dtype), (2, 2), 1.0, samples)


REFUSED = {
    "one scale for each": lambda x: ops.interpolate(x, (2, 2)),
    "positive length": lambda x: ops.interpolate(x, (1, 1, 0.1, 1)),
    "bilinear is not valid": lambda x: ops.interpolate(x, mode="bilinear"),
    "cannot compile": lambda x: ops.interpolate(x, (1, 1, 2, 2), coordinate_transformation_mode="tf_crop_and_resize"),
    "weights are float32": lambda x: ops.interpolate(ops.cast(x, popxl.float16), (1, 1, 2, 2), "linear"),
    "ranks 4, 2 and 1": lambda x: pooled(x[0]),
    "`rois` has the shape": lambda x: pooled(x, [(0, 0, 0, 1, 1)]),
    "must be int32": lambda x: pooled(x, dtype=popxl.uint32),
    "must all be positive": lambda x: pooled(x, samples=0),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refused(words):
    with pytest.raises(Exception, match=words):
        inspect.check(build(REFUSED[words], IMAGE)[0])
