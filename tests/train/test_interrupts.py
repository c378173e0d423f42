"""Ctrl-C at the instants at which Python delivers it: on entering a function, and on return from a built-in one."""

import random
import signal
import sys
import threading

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from tests.train import models
from tests.train.models import assert_close


def interrupted(action, instant=None):
    """Run `action`, with Ctrl-C at that one of its instants. It gives how many of them passed."""
    passed = 0

    def watch(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            passed += 1
            if passed - 1 == instant:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(watch)
        action()
    except KeyboardInterrupt:
        assert instant is not None
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return passed


def make(**options):
    def loss(params, count, ids, targets):
        return models.loss(params, ids, ops.dropout(targets, 0.5)), count + 1

    optimizer = pag.optim.Adam(pag.optim.linear_schedule(0.05, 1000))
    scaling = pag.optim.LossScale(4, growth_interval=50)
    return pag.Trainer(loss, models.initial(), optimizer, state=0, loss_scale=scaling, seed=3, **options)


def assert_unbroken(trainer, **options):
    unbroken = make(**options)
    for step in range(trainer.step_count):
        unbroken.step(*models.batch(step))
    assert trainer.state == trainer.step_count and trainer.loss_scale == unbroken.loss_scale
    assert_close(trainer.params, unbroken.params, 0)


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "sharded": "table", "remote": "table"}], ids=["one", "two"])
def test_training_goes_on_from_any_instant_as_if_unbroken(options, tmp_path):
    trainer, rng, path = make(**options), random.Random(0), tmp_path / "run"

    def step():
        trainer.step(*models.batch(trainer.step_count))

    def take_turns():
        trainer.evaluate(*models.batch(0))
        step()

    def assign():
        trainer.params = trainer.params

    def load():
        trainer.load(path)

    step(), take_turns(), trainer.save(path)
    for action, tries in [(step, 100), (take_turns, 40), (assign, 20), (lambda: trainer.save(path), 20), (load, 30)]:
        instants = interrupted(action)
        for instant in rng.sample(range(instants), min(tries, instants)):
            before = trainer.step_count
            interrupted(action, instant)
            assert trainer.state == trainer.step_count and (action is load or trainer.step_count - before in (0, 1))
            step()
    assert_unbroken(trainer, **options)


def test_several_steps_in_one_run_are_all_kept_or_none():
    trainer, rng = make(), random.Random(1)

    def steps():
        first = trainer.step_count
        trainer.steps(2, *map(np.concatenate, zip(models.batch(first), models.batch(first + 1))))

    steps()
    instants = interrupted(steps)
    for instant in rng.sample(range(instants), 40):
        interrupted(steps, instant)
        assert trainer.state == trainer.step_count and trainer.step_count % 2 == 0
    assert 4 < trainer.step_count < 84
    stepwise = make()
    assert_close(trainer.params, models.trained(stepwise, range(trainer.step_count))[1])


def test_an_interrupted_build_can_be_tried_again():
    instants, rng = interrupted(lambda: make().report(*models.batch(0))), random.Random(2)
    trainer = make()
    for instant in sorted(rng.sample(range(instants // 4, instants * 3 // 4), 12)):
        interrupted(lambda: trainer.step(*models.batch(0)), instant)
        assert trainer.step_count == 0
    models.trained(trainer, range(2))
    assert_unbroken(trainer)


def test_ctrl_c_does_not_wait_for_a_compile(monkeypatch):
    finish, compile_session, sessions = threading.Event(), pag.popxl.Session, []

    def slow_session(*args, **kwargs):
        sessions.append(None)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert finish.wait(60)
        return compile_session(*args, **kwargs)

    monkeypatch.setattr(pag.popxl, "Session", slow_session)
    double = pag.compile(lambda x: x * 2)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            double(1.0)
    finally:
        finish.set()
        signal.signal(signal.SIGINT, handler)
    assert double(2.0) == 4 and len(sessions) == 1
