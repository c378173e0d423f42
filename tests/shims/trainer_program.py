"""A Trainer, knowledge graphs and a wrapped model on four replicas, for comparing one process with several.

`scripts/check_with_upstream.py --processes` takes it through PopXL's `replication="popdist"`.
"""

import os
import sys

import numpy as np
import torch

import pag_ipu as pag
from pag_ipu import backend, kge, ops, poptorch

index, count = backend.process_index(), backend.count_processes()
random = np.random.default_rng(0)
params = {"table": random.normal(size=(8, 2)), "far": random.normal(size=(8, 2)), "w": random.normal(size=2) + index}


def loss(params, rows):
    looked_up = ops.sharded_gather(params["table"], rows) * ops.sharded_gather(params["far"], rows)
    return ops.mean(ops.sin(looked_up @ params["w"]))


options = {"sharded": ["table", "far"], "remote": "far", "shard_optimizer": True, "device": "ipu_model"}
trainer = pag.Trainer(loss, params, pag.optim.Adam(0.1), replicas=4, **options)
found = {"step": trainer.step(np.arange(8)), "steps": trainer.steps(2, np.arange(16) % 7)}
trainer.save(f"{sys.argv[1]}.checkpoint")
assert os.path.exists(f"{sys.argv[1]}.checkpoint")
found.update(trainer.params)

triples = [(f"d{d}", f"p{s}", f"d{(d + s) % 12}") for d in range(12) for s in (1, 2)]
graph_model = kge.train(triples, rank=4, epochs=1, replicas=4, progress=False, device="ipu_model")
found.update(graph_model.weights())


class Regressor(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.mse_loss(super().forward(x), x.sin())


torch.manual_seed(0)
model, x = Regressor(2, 2), torch.randn(4, 2)
wrapped_options = poptorch.Options().replicationFactor(4 // count).useIpuModel(True)
wrapped_options.Distributed.configureProcessId(index, count)
poptorch.trainingModel(model, wrapped_options)(x.chunk(count)[index])
found["wrapped"] = model.weight.detach().numpy()
if backend.is_writer():
    np.savez(sys.argv[1], **found)
