"""Lowers a finished PopXL program to one XLA executable. This is the only part of the package that imports JAX."""
