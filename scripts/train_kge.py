"""Train a knowledge-graph embedding whose entity table is sharded over the replicas. `pag-ipu kge` does more.

DIR holds train, valid and test files (.txt, .tsv or .csv) of head, relation, tail. The last line printed is JSON.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import signal
import sys
from pathlib import Path
from typing import Sequence

from pag_ipu import backend, kge

# Chosen on the validation split of CoDEx-S.
RECIPES = {
    "complex": {"rank": 512, "epochs": 15, "batch": 500, "lr": 0.1, "penalty": 0.01, "relation_weight": 0.125},
    "transe": {"rank": 512, "epochs": 15, "batch": 500, "lr": 0.1, "penalty": 0.0, "relation_weight": 0.25},
}
# Past this many entities, a softmax over them all costs too much.
MOST_FOR_FULL_SOFTMAX = 50_000


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--model", choices=RECIPES, default="complex")
    parser.add_argument("--replicas", type=int, default=1)
    for name, default in RECIPES["complex"].items():
        defaults = ", ".join(f"{recipe[name]} for {model}" for model, recipe in RECIPES.items())
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), help=f"by default {defaults}")
    parser.add_argument(
        "--negatives",
        type=int,
        help="sample this many, and update only the rows used; 0 scores all entities, "
        f"which is the default up to {MOST_FOR_FULL_SOFTMAX:,} of them",
    )
    parser.add_argument("--checkpoint", type=Path, help="resume from this file; save to it each epoch and on Ctrl-C")
    parser.add_argument("--validate-every", type=int, default=0, metavar="EPOCHS")
    parser.add_argument("--no-test", action="store_true", help="leave the test split alone, as when tuning")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["ipu_model", "ipu_hw"])
    parser.add_argument("--columns", metavar="h,t,r", help="the columns in order, with _ for one to pass over")
    parser.add_argument("--header", action="store_const", const=True, help="the first row is not a triple")
    parser.add_argument("--no-header", dest="header", action="store_const", const=False, help="the first row is one")
    args = parser.parse_args(argv)
    vars(args).update({name: x for name, x in RECIPES[args.model].items() if getattr(args, name) is None})
    for name, value in vars(args).items():
        least = 1 if name in ("replicas", "rank", "epochs", "batch") else 0
        if isinstance(value, (int, float)) and not least <= value < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    return args


def run(args: argparse.Namespace) -> dict[str, float]:
    backend.require_device(args.device)
    whole = kge.read_graph(args.folder, columns=args.columns, header=args.header)
    graph = whole.without_unseen()
    unseen = {split: len(whole.splits[split]) - len(graph.splits[split]) for split in ("valid", "test")}
    print(f"backend: {backend.describe(args.device)}", *graph.notes, graph, sep="\n")
    for split, count in unseen.items():
        if not len(graph.splits[split]):
            raise kge.DataError(f"the {split} split of {args.folder} has no triples whose names all appear in training")
        print(f"{count:,} {split} triples name something unseen in training, and are left out")

    recipe = kge.Recipe(**{name: getattr(args, name) for name in ("model", "seed", "negatives", *RECIPES["complex"])})
    negatives = 1024 * (len(graph.entities) > MOST_FOR_FULL_SOFTMAX) if args.negatives is None else args.negatives
    recipe = dataclasses.replace(recipe, negatives=negatives, sampling="pooled")
    training = kge.Training(graph, recipe, replicas=args.replicas, device=args.device)
    if args.checkpoint and args.checkpoint.exists():
        training.resume(args.checkpoint)
        print(f"resuming from step {training.trainer.step_count}")
    training.run(checkpoint=args.checkpoint, validate_every=args.validate_every)
    splits = ["valid"] if args.no_test else ["valid", "test"]
    figures = training.model.evaluate(splits=splits)
    names = [f"{split}_{name}" for split in splits for name in ("mrr", "hits_at_1", "hits_at_10")]
    return {"test_unseen": unseen["test"], **{name: figures[name] for name in names}}


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        print(json.dumps(run(args)))
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"train_kge: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as error:
        print(str(error) or "interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
