"""Model files: damage is noticed, and nothing that a file names is run unless it is trusted."""

import collections
import dataclasses
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pag_ipu import poptorch
from pag_ipu.poptorch import saving
from pag_ipu.poptorch.stand_ins import StandIn


class Pair(NamedTuple):
    first: int
    second: int


@dataclasses.dataclass
class Sizes:
    width: int


class Settings:
    scale = 3


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.settings.scale


class Calls:
    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def test_every_flipped_byte_and_truncation_is_refused(tmp_path):
    path = tmp_path / "model"
    saving.write(path, {"weight": torch.arange(4.0)})
    whole = path.read_bytes()
    assert torch.load(path)["weight"].tolist() == saving.read(path)["weight"].tolist() == [0, 1, 2, 3]
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*flips, *(whole[:length] for length in range(len(whole)))]:
        path.write_bytes(damaged)
        with pytest.raises(poptorch.Error, match="damaged"):
            saving.read(path, trusted=True)


def test_damage_to_a_file_with_no_comment_is_refused_or_changes_nothing(tmp_path):
    path, weight = tmp_path / "model", torch.arange(4.0) + 0.3
    torch.save({"kind": "pag_ipu.poptorch", "version": 1, "weight": weight}, path)
    whole, refused = path.read_bytes(), set()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 0x10]) + whole[i + 1 :])
        try:
            assert saving.read(path)["weight"].equal(weight), i
        except poptorch.Error:
            refused.add(i)
    start = whole.index(weight.numpy().tobytes())
    assert refused >= set(range(start, start + 16))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_ordinary_models_hold_needs_no_trust(tmp_path):
    layers = nn.Sequential(
        nn.TransformerEncoderLayer(4, 2, 4, activation="gelu"),
        nn.TransformerEncoderLayer(4, 2, 4),
        nn.LSTM(2, 2),
        nn.utils.weight_norm(nn.Linear(2, 2)),
        nn.utils.spectral_norm(nn.Linear(2, 2)),
        poptorch.BeginBlock(nn.BatchNorm1d(2), "last", 1),
    )
    options = poptorch.Options().setExecutionStrategy(poptorch.PipelinedExecution(poptorch.Stage("last").ipu(1)))
    optimizers = [kind(layers.parameters(), np.float64(0.1)) for kind in (torch.optim.AdamW, poptorch.optim.LAMB)]
    torch.optim.lr_scheduler.StepLR(optimizers[1], 1)
    values = [Pair(1, 2), Sizes(3), {1}, frozenset([2]), b"\xff", b"", 1j, slice(1), range(2), np.float32(2), F.silu]
    values += [torch.tanh, F.conv1d, torch.float16, torch.Size([2]), torch.device("cpu"), collections.deque([1])]
    marked, kept = torch.ones(2, dtype=torch.bfloat16), torch.empty(2, device="meta")
    marked.note = "kept"
    arrays = [np.arange(6).reshape(2, 3).T, marked, torch.eye(2).to_sparse(), Calls(*unpacked(kept))]
    contents = {"model": layers, "options": options, "optimizers": optimizers, "values": values, "arrays": arrays}
    saving.write(tmp_path / "model", contents)
    loaded = saving.read(tmp_path / "model")
    assert loaded["values"] == values and repr(loaded["model"]) == repr(layers)
    torch.testing.assert_close(loaded["model"].state_dict(), layers.state_dict(), rtol=0, atol=0)
    assert [optimizer.param_groups[0]["lr"] for optimizer in loaded["optimizers"]] == [0.1, 0.1]
    array, marked, sparse, kept = loaded["arrays"]
    assert array.tolist() == arrays[0].tolist() and marked.note == "kept" and sparse.is_sparse and kept.is_meta


def unpacked(t):
    function, arguments = StandIn.__reduce_ex__(t, 2)
    return function, *arguments


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda marker: Calls(os.mkdir, marker), "mkdir"),
        (lambda marker: Calls(Path.touch, Path(marker)), "pathlib"),
        (lambda marker: Calls(nn.Linear, 2, 2), "a call of Linear"),
        (lambda marker: Calls(poptorch.Options, state={}), "a call of Options"),
        (lambda marker: Calls(torch._tensor._rebuild_from_type_v2, nn.ReLU, torch.Tensor, (), {}), "a call of"),
        (lambda marker: Calls(getattr, torch.Tensor.__base__, "numpy"), "the attribute numpy"),
        (lambda marker: Calls(poptorch.OutputMode, 0, state={"note": 1}), "a change to"),
        (lambda marker: nn.ReLU().forward, "the attribute forward"),
        (lambda marker: torch.load, "torch.serialization.load"),
        (lambda marker: torch.from_file, "from_file"),
        (lambda marker: np.array([None]), "array of object"),
        (lambda marker: torch.fx.symbolic_trace(nn.ReLU()), "graph_module"),
    ],
)
def test_a_file_that_names_anything_else_is_refused_before_it_runs(make, words, tmp_path):
    saving.write(tmp_path / "model", {"model": make(str(tmp_path / "ran"))})
    with pytest.raises(poptorch.Error, match=f"{words}.*trusted=True"):
        poptorch.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_foreign_and_newer_files_are_refused_as_such(tmp_path):
    path, contents = tmp_path / "model", {"model": Calls(os.mkdir, str(tmp_path / "ran"))}
    for save, words in [
        (lambda: torch.save(contents, path), "not written by save"),
        (lambda: torch.save(contents, path, _use_new_zipfile_serialization=False), "not written by this library"),
        (lambda: torch.jit.script(nn.ReLU()).save(str(path)), "not written by save"),
        (lambda: saving.write(path, {"version": 2, **contents}), "format 2"),
    ]:
        save()
        with pytest.raises(poptorch.Error, match=words):
            poptorch.load(path)
    assert not (tmp_path / "ran").exists()


def test_a_module_is_imported_only_for_a_trusted_file(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text("import torch\nclass Layer(torch.nn.ReLU): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    saving.write(tmp_path / "model", {"model": __import__("own_layers").Layer()})
    del sys.modules["own_layers"]
    with pytest.raises(poptorch.Error, match="own_layers.Layer, which has not been imported"):
        saving.read(tmp_path / "model")
    assert "own_layers" not in sys.modules
    assert isinstance(saving.read(tmp_path / "model", trusted=True)["model"], sys.modules.pop("own_layers").Layer)


def test_a_model_that_holds_other_objects_needs_trust_but_its_executable_does_not(tmp_path):
    model, x = Scaled(2, 2), torch.ones(1, 2)
    model.settings = Settings()
    poptorch.inferenceModel(model).compileAndExport(tmp_path / "model", x)
    with pytest.raises(poptorch.Error, match="Settings.*trusted=True"):
        poptorch.load(tmp_path / "model")
    torch.testing.assert_close(poptorch.load(tmp_path / "model", trusted=True)(x), model(x))
    wrapped = poptorch.inferenceModel(model)
    wrapped.loadExecutable(tmp_path / "model")
    assert wrapped.isCompiled()


def test_a_save_that_runs_out_of_room_leaves_the_previous_one_whole(tmp_path):
    saving.write(tmp_path / "model", {"note": "old"})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="left as it was"):
            saving.write(tmp_path / "model", {"weight": torch.ones(1 << 19)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saving.read(tmp_path / "model")["note"] == "old" and os.listdir(tmp_path) == ["model"]
