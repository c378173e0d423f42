"""The checkpoint file: safetensors, with one JSON header and a checksum in its metadata.

The safetensors library writes only what is all in memory, and reads by mapping the whole file. So the container is
written and read here, a tensor at a time.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import math
import os
import secrets
import time
import zlib
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np

FORMAT = 1
METADATA_LIMIT = 1 << 20
_HEADER, _CHECKSUM, _METADATA = "pag_ipu", "pag_ipu_crc32", "__metadata__"
_LONGEST_INDEX, _CHUNK = 100_000_000, 1 << 22
_PARTIAL = ".pag_ipu-{}.partial"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4)},
}


def _plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"metadata must be what JSON can hold, and a {type(value).__name__} is not")


def checked_metadata(metadata: Any) -> Any:
    text = json.dumps(metadata, default=_plain)
    if len(text) > METADATA_LIMIT:
        raise ValueError(f"metadata may take {METADATA_LIMIT:,} bytes as JSON, but this takes {len(text):,}")
    return json.loads(text)


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(
    path: str | os.PathLike[str], header: Mapping[str, Any], layouts: Mapping[str, Any], read: Callable[[str], Any]
) -> None:
    """`layouts` has each tensor's shape and dtype, and `read` is called for their values in order of name."""
    text = json.dumps({"format": FORMAT, **header})
    index, end = {}, 0
    # The widest first, so that each is aligned.
    for name, layout in sorted(layouts.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        start, end = end, end + math.prod(layout.shape) * layout.dtype.itemsize
        (dtype,) = [word for word in _DTYPES if _DTYPES[word] == layout.dtype]
        index[name] = {"dtype": dtype, "shape": layout.shape, "data_offsets": [start, end]}

    def opening(crc: int) -> bytes:
        encoded = json.dumps({_METADATA: {_HEADER: text, _CHECKSUM: f"{crc:08x}"}, **index}).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    crc, first = zlib.crc32(text.encode()), len(opening(0))
    with _replacing(path) as file:
        file.write(opening(0))
        for name in sorted(index):
            data = _bytes_of(read(name))
            crc = zlib.crc32(data, crc)
            file.seek(first + index[name]["data_offsets"][0])
            file.write(data)
            del data
        file.seek(0)
        file.write(opening(crc))


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file beside `path` that is then renamed, so that `path` always holds a whole checkpoint."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"a checkpoint is one regular file, and {path} is not; name a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    partial = target.with_name(_PARTIAL.format(secrets.token_hex(8)))
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):  # Not every file system has locks, or modes.
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                partial.chmod(target.stat().st_mode & 0o666)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, target)
    except OSError as error:
        raise OSError(f"could not save {path}, which is left as it was: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Nor can every one flush a directory.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_abandoned(folder: Path) -> None:
    """What killed saves left. A living one locks its file before it writes to it."""
    for partial in folder.glob(_PARTIAL.format("*")):
        with contextlib.suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = partial.stat()
            if status.st_size or time.time() - status.st_mtime > 60:
                partial.unlink()


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    size: int


class Reader:
    """An open checkpoint, in a format that this version knows. Another save to its path does not disturb it."""

    def __init__(self, path: str | os.PathLike[str], file: IO[bytes]) -> None:
        self._path, self._file = path, file
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        try:
            if not 0 < length <= min(size - 8, _LONGEST_INDEX):
                raise ValueError("it does not begin with the length of an index")
            index = dict(json.loads(file.read(length)))
            self._metadata = dict(index.pop(_METADATA, None) or {})
            places = {name: tuple(map(int, x["data_offsets"])) for name, x in index.items()}
            if 8 + length + max([end for _, end in places.values()], default=0) != size:
                raise ValueError("its length is not what its index says")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
        self.header = self._header()
        try:
            self.entries = {
                name: Entry(tuple(index[name]["shape"]), _DTYPES[index[name]["dtype"]], 8 + length + start, end - start)
                for name, (start, end) in places.items()
            }
            if any(x.size != math.prod(x.shape) * x.dtype.itemsize or x.start < 0 for x in self.entries.values()):
                raise ValueError
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path} is damaged: its index cannot be read") from None

    def _header(self) -> dict[str, Any]:
        if _HEADER not in self._metadata:
            raise ValueError(
                f"{self._path} is a safetensors file, but no Trainer saved it; "
                "to take weights from it, assign trainer.params"
            )
        try:
            header = json.loads(self._metadata[_HEADER])
            newer = header["format"] > FORMAT
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{self._path} is damaged: its header cannot be read") from None
        if newer:
            raise ValueError(
                f"{self._path} has format {header['format']}, newer than the {FORMAT} read here; upgrade pag_ipu"
            )
        return header

    def verify(self) -> None:
        crc = zlib.crc32(self._metadata[_HEADER].encode())
        for _, entry in sorted(self.entries.items()):
            self._file.seek(entry.start)
            for done in range(0, entry.size, _CHUNK):
                crc = zlib.crc32(self._file.read(min(_CHUNK, entry.size - done)), crc)
        if f"{crc:08x}" != self._metadata.get(_CHECKSUM):
            raise ValueError(f"{self._path} is damaged: its contents do not match its checksum")

    def tensor(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        self._file.seek(entry.start)
        return np.fromfile(self._file, entry.dtype, math.prod(entry.shape)).reshape(entry.shape)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """A checkpoint that has been found whole."""
    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint file", os.fspath(path))
    with open(path, "rb") as file:
        reader = Reader(path, file)
        reader.verify()
        yield reader


def check_fit(path: object, arrays: Mapping[str, Any], layouts: Mapping[str, Any]) -> None:
    """Raise unless `arrays` has exactly the names, shapes and dtypes of `layouts`."""
    problems = [
        f"{how} {', '.join(sorted(names)[:5])}" + f" and {len(names) - 5} more" * (len(names) > 5)
        for how, names in [
            ("it lacks", layouts.keys() - arrays.keys()),
            ("it also has", arrays.keys() - layouts.keys()),
        ]
        if names
    ]
    for name, layout in layouts.items():
        if name in arrays and (arrays[name].shape, arrays[name].dtype) != (layout.shape, layout.dtype):
            found = f"{arrays[name].dtype}{list(arrays[name].shape)}"
            problems.append(f"{name} is {found} there, but {layout.dtype}{list(layout.shape)} here")
    if problems:
        raise ValueError(f"{path} does not fit this trainer: {'; '.join(problems[:5])}")
