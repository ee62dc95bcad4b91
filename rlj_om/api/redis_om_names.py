"""The names that programs import from redis-om, beside its models and errors, with their meaning here."""

import importlib
import os
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import redis

from rlj_om.api.connection import default_client
from rlj_om.api.maintenance import amigrate, migrate
from rlj_om.api.queries.query import Query, Rows


def get_redis_connection(**options: Any) -> redis.Redis:
    """Return the models' default client or, given redis-py's options, a new one that decodes replies."""
    if not options:
        client: redis.Redis = default_client()
        return client
    options.setdefault("decode_responses", True)
    url = options.pop("url", None if "host" in options else os.environ.get("REDIS_OM_URL"))
    return redis.Redis.from_url(url, **options) if url else redis.Redis(**options)


def _has_command(client: Any, name: str) -> bool:
    # As one word, redis-py leaves the reply unparsed. Its parser fails on an unknown command.
    return any((client or default_client()).execute_command("COMMAND INFO", name))


def has_redis_json(conn: Any = None) -> bool:
    """Say whether the server has RedisJSON. Models work without it."""
    return _has_command(conn, "JSON.SET")


def has_redisearch(conn: Any = None) -> bool:
    """Say whether the server has RediSearch. Queries work without it."""
    return _has_command(conn, "FT.SEARCH")


class Migrator:
    """Runs `migrate()`, under redis-om's name. `module` names a package to import first, with all its modules.

    `conn` has no effect: each model is migrated on the server that holds its rows.
    """

    def __init__(self, module: str | None = None, conn: Any = None) -> None:
        self.module = module
        self.migrations: list[str] = []

    def _import_models(self) -> None:
        if not self.module:
            return
        path = getattr(importlib.import_module(self.module), "__path__", [])
        for found in pkgutil.walk_packages(path, f"{self.module}."):
            importlib.import_module(found.name)

    def detect_migrations(self) -> None:
        """Put the steps that `run` would take in `migrations`."""
        self._import_models()
        self.migrations = migrate(dry_run=True)

    async def adetect_migrations(self) -> None:
        """Do as `detect_migrations` does, without blocking the event loop."""
        self._import_models()
        self.migrations = await amigrate(dry_run=True)

    def run(self) -> None:
        """Migrate every model, and put the steps that were taken in `migrations`."""
        self._import_models()
        self.migrations = migrate()

    async def arun(self) -> None:
        """Do as `run` does, without blocking the event loop."""
        self._import_models()
        self.migrations = await amigrate()


if TYPE_CHECKING:
    FindQuery = Query
else:

    class _AnyQuery(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, Rows)

    class FindQuery(Query, metaclass=_AnyQuery):
        """What `find` returns. Calling it builds the same query from its parts."""

        def __new__(
            cls,
            expressions: Sequence[Any],
            model: Any,
            knn: Any = None,
            offset: int = 0,
            limit: int | None = None,
            page_size: int | None = None,
            sort_fields: Sequence[str] | None = None,
        ) -> Query[Any]:
            query = model.find(*expressions, knn=knn)
            return query.copy(offset=offset or None, limit=limit, sort_fields=sort_fields or ())
