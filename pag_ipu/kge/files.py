"""Files, archives, data frames and rows, as blocks of Arrow columns. Libraries parse them all."""

from __future__ import annotations

import bz2
import collections
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import tarfile
import unicodedata
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pyoxigraph as ox

COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# N-Quads includes N-Triples, and TriG includes Turtle.
RDF = {".nt": ox.RdfFormat.N_QUADS, ".nq": ox.RdfFormat.N_QUADS, ".ttl": ox.RdfFormat.TRIG, ".trig": ox.RdfFormat.TRIG}
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".jsonld", ".xml", ".rdf", ".owl", ".npz", ".pt")
_FORMATS = "delimited text, Parquet, N-Triples, N-Quads and Turtle are read, alone or in a whole zip or tar archive"
_BASE = "pag-ipu:/"  # Turtle needs one for relative IRIs, which are then given without it.
_CHUNK, _MOST_COLUMNS = 1 << 20, 1000


class DataError(ValueError):
    """A file that cannot be read as it is. The message names the cause, and the flag that mends it if one does."""


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


@contextlib.contextmanager
def _naming_damage(name: object) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise DataError(f"{name} is damaged, or is not a whole file: {error}") from None
    except (pa.ArrowException, RuntimeError) as error:  # zipfile raises the second for want of a password.
        raise DataError(f"{name} cannot be read: {error}") from None


@contextlib.contextmanager
def listed(path: Path) -> Iterator[dict[Path, Callable[[], Any]]]:
    """What opens each file of a folder or an archive, or else the one file."""
    if path.is_file() and path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(f"{path} is a {path.suffix} file, and only {_FORMATS}; save it as CSV or N-Triples")
    with _naming_damage(path):
        if path.is_file() and tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                yield {Path(f"{path}/{x.name}"): partial(tar.extractfile, x) for x in tar if x.isfile()}
        elif path.is_file() and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield {Path(f"{path}/{x}"): partial(archive.open, x) for x in archive.namelist()}
        else:
            yield {x: partial(open, x, "rb") for x in (sorted(path.iterdir()) if path.is_dir() else [path])}


class Source:
    """`blocks` gives lists of columns. Text has a row for each line, and a table has its `header` apart.

    `kind`, which is "text", "rdf", "table" or "rows", is known once the first block has been taken.
    """

    def __init__(self, data: Any, opener: Callable[[], Any] | None = None, encoding: str | None = None) -> None:
        self.name, self.kind, self.literals = str(data) if opener else "the data", "rows", 0
        self.header: list[str] = []
        self.blocks = self._file(data, opener, encoding) if opener else self._python(data)

    def place(self, row: int) -> str:
        return f"{self.name}:{row + 1}" if self.kind == "text" else f"{self.name}, row {row}"

    def _python(self, data: Any) -> Iterator[list[Any]]:
        if hasattr(data, "iloc") or hasattr(data, "__arrow_c_stream__"):
            with _naming_damage(self.name):
                yield from self._table(pa.table(data))
            return
        # NaN is not equal to itself, and pandas' NA is neither.
        rows = [list(x) if isinstance(x, Iterable) and not isinstance(x, (str, dict)) else [x] for x in data]
        yield _padded([[None if x is None or str(x == x) != "True" else str(x) for x in row] for row in rows])

    def _table(self, table: pa.Table) -> Iterator[list[Any]]:
        """Pandas stores its index as a column, and numbers the columns that have no names."""
        table = table.select([k for k, name in enumerate(table.column_names) if not name.startswith("__index_level_")])
        self.kind, self.header = "table", [] if all(map(str.isdecimal, table.column_names)) else table.column_names
        return (batch.columns for batch in table.to_batches(_CHUNK) if len(batch))

    def _file(self, path: Path, opener: Callable[[], Any], encoding: str | None) -> Iterator[list[Any]]:
        unpack = COMPRESSIONS.get(path.suffix.lower())
        with _naming_damage(path), opener() as raw, unpack(raw) if unpack else raw as stream:
            if stream.peek(5)[:5] == b"PAR1\x15":
                yield from self._table(pyarrow.parquet.ParquetFile(stream).read())
                return
            first = next(chunks := _decoded(path, stream, encoding), "")
            lines = (line for line in first.split("\n") if line.strip(' \t,;"') and not line.lstrip().startswith("#"))
            sample, chunks = list(itertools.islice(lines, 50)), itertools.chain([first], chunks)
            form = RDF.get(Path(path.stem if unpack else path.name).suffix.lower())
            if _are_statements(sample):
                # Escapes in N-Triples stay as they are written, as in the names that folders have stored.
                chunks = (text.replace("\\u", "\\u005Cu").replace("\\U", "\\u005CU") for text in chunks)
                form = form or RDF[".nq"]
            elif _is_turtle(sample):
                form = RDF[".ttl"]
            self.kind, delimiter = "rdf" if form else "text", _delimiter_of(sample)
            yield from self._rdf(chunks, form) if form else (_delimited(text, delimiter) for text in chunks if text)

    def _rdf(self, chunks: Iterable[str], form: ox.RdfFormat) -> Iterator[list[Any]]:
        line, is_turtle = 0, form == RDF[".ttl"]
        anonymous: dict[Any, int] = collections.defaultdict(itertools.count().__next__)

        def name(term: Any) -> str:
            if isinstance(term, ox.NamedNode):
                return term.value.replace(_BASE, "", 1) or "<>"
            # The parser gives Turtle's [] a long random label, and a run that resumes needs the same names.
            return f"_:{Path(self.name).name}#{anonymous[term]}" if is_turtle and len(term.value) > 20 else str(term)

        for text in ["".join(chunks)] if is_turtle else chunks:
            try:
                quads = ox.parse(text, form, base_iri=_BASE, lenient=True)
                while block := list(itertools.islice(quads, 50_000)):
                    kept = [quad for quad in block if isinstance(quad.object, (ox.NamedNode, ox.BlankNode))]
                    self.literals += len(block) - len(kept)
                    if kept:
                        yield _padded([(name(x.subject), name(x.predicate), name(x.object)) for x in kept])
            except SyntaxError as error:
                kind, cause = (
                    "N-Triples or Turtle" if is_turtle else "N-Triples or N-Quads",
                    error.msg.partition(": ")[2],
                )
                raise DataError(f"{self.name}:{line + (error.lineno or 1)}: this is not {kind}: {cause}") from None
            line += text.count("\n")


