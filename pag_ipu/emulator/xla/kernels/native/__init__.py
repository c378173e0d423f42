"""Machine code for kernels: written from Python for each shape, compiled by llvmlite, and called by XLA's FFI."""
