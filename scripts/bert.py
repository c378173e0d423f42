"""Plan BERT-Large's pretraining for 16 Bow IPUs from shapes alone, and train a small copy in Graphcore's stages.

python scripts/bert.py plan [--html FOLDER]
python scripts/bert.py train [--steps N]
"""

from __future__ import annotations

import argparse
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops
from pag_ipu.cli.demo import read_text

IPUS, BATCH = 16, 65_280


@dataclass(frozen=True)
class Sizes:
    """BERT-Large's, unless given. `masked` tokens of each sequence are predicted."""

    width: int = 1024
    heads: int = 16
    vocabulary: int = 30_522
    length: int = 128
    masked: int = 20
    dropout: float = 0.1


@dataclass(frozen=True)
class Layout:
    """`layers` says how many each IPU has. The first IPU also has the embeddings, and the head that is tied to them."""

    layers: tuple[int, ...]
    micro_batch: int = 8
    checkpoint: bool = False
    shard_optimizer: bool = False
    offload_optimizer: bool = False
    half_weights: bool = False


# Graphcore's own.
BY_HAND = Layout((3, 7, 7, 7), checkpoint=True, shard_optimizer=True, offload_optimizer=True, half_weights=True)
HALF = pag.Precision(weights=np.float16, sums=np.float16)


def parameters(sizes: Sizes, layers: int, matrix: Callable[[tuple[int, int]], Any] = pag.ArraySpec) -> dict[str, Any]:
    width = sizes.width

    def dense(inputs: int, outputs: int) -> dict[str, Any]:
        return {"weight": matrix((inputs, outputs)), "bias": np.zeros(outputs, np.float32)}

    def norm() -> dict[str, Any]:
        return {"weight": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}

    def encoder() -> dict[str, Any]:
        attention = {"qkv": dense(width, 3 * width), "mix": dense(width, width), "norm1": norm()}
        return {**attention, "up": dense(width, 4 * width), "down": dense(4 * width, width), "norm2": norm()}

    rows = {"tokens": sizes.vocabulary, "positions": 512, "segments": 2}
    words = {"dense": dense(width, width), "norm": norm(), "bias": np.zeros(sizes.vocabulary, np.float32)}
    return {
        "embeddings": {**{name: matrix((count, width)) for name, count in rows.items()}, "norm": norm()},
        "layers": [encoder() for _ in range(layers)],
        "words": words,
        "follows": {"pool": dense(width, width), "choice": dense(width, 2)},
    }


def linear(x: Tensor, p: Any) -> Tensor:
    return x @ p["weight"] + p["bias"]


def attend(x: Tensor, p: Any, sizes: Sizes) -> Tensor:
    query, key, value = linear(x, p["qkv"]).reshape(len(x), sizes.length, 3, sizes.heads, -1).transpose(2, 0, 3, 1, 4)
    attended = ops.attention(query, key, value)
    return linear(attended.swapaxes(1, 2).reshape(x.shape), p["mix"])


def layer(x: Tensor, p: Any, sizes: Sizes) -> Tensor:
    x = ops.layer_norm(x + ops.dropout(attend(x, p, sizes), sizes.dropout), **p["norm1"])
    hidden = ops.gelu(linear(x, p["up"]))
    return ops.layer_norm(x + ops.dropout(linear(hidden, p["down"]), sizes.dropout), **p["norm2"])


def loss(params: Any, batch: dict[str, Tensor], sizes: Sizes, layout: Layout) -> Tensor:
    tables, words, follows = params["embeddings"], params["words"], params["follows"]
    x = tables["tokens"][batch["tokens"]] + tables["segments"][batch["segments"]] + tables["positions"][: sizes.length]
    x = ops.dropout(ops.layer_norm(x, **tables["norm"]), sizes.dropout)
    encode = pag.checkpoint(layer) if layout.checkpoint else layer
    for ipu, p in zip(np.repeat(range(len(layout.layers)), layout.layers), params["layers"]):
        with pag.stage(ipu):
            x = encode(x, p, sizes)
    chosen = x[ops.arange(len(x))[:, None], batch["places"]]
    chosen = ops.layer_norm(ops.gelu(linear(chosen, words["dense"])), **words["norm"])
    word_loss = ops.cross_entropy(chosen @ tables["tokens"].T + words["bias"], batch["words"])
    pooled = ops.tanh(linear(x[:, 0], follows["pool"]))
    return word_loss + ops.cross_entropy(linear(pooled, follows["choice"]), batch["follows"])


