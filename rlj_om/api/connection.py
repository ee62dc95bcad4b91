"""Decides which server, and which tenant's keys, a model uses."""

import asyncio
import inspect
import itertools
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

import redis
import redis.asyncio

from rlj_om.backends.store import Store
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import QueryError, ServerError
from rlj_om.schema import tenants
from rlj_om.schema.records.record import Backend
from rlj_om.schema.tables.table import Table
from rlj_om.transactions import frameworks
from rlj_om.wire import tracing
from rlj_om.wire.effects import Op
from rlj_om.wire.endpoint import endpoints_of
from rlj_om.wire.forks import after_fork
from rlj_om.wire.generator_blocks import OpenBlock, refuse_leaked_block
from rlj_om.wire.server import Server

T = TypeVar("T")
BackendChoice = Literal["auto", Backend]
_PlainClient = redis.Redis | redis.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster
if TYPE_CHECKING:  # these can be imported only with redis-py's circuit-breaker extra
    from redis.asyncio.multidb.client import MultiDBClient as AsyncMultiDBClient
    from redis.multidb.client import MultiDBClient

    Client = _PlainClient | MultiDBClient | AsyncMultiDBClient
else:
    Client = _PlainClient

_BACKEND_CHOICES = get_args(BackendChoice)
_DEFAULT_URL = "redis://localhost:6379"
_MOST_CONNECTIONS = 100  # servers and logins that keep their sockets open
_MOST_TENANTS = 2000  # whose tables' records stay cached
_MOST_PLANS = 10_000  # of all those together

# By database, user and tenant. Clients of one database share a catalog, so that their models can be joined.
_catalogs: "weakref.WeakValueDictionary[tuple[Any, ...], Catalog]" = weakref.WeakValueDictionary()


def _backend(choice: str = "auto") -> str:
    """Return the backend for new tables: the one given, or else that of `connect`, or else RLJ_BACKEND's."""
    if choice == "auto" and _default:
        choice = _default.backend
    if choice == "auto":
        choice = os.environ.get("RLJ_BACKEND") or "auto"
    if choice not in _BACKEND_CHOICES:
        raise QueryError(f"The backend (or RLJ_BACKEND) is 'auto', 'search' or 'buckets', not {choice!r}.")
    return choice


def _client_for(url: str) -> redis.Redis:
    """Return a client for a URL. The error for a bad URL never quotes it, as it may hold a password."""
    with suppress(ValueError):  # its message may quote the password
        parts = urlsplit(url)
        # A password that holds one of / ? # ends the address early, and would be taken for a host or a port.
        socket_path = parts.scheme == "unix" and (":" not in parts.netloc or "@" in parts.netloc)
        if socket_path or "@" not in parts.path + parts.fragment + parts.query.partition("=")[0]:
            return redis.Redis.from_url(url)
    raise ServerError(
        "A Redis URL looks like redis://[[user]:password@]host[:port][/db], with the password percent-encoded."
    )


class _Connection:
    """One database and login, with the catalog of its tables."""

    def __init__(self, target: str | Client, backend: str = "auto") -> None:
        self.target = target
        self.backend = backend
        if isinstance(target, str):
            target = _client_for(target)
        elif not isinstance(target, _PlainClient):
            raise QueryError(f"Connect with a URL or a redis-py client, not a {type(target).__name__}.")
        self._clients: dict[type, Any] = {}
        remap = getattr(getattr(target, "nodes_manager", None), "address_remap", None)
        self.server = Server(endpoints_of(target), remap)
        self.identity = self.server.seed.identity
        self.catalog = _catalogs.setdefault((self.identity, ""), Catalog(self.server, _backend))

    def catalog_for(self, tenant: str) -> Catalog:
        """Return the catalog of a tenant's tables, and mark that tenant as recently used."""
        key, server = (self.identity, tenant), self.catalog.server
        with _lock:
            if (catalog := _tenants.get(key)) is None:
                catalog = _tenants[key] = _catalogs.setdefault(key, Catalog(server, _backend, tenant))
            _tenants.move_to_end(key)
            if next(_uses) % 200 == 0:
                _forget_idle_tenants()
        if catalog.server is not server:
            catalog.server = server
            catalog.forget()
        return catalog

    @property
    def client(self) -> Any:
        """A redis-py client for the user's own commands.

        That a URL leads to a cluster is known only once a model has been used.
        """
        if not isinstance(self.target, str):
            return self.target
        cls = redis.RedisCluster if self.catalog.server.routes_to_nodes else redis.Redis
        if cls not in self._clients:
            self._clients[cls] = cls.from_url(self.target, decode_responses=True)
        return self._clients[cls]


