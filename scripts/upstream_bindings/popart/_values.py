"""PopART's enums and small records."""

from __future__ import annotations

import math
import operator
import os
import re
from pathlib import Path
from typing import Any, Iterable, NamedTuple

from pag_ipu.emulator import popxl as emulator

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}
_BINDINGS = Path(os.environ["POPART_CHECKOUT"], "python/popart/popart_core/popart.cpp").read_text()
_OPTIONS = set(re.findall(r"&SessionOptions::(\w+)", _BINDINGS))


class _Namespace(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, _Namespace(name, (Plain,), {}))
        return getattr(cls, name)


class Plain(metaclass=_Namespace):
    """An instance keeps its arguments. Any attribute of the class is another such class, so it serves as an enum."""

    def __init__(self, *args: Any, **fields: Any) -> None:
        self.args = args
        vars(self).update(fields)

    @property
    def value(self) -> Any:
        """What an optional holds."""
        return self.args[0] if self.args else None

    # Debug information is accepted and dropped.
    def setValue(self, *args: Any) -> None:
        pass

    def getId(self) -> int:
        return 0


def to_dtype(data_type: type) -> Any:
    return getattr(emulator, _RENAMED.get(data_type.__name__, data_type.__name__.lower()))


def ints(numbers: Iterable[Any]) -> list[int]:
    """pybind11 takes no float for an integer."""
    return list(map(operator.index, numbers))


class TensorInfo:
    def __init__(self, data_type: type, shape: Iterable[int], meta_shape: Iterable[int] = ()) -> None:
        self.set(data_type, shape, meta_shape)

    @classmethod
    def of(cls, t: Any) -> TensorInfo:
        name = {ours: theirs for theirs, ours in _RENAMED.items()}.get(t.dtype.name, t.dtype.name.upper())
        return cls(getattr(Plain.DataType, name), t.shape, t.meta_shape)

    def set(self, data_type: type, shape: Iterable[int], meta_shape: Iterable[int] = ()) -> None:
        self._data_type, self._shape, self._meta_shape = data_type, ints(shape), ints(meta_shape)

    @property
    def spec(self) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype, as the emulator takes them."""
        return tuple(self._shape), to_dtype(self._data_type)

    def dataType(self) -> type:
        return self._data_type

    def shape(self) -> list[int]:
        return self._shape

    def metaShape(self) -> list[int]:
        return self._meta_shape

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)


class RemoteBufferInfo(NamedTuple):
    TensorInfo: TensorInfo
    repeats: int


class VariableSettings(NamedTuple):
    stride: int
    group_size: int
    mode: type

    def getRetrievalMode(self) -> type:
        return self.mode


class GraphId(str):
    def str(self) -> Any:
        return self[:]


class Settings:
    def __init__(self, graph: Any, name: str) -> None:
        self.name, self.tileSet, self.vgraphId = name, Plain.TileSet.Compute, Plain(-1)


class DataFlow:
    def __init__(self, batchesPerStep: int = 0, anchorTensors: Any = None) -> None:
        self._batches = batchesPerStep

    def batchesPerStep(self) -> int:
        return self._batches

    def setBatchesPerStep(self, batches: int) -> None:
        self._batches = batches


class SessionOptions:
    """Takes only the options that the checkout's bindings have."""

    enableDistributedReplicatedGraphs = enableReplicatedGraphs = enableStochasticRounding = False
    replicatedGraphCount = 1
    partialsTypeMatMuls = ""

    def __init__(self, twin: Any) -> None:
        vars(self).update(_twin=twin, engineOptions={}, convolutionOptions={})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OPTIONS:
            raise AttributeError(f"PopART has no session option {name}")
        vars(self)[name] = value
        if name == "replicatedGraphCount":
            self._twin.replication_factor = value
        if name == "globalReplicationFactor":
            self._twin.replication_factor = value
            self._twin._instances, self._twin._spreading = value // self.replicatedGraphCount, "own"

    def getGlobalReplicationFactor(self) -> int:
        return self._twin.replication_factor
