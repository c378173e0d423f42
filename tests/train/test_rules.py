import numpy as np
import pytest
import torch

import pag_ipu as pag
from pag_ipu import ops, optim, popxl
from tests.graphs import building, run
from tests.train import models
from tests.train.models import assert_close, trained
from tests.train.rules import adam_rule

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
MATRICES = {"tall": RNG.normal(size=(7, 3)), "wide": RNG.normal(size=(3, 5)), "twin": RNG.normal(size=(3, 5))}
OTHERS = {"vector": RNG.normal(size=5), "stack": RNG.normal(size=(2, 3, 4)), "scalar": np.array(0.3)}
DIVIDED = {"replicas": 4, "shard_optimizer": True, "sharded": {"tall": pag.Shard(0, pag.Group(size=2))}}


def own_adam(**shared):
    return optim.from_rule(adam_rule, {"m": 0, "v": 0}, lr=0.05, beta=0.9, **shared)


def five_steps(params, optimizer, **options):
    def loss(p, x):
        # Each replica has one of the two blocks of a sharded parameter.
        return sum(ops.sum(ops.sin(w * x)) * (2 if w.shape == (4, 3) else 1) for w in p.values())

    trainer = pag.Trainer(loss, params, optimizer, **options)
    for step in range(5):
        trainer.step(1 + step / 2)
    return trainer.params


def five_of_pytorchs(params, make):
    weights = {name: torch.tensor(x, dtype=torch.float32, requires_grad=True) for name, x in params.items()}
    optimizers = make(weights)
    for step in range(5):
        sum((w * (1 + step / 2)).sin().sum() for w in weights.values()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return {name: w.detach().numpy() for name, w in weights.items()}


@pytest.mark.parametrize(
    "settings, options",
    [
        pytest.param({}, {}, marks=slow),
        ({"lr": 0.5, "beta2_decay": -0.5, "eps": (0.3, 0.9), "d": 1.1, "weight_decay": 0.1, "maximize": True}, DIVIDED),
    ],
)
def test_adafactor_follows_pytorch(settings, options):
    params = {**MATRICES, **OTHERS}
    expected = five_of_pytorchs(params, lambda w: [torch.optim.Adafactor(w.values(), **settings)])
    assert_close(five_steps(params, optim.Adafactor(**settings), **options), expected)


@pytest.mark.parametrize(
    "settings, options",
    [
        ({"lr": 0.05}, DIVIDED),
        pytest.param({"lr": 0.05, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}, {}, marks=slow),
    ],
)
def test_muon_follows_pytorch_beside_another_optimiser(settings, options, monkeypatch):
    def make(w):
        return [torch.optim.Muon([w[name] for name in MATRICES], **settings), torch.optim.AdamW([w["vector"]], 0.1)]

    params = {**MATRICES, "vector": OTHERS["vector"]}
    found = five_steps(params, optim.Muon(**settings, per_parameter={"vector": optim.AdamW(0.1)}), **options)
    # PyTorch iterates in bfloat16, which has under three digits.
    assert_close(found, five_of_pytorchs(params, make), 1e-2)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert_close(found, five_of_pytorchs(params, make))


def test_lion_follows_its_paper():
    w, momentum = OTHERS["vector"], 0
    for step in range(5):
        g = (1 + step / 2) * np.cos(w * (1 + step / 2))
        w, momentum = w - 0.1 * (np.sign(0.9 * momentum + 0.1 * g) + 0.2 * w), 0.99 * momentum + 0.01 * g
    assert_close(five_steps({"w": OTHERS["vector"]}, optim.Lion(0.1, weight_decay=0.2)), {"w": w})


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 4, "sharded": {"table": pag.Shard(0, pag.Group(size=2))}, "shard_optimizer": True},
        pytest.param({"replicas": 2, "sparse": "table", "shard_optimizer": True, "accumulate": 2}, marks=slow),
        pytest.param({"replicas": 2, "sharded": "table", "remote": "table"}, marks=slow),
        pytest.param({"dtype": np.float16, "loss_scale": optim.LossScale(2.0**17)}, marks=slow),
    ],
)
def test_a_rule_gets_what_our_own_optimisers_get(options):
    expected = models.trainer(optim.Adam(0.05, betas=(0.9, 0.99), max_grad_norm=0.5), **options)
    found = models.trainer(own_adam(max_grad_norm=0.5), **options)
    assert_close(trained(found, range(6)), trained(expected, range(6)))
    assert found.skipped_steps == expected.skipped_steps < 6
    assert ("dtype" in options) == (found.skipped_steps > 0)


def test_floats_change_without_compiling_and_the_rest_by_compiling(tmp_path):
    def rule(w, g, slots, step, lr, gains, times):
        return w - lr * gains[1] * g * len(range(times)), {"old": w, "older": slots["old"]}

    def make():
        optimizer = optim.from_rule(rule, {"old": 5, "older": 7}, lr=lambda step: 1.0, gains=(0.0, 1.0), times=1)
        return pag.Trainer(lambda w: w.sum(), np.zeros(2), optimizer)

    trainer = make()
    trainer.step()
    trainer.configure(gains=(0.0, 2.0))
    trainer.step()
    assert len(trainer._programs.by_key) == 1
    trainer.configure(times=2)
    trainer.save(tmp_path / "run")
    resumed = make()
    resumed.load(tmp_path / "run")
    resumed.step()
    assert resumed.params.tolist() == [-7, -7]
    assert [resumed._store.read(f"optimizer/{slot}/")[0] for slot in ("old", "older")] == [-3, -1]


