"""Find a way to train a Hugging Face model on so many IPUs, from its config alone, and print it."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from typing import Any

import numpy as np

from pag_ipu import Precision, Trainer, optim
from pag_ipu.runtime.report.chips import CHIPS

_PRECISIONS: dict[str, dict[str, Any]] = {
    "mixed": {"dtype": np.float16},
    "float16": {"dtype": np.float16, "precision": Precision(weights=np.float16, sums=np.float16)},
    "float32": {},
}


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a config.json or its folder")
    parser.add_argument("--ipus", type=_count, required=True, help="the most that may be used")
    parser.add_argument("--batch", type=_count, required=True, help="examples in a step")
    parser.add_argument("--length", type=_count, help="tokens in an example; by default the model's most")
    parser.add_argument("--chip", choices=CHIPS, default="bow")
    parser.add_argument(
        "--precision", choices=_PRECISIONS, default="mixed", help="mixed is float16 with float32 masters and sums"
    )
    parser.add_argument("--memory-budget", type=float, metavar="BYTES", help="for each IPU; by default 70%% of it")
    parser.add_argument("--replicas", type=_count, help="by default, chosen")
    parser.add_argument("--accumulate", type=_count, help="micro-batches in a step; by default, chosen")
    parser.add_argument("--save", metavar="FILE", help="write the plan as JSON")
    parser.add_argument("--html", metavar="FILE", help="write the report's page")


def main(args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("pag-ipu plan: it needs torch and transformers; install both", file=sys.stderr)
        return 1
    from pag_ipu.poptorch import Error
    from pag_ipu.poptorch.hugging_face import task_of

    options = {name: getattr(args, name) for name in ("ipus", "chip", "memory_budget", "replicas", "accumulate")}
    try:
        task = task_of(args.model, args.batch, args.length)
        optimizer = optim.AdamW(max_grad_norm=1.0)
        trainer = Trainer(task.loss, task.params, optimizer, state=task.state, **options, **_PRECISIONS[args.precision])
        report = trainer.report(task.batch)
        parameters = sum(np.prod(x.shape, dtype=np.int64) for x in task.params.values())
        tokens = task.batch.get("input_ids", task.batch["labels"]).shape
        rate = f"{np.prod(tokens) / report.plan.seconds:,.0f} {'tokens' if len(tokens) > 1 else 'examples'}"
        print(f"{task.name}, of {parameters / 1e6:,.0f} million parameters, with AdamW: an estimated {rate} a second.")
        print(report.plan)
        if args.save:
            report.plan.save(args.save)
        if args.html:
            report.save_html(args.html)
    except (OSError, ValueError, Error) as error:
        print(f"pag-ipu plan: {error}", file=sys.stderr)
        return 1
    return 0
