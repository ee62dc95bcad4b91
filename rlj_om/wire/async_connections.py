"""The connections that an event loop's tasks share. The commands of one turn of the loop go in one write.

The server runs a connection's commands in order, and many of them before it looks at another connection. So each
endpoint has three links, and the two for slow commands have only a few in flight: a `get` never queues behind a scan.
"""

import asyncio
import contextvars
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

import redis
import redis.asyncio

from rlj_om.compat import redis_py
from rlj_om.wire import failures
from rlj_om.wire.effects import LARGE_MESSAGE_BYTES, Exchange
from rlj_om.wire.endpoint import Endpoint

BRIEF, QUERIES, BULK = LANES = range(3)
_WINDOWS = {BRIEF: (4096, 4096), QUERIES: (4, 256), BULK: (4, 4)}  # commands in flight: the least and the most
_IN_ONE_WRITE = 2**15  # bytes, roughly; the server starts on them while the turn goes on
_LEAST_BYTES = 512  # that a command counts for
_MOST_LINKS = 100  # in a loop, not counting those that have work


class AsyncConnection(asyncio.Protocol):
    """One connection. redis-py opens it, with the user's TLS and login, and then its transport is used directly."""

    def __init__(self, loop: asyncio.AbstractEventLoop, endpoint: Endpoint, lane: int) -> None:
        self.usable = True  # for new commands
        self.heard = loop.time()  # when it last made progress
        self.opened_at = time.monotonic()
        self.siblings: weakref.WeakSet[AsyncConnection] = weakref.WeakSet()  # the loop's other links to the endpoint
        self._loop = loop
        self._connection = endpoint.connection(redis.asyncio)
        self._transport: Any = None
        self._reader = failures.reply_reader()
        self._queued: deque[tuple[Exchange, bytes | list[bytes]]] = deque()
        self._unwritten: deque[bytes] = deque()  # the pieces of a very long command, and what follows it
        self._paused = False
        self._pending: deque[Exchange] = deque()
        self._window, self._widest = _WINDOWS[lane]
        self._narrowest = self._window
        self._received = 0  # bytes since the last whole reply
        self._flush_due = False
        self._timer: asyncio.TimerHandle | None = None
        # A task of its own, so that no caller's cancellation can break it off or be swallowed by it.
        self._opening = loop.create_task(self._open(), context=contextvars.Context())

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._pending)

    async def _open(self) -> None:
        try:
            await self._connection.connect()
        except Exception as error:
            if failures.may_be_at_maxclients(error):
                self._hand_over()
            self.close(error)
        except BaseException:
            self.close()
            raise
        else:
            self._transport = redis_py.transport_of(self._connection)
            self._transport.set_protocol(self)
            if self._transport.is_closing() or redis_py.has_ended(self._connection):
                self.connection_lost(None)
            self._flush()

    def _hand_over(self) -> None:
        """Gives the queued commands to a sibling that the server has let in, if there is one."""
        if heir := next((link for link in self.siblings if link.usable and link._transport), None):
            for exchange, _ in self._queued:
                exchange.line = heir
            heir._queued += self._queued
            self._queued.clear()
            heir._flush()

    def send(self, exchange: Exchange, packed: bytes | list[bytes]) -> None:
        exchange.line, exchange.waiter = self, None
        self._queued.append((exchange, packed))
        if not self._pending or len(self._queued) * max(len(packed), _LEAST_BYTES) >= _IN_ONE_WRITE:
            self._flush()
        elif not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._end_turn)

    def _end_turn(self) -> None:
        self._flush_due = False
        self._flush()

    def _flush(self) -> None:
        queued, pending = self._queued, self._pending
        commands: list[bytes] = []
        if not self._transport:
            return
        if not pending:
            self.heard = self._loop.time()
        while queued and len(pending) < self._window:
            exchange, packed = queued.popleft()
            if not exchange.done:  # else its caller has gone
                exchange.sent = True
                pending.append(exchange)
                if isinstance(packed, bytes):
                    commands.append(packed)
                else:
                    self._unwritten += (b"".join(commands), *packed)
                    commands = []
        if self._unwritten:
            self._unwritten.append(b"".join(commands))
            self._write_pieces()
        elif commands:
            self._transport.write(b"".join(commands))
        if pending and not self._timer:
            self._watch()

    def _write_pieces(self) -> None:
        """No faster than the server takes them. The transport would copy them all in one turn of the loop."""
        while self._unwritten and not (self._paused or self._transport.is_closing()):
            self._transport.write(self._unwritten.popleft())

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused, self.heard = False, self._loop.time()
        self._write_pieces()

    def data_received(self, data: bytes) -> None:
        self.heard = self._loop.time()
        self._received += len(data)
        self._reader.feed(data)
        try:
            replies = list(iter(self._reader.gets, failures.NO_REPLY))
        except redis.RedisError as error:
            self.close(error)
            return
        if not replies:
            return
        size, self._received = self._received // len(replies), 0
        for reply in replies:
            if not self._pending:
                self.close(reply if isinstance(reply, Exception) else redis.ConnectionError("Unexpected reply."))
                return
            exchange = self._pending.popleft()
            exchange.done, exchange.size = True, size
            if isinstance(reply, Exception):
                exchange.error = reply
                if failures.ends_connection(reply):
                    self.usable = False
                    self._retire_siblings()
            else:
                exchange.reply = reply
            if (waiter := exchange.waiter) and not waiter.done():
                waiter.set_result(None)
        if self._queued:
            self._window = (
                self._narrowest if size > LARGE_MESSAGE_BYTES else min(self._window + len(replies), self._widest)
            )
            self._flush()
        elif not self._pending:
            self._window = self._narrowest
        if not (self.usable or self.busy):
            self.close()

    def _retire_siblings(self) -> None:
        """What has ended this link is likely true of them too. They finish what they have."""
        for link in list(self.siblings):
            link.retire()

    def retire(self) -> None:
        """Takes no more commands, and closes once it has answered those that it has."""
        self.usable = False
        if not self.busy:
            self.close()

    def _watch(self) -> None:
        if timeout := self._connection.socket_timeout:
            progress = (self.heard, self._transport.get_write_buffer_size())
            self._timer = self._loop.call_at(self.heard + timeout, self._check, *progress)

    def _check(self, heard: float, unwritten: int) -> None:
        # A loop reads its sockets before it runs its timers, so one that was held up does not time a reply out.
        self._timer = None
        if not self._pending:
            return
        if self._transport.get_write_buffer_size() < unwritten:
            self.heard = self._loop.time()
        if self.heard > heard:
            self._watch()
        else:
            self._retire_siblings()
            self.close(TimeoutError())

    def connection_lost(self, error: Exception | None) -> None:
        self.close(error or redis.ConnectionError("Connection closed by server."))

    def close(self, cause: Exception | None = None) -> None:
        """Fails every exchange that has no reply yet."""
        error, self.usable = failures.as_redis_error(cause), False
        for exchange in (*self._pending, *(exchange for exchange, _ in self._queued)):
            exchange.done, exchange.error = True, error
            if (waiter := exchange.waiter) and not waiter.done():
                waiter.set_result(None)
        self._pending.clear()
        self._queued.clear()
        self._unwritten.clear()
        self._opening.cancel()
        self.siblings.clear()
        if self._timer:
            self._timer.cancel()
        if self._transport:
            self._transport.abort()
            self._transport = None
            redis_py.close_now(self._connection)


