"""The temporary SQLite database in which a statement is finished."""

import marshal
import signal
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rlj_om.errors import LimitError, QueryError
from rlj_om.scratch_file import temporary_database
from rlj_om.statements import functions
from rlj_om.statements.types import Type, each

Row = tuple[Any, ...]

_PAGE_ROWS, _PAGE_BYTES, _STEP = 2000, 4_000_000, 20
_CACHE = 16_000  # kilobytes, beyond which tables and sorts go to files
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)


@contextmanager
def _interruptible(connection: sqlite3.Connection) -> Iterator[None]:
    """sqlite3 drops what is raised in a callback, so Ctrl-C stops the statement, and is raised after it."""
    handler = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    raised: list[BaseException] = []

    def postponing(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            connection.interrupt()

    signal.signal(signal.SIGINT, postponing)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is postponing:  # a handler may have put another in its place
            signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised[0] from None


class Database:
    def __init__(self) -> None:
        self._connection = temporary_database(_CACHE)
        self._lock = threading.Lock()  # a cancelled task closes it while another thread may be at work in it
        self.columns_read: set[tuple[str, str]] = set()
        functions.register(self._connection)
        self._connection.set_progress_handler(lambda: None, 100_000)  # lets Python run signals' handlers

    @contextmanager
    def _working(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _interruptible(self._connection):
            try:
                yield self._connection
            except OverflowError:
                raise LimitError("SQLite cannot hold an integer beyond 64 bits. Use a Decimal field.") from None
            except (sqlite3.Error, ValueError) as error:
                if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                    raise QueryError("The statement was interrupted.") from None
                raise QueryError(f"SQLite refuses the statement: {error}.") from None

    def execute(self, command: str) -> None:
        with self._working() as connection:
            connection.execute(command)

    def create(self, table: str, columns: Sequence[str]) -> None:
        self.execute(f"CREATE TABLE {table} ({', '.join(columns)})")

    def insert(self, table: str, columns: Sequence[Sequence[Any]], found: Sequence[Type]) -> None:
        """Takes fields' values, column by column. A row whose key is there already is left out."""
        stored = [each(own.store, values) for values, own in zip(columns, found, strict=True)]
        with self._working() as connection:
            command = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(stored))})"
            connection.executemany(command, zip(*stored, strict=True))

    def query(self, text: str, parameters: Any = ()) -> sqlite3.Cursor:
        """Starts a statement, which may only read the tables that were created here."""
        with self._working() as connection:
            connection.set_authorizer(self._authorize)
            try:
                return connection.execute(text, parameters)
            finally:
                connection.set_authorizer(None)

    def fetch(self, cursor: sqlite3.Cursor) -> tuple[list[Row], bool]:
        """A page of results, and whether more may follow."""
        rows: list[Row] = []
        size = 0
        with self._working():
            while len(rows) < _PAGE_ROWS and size < _PAGE_BYTES:
                rows += (some := cursor.fetchmany(_STEP))
                if len(some) < _STEP:
                    return rows, False
                size += len(marshal.dumps(some, 2))  # the quickest way to weigh them
        return rows, True

    def all(self, text: str, parameters: Any = ()) -> list[Row]:
        cursor = self.query(text, parameters)
        with self._working():
            return cursor.fetchall()

    def _authorize(self, action: int, table: Any, column: Any, schema: Any, _view: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            self.columns_read.add((table, column))
            allowed = not table.lower().startswith(("sqlite_", "pragma_", "dbstat"))
            allowed |= (table, column) == ("sqlite_master", "ROWID")
        elif action == sqlite3.SQLITE_FUNCTION:
            allowed = column not in ("load_extension", "fts3_tokenizer")
        else:  # SQLite asks to update its schema when it first meets a table-valued function, and never does
            allowed = action in _READING or (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def close(self) -> None:
        self._connection.interrupt()
        with self._lock:
            self._connection.close()
