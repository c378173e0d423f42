"""A wrapped model never runs on stale or dropped input: it gives what torch gives, or refuses by name."""

import collections
import copy
import dataclasses
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pag_ipu as pag
from pag_ipu import poptorch
from tests.poptorch.oracle import Model

SCALE = 1.0


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Derived:
    value: torch.Tensor

    def __post_init__(self):
        self.twice = self.value * 2


class Tagged(dict):
    pass


def test_tensors_in_any_object_are_inputs_and_results():
    def objects(k):
        value, tagged = torch.tensor([k]), Tagged(a=1)
        tagged.extra, cyclic = value + 1, Plain(value=value + 2)
        cyclic.child = Plain(parent=cyclic)
        layer = nn.Linear(1, 1).requires_grad_(False)
        return Slotted(value), Derived(value), tagged, cyclic, collections.deque([value + 3]), layer

    def forward(self, slotted, derived, tagged, cyclic, queue, layer, key):
        parts = [slotted.value, derived.twice, tagged.extra, cyclic.child.parent.value, queue[0], layer(queue[0])]
        return Plain(inner=Slotted(torch.cat(parts) * self.factors[key]))

    model, key = Model(forward), Plain(name="a key by identity")
    model.factors = {key: 2}
    wrapped = poptorch.inferenceModel(model)
    for k in (1.0, 5.0):
        given = objects(k)
        assert_close(wrapped(*given, key).inner.value, model(*given, key).inner.value)
    key.name = "another"
    with pytest.raises(poptorch.Error, match=r"Value mismatch for args\[6\].name"):
        wrapped(*given, key)


def test_what_forward_puts_in_a_cache_reaches_the_caller():
    def forward(self, x, cache, totals):
        layer = cache.layers[0]
        layer.keys = x if layer.keys is None else torch.cat([layer.keys, x])
        cache.length += 1
        totals["sum"] = totals["sum"] + x
        return layer.keys.sum() * cache.length, cache

    model = Model(forward)
    wrapped = poptorch.inferenceModel(model)
    ours, theirs = ((Plain(layers=[Plain(keys=None)], length=0), {"sum": torch.zeros(1)}) for _ in range(2))
    layer = ours[0].layers[0]
    wrapped.compile(torch.ones(1), *ours)
    assert layer.keys is None and ours[0].length == 0
    for x in torch.arange(1.0, 4)[:, None]:
        found, cache = wrapped(x, *ours)
        assert_close(found, model(x, *theirs)[0])
        assert_close((layer.keys, cache.layers[0].keys, ours[1]), (*[theirs[0].layers[0].keys] * 2, theirs[1]))


def test_a_write_to_one_of_two_aliases_is_refused():
    x = torch.ones(2)
    with pytest.raises(poptorch.Error, match="shares its memory"):
        poptorch.inferenceModel(Model(lambda self, a, b: a.add_(1) * b))(x, x)
    assert x.tolist() == [1, 1]


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("where", ["argument", "buffer", "attribute", "as_subclass", "new", "from_torch"])
def test_a_subclass_is_refused_by_name(where):
    odd, x = torch.ones(2).as_subclass(Doubling), torch.ones(2)
    makers = {"as_subclass": lambda x: x.as_subclass(Doubling), "new": lambda x: Doubling(x)}
    model = Model(lambda self, x: makers.get(where, torch.neg)(x) * getattr(self, "odd", 1))
    if where in ("buffer", "attribute"):
        model.register_buffer("odd", odd) if where == "buffer" else setattr(model, "odd", odd)
    with pytest.raises(poptorch.Error, match="Doubling"):
        if where == "from_torch":
            pag.from_torch(model, odd)
        poptorch.inferenceModel(model).compile(odd if where == "argument" else x)


def test_causal_biases_mask_as_in_torch():
    bias = pytest.importorskip("torch.nn.attention.bias")

    def forward(self, q, k, mask):
        return [F.scaled_dot_product_attention(q, k, k, each) for each in (mask, bias.causal_lower_right(2, 5))]

    model, q, k = Model(forward), torch.randn(1, 1, 2, 4), torch.randn(1, 1, 5, 4)
    wrapped = poptorch.inferenceModel(model)
    assert_close(wrapped(q, k, bias.causal_upper_left(2, 5)), model(q, k, bias.causal_upper_left(2, 5)))
    with pytest.raises(poptorch.Error, match="mismatch.*CausalBias"):
        wrapped(q, k, bias.causal_lower_right(2, 5))


