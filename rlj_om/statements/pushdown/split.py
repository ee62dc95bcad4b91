"""Finds what the query planner can run of a statement: all of it, or whole SELECTs within it.

A step that cannot be translated raises QueryError (see `require`), and that part is left to SQLite.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.inference import constant, has_affinity, has_volatile_call, is_field
from rlj_om.statements.pushdown.paging import WantedRows, has_window, is_in_index_order, limit_and_offset
from rlj_om.statements.pushdown.recursion import Recursion
from rlj_om.statements.pushdown.translate import QueryTranslator, require
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    Expression,
    FromSource,
    OrderingTerm,
    Select,
    SelectCore,
    SourceColumn,
)
from rlj_om.statements.syntax.tree import (
    all_conditions,
    column_of,
    columns_in,
    conjuncts,
    has_subquery,
    outer_sources,
    tables_in,
    walk,
)
from rlj_om.statements.tables import TableColumn
from rlj_om.statements.variables import Bindings, with_first_values

_INDEXABLE = (nodes.ComparisonOperation, nodes.Between, nodes.Membership)
_FILTERS = (*_INDEXABLE, nodes.PatternMatch)


class FirstRows(NamedTuple):
    """How many rows a read is kept to: the first by these sort keys, in all or for each value of `group`."""

    most: int
    order: list[Any]
    group: Sequence[SourceColumn] = ()
    tie_columns: Sequence[SourceColumn] = ()  # rows that agree in these are read all together, or not at all


class RowsAtExtremes(NamedTuple):
    """A query for the only rows of a table that can count, which pays if the read of `groups` has given few rows."""

    query: Any
    groups: FromSource
    compared: SourceColumn  # with each group's extreme


@dataclass(eq=False)
class RedisRead:
    """A query whose results SQLite has as a source's rows."""

    source: FromSource
    query: Any
    models: list[Any]  # that it reads; the first is its root
    fields: dict[SourceColumn, Expr]  # what it selects
    # The columns by which it may be kept to fewer rows.
    narrowable_columns: dict[SourceColumn, TableColumn] = field(default_factory=dict)
    filtered: bool = False
    # Conditions on its rows alone that only SQLite can test.
    sqlite_conditions: list[Expression] = field(default_factory=list)
    selectivity: float = 1.0  # a guess at how much of its table it has to fetch
    recursion: Recursion | None = None  # where it is the table that a recursive step joins
    first_rows: FirstRows | None = None
    at_extremes: RowsAtExtremes | None = None  # where it is matched with each group's `max` or `min`
    # If given, longer batches follow `first_rows` until this many rows pass `sqlite_conditions`.
    rows_to_pass: int | None = None
    is_page_of_groups: bool = False  # the query can stop after its first groups, and has left HAVING to SQLite
    most_rows: int | None = None  # where the query has a limit, or only aggregates
    # For the results of subqueries or aggregates. `query` selects those, since their constants may vary between calls.
    subquery_columns: Sequence[SourceColumn] = ()
    has_own_table: bool = False  # in SQLite, where the appearances of a model's table otherwise share one

    def subquery_fields(self) -> dict[SourceColumn, Expr]:
        """Return the subqueries or aggregates that the planner works out, by the columns that hold their results."""
        return dict(zip(self.subquery_columns, queries.selected(self.query), strict=False))

    def with_values(self, bindings: Bindings) -> "RedisRead":
        """Return this read for one call's values of the statement's variables."""
        read = replace(
            self,
            query=bindings.query(self.query),
            sqlite_conditions=list(map(bindings.substituted, self.sqlite_conditions)),
            recursion=self.recursion and self.recursion.with_values(bindings),
        )
        if self.at_extremes:
            read.at_extremes = self.at_extremes._replace(query=bindings.query(self.at_extremes.query))
        read.fields = self.fields | read.subquery_fields()
        return read


