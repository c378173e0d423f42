"""`popdist.poptorch`."""

from __future__ import annotations

from pag_ipu import poptorch
from pag_ipu.shims import popdist_api


class Options(poptorch.Options):
    """PopTorch's options, with this instance's share of the replicas."""

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        self.replicationFactor(popdist_api.getNumLocalReplicas())
