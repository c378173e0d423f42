"""`COMM_WORLD`."""

import pickle
from typing import Any

import numpy as np

from pag_ipu.emulator.xla import hosts


class COMM_WORLD:
    @staticmethod
    def allgather(value: Any) -> list[Any]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = hosts.from_each(np.array(len(data))).max()
        return [pickle.loads(row.tobytes()) for row in hosts.from_each(np.pad(data, (0, longest - len(data))))]

    @staticmethod
    def bcast(value: Any, root: int = 0) -> Any:
        return COMM_WORLD.allgather(value)[root]
