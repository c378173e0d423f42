"""Storage off the chip."""

from __future__ import annotations

from typing import Protocol

from .context import gcg
from .dtypes import dtype
from .errors import PublicOnly


class _Entry(Protocol):
    """A `Tensor`, as far as a buffer needs one."""

    @property
    def id(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> dtype: ...


class RemoteBuffer(PublicOnly):
    """`entries` tensors of one shape and dtype, for each replica."""

    def __init__(self, tensor_shape: tuple[int, ...], tensor_dtype: dtype, entries: int) -> None:
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self._ir = gcg().ir
        self._ir._remote_buffers.append(self)
        self._id = len(self._ir._remote_buffers)
        self._meta_shape: tuple[int, ...] = ()
        self._shard_over: int | None = None

    def set_remote_buffer_info(self, tensor_dtype: dtype, tensor_shape: tuple[int, ...], entries: int) -> None:
        self.entries = entries
        self._dtype = tensor_dtype
        self._shape = tuple(int(size) for size in tensor_shape)

    def validate_tensor_matches_buffer(self, t: _Entry, num_shards: int = 1) -> None:
        shape = self._shape if num_shards == 1 else self._meta_shape
        if t.shape != shape or t.dtype is not self._dtype:
            raise ValueError(
                f"Tensor {t.id} does not match buffer. It is {t.dtype.name} {t.shape}, "
                f"and an entry is {self._dtype.name} {shape}."
            )

    @property
    def remote_buffer_id(self) -> int:
        return self._id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self._shape

    @tensor_shape.setter
    def tensor_shape(self, shape: tuple[int, ...]) -> None:
        # The SDK's Python words it so; later ones do not.
        raise AttributeError("can't set attribute 'tensor_shape'")

    @property
    def tensor_dtype(self) -> dtype:
        return self._dtype

    @tensor_dtype.setter
    def tensor_dtype(self, value: dtype) -> None:
        raise AttributeError("can't set attribute 'tensor_dtype'")

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, _entries: int) -> None:
        if _entries < 1:
            raise ValueError(f"Entries must be a non-zero, positive integer, not {_entries}.")
        self._entries = _entries

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """The whole tensor's shape, if an entry is one replica's shard of it."""
        return self._meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: tuple[int, ...]) -> None:
        self._meta_shape = tuple(shape)


def remote_buffer(tensor_shape: tuple[int, ...], tensor_dtype: dtype, entries: int = 1) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
