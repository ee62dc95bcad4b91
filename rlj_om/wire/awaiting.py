"""Runs an operation in an asyncio task. A cancellation closes the operation, and passes through untouched.

An operation is a generator that yields the effects which it wants carried out. An `Exchange` sends a command, and reads
its reply if `wait` is set. `Emit` hands rows to a stream's consumer. A `Merge` is a write that callers with the same
key may share: its `apply` takes all their items and returns one operation. `Acquire` takes a lock, and `Compute` calls
a slow function.
"""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import closing, suppress
from time import monotonic
from typing import Any

import redis

from rlj_om.wire import collector
from rlj_om.wire.async_connections import BRIEF, BULK, QUERIES, LoopConnections
from rlj_om.wire.effects import (
    LARGE_MESSAGE_BYTES,
    Acquire,
    Compute,
    Emit,
    Exchange,
    Merge,
    Op,
    PackedArguments,
    Sleep,
    connection_in_use,
    resumed_through,
    unanswered,
)
from rlj_om.wire.generator_blocks import context_of_call

Batch = list[tuple[Merge, "asyncio.Future[None]"]]  # the merges that share a run, each with its caller's future

_LONGEST_LOOP_HOLD = 0.005  # seconds that an operation may hold the loop before it gives way


def _send(connections: LoopConnections, exchange: Exchange, sent_ahead: list[Exchange], paging: bool) -> None:
    """Queue a command behind the operation's unanswered ones, or else on the connection that suits its size."""
    endpoint = exchange.endpoint
    is_in_pieces = exchange.args[-1].__class__ is PackedArguments
    packed = exchange.pieces() if is_in_pieces else exchange.packed()
    connection = connection_in_use(endpoint, sent_ahead) if sent_ahead else None
    if connection is None:
        if paging or is_in_pieces or len(packed) > LARGE_MESSAGE_BYTES:
            lane = BULK
        else:
            lane = BRIEF if exchange.is_brief else QUERIES
        connection = connections.connection_to(endpoint, lane)
    connection.send(exchange, packed)


async def advance(op: Op[Any], paging: bool = False) -> Any:
    """Run an operation until it ends or emits rows, and return its result or the `Emit`.

    `paging` says that the operation is in the middle of a large read. It then uses the connection for bulk jobs, and
    runs with garbage collection put off. An error in carrying out an effect is thrown into the operation.
    """
    loop = asyncio.get_running_loop()
    connections = LoopConnections.known.get(loop) or await LoopConnections.start(loop)
    sent_ahead: list[Exchange] = []  # sent without waiting
    effect, error, resumed = None, None, monotonic()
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
                    if not effect.connection:
                        _send(connections, effect, sent_ahead, paging)
                    if not effect.wait:
                        sent_ahead = [*unanswered(sent_ahead), effect]
                    elif not effect.done:
                        effect.waiter = loop.create_future()
                        await effect.waiter
                        resumed = monotonic()
                    if effect.error and not isinstance(effect.error, redis.RedisError):  # from the user's own login
                        raise effect.error
                    if paging or effect.size > LARGE_MESSAGE_BYTES:
                        paging = collector.is_paging(effect, paging)
                elif type(effect) is Emit:
                    sent_ahead = []  # their replies are taken in while the consumer has control
                    await asyncio.sleep(0)
                    return effect
                elif type(effect) is Sleep:
                    await asyncio.sleep(effect.seconds)
                elif type(effect) is Merge:
                    await _merge(connections, effect)
                    resumed = monotonic()
                elif type(effect) is Acquire:
                    effect.acquired = await effect.lock.acquire_awaiting(effect.patience)
                elif type(effect) is Compute:
                    effect.result = await asyncio.to_thread(effect.function)
                if monotonic() - resumed > _LONGEST_LOOP_HOLD:
                    await asyncio.sleep(0)
                    resumed = monotonic()
            except Exception as failure:
                error = failure
    except StopIteration as stop:
        return stop.value
    except BaseException:
        for exchange in (*sent_ahead, effect):
            if type(exchange) is Exchange:
                exchange.done = True  # if it is still queued, it is not sent
        op.close()
        raise
    finally:
        if connections.ending:
            connections.close_unwanted()


