"""Compiled programs kept on disk: in the user's cache, or else under `POPXL_CACHE_DIR`.

The key is a hash of the lowered program, so a graph is always traced, and that loads the native kernels which the
executable calls. Under `POPXL_CACHE_DIR` a name begins with hashes of what the SDK's key holds and of what it leaves
out, by which a program that the SDK would mistake for another is noticed.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jaxlib import xla_client

from ..popxl import _settings
from ..popxl._analysis import called_graphs
from ..popxl.ir import Ir
from ..popxl.tensor import Constant
from . import disk
from .kernels.native import machine

# Seconds of CPU time. A program that compiles sooner is not worth a file.
_WORTH_KEEPING = 0.5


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


def compile_with_cache(lowered: Lowered, options: dict[str, Any], devices: Sequence[jax.Device], ir: Ir) -> Compiled:
    folder, client = ir._cache_dir, devices[0].client
    # A GPU's driver, and the other processes of a run, are not in the key.
    if not folder and not (client.platform == "cpu" and _settings.processes == 1 and disk.is_on()):
        return lowered.compile(options)
    topology = xla_client.get_topology_for_devices(list(devices)).fingerprint()
    versions = jax.__version__, jaxlib.__version__, sys.version_info
    setting = (versions, topology, machine.host(), os.environ.get("XLA_FLAGS"), options)
    key = hashlib.sha256(f"{setting}{lowered.as_text()}".encode()).hexdigest()
    path = Path(folder, f"{_sdk_prefix(ir, folder)}-{key}.xla") if folder else None
    payload = disk.read(path) if path else disk.fetch(key)
    if payload is not None:
        return serialize_executable.deserialize_and_load(payload, lowered.in_tree, lowered.out_tree, client, devices)
    start = time.process_time()
    compiled = lowered.compile(options)
    if path:
        try:
            disk.write(path, serialize_executable.serialize(compiled)[0])
        except OSError as error:
            warnings.warn(f"The compiled program was not cached under POPXL_CACHE_DIR: {error}", stacklevel=1)
    elif time.process_time() - start >= _WORTH_KEEPING:
        disk.keep(key, serialize_executable.serialize(compiled)[0])
    return compiled
