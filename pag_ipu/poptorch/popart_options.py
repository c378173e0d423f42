"""What becomes of each option that `Options._Popart.set` can be given: it takes effect, only tunes, or is refused."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu.poptorch.enums import MeanReductionStrategy, ReductionType
from pag_ipu.poptorch.errors import Error

# The wrapper reads these from `_Popart.options`.
_READ = """autoRecomputation enableOutlining enablePipelining enableStochasticRounding groupNormStridedChannelGrouping
    partialsTypeMatMuls syntheticDataMode updatableNamedBuffers"""
# Each has a setter of PopTorch's own.
_SETTERS: dict[str, Callable[[Any, Any], Any]] = {
    "accumulationAndReplicationReductionType": lambda o, x: o.Training.accumulationAndReplicationReductionType(
        ReductionType(x)
    ),
    "accumulationFactor": lambda o, x: o.Training.gradientAccumulation(x),
    "automaticLossScalingSettings.enabled": lambda o, x: o.Training.setAutomaticLossScaling(x),
    "enableFloatingPointChecks": lambda o, x: o.Precision.enableFloatingPointExceptions(x),
    "meanAccumulationAndReplicationReductionStrategy": lambda o, x: (
        o.Training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy(x))
    ),
}
# They steer PopART's scheduler, its streams, its logs or Poplar's planners, or trade accuracy that is kept here.
_TUNING = """aliasZeroCopy cachePath compilationProgressTotal compileEngine constantWeights convolutionOptions
    customCodeletCompileFlags customCodelets decomposeGradSum defaultBufferingDepth defaultPrefetchBufferingDepth
    delayVarUpdates disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams dotChecks dotOpNames
    enableEngineCaching enableExplicitIR enableExplicitMainLoops enableFullyConnectedPass enableGradientAccumulation
    enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState enableMergeExchange enableNonStableSoftmax
    enableOutliningCopyCostPruning enablePrefetchDatastreams enableReplicatedGraphs enableSerializedMatmuls
    enableStableNorm enableSupportedDataTypeCasting engineOptions ensureFp32LossScaleTensor explicitRecomputation
    exportPoplarComputationGraph exportPoplarVertexGraph finalDotOp firstDotOp gclOptions groupHostSync
    hardwareInstrumentations instrumentWithHardwareCycleCounter kahnTieBreaker logDir looseThresholdAtPeak lstmOptions
    matmulOptions mergeVarUpdate mergeVarUpdateMemThreshold numIOTiles opxAliasChecking opxModifyChecking
    outlineSequenceBreakCost outlineThreshold rearrangeAnchorsOnHost rearrangeStreamsOnHost
    reportOptions saveInitializersToFile scheduleNonWeightUpdateGradientConsumersEarly separateCallOpPdfs
    serializedPoprithmsShiftGraphsDir strictOpVersions subgraphCopyingStrategy swapLimitScheduler timeLimitScheduler
    transitiveClosureOptimizationThreshold useHostCopyOps virtualGraphMode accumulateOuterFragmentSettings
    autodiffSettings automaticLossScalingSettings batchSerializationSettings executionPhaseSettings
    replicatedCollectivesSettings"""
# Which of a key's values cannot be had, and what to do.
_REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "batchSerializationSettings.factor": (lambda x: x > 1, "use gradientAccumulation and a smaller micro-batch"),
    "executionPhaseSettings.phases": (lambda x: x > 1, "use SerialPhasedExecution"),
    "virtualGraphMode": (lambda x: x > 1, "place the layers with poptorch.BeginBlock"),
    "engineOptions": (
        lambda x: any(key.startswith(("prng.", "debug.nanOverflowMode", "debug.floatPointOp")) for key in x),
        "set rounding and floating-point checks through Options.Precision",
    ),
}


def apply(options: Any) -> None:
    """Give options that are not yet frozen the meaning of their `_Popart` entries."""
    for key, value in options._Popart.options.items():
        is_refused, advice = _REFUSED.get(key, (lambda x: False, ""))
        if is_refused(value):
            raise Error(f"the PopART option {key} = {value!r} is not supported; {advice}")
        if key in _SETTERS:
            _SETTERS[key](options, value)
        elif key.partition(".")[0] not in f"{_READ} {_TUNING}".split():
            raise Error(f"the PopART option {key} is unknown, or not supported; remove it, or use a setter of Options")
