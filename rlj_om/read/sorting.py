"""Sorting many rows in short steps. One `list.sort` would hold an event loop, even from another thread.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from rlj_om.expr.compile import Params
from rlj_om.plan.steps import Sorter
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

Passes = list[tuple[Callable[[Any], Any], bool]]
RUN_LENGTH = 8000  # rows that are sorted at once


def bind_sort_keys(order: Sorter, params: Params) -> Passes:
    """Return the key function and direction of each sorting pass, for these parameters.

    Each key in `order` is compiled code, which takes the values of the query's constants and gives the key function.
    """
    return [(key(params), descending) for key, descending in order]


def sort(rows: list[Any], passes: Passes) -> Op[None]:
    """Sort the rows in place and stably, letting an event loop run between steps."""
    if len(rows) < 2:
        return
    for key, descending in passes:
        if len(rows) <= RUN_LENGTH:
            rows.sort(key=key, reverse=descending)
        else:
            yield from _sort_in_steps(rows, key, descending)


def _sort_in_steps(rows: list[Any], key: Callable[[Any], Any], descending: bool) -> Op[None]:
    """Sort short runs, cut them all at the same sampled keys, and merge the pieces between each two cuts."""
    if descending:  # reversing twice leaves ties in their order
        rows.reverse()
    runs, samples = [], []
    for start in range(0, len(rows), RUN_LENGTH):
        run = sorted(rows[start : start + RUN_LENGTH], key=key)
        runs.append(run)
        samples += run[RUN_LENGTH // 32 :: RUN_LENGTH // 16]
        yield YIELD_TO_LOOP
    samples.sort(key=key)
    places, done = [0] * len(runs), 0
    for cut in [*samples[8::16], None]:
        piece = []
        for number, run in enumerate(runs):
            start = places[number]
            places[number] = len(run) if cut is None else bisect_right(run, key(cut), start, key=key)
            piece += run[start : places[number]]
        piece.sort(key=key)
        rows[done : done + len(piece)] = piece
        done += len(piece)
        yield YIELD_TO_LOOP
    if descending:
        rows.reverse()
