"""Annotations that PopXL reads at run time."""

from typing import Any, TypeVar

T = TypeVar("T")


def NewAliasAnnotation(name: str, tp: T) -> T:
    """A marker that type checkers take for `tp`, and that is recognised by identity."""
    marker: Any = type(name, (), {})
    return marker
