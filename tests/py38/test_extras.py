"""The optional dependencies, used without running a graph, so that their oldest releases can be tried on 3.8."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pag_ipu as pag
from pag_ipu import ops, poptorch
from pag_ipu.emulator import inspect
from pag_ipu.poptorch import saving
from tests.graphs import executable_of
from tests.poptorch.oracle import Model

pytestmark = pytest.mark.emulator_only("it checks graphs without making a session")
NETWORKS = {
    "convolutions": lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.MaxPool1d(2)),
    "LSTM": lambda: Model(lambda self, x: self.cell(x)[0], cell=nn.LSTM(4, 2)),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_module_has_a_gradient_for_each_parameter(name):
    module, x = Model(lambda self, x: self.net(x).square().mean(), net=NETWORKS[name]()), torch.ones(2, 3, 4)
    fn, params = pag.from_torch(module, x)
    executable = executable_of(pag.grad(fn), params, x.numpy())
    inspect.check(executable.ir)
    assert sorted(port.shape for port in executable.outputs) == sorted(tuple(p.shape) for p in module.parameters())


def test_a_poptorch_training_model_reaches_its_session(monkeypatch):
    class Checked(Exception):
        pass

    def check(ir, *args, **options):
        inspect.check(ir)
        raise Checked

    monkeypatch.setattr(pag.popxl, "Session", check)
    model = Model(lambda self, x, y: nn.functional.cross_entropy(self.net(x), y), net=nn.Linear(3, 2))
    wrapped = poptorch.trainingModel(model, poptorch.Options(), poptorch.optim.AdamW(model.parameters()))
    with pytest.raises(Checked):
        wrapped(torch.ones(2, 3), torch.tensor([0, 1]))


def test_an_export_is_valid_onnx(tmp_path):
    def loss(w, xs):
        return pag.scan(lambda h, x: (ops.tanh(ops.einsum("i,ij,j->j", h, w, x)), None), ops.ones(2), xs)[0].sum()

    pag.export_onnx(pag.grad(loss), (np.ones((2, 2)), np.ones((3, 2))), tmp_path / "model.onnx")
    onnx.checker.check_model(str(tmp_path / "model.onnx"), full_check=True)


def test_a_model_file_is_read_without_running_its_code(tmp_path):
    layers = nn.Sequential(NETWORKS["convolutions"](), NETWORKS["transformer"](), nn.LSTM(2, 2))
    contents = {"model": layers, "optimizer": poptorch.optim.Adam(layers.parameters()), "options": poptorch.Options()}
    saving.write(tmp_path / "model", {**contents, "values": [torch.tanh, np.float32(2), np.arange(2)]})
    torch.testing.assert_close(saving.read(tmp_path / "model")["model"].state_dict(), layers.state_dict())
    saving.write(tmp_path / "model", {"model": print})
    with pytest.raises(poptorch.Error, match="builtins.print.*trusted=True"):
        poptorch.load(tmp_path / "model")
