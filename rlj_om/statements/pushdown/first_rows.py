"""Keeps a table's read to its first rows, where the statement can use no others or is likely to need no more.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
Where a read cannot safely be limited, `require` raises a QueryError. That is caught here, and the read stays whole.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rlj_om.errors import QueryError
from rlj_om.statements.inference import is_constant
from rlj_om.statements.pushdown import origins, paging, windows
from rlj_om.statements.pushdown.filters import Pushdown, equalities, exact_filter, source_conditions
from rlj_om.statements.pushdown.paging import WantedRows
from rlj_om.statements.pushdown.split import FirstRows, RedisRead, unrelated_sources
from rlj_om.statements.pushdown.translate import QueryTranslator, comparable, require
from rlj_om.statements.queries import SWAPPED_OPERATORS
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    Expression,
    FromSource,
    OrderingTerm,
    ResultColumn,
    Select,
    SelectCore,
    SourceColumn,
)
from rlj_om.statements.syntax.tree import column_of, columns_in, conjuncts, same_expression, walk


class Trial(NamedTuple):
    """The first rows of one table, which answer a statement if they are all that there are or give `limit` results."""

    source: FromSource
    first_rows: FirstRows
    limit: int
    first_batch: int  # the rows of the first trial
    empty_answer: tuple[Any] | None = None  # what a lone `min`, `max` or EXISTS gives until a row counts
    markers: int = 0  # results after the statement's own, which are NULL in a row that needs later ones

    def count_results(self, rows: list[Any]) -> int:
        """Return how many of the statement's results go towards the limit."""
        if self.markers:
            return sum(None not in row[-self.markers :] for row in rows)
        return len(rows) - rows.count(self.empty_answer)

    def following(self, results: int) -> "Trial | None":
        """Return the trial that should fill the limit, now that this one has given so few results. None if too long."""
        rows = paging.next_batch(self.first_batch, self.first_rows.most, results / self.limit)
        return self._replace(first_rows=self.first_rows._replace(most=rows)) if rows else None

    def applied_to(self, pushdown: Pushdown) -> Pushdown:
        """Return a statement's reads, with the trial's kept to its first rows."""
        read = replace(pushdown.reads[self.source], first_rows=self.first_rows, filtered=True)
        return replace(pushdown, reads={**pushdown.reads, self.source: read})


def keep_to_first_rows(select: Select, pushdown: Pushdown, wanted: dict[SelectCore, WantedRows]) -> None:
    """Limit each read of which only the first rows, in all or of each group, can reach the statement's results."""
    for core in (item for item in walk(select) if isinstance(item, SelectCore)):
        if core in wanted and not wanted[core].order and paging.has_a_result_for_each_row(core, []):
            for source in unrelated_sources(core):
                with suppress(QueryError):
                    read = _exactly_filtered_read(core, source, [], pushdown)
                    read.first_rows, read.filtered = FirstRows(wanted[core].most, []), True
        with suppress(QueryError):
            _keep_first_for_each_outer_row(core, wanted.get(core), pushdown)
        with suppress(QueryError):
            _keep_rows_with_extremes(core, wanted.get(core), pushdown)
        for condition in source_conditions(core):
            for column, greatest in _upper_bounds(condition.node, condition.sources):
                with suppress(QueryError):
                    _keep_first_of_each_group(column, greatest, pushdown)


def _upper_bounds(node: Expression, sources: list[FromSource]) -> Iterator[tuple[SourceColumn, Expression]]:
    """Yield a column of these sources, and a constant that a condition does not let it exceed, if there is one."""
    match node:
        case nodes.ComparisonOperation(operator, left, right):
            if is_constant(left):
                operator, left, right = SWAPPED_OPERATORS.get(operator, operator), right, left
            bounded = [(left, right)] if operator in ("<", "<=", "=") else []
        case nodes.Between(subject, _, high):
            bounded = [(subject, high)]
        case _:
            bounded = []
    for subject, bound in bounded:
        column = column_of(subject)
        if column and column.source in sources and is_constant(bound):
            yield column, bound


