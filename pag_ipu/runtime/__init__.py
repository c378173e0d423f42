"""Turns functions into programs that run: streams, weights, seeds, reports and export."""
