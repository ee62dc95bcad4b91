"""Runs an operation in the calling thread."""

import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar

import hiredis
import redis

from rlj_om.wire.effects import Abandoned, Exchange, Op, Sleep
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.lines import Lines, begin_stream, end_stream, resume

T = TypeVar("T")


class _Driver(Lines):
    def _idle(self, endpoint: Endpoint) -> list[Any]:
        return endpoint.idle

    def _perform(self, exchange: Exchange, wait: bool) -> None:
        """A failure of the server or the connection goes into the exchange. Any other is raised."""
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
                    reply = self.open[endpoint][0].read_response()
                except redis.ResponseError as refusal:
                    reply = refusal
                self._answer(endpoint, reply)
        except BaseException as error:
            self._drop(endpoint, error)
            if not isinstance(error, redis.RedisError):
                raise

    def _drop(self, endpoint: Endpoint, error: BaseException | None = None) -> None:
        for connection in self._fail(endpoint, error):
            connection.disconnect()

    def advance(self, op: Op[Any], error: BaseException | None = None) -> list[Any]:
        """Runs to the next rows that the operation emits. StopIteration carries its result."""
        try:
            while True:
                effect, error = resume(op, error), None
                try:
                    if isinstance(effect, Exchange):
                        self._perform(effect, effect.wait)
                    elif isinstance(effect, Sleep):
                        time.sleep(effect.seconds)
                    else:
                        for exchange in self._unanswered():
                            self._perform(exchange, True)
                        return effect.rows
                except BaseException as interruption:  # the operation may clean up before it passes this on
                    error = interruption
        finally:
            for endpoint in list(self.open):
                self._drop(endpoint)


def run(op: Op[T]) -> T:
    try:
        _Driver().advance(op)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("only a stream may emit rows")


def iterate(op: Op[Any]) -> Generator[Any, None, None]:
    driver = _Driver()
    begin_stream(op)
    try:
        while True:
            yield from driver.advance(op)
    except StopIteration:
        return
    finally:
        if end_stream(op):
            with suppress(Abandoned):
                driver.advance(op, Abandoned())
