"""Runs an operation in an asyncio task."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, TypeVar

import hiredis
import redis
import redis.asyncio

from rlj_om.wire.effects import Abandoned, Effect, Exchange, Op, Sleep
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.lines import Lines, begin_stream, drain, end_stream, resume

T = TypeVar("T")
MOST_AT_ONCE = 100  # operations with connections, in one event loop
_GRACE = 0.5  # seconds that a cancelled operation has to clean up
_LATE_TIMEOUTS = 5


async def _close(connections: list[Any]) -> None:
    for connection in drain(connections):
        await connection.disconnect(nowait=True)


class _Loop:
    """An event loop's connections. They cannot be used from another loop, so they end with this one."""

    known: dict[asyncio.AbstractEventLoop, "_Loop"] = {}

    def __init__(self) -> None:
        self.idle: dict[weakref.ref[Endpoint], list[Any]] = {}
        self.turns = asyncio.Semaphore(MOST_AT_ONCE)
        self.ending = False
        self._closer = self._close_at_shutdown()

    @classmethod
    async def start(cls, loop: asyncio.AbstractEventLoop) -> "_Loop":
        for closed in [other for other in list(cls.known) if other.is_closed()]:
            cls.known.pop(closed, None)
        state = cls.known[loop] = cls()
        await anext(state._closer)
        return state

    async def close_unwanted(self) -> None:
        """Closes the idle connections to endpoints that are gone, and at shutdown all."""
        for endpoint in list(self.idle):
            if self.ending or endpoint() is None:
                await _close(self.idle.pop(endpoint, []))

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        # asyncio.run() closes unfinished async generators; a loop has no other shutdown hook.
        try:
            yield
        finally:
            self.ending = True
            await self.close_unwanted()


async def _read(connection: Any) -> Any:
    """The next reply, which may be an error."""
    clock, excuses = asyncio.get_running_loop().time, _LATE_TIMEOUTS
    while True:
        started = clock()
        try:
            return await connection.read_response(disconnect_on_error=False)
        except redis.ResponseError as refusal:
            return refusal
        except redis.TimeoutError:
            # A timeout that comes late means that the loop was held up, and the reply may be waiting.
            excuses -= 1
            if excuses < 0 or clock() - started < (connection.socket_timeout or 0) + 0.02:
                raise


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


class _Finished(Exception):
    """Carries a result out of a coroutine, which StopIteration cannot."""


class _Driver(Lines):
    _loop: _Loop

    def _idle(self, endpoint: Endpoint) -> list[Any]:
        return self._loop.idle.setdefault(endpoint.ref, [])

    async def _perform(self, exchange: Exchange, wait: bool) -> None:
        """A failure of the server or the connection goes into the exchange. Any other is raised."""
        endpoint = exchange.endpoint
        reading, cancellations = False, _cancellations()
        try:
            if not (exchange.sent or exchange.done):
                packed = hiredis.pack_command(exchange.args)
                connection = self._take(exchange, redis.asyncio)
                if not connection.is_connected:
                    await self._loop.close_unwanted()
                    await connection.connect()
                exchange.sent = True
                await connection.send_packed_command([packed], False)
            reading = True
            if _cancellations() > cancellations:  # redis-py sends with wait_for(), which in 3.11 can swallow one
                raise asyncio.CancelledError
            while wait and not exchange.done:
                self._answer(endpoint, await _read(self.open[endpoint][0]))
        except BaseException as error:
            # A cancelled read can be resumed, which lets the operation learn of cursors to close.
            if not (reading and isinstance(error, asyncio.CancelledError)):
                await _close(self._fail(endpoint, error))
            if not isinstance(error, redis.RedisError):
                raise

    async def _carry_out(self, effect: Effect) -> list[Any] | None:
        if isinstance(effect, Exchange):
            await self._perform(effect, effect.wait)
        elif isinstance(effect, Sleep):
            await asyncio.sleep(effect.seconds)
        else:
            for exchange in self._unanswered():
                await self._perform(exchange, True)
            return effect.rows
        return None

    async def advance(self, op: Op[Any], error: BaseException | None = None) -> list[Any]:
        """Runs to the next rows that the operation emits. _Finished carries its result."""
        loop = asyncio.get_running_loop()
        self._loop = _Loop.known.get(loop) or await _Loop.start(loop)
        await self._loop.turns.acquire()
        try:
            while True:
                try:
                    effect, error = resume(op, error), None
                except StopIteration as stop:
                    raise _Finished(stop.value) from None
                try:
                    if (rows := await self._carry_out(effect)) is not None:
                        return rows
                except asyncio.CancelledError as cancellation:
                    await self._wind_up(op, cancellation)
                    raise
                except Exception as failure:
                    error = failure
        finally:
            self._loop.turns.release()
            for endpoint in list(self.open):
                await _close(self._fail(endpoint, None))
            if self._loop.ending:
                await self._loop.close_unwanted()

    async def _wind_up(self, op: Op[Any], cancellation: BaseException) -> None:
        """Lets a cancelled operation clean up, but does not keep its caller waiting on a server that hangs."""
        with suppress(TimeoutError, StopIteration):
            async with asyncio.timeout(_GRACE):
                effect = resume(op, cancellation)
                while True:
                    await self._carry_out(effect)
                    effect = resume(op, None)
        with suppress(RuntimeError):  # it wanted to clean up yet more
            op.close()


async def arun(op: Op[T]) -> T:
    try:
        await _Driver().advance(op)
    except _Finished as finished:
        result: T = finished.args[0]
        return result
    raise AssertionError("only a stream may emit rows")


async def aiterate(op: Op[Any]) -> AsyncGenerator[Any, None]:
    driver = _Driver()
    begin_stream(op)
    try:
        while True:
            for row in await driver.advance(op):
                yield row
    except _Finished:
        return
    finally:
        if end_stream(op):
            with suppress(Abandoned):
                await driver.advance(op, Abandoned())
