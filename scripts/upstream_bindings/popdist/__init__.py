"""What upstream's `popxl` and our backend ask of PopDist, for the processes of `check_with_upstream.py --processes`."""

from pag_ipu.emulator.popxl import _settings

getNumTotalReplicas = _settings.count_replicas


def init() -> None:
    """The processes have already met."""


def isPopdistEnvSet() -> bool:
    return _settings.processes > 1


def getNumInstances() -> int:
    return _settings.processes


def getInstanceIndex() -> int:
    return _settings.rank
