"""Runs an operation in an asyncio task. A cancellation closes the operation, and passes through untouched."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing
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
    unanswered,
)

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
            lane = BRIEF if exchange.brief else QUERIES
        connection = connections.connection_to(endpoint, lane)
    connection.send(exchange, packed)


async def advance(op: Op[Any], paging: bool = False) -> Any:
    """Run an operation until it ends or emits rows, and return its result or the `Emit`.

    `paging` says that the operation is in the middle of a large read.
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


async def rows_of(op: Op[Any]) -> AsyncGenerator[Any, None]:
    """Yield each row that a streaming operation emits."""
    with closing(op):
        paging = False
        while type(emitted := await advance(op, paging)) is Emit:
            paging = True
            for row in emitted.rows:
                yield row
            del emitted  # so that the rows are freed while the server fetches the next page


async def _merge(connections: LoopConnections, effect: Merge) -> None:
    """Run a `Merge` at once, or wait to share the next run if one with the same key is under way."""
    if effect.key in connections.merges:
        connections.merges[effect.key].append((effect, waiter := connections.loop.create_future()))
        await waiter
        return
    connections.merges[effect.key] = []
    try:
        await advance(effect.apply([effect.item]))
    finally:
        if connections.merges[effect.key]:  # in a task of their own, so that none of them depends on another's caller
            connections.tasks.add(task := connections.loop.create_task(_run_merged(connections, effect.key)))
            task.add_done_callback(connections.tasks.discard)
        else:
            del connections.merges[effect.key]


async def _run_merged(connections: LoopConnections, key: Any) -> None:
    """Run the merged writes that wait under a key, batch after batch, and wake their callers."""
    batch = []
    try:
        while True:
            batch = [(effect, waiter) for effect, waiter in connections.merges[key] if not waiter.done()]
            if not batch:
                return
            connections.merges[key] = []
            first_effect, error = batch[0][0], None
            try:
                await advance(first_effect.apply([effect.item for effect, _ in batch]))
            except Exception as failure:
                error = failure
            for _, waiter in batch:
                if waiter.done():  # its caller was cancelled
                    continue
                if error:
                    waiter.set_exception(error)
                else:
                    waiter.set_result(None)
    finally:
        for _, waiter in (*batch, *connections.merges.pop(key)):  # any are left only if the loop is shutting down
            waiter.cancel()
