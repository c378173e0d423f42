"""The trainer of the two float16 checkpoints. Run at the release, in this folder, it wrote them."""

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

SAVED_AT, LATER = 5, 9


def loss_fn(params, state, ids, gain):
    rows = ops.sharded_gather(params["table"], ids)
    logits = (rows @ params["head"]["w"] + params["head"]["b"]) * gain
    mean = 0.75 * state["mean"] + 0.25 * rows.astype(np.float32).mean(0)
    return ops.cross_entropy(logits, ids % 3), {"mean": mean, "calls": state["calls"] + 1}


def make_trainer(replicas=2):
    rng = np.random.default_rng(0)
    return pag.Trainer(
        loss_fn,
        {"table": rng.normal(size=(11, 4)), "head": {"w": rng.normal(size=(4, 3)), "b": np.zeros(3)}},
        pag.optim.AdamW(0.05, max_grad_norm=1.0, per_parameter={"*.b": {"weight_decay": 0}}),
        replicas=replicas,
        sharded=["table"],
        sparse=["table"],
        remote=["table"],
        state={"mean": np.zeros(4), "calls": np.int32(0)},
        shard_optimizer=True,
        dtype=np.float16,
        loss_scale=pag.optim.LossScale(1024.0, growth_interval=3),
    )


def train(trainer, until):
    """The third step overflows, so the scale falls before the first checkpoint and rises just after it."""
    for step in range(trainer.step_count, until):
        trainer.step((np.arange(12) * (step + 1) + step) % 11, np.inf if step == 2 else 1.0)


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.lr = 0.02
    trainer.configure("*.b", lr=0.1)
    train(trainer, SAVED_AT)
    trainer.save("float16.safetensors", metadata={"note": "naïve", "next_batch": SAVED_AT})
    train(trainer, LATER)
    trainer.save("float16_later.safetensors")
