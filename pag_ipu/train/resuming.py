"""What of a trainer goes into a checkpoint, and how it comes back."""

from __future__ import annotations

import os
from typing import Any

from pag_ipu import backend
from pag_ipu.core import interrupts
from pag_ipu.runtime.store import Store
from pag_ipu.train import checkpoint
from pag_ipu.train.coefficients import Coefficients
from pag_ipu.train.step import CALM_STEPS, SCALE


def save(path: str | os.PathLike[str], store: Store, coefficients: Coefficients, metadata: Any) -> None:
    changes, counters = coefficients.changes, store.counters
    header = {
        "optimizer": type(coefficients.optimizer).__name__,
        "settings": [[key, {name: x for name, x in changes[key].items() if not callable(x)}] for key in changes],
        "step": counters.step_count,
        "skipped_steps": counters.skipped_steps,
        "seed": counters.seed,
        "metadata": checkpoint.checked_metadata(metadata),
    }
    layouts = {name: variable.layout for name, variable in store.variables.items()}
    unread = dict.fromkeys(sorted(layouts))

    def read(name: str) -> Any:
        del unread[name]
        return store.read(name)

    try:
        if backend.is_writer():
            checkpoint.write(path, header, layouts, read)
    finally:
        # Every process of a run has a part in each read.
        for name in unread if backend.count_processes() > 1 else ():
            store.read(name)
        backend.wait_for_writer()


def load(path: str | os.PathLike[str], store: Store, coefficients: Coefficients, weights_only: bool) -> Any:
    with checkpoint.opened(path) as file:
        header, kinds = file.header, ("params/", "state/") if weights_only else ("",)
        # A run may go on in another precision, so the loss scale is taken only if both sides have one.
        ignored = () if SCALE in file.entries and SCALE in store.variables else (SCALE, CALM_STEPS)
        entries = {name: x for name, x in file.entries.items() if name.startswith(kinds) and name not in ignored}
        names = [name for name in store.variables if name.startswith(kinds) and name not in ignored]
        optimizer = type(coefficients.optimizer).__name__
        if not weights_only and header["optimizer"] != optimizer:
            raise ValueError(
                f"{path} has the state of {header['optimizer']}, but this trainer uses {optimizer}; "
                "to take the weights alone, pass weights_only=True"
            )
        checkpoint.check_fit(path, entries, {name: store.variables[name].layout for name in names})
        changes = {} if weights_only else dict(header["settings"])
        try:
            coefficients.checked(changes)
        except ValueError as error:
            raise ValueError(f"{path} has optimiser settings that do not fit this trainer: {error}") from None

        with interrupts.held():
            store.replace(names, map(file.tensor, names))
            if not weights_only:
                coefficients.restore(changes)
                counters = store.counters
                counters.step_count, counters.skipped_steps = header["step"], header["skipped_steps"]
                counters.seed, counters.grad_norm = header["seed"], None
                if SCALE in names:
                    counters.loss_scale = float(file.tensor(SCALE))
    return header["metadata"]