def as_single_query(select: Select) -> Any:
    """Return one query that answers the whole statement once it is `paged`, or None if there is none."""
    [core, *others], translator = select.cores, QueryTranslator()
    with suppress(QueryError):
        require(not (others or is_faster_in_sqlite(core, bool(select.limit), select.order)))
        require(not (select.limit and _is_page_under_having(core, select.order)))
        query = _grouped(translator.rows(core, select.order), core, translator)
        translate_result = translator.key if core.distinct else translator.term if core.grouped else translator.result
        query = query.select(*[translate_result(result.node) for result in core.results])
        if core.having:
            query = query.having(translator.condition(core.having))
        if core.distinct:
            query = query.distinct()
        # Programs rely on SQLite's groups being in order. And no row leaves a sort until it is sure to fit in memory.
        group_keys = [result.node for result in core.results] if core.distinct else core.group
        order = translator.order(select.order) or [translator.key(node) for node in group_keys]
        query = query.sort_by(*order)
        queries.check(paged(query, select, with_first_values))
        return query
    return None


def paged(query: Any, select: Select, substituted: Callable[[Expression], Expression]) -> Any:
    """Add a statement's LIMIT and OFFSET to its query, with the values that `substituted` gives their variables."""
    limit, offset = (node and substituted(node) for node in (select.limit, select.offset))
    count, skipped = limit_and_offset(limit, offset)
    query = query.limit(count) if count >= 0 else query
    return query.offset(skipped) if skipped else query


def is_lookup(node: Expression) -> bool:
    """Say whether a condition asks for particular values, by `=` or IN."""
    if isinstance(node, nodes.ComparisonOperation):
        return node.operator == "="
    return isinstance(node, nodes.Membership)


def unrelated_sources(core: SelectCore) -> list[FromSource]:
    """Return the sources of a join that no condition relates to any other, so that each row meets every other's."""
    related: set[FromSource] = set()
    for condition in (core.where, *(source.on for source in core.sources)):
        for node in conjuncts(condition):
            named = outer_sources(node).intersection(core.sources)
            related |= named if len(named) > 1 else set()
    return [source for source in core.sources if source not in related] if len(core.sources) > 1 else []


def is_faster_in_sqlite(core: SelectCore, has_limit: bool, order: list[OrderingTerm]) -> bool:
    """Say whether a join should be left to SQLite.

    That is so for any few rows of a cross join, which the planner would sort by all its keys, and for a join on either
    of two equalities, for which it would read a whole table. It is also so where a parent table has a filter that no
    index serves: the join is cheapest from there, and the planner starts elsewhere.
    """
    sources = list(tables_in(core))
    may_stop_early = has_limit and not core.grouped
    if may_stop_early and not order and unrelated_sources(core):
        return True
    if len(sources) < 2 or may_stop_early:
        return False
    if any(map(_joins_on_either, all_conditions(core))):
        return True
    filtered: set[TableColumn] = set()
    for node in walk([core.where, [source.on for source in core.sources]]):
        used = columns_in(node) if isinstance(node, _FILTERS) else []
        field_used = used[0].table_column if len(used) == 1 else None
        if field_used:
            if field_used.unique and is_lookup(node):
                return False
            filtered.add(field_used)
    parents = _parent_models(sources)
    with_index = {column.table for column in filtered if column.indexed}
    without_index = {column.table for column in filtered} - with_index
    if not with_index:
        without_index.discard(sources[0].table)  # with no index to go by, the planner starts from the first
    return any(table.model in parents for table in without_index)


def _joins_on_either(node: Expression) -> bool:
    """Say whether a condition equates one column with any of several others, as `a.id = b.x or a.id = b.y`."""
    arms = node.parts if isinstance(node, nodes.Disjunction) else []
    joins = [arm for arm in arms if is_lookup(arm) and len(outer_sources(arm)) == 2 and not has_subquery(arm)]
    return bool(arms) and joins == arms and bool(set.intersection(*(set(columns_in(arm)) for arm in arms)))


