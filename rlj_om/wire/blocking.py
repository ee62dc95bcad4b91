"""Runs an operation in the calling thread.

An operation holds a connection only while it has replies to come, and none while a stream's consumer has control.
"""

import threading
import time
import weakref
from collections.abc import Generator, Hashable
from contextlib import closing
from typing import Any

from rlj_om.errors import ServerError, UnreachableError
from rlj_om.wire import collector, failures
from rlj_om.wire.effects import LARGE, Compute, Emit, Exchange, Merge, Op, Sleep, line_to, unanswered
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.forks import after_fork
from rlj_om.wire.pool import Line


class _Thread(threading.local):
    def __init__(self) -> None:
        self.ahead: list[Exchange] = []  # sent without waiting, by an operation or by the one that called its caller


_thread = _Thread()


def _settle() -> None:
    """Reads the replies that this thread has to come. Else, waiting for a line, it could be waiting for itself."""
    for exchange in _thread.ahead:
        if exchange.line:
            exchange.line.receive(exchange)


def _send(exchange: Exchange, ahead: list[Exchange]) -> Line:
    endpoint: Endpoint = exchange.endpoint
    packed = exchange.packed()
    line: Line | None = line_to(endpoint, ahead) if ahead else None
    if line is None:
        try:
            line = endpoint.pool.idle.pop()
        except IndexError:
            line = endpoint.pool.wait(failures.PATIENCE, _settle)
    if line is None:
        raise ServerError(
            f"All {endpoint.pool.limit} connections to Redis at {endpoint} stayed in use for "
            f"{failures.PATIENCE:.0f} seconds. Raise the client's max_connections."
        )
    line.send(exchange, packed)
    return line


def _perform(exchange: Exchange, ahead: list[Exchange]) -> None:
    if not exchange.wait:  # before it is sent, so that no interrupt can lose its line
        ahead[:] = [*unanswered(ahead), exchange]
        _thread.ahead = [*unanswered(_thread.ahead), exchange]
    try:
        line = exchange.line or _send(exchange, ahead)
        if exchange.wait:
            line.receive(exchange)
    except BaseException:  # such as KeyboardInterrupt: half a command or half a reply may be on the line
        _abandon(exchange)
        raise


def _abandon(exchange: Exchange) -> None:
    if exchange.line and not exchange.done:
        exchange.line.fail()
    exchange.done = True


def advance(op: Op[Any], paging: bool = False) -> Any:
    """Runs an operation to its result, or to the next `Emit`."""
    ahead: list[Exchange] = []
    error = None
    try:
        while True:
            effect = op.throw(error) if error else collector.resume_paging(op) if paging else next(op)
            error = None
            try:
                if type(effect) is Exchange:
                    _perform(effect, ahead)
                    if paging or effect.size > LARGE:
                        paging = collector.is_paging(effect, paging)
                elif type(effect) is Emit:
                    _settle()
                    return effect
                elif type(effect) is Sleep:
                    time.sleep(effect.seconds)
                elif type(effect) is Merge:
                    _merge(effect)
                elif type(effect) is Compute:
                    effect.result = effect.function()
            except Exception as failure:
                error = failure
    except StopIteration as stop:
        return stop.value
    except BaseException:
        op.close()
        raise
    finally:
        for exchange in ahead:
            _abandon(exchange)


def rows_of(op: Op[Any]) -> Generator[Any, None, None]:
    with closing(op):
        paging = False
        while type(emitted := advance(op, paging)) is Emit:
            paging = True
            yield from emitted.rows
            del emitted  # so that the rows are freed while the server fetches the next page


class _Merger:
    """The threads that have yielded a `Merge` with one key."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.runner = 0  # the thread that is running a batch
        self.waiting: list[_Member] = []


class _Member:
    def __init__(self, item: Any) -> None:
        self.item = item
        self.done = False
        self.error: Exception | None = None


_mergers: "weakref.WeakValueDictionary[Hashable, _Merger]" = weakref.WeakValueDictionary()


def _merge(effect: Merge) -> None:
    merger, member = _mergers.setdefault(effect.key, _Merger()), _Member(effect.item)
    if merger.runner == threading.get_ident():  # from a hook that the running batch has called
        advance(effect.apply([effect.item]))
        return
    if batch := _await_turn(merger, member):
        error: Exception | None = UnreachableError(f"The thread that sent this write was interrupted.{failures.UNSURE}")
        try:
            advance(effect.apply([each.item for each in batch]))
            error = None
        except Exception as failure:
            error = failure
        finally:
            with merger.changed:
                for each in batch:
                    each.done, each.error = True, error
                merger.runner = 0
                merger.changed.notify_all()
    if member.error:
        raise member.error


def _await_turn(merger: _Merger, member: _Member) -> list[_Member]:
    """The batch that this thread is to run, or none if another thread has run its item."""
    if merger.runner:
        _settle()
    with merger.changed:
        merger.waiting.append(member)
        try:
            while merger.runner and not member.done:
                merger.changed.wait()
        except BaseException:
            merger.waiting = [other for other in merger.waiting if other is not member]
            raise
        if member.done:
            return []
        batch, merger.waiting, merger.runner = merger.waiting, [], threading.get_ident()
        return batch


def _forget_parents_work() -> None:
    _mergers.clear()
    _thread.ahead = []


after_fork(_forget_parents_work)
