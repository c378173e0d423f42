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
    """An input or output as one replica sees it. One that is empty, or that nothing reads, gets no stream.

    Attributes:
        fill: for an input that the host works out, `fill(result, arguments, blocks)`. The result leads with the steps
            and the replicas, the arguments are by port, and `blocks` has each replica's of the `table`.
        table: the remote table on the host from which its rows come, or to which they go.
        whole: the port whose `row` it is.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Any
    fill: Callable[..., None] | None = None
    table: Any = None
    whole: Port | None = None

    @functools.cached_property
    def row(self) -> Port:
        """What stands for it if it moves one micro-batch at a time."""
        return Port(self.name, self.shape[1:], self.dtype, whole=self)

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
