"""The two ways to answer a statement: by one query, or in SQLite."""

import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from rlj_om.api.queries.query import Rows
from rlj_om.api.rows import UniqueNames
from rlj_om.errors import LimitError, QueryError
from rlj_om.statements import inference, queries, types
from rlj_om.statements.binding.binder import Binder
from rlj_om.statements.limits import StatementBudget, StatementLimits
from rlj_om.statements.pushdown import loading, split
from rlj_om.statements.pushdown.filters import Pushdown, push_down
from rlj_om.statements.pushdown.verbatim import VerbatimStatement
from rlj_om.statements.queries import Parameters
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.sqlite.database import Database, Row
from rlj_om.statements.sqlite.render import RenderedSql, Renderer
from rlj_om.statements.syntax import parser
from rlj_om.statements.syntax.nodes import ResultColumn
from rlj_om.statements.syntax.tokens import StatementRefused
from rlj_om.statements.tables import TableDirectory
from rlj_om.statements.types import SqlType
from rlj_om.wire.effects import Compute, Op


class StatementPlan(ABC):
    def __init__(self, names: list[str], models: list[Any]) -> None:
        self.names = names
        self.models = models
        self.ordered = True
        self.limits = StatementLimits()
        self.in_files: Callable[[], StatementPlan] | None = (
            None  # the plan for when the planner would hold too many rows
        )

    @abstractmethod
    def _run(
        self, sink: queries.Sink, instant: queries.Instant, budget: StatementBudget, streaming: bool
    ) -> Op[None]: ...

    @abstractmethod
    def explain(self) -> Op[str]: ...

    def feed(self, sink: queries.Sink, instant: queries.Instant = None, streaming: bool = True) -> Op[None]:
        """Run the statement within its limits, and hand its results to `sink`."""
        budget = StatementBudget(self.limits)
        try:
            return (yield from budget.timed(self._run(sink, instant, budget, streaming)))
        except queries.TooManyRows:  # no row has left yet: a step that holds rows is done before any goes on
            assert self.in_files
        yield from budget.timed(self.in_files()._run(sink, instant, budget, streaming))

    def rows(self, instant: queries.Instant = None) -> Op[list[Row]]:
        found: list[Row] = []
        yield from self.feed(queries.collector(found), instant, streaming=False)
        return found


class SingleQueryPlan(StatementPlan):
    """The planner runs the whole statement."""

    def __init__(self, names: list[str], found: list[SqlType], query: Rows[Any], models: list[Any]) -> None:
        super().__init__(names, models)
        self.query = query
        # So that a result is the same whichever way it came.
        self._convert = _converter([types.chained(own.store, own.restore) if own.lossy else None for own in found])

    def _run(self, sink: queries.Sink, instant: queries.Instant, budget: StatementBudget, streaming: bool) -> Op[None]:
        if streaming:
            yield from queries.feed(self.query, lambda rows: sink(self._convert(rows)), instant)
        else:
            rows = yield from queries.all_rows(self.query, instant, budget.hold_results)
            yield from sink(self._convert(rows))

    def explain(self) -> Op[str]:
        return queries.explain(self.query)