def _is_page_under_having(core: SelectCore, order: list[OrderingTerm]) -> bool:
    """Say whether a core's groups come in the order of an index, and HAVING drops some.

    The planner would make every group. Without HAVING it can stop, so SQLite tests the groups a batch at a time.
    """
    columns, keys = [column_of(term.node) for term in order], list(map(column_of, core.group))
    if not (core.having and columns and all(columns)) or core.distinct or has_subquery(core.having):
        return False
    # Grouping by a table's integer primary key makes a group of each row, so any of its columns can sort the groups.
    is_of_a_grouped_row = any(key and key.is_rowid and columns[0] in key.source.columns for key in keys)
    return (columns[0] in keys or is_of_a_grouped_row) and is_in_index_order(core, columns[0])


def _grouped(query: Any, core: SelectCore, translator: QueryTranslator) -> Any:
    """Add a core's GROUP BY to a query."""
    require(core.aggregates or core.group or not core.having)
    return query.group_by(*map(translator.key, core.group)) if core.group else query


def push_down_core(core: SelectCore, order: list[OrderingTerm], wanted: WantedRows | None) -> RedisRead:
    """Return a read that does a core's joins, filters and grouping or limit, and make the core select from it.

    The core is changed only once the query is known to be valid.
    """
    require(not outer_sources([core, order]))
    require(not is_faster_in_sqlite(core, bool(wanted), wanted.order if wanted else order))
    translator = QueryTranslator()
    query = _grouped(translator.rows(core, wanted.order if wanted else ()), core, translator)
    is_page_of_groups = bool(wanted and _is_page_under_having(core, wanted.order))
    having_for_sqlite = []
    for node in conjuncts(core.having):
        try:
            require(not is_page_of_groups)
            query = query.having(translator.condition(node))
        except QueryError:
            having_for_sqlite.append(node)
    limited = False
    if wanted and not (having_for_sqlite or core.distinct or has_window([core.results, order])):
        with suppress(QueryError):
            query = query.sort_by(*translator.order(wanted.order or _cheapest_order(core))).limit(wanted.most)
            limited = True
    require(core.grouped or limited)

    left_to_sqlite = [core.results, having_for_sqlite, order]
    inputs = [node for node in walk(left_to_sqlite, set(core.aggregates)) if _is_input_of(node, core)]
    models = models_in([core.sources, core.where, core.having])
    source = FromSource(alias=core.sources[0].alias)
    read = RedisRead(source, query, models, {}, filtered=bool(core.where or core.having or limited))
    read.is_page_of_groups = is_page_of_groups
    if core.grouped and not core.group:
        read.most_rows = 1
    elif limited and wanted:
        read.most_rows = wanted.most
    # A query has to select something, even where SQLite needs only the number of its rows.
    selected = inputs or core.aggregates[:1] or [core.sources[0].columns[0].node()]
    columns = select_values(read, selected, translator)
    if not limited:  # a filter on a group's key drops whole groups, which is safe unless a limit counts them
        group_keys = [node.column for node in core.group if isinstance(node, nodes.ColumnReference)]
        read.narrowable_columns = {
            column: value.table_column for value, column in columns.items() if value in group_keys
        }
    if core.group and not (limited and wanted and wanted.order):
        read.query = query.sort_by(*map(translator.key, core.group))
    read.query, read.subquery_columns = read.query.select(*read.fields.values()), list(read.fields)
    queries.check(read.query)

    refer_to_columns(inputs, columns)
    source.columns = list(columns.values())
    core.sources, core.where = [source], all_of(having_for_sqlite)
    core.group, core.having, core.aggregates = [], None, []
    return read


