"""Runs an operation in the calling thread.

An operation holds a connection only while it has replies to come, and none while a stream's consumer has control.

An operation is a generator that yields the effects which it wants carried out. An `Exchange` sends a command, and reads
its reply if `wait` is set. `Emit` hands rows to a stream's consumer. A `Merge` is a write that callers with the same
key may share: its `apply` takes all their items and returns one operation. `Acquire` takes a lock, and `Compute` calls
a slow function.
"""

import threading
import time
from collections.abc import Generator, Hashable
from contextlib import closing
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
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.wire.pool import SyncConnection


class _ThreadState(threading.local):
    """The state that the blocking driver keeps for each thread."""

    def __init__(self) -> None:
        # Commands that were sent without waiting, by this operation or by an outer one whose hook has called it.
        self.sent_ahead: list[Exchange] = []
        self.is_merging = False  # the thread is running a write that other threads may be waiting for


_thread = _ThreadState()


def _read_owed_replies() -> None:
    """Read all replies that this thread is still owed, which frees the connections that it holds.

    A thread does this before it waits for anything, since it could otherwise be waiting for itself.
    """
    for exchange in _thread.sent_ahead:
        if exchange.connection:
            exchange.connection.receive(exchange)


def _send(exchange: Exchange, sent_ahead: list[Exchange]) -> SyncConnection:
    """Send a command behind the operation's unanswered ones, or else on a connection from the pool."""
    endpoint: Endpoint = exchange.endpoint
    packed = exchange.packed()
    connection: SyncConnection | None = connection_in_use(endpoint, sent_ahead) if sent_ahead else None
    if connection is None:
        try:
            connection = endpoint.pool.idle.pop()
        except IndexError:
            connection = endpoint.pool.wait(failures.MAX_WAIT_SECONDS, before_waiting=_read_owed_replies)
    if connection is None:
        raise ServerError(
            f"All {endpoint.pool.limit} connections to Redis at {endpoint} stayed in use for "
            f"{failures.MAX_WAIT_SECONDS:.0f} seconds. Raise the client's max_connections."
        )
    connection.send(exchange, packed)
    return connection


def _perform(exchange: Exchange, sent_ahead: list[Exchange]) -> None:
    """Send an exchange's command unless it has been sent, and read the reply if the exchange waits for it."""
    if not exchange.wait:  # before it is sent, so that no interrupt can lose its connection
        sent_ahead[:] = [*unanswered(sent_ahead), exchange]
        _thread.sent_ahead = [*unanswered(_thread.sent_ahead), exchange]
    try:
        connection = exchange.connection or _send(exchange, sent_ahead)
        if exchange.wait:
            connection.receive(exchange)
    except BaseException:  # such as KeyboardInterrupt: half a command or half a reply may be on the connection
        _abandon(exchange)
        raise


def _abandon(exchange: Exchange) -> None:
    """Give up on an exchange, and close its connection if the reply has not been read."""
    if exchange.connection and not exchange.done:
        exchange.connection.fail()
    exchange.done = True


def advance(op: Op[Any], paging: bool = False, is_merged: bool = False) -> Any:
    """Run an operation until it ends or emits rows, and return its result or the `Emit`.

    `paging` says that the operation is in the middle of a large read, and `is_merged` that it is a `Merge`'s run.
    """
    sent_ahead: list[Exchange] = []
    error = None
    try:
        while True:
            if error:
                effect = op.throw(error)
            elif paging:
                effect = collector.resume_paging(op)
            else:
                effect = next(op)
            error = None
            try:
                if type(effect) is Exchange:
                    _perform(effect, sent_ahead)
                    if paging or effect.size > LARGE_MESSAGE_BYTES:
                        paging = collector.is_paging(effect, paging)
                elif type(effect) is Emit:
                    _read_owed_replies()
                    return effect
                elif type(effect) is Sleep:
                    time.sleep(effect.seconds)
                elif type(effect) is Merge:
                    _merge(effect, is_called_back=_thread.is_merging and not is_merged)
                elif type(effect) is Acquire:
                    _read_owed_replies()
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
        for exchange in sent_ahead:
            _abandon(exchange)


