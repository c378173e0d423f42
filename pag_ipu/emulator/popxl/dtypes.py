"""Element types."""

from __future__ import annotations

import builtins
import sys
from typing import Any

import numpy as np

from .errors import PublicOnly

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_NP_TO_POPXL: dict[np.dtype, dtype] = {}
_NOT_IN_TORCH = ("uint16", "uint32", "uint64", "float8_143", "float8_152")


class dtype(PublicOnly):
    """The type of a tensor's elements. Each type has exactly one instance."""

    _name: str
    _np_type: np.dtype

    def __init__(self) -> None:
        raise TypeError("A popxl.dtype cannot be constructed; use popxl.float32 and its siblings.")

    @property
    def name(self) -> str:
        return self._name

    @property
    def is_complex(self) -> builtins.bool:
        return self._np_type.kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        return self._np_type.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        return self._np_type.kind in "fV"

    @property
    def is_signed(self) -> builtins.bool:
        return self._np_type.kind not in "bu"

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if isinstance(name, str) and name in _BY_NAME:
            return _BY_NAME[name]
        raise ValueError(f"No popxl.dtype is named {name!r}.")

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The dtype for a name, a Python, NumPy or torch type, or an array."""
        if type_value is builtins.float:
            return float32
        if isinstance(type_value, str) and type_value in _BY_NAME:
            return _BY_NAME[type_value]
        torch = sys.modules.get("torch")
        source = type_value if isinstance(type_value, type) else getattr(type_value, "dtype", type_value)
        if torch is not None and isinstance(source, torch.dtype):
            source = str(source).rpartition(".")[2]
        try:
            return _NP_TO_POPXL[np.dtype(source)]
        except (KeyError, TypeError):
            raise ValueError(f"No popxl.dtype corresponds to {source!r}, of {type(type_value)}.") from None

    def as_numpy(self) -> np.dtype:
        return self._np_type

    def as_torch(self) -> Any:
        import torch

        if self._name in _NOT_IN_TORCH:
            raise TypeError(f"{self} has no torch dtype.")
        return getattr(torch, self._name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"


def __getattr__(name: str) -> Any:
    # Programs for the SDK import this table, and making it imports torch.
    if name == "_PT_TO_POPXL":
        return {each.as_torch(): each for each in _BY_NAME.values() if each.name not in _NOT_IN_TORCH}
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _define(name: str, np_type: np.dtype | None = None) -> dtype:
    self = object.__new__(dtype)
    self._name = name
    self._np_type = np.dtype(name) if np_type is None else np_type
    _BY_NAME[name] = _NP_TO_POPXL[self._np_type] = self
    return self


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64")
float8_143 = _define("float8_143", np_dtype_float8_143)
float8_152 = _define("float8_152", np_dtype_float8_152)
float16 = half = _define("float16")
float32 = float = _define("float32")
float64 = double = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")
