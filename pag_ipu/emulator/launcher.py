"""Starts the processes of a run on this machine, and ends them all when one fails."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO, Mapping, Sequence

_LOOPBACK = "127.0.0.1"
# The descriptor of a pipe that closes when the launcher dies, however it dies.
LIFELINE = "_PAG_IPU_RUN_LIFELINE"


def rank_command(coordinator: str, processes: int, rank: int, program: Sequence[str]) -> list[str]:
    # With -P, files in the current folder cannot shadow the modules that a rank needs to start.
    return [sys.executable, "-P", "-m", "pag_ipu.emulator.rank", coordinator, str(processes), str(rank), *program]


def _free_address() -> str:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return f"{_LOOPBACK}:{probe.getsockname()[1]}"


def run_locally(processes: int, program: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run `program` in every process. Rank 0 has the terminal; another's errors are shown only if it fails."""
    coordinator = _free_address()
    lifeline, held_end = os.pipe()
    environment = {**environment, LIFELINE: str(lifeline), "no_grpc_proxy": _LOOPBACK}
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, lifeline)
        cleanup.callback(os.close, held_end)
        logs = [None, *(cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(1, processes))]
        ranks = []
        for rank, log in enumerate(logs):
            nowhere = subprocess.DEVNULL if rank else None
            command = rank_command(coordinator, processes, rank, program)
            child = subprocess.Popen(
                command, stdin=nowhere, stdout=nowhere, stderr=log, env=environment, pass_fds=[lifeline]
            )
            cleanup.callback(child.wait)
            cleanup.callback(child.kill)
            ranks.append(child)
        try:
            return _watch(ranks, logs)
        except KeyboardInterrupt:
            # The terminal interrupts the ranks too, and they may want to save their work.
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                ranks[0].wait(30)
            return 128 + signal.SIGINT


def _watch(ranks: Sequence[subprocess.Popen], logs: Sequence[IO[bytes] | None]) -> int:
    while True:
        statuses = [child.poll() for child in ranks]
        failures = [(rank, status) for rank, status in enumerate(statuses) if status]
        if failures:
            break
        if None not in statuses:
            return 0
        time.sleep(0.02)
    # A rank that loses a peer fails or aborts by itself, so any other signal is the likelier cause.
    rank, status = min(failures, key=lambda failure: failure[1] > 0 or failure[1] == -signal.SIGABRT)
    log = logs[rank]
    if log is not None:
        log.seek(0)
        tail = log.read().decode(errors="replace").split("\n")[-40:]
        print("", *(f"[rank {rank}] {line.split(chr(13))[-1]}" for line in tail if line), sep="\n", file=sys.stderr)
    cause = f"exited with status {status}" if status > 0 else f"was killed by {signal.Signals(-status).name}"
    print(f"pag-ipu run: rank {rank} {cause}, so the other processes are being stopped.", file=sys.stderr)
    return status if status > 0 else 128 - status
