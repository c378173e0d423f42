"""PopXL's host streams, through which a step's arguments come and its results go."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable

from pag_ipu.backend import popxl
from pag_ipu.core.lowering import once
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Spec


@dataclasses.dataclass(eq=False)
class Port:
    """An input or output as one replica sees it. One that is empty, or that nothing reads, gets no stream."""

    name: str
    shape: tuple[int, ...]
    dtype: Any

    @functools.cached_property
    def row(self) -> Port:
        """What stands for it if it moves one micro-batch at a time."""
        return Port(self.name, self.shape[1:], self.dtype)

    def stream(self, make: Callable[..., Any]) -> Any:
        return once(self, lambda: make(self.shape, self.dtype, name=self.name))


host_load = Primitive(
    "host_load",
    lambda port: popxl.ops.host_load(port.stream(popxl.h2d_stream)),
    pinned=True,
    types=lambda port: Spec(port.shape, port.dtype, None),
)
host_store = Primitive(
    "host_store",
    lambda x, port: popxl.ops.host_store(port.stream(popxl.d2h_stream), x),
    effect=True,
    types=lambda x, port: (),
)
