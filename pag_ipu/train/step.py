"""The PopXL program of a training step, or of an evaluation."""

from __future__ import annotations

import itertools
from typing import Any, Hashable, Iterator, Mapping, NamedTuple

import numpy as np
import optree

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core import trees
from pag_ipu.core.origin import placed, restoring
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.lookup import NO_ROW
from pag_ipu.ops.off_chip import off_chip
from pag_ipu.ops.operands import as_tensor, widen
from pag_ipu.ops.placement import ipu_holding, on_ipu
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.parameters import shard_rows, write_if
from pag_ipu.train.batches import BatchType, Division
from pag_ipu.train.budget import Recomputation
from pag_ipu.train.coefficients import Coefficients
from pag_ipu.train.model import Model
from pag_ipu.train.objective import Each, Objective, Sums
from pag_ipu.train.offloaded import Gradients, fetched, is_offloaded
from pag_ipu.train.optim.optimizer import Optimizer
from pag_ipu.train.scaling import LossScale
from pag_ipu.train.update.apply import Update
from pag_ipu.train.update.buckets import Holders, bucketed, summed
from pag_ipu.train.update.dense import EMA, Piece
from pag_ipu.train.update.gathered import WholePiece
from pag_ipu.train.update.sharded_optimizer import ChunkPiece, ChunkRowPiece, as_chunks, share_chunks
from pag_ipu.train.update.sparse import RemoteRowPiece, RowPiece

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

    def __init__(self, recipe: Recipe, executable: Executable, batch: BatchType, division: Division) -> None:
        self.executable, self.batch, self.division = executable, batch, division
        self._recipe, self._model = recipe, recipe.model
        self._state_paths = [] if self._model.state is None else self._model.state.paths
        self._everyone = Holders(executable.replicas)
        shapes = division.shapes(batch)
        self._inputs = [executable.input(shape, part.dtype) for shape, part in zip(shapes, batch.parts)]
        executable.record.examples = {
            x._value: division.data for x, part in zip(self._inputs, batch.parts) if part.divided
        }
        self._masters = self._model.blocks(executable)
        self._state = self._model.state_tensors(executable)

    def emit_evaluation(self) -> None:
        _, sums, each = self._recipe.objective.emit(
            self.executable, self._masters, self._state, self.batch, self._inputs, None, Recomputation()
        )
        loss, _ = self._mean(summed(self._scalars(sums)))
        self._output([loss], each)

    def emit_step(self, recomputation: Recomputation) -> None:
        loss_scale = self._recipe.loss_scale
        scale: Any = 1.0 if loss_scale is None else float(loss_scale.init_scale)
        if self._model.prefix + SCALE in self.executable.declared:
            scale = self.executable.variable(self._model.prefix + SCALE)
        state, sums, each = self._recipe.objective.emit(
            self.executable, self._masters, self._state, self.batch, self._inputs, scale, recomputation
        )
        code = self.executable.finish_checks([*state, *optree.tree_leaves((sums, each))])

        model, executable = self._model, self.executable
        sent = [name for name in sums.gradients if name in model.offloaded]
        away = Gradients({x: (executable.off_chip(model.variables[x].name), sums.gradients.pop(x)) for x in sent})
        totals = self._reduced(sums, state, code)
        loss, count = self._mean(totals)
        factor = ops.where(count == 0, 0, 1 / (count * scale)) if sums.count is not None else 1 / (count * scale)
        pieces = [self._dense_piece(name, totals["gradient", name]) for name in sums.gradients]
        pieces += [self._row_piece(name, rows) for name, rows in each.rows.items()]

        coefficients, limit = self._recipe.coefficients.load(self.executable)
        update = Update(pieces, coefficients, factor)
        go = self._unharmed(totals.get("failed"))
        summary = [loss]
        if loss_scale is not None or limit is not None:
            norm = update.gradient_norm(self._pieces_of(away, for_the_last_time=False))
            summary.append(norm)
            if limit is not None:
                update.clip(norm, limit)
            if loss_scale is not None:
                finite = (norm < np.inf) & (abs(loss) < np.inf)
                summary.append(self._rescale(scale, finite, go))
                go = finite if go is None else finite & go

        updates = self.executable.variable(self._model.prefix + UPDATES)
        step = updates + 1
        update.begin(step, go)
        visitors = [piece for piece in pieces if is_offloaded(piece)]
        self._apply(update, [piece for piece in pieces if not is_offloaded(piece)])
        for piece in itertools.chain(visitors, self._pieces_of(away, for_the_last_time=True)):
            with fetched(piece, executable):
                self._apply(update, [piece])
        write_if(go, updates, step)
        self._write_state(state, totals, go)
        self._output(summary, each)

    def _apply(self, update: Update, pieces: list[Piece]) -> None:
        update.apply(pieces)
        share_chunks(pieces)
        self._clear_padding(pieces)

    def _pieces_of(self, away: Gradients, for_the_last_time: bool) -> Iterator[Piece]:
        def reduce(name: str, gradient: Tensor) -> Tensor:
            return self._summed({}, {name: gradient})["gradient", name]

        return itertools.starmap(self._dense_piece, away.one_by_one(reduce, for_the_last_time))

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
        wanted = self._scalars(sums)
        if code is not None:
            wanted["failed"] = self._everyone, ops.cast(code, np.float32)
        for path, new in zip(self._state_paths, state):
            if new.dtype.is_floating_point:
                with placed(ipu_holding(new)):
                    wanted[path] = self._everyone, widen(new)
        return self._summed(wanted, sums.gradients)

    def _summed(
        self, wanted: dict[Hashable, tuple[Holders, Tensor]], gradients: Mapping[str, Tensor]
    ) -> dict[Hashable, Tensor]:
        model, scattered = self._model, {}
        for name, gradient in gradients.items():
            holders, gradient = model.holders(name), self._without_padding(name, gradient)
            if model.is_divided(name) and not self._optimizer(name)._whole:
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
        return {slot: self._held(variable) for slot, variable in self._model.slots[name].items()}

    def _held(self, variable: Variable) -> Tensor:
        return off_chip(variable, popxl.float32) if variable.offloaded else self.executable.variable(variable.name)

    def _optimizer(self, name: str) -> Optimizer:
        return self._recipe.coefficients.optimizer_of(name)

    def _dense_piece(self, name: str, gradient: Tensor) -> Piece:
        model = self._model
        master = self._held(model.variables[name]) if name in model.offloaded else self._masters[name]
        with placed(ipu_holding(gradient)):
            slots = self._slots(name)
            if self._optimizer(name)._whole:
                layouts = {slot: held.layout for slot, held in model.slots[name].items()}
                return self._with_copies(WholePiece(name, gradient, master, slots, model.layouts[name], layouts))
            if model.is_divided(name):
                return ChunkPiece(name, gradient.reshape(-1), master, slots, model.holders(name))
            return self._with_copies(Piece(name, gradient, master, slots))

    def _row_piece(self, name: str, rows: Rows) -> Piece:
        model, holders, ipu = self._model, self._model.holders(name), ipu_holding(rows.values)
        layout = model.layouts[name]
        if name in model.remote:
            # Only the IPU that looked the rows up can reach the table.
            ipu = self.executable.table(model.variables[name].name).ipu or 0
        with placed(ipu):
            indices, values = on_ipu(ipu, rows.indices), widen(on_ipu(ipu, rows.values))
            if self._is_padded(name) and layout.axis == 0:
                real = layout.shape[0] - ops.replica_index(layout.grouping) * layout.block_shape[0]
                indices = ops.where(indices < real, indices, NO_ROW)
            elif self._is_padded(name):
                values = self._without_padding(name, values)
            rows = Rows(holders.all_gather(indices), holders.all_gather(values))
            if name in model.remote:
                piece = RemoteRowPiece(name, rows, model.variables[name], model.slots[name], self.executable.table)
                return self._with_copies(piece)
            slots = self._slots(name)
            if model.is_divided(name):
                length = next(len(held) for slot, held in slots.items() if slot != EMA)
                return ChunkRowPiece(name, rows, self._masters[name], slots, holders, length)
            return self._with_copies(RowPiece(name, rows, self._masters[name], slots))

    def _with_copies(self, piece: Piece) -> Piece:
        holders = self._model.holders(piece.name)
        piece.twins = self._everyone if isinstance(piece, WholePiece) else holders
        if self._model.layouts[piece.name].shards > 1:
            piece.copies, piece.is_whole = holders.size, isinstance(piece, WholePiece)
        return piece

    def _clear_padding(self, pieces: list[Piece]) -> None:
        """A user's rule may move a weight of 0 that has no gradient, or divide 0 by 0 there."""
        for piece in pieces:
            name, layout = piece.name, self._model.layouts[piece.name]
            is_spared = piece.is_whole or name in self._model.remote or (name in self._model.sparse and not layout.axis)
            if self._is_padded(name) and not self._optimizer(name)._keeps_zeros and not is_spared:
                with placed(piece.ipu):
                    ops.write_(piece.variable, self._without_padding(name, piece.variable))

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
        calm_steps = self.executable.variable(self._model.prefix + CALM_STEPS)
        new_scale, new_calm_steps = self._recipe.loss_scale._after(scale, calm_steps, finite)
        write_if(go, scale, new_scale)
        write_if(go, calm_steps, new_calm_steps)
        return new_scale

    def _write_state(self, state: list[Tensor], totals: Mapping[Hashable, Tensor], go: Tensor | None) -> None:
        agreed, replicas = {}, self.executable.replicas
        for path, new in zip(self._state_paths, state):
            with placed(ipu_holding(new)):
                if not new.dtype.is_floating_point:
                    agreed[path] = ops.all_reduce(new, "max")
                else:
                    agreed[path] = totals[path] / replicas if replicas > 1 else totals[path]
        if self._model.state is not None:
            self._model.state.write(self.executable, agreed, go)

    def _output(self, summary: list[Tensor], each: Each) -> None:
        self.executable.output(ops.concat([x.reshape(1) for x in summary]), "summary")
        leaves, self.aux_structure = trees.flatten(each.aux)
        for leaf in leaves:
            self.executable.output(leaf, "aux")
