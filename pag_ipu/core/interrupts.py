"""Makes Ctrl-C wait for a moment at which an exception can do no harm.

Python runs a signal's handler between any two bytecodes of the main thread, even inside a `finally`. So no `try` can
keep a run and its bookkeeping together, or PopXL's contexts balanced; only putting the handler off can.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from typing import Any, Callable

from pag_ipu.core.origin import is_library

# Those whose handlers stop a program, or save it.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)

waiting: dict[int, Callable[[], None]] = {}


def deliver() -> None:
    """Run the handlers that were put off."""
    if waiting and threading.current_thread() is threading.main_thread():
        with contextlib.ExitStack() as handlers:
            while waiting:
                handlers.callback(waiting.popitem()[1])


class held:
    """Put off Python's signal handlers until the block ends, or until `deliver` is called in it."""

    def __init__(self, outside_user_code: bool = False) -> None:
        self._outside_user_code = outside_user_code
        self._handlers: dict[int, Any] = {}
        self._holding = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        # Last, and first again on leaving: if either is interrupted, what stays installed only passes signals on.
        self._holding = True

    def __exit__(self, *exception: Any) -> None:
        self._holding = False
        try:
            for number, handler in self._handlers.items():
                # The user's code in the block may have installed another.
                if not self._outside_user_code or signal.getsignal(number) == self._receive:
                    signal.signal(number, handler)
        finally:
            deliver()

    def _receive(self, number: int, frame: Any) -> None:
        call = functools.partial(self._handlers[number], number, frame)
        if self._holding and (not self._outside_user_code or frame is None or is_library(frame)):
            waiting[number] = call
        else:
            call()
