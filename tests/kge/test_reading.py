import bz2
import csv
import gzip
import lzma
import re
import shutil

import numpy as np
import pyarrow as pa
import pytest

from pag_ipu import kge
from pag_ipu.kge import files, splits

TRIPLES = {("New York", "is in", "NA"), ("007", "1.0", "Zoë, Jr")}
RING = [(f"e{h}", f"r{r}", f"e{(h + r + 1) % 12}") for h in range(12) for r in range(2)]


def named(graph, *splits):
    triples = np.concatenate([graph.splits[split] for split in splits or graph.splits])
    return {(graph.entities[h], graph.relations[r], graph.entities[t]) for h, r, t in triples}


def read(tmp_path, text, name="triples.txt", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return kge.read_graph(tmp_path / name, **options)


def ring(form):
    return "".join(form.format(h=h, r=r, t=t) + "\n" for h, r, t in RING)


@pytest.mark.parametrize(
    "text",
    [
        "New York\tis in\tNA\n007\t1.0\tZoë, Jr",
        '\ufeffHead,Relation,Tail\r\n\r\nNew York, is in ,NA\r\n"007","1.0","Zoë, Jr"\r\n,,\r\n',
        "subject;object;predicate;\rNew York;NA;is in;\r007;Zoe\u0308, Jr;1.0;\r",
        "id\thead\trelation\ttail\tnote\n1\tNew\u00a0York\tis in\tNA\tchecked\n2\t007\t1.0\tZoë, Jr\t\n",
        '"New York" "is in" NA\n007   1.0 "Zoë, Jr"\n',
        "New York | is in | NA\n007 | 1.0 | Zoë, Jr\n",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    assert named(read(tmp_path, text)) == TRIPLES
    for ending, library in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        assert named(read(tmp_path, library.compress(text.encode()), f"triples.csv.{ending}")) == TRIPLES
    for encoding in ("utf-16", "utf-32", "utf-8-sig"):
        assert named(read(tmp_path, text.lstrip("\ufeff").encode(encoding), encoding="cp1252")) == TRIPLES


def test_another_encoding_is_named(tmp_path):
    assert named(read(tmp_path, "Zoë;kennt;René".encode("cp1252"), encoding="cp1252")) == {("Zoë", "kennt", "René")}


@pytest.mark.parametrize(
    "name", ['"Weird Al" Yankovic', '12" single', '"open', "(-)-menthol", "#1", "<b>", "_x", "NaN"]
)
def test_odd_names_in_a_tabbed_file_are_kept(name, tmp_path):
    assert named(read(tmp_path, f"{name}\tr0\te1\n" + ring("{h}\t{r}\t{t}"))) == {(name, "r0", "e1"), *RING}


def test_rows_written_by_the_csv_module_come_back(tmp_path, monkeypatch):
    """Small chunks, so that some go to Arrow and some do not."""
    monkeypatch.setattr(files, "_CHUNK", 60)
    rng = np.random.default_rng(0)
    for delimiter in "\t,;| " * 6:
        quoting, pieces = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), list('ab ",;|é')
        rows = [["".join(["x", *rng.choice(pieces, rng.integers(3)), "y"]) for _ in "hrt"] for _ in range(40)]
        with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter, quoting=int(quoting)).writerows([["head", "relation", "tail"], *rows])
        assert named(kge.read_graph(tmp_path / "rows.csv")) == set(map(tuple, rows))


@pytest.mark.parametrize(
    "text, options",
    [
        (ring("{h}\t{t}\t{r}"), {}),
        (ring("{r} {h} {t}"), {}),
        ("# Exported: today\n#\n# head\ttail\trelation\n" + ring("{h}\t{t}\t{r}"), {}),
        ("source,target,label\n" + ring("{h},{t},{r}"), {}),
        ("head,relation,tail,label\n" + ring("{h},{r},{t},1"), {}),
        ("head,head_type,relation,tail,tail_type\n" + ring("{h},x,{r},{t},y"), {}),
        (ring("<{h}>\t<{r}>\t<{t}> ."), {}),
        (ring("{h} {r} {t} ."), {}),
        ("# a dump\n" + ring("<{h}> <{r}> <{t}>. # note") + '<e1> <label> "One, \\"two\\" ."@en .\n', {}),
        (ring("{t},0.5,{r},{h}"), {"columns": "t,_,r,h"}),
        ("drug,protein,effect\n" + ring("{h},{t},{r}"), {"columns": "h,t,r", "header": True}),
        ("24\n" + ring("{h} {t} {r}"), {"header": True}),
        ("edge_id,source,target,edge_type\n" + ring("{h}{r},{h},{t},{r}"), {}),
        ("head,relation,tail,source\n" + ring("{h},{r},{t},atlas"), {}),
        ("source,subject,target,relation\n" + ring("{h},maths,{t},{r}"), {}),
        ("subject_label,subject,predicate,object\n" + ring("x,{h},{r},{t}"), {}),
        ("source\tmetaedge\ttarget\n" + ring("{h}\t{r}\t{t}"), {}),
        (":START_ID,:END_ID,:TYPE\n" + ring("{h},{t},{r}"), {}),
        ("#,head,relation,tail\n" + ring("1,{h},{r},{t}"), {}),
        ("sep=;\nA ring of twelve;;\n;;\nHead;Relation;Tail\n" + ring("{h};{r};{t}\n;;"), {}),
        (2 * ("\ufeffhead,relation,tail\n" + ring("{h},{r},{t}")), {}),
        ("| head | relation | tail |\n|---|:-:|---|\n" + ring("| {h} | {r} | {t} |"), {}),
        (ring("{h}\t{r}\t{t}") + "---\t---\t---\n=========\n", {}),
        ("# a comment\n# and another one here\n" + ring("{h}  {r}  {t}"), {}),
        (ring("<{h}> <{r}> <{t}> <graph> ."), {}),
        ("@prefix : <> .\n" + ring(":{h} :{r} :{t} ;\n  :name 'x' ."), {}),
    ],
)
def test_other_layouts_give_the_same_graph(text, options, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 100)
    assert named(read(tmp_path, text, **options)) == set(RING)


@pytest.mark.parametrize(
    "data, words",
    [
        (b"a\tb\tc\n\na\tb\n", "triples.txt:3: .* lacks a head, a relation or a tail"),
        (b'a,b,c\n"two\nlines",b,c\nd,b,c\ne,b,c', ":2: .* has a quote"),
        ('e1 name "One" .\n' + ring("{h} {r} {t} ."), ":1: this is not N-Triples"),
        (b"a,,c\n", "triples.txt:1"),
        (b"a,b,c\na,b,c,d\n", "triples.txt:2.*--columns h,r,t,_"),
        (ring("{h},{r},{t}") + "a,b\n", "triples.txt:25"),
        (b"Exported last week\na,b,c\nd,e,f\n", "triples.txt:1.*--header"),
        (b"a,b,c\n\xe9,b,c", ":2: this is not UTF-8 text.*--encoding"),
        (b"PK\3\4\24\0\0\0", "whole zip or tar"),
        (b"", "no triples"),
        (b"head,relation,tail\n", "no triples"),
        ("drug,effect,protein\n" + ring("{h},{r},{t}"), "(?s)looks like a header.*--header"),
        (2 * ("drug,effect,protein\n" + ring("{h},{r},{t}")), "looks like a header"),
        ("source,target,e1\n" + ring("{h},{t},{r}"), "looks like a header"),
        (ring("{h},x{t},{r}"), "(?s)which column is the relation.*--columns h,t,r"),
        (ring("{h} {t} {r}").replace("e", "").replace("r", ""), "which column is the relation"),
        (ring("<{h}> <{r}> <{t}> .") + "<a> <b> .\n", ":25: this is not N-Triples"),
        ("@prefix : <x:> .\n:a :b :c .\n:a un:known :c .", ":3: this is not .*Turtle"),
        (ring("{h},{r},{t}") + "head,relation,tail\n", ":25: .* is a header below"),
        ("head,relation,tail\n" + ring("{h},{r},{t}") + "source,target,type\n", ":26: .* is a header below"),
        ("head,relation,tail,a\n" + ring("{h},{r},{t},1") + "Head_ID,Tail_ID,Rel_ID,b\n", ":26: .* is a header below"),
        ("edge_id,source,target\n0,a,b\n1,b,c\n2,c,a\n", "looks like a header"),
        (ring("({h}, {r}, {t}),"), ":1: .* in brackets"),
        (ring("<{h}, {r}, {t}>"), ":1: .* in brackets"),
        (ring('["{h}", "{r}", "{t}"]'), ":1: .* in brackets"),
        (ring("{h},{r},{t}") + "(e1,r0,e2)\n", ":25: .* in brackets"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(data, words, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 100)
    with pytest.raises(kge.DataError, match=words):
        read(tmp_path, data)


def test_a_row_that_starts_with_a_hash_is_no_comment(tmp_path):
    assert ("#1", "r0", "e1") in named(read(tmp_path, "# A note\n#1,r0,e1\n" + ring("{h},{r},{t}")))


def test_half_a_gzip_file_is_refused(tmp_path):
    with pytest.raises(kge.DataError, match="not a whole file"):
        read(tmp_path, gzip.compress(ring("{h},{r},{t}").encode())[:-20], "triples.gz")


def test_a_folder_keeps_its_splits_and_each_file_its_columns(tmp_path):
    (tmp_path / "words-train.txt").write_text(ring("{h}\t{t}\t{r}"))
    (tmp_path / "test.csv").write_text("e1,r0,new\n")
    with pytest.raises(kge.DataError, match="expected one of valid.txt, valid.tsv, valid.csv.*--split"):
        kge.read_graph(tmp_path)
    assert [len(x) for x in kge.read_graph(tmp_path, split="0.6,0.2,0.2").splits.values()] == [15, 5, 5]
    (tmp_path / "dev.tsv").write_text("e3\te9\tr1\n")
    graph = kge.read_graph(tmp_path)
    assert [named(graph, split) for split in graph.splits] == [set(RING), {("e3", "r1", "e9")}, {("e1", "r0", "new")}]
    assert [re.search("--columns (.{5})", note)[1] for note in graph.notes] == ["h,t,r", "h,t,r", "h,r,t"]


@pytest.mark.parametrize(
    "text",
    [
        ring("{h}\t{r}\t{t}\t2014-01-01\t0"),
        ring("7,{h},{t},{r},0.5"),
        ring("{h};{r};{t};0,5;1,5"),
        ring("| {h} | {r} | {t} |"),
        "drug,effect,protein,weight\n" + ring("{h},{r},{t},1"),
        "target,verb,source\n" + ring("{t},{r},{h}"),
        "source,target,kind,weight\n" + ring("{h},{t},{r},1"),
        "Source,Target,Type,Label\n" + ring("{h},{t},Directed,{r}"),
        "head_id,head_name,relation,tail_id,tail_name\n" + ring("1,{h},{r},2,{t}"),
        "rel_id,source,target,type\n" + ring("{h}{r},{h},{t},{r}"),
    ],
)
def test_advice_shows_rows_and_works_when_pasted(text, tmp_path):
    with pytest.raises(kge.DataError, match="(?s)It begins.*'e0'") as refusal:
        read(tmp_path, text)
    header, columns = re.search(r"give (--header )?--columns (\S+)", str(refusal.value)).groups()
    assert named(read(tmp_path, text, columns=columns, header=header and True)) == set(RING)


def test_a_first_row_of_header_letters_is_a_triple_if_others_have_its_relation(tmp_path):
    rows = [("e1", "r", "e2"), ("e2", "r", "e3"), ("e3", "r", "e1")]
    assert named(kge.read_graph(rows)) == named(read(tmp_path, "\n".join(map(" ".join, rows)))) == set(rows)


def test_rdf_names_are_the_same_each_time(tmp_path):
    text = '<caf\\u00e9> <p> _:b .\n<a> <p> "\\u00e9 \\\\u" .\n'
    graph = read(tmp_path, text, "a.nt")
    assert named(graph) == {("caf\\u00e9", "p", "_:b")} and "1 triples end in a literal" in graph.notes[0]
    assert named(read(tmp_path, text, "a.ttl")) == named(graph)
    turtle = "PREFIX : <x:>\n:a :p [ :q :b ], [ :q :c ] ."
    first, second = (named(read(tmp_path, turtle, "a.ttl")) for _ in range(2))
    assert first == second and len(first) == 4


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_an_archive_is_read_as_its_folder_is(kind, folder, tmp_path):
    (folder / "README.txt").write_text("A ring")
    (folder / "._train.txt").write_bytes(b"\0\5")
    archive = shutil.make_archive(tmp_path / "data", kind, tmp_path, folder.name)
    np.testing.assert_equal(kge.read_graph(archive).splits, kge.read_graph(folder).splits)
    for name in ("valid.txt", "test.txt"):
        (folder / name).unlink()
    archive = shutil.make_archive(tmp_path / "data", kind, folder)
    np.testing.assert_equal(kge.read_graph(archive).splits, kge.read_graph(folder / "train.tsv").splits)


def test_openke_has_a_count_and_the_relation_last(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}2id.txt").write_text("3\n0 1 2\n1 2 0\n2 0 1\n")
    assert named(kge.read_graph(tmp_path)) == {("0", "2", "1"), ("1", "0", "2"), ("2", "1", "0")}


def test_tables_and_frames(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(RING, columns=["subject", "predicate", "object"]).sample(frac=1, random_state=0)
    frame = frame.assign(tags=[["a"]] * 24).astype({"predicate": "category"})[
        ["object", "tags", "predicate", "subject"]
    ]
    frame.to_parquet(tmp_path / "ring")
    for data in (
        frame,
        pa.table(frame),
        tmp_path / "ring",
        pandas.DataFrame(RING).iloc[::-1].iloc[[1, 0, *range(2, 24)]],
    ):
        assert named(kge.read_graph(data)) == set(RING)
    assert named(kge.read_graph(pa.table({"h": [7], "r": [" e\u0301"], "t": [8]}))) == {("7", "é", "8")}
    for missing in (None, float("nan")):
        with pytest.raises(kge.DataError, match="row 1: .* None and NaN"):
            kge.read_graph(pa.table({"h": [1.0, missing], "r": ["a", "a"], "t": [2, 3]}))


def test_rows_from_python_take_the_options_of_files():
    rows = [("drug", "weight", "protein", "effect"), *((h, None, t, r) for h, r, t in RING)]
    assert named(kge.read_graph(iter(rows), columns="h,_,t,r", header=True)) == set(RING)
    assert named(kge.read_graph([("tail", "relation", "head"), *(row[::-1] for row in RING)])) == set(RING)
    assert named(kge.read_graph(np.array([[1, 2, 3]]))) == {("1", "2", "3")}
    for row in [(None, "r", "t"), ("h", float("nan"), "t"), (None,) * 3, ("a", "b"), "abc", ("", "", ""), 7]:
        with pytest.raises(kge.DataError, match="row 24: "):
            kge.read_graph([*RING, row])


def test_names_are_numbered_in_order():
    rng = np.random.default_rng(0)
    for prefix in ("", "http://example.org/é"):
        names = [prefix + "".join(rng.choice(list("aé😀"), rng.integers(1, 12))) for _ in range(300)]
        graph = kge.read_graph([(name, "r", names[0]) for name in names])
        assert graph.entities == sorted(set(names)) and named(graph) == {(name, "r", names[0]) for name in names}


def test_a_split_ignores_order_and_repeats():
    first, second = (kge.read_graph(rows, split=(0.5, 0.25, 0.25)) for rows in (RING, RING[::-1] + RING))
    np.testing.assert_equal(first.splits, second.splits)
    assert [len(x) for x in first.splits.values()] == [12, 6, 6] and named(first) == set(RING)


@pytest.mark.parametrize("largest", [2_000_000, 2**31 - 1])
def test_distinct_triples_are_in_order(largest):
    triples = np.random.default_rng(0).choice(np.int32([0, 1, 70_000, largest]), (100, 3))
    np.testing.assert_array_equal(splits.distinct(triples), np.unique(triples, axis=0))


@pytest.mark.parametrize("options", [{"split": "0.9,0.2,0.1"}, {"split": "most"}, {"columns": "h,h,t"}])
def test_bad_options_name_their_flag(options, tmp_path):
    with pytest.raises(kge.DataError, match=f"--{next(iter(options))} must"):
        read(tmp_path, ring("{h},{r},{t}"), **options)


@pytest.mark.parametrize(
    "text",
    [
        "# to do\nhead,relation,tail\na b,r\n?,r,c",
        "a b\tr\n\tr\tc\n",
        "a b,r,?\n?,r,c\n",
        "tail;head;relation\n;a b;r\nc;;r\n",
        '"a b" r\n? r c',
    ],
)
def test_queries(text, tmp_path):
    (tmp_path / "q").write_text(text)
    assert kge.read_queries(tmp_path / "q") == [("a b", "r", None), (None, "r", "c")]
    (tmp_path / "q").write_text("a,r,?\na,r,c\n")
    with pytest.raises(kge.DataError, match="q:2: a query must"):
        kge.read_queries(tmp_path / "q")
