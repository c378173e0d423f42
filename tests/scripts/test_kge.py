import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import train_kge
from kge.ranking import filtered_rank
from kge.triples import DataError, read_graph, read_triples

from tests.graphs import live_ops, step_of

TRIPLES = [("New York", "is in", "NA"), ("007", "1.0", "Zoë, Jr")]
SMALL = ["--rank", "6", "--batch", "16", "--lr", "0.3"]


@pytest.fixture
def folder(tmp_path):
    """101 entities in a ring, with relations that step around it."""
    triples = [f"e{i}\tplus {step}\te{(i + step) % 101}\n" for i in range(101) for step in (1, 2, 3)]
    for split, rows in {"valid": triples[::20], "test": triples[1::20] + ["e1\tplus 1\tnew\n"]}.items():
        (tmp_path / f"{split}.txt").write_text("".join(rows))
    (tmp_path / "train.tsv").write_text("".join(row for i, row in enumerate(triples) if i % 20 > 1))
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "New York\tis in\tNA\n007\t1.0\tZoë, Jr",
        '\ufeffHead,Relation,Tail\r\n\r\nNew York, is in ,NA\r\n"007","1.0","Zoë, Jr"\r\n,,\r\n',
        "subject;object;predicate;\rNew York;NA;is in;\r007;Zoe\u0308, Jr;1.0;\r",
        "id\thead\trelation\ttail\tnote\n1\tNew\u00a0York\tis in\tNA\tchecked\n2\t007\t1.0\tZoë, Jr\t\n",
        '"New York" "is in" NA\n007   1.0 "Zoë, Jr"\n',
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "train.csv").write_bytes(text.encode())
    assert list(read_triples(tmp_path / "train.csv")) == TRIPLES


@pytest.mark.parametrize(
    "data, words",
    [
        (b"a\tb\tc\n\na\tb\n", "train.tsv:3: a row must"),
        (b"a,,c\n", "train.tsv:1"),
        (b"a,b,c\na,b,c,d\n", "train.tsv:2"),
        (b"Exported last week\na,b,c\nd,e,f\n", "train.tsv:1"),
        (b"a,b,c\n\xe9,b,c", ":2: this is not UTF-8"),
        (b"", "no triples"),
    ],
)
def test_a_bad_row_names_its_file_and_line(data, words, folder):
    (folder / "train.tsv").write_bytes(data)
    with pytest.raises(DataError, match=words):
        read_graph(folder)


def test_a_missing_file_says_what_was_expected(folder, capsys):
    (folder / "valid.txt").unlink()
    assert train_kge.main([str(folder)]) == 2
    assert "expected one of valid.txt, valid.tsv, valid.csv" in capsys.readouterr().err


def test_ranks_are_filtered_and_ties_get_their_mean():
    assert filtered_rank(np.array([9, 9, 5, 5, 5, 1]), 2, [0, 2]) == 3


def figures(output):
    return [*map(float, re.findall(r"loss ([\d.]+)\n", output)), *json.loads(output.splitlines()[-1]).values()]


@pytest.mark.parametrize(
    "options",
    [["--model", "complex"], pytest.param(["--model", "transe", "--negatives", "32"], marks=pytest.mark.slow)],
)
def test_one_replica_and_four_give_the_same_run(options, folder, capsys):
    outputs = []
    for replicas in "14":
        assert train_kge.main([str(folder), *SMALL, *options, "--epochs", "4", "--replicas", replicas]) == 0
        outputs.append(capsys.readouterr().out)
    assert "1 test triples name something unseen" in outputs[0]
    alone, sharded = map(figures, outputs)
    assert alone[3] < 0.8 * alone[0]
    np.testing.assert_allclose(sharded, alone, rtol=2e-3)


@pytest.mark.emulator_only("it lists the graph's ops")
@pytest.mark.parametrize("model", ["complex", "transe"])
@pytest.mark.parametrize("negatives", [0, 8])
def test_no_replica_holds_the_whole_table(model, negatives, folder):
    args = train_kge.parse(
        [str(folder), "--replicas=4", "--rank=50", "--batch=4", f"--model={model}", f"--negatives={negatives}"]
    )
    trainer, scorer = train_kge.make_trainer(read_graph(folder), args)
    programs = [
        step_of(trainer, np.zeros((4, 3), int), np.zeros(negatives, int) if negatives else None, False),
        trainer.compile(scorer.predict)._prepare([np.zeros((4, 1, 3), int)], {})[0].executable,
    ]
    largest = max(np.prod(spec.shape) for each in programs for op in live_ops(each) for spec in op.inputs + op.outputs)
    assert largest < trainer.params["entity"].size / 3


def start(folder, *launcher):
    options = [*SMALL, "--epochs", "40", "--replicas", "4", "--checkpoint", folder / "run.safetensors"]
    command = [*(launcher or [sys.executable]), train_kge.__file__, folder, *options]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env={**os.environ, "TQDM_DISABLE": "1"}
    )


def first_epoch(process):
    return next(line for line in process.stdout if line.startswith("epoch"))


def unbroken_result(folder):
    result = start(folder).communicate()[0].splitlines()[-1]
    (folder / "run.safetensors").unlink()
    return json.loads(result)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_resumes_to_the_same_result(folder):
    expected, process = unbroken_result(folder), start(folder)
    first_epoch(process)
    process.send_signal(signal.SIGINT)
    assert "saved to" in process.communicate()[1] and process.returncode == 130
    output = start(folder).communicate()[0]
    assert "resuming" in output and json.loads(output.splitlines()[-1]) == expected


def children(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


@pytest.mark.slow
@pytest.mark.emulator_only("pag-ipu run is the emulator")
@pytest.mark.parametrize("victim", [0, 1])
def test_two_processes_survive_a_killed_rank_and_give_the_one_process_result(victim, folder):
    launcher = [sys.executable, "-m", "pag_ipu", "run", "--processes", "2"]
    expected, process = unbroken_result(folder), start(folder, *launcher)
    with contextlib.closing(process.stdout):
        first_epoch(process)
        ranks = children(process)
        os.kill(ranks[victim], signal.SIGKILL)
        assert f"rank {victim} was killed by SIGKILL" in process.communicate(timeout=60)[1]
    assert process.returncode and not any(Path(f"/proc/{rank}").exists() for rank in ranks)
    output = start(folder, *launcher).communicate()[0]
    assert "resuming" in output and json.loads(output.splitlines()[-1]) == pytest.approx(expected, abs=1e-3)
