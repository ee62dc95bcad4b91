"""What the two drivers share: resuming an operation, and keeping track of its connections.

An operation holds at most one connection to each endpoint, on which its commands are pipelined,
and none while a stream's consumer has control.
"""

import gc
import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import redis

from rlj_om.wire.effects import Effect, Exchange, Op
from rlj_om.wire.endpoint import Endpoint

_YOUNG = 2000  # new objects that mark a page of rows
_pausers: set[Op[Any]] = set()  # the operations that have paused the collector
# Held here so that the collector cannot finalise a stream's operation before the stream can let it clean up.
_streams: set[Op[Any]] = set()


def resume(op: Op[Any], error: BaseException | None) -> Effect:
    # The cyclic collector is over half the cost of building models, and they hold no garbage.
    # Only the thread that paused it restarts it, and it is never paused while waiting.
    pause = gc.isenabled()
    try:
        if pause:
            _pausers.add(op)
            gc.disable()
        return next(op) if error is None else op.throw(error)
    finally:
        if pause:
            try:
                if gc.get_count()[0] > _YOUNG:  # left to itself, the collector would walk the earlier pages again too
                    gc.collect(0)
            finally:
                gc.enable()
                _pausers.discard(op)


def begin_stream(op: Op[Any]) -> None:
    _streams.add(op)


def end_stream(op: Op[Any]) -> bool:
    """Whether the operation is to clean up: it was stopped early, in the process that began it."""
    ours = op in _streams and not sys.is_finalizing()
    _streams.discard(op)
    return ours and op.gi_suspended  # type: ignore[attr-defined]


def drain(idle: list[Any]) -> Iterator[Any]:
    """Takes connections from a list that other threads take from too."""
    with suppress(IndexError):
        while True:
            yield idle.pop()


class Lines(ABC):
    """An operation's connections, each with the exchanges whose replies are still to come."""

    def __init__(self) -> None:
        self.open: dict[Endpoint, tuple[Any, deque[Exchange]]] = {}

    @abstractmethod
    def _idle(self, endpoint: Endpoint) -> list[Any]: ...

    def _take(self, exchange: Exchange, library: Any) -> Any:
        """The connection to send the exchange on."""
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

    def _answer(self, endpoint: Endpoint, reply: Any) -> None:
        """Gives a reply, which may be an error, to the exchange that has waited longest."""
        connection, pending = self.open[endpoint]
        exchange = pending.popleft()
        exchange.done = True
        if isinstance(reply, redis.ResponseError):
            exchange.error = reply
            if isinstance(reply, redis.ReadOnlyError):  # the name may lead to a new primary by now
                raise redis.ConnectionError("the server has become a replica")
        else:
            exchange.reply = reply
        if not pending:
            del self.open[endpoint]
            self._idle(endpoint).append(connection)

    def _fail(self, endpoint: Endpoint, error: BaseException | None) -> list[Any]:
        """Gives up a line. Returns the connections to close: if it broke, the idle ones are likely dead too."""
        if endpoint not in self.open:
            return []
        connection, pending = self.open.pop(endpoint)
        broke = isinstance(error, redis.RedisError)
        for exchange in pending:
            exchange.done = True
            exchange.error = error if isinstance(error, redis.RedisError) else redis.ConnectionError("interrupted")
        return [connection, *(drain(self._idle(endpoint)) if broke else ())]

    def _unanswered(self) -> list[Exchange]:
        """The last exchange of each line."""
        return [pending[-1] for _, pending in self.open.values()]


def _after_fork() -> None:
    if _pausers:  # the thread that would restart the collector is not in this process
        gc.enable()
    _pausers.clear()
    _streams.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
