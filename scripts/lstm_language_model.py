"""Train a byte-level LSTM on a text file. The whole sequence is one `pag.scan`, forward and backward."""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

import numpy as np
from tqdm import trange

import pag_ipu as pag
from pag_ipu import Tensor, ops
from pag_ipu.cli.demo import read_text
from pag_ipu.cli.transformer import random_windows

LENGTH, BATCH = 32, 32


def initial(width: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"input": (width, 4 * width), "hidden": (width, 4 * width), "output": (width, 256)}
    weights = {name: rng.normal(0, width**-0.5, shape) for name, shape in shapes.items()}
    return {**weights, "embedding": rng.normal(size=(256, width)), "bias": np.zeros(4 * width)}


def loss(params: Any, windows: Tensor, **memory: Any) -> Tensor:
    def step(carry: tuple[Tensor, Tensor], x: Tensor) -> Any:
        hidden, cell = carry
        admit, keep, candidate, show = ops.split(x @ params["input"] + hidden @ params["hidden"] + params["bias"], 4, 1)
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(admit) * ops.tanh(candidate)
        hidden = ops.sigmoid(show) * ops.tanh(cell)
        return (hidden, cell), hidden

    embedded = params["embedding"][windows.T[:-1]]
    _, hidden = pag.scan(step, (ops.zeros_like(embedded[0]),) * 2, embedded, **memory)
    return ops.cross_entropy(hidden @ params["output"], windows.T[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", nargs="?", metavar="TEXT_FILE", help="UTF-8 text; by default Python's own help")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoint-every", type=int)
    parser.add_argument("--swap-interval", type=int)
    args = parser.parse_args()
    try:
        text = read_text(args.text_file)
    except (OSError, ValueError) as error:
        sys.exit(f"lstm_language_model: {error}")
    cut = len(text) * 9 // 10
    if len(text) - cut <= LENGTH:
        sys.exit(f"lstm_language_model: {args.text_file} is too short to hold out a tenth of it")
    memory = {"checkpoint_every": args.checkpoint_every, "swap_interval": args.swap_interval}
    trainer = pag.Trainer(functools.partial(loss, **memory), initial(96), pag.optim.Adam(0.01, max_grad_norm=1.0))
    rng = np.random.default_rng(0)
    with trange(args.steps, unit="step", disable=None) as bar:
        for _ in bar:
            bar.set_postfix(loss=f"{trainer.step(random_windows(text[:cut], BATCH, LENGTH, rng)):.3f}", refresh=False)
    shares = np.unique(text, return_counts=True)[1] / len(text)
    held_out = trainer.evaluate(random_windows(text[cut:], 256, LENGTH, rng))
    print(
        f"byte frequencies alone give {-shares @ np.log(shares):.3f} nats a byte; the held-out loss is {held_out:.3f}"
    )


if __name__ == "__main__":
    main()
