"""Machine code kept in files. An entry is a SHA-256 of its name and its contents, and then the contents."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ... import storage

# In bytes. A small entry counts as the second, which bounds their number too.
_MOST, _LEAST_ENTRY = 1 << 30, 1 << 18
_DIGEST_SIZE = hashlib.sha256().digest_size


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def read(path: Path) -> bytes | None:
    """None if the entry is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    payload = entry[_DIGEST_SIZE:]
    return payload if entry[:_DIGEST_SIZE] == _checksum(path, payload) else None


def write(path: Path, payload: bytes) -> None:
    storage.write_bytes(path, _checksum(path, payload) + payload)


def _folder() -> Path | None:
    """The user's cache, unless it is turned off, or someone else could read it or put code there."""
    if os.environ.get("PAG_IPU_CACHE") == "0":
        return None
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pag_ipu")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def is_on() -> bool:
    return _folder() is not None


def fetch(key: str) -> bytes | None:
    folder = _folder()
    if folder is None:
        return None
    path = folder / f"{key}.code"
    with contextlib.suppress(OSError):
        os.utime(path)
    return read(path)


def keep(key: str, payload: bytes) -> None:
    """Add an entry to the user's cache, and drop the longest unused. A full or read-only disk only costs time."""
    folder = _folder()
    if folder is None or len(payload) > _MOST // 4:
        return
    # Another process may be dropping the same entries.
    with contextlib.suppress(OSError):
        write(folder / f"{key}.code", payload)
        entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(".code")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += max(status.st_size, _LEAST_ENTRY)
            if total > _MOST:
                os.unlink(path)
