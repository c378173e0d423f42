"""The checkpoint file: safetensors, with one JSON header in its metadata."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from typing import IO, Any, Callable, Iterator, Mapping

import numpy as np

from pag_ipu import storage

FORMAT = 1
METADATA_LIMIT = 1 << 20
_HEADER, _CHECKSUM = "pag_ipu", "pag_ipu_crc32"


def _plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"metadata must be what JSON can hold, and a {type(value).__name__} is not")


def checked_metadata(metadata: Any) -> Any:
    text = json.dumps(metadata, default=_plain)
    if len(text) > METADATA_LIMIT:
        raise ValueError(f"metadata may take {METADATA_LIMIT:,} bytes as JSON, but this takes {len(text):,}")
    return json.loads(text)


def write(
    path: str | os.PathLike[str], header: Mapping[str, Any], layouts: Mapping[str, Any], read: Callable[[str], Any]
) -> None:
    """`layouts` has each tensor's shape and dtype, and `read` is called for their values in order of name."""
    text = json.dumps({"format": FORMAT, **header})
    storage.stream_arrays(path, layouts, read, {_HEADER: text}, _CHECKSUM, prefix=text)


class Reader(storage.Reader):
    """An open checkpoint that has been found whole, in a format that this version knows."""

    def __init__(self, path: str | os.PathLike[str], file: IO[bytes]) -> None:
        super().__init__(path, file)
        if not {_HEADER, _CHECKSUM} & set(self.metadata):
            raise ValueError(
                f"{path} is a safetensors file, but no Trainer saved it; to take weights from it, assign trainer.params"
            )
        try:
            self.header: dict[str, Any] = json.loads(self.metadata[_HEADER])
            newer = self.header["format"] > FORMAT
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path} is damaged: its header cannot be read") from None
        if newer:
            raise ValueError(
                f"{path} has format {self.header['format']}, newer than the {FORMAT} read here; upgrade pag_ipu"
            )
        self.verify([_HEADER], _CHECKSUM, prefix=self.metadata[_HEADER])


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Reader]:
    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint file", os.fspath(path))
    with open(path, "rb") as file:
        yield Reader(path, file)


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
