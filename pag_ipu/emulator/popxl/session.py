"""Compiles an `Ir` and runs it."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from typing import Any, Callable, Iterable, Mapping

import numpy as np

from . import _device, _ipus, _settings, _weights
from ._verify import count_ipus, miscounted, verify
from .errors import PublicOnly, popart_exception
from .ir import Ir
from .remote_buffer import RemoteBuffer
from .streams import DeviceToHostStream, HostToDeviceStream, Stream
from .tensor import Constant, HostScalarTensor, Variable
from .utils import to_numpy


def _check_device(device: object, ipus: int) -> None:
    if device not in ("cpu", "ipu_model", "ipu_hw"):
        raise ValueError(f"Incorrect device type {device!r}: it must be `ipu_hw`, `ipu_model` or `cpu`.")
    if device == "ipu_hw" and not _settings.emulate_hardware:
        raise RuntimeError(
            "The device 'ipu_hw' needs the Poplar SDK, and this is the emulator. Ask for 'ipu_model', "
            "or start the program with `pag-ipu run --emulate-hardware`."
        )
    if device == "cpu" and ipus > 1:
        raise ValueError(f"The 'cpu' device has one IPU, and this program needs {ipus}. Use 'ipu_model'.")


class Session(PublicOnly):
    """A compiled program. Entering it uploads the variables, and leaving it downloads them."""

    def __init__(self, ir: Ir, device_desc: str = "cpu", weights_to_host_on_exit: bool = True) -> None:
        summaries = verify(ir)
        if not ir.main_graph._ops and not any(variable._shard is not None for variable in ir.main_graph.variables):
            raise RuntimeError(f"The Ir {ir.id} has no graphs with ops in them, so there is nothing to run.")
        _check_device(device_desc, max(count_ipus(summaries), 1) * ir.replication_factor)
        self._ipus = _ipus.needed(max(count_ipus(summaries), 1), ir.replication_factor)
        _device.require_usable()
        self._executable = _device.compile(ir, summaries)
        ir._compiled = True
        ir._subgraphs = [graph for graph in ir._subgraphs if graph in summaries]
        self.ir_ = ir
        self._variables = ir.main_graph.variables
        self._changing = [v for v in self._variables if _weights.holder(v) in self._executable.changing]
        self._read_only = any(not variable._data.flags.writeable for variable in self._variables)
        self.weights_to_host_on_exit = weights_to_host_on_exit and not self._read_only
        self._depth = 0
        self._host_in_sync = True
        self._replica_values: dict[Variable, np.ndarray] = {}
        transfers = summaries[ir.main_graph].transfers
        self._short_streams = {s: moved for s, moved in transfers.items() if moved.most < ir.num_host_transfers}
        self._leading = tuple(size for size in (ir.num_host_transfers, ir.instance_replication_factor) if size > 1)
        self._inputs = [(s, self._leading + s.shape, s.dtype.as_numpy()) for s in self._executable.input_streams]

    @property
    def ir(self) -> Ir:
        return self.ir_

    @property
    def is_attached(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> Session:
        self._attach(self._upload)
        return self

    def _attach(self, upload: Callable[[], None]) -> None:
        if not self._depth:
            _ipus.acquire(self, self._ipus)
            try:
                upload()
            except BaseException:
                _ipus.release(self)
                raise
        self._depth += 1

    def __exit__(self, exc_type: Any, exc_value: Any, exc_tb: Any) -> None:
        try:
            if self._depth == 1 and exc_type is None and self.weights_to_host_on_exit:
                self.weights_to_host()
        finally:
            self._depth -= 1
            if not self._depth:
                _ipus.release(self)
                self._executable.release()

    def _require_attached(self) -> None:
        if not self._depth:
            raise ValueError("Must be attached to device: make this call inside `with session:`.")

    def expected_inputs(self) -> set[HostToDeviceStream]:
        return self.ir_.get_all_h2d_streams()

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        """Arrays for `run_with_outputs` to fill."""
        return {s: np.empty(self._leading + s.shape, s.dtype.as_numpy()) for s in self._executable.output_streams}

    def run(
        self, inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Run the main graph once. A stream's array leads with `num_host_transfers` and the replicas, unless 1."""
        if self._short_streams:
            raise miscounted(*next(iter(self._short_streams.items())))
        return self._run(inputs or {}, downcast_inputs)

    def _run(
        self, inputs: Mapping[HostToDeviceStream, HostScalarTensor], downcast_inputs: bool
    ) -> dict[DeviceToHostStream, np.ndarray]:
        _device.require_usable()
        if not self._depth:
            self._require_attached()
        if len(inputs) != len(self._inputs):
            self._check_streams("input", inputs, self._executable.input_streams)
        arrays = []
        for stream, shape, dtype in self._inputs:
            array = inputs.get(stream)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                self._check_streams("input", inputs, self._executable.input_streams)
                array = self._fitted("input", stream, to_numpy(array, downcast=downcast_inputs, copy=False))
            arrays.append(array)
        if self._host_in_sync:
            self._mark_in_sync(False)
        return self._executable.run(arrays) if self.ir_._instances == 1 else self._run_own_replicas(arrays)

    def _run_own_replicas(self, arrays: list[np.ndarray]) -> dict[DeviceToHostStream, np.ndarray]:
        """The executable has places for all the replicas, and reads only this process's."""
        ir = self.ir_
        axis, local = int(ir.num_host_transfers > 1), ir.instance_replication_factor
        join = np.stack if local == 1 else np.concatenate
        own = _settings.rank if local == 1 else _settings.rank * local + np.arange(local)
        results = self._executable.run([join([array] * ir._instances, axis) for array in arrays])
        return {stream: np.asarray(array.take(own, axis)) for stream, array in results.items()}

    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None,
        outputs: Mapping[DeviceToHostStream, np.ndarray] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Like `run`, but fill the given arrays. A stream moved less than the busiest fills only its first part."""
        self._require_attached()
        outputs = outputs or {}
        self._check_streams("output", outputs, self._executable.output_streams)
        for stream, array in outputs.items():
            self._fitted("output", stream, array)
        for stream, result in self._run(inputs or {}, downcast_inputs).items():
            target = outputs[stream]
            short = self._short_streams.get(stream)
            if self.ir_.num_host_transfers > 1:
                count = short.most if short else self.ir_.num_host_transfers
                target[:count] = result[:count].reshape(target[:count].shape)
            elif not short:
                target[...] = result.reshape(target.shape)

    @staticmethod
    def _check_streams(role: str, given: Iterable[Stream], expected: Iterable[Stream]) -> None:
        unexpected, missing = set(given) - set(expected), set(expected) - set(given)
        if unexpected or missing:
            raise ValueError(
                f"Unexpected/Missing {role}. Unexpected: {sorted(map(str, unexpected))}. "
                f"Missing: {sorted(map(str, missing))}."
            )

    def _fitted(self, role: str, stream: Stream, array: np.ndarray) -> np.ndarray:
        """The array in the stream's exact shape. PopXL allows spare transfers, and any shape for one element."""
        shape = self._leading + stream.shape
        used = array[: shape[0]] if self.ir_.num_host_transfers > 1 and array.ndim else array
        one_element = used.shape[: len(self._leading)] == self._leading and used.size == np.prod(self._leading)
        if used.shape != shape and not (one_element and used.size == np.prod(shape)):
            raise ValueError(
                f"Shape mismatch for {role} stream {stream.tensor_id}: got {array.shape} and expected {shape}, for "
                f"num_host_transfers = {self.ir_.num_host_transfers}, replication_factor = "
                f"{self.ir_.replication_factor} and the stream shape {stream.shape}."
            )
        if array.dtype != stream.dtype.as_numpy():
            raise popart_exception(
                f"The {role} stream {stream.tensor_id} carries {stream.dtype.name}, but its array is {array.dtype}."
            )
        return used.reshape(shape)

    def _mark_in_sync(self, in_sync: bool) -> None:
        self._host_in_sync = in_sync
        for variable in self._variables:
            variable._in_sync = in_sync

    def _upload(self) -> None:
        _device.require_usable()
        _weights.upload(self._executable, self._variables)
        self._replica_values.clear()
        self._mark_in_sync(True)

    def _hold(self, place: Variable | RemoteBuffer, value: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        """Before `_enter_and_forget`, put each replica's value on the device, or take over another session's array."""
        _device.require_usable()
        holder = _weights.holder(place) if isinstance(place, Variable) else place
        if holder in self._executable.tensors or holder in self._executable.buffers:
            self._executable.write(holder, value)
        return self._held(place) or value

    def _held(self, place: Variable | RemoteBuffer) -> Iterable[np.ndarray] | None:
        if not isinstance(place, Variable):
            return self._executable.held(place)
        holder = _weights.holder(place)
        held = self._executable.held(holder)
        is_alone = isinstance(holder, RemoteBuffer) and holder.entries == 1 and holder.tensor_shape == place.shape
        return dataclasses.replace(held, shape=place.shape) if held and is_alone else held  # type: ignore[type-var]

    def _enter_and_forget(self) -> None:
        """Attach with what `_hold` was given, whose host copies are then never read or written."""
        self._attach(lambda: _weights.upload(self._executable, self._variables, only_missing=True))

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with the host's copy."""
        self._require_attached()
        self._upload()

    def weights_to_host(self) -> None:
        """Bring the host's copy of every variable up to date."""
        if self._read_only:
            raise RuntimeError("Weights cannot be copied to the host, as one variable is a read-only memmap.")
        self._require_attached()
        # The variables of one remote buffer come one after another, and it is read once for them all.
        read = functools.lru_cache(maxsize=1)(lambda place: list(self._executable.held(place) or ()))
        for variable in [each for each in self._changing if self._held(each)]:
            values = _weights.download(read(_weights.holder(variable)), variable)
            if _reads_all_replicas(variable):
                self._replica_values[variable] = np.stack(values)
        self._mark_in_sync(True)

    def get_tensor_data(self, tensor: Variable | Constant) -> np.ndarray:
        """The host's array for a variable or constant. It is a view, which later downloads overwrite."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Variable | Constant]) -> dict[Variable | Constant, np.ndarray]:
        tensors = list(tensors)
        for t in tensors:
            if not isinstance(t, (Variable, Constant)):
                raise TypeError(f"{t} is not of type Constant or Variable, so the host has no copy of it.")
            if t.dtype.name in ("int8", "uint8"):
                raise ValueError(f"PopXL cannot read back {t}, or any other 8-bit tensor.")
            self._check_kept(t)
        if self._depth and not self._host_in_sync and any(isinstance(t, Variable) for t in tensors):
            self.weights_to_host()
        return {t: self._host_value(t) for t in tensors}

    def _host_value(self, t: Variable | Constant) -> np.ndarray:
        if isinstance(t, Constant) or not _reads_all_replicas(t):
            return t._data
        if t in self._replica_values:
            return self._replica_values[t].copy()
        return np.stack(_weights.on_every_replica(t))

    def _check_kept(self, t: Variable | Constant) -> None:
        if t.ir is not self.ir_:
            raise ValueError(f"{t} belongs to another Ir.")
        if isinstance(t, Variable) and not t._used and t._remote is None:
            raise popart_exception(f"No op uses {t}, so the SDK deletes it when the Session is made.")

    def write_variable_data(self, tensor: Variable, data: np.ndarray) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, np.ndarray]) -> None:
        """Replace the host's copies; when attached, then upload every variable."""
        arrays = {t: self._checked_value(t, data) for t, data in tensors.items()}
        stale = [variable.id for variable in self._changing if variable not in arrays]
        if self._depth and not self._host_in_sync and stale:
            raise popart_exception(
                f"Writing a variable uploads them all, which would undo the runs' updates to {stale}. "
                "Call `session.weights_to_host()` first."
            )
        for t, array in arrays.items():
            t._data[...] = array
        if self._depth:
            self._upload()

    def _checked_value(self, t: Variable, data: Any) -> np.ndarray:
        if not isinstance(t, Variable):
            raise TypeError(f"Tensor {t.id} is not of type Variable, so it cannot be written.")
        self._check_kept(t)
        if isinstance(data, numbers.Number):
            data = np.array(data).astype(t.dtype.as_numpy())
        if data.dtype != t.dtype.as_numpy():
            raise TypeError(f"The dtype of the array, {data.dtype}, must match that of {t}.")
        if data.shape != t.shape_on_host:
            raise ValueError(f"The shape of the array, {data.shape}, must be {t.shape_on_host} for {t}.")
        if _reads_all_replicas(t):
            raise NotImplementedError(f"PopXL cannot write {t}, whose retrieval mode is 'all_replicas'.")
        return data


def _reads_all_replicas(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1
