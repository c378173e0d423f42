"""`popart._internal.ir`. A name that is not defined here is an enum or a record, and is made on first use."""

from .._autodiff import Autodiff
from .._graphs import Graph, Ir, MergeExchange
from .._ops import CallOp, IfOp, LoopOp, Op, Tensor, addScope, removeScope
from .._values import GraphId, Plain, RemoteBufferInfo, Settings, TensorInfo

__all__ = [
    "Graph",
    "GraphId",
    "Ir",
    "Op",
    "RemoteBufferInfo",
    "Settings",
    "Tensor",
    "TensorInfo",
    "addScope",
    "removeScope",
]

Plain.op.CallOp, Plain.op.IfOp, Plain.op.LoopOp = CallOp, IfOp, LoopOp
Plain.transforms.Autodiff, Plain.transforms.MergeExchange = Autodiff, MergeExchange


def __getattr__(name: str) -> type:
    return getattr(Plain, name)
