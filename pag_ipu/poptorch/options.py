"""`poptorch.Options`. The camelCase names are chainable setters, and values are read from snake_case attributes."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
import sys
from typing import Any, Mapping, Sequence

import torch

from pag_ipu import backend
from pag_ipu.poptorch import enums
from pag_ipu.poptorch.enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType
from pag_ipu.poptorch.errors import ConfigFileError, Error
from pag_ipu.poptorch.option_groups import Group, count, no_effect, setter
from pag_ipu.poptorch.strategies import PipelinedExecution
from pag_ipu.runtime.report.chips import chip_named

_MOST_REPLICAS = 1024


def wants_ipu_model() -> bool:
    """As PopTorch's environment variables ask for."""
    return any(os.environ.get(f"POPTORCH_{size}IPU_MODEL", "0") not in ("", "0") for size in ("", "SMALL_"))


class _Popart(Group):
    """PopART's own options. `popart_options` has what becomes of each when a model is wrapped."""

    options: dict[str, Any]
    setPatterns = no_effect("patterns", level=2)

    def setEngineOptions(self, engine_options: dict[str, str]) -> _Popart:
        return self.set("engineOptions", engine_options)

    def set(self, key: str, value: Any) -> _Popart:  # type: ignore[override]
        self.options = {**self.options, key: value}
        return self


class _Training(Group):
    gradient_accumulation: int
    accumulationAndReplicationReductionType = setter("accumulation_and_replication_reduction_type", lambda x: _sum(x))
    gradientAccumulation = setter("gradient_accumulation", count)
    setMeanAccumulationAndReplicationReductionStrategy = setter(
        "meanAccumulationAndReplicationReductionStrategy", MeanReductionStrategy
    )
    setAutomaticLossScaling = setter("automatic_loss_scaling", bool)
    setConvolutionDithering = no_effect("enabled")


def _sum(value: Any) -> ReductionType:
    if value not in (ReductionType.Sum, ReductionType.Mean):
        raise ValueError(f"the reduction must be ReductionType.Sum or ReductionType.Mean, not {value!r}")
    return ReductionType(value)


def _float_type(dtype: Any) -> Any:
    if dtype not in (torch.float32, torch.float16):
        raise ValueError(f"parameter to setPartialsType should be either torch.float or torch.half, not {dtype!r}")
    return dtype


def _proportions(given: Mapping[str, float]) -> dict[int, float]:
    for name, share in given.items():
        if not re.fullmatch(r"IPU\d+", str(name)) or not 0 < share <= 1:
            raise ValueError(f'memory proportions are given as {{"IPU0": 0.5}}, above 0 and up to 1; got {given!r}')
    return {int(name[3:]): float(share) for name, share in given.items()}


class _Precision(Group):
    _popart: _Popart
    partials_type = torch.float32
    enableFloatingPointExceptions = setter("floating_point_exceptions", bool)
    setPartialsType = setter("partials_type", _float_type)
    # Running statistics are always float32, which is the more accurate choice.
    runningStatisticsAlwaysFloat = no_effect("value")
    halfFloatCasting = no_effect("half_float_casting")

    def enableStochasticRounding(self, enabled: bool = True) -> _Precision:
        self._popart.set("enableStochasticRounding", enabled)
        return self


class _Jit(Group):
    def traceModel(self, trace_model: bool) -> _Jit:
        if trace_model:
            raise ValueError("options.Jit.traceModel(True) is no longer supported, in PopTorch or here")
        return self


class _Distributed(Group):
    # Here too, since a saved model's options may lack them.
    processId, numProcesses, is_disabled = 0, 1, False

    def __init__(self) -> None:
        super().__init__(processId=0, numProcesses=1, is_disabled=False)
        if backend.knows_instances():
            self.configureProcessId(backend.process_index(), backend.count_processes())

    def configureProcessId(self, process_id: int, num_processes: int) -> _Distributed:
        """This process has that share of the data, and `replicationFactor` replicas of its own."""
        if not 0 <= process_id < count(num_processes):
            raise Error(f"process {process_id} is not one of {num_processes}")
        self.processId, self.numProcesses = process_id, num_processes
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> _Distributed:
        if var_num_processes not in os.environ:
            return self
        return self.configureProcessId(int(os.environ.get(var_process_id, 0)), int(os.environ[var_num_processes]))

    def disable(self) -> _Distributed:
        """The model and the loader are this process's alone."""
        self.is_disabled = True
        return self.configureProcessId(0, 1)


class TensorLocationSettings(Group):
    """Where one kind of tensor is kept. What is not set is as the execution strategy has it."""

    on_chip: bool | None
    least_off_chip: int
    sharded: bool
    useIOTilesToLoad = useIOTilesToStore = no_effect(use=True)
    minElementsForReplicatedTensorSharding = no_effect("min_elements")

    def __init__(self) -> None:
        super().__init__(on_chip=None, least_off_chip=2, sharded=False)

    def minElementsForOffChip(self, min_elements: int = 2) -> TensorLocationSettings:
        self.least_off_chip = min_elements
        return self

    def useOnChipStorage(self, use: bool | None = True) -> TensorLocationSettings:
        self.on_chip = use
        return self

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        self.sharded = use
        return self


class _TensorLocations(Group):
    setWeightLocation, setOptimizerLocation = setter("weights", copy.deepcopy), setter("optimizer", copy.deepcopy)
    setActivationLocation = setAccumulatorLocation = no_effect("location")
    numIOTiles = no_effect("num_tiles")


