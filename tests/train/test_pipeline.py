import collections
import itertools

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import backend, ops, popxl
from tests.graphs import live_ops, misplaced, step_of
from tests.train.models import assert_close

inspects = pytest.mark.emulator_only("it lists the ops")
slow = pytest.mark.slow


def weights(count, width=4):
    return list(np.random.default_rng(0).normal(size=(count, width, width)) / 2)


def data(rows, step=0, width=4):
    return np.random.default_rng(step).normal(size=(rows, width)).astype(np.float32)


def chain(ws, x):
    for ipu, w in enumerate(ws):
        with pag.stage(ipu):
            x = ops.tanh(x @ w)
    with pag.stage(len(ws) - 1):
        return (x * x).mean()


def pipelined(loss, params, accumulate, **options):
    return pag.Trainer(loss, params, pag.optim.SGD(0.5), accumulate=accumulate, pipeline=True, **options)


def compare(loss, params, *batch, accumulate=4, **options):
    """Two steps give the same with and without the pipeline."""
    outcomes = []
    for pipeline in (False, True):
        trainer = pag.Trainer(loss, params, pag.optim.SGD(0.5), accumulate=accumulate, pipeline=pipeline, **options)
        assert backend.NAME != "emulator" or not misplaced(step_of(trainer, *batch))
        with trainer:
            outcomes.append(([trainer.step(*batch) for _ in range(2)], trainer.params, trainer.state))
    assert_close(*outcomes)


def name_of(op):
    return op.graph.partition("_subgraph")[0]


def steady_state(trainer, *batch):
    """The ops of a full cycle."""
    return [op for op in live_ops(step_of(trainer, *batch)) if name_of(op) == "pipeline"]


def stages_in(cycle):
    return [graph for op in cycle for graph in op.called_graphs if graph.startswith("pipeline_stage")]


@pytest.mark.parametrize("accumulate", [2, 5, *[pytest.param(count, marks=slow) for count in (1, 4, 6)]])
def test_any_number_of_micro_batches_gives_the_whole_batchs_step(accumulate):
    x, ws = data(2 * accumulate), weights(3)
    hs = list(itertools.accumulate(ws, lambda h, w: np.tanh(h @ w), initial=x))
    g, expected = 2 * hs[-1] / x.size, []
    for w, before, after in zip(ws[::-1], hs[-2::-1], hs[::-1]):
        g = g * (1 - after**2)
        expected.insert(0, w - 0.5 * before.T @ g)
        g = g @ w.T
    trainer = pipelined(chain, ws, accumulate)
    assert_close((trainer.step(x), trainer.params), ((hs[-1] ** 2).mean(), expected))


@inspects
def test_a_cycle_runs_every_stage_and_then_every_copy():
    cycle = steady_state(pipelined(chain, weights(4), 32), data(64))
    runs = [(kind, len(list(group))) for kind, group in itertools.groupby(op.kind for op in cycle)]
    assert runs == [("call", 7), ("ipu_copy", 6)]
    assert len(set(stages_in(cycle))) == 7


@inspects
def test_each_stage_is_on_one_ipu_with_dropout_and_checks():
    def loss(ws, x, ids, labels):
        for ipu, w in enumerate(ws):
            with pag.stage(ipu):
                x = pag.checkpoint(lambda x, w: ops.dropout(x @ w + w[ids], 0.1))(x, w)
        with pag.stage(2):
            return ops.cross_entropy(x, labels)

    listed = live_ops(step_of(pipelined(loss, weights(3), 8), data(16), *np.zeros((2, 16), int)))
    ipus = collections.defaultdict(set)
    # What has come early from another IPU is put by in the next stage, wherever that works.
    for op in [op for op in listed if op.kind != "copy_var_update_"]:
        ipus[name_of(op)].add(op.ipu)
    assert [ipus[f"pipeline_stage_{number}"] for number in range(6)] == [{0}, {1}, {2}, {1}, {0}, set()]
    assert {name_of(op) for op in listed if op.kind == "ipu_copy"} == {"", "pipeline"}


@inspects
def test_the_program_does_not_grow_with_the_micro_batches():
    sizes = {len(live_ops(step_of(pipelined(chain, weights(4), count), data(count)))) for count in (8, 33, 3000)}
    assert len(sizes) == 1


