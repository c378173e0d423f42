"""Programs and checkpoints from each release still work. A release's folder is frozen: mend the library instead."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]
PROGRAMS = sorted(Path(__file__).parent.glob("*/programs/*.py"))
CHECKPOINTS = Path(__file__).parent / "8263556" / "checkpoints"
QUICK = {"readme", "trainer_members", "compile_options", "writes"}


@pytest.mark.parametrize(
    "program",
    [pytest.param(path, marks=[] if path.stem in QUICK else [pytest.mark.slow]) for path in PROGRAMS],
    ids=lambda path: f"{path.parents[1].name}-{path.stem}",
)
def test_program(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(program), run_name="__main__")


def assert_same_run(path, released, tolerance):
    """Two checkpoints have the same counters and settings, and arrays within a fraction of each one's largest entry."""
    headers = []
    for file in (path, released):
        with safe_open(file, "np") as opened:
            header = json.loads(opened.metadata()["pag_ipu"])
        headers.append([header[key] for key in ("optimizer", "settings", "step", "skipped_steps", "seed")])
    assert headers[0] == headers[1]
    arrays = load_file(path)
    for name, expected in load_file(released).items():
        assert arrays[name].dtype == expected.dtype, name
        np.testing.assert_allclose(arrays[name], expected, 0, tolerance * np.abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_float16_run_with_state_a_remote_table_and_a_sharded_optimiser_loads(replicas, tmp_path):
    program = runpy.run_path(str(CHECKPOINTS / "float16.py"))
    trainer = program["make_trainer"](replicas)
    assert trainer.load(CHECKPOINTS / "float16.safetensors") == {"note": "naïve", "next_batch": 5}
    assert (trainer.step_count, trainer.skipped_steps, trainer.loss_scale, trainer.lr) == (5, 1, 512, 0.02)
    trainer.save(tmp_path / "run.safetensors")
    assert_same_run(tmp_path / "run.safetensors", CHECKPOINTS / "float16.safetensors", 0)


def test_the_float16_run_goes_on_as_it_did(tmp_path):
    program = runpy.run_path(str(CHECKPOINTS / "float16.py"))
    trainer = program["make_trainer"]()
    trainer.load(CHECKPOINTS / "float16.safetensors")
    program["train"](trainer, program["LATER"])
    trainer.save(tmp_path / "run.safetensors")
    # A few roundings to float16, whose order is free to change.
    assert_same_run(tmp_path / "run.safetensors", CHECKPOINTS / "float16_later.safetensors", 4 * 2.0**-10)


def output_of(*command):
    return subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=True, text=True, cwd=ROOT).stdout


@pytest.mark.slow
@pytest.mark.parametrize("model", ["complex", "transe"])
def test_train_kge_resumes(model, tmp_path):
    """The release saved the first file after two epochs, and resumed from it to the later one and these figures."""
    run = json.loads((CHECKPOINTS / "kge.json").read_text())[model]
    path = shutil.copy(CHECKPOINTS / f"{model}.safetensors", tmp_path)
    flags = [*run["flags"].split(), "--epochs", "4", "--checkpoint", path]
    lines = output_of("scripts/train_kge.py", CHECKPOINTS / "graph", *flags).splitlines()
    assert "resuming from step 12" in lines
    figures = json.loads(lines[-1])
    assert {name: figures[name] for name in run["figures"]} == pytest.approx(run["figures"])
    assert_same_run(path, CHECKPOINTS / f"{model}_later.safetensors", 1e-4)


@pytest.mark.slow
@pytest.mark.emulator_only("`pag-ipu run` serves the emulator")
def test_run_serves_popxl_and_poptorch_under_their_own_names(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, popxl, poptorch\n"
        "from popxl.ops.call import call\n"
        "from popxl.tensor import Variable\n"
        "with popxl.Ir().main_graph:\n"
        "    w = popxl.variable(1.0)\n"
        "    print(isinstance(w, Variable), (w + 1).shape, poptorch.isRunningOnIpu(), *sys.argv[1:])\n"
    )
    assert output_of("-m", "pag_ipu", "run", "--emulate-hardware", script, "--rank", "1") == "True () False --rank 1\n"
