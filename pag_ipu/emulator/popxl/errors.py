"""Exceptions, and the wording that every refusal shares."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, NoReturn

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PLUMBING = (_PACKAGE, contextlib.__file__)
_TREE_LIBRARY = f"{os.sep}optree{os.sep}"


class UndefinedValue(Exception):
    """A tensor's IPU or tile set is not decided yet."""


class popart_exception(Exception):
    """What the SDK's compiled core raises; `popart.popart_exception` under `pag-ipu run`."""


class PublicOnly:
    """Explains the absence of the SDK's private attributes."""

    __slots__ = ()

    if not TYPE_CHECKING:  # Type checkers would take every attribute to exist.

        def __getattr__(self, name):
            message = f"'{type(self).__name__}' object has no attribute '{name}'"
            if name.startswith("_") and not name.startswith("__"):
                message += ": the emulator has only PopXL's public API"
            raise AttributeError(message)


def user_line() -> tuple[str, int]:
    """The file and line of the innermost caller outside this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_PLUMBING) and _TREE_LIBRARY not in filename:
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def refuse(op_name: str, reason: str) -> NoReturn:
    """Reject the op that is being built."""
    filename, line = user_line()
    raise popart_exception(f"{op_name} at {filename}:{line}: {reason}")


def left_out(feature: str) -> NoReturn:
    raise NotImplementedError(f"The emulator does not implement {feature}.")
