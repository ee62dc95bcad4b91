"""The public ways to run SQL: `sql`, `asql`, `Statement` and `sql_tables`."""

import sys
from collections.abc import AsyncGenerator, Generator, Iterable
from copy import copy
from typing import TYPE_CHECKING, Any

from rlj_om.api.arrow_columns import require_pyarrow, table_of_kinds
from rlj_om.api.rows import row_type
from rlj_om.changes.waiting import async_items_of, items_of
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.limits import DEFAULT_TEMP_BYTES, StatementLimits
from rlj_om.statements.queries import Block, Parameters, current
from rlj_om.wire.drivers import aiterate, arun, iterate, run
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Emit, Op

if TYPE_CHECKING:
    from rlj_om.api.models.model import RedisModel

_ROWS_BETWEEN_YIELDS = 10_000  # rows

Models = Iterable["type[RedisModel]"] | None


def _callers_variables() -> list[dict[str, Any]]:
    """Return the local and global variables of the nearest caller outside this library."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rlj_om."):
        frame = frame.f_back
    return [frame.f_locals, frame.f_globals]


class Statement:
    """A SELECT, in SQLite's dialect, over the tables of `models`, or else of every model that is defined.

    Making one checks it, and sends nothing. Its results are named tuples, from one instant. A run raises LimitError
    once it has taken `timeout` seconds, or `max_temp_bytes` of temporary files.
    """

    def __init__(
        self,
        statement: str,
        parameters: Parameters = (),
        *,
        models: Models = None,
        timeout: float | None = None,
        max_temp_bytes: int = DEFAULT_TEMP_BYTES,
    ) -> None:
        from rlj_om.statements import plan_cache, tables  # a program that runs no SQL does not wait for these

        if not isinstance(statement, str):
            raise QueryError(f"A statement is text, not a {type(statement).__name__}.")
        self._plan = plan_cache.plan(statement, parameters, tables.TableDirectory(models, _callers_variables))
        self._plan.limits = StatementLimits(timeout, max_temp_bytes)
        self._source = (statement, copy(parameters), timeout, max_temp_bytes)
        self.explains = self._plan.explains
        """Whether it starts with EXPLAIN, so that its results are the lines of `explain()`."""
        self.columns: list[str] = ["plan"] if self.explains else self._plan.names
        """The names of its results. No two are the same."""

    def _named(self, rows: Iterable[Any]) -> list[Any]:
        """Return rows as named tuples."""
        return list(map(row_type(tuple(self.columns)), rows))

    def _all(self, block: Block | None) -> Op[list[Any]]:
        """Return all the results, inside the given transaction if that is still the open one."""
        plan = self._plan
        if self.explains:
            lines = (yield from plan.explain()).splitlines()
            return self._named((line,) for line in lines)
        rows: list[Any]
        if block and current() is block and plan.models:
            rows = yield from queries.in_block(block, plan.models, plan.rows, plan.ordered)
        else:
            rows = yield from plan.rows()
        for start in range(0, len(rows), _ROWS_BETWEEN_YIELDS):
            rows[start : start + _ROWS_BETWEEN_YIELDS] = self._named(rows[start : start + _ROWS_BETWEEN_YIELDS])
            yield YIELD_TO_LOOP
        return rows

    def _stream(self) -> Op[None]:
        """Emit the results a page at a time or, in a transaction, all at once."""

        def emit(rows: list[Any]) -> Op[None]:
            yield Emit(self._named(rows))

        block = current()
        if self.explains or block:  # a commit rechecks the whole answer
            yield Emit((yield from self._all(block)))
        else:
            yield from self._plan.feed(emit)

    def _arrow_table(self, block: Block | None) -> Op[Any]:
        require_pyarrow()
        rows = yield from self._all(block)
        table = Compute(lambda: table_of_kinds(self.columns, [] if self.explains else self._plan.result_kinds, rows))
        yield table
        return table.result

    def all(self) -> list[Any]:
        """Run the statement, and return its results as a list of named tuples."""
        return run(self._all(current()))

    async def aall(self) -> list[Any]:
        """Do what `all` does, and wait for SQLite in a thread."""
        return await arun(self._all(current()))

    def stream(self) -> Generator[Any, None, None]:
        """Run the statement, and yield its results as they come. Outside a transaction, memory use is bounded."""
        return iterate(self._stream())

    def astream(self) -> AsyncGenerator[Any, None]:
        """Do what `stream` does, for `async for`."""
        return aiterate(self._stream())

    def _watcher(self) -> queries.Watcher:
        plan = self._plan
        models = [] if self.explains else plan.models
        return queries.watcher_of(models, plan.rows, plan.ordered, self._source, self._named)

    def watch(self) -> Generator[list[Any], None, None]:
        """Yield the results as a list, and again whenever a commit or an expiry has changed them. It never ends."""
        return items_of(self._watcher())

    def awatch(self) -> AsyncGenerator[list[Any], None]:
        """Do what `watch` does, for `async for`."""
        return async_items_of(self._watcher())

    def to_arrow(self) -> Any:
        """Run the statement, and return its results as a `pyarrow.Table`. It needs pyarrow."""
        return run(self._arrow_table(current()))

    async def ato_arrow(self) -> Any:
        """Do what `to_arrow` does, without blocking the event loop."""
        return await arun(self._arrow_table(current()))

    def explain(self) -> str:
        """Describe what is read from Redis, through which indexes, and what is left to SQLite."""
        return run(self._plan.explain())

    async def aexplain(self) -> str:
        """Do what `explain` does, without blocking the event loop on Redis."""
        return await arun(self._plan.explain())


def sql(
    statement: str,
    parameters: Parameters = (),
    *,
    models: Models = None,
    timeout: float | None = None,
    max_temp_bytes: int = DEFAULT_TEMP_BYTES,
) -> list[Any]:
    """Return the results of a SELECT, as named tuples. `parameters` is a list for `?`, or a dict for `:name`.

    It raises LimitError once it has taken `timeout` seconds, or `max_temp_bytes` of temporary files.
    """
    return Statement(statement, parameters, models=models, timeout=timeout, max_temp_bytes=max_temp_bytes).all()


async def asql(
    statement: str,
    parameters: Parameters = (),
    *,
    models: Models = None,
    timeout: float | None = None,
    max_temp_bytes: int = DEFAULT_TEMP_BYTES,
) -> list[Any]:
    """Do what `sql` does, and wait for SQLite in a thread."""
    return await Statement(statement, parameters, models=models, timeout=timeout, max_temp_bytes=max_temp_bytes).aall()


def sql_tables(models: Models = None) -> dict[str, dict[str, str]]:
    """Return the tables that a statement can name, each with its columns and the kinds of value that they hold."""
    from rlj_om.statements.tables import TableDirectory

    found = sorted(TableDirectory(models).all, key=lambda table: table.name)
    return {table.name: {column.name: column.type.kind for column in table.columns} for table in found}
