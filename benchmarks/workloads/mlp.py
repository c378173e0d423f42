"""784-1024-1024-10 with ReLU, batch 256, Adam. The factor multiplies the batch."""

import numpy as np

from .training import jax_step, normal, our_step, torch_step

SIZES = [(784, 1024), (1024, 1024), (1024, 10)]


def flops(factor):
    return 256 * factor * (6 * sum(map(np.prod, SIZES)) - 2 * np.prod(SIZES[0]))


def _problem(factor):
    layers = [(normal(i, m, n, scale=m**-0.5), np.zeros(n, np.float32)) for i, (m, n) in enumerate(SIZES)]
    return layers, (normal(9, 256 * factor, 784), np.random.default_rng(0).integers(10, size=256 * factor))


def _logits(layers, x, linear, relu):
    for weight, bias in layers[:-1]:
        x = relu(linear(x, weight, bias))
    return linear(x, *layers[-1])


def _linear(x, weight, bias):
    return x @ weight + bias


def ours(factor, replicas=None):
    from pag_ipu import ops

    def loss(layers, x, labels):
        return ops.cross_entropy(_logits(layers, x, _linear, ops.relu), labels)

    return our_step(loss, *_problem(factor), replicas=replicas)


def pytorch(factor, compiled=False):
    import torch

    def loss(layers, x, labels):
        logits = _logits(layers, x, lambda x, weight, bias: torch.addmm(bias, x, weight), torch.relu)
        return torch.nn.functional.cross_entropy(logits, labels)

    return torch_step(loss, *_problem(factor), compiled)


def jax(factor, replicas=1):
    from jax import nn

    def loss(layers, x, labels):
        return -(nn.log_softmax(_logits(layers, x, _linear, nn.relu)) * nn.one_hot(labels, 10)).sum(1).mean()

    return jax_step(loss, *_problem(factor), replicas)
