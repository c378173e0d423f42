"""The checkpoint file: safetensors, with one JSON header and a checksum in its metadata."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any, Mapping

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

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


def _checksum(header: str, arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: str | os.PathLike[str], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write a file beside `path` and then rename it, so that `path` always holds a whole checkpoint."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"a checkpoint is one regular file, and {path} is not; name a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    # What a killed save left behind.
    for other in target.parent.iterdir():
        if re.fullmatch(re.escape(f".{target.name}.") + r"[0-9a-f]{8}\.partial", other.name):
            shutil.rmtree(other, ignore_errors=True)
    # A folder, because safetensors makes a temporary file of its own beside the one that it is given.
    folder = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    partial = folder / target.name
    text = json.dumps({"format": FORMAT, **header})
    try:
        folder.mkdir()
        save_file(dict(arrays), partial, {_HEADER: text, _CHECKSUM: _checksum(text, arrays)})
        with contextlib.suppress(OSError):  # That file is private whatever the umask, where files have modes at all.
            partial.chmod((target if target.exists() else folder).stat().st_mode & 0o666)
        _flush(partial)
        os.replace(partial, target)
    except (SafetensorError, OSError) as error:
        raise OSError(f"could not save {path}, which is left as it was: {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # Not every file system can flush a directory.
        _flush(target.parent)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a whole checkpoint in a format that this version knows."""
    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, "there is no checkpoint file", os.fspath(path))
    try:
        with safe_open(os.fspath(path), "np") as file:
            metadata = file.metadata() or {}
            header = _header(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
    if _checksum(metadata[_HEADER], arrays) != metadata.get(_CHECKSUM):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return header, arrays


def _header(path: object, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _HEADER not in metadata:
        raise ValueError(
            f"{path} is a safetensors file, but no Trainer saved it; to take weights from it, assign trainer.params"
        )
    try:
        header = json.loads(metadata[_HEADER])
        newer = header["format"] > FORMAT
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{path} is damaged: its header cannot be read") from None
    if newer:
        raise ValueError(f"{path} has format {header['format']}, newer than the {FORMAT} read here; upgrade pag_ipu")
    return header


def check_fit(path: object, arrays: Mapping[str, np.ndarray], layouts: Mapping[str, Any]) -> None:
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
