"""Gives back the memory of compiling, and of graphs that were dropped."""

import ctypes
import gc
import platform
import weakref

_FEWEST = 8

_programs: weakref.WeakSet[object] = weakref.WeakSet()
_limit = _FEWEST


def tidy_after_compiling(program: object) -> None:
    global _limit
    _programs.add(program)
    # A dropped graph is a cycle. Python cannot see the size of its constants, so it may leave hundreds uncollected.
    if len(_programs) > _limit:
        gc.collect()
        _limit = 2 * len(_programs) + _FEWEST
    # Compiling leaves about 100 MB free in the heap, which glibc gives back only when it is asked.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
