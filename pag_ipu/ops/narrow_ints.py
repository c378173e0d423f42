"""PopXL calls for the integer types that PopLibs can only cast and copy.

It has no arithmetic, order or selection for 8- and 16-bit integers, and no fill, gather or dynamic slice for 16-bit
ones. Such operands are worked in int32, and the cast back wraps around as their own arithmetic would.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl

SHORTS = (popxl.int16, popxl.uint16)
NARROW = (popxl.int8, popxl.uint8, *SHORTS)


def in_int32(emit: Callable[..., Any], lacking: Sequence[Any] = NARROW) -> Callable[..., Any]:
    """`emit` for operands of the `lacking` dtypes too. Its result has their dtype, or is bool."""

    def widened(*operands: Any, **params: Any) -> Any:
        for x in operands:
            if x.dtype in lacking:
                result = emit(
                    *[popxl.ops.cast(y, popxl.int32) if y.dtype == x.dtype else y for y in operands], **params
                )
                return result if result.dtype == popxl.bool else popxl.ops.cast(result, x.dtype)
        return emit(*operands, **params)

    return widened


def sliceable_dtype(dtype: Any) -> Any:
    return popxl.int32 if dtype in SHORTS else dtype


def emit_zeros(shape: Sequence[int], dtype: Any) -> Any:
    return (
        popxl.ops.cast(popxl.ops.init(shape, popxl.uint8), dtype) if dtype in SHORTS else popxl.ops.init(shape, dtype)
    )
