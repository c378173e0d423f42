"""The examples of docs/poptorch.md."""

# ruff: noqa: E402
import torch

from pag_ipu import poptorch


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, x, y):
        out = self.linear(x)
        return out, torch.nn.functional.mse_loss(out, y)


model = Regressor()
options = poptorch.Options().deviceIterations(4).replicationFactor(2)
training = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=0.1))
x = torch.randn(64, 3)
for _ in range(30):
    out, loss = training(x, x.sum(1, keepdim=True))
assert torch.allclose(model.linear.weight, torch.ones(1, 3), atol=0.01)

import numpy as np

import pag_ipu as pag

fn, params = pag.from_torch(model.linear, torch.zeros(2, 3))
gradients = pag.compile(pag.grad(lambda params, x: fn(params, x).sum()))(params, np.ones((2, 3)))
assert gradients["weight"].tolist() == [[2, 2, 2]]
