"""What releases stored for knowledge graphs. The files are frozen: mend the library instead.

Those of 976eb1b were trained on `write_ring`, with the flags and figures in `runs.json`. The script saved its first
checkpoint after two epochs, and went on from it to the later one after four.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from pag_ipu import kge
from tests.kge.conftest import command, folder  # noqa: F401

FIRST, SECOND = Path(__file__).parent / "8263556" / "checkpoints", Path(__file__).parent / "976eb1b" / "kge"
RUNS = json.loads((SECOND / "runs.json").read_text())


def test_a_folder_of_format_1_opens_whole(folder):  # noqa: F811
    def named(graph):
        splits = graph.splits.items()
        return {k: [(graph.entities[h], graph.relations[r], graph.entities[t]) for h, r, t in x] for k, x in splits}

    with kge.load(SECOND / "folder") as model:
        assert named(model.graph) == named(kge.read_graph(folder))
        assert model.recipe.as_json() == {**json.loads((SECOND / "folder/kge.json").read_text())["recipe"], "warmup": 0}
        np.testing.assert_equal(model.weights(), load_file(SECOND / "folder" / "weights.safetensors"))
        assert model.evaluate() == pytest.approx(RUNS["folder"]["figures"])


def test_a_folder_of_format_2_opens_whole():
    """It was trained as that of format 1 was."""
    stored = Path(__file__).parent / "a9dcedb" / "kge"
    with kge.load(stored) as model:
        assert model.recipe.as_json() == json.loads((stored / "kge.json").read_text())["recipe"]
        np.testing.assert_equal(model.weights(), load_file(stored / "weights.safetensors"))
        assert model.evaluate() == pytest.approx(RUNS["folder"]["figures"])


def test_a_folder_of_format_1_is_brought_to_format_2_when_it_resumes(folder, command, tmp_path):  # noqa: F811
    run = shutil.copytree(SECOND / "folder", tmp_path / "run")
    figures = command("train", folder, "--out", run, *RUNS["folder"]["flags"].split())
    assert "resuming from step 102" in command.output and figures == pytest.approx(RUNS["folder"]["figures"])
    assert json.loads((run / "kge.json").read_text())["format"] == 2


@pytest.mark.parametrize("name", ["script", *(pytest.param(x, marks=pytest.mark.slow) for x in ("complex", "transe"))])
def test_a_checkpoint_of_the_script_is_taken_over(name, folder, command, tmp_path):  # noqa: F811
    place, data = (SECOND, folder) if name == "script" else (FIRST, FIRST / "graph")
    run = (RUNS if name == "script" else json.loads((FIRST / "kge.json").read_text()))[name]
    path = shutil.copy(place / f"{name}.safetensors", tmp_path)
    line = ["train", data, "--out", tmp_path / "run", "--checkpoint", path, *run["flags"].split(), "--epochs", 4]
    # Without validation the last model is kept, as the script kept it.
    figures = command(*line, "--validate-every", 0)
    assert "resuming from step 12" in command.output
    assert ("leaves out the triples" in command.output) == bool(run["figures"]["test_unseen"])
    expected = {key: value for key, value in run["figures"].items() if key != "test_unseen"}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    arrays = load_file(path)
    for key, expected in load_file(place / f"{name}_later.safetensors").items():
        np.testing.assert_allclose(arrays[key], expected, 0, 1e-4 * np.abs(expected).max(), err_msg=key)
    assert command(*line) == figures and "resuming from step 24" in command.output
