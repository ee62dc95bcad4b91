"""The two ways to answer a statement: by one query, or in SQLite."""

import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from rlj_om.api.query import Rows
from rlj_om.api.rows import UniqueNames
from rlj_om.errors import QueryError
from rlj_om.statements import inference, loading, parser, queries, split, types
from rlj_om.statements.binder import Binder
from rlj_om.statements.constants import evaluate
from rlj_om.statements.database import Database, Row
from rlj_om.statements.limits import Budget, Limits
from rlj_om.statements.pushdown import Pushdown, push_down
from rlj_om.statements.queries import Parameters
from rlj_om.statements.render import Renderer
from rlj_om.statements.tables import Tables
from rlj_om.statements.tokens import tokenize, unquoted
from rlj_om.statements.tree import Core, Result, Select, Source
from rlj_om.statements.types import Type
from rlj_om.wire.effects import Compute, Op


class Plan(ABC):
    def __init__(self, names: list[str], models: list[Any]) -> None:
        self.names = names
        self.models = models
        self.ordered = True
        self.limits = Limits()
        self.in_files: Callable[[], Plan] | None = None  # the plan for when the planner would hold too many rows

    @abstractmethod
    def _run(self, sink: queries.Sink, instant: queries.Instant, budget: Budget, streaming: bool) -> Op[None]: ...

    @abstractmethod
    def explain(self) -> Op[str]: ...

    def feed(self, sink: queries.Sink, instant: queries.Instant = None, streaming: bool = True) -> Op[None]:
        """Run the statement within its limits, and hand its results to `sink`."""
        budget = Budget(self.limits)
        try:
            return (yield from budget.timed(self._run(sink, instant, budget, streaming)))
        except queries.TooManyRows:  # no row has left yet: a step that holds rows is done before any goes on
            assert self.in_files
        yield from budget.timed(self.in_files()._run(sink, instant, budget, streaming))

    def rows(self, instant: queries.Instant = None) -> Op[list[Row]]:
        found: list[Row] = []
        yield from self.feed(queries.collector(found), instant, streaming=False)
        return found


class Planned(Plan):
    """The planner runs the whole statement."""

    def __init__(self, names: list[str], found: list[Type], query: Rows[Any], models: list[Any]) -> None:
        super().__init__(names, models)
        self.query = query
        # So that a result is the same whichever way it came.
        self._convert = _converter([types.chained(own.store, own.restore) if own.lossy else None for own in found])

    def _run(self, sink: queries.Sink, instant: queries.Instant, budget: Budget, streaming: bool) -> Op[None]:
        if streaming:
            yield from queries.feed(self.query, lambda rows: sink(self._convert(rows)), instant)
        else:
            rows = yield from queries.all_rows(self.query, instant, budget.hold_results)
            yield from sink(self._convert(rows))

    def explain(self) -> Op[str]:
        return queries.explain(self.query)


class Staged(Plan):
    """Queries fill a temporary database, and SQLite runs the rest."""

    def __init__(self, names: list[str], found: list[Type], pushdown: Pushdown, text: str, parameters: Any) -> None:
        super().__init__(names, pushdown.models)
        self.pushdown = pushdown
        self.text = text
        self.parameters = parameters
        self._convert = _converter([own.restore for own in found])

    def _run(self, sink: queries.Sink, instant: queries.Instant, budget: Budget, streaming: bool) -> Op[None]:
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
            loader = loading.Loader(self.pushdown, database)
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

    def check(self) -> Database:
        """Has SQLite compile the statement, so that a mistake is found before any row is read."""
        with closing(Database()) as database:
            loading.Loader(self.pushdown, database)
            database.start(f"EXPLAIN QUERY PLAN {self.text}", self.parameters)
        return database


def plan(text: str, parameters: Parameters, tables: Tables) -> Plan:
    try:
        return parsed_plan(text, parameters, tables)
    except parser.Refused:
        raise
    except (QueryError, RecursionError) as error:
        try:
            return _verbatim(parser.opening(text).body, parameters, tables)
        except QueryError as refusal:
            raise error if isinstance(error, QueryError) else refusal from None


def parsed_plan(text: str, parameters: Parameters, tables: Tables, planner: bool = True) -> Plan:
    """Without `planner`, the queries only pick each table's rows."""
    parsed = parser.parse(text)
    select = Binder(tables, _numbered(parsed.parameters, parameters), evaluate).select(parsed.select, None, {})
    names = _names(select.cores[0].results)
    found: Plan
    if planner and (query := split.whole(select)) is not None:
        found = Planned(names, select.types, query, split.models_in(select))
    else:
        pushdown = push_down(select, split.lift(select) if planner else [])
        renderer = Renderer(loading.table_names(pushdown), pushdown.with_keys)
        found = Staged(names, select.types, pushdown, renderer.select(select), renderer.parameters)
        found.check()
    found.ordered, found.in_files = bool(select.order), partial(parsed_plan, text, parameters, tables, planner=False)
    return found


def _verbatim(text: str, parameters: Parameters, tables: Tables) -> Staged:
    """For what only SQLite understands, such as syntax newer than the parser. It is given whole tables."""
    words = dict.fromkeys(unquoted(token.text) for token in tokenize(text) if token.is_name)
    sources = [Source(word, table=found[0]) for word in words if len(found := tables.named(word)) == 1]
    for source in sources:
        source.take_columns()
    columns = [column for source in sources for column in source.columns]
    results = [Result(column.node(), "") for column in columns]
    pushdown = push_down(Select([Core(results, sources=sources)]), [])
    values: Any = (
        {name: _stored(value) for name, value in parameters.items()}
        if isinstance(parameters, Mapping)
        else [*map(_stored, parameters)]
    )
    staged = Staged([], [], pushdown, text, values)
    read = {(table.casefold(), column) for table, column in staged.check().columns_read}
    for source in sources:
        if (source.name.casefold(), "ROWID") in read:  # it would be that of the temporary table
            raise QueryError(f"{source.name} has no rowid, since its key is not one integer.")
    for column in columns:
        if (column.type.key or column.type.secret) and (column.source.name.casefold(), column.stored) in read:
            raise QueryError(f"The statement is nested too deeply to keep {column.name} exact. Use fewer brackets.")
    with closing(Database()) as database:
        loading.Loader(pushdown, database)
        staged.names = database.start(f"SELECT * FROM ({text}) LIMIT 0", values)
    return staged


def _stored(value: Any) -> Any:
    return types.ANY.stored(inference.constant(value).value)


def _numbered(wanted: dict[int, str], given: Parameters) -> dict[int, Any]:
    if isinstance(given, Mapping):
        for name in wanted.values():
            if name not in given:
                raise parser.Refused(f"There is no value for :{name}." if name else "Give a list of values for ?.")
        return {number: given[name] for number, name in wanted.items()}
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        raise parser.Refused(f"Parameters are a list or a dict, not a {type(given).__name__}. For one, write [value].")
    if len(given) != (count := max(wanted, default=0)):
        raise parser.Refused(f"The statement takes {count} parameter{'s' * (count != 1)}, and was given {len(given)}.")
    return dict(enumerate(given, 1))


def _names(results: list[Result]) -> list[str]:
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
