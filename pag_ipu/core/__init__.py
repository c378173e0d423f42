"""Tensors, tapes and primitives; programs as data, with their derivatives, analyses, interpreter and lowering."""
