"""The two functions behind `popxl.Ir("popdist")`."""

from typing import Any

import popart

import popdist


def configureSessionOptions(options: Any) -> None:
    options.replicatedGraphCount = popdist.getNumTotalReplicas() // popdist.getNumInstances()
    options.enableReplicatedGraphs = options.enableDistributedReplicatedGraphs = True
    options.globalReplicationFactor = popdist.getNumTotalReplicas()


def getDevice(connectionType: Any) -> popart.DeviceInfo:
    return popart.DeviceInfo()
