"""From a file, a folder or rows of names to a `Graph`, and the checks that its columns were not misread."""

from __future__ import annotations

import collections
import itertools
import os
import re
from pathlib import Path
from typing import Any, Iterable, Sequence

import numpy as np

from pag_ipu.kge.files import (
    Columns,
    DataError,
    TripleFile,
    chunks,
    delimiter_of,
    fields_of,
    header_order,
    is_blank,
    normalised,
    role_of,
)
from pag_ipu.kge.graph import SPLITS, Graph, renumbered

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_ENDING = r"(2id)?\.(txt|tsv|csv|nt)(\.gz)?"
_MOST_HELD_OUT = 10_000


def read_graph(data: Any, *, columns: Any = None, header: bool | None = None, split: Any = None) -> Graph:
    """Read a folder of train, valid and test files, one file, or rows of (head, relation, tail) names.

    Entities and relations are numbered in order of name, over all the splits.

    Args:
        columns: the files' columns in order, such as "h,t,r", with "_" for one to pass over.
        header: whether each file's first row is a header. By default it is if its words are the usual ones.
        split: the shares of train, valid and test, such as "0.9,0.05,0.05", into which all the distinct triples are
            divided at random. Data that is not yet divided gives 5% to each of valid and test, and 10,000 at most.
    """
    shares = None if split is None else _shares(split)
    names: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    notes: list[str] = []
    if isinstance(data, (str, os.PathLike)):
        paths = _find(Path(data), shares is not None) if Path(data).is_dir() else {"train": Path(data)}
        layout = None if columns is None else Columns.parse(columns)
        files = {split: TripleFile(path, layout, header) for split, path in paths.items()}
        splits = {split: _numbered(file, names) for split, file in files.items()}
        for split, file in files.items():
            if not len(splits[split]):
                raise DataError(f"{file.path} has no triples")
            if file.literals:
                notes.append(f"{file.path}: {file.literals:,} triples end in a literal, and are left out")
        words = list(names)
        _check_first_rows(files, splits, words)
        notes += _settle_columns(files, splits, len(words))
    else:
        splits = {"train": _numbered([_columns_of(data)], names)}
        words = list(names)
    del names
    entities, entity = _in_order(words, [triples[:, ::2] for triples in splits.values()])
    relations, relation = _in_order(words, [triples[:, 1] for triples in splits.values()])
    splits = {split: renumbered(triples, entity, relation) for split, triples in splits.items()}
    if shares is not None or len(splits) == 1:
        splits = _divided(np.concatenate(list(splits.values())), shares)
    return Graph(entities, relations, splits, notes)


def read_queries(path: str | os.PathLike[str]) -> list[tuple[str | None, str, str | None]]:
    """Rows of a head, a relation and a tail, with "?" or nothing for the one to find, as `predict_many` takes them."""
    lines = enumerate(itertools.chain.from_iterable(chunks(Path(path))), 1)
    rows = [(number, line) for number, line in lines if not is_blank(line)]
    if not rows:
        raise DataError(f"{path} has no queries")
    delimiter = delimiter_of([line for _, line in rows[:20]], (2, 3))
    first = fields_of(rows[0][1], delimiter)
    order = header_order(first + ["tail"] * (len(first) == 2))
    queries = []
    for number, line in rows[bool(order) :]:
        fields = fields_of(line, delimiter)
        names = [fields[column] if column < len(fields) else "" for column in order or range(3)]
        head, relation, tail = (None if name in ("", "?") else name for name in names)
        if relation is None or (head is None) == (tail is None) or len(fields) > max(len(first) * bool(order), 3):
            raise DataError(
                f"{path}:{number}: a query must be a head, a relation and a tail, with ? for either the head or the "
                f"tail, but is {line[:100]!r}"
            )
        queries.append((head, relation, tail))
    if not queries:
        raise DataError(f"{path} has a header, and no queries")
    return queries


def _shares(split: Any) -> np.ndarray:
    try:
        shares = np.array(split.split(",") if isinstance(split, str) else split, float)
    except ValueError:
        shares = np.zeros(0)
    if shares.shape != (3,) or not ((shares >= 0).all() and abs(shares.sum() - 1) < 1e-6):
        raise DataError(f"--split must be three shares that add up to 1, such as 0.9,0.05,0.05; got {split!r}")
    return shares


def _find(folder: Path, any_will_do: bool) -> dict[str, Path]:
    paths, listed = {}, sorted(folder.iterdir())
    for split, stem in _STEMS.items():
        for pattern in (split, stem, rf"[^.].*[-_.]({stem})"):
            found = [path for path in listed if re.fullmatch(f"({pattern}){_ENDING}", path.name.lower())]
            if len(found) > 1:
                raise DataError(f"{' and '.join(map(str, found))} could each be the {split} split; keep one")
            if found:
                paths[split] = found[0]
                break
        else:
            if split == "train" or not any_will_do:
                way = "name one file" if split == "train" else "give --split 0.9,0.05,0.05 to divide what is there"
                raise DataError(f"expected one of {split}.txt, {split}.tsv, {split}.csv in {folder}; or {way}")
    return paths