class SqlitePlan(StatementPlan):
    """Queries fill a temporary database, and SQLite runs the rest."""

    def __init__(self, names: list[str], found: list[SqlType], pushdown: Pushdown, sql: RenderedSql) -> None:
        super().__init__(names, pushdown.models)
        self.pushdown = pushdown
        self.text, self.parameters = sql
        self._convert = _converter([own.restore for own in found])

    def _run(self, sink: queries.Sink, instant: queries.Instant, budget: StatementBudget, streaming: bool) -> Op[None]:
        with ExitStack() as stack:
            loader = yield from loading.load(
                self.pushdown, instant, lambda: stack.enter_context(closing(Database(budget)))
            )
            database = loader.database

            def start() -> None:
                database.start_watchdog()
                loader.index()
                database.start(self.text, self.parameters)

            yield Compute(start)
            more = True
            while more:
                page = Compute(database.fetch)
                yield page
                rows, more = page.result
                rows = self._convert(rows)
                yield from sink(rows if streaming else budget.hold_results(rows))

    def explain(self) -> Op[str]:
        with closing(Database()) as database:
            loader = loading.TableLoader(self.pushdown, database)
            loader.index()
            steps = database.all(f"EXPLAIN QUERY PLAN {self.text}", self.parameters)
        lines = []
        for source, read in self.pushdown.reads.items():
            lines.append(f"From Redis, into {loader.names[source]}:")
            lines.append(textwrap.indent((yield from queries.explain(read.query.select(*read.fields.values()))), "  "))
            for supplier, target in dict.fromkeys(self.pushdown.links):
                if target.source is source:
                    ours, theirs = read.fields[target], self.pushdown.reads[supplier.source].fields[supplier]
                    lines.append(f"  Or only the rows whose {ours} is a {theirs}, if few of those are read first")
        lines.append("In SQLite:")
        depths = {0: 0}
        for number, parent, _, words in steps:
            depths[number] = depths.get(parent, 0) + 1
            lines.append("  " * depths[number] + words)
        return "\n".join(lines)

    def check(self) -> set[tuple[str, str]]:
        """Have SQLite compile the statement, to find a mistake before any row is read. Return the columns it reads."""
        with closing(Database()) as database:
            loading.TableLoader(self.pushdown, database)
            database.start(f"EXPLAIN QUERY PLAN {self.text}", self.parameters)
        return database.columns_read

    def names_in_sqlite(self) -> list[str]:
        """Return the names that SQLite gives the results, without running the statement."""
        with closing(Database()) as database:
            loading.TableLoader(self.pushdown, database)
            return database.start(f"SELECT * FROM ({self.text}) LIMIT 0", self.parameters)


def plan(text: str, parameters: Parameters, tables: TableDirectory) -> StatementPlan:
    """Return the plan for a statement, or raise QueryError."""
    try:
        return parsed_plan(text, parameters, tables)
    except (StatementRefused, LimitError):
        raise
    except (QueryError, RecursionError) as error:
        problem = error
    reason = problem if isinstance(problem, QueryError) else "The statement is nested too deeply."
    try:
        verbatim = VerbatimStatement(parser.opening(text).body, parameters, tables)
        staged = SqlitePlan([], [], verbatim.pushdown, verbatim.sql)
        misread = next(verbatim.misread(staged.check()), None)
        if not misread:
            staged.names = staged.names_in_sqlite()
            return staged
    except QueryError as refusal:
        raise problem if isinstance(problem, QueryError) else refusal from None
    raise QueryError(f"{reason} SQLite cannot be left to run it alone, because it would misread {misread}.")


def parsed_plan(text: str, parameters: Parameters, tables: TableDirectory, planner: bool = True) -> StatementPlan:
    """Without `planner`, the queries only pick each table's rows."""
    parsed = parser.parse(text)
    binder = Binder(tables, parsed.placeholders.values(parameters), evaluate, len(text))
    select = binder.select(parsed.select, None, {})
    names = _names(select.cores[0].results)
    found: StatementPlan
    if planner and (query := split.whole(select)) is not None:
        found = SingleQueryPlan(names, select.types, query, split.models_in(select))
    else:
        # The planner's sums do not tell whether SQLite's would be integers or floats.
        may_lift = planner and not inference.writes_calculated_decimal(select)
        pushdown = push_down(select, split.lift(select) if may_lift else [])
        renderer = Renderer(loading.table_names(pushdown), pushdown.with_keys)
        found = SqlitePlan(names, select.types, pushdown, renderer.finished(renderer.select(select)))
        found.check()
    found.ordered, found.in_files = bool(select.order), partial(parsed_plan, text, parameters, tables, planner=False)
    return found


def _names(results: list[ResultColumn]) -> list[str]:
    """No two are the same."""
    counts = Counter(result.name for result in results)
    free = UniqueNames()
    return [free(f"{r.table}.{r.name}" if r.table and counts[r.name] > 1 else r.name) for r in results]


def _converter(functions: list[Callable[[Any], Any] | None]) -> Callable[[list[Row]], list[Row]]:
    def convert(rows: list[Row]) -> list[Row]:
        if not (rows and any(functions)):
            return rows
        return list(zip(*map(types.each, functions, zip(*rows, strict=True)), strict=True))

    return convert