def _cheapest_order(core: SelectCore) -> list[OrderingTerm]:
    """Return an order for a core of which any few rows will do: that of the index which serves a range of it.

    The planner would go by the primary key, and might pass many rows before it came to that range. It would also sort a
    join by its first table, so a join with no range goes by the key of a table that is no other's parent.
    """
    tests = [node for node in conjuncts(core.where) if isinstance(node, _INDEXABLE) and len(columns_in(node)) == 1]
    columns = {node: column_of(node.operands[0]) for node in tests}
    indexed = [node for node, c in columns.items() if c and c.table_column and c.table_column.indexed]
    if core.grouped or (len(core.sources) == 1 and any(map(is_lookup, indexed))):
        return []
    ranged = [node.operands[0] for node in indexed if not is_lookup(node)]
    parents = _parent_models(core.sources)
    children = [s for s in core.sources if s.join != "LEFT" and s.table and s.table.model not in parents]
    keys = [column.node() for source in children for column in source.columns if column.is_rowid]
    return [OrderingTerm(node) for node in (*ranged, *keys)][:1]


def _parent_models(sources: Sequence[FromSource]) -> set[Any]:
    """Return the models to which these sources' foreign keys refer."""
    return {column.table_column.parent for source in sources for column in source.columns if column.table_column}


def select_values(read: RedisRead, values: list[Expression], translator: QueryTranslator) -> dict[Any, SourceColumn]:
    """Make a read select each distinct value. Return the new columns, by the `_identity` of their values."""
    columns: dict[Any, SourceColumn] = {}
    for node in values:
        if _identity(node) not in columns:
            column = SourceColumn(read.source, "", f"column{len(columns) + 1}", node.type)
            column.is_field, column.has_affinity = is_field(node), has_affinity(node)
            read.fields[column] = translator.term(node)
            columns[_identity(node)] = column
    return columns


def refer_to_columns(values: list[Any], columns: dict[Any, SourceColumn]) -> None:
    """Change column references and aggregates, in place, to read the columns that now hold their values."""
    for node, column in [(node, columns[_identity(node)]) for node in values]:
        if isinstance(node, nodes.ColumnReference):
            node.column = column
        else:  # an aggregate has neither affinity nor collation, and nor has a function of a column
            node.name, node.arguments, node.filter = "coalesce", [column.node(), constant(None)], None


def distinct_values(core: SelectCore, order: list[OrderingTerm]) -> RedisRead:
    """Return a read of each value of an index, for a core that uses only that column, and ignores its repeats."""
    require(len(core.sources) == 1 and (core.grouped or core.distinct) and not outer_sources([core, order]))
    calls = [call for call in core.aggregates if isinstance(call, nodes.FunctionCall)]
    require(all(call.name in ("min", "max") or (call.name == "count" and call.distinct) for call in calls))
    uses = [core.results, core.group, core.having, order]
    require(len(columns_in(uses)) == 1 and not (has_subquery(uses) or has_window(uses)))
    require(not has_volatile_call(uses))
    [source], [column], translator = core.sources, columns_in(uses), QueryTranslator()
    require(column.table_column and column.table_column.indexed and not (column.table_column.unique or column.type.key))
    rows, key = translator.rows(core), translator.key(column.node())
    query = rows.group_by(key).sort_by(key)
    read = RedisRead(source, query, models_in(core), {column: key}, filtered=True)
    queries.check(query.select(*read.fields.values()))
    core.where, source.table, source.columns = None, None, [column]
    column.table_column = None
    return read


def all_of(conditions: list[Expression]) -> Expression | None:
    return nodes.Conjunction(conditions) if conditions else None


def models_in(tree: Any) -> list[Any]:
    """Return the model of each table that a tree reads."""
    return [table.model for table in tables_in(tree).values()]


def _is_input_of(node: Any, core: SelectCore) -> bool:
    """Say whether a part of a tree is a column of the core's sources, or an aggregate over its rows."""
    if isinstance(node, nodes.ColumnReference):
        return node.column.source in core.sources
    return isinstance(node, nodes.FunctionCall) and node in core.aggregates


def _identity(node: Expression) -> Any:
    """Return what the uses of one value have in common: its column, or else the node itself."""
    return column_of(node) or node
