"""PopTorch's error types, and the line of the model that an error is about."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

import optree
import torch

_LIBRARIES = (
    *[os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), torch.__file__, optree.__file__)],
    contextlib.__file__,
)


class Error(RuntimeError):
    """A model, an input or an option that cannot be run as asked."""

    type, location = "poptorch_py_error", ""

    @property
    def message(self) -> str:
        return str(self)


class RecoverableError(Error):
    """In PopTorch, a fault of the hardware that a reset mends. Here PopXL's own errors pass through instead."""


class UnrecoverableError(Error):
    """In PopTorch, a fault of the hardware that no reset mends."""


class ConfigFileError(Exception):
    """A line that `Options.loadFromFile` cannot read."""


def createPoptorchError(msg: str) -> Error:
    return Error(msg)


def call_model(function: Callable[[], Any]) -> Any:
    """The frames inside this call are the model's."""
    return function()


def model_frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back


def is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


@functools.lru_cache(maxsize=1024)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def module_line(innermost: FrameType | None = None) -> str:
    """The innermost line that is neither ours nor torch's, and failing that the one in a module of torch's."""
    in_torch = ""
    for frame in model_frames(innermost):
        name = frame.f_code.co_filename
        if not is_library(frame.f_code):
            return f"{name}:{frame.f_lineno}"
        in_torch = in_torch or f"{name}:{frame.f_lineno}" * (frame.f_code.co_name == "forward")
    return in_torch or "a line that is not known"


def line_of(function: Any) -> str:
    """Where a function, or whatever it wraps, is defined."""
    while isinstance(function, functools.partial) or hasattr(function, "hook"):
        function = function.func if isinstance(function, functools.partial) else function.hook
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def data_dependence(what: str) -> Error:
    return Error(
        f"{what} at {module_line()} needs the data of a tensor, which is not known while the graph is built; "
        "use torch.where, poptorch.cond or poptorch.for_loop"
    )
