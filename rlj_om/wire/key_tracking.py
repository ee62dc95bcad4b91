"""Learns which keys under a prefix have changed, whoever changed them, through Redis's client tracking."""

from typing import Any

import redis

from rlj_om.compat import redis_py
from rlj_om.errors import ServerError
from rlj_om.wire import failures
from rlj_om.wire.effects import Exchange
from rlj_om.wire.endpoint import Endpoint

_CHANNEL = "__redis__:invalidate"
_TIMEOUT_SECONDS = 5.0


class TrackingLost(Exception):
    """The tracker cannot say which keys have changed, now or later."""


class KeyTracker:
    """A connection on which the server names each key under a prefix that is written, deleted or given a deadline.

    Its methods block, and only one thread may call them at a time. It is a subscriber, so the server closes it if it
    goes unread, instead of keeping its messages without limit.
    """

    def __init__(self, endpoint: Endpoint, prefix: str) -> None:
        """Connect and start tracking. Raise TrackingLost if the server or the user's permissions do not allow it."""
        self._endpoint, self._reader = endpoint, failures.reply_reader()
        self._connection: Any = None
        try:
            self._connection = endpoint.connection(redis)
            self._connection.connect()
            self._socket = redis_py.socket_of(self._connection)
            self._socket.settimeout(_TIMEOUT_SECONDS)
            # The address of a Lua table tells this server from another that answers under the same name.
            self.server_mark: bytes = self._call("EVAL_RO", "return tostring(redis)", 0)
            self._call("CLIENT", "TRACKING", "ON", "REDIRECT", self._call("CLIENT", "ID"), "BCAST", "PREFIX", prefix)
            self._call("SUBSCRIBE", _CHANNEL)
        except (OSError, redis.RedisError, ServerError) as error:
            self.close()
            raise TrackingLost from error

    def _call(self, *command: Any) -> Any:
        """Send a command, and return the next thing that the server sends."""
        self._socket.sendall(Exchange(self._endpoint, command).packed())
        return self._next_reply()

    def _next_reply(self) -> Any:
        while (reply := self._reader.gets()) is failures.NO_REPLY:
            if not (received := self._socket.recv(65536)):
                raise redis.ConnectionError("Connection closed by server.")
            self._reader.feed(received)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def changed_keys(self, most: float) -> list[bytes]:
        """Return the keys that have changed since the last call. Raise TrackingLost if there are over `most`.

        They include those of every command that anyone had a reply to before this call, since the server sends its
        notices before it reads more commands.
        """
        keys: list[bytes] = []
        try:
            reply = self._call(b"PING")
            while reply[0] == b"message":
                if not isinstance(reply[2], list) or len(keys) + len(reply[2]) > most:  # a flush names no keys
                    raise TrackingLost
                keys += reply[2]
                reply = self._next_reply()
        except (OSError, redis.RedisError) as error:
            raise TrackingLost from error
        return keys

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