def pages_of(op: Op[Any]) -> Generator[Any, None, None]:
    """Yield each batch of rows that a streaming operation emits."""
    with closing(op):
        paging = False
        while type(emitted := advance(op, paging)) is Emit:
            paging = True
            yield emitted.rows
            del emitted  # so that the rows are freed while the server fetches the next page


class _WaitingMerge:
    """A thread whose `Merge` waits for the run before it to end."""

    def __init__(self, effect: Merge) -> None:
        self.effect = effect
        self.context = context_of_call()
        self.error: Exception | None = None
        self.pending = threading.Lock()  # held until the member's item has been run
        self.pending.acquire()


_merge_lock = threading.Lock()
_waiting: dict[Hashable, list[_WaitingMerge]] = {}  # for each key that is being run, those who share the next run


def _merge(effect: Merge, is_called_back: bool) -> None:
    """Run a `Merge` at once, or wait to share the next run if one with the same key is under way.

    One that `is_called_back`, as by a validator of a running merge, never waits, since it could be waiting for that.
    """
    if not effect.across_threads or is_called_back:
        advance(effect.apply([effect.item]))
        return
    with _merge_lock:
        member = _WaitingMerge(effect) if effect.key in _waiting else None
        if member:
            _waiting[effect.key].append(member)
        else:
            _waiting[effect.key] = []
    if member:
        _wait_for_run(member)
        return
    was_merging = _thread.is_merging
    try:
        _thread.is_merging = True
        advance(effect.apply([effect.item]), is_merged=True)
    finally:
        _thread.is_merging = was_merging
        _hand_over(effect.key)


def _wait_for_run(member: _WaitingMerge) -> None:
    """Block until another thread has run this member's item, and raise the error of that run, if any."""
    try:
        _read_owed_replies()
        member.pending.acquire()
    except BaseException:
        with _merge_lock:
            if member in (members := _waiting.get(member.effect.key, [])):
                members.remove(member)
        raise
    if member.error:
        raise member.error


def _next_batch(key: Hashable) -> list[_WaitingMerge]:
    """Take the members that are waiting. If there are none, the next caller runs at once."""
    with _merge_lock:
        batch = _waiting.pop(key, [])
        if batch:
            _waiting[key] = []
        return batch


def _hand_over(key: Hashable) -> None:
    """Start a thread to run the merges that queued meanwhile, so that no caller's interrupt can fail them."""
    if batch := _next_batch(key):
        try:
            threading.Thread(target=_run_merged, args=(key, batch), name="rlj-om merged writes", daemon=True).start()
        except RuntimeError:  # no more threads can be started
            _run_merged(key, batch)


def _run_merged(key: Hashable, batch: list[_WaitingMerge]) -> None:
    """Run a batch of merged writes and wake their threads, and go on until none waits under the key."""
    was_merging, _thread.is_merging = _thread.is_merging, True
    try:
        while batch:
            error = None
            try:
                op = batch[0].effect.apply([member.effect.item for member in batch])
                batch[0].context.run(advance, op, is_merged=True)
            except Exception as failure:
                error = failure
            except BaseException:
                error = UnreachableError(f"The thread that sent this write was interrupted.{failures.OUTCOME_UNKNOWN}")
            for member in batch:
                member.error = error
                member.pending.release()
            batch = _next_batch(key)
    finally:
        _thread.is_merging = was_merging


def _forget_parents_work() -> None:
    """Drop, in a forked child, the merges and unanswered commands of the parent's threads."""
    global _merge_lock
    _merge_lock = threading.Lock()
    _waiting.clear()
    _thread.sent_ahead = []


after_fork(_forget_parents_work)
