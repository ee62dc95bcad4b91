"""Keeps the cyclic collector from walking a large read's rows again and again.

Left to itself it is over half the cost of building models, which hold no garbage. So while a page is turned into
rows it waits for more new objects than usual, and then looks at that page's once. It is never turned off.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rlj_om.wire.effects import LARGE_MESSAGE_BYTES, Compute, Effect, Exchange, Op
from rlj_om.wire.forks import after_fork

T = TypeVar("T")
_PAGE = 50_021  # new objects; an odd figure, to tell it from a threshold that the program has set
_usual = gc.get_threshold()[0]
_BATCH = 7001  # likewise: more than one batch of a write makes and frees again
_SPARING = 503  # middle collections between full ones, likewise
_sparers: list[int] = []  # one for each write that is under way: the program's own figure


def is_paging(answered: Exchange, was: bool) -> bool:
    """Whether an operation is building many rows: it has read a large page, and not written since."""
    return (was or answered.size > LARGE_MESSAGE_BYTES) and answered.args[0].endswith("_RO")


def _may_raise(most: int) -> bool:
    """Notes the program's own threshold. Not if that is as high, or another thread has raised it as far."""
    global _usual
    threshold = gc.get_threshold()[0]
    if not (0 < threshold < most and gc.isenabled()):
        return False
    _usual = _usual if threshold == _BATCH else threshold
    return True


def resume_paging(op: Op[Any]) -> Effect:
    if not _may_raise(_PAGE):
        return next(op)
    try:
        gc.set_threshold(_PAGE)
        return next(op)
    finally:
        _restore()


def _restore() -> None:
    if gc.get_threshold()[0] == _PAGE:
        try:
            if gc.get_count()[0] > _usual:
                gc.collect(1 if _sparers else 0)
        finally:
            gc.set_threshold(max(_usual, _BATCH) if _sparers else _usual)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Makes collections rarer during a large write. A full one walks all its rows, and stops every thread."""
    own = gc.get_threshold()[2]
    _sparers.append(own := _sparers[0] if own == _SPARING and _sparers else own)
    try:
        gc.set_threshold(*gc.get_threshold()[:2], max(own, _SPARING))
        if _may_raise(_BATCH):
            gc.set_threshold(_BATCH)
        yield
    finally:
        _stop_sparing(1)


def run_in_thread(function: Callable[[], T], large: bool = True) -> Op[T]:
    """Calls a function that does no I/O; in an async call, if its work is `large`, in a thread."""
    if not large:
        return function()
    with fewer_collections():
        yield (work := Compute(function))
    result: T = work.result
    return result


def _stop_sparing(count: int) -> None:
    own = _sparers[:1]
    del _sparers[:count]
    if own and not _sparers:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(_usual if young == _BATCH else young, middle, own[0] if old == _SPARING else old)


after_fork(_restore)
after_fork(lambda: _stop_sparing(len(_sparers)))
