"""Train a knowledge-graph embedding whose entity table is sharded over the replicas.

DIR holds train, valid and test files (.txt, .tsv or .csv) of head, relation, tail. The last line printed is JSON.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
import zlib
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from kge.models import Model
from kge.ranking import evaluate
from kge.triples import DataError, Graph, read_graph, with_reciprocals
from tqdm import tqdm

import pag_ipu as pag
from pag_ipu import backend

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
    args = parser.parse_args(argv)
    vars(args).update({name: x for name, x in RECIPES[args.model].items() if getattr(args, name) is None})
    for name, value in vars(args).items():
        least = 1 if name in ("replicas", "rank", "epochs", "batch") else 0
        if isinstance(value, (int, float)) and not least <= value < np.inf:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    return args


def _shared_out(count: int, replicas: int) -> int:
    return -(-count // replicas) * replicas


def make_trainer(graph: Graph, args: argparse.Namespace) -> tuple[pag.Trainer, Model]:
    if args.negatives is None:
        args.negatives = 1024 * (len(graph.entities) > MOST_FOR_FULL_SOFTMAX)
    args.batch, args.negatives = _shared_out(args.batch, args.replicas), _shared_out(args.negatives, args.replicas)
    model = Model(args.model, len(graph.entities), args.rank, args.penalty, args.relation_weight)
    steps = args.epochs * steps_per_epoch(graph, args)

    # The wish to stop goes through the device, so that all the processes of a run learn of it at the same step.
    def loss(params: Any, triples: pag.Tensor, negatives: pag.Tensor | None, stop: pag.Tensor) -> Any:
        return model.loss(params, triples, negatives), stop

    trainer = pag.Trainer(
        loss,
        model.initial(len(graph.relations), args.seed),
        pag.optim.Adagrad(pag.optim.linear_schedule(args.lr, steps)),
        replicas=args.replicas,
        sharded=["entity"],
        sparse=["entity"] * bool(args.negatives),
        has_aux=True,
        device=args.device,
    )
    return trainer, model


def steps_per_epoch(graph: Graph, args: argparse.Namespace) -> int:
    return -(-2 * len(graph.splits["train"]) // args.batch)


def identity(graph: Graph, args: argparse.Namespace) -> dict[str, Any]:
    """What must be the same for a checkpoint to mean the same."""
    names = zlib.crc32(json.dumps([graph.entities, graph.relations]).encode())
    return {"entities and relations": names, "--model": args.model, "--batch": args.batch, "--seed": args.seed}


def resume(trainer: pag.Trainer, graph: Graph, args: argparse.Namespace) -> None:
    metadata = trainer.load(args.checkpoint)
    for name, value in identity(graph, args).items():
        if not isinstance(metadata, dict) or metadata.get(name) != value:
            raise ValueError(f"{args.checkpoint} was trained with other {name}; match it, or name a new file")
    print(f"resuming from step {trainer.step_count}")


def train(trainer: pag.Trainer, predict: Any, graph: Graph, args: argparse.Namespace) -> bool:
    """Whether training reached its end. Batches follow from the seed and the step, so a resumed run is the same."""
    triples, steps = with_reciprocals(graph.splits["train"], len(graph.relations)), steps_per_epoch(graph, args)
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    stop = False
    with tqdm(total=args.epochs * steps, initial=trainer.step_count, unit="step") as bar:
        while trainer.step_count < args.epochs * steps and not stop:
            epoch, first = divmod(trainer.step_count, steps)
            order = np.resize(np.random.default_rng([args.seed, epoch]).permutation(len(triples)), (steps, args.batch))
            losses = []
            for step in range(first, steps):
                rng = np.random.default_rng([args.seed, epoch, step + 1])
                negatives = rng.integers(len(graph.entities), size=args.negatives) if args.negatives else None
                loss, stop = trainer.step(triples[order[step]], negatives, interrupted.is_set())
                losses.append(loss)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
                if stop:
                    break
            if args.checkpoint:
                trainer.save(args.checkpoint, identity(graph, args))
            line = f"epoch {epoch + 1}: loss {np.mean(losses):.5f}"
            if args.validate_every and (epoch + 1) % args.validate_every == 0 and not stop:
                line += f", valid MRR {evaluate(predict, graph, 'valid', args.replicas)['valid_mrr']:.4f}"
            bar.write(line)
            sys.stdout.flush()
    signal.signal(signal.SIGINT, previous)
    return not stop


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        backend.require_device(args.device)
        graph = read_graph(args.folder)
        trainer, model = make_trainer(graph, args)
        if args.checkpoint and args.checkpoint.exists():
            resume(trainer, graph, args)
    except (DataError, OSError, ValueError) as error:
        print(f"train_kge: {error}", file=sys.stderr)
        return 2
    sizes = ", ".join(f"{len(triples):,} {split}" for split, triples in graph.splits.items())
    print(f"backend: {backend.describe(args.device)}")
    print(f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; triples: {sizes}")
    for split in ("valid", "test"):
        print(f"{graph.unseen[split]:,} {split} triples name something unseen in training, and are left out")
    predict = trainer.compile(model.predict)
    if not train(trainer, predict, graph, args):
        kept = f"saved to {args.checkpoint}" if args.checkpoint else "not saved, for want of --checkpoint"
        print(f"interrupted at step {trainer.step_count}; {kept}", file=sys.stderr)
        return 128 + signal.SIGINT
    results: dict[str, float] = {"test_unseen": graph.unseen["test"]}
    for split in ["valid"] if args.no_test else ["valid", "test"]:
        results.update(evaluate(predict, graph, split, args.replicas))
    print(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
