"""The folder that training writes, which holds all that the other commands need. The manual describes its format."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from pathlib import Path
from typing import Any, Iterator, Mapping

import filelock
import numpy as np

from pag_ipu import storage
from pag_ipu.kge.files import DataError
from pag_ipu.kge.graph import Graph

FORMAT = 2
RUN, NAMES, TRIPLES = "kge.json", "names.json", "triples.safetensors"
WEIGHTS, CHECKPOINT, LOCK = "weights.safetensors", "checkpoint.safetensors", "kge.lock"


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    storage.write_text(path, json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def names_checksum(graph: Graph) -> int:
    return zlib.crc32(json.dumps([list(graph.entities), list(graph.relations)]).encode())


def _fingerprint(run: Mapping[str, Any]) -> str:
    """Ties weights to the data and the recipe that made them. A run may be given more epochs."""
    return storage.json_checksum([{**run["recipe"], "epochs": None}, run["data"]])


class Folder:
    """A `run` is a mapping with the `recipe`, and in `data` the checksums of what is trained on."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / CHECKPOINT

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For one run at a time. The system lets go of the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise DataError(f"another run is training in {self.path}; let it end, or name another --out") from None
        with lock:
            yield

    def has_run(self) -> bool:
        return self.checkpoint.exists() or (self.path / WEIGHTS).exists()

    def start(self, graph: Graph, run: Mapping[str, Any]) -> None:
        taken = [name for name in (NAMES, TRIPLES) if (self.path / name).exists()]
        if self.has_run() or (taken and not (self.path / RUN).exists()):
            raise DataError(
                f"{self.path} has a {(taken or ['model'])[0]} that training would overwrite; name another --out"
            )
        self._write_run(run)
        write_json(self.path / NAMES, {"entities": list(graph.entities), "relations": list(graph.relations)})
        storage.write_arrays(self.path / TRIPLES, graph.splits)

    def go_on(self, run: Mapping[str, Any]) -> None:
        """Check the files, and bring them to today's format in an order that a kill may interrupt."""
        self.graph()
        if (self.path / WEIGHTS).exists():
            weights, epoch = self.weights()
            if self.run()["format"] < FORMAT:
                self.write_weights(weights, epoch, run)
        self._write_run(run)

    def _write_run(self, run: Mapping[str, Any]) -> None:
        stored = {"format": FORMAT, **run}
        write_json(self.path / RUN, {**stored, "crc32": storage.json_checksum(stored)}, indent=2)

    def write_weights(self, weights: Mapping[str, np.ndarray], epoch: int, run: Mapping[str, Any]) -> None:
        storage.write_arrays(self.path / WEIGHTS, weights, {"epoch": str(epoch), "run": _fingerprint(run)})

    def run(self) -> dict[str, Any]:
        if not (self.path / RUN).is_file():
            raise DataError(f"{self.path} has no {RUN}, so it is not the --out folder of a training run")
        version = self._json(RUN, format=int)["format"]
        if version > FORMAT:
            raise DataError(f"{self.path} has format {version}, newer than the {FORMAT} read here; upgrade pag_ipu")
        run = self._json(RUN, recipe=dict, data=dict)
        if version == 1 and len(run) == 3:  # It had neither a checksum nor a warm-up.
            return {**run, "recipe": {**run["recipe"], "warmup": 0.0}}
        if run.pop("crc32", None) != storage.json_checksum(run):
            raise DataError(f"{self.path / RUN} is damaged, or was edited: its contents do not match its checksum")
        return run

    def graph(self) -> Graph:
        names, data = self._json(NAMES, entities=list, relations=list), self.run()["data"]
        splits, metadata = self._arrays(TRIPLES)
        self._check(TRIPLES, metadata["crc32"], data.get("triples"))
        self._check(NAMES, names_checksum(Graph(names["entities"], names["relations"], {})), data.get("names"))
        return Graph(names["entities"], names["relations"], splits)

    def weights(self) -> tuple[dict[str, np.ndarray], int]:
        """The best weights, and the epoch after which they were kept."""
        if not (self.path / WEIGHTS).exists():
            raise DataError(f"{self.path} has no {WEIGHTS} yet; run the same train command again to go on")
        run, (arrays, metadata) = self.run(), self._arrays(WEIGHTS, "epoch")
        if "run" in metadata or run["format"] > 1:
            self._check(WEIGHTS, metadata.get("run"), _fingerprint(run))
        return arrays, int(metadata["epoch"])

    def _check(self, name: str, found: Any, recorded: Any) -> None:
        if found != recorded:
            raise DataError(f"{self.path / name} is damaged, or belongs to another run: it does not match {RUN}")

    def _json(self, name: str, **kinds: type) -> dict[str, Any]:
        try:
            value = json.loads((self.path / name).read_text(encoding="utf-8"))
        except ValueError as error:
            raise DataError(f"{self.path / name} is damaged: {error}") from None
        for key, kind in kinds.items():
            if not isinstance(value, dict) or not isinstance(value.get(key), kind):
                raise DataError(f"{self.path / name} is damaged: it has no {key}")
        return value

    def _arrays(self, name: str, *keys: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        try:
            return storage.read_arrays(self.path / name, keys)
        except ValueError as error:
            raise DataError(str(error)) from None
