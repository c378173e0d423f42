"""Rescheduling of sums."""

from ..graph import Graph


def decompose_sum(graph: Graph) -> Graph:
    """Return `graph` as it is: XLA schedules sums by itself."""
    return graph
