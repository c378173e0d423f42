"""Checks a function on replicas against its unsharded model in PyTorch, in float64."""

import functools
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

import pag_ipu as pag
from pag_ipu import ops


class Layout(NamedTuple):
    replicas: int
    stride: int
    size: int

    @property
    def group(self):
        return pag.Group(self.stride, self.size)

    @property
    def members(self):
        """The replicas of each group, in rank order."""
        grid = np.arange(self.replicas).reshape(-1, self.size, self.stride)
        return grid.swapaxes(1, 2).reshape(-1, self.size).tolist()

    def __str__(self):
        return f"{self.replicas}-replicas-stride-{self.stride}-size-{self.size}"


class Case(NamedTuple):
    """`local(group, *blocks)` on each replica must equal `whole(*arrays)`.

    Each argument is its whole shape and the axis that is divided among the ranks, or None if all hold it whole.
    """

    local: Callable
    whole: Callable
    arguments: list
    result_axis: Any


def blocks(whole, axis, count):
    if axis is None:
        return [whole] * count
    padding = list(whole.shape)
    padding[axis] = -whole.shape[axis] % count
    return list(torch.cat([whole, whole.new_zeros(padding)], axis).chunk(count, axis))


def spread(layout, wholes, axis):
    """One whole tensor for each group, as an array that leads with the replicas."""
    by_replica = {}
    for members, whole in zip(layout.members, wholes):
        by_replica.update(zip(members, blocks(whole, axis, layout.size)))
    return torch.stack([by_replica[replica] for replica in range(layout.replicas)])


def collect(layout, derivative, shape, axis):
    """The transpose of `spread`."""
    wholes = torch.zeros(len(layout.members), *shape, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(spread(layout, wholes, axis), wholes, torch.from_numpy(derivative).double())[0]


def _objective(y, weights):
    # Cubic, so that even a linear pattern has a Hessian. Every replica weighs its result differently.
    return (y * y * y * weights).sum()


def _expected(layout, case, generator):
    def draw(*shape):
        return torch.randn(*shape, generator=generator).double()

    def model(*wholes):
        return spread(layout, [case.whole(*arrays) for arrays in zip(*wholes)], case.result_axis)

    wholes, tangents = (tuple(draw(len(layout.members), *shape) for shape, _ in case.arguments) for _ in range(2))
    value, forward = torch.autograd.functional.jvp(model, wholes, tangents)
    weights = draw(*value.shape)
    _, gradients = torch.autograd.functional.vjp(lambda *xs: _objective(model(*xs), weights), wholes)
    _, products = torch.autograd.functional.vhp(lambda *xs: _objective(model(*xs), weights), wholes, tangents)
    inputs, directions = (
        tuple(spread(layout, x, axis).float().numpy() for x, (_, axis) in zip(xs, case.arguments))
        for xs in (wholes, tangents)
    )
    expected = {"value": value, "jvp": forward, "gradient": gradients, "hvp": products, "forward hvp": products}
    return (inputs, directions, weights.float().numpy()), expected


def _derivatives(local, inputs, directions, weights):
    def objective(*xs):
        return ops.sum(_objective(local(*xs), weights))

    value, forward = pag.jvp(local, inputs, directions)
    gradients, products = pag.jvp(pag.grad(objective, range(len(inputs))), inputs, directions)
    reverse = pag.hvp(objective, inputs, directions)
    return {"value": value, "jvp": forward, "gradient": gradients, "hvp": reverse, "forward hvp": products}


def check(layout, cases):
    """Value, both modes and both Hessian-vector products of each named case, all in one program."""
    generator = torch.Generator().manual_seed(0)
    prepared = {name: _expected(layout, case, generator) for name, case in cases.items()}

    def program(feeds):
        return {name: _derivatives(functools.partial(cases[name].local, layout.group), *feeds[name]) for name in cases}

    with pag.compile(program, replicas=layout.replicas) as compiled:
        results = compiled({name: feed for name, (feed, _) in prepared.items()})
    for name, (_, expected) in prepared.items():
        for what, wanted in expected.items():
            found = results[name][what]
            if isinstance(wanted, tuple):
                pairs = zip([collect(layout, x, *spec) for x, spec in zip(found, cases[name].arguments)], wanted)
            else:
                pairs = [(found, wanted)]
            for ours, theirs in pairs:
                assert tuple(ours.shape) == tuple(theirs.shape), f"{what} of {name}"
                tolerance = 1e-5 * max(float(theirs.abs().max()), 1)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=f"{what} of {name}")
