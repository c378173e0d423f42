"""`popart`: the enums that programs pass to `_Popart.set`, and the list of devices."""

from __future__ import annotations

from enum import IntEnum
from types import SimpleNamespace
from typing import Any

from pag_ipu import backend
from pag_ipu.emulator.popxl.errors import popart_exception
from pag_ipu.shims import alias, popxl_internals

# The members of each, in the order of their values.
_ENUMS = {
    "AccumulateOuterFragmentSchedule": "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
    "AutodiffStitchStrategy": "RecomputeMinimal RecomputeAllNonInputs AddFwdOutputs SafeAddFwdOutputs",
    "BatchSerializationBatchSchedule": "Scheduler Isomorphic OverlapOnIo OverlapOnCompute",
    "BatchSerializationMethod": "UnrollDynamic UnrollStatic Loop",
    "DeviceConnectionType": "Always OnDemand Never",
    "ExecutionPhaseIOSchedule": "Preload OnDemand",
    "ExecutionPhaseSchedule": "Interleaving Batch BatchClusteredIO",
    "GradientTensorTrackingMethod": "AllNonViewChangingGradientTensors ConvAndMatmulGradients "
    "GradientsOfUserSpecifiedTensors",
    "Instrumentation": "Outer Inner",
    "MeanReductionStrategy": "Running Post",
    "MergeVarUpdateType": "Off All AutoLoose AutoTight",
    "PatternsLevel": "NoPatterns Minimal Default All",
    "RecomputationType": "NoRecompute Standard NormOnly Pipeline RecomputeAll",
    "ReductionType": "Sum Mean NoReduction",
    "ReplicatedTensorSharding": "Off On",
    "SubgraphCopyingStrategy": "OnEnterAndExit JustInTime",
    "SyncPattern": "Full SinglePipeline ReplicaAndLadder",
    "SyntheticDataMode": "Off Zeros RandomNormal RandomUniform",
    "TensorStorage": "OnChip OffChip",
    "VirtualGraphMode": "Off Manual Auto ExecutionPhases",
}


def _enum(name: str, members: Any) -> Any:
    return IntEnum(name, members, module="popart", start=0)


class DeviceManager(popxl_internals.Partial):
    def enumerateDevices(self, pattern: Any = None, numIpus: int = 1, *others: Any, **options: Any) -> list[Any]:
        version = backend.ipu_version(numIpus)
        return [SimpleNamespace(numIpus=numIpus, ipuVersion=f"ipu{version}")] if version else []


def install() -> None:
    contexts = {"Fwd": 0, "Forward": 0, "Bwd": 1, "Backward": 1}
    enums = {name: _enum(name, x) for name, x in {**_ENUMS, "BatchSerializationTransformContext": contexts}.items()}
    others = {"popart_exception": popart_exception, "DeviceManager": DeviceManager, "PyWeightsIO": dict}
    packages = {
        "popart": {**enums, **others},
        "popart._internal": {},
        "popart._internal.ir": popxl_internals.IR_NAMES,
    }
    for name, contents in packages.items():
        alias.serve(name, contents, alias.Mentionable)
