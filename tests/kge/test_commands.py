import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from pag_ipu import kge, ops
from pag_ipu.kge import model as model_module

FORMAT_1 = Path(__file__).parents[1] / "releases" / "976eb1b" / "kge" / "folder"
SMALL = ["--rank", "6", "--batch", "16", "--lr", "0.3"]


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "stored"))


def test_from_triples_to_answers(folder, tmp_path, command):
    trained = command(
        "train", folder, "--out", tmp_path / "out", *SMALL, "--epochs=30", "--negatives=64", "--replicas=2"
    )
    assert (trained["entities"], trained["relations"], trained["test_triples"]) == (102, 3, 17)
    assert trained["test_mrr_seen"] > 0.2
    assert "train.tsv: 271 triples, read as --columns h,r,t" in command.output
    assert command.output.count(", relation 'plus ") == 3
    assert command("evaluate", tmp_path / "out", folder) == pytest.approx(trained)
    found = command("predict", tmp_path / "out", "--tail", "e50", "--relation", "plus 2", "--top", 3)["predictions"]
    assert len(found) == 3 and found[0]["entity"] == "e48" and found[0]["score"] > found[1]["score"]


def test_format_1_is_read_and_exported(tmp_path, command, monkeypatch):
    assert command("export", FORMAT_1, "--out", tmp_path / "e.safetensors")["entities"] == 102
    with safe_open(tmp_path / "e.safetensors", "np") as file:
        entities, relations = (json.loads(file.metadata()[kind]) for kind in ("entities", "relations"))
        entity, relation = (file.get_tensor(name) @ np.kron([[1], [1j]], np.eye(2)) for name in ("entity", "relation"))
    scores = (entity.conj() @ (entity[entities.index("e7")] * relation[relations.index("plus 3")])).real
    (tmp_path / "queries.csv").write_text("e7,plus 3,?\n?,plus 1,e2\n")
    answers = command("predict", FORMAT_1, "--queries", tmp_path / "queries.csv", "--top", 2)
    best = [{"entity": entities[row], "score": pytest.approx(scores[row], 1e-5)} for row in np.argsort(-scores)[:2]]
    assert answers["predictions"][0] == best and answers["queries"][1]["tail"] == "e2"
    assert best[0]["score"] == pytest.approx(2.335445, 1e-5)

    monkeypatch.setattr(model_module, "_MOST_NAME_BYTES", 100)
    beside = command("export", FORMAT_1, "--out", tmp_path / "e.safetensors")["names"]
    assert json.loads(Path(beside).read_text()) == {"entities": entities, "relations": relations}


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("kge.json", lambda x: x.replace(b'"format": 1', b'"format": 3'), "upgrade pag_ipu"),
        ("kge.json", lambda x: x.replace(b'"rank": 2', b'"rank": 3'), "this model needs"),
        ("kge.json", lambda x: x[:50], "kge.json is damaged"),
        ("names.json", lambda x: x.replace(b"e17", b"x17"), "names.json is damaged"),
        ("weights.safetensors", lambda x: x[:-4] + b"abcd", "checksum"),
        ("triples.safetensors", lambda x: x[:-4], "truncated"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(name, change, words, stored, command):
    (stored / name).write_bytes(change((stored / name).read_bytes()))
    assert words in command("evaluate", stored)


def test_a_run_is_never_overwritten(folder, stored, command):
    before = {path.name: path.read_bytes() for path in stored.iterdir()}
    assert "has a run with --rank 2; match it" in command("train", folder, "--out", stored, "--rank", 3)
    assert "already past epoch 1" in command("train", folder, "--out", stored, "--epochs", 1)
    assert "has a run on other" in command("train", folder / "train.tsv", "--out", stored)
    assert "part of the model" in command("export", stored, "--out", stored / "weights.safetensors")
    assert {name: (stored / name).read_bytes() for name in before} == before
    (stored / "checkpoint.safetensors").unlink()
    assert "to go on from" in command("train", folder, "--out", stored)


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--rank", "0"], "--rank must be at least 1"),
        (["--lr", "nan"], "--lr must be at least 0"),
        (["--replicas", "0"], "--replicas must be at least 1"),
        (["--replicas", "1000000"], "--replicas can be at most 1,024"),
        (["--replicas", "500"], "--replicas can be at most 102 for 102 entities"),
        (["--warmup", "1"], "must be below 1"),
        (["--patience", "-1"], "--patience must be at least 0"),
        (["--negatives", "0", "--loss", "margin"], "--loss margin needs some"),
        (["--negatives", "0", "--remote"], "--remote needs --negatives"),
        (["--split", "0,0.5,0.5"], "no triples to train on"),
        (["--features", __file__], "--features must be an .npz file"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, words, folder, tmp_path, command):
    assert words in command("train", folder, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_format_1_goes_on_training_on_other_replicas(folder, stored, command):
    before = command("evaluate", stored)
    after = command("train", folder, "--out", stored, "--epochs", 20, "--replicas", 3)
    assert "resuming from step 102" in command.output and after["valid_mrr"] > before["valid_mrr"]


@pytest.mark.slow
def test_the_best_model_is_kept_and_training_stops_early(folder, tmp_path, command, monkeypatch):
    ranks, kept = iter([4, 2, 3, 5, 1]), []

    def scripted(model, triples):
        kept.append(model.weights()["entity"])
        return np.array([next(ranks)])

    monkeypatch.setattr(kge.Model, "ranks", scripted)
    for _ in range(2):
        model = kge.train(folder, tmp_path / "out", rank=2, epochs=9, patience=2)
    assert len(kept) == 4 and np.array_equal(model.weights()["entity"], kept[1])


@pytest.mark.slow
def test_a_scorer_of_ones_own_with_features(folder, tmp_path):
    def score(head, relation, tail):
        return -ops.sum((head + relation - tail) ** 2, -1)

    angles = 2 * np.pi * np.arange(101) / 101
    np.savez(
        tmp_path / "f.npz", names=[f"e{i}" for i in range(101)], features=np.stack([np.cos(angles), np.sin(angles)], 1)
    )
    options = {"model": score, "rank": 4, "batch": 64, "epochs": 3, "replicas": 2}
    kge.train(folder, tmp_path / "out", features=tmp_path / "f.npz", **options).close()
    # The features give away each entity's place in the ring. Three epochs are too few to learn that without them.
    models = kge.load(tmp_path / "out", model=score), kge.train(folder, **options)
    helped, alone = (model.ranks(model.graph.splits["test"]).mean() for model in models)
    assert helped < alone / 2
    with pytest.raises(ValueError, match="scorer of your own"):
        kge.load(tmp_path / "out")


@pytest.mark.slow
def test_one_file_is_evaluated_on_the_split_that_training_made(folder, tmp_path, command):
    trained = command(
        "train", folder / "train.tsv", "--out", tmp_path / "out", "--rank=2", "--epochs=1", "--split=.8,.1,.1"
    )
    assert trained["test_triples"] == 27 and command("evaluate", tmp_path / "out", folder / "train.tsv") == trained
    assert command("evaluate", tmp_path / "out", folder / "valid.txt")["test_triples"] == 16


@pytest.mark.slow
def test_ctrl_c_and_a_kill_resume_to_the_same_result(folder, tmp_path, command):
    flags = [*SMALL, "--epochs=60", "--negatives=16", "--replicas=2", "--patience=0"]
    expected = command("train", folder, "--out", tmp_path / "whole", *flags)
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        line = [sys.executable, "-m", "pag_ipu", "kge", "train", folder, "--out", tmp_path / "out", *flags]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, text=True, env={**os.environ, "TQDM_DISABLE": "1"}
        ) as process:
            next(line for line in process.stdout if "valid MRR" in line)
            process.send_signal(number)
            process.communicate()
        assert process.returncode == status
    assert command("train", folder, "--out", tmp_path / "out", "--replicas=2", "--patience=0") == expected
    assert "resuming" in command.output
