"""Notices that a run of an @atomic function has used up an argument, so that another run would get less of it."""

import io
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

_COLLECTIONS = (list, dict, set, deque)
_ENDLESS_ITERATORS = (itertools.count, itertools.cycle, itertools.repeat)


class ExhaustibleArguments:
    """The arguments of one call, and the parts of them, that a run can take items from.

    They are not put back, as others may share them.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._lengths: list[tuple[Any, int]] = []
        self._iterators: list[Any] = []
        for argument in arguments:
            if isinstance(argument, _COLLECTIONS):
                self._lengths.append((argument, len(argument)))
            elif _can_be_read_only_once(argument):
                self._iterators.append(argument)

    def used_up(self) -> Any | None:
        """Return a collection that has lost items, or an iterator, which cannot say whether it has. Or else None."""
        shortened = [collection for collection, length in self._lengths if len(collection) < length]
        return next(iter(shortened + self._iterators), None)


def _can_be_read_only_once(argument: Any) -> bool:
    """Tell whether a second loop over the argument would miss what the first took, as with a generator."""
    if isinstance(argument, io.IOBase):
        return not argument.closed and argument.readable()
    return isinstance(argument, Iterator | AsyncIterator) and not isinstance(argument, _ENDLESS_ITERATORS)
