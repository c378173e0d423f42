"""MPI's collectives of Python objects, over the emulator's connection between processes."""
