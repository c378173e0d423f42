import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pag_ipu as pag
from pag_ipu import ops, poptorch
from pag_ipu.poptorch.rules import RULES
from tests.poptorch.oracle import Model, assert_matches_torch

LABELS = torch.tensor([2, 0, 1, -100])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def classifier(*layers):
    return Model(lambda self, x, labels: F.cross_entropy(self.net(x), labels), net=nn.Sequential(*layers))


def cnn():
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return classifier(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


def test_mlp():
    assert_matches_torch(classifier(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3)), torch.randn(4, 5), labels=LABELS)


@pytest.mark.parametrize("training", [True, False])
def test_cnn_with_batch_norm(training):
    assert_matches_torch(cnn().train(training), torch.randn(4, 2, 6, 5), LABELS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        pytest.param(lambda: nn.LSTM(3, 4, bias=False, proj_size=2), marks=pytest.mark.slow),
        pytest.param(lambda: nn.GRU(3, 4), marks=pytest.mark.slow),
        pytest.param(lambda: nn.RNN(3, 4), marks=pytest.mark.slow),
    ],
)
def test_recurrent_layers(make):
    def loss(self, x):
        outputs, state = self.rnn(x)
        return outputs.sin().sum() + state[-1].square().sum()

    assert_matches_torch(Model(loss, rnn=make()), torch.randn(2, 5, 3))


def test_transformer_encoder_with_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = Model(
        lambda self, x, pad: self.net(x, src_key_padding_mask=pad).sin().sum(), net=nn.TransformerEncoder(layer, 2)
    )
    assert_matches_torch(model, torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        y = x.round()
        ctx.save_for_backward(x, y)
        ctx.factor, ctx.positive = factor, x > 0
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * ctx.factor * x.cos() + y * ctx.positive, None


rounded = Rounded.apply


def without_grad(self, x):
    with torch.no_grad():
        doubled = self.w * 2
    return (self.w * doubled + self.w.detach() ** 2 * self.w * x).sum()


def force_field(self, x):
    x = x.detach().requires_grad_()
    (force,) = torch.autograd.grad((x @ self.w.T).tanh().sum(), x, create_graph=True)
    (constant,) = torch.autograd.grad((x * self.w).sin(), self.w, torch.ones(3, 4))
    return (force.square() + constant * self.w).sum()


def writes_through_views(self, x):
    out = torch.zeros(3, 4)
    column = out[:, 1]
    out[1:] = self.w[:2] * x[0]
    out.t()[1].add_(self.w[:, 0])
    copy = out.clone()
    copy.view(-1).mul_(2)
    return (column * column).sum() + (copy * x).sum()


def looped(self, x):
    def body(h, count):
        (h,) = poptorch.cond(count % 2 == 0, lambda h: rounded(h * self.w, 2), [h], lambda h: h.sin() + self.w, [h])
        return h.tanh(), count + 1

    return poptorch.for_loop(3, body, [x, torch.tensor(0)])[0].sum()


def many_ops(self, x):
    w, index = self.w, x.argmax(1)
    parts = [
        w.gather(1, index[:, None]) * F.one_hot(index, 4),
        w.max(0).values.cumsum(0) / w.std(1, keepdim=True),
        F.pad(w, (1, -1), value=2).flip(0).roll(1, 1),
        w.scatter_add(1, index[:, None], (w * x)[:, :1]).masked_fill(x > 1, 3),
        F.normalize(w).clamp(min=0) + F.softplus(w).topk(2).values.mean(),
        torch.einsum("ij,kj,kl->il", w, x, w).logsumexp(0) + torch.cdist(w, x, 1).sum(),
        F.embedding(index % 3, w, padding_idx=1) + F.interpolate(w[None], scale_factor=2.0)[0, :, 1:5],
        F.group_norm(w[None], 1)[0] + F.binary_cross_entropy_with_logits(w, x.sigmoid()) + F.hardshrink(w),
    ]
    return torch.stack(torch.broadcast_tensors(*parts)).sin().sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: (rounded(self.w * x, 3) * x).sum(),
        without_grad,
        force_field,
        writes_through_views,
        looped,
        many_ops,
    ],
    ids=lambda function: function.__name__,
)
def test_what_a_plain_trace_loses(function):
    assert_matches_torch(Model(function, w=torch.randn(3, 4)), torch.randn(3, 4))


