"""Compiled programs kept on disk, under `POPXL_CACHE_DIR`.

An entry is a SHA-256 and then the executable. Its name ends in a hash of the lowered program, so a graph is always
traced, and that registers the native kernels which the executable calls by name. Before that come hashes of what the
SDK's key holds and of what it leaves out, by which a program that the SDK would mistake for another is noticed.
"""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jaxlib import xla_client

from ... import storage
from ..popxl._analysis import called_graphs
from ..popxl.ir import Ir
from ..popxl.tensor import Constant

_DIGEST_SIZE = hashlib.sha256().digest_size


def _sdk_prefix(ir: Ir, folder: str) -> str:
    """The SDK's key is the text of the ops, which has no constant's data."""
    text, data = hashlib.sha256(f"{ir.replication_factor} {ir.num_host_transfers}".encode()), hashlib.sha256()
    for op in [op for graph in called_graphs(ir) for op in graph._ops]:
        tensors = [(t.id, t.dtype.name, t.shape) for t in (*op.inputs, *op.outputs)]
        numbers = [value for value in op.attrs.values() if isinstance(value, (int, float, str))]
        text.update(repr((op.name, op.ipu, tensors, numbers)).encode())
        for t in op.inputs:
            if isinstance(t, Constant):
                data.update(t._data.tobytes())
    key, constants = text.hexdigest()[:16], data.hexdigest()[:16]
    if any(path.name.split("-")[1] != constants for path in Path(folder).glob(f"{key}-*-*.xla")):
        warnings.warn(
            "POPXL_CACHE_DIR has a program that differs from this one only in a constant's data. The SDK's key "
            "leaves that out, so it may run the other program. Name the constant after its data.",
            stacklevel=1,
        )
    return f"{key}-{constants}"


def compile_with_cache(
    lowered: Lowered, options: dict[str, Any], devices: Sequence[jax.Device], ir: Ir, folder: str
) -> Compiled:
    # The topology names the processor and its instruction set.
    machine = xla_client.get_topology_for_devices(list(devices)).fingerprint()
    setting = (jax.__version__, jaxlib.__version__, machine, os.environ.get("XLA_FLAGS"), options)
    key = hashlib.sha256(f"{setting}{lowered.as_text()}".encode())
    path = Path(folder, f"{_sdk_prefix(ir, folder)}-{key.hexdigest()}.xla")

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
        storage.write_bytes(path, checksum(payload) + payload)
    except OSError as error:
        warnings.warn(f"The compiled program was not cached under POPXL_CACHE_DIR: {error}", stacklevel=1)
    return compiled
