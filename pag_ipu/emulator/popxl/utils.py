"""Conversion of host data."""

from __future__ import annotations

import math
import mmap
import sys
from typing import Any, Sequence

import numpy as np

from . import dtypes
from .errors import left_out
from .fp8_utils import host_pow2scale_cast_to_fp8  # noqa: F401 (PopXL offers it here too)

downcast_np_dtypes: dict[np.dtype, np.dtype] = {
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
    np.dtype("float64"): np.dtype("float32"),
}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Host data as a C-ordered array of `dtype`; without one, 64-bit data narrows to 32 bits if `downcast`."""
    if dtype in (dtypes.float8_143, dtypes.float8_152):
        left_out("float8")
    if log2_scale is not None or nan_on_overflow is not None:
        raise RuntimeError("`log2_scale` and `nan_on_overflow` apply only to float8 data.")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return x.copy() if copy else x
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        x = x.detach().numpy()
    if copy and type(x) is np.ndarray and x.size > 1 and not any(x.strides) and not any(x.flat[0].tobytes()):
        x, copy = _untouched_zeros(x.shape, x.dtype), False
    array = np.asarray(x, None if dtype is None else dtype.as_numpy(), order="C")
    if dtype is None and downcast and array.dtype in downcast_np_dtypes:
        return array.astype(downcast_np_dtypes[array.dtype])
    return array.copy() if copy else array


def _untouched_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Fresh pages take no memory until they are written. `np.zeros` may be given used ones, and has to clear those."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 18:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)


def _check_memmap(x: np.memmap, dtype: dtypes.dtype | None) -> None:
    opening = "When passing a memory-mapped NumPy array"
    if dtype is not None and dtype.as_numpy() != x.dtype:
        raise ValueError(f"{opening}, the `dtype` parameter cannot differ from its own, {x.dtype}.")
    if not (x.flags.c_contiguous and x.flags.aligned):
        raise ValueError(f"{opening}, it must already be in C-ordered, aligned memory.")
    if x.dtype in downcast_np_dtypes:
        raise ValueError(f"{opening}, the dtype {dtype} is not supported, as it requires downcasting {x.dtype}.")


def table_to_string(rows: Sequence[Sequence], delimiter: str = " | ", header: bool = True) -> str:
    """Rows as aligned columns, with a rule under the first if it is a `header`."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    lines = [delimiter.join(str(cell).ljust(width) for cell, width in zip(row, widths)) for row in rows]
    if header and len(lines) > 1:
        lines.insert(1, "-" * (len(lines[0]) + 1))
    return "".join(f"{line}\n" for line in lines)
