"""A wrapped model as a file. PopXL cannot export a compiled program, so the file has what builds it again."""

from __future__ import annotations

import os
import pickle
import tempfile
from typing import Any

import torch

from pag_ipu.poptorch.errors import Error

_KIND, _VERSION = "pag_ipu.poptorch", 1


def _path(filename: Any) -> str:
    return os.path.join(filename, "model.poptorch") if os.path.isdir(filename) else os.fspath(filename)


def write(filename: Any, contents: dict[str, Any]) -> None:
    """All or nothing."""
    path = os.path.abspath(_path(filename))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
        torch.save({"kind": _KIND, "version": _VERSION, **contents}, os.path.join(folder, "partial"))
        os.replace(os.path.join(folder, "partial"), path)


def read(filename: Any) -> dict[str, Any]:
    """The file is a pickle, as PopTorch's is, so it can run code: read only what you trust."""
    with open(_path(filename), "rb") as file:
        try:
            contents = torch.load(file, weights_only=False)
        except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, KeyError, IndexError, ValueError) as error:
            raise Error(f"Invalid file {filename}: it is damaged, or was not written by this library") from error
    if not isinstance(contents, dict) or contents.get("kind") != _KIND:
        raise Error(f"Invalid file {filename}: it was not written by save or compileAndExport")
    if contents["version"] > _VERSION:
        raise Error(f"{filename} has format {contents['version']}, and this release reads up to {_VERSION}; upgrade")
    return contents