class Options(Group):
    Training: _Training
    Distributed: _Distributed
    _Popart: _Popart
    anchored_tensors: dict[str, tuple[str, OutputMode | None, int]]
    replication_factor: int
    output_mode: int
    # Here, and not in `__init__`, since a saved model's options may lack it.
    shows_progress = True
    available_memory_proportion: Mapping[int, float] = {}
    planned_for: tuple[int, str] | None = None

    def __init__(self) -> None:
        popart = _Popart(options={})
        training = _Training(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
        )
        super().__init__(
            Training=training,
            Precision=_Precision(floating_point_exceptions=False, _popart=popart),
            Distributed=_Distributed(),
            Jit=_Jit(),
            TensorLocations=_TensorLocations(weights=TensorLocationSettings(), optimizer=TensorLocationSettings()),
            _Popart=popart,
            _popart=popart,
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=int(OutputMode.Default),
            output_return_period=1,
            use_model=wants_ipu_model(),
            offline=False,
            execution_strategy=PipelinedExecution(),
            anchored_tensors={},
            names_modules=True,
        )
        self.from_json(os.environ.get("POPTORCH_DEFAULT_OPTIONS", "{}"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "replication_factor" and count(value) > _MOST_REPLICAS:
            raise Error(f"the replication factor is {value}, but the largest IPU system has {_MOST_REPLICAS} IPUs")
        super().__setattr__(name, value)

    deviceIterations = setter("device_iterations", count)
    replicationFactor = setter("replication_factor", count)
    broadcastBuffers = setter("broadcast_buffers", bool)
    useIpuModel = setter("use_model", bool)
    setExecutionStrategy = setter("execution_strategy", lambda strategy: strategy)

    autoRoundNumIPUs, useIpuId = no_effect(auto_round_num_ipus=True), no_effect("ipu_id")
    connectionType, syncPattern = no_effect("connection_type"), no_effect("sync_pattern")
    setAvailableMemoryProportion = setter("available_memory_proportion", _proportions)
    enableExecutableCaching, enableStableNorm = no_effect("path"), no_effect("enabled")
    logCycleCount, enableProfiling = no_effect("log_cycle_count"), no_effect("profile_dir")
    logDir, maxRepeatLogs, modelName = no_effect("log_dir"), no_effect("max_lines"), no_effect("name")
    relaxOptimizerAttributesChecks = no_effect(relax=True)
    sourceLocationExcludes = no_effect("excludes")

    def planFor(self, ipus: int, chip: str = "bow") -> Options:
        """Find the quickest way to run each replica on at most so many IPUs. The wrapped model's `plan` shows it."""
        try:
            chip_named(chip)
        except ValueError as error:
            raise Error(f"planFor: {error}") from None
        self.planned_for = count(ipus), chip
        return self

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        self.shows_progress = bool(show)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Options:
        """No effect here."""
        return self

    def disableModuleNamescope(self) -> Options:
        self.names_modules = False
        return self

    def enableSyntheticData(self, enabled: bool = True) -> Options:
        """For timing: no input is sent, and the model sees random floats and zero integers."""
        self._Popart.set("syntheticDataMode", 2 * enabled)
        return self

    def updatableNamedBuffers(self, buffers: Sequence[str] = ()) -> Options:
        """The buffers that `copyNamedBuffersToDevice` copies."""
        self._Popart.set("updatableNamedBuffers", list(buffers))
        return self

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Options:
        """Give each group of that many replicas the same input."""
        if input_group_type == CommGroupType.NoGrouping:
            input_group_size, input_group_type = 1, CommGroupType.Consecutive
        if input_group_type not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise ValueError(f"input_group_type must be Consecutive or Orthogonal, not {input_group_type!r}")
        self.input_group_size, self.input_cgt = count(input_group_size), input_group_type
        return self

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        if output_mode == OutputMode.EveryN:
            self.output_return_period = count(output_return_period)
        self.output_mode = int(OutputMode(output_mode))
        return self

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        """The device is first taken at the first call, and until then the optimiser has no state."""
        self.offline = True
        return self

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def randomSeed(self, random_seed: int) -> Options:
        """The seed of the device, and of torch's generator on the host too."""
        self.random_seed = random_seed
        torch.manual_seed(random_seed)
        return self

    def anchorTensor(
        self,
        short_name: str = "",
        long_name: str = "",
        output_mode: OutputMode | None = None,
        output_return_period: int | None = 1,
    ) -> Options:
        """Have each call fetch the tensor `long_name`, one of `getTensorNames()`, for `getAnchoredTensor`."""
        period = count(output_return_period) if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors = {**self.anchored_tensors, short_name: (long_name, output_mode, period)}
        return self

    def from_json(self, string: str) -> Options:
        """Each key is a setter, such as "Training.gradientAccumulation", and its value is the argument or a list."""
        for path, value in json.loads(string).items():
            kind, _, member = value.partition(".") if isinstance(value, str) else ("", "", "")
            arguments = value if isinstance(value, list) else [getattr(getattr(enums, kind, None), member, value)]
            functools.reduce(getattr, path.split("."), self)(*arguments)  # type: ignore[operator]
        return self

    def loadFromFile(self, filepath: str) -> Options:
        """Run each line of the file, such as `deviceIterations(4)`, as Python after `options.`"""
        with open(filepath, encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
        for number, line in enumerate(lines, 1):
            try:
                if line and not line.startswith("#"):
                    exec(f"options.{line}", {"poptorch": sys.modules[__package__], "options": self})
            except SyntaxError as error:
                where = f"line {number} of {os.path.basename(filepath)}"
                raise ConfigFileError(f"SyntaxError at {where}: {error.msg}\n> options.{line}") from None
        return self

    def toDict(self) -> dict[str, Any]:
        """The values that have an effect here, by name."""
        return {**self._Popart.options, **self._values(), **self.Training._values()}

    def clone(self) -> Options:
        return copy.deepcopy(self)