def _keep_first_of_each_group(place: SourceColumn, greatest: Expression, pushdown: Pushdown) -> None:
    """Limit the read that a subquery's `row_number()` numbers, given that only the lowest numbers are kept."""
    select = origins.unshared_select_of(place.source)
    if not select or select.operators or select.limit:
        return
    [core] = select.cores
    call = core.results[place.source.columns.index(place)].node
    if not (isinstance(call, nodes.FunctionCall) and call.name == "row_number" and call.window and call.window.order):
        return
    windows = [item for item in walk(select) if isinstance(item, nodes.FunctionCall) and item.window]
    require(windows == [call] and not (core.grouped or core.distinct))
    source = _sorted_source(call.window.order)
    group = [_equal_column(node, source, core) for node in call.window.partition]
    _seek_first_rows(core, group, WantedRows(evaluate(greatest), call.window.order), pushdown)


def _keep_first_for_each_outer_row(core: SelectCore, wanted: WantedRows | None, pushdown: Pushdown) -> None:
    """Limit the read of a correlated subquery that gives its first rows in some order, or a least or greatest value."""
    require(len(core.sources) == 1)
    pairs = [pair for node in conjuncts(core.where) for pair in equalities(node)]
    matched = dict.fromkeys(column for pair in pairs for column in pair if column.source is core.sources[0])
    group = [_equal_column(column.node(), column.source, core) for column in matched]
    require(group)
    if core.grouped:
        require(not core.group)
        _seek_first_rows(core, group, _row_with_extreme(core), pushdown)
    elif wanted and wanted.order and paging.has_a_result_for_each_row(core, wanted.order):
        _seek_first_rows(core, group, wanted, pushdown)


def _keep_rows_with_extremes(core: SelectCore, wanted: WantedRows | None, pushdown: Pushdown) -> None:
    """Limit a core's read to the row with each group's `max` or `min`, from which SQLite takes any other columns."""
    require(len(core.sources) == 1 and core.grouped)
    [source], row = core.sources, _row_with_extreme(core)
    if core.group:
        group = [_equal_column(node, source, core) for node in core.group]
        is_page_by_keys = wanted and wanted.order and column_of(wanted.order[0].node) in group
        require(not is_page_by_keys)  # `first_trial` does better, by reading only the first groups
        _seek_first_rows(core, group, row, pushdown)
    else:
        require(_sorted_source(row.order) is source)
        read = _exactly_filtered_read(core, source, [], pushdown)
        read.first_rows, read.filtered = FirstRows(1, QueryTranslator(read.fields.get).order(row.order)), True


def _row_with_extreme(core: SelectCore) -> WantedRows:
    """Return the one row that settles a group, in a core whose only aggregate is the `max` or `min` of a column."""
    require(core.aggregates and all(same_expression(other, core.aggregates[0]) for other in core.aggregates))
    call = core.aggregates[0]
    assert isinstance(call, nodes.FunctionCall)
    column = column_of(call.arguments[0]) if call.name in ("min", "max") and not call.filter else None
    require(column and column.table_column)
    assert column and column.table_column
    # NULL sorts first, and `min` ignores it.
    nulls = "LAST" if call.name == "min" and column.table_column.nullable else ""
    return WantedRows(1, [OrderingTerm(call.arguments[0], descending=call.name == "max", nulls=nulls)])


def _seek_first_rows(core: SelectCore, group: list[SourceColumn], wanted: WantedRows, pushdown: Pushdown) -> None:
    """Keep the read of a core's table to the wanted rows of each group, if an index has them in that order."""
    count, order = wanted
    source = _sorted_source(order)
    require(order[0].descending or order[0].nulls != "LAST")  # no seek has that order
    read = _exactly_filtered_read(core, source, group, pushdown)
    indexed = [read.narrowable_columns[column] for column in (*group, columns_in(order)[0])]
    require(type(count) is int and count > 0 and source.table and source.table.has_index_in_order(indexed))
    read.first_rows, read.filtered = FirstRows(count, QueryTranslator(read.fields.get).order(order), group), True


