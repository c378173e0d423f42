"""Files, archives, data frames and rows, as blocks of Arrow's strings. Libraries parse them all."""

from __future__ import annotations

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import tarfile
import unicodedata
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import pyoxigraph as ox

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_ENDINGS = "txt|tsv|csv|nt", "parquet|sif|nq|ttl|trig"
_COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile
_FORMATS = "delimited text, Parquet, N-Triples, N-Quads and Turtle are read, alone or in a whole zip or tar archive"
_CHUNK, _MOST_COLUMNS = 1 << 20, 1000
_AS_TEXT = pyarrow.csv.ConvertOptions(column_types={f"f{column}": pa.string() for column in range(_MOST_COLUMNS)})
_BASE = "pag-ipu:/"  # Turtle needs one for relative IRIs, which are then given without it.


class DataError(ValueError):
    """A file that cannot be read as it is. The message names the cause, and the flag that mends it if one does."""


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


@contextlib.contextmanager
def sources(path: Path, **options: Any) -> Iterator[dict[str, Source]]:
    """The splits of a folder or an archive. One file is all "train"."""
    if path.is_file() and re.search(r"\.(xlsx?|ods|json|jsonl|jsonld|xml|rdf|owl|npz|pt)$", path.name.lower()):
        raise DataError(f"{path} is a {path.suffix} file, and only {_FORMATS}; save it as CSV or N-Triples")
    try:
        if path.is_file() and tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                yield _splits(path, {x.name: partial(tar.extractfile, x) for x in tar if x.isfile()}, **options)
        elif path.is_file() and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield _splits(path, {x: partial(archive.open, x) for x in archive.namelist()}, **options)
        else:
            names = [x.name for x in path.iterdir()] if path.is_dir() else [""]
            yield _splits(path, {x: partial(open, path / x, "rb") for x in names}, **options)
    except (*_DAMAGE, pa.ArrowException, RuntimeError) as error:  # zipfile raises the last for want of a password.
        raise DataError(f"{path} is, or holds, what is unreadable or not a whole file: {error}") from None


def _splits(path: Path, openers: dict[str, Any], encoding: Any = None, any_splits: bool = False) -> dict[str, Source]:
    def named(stem: str, ending: str) -> list[str]:
        pattern = rf"(.*/)?(?!\.|readme\.|license\.)({stem})(2id|-00000-of-00001)?\.({ending})(\.gz|\.bz2|\.xz)?"
        return [name for name in sorted(openers) if re.fullmatch(pattern, name.lower())]

    found = {"train": named("[^/]+", "|".join(_ENDINGS)) or [*openers]}
    for split, stem in _STEMS.items() if path.is_dir() or len(found["train"]) != 1 else ():
        # Plain endings and exact names beat the others.
        choices = (named(x, ending) for ending in _ENDINGS for x in (split, stem, f"[^/]+[-_.]({stem})"))
        found[split] = best = next(filter(None, choices), [])
        if len(best) > 1 or not best and (split == "train" or not any_splits):
            way = "name one file" if best or split == "train" else "give --split 0.9,0.05,0.05 to divide what is there"
            raise DataError(f"expected one of {split}.txt, {split}.tsv, {split}.csv in {path}, and found {best}; {way}")
    return {split: Source(Path(f"{path}/{x}"), openers[x], encoding) for split in found for x in found[split]}


