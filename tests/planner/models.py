"""Seeded random models with no stage in them, and plans made by hand for those."""

import dataclasses

import numpy as np
import optree

import pag_ipu as pag
from pag_ipu import ops

FEATURES = (
    "float16",
    "clipping",
    "mean",
    "ignored",
    "aux",
    "skips",
    "tied",
    "stack",
    "checkpoint",
    "branch",
    "frozen",
    "penalty",
)
ROWS, WIDTH, WIDE, LENGTH, EXAMPLES = 150, 24, 96, 3, 8


@dataclasses.dataclass(frozen=True)
class Model:
    """An embedding, residual blocks and a classifier of each token."""

    seed: int
    features: frozenset
    depth: int = 4

    @classmethod
    def draw(cls, seed, features=None):
        rng = np.random.default_rng(seed)
        return cls(seed, frozenset([x for x in FEATURES if rng.random() < 0.5] if features is None else features))

    @property
    def tolerance(self):
        return 4e-3 if "float16" in self.features else 2e-5

    def params(self):
        rng = np.random.default_rng([self.seed, 1])
        shapes = {"up": (WIDTH, WIDE), "bias": (WIDE,), "down": (WIDE, WIDTH)}
        layers = {name: rng.normal(size=(self.depth, *shape)) / shape[0] ** 0.5 for name, shape in shapes.items()}
        if "stack" not in self.features:
            layers = [{name: x[k] for name, x in layers.items()} for k in range(self.depth)]
        return {
            "table": rng.normal(size=(ROWS, WIDTH)) / 2,
            "layers": layers,
            "head": rng.normal(size=(WIDTH, ROWS)) / 5,
        }

    def batch(self, step, size=EXAMPLES):
        rng = np.random.default_rng([self.seed, 2, step])
        tokens, labels = rng.integers(ROWS, size=(2, size, LENGTH))
        # The first example has no label, and the others have different numbers.
        is_ignored = (rng.random(labels.shape) < 0.4) | (np.arange(size) == 0)[:, None]
        return tokens, np.where(is_ignored & bool(self.features & {"ignored", "mean"}), -100, labels)

    def loss(self, params, tokens, labels):
        has = self.features.__contains__

        def block(h, w):
            inner = ops.gelu(ops.layer_norm(h) @ w["up"] + w["bias"]) @ w["down"]
            return h + (ops.dropout(inner, 0.25) if has("dropout") else inner)

        block = pag.checkpoint(block) if has("checkpoint") else block
        h = first = params["table"][tokens]
        if has("stack"):
            h, _ = pag.scan(lambda h, w: (block(h, w), None), h, params["layers"])
        for depth, w in enumerate(() if has("stack") else params["layers"]):
            if has("swap") and depth == 0:
                h, _ = pag.scan(lambda h, _, w=w: (ops.tanh(block(h, w)), None), h, length=4, swap_interval=2)
            h = block(h, w) + (first / 2 if has("skips") and depth % 2 else 0)
            if has("branch") and depth == 1:
                h = pag.cond(w["bias"].sum() > 0, lambda h, w=w: h + ops.tanh(h @ w["up"][:, :WIDTH]), lambda h: -h, h)
        logits = h @ (params["table"].T if has("tied") else params["head"])
        if has("mean"):
            loss = pag.Mean(ops.cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum())
        else:
            loss = ops.cross_entropy(logits, labels)
        if has("penalty") and not has("mean"):
            loss = loss + 0.01 * sum((w * w).mean() for w in optree.tree_leaves(params))
        return (loss, {"last": h[:, 0], "size": abs(h).mean(), "large": (labels > 5).sum()}) if has("aux") else loss

    def trainer(self, **options):
        has = self.features.__contains__
        clipping = {"max_grad_norm": 0.3} if has("clipping") else {}
        return pag.Trainer(
            self.loss,
            self.params(),
            # A large `eps` keeps Adam from blowing up the rounding errors of gradients near zero.
            pag.optim.Adam(0.02, eps=0.1, **clipping) if self.seed % 3 else pag.optim.SGD(0.1, **clipping),
            frozen="*.down" if has("frozen") else (),
            has_aux=has("aux"),
            **({"dtype": np.float16, "loss_scale": 64} if has("float16") else {}),
            **options,
        )

    def outcome(self, trainer):
        """The results of two steps, and all that they leave behind."""
        return [trainer.step(*self.batch(step)) for step in range(2)], trainer.params, trainer.grad_norm
