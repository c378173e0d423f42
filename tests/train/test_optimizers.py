import numpy as np
import pytest
import torch

import pag_ipu as pag
from pag_ipu import ops, popxl
from tests.graphs import building, run
from tests.train.models import assert_close

START = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32)
TARGETS = np.random.default_rng(1).normal(size=(20, 5)).astype(np.float32)


def ours(optimizer, **options):
    trainer = pag.Trainer(
        lambda p, y: ops.sum((p["a"] * p["b"] - y) ** 2), dict(zip("ab", START)), optimizer, **options
    )
    trainer.steps(20, TARGETS)
    return list(trainer.params.values())


def theirs(make, before_step=lambda step, weights, optimizer: None):
    weights = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in START]
    optimizer = make(weights)
    for step, y in enumerate(TARGETS):
        optimizer.zero_grad()
        (weights[0] * weights[1] - torch.tensor(y)).square().sum().backward()
        before_step(step, weights, optimizer)
        optimizer.step()
    return [weight.detach().numpy() for weight in weights]


@pytest.mark.parametrize(
    "name, settings",
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.02, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.02, "momentum": 0.8, "nesterov": True}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.5, 0.6)}),
        ("AdamW", {"lr": 0.05}),
    ],
)
def test_it_follows_pytorch_for_20_steps(name, settings):
    assert_close(
        ours(getattr(pag.optim, name)(**settings)), theirs(lambda w: getattr(torch.optim, name)(w, **settings))
    )


def test_lamb_follows_its_paper():
    weights, first, second = START.astype(float), 0, 0
    for step, y in enumerate(TARGETS, 1):
        gradients = 2 * (weights[0] * weights[1] - y) * weights[::-1]
        first, second = 0.9 * first + 0.1 * gradients, 0.999 * second + 0.001 * gradients**2
        direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-6) + 0.01 * weights
        trust = np.linalg.norm(weights, axis=1) / np.linalg.norm(direction, axis=1)
        weights = weights - 0.02 * trust[:, None] * direction
    assert_close(ours(pag.optim.LAMB(0.02)), list(weights))


def test_clipping_leaves_a_small_gradient_alone():
    assert_close(ours(pag.optim.SGD(0.01, max_grad_norm=1e3)), theirs(lambda weights: torch.optim.SGD(weights, 0.01)))


def test_clipping_schedules_and_per_parameter_settings():
    schedule = pag.optim.cosine_schedule(0.1, 20, warmup=3)

    def before_step(step, weights, optimizer):
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.param_groups[0]["lr"] = schedule(step)

    expected = theirs(lambda w: torch.optim.SGD([{"params": w[:1]}, {"params": w[1:], "lr": 0.3}]), before_step)
    assert_close(ours(pag.optim.SGD(schedule, max_grad_norm=0.5, per_parameter={"b": {"lr": 0.3}})), expected)
    assert [schedule(step) for step in (0, 3, 20)] == pytest.approx([0.1 / 3, 0.1, 0])


def test_frozen_parameters_do_not_move():
    a, b = ours(pag.optim.AdamW(0.1), frozen="b")
    assert (a != START[0]).all() and (b == START[1]).all()


def test_in_a_graph_of_ones_own(device):
    optimizer = pag.optim.SGD(0.25, momentum=0.5)
    with building() as ir:
        tape = pag.Tape()
        weights = {
            name: tape.wrap(popxl.variable(np.float32([4, 8])), requires_grad=True) for name in ("dense", "rows")
        }
        state = optimizer.init(weights)
        tape.backward(ops.sum(weights["dense"] ** 2) + ops.sum(weights["rows"][[1, 1]]))
        optimizer.update_(
            weights, {"dense": tape.grad(weights["dense"]), "rows": tape.grad(weights["rows"], sparse=True)}, state
        )
    np.testing.assert_array_equal(run(ir, list(weights.values()), device), [[2, 4], [4, 7.5]])
