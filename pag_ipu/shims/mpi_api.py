"""`mpi4py.MPI`: the barrier and the collectives of Python objects, among the processes of `pag-ipu run`."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import operator
import os
import pickle
import sys
from typing import Any, Callable, NoReturn

import numpy as np

from pag_ipu import backend
from pag_ipu.shims import alias


def all_gather(value: Any) -> list[Any]:
    """Each process's value. As in MPI they travel as pickles, so the processes must trust one another."""
    if backend.count_processes() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = backend.from_each(np.array(len(data)))
    rows = backend.from_each(np.pad(data, (0, sizes.max() - len(data))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes)]


def broadcast(value: Any, root: int = 0) -> Any:
    return all_gather(value if backend.process_index() == root else None)[root]


class _World:
    Get_rank, Get_size = staticmethod(backend.process_index), staticmethod(backend.count_processes)
    rank, size = property(lambda self: self.Get_rank()), property(lambda self: self.Get_size())
    Barrier = barrier = staticmethod(backend.wait_for_writer)
    allgather, bcast = staticmethod(all_gather), staticmethod(broadcast)

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        values = all_gather(value)
        return values if backend.process_index() == root else None

    def allreduce(self, value: Any, op: Callable[[Any, Any], Any] = operator.add) -> Any:
        return functools.reduce(op, all_gather(value))

    def __getattr__(self, name: str) -> NoReturn:
        raise alias.lacking(f"mpi4py's COMM_WORLD.{name}")


def install(shim: str) -> None:
    """A single process gets the real package, if there is one. That would know nothing of several."""
    others = [folder for folder in sys.path if folder != os.path.dirname(shim)]
    real = importlib.machinery.PathFinder.find_spec("mpi4py", others)
    if real is not None and real.loader is not None and backend.count_processes() == 1:
        sys.modules["mpi4py"] = importlib.util.module_from_spec(real)
        real.loader.exec_module(sys.modules["mpi4py"])
    else:
        alias.serve("mpi4py", {})
        alias.serve("mpi4py.MPI", {"COMM_WORLD": _World(), "SUM": operator.add, "MAX": max, "MIN": min})
