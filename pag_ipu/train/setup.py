"""What a trainer keeps in its store, as its options or a plan lay that out, and how its programs are built on it."""

from __future__ import annotations

import copy
import functools
from typing import Any, Mapping, NamedTuple

import numpy as np

from pag_ipu.core.origin import BACKWARD, FORWARD
from pag_ipu.core.variable import Cuts, Variable
from pag_ipu.ops.replicas import as_grouping
from pag_ipu.passes.partition import Partition
from pag_ipu.passes.remat_planner import within_budget
from pag_ipu.passes.settings import PassSettings
from pag_ipu.planner.divisions import divisions_by_stage, may_divide_by_stage
from pag_ipu.planner.offloading import phased_if_quicker
from pag_ipu.planner.plan import Plan
from pag_ipu.planner.subject import Weight
from pag_ipu.runtime.builder import BuildOptions
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.layouts import Layout
from pag_ipu.runtime.liveness import Outline
from pag_ipu.runtime.store import Counters, Programs, Store
from pag_ipu.train.batches import BatchType, Division
from pag_ipu.train.coefficients import Coefficients
from pag_ipu.train.gradients import trace_gradients
from pag_ipu.train.model import Model, Parameter, stored_as_half
from pag_ipu.train.objective import Loss
from pag_ipu.train.precision import Precision, is_half
from pag_ipu.train.scaling import as_loss_scale
from pag_ipu.train.slots import Averages, add_slots
from pag_ipu.train.step import CALM_STEPS, SCALE, UPDATES, StepRecipe, trace_step

# The options that a plan decides.
PLANNED = ("replicas", "accumulate", "pipeline", "shard_optimizer", "offload_optimizer", "offload")
STEP, GRADIENTS = "Trainer.step", "Trainer.gradients"


class Built(NamedTuple):
    executable: Executable
    batch: BatchType
    division: Division


