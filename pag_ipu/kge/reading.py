"""From a file, a folder, an archive, a table or rows to a `Graph`, and the checks that it was not misread."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pag_ipu.kge.columns import Table, candidates, likeliest
from pag_ipu.kge.files import COMPRESSIONS, RDF, DataError, Source, listed
from pag_ipu.kge.graph import Graph, renumbered
from pag_ipu.kge.splits import divided, shares_of

_STEMS = {"train": "train training", "valid": "valid validation val dev", "test": "test testing"}
_ENDINGS = (".txt", ".tsv", ".csv", ".nt"), (".parquet", ".sif", *RDF)


def read_graph(
    data: Any, *, columns: Any = None, header: bool | None = None, split: Any = None, encoding: str | None = None
) -> Graph:
    """Read a folder or archive of train, valid and test files, one file, a data frame, an Arrow table, or rows.

    Entities and relations are numbered in order of name, over all the splits.

    Args:
        columns: the columns in order, such as "h,t,r", with "_" for one to pass over.
        header: whether the first row is a header. By default it is if its words are the usual ones.
        split: the shares of train, valid and test, such as "0.9,0.05,0.05", into which all the distinct triples are
            divided at random. Data that is not yet divided gives 5% to each of valid and test, and 10,000 at most.
        encoding: of text files with no byte-order mark; by default UTF-8.
    """
    shares = None if split is None else shares_of(split)
    graph = read_as_given(data, columns, header, encoding, any_splits=shares is not None)
    if shares is None and len(graph.splits["test"]):
        return graph
    return Graph(graph.entities, graph.relations, divided(graph.splits.values(), shares), graph.notes)


def read_as_given(
    data: Any, columns: Any = None, header: bool | None = None, encoding: str | None = None, any_splits: bool = False
) -> Graph:
    """What is not divided is all in "train"."""
    is_path = isinstance(data, (str, os.PathLike))
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(listed(Path(data))) if is_path else {}
        paths = _find(Path(data), files, any_splits) if is_path else {"train": data}
        tables = {
            k: Table(Source(x, files[x] if is_path else None, encoding), columns, header) for k, x in paths.items()
        }
        words, splits = _numbered(tables)
    pa.default_memory_pool().release_unused()  # Or Arrow keeps the room of the text while the names are made.
    for split, table in tables.items():
        splits[split] = _without_unknown_header(table, split, splits, len(words), columns is not None)
    for split, table in tables.items():
        if table.guessed:
            table.order = _order_by_names(
                table, splits[split], None if split == "train" else splits["train"], len(words)
            )
            splits[split] = splits[split][:, table.order]
    entities, entity = _in_order(words, [triples[:, ::2] for triples in splits.values()])
    relations, relation = _in_order(words, [triples[:, 1] for triples in splits.values()])
    splits = {split: renumbered(triples, entity, relation) for split, triples in splits.items()}
    return Graph(entities, relations, splits, [_note(table, len(splits[split])) for split, table in tables.items()])


def read_queries(
    path: str | os.PathLike[str], *, columns: Any = None, header: bool | None = None, encoding: str | None = None
) -> list[tuple[str | None, str, str | None]]:
    """Rows of a head, a relation and a tail, with "?" or nothing for the one to find, as `predict_many` takes them."""
    table, queries = (
        Table(Source(Path(path), functools.partial(open, path, "rb"), encoding), columns, header, gaps=True),
        [],
    )
    if table.doubt:
        raise table.refusal()
    for numbers, names in table:
        for number, *row in zip(numbers, *(column.to_pylist() for column in names)):
            head, relation, tail = (None if name in ("", "?") else name for name in row)
            if relation is None or (head is None) == (tail is None):
                raise DataError(f"{table.source.place(number)}: a query must have ? for its head or its tail: {row}")
            queries.append((head, relation, tail))
    if not queries:
        raise DataError(f"{path} has no queries")
    return queries


def _find(place: Path, files: Collection[Path], any_splits: bool) -> dict[str, Path]:
    bare = {
        x: Path((x.stem if x.suffix.lower() in COMPRESSIONS else x.name).lower()) for x in files if x.name[0] != "."
    }
    data = [x for x in bare if bare[x].suffix in sum(_ENDINGS, ()) and bare[x].stem not in ("readme", "license")]
    if not place.is_dir() and 1 in (len(files), len(data)):
        return {"train": [*data, *files][0]}
    paths = {}
    for split, stems in _STEMS.items():
        ranks = {}
        for path in data:
            words = (
                bare[path]
                .stem.replace("2id", "")
                .replace("-00000-of-00001", "")
                .replace("-", ".")
                .replace("_", ".")
                .split(".")
            )
            if words[-1] in stems.split():
                ranks[path] = bare[path].suffix in _ENDINGS[1], len(words) > 1, words != [split]
        found = [path for path in ranks if ranks[path] == min(ranks.values())]
        if len(found) > 1:
            raise DataError(f"{' and '.join(map(str, found))} could each be the {split} split; keep one")
        if not found and (split == "train" or not any_splits):
            way = "name one file" if split == "train" else "give --split 0.9,0.05,0.05 to divide what is there"
            raise DataError(f"expected one of {split}.txt, {split}.tsv, {split}.csv in {place}; or {way}")
        if found:
            paths[split] = found[0]
    return paths


def _numbered(tables: dict[str, Table]) -> tuple[Any, dict[str, np.ndarray]]:
    """The distinct names, and each table in their numbers. Each block is numbered first, to save room."""
    names, blocks, ends = [], [], [0]
    for table in tables.values():
        for columns in (columns for rows, columns in table if len(rows)):
            coded = pa.concat_arrays(columns).dictionary_encode()
            names.append(coded.dictionary)
            blocks.append(coded.indices.to_numpy().reshape(3, -1).T)
        ends.append(sum(map(len, blocks)))
        if ends[-1] == ends[-2]:
            raise DataError(f"{table.source.name} has no triples" + " but of literals" * bool(table.source.literals))
    names = pa.chunked_array(names).dictionary_encode().chunks
    pa.default_memory_pool().release_unused()
    triples = np.concatenate([chunk.indices.to_numpy()[block] for chunk, block in zip(names, blocks)])
    return names[-1].dictionary, dict(zip(tables, np.split(triples, ends[1:-1])))


def _without_unknown_header(table: Table, split: str, splits: dict[str, Any], count: int, told: bool) -> np.ndarray:
    """A header in words that we do not know gives itself away: no other row has them, where most rows share one."""
    triples, is_header = splits[split], False
    if table.first:
        uses = np.sum([np.bincount(x.reshape(-1), minlength=count) for x in splits.values()], 0)
        copies = {k: np.flatnonzero(x[:, 1] == triples[0, 1]) for k, x in splits.items()}
        copies = {k: rows[(splits[k][rows] == triples[0]).all(1)] for k, rows in copies.items()}
        new = np.count_nonzero(uses[triples[0]] <= sum(map(len, copies.values())))
        sharing = len(splits["train"]) > 4 and (uses[splits["train"][1:10_000]] > 1).any(1).mean() > 0.9
        usual = sum(map(bool, candidates(table.first))) >= 2 and new >= 2
        if usual and told:
            table.header = table.first
            return np.delete(triples, copies[split], 0)
        is_header = bool(usual or (new == 3 and sharing))
    if is_header and not table.doubt:
        table.doubt = "its first row looks like a header, but not in words that say which column is which"
        table.order = table.order if told else likeliest(table.body, candidates(table.first))
    if table.doubt:
        raise table.refusal(is_header, "(or --no-header, if the first row is a triple)" * is_header)
    return triples


def _order_by_names(table: Table, triples: np.ndarray, train: np.ndarray | None, count: int) -> list[int]:
    """Heads and tails share their names, and relations have few names of their own, which training has used."""
    orders = [[1, 0, 2], [0, 1, 2], [0, 2, 1]]
    if train is not None:
        return orders[max((1, 2, 0), key=_present([train[:, 1]], count)[triples].mean(0).__getitem__)]
    names = [_present([column], count) for column in triples.T]
    sizes = [np.count_nonzero(column) for column in names]
    mingle = [np.count_nonzero(names[a] & names[b]) > min(sizes[a], sizes[b]) / 20 for a, _, b in orders]
    fewest = min((1, 2, 0), key=sizes.__getitem__)
    apart = int(np.argmax(mingle)) if sum(mingle) == 1 else None
    if apart == 1 or (fewest, apart) in ((1, None), (apart, fewest)):
        return orders[1 if apart is None else apart]
    table.doubt = f"it is not clear which column is the relation, since they have {[*map(int, sizes)]} distinct names"
    table.order = orders[fewest if apart is None else apart]
    raise table.refusal(otherwise="(or else the order that it has)")


def _present(arrays: list[np.ndarray], count: int) -> np.ndarray:
    found = np.zeros(count, bool)
    for numbers in arrays:
        found[numbers] = True
    return found


def _in_order(words: Any, used: list[np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The words that are used, sorted, and for each word's number its place among them."""
    numbers, places = np.flatnonzero(_present(used, len(words))), np.zeros(len(words), np.int32)
    # Comparing strings all over memory is slow, so they are first put nearly in order, by 8 bytes as one integer.
    names = words.take(numbers).cast(pa.binary())
    shared = len(os.path.commonprefix([x.as_py() for x in pc.min_max(names).values()]))
    keys = pc.binary_slice(pc.binary_join_element_wise(names, bytes(8), b""), shared, shared + 8).buffers()[2]
    numbers = numbers[np.argsort(np.frombuffer(keys, ">u8", len(names)).astype(np.uint64))]
    names = words.take(numbers)
    order = pc.sort_indices(names).to_numpy()
    places[numbers[order]] = np.arange(len(numbers))
    return names.take(order).to_numpy(zero_copy_only=False).tolist(), places


def _note(table: Table, count: int) -> str:
    source, header = table.source, dict(enumerate(table.header))
    note = f"{source.name}: {count:,} triples, read as " + (
        "RDF" if source.kind == "rdf" else f"--columns {table.columns()}"
    )
    note += f" ({', '.join(header.get(k, '') for k in table.order)})" * (len(header) > 2)
    note += ", going by its names" * table.guessed
    note += f"; {table.passed:,} titles, comments, rule lines or repeated headers are left out" * bool(table.passed)
    return note + f"; {source.literals:,} triples end in a literal, and are left out" * bool(source.literals)