def test_tied_weights_have_one_name_and_one_gradient():
    model = Model(
        lambda self, ids: self.head(self.table(ids)).sin().sum(), table=nn.Embedding(5, 3), head=nn.Linear(3, 5)
    )
    model.head.weight = model.table.weight
    assert list(pag.from_torch(model, torch.tensor([1]))[1]) == ["table.weight", "head.bias"]
    assert_matches_torch(model, torch.tensor([1, 1, 4]))


def test_buffers_move_as_in_torch_and_the_module_is_left_alone():
    model, x = cnn(), torch.randn(4, 2, 6, 5)
    fn, params = pag.from_torch(model, x, LABELS)
    _, buffers = pag.compile(fn.with_buffers)(params, fn.buffers, x.numpy(), LABELS.numpy())
    assert model.net[1].num_batches_tracked == 0
    model(x, LABELS)
    for name, buffer in model.named_buffers():
        np.testing.assert_allclose(buffers[name], buffer, atol=1e-6)


def test_dropout_is_fresh_and_is_off_in_evaluation_and_outputs_nest():
    model = Model(lambda self, x: {"kept": [self.drop(x * self.w)]}, drop=nn.Dropout(0.25), w=torch.ones(()))
    fn, params = pag.from_torch(model, torch.ones(2))
    compiled, x = pag.compile(fn), np.ones(4000, np.float32)
    first, second = (compiled(params, x)["kept"][0] for _ in range(2))
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and abs(first.mean() - 1) < 0.04 and (first != second).any()
    trainer = pag.Trainer(lambda params, x: ops.min(fn(params, x)["kept"][0]), params, pag.optim.SGD())
    assert trainer.evaluate(x) == 1


def test_unsupported_ops_are_listed_together_and_can_be_given_rules(monkeypatch):
    library = torch.library.Library("listed_together", "DEF")
    for name in ("warp", "neg"):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, torch.clone, "CPU")
    mine = torch.ops.listed_together
    # The second has the name of an op of ATen's, whose rule must not serve it, nor be replaced.
    model = Model(lambda self, x: mine.warp(x) + mine.neg(x) * 10 + (-x) * 100)
    with pytest.raises(poptorch.Error, match=r"(?s)warp at .*test_from_torch.py:\d+.*neg at .*register_rule"):
        pag.from_torch(model, torch.ones(1))
    for key in ("warp", "listed_together.neg", "nextafter"):
        monkeypatch.setitem(RULES, key, None)
    poptorch.register_rule("warp", ops.square)
    poptorch.register_rule(mine.neg, lambda x: x + 1)
    fn, params = pag.from_torch(model, torch.ones(1))
    assert pag.compile(fn)(params, np.full(1, 2.0)) == [4 + 30 - 200]
    poptorch.register_rule("aten.nextafter", lambda x, towards: x)
    pag.from_torch(Model(lambda self, x: torch.nextafter(x, x)), torch.ones(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x.nonzero(),
    ],
)
def test_control_flow_on_data_is_an_error(function):
    with pytest.raises(poptorch.Error, match=r"test_from_torch.py:\d+ needs the data"):
        pag.from_torch(Model(lambda self, x: function(x)), torch.ones(2))


@pytest.mark.parametrize("reduction, end_to_end", [("mean", False), ("sum", True)])
def test_ctc_loss(reduction, end_to_end):
    def forward(self, targets, durations, lengths):
        return nn.functional.ctc_loss(self.scores.log_softmax(2), targets, durations, lengths, 1, reduction, True)

    # Repeated labels, an empty target, and one that its four steps cannot spell.
    targets = torch.tensor([[2, 2, 0], [3, -1, -1], [-1, -1, -1], [0, 0, 0]])
    arguments = targets[targets >= 0] if end_to_end else targets, torch.tensor([6, 3, 5, 4]), (targets >= 0).sum(1)
    assert_matches_torch(Model(forward, scores=torch.randn(6, 4, 4)), *arguments)
