"""`poptorch.Options`. The camelCase names are chainable setters, and values are read from snake_case attributes."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch

from pag_ipu.poptorch.blocks import ShardedExecution
from pag_ipu.poptorch.enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType
from pag_ipu.poptorch.errors import Error


def _no_effect(self: Any, *args: Any, **kwargs: Any) -> Any:
    """It only tunes hardware or logging, and has no effect here."""
    return self


def _off_only(what: str) -> Callable[..., Any]:
    def setter(self: Any, enabled: bool = True) -> Any:
        if enabled:
            raise Error(f"{what} would change the results, and is not supported")
        return self

    return setter


def _setter(name: str, convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def setter(self: Any, value: Any = True, **by_keyword: Any) -> Any:
        setattr(self, name, convert(*by_keyword.values() or [value]))
        return self

    return setter


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise Error(f"the option must be a positive integer, not {value!r}")
    return value


class _Group:
    """Options that exist from the start, and that cannot change once a model or a loader has them."""

    _frozen = False

    def __init__(self, **defaults: Any) -> None:
        vars(self).update(defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen:
            raise AttributeError(f"Can't modify frozen Options: {name} is in use; change a clone() instead")
        if name not in vars(self) and name != "random_seed":
            raise AttributeError(f"there is no option {name!r}")
        vars(self)[name] = value

    def exists(self, name: str) -> bool:
        return name in vars(self)

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, _Group):
                part._freeze(frozen)


def _reduction(value: Any) -> ReductionType:
    if value not in (ReductionType.Sum, ReductionType.Mean):
        raise ValueError(f"the reduction must be ReductionType.Sum or ReductionType.Mean, not {value!r}")
    return ReductionType(value)


class _Training(_Group):
    gradientAccumulation = _setter("gradient_accumulation", _count)
    accumulationAndReplicationReductionType = _setter("accumulation_and_replication_reduction_type", _reduction)
    setMeanAccumulationAndReplicationReductionStrategy = _setter(
        "meanAccumulationAndReplicationReductionStrategy", MeanReductionStrategy
    )
    setAutomaticLossScaling = _setter("automatic_loss_scaling", bool)
    setConvolutionDithering = _no_effect


class _Precision(_Group):
    enableStochasticRounding = _off_only("stochastic rounding")
    enableFloatingPointExceptions = _setter("floating_point_exceptions", bool)
    # Partial sums and running statistics are always float32, which is the more accurate choice.
    setPartialsType = runningStatisticsAlwaysFloat = halfFloatCasting = _no_effect


class _Distributed(_Group):
    disable = setEnvVarNames = _no_effect

    def configureProcessId(self, process_id: int, num_processes: int) -> _Distributed:
        if num_processes != 1:
            raise Error("PopDist is not supported; start the script with `pag-ipu run --processes N` instead")
        return self


class _TensorLocations(_Group):
    numIOTiles = setActivationLocation = setWeightLocation = setOptimizerLocation = setAccumulatorLocation = _no_effect


class _Popart(_Group):
    setEngineOptions = setPatterns = _no_effect

    def set(self, key: str, value: Any) -> _Popart:
        if key in ("enableStochasticRounding", "syntheticDataMode") and value:
            raise Error(f"the PopART option {key} would change the results, and is not supported")
        return self


class TensorLocationSettings:
    """It only tunes hardware, and has no effect here."""

    minElementsForOffChip = minElementsForReplicatedTensorSharding = useOnChipStorage = _no_effect
    useReplicatedTensorSharding = useIOTilesToLoad = useIOTilesToStore = _no_effect


class Options(_Group):
    def __init__(self) -> None:
        training = _Training(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
        )
        super().__init__(
            Training=training,
            Precision=_Precision(floating_point_exceptions=False),
            Distributed=_Distributed(processId=0, numProcesses=1),
            TensorLocations=_TensorLocations(),
            _Popart=_Popart(),
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=int(OutputMode.Default),
            output_return_period=1,
            use_model=False,
            offline=False,
            execution_strategy=ShardedExecution(),
        )

    deviceIterations = _setter("device_iterations", _count)
    replicationFactor = _setter("replication_factor", _count)
    broadcastBuffers = _setter("broadcast_buffers", bool)
    useIpuModel = _setter("use_model", bool)
    setExecutionStrategy = _setter("execution_strategy", lambda strategy: strategy)
    enableSyntheticData = _off_only("synthetic data")

    autoRoundNumIPUs = setAvailableMemoryProportion = enableExecutableCaching = connectionType = syncPattern = (
        _no_effect
    )
    useIpuId = enableStableNorm = logCycleCount = enableProfiling = logDir = _no_effect
    maxRepeatLogs = modelName = showCompilationProgressBar = sourceLocationExcludes = _no_effect
    appendToLocationExcludes = relaxOptimizerAttributesChecks = disableModuleNamescope = _no_effect
    updatableNamedBuffers = _no_effect

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Options:
        """Give each group of that many replicas the same input."""
        if input_group_type not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise ValueError(f"input_group_type must be Consecutive or Orthogonal, not {input_group_type!r}")
        self.input_group_size, self.input_cgt = _count(input_group_size), input_group_type
        return self

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        if output_mode == OutputMode.EveryN:
            self.output_return_period = _count(output_return_period)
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

    def anchorTensor(self, *args: Any, **kwargs: Any) -> Options:
        raise Error("anchorTensor names PopART's tensors, and is not supported; for gradients, use pag.from_torch")

    def clone(self) -> Options:
        twin = copy.deepcopy(self)
        twin._freeze(False)
        return twin
