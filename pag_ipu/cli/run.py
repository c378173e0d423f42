"""Run a PopXL or PopTorch program, unchanged, on the emulator."""

from __future__ import annotations

import argparse
import os
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument(
        "--emulate-hardware", action="store_true", help="let the emulator serve a request for the device 'ipu_hw'"
    )
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="spread the replicas over N processes")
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
    if os.environ.get("PAG_IPU_BACKEND") == "sdk":
        return "PAG_IPU_BACKEND=sdk, but this command runs the emulator; start the program with python instead"
    if not 1 <= args.processes <= 256:
        return f"--processes must be from 1 to 256, not {args.processes}"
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
    from pag_ipu.emulator import launcher, shims
    from pag_ipu.emulator.popxl import _settings

    program = _program(args)
    problem = _problem(args, program)
    if problem:
        print(f"pag-ipu run: {problem}", file=sys.stderr)
        return 2
    path = os.pathsep.join(filter(None, [*shims.__path__, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PAG_IPU_BACKEND": "emulator"}
    environment.pop(_settings.EMULATE_HARDWARE, None)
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
