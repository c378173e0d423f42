"""What a `Session` needs of the compiler that runs it. The emulator's package supplies one."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable, Collection, Iterable, Mapping, Protocol

import numpy as np


class Executable(Protocol):
    """A place is an on-chip variable, a variable's shard or a remote buffer. A value has an array for each replica."""

    @property
    def replicas(self) -> int: ...

    @property
    def input_streams(self) -> list[Any]: ...

    @property
    def output_streams(self) -> list[Any]: ...

    @property
    def tensors(self) -> Collection[Any]: ...

    @property
    def buffers(self) -> Mapping[Any, bool]: ...

    @property
    def changing(self) -> Collection[Any]: ...

    def run(self, inputs: list[np.ndarray]) -> dict[Any, np.ndarray]: ...

    def release(self) -> None: ...

    def write(self, place: Any, values: Iterable[np.ndarray]) -> None: ...

    def held(self, place: Any) -> Iterable[np.ndarray] | None: ...


compile: Callable[[Any, Any], Executable]

_is_started = _is_broken = False


def require_usable() -> None:
    """Call it before XLA is given any work."""
    global _is_started
    if _is_broken:
        raise RuntimeError(
            "This process was forked after XLA had started, and XLA's threads do not survive a fork. "
            "Start it with multiprocessing.get_context('spawn'), or fork before the first run."
        )
    _is_started = True


def _after_fork() -> None:
    global _is_broken
    # The user's own JAX shares those threads.
    _is_broken = _is_started or bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


os.register_at_fork(after_in_child=_after_fork)
