import ctypes
import gc
import multiprocessing
from pathlib import Path

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops


def test_it_traces_once_for_each_signature_and_returns_fresh_arrays():
    traces = []

    def scaled(x, factor, power):
        traces.append(power)
        return x**power * factor

    compiled = pag.compile(scaled, static_argnums=2)
    first = compiled(np.ones(2), 2.0, 1)
    first += 1
    assert compiled(np.ones(2), 3.0, 1).tolist() == [3, 3] and first.tolist() == [3, 3]
    compiled(np.ones(3), 3.0, 1)
    compiled(np.ones(3), 3.0, 2)
    assert traces == [1, 1, 2]


def test_any_number_of_replicas_in_any_order():
    for replicas in (4, 1, 16, 2):
        total = pag.compile(ops.all_reduce, replicas=replicas)(np.arange(replicas))
        assert total.tolist() == [sum(range(replicas))] * replicas


def test_params_stay_on_the_device_and_can_be_replaced():
    compiled = pag.compile(lambda params, x: params["w"] * x, params={"w": np.float32(2)})
    assert compiled(3.0) == 6
    compiled.params = {"w": 5.0}
    assert compiled(np.ones(2)).tolist() == [5, 5]
    compiled.close()
    assert compiled(3.0) == 15


def test_dropout_is_fresh_for_each_call_and_replica_unless_shared():
    def masks(x):
        return ops.dropout(x, 0.5), ops.dropout(x, 0.5, same_across=pag.Group(size=2))

    compiled, x = pag.compile(masks, replicas=4, seed=1), np.ones((4, 64))
    (own, shared), again = compiled(x), compiled(x)
    assert len(np.unique([*own, *again[0]], axis=0)) == 8
    assert (shared[0] == shared[1]).all() and (shared[2] == shared[3]).all() and (shared[0] != shared[2]).any()
    np.testing.assert_array_equal(pag.compile(masks, replicas=4, seed=1)(x)[0], own)


def test_debug_nans_names_the_first_op_that_made_one():
    compiled = pag.compile(lambda x: ops.exp(ops.log(x, name="mine")) + ops.softplus(x), debug_nans=True)
    assert np.isfinite(compiled(np.float32([1, 50]))).all()
    with pytest.raises(FloatingPointError, match=r"log 'mine': gave the first NaN.*test_compile.py:\d+"):
        compiled(np.float32([1, -1]))


def test_debug_nans_names_a_nan_made_only_in_the_backward_pass_of_a_loop():
    def loss(x):
        return pag.scan(lambda carry, _: (carry + ops.sqrt(carry - carry), None), x, length=3)[0]

    assert pag.compile(loss, debug_nans=True)(1.0) == 1
    with pytest.raises(FloatingPointError, match=r"gradient of sqrt: gave the first infinity.*test_compile.py"):
        pag.compile(pag.grad(loss), debug_nans=True)(1.0)


@pytest.mark.emulator_only("the SDK has hardware")
def test_hardware_is_refused():
    with pytest.raises(RuntimeError, match="needs the Poplar SDK"):
        pag.compile(ops.exp, device="ipu_hw")(1.0)


def resident_megabytes():
    gc.collect()
    # Otherwise the figure depends on how many dropped graphs that collection happened to find.
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096 / 1e6


def growths():
    def growth(action, count):
        for _ in range(count // 4):
            action()
        before = resident_megabytes()
        for _ in range(count):
            action()
        return resident_megabytes() - before

    def make():
        return pag.Trainer(lambda w, x: ops.mean(ops.tanh(x @ w)), np.ones((512, 512)), pag.optim.Adam(), replicas=2)

    trainer, batch = make(), np.ones((4, 512), np.float32)
    return growth(lambda: trainer.step(batch), 10_000), growth(lambda: make().step(batch), 200)


@pytest.mark.slow
@pytest.mark.emulator_only("it measures the host's memory")
def test_resident_memory_stays_flat():
    # In a process of its own, whose heap no other test has shaped.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        over_steps, over_graphs = pool.apply(growths)
    # A leak of one batch a step would be 82 MB, and of one weight a graph 210 MB.
    assert over_steps < 20 and over_graphs < 60


def test_a_dict_keeps_its_order_whatever_was_called_before():
    first = pag.compile(lambda named: list(named.values())[0])
    assert [first({"a": 1.0, "b": 2.0}), first({"b": 2.0, "a": 1.0})] == [1, 2]


def test_whole_goes_to_every_replica_and_a_mask_is_not_dropped():
    double = pag.compile(lambda x: x * 2, replicas=2)
    assert double(pag.whole(np.ones(3))).tolist() == [[2] * 3] * 2
    masked = np.ma.masked_array([1.0, 2.0], [False, True])
    for refused in (lambda: double(masked), lambda: pag.compile(ops.exp, params=masked)):
        with pytest.raises((TypeError, ValueError), match="mask"):
            refused()


def test_a_layout_follows_its_parameter_through_casts_and_bodies():
    def look(table, ids):
        return ops.sharded_gather(table, ids)[:, 0]

    def everywhere(params, ids):
        table = params["t"]
        return [
            look(ops.cast(table, np.float16), ids),
            pag.checkpoint(look)(table, ids),
            pag.checkpoint(lambda table, ids: pag.checkpoint(look)(ops.cast(table, np.float16), ids))(table, ids),
            pag.cond(ids[0] == 0, look, look, table, ids),
            pag.scan(lambda _, __: (None, look(table, ids)), None, length=1)[1][0],
        ]

    sharded = {"t": pag.Shard(group=pag.Group(stride=2))}
    f = pag.compile(everywhere, replicas=4, params={"t": np.arange(7.0)[:, None]}, sharded=sharded)
    assert [rows[0].tolist() for rows in f(pag.whole(np.arange(7)))] == [list(range(7))] * 5
    derived = pag.compile(lambda p: look(p["t"] * 2, [0]), replicas=4, params={"t": np.ones((7, 1))}, sharded=sharded)
    with pytest.raises(ValueError, match="its group is unknown"):
        derived()


def test_a_mistake_shows_few_of_our_frames_unless_all_are_asked_for(monkeypatch):
    def loss(w, x):
        return pag.scan(lambda carry, row: (carry @ row, None), w, x)[0].sum()

    def our_frames(action):
        with pytest.raises((TypeError, ValueError)) as caught:
            action()
        return sum("pag_ipu" in entry.path.parts[-4:-1] for entry in caught.traceback if entry.path != Path(__file__))

    trainer = pag.Trainer(loss, np.ones((2, 2)), pag.optim.SGD())
    mistakes = [
        lambda: trainer.step(np.ones((4, 3, 3))),
        lambda: trainer.step("text"),
        lambda: pag.compile(pag.grad(loss))(np.ones((2, 2)), np.ones((4, 3, 3))),
        lambda: pag.compile(ops.exp, replicas=0),
    ]
    assert all(1 <= our_frames(mistake) <= 3 for mistake in mistakes)
    monkeypatch.setenv("PAG_IPU_FULL_TRACEBACK", "1")
    assert our_frames(mistakes[0]) > 10
