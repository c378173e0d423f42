"""Ops that read an image between its pixels."""

from __future__ import annotations

from typing import Callable, Literal, NamedTuple, Sequence

import numpy as np

from .. import dtypes
from .._program import Op
from ..errors import refuse
from ..tensor import Tensor
from . import _elementwise, _indexing, _reduce, _shape
from .utils import _dtype_problem, _float_problem, _ints, _operands, _shape_problem, cast_if_needed

InterpolateType = Literal["nearest", "linear", "cubic"]
InterpolateNearestType = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
InterpolateCoordinateTransformationType = Literal[
    "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]

_MODES = ("nearest", "linear", "cubic")
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize")
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.where(x - np.floor(x) <= 0.5, np.floor(x), np.ceil(x)),
    "round_prefer_ceil": lambda x: np.where(x - np.floor(x) < 0.5, np.floor(x), np.ceil(x)),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CUBIC_SHARPNESS = -0.75


class Taps(NamedTuple):
    """Along `axis`, element `i` of the result is the sum over `k` of `weights[k, i]` times element `indices[k, i]`."""

    axis: int
    scale: np.float32
    indices: np.ndarray
    # None for a plain copy.
    weights: np.ndarray | None


def _sources(length: int, scale: np.float32, coordinates: str) -> np.ndarray:
    """Where each element of the result lies in the input. The SDK works in float32, which decides its roundings."""
    exact, one = np.float32(length) * scale, np.float32(1)
    places = np.arange(int(exact), dtype=np.float32)
    if coordinates == "asymmetric":
        return places / scale
    if coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and exact > 1):
        return (places + 0.5) / scale - 0.5
    return places if exact == 1 else places * np.float32(length - 1) / (exact - one)


def _cubic_weights(distances: np.ndarray) -> np.ndarray:
    """Keys's cubic convolution kernel, for distances up to 2."""
    a, d = _CUBIC_SHARPNESS, distances
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)


def _taps(axis: int, length: int, scale: np.float32, mode: str, rounding: str, coordinates: str) -> Taps:
    sources = _sources(length, scale, coordinates)
    if mode == "nearest":
        indices, weights = _ROUNDINGS[rounding](sources)[np.newaxis], None
    elif mode == "linear":
        fraction = np.maximum(sources, 0) % 1
        indices, weights = np.stack([np.floor(sources), np.ceil(sources)]), np.stack([1 - fraction, fraction])
    else:
        indices = np.floor(sources) + np.arange(-1, 3, dtype=np.float32)[:, np.newaxis]
        weights = _cubic_weights(np.abs(indices - sources))
    return Taps(axis, scale, np.clip(indices, 0, length - 1).astype(np.int32), weights)


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: InterpolateType = "nearest",
    nearest_mode: InterpolateNearestType = "round_prefer_floor",
    coordinate_transformation_mode: InterpolateCoordinateTransformationType = "half_pixel",
) -> Tensor:
    """ONNX's Resize: each axis takes the length `floor(length * scale)`."""
    _operands(t=t)
    coordinates = coordinate_transformation_mode
    for given, valid in ((mode, _MODES), (nearest_mode, tuple(_ROUNDINGS)), (coordinates, _COORDINATES)):
        if given not in valid:
            raise ValueError(f"interpolate type {given} is not valid; choose from {', '.join(valid)}.")
    scales = np.array(scale_factor, np.float32)
    if scales.shape != (t.rank,):
        refuse("interpolate", f"it needs one scale for each of the {t.rank} axes of {t}, not {scale_factor}.")
    lengths = np.floor(np.array(t.shape, np.float32) * scales)
    if not (np.isfinite(lengths) & (lengths >= 1)).all():
        refuse("interpolate", f"the scales {scale_factor} must leave each axis of {t} a finite, positive length.")
    scaled = [axis for axis in range(t.rank) if scales[axis] != 1]
    taps = tuple(_taps(axis, t.shape[axis], scales[axis], mode, nearest_mode, coordinates) for axis in scaled)
    problem = None
    if taps and coordinates == "tf_crop_and_resize":
        problem = "the SDK accepts the name tf_crop_and_resize, but cannot compile it."
    elif taps and mode != "nearest" and t.dtype is not dtypes.float32:
        problem = f"the SDK's {mode} weights are float32, so the input must be too, and not {t.dtype.name}."
    return Op("interpolate", [t], {"taps": taps}, problem=problem).output(map(int, lengths), t.dtype)


def roi_align(
    t: Tensor, rois: Tensor, batch_index: Tensor, output_size: Sequence[int], spatial_scale: float, sampling_ratio: int
) -> Tensor:
    """Pool each box `(x1, y1, x2, y2)` of image `batch_index` to `output_size`, by averaging bilinear samples.

    As torchvision's with `aligned=False`, except that a sample far above or left of the image reads its edge.
    """
    _operands(t=t, rois=rois, batch_index=batch_index)
    if (t.rank, rois.rank, batch_index.rank) != (4, 2, 1):
        refuse("roi_align", f"it needs ranks 4, 2 and 1, not the shapes {t.shape}, {rois.shape}, {batch_index.shape}.")
    (images, channels, *size), boxes = t.shape, rois.shape[0]
    rows, columns, samples = _ints([*output_size[:2], sampling_ratio])
    if min(rows, columns, samples) < 1 or not spatial_scale > 0:
        refuse("roi_align", "`output_size`, `spatial_scale` and `sampling_ratio` must all be positive.")
    problem = (
        _float_problem(t)
        or _dtype_problem(t, rois)
        or _shape_problem("`rois`", rois, (boxes, 4))
        or _shape_problem("`batch_index`", batch_index, (boxes,))
        or (None if batch_index.dtype is dtypes.int32 else f"`batch_index` must be int32, unlike {batch_index}.")
    )
    attrs = {"images": images, "size": size, "bins": (rows, columns), "scale": spatial_scale, "samples": samples}
    # One op finds the pixels that each bin reads, and their weights. The rest is a weighted lookup.
    op = Op("roi_taps", [rois, batch_index], attrs, name="roi_align", problem=problem)
    shape = (boxes, rows, columns, 4 * samples**2)
    places, weights = op.output(shape, dtypes.int32), op.output((*shape, 1), dtypes.float32)
    pixels = cast_if_needed(_shape.transpose(t, (0, 2, 3, 1)).reshape((-1, channels)), dtypes.float32)
    pooled = _reduce.sum(_elementwise.mul(_indexing.gather(pixels, places), weights), 3)
    return cast_if_needed(_shape.transpose(pooled, (0, 3, 1, 2)), t.dtype)