def _sorted_source(order: list[OrderingTerm]) -> FromSource:
    """Return the one source whose columns are all the terms of an order."""
    columns = [column_of(term.node) for term in order]
    sources = {column.source for column in columns if column}
    require(all(columns) and len(sources) == 1)
    return sources.pop()


def _equal_column(node: Expression, source: FromSource, core: SelectCore) -> SourceColumn:
    """Return the column of a source that divides a core's rows into the same groups as this term does."""
    column = column_of(node)
    conditions = [condition.node for condition in source_conditions(core) if source in condition.sources]
    pairs = [pair for condition in conditions for pair in equalities(condition) if column in pair]
    equal = [other for pair in pairs for other in pair if other.type is node.type]
    own = [other for other in (column, *equal) if other and other.source is source]
    require(own and comparable(node.type) and not node.type.key)  # with a key, equal values may be told apart
    return own[0]


def _droppable_read(core: SelectCore, source: FromSource, pushdown: Pushdown) -> RedisRead:
    """Return the read of a core's table, if leaving out one of its rows only takes that row's results away."""
    require(origins.is_never_padded(source, core) and source.table)
    read = pushdown.reads[source]
    require(not (read.recursion or read.first_rows))
    return read


def _exactly_filtered_read(
    core: SelectCore, source: FromSource, group: list[SourceColumn], pushdown: Pushdown
) -> RedisRead:
    """Return the read of a core's table, or give up if SQLite might filter out some of a group's first rows.

    A group is the rows that agree in the columns `group`. Each condition must either be one that Redis applies exactly,
    or hold alike for all the rows of a group. Otherwise rows beyond the limit might be needed.
    """
    read = _droppable_read(core, source, pushdown)
    filters = [core.where, *(other.on for other in core.sources if other.join != "LEFT")]
    required = [node for condition in filters for node in conjuncts(condition)]
    optional = [node for other in core.sources if other.join == "LEFT" for node in conjuncts(other.on)]
    arguments = [node for other in core.sources for node in other.arguments or ()]
    for node in (*required, *optional, *arguments):
        columns = columns_in(node)
        own = [column for column in columns if column.source is source]
        treats_groups_whole = set(own) <= set(group) and is_constant(node, given=columns)
        if not treats_groups_whole:
            require(node in required and exact_filter(read.fields, must_reject_null=False, node=node) is not None)
    return read


def first_trial(select: Select, pushdown: Pushdown) -> Trial | None:
    """Return a start of one table that answers the statement if it gives a full page, if there is such a table.

    It serves a limit where the rows that are needed are not known: beside a condition that only SQLite can test, a
    subquery, a grouping or an EXCEPT. A lone `min`, `max` or EXISTS is a page of one. The trial's markers are added to
    the statement's results, in place.
    """
    with suppress(QueryError):
        limit, offset = paging.limit_and_offset(select.limit, select.offset)
        require(limit > 0 and limit + offset <= paging.MOST_RESULTS_FROM_BATCHES)
        require(select.cores[0].sources and set(select.operators) <= {"EXCEPT", "INTERSECT"})
        trial = _trial_of((_sorted_start if select.order else _any_start)(select, pushdown), limit, offset)
        markers = windows.markers(select, select.order[:1])
        select.cores[0].results += [ResultColumn(node, "") for node in markers]
        select.types = [*select.types, *(node.type for node in markers)]
        return trial._replace(markers=len(markers))
    with suppress(QueryError):
        return _trial_of(_start_at_extreme(select, pushdown), limit=1, offset=0)._replace(empty_answer=(None,))
    with suppress(QueryError):
        return _trial_of(_start_in_exists(select, pushdown), limit=1, offset=0)._replace(empty_answer=(0,))
    return None


_Start = tuple[RedisRead, list[Any], list[SourceColumn]]  # a read, and the `order` and `tie_columns` of its first rows


def _trial_of(start: _Start, limit: int, offset: int) -> Trial:
    """Return the first trial of a start. Its read gets a table of its own, to which no other adds later rows."""
    read, order, tie_columns = start
    require(not (read.recursion or read.first_rows))
    read.has_own_table = True
    most = paging.first_batch(limit + offset)
    return Trial(read.source, FirstRows(most, order, tie_columns=tie_columns), limit, most)


