"""From the columns that the libraries parsed to a `Graph`: which is which, and which rows are no triples."""

from __future__ import annotations

import itertools
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pag_ipu.kge.files import DataError, Source, sources
from pag_ipu.kge.graph import Graph
from pag_ipu.kge.splits import divided, shares_of

# Header words, from the most exact to the loosest.
_HEADS = "head|subject", "source|from|subj|src|h|s|e1|entity1|node1|lhs", "start"
_TAILS = "tail|object", "target|to|obj|dst|t|o|e2|entity2|node2|rhs", "end"
_RELATIONS = "relation(ship)?|pred(icate)?|rel|r|p", "(rel.*|edge)type|property|(meta)?edge", "type|label|interaction"
# Patterns for a row whose fields each end in NUL, which no text holds.
_RULE, _OPEN_QUOTE = r'[-=_*+:|,;"\s\x00]*', r'[^"\x00]*"[^"\x00]*\x00+'
_ODD_START = r'[-=_*+:|,;(\[{<].*|.*".*|(head|subject|source).*|'
_BRACKETED = r"(\([^)]*|\[[^\]]*|\{[^}]*|<[^>]*)(\x00.*)?[)\]}>][,;.]*\x00+"
_HEADER = rf"(head|subject|source)(.?id)?\x00(({'|'.join(_RELATIONS + _TAILS)})(.?id)?\x00){{2}}.*"
_ORDERS = {1: [0, 1, 2], 2: [0, 2, 1], 0: [1, 0, 2]}  # For each place of the relation, the usual one first.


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
    graph = read_as_given(data, columns, header, encoding=encoding, any_splits=shares is not None)
    if shares is None and len(graph.splits["test"]):
        return graph
    return Graph(graph.entities, graph.relations, divided(graph.splits.values(), shares), graph.notes)


def read_as_given(data: Any, columns: Any = None, header: bool | None = None, **options: Any) -> Graph:
    """What is not divided is all in "train"."""
    is_path = isinstance(data, (str, os.PathLike))
    with sources(Path(data), **options) if is_path else nullcontext({"train": Source(data)}) as found:
        tables = {split: _Table(source, columns, header) for split, source in found.items()}
        blocks = (block for table in tables.values() for block in table)
        chunks = pa.chunked_array(itertools.chain(*zip(*blocks))).dictionary_encode().chunks
    pa.default_memory_pool().release_unused()  # Or Arrow keeps the room of the text while the names are made.
    words, triples = chunks[-1].dictionary, np.concatenate([chunk.indices for chunk in chunks]).reshape(3, -1).T
    splits = dict(zip(tables, np.split(triples, np.cumsum([table.kept for table in tables.values()]))))
    for split, table in tables.items():
        table.check_first_row(splits[split][0], triples)
        table.order_by_names(splits[split], None if split == "train" else splits["train"])
    entities, relations = (_renumber(numbers, words) for numbers in (triples[:, ::2], triples[:, 1]))
    return Graph(entities, relations, splits, [*map(str, tables.values())])


def read_queries(path: Any, *, columns: Any = None, header: bool | None = None, encoding: Any = None) -> list[Any]:
    """Rows of a head, a relation and a tail, with "?" or nothing for the one to find, as `predict_many` takes them."""
    with sources(Path(path), encoding=encoding) as found:
        blocks = [[x.to_pylist() for x in block] for block in _Table(found["train"], columns, header, queries=True)]
    return [(None, r, t) if h in ("", "?") else (h, r, None) for block in blocks for h, r, t in zip(*block)]


def _renumber(numbers: np.ndarray, words: Any) -> list[str]:
    """Sort the words that are used, and change each number to its word's place among them."""
    used = np.flatnonzero(np.bincount(numbers.ravel("K")))
    names, places = words.take(used).cast(pa.binary()), np.zeros(len(words), np.int32)
    # Strings sort several times as fast once they are nearly in order, by their first 8 bytes that differ.
    shared = len(os.path.commonprefix([name.as_py() for name in pc.min_max(names).values()]))
    keys = pc.binary_slice(pc.binary_join_element_wise(names, bytes(8), b""), shared, shared + 8).buffers()[2]
    used = used[np.argsort(np.frombuffer(keys, ">u8", len(names)).astype(np.uint64))]
    order = used[pc.sort_indices(words.take(used))]
    places[order] = np.arange(len(order))
    numbers[:] = places[numbers]
    return words.take(order).to_pylist()


def _fits(fields: list[str]) -> list[dict[int, tuple[int, bool]]]:
    """For the head, the relation and the tail, each column whose header word fits, and how loosely."""
    found: list[dict[int, tuple[int, bool]]] = [{}, {}, {}]
    for column, word in enumerate(re.sub(r"[\W_]", "", field.lower()) for field in fields):
        for (role, tiers), tier in itertools.product(enumerate((_HEADS, _RELATIONS, _TAILS)), range(3)):
            if match := re.fullmatch(f"(?!edgeid)({tiers[tier]})(?P<loose>id|name|entity|label)?", word):
                found[role][column] = tier, bool(match["loose"])
    return found


