"""The temporary SQLite database in which a statement is finished."""

import marshal
import signal
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from rlj_om.errors import LimitError, QueryError
from rlj_om.scratch_file import temporary_database
from rlj_om.statements import limits
from rlj_om.statements.limits import StatementBudget
from rlj_om.statements.sqlite import functions
from rlj_om.statements.sqlite.watchdog import WATCHDOG
from rlj_om.statements.types import SqlType, convert_column

Row = tuple[Any, ...]

_PAGE_ROWS, _PAGE_BYTES = 2000, 4_000_000
_SMALL_ROW_BYTES, _SMALL_ROWS_AT_ONCE = 10_000, 20  # larger rows are fetched and weighed one by one
_SMALL_PAGES = 64  # of a database that is worth emptying and using again
_SMALL_ROWS = 500  # in all its tables. With so few, no plan that uses the indexes is slow
_VALUES_IN_AN_INSERT = 200
_CACHE_KILOBYTES = 16_000  # kilobytes, beyond which tables and sorts go to files
_INTERRUPTED = "The statement was interrupted."
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)


@contextmanager
def _interruptible(connection: sqlite3.Connection) -> Iterator[None]:
    """Let Ctrl-C stop the SQLite statement that runs in the block, and raise it at the block's end.

    This is needed because sqlite3 drops an exception that is raised in a callback.
    """
    handler = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    raised: list[BaseException] = []

    def postponing(*arguments: Any) -> None:
        """Run the signal's own handler. If that raises, keep the exception and stop SQLite."""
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
    """A private SQLite database. One thread at a time works in it, and any thread may close it."""

    def __init__(self, budget: StatementBudget | None = None) -> None:
        self._connection = temporary_database(_CACHE_KILOBYTES)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.MAX_VALUE_BYTES)
        self._cursor = self._connection.cursor()
        self.budget = budget
        self._state = threading.RLock()  # guards the flags below, and is never held while SQLite runs a statement
        self._busy = False
        self._stop_reason: QueryError | None = None
        self._close_wanted = False
        self._is_closed = False
        self.tables: list[str] = []  # the quoted names of those that have been created
        self._indexes: set[tuple[str, str]] = set()
        self._rows_inserted = 0
        self._authorized = ""  # the last statement that was found to be allowed
        self.columns_read: set[tuple[str, str]] = set()
        functions.register(self._connection)
        self._connection.set_progress_handler(self._must_stop, 100_000)  # it also lets Python run signals' handlers

    def _must_stop(self) -> bool:
        """Check the budget, and say whether the work in hand has to end."""
        if self.budget and not self._stop_reason:
            try:
                self.budget.check_time()
                self.budget.check_temp_space()
            except LimitError as error:
                self._stop_reason = error
        return self._stop_reason is not None

    def start_watchdog(self) -> None:
        """Check the budget by the clock too. The progress handler counts instructions, and some take long."""
        WATCHDOG.add(self._interrupt_if_over_budget)

    def _interrupt_if_over_budget(self) -> None:
        with self._state:
            if self._busy and self._must_stop():
                self._connection.interrupt()

    @contextmanager
    def _in_use(self) -> Iterator[sqlite3.Connection]:
        """Lend the connection, and turn SQLite's errors into ours."""
        with self._state:
            self._must_stop()
            if self._stop_reason:
                raise self._stop_reason
            self._busy = True
        try:
            with _interruptible(self._connection):
                yield self._connection
        except (sqlite3.Error, ValueError, OverflowError) as error:
            raise self._stop_reason or _as_query_error(error) from None
        finally:
            with self._state:
                self._busy = False
                if self._close_wanted:
                    self.close()

    def execute(self, command: str) -> None:
        """Run one of our own commands, such as CREATE INDEX, which is not checked as a user's statement is."""
        with self._in_use() as connection:
            connection.execute(command)

    def create(self, table: str, columns: Sequence[str]) -> None:
        """Create a table from its quoted name and the definitions of its columns."""
        self.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        self.tables.append(table)

    def index(self, wanted: set[tuple[str, str]]) -> None:
        """Index these columns, each given after its table, and have SQLite weigh the indexes unless rows are few."""
        for table, column in sorted(wanted - self._indexes):
            self.execute(f'CREATE INDEX "rlj index {len(self._indexes)}" ON {table} ({column})')
            self._indexes.add((table, column))
        if self._rows_inserted > _SMALL_ROWS:
            self.execute("ANALYZE")

    def insert(self, table: str, columns: Sequence[Sequence[Any]], column_types: Sequence[SqlType]) -> None:
        """Insert fields' values, given column by column. A row whose key is there already is left out."""
        stored = [
            convert_column(sql_type.store, values) for values, sql_type in zip(columns, column_types, strict=True)
        ]
        with self._in_use() as connection:
            command, row = f"INSERT OR IGNORE INTO {table} VALUES ", f"({', '.join('?' * len(stored))})"
            rows, at_once = zip(*stored, strict=True), max(_VALUES_IN_AN_INSERT // len(stored), 1)
            if batches := len(stored[0]) // at_once:  # a statement costs several times what one more row does
                values = (list(chain.from_iterable(islice(rows, at_once))) for _ in range(batches))
                self._rows_inserted += connection.executemany(command + ", ".join([row] * at_once), values).rowcount
            self._rows_inserted += connection.executemany(command + row, rows).rowcount

    def start(self, text: str, parameters: Sequence[Any] = ()) -> list[str]:
        """Start a statement, which may only read the tables that were created here. Return its results' names."""
        with self._in_use() as connection:
            if text == self._authorized:  # setting an authorizer would have SQLite compile it again
                self._cursor.execute(text, parameters)
            else:
                connection.set_authorizer(self._authorize)
                try:
                    self._cursor.execute(text, parameters)
                finally:
                    connection.set_authorizer(None)
                self._authorized = text
            return [name for name, *_ in self._cursor.description]

    def fetch(self) -> tuple[list[Row], bool]:
        """Return a page of the started statement's results, and whether more may follow."""
        rows: list[Row] = []
        page_bytes, wanted = 0, 1
        with self._in_use():
            while len(rows) < _PAGE_ROWS and page_bytes < _PAGE_BYTES:
                fetched = self._cursor.fetchmany(wanted)
                rows += fetched
                if len(fetched) < wanted:
                    return rows, False
                fetched_bytes = len(marshal.dumps(fetched, 2))  # the quickest way to weigh them
                page_bytes += fetched_bytes
                wanted = _SMALL_ROWS_AT_ONCE if fetched_bytes < wanted * _SMALL_ROW_BYTES else 1
        return rows, True

    def all(self, text: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """Run a statement that only reads, and return all its results."""
        self.start(text, parameters)
        with self._in_use():
            return self._cursor.fetchall()

    def _authorize(self, action: int, table: Any, column: Any, schema: Any, _view: Any) -> int:
        """Tell SQLite whether a statement may do something: only read our tables and call harmless functions.

        Each column that is read is noted in `columns_read`. For a function, SQLite passes its name as `column`.
        """
        if action == sqlite3.SQLITE_READ:
            self.columns_read.add((table, column))
            allowed = not table.lower().startswith(("sqlite_", "pragma_", "dbstat"))
            allowed |= (table, column) == ("sqlite_master", "ROWID")
        elif action == sqlite3.SQLITE_FUNCTION:
            allowed = column not in ("load_extension", "fts3_tokenizer")
        else:  # SQLite asks to update its schema when it first meets a table-valued function, and never does
            allowed = action in _READING or (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def empty_if_small(self) -> bool:
        """End a run whose results have all been fetched. Return whether its tables, now empty, can serve another."""
        WATCHDOG.remove(self._interrupt_if_over_budget)
        with self._state:
            self.budget = None
            if self._busy or self._stop_reason or self._rows_inserted > _SMALL_ROWS:
                return False
        with self._in_use() as connection:
            if connection.execute("pragma page_count").fetchall()[0][0] > _SMALL_PAGES:
                return False
            for table in self.tables:
                connection.execute(f"DELETE FROM {table}")
        self._rows_inserted = 0
        return True

    def close(self) -> None:
        """Close the database without waiting. A thread at work in it is stopped, and closes it on its way out."""
        with self._state:
            self._close_wanted = True
            self._stop_reason = self._stop_reason or QueryError(_INTERRUPTED)
            if self._busy:
                self._connection.interrupt()
                self.start_watchdog()  # SQLite forgets an interrupt that comes before it has begun, so repeat it
            elif not self._is_closed:
                WATCHDOG.remove(self._interrupt_if_over_budget)
                self._is_closed = True
                self._cursor.close()
                self._connection.close()


def _as_query_error(error: Exception) -> QueryError:
    """Return our error for one that sqlite3 raised."""
    code = getattr(error, "sqlite_errorcode", None)
    if isinstance(error, OverflowError):
        return LimitError("SQLite cannot hold an integer beyond 64 bits. Use a Decimal field.")
    if code == sqlite3.SQLITE_TOOBIG:
        return LimitError(f"A value or a row in a statement may have at most {limits.MAX_VALUE_BYTES:,} bytes.")
    if code == sqlite3.SQLITE_FULL:
        return LimitError("The disk for the statement's temporary files is full. Set TMPDIR to a larger one.")
    if code == sqlite3.SQLITE_INTERRUPT:
        return QueryError(_INTERRUPTED)
    return QueryError(f"SQLite refuses the statement: {error}.")
