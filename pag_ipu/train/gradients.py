"""`Trainer.gradients`: a step's forward and backward passes alone. The host puts the replicas' parts together."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pag_ipu.core import trees
from pag_ipu.core.origin import UPDATE, attributed, current_origin, placed
from pag_ipu.ops.lookup import NO_ROW
from pag_ipu.ops.operands import as_tensor
from pag_ipu.ops.remote import remote_load
from pag_ipu.runtime.builder import Builder
from pag_ipu.train.batches import BatchType, Division
from pag_ipu.train.model import Model
from pag_ipu.train.objective import Loss, Objective
from pag_ipu.train.scaling import unclipped


def trace_gradients(loss: Loss, caller: str, batch: BatchType, division: Division, builder: Builder[Any]) -> Any:
    """Its inputs are the batch and a loss scale. Its outputs are the leaves of `(count, dense, rows)`, of which it
    gives the structure."""
    model = loss.model
    with attributed(current_origin(caller)._replace(is_trainers=True)):
        inputs = [builder.input(shape, part.dtype) for shape, part in zip(division.shapes(batch), batch.parts)]
        builder.scope.examples = {x._value: division.data for x, part in zip(inputs, batch.parts) if part.divided}
        scale = builder.input((), np.float32)
        objective = Objective(
            loss._replace(half_sums=False), builder, model.blocks(builder), scale if model.has_halves else 1.0
        )
        _, sums, each = objective.emit(model.state_tensors(builder), batch, inputs)
        with attributed(current_origin(caller)._replace(phase=UPDATE)):
            builder.finish_checks()
            dense, terms = dict(sums.gradients), loss.accumulate if sums.weight is None else sums.weight
            for name, buffer in objective.sent.items():
                with placed(buffer.spec.ipu):
                    dense[name] = remote_load(buffer=buffer)
            dense = {name: unclipped(x, terms) if model.parameters[name].is_half else x for name, x in dense.items()}
            leaves, structure = trees.flatten((loss.accumulate if sums.count is None else sums.count, dense, each.rows))
            for leaf in leaves:
                builder.output(leaf)
            builder.undo_writes(as_tensor(False))
    return structure


def assembled(
    model: Model, structure: trees.Structure, outputs: Sequence[np.ndarray], scale: float
) -> list[np.ndarray]:
    """The whole gradient of each parameter, in float32; zeros for one that is not trained."""
    counts, dense, rows = structure.unflatten([x if model.replicas > 1 else x[None] for x in outputs])
    count, gradients = counts.sum(dtype=np.float64), []
    for name, parameter in model.parameters.items():
        layout = parameter.layout
        blocks = np.zeros((layout.shards, *layout.block_shape), np.float32)
        for replica, rank in enumerate(layout.grouping.ranks if layout.grouping else [0] * model.replicas):
            if name in dense:
                blocks[rank] += dense[name][replica]
            elif name in rows:
                indices, values = (part[replica] for part in rows[name])
                np.add.at(blocks[rank], indices[indices != NO_ROW], values[indices != NO_ROW])
        whole = np.asarray(layout.from_blocks(blocks), np.float32)
        gradients.append(np.asarray(whole / np.float32(count * scale)) if count else np.zeros_like(whole))
    return gradients
