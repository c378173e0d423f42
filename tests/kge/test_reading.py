import gzip

import numpy as np
import pytest

from pag_ipu import kge
from pag_ipu.kge import files, reading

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
    assert named(read(tmp_path, gzip.compress(text.encode()), "triples.csv.gz")) == TRIPLES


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
    ],
)
def test_other_layouts_give_the_same_graph(text, options, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 100)
    assert named(read(tmp_path, text, **options)) == set(RING)


@pytest.mark.parametrize(
    "data, words",
    [
        (b"a\tb\tc\n\na\tb\n", "triples.txt:3: a row must"),
        (b"a,,c\n", "triples.txt:1"),
        (b"a,b,c\na,b,c,d\n", "triples.txt:2.*--columns"),
        (ring("{h},{r},{t}") + "a,b\n", "triples.txt:25"),
        (b"Exported last week\na,b,c\nd,e,f\n", "triples.txt:1.*--header"),
        (b"a,b,c\n\xe9,b,c", ":2: this is not UTF-8"),
        ("a,b,c\n".encode("utf-16-le"), ":1: this is not UTF-8"),
        (b"", "no triples"),
        ("drug,effect,protein\n" + ring("{h},{r},{t}"), "looks like a header.*--header"),
        ("source,target,e1\n" + ring("{h},{t},{r}"), "looks like a header"),
        (ring("{h},x{t},{r}"), "which column is the relation.*--columns h,t,r"),
        (ring("{h} {t} {r}").replace("e", "").replace("r", ""), "which column is the relation"),
        (ring("<{h}> <{r}> <{t}> .") + "<a> <b> .\n", ":25: this is not a line of N-Triples"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(data, words, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 100)
    with pytest.raises(kge.DataError, match=words):
        read(tmp_path, data)


def test_a_row_that_starts_with_a_hash_is_no_comment(tmp_path):
    assert ("#1", "r0", "e1") in named(read(tmp_path, "# A note\n#1,r0,e1\n" + ring("{h},{r},{t}")))


def test_half_a_gzip_file_is_refused(tmp_path):
    with pytest.raises(kge.DataError, match="not a whole gzip file"):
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
    assert len(graph.notes) == 2 and "--columns h,t,r" in graph.notes[0]
    assert len(graph.entities) == 13 and len(graph.without_unseen().entities) == 12


def test_a_split_ignores_order_and_repeats():
    first, second = (kge.read_graph(rows, split=(0.5, 0.25, 0.25)) for rows in (RING, RING[::-1] + RING))
    np.testing.assert_equal(first.splits, second.splits)
    assert [len(x) for x in first.splits.values()] == [12, 6, 6] and named(first) == set(RING)


def test_distinct_triples_are_in_order():
    triples = np.random.default_rng(0).choice(np.int32([0, 1, 70_000, 2**31 - 1]), (100, 3))
    np.testing.assert_array_equal(reading.distinct(triples), np.unique(triples, axis=0))


@pytest.mark.parametrize("options", [{"split": "0.9,0.2,0.1"}, {"split": "most"}, {"columns": "h,h,t"}])
def test_bad_options_name_their_flag(options, tmp_path):
    with pytest.raises(kge.DataError, match=f"--{next(iter(options))} must"):
        read(tmp_path, ring("{h},{r},{t}"), **options)


@pytest.mark.parametrize(
    "text", ["a b\tr\n\tr\tc\n", "a b,r,?\n?,r,c\n", "tail;head;relation\n;a b;r\nc;;r\n", '"a b" r\n? r c']
)
def test_queries(text, tmp_path):
    (tmp_path / "q").write_text(text)
    assert kge.read_queries(tmp_path / "q") == [("a b", "r", None), (None, "r", "c")]
    (tmp_path / "q").write_text("a,r,?\na,r,c\n")
    with pytest.raises(kge.DataError, match="q:2: a query must"):
        kge.read_queries(tmp_path / "q")
