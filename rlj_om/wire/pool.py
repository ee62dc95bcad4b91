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
        self.close()
        connection, self._opened_at = exchange.endpoint.connection(redis), time.monotonic()
        try:
            connection.connect()
        except redis.ConnectionError as error:
            if failures.may_be_at_maxclients(error) and self.pool.settle_for_open_lines():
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
        """A failure of the server or the connection goes into the exchange, here and in `receive`."""
        exchange.line = self
        self.pending.append(exchange)
        try:
            if longest := exchange.endpoint.longest_idle:
                expired, self._expires = time.monotonic() > self._expires, time.monotonic() + longest
                if expired and len(self.pending) == 1:
                    self.close()
            tokens = exchange.endpoint.tokens
            if tokens and len(self.pending) == 1 and tokens.is_outdated(self._opened_at):
                self.close()
            if not self._connection:
                self._connect(exchange)
            exchange.sent = True
            self._socket.sendall(packed)
        except (OSError, redis.RedisError) as error:
            self.fail(error)

    def receive(self, wanted: Exchange) -> None:
        """Reads replies, as far as this exchange's. After the last one, the line goes back to its pool."""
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
        """Gives the connection up. If it broke, the idle ones are likely dead too."""
        error = failures.as_redis_error(cause)
        while self.pending:
            exchange = self.pending.popleft()
            exchange.done, exchange.error = True, error
        self.close()
        if cause and failures.is_connection_failure(error):
            self.pool.close_idle()
        self.pool.forget(self)


class SyncPool:
    """At most `limit` lines. Threads that find none free are served in the order in which they came."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        self.idle: list[SyncConnection] = []
        self._lines: weakref.WeakSet[SyncConnection] = (
            weakref.WeakSet()
        )  # weak, so that one lost to an interrupt is replaced
        self._waiting: deque[SimpleQueue[SyncConnection]] = deque()
        self._lock = threading.RLock()
        self._crowded_until = 0.0

    def wait(self, seconds: float, first: Callable[[], None]) -> SyncConnection | None:
        """A line, for a thread that has found none idle. If it has to wait, `first` is called before it does."""
        mailbox: SimpleQueue[SyncConnection] = SimpleQueue()
        with self._lock:
            self._waiting.append(mailbox)
            self._serve()
        try:
            if mailbox.empty():
                first()
            return mailbox.get(timeout=seconds)
        except Empty:
            return None
        finally:
            with self._lock, suppress(ValueError):
                self._waiting.remove(mailbox)
            if not mailbox.empty():
                self.give_back(mailbox.get())

    def settle_for_open_lines(self) -> bool:
        """The server has turned a connection away. If it keeps others of ours, no more are tried for a second."""
        with self._lock:
            if any_open := any(line.is_open for line in self._lines):
                self._crowded_until = time.monotonic() + 1
        return any_open

    def give_back(self, line: SyncConnection) -> None:
        self.idle.append(line)
        if self._waiting:
            self._serve()

    def forget(self, line: SyncConnection) -> None:
        with self._lock:
            self._lines.discard(line)
            self._serve()

    def close_idle(self) -> None:
        with suppress(IndexError):  # other threads take from the list too
            while True:
                line = self.idle.pop()
                line.close()
                self.forget(line)

    def _serve(self) -> None:
        with self._lock:
            while self._waiting:
                try:
                    line = self.idle.pop()
                except IndexError:
                    if len(self._lines) >= (1 if time.monotonic() < self._crowded_until else self.limit):
                        return
                    self._lines.add(line := SyncConnection(self))
                self._waiting.popleft().put(line)


def _forget_parents_connections() -> None:
    for pool in _pools:
        pool.reset()


after_fork(_forget_parents_connections)
