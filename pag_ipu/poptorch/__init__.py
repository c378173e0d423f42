"""PopTorch's names, on the tape. It needs torch 2.0.1 or later."""

from __future__ import annotations

from pag_ipu import backend as _backend
from pag_ipu.poptorch import enums, optim, profiling, testing
from pag_ipu.poptorch import torch_ops as _torch_ops
from pag_ipu.poptorch.addons.collectives import (
    all_gather_cross_replica,
    all_gather_cross_replica_identical_grads_in,
    all_reduce_cross_replica_sum,
    all_to_all_single_cross_replica,
)
from pag_ipu.poptorch.addons.functions import autograd_proxy, distance_matrix
from pag_ipu.poptorch.blocks import (
    Attribute,
    BeginBlock,
    Block,
    BlockFunction,
    MultiConv,
    NameScope,
    module_repr,
    recomputationCheckpoint,
    removeBlocks,
)
from pag_ipu.poptorch.decoding import ctc_beam_search_decoder
from pag_ipu.poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from pag_ipu.poptorch.errors import ConfigFileError, Error, RecoverableError, UnrecoverableError, createPoptorchError
from pag_ipu.poptorch.executor import PoplarExecutor, inferenceModel
from pag_ipu.poptorch.hooks import registerGeometricCustomArgParsers, registerPostCompileHook, registerPreCompileHook
from pag_ipu.poptorch.loader import AsynchronousDataAccessor, DataLoader
from pag_ipu.poptorch.ops import (
    CPU,
    cond,
    custom_op,
    dynamic_slice,
    dynamic_update,
    for_loop,
    identity_loss,
    isRunningOnIpu,
    nop,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from pag_ipu.poptorch.options import Options, TensorLocationSettings
from pag_ipu.poptorch.options import wants_ipu_model as _wants_ipu_model
from pag_ipu.poptorch.points import fps, nearest
from pag_ipu.poptorch.printing import ipu_print_tensor
from pag_ipu.poptorch.rules import register_rule
from pag_ipu.poptorch.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from pag_ipu.poptorch.structures import ICustomArgParser, registerCustomArgParser
from pag_ipu.poptorch.training import load, trainingModel

# The release of PopTorch whose names these are.
__version__ = "3.4.0"
_torch_ops.install()


def _hardware_version(num_ipus: int) -> int:
    return 0 if _wants_ipu_model() else _backend.ipu_version(num_ipus)


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether the machine has a device of that many IPUs, free or not. `pag-ipu run --emulate-hardware` says so too."""
    return _hardware_version(num_ipus) != 0


def ipuHardwareVersion() -> int:
    """2 for a Mk2, and 21 for one with float8."""
    if not ipuHardwareIsAvailable():
        raise Error("No IPU hardware available on this system; `pag-ipu run --emulate-hardware` stands in for some")
    return _hardware_version(1)


def setLogLevel(level: str | int) -> None:
    """No effect here."""


__all__ = [
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CPU",
    "CommGroupType",
    "ConfigFileError",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "HalfFloatCastingBehavior",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "VariableRetrievalMode",
    "all_gather_cross_replica",
    "all_gather_cross_replica_identical_grads_in",
    "all_reduce_cross_replica_sum",
    "all_to_all_single_cross_replica",
    "autograd_proxy",
    "cond",
    "createPoptorchError",
    "ctc_beam_search_decoder",
    "custom_op",
    "distance_matrix",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "fps",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "module_repr",
    "nearest",
    "nop",
    "optim",
    "profiling",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerGeometricCustomArgParsers",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "register_rule",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "testing",
    "trainingModel",
]