def _matches(lines: Any, pattern: str) -> np.ndarray:
    has_any = lines.null_count < len(lines)  # Arrow would try the pattern on each null too.
    return np.asarray(has_any and pc.match_substring_regex(lines, f"(?is)^({pattern})$").fill_null(False))


class _Table:
    """Iterate for blocks of heads, relations and tails, of which `kept` counts the rows."""

    def __init__(self, source: Source, columns: Any, header: bool | None, queries: bool = False) -> None:
        self._source, self._block, self._queries = source, next(source.blocks, []), queries
        self._is_text, self._rows, self.kept = source.kind == "text", 0, 0
        columns, header = ("h,r,t", False) if source.kind == "rdf" else (columns, header)
        self._told, self._flag = columns.split(",") if isinstance(columns, str) else columns, header
        lines = enumerate(map("\0".join, zip(*(column[:200].to_pylist() for column in self._block))))
        rows = {k: x.rstrip("\0").split("\0") for k, x in lines if not (self._is_text and re.fullmatch(_RULE, x))}
        self._header, self._start = self._find_header(rows) if rows and not source.header else (source.header, 0)
        self._body = [row for number, row in rows.items() if number >= self._start]
        self._order, self._width, self._guessed = self._find_columns()

    def _find_header(self, rows: dict[int, list[str]]) -> tuple[list[str], int]:
        """And where the triples start. Comments may stand above, and titles above a header. A name may start with #."""
        width = len([*rows.values()][len(rows) // 2])
        plain = [k for k, x in rows.items() if x[0][:1] != "#" or len(x) == width and (x[0], width) != ("#", 3)]
        first = plain[0] if plain and self._is_text else min(rows)
        full = next((k for k in plain if self._is_text and len(rows[k]) >= min(width, 3)), first)
        row = rows[full] + ["tail"] * (self._queries and len(rows[full]) == 2)
        # `e1 r e2` is a triple if other rows have that relation.
        terse = row[1:2] in (["r"], ["p"]) and any(x[1:2] == row[1:2] and x != row for x in rows.values())
        if self._flag is not False and all(_fits(row)) and not terse:
            return row, full + 1
        if re.search(r"2id\.[^/]*$", self._source.name.lower()) and " ".join(rows[first]).isdecimal():
            return ["head", "tail", "relation"], first + 1  # OpenKE's files begin with their count.
        return (rows[first], first + 1) if self._flag else ([], first)

    def _find_columns(self) -> tuple[list[int], int, bool]:
        """Those of the head, the relation and the tail, how many there are in all, and whether that is a guess."""
        words, body = self._header if self._told is None else self._told, self._body
        heads, relations, tails = named = _fits(words)
        orders = [*map(list, itertools.product(*named))]
        if self._told is not None and len(orders) != 1:
            raise DataError(f"--columns must name h, r and t once each, with _ for any other; got {words}")
        if not orders:
            if sum(x[3:] not in ([], ["."]) for x in body) > len(body) / 2 or self._source.header and any(named):
                raise self._refusal("nothing says what each of its columns holds")
            return [0, 1, 2], 3 + all(x[3:] == ["."] for x in body), self._is_text or bool(self._source.header)
        # A `source` counts for less with no `target` beside it.
        costs = [(heads[h][0] != tails[t][0], heads[h], tails[t], relations[r]) for h, r, t in orders]
        order = orders[costs.index(min(costs))]
        numbered = len(words) > 3 and len({tuple(row[order[1] :][:1]) for row in body}) == len(body) >= 20
        if costs.count(min(costs)) > 1 or numbered and not (self._told or self._queries):
            raise self._refusal("its header can be read in two ways, or gives a relation that never repeats")
        return order, len(words), False

    def __iter__(self) -> Iterator[list[Any]]:
        passed = [_RULE] * self._is_text + [re.escape("\0".join(self._header)) + r"\x00+"] * bool(self._header)
        for block in filter(None, itertools.chain([self._block], self._source.blocks)):
            numbers = self._rows + np.arange(len(block[0]))
            block = block + [pa.repeat("", len(numbers))] * (self._width - len(block))
            # Patterns are slow, so only the rows that begin as a rule, a bracket or a header does are joined.
            odd = _matches(block[0], "|".join([_ODD_START, *map(re.escape, self._header[:1])]))
            lines = pc.binary_join_element_wise(pc.if_else(odd, block[0], None), *block[1:], "", "\0")
            kept = (numbers >= self._start) & ~_matches(lines, "|".join(passed))
            for problem, faulty in self._faults(block, lines):
                for k in np.flatnonzero(faulty & kept):
                    place = f":{numbers[k] + 1}" if self._is_text else f", row {numbers[k]}"
                    raise DataError(f"{self._source.name}{place}: {problem.format([x[k].as_py()[:80] for x in block])}")
            self._rows, self.kept = self._rows + len(numbers), self.kept + int(kept.sum())
            yield [block[column].filter(kept) for column in self._order]
        if not self.kept:
            raise DataError(f"{self._source.name} has no triples" + " but of literals" * bool(self._source.literals))

    def _faults(self, block: list[Any], lines: Any) -> Iterator[tuple[str, Any]]:
        """Each thing that can be wrong with a row, and the rows that it is wrong with."""
        if self._is_text:
            yield "{} is in brackets, which would become part of its names; remove them", _matches(lines, _BRACKETED)
            yield "{} has a quote that its line does not close; a row is one line", _matches(lines, _OPEN_QUOTE)
        if self._is_text and self._flag is not False:
            yield "{} is a header below other rows; remove it or them, or give --no-header", _matches(lines, _HEADER)
        surplus = np.any([pc.binary_length(column) for column in block[self._width :]], 0)
        yield f"{{}} has more fields; if all rows may, give --columns {self._spelled(len(block))}", surplus
        h, r, t = (np.any([pc.equal(block[k], x) for x in {"", "?" * self._queries}], 0) for k in self._order)
        yield "a query must have ? for its head or its tail: {}", (r | (h == t)) & self._queries
        hint = "; if it is a title above all rows, give --header" if self._is_text else ", which None and NaN are not"
        yield "{} lacks a head, a relation or a tail" + hint, (h | r | t) & (not self._queries)

    def check_first_row(self, first: np.ndarray, triples: np.ndarray) -> None:
        """A header in unknown words gives itself away: no other row has them, where most rows share one."""
        if self._is_text and self._flag is None and not self._header:
            sample, alike = triples[1:10_000], triples[triples[:, 1] == first[1]]
            new = sum(np.count_nonzero(triples == name) <= (alike == first).all(1).sum() for name in first)
            sharing = len(sample) > 3 and (np.bincount(sample.reshape(-1))[sample] > 1).any(1).mean() > 0.9
            if new == 3 and sharing or new >= 2 and sum(map(bool, _fits(self._body[0]))) >= 2:
                raise self._refusal("its first row looks like a header (if it is a triple, give --no-header)", True)

    def order_by_names(self, triples: np.ndarray, train: np.ndarray | None) -> None:
        """Heads and tails share their names, and relations have few names of their own, which training has used."""
        if self._guessed and train is not None:
            self._order = _ORDERS[max(_ORDERS, key=np.isin(triples, train[:, 1]).mean(0).__getitem__)]
        elif self._guessed:
            names = [np.bincount(column, minlength=triples.max() + 1) > 0 for column in triples.T]
            sizes = np.count_nonzero(names, axis=1)
            apart = [r for h, r, t in _ORDERS.values() if (names[h] & names[t]).sum() > sizes[[h, t]].min() / 20]
            fewest = min(_ORDERS, key=sizes.__getitem__)
            self._order = _ORDERS[apart[0] if len(apart) == 1 else fewest]
            if self._order[1] != 1 and apart != [fewest]:
                raise self._refusal(f"it is not clear which column is the relation: they have {sizes} distinct names")
        triples[:] = triples[:, self._order if self._guessed else slice(3)]

    def _refusal(self, doubt: str, header: bool = False) -> DataError:
        """With the likeliest columns: heads and tails share names, relations have few, and others hold numbers."""
        rows = [row for row in (self._header, *self._body) if row]
        heads, relations, tails = _fits(rows[0] if sum(map(bool, _fits(rows[0]))) > 1 else [])
        names = [set(column) for column in itertools.zip_longest(*rows[len(rows) > 3 :], fillvalue="")]
        plain = [("" not in column) + any(map(str.isalpha, "".join(column))) for column in names]
        odds = {}
        for h, r, t in itertools.permutations(range(min(len(names), 30)), 3):
            shared, size = len(names[h] & names[t]), len(names[r])
            ends = (h in heads) + (t in tails), plain[h] + plain[t], shared, h < t
            odds[h, r, t] = ends, 1 < size < len(rows) - 1, r in relations, plain[r], shared and h < r < t, -size
        self._order = self._order if self._told else [*max(odds, key=odds.__getitem__, default=range(3))]
        header |= not self._header and not any(set(rows[0]) & x for k, x in enumerate(names) if k in self._order)
        shown = "".join(f"    {row}"[:200] + "\n" for row in rows[:4]) + "If h, r and t mark the right columns, give "
        flags = "--header " * header + f"--columns {self._spelled(len(names))}"
        return DataError(f"{self._source.name}: {doubt}. It begins\n{shown}{flags}")

    def _spelled(self, width: int) -> str:
        return ",".join(dict(zip(self._order, "hrt")).get(column, "_") for column in range(width))

    def __str__(self) -> str:
        source, passed = self._source, self._rows - self.kept - bool(self._header and not self._source.header)
        note = f"{source.name}: {self.kept:,} triples, read as --columns {self._spelled(self._width)}"
        note += f" of {self._header}" * bool(self._header) + ", going by its names" * self._guessed
        note += f"; {passed:,} titles, comments, rules, empty lines or repeated headers are left out" * bool(passed)
        return note + f"; {source.literals:,} triples end in a literal, and are left out" * bool(source.literals)
