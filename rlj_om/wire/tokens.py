"""Tells when a connection must be replaced because the token with which it logged in is no longer the latest.

A streaming credential provider has room for one listener, and redis-py takes it to renew its own pools' logins.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis.credentials import StreamingCredentialProvider

# A renewal may go unheard, as when several clients share a provider. Azure asks for one three minutes before expiry.
_LONGEST_LOGIN = 60.0


class TokenWatch:
    """Stands in for a pool's `re_auth_callback`, and notes when that is called."""

    def __init__(self, renew: Callable[[Any], Any]) -> None:
        self._renew = renew
        self._renewed_at = 0.0

    def __call__(self, token: Any) -> Any:
        self._renewed_at = time.monotonic()
        return self._renew(token)

    def is_outdated(self, opened_at: float) -> bool:
        """Whether a connection that was opened at this monotonic time should log in anew."""
        return opened_at < max(self._renewed_at, time.monotonic() - _LONGEST_LOGIN)


def watch_tokens(pool: Any) -> TokenWatch | None:
    """Return the watch of a redis-py pool or cluster node, if its credentials are streamed."""
    if not isinstance(pool.connection_kwargs.get("credential_provider"), StreamingCredentialProvider):
        return None
    renew = pool.re_auth_callback
    watch = renew if isinstance(renew, TokenWatch) else TokenWatch(renew)
    with suppress(AttributeError):  # an async cluster's node has only slots
        pool.re_auth_callback = watch
    return watch
