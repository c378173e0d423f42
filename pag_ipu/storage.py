"""Stored files: atomic writes, and safetensors with checksums. Every file that the library writes goes through here.

The safetensors library writes only what is all in memory, and reads by mapping the whole file. So the container is
written and read here, a tensor at a time.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import math
import os
import secrets
import time
import zlib
from pathlib import Path
from typing import IO, Any, Callable, Collection, Iterator, Mapping, NamedTuple

import numpy as np

__all__ = [
    "Entry",
    "Reader",
    "json_checksum",
    "read_arrays",
    "replacing",
    "stream_arrays",
    "write_arrays",
    "write_bytes",
    "write_text",
]

_DATA_CHECKSUM, _INDEX_CHECKSUM, _METADATA = "crc32", "index_crc32", "__metadata__"
_LONGEST_INDEX, _CHUNK = 100_000_000, 1 << 22
_PARTIAL = ".pag_ipu-{}.partial"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` when the block ends, so that `path` is never partly written.

    If the block raises, `path` is left as it was. Folders are made, links are followed, and a file that is replaced
    hands on its permissions. What killed writers left in the folder is removed.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"{path} is not a regular file; name a file")
    partial = target.with_name(_PARTIAL.format(secrets.token_hex(8)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent)
        with open(partial, "x+b") as file:
            with contextlib.suppress(OSError):  # Not every file system has locks, or modes.
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                partial.chmod(target.stat().st_mode & 0o666)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, target)
    except OSError as error:
        # The same class, for those who catch a `PermissionError`.
        raise type(error)(f"could not write {path}, which is left as it was: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # Nor can every one flush a directory.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_abandoned(folder: Path) -> None:
    """What killed writers left. A living one locks its file before it writes to it."""
    for partial in folder.glob(_PARTIAL.format("*")):
        with contextlib.suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = partial.stat()
            if status.st_size or time.time() - status.st_mtime > 60:
                partial.unlink()


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file through `replacing`. A pipe or terminal has nothing to lose, and is written directly."""
    is_stream = Path(path).is_fifo() or Path(path).is_char_device()
    with open(path, "wb") if is_stream else replacing(path) as file:
        file.write(data)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """`write_bytes`, in UTF-8."""
    write_bytes(path, text.encode())


def json_checksum(value: Any) -> str:
    """The CRC-32, in hex, of what JSON can hold. Spacing and the order of keys do not count."""
    return f"{zlib.crc32(json.dumps(value, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _index_checksum(metadata: Mapping[str, str], index: Mapping[str, Any]) -> str:
    others = {key: value for key, value in metadata.items() if key != _INDEX_CHECKSUM}
    return json_checksum([others, {name: [x["dtype"], x["shape"]] for name, x in index.items()}])


