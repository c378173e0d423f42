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


def with_weights_off_chip(options):
    options.TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    return options


@pytest.mark.parametrize(
    ("iterations", "replicas", "strategy"),
    [
        pytest.param(1, 1, poptorch.ShardedExecution, marks=pytest.mark.slow),
        (3, 2, poptorch.ShardedExecution),
        pytest.param(6, 1, poptorch.PipelinedExecution, marks=pytest.mark.slow),
    ],
)
def test_an_inference_model_holds_one_offloaded_layer_at_a_time(iterations, replicas, strategy):
    def deep(self, x):
        for number, layer in enumerate(self.layers):
            with poptorch.Block(str(number // 4), number // 4):
                x = torch.tanh(layer(x))
        return x

    model = Model(deep, layers=nn.ModuleList(nn.Linear(128, 128) for _ in range(8)))
    options = options_for(strategy(), 1).deviceIterations(iterations).replicationFactor(replicas)
    wrapped, x = poptorch.inferenceModel(model, with_weights_off_chip(options)), torch.randn(12, 128)
    assert_close(wrapped(x), model(x))
    # A weight and its transpose, of the four that an IPU has.
    assert max(wrapped.report().peak_bytes.values()) < 2.5 * model.layers[0].weight.nbytes
    model.layers[5].reset_parameters()
    wrapped.copyWeightsToDevice()
    assert_close(wrapped(x), model(x))


def test_an_offloaded_weight_can_be_returned_as_it_is():
    model = Model(lambda self, x: self.linear.bias, linear=nn.Linear(1, 4))
    wrapped = poptorch.inferenceModel(model, with_weights_off_chip(poptorch.Options().deviceIterations(2)))
    assert_close(wrapped(torch.ones(2)), model.linear.bias.repeat(2))


def test_advice_names_poptorchs_options_and_following_it_gains_what_it_says():
    def report(change=lambda model, options: None, dtype=torch.float32):
        layers = nn.Sequential(*[each for _ in range(6) for each in (nn.Linear(512, 512), nn.Tanh())])
        model = Model(lambda self, x: poptorch.identity_loss(self.layers(x), "mean"), layers=layers)
        options = poptorch.Options().replicationFactor(2)
        options.Training.gradientAccumulation(2)
        change(model, options)
        wrapped = poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters()))
        return wrapped.report(torch.ones((), dtype=dtype).expand(8192, 512))

    def optimizer_at(settings):
        return report(lambda model, options: options.TensorLocations.setOptimizerLocation(settings))

    location, before = poptorch.TensorLocationSettings, report()
    followed = {
        "set gradientAccumulation(4), on the same batch": report(lambda _, x: x.Training.gradientAccumulation(4)),
        "call half() on the model and its inputs": report(lambda model, _: model.half(), torch.float16),
        "give setWeightLocation useOnChipStorage(False)": report(lambda _, options: with_weights_off_chip(options)),
        "give setOptimizerLocation useOnChipStorage(False)": optimizer_at(location().useOnChipStorage(False)),
        "give setOptimizerLocation useReplicatedTensorSharding(True)": optimizer_at(
            location().useReplicatedTensorSharding(True)
        ),
    }
    advised = {each.change: each.bytes for each in before.advice if not each.change.startswith("checkpoint ")}
    gained = {change: before.peak_bytes[0] - after.peak_bytes[0] for change, after in followed.items()}
    assert gained == pytest.approx(advised, rel=0.3)
