"""What redis-py keeps private of its connections and retry policies."""

import socket
from typing import Any


def socket_of(connection: Any) -> socket.socket:
    """Return the socket of a blocking connection that is open."""
    opened: socket.socket = connection._sock
    return opened


def transport_of(connection: Any) -> Any:
    """Return the asyncio transport of an async connection that is open."""
    return connection._writer.transport


def has_ended(connection: Any) -> bool:
    """Tell whether the server closed an async connection while redis-py was still reading it."""
    return bool(connection._reader.at_eof())


def close_now(connection: Any) -> None:
    """Close an async connection with nothing to await. Left open, it would warn when it is collected."""
    connection._close()


def is_retried(retry: Any, error: Exception) -> bool:
    """Tell whether a redis-py `Retry` policy applies to this error."""
    is_retryable = getattr(retry, "is_retryable", None)  # older releases have none
    return isinstance(error, retry._supported_errors) and (not is_retryable or is_retryable(error))


def backoff_seconds(retry: Any, failures: int) -> float:
    """Return how long a redis-py `Retry` policy waits after this many failures."""
    seconds: float = retry._backoff.compute(failures)
    return seconds
