import copy

import numpy as np
import optree
import torch

import pag_ipu as pag


def assert_matches_torch(module, *args, tolerance=2e-5, **kwargs):
    """The loss that `module` returns, and every parameter's gradient. `tolerance` is of the largest gradient."""
    fn, params = pag.from_torch(module, *args, **kwargs)
    arrays = optree.tree_map(lambda t: t.detach().numpy(), (args, kwargs))
    loss, gradients = pag.compile(pag.value_and_grad(fn))(params, *arrays[0], **arrays[1])
    reference = copy.deepcopy(module)
    expected = reference(*args, **kwargs)
    expected.backward()
    np.testing.assert_allclose(loss, expected.item(), rtol=tolerance)
    wanted = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in reference.named_parameters()}
    assert gradients.keys() == wanted.keys()
    largest = max(float(g.abs().max()) for g in wanted.values() if g.numel())
    assert largest > 0
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, wanted[name], rtol=0, atol=tolerance * largest, err_msg=name)


class Model(torch.nn.Module):
    """`function(self, *args)` as a module that holds `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Scored(torch.nn.Module):
    """One number from all the floats that `net` returns, in which no two of them count alike."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *args, **kwargs):
        result = self.net(*args, **kwargs)
        leaves = optree.tree_leaves(list(result.values()) if isinstance(result, dict) else result)
        floats = [x.flatten() for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]
        return sum((x - torch.arange(len(x)).sin()).square().mean() for x in floats)
