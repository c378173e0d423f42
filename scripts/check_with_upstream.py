"""Run our tests, or the self-test, through upstream's own `popxl` Python and the layer's SDK branches.

`upstream_bindings/` stands in for PopART's compiled core, and hands each op to our emulator. So this checks our calls
against upstream's argument checks, naming, placement and object lifetimes. It is not the SDK: nothing is compiled by
Poplar, and every value comes from the emulator.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "upstream's popxl Python over a stand-in for PopART and our emulator (not the Poplar SDK, and not an IPU)"
TESTS = ["tests/core", "tests/control", "tests/ops", "tests/parallel", "tests/runtime", "tests/train"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, help="run the script in REST as that many instances of PopDist")
    parser.add_argument("--replicas", default="4", help="with --processes: how many in all")
    parser.add_argument("checkout", type=Path, help="of graphcore/popart at sdk-release-3.4; its Python is imported")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="arguments for pytest, or `selftest` and its own")
    args = parser.parse_args()
    if not (args.checkout / "python/popxl/__init__.py.in").is_file():
        parser.error(f"{args.checkout} has no python/popxl/__init__.py.in, so it is no checkout of graphcore/popart")

    # Through the environment, so that child processes do the same.
    paths = [str(ROOT / "scripts/upstream_bindings"), str(ROOT)]
    sys.path[:0] = paths
    os.environ.update(
        POPART_CHECKOUT=str(args.checkout.resolve()), PAG_IPU_BACKEND="sdk", PYTHONPATH=os.pathsep.join(paths)
    )
    import pytest

    from pag_ipu import backend
    from pag_ipu.cli.main import main as pag_ipu

    backend.describe = lambda device: NOTICE
    print(f"Running on {NOTICE}.", flush=True)
    if args.processes:
        from pag_ipu.emulator import launcher
        from pag_ipu.emulator.popxl import _settings

        status = launcher.run_locally(args.processes, args.rest, {**os.environ, _settings.REPLICAS: args.replicas})
    elif args.rest[:1] == ["selftest"]:
        status = pag_ipu(args.rest)
    else:
        status = pytest.main(args.rest or ["-q", *[str(ROOT / folder) for folder in TESTS]])
    print(f"That ran on {NOTICE}.")
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
