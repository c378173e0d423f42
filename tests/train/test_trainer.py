import functools

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.cli import demo
from pag_ipu.runtime import remote
from tests.graphs import live_ops, step_of, temporary_bytes
from tests.train import models
from tests.train.models import assert_close, trained

STRIDED = pag.Group(stride=2)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.lru_cache(None)
def reference(kind, sparse=()):
    return trained(models.trainer(getattr(pag.optim, kind)(0.05, max_grad_norm=0.5), sparse=sparse))


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 2, "accumulate": 2},
        {"replicas": 4, "sharded": {"table": pag.Shard(group=STRIDED)}, "shard_optimizer": True},
        slow({"accumulate": 8}),
        slow({"replicas": 4, "sharded": "table", "accumulate": 2}),
        slow({"replicas": 4, "shard_optimizer": True}),
        slow({"replicas": 4, "data_group": STRIDED, "sharded": {"table": pag.Shard(group=pag.Group(size=2))}}),
        slow({"replicas": 8, "sharded": {"table": pag.Shard(group=pag.Group(2, 2))}, "shard_optimizer": True}),
    ],
    ids=str,
)
def test_any_division_gives_the_one_replica_result(options):
    assert_close(trained(models.trainer(pag.optim.LAMB(0.05, max_grad_norm=0.5), **options)), reference("LAMB"))


def test_sparse_equals_dense_where_the_mathematics_agrees():
    assert_close(reference("Adagrad", "table"), reference("Adagrad"))


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 4, "sharded": "table", "sparse": "table"},
        {"replicas": 4, "sharded": {"table": pag.Shard(group=STRIDED)}, "remote": "table", "accumulate": 2},
        slow({"replicas": 2, "sparse": "table", "accumulate": 2, "shard_optimizer": True}),
        slow({"remote": "table"}),
    ],
    ids=str,
)
def test_sharded_and_remote_tables_change_no_result(options):
    assert_close(
        trained(models.trainer(pag.optim.Adam(0.05, max_grad_norm=0.5), **options)), reference("Adam", "table")
    )


@pytest.mark.emulator_only("it looks inside the program")
def test_no_table_sized_temporary_and_no_remote_table_on_the_chip():
    def step(**options):
        params = {**models.initial(), "table": np.zeros((100_000, 3), np.float32)}
        return step_of(
            pag.Trainer(models.loss, params, pag.optim.Adam(), dtype=np.float16, **options), *models.batch(0)
        )

    assert temporary_bytes(step(sparse="table", replicas=2, sharded="table")) < 50_000
    # Outside the branch that serves the host, a page at a time.
    sizes = {}
    for op in live_ops(step(remote="table")):
        sizes[op.graph] = max([sizes.get(op.graph, 0), *[np.prod(spec.shape) for spec in op.inputs + op.outputs]])
    assert sizes[""] < 100 and 4 * max(sizes.values()) <= remote.PAGE_BYTES


@pytest.mark.emulator_only("it looks inside the program")
def test_gradients_share_a_collective_and_optimiser_state_is_divided():
    def step(**options):
        params = [np.ones((8, 8))] * 5
        return step_of(pag.Trainer(lambda p: sum(map(ops.sum, p)), params, pag.optim.Adam(), replicas=4, **options))

    assert [op.kind for op in live_ops(step())].count("replicated_all_reduce") == 1
    state = [
        sum(variable.nelms for name, variable in executable.variables.items() if "optimizer" in name)
        for executable in (step(), step(shard_optimizer=True))
    ]
    assert state == [640, 160]


def test_means_are_over_all_examples():
    def counted(bias, labels):
        return pag.Mean(ops.cross_entropy(ops.tile(bias, (3, 1)), labels, reduction="sum"), ops.sum(labels >= 0))

    unequal = pag.Trainer(counted, np.zeros(2), pag.optim.SGD(1), accumulate=2)
    unequal.step(np.array([0, -100, -100, 1, 1, 1]))
    assert unequal.params.tolist() == [-0.25, 0.25]
    twice = pag.Trainer(lambda w, x: ops.all_reduce(w * x[0], "mean") ** 2, 1.0, pag.optim.SGD(1), replicas=2)
    twice.step(np.float32([1, 3]))
    assert twice.params == 1 - 8