async def pages_of(op: Op[Any]) -> AsyncGenerator[Any, None]:
    """Yield each batch of rows that a streaming operation emits."""
    with closing(op):
        paging = False
        while type(emitted := await advance(op, paging)) is Emit:
            paging = True
            yield emitted.rows
            del emitted  # so that the rows are freed while the server fetches the next page


async def _merge(connections: LoopConnections, effect: Merge) -> None:
    """Run a `Merge` at once, or wait to share the next run if one with the same key is under way."""
    waiting = connections.merges.get(effect.key)
    if waiting is not None:
        waiting.append((effect, waiter := connections.loop.create_future()))
        if len(waiting) == effect.full_batch_size:  # a full batch does not wait for the run that is under way
            _begin_now(connections, _take_batch(connections, effect.key))
        await waiter
        return
    connections.merges[effect.key] = []
    try:
        await advance(effect.apply([effect.item]))
    finally:
        if connections.merges[effect.key]:
            _start_task(connections, _run_merged(connections, effect.key))
        else:
            del connections.merges[effect.key]


def _start_task(connections: LoopConnections, work: Coroutine[Any, Any, None]) -> None:
    """Run shared work in a task of its own, so that none of its callers depends on another."""
    connections.tasks.add(task := connections.loop.create_task(work, context=context_of_call()))
    task.add_done_callback(connections.tasks.discard)


def _take_batch(connections: LoopConnections, key: Any) -> Batch:
    """Take the merges that wait under a key, without those whose callers were cancelled."""
    waiting, connections.merges[key] = connections.merges[key], []
    return [(effect, waiter) for effect, waiter in waiting if not waiter.done()]


def _operation_of(batch: Batch) -> Op[None]:
    """Return the one operation for all of a batch's items. The merges share a key, so any one's `apply` will do."""
    effects = [effect for effect, _ in batch]
    return effects[0].apply([effect.item for effect in effects])


def _begin_now(connections: LoopConnections, batch: Batch) -> None:
    """Send a batch's first command in this turn of the loop, so that the server works while more tasks arrive."""
    op = _operation_of(batch)
    try:
        unhandled = [next(op)]
    except Exception as ending:
        _wake(batch, None if isinstance(ending, StopIteration) else ending)
        return
    if type(first := unhandled[0]) is Exchange:
        with suppress(Exception):  # `advance` then tries again, and tells the operation
            _send(connections, first, [], paging=False)
            first.connection.flush()
    # The operation has already yielded its first effect, so the driver is handed that one before it is resumed.
    rest = resumed_through(op, lambda resume, argument: unhandled.pop() if unhandled else resume(argument))
    _start_task(connections, _run_batch(batch, rest))


async def _run_batch(batch: Batch, op: Op[None]) -> None:
    """Run the operation that a batch of callers share, and wake them."""
    try:
        await advance(op)
    except Exception as failure:
        _wake(batch, failure)
    except BaseException:  # the loop is shutting down
        for _, waiter in batch:
            waiter.cancel()
        raise
    else:
        _wake(batch, None)


def _wake(batch: Batch, error: Exception | None) -> None:
    """Let a batch's callers go on, or raise the shared run's error in each."""
    for _, waiter in batch:
        if waiter.done():  # its caller was cancelled
            continue
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)


async def _run_merged(connections: LoopConnections, key: Any) -> None:
    """Run the merged writes that wait under a key, batch after batch."""
    try:
        while batch := _take_batch(connections, key):
            await _run_batch(batch, _operation_of(batch))
    finally:
        for _, waiter in connections.merges.pop(key):  # any are left only if the loop is shutting down
            waiter.cancel()
