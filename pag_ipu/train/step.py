"""The PopXL program of a training step, or of an evaluation."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, NamedTuple

import numpy as np
import optree

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core import trees
from pag_ipu.core.origin import placed, restoring
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.ops.lookup import NO_ROW
from pag_ipu.ops.operands import as_tensor, widen
from pag_ipu.ops.placement import ipu_holding, on_ipu
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.parameters import shard_rows, write_if
from pag_ipu.train.batches import Batch, Division
from pag_ipu.train.buckets import Holders, bucketed, summed
from pag_ipu.train.coefficients import Coefficients
from pag_ipu.train.divided import ChunkPiece, ChunkRowPiece, as_chunks, share_changes
from pag_ipu.train.model import Model
from pag_ipu.train.objective import Each, Objective, Sums
from pag_ipu.train.rows import RemoteRowPiece, RowPiece
from pag_ipu.train.scaling import LossScale
from pag_ipu.train.update import DensePiece, Piece, Update

UPDATES, SCALE, CALM_STEPS = "trainer/updates", "trainer/loss_scale", "trainer/calm_steps"


class Recipe(NamedTuple):
    """What all of a trainer's programs are built from."""

    model: Model
    objective: Objective
    coefficients: Coefficients
    loss_scale: LossScale | None


class Program:
    """Its inputs are the batch and, for a step, the coefficients. Its outputs are a summary and then aux.

    The summary has the loss. If the step needed the gradient norm, that follows, and then the next loss scale.
    """

    def __init__(self, recipe: Recipe, executable: Executable, batch: Batch, division: Division) -> None:
        self.executable, self.batch, self.division = executable, batch, division
        self._recipe, self._model = recipe, recipe.model
        self._state_paths = [] if self._model.state is None else self._model.state.paths
        self._everyone = Holders(executable.replicas)
        shapes = division.shapes(batch)
        self._inputs = [executable.input(shape, part.dtype) for shape, part in zip(shapes, batch.parts)]
        self._masters = self._model.blocks(executable)
        self._state = self._model.state_tensors(executable)

    def emit_evaluation(self) -> None:
        _, sums, each = self._recipe.objective.emit(
            self.executable, self._masters, self._state, self.batch, self._inputs, None
        )
        loss, _ = self._mean(summed(self._scalars(sums)))
        self._output([loss], each)

    def emit_step(self) -> None:
        loss_scale = self._recipe.loss_scale
        scale: Any = 1.0 if loss_scale is None else float(loss_scale.init_scale)
        if SCALE in self.executable.declared:
            scale = self.executable.variable(SCALE)
        state, sums, each = self._recipe.objective.emit(
            self.executable, self._masters, self._state, self.batch, self._inputs, scale
        )
        code = self.executable.finish_checks([*state, *optree.tree_leaves((sums, each))])

        totals = self._reduced(sums, state, code)
        loss, count = self._mean(totals)
        factor = ops.where(count == 0, 0, 1 / (count * scale)) if sums.count is not None else 1 / (count * scale)
        pieces = [self._dense_piece(name, totals["gradient", name], factor) for name in sums.gradients]
        pieces += [self._row_piece(name, rows, factor) for name, rows in each.rows.items()]

        coefficients, limit = self._recipe.coefficients.load(self.executable)
        update = Update(self._recipe.coefficients.optimizer, pieces)
        go = self._unharmed(totals.get("failed"))
        summary = [loss]
        if loss_scale is not None or limit is not None:
            norm = update.gradient_norm()
            summary.append(norm)
            if limit is not None:
                update.clip(norm, limit)
            if loss_scale is not None:
                finite = norm < np.inf
                summary.append(self._rescale(scale, finite, go))
                go = finite if go is None else finite & go

        updates = self.executable.variable(UPDATES)
        update.apply(coefficients, updates + 1, go)
        share_changes(pieces, go)
        write_if(go, updates, updates + 1)
        self._write_state(state, totals, go)
        self._output(summary, each)

    def _scalars(self, sums: Sums) -> dict[Hashable, tuple[Holders, Tensor]]:
        scalars = {"total": sums.total, "count": sums.count}
        return {key: (self._everyone, x) for key, x in scalars.items() if x is not None}

    def _mean(self, totals: Mapping[Hashable, Tensor]) -> tuple[Tensor, Any]:
        """The loss, and what its total was divided by."""
        if "count" in totals:
            return ops.where(totals["count"] == 0, 0, totals["total"] / totals["count"]), totals["count"]
        count = self.executable.replicas * self.division.accumulate
        return totals["total"] / count, count

    def _reduced(self, sums: Sums, state: list[Tensor], code: Tensor | None) -> dict[Hashable, Tensor]:
        """Everything that is summed across replicas, in as few collectives as can be."""
        model, wanted, scattered = self._model, self._scalars(sums), {}
        if code is not None:
            wanted["failed"] = self._everyone, ops.cast(code, np.float32)
        for path, new in zip(self._state_paths, state):
            if new.dtype.is_floating_point:
                with placed(ipu_holding(new)):
                    wanted[path] = self._everyone, widen(new)
        for name, gradient in sums.gradients.items():
            holders, gradient = model.holders(name), self._without_padding(name, gradient)
            if model.is_divided(name):
                scattered["gradient", name] = holders, as_chunks(gradient, holders.size)
            else:
                wanted["gradient", name] = holders, gradient
        return {**summed(wanted), **bucketed(Holders.reduce_scatter, scattered)}  # type: ignore[arg-type]

    def _is_padded(self, name: str) -> bool:
        layout = self._model.layouts[name]
        return layout.shards > 1 and layout.shape[layout.axis] % layout.shards != 0

    def _without_padding(self, name: str, gradient: Tensor) -> Tensor:
        """Checkpoints leave the padding out, so it has to stay zero whatever the loss does with it."""
        if not self._is_padded(name):
            return gradient
        with placed(ipu_holding(gradient)):
            later_axes = gradient.ndim - 1 - self._model.layouts[name].axis
            return ops.where(shard_rows(name)[1].reshape(-1, *[1] * later_axes), gradient, 0)

    def _slots(self, name: str) -> dict[str, Tensor]:
        return {slot: self.executable.variable(held.name) for slot, held in self._model.slots[name].items()}

    def _dense_piece(self, name: str, gradient: Tensor, factor: Tensor | float) -> Piece:
        holders, ipu = self._model.holders(name), ipu_holding(gradient)
        with placed(ipu):
            gradient = _scaled(gradient, on_ipu(ipu, factor))
            if self._model.is_divided(name):
                return ChunkPiece(name, gradient.reshape(-1), self._masters[name], self._slots(name), holders)
            return self._with_copies(DensePiece(name, gradient, self._masters[name], self._slots(name)))

    def _row_piece(self, name: str, rows: Rows, factor: Tensor | float) -> Piece:
        model, holders, ipu = self._model, self._model.holders(name), ipu_holding(rows.values)
        layout = model.layouts[name]
        with placed(ipu):
            indices, values = rows.indices, _scaled(widen(rows.values), on_ipu(ipu, factor))
            if self._is_padded(name) and layout.axis == 0:
                real = layout.shape[0] - ops.replica_index(layout.grouping) * layout.block_shape[0]
                indices = ops.where(indices < real, indices, NO_ROW)
            elif self._is_padded(name):
                values = self._without_padding(name, values)
            rows = Rows(holders.all_gather(indices), holders.all_gather(values))
            if name in model.remote:
                table = self.executable.table(model.variables[name].name)
                return self._with_copies(RemoteRowPiece(name, rows, table, model.slots[name]))
            slots = self._slots(name)
            if model.is_divided(name):
                return ChunkRowPiece(name, rows, self._masters[name], slots, holders, len(next(iter(slots.values()))))
            return self._with_copies(RowPiece(name, rows, self._masters[name], slots))

    def _with_copies(self, piece: Piece) -> Piece:
        if self._model.layouts[piece.name].shards > 1:
            piece.copies = self._model.holders(piece.name).size
        return piece

    def _unharmed(self, failed: Tensor | None) -> Tensor | None:
        """Whether no check has failed on any replica, in this step or an earlier one of the same run."""
        if failed is None:
            return None
        if self.executable.repeats > 1:
            with restoring(self.executable.ir.main_graph):
                none_yet = popxl.ops.init((), popxl.float32)
            so_far = as_tensor(self.executable.scope.passed_in(none_yet))
            failed = ops.write_(so_far, so_far + failed)
        return failed == 0

    def _rescale(self, scale: Tensor | float, finite: Tensor, go: Tensor | None) -> Tensor:
        if not isinstance(scale, Tensor):
            return as_tensor(scale)
        assert self._recipe.loss_scale is not None
        calm_steps = self.executable.variable(CALM_STEPS)
        new_scale, new_calm_steps = self._recipe.loss_scale._after(scale, calm_steps, finite)
        write_if(go, scale, new_scale)
        write_if(go, calm_steps, new_calm_steps)
        return new_scale

    def _write_state(self, state: list[Tensor], totals: Mapping[Hashable, Tensor], go: Tensor | None) -> None:
        agreed = {}
        for path, new in zip(self._state_paths, state):
            with placed(ipu_holding(new)):
                is_float = new.dtype.is_floating_point
                agreed[path] = totals[path] / self.executable.replicas if is_float else ops.all_reduce(new, "max")
        if self._model.state is not None:
            self._model.state.write(self.executable, agreed, go)

    def _output(self, summary: list[Tensor], each: Each) -> None:
        self.executable.output(ops.concat([x.reshape(1) for x in summary]), "summary")
        leaves, self.aux_structure = trees.flatten(each.aux)
        for leaf in leaves:
            self.executable.output(leaf, "aux")


def _scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    return x if not isinstance(factor, Tensor) and factor == 1 else x * factor
