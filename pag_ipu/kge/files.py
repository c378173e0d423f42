"""Reads the rows of one text file, as people save them: any usual delimiter, a header, N-Triples, gzip."""

from __future__ import annotations

import csv
import gzip
import itertools
import operator
import re
import unicodedata
import zlib
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence

_ROLES = (
    {"head", "subject", "subj", "source", "from", "h", "s", "e1", "entity1", "node1", "lhs", "src"},
    {"relation", "relationship", "predicate", "pred", "property", "rel", "type", "edge", "r", "p"},
    {"tail", "object", "obj", "target", "to", "t", "o", "e2", "entity2", "node2", "rhs", "dst"},
)
# Beside a column of relations these would mean something else.
_LESSER_RELATION = re.compile(r"label|(relation|relationship|rel|edge)[ _-]?type", re.IGNORECASE)
_TERM = r'(?:<([^<>\s]*)>\s*|([^\s"<][^\s"]*)\s+)'
_STATEMENT = re.compile(rf'\s*{_TERM}{_TERM}(?:{_TERM}|("(?:[^"\\]|\\.)*"\S*?\s*))\.\s*(?:#.*)?')
_CHUNK = 1 << 20
_BLANK = ' \t,;"\n'


class DataError(ValueError):
    """A file that cannot be read as it is. The message names the cause, and the flag that mends it if one does."""


def role_of(word: str) -> int | None:
    """0 for a word that heads the column of heads, 1 for relations and 2 for tails."""
    word = re.sub(r"[ _-]?(id|name|entity|label)$|[ _#-]", "", word.lower())
    return next((role for role, words in enumerate(_ROLES) if word in words), None)


def header_order(fields: Sequence[str]) -> list[int] | None:
    """If a row is a header, its columns for the head, the relation and the tail."""
    roles = list(map(role_of, fields))
    if 1 not in roles:
        roles = [1 if _LESSER_RELATION.fullmatch(field) else role for field, role in zip(fields, roles)]
    return [roles.index(role) for role in range(3)] if all(roles.count(role) == 1 for role in range(3)) else None


