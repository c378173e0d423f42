"""PopART's tensors and ops, with its names and placement. Each has a `twin` in the emulator, which has the values."""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterable

from pag_ipu.emulator import popxl as emulator
from pag_ipu.emulator.popxl.errors import popart_exception

from ._values import Plain, Settings, TensorInfo

NOWHERE = -1


def addScope(graph: Any, name: str) -> str:
    return f"{graph.id}/{name}" if graph.id else name


def removeScope(graph: Any, name: str) -> str:
    if not name.startswith(addScope(graph, "")):
        raise popart_exception(f"Cannot remove the scope {graph.id} from {name}")
    return name[len(addScope(graph, "")) :]


class UseAfterFree(BaseException):
    """No `Exception`, so that nothing can catch what would be a crash."""


class _Freed:
    def __getattr__(self, name: str) -> Any:
        raise UseAfterFree(f"Session() has deleted this tensor, and .{name} reads it")


class Tensor:
    def __init__(self, graph: Any, name: str, info: Any = None, kind: str = "ActGrad", twin: Any = None) -> None:
        if name in graph.tensors:
            raise popart_exception(f"Cannot add {name}: it is already in the graph")
        self.graph, self.id, self.info, self.kind, self.twin = graph, name, info, kind, twin
        self.producer: Op | None = None
        self.consumers: list[Op] = []
        self.settings: Any = None
        self.is_remote = False
        graph.tensors[name] = self

    def free(self) -> None:
        vars(self).clear()
        self.__class__ = _Freed

    def ipu(self, seen: set[Op]) -> int:
        """That of its producer, or of what a call passes for it, or else the lowest of its consumers'."""
        found = []
        if self.producer is not None and self.producer not in seen:
            seen.add(self.producer)
            found.append(self.producer.output_ipu(_index(self.producer.outputs, self), seen))
        elif self.id in self.graph.inputs:
            index = self.graph.inputs.index(self.id)
            for site in self.graph.sites:
                if isinstance(site, CallOp) and site not in seen:
                    seen.add(site)
                    found.append(site.inputs[index].ipu(seen) if index in site.inputs else site.ipu)
        if max(found, default=NOWHERE) == NOWHERE:
            for op in self.consumers:
                if op not in seen:
                    seen.add(op)
                    found.append(op.input_ipu(_index(op.inputs, self), seen))
        return min((ipu for ipu in found if ipu != NOWHERE), default=NOWHERE)

    def getVirtualGraphIdUnsafe(self) -> int:
        return self.ipu(set())

    def getVirtualGraphIdAndTileSetUnsafe(self) -> tuple[int, type]:
        ipu = self.ipu(set())
        return ipu, Plain.TileSet.Undefined if ipu == NOWHERE else Plain.TileSet.Compute

    def getIr(self) -> Any:
        return self.graph.ir

    def getGraph(self) -> Any:
        return self.graph

    def tensor_type(self) -> str:
        return self.kind

    def getVariableSettings(self) -> Any:
        return self.settings

    def modifiedRegionsByOps(self, ops: Any) -> list[Any]:
        return []

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("dataAs"):
            raise AttributeError(f"the stand-in's Tensor has no {name}")
        return lambda: self.twin._data

    def writeTensorData(self, data: Any, session: Any) -> None:
        self.twin._data[...] = data

    def setTensorLocationInfo(self, location: Any, buffer: int, offset: int) -> None:
        self.is_remote = True
        with self.graph.twin:
            self.twin = emulator.remote_variable(
                self.twin._data, self.graph.ir.buffer(buffer), offset, replica_grouping=self.twin.replica_grouping
            )


def _index(tensors: dict[int, Tensor], t: Tensor) -> int:
    return next(index for index, other in tensors.items() if other is t)


