"""Parses the command line and hands it to a subcommand."""

from __future__ import annotations

import argparse
from typing import Sequence

from pag_ipu.cli import demo, kge, plan, run, selftest


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pag-ipu", description="Autograd for Graphcore IPUs.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "kge": kge, "plan": plan, "run": run, "selftest": selftest}.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(subcommand=module.main)
    args = parser.parse_args(argv)
    return args.subcommand(args)
