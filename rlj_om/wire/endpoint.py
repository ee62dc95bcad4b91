"""One server's address and settings, and the idle connections to it.

Connections are ours rather than a client's, because only a caller that holds the connection can
overlap a reply with other work, and can tell whether a failed command may have been run.
"""

import inspect
import os
import weakref
from typing import Any

import redis
import redis.asyncio

from rlj_om.errors import ServerError

_TRANSPORTS = ("UnixDomainSocketConnection", "SSLConnection", "Connection")
_NOT_COPIED = ("retry", "maint", "orig_", "oss_", "himport", "redis_connect_func", "parser_class")
_FIXED = {"protocol": 2, "decode_responses": False, "encoding": "utf-8", "encoding_errors": "strict"}

_all: "weakref.WeakSet[Endpoint]" = weakref.WeakSet()


class Endpoint:
    def __init__(self, connection_class: type, settings: dict[str, Any]) -> None:
        self.connection_class = connection_class
        self.settings: dict[str, Any] = {k: v for k, v in settings.items() if not k.startswith(_NOT_COPIED)} | _FIXED
        self.db = int(settings.get("db") or 0)
        self.address: tuple[str, int] = (settings.get("host", "localhost"), int(settings.get("port", 6379)))
        self.sentinel = "connection_pool" in settings  # the address is then whatever Sentinel says
        self.idle: list[Any] = []
        self.ref = weakref.ref(self)
        _all.add(self)

    def at(self, host: str, port: int) -> "Endpoint":
        """Another node of the same cluster."""
        return Endpoint(self.connection_class, self.settings | {"host": host, "port": port})

    def connection(self, library: Any) -> Any:
        """A new connection, from `redis` or from `redis.asyncio`."""
        cls = self.connection_class
        if not issubclass(cls, library.connection.AbstractConnection):
            if self.sentinel:
                raise ServerError(
                    "A Sentinel client serves only calls of its own kind, sync or async. "
                    "Connect with a client of the other kind, or with the primary's URL."
                )
            bases = {base.__name__ for base in cls.__mro__}
            cls = getattr(library.connection, next(name for name in _TRANSPORTS if name in bases))
        accepted = {name for base in cls.__mro__[:-1] for name in inspect.signature(base).parameters}
        accepted.add("connection_pool")
        return cls(**{k: v for k, v in self.settings.items() if k in accepted and type(v) is not object})

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for endpoints that lead to the same database as the same user."""
        place: Any = str(self)
        if self.sentinel:
            pool = self.settings["connection_pool"]
            watchers = sorted(str(endpoints_of(client)[0]) for client in pool.sentinel_manager.sentinels)
            place = (place, *watchers, pool.is_master, self.connection_class)
        return (place, self.db, self.settings.get("username"), self.settings.get("password"))

    def __str__(self) -> str:
        if self.sentinel:
            return f"Sentinel's {self.settings['connection_pool'].service_name}"
        return str(self.settings.get("path") or f"{self.address[0]}:{self.address[1]}")


def endpoints_of(client: Any) -> list[Endpoint]:
    """Where a redis-py client, of any kind, connects."""
    if isinstance(client, redis.asyncio.RedisCluster):
        nodes = client.nodes_manager.startup_nodes.values()
        return [Endpoint(node.connection_class, node.connection_kwargs) for node in nodes]
    if isinstance(client, redis.RedisCluster):
        pools = [
            client.get_redis_connection(node).connection_pool
            for node in client.nodes_manager.get_nodes_by_server_type("primary")
        ]
    else:
        pools = [client.connection_pool]
    return [Endpoint(pool.connection_class, pool.connection_kwargs) for pool in pools]


def _forget_parents_connections() -> None:
    for endpoint in _all:
        endpoint.idle = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_connections)
