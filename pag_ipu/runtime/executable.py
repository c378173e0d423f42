"""One PopXL program: its streams, its variables, its hidden seed and fault code, and the session that runs it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
from tqdm import tqdm

from pag_ipu import backend
from pag_ipu.backend import ipu_of, popxl
from pag_ipu.core import interrupts
from pag_ipu.core.origin import noting_sites, placed, restoring
from pag_ipu.core.record import Value, record_of
from pag_ipu.core.scope import Scope
from pag_ipu.core.state import read_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.faults import FAULT
from pag_ipu.ops.operands import as_dtype, as_tensor
from pag_ipu.ops.random import SEED
from pag_ipu.runtime.costs import placement
from pag_ipu.runtime.fingerprint import emit_fingerprint
from pag_ipu.runtime.layouts import blank, dealt
from pag_ipu.runtime.nans import NanWatch
from pag_ipu.runtime.offloading import Offloaded
from pag_ipu.runtime.remote import RemoteTable

DEVICES = ("cpu", "ipu_model", "ipu_hw")
# What `device=None` means, in place of the backend's choice. The `--device` option of tests and benchmarks sets it.
default_device: str | None = None
# Whether a terminal is told of a long wait for the compiler.
shows_progress = contextvars.ContextVar("shows_progress", default=True)
_QUIET_SECONDS = 1.5


class BuildOptions(NamedTuple):
    """What all the programs of one function or trainer are built with. Evaluation has neither float16 mode."""

    device: Any = None
    debug_nans: bool = False
    # With one, float16 is rounded stochastically.
    rounding_seed: int | None = None
    nan_on_overflow: bool = False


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
    """Build it inside `building()`. It holds no values: a `Store` gives it those of the `declared` variables.

    With `repeats`, what is built is the body of a device loop, and each pass moves every stream once. Its host arrays
    are as PopXL's: they lead with the repeats and the replicas, each unless there is only one.

    Attributes:
        on_chip, offloaded, tables: by name, the PopXL variables, dense remote arrays and remote tables that it uses.
        variables: the PopXL variables of the first two kinds.
        written: the names among those that a run may change.
        ipus: where each value is. A session of the SDK frees the tensors that could tell.
    """

    def __init__(
        self,
        replicas: int = 1,
        declared: Mapping[str, Variable] = {},
        options: BuildOptions | None = None,
        repeats: int = 1,
    ) -> None:
        self.replicas, self.repeats, self.declared = replicas, repeats, dict(declared)
        self.options = options or BuildOptions()
        self.device = self.options.device
        if self.device is None:
            self.device = default_device or backend.default_device()
        self.leading = tuple(size for size in (repeats, replicas) if size > 1)
        self.ir = backend.new_ir(replicas)
        self.ir.num_host_transfers = repeats
        self.record = record_of(self.ir.main_graph if repeats == 1 else self.ir.create_empty_graph("repeated"))
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.on_chip: dict[str, Any] = {}
        self.offloaded: dict[str, Offloaded] = {}
        self.variables: dict[str, Any] = {}
        self.tables: dict[str, RemoteTable] = {}
        self.written: list[str] = []
        self.ipus: dict[Value, int | None] = {}
        self._seed_stream: Any = None
        self._fault_stream: Any = None
        self._session = interrupts.Background(backend.new_session, self.ir, self.device)

    @contextlib.contextmanager
    def building(self, training: bool = True) -> Iterator[None]:
        hidden = {SEED: self._load_seed, FAULT: lambda: zeros((), np.int32)}
        self.scope = Scope(self.record, training, hidden, observer=NanWatch() if self.options.debug_nans else None)
        with self.scope.entered(), noting_sites():
            if training and self.options.nan_on_overflow:
                backend.nan_on_overflow(self.ir)
            if training and self.options.rounding_seed is not None:
                backend.round_stochastically(self.ir, self.options.rounding_seed, lambda: read_state(SEED)._value.raw)
            yield
            # PopXL refuses a program that does nothing.
            if self.scope.faults or not any(port.stream is not None for port in self.outputs):
                self._fault_stream = self._store(read_state(FAULT), "fault").stream
            self.written = [name for name in self.on_chip if self._may_change(name)]
            self.tables = {name: table for name, table in self.tables.items() if table.ipu is not None}
            with restoring(self.ir.main_graph):
                if self.repeats > 1:
                    inputs = {inner: outer for outer, inner in self.scope.inputs_from_main.items()}
                    popxl.ops.repeat(self.record.graph, self.repeats, inputs_dict=inputs)
                for table in self.tables.values():
                    table.emit_service()
                emit_fingerprint(self.record.nodes)
            # The SDK deletes a variable that no op uses.
            self.on_chip = {name: held for name, held in self.on_chip.items() if ipu_of(held) is not None}
            self.variables = {name: x.held for name, x in self.offloaded.items() if x.held is not None}
            self.variables.update(self.on_chip)
            self.written += [name for name, x in self.offloaded.items() if x.is_written]
            self.written = [name for name in self.written if name in self.variables]
            self.ipus = placement(self.record.nodes, [port.value for port in self.outputs])

    def _may_change(self, name: str) -> bool:
        storage: Any = self.variable(name)._value.storage
        if np.dtype(self.declared[name].dtype).name not in ("int8", "uint8"):
            return storage.replaced is not None or storage.is_unwrapped
        if storage.replaced is not None:
            raise TypeError(
                f"{self.declared[name].label} is overwritten, but PopXL cannot read 8-bit variables back; "
                "give it a wider dtype, or keep it in state="
            )
        return False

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

    def variable(self, name: str) -> Tensor:
        """This replica's block of an array that is on the chip, as it is at this point of the program."""
        variable = self.declared[name]
        if 0 in variable.layout.block_shape:
            return zeros(variable.layout.block_shape, variable.dtype)
        if name not in self.on_chip:
            with restoring(self.ir.main_graph):
                data, grouping = blank(variable.layout.block_shape, variable.dtype, dealt(variable, self.replicas))
                self.on_chip[name] = popxl.variable(data, name="weight", replica_grouping=grouping)
        return as_tensor(self.scope.passed_in(self.on_chip[name]))

    def halved(self, name: str) -> str:
        """The name under which it has a float16 copy of an array, in place of that. The store keeps the two in step."""
        self.declared[f"{name} as float16"] = dataclasses.replace(self.declared[name], dtype=np.float16)
        return f"{name} as float16"

    def off_chip(self, name: str) -> Offloaded:
        if name not in self.offloaded:
            self.offloaded[name] = Offloaded(self.declared[name], self.replicas)
        return self.offloaded[name]

    def table(self, name: str) -> RemoteTable:
        if name not in self.tables:
            self.tables[name] = RemoteTable([x for x in self.declared.values() if x.table == name], self.replicas)
        return self.tables[name]

    def finish_checks(self, results: Sequence[Tensor]) -> Tensor | None:
        """This replica's fault code, if anything is checked. What is kept depends on it, so no check may follow."""
        for x in results if self.record.observer is not None else ():
            self.record.observer.release(x._value)  # type: ignore[union-attr]
        self.record.observer = None
        return read_state(FAULT) if self.scope.faults else None

    def _load_seed(self) -> Tensor:
        backend.warn_if_seed_is_ignored(self.device)
        self._seed_stream = popxl.h2d_stream((2,), popxl.uint32, name="seed")
        return as_tensor(popxl.ops.host_load(self._seed_stream))

    def _store(self, x: Tensor, name: str) -> Port:
        self.record.localise(x._value)
        if not x.size:
            return Port(None, x.shape, x.dtype, x._value)
        if self.record.observer is not None:
            self.record.observer.release(x._value)
        if x._value.storage is not None:
            x._value.storage.check_intact()
        stream = popxl.d2h_stream(x.shape, x.dtype, name=name)
        with placed(x._value.ipu):
            popxl.ops.host_store(stream, x._value.raw)
        return Port(stream, x.shape, x.dtype, x._value)

    @property
    def session(self) -> Any:
        """It is compiled at the first use. After Ctrl-C that goes on, and the next use waits for it."""
        if self._session.is_done:
            return self._session.result()
        # Neither compiler says how far it has come, so there is only the time to show.
        shown = {"bar_format": "pag_ipu: compiling, {elapsed}", "delay": _QUIET_SECONDS, "leave": False}
        with tqdm(disable=None if shows_progress.get() else True, **shown) as progress:
            return self._session.result(progress.update)

    def run(self, arrays: Sequence[np.ndarray], seed: int, count: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Run once, on arrays of the inputs' exact types. `seed` and the first repeat's `count` decide random numbers.

        It gives the results, and if a check failed, the fault codes with a row for each repeat.
        """
        feed = {port.stream: array for port, array in zip(self.inputs, arrays) if port.stream is not None}
        if self._seed_stream is not None:
            words = np.array([seed_words(seed, count + repeat) for repeat in range(self.repeats)])
            feed[self._seed_stream] = words.repeat(self.replicas, axis=0).reshape(*self.leading, 2)
        results = self.session.run(feed)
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
