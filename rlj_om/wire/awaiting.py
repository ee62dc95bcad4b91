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

_TURN = 0.005  # seconds that an operation may hold the loop before it gives way


def _send(links: LoopConnections, exchange: Exchange, ahead: list[Exchange], paging: bool) -> None:
    endpoint, long = exchange.endpoint, exchange.args[-1].__class__ is PackedArguments
    packed = exchange.pieces() if long else exchange.packed()
    if not (link := connection_in_use(endpoint, ahead) if ahead else None):
        bulky = paging or long or len(packed) > LARGE_MESSAGE_BYTES
        link = links.to(endpoint, BULK if bulky else BRIEF if exchange.brief else QUERIES)
    link.send(exchange, packed)


async def advance(op: Op[Any], paging: bool = False) -> Any:
    """Runs an operation to its result, or to the next `Emit`."""
    loop = asyncio.get_running_loop()
    links = LoopConnections.known.get(loop) or await LoopConnections.start(loop)
    ahead: list[Exchange] = []  # sent without waiting
    effect, error, resumed = None, None, monotonic()
    try:
        while True:
            effect = op.throw(error) if error else collector.resume_paging(op) if paging else next(op)
            error = None
            try:
                if type(effect) is Exchange:
                    if not effect.line:
                        _send(links, effect, ahead, paging)
                    if not effect.wait:
                        ahead = [*unanswered(ahead), effect]
                    elif not effect.done:
                        effect.waiter = loop.create_future()
                        await effect.waiter
                        resumed = monotonic()
                    if effect.error and not isinstance(effect.error, redis.RedisError):  # from the user's own login
                        raise effect.error
                    if paging or effect.size > LARGE_MESSAGE_BYTES:
                        paging = collector.is_paging(effect, paging)
                elif type(effect) is Emit:
                    ahead = []  # their replies are taken in while the consumer has control
                    await asyncio.sleep(0)
                    return effect
                elif type(effect) is Sleep:
                    await asyncio.sleep(effect.seconds)
                elif type(effect) is Merge:
                    await _merge(links, effect)
                elif type(effect) is Acquire:
                    effect.acquired = await effect.lock.acquire_awaiting(effect.patience)
                elif type(effect) is Compute:
                    effect.result = await asyncio.to_thread(effect.function)
                if monotonic() - resumed > _TURN:
                    await asyncio.sleep(0)
                    resumed = monotonic()
            except Exception as failure:
                error = failure
    except StopIteration as stop:
        return stop.value
    except BaseException:
        for exchange in (*ahead, effect):
            if type(exchange) is Exchange:
                exchange.done = True  # if it is still queued, it is not sent
        op.close()
        raise
    finally:
        if links.ending:
            links.close_unwanted()


async def rows_of(op: Op[Any]) -> AsyncGenerator[Any, None]:
    with closing(op):
        paging = False
        while type(emitted := await advance(op, paging)) is Emit:
            paging = True
            for row in emitted.rows:
                yield row
            del emitted  # so that the rows are freed while the server fetches the next page


async def _merge(links: LoopConnections, effect: Merge) -> None:
    if effect.key in links.merges:
        links.merges[effect.key].append((effect, waiter := links.loop.create_future()))
        await waiter
        return
    links.merges[effect.key] = []
    try:
        await advance(effect.apply([effect.item]))
    finally:
        if links.merges[effect.key]:  # in a task of their own, so that none of them depends on another's caller
            links.tasks.add(task := links.loop.create_task(_run_merged(links, effect.key)))
            task.add_done_callback(links.tasks.discard)
        else:
            del links.merges[effect.key]


async def _run_merged(links: LoopConnections, key: Any) -> None:
    batch = []
    try:
        while batch := [(effect, waiter) for effect, waiter in links.merges[key] if not waiter.done()]:
            links.merges[key], error = [], None
            try:
                await advance(batch[0][0].apply([effect.item for effect, _ in batch]))
            except Exception as failure:
                error = failure
            for waiter in [waiter for _, waiter in batch if not waiter.done()]:
                waiter.set_exception(error) if error else waiter.set_result(None)
    finally:
        for _, waiter in (*batch, *links.merges.pop(key)):  # the loop is shutting down
            waiter.cancel()
