"""What the host does for a step: rounding its batch, and gathering and scattering the rows of remote tables."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import backend, ops
from pag_ipu.passes import streaming
from pag_ipu.runtime import attachment
from tests.counting import Count
from tests.train.models import assert_close

counts = pytest.mark.emulator_only("it counts the emulator's ops")
ON_HOST = {"trained": "host", "frozen": "buffer"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def loss(params, ids, x):
    first, second = params["trained"][ids[:, 0]], params["trained"][ids.T[1] - 1]
    features = params["frozen"][ops.concat([ids, 2 * ids], 1)].sum(1)
    return ops.square(ops.tanh(first * second + features @ params["w"]) - x).mean()


def trainer(function=loss, **options):
    rng = np.random.default_rng(0)
    params = {"trained": rng.normal(size=(13, 3)), "frozen": rng.normal(size=(27, 2)), "w": rng.normal(size=(2, 3))}
    optimizer = pag.optim.Adam(0.05, eps=0.01)
    return pag.Trainer(function, params, optimizer, frozen="frozen", sparse=["trained", "frozen"], **options)


def batch(seed, size=8):
    rng = np.random.default_rng(seed)
    return rng.integers(-2, 6, (size, 2)), rng.normal(size=(size, 3))


def history(t, path):
    seen = [t.step(*batch(0)), t.evaluate(*batch(1)), t.params, t.step(*batch(2))]
    t.save(path)
    with pytest.raises(IndexError):
        t.step(batch(3)[0] + 100, batch(3)[1])
    seen += [t.steps(2, *batch(4, 16)), t.step(*batch(5)), t.params]
    # Another trainer changes the table that this one only reads.
    seen += [t.share(loss, pag.optim.Adagrad(0.5), frozen=()).step(*batch(6)), t.step(*batch(7)), t.params]
    t.load(path)
    return [*seen, t.step(*batch(8)), t.gradients(*batch(9)), t.params]


@pytest.mark.parametrize(
    "options, shares",
    [
        slow({}, False),
        slow({}, True),
        slow({"replicas": 2, "sharded": ["trained", "frozen"], "dtype": np.float16, "loss_scale": 8}, True),
        slow({"replicas": 2, "accumulate": 2, "dtype": np.float16, "loss_scale": 8}, False),
        slow({"accumulate": 4, "pipeline": True}, True),
    ],
    ids=str,
)
def test_tables_on_the_host_change_no_result(options, shares, monkeypatch, tmp_path):
    expected = history(trainer(**options), tmp_path / "chip")
    monkeypatch.setattr(backend, "SHARES_ARRAYS", shares and backend.SHARES_ARRAYS)
    assert_close(history(trainer(remote=ON_HOST, **options), tmp_path / "host"), expected)


@pytest.mark.slow
def test_serving_a_remote_buffer_changes_no_table_on_the_host(monkeypatch):
    def both(params, ids, x):
        return loss(params, ids, x) + params["frozen"][ops.argmax(x, 1)].sum()

    monkeypatch.setattr(backend, "SHARES_ARRAYS", False)
    trainers = trainer(both), trainer(both, remote=ON_HOST)
    assert_close(*[[t.step(*batch(0)), t.evaluate(*batch(1)), t.step(*batch(2)), t.params] for t in trainers])


def test_turns_between_programs_refill_no_table_on_the_host(monkeypatch):
    monkeypatch.setattr(backend, "SHARES_ARRAYS", False)
    monkeypatch.setattr(attachment, "_serve", None)
    t = trainer(remote=ON_HOST)
    before, _, after = t.evaluate(*batch(0)), t.step(*batch(0)), t.evaluate(*batch(0))
    assert after < before and t.step(*batch(0)) == pytest.approx(after)


@counts
@pytest.mark.parametrize(
    "options, moves",
    [({"remote": ON_HOST}, 0), ({"remote": list(ON_HOST)}, 16 + 16), ({"remote": "frozen", "accumulate": 2}, 0)],
    ids=str,
)
def test_only_a_trained_table_that_was_not_put_on_the_host_needs_a_buffer(options, moves):
    runs = Count(trainer(**options).report(*batch(0)).ir).runs
    assert runs["remote_load"] + runs["remote_store"] == moves


def test_an_unknown_place_is_refused():
    with pytest.raises(ValueError, match="'buffer' or on the 'host', but got 'disk'"):
        trainer(remote={"trained": "disk"})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_that_is_computed_in_float16_travels_so(accumulate, monkeypatch):
    def product(w, x, kept):
        return (x * w).sum(), x.astype(np.float32) - kept

    monkeypatch.setattr(streaming, "SMALLEST", 0)
    options = {"has_aux": True, "dtype": np.float16, "accumulate": accumulate, "replicas": 2}
    t, x = pag.Trainer(product, np.ones(3), pag.optim.SGD(0.1), **options), np.float32(batch(0, 16)[1])
    np.testing.assert_array_equal(t.steps(2, x, pag.keep_dtype(x))[1], np.float16(x) - x)
    loaded = [stream.bytes for stream in t.report(x, pag.keep_dtype(x)).streams if stream.kind == "host_load"]
    assert loaded.count(2 * x.size // 2) == loaded.count(4 * x.size // 2) == 1
