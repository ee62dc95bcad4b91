"""Chooses and runs one of the two ways to answer a statement: by one query of Redis, or in SQLite."""

import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from rlj_om.api.queries.query import Rows
from rlj_om.api.rows import UniqueNames
from rlj_om.errors import LimitError, QueryError
from rlj_om.statements import inference, queries, types
from rlj_om.statements.binding.binder import Binder
from rlj_om.statements.binding.constants import StatementConstants
from rlj_om.statements.limits import StatementBudget, StatementLimits
from rlj_om.statements.pushdown import batches, extremes, first_rows, loading, paging, selects, split, windows
from rlj_om.statements.pushdown.computed import ComputedFilter
from rlj_om.statements.pushdown.filters import Pushdown, push_down
from rlj_om.statements.pushdown.flattening import flatten_subqueries
from rlj_om.statements.pushdown.outer_joins import make_left_joins_inner
from rlj_om.statements.pushdown.verbatim import VerbatimStatement
from rlj_om.statements.queries import Parameters
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.sqlite.database import Database, Row
from rlj_om.statements.sqlite.render import RenderedSql, Renderer
from rlj_om.statements.sqlite.spare_databases import borrowed_database
from rlj_om.statements.syntax import parser
from rlj_om.statements.syntax.nodes import Expression, FromSource, ResultColumn, Select
from rlj_om.statements.syntax.tokens import StatementRefused
from rlj_om.statements.tables import TableDirectory
from rlj_om.statements.types import SqlType
from rlj_om.statements.variables import Bindings, Variables, with_first_values
from rlj_om.wire.effects import Compute, Op

Render = Callable[[Callable[[Expression], Expression]], RenderedSql]  # given what replaces a parameter's variables


class WrittenStatement(NamedTuple):
    """A statement as the caller gave it."""

    text: str
    parameters: Parameters
    tables: TableDirectory


class StatementPlan(ABC):
    """A way to answer one statement.

    `names` are those of its results, `models` are the ones that it reads, and `ordered` says whether it has ORDER BY.
    A plan that has `variables` is a template, which is never run. Each call runs a copy that `with_values` makes.
    """

    def __init__(self, names: list[str], models: list[Any]) -> None:
        self.names = names
        self.models = models
        self.ordered = True
        self.result_kinds: list[str] = []  # of its columns, where they are known
        self.limits = StatementLimits()
        self.explains = False  # the statement starts with EXPLAIN
        self.variables: Variables | None = None
        self.template: StatementPlan | None = None  # the plan that this is a copy of
        self.written: WrittenStatement | None = None  # to plan again, if the planner would hold too many rows

    def with_values(self, bindings: Bindings) -> Self:
        """Return a copy of this template for one call's values of its variables."""
        plan = copy(self)
        plan.variables, plan.template = None, self
        plan._take_values(bindings)
        return plan

    @abstractmethod
    def _take_values(self, bindings: Bindings) -> None: ...

    @abstractmethod
    def _run(
        self, sink: queries.Sink, snapshot: queries.OptionalSnapshot, budget: StatementBudget, streaming: bool
    ) -> Op[None]: ...

    @abstractmethod
    def explain(self) -> Op[str]: ...

    def feed(self, sink: queries.Sink, snapshot: queries.OptionalSnapshot = None, streaming: bool = True) -> Op[None]:
        """Run the statement within its limits, and hand its results to `sink`."""
        budget = StatementBudget(self.limits)
        try:
            return (yield from budget.timed(self._run(sink, snapshot, budget, streaming)))
        except queries.TooManyRows:  # no row has left yet: a step that holds rows is done before any goes on
            assert self.written
        plan_that_spills = parsed_plan(*self.written, use_planner=False)
        yield from budget.timed(plan_that_spills._run(sink, snapshot, budget, streaming))

    def rows(self, snapshot: queries.OptionalSnapshot = None) -> Op[list[Row]]:
        """Run the statement, and return all its results."""
        found: list[Row] = []
        yield from self.feed(queries.collector(found), snapshot, streaming=False)
        return found


class SingleQueryPlan(StatementPlan):
    """A plan in which one query of the Python API answers the whole statement."""

    def __init__(self, names: list[str], select: Select, query: Rows[Any]) -> None:
        super().__init__(names, split.models_in(select))
        self.select = select
        self.query = query
        # So that a result is the same whichever way it came.
        self._convert = _converter(
            [
                types.composed(sql_type.store, sql_type.restore) if sql_type.loses_field_type else None
                for sql_type in select.types
            ]
        )

    def _take_values(self, bindings: Bindings) -> None:
        self.query = split.paged(bindings.query(self.query), self.select, bindings.substituted)

    def _run(
        self, sink: queries.Sink, snapshot: queries.OptionalSnapshot, budget: StatementBudget, streaming: bool
    ) -> Op[None]:
        """Run the query, and hand its converted results to `sink`."""
        if streaming:
            yield from queries.feed(self.query, lambda rows: sink(self._convert(rows)), snapshot)
        else:
            rows = yield from queries.all_rows(self.query, snapshot, budget.hold_results)
            yield from sink(self._convert(rows))

    def explain(self) -> Op[str]:
        return queries.explain(self.query)