@inspects
def test_an_ipu_keeps_two_rows_for_each_later_one():
    listed = live_ops(step_of(pipelined(chain, weights(4), 32), data(3 * 32)))
    rings = {(op.ipu, op.inputs[0].shape[0]) for op in listed if op.kind == "dynamic_update_"}
    assert rings == {(0, 6), (1, 4), (2, 2)}


@inspects
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("last", "crossings"), [(2, [("", 2), ("", 0)]), (0, [])])
def test_a_tied_weight_and_its_gradient_cross_once_a_step_and_never_wait(dtype, last, crossings):
    def loss(params, ids):
        h = params["table"][ids]
        with pag.stage(1):
            h = ops.tanh(h @ params["w"])
        with pag.stage(last):
            return ops.cross_entropy(h @ params["table"].T, ids)

    trainer = pipelined(loss, {"table": data(9), "w": data(4)}, 8, dtype=dtype)
    listed = live_ops(step_of(trainer, np.zeros(16, int)))
    moved = [op for op in listed if op.kind in ("ipu_copy", "dynamic_update_") and op.inputs[0].shape[-2:] == (9, 4)]
    assert [(op.graph, op.ipu) for op in moved] == crossings


@inspects
def test_a_checkpoint_around_several_stages_still_overlaps():
    assert len(stages_in(steady_state(pipelined(pag.checkpoint(chain), weights(3), 8), data(8)))) == 5


@slow
def test_dropout_is_fresh_everywhere_and_its_gradient_uses_the_same_mask():
    def loss(ws, x):
        masks = []
        for ipu, (w, wrap) in enumerate(zip(ws, [pag.checkpoint, lambda fn: fn])):
            with pag.stage(ipu):
                masks.append(wrap(lambda x, w: ops.dropout(x * 0 + w, 0.5))(masks[-1] if masks else x, w))
        with pag.stage(1):
            return (masks[0] + masks[1]).sum(), masks

    trainer, x = pipelined(loss, [np.ones(64)] * 2, 4, replicas=2, has_aux=True), np.ones((8, 64))
    _, masks = trainer.step(x)
    assert_close(trainer.params, [1 - 0.5 * mask.mean(0) for mask in masks])
    trainer.params = [np.ones(64)] * 2
    rows = np.concatenate([*masks, *trainer.step(x)[1]])
    assert len(np.unique(rows, axis=0)) == 32 and 0.45 < (rows == 0).mean() < 0.55
    trainer.params = [np.ones(64)] * 2
    assert_close(trainer.evaluate(x)[1], [x, x])


@slow
def test_evaluation_several_steps_and_checkpoints(tmp_path):
    serial = pag.Trainer(chain, weights(2), pag.optim.Adam(0.1), accumulate=4)
    trainer = pag.Trainer(chain, weights(2), pag.optim.Adam(0.1), accumulate=4, pipeline=True)
    assert_close(trainer.steps(3, data(24)), [serial.step(x) for x in np.split(data(24), 3)])
    assert_close(trainer.evaluate(data(8)), serial.evaluate(data(8)))
    trainer.save(tmp_path / "model")
    serial.step(data(8, 1))
    serial.load(tmp_path / "model")
    assert_close((trainer.step(data(8)), trainer.params), (serial.step(data(8)), serial.params))


def test_the_first_failed_check_is_raised_and_nothing_changes():
    def loss(ws, early, late):
        h = ws[0][early]
        with pag.stage(1):
            return (h * ws[1][late]).sum()

    trainer = pipelined(loss, [data(5), data(6)], 4)
    for early, late, length in [
        ([0, 0, 9, 0], [0, 9, 0, 0], 6),
        ([0, 9, 0, 0], [0, 9, 0, 0], 5),
        ([0] * 4, [0, 0, 0, 9], 6),
    ]:
        with pytest.raises(IndexError, match=f"axis of length {length}"):
            trainer.step(np.array(early), np.array(late))
    assert_close(trainer.params, [data(5), data(6)], 0)


@slow
def test_debug_nans_names_the_op():
    def loss(ws, x):
        h = x @ ws[0]
        with pag.stage(1):
            return (ops.log(h) @ ws[1]).sum()

    trainer, x = pipelined(loss, [np.eye(4)] * 2, 4, debug_nans=True), np.ones((4, 4))
    x[2] = -1
    with pytest.raises(FloatingPointError, match="log: gave the first NaN"):
        trainer.step(x)
    assert np.isfinite(trainer.step(x * x))


