"""A Trainer's arguments: where arrays live changes no result, and an overflow or a bad index changes no weight."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

rng = np.random.default_rng(0)
params = {"table": rng.normal(size=(11, 4)), "layers": [{"w": rng.normal(size=(4, 3)), "b": np.zeros(3)}]}
ids = rng.integers(11, size=8)
labels = np.where(np.arange(8) < 3, -100, ids % 3)


def loss_fn(params, ids, labels, gain):
    (layer,) = params["layers"]
    logits = (ops.sharded_gather(params["table"], ids) @ layer["w"] + layer["b"]) * gain
    return pag.Mean(total=ops.cross_entropy(logits, labels, reduction="sum"), count=(labels >= 0).sum())


def make(**options):
    optimizer = pag.optim.Adagrad(pag.optim.cosine_schedule(0.1, 10, warmup=2), per_parameter={"*.b": {"lr": 0.5}})
    return pag.Trainer(loss_fn, params, optimizer, **options)


plain = make()
spread = make(replicas=2, sharded={"table": pag.Shard(axis=0)}, sparse="table", remote=["table"], shard_optimizer=True)
for trainer in (plain, spread):
    trainer.configure("*.b", lr=0.25)
    for _ in range(3):
        trainer.step(ids, labels, pag.whole(np.ones(3)))
assert np.allclose(plain.params["table"], spread.params["table"], atol=1e-5)
assert np.allclose(plain.params["layers"][0]["b"], spread.params["layers"][0]["b"], atol=1e-5)

before = spread.params["table"]
try:
    spread.step(ids + 20, labels, pag.whole(np.ones(3)))
except IndexError:
    assert np.array_equal(spread.params["table"], before) and spread.step_count == 3
else:
    raise AssertionError("an index outside the table is refused")

scale = pag.optim.LossScale(init_scale=8.0, growth_factor=4.0, backoff_factor=0.25, growth_interval=2)
half = make(dtype=np.float16, loss_scale=scale)
half.step(ids, labels, pag.whole(np.full(3, np.inf)))
assert (half.step_count, half.skipped_steps, half.loss_scale) == (1, 1, 2)
assert np.array_equal(half.params["table"], np.float32(params["table"]))
for _ in range(2):
    half.step(ids, labels, pag.whole(np.ones(3)))
assert (half.step_count, half.skipped_steps, half.loss_scale) == (3, 1, 8)

stacked = pag.Trainer(
    lambda w, x: (ops.log(w * x).sum(), x.sum()),
    np.ones(()),
    pag.optim.SGD(0.0),
    replicas=2,
    accumulate=2,
    has_aux=True,
    stack_aux=True,
    loss_scale=4,
    debug_nans=True,
)
assert stacked.step(np.arange(1.0, 5))[1].tolist() == [[1, 2], [3, 4]] and stacked.loss_scale == 4
try:
    stacked.step(-np.ones(4))
except FloatingPointError as error:
    assert "log" in str(error)
else:
    raise AssertionError("a NaN is reported")
