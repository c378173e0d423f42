"""Process-wide switches that PopXL itself does not have. Each is read when a `Session` is made."""

# Set by `pag-ipu run --emulate-hardware`.
emulate_hardware = False

# Cleared by `inspect.run_time_checks(False)`.
run_time_checks = True

# Set by `pag-ipu run --processes`: this process's rank, and how many share the replicas.
rank = 0
processes = 1