class SqlitePlan(StatementPlan):
    """A plan in which queries fill a temporary database, and SQLite runs the rest of the statement."""

    def __init__(self, names: list[str], result_types: list[SqlType], pushdown: Pushdown, render: Render) -> None:
        super().__init__(names, pushdown.models)
        self.pushdown = pushdown
        self.trial: first_rows.Trial | None = None
        self._render = render
        self._database_key = object()  # its copies share it, since they have the same tables
        self._render_filters: dict[ComputedFilter, Render] = {}
        self.text, self.parameters = render(with_first_values)
        self._convert = _converter([sql_type.restore for sql_type in result_types])

    def render_filters(self, renderer: Renderer) -> None:
        """Write the statements that give the values of the computed filters."""
        self._render_filters = {item: item.rendered(renderer) for item in self.pushdown.computed_filters}

    def _take_values(self, bindings: Bindings) -> None:
        reads = {source: read.with_values(bindings) for source, read in self.pushdown.reads.items()}
        filters = {item: render(bindings.substituted) for item, render in self._render_filters.items()}
        self.pushdown = replace(self.pushdown, reads=reads, computed_filters={**filters})
        self.parameters = self._render(bindings.substituted).parameters

    def _run(
        self, sink: queries.Sink, snapshot: queries.OptionalSnapshot, budget: StatementBudget, streaming: bool
    ) -> Op[None]:
        """Hand the statement's results to `sink`: from a trial if one is enough, and otherwise from all the rows."""

        def give(rows: list[Row]) -> Op[None]:
            if self.trial and self.trial.markers:
                rows = [row[: -self.trial.markers] for row in rows]
            rows = self._convert(rows)
            return sink(rows if streaming else budget.hold_results(rows))

        trial = self.trial
        while trial:
            rows: list[Row] = []
            cut_short = yield from self._load_and_run(
                trial.applied_to(self.pushdown), queries.collector(rows), snapshot, budget
            )
            results = trial.count_results(rows)
            if results == trial.limit or trial.source not in cut_short:
                return (yield from give(rows))
            trial = trial.following(results)
        yield from self._load_and_run(self.pushdown, give, snapshot, budget)

    def _load_and_run(
        self, pushdown: Pushdown, sink: queries.Sink, snapshot: queries.OptionalSnapshot, budget: StatementBudget
    ) -> Op[set[FromSource]]:
        """Load the tables, and hand `sink` SQLite's results a page at a time. Return the reads that were cut short."""
        with ExitStack() as stack:
            loader = yield from loading.load(
                pushdown, snapshot, lambda: stack.enter_context(borrowed_database(self._database_key, budget))
            )
            database = loader.database

            def start() -> tuple[list[Row], bool]:
                database.start_watchdog()
                loader.index()
                database.start(self.text, self.parameters)
                return database.fetch()

            page, more = Compute(start), True
            while more:
                yield page
                rows, more = page.result
                yield from sink(rows)
                page = Compute(database.fetch)
        return loader.cut_short

    def explain(self) -> Op[str]:
        """Describe each read from Redis, and then SQLite's own plan for the rest."""
        with closing(Database()) as database:
            loader = loading.TableLoader(self.pushdown, database)
            loader.index()
            steps = database.all(f"EXPLAIN QUERY PLAN {self.text}", self.parameters)
        lines = []
        for source, read in self.pushdown.reads.items():
            lines.append(f"From Redis, into {loader.names[source]}:")
            lines.append(textwrap.indent((yield from queries.explain(read.query.select(*read.fields.values()))), "  "))
            if read.first_rows and read.rows_to_pass:
                enough = f"if {read.rows_to_pass:,} of those pass SQLite's conditions"
                lines.append(f"  Or only the first {read.first_rows.most:,} rows, {enough}")
            elif read.first_rows:
                group = ", ".join(str(read.fields[column]) for column in read.first_rows.group)
                lines.append(f"  But only the first {read.first_rows.most:,} rows{group and ' of each '}{group}")
            if self.trial and self.trial.source is source:
                outcome = "settle the answer" if self.trial.empty_answer else "fill the limit"
                lines.append(f"  Or only the first {self.trial.first_rows.most:,} rows, if those {outcome}")
            if read.at_extremes:
                lines.append("  Or only the rows that have their group's extreme, if few groups are read first")
            if read.recursion:
                found_by, leads_to = read.fields[read.recursion.found_by], read.fields[read.recursion.leads_to]
                lines.append(f"  Or only the rows whose {found_by} is a {leads_to} so far, a level at a time")
            for computed in self.pushdown.computed_filters:
                if computed.target.source is source:
                    test = f"{read.fields[computed.target]} is {computed.operator}"
                    lines.append(f"  Or only the rows whose {test} a value that SQLite has worked out first")
            for supplier, target in dict.fromkeys((link.supplier, link.target) for link in self.pushdown.links):
                if target.source is source:
                    target_field, supplier_field = (
                        read.fields[target],
                        self.pushdown.reads[supplier.source].fields[supplier],
                    )
                    lines.append(
                        f"  Or only the rows whose {target_field} is a {supplier_field}, if few of those are read first"
                    )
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
    """Return the plan for a statement, or raise QueryError.

    A statement that our parser or binder cannot follow is given to SQLite as it is written, where that is safe.
    """
    try:
        return parsed_plan(text, parameters, tables)
    except (StatementRefused, LimitError):
        raise
    except (QueryError, RecursionError) as error:
        problem = error
    reason = problem if isinstance(problem, QueryError) else "The statement is nested too deeply."
    try:
        verbatim = VerbatimStatement(parser.opening(text).body, parameters, tables)
        fallback = SqlitePlan([], [], verbatim.pushdown, lambda _: verbatim.sql)
        misread = next(verbatim.misread(fallback.check()), None)
        if not misread:
            fallback.names = fallback.names_in_sqlite()
            fallback.explains = bool(parser.opening(text).explain)
            return fallback
    except QueryError as refusal:
        # Our own error, if there is one, names the mistake better than SQLite's.
        raise (problem if isinstance(problem, QueryError) else refusal) from None
    raise QueryError(f"{reason} SQLite cannot be left to run it alone, because it would misread {misread}.")


