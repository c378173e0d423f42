"""What `forward` may do to its module and its tensors: each thing acts as in torch or PopTorch, or is refused."""

import copy
import dataclasses
import io
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pag_ipu as pag
from pag_ipu import poptorch
from tests.poptorch.oracle import Model, assert_matches_torch

HERE = r"test_tracing.py:\d+"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_buffers(model, **buffers):
    for name, t in buffers.items():
        model.register_buffer(name, t)
    return model


def straight_through(self, x):
    y = self.w * x
    y.data = y.data.round()
    z = self.w + x
    z.data.clamp_(-0.5, 0.5)
    return y * x + z * x


def hooks(self, x):
    y = self.w * x
    early = y.sin()
    y.register_hook(lambda g: g.clamp(-0.3, 0.3) * x)
    y.register_hook(lambda g: g * 100).remove()
    return early + y * y


def aliases(self, x):
    y = self.w * x
    y.t().contiguous().add_(1)
    y.t().reshape(-1).zero_()
    y[:, 2].mul_(3)
    scale = x.clone()
    scale.unbind(1)[2].mul_(3), scale.chunk(2, 1)[1].add_(1)
    y.diagonal().add_(self.w[0, :3])
    y.permute(1, 0)[1:, 0] = self.w[1, 1:]
    z = (self.w + 1).detach()
    z.mul_(self.w)
    return y * scale + z + (self.w * 2).unsqueeze_(0).transpose_(1, 2)[0].t()


def strides(self, x):
    y = self.w * x
    pooled = F.adaptive_avg_pool1d(y[None].transpose(1, 2), 1)[0].t()
    return (
        pooled + y.as_strided((3, 4), (1, 2), 2) * x[1:].as_strided((4,), (1,), 2) + torch.add(x, x, out=torch.empty(0))
    )


def switched_off(self, x):
    with torch.no_grad():
        same = self.w.clone()
    with torch.inference_mode():
        fixed = F.linear(x, self.w).reshape(-1).sum()
    assert type(x) is torch.Tensor and isinstance(self.w, nn.Parameter)
    return same * self.w + fixed + torch.distributions.Normal(self.w, 2.0).log_prob(x)


def test_aliases_and_hooks_act_as_in_torch():
    functions = [straight_through, hooks, aliases, strides, switched_off]
    parts = nn.ModuleList(Model(function, w=torch.randn(3, 4)) for function in functions)
    model = Model(lambda self, x: sum((part(x) * x.cos()).sum() for part in self.parts), parts=parts)
    assert_matches_torch(model, torch.randn(3, 4))


def test_hooks_of_parameters_frozen_weights_and_reassigned_buffers():
    def forward(self, x):
        self.mean.data = self.mean * 0.5 + x.mean()
        self.count = self.count + 1
        self.listed[0].add_(x)
        return poptorch.identity_loss(self.w * x * self.frozen + self.normed(x), "sum")

    def make():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = Model(forward, w=torch.ones(2), frozen=torch.ones(2), normed=nn.utils.weight_norm(nn.Linear(2, 2)))
        with_buffers(model, mean=torch.ones(()), count=torch.tensor(0), total=torch.zeros(2))
        model.listed = [model.total]
        model.frozen.requires_grad_(False)
        model.w.register_hook(lambda g: g * torch.tensor([1.0, 0.0]))
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    (model, optimizer), (reference, plain) = make(), make()
    wrapped = poptorch.trainingModel(model, optimizer=optimizer)
    for x in torch.randn(2, 2):
        wrapped(x)
        plain.zero_grad(), reference(x).backward(), plain.step()
    assert_close(model.state_dict(), reference.state_dict())


def test_forward_runs_once_on_shapes_alone():
    calls = []

    def forward(self, x, k):
        calls.append(repr(x))
        self.seen += 1
        outer = x[:, None] * x + torch.zeros(len(x), len(x))
        outer[0] = x
        return poptorch.identity_loss(poptorch.dynamic_slice(outer * self.w, 0, k, 2, 1), "sum")

    model = Model(forward, w=torch.ones(1))
    model.seen = torch.zeros(())
    wrapped = poptorch.trainingModel(model)
    wrapped.compile(torch.zeros(1 << 18), torch.tensor([1 << 20]))
    wrapped.detachFromDevice()
    assert wrapped.report().peak_bytes[0] > 1 << 38
    assert calls == ["tensor(<unavailable>, size=(262144,), dtype=torch.float32)"] and model.seen == 1


@dataclasses.dataclass
class Scores:
    loss: torch.Tensor
    more: OrderedDict


def test_the_ipus_types_and_the_types_of_results():
    def forward(self, x, labels, shift=torch.zeros(())):  # noqa: B008
        assert self.linear(x).dtype == torch.float16
        logits = self.linear(x) + torch.ones(3, device="ipu").to("ipu:0") + shift
        picked = logits.take_along_dim(labels[:, None], 1)
        return Scores(
            F.cross_entropy(logits, labels), OrderedDict(top=logits.max(1), flat=x.t().view(-1), n=2, p=picked)
        )

    kind = type("Classifier", (Model,), {"forward": forward})
    model, x, labels = kind(None, linear=nn.Linear(2, 3)), torch.randn(4, 2).half(), torch.tensor([0, 2, 1, 1])
    wrapped = poptorch.inferenceModel(model)
    with torch.inference_mode():
        wrapped(x, labels.int())
        found = wrapped(x, labels.int(), shift=torch.ones(()))
    logits = F.linear(x, model.linear.weight.half(), model.linear.bias.half()).float() + 2
    assert type(found.more) is OrderedDict and found.more["n"] == 2
    assert_close(found.loss, F.cross_entropy(logits, labels), rtol=2e-3, atol=0)
    assert_close(found.more["top"].indices, logits.argmax(1))
    assert_close(found.more["p"], logits.gather(1, labels[:, None]), rtol=2e-3, atol=0)
    assert_close(found.more["flat"], x.t().flatten())


