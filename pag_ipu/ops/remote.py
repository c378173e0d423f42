"""PopXL's remote buffers: the loads and stores behind offloading and behind loops that swap their steps out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import nbytes
from pag_ipu.core.lowering import once
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Spec


@dataclass(eq=False)
class RemoteBuffer:
    """`entries` tensors of one type, off the chip. `declare(popxl_buffer)` makes the variable that lives in it."""

    spec: Spec
    entries: int = 1
    declare: Callable[[Any], Any] | None = None

    @property
    def lowered(self) -> Any:
        """PopXL's buffer, in the current `Ir`."""

        def make() -> Any:
            buffer = popxl.remote_buffer(self.spec.shape, self.spec.dtype, self.entries)
            if self.declare is not None:
                self.declare(buffer)
            return buffer

        return once(self, make)


def _entry(index: tuple[Any, ...]) -> Any:
    return index[0] if index else 0


def _emit_add(x: Any, buffer: RemoteBuffer) -> None:
    total = popxl.ops.var_updates.accumulate_(popxl.ops.remote_load(buffer.lowered, 0), x)
    popxl.ops.remote_store(buffer.lowered, 0, total)


# Each takes the entry's index, if there are several. A load may take more inputs, which it only waits for.
remote_load = Primitive(
    "remote_load",
    lambda *index, buffer: popxl.ops.remote_load(buffer.lowered, _entry(index)),
    pinned=True,
    types=lambda *index, buffer: Spec(buffer.spec.shape, buffer.spec.dtype, None),
    moved=lambda node: nbytes(node.outputs[0]),
)
remote_store = Primitive(
    "remote_store",
    lambda x, *index, buffer: popxl.ops.remote_store(buffer.lowered, _entry(index), x),
    pinned=True,
    effect=True,
    types=lambda *values, buffer: (),
    moved=lambda node: nbytes(node.inputs[0]),
)
remote_add = Primitive(
    "remote_add",
    _emit_add,
    pinned=True,
    effect=True,
    types=lambda x, buffer: (),
    moved=lambda node: 2 * nbytes(node.params["buffer"].spec),
)