def test_noise_leaves_replicas_equal_and_padding_zero_and_a_chunk_has_its_rank():
    def rule(w, g, slots, step, lr):
        return w + lr * pag.random.normal(w.shape) * (w.ndim - 1), slots

    params = {"bias": np.zeros(6), "whole": np.zeros((2, 3)), "blocks": np.zeros((3, 2)), "chunks": np.zeros((1, 6))}
    optimizer = optim.from_rule(rule, lambda shape: {"unused": 0} if shape == (1, 6) else {}, lr=1.0)
    loss = lambda p: sum(w.sum() for w in p.values())  # noqa: E731
    trainer = pag.Trainer(loss, params, optimizer, replicas=2, sharded="blocks", shard_optimizer=True)
    trainer.step()
    held = trainer.compile(lambda p: p)()
    assert not held["bias"].any() and not held["blocks"][1, 1].any()
    assert (held["whole"][0] == held["whole"][1]).all()
    assert all(len(np.unique(trainer.params[name])) == 6 for name in ("whole", "blocks", "chunks"))


@pytest.mark.parametrize(
    "optimizer, options",
    [
        (optim.Adam, {"replicas": 2, "sparse": "table", "shard_optimizer": True}),
        pytest.param(optim.LAMB, {"replicas": 2, "sharded": "table"}, marks=slow),
        pytest.param(optim.Adafactor, {"replicas": 2, "sharded": "table", "shard_optimizer": True}, marks=slow),
        pytest.param(optim.SGD, {"dtype": np.float16, "loss_scale": optim.LossScale(2.0**17)}, marks=slow),
    ],
)
def test_averaged_weights(optimizer, options, tmp_path):
    def make():
        return models.trainer(optimizer(0.05, ema=0.75, per_parameter={"head.b": {"ema": 0}}), **options)

    trainer = make()
    start = trainer.params
    start["table"] += 1
    trainer.params = start
    assert_close(trainer.ema_params, start, 0)
    table, w = start["table"], start["head"]["w"]
    for step in range(5):
        skipped = trainer.skipped_steps
        trainer.step(*models.batch(step, 4))
        if trainer.skipped_steps == skipped:
            table, w = 0.75 * table + 0.25 * trainer.params["table"], 0.75 * w + 0.25 * trainer.params["head"]["w"]
    assert trainer.skipped_steps < 5
    trainer.save(tmp_path / "run")
    resumed = make()
    resumed.load(tmp_path / "run")
    assert_close(resumed.ema_params, {"table": table, "head": {"w": w, "b": trainer.params["head"]["b"]}})


def test_a_rule_and_an_average_in_a_graph_of_ones_own(device):
    def rule(w, g, slots, step, lr):
        return w - lr * g / ops.sum(g), {"count": slots["count"] + 1}

    optimizer = optim.from_rule(rule, {"count": np.zeros(3)}, lr=1.0, scope="tensor", ema=0.5)
    with building() as ir:
        w = popxl.variable(np.float32([4, 8]))
        state = optimizer.init({"w": w})
        for _ in range(2):
            optimizer.update_({"w": w}, {"w": np.float32([1, 3])}, state)
        results = [pag.Tape().wrap(x) for x in (w, state["slots"]["w"]["ema"], state["slots"]["w"]["count"])]
    found = run(ir, results, device)
    assert [x.tolist() for x in found] == [[3.5, 6.5], [3.6875, 7.0625], [2, 2, 2]]


def _from(rule, slots=None, **settings):
    return optim.from_rule(rule, slots or {}, lr=0.1, **settings)


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: _from(lambda w, g, slots, step: w), {}, r"called as rule\(w, g, slots, step, lr=...\)"),
        (lambda: _from(lambda w, g, slots, step, lr: w), {}, "must return the new weights and a dict"),
        (lambda: _from(lambda w, g, s, t, lr: (w, {}), {"m": 0}), {}, r"given the slots \['m'\], but returned \[\]"),
        (lambda: _from(lambda w, g, s, t, lr: (w.sum(), s)), {}, r"the weights as float32\[2\], but returned float32"),
        (lambda: _from(lambda w, g, s, t, lr: (w - g / g.max(), s)), {"sparse": "table"}, "'table'.*scope='tensor'"),
        (lambda: _from(adam_rule, {"ema": 0}, beta=0.9), {}, "other than 'ema'"),
        (lambda: _from(adam_rule, {"m": np.zeros(2)}, beta=0.9), {}, "starts from a number"),
        (lambda: _from(adam_rule, scope="row", beta=0.9), {}, "'element' or 'tensor'"),
        (optim.Muon, {}, "parameter 'head.b': Muon is for matrices"),
        (optim.Adafactor, {"sparse": "table"}, "whole tensors, but 'table' is sparse"),
        (lambda: optim.Adam(ema=0.9), {"remote": "table"}, "remote table 'table'"),
        (lambda: optim.Adam(ema=1), {}, "below 1"),
        (lambda: optim.Muon(per_parameter={"*": optim.SGD(max_grad_norm=1)}), {}, "give them to the outer one"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.trainer(make(), **options).report(*models.batch(0))
