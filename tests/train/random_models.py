"""Seeded random models over several IPUs, for checking that an option of `Trainer` changes no result."""

import contextlib
from dataclasses import dataclass

import numpy as np

import pag_ipu as pag
from pag_ipu import ops

FEATURES = (
    "replicas",
    "float16",
    "clipping",
    "state",
    "mean",
    "aux",
    "skips",
    "tied",
    "sparse",
    "checkpoint",
    "scan",
    "shard_optimizer",
    "return",
)
ROWS, WIDTH = 11, 6


@dataclass(frozen=True)
class RandomModel:
    """An embedding, a layer on each of `ipus` in turn, and a classifier. Each seed has about half of the features."""

    seed: int
    features: frozenset
    ipus: tuple
    accumulate: int

    @classmethod
    def draw(cls, seed, features=None):
        rng = np.random.default_rng(seed)
        drawn = {feature for feature in FEATURES if rng.random() < 0.5}
        features = drawn if features is None else set(features)
        count = int(rng.integers(2, 5))
        ipus = np.repeat(np.arange(count), rng.integers(1, 3, count)).tolist() + [0] * ("return" in features)
        return cls(seed, frozenset(features), tuple(ipus), int(rng.integers(2, 2 * count + 4)))

    @property
    def replicas(self):
        return 2 if self.features & {"replicas", "shard_optimizer"} else 1

    @property
    def tolerance(self):
        return 4e-3 if "float16" in self.features else 2e-5

    def params(self):
        rng = np.random.default_rng([self.seed, 1])
        layers = [{"w": rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5, "b": rng.normal(size=WIDTH)} for _ in self.ipus]
        return {"table": rng.normal(size=(ROWS, WIDTH)), "layers": layers, "head": rng.normal(size=(ROWS, WIDTH)) / 2}

    def batch(self, step):
        rng, size = np.random.default_rng([self.seed, 2, step]), 3 * self.accumulate * self.replicas
        return rng.integers(ROWS, size=size), rng.normal(size=(size, WIDTH)), rng.integers(ROWS, size=size)

    def loss(self, stage, params, state, ids, x, labels):
        rng, has = np.random.default_rng([self.seed, 3]), self.features.__contains__
        h = params["table"][ids] + x
        earlier, new_state = [h], dict(state or {})
        for depth, (ipu, layer) in enumerate(zip(self.ipus, params["layers"])):
            with stage(ipu):
                activation = [ops.tanh, ops.gelu, ops.sigmoid][rng.integers(3)]
                w = params["layers"][0]["w"].T if has("tied") and depth == len(self.ipus) - 1 else layer["w"]

                def block(h, w=w, b=layer["b"], activation=activation):
                    return activation(h @ w + b)

                if has("scan") and rng.random() < 0.4:
                    h, _ = pag.scan(lambda h, _: (block(h), None), h, length=2)
                else:
                    h = pag.checkpoint(block)(h) if has("checkpoint") and rng.random() < 0.7 else block(h)
                if has("skips"):
                    h = h + earlier[rng.integers(len(earlier))] / 2
                if has("state") and depth == 1:
                    new_state["mean"] = 0.8 * state["mean"] + 0.2 * ops.cast(h.mean(0), np.float32)
                    h = h * ops.cast(1 - state["mean"] / 2, h.dtype)
                earlier.append(h)
        with stage(self.ipus[-1]):
            rows = np.arange(ROWS)
            head = params["table"][rows] if has("sparse") else params["table"]
            logits = h @ (head if has("tied") else params["head"]).T
            if has("mean"):
                counted = labels > 2
                each = ops.cross_entropy(logits, labels, reduction="none")
                loss = pag.Mean(ops.where(counted, each, 0).sum(), counted.sum())
            else:
                loss = ops.cross_entropy(logits, labels)
            aux = {"logits": logits, "first": earlier[1], "large": (labels > 5).sum()}
        if has("state"):
            new_state["count"] = state["count"] + 1
            new_state["last"] = 0.5 * state["last"] + ops.cast(logits.mean(), np.float32)
        results = [loss, *[new_state] * has("state"), *[aux] * has("aux")]
        return tuple(results) if len(results) > 1 else loss

    def trainer(self, staged=True, **options):
        """Without `staged`, everything is on one IPU."""
        has, stage = self.features.__contains__, pag.stage if staged else lambda ipu: contextlib.nullcontext()
        clipping = {"max_grad_norm": 0.3} if has("clipping") else {}
        state = {"mean": np.zeros(WIDTH), "count": np.int32(0), "last": np.float32(1)}
        return pag.Trainer(
            lambda params, *rest: self.loss(stage, params, *[None] * (not has("state")), *rest),
            self.params(),
            # A large `eps` keeps Adam from blowing up the rounding errors of gradients near zero.
            pag.optim.Adam(0.02, eps=0.1, **clipping) if self.seed % 2 else pag.optim.SGD(0.1, 0.9, **clipping),
            accumulate=self.accumulate,
            replicas=self.replicas,
            shard_optimizer=has("shard_optimizer"),
            sparse="table" if has("sparse") else (),
            state=state if has("state") else None,
            has_aux=has("aux"),
            **({"dtype": np.float16, "loss_scale": 64} if has("float16") else {}),
            **options,
        )

    def outcome(self, trainer):
        """The results of three steps, and all that they leave behind."""
        with trainer:
            results = [trainer.step(*self.batch(step)) for step in range(3)]
            return results, trainer.params, trainer.state, trainer.grad_norm, trainer.skipped_steps
