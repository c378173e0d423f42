"""Merging of host and remote transfers, which only affects their timing."""

from contextlib import contextmanager
from typing import Iterator

from ..context import in_sequence, io_tiles


@contextmanager
def merge_exchange() -> Iterator[None]:
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Place the block's transfers on the IO tiles, unordered among themselves."""
    with io_tiles(), in_sequence(False):
        yield
