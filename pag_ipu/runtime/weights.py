"""Arrays that live on the device between runs, shared by all the programs that one object has compiled.

In PopXL each program has variables of its own and holds the device while it is attached. So one program at a time
has the current values, and they pass through the host when another takes its turn.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from pag_ipu.backend import hand_over, upload


class Pages(NamedTuple):
    """Variables that hold one array between them: its `rows` rows on `axis`, `page_rows` to each."""

    variables: list[Any]
    axis: int
    rows: int
    page_rows: int

    def divide(self, array: np.ndarray) -> list[np.ndarray]:
        padding = [(0, -self.rows % self.page_rows * (axis == self.axis)) for axis in range(array.ndim)]
        pages = np.split(np.pad(array, padding), -(-self.rows // self.page_rows), self.axis)
        return list(map(np.ascontiguousarray, pages))

    def read(self, session: Any) -> np.ndarray:
        pages = session.get_tensors_data(self.variables)
        padded = np.concatenate([pages[variable] for variable in self.variables], self.axis)
        return padded[(slice(None),) * self.axis + (slice(self.rows),)]


class Weights:
    """Named arrays, each in the shape that PopXL's variable has on the host."""

    def __init__(self, arrays: Mapping[str, np.ndarray] = {}) -> None:
        self._arrays = dict(arrays)
        # The session that is ready to run on them.
        self.holder: Any = None
        self._session: Any = None
        self._variables: Mapping[str, Any] = {}
        self._attachment = contextlib.ExitStack()

    def __del__(self) -> None:
        # Not `weakref.finalize`, which would keep this alive: the session's graph leads back here.
        self._attachment.close()

    def read(self, name: str) -> np.ndarray:
        """The current value. It is a view that later runs may overwrite, so copy it to keep it."""
        if name in self._variables:
            held = self._variables[name]
            return held.read(self._session) if isinstance(held, Pages) else self._session.get_tensor_data(held)
        return self._arrays[name]

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace some values, or add new ones. The arrays are kept, not copied."""
        self.detach()
        self._arrays.update(arrays)

    def attach(self, session: Any, variables: Mapping[str, Any]) -> None:
        """Give the device and the current values to `session`, whose variables these are."""
        self.detach()
        hand_over(session, dict(self._values(variables)))
        self._session, self._variables = session, variables
        for name in variables:
            del self._arrays[name]
        upload(session, self._attachment)
        self.holder = session

    def _values(self, variables: Mapping[str, Any]) -> Iterator[tuple[Any, np.ndarray]]:
        for name, held in variables.items():
            array = self._arrays[name]
            yield from zip(held.variables, held.divide(array)) if isinstance(held, Pages) else [(held, array)]

    def detach(self) -> None:
        """Bring the values back to the host, and free the device."""
        # Copied, since the session's views must not outlive it.
        self._arrays.update({name: np.array(self.read(name)) for name in self._variables})
        self.holder, self._session, self._variables = None, None, {}
        self._attachment.close()
