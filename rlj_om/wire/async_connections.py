"""The connections that an event loop's tasks share. The commands of one turn of the loop go in one write.

The server runs a connection's commands in order, and many of them before it looks at another connection. So each
endpoint has three connections, called lanes: for brief commands, for queries and for bulk jobs. The two for slow
commands have only a few in flight, so a `get` never queues behind a scan.

An `Exchange` is one command with room for its reply or its error. The task that awaits it waits on its `waiter`, a
future that only says that the exchange is `done`. An endpoint is one server, with the settings for connecting to it.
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
_IN_FLIGHT_LIMITS = {BRIEF: (4096, 4096), QUERIES: (4, 256), BULK: (4, 4)}  # commands in flight: the least and the most
_IN_ONE_WRITE = 2**15  # bytes, roughly; the server starts on them while the turn goes on
_LEAST_BYTES = 512  # that a command counts for
_MAX_IDLE_CONNECTIONS = 100  # in a loop, not counting those that have work


class AsyncConnection(asyncio.Protocol):
    """One connection. redis-py opens it, with the user's TLS and login, and then its transport is used directly."""

    def __init__(self, loop: asyncio.AbstractEventLoop, endpoint: Endpoint, lane: int) -> None:
        self.usable = True  # for new commands
        self.last_progress_at = loop.time()  # when it last made progress
        self.opened_at = time.monotonic()
        # The loop's other connections to the endpoint.
        self.siblings: weakref.WeakSet[AsyncConnection] = weakref.WeakSet()
        self._loop = loop
        self._connection = endpoint.connection(redis.asyncio)
        self._transport: Any = None
        self._reader = failures.reply_reader()
        self._queued: deque[tuple[Exchange, bytes | list[bytes]]] = deque()  # not yet written
        self._unwritten: deque[bytes] = deque()  # the pieces of a very long command, and what follows it
        self._paused = False
        self._pending: deque[Exchange] = deque()  # written, and awaiting their replies in this order
        self._in_flight_limit, self._highest_limit = _IN_FLIGHT_LIMITS[lane]
        self._lowest_limit = self._in_flight_limit
        self._received = 0  # bytes since the last whole reply
        self._flush_due = False
        self._timer: asyncio.TimerHandle | None = None
        # A task of its own, so that no caller's cancellation can break it off or be swallowed by it.
        self._opening = loop.create_task(self._open(), context=contextvars.Context())

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._pending)

    async def _open(self) -> None:
        """Connect and log in through redis-py, take over the transport, and send the queued commands."""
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
            self.flush()

    def _hand_over(self) -> None:
        """Give the queued commands to a sibling that the server has let in, if there is one."""
        open_siblings = (connection for connection in self.siblings if connection.usable and connection._transport)
        if sibling := next(open_siblings, None):
            for exchange, _ in self._queued:
                exchange.connection = sibling
            sibling._queued += self._queued
            self._queued.clear()
            sibling.flush()

    def send(self, exchange: Exchange, packed: bytes | list[bytes]) -> None:
        """Queue a command. It is written now if none is in flight or many are queued, else as the loop's turn ends."""
        exchange.connection, exchange.waiter = self, None
        self._queued.append((exchange, packed))
        if not self._pending or len(self._queued) * max(len(packed), _LEAST_BYTES) >= _IN_ONE_WRITE:
            self.flush()
        elif not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._end_turn)

    def _end_turn(self) -> None:
        self._flush_due = False
        self.flush()

    def flush(self) -> None:
        """Write as many queued commands as may be in flight, and start the timer for their replies."""
        queued, pending = self._queued, self._pending
        commands: list[bytes] = []
        if not self._transport:
            return
        if not pending:
            self.last_progress_at = self._loop.time()
        while queued and len(pending) < self._in_flight_limit:
            exchange, packed = queued.popleft()
            if not exchange.done:  # else its caller has gone
                exchange.sent = True
                pending += exchange.preceded_by  # `packed` holds those commands too, so their replies come first
                pending.append(exchange)
                if isinstance(packed, bytes):
                    commands.append(packed)
                else:  # a very long command, in pieces
                    self._unwritten += (b"".join(commands), *packed)
                    commands = []
        if self._unwritten:
            self._unwritten.append(b"".join(commands))
            self._write_pieces()
        elif commands:
            self._transport.write(b"".join(commands))
        if pending and not self._timer:
            self._start_timeout()

    def _write_pieces(self) -> None:
        """Write a long command no faster than the server takes it. The transport would copy it all at once."""
        while self._unwritten and not (self._paused or self._transport.is_closing()):
            self._transport.write(self._unwritten.popleft())

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused, self.last_progress_at = False, self._loop.time()
        self._write_pieces()

    def data_received(self, data: bytes) -> None:
        """Hand each complete reply to its exchange and wake its task, then send more of the queue.

        The number of commands allowed in flight grows while replies are small, and falls back after a large one.
        """
        self.last_progress_at = self._loop.time()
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
            self._in_flight_limit = (
                self._lowest_limit
                if size > LARGE_MESSAGE_BYTES
                else min(self._in_flight_limit + len(replies), self._highest_limit)
            )
            self.flush()
        elif not self._pending:
            self._in_flight_limit = self._lowest_limit
        if not (self.usable or self.busy):
            self.close()

    def _retire_siblings(self) -> None:
        """Retire the endpoint's other connections, since what has ended this one is likely true of them too."""
        for connection in list(self.siblings):
            connection.retire()

    def retire(self) -> None:
        """Take no more commands, and close once those in hand have been answered."""
        self.usable = False
        if not self.busy:
            self.close()

    def _start_timeout(self) -> None:
        """Set a timer for the client's `socket_timeout`, if it has one."""
        if timeout := self._connection.socket_timeout:
            progress = (self.last_progress_at, self._transport.get_write_buffer_size())
            self._timer = self._loop.call_at(self.last_progress_at + timeout, self._check_timeout, *progress)

    def _check_timeout(self, last_progress_at: float, unwritten: int) -> None:
        """Close the connection if it has neither read nor written since the timer was set; else set it again."""
        # A loop reads its sockets before it runs its timers, so one that was held up does not time a reply out.
        self._timer = None
        if not self._pending:
            return
        if self._transport.get_write_buffer_size() < unwritten:
            self.last_progress_at = self._loop.time()
        if self.last_progress_at > last_progress_at:
            self._start_timeout()
        else:
            self._retire_siblings()
            self.close(TimeoutError())

    def connection_lost(self, error: Exception | None) -> None:
        self.close(error or redis.ConnectionError("Connection closed by server."))

    def close(self, cause: Exception | None = None) -> None:
        """Close the connection, and fail every exchange that has no reply yet."""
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
        self._connections: dict[tuple[weakref.ref[Endpoint], int], AsyncConnection] = {}
        self._closer = self._close_at_shutdown()

    @classmethod
    async def start(cls, loop: asyncio.AbstractEventLoop) -> "LoopConnections":
        """Create and register a loop's set of connections, and forget those of loops that have closed."""
        for closed in [other for other in list(cls.known) if other.is_closed()]:
            cls.known.pop(closed, None)
        connections = cls.known[loop] = cls(loop)
        await anext(connections._closer)
        return connections

    def connection_to(self, endpoint: Endpoint, lane: int) -> AsyncConnection:
        """Return the connection for one lane of an endpoint. Open a new one if the last is closed or outdated."""
        # With a small max_connections, the slower lanes share a connection.
        last_lane = endpoint.pool.limit - 1
        key = (endpoint.ref, min(lane, last_lane))
        connection = self._connections.get(key)
        if connection:
            may_be_stale = endpoint.longest_idle and not connection.busy
            if may_be_stale and self.loop.time() > connection.last_progress_at + endpoint.longest_idle:
                connection.close()
            if endpoint.tokens and endpoint.tokens.is_outdated(connection.opened_at):
                connection.retire()
            if connection.usable:
                return connection
        self.close_unwanted()
        connection = self._connections[key] = AsyncConnection(self.loop, endpoint, lane)
        for other_lane in LANES:
            sibling = self._connections.get((endpoint.ref, other_lane))
            if sibling and sibling is not connection:
                connection.siblings.add(sibling)
                sibling.siblings.add(connection)
        return connection

    def close_unwanted(self) -> None:
        """Close idle connections: those to endpoints that are gone, the oldest if there are many, all at shutdown."""
        idle = sorted(
            (key for key, connection in self._connections.items() if not connection.busy),
            key=lambda key: -self._connections[key].last_progress_at,  # the most recently used come first
        )
        for number, key in enumerate(idle):
            weak_endpoint, _ = key
            is_endpoint_gone = weak_endpoint() is None
            if self.ending or number >= _MAX_IDLE_CONNECTIONS or is_endpoint_gone:
                self._connections.pop(key).close()

    def close_all(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        """Wait as an unfinished generator, and close every connection when the loop finalizes it."""
        # asyncio.run() closes unfinished async generators; a loop has no other shutdown hook.
        try:
            yield
        finally:
            self.ending = True
            self.close_all()
            await asyncio.sleep(0)  # transports close their sockets in the next turn
