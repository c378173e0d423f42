"""Compiled programs kept on disk, under `POPXL_CACHE_DIR`.

An entry is a SHA-256 and then the executable. Its name is a hash of the lowered program, so a graph is always traced,
and that registers the native kernels which the executable calls by name.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jaxlib import xla_client

_DIGEST_SIZE = hashlib.sha256().digest_size


def compile_with_cache(
    lowered: Lowered, options: dict[str, Any], devices: Sequence[jax.Device], folder: str
) -> Compiled:
    # The topology names the processor and its instruction set.
    machine = xla_client.get_topology_for_devices(list(devices)).fingerprint()
    setting = (jax.__version__, jaxlib.__version__, machine, os.environ.get("XLA_FLAGS"), options)
    key = hashlib.sha256(f"{setting}{lowered.as_text()}".encode())
    path = Path(folder, f"{key.hexdigest()}.xla")

    def checksum(payload: bytes) -> bytes:
        return hashlib.sha256(key.digest() + payload).digest()

    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    payload = entry[_DIGEST_SIZE:]
    if entry[:_DIGEST_SIZE] == checksum(payload):
        return serialize_executable.deserialize_and_load(
            payload, lowered.in_tree, lowered.out_tree, devices[0].client, devices
        )
    compiled = lowered.compile(options)
    payload = serialize_executable.serialize(compiled)[0]
    try:
        _write_atomically(path, checksum(payload) + payload)
    except OSError as error:
        warnings.warn(f"The compiled program was not cached under POPXL_CACHE_DIR: {error}", stacklevel=1)
    return compiled


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(data)
        draft.replace(path)
