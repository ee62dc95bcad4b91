"""Every error the library raises.

RljError
├── NotFoundError       no such row (also redis-om's NotFoundError)
├── ConflictError       the row changed after it was read
│   └── DeletedError    it was deleted (also a NotFoundError)
├── IntegrityError      a constraint refused the write
│   ├── ForeignKeyError
│   └── UniqueError
├── QueryError          a query or call that makes no sense (also redis-om's QueryNotSupportedError, QuerySyntaxError)
│   ├── LimitError      past a limit on size or time
│   ├── NotLoadedError  a relation that was not included (also an AttributeError)
│   └── PartitionError  cannot be atomic across cluster slots
├── SchemaError         a model, or what is stored, is not as it must be (also redis-om's RedisModelError)
│   └── StorageError    a value that would not read back equal
├── SnapshotError       a long read lost its instant
└── ServerError         the server refused
    └── UnreachableError  (also redis-py's ConnectionError)
"""

from collections.abc import Sequence
from typing import Any

import redis
import redis_om


class RljError(Exception):
    """The root of the library's errors. One that concerns a row says which, for a handler to act on."""

    def __init__(
        self, *args: Any, model: Any = None, fields: tuple[str, ...] = (), key: Any = None, value: Any = None
    ) -> None:
        super().__init__(*args)
        self.model = model
        """The row's class. For a foreign key it is the child's, even where deleting the parent was refused."""
        self.fields = fields
        """The names of the fields that broke a constraint, or that have changed."""
        self.key = key
        """The row's primary key."""
        self.value = value
        """The value that a constraint refused. For several fields it is a tuple."""

    written: Sequence[Any] = ()
    """After a failed write in batches: the models that were done or, where none were given, their primary keys."""


class NotFoundError(RljError, redis_om.NotFoundError):
    """There is no such row."""


class ConflictError(RljError):
    """Another writer changed the row after it was read."""

    def __init__(self, *args: Any, stale: bool = False, **about: Any) -> None:
        super().__init__(*args, **about)
        self.stale = stale
        """Whether the model that was written is out of date, so that writing it again would fail again."""


class DeletedError(NotFoundError, ConflictError):
    """The row was deleted, or expired, after it was read."""


class IntegrityError(RljError):
    """The write would break a constraint, and changed nothing."""

    problems: Sequence[Any] = ()
    """From `migrate`: a `Problem` for each row that breaks a new constraint."""


class ForeignKeyError(IntegrityError):
    """The write would leave a row without its parent."""


class UniqueError(IntegrityError):
    """The write would give two rows the same unique value."""


class QueryError(RljError, TypeError, redis_om.QueryNotSupportedError, redis_om.QuerySyntaxError):
    """The query or call makes no sense."""


class ImpossibleKeyError(NotFoundError, QueryError):
    """No row can have this key, as it is not of the key's type. A handler of either base answers it rightly."""


class LimitError(QueryError):
    """A write, a row or a SQL statement is past one of the limits on size or time."""


class NotLoadedError(QueryError, AttributeError):
    """The relation was not included in the query that read the row."""


class PartitionError(QueryError):
    """The write spans cluster slots, so it cannot be atomic."""


class SchemaError(RljError, redis_om.RedisModelError):
    """A model is declared wrongly, or disagrees with what is stored."""


class StorageError(SchemaError, ValueError):
    """A value cannot be stored so that it reads back equal."""


class SnapshotError(RljError):
    """A read can no longer answer from the instant at which it began."""


class ServerError(RljError):
    """The server refused a command, or is set up unsafely."""


class UnreachableError(ServerError, redis.ConnectionError):
    """The server did not answer."""
