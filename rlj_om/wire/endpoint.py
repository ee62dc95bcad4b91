"""One server's address, a client's settings for it, and the blocking connections to it.

Connections are ours rather than a client's, because only a caller that holds the connection can
overlap a reply with other work, and can tell whether a failed command may have been run.
"""

import inspect
import weakref
from functools import cache, cached_property
from typing import Any

import redis
import redis.asyncio

from rlj_om.errors import ServerError
from rlj_om.wire import tls
from rlj_om.wire.pool import SyncPool
from rlj_om.wire.tokens import TokenWatch, watch_tokens

_TRANSPORTS = ("UnixDomainSocketConnection", "SSLConnection", "Connection")
_NOT_COPIED = ("retry", "maint", "orig_", "oss_", "himport", "parser_class", "health_check_interval")
_FIXED = {"protocol": 2, "decode_responses": False, "encoding": "utf-8", "encoding_errors": "strict"}
_LOGIN = ("username", "password", "credential_provider", "redis_connect_func")
_USUAL_TIMEOUT = 5  # redis-py's


@cache
def _parameters(cls: type) -> set[str]:
    """Return the names of the arguments that a connection class accepts, with those of its bases."""
    return {"connection_pool", *(name for base in cls.__mro__[:-1] for name in inspect.signature(base).parameters)}


@cache
def _usual_retries() -> list[Any]:
    """Return the `retry` settings that redis-py gives a client by default."""
    return [library.Redis().get_retry() for library in (redis, redis.asyncio)]


class Endpoint:
    """One server's address, the settings with which to connect to it, and its pool of blocking connections."""

    def __init__(
        self, connection_class: type, given: dict[str, Any], max_connections: int, tokens: TokenWatch | None = None
    ) -> None:
        self.tokens = tokens  # if the client's credentials are streamed
        self.connection_class = connection_class
        self.settings: dict[str, Any] = {k: v for k, v in given.items() if not k.startswith(_NOT_COPIED)} | _FIXED
        self.db = int(given.get("db") or 0)
        self.address: tuple[str, int] = (given.get("host", "localhost"), int(given.get("port", 6379)))
        self.sentinel = "connection_pool" in given  # the address is then whatever Sentinel says
        self.longest_idle: float = given.get("health_check_interval") or 0  # a connection idle for longer is replaced
        timeout = given.get("socket_timeout") or _USUAL_TIMEOUT
        self.has_short_timeout = timeout < _USUAL_TIMEOUT  # the user wants to fail soon
        self.pool = SyncPool(max_connections)
        self.ref = weakref.ref(self)
        self._given = given

    def at(self, host: str, port: int) -> "Endpoint":
        """Return an endpoint with the same settings for another node of the cluster."""
        return Endpoint(self.connection_class, self._given | {"host": host, "port": port}, self.pool.limit, self.tokens)

    @cached_property
    def retry(self) -> Any:
        """The client's `retry`, if the user has chosen one."""
        retry = self._given.get("retry")
        return None if retry is None or retry in _usual_retries() else retry

    def connection(self, library: Any) -> Any:
        """Return a new, unopened redis-py connection. `library` is `redis` or `redis.asyncio`."""
        cls = self.connection_class
        if not issubclass(cls, library.connection.AbstractConnection):  # the client is of the other kind
            if self.sentinel or self.settings.get("redis_connect_func"):
                kind = "A Sentinel client" if self.sentinel else "A client with a redis_connect_func"
                raise ServerError(
                    f"{kind} serves only calls of its own kind, sync or async. "
                    "Connect with a client of the other kind, or with the primary's URL."
                )
            bases = {base.__name__ for base in cls.__mro__}
            cls = getattr(library.connection, next(name for name in _TRANSPORTS if name in bases))
        accepted = _parameters(cls)
        # A bare `object` is redis-py's marker for an argument that was not given.
        settings = {k: v for k, v in self.settings.items() if k in accepted and type(v) is not object}
        if issubclass(cls, library.connection.SSLConnection):
            tls.refuse_lost_settings(self.settings, accepted)
            if library is redis.asyncio and tls.checks_revocation(self.settings):
                settings["redis_connect_func"] = tls.login_after_revocation_check(lambda: self.connection(redis))
        return cls(**settings)

    @cached_property
    def database(self) -> tuple[Any, ...]:
        """A value that is equal for endpoints that lead to the same database."""
        if not self.sentinel:
            return (str(self), self.db)
        pool = self.settings["connection_pool"]
        watchers = sorted(str(endpoints_of(client)[0]) for client in pool.sentinel_manager.sentinels)
        return (str(self), self.db, *watchers, pool.is_master, self.connection_class)

    @cached_property
    def identity(self) -> tuple[Any, ...]:
        """A value that is equal for endpoints with the same database, the same user and the same TLS checks."""
        login = (value if isinstance(value, str | None) else id(value) for value in map(self.settings.get, _LOGIN))
        cls = self.connection_class  # a class of the user's own may log in as anyone
        checks = repr(sorted(tls.chosen_settings(self.settings).items()))
        return (self.database, *login, checks, cls.__name__ if cls.__module__.startswith("redis.") else cls)

    def __str__(self) -> str:
        if self.sentinel:
            return f"Sentinel's {self.settings['connection_pool'].service_name}"
        return str(self.settings.get("path") or f"{self.address[0]}:{self.address[1]}")


def endpoints_of(client: Any) -> list[Endpoint]:
    """Return the endpoints to which a redis-py client of any kind connects."""
    own = {}  # a cluster client puts a function of its own in the place of the user's
    if isinstance(client, redis.RedisCluster | redis.asyncio.RedisCluster):
        own["redis_connect_func"] = getattr(client, "user_on_connect_func", None)
        own["retry"] = None  # it is for following redirections
    if isinstance(client, redis.asyncio.RedisCluster):
        pools: list[Any] = list(client.nodes_manager.startup_nodes.values())
    elif isinstance(client, redis.RedisCluster):
        primaries = client.nodes_manager.get_nodes_by_server_type("primary")
        pools = [client.get_redis_connection(node).connection_pool for node in primaries]
    else:
        pools = [client.connection_pool]
    return [
        Endpoint(pool.connection_class, pool.connection_kwargs | own, pool.max_connections, watch_tokens(pool))
        for pool in pools
    ]