def swapped(ws, x):
    h, _ = pag.scan(lambda h, _: (ops.tanh(h @ ws[0]), None), x, length=4, swap_interval=2)
    with pag.stage(1):
        return ops.sin(h @ ws[1]).mean()


def loops_and_branches(ws, x):
    h = pag.cond(x.sum() > 0, lambda x: x @ ws[0], lambda x: x, x)

    def wandering(h, _):
        with pag.stage(1):
            h = ops.tanh(h @ ws[1])
        return h * 2, None

    h, _ = pag.scan(wandering, h, length=2)
    with pag.stage(1):
        return pag.while_loop(lambda h: h.max() > 0.1, lambda h: h / 2, h, 3)[0].sum()


def placed_by_hand(ws, x):
    results = []
    for ipu, (copy, w) in enumerate(zip(pag.fan_out(x, [1, 2]), ws), 1):
        with popxl.ipu(ipu):
            results.append(ops.tanh(copy @ w))
    return ops.sin(pag.fan_in(results, 0, "collective")).mean()


def hooked_and_penalised(ws, x):
    h = ops.tanh(x @ ws[0])
    h.register_hook(lambda g: ops.clip(g, -0.02, 0.02))
    ws[0].register_hook(lambda g: g * g)
    with pag.stage(1):
        slope = pag.grad(lambda h: ops.sin(h @ ws[1] @ ws[0]).sum())(h)
    return (slope * slope).mean() + (ws[1] ** 2).sum()


@slow
@pytest.mark.parametrize(
    "loss", [swapped, loops_and_branches, placed_by_hand, hooked_and_penalised, pag.checkpoint(chain)]
)
def test_control_flow(loss):
    compare(loss, weights(2), data(8))


@slow
@pytest.mark.parametrize("options", [{"remote": "0"}, {"sharded": "0", "sparse": "0", "replicas": 2, "frozen": "2"}])
def test_tables_used_in_two_later_stages(options):
    def loss(ws, ids, x):
        h = x @ ws[1]
        with pag.stage(1):
            h = ops.tanh(h * ops.sharded_gather(ws[0], ids))
        with pag.stage(2):
            return ops.sin(h @ ws[2] * ops.sharded_gather(ws[0], 6 - ids)).mean()

    compare(loss, [data(7), *weights(2)], np.arange(8) % 7, data(8), **options)


@slow
def test_every_kind_of_tensor_passes_through():
    def loss(ws, state, x, short, flags, empty, whole):
        h = x @ ws[0] * whole
        with pag.stage(1):
            h = ops.where(flags, h @ ws[1], ops.cast(short, np.float32)) + empty.sum()
            new = {"a": state["b"], "b": state["a"] + 1, "unread": h[0], "same": state["same"]}
            return ops.sin(h).mean(), new, (ops.identity(short), ~flags, empty * 2, x, whole, ops.ones(()))

    state = {"a": 1.0, "b": 5.0, "unread": np.zeros(4), "same": np.int8(3)}
    batch = data(8), data(8).astype(np.int16), data(8) > 0, np.ones((8, 0)), pag.whole(data(1))
    compare(loss, weights(2), *batch, state=state, has_aux=True)


@slow
def test_state_that_a_later_stage_feeds_back_is_right_and_warns():
    def loss(ws, state, x):
        h = ops.tanh(x @ ws[0] + state)
        with pag.stage(1):
            h = h @ ws[1]
            return ops.sin(h).mean(), h.mean(0)

    with pytest.warns(UserWarning, match=r"float32\[4\] state .* waits for the one before"):
        compare(loss, weights(2), data(8), state=np.zeros(4))


def warming_up(ws, state, x):
    h = x @ ws[0] * ops.minimum(state["count"] / 6, 1)
    with pag.stage(1):
        h = h @ ws[1]
        return ops.sin(h).mean(), {"count": state["count"] + 1, "mean": (state["mean"] + h.mean()) / 2}


@inspects
def test_a_counter_that_two_stages_use_does_not_stop_the_overlap():
    trainer = pipelined(warming_up, weights(2), 8, state={"count": 0.0, "mean": 0.0})
    assert len(stages_in(steady_state(trainer, data(8)))) == 3


@slow
def test_a_counter_that_two_stages_use_is_right():
    compare(warming_up, weights(2), data(8), state={"count": 0.0, "mean": 0.0})
