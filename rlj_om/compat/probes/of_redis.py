"""Tries what is used of redis-py's internals, on connections that are never opened."""

import redis
import redis.asyncio
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from rlj_om.compat import redis_py
from rlj_om.compat.probes import expect


def probe() -> None:
    """Raise an error if a private part of redis-py no longer works as this package expects."""
    blocking = redis.ConnectionPool().make_connection()
    expect(redis_py.socket_of(blocking) is None, "a connection keeps its socket in _sock")
    connection = redis.asyncio.Connection()
    expect(hasattr(connection, "_reader") and hasattr(connection, "_writer"), "an async connection keeps its streams")
    redis_py.close_now(connection)

    retry = Retry(ConstantBackoff(2), 1, (redis.TimeoutError,))
    expect(redis_py.is_retried(retry, redis.TimeoutError()), "a Retry lists its errors")
    expect(redis_py.backoff_seconds(retry, 1) == 2, "a Retry keeps its backoff")
