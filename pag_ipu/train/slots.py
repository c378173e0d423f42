"""The optimiser's state in the store: how it is divided, and when the averaged weights begin."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

import numpy as np

from pag_ipu.core.variable import Variable
from pag_ipu.runtime.layouts import Layout
from pag_ipu.runtime.store import Store
from pag_ipu.train.coefficients import Coefficients
from pag_ipu.train.model import Model, Parameter
from pag_ipu.train.update.dense import EMA
from pag_ipu.train.update.sharded_optimizer import ChunkLayout


def add_slots(store: Store, model: Model, coefficients: Coefficients, divided: bool, offloaded: bool) -> None:
    """Keep the optimiser's state. With `divided`, as in ZeRO-1, each of a parameter's holders keeps a part.

    It is off the chip if its parameter is, or with `offloaded`.
    """
    for name, slots in coefficients.slots.items():
        whole = coefficients.optimizer_of(name)._whole
        declared = _declared(model.parameters[name], model.prefix, slots, whole, divided, offloaded)
        model.parameters[name] = dataclasses.replace(model.parameters[name], slots=declared)
        for slot, first in slots.items():
            if isinstance(first, np.ndarray):
                store.add(declared[slot], first.astype(np.float32))
            else:
                store.fill(declared[slot], first)


def _declared(
    parameter: Parameter, prefix: str, slots: Mapping[str, Any], whole: bool, divided: bool, offloaded: bool
) -> dict[str, Variable]:
    """A number starts a slot of the parameter's shape. An array starts one that every replica holds all of."""
    name, block, table, sparse = parameter.name, parameter.layout, parameter.variable.table, parameter.is_sparse
    if whole and sparse:
        raise ValueError(
            f"the optimiser works on whole tensors, but {name!r} is sparse; take it out of sparse= and remote=, or "
            f"give it another optimiser, as with per_parameter={{{name!r}: pag.optim.Adam()}}"
        )
    if EMA in slots and table is not None:
        raise ValueError(
            f"ema moves every row at every step, which remote table {name!r} is there to avoid; leave it out with "
            f"per_parameter={{{name!r}: {{'ema': 0}}}}"
        )
    part: Any = block
    if divided and parameter.holders.size > 1 and table is None:
        part = ChunkLayout(block, parameter.holders, by_rows=sparse)

    def layout_of(slot: str) -> Any:
        if isinstance(slots[slot], np.ndarray):
            return Layout(slots[slot].shape, block.dtype)
        return block if slot == EMA and (whole or sparse) else part

    # A second trainer's slots are a table of their own, so that the entries of the first keep their shape.
    table = table and prefix + table
    away = table is None and (offloaded or parameter.variable.offloaded)
    return {
        slot: Variable(f"{prefix}optimizer/{slot}/{name}", layout_of(slot), np.float32, table, away) for slot in slots
    }


class Averages:
    """The moving averages of the weights. Until the first update they follow whatever is assigned or loaded."""

    def __init__(self, store: Store, model: Model, updates: str) -> None:
        self._store, self._tree, self._updates = store, model.params, model.prefix + updates
        self._paths = {x.variable.name: x.slots[EMA].name for x in model.trained if EMA in x.slots}
        self.have_begun = False

    def catch_up(self) -> None:
        """Call it before they are used, and clear `have_begun` when the count of updates is replaced."""
        if self._paths and not self.have_begun:
            self.have_begun = bool(self._store.read(self._updates))
            for weights, average in () if self.have_begun else self._paths.items():
                self._store.replace([average], [np.array(self._store.read(weights))])

    def get(self) -> Any:
        if not self._paths:
            raise AttributeError("there are no ema_params unless the optimiser is made with ema=, such as ema=0.999")
        with self._store.lock:
            self.catch_up()
            arrays = [np.array(self._store.read(self._paths.get(path, path))) for path in self._tree.paths]
        return self._tree.structure.unflatten(arrays)
