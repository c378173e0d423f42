"""The runs whose files the release stored here, by calling `write` from the repository's root."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

import pag_ipu as pag
from pag_ipu import ops, poptorch

HERE = Path(__file__).parent
X = np.float32(np.sin(np.arange(32) ** 2)).reshape(8, 4)


def make_trainer(replicas=2):
    def loss(params, x):
        return ((ops.tanh(x @ params["w"]) + params["head"]["b"] - 1) ** 2).mean()

    params = {"w": X[:4, :3], "head": {"b": np.zeros(3)}}
    optimizer, scale = pag.optim.AdamW(0.05, weight_decay=0.1), pag.optim.LossScale(8, growth_interval=2)
    return pag.Trainer(loss, params, optimizer, replicas=replicas, shard_optimizer=True, loss_scale=scale, seed=11)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 4))
        self.activation = torch.tanh

    def forward(self, x, scale):
        return nn.functional.mse_loss(self.activation(self.layers(x)) * scale, x)


def write():
    """Each file is saved after three steps. What the release then computed is stored beside it."""
    trainer = make_trainer()
    trainer.lr = 0.02
    for x in (X, X * np.nan, X):
        trainer.step(x)
    trainer.save(HERE / "checkpoint.safetensors", {"note": "naïve"})
    for _ in range(2):
        trainer.step(X)
    trainer.save(HERE / "checkpoint_later.safetensors")

    torch.manual_seed(0)
    model, options = Net(), poptorch.Options().deviceIterations(2).randomSeed(5)
    poptorch.BeginBlock(model.layers[0], "first", 0)
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.05, max_grad_norm=0.5)
    wrapped = poptorch.trainingModel(model, options, optimizer)
    for _ in range(3):
        wrapped(torch.tensor(X), scale=2)
    wrapped.save(HERE / "model.poptorch")
    known = {"state": {name: x.tolist() for name, x in model.state_dict().items()}, "rng_state": wrapped.rng_state}
    known["losses"] = [wrapped(torch.tensor(X), scale=2).item() for _ in range(3)]
    (HERE / "model.json").write_text(json.dumps(known) + "\n")