class Columns(NamedTuple):
    """Where the head, the relation and the tail are, in rows of `width` fields."""

    order: Sequence[int]
    width: int

    @classmethod
    def parse(cls, text: str | Sequence[str]) -> Columns:
        words = [word.strip() for word in (text.split(",") if isinstance(text, str) else text)]
        order = header_order(words)
        if order is None:
            raise DataError(f"--columns must name h, r and t once each, with _ for any other column; got {text!r}")
        return cls(order, len(words))


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def chunks(path: Path) -> Iterator[list[str]]:
    """The lines, some thousands at a time."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number = 1
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            while text := file.read(_CHUNK) + file.readline():
                bad = re.search("[\0\udc80-\udcff]", text) if "\0" in text or not text.isascii() else None
                if bad:
                    line = number + text.count("\n", 0, bad.start())
                    raise DataError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")
                lines = normalised(text[:-1] if text[-1] == "\n" else text).split("\n")
                number += len(lines)
                yield lines
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is not a whole gzip file: {error}") from None


def fields_of(line: str, delimiter: str) -> list[str]:
    try:
        fields = next(csv.reader([line.rstrip()], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        # Tab-separated files are often written with no quoting, and then a quote is part of a name.
        if delimiter != "\t":
            return [line]
        fields = line.split(delimiter)
    fields = list(map(str.strip, fields))
    while fields and not fields[-1]:
        fields.pop()
    return fields


def is_blank(line: str) -> bool:
    return not line.strip(_BLANK)


def delimiter_of(sample: Sequence[str], widths: Sequence[int]) -> str:
    def fit(mark: str) -> tuple[bool, bool, int]:
        rows = [fields_of(line, mark) for line in sample]
        # Names have spaces and commas in them, but no tabs.
        tabbed = mark == "\t" and sum(len(row) > 1 for row in rows) > len(rows) / 2
        fitting = sum(len(row) in widths for row in rows)
        return header_order(rows[0]) is not None, tabbed, fitting

    return max("\t,;| ", key=fit)


class TripleFile:
    """Iterate for lists of heads, relations and tails, a chunk at a time. What follows is known after that.

    Attributes:
        guessed: whether nothing said which column is which, so that the order is that of the file.
        first: the number and text of the first row, if it was taken for a triple only for want of a known header.
        literals: how many N-Triples were left out because their object is a value and not an entity.
    """

    def __init__(self, path: Path, columns: Columns | None = None, header: bool | None = None) -> None:
        self.path, self._columns, self._header = path, columns, header
        self.guessed, self.literals = False, 0
        self.first: tuple[int, str] | None = None

    def __iter__(self) -> Iterator[Sequence[list[str]]]:
        pending = chunks(self.path)
        lines = next(pending, [])
        sample = list(itertools.islice(itertools.filterfalse(is_blank, lines), 20))
        statements = [line for line in sample if not line.lstrip().startswith("#")]
        is_rdf = ".nt" in self.path.suffixes or bool(statements) and all(map(_STATEMENT.fullmatch, statements))
        if sample and not is_rdf:
            self._read_layout(lines, sample)
        number = 1
        for chunk in itertools.chain([lines], pending) if sample or is_rdf else ():
            numbered = enumerate(chunk, number)
            yield self._statements(numbered) if is_rdf else self._plain(chunk) or self._rows(numbered)
            number += len(chunk)

    def _read_layout(self, lines: list[str], sample: list[str]) -> None:
        """Sets the delimiter and the columns, and blanks the header and any comments above it."""
        self._delimiter = delimiter_of(sample, [self._columns.width if self._columns else 3])
        # A name may start with # too, so a line that could be a row is one.
        while len(sample) > 1 and sample[0].startswith("#") and len(fields_of(sample[0], self._delimiter)) < 3:
            lines[lines.index(sample.pop(0))] = ""
        place, fields = lines.index(sample[0]), fields_of(sample[0], self._delimiter)
        order = None if self._header is False else header_order(fields)
        self.guessed = not (order or self._columns)
        # Only a header or --columns can say that a further column is none of the three.
        self._layout = self._columns or (Columns(order, len(fields)) if order else Columns(range(3), 3))
        if order or self._header:
            lines[place] = ""
        elif self._header is None:
            self.first = place + 1, sample[0]

    def _plain(self, lines: list[str]) -> list[list[str]] | None:
        """All the lines at once, if none needs more than splitting."""
        delimiter, (order, width) = self._delimiter, self._layout
        text = delimiter.join(lines)
        if '"' in text or set(map(operator.methodcaller("count", delimiter), lines)) != {width - 1}:
            return None
        fields = text.split(delimiter)
        columns = [list(map(str.strip, fields[column::width])) for column in order]
        return columns if all(map(all, columns)) else None

    def _rows(self, lines: Iterable[tuple[int, str]]) -> list[list[str]]:
        (order, width), names = self._layout, []
        pick, last = operator.itemgetter(*order), max(order)
        for number, line in lines:
            if is_blank(line):
                continue
            fields = fields_of(line, self._delimiter)
            if not last < len(fields) <= width or not all(pick(fields)):
                hint = "; name its columns, as in --columns h,r,t,_" if len(fields) > width else ""
                if self.first and number == self.first[0]:
                    hint += "; if it is a header or a title, give --header"
                raise DataError(
                    f"{self.path}:{number}: a row must have a head, a relation and a tail, but is {line[:100]!r}{hint}"
                )
            names += pick(fields)
        return [names[column::3] for column in range(3)]

    def _statements(self, lines: Iterable[tuple[int, str]]) -> list[list[str]]:
        names: list[str] = []
        for number, line in lines:
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            found = _STATEMENT.fullmatch(line)
            terms = list(filter(None, found.groups())) if found else []
            if not found or len(terms) != 3:
                raise DataError(f"{self.path}:{number}: this is not a line of N-Triples: {line[:100]!r}")
            if found[7]:
                self.literals += 1
            else:
                names += terms
        return [names[column::3] for column in range(3)]
