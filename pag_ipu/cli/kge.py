"""Knowledge graphs: train embeddings on a file of triples, and ask them questions. Each command ends with JSON."""

from __future__ import annotations

import argparse
import dataclasses
import io
import json
import signal
import sys
from typing import Any, Callable

from pag_ipu import backend, kge
from pag_ipu.runtime.executable import DEVICES

_READING = ("columns", "header", "split", "encoding")
_SETTINGS = {setting.name: setting for setting in dataclasses.fields(kge.Recipe)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], Any], loads: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        added.set_defaults(kge_command=run)
        if loads:
            added.add_argument("folder", metavar="DIR", help="the --out of a training run")
        if run is not export:
            added.add_argument("--replicas", type=int, default=1, help="how many share the entity table")
            added.add_argument("--remote", action="store_true", help="keep the entity table off the chip")
        if run not in (export, plan):
            added.add_argument("--device", choices=DEVICES[1:], help="by default, IPUs if there are any")
        return added

    each = command(train)
    each.add_argument("data", metavar="DATA", help="one file, or a folder or archive of train, valid and test files")
    each.add_argument("--out", metavar="DIR", required=True, help="the folder to write; a run that it has goes on")
    _add_reading(each)
    _add_recipe(each)
    each.add_argument("--features", metavar="FILE", help='an .npz with the arrays "names" and "features"')
    each.add_argument("--validate-every", type=int, metavar="EPOCHS", help="by default about 15 times; 0 for never")
    each.add_argument("--patience", type=int, default=5, help="stop after so many validations with no gain; 0 never")
    each.add_argument("--checkpoint", metavar="FILE", help="resume from and save to this file, and not the one in DIR")
    each.add_argument("--no-test", action="store_true", help="leave the test split alone, as when tuning")

    each = command(evaluate, loads=True)
    each.add_argument("data", metavar="DATA", nargs="?", help="other triples than those that training held out")
    _add_reading(each)

    each = command(predict, loads=True)
    given = each.add_mutually_exclusive_group(required=True)
    given.add_argument("--head", help="find tails for this entity")
    given.add_argument("--tail", help="find heads for this entity")
    given.add_argument("--queries", metavar="FILE", help="rows of head, relation and tail, with ? for the one to find")
    each.add_argument("--relation")
    each.add_argument("--top", type=int, default=10, metavar="K", help="how many answers; by default 10")
    each.add_argument("--filter", action="store_true", help="leave out the answers that the data already has")
    _add_reading(each, "--queries")

    command(export, loads=True).add_argument("--out", metavar="FILE", required=True)

    each = command(plan)
    each.add_argument("--entities", type=int, required=True, metavar="N")
    each.add_argument("--relations", type=int, required=True, metavar="N")
    each.add_argument("--features", type=int, default=0, metavar="N", help="how many each entity has")
    _add_recipe(each)


def _add_reading(parser: argparse.ArgumentParser, what: str = "DATA") -> None:
    group = parser.add_argument_group(f"reading {what}")
    group.add_argument("--columns", metavar="h,t,r", help="the columns in order, with _ for one to pass over")
    group.add_argument("--encoding", help="of text with no byte-order mark, such as cp1252; by default UTF-8")
    if what == "DATA":
        group.add_argument("--split", metavar="0.9,0.05,0.05", help="divide the triples into train, valid and test")
    group.add_argument("--header", action="store_const", const=True, help="the first row is not a triple")
    group.add_argument("--no-header", dest="header", action="store_const", const=False, help="the first row is one")


def _add_recipe(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the recipe", "What is left out is chosen from the graph's statistics.")
    for name, setting in _SETTINGS.items():
        kinds: dict[Any, Any] = {"bool": {"action": "store_const", "const": True}, "int": {"type": int}}
        options = {**kinds, "float": {"type": float}}.get(setting.type, {"choices": setting.metadata["choices"]})
        group.add_argument("--" + name.replace("_", "-"), help=setting.metadata["meaning"], **options)


def _take(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _load(args: argparse.Namespace) -> kge.Model:
    backend.require_device(args.device)
    return kge.load(args.folder, **_take(args, "replicas", "remote", "device"))


def train(args: argparse.Namespace) -> dict[str, Any]:
    """Train, keep the best model in a folder, and give its figures. Run it again to resume."""
    backend.require_device(args.device)
    settings = kge.Recipe(**_take(args, *_SETTINGS)).given()
    print(f"backend: {backend.describe(args.device)}")
    options = _take(args, "replicas", "features", "remote", "validate_every", "patience", "checkpoint", "device")
    model = kge.train(args.data, args.out, **_take(args, *_READING), **options, **settings)
    return model.evaluate(splits=["valid"] if args.no_test else ["valid", "test"])


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    """Give a model's filtered MRR and Hits@k."""
    return _load(args).evaluate(args.data, **_take(args, *_READING))


def predict(args: argparse.Namespace) -> dict[str, Any]:
    """Find the likeliest tails for a head and a relation, or heads for a relation and a tail."""
    if (args.queries is None) == (args.relation is None):
        raise ValueError("--head and --tail need --relation, and --queries has its own relations")
    queries = [(args.head, args.relation, args.tail)]
    if args.queries is not None:
        queries = kge.read_queries(args.queries, **_take(args, "columns", "header", "encoding"))
    answers = _load(args).predict_many(queries, top=args.top, filter=args.filter)
    for query, found in zip(queries, answers):
        print("\t".join("?" if name is None else name for name in query))
        print("".join(f"{score:10.4f}  {entity}\n" for entity, score in found), end="")
    listed = [[each._asdict() for each in found] for found in answers]
    if args.queries is None:
        return {"predictions": listed[0]}
    return {"queries": [dict(zip(("head", "relation", "tail"), query)) for query in queries], "predictions": listed}


def export(args: argparse.Namespace) -> dict[str, Any]:
    """Write the embeddings as safetensors, with the names in row order."""
    return kge.load(args.folder).export(args.out)


def plan(args: argparse.Namespace) -> dict[str, Any]:
    """Give the bytes of a training step on one replica, for a graph of any size. It needs no data."""
    figures = kge.plan(**_take(args, "entities", "relations", "replicas", "features", "remote", *_SETTINGS))
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):<18}{value:>18,}")
    return figures


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the terminal cannot show.
    try:
        print(json.dumps(args.kge_command(args)))
    except (OSError, ValueError, FloatingPointError, MemoryError) as error:
        print(f"pag-ipu kge: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as error:
        again = "; run the same command again to go on" if args.kge_command is train else ""
        print(f"{str(error) or 'interrupted'}{again}", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
