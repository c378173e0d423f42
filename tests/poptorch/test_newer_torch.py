"""Torch's higher-order ops and `torch.func` inside `forward`, on our own control flow and derivatives."""

import math

import pytest
import torch
from torch import func
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as mapped
from torch.autograd import forward_ad
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from pag_ipu import poptorch
from tests.poptorch.oracle import Model

BIAS = torch.linspace(-1, 1, 8).reshape(2, 4)


def layer(w, row):
    return (row @ w).tanh()


def branches(w, x):
    return torch.cond(x.sum() > 0, lambda y: {"y": layer(w, y)}, lambda y: {"y": y.cos()}, (x,))["y"]


def recurrence(w, x):
    return scan(lambda h, row: (layer(w, h + row), h * 2), x[0], x, reverse=True)


def unrolled(w, x):
    h, ys = x[0], []
    for row in x.flip(0):
        h, ys = layer(w, h + row), [h * 2, *ys]
    return h, torch.stack(ys)


def heads(w, x):
    query = (x @ w).reshape(1, 2, 4, 1).expand(1, 2, 4, 2)
    return query, query[:, :1].sin(), query[:, :1].cos()


def flexible(w, x):
    mask = flex.create_block_mask(lambda b, h, q, k: q > k, None, None, 4, 4, device="cpu")
    biased = lambda score, b, h, q, k: score + BIAS[h, k] * w[q, 0]  # noqa: E731
    return flex.flex_attention(*heads(w, x), biased, mask, enable_gqa=True)


def attended(w, x):
    bias = (BIAS[:, None] * w[:, :1]).masked_fill(torch.ones(4, 4).triu().bool(), -math.inf)
    return torch.nn.functional.scaled_dot_product_attention(*heads(w, x), bias, enable_gqa=True)


def inner_step(w, x):
    def loss(params, row):
        return layer(params["w"], row).square().sum(), row * 2

    gradients, (values, aux) = func.vmap(func.grad_and_value(loss, has_aux=True), (None, 0), 0)({"w": w}, x)
    return gradients["w"], values, aux


def without_history(w, x):
    with torch.no_grad():
        slope = func.grad(lambda row: layer(w, row).sum())(x[0])
    return slope * w


# Each is beside what torch's own autograd can differentiate, if that is not itself.
WORKING = [
    (branches, lambda w, x: layer(w, x) if x.sum() > 0 else x.cos()),
    (recurrence, unrolled),
    (lambda w, x: mapped(lambda row, w: layer(w, row), x, w), layer),
    (lambda w, x: associative_scan(torch.add, w, 0, combine_mode="generic"), lambda w, x: w.cumsum(0)),
    (flexible, attended),
    (inner_step,),
    (without_history,),
    (lambda w, x: func.vmap(lambda column, k: column[k] * w[..., k], (1, 0), 1)(x, torch.tensor([1, 0, -1, 0])),),
    (lambda w, x: func.vjp(layer, w, x)[1](x),),
    (lambda w, x: func.jvp(layer, (w, x), (w.sin(), x)),),
    (lambda w, x: [jacobian(layer, 1)(w, x[0]) for jacobian in (func.jacrev, func.jacfwd)],),
    (lambda w, x: func.hessian(lambda row: layer(w, row).sum())(x[0]),),
    (lambda w, x: torch.compile(layer)(w, x), layer),
]


def test_values_and_gradients_equal_torchs():
    def forward(self, x, side):
        results = [pair[side](w, x) for pair, w in zip(WORKING, self.weights)]
        leaves = torch.utils._pytree.tree_leaves(results)
        return results, poptorch.identity_loss(sum(y.sin().sum() for y in leaves), "none")

    torch.manual_seed(0)
    model = Model(forward, weights=torch.nn.ParameterList(torch.randn(4, 4) / 2 for _ in WORKING))
    x = torch.rand(2, 4)
    wanted, loss = model(x, -1)
    stepped = [w.detach() - g for w, g in zip(model.weights, torch.autograd.grad(loss, list(model.weights)))]
    found, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(x, 0)
    assert_close((found, list(model.weights)), (wanted, stepped), rtol=1e-4, atol=1e-5)


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent


@pytest.mark.parametrize(
    "function, name",
    [
        (lambda x: while_loop(lambda y: y.sum() < 9, lambda y: (y * 2,), (x,)), "while_loop"),
        (lambda x: func.functionalize(torch.sin)(x), "torch.func"),
        (lambda x: func.linearize(torch.sin, x)[0], "torch.func.linearize"),
        (dual, "forward_ad"),
        (lambda x: func.vmap(lambda y: y.add_(1))(x), "torch.func.vmap"),
        (lambda x: func.vmap(torch.rand_like, randomness="same")(x), "torch.func.vmap"),
    ],
)
def test_the_rest_is_refused_by_name(function, name):
    with pytest.raises(poptorch.Error, match=name):
        poptorch.inferenceModel(Model(lambda self, x: function(x))).compile(torch.ones(2))


def test_a_compiled_module_is_traced_as_it_was_written():
    linear, x = torch.nn.Linear(2, 2), torch.ones(2)
    assert_close(poptorch.inferenceModel(torch.compile(linear, backend="eager"))(x), linear(x))
