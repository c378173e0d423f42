"""Process-wide switches that PopXL itself does not have. Each is read when a `Session` is made."""

from __future__ import annotations

import os

# How `pag-ipu run --emulate-hardware` tells a program and its child processes.
EMULATE_HARDWARE = "_PAG_IPU_RUN_EMULATES_HARDWARE"
emulate_hardware = EMULATE_HARDWARE in os.environ

# Cleared by `inspect.run_time_checks(False)`.
run_time_checks = True

# Set by `pag-ipu run --processes`: this process's rank, and how many share the replicas.
rank = 0
processes = 1
shares_host = True
# Set once the program has imported `popdist`, and so may give each process other data.
knows_instances = False
# How `pag-ipu run` tells a program what `poprun` would.
REPLICAS, IPUS_PER_REPLICA = "_PAG_IPU_RUN_REPLICAS", "_PAG_IPU_RUN_IPUS_PER_REPLICA"


def count_replicas() -> int:
    """Of all the processes, as PopDist has it."""
    return int(os.environ.get(REPLICAS, processes))


def count_ipus() -> int | None:
    """How many IPUs the emulator has, or None for as many as are asked for."""
    count = os.environ.get("PAG_IPU_EMULATED_IPUS", "")
    if count and not (count.isascii() and count.isdigit()):
        raise ValueError(f"PAG_IPU_EMULATED_IPUS is {count!r}; it must be a whole number, or unset for no limit.")
    return int(count) if count else None


def clips_overflow() -> bool:
    """Whether float16 overflows as an IPU is thought to, and not to infinity."""
    mode = os.environ.get("PAG_IPU_OVERFLOW", "")
    if mode not in ("", "clip"):
        raise ValueError(f"PAG_IPU_OVERFLOW is {mode!r}; it must be 'clip', or unset for IEEE's infinities.")
    return mode == "clip"
