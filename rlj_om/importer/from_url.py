"""Opens a database on a server, by its SQLAlchemy URL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from rlj_om.importer.from_mysql import MySqlDatabase
from rlj_om.importer.from_postgresql import PostgreSqlDatabase
from rlj_om.importer.from_sqlalchemy import ReflectedDatabase
from rlj_om.importer.source import SourceDatabase, SourceError

_READERS: dict[str, Callable[[sa.Connection], SourceDatabase]] = {
    "postgresql": PostgreSqlDatabase,
    "mysql": MySqlDatabase,
    "mariadb": MySqlDatabase,
}


@contextmanager
def opened(url: str) -> Iterator[SourceDatabase]:
    """Connect, and yield the reader that suits the server. The driver's errors become SourceError."""
    engine = _engine(url)
    reader = _READERS.get(engine.dialect.name, ReflectedDatabase)
    # The known servers give one instant at this level without locking their writers out.
    level = "REPEATABLE READ" if engine.dialect.name in _READERS else "SERIALIZABLE"
    try:
        with engine.connect().execution_options(isolation_level=level) as connection:
            yield reader(connection)
    except sa.exc.DBAPIError as error:
        raise SourceError(f"{engine.url.set(query={})} cannot be read: {error.orig}") from None


def _engine(text: str) -> sa.Engine:
    """Return an engine for a URL, or raise a SourceError that does not show the password."""
    try:
        url = sa.make_url(text)
        if _READERS.get(url.get_backend_name()) is MySqlDatabase and url.get_driver_name() != "mariadbconnector":
            # In a narrower character set, the server would send a question mark for what it cannot spell.
            url = url.update_query_dict({"charset": "utf8mb4"})
        return sa.create_engine(url, poolclass=sa.NullPool)
    except ImportError as error:
        raise SourceError(f"The database's driver is not installed ({error}). Install it, or name another.") from None
    except (sa.exc.ArgumentError, ValueError):  # its message could hold the password
        raise SourceError("SQLAlchemy does not know this URL. One is postgresql+psycopg://user@host/shop.") from None