class _FailoverConnection:
    """A MultiDBClient, which stands for whichever of its databases is in use."""

    def __init__(self, client: Any, backend: str) -> None:
        if not client.initialized and inspect.iscoroutinefunction(client.initialize):
            raise QueryError("An async MultiDBClient checks its databases only after `await client.initialize()`.")
        if not client.initialized:
            client.initialize()
        self.client = client
        self.backend = backend
        self.identity = (id(client),)
        self._members: dict[Any, _Connection] = {}

    def _active(self) -> _Connection:
        """Return the connection to the client's active database or, if that is failing, to a healthy one."""
        # It changes its own choice only when a command goes through it, and ours do not.
        database = self.client.command_executor.active_database
        if database.circuit.state.name != "CLOSED":
            healthy = (other for other, _ in self.client.get_databases() if other.circuit.state.name == "CLOSED")
            database = next(healthy, database)
        if database not in self._members:
            self._members[database] = _Connection(database.client)
        return self._members[database]

    @property
    def catalog(self) -> Catalog:
        return self._active().catalog

    @property
    def server(self) -> Server:
        return self._active().server

    def catalog_for(self, tenant: str) -> Catalog:
        return self._active().catalog_for(tenant)


_Target = _Connection | _FailoverConnection


def _open(target: str | Client, backend: str = "auto") -> _Target:
    """Make a new connection for a URL or a client. Nothing is sent."""
    several = any(cls.__name__ == "MultiDBClient" for cls in type(target).__mro__)
    return _FailoverConnection(target, backend) if several else _Connection(target, backend)


class _DefaultSetting:
    """The connection that `connect` has set, at the top level or in one `connected` block."""

    def __init__(self, connection: _Target | None) -> None:
        self.connection = connection
        self.process, self.thread = os.getpid(), threading.get_ident()
        self.task: object = None
        with suppress(RuntimeError):  # no loop is running
            self.task = asyncio.current_task()

    def runs_beside(self, new: "_DefaultSetting") -> bool:
        """Say whether this block's code can run while the new block is open, in another thread or task.

        Plain code that is running the new block's event loop cannot.
        """
        return self.process == new.process and (self.thread != new.thread or self.task not in (None, new.task))


_lock = threading.RLock()
_default: _Target | None = None  # that of the last of `_defaults`
_defaults = [_DefaultSetting(None)]
_chosen: ContextVar[_Target | None] = tenants.connection  # by `using`
_connections: OrderedDict[Any, _Target] = OrderedDict()  # those of `using`, REDIS_OM_URL and Meta.database
_tenants: OrderedDict[tuple[Any, ...], Catalog] = OrderedDict()
_uses = itertools.count(1)


def _forget_idle_tenants() -> None:
    """Drop the catalogs of the least recently used tenants until the caches are within their limits."""
    plans = sum(catalog.caches.size() for catalog in _tenants.values())
    while len(_tenants) > _MOST_TENANTS or plans > _MOST_PLANS:
        plans -= _tenants.popitem(last=False)[1].caches.size()


def _cached_connection(target: str | Client) -> _Target:
    """Return the cached connection for a URL or a client. Beyond the limit, close the least recently used."""
    key = target if isinstance(target, str) else id(target)
    try:
        _connections.move_to_end(key)
        return _connections[key]
    except KeyError:
        connection = _open(target)
    with _lock:
        _connections[key] = connection
        while len(_connections) > _MOST_CONNECTIONS:
            catalog = _connections.popitem(last=False)[1].catalog
            if not any(other and other.catalog is catalog for other in (_default, *list(_connections.values()))):
                catalog.server.close_idle()
    return connection


def _current() -> _Target:
    """Return the connection that `using` has chosen, or else `connect`, or else REDIS_OM_URL."""
    return _chosen.get() or _default or _cached_connection(os.environ.get("REDIS_OM_URL") or _DEFAULT_URL)


def connect(url_or_client: str | Client, backend: BackendChoice = "auto") -> None:
    """Set the server for every model that has no `Meta.database`. Nothing is sent until a model is used.

    `backend` applies to new tables. One that exists keeps its own.
    """
    _backend(backend)
    _defaults[-1].connection = _open(url_or_client, backend)
    _apply_default()


