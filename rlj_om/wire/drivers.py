"""Run an operation, blocking or awaiting.

An operation holds at most one connection to each endpoint, on which its commands are pipelined,
and none while a stream's consumer has control.
"""

import asyncio
import gc
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any, TypeVar

import hiredis
import redis
import redis.asyncio

from rlj_om.wire.effects import Abandoned, Effect, Emit, Exchange, Op, Sleep
from rlj_om.wire.endpoint import Endpoint

T = TypeVar("T")
MOST_AT_ONCE = 100  # operations with connections, in one event loop


def _resume(op: Op[Any], error: BaseException | None) -> Effect:
    # The cyclic collector is over half the cost of building models, and they hold no garbage.
    # Only the thread that paused it restarts it, and it is never paused while waiting.
    pause = gc.isenabled()
    try:
        if pause:
            gc.disable()
        return op.throw(error) if error else next(op)
    finally:
        if pause:
            gc.enable()


class _Lines:
    """An operation's connections, each with the exchanges whose replies are still to come."""

    def __init__(self) -> None:
        self.open: dict[Endpoint, tuple[Any, deque[Exchange]]] = {}

    def _idle(self, endpoint: Endpoint) -> list[Any]:
        return endpoint.idle

    def _take(self, exchange: Exchange, library: Any) -> Any:
        endpoint = exchange.endpoint
        if endpoint not in self.open:
            try:
                connection = self._idle(endpoint).pop()
            except IndexError:
                connection = endpoint.connection(library)
            self.open[endpoint] = (connection, deque())
        connection, pending = self.open[endpoint]
        pending.append(exchange)
        return connection

    def _answer(self, endpoint: Endpoint, reply: Any, error: Exception | None) -> None:
        connection, pending = self.open[endpoint]
        exchange = pending.popleft()
        exchange.reply, exchange.error, exchange.done = reply, error, True
        if not pending:
            del self.open[endpoint]
            self._idle(endpoint).append(connection)

    def _fail(self, endpoint: Endpoint, error: BaseException) -> list[Any]:
        """Gives up a line. Returns the connections to close: the idle ones are likely dead too."""
        connection, pending = self.open.pop(endpoint)
        cause = error if isinstance(error, Exception) else redis.ConnectionError("interrupted")
        for exchange in pending:
            exchange.error, exchange.done = cause, True
        doomed = [connection]
        while cause is error:
            try:
                doomed.append(self._idle(endpoint).pop())
            except IndexError:
                break
        return doomed

    def _unanswered(self) -> list[Exchange]:
        return [pending[-1] for _, pending in self.open.values()]


class _Blocking(_Lines):
    def perform(self, exchange: Exchange, wait: bool) -> None:
        endpoint = exchange.endpoint
        try:
            if not (exchange.sent or exchange.done):
                packed = hiredis.pack_command(exchange.args)
                connection = self._take(exchange, redis)
                if not connection.is_connected:
                    connection.connect()
                exchange.sent = True
                connection.send_packed_command([packed], False)
            while wait and not exchange.done:
                try:
                    self._answer(endpoint, self.open[endpoint][0].read_response(), None)
                except redis.ResponseError as error:
                    self._answer(endpoint, None, error)
        except BaseException as error:
            self.drop(endpoint, error)
            if not isinstance(error, redis.RedisError):
                raise

    def drop(self, endpoint: Endpoint, error: BaseException) -> None:
        for connection in self._fail(endpoint, error) if endpoint in self.open else ():
            connection.disconnect()

    def advance(self, op: Op[Any], error: BaseException | None = None) -> list[Any]:
        """Runs to the next rows that the operation emits. StopIteration carries its result."""
        try:
            while True:
                effect = _resume(op, error)
                error = None
                try:
                    if isinstance(effect, Exchange):
                        self.perform(effect, effect.wait)
                    elif isinstance(effect, Sleep):
                        time.sleep(effect.seconds)
                    else:
                        for exchange in self._unanswered():
                            self.perform(exchange, True)
                        return effect.rows
                except BaseException as interruption:
                    error = interruption
        finally:
            for endpoint in list(self.open):
                self.drop(endpoint, Abandoned())


def run(op: Op[T]) -> T:
    try:
        _Blocking().advance(op)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("only a stream may emit rows")


