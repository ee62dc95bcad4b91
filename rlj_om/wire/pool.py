"""The connections that blocking calls use, one call at a time.

redis-py opens them, with the user's TLS and login. After that the socket is used directly, which saves a tenth of a
small call.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import redis

from rlj_om.compat import redis_py
from rlj_om.wire import failures
from rlj_om.wire.effects import Exchange
from rlj_om.wire.forks import after_fork

_pools: "weakref.WeakSet[SyncPool]" = weakref.WeakSet()


class SyncConnection:
    """A connection, and the exchanges on it whose replies are still to come."""

    def __init__(self, pool: "SyncPool") -> None:
        self.pool = weakref.proxy(pool)  # so that a pool's connections close as soon as it is unused
        self.pending: deque[Exchange] = deque()
        self._connection: Any = None
        self._expires = 0.0
        self._opened_at = 0.0

    def _connect(self, exchange: Exchange) -> None:
        """Open a socket to the exchange's endpoint, and log in."""
        self.close()
        connection, self._opened_at = exchange.endpoint.connection(redis), time.monotonic()
        try:
            connection.connect()
        except redis.ConnectionError as error:
            if failures.may_be_at_maxclients(error) and self.pool.stop_growing_if_any_open():
                raise redis.ConnectionError(failures.NO_MORE_CLIENTS) from None
            raise
        self._connection, self._socket = connection, redis_py.socket_of(connection)
        self._reader, self._buffer = failures.reply_reader(), bytearray(65536)

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.disconnect()

    def send(self, exchange: Exchange, packed: bytes) -> None:
        """Send a command, connecting first if need be. A failure is stored in the exchange, not raised."""
        exchange.connection = self
        is_idle = not self.pending
        self.pending += exchange.preceded_by  # `packed` holds those commands too, so their replies come first
        self.pending.append(exchange)
        try:
            endpoint = exchange.endpoint
            if endpoint.longest_idle or endpoint.tokens:
                self._close_if_outdated(endpoint, is_idle)
            if not self._connection:
                self._connect(exchange)
            exchange.sent = True
            self._socket.sendall(packed)
        except (OSError, redis.RedisError) as error:
            self.fail(error)

    def _close_if_outdated(self, endpoint: Any, is_idle: bool) -> None:
        """Close the socket if it was unused for too long or its login token is old. `is_idle` means no reply is due."""
        now = time.monotonic()
        was_idle_too_long = endpoint.longest_idle and now > self._expires
        self._expires = now + endpoint.longest_idle
        has_old_token = endpoint.tokens and endpoint.tokens.is_outdated(self._opened_at)
        if (was_idle_too_long or has_old_token) and is_idle:
            self.close()

    def receive(self, wanted: Exchange) -> None:
        """Read replies up to that of `wanted`, and return the connection to its pool once none is owed.

        A failure is stored in the exchanges, not raised.
        """
        try:
            while not wanted.done:
                exchange, reader, buffer = self.pending[0], self._reader, self._buffer
                while (reply := reader.gets()) is failures.NO_REPLY:
                    if not (size := self._socket.recv_into(buffer)):
                        raise redis.ConnectionError("Connection closed by server.")
                    reader.feed(buffer, 0, size)
                    exchange.size += size
                self.pending.popleft().done = True
                if isinstance(reply, Exception):
                    exchange.error = reply
                    if failures.ends_connection(reply):
                        raise redis.ConnectionError(str(reply))
                else:
                    exchange.reply = reply
                if not self.pending:
                    self.pool.give_back(self)
        except (OSError, redis.RedisError) as error:
            self.fail(error)

    def fail(self, cause: Exception | None = None) -> None:
        """Close the connection and fail its exchanges. If it broke, close the idle ones, which are likely dead too."""
        error = failures.as_redis_error(cause)
        while self.pending:
            exchange = self.pending.popleft()
            exchange.done, exchange.error = True, error
        self.close()
        if cause and failures.is_connection_failure(error):
            self.pool.close_idle()
        self.pool.forget(self)


class SyncPool:
    """At most `limit` connections. Threads that find none free are served in the order in which they came.

    Unlike redis-py's BlockingConnectionPool, it makes do with its open connections when the server is at maxclients,
    and replaces a connection that an interrupt has kept from being given back.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Start empty, as a new pool and one in a forked child must."""
        self.idle: list[SyncConnection] = []
        # The set is weak, so that a connection which an interrupt has lost is replaced.
        self._connections: weakref.WeakSet[SyncConnection] = weakref.WeakSet()
        self._waiting: deque[SimpleQueue[SyncConnection]] = deque()
        self._lock = threading.RLock()
        self._at_maxclients_until = 0.0

    def wait(self, seconds: float, before_waiting: Callable[[], None]) -> SyncConnection | None:
        """Return a connection for a thread that has found none idle, or None if none is free within `seconds`."""
        mailbox: SimpleQueue[SyncConnection] = SimpleQueue()
        with self._lock:
            self._waiting.append(mailbox)
            self._serve()
        try:
            if mailbox.empty():
                before_waiting()
            return mailbox.get(timeout=seconds)
        except Empty:
            return None
        finally:
            with self._lock, suppress(ValueError):
                self._waiting.remove(mailbox)
            if not mailbox.empty():  # one came just as the wait ended
                self.give_back(mailbox.get())

    def stop_growing_if_any_open(self) -> bool:
        """Open no more connections for a second, if some are open, and return whether any are."""
        with self._lock:
            if any_open := any(connection.is_open for connection in self._connections):
                self._at_maxclients_until = time.monotonic() + 1
        return any_open

    def give_back(self, connection: SyncConnection) -> None:
        """Make a connection idle, or hand it to the thread that has waited longest."""
        self.idle.append(connection)
        if self._waiting:
            self._serve()

    def forget(self, connection: SyncConnection) -> None:
        """Drop a closed connection, so that a new one can take its place."""
        with self._lock:
            self._connections.discard(connection)
            self._serve()

    def close_idle(self) -> None:
        """Close the connections that no thread is using."""
        with suppress(IndexError):  # other threads take from the list too
            while True:
                connection = self.idle.pop()
                connection.close()
                self.forget(connection)

    def _serve(self) -> None:
        """Give idle or new connections to the waiting threads, as far as the limit allows."""
        with self._lock:
            while self._waiting:
                try:
                    connection = self.idle.pop()
                except IndexError:
                    is_server_at_maxclients = time.monotonic() < self._at_maxclients_until
                    if len(self._connections) >= (1 if is_server_at_maxclients else self.limit):
                        return
                    connection = SyncConnection(self)
                    self._connections.add(connection)
                self._waiting.popleft().put(connection)


def _forget_parents_connections() -> None:
    for pool in _pools:
        pool.reset()


after_fork(_forget_parents_connections)
