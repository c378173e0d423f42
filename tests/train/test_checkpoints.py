import multiprocessing
import os
import random
import resource
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pag_ipu as pag
from pag_ipu import ops
from tests.train import models
from tests.train.models import assert_close, trained


def noisy(**options):
    def loss(params, ids, targets):
        return models.loss(params, ids, ops.dropout(targets, 0.5))

    scaling = pag.optim.LossScale(4, growth_interval=3)
    return pag.Trainer(loss, models.initial(), pag.optim.Adam(0.05), loss_scale=scaling, **options)


def test_a_run_resumes_bit_for_bit(tmp_path):
    first, second = noisy(seed=7), noisy(seed=8)
    first.lr = 0.1
    trained(first, range(2))
    first.save(tmp_path / "run", {"place": [2, "é"]})
    assert second.load(tmp_path / "run") == {"place": [2, "é"]}
    assert_close(trained(second, range(2, 5)), trained(first, range(2, 5)), 0)
    assert (second.step_count, second.loss_scale) == (5, 8)


def test_it_loads_on_another_number_of_replicas(tmp_path):
    first = models.trainer(replicas=4, sharded="table", shard_optimizer=True, sparse="table")
    second = models.trainer(replicas=2, remote="table")
    trained(first, range(2))
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    assert load_file(tmp_path / "run")["params/table"].shape == (7, 3)
    assert_close(trained(second, range(2, 4)), trained(first, range(2, 4)))


def test_format_1_still_loads_and_goes_on_as_it_would_have():
    resumed, unbroken = models.trainer(), models.trainer()
    assert resumed.load(Path(__file__).with_name("format1.safetensors")) == {"place": 2}
    trained(unbroken, range(2))
    assert_close(trained(resumed, range(2, 4)), trained(unbroken, range(2, 4)))


def other(params, optimizer=pag.optim.Adam):
    return lambda path: pag.Trainer(models.loss, {**models.initial(), **params}, optimizer()).save(path)


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9] + b"123456789"), "checksum"),
        (lambda path: save_file({"w": np.ones(2)}, path), "no Trainer saved it"),
        (lambda path: save_file({"w": np.ones(2)}, path, {"pag_ipu": '{"format": 99}'}), "format 99, newer"),
        (other({"extra": np.ones(1)}), "it also has .*params/extra"),
        (other({"table": np.ones((8, 3))}), r"params/table is float32\[8, 3\] there"),
        (other({}, pag.optim.SGD), "the state of SGD"),
    ],
)
def test_a_bad_file_is_refused_and_the_trainer_is_unchanged(spoil, words, tmp_path):
    other({"table": np.ones((7, 3))})(tmp_path / "run")
    spoil(tmp_path / "run")
    trainer = models.trainer()
    with pytest.raises(ValueError, match=words):
        trainer.load(tmp_path / "run")
    assert_close(trainer.params, models.trainer().params, 0)


def large():
    return pag.Trainer(ops.sum, np.ones(1 << 19, np.float32), pag.optim.Adam())


def test_a_save_that_runs_out_of_room_leaves_the_previous_one_whole(tmp_path):
    trainer = large()
    trainer.save(tmp_path / "run", "old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="left as it was"):
            trainer.save(tmp_path / "run", "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert trainer.load(tmp_path / "run") == "old" and [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_checkpoint_has_the_permissions_of_any_new_file(tmp_path):
    large().save(tmp_path / "run")
    (tmp_path / "other").touch()
    assert (tmp_path / "run").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_any_name_that_the_file_system_takes_will_do(tmp_path):
    trainer, path = large(), tmp_path / "é [1]" / ("x" * 255)
    trainer.save(path, "kept")
    assert trainer.load(path) == "kept"


def test_writers_to_one_path_all_succeed_and_a_reader_always_finds_one_whole(tmp_path):
    def save_and_load(number):
        trainer = pag.Trainer(ops.sum, np.full(1 << 16, number, np.float32), pag.optim.SGD())
        reader = pag.Trainer(ops.sum, np.zeros(1 << 16, np.float32), pag.optim.SGD())
        for _ in range(20):
            trainer.save(tmp_path / "run", number)
            assert reader.load(tmp_path / "run") == reader.params[-1]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load, range(3)))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_saving_and_loading_need_one_tensor_at_most(tmp_path):
    trainer = pag.Trainer(lambda p: p[0].sum(), [np.ones(1 << 21, np.float32)] * 4, pag.optim.Adam())
    trainer.save(tmp_path / "run")
    tracemalloc.start()
    try:
        trainer.load(tmp_path / "run")
        for action in (trainer.save, trainer.load):
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.reset_peak()
            action(tmp_path / "run")
            assert held > 12 << 23 and tracemalloc.get_traced_memory()[1] - held < 1.1 * (1 << 23)
    finally:
        tracemalloc.stop()


def keep_saving(path, started):
    trainer = large()
    while True:
        trainer.save(path, "whole")
        started.set()


@pytest.mark.slow
def test_a_process_killed_while_saving_always_leaves_a_checkpoint(tmp_path):
    context, rng = multiprocessing.get_context("spawn"), random.Random(0)
    for _ in range(20):
        started = context.Event()
        process = context.Process(target=keep_saving, args=(tmp_path / "run", started))
        process.start()
        assert started.wait(120)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert large().load(tmp_path / "run") == "whole"
    # An empty file may be a living save's, which has yet to lock it, so it is spared for a minute.
    for path in tmp_path.iterdir():
        os.utime(path, (time.time() - 61,) * 2)
    large().save(tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
