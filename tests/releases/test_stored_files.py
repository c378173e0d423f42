"""Files that each release stored open whole. They are frozen: mend the library instead."""

import importlib
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

from pag_ipu import poptorch

CHECKPOINTS = Path(__file__).parent / "8263556" / "checkpoints"
# The model file names its class in this module.
written = importlib.import_module("tests.releases.976eb1b.write")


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


def test_a_checkpoint_of_976eb1b_loads_on_other_replicas_and_goes_on_as_it_did(tmp_path):
    trainer = written.make_trainer(replicas=4)
    assert trainer.load(written.HERE / "checkpoint.safetensors") == {"note": "naïve"}
    assert (trainer.skipped_steps, trainer.lr) == (1, 0.02)
    trainer.save(tmp_path / "run")
    assert_same_run(tmp_path / "run", written.HERE / "checkpoint.safetensors", 0)
    for _ in range(2):
        trainer.step(written.X)
    trainer.save(tmp_path / "run")
    assert_same_run(tmp_path / "run", written.HERE / "checkpoint_later.safetensors", 1e-5)


def test_a_model_file_of_976eb1b_loads_untrusted_and_goes_on_as_it_did():
    known, loaded = (
        json.loads((written.HERE / "model.json").read_text()),
        poptorch.load(written.HERE / "model.poptorch"),
    )
    assert {name: x.tolist() for name, x in loaded.state_dict().items()} == known["state"]
    assert (loaded.rng_state, loaded.options.device_iterations) == (known["rng_state"], 2)
    assert "layers.0: BeginBlock(user_id=first, ipu_id=0)" in poptorch.module_repr(loaded.model)
    losses = [loaded(torch.tensor(written.X), scale=2).item() for _ in known["losses"]]
    assert losses == pytest.approx(known["losses"], rel=1e-5)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "model.poptorch"])
def test_a_file_of_976eb1b_with_a_flipped_bit_in_its_weights_is_refused(name, tmp_path):
    is_model, data = name == "model.poptorch", bytearray((written.HERE / name).read_bytes())
    weight = json.loads((written.HERE / "model.json").read_text())["state"]["layers.0.weight"]
    data[data.index(np.float32(weight).tobytes()) if is_model else -1] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(poptorch.Error if is_model else ValueError, match="damaged"):
        (poptorch if is_model else written.make_trainer()).load(tmp_path / name)
