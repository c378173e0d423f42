"""Streams between the host and the device."""

from __future__ import annotations

from typing import Iterable, TypeVar

from .context import gmg
from .dtypes import dtype as DType
from .errors import PublicOnly
from .tensor import Tensor, TensorSpec, _as_shape


class Stream(PublicOnly):
    """Made by `h2d_stream` or `d2h_stream`. The shape is that of one transfer to or from one replica."""

    _stream_tensor: Tensor

    def __init__(self) -> None:
        raise NotImplementedError("A stream cannot be constructed; use `h2d_stream` or `d2h_stream`.")

    @property
    def dtype(self) -> DType:
        return self._stream_tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stream_tensor.shape

    @property
    def spec(self) -> TensorSpec:
        return self._stream_tensor.spec

    @property
    def tensor_id(self) -> str:
        return self._stream_tensor.id

    def __str__(self) -> str:
        return f"{type(self).__name__} {self._stream_tensor}"


class HostToDeviceStream(Stream):
    """Read with `ops.host_load`."""


class DeviceToHostStream(Stream):
    """Written with `ops.host_store`."""


_S = TypeVar("_S", bound=Stream)


def _create(cls: type[_S], shape: Iterable[int], dtype: DType, name: str) -> _S:
    stream = object.__new__(cls)
    stream._stream_tensor = gmg()._add_tensor(name, _as_shape(shape), dtype)
    return stream


def h2d_stream(shape: Iterable[int], dtype: DType, name: str | None = None) -> HostToDeviceStream:
    return _create(HostToDeviceStream, shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: DType, name: str | None = None) -> DeviceToHostStream:
    return _create(DeviceToHostStream, shape, dtype, name or "d2h_stream")