def parsed_plan(text: str, parameters: Parameters, tables: TableDirectory, use_planner: bool = True) -> StatementPlan:
    """Parse, bind and plan a statement.

    Without `use_planner`, queries only pick each table's rows, and SQLite does all joining, grouping and sorting.
    """
    parsed = parser.parse(text)
    constants = StatementConstants(parsed.select, parsed.placeholders.values(parameters))
    select = Binder(tables, constants, evaluate, len(text)).select(parsed.select, None, {})
    names, result_types = _names(select.cores[0].results), select.types
    if use_planner:
        flatten_subqueries(select)
        make_left_joins_inner(select)
        windows.sort_by_ranked_columns(select)
    query = split.as_single_query(select) if use_planner else None
    chosen: StatementPlan
    if query is not None:
        chosen = SingleQueryPlan(names, select, query)
        constants.variables.forget_unused_tests([query])
    else:
        # The planner's sums do not tell whether SQLite's would be integers or floats.
        may_push_selects = use_planner and not inference.writes_calculated_decimal(select)
        wanted = paging.wanted_rows(select) if use_planner else {}
        matches = extremes.find(select) if may_push_selects else []
        pushdown = push_down(select, selects.push_down_selects(select, wanted) if may_push_selects else [])
        extremes.add_to_reads(matches, pushdown)
        if use_planner:
            first_rows.keep_to_first_rows(select, pushdown, wanted)
        trial = first_rows.first_trial(select, pushdown) if use_planner else None
        batches.read_in_batches(pushdown, wanted)
        renderer = Renderer(loading.table_names(pushdown), pushdown.columns_with_keys)
        chosen = SqlitePlan(names, result_types, pushdown, partial(renderer.with_parameters, renderer.select(select)))
        chosen.trial = trial
        chosen.render_filters(renderer)
        chosen.check()
        planned = [read.query for read in pushdown.reads.values()] + [match.query for match in matches]
        constants.variables.forget_unused_tests(planned)
    chosen.ordered, chosen.explains = bool(select.order), bool(parser.opening(text).explain)
    chosen.result_kinds = [sql_type.kind for sql_type in result_types]
    chosen.variables = constants.variables
    runnable = chosen.with_values(constants.variables.first)
    runnable.written = WrittenStatement(text, parameters, tables)
    return runnable


def _names(results: list[ResultColumn]) -> list[str]:
    """Return a distinct name for each result. Those that share a name get their table's name before it."""
    counts = Counter(result.name for result in results)
    make_unique = UniqueNames()
    return [
        make_unique(f"{result.table}.{result.name}" if result.table and counts[result.name] > 1 else result.name)
        for result in results
    ]


def _converter(functions: list[Callable[[Any], Any] | None]) -> Callable[[list[Row]], list[Row]]:
    """Return a function that passes each column of some rows through its own function, if it has one."""

    def convert(rows: list[Row]) -> list[Row]:
        if not (rows and any(functions)):
            return rows
        return list(zip(*map(types.convert_column, functions, zip(*rows, strict=True)), strict=True))

    return convert
