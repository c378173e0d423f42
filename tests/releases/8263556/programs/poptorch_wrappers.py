"""The life of PopTorch's wrappers, beside the same model trained by PyTorch."""

import copy

import torch

from pag_ipu import poptorch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x, target=None):
        out = self.linear(x).tanh()
        return out if target is None else (out, ((out - target) ** 2).mean())


class Marked(Model):
    def forward(self, x, target=None):
        if target is None:
            return super().forward(x)
        out, loss = super().forward(x, target)
        return out, poptorch.identity_loss(loss, reduction="none")


torch.manual_seed(0)
model, twin = Marked(), Model()
twin.load_state_dict(model.state_dict())
x, target = torch.randn(8, 3), torch.randn(8, 2)
twin_optimizer = torch.optim.AdamW(twin.parameters(), lr=0.1)


def wrap(optimizer):
    options = poptorch.Options().replicationFactor(2).outputMode(poptorch.OutputMode.All).useIpuModel(True)
    options.Training.gradientAccumulation(2)
    return poptorch.trainingModel(model, options=options, optimizer=optimizer)


def step_both(training):
    expected, loss = twin(x, target)
    twin_optimizer.zero_grad()
    loss.backward()
    twin_optimizer.step()
    out, losses = training(x, target=target)
    assert torch.allclose(out, expected, atol=1e-5) and torch.allclose(losses.mean(), loss, atol=1e-5)
    assert torch.allclose(model.linear.weight, twin.linear.weight, atol=1e-5)


optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.1)
training = wrap(optimizer)
assert isinstance(training, poptorch.PoplarExecutor) and training.model is model and not training.isCompiled()
training.compile(x, target=target)
assert training.isCompiled() and training.options.replication_factor == 2
step_both(training)

optimizer.param_groups[0]["lr"] = twin_optimizer.param_groups[0]["lr"] = 0.02
training.setOptimizer(optimizer)
step_both(training)

training.detachFromDevice()
assert not training.isAttachedToDevice()
inference = poptorch.inferenceModel(model, poptorch.Options().useIpuModel(True))
assert torch.allclose(inference(x), twin(x), atol=1e-5)
training.attachToDevice()
assert training.isAttachedToDevice()
step_both(training)
training.copyWeightsToHost()
inference.copyWeightsToDevice()
assert torch.allclose(inference(x), twin(x), atol=1e-5)
inference.destroy()

halved = {name: weight / 2 for name, weight in training.state_dict().items()}
training.load_state_dict(halved)
twin.load_state_dict(halved)
step_both(training)

# The optimiser's moments pass to a new wrapper.
saved = copy.deepcopy(optimizer.state_dict())
training.destroy()
optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.02)
optimizer.load_state_dict(saved)
training = wrap(optimizer)
step_both(training)
training.destroy()

options = poptorch.Options().deviceIterations(2)
loader = poptorch.DataLoader(options, torch.utils.data.TensorDataset(x), batch_size=2)
assert loader.combinedBatchSize == 4 and [len(batch) for (batch,) in loader] == [4, 4]
