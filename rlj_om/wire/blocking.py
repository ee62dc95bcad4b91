"""Runs an operation in the calling thread.

An operation holds a connection only while it has replies to come, and none while a stream's consumer has control.
"""

import threading
import time
from collections.abc import Generator, Hashable
from contextlib import closing
from contextvars import copy_context
from typing import Any

from rlj_om.errors import ServerError, UnreachableError
from rlj_om.wire import collector, failures
from rlj_om.wire.effects import (
    LARGE_MESSAGE_BYTES,
    Acquire,
    Compute,
    Emit,
    Exchange,
    Merge,
    Op,
    Sleep,
    connection_in_use,
    unanswered,
)
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.forks import after_fork
from rlj_om.wire.pool import SyncConnection


class _Thread(threading.local):
    def __init__(self) -> None:
        self.ahead: list[Exchange] = []  # sent without waiting, by an operation or by the one that called its caller
        self.is_merging = False


_thread = _Thread()


def _settle() -> None:
    """Reads the replies that this thread has to come. Else, waiting for a line, it could be waiting for itself."""
    for exchange in _thread.ahead:
        if exchange.line:
            exchange.line.receive(exchange)


def _send(exchange: Exchange, ahead: list[Exchange]) -> SyncConnection:
    endpoint: Endpoint = exchange.endpoint
    packed = exchange.packed()
    line: SyncConnection | None = connection_in_use(endpoint, ahead) if ahead else None
    if line is None:
        try:
            line = endpoint.pool.idle.pop()
        except IndexError:
            line = endpoint.pool.wait(failures.MAX_WAIT_SECONDS, _settle)
    if line is None:
        raise ServerError(
            f"All {endpoint.pool.limit} connections to Redis at {endpoint} stayed in use for "
            f"{failures.MAX_WAIT_SECONDS:.0f} seconds. Raise the client's max_connections."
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
                    if paging or effect.size > LARGE_MESSAGE_BYTES:
                        paging = collector.is_paging(effect, paging)
                elif type(effect) is Emit:
                    _settle()
                    return effect
                elif type(effect) is Sleep:
                    time.sleep(effect.seconds)
                elif type(effect) is Merge:
                    _merge(effect)
                elif type(effect) is Acquire:
                    _settle()
                    effect.acquired = effect.lock.acquire_blocking(effect.patience)
                    effect.would_block_holder = not effect.acquired and effect.lock.is_held_by_this_thread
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


class _Member:
    """A thread whose `Merge` waits for the run before it to end."""

    def __init__(self, effect: Merge) -> None:
        self.effect = effect
        self.context = copy_context()
        self.error: Exception | None = None
        self.pending = threading.Lock()  # held until the member's item has been run
        self.pending.acquire()


_merge_lock = threading.Lock()
_waiting: dict[Hashable, list[_Member]] = {}  # for each key that is being run, those who share the next run


def _merge(effect: Merge) -> None:
    if not effect.across_threads or _thread.is_merging:  # a validator of the running merge must not wait for that
        advance(effect.apply([effect.item]))
        return
    with _merge_lock:
        member = _Member(effect) if effect.key in _waiting else None
        if member:
            _waiting[effect.key].append(member)
        else:
            _waiting[effect.key] = []
    if member:
        _wait_for_run(member)
        return
    try:
        _thread.is_merging = True
        advance(effect.apply([effect.item]))
    finally:
        _thread.is_merging = False
        _hand_over(effect.key)


def _wait_for_run(member: _Member) -> None:
    try:
        _settle()
        member.pending.acquire()
    except BaseException:
        with _merge_lock:
            if member in (members := _waiting.get(member.effect.key, [])):
                members.remove(member)
        raise
    if member.error:
        raise member.error


def _next_batch(key: Hashable) -> list[_Member]:
    """Take the members that are waiting. If there are none, the next caller runs at once."""
    with _merge_lock:
        batch = _waiting.pop(key, [])
        if batch:
            _waiting[key] = []
        return batch


def _hand_over(key: Hashable) -> None:
    """Have a thread of its own serve those who came meanwhile, so that no caller's timeout or interrupt fails them."""
    if batch := _next_batch(key):
        try:
            threading.Thread(target=_run_merged, args=(key, batch), name="rlj-om merged writes", daemon=True).start()
        except RuntimeError:  # no more threads can be started
            _run_merged(key, batch)


def _run_merged(key: Hashable, batch: list[_Member]) -> None:
    _thread.is_merging = True
    try:
        while batch:
            error = None
            try:
                batch[0].context.run(advance, batch[0].effect.apply([member.effect.item for member in batch]))
            except Exception as failure:
                error = failure
            except BaseException:
                error = UnreachableError(f"The thread that sent this write was interrupted.{failures.OUTCOME_UNKNOWN}")
            for member in batch:
                member.error = error
                member.pending.release()
            batch = _next_batch(key)
    finally:
        _thread.is_merging = False


def _forget_parents_work() -> None:
    global _merge_lock
    _merge_lock = threading.Lock()
    _waiting.clear()
    _thread.ahead = []


after_fork(_forget_parents_work)
