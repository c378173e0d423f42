"""One process of `pag-ipu run --processes`: joins the others, and then runs the user's program."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import traceback

from .launcher import LIFELINE
from .popxl import _settings


def _end_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _run(program: list[str]) -> int:
    """Run as `python PROGRAM` would, and return the exit status."""
    try:
        if program[0] == "-m":
            sys.argv = program[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = program
            sys.path.insert(0, os.path.dirname(os.path.realpath(program[0])))
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    return 0


def main(coordinator: str, processes: str, rank: str, *program: str) -> None:
    _settings.shares_host = LIFELINE in os.environ
    if LIFELINE in os.environ:
        threading.Thread(target=_end_with_launcher, args=[int(os.environ.pop(LIFELINE))], daemon=True).start()
    try:
        from .xla import hosts

        hosts.join(coordinator, int(processes), int(rank))
        status = _run(list(program))
        if status == 0:
            hosts.leave()
            return
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly exit would wait for the other processes, which may be waiting for this one.
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