def _apply_default() -> None:
    """Make the connection of the latest `connect` or `connected` the default one."""
    global _default
    connection = _default = _defaults[-1].connection
    # It may be another server at an old address, or the same one with other settings.
    if connection and connection.catalog.server is not connection.server:
        connection.catalog.server = connection.server
        connection.catalog.forget()


@contextmanager
def connected(url_or_client: str | Client, backend: BackendChoice = "auto") -> Iterator[None]:
    """Set the server as `connect` does, for the length of a block.

    The setting holds for every thread and task. To choose a server for just one, see `using`.
    """
    _backend(backend)
    new = _open(url_or_client, backend)
    block = _DefaultSetting(new)
    with _lock:
        for other in _defaults[1:]:
            if other.runs_beside(block) and other.connection and other.connection.identity != new.identity:
                raise QueryError(
                    f"Another thread or task is in a connected() block for {other.connection.server}, and this one "
                    "would move it to another database or user. For one thread or task, use rlj_om.using(url)."
                )
        _defaults.append(block)
        _apply_default()
    try:
        yield
    finally:
        with _lock:
            _defaults.remove(block)
            _apply_default()


class _UsingBlock:
    """A block that chooses a connection and a tenant for the current thread or task.

    It is no decorator, since on an `async def` or a generator the block would end before the code has run.
    """

    def __init__(self, choose: Callable[[], dict[ContextVar[Any], Any]]) -> None:
        self._choose = choose
        self._opened: OpenBlock | None = None

    def __enter__(self) -> None:
        if self._opened:
            raise QueryError("This using() block is open already. Call using() for another.")
        frameworks.refuse_pooled_generator(frameworks.opening_package(), "using()")
        self._opened = OpenBlock(self._choose(), sys._getframe())

    def __exit__(self, kind: type | None, *failure: object) -> None:
        opened, self._opened = self._opened, None
        assert opened
        is_abandoned_generator = opened.is_generators and kind is GeneratorExit  # any task or thread may close one
        if not opened.close() and not is_abandoned_generator:
            raise QueryError(
                "A using() block ended in another thread or task than it began in, so it may not have covered the "
                "code between. Open it in the thread or task that runs that code, as an `async def` dependency does."
            )


def using(url_or_client: str | Client | None = None, *, prefix: str | None = None) -> AbstractContextManager[None]:
    """Choose a server, a key prefix or both, for this thread or task and the tasks that it starts.

    What is not given stays as it is. `prefix` goes before every model's own; a `Meta.database` outranks the server.
    """
    if url_or_client is None and prefix is None:  # as when a request lacks its tenant
        raise QueryError("using() takes a server, a prefix or both, and got neither.")

    def choose() -> dict[ContextVar[Any], Any]:
        values: dict[ContextVar[Any], Any] = {} if prefix is None else {tenants.current: tenants.checked(prefix)}
        if url_or_client is not None:
            values[_chosen] = _cached_connection(url_or_client)
        return values

    return _UsingBlock(choose)


def capture_choices() -> AbstractContextManager[None]:
    """Return a block that brings back, later, the server and tenant that `using` has chosen now."""
    choice: dict[ContextVar[Any], Any] = {_chosen: _chosen.get(), tenants.current: tenants.current.get()}
    return _UsingBlock(lambda: choice)


def default_client() -> Any:
    """Return a redis-py client for the server that models without a `Meta.database` use."""
    refuse_leaked_block()
    return _current().client


def catalog_of(table: Table) -> Catalog:
    """Return the catalog of the server and tenant that the table uses at this moment."""
    refuse_leaked_block()
    tracing.note_model(table.name)
    own, tenant = vars(table.meta).get("database"), tenants.current.get()
    connection = _current() if own is None else _cached_connection(own)
    return connection.catalog_for(tenant) if tenant else connection.catalog


def with_store(table: Table, use: Callable[[Store], Op[T]]) -> Op[T]:
    """Run `use` on the table's store, and again on the new one if the table has been migrated meanwhile."""
    catalog = catalog_of(table)

    def attempt() -> Op[T]:
        return (yield from use((yield from catalog.bind(table))))

    return catalog.with_retries(attempt)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it at the fork


after_fork(_new_lock)


def shared_catalog(tables: Iterable[Table]) -> Catalog:
    """Return the catalog that all of the tables use. Raise QueryError if they are in different databases."""
    first, *others = tables
    catalog = catalog_of(first)
    for table in others:
        if catalog_of(table) is not catalog:
            raise QueryError(
                f"{first.name} and {table.name} are in different databases, so they cannot share a query or a "
                "transaction. Give them the same Meta.database."
            )
    return catalog
