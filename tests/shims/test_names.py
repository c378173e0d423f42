"""What `pag-ipu run` serves of the SDK, and what becomes of PopART's options."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pag_ipu import backend, poptorch
from tests.package.test_commands import python, sdk
from tests.poptorch.oracle import Model

pytestmark = pytest.mark.emulator_only("it stands in for the SDK")


@pytest.mark.slow
def test_what_libraries_ask_of_the_sdk_is_there():
    program = Path(__file__).with_name("names_program.py")
    result = python("-m", "pag_ipu", "run", "--emulate-hardware", program, PAG_IPU_EMULATED_IPUS="4")
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_on_the_sdk_only_poptorch_is_ours(tmp_path):
    path = sdk(tmp_path, "from pag_ipu.emulator.popxl import *\ndel ops")
    (tmp_path / "poptorch.py").write_text("raise ImportError('the real one')")
    shown = "poptorch.__name__, popxl.__name__, pag_ipu.backend.NAME, os.environ['RDMAV_FORK_SAFE']"
    (tmp_path / "own").mkdir()
    (tmp_path / "own/program.py").write_text(f"import os, poptorch, popxl, pag_ipu; print({shown})")
    command = "-m", "pag_ipu", "run", "--backend", "sdk", tmp_path / "own/program.py"
    assert python(*command, PYTHONPATH=path).stdout.split() == ["pag_ipu.poptorch", "popxl", "sdk", "1"]
    assert "popxl was not found" in python(*command).stderr


def test_hardware_is_what_the_sdk_lists(monkeypatch):
    assert not poptorch.ipuHardwareIsAvailable()
    manager = SimpleNamespace(enumerateDevices=lambda numIpus: [SimpleNamespace(ipuVersion="ipu21")] * (numIpus < 4))
    monkeypatch.setitem(sys.modules, "popart", SimpleNamespace(DeviceManager=lambda: manager))
    monkeypatch.setattr(backend, "NAME", "sdk")
    assert poptorch.ipuHardwareVersion() == 21 and not poptorch.ipuHardwareIsAvailable(4)


def with_popart(**values):
    options = poptorch.Options()
    for key, value in values.items():
        options._Popart.set(key, value)
    return options


def test_popart_options_that_change_results_take_effect():
    def forward(self, x):
        torch.ops.poptorch.push_name_scope("normed")
        y = torch.ops.poptorch.internal_cast(self.norm(x), "FLOAT")
        torch.ops.poptorch.pop_name_scope()
        return y

    model, x = Model(forward, norm=nn.GroupNorm(2, 6)), torch.randn(1, 6, 3)
    nn.init.normal_(model.norm.weight)
    found = poptorch.inferenceModel(model, with_popart(groupNormStridedChannelGrouping=True))(x)
    for k in range(2):
        assert_close(found[:, k::2], torch.group_norm(x[:, k::2], 1, model.norm.weight[k::2]))
    assert not poptorch.inferenceModel(nn.Tanh(), with_popart(syntheticDataMode=1))(x).any()
    assert poptorch.trainingModel(model, with_popart(accumulationFactor=3)).options.Training.gradient_accumulation == 3


def test_automatic_recomputation_keeps_less():
    def peak(options):
        net = nn.Sequential(*[part for _ in range(12) for part in (nn.Linear(8, 8), nn.Tanh())])
        model = Model(lambda self, x: poptorch.identity_loss(self.net(x), "sum"), net=net)
        return poptorch.trainingModel(model, options).report(torch.ones(512, 8)).peak_bytes[0]

    assert peak(with_popart(autoRecomputation=1)) < 0.8 * peak(with_popart())


@pytest.mark.parametrize("key, value", [("batchSerializationSettings.factor", 2), ("virtualGraphMode", 2), ("typo", 1)])
def test_other_popart_options_are_refused(key, value):
    with pytest.raises(poptorch.Error, match=key):
        poptorch.inferenceModel(nn.Tanh(), with_popart(**{key: value}))
