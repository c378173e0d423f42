"""Tensors, tapes, primitives and the three walks over a graph's record: reverse, forward and replay."""
