"""Makes Ctrl-C wait for a moment at which an exception can do no harm.

Python runs a signal's handler between any two bytecodes of the main thread, even inside a `finally`. So no `try` can
keep a run and its bookkeeping together, or PopXL's contexts balanced; only putting the handler off can.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from concurrent import futures
from typing import Any, Callable

from pag_ipu.core.origin import is_library

# Those whose handlers stop a program, or save it.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)

waiting: dict[tuple[held, int], Callable[[], None]] = {}


def deliver(ended: held | None = None) -> None:
    """Run the handlers that the innermost hold, or one that has ended, put off. Those of outer holds go on waiting."""
    if waiting and threading.current_thread() is threading.main_thread():
        with contextlib.ExitStack() as handlers:
            for hold, number in list(waiting):
                if hold is ended or (ended is None and signal.getsignal(number) == hold._receive):
                    handlers.callback(waiting.pop((hold, number)))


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
            deliver(self)

    def _receive(self, number: int, frame: Any) -> None:
        call = functools.partial(self._handlers[number], number, frame)
        if self._holding and (not self._outside_user_code or frame is None or is_library(frame)):
            waiting[self, number] = call
        else:
            call()


class Background:
    """Long work that must not be broken off, done in a thread so that Ctrl-C can still reach whoever waits for it."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._work = functools.partial(function, *args, **kwargs)
        self._future: futures.Future[Any] | None = None
        self._result: Any = None

    @property
    def is_done(self) -> bool:
        return self._result is not None

    def result(self, tick: Callable[[], Any] = lambda: None) -> Any:
        """Start it if need be, and `tick` while it runs. After an error, the next call starts it again."""
        if self._result is None:
            with held():
                if self._future is None:
                    self._future = futures.Future()
                    threading.Thread(target=_fulfil, args=(self._future, self._work), name="pag_ipu compile").start()
                while not futures.wait([self._future], 0.05).done:
                    deliver()
                    tick()
                try:
                    self._result = self._future.result()
                finally:
                    self._future = None
        return self._result


def _fulfil(future: futures.Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
