"""Which column of a source holds the heads, the relations and the tails, and which rows are no triples."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pag_ipu.kge.files import DataError, Source, normalised

# Header words, the most exact first.
_ENDS = (
    "head:tail subject:object",
    "source:target from:to subj:obj src:dst h:t s:o e1:e2 entity1:entity2 node1:node2 lhs:rhs",
    "start:end",
)
_RELATIONS = ("relation relationship predicate pred rel r p", "property edge metaedge", "type label interaction")
_WORDS = {word: (1, tier, word) for tier, words in enumerate(_RELATIONS) for word in words.split()}
for tier, pairs in enumerate(_ENDS):
    for head, tail in (pair.split(":") for pair in pairs.split()):
        _WORDS.update({head: (0, tier, tail), tail: (2, tier, head)})
_RULE, _BRACKETS = '-=_*+:|,;" \t', list(zip("([{<", ")]}>"))


def candidates(fields: Sequence[str]) -> list[list[int]]:
    """For the head, the relation and the tail, the columns whose header words fit best."""
    found = []
    for column, field in enumerate(fields):
        text = "".join(filter(str.isalnum, field.lower())) if field.isascii() else ""
        for suffix in ("", "type", "id", "name", "entity", "label"):
            word = text[: len(text) - len(suffix)]
            if text.endswith(suffix) and word in _WORDS and (suffix != "type" or _WORDS[word][0] == 1):
                found.append((column, word, 3 if text == "edgeid" else _WORDS[word][1], suffix != "", suffix != "type"))
    words = [word for _, word, *_ in found]
    # A `source` counts for less with no `target` beside it.
    ranks = [[(_WORDS[w][2] not in words, *fit, k) for k, w, *fit in found if _WORDS[w][0] == x] for x in range(3)]
    return [[rank[-1] for rank in each if rank[:-1] == min(each)[:-1]] for each in ranks]


def likeliest(rows: Sequence[Sequence[str]], named: list[list[int]]) -> list[int]:
    """For advice alone: heads and tails share names, relations have few, and other columns tend to hold numbers."""
    # The first row may be a header, but one usual word does not make it one.
    rows, named = rows[len(rows) > 3 :], named if sum(map(bool, named)) > 1 else [[], [], []]
    names = [set(column) for column in itertools.zip_longest(*rows, fillvalue="")][:50]
    plain = [("" not in x) + any(character.isalpha() for name in x for character in name) for x in names]

    def as_ends(pair: Any) -> Any:
        (h, t), a, b = pair, names[pair[0]], names[pair[1]]
        return (h in named[0]) + (t in named[2]), plain[h] + plain[t], len(a & b), min(len(a), len(b)), h < t

    h, t = max(itertools.permutations(range(len(names)), 2), key=as_ends)
    others = {k: 1 < len(x) < len(rows) for k, x in enumerate(names) if k not in (h, t)}
    return [h, max(others, key=lambda k: (others[k], k in named[1], plain[k], h < k < t, -len(names[k]))), t]


def _rows(block: Sequence[Any], numbers: Any) -> Iterator[tuple[int, list[str]]]:
    """With no empty fields at the end."""
    for number, *cells in zip(numbers.tolist(), *(column.take(numbers).to_pylist() for column in block)):
        row = [str(cell).strip() for cell in cells]
        yield number, row[: max((k + 1 for k, field in enumerate(row) if field), default=0)]


class Table:
    """Iterate for blocks of row numbers, and of the heads, relations and tails in them. `gaps` allows empty names.

    Attributes:
        order: the columns of the head, the relation and the tail, among `width`.
        guessed: whether nothing said which column is which.
        doubt: why `order` is only a suggestion, for which the source must be refused.
        first: the first row, if it was taken for a triple only for want of a known header.
        passed: how many titles, comments, rule lines and repeated headers were passed over.
    """

    def __init__(self, source: Source, columns: Any, header: bool | None, gaps: bool = False) -> None:
        self._block = block = next(source.blocks, [])
        columns, header = ("h,r,t", False) if source.kind == "rdf" else (columns, header)
        self.source, self._gaps, self._flag, self.header, self._start = source, gaps, header, source.header, 0
        self._is_text = source.kind == "text"
        rows = [x for x in _rows(block, np.arange(min(len(block[0]), 200))) if not self._is_rule(x[1])] if block else []
        if rows and not self.header:
            self._find_header(rows)
        self.body = body = [row for number, row in rows if number >= self._start]
        named, width = candidates(self.header), max(map(len, [*body, self.header]))
        self.doubt, self.guessed, self.passed = "", False, len(rows) - len(body) - (self.header is not source.header)
        if columns is not None:
            words = columns.split(",") if isinstance(columns, str) else list(columns)
            named, width = candidates(words), len(words)
            if [*map(len, named)] != [1, 1, 1]:
                raise DataError(f"--columns must name h, r and t once each, with _ for any other; got {columns!r}")
        elif all(named):
            width, relations = len(self.header), {tuple(row[named[1][0] :][:1]) for row in body}
            self.doubt = "its header can be read in two ways" if sum(map(len, named)) > 3 else ""
            if width > 3 and len(relations) == len(body) >= 20 and not gaps:
                self.doubt, named[1] = "the column that its header gives for the relation never repeats", []
        elif sum(len(row) > 3 and row[3:] != ["."] for row in body) > len(body) / 2 or source.header and any(named):
            self.doubt = f"nothing says what each of its {width} columns holds"
        else:
            openke = self._is_count(self.header)
            named, width = [[0], [1 + openke], [2 - openke]], 3 + all(row[3:] == ["."] for row in body)
            self.guessed = not openke and source.kind != "rows"
        self.order = [(each or [k])[0] for k, each in enumerate(named)]
        if self.doubt and max(map(len, body), default=0) > 2:
            self.order = likeliest(body, named if self.header else candidates(body[0]))
        self.width = max(width, 3)
        self.first = body[0] if body and header is None and not self.header and self._is_text else []

    def _is_rule(self, row: Sequence[str]) -> bool:
        return self._is_text and not "".join(row).strip(_RULE)

    def _is_count(self, row: Sequence[str]) -> bool:
        """OpenKE's files begin with their number of triples, and have the relation last."""
        return len(row) == 1 and row[0].isdecimal() and "2id." in self.source.name.rpartition("/")[2].lower()

    def _find_header(self, rows: list[tuple[int, list[str]]]) -> None:
        """Comments may stand above the first row, and titles above a header. A name may start with # too."""
        width = len(rows[len(rows) // 2][1])

        def is_comment(row: list[str]) -> bool:
            return self._is_text and row[0].startswith("#") and (len(row) != width or (row[0] == "#" and width == 3))

        plain = [x for x in rows if not is_comment(x[1])]
        number, row = next((x for x in plain if len(x[1]) >= min(width, 3) or not self._is_text), rows[0])
        row = row + ["tail"] * (self._gaps and len(row) == 2)
        # `e1 r e2` is a triple if other rows have that relation.
        terse = row[1:2] in (["r"], ["p"]) and any(x[1:2] == row[1:2] and x != row for _, x in rows)
        if self._flag is not False and all(candidates(row)) and not terse:
            self.header, self._start = row, number + 1
        else:
            number, row = (plain or rows)[0]
            self.header, self._start = (row, number + 1) if self._flag or self._is_count(row) else (self.header, number)

    def __iter__(self) -> Iterator[tuple[np.ndarray, list[Any]]]:
        words = pa.array([word for word in _WORDS if len(word) > 2] + [x.lower() for x in self.header])
        done = 0
        for block in filter(None, itertools.chain([self._block], self.source.blocks)):
            size = len(block[0])
            block = block + [pa.repeat("", size)] * (self.width - len(block))
            names = [_as_names(block[column], self._is_text) for column in self.order]
            # Whole columns find the few rows that need a closer look.
            signs = [pc.equal(x, "") for x in (pc.utf8_ltrim(names[0], _RULE), *names[1:])]
            signs += [pc.not_equal(_as_names(x), "") for x in block[self.width :]]
            signs.append(pc.is_in(pc.ascii_lower(names[0]), words))
            signs += [pc.and_not(pc.starts_with(names[0], a), pc.ends_with(names[0], b)) for a, b in _BRACKETS]
            kept = np.arange(done, done + size) >= self._start
            odd = np.any([sign.to_numpy(zero_copy_only=False) for sign in signs], 0) & kept
            for number, row in _rows(block, np.flatnonzero(odd)):
                kept[number] = self._is_triple(done + number, row, [x[number].as_py() for x in names])
            yield done + np.flatnonzero(kept), names if kept.all() else [x.filter(kept) for x in names]
            done += size

    def _is_triple(self, number: int, row: list[str], names: list[str]) -> bool:
        repeated = self.header and [x.lower() for x in row] == [x.lower() for x in self.header]
        if repeated or self._is_rule(row):
            self.passed += bool(row)
            return False
        problem = ""
        opens = any(x[:1] == a and (x.count(a) > x.count(b) or len(row) == 1) for a, b in _BRACKETS for x in names)
        if self._is_text and opens and row[-1].rstrip(",;.").endswith(tuple(")]}>")):
            problem = "is in brackets, which would become part of its names; remove them"
        elif self._is_text and self._flag is not False and len(names[1]) > 1 and all(candidates(row)):
            problem = "is a header below other rows; remove it or them, or give --no-header if it is a triple"
        elif len(row) > self.width:
            problem = f"has {len(row)} fields; if all rows may, give --columns {self.columns(len(row))}"
        elif not (all(names) or self._gaps) and any(field.count('"') % 2 for field in row):
            problem = "has a quote that its line does not close; a row is one line"
        elif not (all(names) or self._gaps):
            problem = "lacks a head, a relation or a tail" + ("" if self._is_text else ", which None and NaN are not")
            problem += "; if it is a header or a title, give --header" * (row == self.first)
        if problem:
            raise DataError(f"{self.source.place(number)}: the row {str(row)[:200]} {problem}")
        return True

    def columns(self, width: int = 0) -> str:
        return ",".join(dict(zip(self.order, "hrt")).get(column, "_") for column in range(width or self.width))

    def refusal(self, header: bool = False, otherwise: str = "") -> DataError:
        rows = [row for row in (self.header, *self.body[:3]) if row]
        example = dict(enumerate(rows[-1]))
        roles = ", ".join(f"{x} {example.get(k)!r}" for x, k in zip(("head", "relation", "tail"), self.order))
        return DataError(
            f"{self.source.name}: {self.doubt}. It begins\n"
            + "".join(f"    {str(row)[:200]}\n" for row in rows)
            + f"If that last row has {roles}, give {'--header ' * header}--columns {self.columns()} {otherwise}".strip()
        )


def _as_names(column: Any, is_normalised: bool = True) -> Any:
    """Empty for None and NaN."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    column = pc.fill_null(column.cast(pa.string()), "")
    if not (is_normalised or pc.all(pc.string_is_ascii(column)).as_py()):
        column = pa.array(map(normalised, column.to_pylist()), pa.string())  # The NFC of Arrow 17 does not compose.
    return pc.utf8_trim_whitespace(column)