def write_arrays(
    path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> str:
    """Write a safetensors file through `replacing`, and return the checksum of its data.

    Two keys are added to the metadata. `crc32` is that checksum: the CRC-32, in hex, of each tensor's bytes in order of
    name. `index_crc32` covers the names, dtypes and shapes, and all other metadata.
    """
    return stream_arrays(path, arrays, arrays.__getitem__, metadata or {})


def stream_arrays(
    path: str | os.PathLike[str],
    layouts: Mapping[str, Any],
    read: Callable[[str], Any],
    metadata: Mapping[str, str],
    checksum_key: str = _DATA_CHECKSUM,
    prefix: str = "",
) -> str:
    """`write_arrays` with one tensor in memory at a time.

    `layouts` has each tensor's shape and dtype, and `read` is called for their values in order of name. The checksum of
    the data starts with `prefix`.
    """
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise TypeError(f"the metadata of {path} must map strings to strings, but is {metadata}")
    words, index, end = {dtype: word for word, dtype in _DTYPES.items()}, {}, 0
    # The widest first, so that each is aligned.
    for name, layout in sorted(layouts.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        if layout.dtype not in words or name == _METADATA:
            raise TypeError(f"{path} cannot hold a tensor named {name!r} of dtype {layout.dtype}")
        start, end = end, end + math.prod(layout.shape) * layout.dtype.itemsize
        index[name] = {"dtype": words[layout.dtype], "shape": layout.shape, "data_offsets": [start, end]}

    def opening(crc: int) -> bytes:
        checked = {**metadata, checksum_key: f"{crc:08x}"}
        checked[_INDEX_CHECKSUM] = _index_checksum(checked, index)
        encoded = json.dumps({_METADATA: checked, **index}, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    crc, first = zlib.crc32(prefix.encode()), len(opening(0))
    with replacing(path) as file:
        file.write(opening(0))
        for name in sorted(index):
            data = np.ascontiguousarray(read(name)).reshape(-1).view(np.uint8).data
            crc = zlib.crc32(data, crc)
            file.seek(first + index[name]["data_offsets"][0])
            file.write(data)
            del data
        file.seek(0)
        file.write(opening(crc))
    return f"{crc:08x}"


def read_arrays(
    path: str | os.PathLike[str], keys: Collection[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and metadata, checksums included, that `write_arrays` wrote. See `Reader.verify` for `keys`.

    A truncated, damaged or foreign file raises a `ValueError` that names it and the cause.
    """
    with open(path, "rb") as file:
        reader = Reader(path, file)
        reader.verify(keys)
        return {name: reader.tensor(name) for name in sorted(reader.entries)}, reader.metadata


class Entry(NamedTuple):
    """A tensor in a file. `start` and `size` are in bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    size: int


class Reader:
    """An open safetensors file, to be verified before it is read. Another write to its path does not disturb it."""

    def __init__(self, path: str | os.PathLike[str], file: IO[bytes]) -> None:
        self._path, self._file = path, file
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        self._first = 8 + length
        try:
            if not 0 < length <= min(size - 8, _LONGEST_INDEX):
                raise ValueError("it does not begin with the length of an index")
            self._index = dict(json.loads(file.read(length)))
            self.metadata: dict[str, str] = dict(self._index.pop(_METADATA, None) or {})
            if self._first + max([int(x["data_offsets"][1]) for x in self._index.values()], default=0) != size:
                raise ValueError("its length is not what its index says")
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise ValueError(f"{path} is truncated or damaged, or is not a safetensors file: {error}") from None

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        entries = {}
        try:
            for name, x in self._index.items():
                (start, end), shape, dtype = x["data_offsets"], tuple(x["shape"]), _DTYPES[x["dtype"]]
                if not all(type(n) is int and n >= 0 for n in (start, end, *shape)):
                    raise ValueError
                if end - start != math.prod(shape) * dtype.itemsize:
                    raise ValueError
                entries[name] = Entry(shape, dtype, self._first + start, end - start)
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{self._path} is damaged: its index cannot be read") from None
        return entries

    def verify(self, keys: Collection[str] = (), checksum_key: str = _DATA_CHECKSUM, prefix: str = "") -> None:
        """Raise unless the file matches its checksums, and its metadata has `keys`.

        Files of early releases have no `index_crc32`. Such a file must have no other keys, so that damage to that one's
        name is noticed too.
        """
        entries, metadata, wanted = self.entries, self.metadata, {*keys, checksum_key}
        if not wanted <= set(metadata) or (_INDEX_CHECKSUM not in metadata and wanted != set(metadata)):
            raise ValueError(
                f"{self._path} is damaged, or of another kind: its metadata has {sorted(metadata)}, "
                f"and should have {sorted(wanted)}"
            )
        if _INDEX_CHECKSUM in metadata and metadata[_INDEX_CHECKSUM] != _index_checksum(metadata, self._index):
            raise ValueError(f"{self._path} is damaged: its index does not match its checksum")
        crc = zlib.crc32(prefix.encode())
        for _, entry in sorted(entries.items()):
            self._file.seek(entry.start)
            for done in range(0, entry.size, _CHUNK):
                crc = zlib.crc32(self._file.read(min(_CHUNK, entry.size - done)), crc)
        if f"{crc:08x}" != metadata[checksum_key]:
            raise ValueError(f"{self._path} is damaged: its contents do not match its checksum")

    def tensor(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        self._file.seek(entry.start)
        return np.fromfile(self._file, entry.dtype, math.prod(entry.shape)).reshape(entry.shape)