class Op:
    def __init__(self, graph: Any, settings: Settings, called: Iterable[Any] = ()) -> None:
        self.graph, self.settings, self.called = graph, settings, list(called)
        self.id, self.ipu = next(graph.ir.numbers), settings.vgraphId.value
        self.type = type(self).__name__
        self.inputs: dict[int, Tensor] = {}
        self.outputs: dict[int, Tensor] = {}
        # By index, for the ops that span IPUs.
        self.input_ipus: dict[int, int] = {}
        self.output_ipus: dict[int, int] = {}
        self.twins: list[Any] = []
        graph.ops[self.id] = self
        for callee in self.called:
            callee.sites.append(self)

    def emit(self, make: Callable[[list[Any]], Any]) -> None:
        """Make the emulator's ops from the inputs' twins, and take the outputs' types from them."""
        start = len(self.graph.twin._ops)
        with self.graph.twin, emulator.ipu(max(self.ipu, 0)):
            results = make([t.twin for t in self.getInputTensors()])
        self.twins = self.graph.twin._ops[start:]
        for t, twin in zip(self.getOutputTensors(), results if isinstance(results, (list, tuple)) else [results]):
            t.twin, t.info = twin, TensorInfo.of(twin)

    def input_ipu(self, index: int, seen: set[Op]) -> int:
        return self.input_ipus.get(index, self.ipu)

    def output_ipu(self, index: int, seen: set[Op]) -> int:
        return self.output_ipus.get(index, self.ipu)

    def connectInTensor(self, index: int, name: str) -> None:
        self.inputs[index] = self.graph.getTensor(name)
        self.inputs[index].consumers.append(self)

    def createAndConnectOutTensor(self, index: int, name: str) -> None:
        self.outputs[index] = Tensor(self.graph, name if name.startswith(self.graph.id) else addScope(self.graph, name))
        self.outputs[index].producer = self

    def opType(self) -> str:
        return self.type[:-2] if self.type.endswith("Op") else self.type

    def getInputIndexMap(self) -> dict[int, Tensor]:
        return self.inputs

    def modifiesIndex(self, index: int) -> bool:
        written = [twin.inputs[position] for twin in self.twins for position in twin.writes]
        return any(self.inputs[index].twin is x for x in written)

    def getGraph(self) -> Any:
        return self.graph

    def getSettings(self) -> Settings:
        return self.settings

    def getCalledGraphs(self) -> list[Any]:
        return self.called

    def inTensor(self, index: int) -> Tensor:
        return self.inputs[index]

    def outTensor(self, index: int) -> Tensor:
        return self.outputs[index]

    def inIndex(self, t: Tensor) -> int:
        if sum(other is t for other in self.inputs.values()) != 1:
            raise popart_exception(f"{t.id} is not exactly one input of this op")
        return _index(self.inputs, t)

    def getInputTensors(self) -> list[Tensor]:
        return [self.inputs[index] for index in sorted(self.inputs)]

    def getOutputTensors(self) -> list[Tensor]:
        return [self.outputs[index] for index in sorted(self.outputs)]


class IfOp(Op):
    """Unlike a call, it does not look inside its graphs to place a tensor."""

    def getConditionInIndex(self) -> int:
        return 0

    def setup(self) -> None:
        (then, otherwise), end = self.called, 1 + len(self.called[0].inputs)
        self.emit(lambda xs: emulator.ops.conditional(xs[0], then.twin, otherwise.twin, xs[1:end], xs[end:]))


class CallOp(Op):
    # How many of the called graph's inputs and outputs the op keeps for itself.
    own_inputs = own_outputs = 0

    @property
    def body(self) -> Any:
        return self.called[0].twin

    def setup(self) -> None:
        if self.graph.twin is not None:
            self.emit(lambda xs: emulator.ops.call(self.body, *xs))

    def input_ipu(self, index: int, seen: set[Op]) -> int:
        return self.called[0].getInputTensor(index).ipu(seen)

    def output_ipu(self, index: int, seen: set[Op]) -> int:
        graph = self.called[0]
        return graph.getTensor(graph.outputs[index + self.own_outputs]).ipu(seen)

    def addModified(self, index: int, regions: Any) -> None:
        if self.twins:
            position, site = index - self.own_inputs, self.twins[-1]
            self.body._by_ref_inputs.add(self.body._inputs[position])
            site.writes = tuple(sorted({*site.writes, position}))

    def getCalledGraph(self) -> Any:
        return self.called[0]

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index

    opInToSubgraphInIndex = subgraphInToOpInIndex

    def subgraphOutToOpOutIndex(self, index: int) -> int:
        return index - self.own_outputs


class LoopOp(CallOp):
    """PopXL gives it a wrapper graph, which has no twin, with one call to the body."""

    own_inputs, own_outputs = 2, 1

    @property
    def body(self) -> Any:
        return self.called[0].getOps()[0].body

    def setup(self) -> None:
        self.emit(lambda xs: emulator.ops.repeat(self.body, self.count, *xs))

    def input_ipu(self, index: int, seen: set[Op]) -> int:
        ipu = super().input_ipu(index, seen)
        return self.ipu if ipu == NOWHERE else ipu

    def setTripCountValue(self, count: int) -> None:
        self.count = operator.index(count)

    def getTripCountValue(self) -> int:
        return self.count

    def getNumExplicitInputs(self) -> int:
        return len(self.called[0].outputs) + 1

    def addLoopInput(self, index: int, outer: str, inner: str, overwrite: bool) -> None:
        self.connectInTensor(index, outer)
        self.called[0].addInput(inner, self.inputs[index].info)

    def addLoopOutput(self, index: int, outer: str, inner: str, overwrite: bool) -> None:
        self.createAndConnectOutTensor(index, outer)
