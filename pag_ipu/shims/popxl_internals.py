"""The few private names of PopXL that popxl-addons uses outside its pipelining, on the emulator's classes.

On the SDK a `_pb_` attribute is the C++ object behind a Python one. Here a tensor or a grouping stands for itself.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pag_ipu.emulator import popxl
from pag_ipu.emulator.popxl import session, tensor
from pag_ipu.emulator.popxl.context import Context
from pag_ipu.emulator.popxl.ops import collectives, utils
from pag_ipu.emulator.popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from pag_ipu.shims import alias

_TYPES = {"matmul": "MatMul", "group_norm": "GroupNormalization", "repeat": "Loop", "conditional": "If"}


class Partial:
    """A class of PopART's, with only some of its members."""

    def __getattr__(self, name: str) -> NoReturn:
        raise alias.lacking(f"PopART's {type(self).__name__}.{name}")


class Op(Partial):
    """Enough to print a schedule. It has no memory proportion or planning hint, so the add-ons set none."""

    def __init__(self, op: Any) -> None:
        self.id, self.getInputTensors, self.getOutputTensors = op.index, lambda: op.inputs, lambda: op.outputs
        self._name = op.name

    def opType(self) -> str:
        return _TYPES.get(self._name, self._name.title().replace("_", ""))


class Graph(Partial):
    def __init__(self, graph: popxl.Graph) -> None:
        self.graph = self.id = graph

    def getInputIds(self) -> list[str]:
        return [t.id for t in self.graph.inputs]

    def getOutputIds(self) -> list[str]:
        return [t.id for t in self.graph.outputs]

    def getInputId(self, index: int) -> str:
        return self.graph.inputs[index].id

    def getOutputId(self, index: int) -> str:
        return self.graph.outputs[index].id

    def getInputIndex(self, name: str) -> int:
        return self.getInputIds().index(name)

    def getOutputIndex(self, name: str) -> int:
        return self.getOutputIds().index(name)

    def getInputTensor(self, index: int) -> popxl.Tensor:
        return self.graph.inputs[index]

    def getOutputTensor(self, index: int) -> popxl.Tensor:
        return self.graph.outputs[index]

    def removeOutput(self, index: int) -> None:
        """The add-ons give indices from before their earlier removals. Past the end, the SDK removes the last."""
        del self.graph._outputs[min(index, len(self.graph._outputs) - 1)]

    def setCanBeRecursivelyAutodiffed(self, can_be: bool) -> None:
        self.graph._needs_own_gradient = not can_be

    def getOps(self, *order: Any) -> list[Op]:
        return list(map(Op, self.graph._ops))

    getOpSchedule = getOps


class SessionOptions(Partial):
    """Those that only tune Poplar are kept, and have no effect. Any other is refused."""

    _TUNING = ("numIOTiles", "partialsTypeMatMuls", "enableEngineCaching", "cachePath", "aliasZeroCopy")
    _TABLES = ("engineOptions", "convolutionOptions", "matmulOptions", "gclOptions", "reportOptions")

    def __init__(self, ir: popxl.Ir) -> None:
        vars(self).update({name: {} for name in self._TABLES}, ir=ir, numIOTiles=0, enableStochasticRounding=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "enableStochasticRounding" and value:
            warnings.warn("the emulator rounds a PopXL program's float16 to the nearest", stacklevel=2)
        elif name not in (*self._TUNING, *self._TABLES, "enableStochasticRounding"):
            raise alias.lacking(f"The session option {name}")
        vars(self)[name] = value


class Ir(Partial):
    def __init__(self, ir: popxl.Ir) -> None:
        self._ir, self._options = ir, SessionOptions(ir)

    def getSessionOptions(self) -> SessionOptions:
        return self._options

    def getAllGraphs(self) -> list[Graph]:
        return [Graph(graph) for graph in (self._ir.main_graph, *self._ir._subgraphs)]

    def setPatterns(self, *arguments: Any) -> None:
        """Patterns rewrite a graph into an equal one."""

    applyPreAliasPatterns = applyInplacePattern = setPatterns


class Session(Partial):
    def __init__(self, owner: popxl.Session) -> None:
        self._session = owner

    def writeWeights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, array in weights.items():
            variable: Any = self._session.ir.main_graph.get_tensor(name)
            variable._data[...] = self._session._checked_value(variable, array)

    def weightsFromHost(self) -> None:
        self._session.weights_from_host()


class _Connection(NamedTuple):
    fwdId: str
    type: ExpectedConnectionType


class _BwdGraphInfo(NamedTuple):
    bwdGraphId: popxl.Graph
    expectedInputs: list[_Connection]
    expectedOutputs: list[_Connection]


def _connection(forward: Graph, given: _Connection) -> ExpectedConnection:
    return ExpectedConnection._create(forward.graph.get_tensor(given.fwdId), given.type)


def _grad_info(ir: Ir, forward: Graph, given: _BwdGraphInfo) -> GradGraphInfo:
    inputs, outputs = (tuple(_connection(forward, each) for each in side) for side in given[1:])
    return GradGraphInfo._connected(given.bwdGraphId, forward.graph, inputs, outputs)


def _ir_behind(ir: popxl.Ir) -> Ir:
    return vars(ir).setdefault("_behind", Ir(ir))


def _pipelining(site: Any) -> NoReturn:
    raise alias.lacking(
        "CallSiteInfo._op, with which popxl-addons rewrites graphs for pipelining,", NotImplementedError
    )


_LEVELS = SimpleNamespace(NoPatterns=0, Minimal=1, Default=2, All=3)
IR_NAMES = {
    "BwdGraphInfo": _BwdGraphInfo,
    "ExpectedConnection": _Connection,
    "ExpectedConnectionType": ExpectedConnectionType,
    "patterns": SimpleNamespace(Patterns=lambda level: level, PatternsLevel=_LEVELS),
}


def install() -> None:
    members: dict[Any, dict[str, Any]] = {
        popxl.Ir: {"_pb_ir": property(_ir_behind)},
        popxl.Graph: {"_pb_graph": property(Graph), "_create_tensor_id": lambda graph, name=None: name},
        popxl.Tensor: {"_from_pb_tensor": staticmethod(lambda t: t)},
        tensor.Variable: {"_memmap_arr": property(lambda t: t._data if isinstance(t._data, np.memmap) else None)},
        popxl.ReplicaGrouping: {"_pb_replica_grouping": property(lambda grouping: grouping)},
        popxl.Session: {
            "_pb_session": property(Session),
            "_full_input_shape": lambda self, shape: (*self._leading, *shape),
        },
        popxl.ops.CallSiteInfo: {"_op": property(_pipelining)},
        Context: {"_get_op_settings": lambda self, name: None, "_op_created": lambda self, op: None},
        ExpectedConnection: {
            "_from_pb": staticmethod(_connection),
            "_pb_ec": property(lambda self: _Connection(self.fwd_tensor.id, self.connection_type)),
        },
        GradGraphInfo: {"_from_pb": staticmethod(_grad_info)},
        tensor: {"host_tensor_types": (np.ndarray, Iterable)},
        session: {"h2dStreamBufferMaps": Mapping, "d2hStreamBufferMaps": Mapping},
        utils: {"convert_optional_float": lambda number: number},
        vars(collectives)["collectives"]: {"to_collective_op": lambda reduction: reduction},
    }
    for owner, added in members.items():
        for name, member in added.items():
            setattr(owner, name, member)
