"""Plan the training of a Llama-shaped model for 16 Bow IPUs, from shapes alone.

python scripts/llama.py {1b,7b} [--ipus N]
"""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import numpy as np

import pag_ipu as pag
from pag_ipu import ArraySpec, Tensor, ops

VOCABULARY, LENGTH, BATCH, HEAD = 32_000, 1024, 512, 128


class Model(NamedTuple):
    width: int
    hidden: int
    depth: int
    precision: pag.Precision


MODELS = {
    "1b": Model(2048, 5632, 16, pag.Precision(weights=np.float16, sums=np.float16)),
    "7b": Model(4096, 11_008, 32, pag.Precision()),
}


def parameters(model: Model) -> dict[str, Any]:
    width, hidden = model.width, model.hidden
    attention = {
        "norm": ArraySpec((width,)),
        **dict.fromkeys(["query", "key", "value", "out"], ArraySpec((width, width))),
    }
    mlp = {"norm": ArraySpec((width,)), "down": ArraySpec((hidden, width))}
    mlp.update(dict.fromkeys(["gate", "up"], ArraySpec((width, hidden))))
    layers = [{"attention": attention, "mlp": mlp}] * model.depth
    return {"tokens": ArraySpec((VOCABULARY, width)), "layers": layers, "logits": ArraySpec((width, VOCABULARY))}


def attend(x: Tensor, p: Any) -> Tensor:
    heads = [(x @ p[name]).reshape(*x.shape[:2], -1, HEAD).swapaxes(1, 2) for name in ("query", "key", "value")]
    return ops.attention(*heads, is_causal=True).swapaxes(1, 2).reshape(x.shape) @ p["out"]


def feed_forward(x: Tensor, p: Any) -> Tensor:
    return (ops.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]


def loss(params: Any, tokens: Tensor, following: Tensor) -> Tensor:
    x = params["tokens"][tokens]
    for layer in params["layers"]:
        for block, p in ((attend, layer["attention"]), (feed_forward, layer["mlp"])):
            x = x + block(ops.rms_norm(x, p["norm"]), p)
    return ops.cross_entropy(ops.rms_norm(x) @ params["logits"], following)


def planned(model: Model, ipus: int = 16) -> Any:
    optimizer = pag.optim.AdamW(max_grad_norm=1.0)
    trainer = pag.Trainer(loss, parameters(model), optimizer, dtype=np.float16, precision=model.precision, ipus=ipus)
    return trainer.report(*[ArraySpec((BATCH, LENGTH), np.int32)] * 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--ipus", type=int, default=16)
    arguments = parser.parse_args()
    plan = planned(MODELS[arguments.model], arguments.ipus).plan
    print(f"{plan}\n\nThat is an estimated {BATCH * LENGTH / plan.seconds:,.0f} tokens a second.")
