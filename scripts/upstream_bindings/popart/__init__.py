"""The public names of PopART that upstream's `popxl` uses: devices and sessions, over our emulator."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from pag_ipu.emulator import popxl as emulator
from pag_ipu.emulator.popxl.errors import popart_exception

from ._values import DataFlow, Plain, VariableSettings

__all__ = ["DataFlow", "DeviceInfo", "DeviceManager", "InferenceSession", "VariableSettings", "popart_exception"]

exception = popart_exception
getLogger = logging.getLogger
# NumPy 2 removed this. Given None, upstream goes on to convert the data with `np.asarray`.
vars(np).setdefault("obj2sctype", lambda data: None)


def __getattr__(name: str) -> type:
    return getattr(Plain, name)


class DeviceInfo:
    type = Plain.DeviceType.IpuModel
    isAttached = False
    session: Any = None

    def attach(self) -> None:
        self.isAttached = True

    def detach(self) -> None:
        self.isAttached = False
        if self.session.is_attached:
            self.session.__exit__(None, None, None)


class DeviceManager:
    def enumerateDevices(self, numIpus: int = 1) -> list[DeviceInfo]:
        """There is no hardware."""
        return []

    def createIpuModelDevice(self, options: Any = None) -> DeviceInfo:
        return DeviceInfo()

    createCpuDevice = createIpuModelDevice


class InferenceSession:
    def __init__(self, ir: Any, deviceInfo: DeviceInfo) -> None:
        self._streams, self._in_sync = ir.streams, True
        self._twin = emulator.Session(ir.finished_twin(), "ipu_model", weights_to_host_on_exit=False)
        deviceInfo.session = self._twin

    @classmethod
    def fromIr(cls, ir: Any, deviceInfo: DeviceInfo) -> InferenceSession:
        return cls(ir, deviceInfo)

    def prepareDevice(self, loadEngine: bool) -> None:
        """The emulator has compiled already."""

    def setEngineIsLoaded(self, is_loaded: bool) -> None:
        """Detaching has freed the emulator's arrays."""

    def markHostWeightsOutOfSync(self) -> None:
        self._in_sync = False

    def areHostWeightsInSync(self) -> bool:
        return self._in_sync

    def weightsFromHost(self) -> None:
        if self._twin.is_attached:
            self._twin.weights_from_host()
        else:
            self._twin.__enter__()
        self._in_sync = True

    def copyDeviceWeightsToHost(self) -> None:
        self._twin.weights_to_host()
        self._in_sync = True

    def run(self, io: PyStepIO) -> None:
        self._twin.run_with_outputs(
            {self._streams["h2d"][name]: array for name, array in io.inputs.items()},
            {self._streams["d2h"][name]: array for name, array in io.outputs.items()},
        )


class PyStepIO:
    def __init__(self, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
        self.inputs, self.outputs = inputs, outputs

    def enableRuntimeAsserts(self, enabled: bool) -> None:
        """The emulator always checks the arrays."""
