"""Host conversions for float8, which the emulator leaves out."""

from __future__ import annotations

import numpy as np

from . import dtypes
from .errors import left_out


def host_pow2scale_cast_to_fp8(
    src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    left_out("float8 (host_pow2scale_cast_to_fp8)")


def host_pow2scale_cast_from_fp8(src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0) -> np.ndarray:
    left_out("float8 (host_pow2scale_cast_from_fp8)")


def host_fp8_mse_scale(src: np.ndarray, dtype: dtypes.dtype | None = None) -> int:
    left_out("float8 (host_fp8_mse_scale)")


def host_fp8_mse_scale_pb(src: np.ndarray, dtype: dtypes.dtype | None = None) -> int:
    left_out("float8 (host_fp8_mse_scale_pb)")
