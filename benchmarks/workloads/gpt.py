"""4 layers of width 256 with 4 heads, 8 x 128 tokens, vocabulary 256, Adam. The factor multiplies the batch."""

import functools
import itertools

import numpy as np

from .training import jax_step, normal, our_step, torch_step

LAYERS, WIDTH, HEADS, LENGTH, BATCH = 4, 256, 4, 128, 8


def flops(factor):
    return 6 * BATCH * factor * LENGTH * WIDTH * (LAYERS * (12 * WIDTH + 2 * LENGTH) + 256)


def _problem(factor):
    seeds = itertools.count()

    def layer(*shape):
        weight = normal(next(seeds), *shape, scale=0.02) if len(shape) == 2 else np.ones(shape, np.float32)
        return {"weight": weight, "bias": np.zeros(shape[-1], np.float32)}

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    shapes.update(norm1=(WIDTH,), norm2=(WIDTH,))
    params = {name: normal(next(seeds), rows, WIDTH) for name, rows in [("tokens", 256), ("positions", LENGTH)]}
    params["blocks"] = [{name: layer(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
    params.update(norm=layer(WIDTH), head=layer(WIDTH, 256))
    return params, (np.random.default_rng(0).integers(256, size=(BATCH * factor, LENGTH + 1)),)


def ours(factor):
    from pag_ipu.cli import transformer

    return our_step(functools.partial(transformer.loss, heads=HEADS), *_problem(factor))


def _logits(params, embedded, norm, linear, attend, gelu):
    x = (embedded + params["positions"]).reshape(-1, WIDTH)
    for block in params["blocks"]:
        qkv = linear(norm(x, **block["norm1"]), **block["qkv"]).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS)
        x = x + linear(attend(qkv).reshape(x.shape), **block["mix"])
        x = x + linear(gelu(linear(norm(x, **block["norm2"]), **block["up"])), **block["down"])
    return linear(norm(x, **params["norm"]), **params["head"])


def pytorch(factor, compiled=False):
    import torch
    from torch.nn import functional

    def norm(x, weight, bias):
        return functional.layer_norm(x, [WIDTH], weight, bias)

    def attend(qkv):
        heads = [part.transpose(1, 2) for part in qkv.unbind(2)]
        return functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

    def loss(params, windows):
        embedded = functional.embedding(windows[:, :-1], params["tokens"])
        logits = _logits(
            params, embedded, norm, lambda x, weight, bias: torch.addmm(bias, x, weight), attend, functional.gelu
        )
        return functional.cross_entropy(logits, windows[:, 1:].flatten())

    return torch_step(loss, *_problem(factor), compiled)


def jax(factor):
    from jax import nn

    def norm(x, weight, bias):
        return nn.standardize(x, epsilon=1e-5) * weight + bias

    def attend(qkv):
        return nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)

    def loss(params, windows):
        gelu = functools.partial(nn.gelu, approximate=False)
        logits = _logits(
            params, params["tokens"][windows[:, :-1]], norm, lambda x, weight, bias: x @ weight + bias, attend, gelu
        )
        return -(nn.log_softmax(logits) * nn.one_hot(windows[:, 1:].ravel(), 256)).sum(1).mean()

    return jax_step(loss, *_problem(factor))
