"""PopTorch's names, on the tape. It needs torch 2.0.1 or later."""

from __future__ import annotations

from pag_ipu import backend as _backend
from pag_ipu.poptorch import enums, optim
from pag_ipu.poptorch.addons import (
    all_gather_cross_replica,
    all_gather_cross_replica_identical_grads_in,
    all_reduce_cross_replica_sum,
    all_to_all_single_cross_replica,
    autograd_proxy,
    distance_matrix,
)
from pag_ipu.poptorch.blocks import (
    BeginBlock,
    Block,
    BlockFunction,
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    removeBlocks,
)
from pag_ipu.poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    MatMulSerializationMode,
    MeanReductionStrategy,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.executor import PoplarExecutor, inferenceModel
from pag_ipu.poptorch.loader import DataLoader
from pag_ipu.poptorch.ops import (
    cond,
    dynamic_slice,
    dynamic_update,
    for_loop,
    identity_loss,
    isRunningOnIpu,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from pag_ipu.poptorch.options import Options, TensorLocationSettings
from pag_ipu.poptorch.rules import register_rule
from pag_ipu.poptorch.training import trainingModel


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether models will be sent to hardware, which they are on the SDK. PopXL cannot look for IPUs."""
    return _backend.NAME == "sdk"


def setLogLevel(level: str | int) -> None:
    """No effect here."""


__all__ = [
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "PoplarExecutor",
    "ReductionType",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "VariableRetrievalMode",
    "all_gather_cross_replica",
    "all_gather_cross_replica_identical_grads_in",
    "all_reduce_cross_replica_sum",
    "all_to_all_single_cross_replica",
    "autograd_proxy",
    "cond",
    "distance_matrix",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "isRunningOnIpu",
    "nop",
    "optim",
    "recomputationCheckpoint",
    "register_rule",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "trainingModel",
]
