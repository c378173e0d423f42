"""PopTorch's tracepoints for PopVision, which have no effect here."""

from __future__ import annotations

import contextlib
from typing import Any


class Channel:
    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: Any, *methods: str) -> Any:
        return obj

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
