"""The private names that `poptorch_geometric` takes from PopTorch's module of this name, which it loads afresh."""

from __future__ import annotations

from typing import Any

from pag_ipu.poptorch.hooks import MANAGERS


class _OverwriteContextManager:
    @staticmethod
    def registerSubsitutionManager(type: Any) -> None:
        if type not in MANAGERS:
            MANAGERS.append(type)