def carries(self, x):
    self.plain = self.plain + x


def counts(self, x):
    self.number += x.sum()


def reassigns(self, x):
    self.w = nn.Parameter(torch.ones(2))


def replaces_data(self, x):
    self.w.data = x


def reshapes(self, x):
    self.b = x[:1]


def makes_a_layer(self, x):
    self.late = nn.Identity()
    self.late.w = nn.Parameter(torch.ones(2))


def counts_in_a_loop(self, x):
    total = torch.zeros(2)
    poptorch.for_loop(2, lambda y: y + total.add_(1), [x])


@pytest.mark.parametrize(
    "function, message",
    [
        (carries, "Attribute plain is read, and then given"),
        (counts, "Attribute number is read, and then given"),
        (lambda self, x: self.plain.add_(x), "no buffer"),
        (reassigns, "Parameter w is reassigned"),
        (replaces_data, "the parameter w"),
        (lambda self, x: self.w.data.clamp_(0, 1), "the parameter w"),
        (lambda self, x: x + self.row, "shares its memory"),
        (reshapes, "Buffer b is reassigned"),
        (lambda self, x: delattr(self, "b"), "Buffer b is removed"),
        (lambda self, x: self.register_buffer("new", x), "Buffer new is made"),
        (makes_a_layer, "Module late is made"),
        (counts_in_a_loop, "outside a loop"),
        (lambda self, x: x.sum().backward(), "cannot be traced"),
    ],
)
def test_what_the_device_would_lose_is_refused_with_its_line(function, message):
    model = with_buffers(Model(function, w=torch.ones(2)), b=torch.ones(2))
    model.plain, model.number, model.row = torch.ones(2), 0, model.b[:1]
    before = dict(vars(model)), model.w, model.b
    with pytest.raises(poptorch.Error, match=message) as caught:
        poptorch.inferenceModel(model)(torch.ones(2))
    caught.match(HERE)
    assert all(vars(model)[name] is value for name, value in before[0].items()) and not model._modules
    assert model.w is before[1] and model.b is before[2] and model.plain.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["hook", "memory"])
def test_what_only_training_would_lose(kind):
    model = Model(lambda self, x: F.mse_loss(self.b(self.a(x)), x), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    if kind == "hook":
        model.b.register_full_backward_hook(lambda *gradients: None)
    else:
        model.b.weight.data = model.a.weight.data
    poptorch.inferenceModel(model).compile(torch.ones(2))
    with pytest.raises(poptorch.Error, match=f"backward hook at .*{HERE}" if kind == "hook" else "would untie"):
        poptorch.trainingModel(model).compile(torch.ones(2))


def test_a_tensor_that_is_kept_says_that_it_has_no_data():
    def forward(self, x):
        self.last = x * 2

    model = Model(forward)
    poptorch.inferenceModel(model).compile(torch.ones(2))
    with pytest.raises(poptorch.Error, match=f"made at .*{HERE} was kept"):
        model.last + 1
    torch.save(copy.deepcopy(model).last, io.BytesIO())


def test_a_hook_that_the_first_call_installs_is_there_once():
    def forward(self, x):
        if not getattr(self, "installed", False):
            self.inner.register_forward_hook(lambda module, args, y: y * 2)
            self.installed = True
        return self.inner(x)

    x = torch.ones(2)
    fn, params = pag.from_torch(Model(forward, inner=nn.Identity()), x)
    assert pag.compile(lambda x: fn(params, x) + fn(params, x))(x.numpy()).tolist() == [4, 4]
    model = Model(forward, inner=nn.Identity())
    assert [poptorch.inferenceModel(model)(x).tolist() for _ in range(2)] == [[2, 2]] * 2


def test_from_torch_leaves_attributes_alone_and_frozen_weights_still():
    def forward(self, x):
        self.t += 1
        return (x * self.t * self.base * self.w).sum()

    model = Model(forward, base=torch.tensor([2.0]), w=torch.tensor([3.0]))
    model.t = torch.zeros(())
    model.base.requires_grad_(False)
    fn, params = pag.from_torch(model, torch.ones(1))
    assert pag.compile(pag.grad(fn))(params, np.ones(1)) == {"base": 0, "w": 2} and model.t == 0


@pytest.mark.parametrize("how", ["marks", "reentrant", "hooks"])
def test_recomputation_keeps_less_and_changes_nothing(how):
    def layer(self, x):
        for _ in range(4):
            x = (x * self.w).sin()
        return x

    def forward(self, x, on):
        for _ in range(4):
            if on and how != "marks":
                x = checkpoint(layer, self, x * self.w, use_reentrant=how == "reentrant")
            else:
                x = layer(self, x * self.w)
                x = poptorch.recomputationCheckpoint(x) if on else x
        return poptorch.identity_loss(x, "sum")

    model, x = Model(forward, w=torch.rand(64) + 1), torch.randn(64, 64)
    peaks = [poptorch.trainingModel(copy.deepcopy(model)).report(x, on).peak_bytes[0] for on in (False, True)]
    assert peaks[1] < 0.6 * peaks[0]
    if how == "marks":
        assert_matches_torch(Model(lambda self, x: self.inner(x, True), inner=model), x[:2])