def test_steps_aux_seeds_evaluation_and_a_new_rate():
    traces = []

    def loss(w, x, scale):
        traces.append(1)
        y = ops.dropout(x * w * scale, 0.5)
        return y.mean(), {"rows": x, "count": ops.sum(x > 0)}

    first, second = (pag.Trainer(loss, 1.0, pag.optim.SGD(0.01), replicas=2, has_aux=True, seed=3) for _ in range(2))
    data, scale = np.arange(24.0), pag.whole(np.ones(1))
    losses, aux = first.steps(2, data, scale)
    assert losses.tolist() == [second.step(half, scale)[0] for half in np.split(data, 2)]
    assert aux["rows"].tolist() == data.tolist() and aux["count"].tolist() == [11, 12]
    before, second.lr = second.params, 0
    second.step(data[:12], scale)
    assert len(traces) == 2 and second.params == before
    assert second.evaluate(np.ones(4), scale)[0] == before
    assert second.compile(lambda w, x: w * x)(np.ones(2)).tolist() == [before] * 2


def test_an_overflow_on_one_replica_skips_the_step_everywhere_and_state_moves_once():
    def loss(w, calls, x):
        assert w.dtype == x.dtype == pag.popxl.float16
        y, calls = pag.checkpoint(lambda w, calls: (ops.sum(ops.sin(w) * x), calls + 1))(w, calls)
        return y, calls

    scaling = pag.optim.LossScale(1024, growth_interval=2)
    trainer = pag.Trainer(loss, 0.0, pag.optim.SGD(1), replicas=2, dtype=np.float16, state=0, loss_scale=scaling)
    trainer.step(np.float32([1, 1000]))
    assert (trainer.params, trainer.state, trainer.skipped_steps, trainer.loss_scale) == (0, 0, 1, 512)
    trainer.steps(2, np.full(4, 2.0**-20))
    assert (trainer.params, trainer.state, trainer.skipped_steps, trainer.loss_scale) == (-(2.0**-19), 2, 1, 1024)


@pytest.mark.slow
def test_the_demo_in_float16_ends_within_two_percent():
    full, half = (
        np.mean(demo.train(demo.make_trainer(demo.STEPS, dtype), demo.read_text(None), demo.STEPS)[-50:])
        for dtype in (None, np.float16)
    )
    assert full < 2 and abs(half / full - 1) < 0.02


def test_a_bad_batch_leaves_the_weights_as_they_were():
    trainer = models.trainer(replicas=2, sparse="table")
    _, before = trained(trainer, [0])
    ids, targets = models.batch(1)
    for batch, error, words in [
        ((ids[:7], targets[:7]), ValueError, "7 rows do not divide among 2 replicas"),
        ((ids * 1.0, targets), TypeError, "must have the dtype and rank"),
        ((ids, targets[:, 0]), ValueError, "must have the dtype and rank"),
        ((np.append(ids[1:], 7), targets), IndexError, "length 7 .* on replica 1"),
    ]:
        with pytest.raises(error, match=words):
            trainer.step(*batch)
    assert_close(trainer.params, before, 0)
    assert trainer.step_count == 1


@pytest.mark.parametrize(
    "options, words",
    [
        ({"sparse": "head.w"}, "may only be looked up by rows"),
        ({"remote": "head.w"}, "off the chip"),
        ({"frozen": "x*"}, "matches no"),
    ],
)
def test_misused_parameters_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        models.trainer(**options).step(*models.batch(0))


@pytest.mark.emulator_only("it interrupts the emulator's upload")
def test_an_interrupted_upload_loses_no_weight(monkeypatch):
    from pag_ipu.emulator.xla.executable import Executable

    def make():
        return pag.Trainer(lambda p, x: (p[0] * p[1] * x).sum(), [np.ones(3), np.arange(3.0)], pag.optim.Adam(0.1))

    def write_two(self, place, values):
        if next(written) == 2:
            raise KeyboardInterrupt
        write(self, place, values)

    trainer, reference, write, written = make(), make(), Executable.write, iter(range(100))
    trainer.step(1.0)
    trainer.close()
    monkeypatch.setattr(Executable, "write", write_two)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(1.0)
    trainer.step(1.0)
    reference.step(1.0), reference.step(1.0)
    np.testing.assert_array_equal(trainer.params, reference.params)
