"""Run a PopXL or PopTorch program, unchanged, on the emulator or through our tape on the Poplar SDK."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument(
        "--backend",
        choices=("emulator", "sdk"),
        default="sdk" if os.environ.get("PAG_IPU_BACKEND") == "sdk" else "emulator",
        help="with sdk, `import poptorch` gives ours, over the SDK's PopXL",
    )
    parser.add_argument(
        "--emulate-hardware", action="store_true", help="let the emulator serve a request for the device 'ipu_hw'"
    )
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="spread the replicas over N processes")
    parser.add_argument("--replicas", type=int, help="for PopDist: how many in all; by default one for each process")
    parser.add_argument("--ipus-per-replica", type=int, default=1, metavar="N", help="for PopDist")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="on a cluster: the address at which rank 0 listens")
    parser.add_argument("--rank", type=int, help="on a cluster: which of the N processes this is, from 0")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a file to run, and its arguments")


def _program(args: argparse.Namespace) -> list[str]:
    """What would follow `python` on a command line."""
    if args.module is not None:
        return ["-m", *args.module, *args.script]
    return args.script[args.script[:1] == ["--"] :]


def _problem(args: argparse.Namespace, program: list[str]) -> str | None:
    if program in ([], ["-m"]):
        return "name a SCRIPT, or -m MODULE"
    if program[0] != "-m" and not os.path.exists(program[0]):
        return f"there is no file {program[0]}"
    if args.backend == "sdk":
        if args.emulate_hardware or args.processes > 1 or args.replicas or args.coordinator:
            return "--backend sdk takes no option of the emulator's; for several instances, start this under poprun"
        if importlib.util.find_spec("popxl") is None:
            return "--backend sdk, but popxl was not found; source the Poplar SDK's enable script"
    if not 1 <= args.processes <= 256:
        return f"--processes must be from 1 to 256, not {args.processes}"
    if args.replicas is not None and (not 1 <= args.replicas <= 256 or args.replicas % args.processes):
        return f"--replicas must be a multiple of --processes, from 1 to 256, not {args.replicas}"
    if args.ipus_per_replica < 1:
        return f"--ipus-per-replica must be at least 1, not {args.ipus_per_replica}"
    if (args.coordinator is None) != (args.rank is None):
        return "--coordinator and --rank go together"
    if args.coordinator is not None:
        host, _, port = args.coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            return f"--coordinator must be HOST:PORT, not {args.coordinator!r}"
        if not 0 <= args.rank < args.processes:
            return f"--rank is {args.rank}, but --processes {args.processes} has the ranks 0 to {args.processes - 1}"
    return None


def main(args: argparse.Namespace) -> int:
    from pag_ipu import shims
    from pag_ipu.emulator import launcher
    from pag_ipu.emulator.popxl import _settings

    program = _program(args)
    problem = _problem(args, program)
    if problem:
        print(f"pag-ipu run: {problem}", file=sys.stderr)
        return 2
    folders = [os.path.join(*shims.__path__, name) for name in ["always", *["emulated"] * (args.backend != "sdk")]]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PAG_IPU_BACKEND": args.backend}
    environment[_settings.IPUS_PER_REPLICA] = str(args.ipus_per_replica)
    for name in (_settings.EMULATE_HARDWARE, _settings.REPLICAS):
        environment.pop(name, None)
    if args.replicas is not None:
        environment[_settings.REPLICAS] = str(args.replicas)
    if args.emulate_hardware:
        print("pag-ipu run: the emulator stands in for 'ipu_hw'. Nothing runs on an IPU.", file=sys.stderr, flush=True)
        environment[_settings.EMULATE_HARDWARE] = "1"
    if args.processes == 1:
        command = [sys.executable, *program]
    elif args.coordinator is not None:
        command = launcher.rank_command(args.coordinator, args.processes, args.rank, program)
    else:
        return launcher.run_locally(args.processes, program, environment)
    # A new interpreter, because this one may have imported the SDK's popxl already.
    os.execve(sys.executable, command, environment)