def _start_at_extreme(select: Select, pushdown: Pushdown) -> _Start:
    """Return the start at one end of an indexed column, for a statement that gives just its `min` or `max`."""
    core = select.cores[0]
    require(not (select.operators or select.limit or select.order or core.group or core.having))
    require(len(core.results) == 1 and core.aggregates == [core.results[0].node])
    [call] = core.aggregates
    assert isinstance(call, nodes.FunctionCall)
    require(call.name in ("min", "max") and call.type.kind != "float")  # SQLite takes NaN as NULL
    column = column_of(call.arguments[0])
    require(paging.is_in_index_order(core, column))
    assert column
    require(origins.is_never_padded(column.source, core))
    read = pushdown.reads[column.source]
    order = [OrderingTerm(call.arguments[0], descending=call.name == "max")]
    return read, QueryTranslator(read.fields.get).order(order), []


def _start_in_exists(select: Select, pushdown: Pushdown) -> _Start:
    """Return the start at a subquery's first table, for a statement that only asks whether that subquery has a row."""
    core = select.cores[0]
    require(len(core.results) == 1 and not (select.operators or select.limit or core.sources or core.where))
    test = core.results[0].node
    require(isinstance(test, nodes.ExistsSubquery) and not core.values)
    assert isinstance(test, nodes.ExistsSubquery)
    inner = test.select.cores[0]
    require(inner.sources and not (test.select.operators or test.select.limit or inner.grouped))
    return _droppable_read(inner, inner.sources[0], pushdown), [], []


def _any_start(select: Select, pushdown: Pushdown) -> _Start:
    """Return the start for a statement with no order. SQLite must take its rows as they are read, or pages overlap."""
    [core, *others], source = select.cores, select.cores[0].sources[0]
    require(not (others or core.grouped or paging.has_window(core.results)))
    require(len(core.sources) == 1 and any(column.is_rowid for column in source.columns))
    return pushdown.reads[source], [], []


def _sorted_start(select: Select, pushdown: Pushdown) -> _Start:
    """Return the start that reads a table by as many of the statement's first sort keys as are its fields."""
    core = select.cores[0]
    columns: list[SourceColumn] = []
    for term in select.order:
        column = origins.sole_origin(column_of(term.node), core)
        if not column or (columns and column.source is not columns[0].source):
            break
        columns.append(column)
    require(columns and paging.is_in_index_order(core, columns[0]))
    read = pushdown.reads[columns[0].source]
    is_row_for_row = paging.has_a_result_for_each_row(core, select.order) and not select.operators
    if is_row_for_row and len(columns) == len(select.order) and read.source in core.sources:
        return read, QueryTranslator(read.fields.get).order(select.order), []
    count = next((n for n in range(len(columns)) if not _divides_the_results(select, n)), len(columns))
    require(count)
    order = [replace(term, node=column.node()) for term, column in zip(select.order, columns[:count], strict=False)]
    return read, QueryTranslator(read.fields.get).order(order), columns[:count]


def _has_one_value_for(group_key: Expression, node: Expression) -> bool:
    """Say whether an expression is a key of a grouping, or a column of the row whose `rowid` that key is."""
    key, column = column_of(group_key), column_of(node)
    return same_expression(node, group_key) or bool(key and column and key.is_rowid and key.source is column.source)


def _divides_the_results(select: Select, position: int) -> bool:
    """Say whether the results up to any value of one sort key come from just the rows up to that value."""
    core, term = select.cores[0], select.order[position]
    if term.node.type.collation or term.node.type.kind == "float":  # Redis and SQLite may disagree on which values tie
        return False
    if core.grouped and not any(_has_one_value_for(key, term.node) for key in core.group):
        return False
    places = [n for n, result in enumerate(core.results) if result.node is term.node]
    if (core.distinct or select.operators) and not (places and term.node.type is select.types[places[0]]):
        return False
    return windows.are_settled_by_first_rows(select, select.order[: position + 1])
