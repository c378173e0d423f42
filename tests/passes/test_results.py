"""The passes that share or overwrite memory, and the leaner ways to keep a model, give the right values."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.control.micro_batches import over_micro_batches
from pag_ipu.passes import streaming
from pag_ipu.train import slots
from tests.train.models import assert_close

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HALF = pag.Precision(weights=np.float16, sums=np.float16, state={"exp_avg": np.float16})


def test_a_view_never_shows_a_later_write():
    def swap(params, state, x):
        turned, flat, both = params.T, params.reshape(-1)[1:], ops.concat([params, x])
        ops.write_(params, params.reshape(3, 2).T + 10)
        ops.write_(x, x * 0)
        return (turned, flat, both, x.T), [state[1].T, state[0].T]

    f = pag.compile(swap, params=X, state=[X, -X.T])
    assert_close(f(X + 1), (X.T, X.ravel()[1:], np.concatenate([X, X + 1]), 0 * X.T))
    assert_close((f.params, f.state), (X.reshape(3, 2).T + 10, [-X, X.T]))


def test_rows_written_in_place_are_undone_by_a_failed_check_and_hidden_from_earlier_readers():
    def append(state, first, second, probe):
        cache, other = state
        before, kept = cache.T, other * 1
        cache[first], other[:, first] = ops.full(3, 7.0), ops.full(2, np.inf)
        middle = cache.sum()
        cache[second] = cache[first] + 1
        return (before, kept, middle, cache[probe]), (cache, other)

    f = pag.compile(append, state=(X, X))
    with pytest.raises(IndexError):
        f(1, 1, 5)
    assert_close(f.state, (X, X))
    assert_close(f(1, 0, 0), (X.T, X, 24, [8, 8, 8]))
    assert_close(f.state, ([[8] * 3, [7] * 3], [[0, np.inf, 2], [3, np.inf, 5]]))


def regression(params, x, y, kept):
    h = ops.tanh(x @ params["w"] + params["table"][kept])
    with pag.stage(1):
        errors = (ops.cast(h @ params["w"].T, np.float32) - y) ** 2
        return pag.Mean(ops.where(kept[:, None] > 0, errors, 0).sum(), (kept > 0).sum()), h


def trainer(**options):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(5, 3)) / 2, "table": rng.normal(size=(4, 3))}
    return pag.Trainer(regression, params, pag.optim.Adam(0.02, eps=0.1, ema=0.5), has_aux=True, **options)


def batch(step, size=24):
    rng = np.random.default_rng(step)
    return rng.normal(size=(size, 5)), pag.keep_dtype(rng.normal(size=(size, 5))), rng.integers(4, size=size)


@pytest.mark.parametrize("options", [{}, pytest.param({"pipeline": True}, marks=pytest.mark.slow)], ids=str)
def test_streamed_micro_batches_keep_their_order_among_steps_and_replicas(options, monkeypatch):
    expected = trainer().steps(2, *batch(0, 48))
    monkeypatch.setattr(streaming, "SMALLEST", 0)
    streamed = trainer(accumulate=3, replicas=2, **options)
    assert_close(streamed.steps(2, *batch(0, 48)), expected)
    assert streamed.report().ir.num_host_transfers == 6 or options


@pytest.mark.parametrize(
    "options",
    [{"shard_optimizer": True}, pytest.param({"offload_optimizer": True, "pipeline": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_masters_kept_with_the_state_change_nothing(options, monkeypatch, tmp_path):
    def history(t):
        seen = [t.step(*batch(0)), t.params, t.evaluate(*batch(1)), t.step(*batch(2))]
        t.save(tmp_path / "run")
        t.params = {name: 2 * x for name, x in t.params.items()}
        seen.append(t.step(*batch(3)))
        t.load(tmp_path / "run")
        other = t.share(regression, pag.optim.SGD(0.1), has_aux=True, dtype=None)
        return [*seen, other.step(*batch(4)), t.step(*batch(5)), t.params, t.ema_params]

    options = {"dtype": np.float16, "loss_scale": 64, "replicas": 2, "accumulate": 2, **options}
    expected = history(trainer(**options))
    monkeypatch.setattr(slots, "SMALLEST_MASTER_APART", 0)
    lean = trainer(**options)
    assert_close(history(lean), expected, 1e-3)
    assert "working_copy" in str(lean.report().program)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True, "pipeline": True}], ids=str)
def test_float16_weights_and_sums_follow_float32_and_agree_among_replicas(options):
    single, half = trainer(), trainer(precision=HALF, replicas=2, accumulate=3, loss_scale=64, **options)
    for step in range(8):
        assert half.step(*batch(step))[0] == pytest.approx(single.step(*batch(step))[0], rel=0.01)
    assert_close(half.params, single.params, 0.01)
    assert (half.params["w"] == half.params["w"].astype(np.float16)).all()
    first, second = half.compile(lambda params: params["w"])()
    assert (first == second).all()


@pytest.mark.slow
def test_float16_weights_take_steps_too_small_for_them_and_their_sums_outgrow_no_range():
    half = pag.Trainer(
        lambda w, x: ops.cast(w, np.float32).sum() * x.mean(),
        np.ones(4096),
        pag.optim.SGD(2.0**-14),
        precision=HALF,
        accumulate=64,
    )
    half.step(pag.keep_dtype(np.ones(64)))
    # An eighth of the gap below 1 would be rounded away. The bound is five standard errors.
    assert half.skipped_steps == 0 and (1 - half.params.mean()) * 2**14 == pytest.approx(1, abs=0.21)


@pytest.mark.parametrize(
    "make, error, words",
    [
        (lambda: pag.Precision(sums=np.int32), TypeError, "sums must be float16 or float32"),
        (lambda: trainer(precision=np.float16), TypeError, "pass dtype="),
        (lambda: trainer(precision=HALF, dtype=np.float32), ValueError, "stored in float16"),
        (lambda: trainer(precision=pag.Precision(state={"expavg": np.float16})), ValueError, "keeps.*exp_avg"),
        (lambda: trainer().share(regression, pag.optim.SGD(), precision=HALF), TypeError, "cannot differ"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_table_read_in_padded_blocks_trains_as_one_on_the_chip():
    def run(**options):
        loss = lambda t, i, j: ops.tanh(t[i]).sum() + (t[j] ** 2).sum()  # noqa: E731
        t = pag.Trainer(loss, np.arange(600.0).reshape(300, 2) / 600, pag.optim.Adam(0.1), **options)
        rng = np.random.default_rng(0)
        return [t.step(rng.integers(300, size=131), rng.integers(300, size=70)) for _ in range(2)], t.params

    assert_close(run(remote="*"), run(sparse="*"))


@pytest.mark.filterwarnings("ignore:pipeline")
def test_a_loop_that_only_streams_still_runs_and_loads_each_micro_batch_once():
    def running_total(pipelined, xs):
        def step(total, x):
            with pag.stage(1):
                doubled = 2 * (total + x)
            return doubled / 2, None, doubled

        return over_micro_batches(step, ops.zeros(256), xs, len(xs), pipelined)[2]

    xs = np.arange(64 * 256, dtype=np.float32).reshape(64, 256)
    for pipelined in (False, True):
        assert_close(pag.compile(running_total, static_argnums=0)(pipelined, xs), 2 * xs.cumsum(0))
