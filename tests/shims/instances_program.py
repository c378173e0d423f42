"""Run by `test_instances.py` as one process and as two, with four replicas in all. It saves what must be equal."""

import sys

import horovod.torch as hvd
import numpy as np
import popdist
import popdist.poptorch
import poptorch
import popxl
import torch
from mpi4py import MPI

import pag_ipu as pag

index, count, local = popdist.getInstanceIndex(), popdist.getNumInstances(), popdist.getNumLocalReplicas()
hvd.init()
assert popdist.isPopdistEnvSet() and (hvd.rank(), MPI.COMM_WORLD.Get_size(), local) == (index, count, 4 // count)
assert hvd.allreduce(torch.tensor([2.0 * index]), average=True) == count - 1
assert hvd.allgather(torch.full((index + 1,), index)).tolist() == [0, 1, 1][: 2 * count - 1]
assert hvd.broadcast(torch.tensor(index), root_rank=count - 1) == count - 1


class Regressor(torch.nn.Linear):
    def forward(self, x):
        return x, torch.nn.functional.mse_loss(super().forward(x), x.sin())


options = popdist.poptorch.Options().randomSeed(0)
data = torch.randn(19, 2)
passes = poptorch.DataLoader(options, torch.arange(19), 2, shuffle=True)
first, second = (hvd.allgather(torch.cat(list(passes))).tolist() for _ in range(2))
assert len(passes) == 2 and len(set(first)) == len(first) == 16 and first != second

# Every instance starts from the first one's weights.
torch.manual_seed(index)
model = Regressor(2, 2)
options = options.clone().outputMode(poptorch.OutputMode.All).deviceIterations(2)
options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
optimizer = poptorch.optim.Adam(model.parameters(), 0.1)
training = poptorch.trainingModel(model, options, optimizer)
own = data[:16].reshape(2, count, -1, 2)[:, index].reshape(-1, 2)
for _ in range(2):
    assert torch.equal(training(own)[0], own)

ir = popxl.Ir("popdist")
with ir.main_graph:
    given, summed = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
    x = popxl.ops.host_load(given)
    popxl.ops.host_store(summed, popxl.ops.collectives.replicated_all_reduce(x) + x)
with popxl.Session(ir, "ipu_model") as session:
    numbers = np.arange(local, dtype=np.float32) + popdist.getReplicaIndexOffset()
    assert session.run({given: numbers})[summed].tolist() == list(numbers + 6)

try:
    pag.compile(lambda x: x, replicas=4)(np.full(4, index))
    assert count == 1
except RuntimeError as error:
    assert "different inputs" in str(error)


def finish():
    """One instance reads the weights and the optimiser, and runs a model of its own, while the other has gone on."""
    alone = poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2))
    torch.save([model.state_dict(), optimizer.state_dict()["ipu_state"], alone(data[:4])], sys.argv[1])


popdist.execute_on_instances({0}, finish)