def seeded(x):
    torch.manual_seed(0)
    return F.dropout(x)


def forked(x):
    with torch.random.fork_rng():
        return x + torch.rand(2)


def restored(x):
    state, first = torch.get_rng_state(), torch.randn(2)
    torch.set_rng_state(state)
    return x + first - torch.randn(2)


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return F.dropout(x)

    @staticmethod
    def backward(ctx, g):
        torch.set_rng_state(ctx.state)
        return F.dropout(g)


def own_generator(x):
    return x + torch.rand(2, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("function", [seeded, forked, restored, Replayed.apply, own_generator])
def test_steering_torchs_random_numbers_is_refused(function):
    model = Model(lambda self, x: poptorch.identity_loss(function(self.w * x), "sum"), w=torch.ones(2))
    state = torch.manual_seed(0).get_state()
    with pytest.raises(poptorch.Error, match=r"test_fresh_inputs.py:\d+.*own stream"):
        poptorch.trainingModel(model).compile(torch.ones(2))
    assert torch.equal(state, torch.get_rng_state())


def test_a_checkpoint_repeats_its_draws():
    def forward(self, x):
        torch.set_rng_state(torch.get_rng_state())
        y = checkpoint(F.dropout, self.w * x, use_reentrant=False)
        return y, poptorch.identity_loss(y, "sum")

    model = Model(forward, w=torch.ones(64))
    y, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(torch.ones(64))
    assert_close(1 - model.w, y)


def test_whatever_forward_read_is_read_again(monkeypatch):
    traces, enclosed = [], 1.0

    class Adapter(nn.Module):
        shared = 1.0

        def __init__(self):
            super().__init__()
            self.scaling, self.listed, self.active = {"default": 1.0}, [[1.0]], {"a"}
            self.config, self.space, self.slotted = Plain(inner=Plain(t=1.0)), types.SimpleNamespace(t=1), Slotted(1)
            self.table, self.array, self.act, self.calls = torch.ones(1), np.ones(1), nn.LeakyReLU(), 0

        def forward(self, x):
            traces.append(poptorch.isRunningOnIpu())
            self.calls += 1
            numbers = [self.scaling["default"], self.listed[0][0], len(self.active), self.config.inner.t, self.shared]
            numbers += [self.space.t, self.slotted.value, self.array[0], getattr(self, "late", 1), enclosed, SCALE]
            return self.act(x * torch.tensor(numbers).float() * self.table)

    def change_enclosed():
        nonlocal enclosed
        enclosed = 2.0

    model, x = Adapter(), -torch.ones(())
    wrapped = poptorch.inferenceModel(model)
    changes = [
        lambda: model.scaling.update(default=2.0),
        lambda: model.listed[0].__setitem__(0, 2.0),
        lambda: model.active.add("b"),
        lambda: setattr(model.config.inner, "t", 2.0),
        lambda: setattr(Adapter, "shared", 2.0),
        lambda: setattr(wrapped, "shared", 3.0),
        lambda: setattr(model.space, "t", 2),
        lambda: setattr(model.slotted, "value", 2),
        lambda: model.array.fill(2),
        lambda: setattr(model, "late", 2),
        change_enclosed,
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: model.table.data.mul_(2),
        lambda: setattr(model.act, "negative_slope", 0.5),
        lambda: setattr(model, "act", nn.Tanh()),
        lambda: model.act.register_forward_hook(lambda module, args, y: y * 2),
    ]
    wrapped(x)
    with pytest.warns(UserWarning, match="compiled again whenever self.slotted.value"):
        for count, change in enumerate(changes, 2):
            change()
            wrapped.compile(x)
            assert sum(traces) == count
    model.unread, model.config.unread, model.scaling["default"] = 1, 1, float("2")
    assert_close(wrapped(x), model(x))
    assert sum(traces) == count


def test_an_attribute_that_forward_moves_on_acts_as_in_torch():
    def forward(self, x):
        self.step += 1
        return x * self.step

    for first in (0, torch.zeros(())):
        model = Model(forward)
        model.step = first
        wrapped = poptorch.inferenceModel(model)
        wrapped.compile(torch.ones(()))
        assert [wrapped(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def in_attribute(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h


def in_dict(self, x):
    self.kept["h"] = self.kept.get("h", 0) + x
    return self.kept["h"]


@pytest.mark.parametrize("function", [in_attribute, in_dict])
def test_state_that_the_device_would_lose_is_refused(function):
    model = Model(function)
    model.h, model.kept = None, {}
    wrapped = poptorch.inferenceModel(model)
    with pytest.raises(poptorch.Error, match="buffer"):
        assert wrapped(torch.ones(())) == 1
        wrapped(torch.ones(()))


def test_training_goes_on_across_a_change_and_across_a_failed_one():
    def forward(self, x):
        return poptorch.identity_loss((self.norm(x * self.a) * self.scale - self.b).square(), "sum")

    torch.manual_seed(0)
    model = Model(forward, a=torch.ones(2), b=torch.ones(2), norm=nn.BatchNorm1d(2, eps=1))
    model.scale = 1.0
    reference = copy.deepcopy(model)
    wrapped = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters(), 0.1))
    optimizer = torch.optim.Adam(reference.parameters(), 0.1)
    changes = [id, lambda m: setattr(m, "scale", 2.0), lambda m: (m.a.requires_grad_(False), m.norm.eval())]
    for change, x in zip(changes, torch.randn(3, 4, 2)):
        change(model), change(reference)
        wrapped(x)
        optimizer.zero_grad(), reference(x).backward(), optimizer.step()
        model.scale, scale = "no number", model.scale
        with pytest.raises(TypeError):
            wrapped(x)
        model.scale = scale
    assert_close(model.state_dict(), reference.state_dict())


def test_a_bad_output_period_takes_no_step_and_absurd_replicas_are_refused():
    model = Model(lambda self, x: poptorch.identity_loss(self.w * x, "sum"), w=torch.ones(1))
    options = poptorch.Options().deviceIterations(3).outputMode(poptorch.OutputMode.EveryN, 2)
    with pytest.raises(poptorch.Error, match="period"):
        poptorch.trainingModel(model, options)(torch.ones(3))
    assert model.w.item() == 1
    with pytest.raises(poptorch.Error, match="1000000"):
        poptorch.Options().replicationFactor(10**6)


def layer_drop(self, x):
    chance = random.uniform(0, 1)
    return x if chance < self.rate else -x


@pytest.mark.parametrize(
    "function, rate, traces",
    [
        (lambda self, x: x * np.random.beta(1, 1), 0, 2),
        (lambda self, x: x * self.generator.random(), 0, 2),
        (layer_drop, 0.5, 2),
        (layer_drop, 0, 1),
    ],
)
def test_a_draw_on_the_host_is_made_for_each_call(function, rate, traces):
    def run(wrap):
        random.seed(1), np.random.seed(1)
        model = Model(function)
        model.rate, model.generator = rate, np.random.default_rng(1)
        wrapped = wrap(model)
        return [wrapped(torch.ones(())) for _ in range(2)]

    seen = []
    with poptorch.registerPreCompileHook(lambda: seen.append(1)):
        assert_close(run(poptorch.inferenceModel), run(lambda model: model))
    assert len(seen) == traces


def test_filling_in_a_default_costs_no_second_compile():
    def forward(self, x):
        if self.kind is None:
            self.kind = "square"
        self.start = min(self.start + 1, 2)
        return poptorch.identity_loss(self.w * x.roll(1)[self.start :][:1], "sum")

    for start, wanted, compiles in [(2, [1, 0, -1], 1), (0, [0, 1, 0], 2)]:
        model = Model(forward, w=torch.ones(()))
        model.kind, model.start, programs = None, start, []
        wrapped = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))
        for loss in wanted:
            assert wrapped(torch.arange(4.0)) == loss
            programs.append(wrapped._program)
        assert len(set(programs)) == compiles


def test_a_dropped_wrapper_is_freed_at_once():
    model = Model(lambda self, x: poptorch.identity_loss(self.w * x * self.scale, "sum"), w=torch.ones(()))
    model.scale, wrapped = 1, poptorch.trainingModel(model)
    wrapped.compile(torch.ones(()))
    model.scale = 2
    wrapped.compile(torch.ones(()))
    watched = weakref.ref(wrapped)
    del wrapped
    assert watched() is None
