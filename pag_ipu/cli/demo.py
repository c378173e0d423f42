"""Train a small transformer on two replicas for under a minute, and show a sample of its text."""

from __future__ import annotations

import argparse
import functools
import sys
import time
from typing import Any

import numpy as np
from tqdm import trange

from pag_ipu import Trainer, backend, optim
from pag_ipu.cli import transformer
from pag_ipu.runtime.executable import DEVICES

LAYERS, WIDTH, HEADS, CONTEXT, BATCH, REPLICAS, STEPS = 2, 96, 4, 48, 16, 2, 700
_SECONDS = 40
_MOST_BYTES = 1 << 26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text_file", nargs="?", metavar="TEXT_FILE", help="UTF-8 text; by default Python's own help")
    parser.add_argument("--steps", type=int, help=f"by default {STEPS}, or as many as fit in {_SECONDS} s")
    parser.add_argument("--float16", action="store_true", help="compute in float16, with loss scaling")
    parser.add_argument("--stochastic-rounding", action="store_true", help="in float16, round up or down at random")
    parser.add_argument("--device", choices=DEVICES[1:], help="by default, IPUs if there are any")


def read_text(path: str | None) -> np.ndarray:
    """The bytes of up to 64M characters of a file, or of Python's own help."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics[name] for name in sorted(topics))
    else:
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(_MOST_BYTES)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    data = np.frombuffer(text.encode(), np.uint8)
    if len(data) <= CONTEXT:
        raise ValueError(f"{path} has {len(data)} bytes of text, and training needs more than {CONTEXT}")
    return data


def make_trainer(steps: int, dtype: Any = None, device: Any = None, **options: Any) -> Trainer:
    optimizer = optim.AdamW(optim.cosine_schedule(6e-3, steps, warmup=steps // 20), max_grad_norm=1.0)
    params = transformer.initial(LAYERS, WIDTH, CONTEXT)
    loss = functools.partial(transformer.loss, heads=HEADS)
    return Trainer(loss, params, optimizer, replicas=REPLICAS, dtype=dtype, device=device, **options)


def train(trainer: Trainer, text: np.ndarray, steps: int, seconds: float = np.inf) -> list[float]:
    rng, losses, deadline = np.random.default_rng(0), [], time.monotonic() + seconds
    with trange(steps, desc="training", unit="step", disable=None) as bar:
        for step in bar:
            losses.append(float(trainer.step(transformer.random_windows(text, BATCH, CONTEXT, rng))))
            bar.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
            if step % 100 == 0 or step == steps - 1:
                bar.write(f"step {step:4}  loss {np.mean(losses[-20:]):.3f}")
            if time.monotonic() > deadline:
                bar.write(f"stopped at step {step}, to stay under a minute")
                break
    return losses


def sample(trainer: Trainer, prompt: np.ndarray, length: int = 300) -> str:
    predict = trainer.compile(lambda params, tokens: transformer.logits(params, tokens, HEADS)[0, -1])
    rng, written = np.random.default_rng(0), prompt.tolist()
    for _ in range(length):
        scores = predict(np.tile(written[-CONTEXT:], (REPLICAS, 1, 1)))[0]
        written.append(int(np.argmax(scores / 0.6 + rng.gumbel(size=scores.shape))))
    text = bytes(written[len(prompt) :]).decode(errors="replace")
    # A model can write any byte, and a terminal would obey some of them.
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)


def main(args: argparse.Namespace) -> int:
    try:
        text = read_text(args.text_file)
        if args.steps is not None and args.steps < 1:
            raise ValueError(f"--steps must be at least 1, not {args.steps}")
        if args.stochastic_rounding and not args.float16:
            raise ValueError("--stochastic-rounding changes only float16, so it needs --float16")
        backend.require_device(args.device)
    except (OSError, ValueError) as error:
        print(f"pag-ipu demo: {error}", file=sys.stderr)
        return 2
    dtype = np.float16 if args.float16 else None
    print(f"backend: {backend.describe(args.device)}")
    print(f"a {LAYERS}-layer transformer on {REPLICAS} replicas, learning from {len(text):,} bytes", flush=True)
    with make_trainer(args.steps or STEPS, dtype, args.device, stochastic_rounding=args.stochastic_rounding) as trainer:
        train(trainer, text, args.steps or STEPS, np.inf if args.steps else _SECONDS)
        print(f"\nsample:\n{sample(trainer, text[:CONTEXT])}")
    return 0
