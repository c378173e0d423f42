"""Reads a knowledge graph's three splits."""

from __future__ import annotations

import csv
import itertools
import re
import unicodedata
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import numpy as np

SUFFIXES = (".txt", ".tsv", ".csv")
_ROLES = (
    {"head", "subject", "source", "from", "h", "s", "e1", "entity1", "lhs", "src"},
    {"relation", "predicate", "property", "rel", "type", "edge", "r", "p"},
    {"tail", "object", "target", "to", "t", "o", "e2", "entity2", "rhs", "dst"},
)


class DataError(Exception):
    pass


class Graph(NamedTuple):
    """Triples are rows of (head, relation, tail) numbers. Those that name something unseen in training are counted."""

    entities: list[str]
    relations: list[str]
    splits: dict[str, np.ndarray]
    unseen: dict[str, int]


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        # Tab-separated files are often written with no quoting, and then a quote is part of a name.
        if delimiter != "\t":
            return [line]
        fields = line.split(delimiter)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _header_order(fields: Sequence[str]) -> list[int] | None:
    """If a row is a header, its columns for the head, the relation and the tail."""
    words = [re.sub(r"[ _-]?(id|name|entity|label)$|[ _#-]", "", field.lower()) for field in fields]
    columns = [[place for place, word in enumerate(words) if word in role] for role in _ROLES]
    return [found[0] for found in columns] if all(len(found) == 1 for found in columns) else None


def read_triples(path: Path) -> Iterator[tuple[str, str, str]]:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise DataError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;"')]
    if not lines:
        return

    def fit(mark: str) -> tuple[bool, int]:
        rows = [_fields(line, mark) for _, line in lines[:20]]
        return _header_order(rows[0]) is not None, sum(len(row) == 3 for row in rows)

    delimiter = max("\t,; ", key=fit)
    header = _fields(lines[0][1], delimiter)
    order = _header_order(header)
    # Only a header can say that a further column is none of the three.
    columns, width = (order, len(header)) if order else (range(3), 3)
    for number, line in lines[bool(order) :]:
        fields = _fields(line, delimiter)
        if not max(columns) < len(fields) <= width or not all(fields[column] for column in columns):
            raise DataError(f"{path}:{number}: a row must have a head, a relation and a tail, but is {line[:100]!r}")
        head, relation, tail = (fields[column] for column in columns)
        yield head, relation, tail


def _find(folder: Path, split: str) -> Path:
    names = [split + suffix for suffix in SUFFIXES]
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names) if folder.is_dir() else []
    if not found:
        raise DataError(f"expected one of {', '.join(names)} in {folder}, with a head, a relation and a tail to a row")
    if len(found) > 1:
        raise DataError(f"{' and '.join(map(str, found))} could each be the {split} split; keep one")
    return found[0]


def read_graph(folder: Path) -> Graph:
    paths = {split: _find(folder, split) for split in ("train", "valid", "test")}
    named = {split: list(read_triples(path)) for split, path in paths.items()}
    entities = sorted(set(itertools.chain.from_iterable(triple[::2] for triple in named["train"])))
    relations = sorted({triple[1] for triple in named["train"]})
    entity, relation = ({name: number for number, name in enumerate(names)} for names in (entities, relations))
    splits = {}
    for split, triples in named.items():
        seen = [(entity[h], relation[r], entity[t]) for h, r, t in triples if r in relation and {h, t} <= entity.keys()]
        if not seen:
            raise DataError(f"{paths[split]} has no triples" + " whose names all appear in training" * bool(triples))
        splits[split] = np.array(seen, np.int32)
    return Graph(entities, relations, splits, {split: len(named[split]) - len(splits[split]) for split in named})


def with_reciprocals(triples: np.ndarray, relations: int) -> np.ndarray:
    """Each triple also backwards, under a relation of its own, so that finding a head is finding a tail."""
    return np.concatenate([triples, triples[:, ::-1] + np.int32([0, relations, 0])])
