"""PyTorch Geometric's layers, each with its arguments for a batch of two small graphs."""

import torch
from torch import nn as torch_nn
from torch_geometric import nn
from torch_geometric.nn import aggr

from tests.poptorch.oracle import Model, Scored

NODES, EDGES, WIDTH = 9, 20, 4


def _batch():
    """No edge joins a node to itself or enters the last node, and one is repeated."""
    graph = (torch.arange(NODES) >= 4).long()
    pairs = ((graph[:, None] == graph) & ~torch.eye(NODES, dtype=torch.bool))[:, :-1].nonzero()
    edges = pairs[torch.randperm(len(pairs))[: EDGES - 1]]
    return {
        "x": torch.randn(NODES, WIDTH),
        "edges": torch.cat([edges, edges[:1]]).T.contiguous(),
        "weights": torch.rand(EDGES) + 0.5,
        "features": torch.rand(EDGES, 3),
        "types": torch.randint(2, (EDGES,)),
        "pos": torch.randn(NODES, 3),
        "graph": graph,
        "ptr": torch.tensor([0, 4, NODES]),
        "dense": torch.rand(1, NODES, NODES),
    }


def _mlp(inputs=WIDTH, outputs=WIDTH):
    return torch_nn.Sequential(torch_nn.Linear(inputs, 5), torch_nn.Tanh(), torch_nn.Linear(5, outputs))


def _called(function):
    return Model(lambda self, *args, **kwargs: function(*args, **kwargs))


# Adding self-loops first removes those that are there, which gives a shape that depends on the data.
FIXED = {"add_self_loops": False}
PNA = {"aggregators": ["mean", "min", "max", "std"], "scalers": ["identity", "amplification"], "deg": torch.arange(4)}
# Each has its arguments: names from the batch, `keyword=name`, or `keyword=number`.
LAYERS = {
    "GCNConv": (lambda: nn.GCNConv(4, 3, **FIXED), "x edges weights"),
    "SAGEConv": (lambda: nn.SAGEConv(4, 3, normalize=True), "x edges"),
    "SAGEConv max": (lambda: nn.SAGEConv(4, 3, aggr="max", project=True), "x edges"),
    "GraphConv": (lambda: nn.GraphConv(4, 3), "x edges weights"),
    "GATConv": (lambda: nn.GATConv(4, 3, heads=2, edge_dim=3, **FIXED), "x edges features"),
    "GATv2Conv": (lambda: nn.GATv2Conv(4, 3, heads=2, **FIXED), "x edges"),
    "TransformerConv": (lambda: nn.TransformerConv(4, 3, heads=2, beta=True, edge_dim=3), "x edges features"),
    "GINConv": (lambda: nn.GINConv(_mlp(), train_eps=True), "x edges"),
    "GINEConv": (lambda: nn.GINEConv(_mlp(), edge_dim=3), "x edges features"),
    "EdgeConv": (lambda: nn.EdgeConv(_mlp(8)), "x edges"),
    "NNConv": (lambda: nn.NNConv(4, 3, _mlp(3, 12), aggr="mean"), "x edges features"),
    "CGConv": (lambda: nn.CGConv(4, 3, batch_norm=True), "x edges features"),
    "GatedGraphConv": (lambda: nn.GatedGraphConv(5, 2), "x edges"),
    "ResGatedGraphConv": (lambda: nn.ResGatedGraphConv(4, 3), "x edges"),
    "TAGConv": (lambda: nn.TAGConv(4, 3, K=2), "x edges"),
    "SGConv": (lambda: nn.SGConv(4, 3, K=2, **FIXED), "x edges"),
    "APPNP": (lambda: nn.APPNP(2, 0.1, **FIXED), "x edges"),
    "ARMAConv": (lambda: nn.ARMAConv(4, 3, 2, 2), "x edges"),
    "AGNNConv": (lambda: nn.AGNNConv(**FIXED), "x edges"),
    "GCN2Conv": (lambda: nn.GCN2Conv(4, 0.1, 0.5, 1, **FIXED), "x x edges"),
    "GENConv": (lambda: nn.GENConv(4, 3, learn_t=True, msg_norm=True, norm="layer"), "x edges"),
    "PNAConv": (lambda: nn.PNAConv(4, 4, towers=2, **PNA), "x edges"),
    "FiLMConv": (lambda: nn.FiLMConv(4, 3), "x edges"),
    "FastRGCNConv": (lambda: nn.FastRGCNConv(4, 3, 2, num_bases=2), "x edges types"),
    "GMMConv": (lambda: nn.GMMConv(4, 3, 3, 2), "x edges features"),
    "LEConv": (lambda: nn.LEConv(4, 3), "x edges weights"),
    "PointNetConv": (lambda: nn.PointNetConv(_mlp(7), **FIXED), "x pos edges"),
    "GeneralConv": (lambda: nn.GeneralConv(4, 3, 3, attention=True), "x edges features"),
    "SSGConv": (lambda: nn.SSGConv(4, 3, 0.1, 2, **FIXED), "x edges"),
    "LGConv": (nn.LGConv, "x edges"),
    "FeaStConv": (lambda: nn.FeaStConv(4, 3, 2, **FIXED), "x edges"),
    "EGConv": (lambda: nn.EGConv(4, 4, ["sum", "max"], 2, 2, **FIXED), "x edges"),
    "PDNConv": (lambda: nn.PDNConv(4, 3, 3, 5, **FIXED), "x edges features"),
    "MixHopConv": (lambda: nn.MixHopConv(4, 3, **FIXED), "x edges"),
    "PairNorm": (nn.PairNorm, "x graph batch_size=2"),
    "StdAggregation": (aggr.StdAggregation, "x graph dim_size=2"),
    "DenseGCNConv": (lambda: nn.DenseGCNConv(4, 3), "x dense"),
    "GraphNorm": (lambda: nn.GraphNorm(4), "x graph batch_size=2"),
    "LayerNorm": (lambda: nn.LayerNorm(4), "x graph batch_size=2"),
    "global_mean_pool": (lambda: _called(nn.global_mean_pool), "x graph size=2"),
    "global_max_pool": (lambda: _called(nn.global_max_pool), "x graph size=2"),
    "AttentionalAggregation": (lambda: aggr.AttentionalAggregation(_mlp(4, 1)), "x graph dim_size=2"),
    "SoftmaxAggregation": (lambda: aggr.SoftmaxAggregation(learn=True), "x ptr=ptr"),
    "Set2Set": (lambda: aggr.Set2Set(4, 2), "x graph dim_size=2"),
    "MulAggregation": (aggr.MulAggregation, "x graph dim_size=2"),
}


def build(make, arguments):
    """The layer as a module that gives one number, and its arguments. The nodes' features get a gradient too."""

    def forward(self, **batch):
        batch["x"] = batch["x"] + self.shift
        words = [word.rpartition("=") for word in arguments.split()]
        kwargs = {key: batch[name] if name in batch else int(name) for key, _, name in words if key}
        return self.layer(*[batch[name] for key, _, name in words if not key], **kwargs)

    torch.manual_seed(0)
    return Scored(Model(forward, layer=make(), shift=torch.zeros(NODES, WIDTH))), _batch()
