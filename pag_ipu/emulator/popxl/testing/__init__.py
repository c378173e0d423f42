"""Lists of dtypes, for parametrising tests."""

from __future__ import annotations

from .. import dtypes

__all__ = ["get_all_dtypes", "get_all_int_dtypes"]


def get_all_dtypes() -> list[dtypes.dtype]:
    """Every numeric dtype."""
    return [dtype for dtype in dtypes._BY_NAME.values() if dtype is not dtypes.bool]


def get_all_int_dtypes(include_signed: bool = True, include_unsigned: bool = True) -> list[dtypes.dtype]:
    integers = [dtype for dtype in get_all_dtypes() if dtype.is_int]
    return [dtype for dtype in integers if (include_signed if dtype.is_signed else include_unsigned)]
