"""`pag.Trainer`: a loss, an optimiser and their weights, as programs that stay on the device."""

from __future__ import annotations

import math
import os
from typing import Any, Callable, Sequence

import numpy as np
import optree

from pag_ipu import backend
from pag_ipu.core.origin import attributed, current_origin
from pag_ipu.ops.replicas import as_grouping
from pag_ipu.runtime.compile import Compiled
from pag_ipu.runtime.executable import Executable, check_replicas, check_seed
from pag_ipu.runtime.report import Report
from pag_ipu.train import checkpoint
from pag_ipu.train.batches import Batch, Division, Mean, check_like_first, read_batch
from pag_ipu.train.coefficients import Coefficients
from pag_ipu.train.model import Model
from pag_ipu.train.objective import Objective
from pag_ipu.train.optimizer import Optimizer
from pag_ipu.train.scaling import LossScale, as_loss_scale
from pag_ipu.train.step import CALM_STEPS, SCALE, UPDATES, Program, Recipe


def _checked_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, (int, np.integer)) or count < 1:
        raise ValueError(f"{name} must be a positive integer, not {count!r}")
    return int(count)


class Trainer:
    """Minimises the mean of `loss_fn(params, *batch)` over all replicas and micro-batches.

    Axis 0 of each batch array is ordered [step, accumulate, replica, example]. Numbers, and whatever is wrapped in
    `pag.whole`, are not divided. Lists of names take `fnmatch` patterns; a name is a leaf's path joined by dots.

    Args:
        loss_fn: gives a scalar or a `pag.Mean`; with `has_aux`, that and a tree of metrics.
        params: a tree of arrays, which is copied. Floats are kept in float32.
        optimizer: one of `pag.optim`.
        replicas: if given, even as 1, functions from `compile` take and give a leading replica axis.
        sharded: parameters to divide over the replicas, or a dict from names to `pag.Shard`.
        sparse: tables to update only in the rows that were looked up.
        remote: sparse tables to keep off the chip, with their optimiser state.
        frozen: parameters that are not trained. Integer ones never are.
        state: a tree of arrays that `loss_fn` itself moves on. It is then `loss_fn(params, state, *batch)`, and gives
            `(loss, new_state)` or `(loss, new_state, aux)`. Across replicas, floats are averaged and other values
            take their maximum.
        has_aux: return aux beside the loss, as if the batch had not been divided: arrays are joined on axis 0, float
            scalars and `pag.Mean`s are averaged, and integer scalars are summed.
        stack_aux: instead give every value of aux, on the leading axes [accumulate, replica].
        accumulate: the number of micro-batches in a step.
        data_group: divide the batch over this group's ranks, and give replicas of equal rank the same data.
        shard_optimizer: divide the optimiser state among the replicas that would each hold all of it.
        dtype: with float16, `loss_fn` sees its parameters and the batch's floats as float16.
        loss_scale: a `pag.optim.LossScale`, which is the default with float16, or a fixed number. With either, a step
            whose gradient is not finite is skipped.
        seed: with the number of the step, decides its random numbers.
        device: PopXL's name for it; by default "ipu_model". Hardware is "ipu_hw".
        debug_nans: raise `FloatingPointError`, and skip the step, naming the first op that gives a NaN.

    Attributes:
        step_count: the steps taken so far, skipped ones included.
        skipped_steps: how many of them overflowed.
        loss_scale: the scale for the next step.
        grad_norm: the last step's gradient norm before clipping; None without `max_grad_norm` or a loss scale.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        optimizer: Optimizer,
        *,
        replicas: int | None = None,
        sharded: Any = (),
        sparse: str | Sequence[str] = (),
        remote: str | Sequence[str] = (),
        frozen: str | Sequence[str] = (),
        state: Any = None,
        has_aux: bool = False,
        stack_aux: bool = False,
        accumulate: int = 1,
        data_group: Any = None,
        shard_optimizer: bool = False,
        dtype: Any = None,
        loss_scale: LossScale | float | None = None,
        seed: int = 0,
        device: Any = None,
        debug_nans: bool = False,
    ) -> None:
        with attributed(current_origin("Trainer")):
            if not callable(loss_fn):
                raise TypeError(f"loss_fn must be a function, not a {type(loss_fn).__name__}")
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"the optimiser must be made from pag.optim, as pag.optim.Adam() is; got {optimizer!r}")
            self._replicas = None if replicas is None else check_replicas(replicas)
            self._accumulate = _checked_count("accumulate", accumulate)
            self._data = as_grouping(data_group, self._replicas or 1)
            self._seed = check_seed(seed)
            model = self._model = Model(params, state, self._replicas or 1, dtype, sharded, sparse, remote, frozen)
            self._coefficients = Coefficients(optimizer, model.names, model.trained)
            scaling = as_loss_scale(loss_scale, bool(model.halves))
        for name, slots in self._coefficients.slots.items():
            model.add_slots(name, slots, shard_optimizer)
        model.add(UPDATES, np.int32(0))
        if scaling is not None and scaling._dynamic:
            model.add(SCALE, np.float32(scaling.init_scale))
            model.add(CALM_STEPS, np.int32(0))
        self._recipe = Recipe(model, Objective(loss_fn, model, has_aux, self._accumulate), self._coefficients, scaling)
        self._has_aux, self._stack_aux, self._device, self._debug_nans = has_aux, stack_aux, device, debug_nans
        self._programs: dict[tuple[Batch, int, bool], Program] = {}
        self._first_batch: Batch | None = None
        self.step_count = self.skipped_steps = 0
        self.loss_scale = 1.0 if scaling is None else float(scaling.init_scale)
        self.grad_norm: float | None = None

    def step(self, *batch: Any) -> Any:
        """Take one step, and return the loss from before it; with `has_aux`, `(loss, aux)`."""
        return self._train("Trainer.step", 1, batch, False)

    def steps(self, n: int, *batch: Any) -> Any:
        """Take `n` steps in one device loop, with the results of `n` calls of `step`. The losses are an array.

        If a check fails, the steps before that one are kept.
        """
        return self._train("Trainer.steps", _checked_count("the number of steps", n), batch, True)

    def evaluate(self, *batch: Any) -> Any:
        """What `step` would return, with dropout off and nothing changed."""
        program, arrays = self._prepare("Trainer.evaluate", 1, batch, False)
        summary, *aux = program.executable.run(arrays, self._seed, self.step_count)
        return self._result(program, summary.reshape(1, -1), aux, False)

    def compile(self, fn: Callable[..., Any], *, static_argnums: int | Sequence[int] = ()) -> Compiled:
        """`pag.compile` on the live weights, with dropout off. `fn` gets `params`, and `state`, as `loss_fn` does."""
        options = static_argnums, self._seed, self._device, self._debug_nans
        return Compiled(fn, self._replicas, self._model, *options, training=False)

    def report(self, *batch: Any) -> Report:
        """What a step on this batch would cost; with none, the latest step built. Nothing is compiled or run."""
        built = [program for (_, _, training), program in self._programs.items() if training]
        program = built[-1] if built and not batch else self._prepare("Trainer.step", 1, batch, True)[0]
        return Report(program.executable)

    @property
    def params(self) -> Any:
        """Whole copies of the weights. Assigning a tree replaces them, and keeps the optimiser state."""
        return self._model.get()

    @params.setter
    def params(self, params: Any) -> None:
        self._model.set(params)

    @property
    def state(self) -> Any:
        """A copy of the state that is not trained. It too can be assigned."""
        return self._model.get_state()

    @state.setter
    def state(self, state: Any) -> None:
        self._model.set_state(state)

    @property
    def lr(self) -> float:
        """The default learning rate for the next step. Assign a number or a schedule; nothing is compiled again."""
        lr = self._coefficients.settings.defaults["lr"]
        return lr(self.step_count) if callable(lr) else lr

    @lr.setter
    def lr(self, lr: float | Callable[[int], float]) -> None:
        self.configure(lr=lr)

    def configure(self, pattern: str | None = None, **settings: Any) -> None:
        """Change the optimiser's defaults, or the settings of one of its `per_parameter` keys, without compiling."""
        self._coefficients.change({pattern: settings})

    def save(self, path: str | os.PathLike[str], metadata: Any = None) -> None:
        """Write a checkpoint, all or nothing. `metadata` is the caller's own, up to 1 MB of what JSON can hold."""
        changes = self._coefficients.changes
        header = {
            "optimizer": type(self._coefficients.optimizer).__name__,
            "settings": [[key, {name: x for name, x in changes[key].items() if not callable(x)}] for key in changes],
            "step": self.step_count,
            "skipped_steps": self.skipped_steps,
            "seed": self._seed,
            "metadata": checkpoint.checked_metadata(metadata),
        }
        arrays = {name: self._model.read(name) for name in self._model.arrays}
        try:
            if backend.is_writer():
                checkpoint.write(path, header, arrays)
        finally:
            backend.wait_for_writer()

    def load(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> Any:
        """Resume from a checkpoint, made on any number of replicas, and return its metadata.

        With `weights_only`, take only `params` and `state`. If the file is refused, the trainer is unchanged.
        """
        header, arrays = checkpoint.read(path)
        kinds = ("params/", "state/") if weights_only else ("",)
        # A run may go on in another precision, so the loss scale is taken only if both sides have one.
        ignored = () if SCALE in arrays and SCALE in self._model.arrays else (SCALE, CALM_STEPS)
        arrays = {name: x for name, x in arrays.items() if name.startswith(kinds) and name not in ignored}
        layouts = {name: x for name, x in self._model.arrays.items() if name.startswith(kinds) and name not in ignored}
        optimizer = type(self._coefficients.optimizer).__name__
        if not weights_only and header["optimizer"] != optimizer:
            raise ValueError(
                f"{path} has the state of {header['optimizer']}, but this trainer uses {optimizer}; "
                "to take the weights alone, pass weights_only=True"
            )
        checkpoint.check_fit(path, arrays, layouts)
        changes = {} if weights_only else dict(header["settings"])
        try:
            self._coefficients.checked(changes)
        except ValueError as error:
            raise ValueError(f"{path} has optimiser settings that do not fit this trainer: {error}") from None

        self._model.write(arrays)
        if not weights_only:
            self._coefficients.restore(changes)
            self.step_count, self.skipped_steps, self._seed = header["step"], header["skipped_steps"], header["seed"]
            self.loss_scale, self.grad_norm = float(arrays.get(SCALE, self.loss_scale)), None
        return header["metadata"]

    def close(self) -> None:
        """Free the device and the compiled programs. The weights are kept, and another step compiles again."""
        self._model.weights.detach()
        self._programs.clear()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _prepare(
        self, caller: str, steps: int, args: Sequence[Any], training: bool
    ) -> tuple[Program, list[np.ndarray]]:
        """The program for this batch, built but perhaps not yet compiled, and the batch as its streams take it."""
        batch, arrays = read_batch(caller, args)
        program = self._programs.get((batch, steps, training))
        if program is None:
            program = self._programs[batch, steps, training] = self._build(caller, batch, steps, training)
        deal = program.division.deal
        return program, [deal(array, part.divided) for array, part in zip(arrays, batch.parts)]

    def _build(self, caller: str, batch: Batch, steps: int, training: bool) -> Program:
        origin = current_origin(caller)
        with attributed(origin):
            if training and self._first_batch is not None:
                check_like_first(batch, self._first_batch)
            executable = Executable(self._replicas or 1, self._model.weights, self._device, steps)
            with executable.building(self._debug_nans, training), attributed(origin):
                program = Program(self._recipe, executable, batch, Division(steps, self._accumulate, self._data))
                if training:
                    program.emit_step()
                else:
                    program.emit_evaluation()
        return program

    def _train(self, caller: str, steps: int, args: Sequence[Any], several: bool) -> Any:
        program, arrays = self._prepare(caller, steps, args, True)
        executable = program.executable
        arrays.append(self._coefficients.host_array(executable, self.step_count))
        (summary, *aux), codes = executable.run_unchecked(arrays, self._seed, self.step_count)
        summary = summary.reshape(steps, executable.replicas, -1)[:, 0]
        taken = steps if codes is None else int(codes.any(axis=1).argmax())
        self.step_count += taken
        if taken and summary.shape[1] > 1:
            self._note(summary[:taken].tolist())
        if codes is not None:
            error = executable.fault(codes[taken])
            raise type(error)(f"{error}, after {taken} of the {steps} steps were taken") if several else error
        self._first_batch = self._first_batch or program.batch
        return self._result(program, summary, aux, several)

    def _note(self, summaries: list[list[float]]) -> None:
        self.grad_norm = summaries[-1][1]
        if self._recipe.loss_scale is not None:
            self.loss_scale = summaries[-1][2]
            self.skipped_steps += sum(not math.isfinite(summary[1]) for summary in summaries)

    def _result(self, program: Program, summary: np.ndarray, aux: list[np.ndarray], several: bool) -> Any:
        loss = summary[:, 0].copy() if several else summary[0, 0]
        if not self._has_aux:
            return loss
        division = program.division
        stacked = [division.stacked(leaf) for leaf in aux]
        if self._stack_aux:
            return loss, program.aux_structure.unflatten(stacked if several else [leaf[0] for leaf in stacked])
        tree = program.aux_structure.unflatten(stacked)
        return loss, optree.tree_map(lambda x: division.combined(x, several), tree, is_leaf=lambda x: type(x) is Mean)
