"""Execution strategies and tensor locations change the program, and not its results."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pag_ipu import poptorch
from tests.poptorch.oracle import Model


def forward(self, x):
    x = x.expand(-1, self.layers[0][0].in_features)
    for number, layer in enumerate(self.layers):
        with poptorch.Block(str(number), number):
            x = layer[1:](poptorch.recomputationCheckpoint(layer[0](x)))
    return x[:, 0], F.mse_loss(x, torch.ones_like(x))


def network(width=4):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh()) for _ in range(3)]
    return Model(forward, layers=nn.ModuleList(layers))


def options_for(strategy, accumulation=6):
    options = poptorch.Options().setExecutionStrategy(strategy).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(accumulation)
    return options


def assert_trains_as_torch(options):
    model, x = network(), torch.randn(24, 4)
    reference = copy.deepcopy(model)
    wrapped = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        losses = torch.stack([reference(part)[1] for part in x.chunk(6)])
        losses.mean().backward(), optimizer.step()
        assert_close(wrapped(x)[1], losses)
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:pipeline")
def test_a_pipeline_with_recomputation_gives_torchs_results():
    assert_trains_as_torch(options_for(poptorch.PipelinedExecution()))
    model, x = network().eval(), torch.randn(10, 4)
    assert_close(poptorch.inferenceModel(model, poptorch.Options().deviceIterations(5))(x)[0], model(x)[0])


@pytest.mark.parametrize("training", [True, False])
def test_a_pipeline_is_estimated_to_be_faster(training):
    def seconds(strategy):
        options = options_for(strategy, 32 if training else 1).deviceIterations(1 if training else 32)
        wrap = poptorch.trainingModel if training else poptorch.inferenceModel
        return wrap(network(1024).eval(), options).report(torch.ones(()).expand(32 * 512, 1)).step_time("bow")

    assert seconds(poptorch.PipelinedExecution()) < 0.7 * seconds(poptorch.ShardedExecution())


def phased():
    return options_for(poptorch.SerialPhasedExecution("0", "1", "2"))


def located(**on_chip):
    options = options_for(poptorch.ShardedExecution())
    for kind, use in on_chip.items():
        settings = poptorch.TensorLocationSettings().useOnChipStorage(use)
        getattr(options.TensorLocations, f"set{kind.title()}Location")(settings)
    return options


@pytest.mark.slow
@pytest.mark.parametrize("options", [phased, lambda: located(optimizer=False)], ids=["phased", "optimizer"])
def test_tensors_off_the_chip_give_torchs_results(options):
    assert_trains_as_torch(options())


def test_locations_and_phases_take_tensors_off_the_chip():
    def peak(options):
        model = network(512)
        wrapped = poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters()))
        return max(wrapped.report(torch.ones(12, 1)).peak_bytes.values())

    layer, whole = 4 * 512 * 512, peak(located())
    assert peak(located(weight=True, optimizer=True)) == whole
    assert peak(located(optimizer=False)) < whole
    assert peak(phased()) == peak(located(weight=False, optimizer=False)) < whole - layer / 2
