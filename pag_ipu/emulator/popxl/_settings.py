"""Process-wide switches that PopXL itself does not have. Each is read when a `Session` is made."""

import os

# How `pag-ipu run --emulate-hardware` tells a program and its child processes.
EMULATE_HARDWARE = "_PAG_IPU_RUN_EMULATES_HARDWARE"
emulate_hardware = EMULATE_HARDWARE in os.environ

# Cleared by `inspect.run_time_checks(False)`.
run_time_checks = True

# Set by `pag-ipu run --processes`: this process's rank, and how many share the replicas.
rank = 0
processes = 1
