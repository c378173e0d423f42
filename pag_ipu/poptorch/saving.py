"""A wrapped model as a file. PopXL cannot export a compiled program, so the file has what builds it again.

The file is the ZIP archive of `torch.save`. Its comment, the last bytes, is the CRC-32 of all that comes before.
"""

from __future__ import annotations

import os
import pickle
import zipfile
import zlib
from typing import IO, Any

import torch

from pag_ipu import storage
from pag_ipu.poptorch import unpickling
from pag_ipu.poptorch.errors import Error

_KIND, _VERSION = "pag_ipu.poptorch", 1
_COMMENT, _CHUNK = b"crc32 %08x", 1 << 22
_COMMENT_SIZE = len(_COMMENT % 0)
# A ZIP archive ends with a record whose last two bytes are the length of the comment that follows.
_END, _END_SIZE, _FOLDER_FLAG = b"PK\x05\x06", 22, 0x10


def _path(filename: Any) -> str:
    return os.path.join(filename, "model.poptorch") if os.path.isdir(filename) else os.fspath(filename)


def _comment_for(file: IO[bytes], length: int) -> bytes:
    crc = 0
    file.seek(0)
    for done in range(0, length, _CHUNK):
        crc = zlib.crc32(file.read(min(_CHUNK, length - done)), crc)
    return _COMMENT % crc


def write(filename: Any, contents: dict[str, Any]) -> None:
    """All or nothing."""
    with storage.replacing(_path(filename)) as file:
        try:
            torch.save({"kind": _KIND, "version": _VERSION, **contents}, file)
        except RuntimeError as error:
            # After a write fails, torch tries to finish the archive, and reports only that it cannot.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.seek(-2, os.SEEK_END)
        file.write(_COMMENT_SIZE.to_bytes(2, "little"))
        file.write(_comment_for(file, file.tell()))


def _is_whole(file: IO[bytes]) -> bool:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _END_SIZE, 0))
    end = file.read()
    if not (end.startswith(_END) and end.endswith(b"\0\0")):
        return _comment_for(file, size - _COMMENT_SIZE) == end[-_COMMENT_SIZE:]
    # Files of the first release have no comment. Their members have checksums, which torch does not check.
    try:
        with zipfile.ZipFile(file) as archive:
            # torch can be told to leave them out.
            for member in archive.infolist() if any(each.CRC for each in archive.infolist()) else ():
                with archive.open(member) as data:
                    while data.read(_CHUNK):
                        pass
            # torch would take such a member to be empty, and leave its tensor unset.
            return not any(member.external_attr & _FOLDER_FLAG for member in archive.infolist())
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError):
        return False


def _check_kind(filename: Any, contents: Any) -> None:
    if not isinstance(contents, dict) or contents.get("kind") != _KIND or type(contents.get("version")) is not int:
        raise Error(f"Invalid file {filename}: it was not written by save or compileAndExport")
    if contents["version"] > _VERSION:
        raise Error(f"{filename} has format {contents['version']}, and this release reads up to {_VERSION}; upgrade")


def read(filename: Any, trusted: bool = False, with_model: bool = True) -> dict[str, Any]:
    """The contents of a file that is whole. Unless it is `trusted`, they are limited to what `unpickling` allows.

    Without `with_model`, what follows the arguments and the random state may be missing.
    """
    with open(_path(filename), "rb") as file:
        if not _is_whole(file):
            raise Error(f"Invalid file {filename}: it is truncated or damaged, or was not written by this library")
        file.seek(0)
        try:
            # `torch.load` would hand a TorchScript archive, which is code, to another loader.
            with torch.serialization._open_zipfile_reader(file) as archive:
                contents = torch.serialization._load(archive, None, pickle if trusted else unpickling, encoding="utf-8")
        except unpickling.Refused as refusal:
            contents = refusal.entries
            _check_kind(filename, contents)
            if with_model or "rng_state" not in contents:
                raise Error(
                    f"{filename} needs {refusal}. By default only tensors, containers, this library's classes, and "
                    "module and optimiser classes that are already imported are built; "
                    "if you trust the file to run code, pass trusted=True"
                ) from None
        except MemoryError:
            raise
        except Exception as error:
            raise Error(f"Invalid file {filename}: it cannot be read: {error!r}") from error
    _check_kind(filename, contents)
    return contents