class LoopConnections:
    """An event loop's connections. They cannot be used from another loop, so they end with this one."""

    known: dict[asyncio.AbstractEventLoop, "LoopConnections"] = {}

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.ending = False
        self.merges: dict[Any, list[Any]] = {}  # by key: the callers that wait for the next run
        self.tasks: set[asyncio.Task[None]] = set()  # that run them; a loop holds its tasks only weakly
        self._links: dict[tuple[weakref.ref[Endpoint], int], AsyncConnection] = {}
        self._closer = self._close_at_shutdown()

    @classmethod
    async def start(cls, loop: asyncio.AbstractEventLoop) -> "LoopConnections":
        for closed in [other for other in list(cls.known) if other.is_closed()]:
            cls.known.pop(closed, None)
        links = cls.known[loop] = cls(loop)
        await anext(links._closer)
        return links

    def to(self, endpoint: Endpoint, lane: int) -> AsyncConnection:
        key = (endpoint.ref, lane and min(lane, endpoint.pool.limit - 1))
        link = self._links.get(key)
        if link and endpoint.longest_idle and not link.busy and self.loop.time() > link.heard + endpoint.longest_idle:
            link.close()
        if link and endpoint.tokens and endpoint.tokens.is_outdated(link.opened_at):
            link.retire()
        if not (link and link.usable):
            self.close_unwanted()
            link = self._links[key] = AsyncConnection(self.loop, endpoint, lane)
            for other in LANES:
                if (sibling := self._links.get((endpoint.ref, other))) and sibling is not link:
                    link.siblings.add(sibling)
                    sibling.siblings.add(link)
        return link

    def close_unwanted(self) -> None:
        """Closes the idle links to endpoints that are gone, the longest idle if there are many, and at shutdown all."""
        idle = sorted((key for key, link in self._links.items() if not link.busy), key=lambda k: -self._links[k].heard)
        for number, key in enumerate(idle):
            if self.ending or number >= _MOST_LINKS or key[0]() is None:
                self._links.pop(key).close()

    def close_all(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        # asyncio.run() closes unfinished async generators; a loop has no other shutdown hook.
        try:
            yield
        finally:
            self.ending = True
            self.close_all()
            await asyncio.sleep(0)  # transports close their sockets in the next turn
