"""The folder that training writes, which holds all that the other commands need. The manual describes its format."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pag_ipu.kge.files import DataError
from pag_ipu.kge.graph import Graph

FORMAT = 1
RUN, NAMES, TRIPLES = "kge.json", "names.json", "triples.safetensors"
WEIGHTS, CHECKPOINT = "weights.safetensors", "checkpoint.safetensors"
_PARTIAL = ".kge-partial-"


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A place to write, which then takes the place of `path` whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)  # safetensors makes its file private, whatever the umask.
            with open(partial, "rb") as file:
                os.fsync(file.fileno())
            os.replace(partial, path)
    except (SafetensorError, OSError) as error:
        raise OSError(f"could not write {path}, which is left as it was: {error}") from error


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with _replacing(path) as partial:
        partial.write_text(json.dumps(value, ensure_ascii=False, indent=indent) + "\n", encoding="utf-8")


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], **metadata: str) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with _replacing(path) as partial:
        save_file(dict(arrays), partial, {"crc32": checksum(arrays), **metadata})


def names_checksum(graph: Graph) -> int:
    return zlib.crc32(json.dumps([list(graph.entities), list(graph.relations)]).encode())


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoint, self._opened = self.path / CHECKPOINT, time.time()

    def has_run(self) -> bool:
        return self.checkpoint.exists() or (self.path / WEIGHTS).exists()

    def start(self, graph: Graph, recipe: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        """`data` has the checksums of what is trained on."""
        taken = [name for name in (NAMES, TRIPLES) if (self.path / name).exists()]
        if taken and not (self.path / RUN).exists():
            raise DataError(f"{self.path} has a {taken[0]} that training would overwrite; name another --out")
        self.write_run(recipe, data)
        write_json(self.path / NAMES, {"entities": list(graph.entities), "relations": list(graph.relations)})
        write_arrays(self.path / TRIPLES, graph.splits)

    def write_run(self, recipe: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        write_json(self.path / RUN, {"format": FORMAT, "recipe": recipe, "data": data}, indent=2)

    def tidy(self) -> None:
        """Remove what a killed write left behind."""
        for path in self.path.glob(_PARTIAL + "*"):
            # Another process of this run may be writing still.
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < self._opened - 1:
                    shutil.rmtree(path)

    def write_weights(self, weights: Mapping[str, np.ndarray], epoch: int) -> None:
        write_arrays(self.path / WEIGHTS, weights, epoch=str(epoch))

    def run(self) -> dict[str, Any]:
        if not (self.path / RUN).is_file():
            raise DataError(f"{self.path} has no {RUN}, so it is not the --out folder of a training run")
        run = self._json(RUN, format=int)
        if run["format"] > FORMAT:
            raise DataError(
                f"{self.path} has format {run['format']}, newer than the {FORMAT} read here; upgrade pag_ipu"
            )
        return self._json(RUN, recipe=dict, data=dict)

    def graph(self) -> Graph:
        names = self._json(NAMES, entities=list, relations=list)
        graph = Graph(names["entities"], names["relations"], self._arrays(TRIPLES)[0])
        if names_checksum(graph) != self.run()["data"].get("names"):
            raise DataError(f"{self.path / NAMES} is damaged: its contents do not match the checksum in {RUN}")
        return graph

    def weights(self) -> tuple[dict[str, np.ndarray], int]:
        """The best weights, and the epoch after which they were kept."""
        if not (self.path / WEIGHTS).exists():
            raise DataError(f"{self.path} has no {WEIGHTS} yet; run the same train command again to go on")
        arrays, metadata = self._arrays(WEIGHTS)
        return arrays, int(metadata["epoch"])

    def _json(self, name: str, **kinds: type) -> dict[str, Any]:
        try:
            value = json.loads((self.path / name).read_text(encoding="utf-8"))
        except ValueError as error:
            raise DataError(f"{self.path / name} is damaged: {error}") from None
        for key, kind in kinds.items():
            if not isinstance(value, dict) or not isinstance(value.get(key), kind):
                raise DataError(f"{self.path / name} is damaged: it has no {key}")
        return value

    def _arrays(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        try:
            with safe_open(os.fspath(self.path / name), "np") as file:
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise DataError(f"{self.path / name} is truncated, or is not a safetensors file: {error}") from None
        if checksum(arrays) != metadata.get("crc32"):
            raise DataError(f"{self.path / name} is damaged: its contents do not match its checksum")
        return arrays, metadata