class Source:
    """`blocks` gives lists of columns. By then `kind` is "text", with a row for each line, "rdf" or "rows"."""

    def __init__(self, data: Any, opener: Any = None, encoding: str | None = None) -> None:
        self.name, self.kind, self.literals, self._line = str(data) if opener else "the data", "rows", 0, 1
        self.header: list[str] = []
        blocks = self._file(data, opener, encoding) if opener else self._python(data)
        self.blocks = ([*map(pc.utf8_trim_whitespace, block)] for block in blocks if block)

    def _python(self, data: Any) -> Iterable[list[Any]]:
        if hasattr(data, "iloc") or hasattr(data, "__arrow_c_stream__"):
            # Pandas stores its index as a column, and numbers the columns that have no names.
            table = pa.table(data)
            table = table.drop_columns([x for x in table.column_names if x.startswith("__index_level_")])
            self.header = [] if all(map(str.isdecimal, table.column_names)) else table.column_names
            return ([*map(_as_text, batch.columns)] for batch in table.to_batches(_CHUNK) if len(batch))
        rows = (x if isinstance(x, Iterable) and not isinstance(x, (str, dict)) else [x] for x in data)
        # NaN is not equal to itself, and pandas' NA is neither.
        return [_columns(["" if x is None or str(x == x) != "True" else normalised(str(x)) for x in y] for y in rows)]

    def _file(self, path: Path, opener: Any, encoding: str | None) -> Iterator[list[Any]]:
        with opener() as raw, _COMPRESSIONS.get(path.suffix.lower(), contextlib.nullcontext)(raw) as stream:
            if stream.peek(5)[:5] == b"PAR1\x15":
                yield from self._python(pyarrow.parquet.ParquetFile(stream).read())
            elif first := next(rest := self._decoded(stream, encoding), ""):
                sample = [x for x in first.split("\n") if x.strip(' \t,;"') and x.lstrip()[:1] != "#"][:50]
                chunks, name, text = itertools.chain([first], rest), path.name.lower(), "\n".join(sample)
                is_turtle = bool(re.search(r"\.(ttl|trig)\b", name) or re.match(r"(?i) *@?(prefix .*:|base) *<", text))
                # Bare words that end in a full stop are no RDF.
                ended = len(re.findall(r"(?m)[\s>]\.\s*?(#.*)?$", text)) > len(sample) / 2 and re.search('[<"]', text)
                self.kind = "rdf" if is_turtle or ended or re.search(r"\.n[tq]\b", name) else "text"
                split = partial(_delimited, delimiter=max("\t|;, ", key=partial(_fit, sample)))
                yield from map(split, chunks) if self.kind == "text" else self._rdf(chunks, is_turtle)

    def _decoded(self, stream: Any, encoding: str | None) -> Iterator[str]:
        """Whole lines, some thousands at a time. A byte-order mark outranks `encoding`."""
        marked = json.detect_encoding(stream.peek(4)[:4])
        encoding = encoding if encoding and marked == "utf-8" else marked
        try:
            file = io.TextIOWrapper(stream, encoding, "surrogateescape")
            while text := file.read(_CHUNK) + file.readline():
                text.replace("\0", "\udc80").encode()  # Raises at the first byte that was no text.
                yield normalised(text).replace("\n\ufeff", "\n")  # Files that were joined each bring a mark.
                self._line += text.count("\n")
        except (UnicodeError, LookupError) as error:
            self._line += error.object.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
            advice = f"name its encoding, as in --encoding cp1252. If it is no text at all: {_FORMATS}"
            raise DataError(f"{self.name}:{self._line}: this is not {encoding.upper()} text; {advice}") from None

    def _rdf(self, chunks: Iterable[str], is_turtle: bool) -> Iterator[list[Any]]:
        form = ox.RdfFormat.TRIG if is_turtle else ox.RdfFormat.N_QUADS  # These include Turtle and N-Triples.
        labels: dict[Any, str] = {}

        def name(term: Any) -> str:
            # The parser gives Turtle's [] a long random label, and a run that resumes needs the same names.
            if is_turtle and isinstance(term, ox.BlankNode) and len(term.value) > 20:
                return labels.setdefault(term, f"_:{Path(self.name).name}#{len(labels)}")
            return str(term).strip("<>").replace(_BASE, "", 1) or "<>"

        for text in ["".join(chunks)] if is_turtle else chunks:
            # Escapes stay as they are written, as in the names that folders have stored.
            quads = ox.parse(re.sub(r"\\(?=[uU])", r"\\u005C", text), form, base_iri=_BASE, lenient=True)
            try:
                while block := list(itertools.islice(quads, 50_000)):
                    kept = [quad for quad in block if isinstance(quad.object, (ox.NamedNode, ox.BlankNode))]
                    self.literals += len(block) - len(kept)
                    yield _columns((name(x.subject), name(x.predicate), name(x.object)) for x in kept)
            except SyntaxError as error:
                line, cause = (error.lineno or 1) + (0 if is_turtle else self._line - 1), error.msg.partition(": ")[2]
                raise DataError(f"{self.name}:{line}: this is not N-Triples, N-Quads or Turtle: {cause}") from None


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip()], delimiter=delimiter, skipinitialspace=True, strict=True)) or [""]
    except csv.Error:
        # Tab-separated files are often written with no quoting, and then a quote is part of a name.
        return line.split("\t") if delimiter == "\t" else [line]


def _fit(sample: list[str], delimiter: str) -> tuple[bool, bool, int]:
    """How well it gives the lines one width. Names often hold spaces, less often commas, and never tabs."""
    widths = [len(_fields(line.rstrip(delimiter), delimiter)) for line in sample]
    even = max((widths.count(width) for width in widths if width > 2), default=0)
    tabbed = delimiter == "\t" and widths.count(1) < len(sample) / 2
    return tabbed, delimiter != " " and even > 0.8 * len(sample), even or -widths.count(1)


def _delimited(text: str, delimiter: str) -> list[Any]:
    """Arrow reads lines of one width whose quotes enclose whole fields, and `csv` reads any others."""
    unquoted = re.sub(rf'(?<![^{delimiter}\n])"[^"\n]*"(?![^{delimiter}\n])', "_", text) if '"' in text else text
    reading = pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=8 * _CHUNK)
    parsing = pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False)
    with contextlib.suppress(pa.ArrowInvalid):
        if '"' not in unquoted and not (delimiter == " " and "  " in f" {text}".replace("\n", " ")):
            table = pyarrow.csv.read_csv(pa.py_buffer(text.encode()), reading, parsing, _AS_TEXT)
            return [column.combine_chunks() for column in table.columns[:_MOST_COLUMNS]]
    return _columns(_fields(line, delimiter)[:_MOST_COLUMNS] for line in io.StringIO(text))


def _columns(rows: Iterable[Iterable[str]]) -> list[Any]:
    return [pa.array(column, pa.string()) for column in itertools.zip_longest(*rows, fillvalue="")]


def _as_text(column: Any) -> Any:
    """Empty for None, NaN and what is no name, such as a list."""
    text = (pa.nulls(len(column)) if pa.types.is_nested(column.type) else column).cast(pa.string())
    text = pc.if_else(pc.is_null(column, nan_is_null=True), None, text).fill_null("")
    # The NFC of Arrow 17 does not compose.
    return text if pc.all(pc.string_is_ascii(text)).as_py() else pa.array(map(normalised, text.to_pylist()))
