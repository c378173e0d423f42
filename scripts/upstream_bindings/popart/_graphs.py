"""PopART's graphs and program, and what making a session deletes from them."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import numpy as np

from pag_ipu.emulator import popxl as emulator

from ._ops import CallOp, IfOp, LoopOp, Op, Tensor, addScope
from ._rules import RULES
from ._values import DataFlow, GraphId, Plain, RemoteBufferInfo, SessionOptions, Settings, TensorInfo


class Graph:
    def __init__(self, ir: Ir, name: str, twin: Any) -> None:
        self.ir, self.id, self.twin = ir, GraphId(name), twin
        self.tensors: dict[str, Tensor] = {}
        self.ops: dict[int, Op] = {}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.sites: list[Op] = []
        self.order: list[tuple[Op, Op]] = []

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the stand-in's Graph has no {name}; an op needs an entry in _rules.py")

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def getIr(self) -> Ir:
        return self.ir

    def getScope(self) -> str:
        return self.id

    def topoCons(self) -> Plain:
        return Plain(insert=lambda before, after, tied: self.order.append((before, after)))

    def getOpIds(self) -> Any:
        return self.ops.keys()

    def getOp(self, number: int) -> Op:
        return self.ops[number]

    def getOps(self) -> list[Op]:
        return list(self.ops.values())

    def getCalledGraphs(self) -> list[Graph]:
        return [callee for op in self.ops.values() for callee in op.called]

    def getAllVirtualGraphIds(self, with_unplaced: bool) -> set[int]:
        return {op.ipu for op in self.ops.values()}

    def getTensor(self, name: str) -> Tensor:
        return self.tensors[name if name in self.tensors else addScope(self, name)]

    def getTensors(self) -> list[Tensor]:
        return list(self.tensors.values())

    def getTensorsOfType(self, kind: type) -> list[Tensor]:
        return [t for t in self.tensors.values() if t.kind == kind.__name__]

    def getInputIds(self) -> list[str]:
        return list(self.inputs)

    def getOutputIds(self) -> list[str]:
        return list(self.outputs)

    def hasInputId(self, name: str) -> bool:
        return name in self.inputs

    def hasOutputId(self, name: str) -> bool:
        return name in self.outputs

    def getInputIndex(self, name: str) -> int:
        return self.inputs.index(name)

    def getOutputIndex(self, name: str) -> int:
        return self.outputs.index(name)

    def getInputTensor(self, index: int) -> Tensor:
        return self.tensors[self.inputs[index]]

    def addInput(self, name: str, info: TensorInfo) -> None:
        t = Tensor(self, name, info)
        self.inputs.append(name)
        if self.twin is not None:
            with self.twin:
                t.twin = emulator.graph_input(*info.spec)

    def markAsOutput(self, name: str) -> None:
        self.outputs.append(name)
        if self.twin is not None:
            with self.twin:
                emulator.graph_output(self.getTensor(name).twin)

    def addConstInit(self, name: str, info: TensorInfo, data: np.ndarray) -> None:
        with self.twin:
            Tensor(self, name, info, "Const", emulator.constant(data, info.spec[1]))

    def addVarInit(self, name: str, info: TensorInfo, data: np.ndarray, settings: Any, copyData: bool) -> None:
        grouping = self.ir.twin.replica_grouping(settings.stride, settings.group_size)
        with self.twin:
            twin = emulator.variable(np.array(data), replica_grouping=grouping)
        Tensor(self, name, TensorInfo.of(twin), "Variable", twin).settings = settings

    def addStream(self, name: str, info: TensorInfo, label: str) -> None:
        Tensor(self, name, info, "Stream")

    def addActGrad(self, name: str) -> None:
        Tensor(self, name)

    def createOp_CallOp(self, opid: Plain, callee: Graph, settings: Settings) -> Op:
        return CallOp(self, settings, [callee])

    def createOp_LoopOp(self, opid: Plain, settings: Settings, callee: Graph) -> Op:
        return LoopOp(self, settings, [callee])

    def createOp_IfOp(self, opid: Plain, then: Plain, otherwise: Plain, settings: Settings) -> Op:
        return IfOp(self, settings, [self.ir.graphs[branch.value] for branch in (then, otherwise)])


def _constructor(kind: str) -> Callable[..., Op]:
    def create(graph: Graph, inputs: dict[int, str], outputs: dict[int, str], *args: Any, **options: Any) -> Op:
        # Each constructor has these two somewhere among its own arguments.
        given = [*args, options.pop("opid", None), options.pop("settings", None)]
        op = Op(graph, next(each for each in given if isinstance(each, Settings)))
        op.type = next((each.args[1] for each in given if isinstance(each, Plain.OperatorIdentifier)), kind)
        args = tuple(each for each in args if not isinstance(each, (Settings, Plain.OperatorIdentifier)))
        if kind == "IpuCopyOp":
            op.input_ipus[0], op.output_ipus[0] = args
        elif kind == "AllReduceOp":
            op.input_ipus = op.output_ipus = dict(enumerate(args[1]))
        for index, name in inputs.items():
            op.connectInTensor(index, name)
        for index, name in outputs.items():
            op.createAndConnectOutTensor(index, name)
        op.emit(lambda xs: RULES[kind](op, xs, *args, **options))
        return op

    return create


for _kind in RULES:
    setattr(Graph, f"createConnectedOp_{_kind}", _constructor(_kind))


class MergeExchange:
    """It checks that PopART could merge the ops, and erases the transfers as that does. Their twins stay."""

    def applyToOps(self, graph: Graph, numbers: set[int]) -> list[Op]:
        ops = [graph.ops[number] for number in numbers]
        transfers = [op for op in ops if op.type != "Init"]
        if any(op.type not in ("RemoteLoad", "RemoteStore") for op in transfers):
            raise AssertionError(f"PopART would not merge across all of {[op.type for op in transfers]}")
        if any(before in ops and after in ops for before, after in graph.order):
            raise AssertionError("PopART cannot merge transfers that are in sequence")
        for op in transfers:
            del graph.ops[op.id]
        return []


class Ir:
    def __init__(self) -> None:
        self.twin = emulator.Ir()
        self.twin._spreading = "alone"
        self.numbers = itertools.count(100)
        self.graphs = {"": Graph(self, "", self.twin.main_graph)}
        self.streams: dict[str, dict[str, Any]] = {"h2d": {}, "d2h": {}}
        self._options, self._flow = SessionOptions(self.twin), DataFlow()
        self._buffer_infos: dict[int, RemoteBufferInfo] = {}
        self._buffers: dict[int, Any] = {}

    def buffer(self, number: int) -> Any:
        if number not in self._buffers:
            info, entries = self._buffer_infos[number]
            with self.twin.main_graph:
                self._buffers[number] = emulator.remote_buffer(*info.spec, entries)
        return self._buffers[number]

    def stream(self, name: str, direction: str) -> Any:
        if name not in self.streams[direction]:
            self.streams[direction][name] = getattr(emulator, f"{direction}_stream")(*self.getTensor(name).info.spec)
        return self.streams[direction][name]

    def finished_twin(self) -> Any:
        """The emulator's program, given the options and the order that upstream's Python asked for."""
        self.twin._nan_on_overflow = self._options.engineOptions.get("debug.nanOverflowMode") == "true"
        self.twin._stochastic_rounding = self._options.enableStochasticRounding
        for graph in self.graphs.values():
            for before, after in graph.order:
                if before.twins and after.twins:
                    after.twins[0].after += (before.twins[-1],)
        return self.twin

    def getId(self) -> int:
        return self.twin.id

    def isPrepared(self) -> bool:
        return self.twin._compiled

    def getSessionOptions(self) -> SessionOptions:
        return self._options

    def getDataFlow(self) -> DataFlow:
        return self._flow

    def setDataFlow(self, flow: DataFlow) -> None:
        self._flow, self.twin.num_host_transfers = flow, flow.batchesPerStep()

    def getMainGraph(self) -> Graph:
        return self.graphs[""]

    def getGraph(self, name: str) -> Graph:
        return self.graphs[name]

    def getAllGraphs(self) -> list[Graph]:
        return list(self.graphs.values())

    def createGraph(self, name: str) -> Graph:
        twin = None if "__loop_wrapper" in name else self.twin.create_empty_graph(name.rsplit("_subgraph(", 1)[0])
        self.graphs[name] = Graph(self, name, twin)
        return self.graphs[name]

    def createUniqueSubgraphId(self, name: str) -> str:
        return f"{name}_subgraph({next(self.numbers)})"

    def createIntermediateTensorId(self, name: str) -> str:
        return f"{name}__t{next(self.numbers)}"

    def getTensor(self, name: str) -> Tensor:
        return self.getMainGraph().tensors[name]

    def getHostLoadTensors(self) -> dict[str, Any]:
        return self.streams["h2d"]

    def getHostStoreTensors(self) -> dict[str, Any]:
        return self.streams["d2h"]

    def getAllRemoteBufferInfos(self) -> dict[int, RemoteBufferInfo]:
        return self._buffer_infos

    def getRemoteBufferInfo(self, number: int) -> RemoteBufferInfo:
        return self._buffer_infos[number]

    def setRemoteBufferInfo(self, number: int, info: RemoteBufferInfo) -> None:
        self._buffer_infos[number] = info

    def removeIsolatedTensors(self, keeps_remote: bool) -> None:
        tensors = self.getMainGraph().tensors
        for name, t in list(tensors.items()):
            if t.kind in ("Const", "Variable") and not t.consumers and not t.is_remote:
                tensors.pop(name).free()

    def removeIsolatedGraphs(self) -> None:
        reached, pending = set(), [self.getMainGraph()]
        while pending:
            graph = pending.pop()
            if graph not in reached:
                reached.add(graph)
                pending += graph.getCalledGraphs()
        for name, graph in list(self.graphs.items()):
            graph.sites = [site for site in graph.sites if site.graph in reached]
            if graph not in reached:
                for t in self.graphs.pop(name).tensors.values():
                    t.free()

    def _left_to_the_emulator(self, *args: Any) -> None:
        """Its own checks allow for the ops that PopART's patterns erase."""

    addAnchor = updateVertices = finalizeOpDebugInfo = setPatterns = applyPreAliasPatterns = _left_to_the_emulator
    logIr = _left_to_the_emulator
