"""One PopXL program: its streams, its hidden seed and fault code, and the session that runs it."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from pag_ipu.backend import ipu_of, popxl
from pag_ipu.core.origin import placed, restoring
from pag_ipu.core.record import Value, record_of
from pag_ipu.core.scope import Scope
from pag_ipu.core.state import read_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.faults import FAULT
from pag_ipu.ops.operands import as_dtype, as_tensor
from pag_ipu.ops.random import SEED
from pag_ipu.runtime.nans import NanWatch
from pag_ipu.runtime.weights import Weights

DEVICES = ("cpu", "ipu_model", "ipu_hw")
# What `device=None` means. Only the `--device` option of the tests, the self-test and the benchmarks changes it.
default_device = "ipu_model"


def check_replicas(replicas: Any) -> int:
    if isinstance(replicas, bool) or not isinstance(replicas, (int, np.integer)) or replicas < 1:
        raise ValueError(f"replicas must be a positive integer, not {replicas!r}")
    return int(replicas)


def check_seed(seed: Any) -> int:
    if not isinstance(seed, (int, np.integer)) or seed < 0:
        raise ValueError(f"seed must be an integer from 0 up, not {seed!r}")
    return int(seed)


def seed_words(seed: int, count: int) -> np.ndarray:
    """The PopXL seed for run number `count`. Neighbouring seeds and counts give unrelated words."""
    return np.random.SeedSequence(seed, spawn_key=(count,)).generate_state(2)


class Port(NamedTuple):
    """An input or output as one replica sees it. An empty tensor has no stream."""

    stream: Any
    shape: tuple[int, ...]
    dtype: Any
    value: Value


class Executable:
    """Build it inside `building()`, then `run` it. It is compiled at the first run.

    With `repeats`, what is built is the body of a device loop, and each pass moves every stream once. Its host arrays
    are as PopXL's: they lead with the repeats and the replicas, each unless there is only one.
    """

    def __init__(self, replicas: int = 1, weights: Weights | None = None, device: Any = None, repeats: int = 1) -> None:
        self.replicas = replicas
        self.repeats = repeats
        self.weights = weights or Weights()
        self.device = default_device if device is None else device
        self.ir = popxl.Ir(replication=replicas)
        self.ir.num_host_transfers = repeats
        self.record = record_of(self.ir.main_graph if repeats == 1 else self.ir.create_empty_graph("repeated"))
        self._passed_in: dict[Any, Any] = {}
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        # The variables that hold `weights`, by name.
        self.variables: dict[str, Any] = {}
        self._on_chip: list[str] = []
        self.leading = tuple(size for size in (repeats, replicas) if size > 1)
        self._seed_stream: Any = None
        self._fault_stream: Any = None
        self._session: Any = None

    @contextlib.contextmanager
    def building(self, debug_nans: bool = False, training: bool = True) -> Iterator[None]:
        hidden = {SEED: self._load_seed, FAULT: lambda: zeros((), np.int32)}
        self.tables: Any = {}
        self.scope = Scope(
            self.record, training, hidden, observer=NanWatch() if debug_nans else None, pass_in=self.pass_in
        )
        with self.scope.entered():
            yield
            # PopXL refuses a program that does nothing.
            if self.scope.faults or not any(port.stream is not None for port in self.outputs):
                self._fault_stream = self._store(read_state(FAULT), "fault").stream
        if self.repeats > 1:
            with restoring(self.ir.main_graph), placed(0):
                popxl.ops.repeat(self.record.graph, self.repeats, inputs_dict=self._passed_in)
        # The SDK deletes a variable that no op uses.
        for name in self._on_chip:
            if ipu_of(self.variables[name]) is None:
                del self.variables[name]

    def input(self, shape: Sequence[int], dtype: Any, name: str = "input") -> Tensor:
        """Add an input, which `run` takes in the order of these calls."""
        shape, dtype = tuple(shape), as_dtype(dtype)
        stream = popxl.h2d_stream(shape, dtype, name=name) if math.prod(shape) else None
        x = zeros(shape, dtype) if stream is None else as_tensor(popxl.ops.host_load(stream))
        self.inputs.append(Port(stream, shape, dtype, x._value))
        return x

    def output(self, x: Tensor, name: str = "output") -> None:
        """Add an output, which `run` returns in the order of these calls."""
        self.outputs.append(self._store(x, name))

    def variable(self, name: str, grouping: Any = None) -> Tensor:
        """The weight `name` as an on-chip variable. With several groups in `grouping`, its array leads with them."""
        data = self.weights.read(name)
        if not data.size:
            return zeros(data.shape[grouping is not None and grouping.num_groups > 1 :], data.dtype)
        with restoring(self.ir.main_graph):
            # The values are written when the session is attached.
            blank = np.broadcast_to(np.zeros((), data.dtype), data.shape)
            self.variables[name] = popxl.variable(blank, name="weight", replica_grouping=grouping)
        self._on_chip.append(name)
        return as_tensor(self.pass_in(self.variables[name]))

    def pass_in(self, tensor: Any) -> Any:
        """A PopXL tensor of the main graph as the graph being built sees it, to read and to overwrite."""
        if self.repeats == 1:
            return tensor
        with restoring(self.record.graph):
            inner = popxl.graph_input(tensor.shape, tensor.dtype, by_ref=True)
        self._passed_in[inner] = tensor
        return inner

    def _load_seed(self) -> Tensor:
        self._seed_stream = popxl.h2d_stream((2,), popxl.uint32, name="seed")
        return as_tensor(popxl.ops.host_load(self._seed_stream))

    def _store(self, x: Tensor, name: str) -> Port:
        self.record.localise(x._value)
        if not x.size:
            return Port(None, x.shape, x.dtype, x._value)
        if self.record.observer is not None:
            self.record.observer.release(x._value)
        stream = popxl.d2h_stream(x.shape, x.dtype, name=name)
        with placed(x._value.ipu):
            popxl.ops.host_store(stream, x.unwrap())
        return Port(stream, x.shape, x.dtype, x._value)

    @property
    def session(self) -> Any:
        if self._session is None:
            # Making a session takes a device, which the program that has the weights may be holding.
            self.weights.detach()
            self._session = popxl.Session(self.ir, self.device, weights_to_host_on_exit=False)
        return self._session

    def run(self, arrays: Sequence[np.ndarray], seed: int = 0, count: int = 0) -> list[np.ndarray]:
        """Run once on arrays of the inputs' exact types. `seed` and `count` together decide the random numbers."""
        results, codes = self.run_unchecked(arrays, seed, count)
        if codes is not None:
            raise self.fault(codes.ravel())
        return results

    def run_unchecked(
        self, arrays: Sequence[np.ndarray], seed: int, count: int
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The results, and if a check failed, the fault codes with a row for each repeat. `count` is the first's."""
        session = self._session or self.session
        if self.weights.holder is not session:
            self.weights.attach(session, self.variables)
        feed = {port.stream: array for port, array in zip(self.inputs, arrays) if port.stream is not None}
        if self._seed_stream is not None:
            words = np.array([seed_words(seed, count + repeat) for repeat in range(self.repeats)])
            feed[self._seed_stream] = words.repeat(self.replicas, axis=0).reshape(*self.leading, 2)
        results = session.run(feed)
        failed = self._fault_stream is not None and any(results[self._fault_stream].tobytes())
        outputs = [
            np.zeros(self.leading + port.shape, port.dtype.as_numpy()) if port.stream is None else results[port.stream]
            for port in self.outputs
        ]
        return outputs, results[self._fault_stream].reshape(self.repeats, self.replicas) if failed else None

    def fault(self, codes: np.ndarray) -> Exception:
        """The error for the replicas' fault codes."""
        # A fault spreads to other replicas through collectives, and checks are numbered in the order they were made.
        first = codes[codes > 0].min()
        kind, message = self.scope.faults[first - 1]
        return kind(message + (f" on replica {np.argmax(codes == first)}" if self.replicas > 1 else ""))
