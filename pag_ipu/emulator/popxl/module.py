"""Callable objects that build graphs."""

from __future__ import annotations

from typing import Any


class Module:
    """Subclass this, write `build`, and give an instance to `Ir.create_graph`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} is a popxl.Module, so it needs a `build` method.")