def iterate(op: Op[Any]) -> Generator[Any, None, None]:
    lines = _Blocking()
    try:
        while True:
            yield from lines.advance(op)
    except StopIteration:
        return
    finally:
        if op.gi_suspended:  # type: ignore[attr-defined]
            with suppress(Abandoned):
                lines.advance(op, Abandoned())


class _Loop:
    """An event loop's connections. They cannot be used from another loop, so they end with this one."""

    known: dict[asyncio.AbstractEventLoop, "_Loop"] = {}

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.idle: dict[Endpoint, list[Any]] = defaultdict(list)
        self.turns = asyncio.Semaphore(MOST_AT_ONCE)
        self.closer = self._close_at_shutdown(loop)

    @classmethod
    async def start(cls, loop: asyncio.AbstractEventLoop) -> "_Loop":
        for closed in [other for other in list(cls.known) if other.is_closed()]:
            cls.known.pop(closed, None)
        state = cls.known[loop] = cls(loop)
        await anext(state.closer)
        return state

    async def _close_at_shutdown(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        # asyncio.run() closes unfinished async generators; a loop has no other shutdown hook.
        try:
            yield
        finally:
            self.known.pop(loop, None)
            for connection in [connection for idle in self.idle.values() for connection in idle]:
                await connection.disconnect(nowait=True)


class _Finished(Exception):
    """Carries a result out of a coroutine, which StopIteration cannot."""


class _Awaiting(_Lines):
    state: _Loop

    def _idle(self, endpoint: Endpoint) -> list[Any]:
        return self.state.idle[endpoint]

    async def perform(self, exchange: Exchange, wait: bool) -> None:
        endpoint = exchange.endpoint
        reading = False
        try:
            if not (exchange.sent or exchange.done):
                packed = hiredis.pack_command(exchange.args)
                connection = self._take(exchange, redis.asyncio)
                if not connection.is_connected:
                    await connection.connect()
                exchange.sent = True
                await connection.send_packed_command([packed], False)
            reading = True
            while wait and not exchange.done:
                try:
                    reply = await self.open[endpoint][0].read_response(disconnect_on_error=False)
                    self._answer(endpoint, reply, None)
                except redis.ResponseError as error:
                    self._answer(endpoint, None, error)
        except BaseException as error:
            # A cancelled read can be resumed, which lets the operation learn of cursors to close.
            if not (reading and isinstance(error, asyncio.CancelledError)):
                await self.drop(endpoint, error)
            if not isinstance(error, redis.RedisError):
                raise

    async def drop(self, endpoint: Endpoint, error: BaseException) -> None:
        for connection in self._fail(endpoint, error) if endpoint in self.open else ():
            await connection.disconnect(nowait=True)

    async def advance(self, op: Op[Any], error: BaseException | None = None) -> list[Any]:
        loop = asyncio.get_running_loop()
        self.state = _Loop.known.get(loop) or await _Loop.start(loop)
        await self.state.turns.acquire()
        try:
            while True:
                try:
                    effect = _resume(op, error)
                except StopIteration as stop:
                    raise _Finished(stop.value) from None
                error = None
                try:
                    if isinstance(effect, Emit):
                        for exchange in self._unanswered():
                            await self.perform(exchange, True)
                        return effect.rows
                    if isinstance(effect, Sleep):
                        await asyncio.sleep(effect.seconds)
                    else:
                        await self.perform(effect, effect.wait)
                except GeneratorExit:  # the coroutine is being destroyed, and can await no more
                    raise
                except BaseException as interruption:
                    error = interruption
        finally:
            self.state.turns.release()
            for endpoint in list(self.open):
                await self.drop(endpoint, Abandoned())


async def arun(op: Op[T]) -> T:
    try:
        await _Awaiting().advance(op)
    except _Finished as finished:
        result: T = finished.args[0]
        return result
    raise AssertionError("only a stream may emit rows")


async def aiterate(op: Op[Any]) -> AsyncGenerator[Any, None]:
    lines = _Awaiting()
    try:
        while True:
            for row in await lines.advance(op):
                yield row
    except _Finished:
        return
    finally:
        if op.gi_suspended:  # type: ignore[attr-defined]
            with suppress(Abandoned):
                await lines.advance(op, Abandoned())