def _columns_of(rows: Iterable[Sequence[Any]]) -> list[list[str]]:
    names: list[str] = []
    for number, row in enumerate(rows):
        if isinstance(row, str) or len(row) != 3:
            raise DataError(f"row {number} must be a head, a relation and a tail, but is {row!r}")
        names += (normalised(str(name)) for name in row)
    if not names:
        raise DataError("there are no triples")
    return [names[column::3] for column in range(3)]


def _numbered(chunks: Iterable[Sequence[list[str]]], names: dict[str, int]) -> np.ndarray:
    parts = [np.zeros((0, 3), np.int32)]
    for chunk in chunks:
        parts.append(np.stack([np.fromiter(map(names.__getitem__, x), np.int32, len(x)) for x in chunk], 1))
    return np.concatenate(parts)


def _present(arrays: Iterable[np.ndarray], count: int) -> np.ndarray:
    found = np.zeros(count, bool)
    for numbers in arrays:
        found[numbers] = True
    return found


def _in_order(words: list[str], used: list[np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The words that are used, sorted, and for each word's number its place among them."""
    numbers = np.array(sorted(np.flatnonzero(_present(used, len(words))).tolist(), key=words.__getitem__))
    places = np.zeros(len(words), np.int32)
    places[numbers] = np.arange(len(numbers))
    return np.array(words, object)[numbers].tolist(), places


def _check_first_rows(files: dict[str, TripleFile], splits: dict[str, np.ndarray], words: list[str]) -> None:
    """A header in words that we do not know gives itself away: no other row has them, where most rows share one."""
    bodies = [splits[split][bool(file.first) :] for split, file in files.items()]
    uses = sum(np.bincount(body[:, column], minlength=len(words)) for body in bodies for column in range(3))
    uses, sample = np.asarray(uses), bodies[0][:10_000]
    sharing = len(sample) > 3 and (uses[sample] > 1).any(1).mean() > 0.9
    for split, file in files.items():
        first = splits[split][0]
        new, usual = np.count_nonzero(uses[first] == 0), sum(role_of(words[name]) is not None for name in first)
        if file.first and (new == 3 and sharing or new >= 2 and usual >= 2):
            raise DataError(
                f"{file.path}:{file.first[0]}: {file.first[1][:100]!r} looks like a header, but its words are not "
                "known; give --header with the order of the columns, as in --columns h,r,t, or else --no-header"
            )


def _settle_columns(files: dict[str, TripleFile], splits: dict[str, np.ndarray], count: int) -> list[str]:
    """Put in order the columns of the files that do not say which is which, and say so if that changed them."""
    notes = []
    for split, file in files.items():
        if not file.guessed:
            continue
        triples = splits[split]
        if split == "train":
            column = _relation_column(triples, count)
        else:
            known = _present([splits["train"][:, 1]], count)[triples].mean(0)
            column = max((1, 2, 0), key=known.__getitem__)
        if column is None:
            counts = ", ".join(f"{len(np.unique(names)):,}" for names in triples.T)
            raise DataError(
                f"{file.path}: it is not clear which column is the relation, since they have {counts} distinct names; "
                "give --columns h,r,t or --columns h,t,r"
            )
        if column != 1:
            splits[split] = triples[:, [0, 2, 1] if column else [1, 0, 2]]
            notes.append(f"{file.path}: read as --columns {'h,t,r' if column else 'r,h,t'}, going by its names")
    return notes


def _relation_column(triples: np.ndarray, count: int) -> int | None:
    """Heads and tails share their names, and relations have few names of their own. None if the signs disagree."""
    names = [_present([column], count) for column in triples.T]
    sizes = [np.count_nonzero(column) for column in names]
    others = ((1, 2), (0, 2), (0, 1))
    mingle = [np.count_nonzero(names[a] & names[b]) > min(sizes[a], sizes[b]) / 20 for a, b in others]
    apart = int(np.argmax(mingle)) if sum(mingle) == 1 else None
    fewest = min((1, 2, 0), key=sizes.__getitem__)
    if apart == 1 or (apart is None and fewest == 1):
        return 1
    return fewest if apart == fewest else None


def distinct(triples: np.ndarray) -> np.ndarray:
    """Each triple once, in order."""
    # Two sorts of 64-bit keys are several times as fast as `np.lexsort`.
    pairs, places = np.unique(triples[:, 0].astype(np.int64) << 32 | triples[:, 1], return_inverse=True)
    keys = np.sort(places << 32 | triples[:, 2])
    keys = keys[np.concatenate([[True], keys[1:] != keys[:-1]])]
    pairs = pairs[keys >> 32]
    return np.stack([column.astype(np.int32) for column in (pairs >> 32, pairs, keys)], 1)


def _divided(triples: np.ndarray, shares: np.ndarray | None) -> dict[str, np.ndarray]:
    """The same split whatever the order of the rows. A repeated triple counts once, or it could be on both sides."""
    triples = distinct(triples)
    # Only this generator gives the same numbers in every version of NumPy.
    triples = triples.take(np.random.RandomState(0).permutation(len(triples)), axis=0)
    if shares is None:
        valid = test = min(round(len(triples) / 20), _MOST_HELD_OUT)
    else:
        valid, test = (round(share * len(triples)) for share in shares[1:].tolist())
    train = max(len(triples) - valid - test, 0)
    return dict(zip(SPLITS, np.split(triples, [train, train + valid])))
