"""How each kind of op is computed, for one replica."""

from . import collectives, elementwise, indexing, network, random, reductions, resampling, shapes, updates
from .registry import RULES, Rule

__all__ = [
    "RULES",
    "Rule",
    "collectives",
    "elementwise",
    "indexing",
    "network",
    "random",
    "reductions",
    "resampling",
    "shapes",
    "updates",
]
