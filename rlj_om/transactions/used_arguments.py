"""Notices that a run of an @atomic function has used up an argument, so that another run would get less of it."""

import inspect
import io
import itertools
import operator
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any

_COLLECTIONS = (list, dict, set, deque)
_ENDLESS_ITERATORS = (itertools.count, itertools.cycle, itertools.repeat)


class ExhaustibleArguments:
    """The arguments of one call, and the parts of them, that a run can take items from.

    They are not put back, as others may share them.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._lengths: list[tuple[Any, int]] = []
        self._positions: list[tuple[Any, int | None]] = []
        for argument in arguments:
            if isinstance(argument, _COLLECTIONS):
                self._lengths.append((argument, len(argument)))
            elif _can_be_read_only_once(argument):
                self._positions.append((argument, _position(argument)))

    def used_up(self) -> Any | None:
        """Return a collection that has lost items, or an iterator or a file that may have. Or else None."""
        shortened = [collection for collection, length in self._lengths if len(collection) < length]
        moved = [source for source, start in self._positions if start is None or _position(source) != start]
        return next(iter(shortened + moved), None)


def _position(source: Any) -> int | None:
    """Return a number that changes when a file or an iterator is read, or None if it has none."""
    if inspect.isgenerator(source):  # all that it shows is whether it has started
        return 0 if inspect.getgeneratorstate(source) == inspect.GEN_CREATED else None
    if isinstance(source, io.IOBase):
        with suppress(OSError, ValueError):  # it is a pipe, is closed, or is a text file in the middle of a loop
            return source.tell()
    elif type(source).__module__ == "builtins":  # other iterators' hints may be guesses
        remaining = operator.length_hint(source, -1)
        return remaining if remaining >= 0 else None
    return None


def _can_be_read_only_once(argument: Any) -> bool:
    """Tell whether a second loop over the argument would miss what the first took, as with a generator."""
    if isinstance(argument, io.IOBase):
        return not argument.closed and argument.readable()
    return isinstance(argument, Iterator | AsyncIterator) and not isinstance(argument, _ENDLESS_ITERATORS)