def _are_statements(sample: Sequence[str]) -> bool:
    with contextlib.suppress(SyntaxError):
        return bool(list(ox.parse("\n".join(sample), RDF[".nq"], lenient=True)))
    return False


def _is_turtle(sample: Sequence[str]) -> bool:
    """It begins with a directive, or most lines end in a full stop and some hold more than bare words."""
    dotted = sum(line.split()[-1:] == ["."] for line in sample) > len(sample) / 2
    directed = "".join(sample[:1]).lstrip().lower().startswith(("@prefix ", "@base ", "prefix ", "base <"))
    return "<" in sample[0] if directed else dotted and any("<" in line or '"' in line for line in sample)


def _decoded(path: Path, stream: Any, encoding: str | None) -> Iterator[str]:
    """Whole lines, some thousands at a time. A byte-order mark outranks `encoding`."""
    marked, line = json.detect_encoding(stream.peek(4)[:4]), 1
    encoding = encoding if encoding and marked == "utf-8" else marked
    try:
        file = io.TextIOWrapper(stream, encoding, "surrogateescape")
        while text := file.read(_CHUNK) + file.readline():
            text.replace("\0", "\udc80").encode()  # Raises at the first byte that was no text.
            yield normalised(text).replace("\n\ufeff", "\n")  # Files that were joined each bring a mark.
            line += text.count("\n")
    except (UnicodeError, LookupError) as error:
        line += error.object.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
        advice = f"name its encoding, as in --encoding cp1252. If it is no text at all: {_FORMATS}"
        raise DataError(f"{path}:{line}: this is not {encoding.upper()} text; {advice}") from None


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip()], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        # Tab-separated files are often written with no quoting, and then a quote is part of a name.
        return line.split("\t") if delimiter == "\t" else [line]


def _delimiter_of(sample: Sequence[str]) -> str:
    """The one that gives most lines one width. Names often hold spaces, less often commas, and never tabs."""

    def fit(mark: str) -> tuple[bool, bool, int]:
        widths = [len(_fields(line.rstrip(mark), mark)) for line in sample]
        even = max(collections.Counter(width for width in widths if width > 2).values(), default=0)
        tabbed = mark == "\t" and sum(width > 1 for width in widths) > len(sample) / 2
        return tabbed, mark != " " and even > 0.8 * len(sample), even or -widths.count(1)

    return max("\t|;, ", key=fit)


def _delimited(text: str, delimiter: str) -> list[Any]:
    """Arrow reads lines of one width whose quotes enclose whole fields, and `csv` reads any others."""
    lines = "\n" + text if text.endswith("\n") else f"\n{text}\n"
    edged = lines.replace("\n", delimiter) if '"' in text or delimiter == " " else ""
    whole = edged.count('"') == 2 * edged.count(delimiter + '"') == 2 * edged.count('"' + delimiter)
    if whole and not (delimiter == " " and "  " in edged):
        names = list(
            map(str, range(min(len(_fields(lines[1 : lines.index("\n", 1)] + "_", delimiter)), _MOST_COLUMNS)))
        )
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text.encode()),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * _CHUNK),
                pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            if len(table) == lines.count("\n") - 1:
                return [column.combine_chunks() for column in table.columns]
    return _padded([_fields(line, delimiter)[:_MOST_COLUMNS] or [""] for line in lines[1:-1].split("\n")])


def _padded(rows: Sequence[Sequence[str | None]]) -> list[Any]:
    return [pa.array(column, pa.string()) for column in itertools.zip_longest(*rows, fillvalue="")]
