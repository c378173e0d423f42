"""Merging of host and remote transfers, which only affects their timing."""

from contextlib import contextmanager
from typing import Iterator

from ..context import gcg, in_sequence, io_tiles

_EXCHANGES = ("host_load", "host_store", "remote_load", "remote_store")


@contextmanager
def merge_exchange() -> Iterator[None]:
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Place the block's transfers on the IO tiles, unordered among themselves.

    With `verify_overlap`, the block must be what the SDK could merge: transfers that need no other's result.
    """
    ops = gcg()._ops
    first = len(ops)
    with io_tiles(), in_sequence(False):
        yield
    added = dict.fromkeys(op for op in ops[first:] if op.kind != "init")
    unmerged = [op for op in added if op.kind not in _EXCHANGES or any(t._producer in added for t in op.inputs)]
    if verify_overlap and unmerged and len(added) > 1:
        raise RuntimeError(f"More than one Op remained after `io_tile_exchange`: {unmerged[0]} cannot be merged.")