class Setup:
    """`options` are a trainer's. In place of `params`, another `Setup` lends its weights and its plan.

    Attributes:
        store, model, coefficients, programs, counters: these stay the same objects under any plan.
        data: the grouping over whose ranks a batch is divided.
        counts: the places where the loss divides by a count of the batch, once the planner has looked.
    """

    store: Store
    model: Model
    recipe: StepRecipe

    def __init__(self, options: dict[str, Any], params: Any, state: Any, seed: int) -> None:
        self.options, self.precision = options, options["precision"] or Precision()
        self.plan: Plan | None = None
        self._halved: set[str] = set()
        self.counts: set[Any] = set()
        self._keeps_whole = False
        if isinstance(params, Setup):
            self.store, self.model, self.plan = params.store, params.model.shared(), params.plan
            self.counters, self._halved = Counters(seed), params._halved
        else:
            self.store = Store(options["replicas"] or 1, seed)
            self.counters = self.store.counters
            if is_half(self.precision.weights):
                self._halved, options["dtype"] = stored_as_half(
                    params, *map(options.get, ("dtype", "sparse", "remote"))
                )
            self.model = self._new_model(params, state, {})
        self._choose()
        shapes = {x.name: x.layout.shape for x in self.model.trained}
        self.coefficients = Coefficients(options["optimizer"], self.model.names, shapes)
        self._add_state()
        rounds, scales = options["stochastic_rounding"] or self.precision._rounds, self.recipe.loss_scale is not None
        built_with = BuildOptions(options["device"], options["debug_nans"], seed if rounds else None, scales)
        self.programs: Programs[Built] = Programs(
            self.store, built_with._replace(half_partials=is_half(self.precision.partials))
        )

    def _option(self, name: str) -> Any:
        return getattr(self.plan, name) if self.plan is not None and name in PLANNED else self.options[name]

    def _new_model(self, params: Any, state: Any, divisions: Mapping[str, Cuts]) -> Model:
        sharded, remote, offload = map(self._option, ("sharded", "remote", "offload"))
        return Model(self.store, params, state, sharded, remote, offload or (), self._halved, divisions)

    def _choose(self) -> None:
        self.data = as_grouping(self.options["data_group"], self.store.replicas)
        self.model.choose(*map(self.options.get, ("dtype", "sparse", "frozen", "trainable")))

    def _add_state(self) -> None:
        option, store, model = self._option, self.store, self.model
        for name in [name for name, x in model.parameters.items() if x.variable.division and not self._is_divisible(x)]:
            raise ValueError(f"{name!r} is held in pieces, so it cannot be sparse, or have a rule that needs all of it")
        in_chunks = not option("pipeline") and (self.plan is not None or (option("accumulate") or 1) > 1)
        moves = bool(option("shard_optimizer")), bool(option("offload_optimizer"))
        add_slots(store, model, self.coefficients, *moves, self.precision, in_chunks)
        scaling = as_loss_scale(option("loss_scale"), model.has_halves)
        scalars: dict[str, np.generic] = {UPDATES: np.int32(0)}
        if scaling is not None and scaling._dynamic:
            scalars.update({SCALE: np.float32(scaling.init_scale), CALM_STEPS: np.int32(0)})
        for path, first in scalars.items():
            store.add(Variable(model.prefix + path, Layout((), first.dtype), first.dtype), np.array(first))
        self.averages = Averages(store, model, UPDATES)
        self.recipe = StepRecipe(self._loss(), self.coefficients, scaling)

    def _loss(self) -> Loss:
        """How a step runs the function. It also tells the model what to do to the forward pass."""
        option, model, plan = self._option, self.model, self.plan
        accumulate, pipeline = option("accumulate") or 1, bool(option("pipeline"))
        is_divided = any(x.division for x in model.variables.values())
        may_phase = accumulate > 1 and not pipeline and any(x.offloaded for x in model.variables.values())
        if plan is not None:
            model.partition = plan.partition._replace(sharing=plan.sharing._replace(places=self.counts))
        else:
            model.partition = Partition(replays=is_divided, joins=may_phase) if is_divided or may_phase else None
        half_sums, is_phased = is_half(self.precision.sums), plan is not None and plan.phased
        return Loss(option("loss_fn"), model, option("has_aux"), accumulate, pipeline, half_sums, is_phased)

    def _is_divisible(self, parameter: Parameter) -> bool:
        rule = self.coefficients.optimizer_of(parameter.name) if parameter.is_trained else None
        # A rule that takes norms, or that is the user's, may need the whole.
        is_elementwise = rule is None or (rule._keeps_zeros and not rule._whole and not rule._layerwise)
        return (
            is_elementwise
            and not parameter.is_sparse
            and parameter.layout.shards == 1
            and 0 not in parameter.layout.shape
        )

    @property
    def weights(self) -> dict[str, Weight]:
        """As the planner sees them."""
        weights = {}
        for name, x in self.model.parameters.items():
            computed = np.dtype(x.dtype.as_numpy()).itemsize * (x.variable.table is None)
            stored = np.dtype(x.variable.dtype).itemsize if x.is_trained and computed else computed
            summed = (computed if is_half(self.precision.sums) else 4) * (x.is_trained and not x.is_sparse)
            state = sum(np.dtype(slot.dtype).itemsize for slot in x.slots.values() if slot.table is None)
            may_leave = not x.is_sparse and 0 not in x.layout.shape
            weights[name] = Weight(x.variable, computed, stored, summed, state, self._is_divisible(x), may_leave)
        return weights

    def twin(self, plan: Plan) -> Setup:
        """The same under a plan, from shapes alone."""
        twin, specs = copy.copy(self), self.model.specs
        twin.plan, twin.store = plan, Store(plan.replicas)
        twin.model = twin._new_model(specs["params"], specs["state"], plan.divisions)
        twin.programs = Programs(twin.store, self.programs.options)
        twin._choose()
        twin._add_state()
        return twin

    def follow(self, plan: Plan | None) -> None:
        """Go on under this plan, with the values that there are."""
        before, self.plan = self.plan, plan
        if plan is not None and before is not None and (plan is before or plan.lays_out_as(before)):
            self.recipe = self.recipe if plan is before else self.recipe._replace(loss=self._loss())
        elif plan is not before:
            self._rearrange(plan.divisions if plan else {})

    def _rearrange(self, divisions: Mapping[str, Cuts]) -> None:
        specs = self.model.specs
        with self.store.rearranged(self._option("replicas") or 1):
            vars(self.model).update(vars(self._new_model(specs["params"], specs["state"], divisions)))
            self._choose()
            self._add_state()

    def rejoin(self) -> bool:
        """Make whole for good the weights that were divided only for the user's stages, and say if there were any."""
        if self.plan is not None or not any(x.division for x in self.model.variables.values()):
            return False
        self._keeps_whole = True
        self._rearrange({})
        return True

    def division(self, steps: int = 1) -> Division:
        return Division(steps, self.recipe.loss.accumulate, self.data)

    def settings(self, training: bool) -> PassSettings:
        scaling = self.recipe.loss_scale
        # While the loss scale can still fall, a NaN in the backward pass is an ordinary overflow.
        is_last_scale = not training or scaling is None or self.counters.loss_scale <= np.float32(scaling._floor)
        return PassSettings((FORWARD, BACKWARD)[: 1 + is_last_scale] if self.programs.options.debug_nans else ())

    def key(self, caller: str, steps: int, batch: BatchType, training: bool) -> Any:
        """Equal for calls that one program serves."""
        form, nan_phases = self.coefficients.form if training else None, self.settings(training).nan_phases
        return batch, steps, self.recipe.loss.accumulate, form, nan_phases, caller == GRADIENTS

    def emitter(self, caller: str, steps: int, batch: BatchType) -> Any:
        if caller == GRADIENTS:
            return functools.partial(trace_gradients, self.recipe.loss, caller, batch, self.division(steps))
        return functools.partial(trace_step, self.recipe, caller, batch, self.division(steps))

    def build(self, caller: str, steps: int, batch: BatchType, training: bool) -> Built:
        try:
            builder = self.programs.trace(self.emitter(caller, steps, batch), training, steps)
        except ValueError:
            # A function that is traced apart has the limits of a body.
            if not self.rejoin():
                raise
            return self.build(caller, steps, batch, training)
        plan, model, settings = self.plan, self.model, self.settings(training)
        may_divide = plan is None and not (model.is_shared or self._keeps_whole) and may_divide_by_stage(builder)
        if may_divide and (divisions := divisions_by_stage(builder.program, self.weights)):
            self._rearrange(divisions)
            return self.build(caller, steps, batch, training)
        budget = self.options["memory_budget"] if plan is None else None if plan.segments else plan.memory_budget
        settings = plan.settings(settings) if plan else settings

        def counted(settings: PassSettings) -> tuple[Executable, dict[int, int]]:
            executable = Executable(builder, settings)
            return executable, Outline(executable.emitted).peaks

        def plain() -> Executable:
            if budget is None or not training:
                return Executable(builder, settings)
            return within_budget(budget, settings, counted, self.recipe.loss.pipeline)

        may_phase = model.partition is not None and model.partition.joins
        executable = phased_if_quicker(builder, settings, budget, plain) if may_phase else plain()
        return Built(executable, batch, self.division(steps))
