"""Keeps the SDK's cache from taking one program for another.

Under `POPXL_CACHE_DIR` its key is the text of the ops, which has every tensor's name but no constant's data. So `x * 2`
could run the executable of `x * 3`, were there not a tensor named after all the numbers that the ops were given.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.program import Program


def emit_fingerprint(program: Program) -> None:
    digest = hashlib.sha256()

    def add(item: Any) -> None:
        if isinstance(item, np.ndarray):
            digest.update(np.ascontiguousarray(item).data if item.dtype.kind in "biuf" and item.size else b"")
        elif isinstance(item, (int, float, str, np.generic)):
            digest.update(f"{item!r},".encode())
        elif isinstance(item, (tuple, list, dict)):
            for part in item.values() if isinstance(item, dict) else item:
                add(part)

    add([node.params for node in program.all_nodes()])
    popxl.ops.init((), popxl.int32, f"numbers_{digest.hexdigest()[:32]}", "undef")
