"""Closed intervals of any ordered values."""

from collections.abc import Iterable
from typing import Any


def merged(intervals: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Return the fewest intervals that cover the same values, in order. One that is back to front covers none."""
    runs: list[tuple[Any, Any]] = []
    for low, high in sorted(intervals):
        if runs and low <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(high, runs[-1][1]))
        elif low <= high:
            runs.append((low, high))
    return runs
