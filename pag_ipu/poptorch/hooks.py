"""Code of the user's, or of a library's, that runs around the tracing of a wrapped model."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections import OrderedDict
from typing import Any, Callable, Iterator

from torch.utils.hooks import RemovableHandle

_before: OrderedDict[int, Callable[[], Any]] = OrderedDict()
_after: OrderedDict[int, Callable[[], Any]] = OrderedDict()
# Each makes a context manager.
MANAGERS: list[Callable[[], Any]] = []


def _register(hooks: OrderedDict[int, Any], hook: Callable[[], Any]) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"a compile hook must be callable, but is {hook!r}")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Call `hook()` before each wrapped model is traced."""
    return _register(_before, hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Call `hook()` after each wrapped model is traced, even if that fails."""
    return _register(_after, hook)


def registerGeometricCustomArgParsers() -> None:
    """Let graphs be arguments, if PyTorch Geometric is in use and `poptorch_geometric` is installed."""
    waiting = {"poptorch", "torch_geometric"} <= sys.modules.keys() and "poptorch_geometric" not in sys.modules
    if waiting and importlib.util.find_spec("poptorch_geometric"):
        importlib.import_module("poptorch_geometric")


@contextlib.contextmanager
def around_tracing() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for manager in MANAGERS:
            stack.enter_context(manager())
        for hook in list(_before.values()):
            hook()
        try:
            yield
        finally:
            for hook in list(_after.values()):
                hook()
