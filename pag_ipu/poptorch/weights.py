"""An inference model's weights, of which some may be off the chip."""

from __future__ import annotations

import dataclasses
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from pag_ipu.core.tensor import Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.operands import as_dtype
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.layouts import Shard
from pag_ipu.runtime.parameters import Parameters, State
from pag_ipu.runtime.store import Store


class Weights(Parameters):
    """The program's function is given a callable that gives them.

    A loop's body calls it for itself. Weights that it closed over would all be loaded before the loop.
    """

    def __init__(self, store: Store, weights: Any, sharded: Any, state: State, offloaded: Collection[str]) -> None:
        self._offloaded = offloaded
        super().__init__(store, weights, sharded, state)

    def _declare(self, name: str, array: np.ndarray, shard: Shard | None, replicas: int) -> Variable:
        return dataclasses.replace(super()._declare(name, array, shard, replicas), offloaded=name in self._offloaded)

    def arguments(
        self, executable: Executable, blocks: Mapping[str, Tensor], state: Sequence[Tensor], args: Sequence[Any]
    ) -> list[Any]:
        def here(name: str) -> Tensor:
            variable = self.variables[name]
            if not variable.offloaded:
                return blocks[name]
            anchor = zeros(())
            anchor._value.variable = variable
            return executable.off_chip(variable.name).as_tensor(anchor, as_dtype(variable.dtype))

        _, *others = super().arguments(executable, blocks, state, args)
        return [lambda: {name: here(name) for name in self.names}, *others]
