"""Keeps the cyclic collector from walking a large read's rows again and again.

Otherwise collecting is over half the cost of building models, which hold no garbage. So while a page is turned into
rows it waits for more new objects than usual, and then looks at that page's once. It is never turned off.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rlj_om.wire.effects import LARGE_MESSAGE_BYTES, Compute, Effect, Exchange, Op, resumed_through
from rlj_om.wire.forks import after_fork

T = TypeVar("T")
# Our thresholds are odd figures, so that they can be told from any that the program has set.
_PAGING_THRESHOLD = 50_021  # new objects between young collections, while a page is turned into rows
_programs_threshold = gc.get_threshold()[0]
_WRITING_THRESHOLD = 7001  # the same during a large write: more objects than one batch makes and frees again
_WRITING_FULL_THRESHOLD = 503  # middle collections between full ones, during a large write
_large_writes: list[int] = []  # the program's own threshold for full collections, once per large write


def is_paging(answered: Exchange, was_paging: bool) -> bool:
    """Return whether an operation is building many rows: it has read a large page, and not written since."""
    is_read = answered.args[0].endswith("_RO")  # EVAL_RO or EVALSHA_RO
    return is_read and (was_paging or answered.size > LARGE_MESSAGE_BYTES)


def _may_raise_threshold(most: int) -> bool:
    """Return whether the threshold for young collections may be raised to `most`, and note the program's own.

    It may not if the collector is off, or if the program or another thread has already set it as high.
    """
    global _programs_threshold
    threshold = gc.get_threshold()[0]
    if not (0 < threshold < most and gc.isenabled()):
        return False
    _programs_threshold = _programs_threshold if threshold == _WRITING_THRESHOLD else threshold
    return True


def resume_paging(op: Op[Any]) -> Effect:
    """Run an operation's next step with the collector's threshold raised, and return the step's effect."""
    if not _may_raise_threshold(_PAGING_THRESHOLD):
        return next(op)
    try:
        gc.set_threshold(_PAGING_THRESHOLD)
        return next(op)
    finally:
        _restore_threshold()


def paging(op: Op[T]) -> Op[T]:
    """Run an operation that builds many rows from memory, where no large reply tells the driver so."""

    def step(resume: Callable[[Any], Effect], argument: Any) -> Effect:
        return resume_paging(op) if resume is next else resume(argument)

    return resumed_through(op, step)


def _restore_threshold() -> None:
    """Lower the threshold again after a page, and run the one collection that was put off."""
    if gc.get_threshold()[0] == _PAGING_THRESHOLD:
        try:
            if gc.get_count()[0] > _programs_threshold:
                gc.collect(1 if _large_writes else 0)
        finally:
            gc.set_threshold(max(_programs_threshold, _WRITING_THRESHOLD) if _large_writes else _programs_threshold)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Make garbage collections rarer during a large write. A full one walks all its rows and stops every thread."""
    own = gc.get_threshold()[2]
    if own == _WRITING_FULL_THRESHOLD and _large_writes:  # another large write has raised it already
        own = _large_writes[0]
    _large_writes.append(own)
    try:
        gc.set_threshold(*gc.get_threshold()[:2], max(own, _WRITING_FULL_THRESHOLD))
        if _may_raise_threshold(_WRITING_THRESHOLD):
            gc.set_threshold(_WRITING_THRESHOLD)
        yield
    finally:
        _end_large_writes(1)


def run_in_thread(function: Callable[[], T], large: bool = True) -> Op[T]:
    """Call a function that does no I/O, and return its result.

    If the work is `large`, an async call does it in a thread, so that the event loop stays free.
    """
    if not large:
        return function()
    with fewer_collections():
        yield (work := Compute(function))
    result: T = work.result
    return result


def _end_large_writes(count: int) -> None:
    """Note that some large writes have ended. After the last, put back the thresholds that are still ours."""
    if not _large_writes:
        return
    programs_full_threshold = _large_writes[0]
    del _large_writes[:count]
    if not _large_writes:
        young, middle, full = gc.get_threshold()
        gc.set_threshold(
            _programs_threshold if young == _WRITING_THRESHOLD else young,
            middle,
            programs_full_threshold if full == _WRITING_FULL_THRESHOLD else full,
        )


after_fork(_restore_threshold)
after_fork(lambda: _end_large_writes(len(_large_writes)))