def trainer_for(
    params: Any, sizes: Sizes, layout: Layout, batch: int, ipus: int = IPUS, lr: float = 6e-3
) -> pag.Trainer:
    replicas = ipus // len(layout.layers)
    return pag.Trainer(
        functools.partial(loss, sizes=sizes, layout=layout),
        params,
        pag.optim.AdamW(lr, max_grad_norm=1.0),
        dtype=np.float16,
        replicas=replicas,
        accumulate=batch // (replicas * layout.micro_batch),
        pipeline=True,
        shard_optimizer=layout.shard_optimizer,
        offload_optimizer=layout.offload_optimizer,
        precision=HALF if layout.half_weights else None,
    )


def specs(sizes: Sizes, batch: int) -> dict[str, pag.ArraySpec]:
    shapes = {"tokens": [sizes.length], "segments": [sizes.length], "places": [sizes.masked], "words": [sizes.masked]}
    return {name: pag.ArraySpec((batch, *shape), np.int32) for name, shape in {**shapes, "follows": []}.items()}


def report_on(layout: Layout, sizes: Sizes = Sizes(), batch: int = BATCH, ipus: int = IPUS) -> Any:  # noqa: B008
    return trainer_for(parameters(sizes, sum(layout.layers)), sizes, layout, batch, ipus).report(specs(sizes, batch))


def planned() -> Any:
    """The report for the model with no stage and no checkpoint in it."""
    plain = functools.partial(loss, sizes=Sizes(), layout=Layout((24,)))
    optimizer = pag.optim.AdamW(6e-3, max_grad_norm=1.0)
    trainer = pag.Trainer(plain, parameters(Sizes(), 24), optimizer, precision=HALF, ipus=IPUS)
    return trainer.report(specs(Sizes(), BATCH))


def plan(html: Path | None) -> None:
    report, by_hand = planned(), report_on(BY_HAND)
    print(f"{report.plan}\n\nIn Graphcore's layout a step is estimated at {by_hand.step_time() * 1e3:,.0f} ms.")
    if html is not None:
        html.mkdir(parents=True, exist_ok=True)
        report.save_html(html / "bert.html")


def examples(text: np.ndarray, count: int, sizes: Sizes, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Two stretches of bytes, of which the second follows the first half the time. The last token is the mask."""
    half, follows = sizes.length // 2, rng.integers(0, 2, count)
    starts = rng.integers(0, len(text) - sizes.length, (count, 2))
    starts[:, 1] = np.where(follows, starts[:, 0] + half, starts[:, 1])
    tokens = text[starts[..., None] + np.arange(half)].reshape(count, -1).astype(np.int32)
    places = rng.random(tokens.shape).argsort()[:, : sizes.masked]
    words = np.take_along_axis(tokens, places, 1)
    np.put_along_axis(tokens, places, sizes.vocabulary - 1, 1)
    segments = np.broadcast_to(np.arange(sizes.length) // half, tokens.shape)
    return {"tokens": tokens, "segments": segments, "places": places, "words": words, "follows": follows}


def train(steps: int) -> None:
    """Graphcore's layout, with a layer for each IPU that had any, against the same model on one IPU."""
    rng, batch = np.random.default_rng(0), 64
    sizes, large = Sizes(32, 2, 257, 16, 3, dropout=0), BY_HAND
    small = replace(large, layers=tuple(min(count, 1) for count in large.layers), micro_batch=2)
    params = parameters(sizes, sum(small.layers), lambda shape: rng.normal(0, 0.05, shape))
    data = examples(read_text(None), steps * batch, sizes, rng)
    with trainer_for(params, sizes, small, batch) as trainer:
        losses = trainer.steps(steps, data)
    with trainer_for(params, sizes, Layout((sum(small.layers),), batch), batch, ipus=1) as trainer:
        alone = trainer.steps(steps, data)
    gap = abs(losses - alone).max()
    print(f"on {IPUS} IPUs the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, within {gap:.3f} of one IPU's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["plan", "train"])
    parser.add_argument("--html", type=Path, metavar="FOLDER", help="write the report's page there")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.action == "plan":
        plan(arguments.html)
    else:
        train(arguments.steps)
