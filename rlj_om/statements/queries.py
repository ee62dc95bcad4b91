"""Runs queries inside an operation: alone, several on one snapshot, or in the transaction that is open.

The rest of the package builds its queries with the public API, and reaches the engine only through this module.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from rlj_om.api.connection import shared_catalog
from rlj_om.api.expressions.operands import plain_class
from rlj_om.api.expressions.sources import source_of, table_of
from rlj_om.api.expressions.terms import Condition, Expr
from rlj_om.api.queries.query import Rows
from rlj_om.cache import reading
from rlj_om.changes.live_queries import WatchedRead
from rlj_om.changes.watchers import Watcher as Watcher
from rlj_om.errors import QueryError
from rlj_om.expr import functions, logic, nodes
from rlj_om.expr.arithmetic import OPERATORS as OPERATORS
from rlj_om.expr.nodes import SWAPPED_OPERATORS as SWAPPED_OPERATORS
from rlj_om.plan.resolve import renamed
from rlj_om.read import answers, estimating, explaining, measuring
from rlj_om.read.execution import Sink as Sink
from rlj_om.read.execution import TooManyRows as TooManyRows
from rlj_om.read.execution import collector as collector
from rlj_om.read.fixpoint import Link as Link
from rlj_om.read.fixpoint import reach as reach
from rlj_om.read.frontier import Frontier as Frontier
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.tables.table import Column, Source
from rlj_om.statements.syntax.nodes import Conjunction, Disjunction, Expression
from rlj_om.statements.syntax.tree import same_expression
from rlj_om.transactions.answers import as_multiset, comparable_copy
from rlj_om.transactions.block import Block as Block
from rlj_om.transactions.block import current as current
from rlj_om.wire.effects import Emit, Op

_CONNECTIVES: dict[type[Expression], type[nodes.And | nodes.Or]] = {Conjunction: nodes.And, Disjunction: nodes.Or}
MAX_ROWS_IN_MEMORY = 250_000  # rows that the planner may sort, group or join in memory. SQLite has files for more
_ROWS_WORTH_A_SEEK = 16  # in an average group. Smaller groups are read whole
_FEW_GROUPS = 20  # which are sought however small they are
_MOST_GROUPS_IN_AN_INDEX = 1900  # that one script lists, with room for changed rows; see lua/read/summary.lua

OptionalSnapshot = Snapshot | None
Parameters = Sequence[Any] | Mapping[str, Any]


def check(query: Rows[Any]) -> None:
    """Raise the QueryError that running a query would, without running it."""
    query._bound_query()


def truth(value: bool | None) -> Condition:
    """Return the condition that is true, false or NULL for every row."""
    return Condition(nodes.Truth(value))


def with_bound(condition: Condition, bound: Condition) -> Condition:
    """Return a condition together with a range that it implies. Only the range is given to an index."""
    return Condition(nodes.And((bound._node, logic.hide_from_planner(condition._node))))


def part_of_text(text: Expr, start: int, count: int) -> Expr:
    """Return SQLite's `substr`, for a start and a count above 0."""
    arguments = (text._term, nodes.Constant(start), nodes.Constant(count))
    return Expr(nodes.ScalarCall(functions.SQLITE_SUBSTR, arguments, nodes.kind_of(text._term)))


def selected(query: Rows[Any]) -> list[Expr]:
    """Return the terms that a query selects."""
    return [Expr(term) for term in query._spec.select if not isinstance(term, Source)]


def conditions_of(query: Rows[Any]) -> list[Condition]:
    """Return the conditions of a query's WHERE."""
    return [Condition(node) for node in query._spec.where]


def rejects_null(condition: Condition) -> bool:
    """Say whether a condition is never true where all of its fields are NULL."""
    return any(logic.rejects_null(condition._node, source) for source in nodes.sources_in(condition._node))


def _with_planner_connectives(node: Expression) -> Any:
    """Return a condition with the planner's nodes for AND and OR, around its other parts as they are."""
    kind = _CONNECTIVES.get(type(node))
    return logic.combine(kind, map(_with_planner_connectives, node.operands)) if kind else node


def in_every_arm(node: Expression) -> list[Expression]:
    """Return the plain conditions that all the arms of an OR have."""
    return [
        part
        for part in logic.common_conjuncts(_with_planner_connectives(node), same_expression)
        if isinstance(part, Expression)
    ]


def implied(node: Expression, translate: Callable[[Expression], Condition | None]) -> Condition | None:
    """Return a condition that holds wherever `node` does, made only of the parts that `translate` can give."""

    def translated_node(part: Expression) -> Any:
        condition = translate(part)
        return None if condition is None else condition._node

    predicate = logic.implied_predicate(_with_planner_connectives(node), translated_node)
    return None if predicate is None else Condition(predicate)


def shape_and_constants(condition: Condition) -> tuple[Any, list[Any]]:
    """Return a condition without its constants, and the nodes that hold those."""
    return nodes.parametrize((condition._node,), [], None), _constants(condition._node)


def constants_in(query: Rows[Any]) -> list[Any]:
    """Return the nodes that hold a query's constants."""
    return _constants(query._spec)


def _constants(tree: Any) -> list[Any]:
    return [item for item in nodes.walk(tree) if isinstance(item, nodes.Value)]


def with_constants(query: Rows[Any], replacements: Mapping[int, Any]) -> Rows[Any]:
    """Return a query with other nodes in place of those whose ids are given."""
    clauses = {name: getattr(query._spec, name) for name in ("joins", "where", "having", "select", "order")}
    changed = nodes.replace_items(tuple(clauses.values()), lambda item: replacements.get(id(item)))
    return query._copy_as(type(query), **dict(zip(clauses, changed, strict=True)))


def sizes(models: Iterable[Any], snapshot: OptionalSnapshot) -> Op[dict[Any, float]]:
    """Return about how many rows each model has. That only guides a plan, so no commit depends on it."""
    assert snapshot
    tables = {model: table_of(model) for model in models}
    catalog = shared_catalog(list(tables.values()))
    held = {model: rows for model, table in tables.items() if (rows := reading.rows_held(catalog, table)) is not None}
    if len(held) == len(tables):
        return dict(held)
    stores = yield from catalog.bind_all(list(tables.values()))
    found = yield from measuring.table_sizes(snapshot, [stores[table] for table in tables.values()])
    return dict(zip(tables, found, strict=True))


def rows_at_start(queries: Sequence[Rows[Any]], snapshot: OptionalSnapshot) -> Op[list[float | None]]:
    """Estimate how many rows each query would begin by fetching, through its best index, or None where it cannot tell.

    No row is read. The figures only guide the choice of which table to read first.
    """
    assert snapshot
    catalogs, bound = zip(*(query._bound_query() for query in queries), strict=True)
    return estimating.rows_at_start(catalogs[0], bound, snapshot)


def explain(query: Rows[Any]) -> Op[str]:
    """Describe how the planner would run a query."""
    return reading.answer_with(explaining.explain, *query._bound_query())


def all_rows(query: Rows[Any], snapshot: OptionalSnapshot, on_batch: Callable[[list[Any]], list[Any]]) -> Op[list[Any]]:
    """Return the results as plain tuples. Each batch passes through `on_batch` as it is found."""
    catalog, bound = query._bound_query()
    bound = bound._replace(snapshot=snapshot, shape=on_batch, most_held=MAX_ROWS_IN_MEMORY)
    return reading.answer_with(answers.rows, catalog, bound)


def first_of_each_group(
    query: Rows[Any], group: list[Expr], order: list[Any], count: int, other_name: Any, snapshot: OptionalSnapshot
) -> Op[Condition]:
    """Return a condition that keeps the first rows of each group of a query on one model, by seeking their keys.

    `other_name` is an alias of the model. The condition also keeps the groups that have a NULL, whole. It keeps
    every row if the groups are so many that reading them costs less.
    """
    source, outer = query._spec.root, source_of(other_name)
    columns = [field._term for field in group]
    if (yield from _has_too_many_groups_to_seek(query, tuple(columns), snapshot)):
        return truth(True)
    outer_columns = renamed(tuple(columns), source, outer)
    same_group = [Condition(nodes.Compare("==", *pair)) for pair in zip(columns, outer_columns, strict=True)]
    # A condition on the group's values alone picks the groups, and would only keep an index from serving the seek.
    within_groups = [test for test in logic.conjuncts(query._spec.where) if set(nodes.columns_in(test)) - set(columns)]
    group_rows = query._copy_as(type(query), where=tuple(within_groups)).where(*same_group)
    first_keys = group_rows.sort_by(*order).limit(count).select(Expr(source.key))
    groups = Rows[Any](renamed(query._spec, source, outer))
    catalog, bound = groups._bound_query(group=outer_columns, select=(first_keys._subquery(nodes.ValueSet),))
    rows = yield from answers.rows(catalog, bound._replace(snapshot=snapshot))
    is_first = logic.membership(source.key, set().union(*(keys for (keys,) in rows)))
    in_no_group = [
        nodes.IsNull(column)
        for column in columns
        if isinstance(column, Column)
        and column.nullable
        and not logic.rejects_null(nodes.And(query._spec.where), column)
    ]
    return Condition(logic.combine(nodes.Or, [is_first, *in_no_group]))


def most_groups_to_seek(table_size: float) -> int:
    """Return for how many groups of a table a seek each costs less than reading their rows."""
    return min(max(int(table_size) // _ROWS_WORTH_A_SEEK, _FEW_GROUPS), _MOST_GROUPS_IN_AN_INDEX)


def _has_too_many_groups_to_seek(
    query: Rows[Any], columns: tuple[nodes.Term, ...], snapshot: OptionalSnapshot
) -> Op[bool]:
    """Tell whether a query has so many groups by `columns` that reading its rows costs less than a seek for each.

    It lists the groups, and stops at one more than are worth seeking.
    """
    [table_size] = (yield from sizes([query._spec.root.table.model], snapshot)).values()
    most_groups = most_groups_to_seek(table_size)
    catalog, bound = query.limit(most_groups + 1)._bound_query(group=columns, select=columns)
    return len((yield from answers.rows(catalog, bound._replace(snapshot=snapshot)))) > most_groups


def stored_column(field: Expr) -> Column:
    """Return the column of an expression that is just a field."""
    assert isinstance(field._term, Column)
    return field._term


def can_grow(frontier: Frontier) -> bool:
    """Say whether a frontier's values are compared just as a query gives them, so that `feed` can take it."""
    return plain_class(frontier.origin) in (int, str) and not frontier.origin.path.fold


def feed(query: Rows[Any], sink: Sink, snapshot: OptionalSnapshot, frontier: Frontier | None = None) -> Op[None]:
    """Hand the results to `sink` as plain tuples, a page at a time. A frontier keeps them to the rows of its values."""
    if frontier:
        query = query.where(Condition(nodes.In(frontier.origin, nodes.Value(frontier.values))))
    catalog, bound = query._bound_query()
    bound = bound._replace(snapshot=snapshot, shape=None, most_held=MAX_ROWS_IN_MEMORY, frontier=frontier)
    with closing(reading.answer_with(answers.stream, catalog, bound)) as stream:
        for effect in stream:
            if isinstance(effect, Emit):
                yield from sink(effect.rows)
            else:
                yield effect


def at_one_instant(
    models: Iterable[Any], snapshot: OptionalSnapshot, read: Callable[[OptionalSnapshot], Op[None]]
) -> Op[None]:
    """Run `read` on the given snapshot, or on a new one of these models. It may be run again from its start."""
    tables = [table_of(model) for model in dict.fromkeys(models)]
    return read(snapshot) if snapshot or not tables else reading.at_one_instant(shared_catalog(tables), tables, read)


def in_block(block: Block, models: list[Any], read: Callable[[OptionalSnapshot], Op[Any]], ordered: bool) -> Op[Any]:
    """Run `read` so that it sees a transaction's writes. The commit fails if the answer would then differ."""
    tables = [table_of(model) for model in dict.fromkeys(models)]
    return block.query(shared_catalog(tables), tables, read, comparable_copy if ordered else as_multiset)


def watcher_of(
    models: list[Any],
    read: Callable[[Snapshot], Op[list[Any]]],
    ordered: bool,
    source: tuple[Any, ...],
    shape: Callable[[list[Any]], list[Any]],
) -> Watcher:
    """Return the source of a statement's answers. Statements with an equal `source` and models share their runs."""
    tables = [table_of(model) for model in dict.fromkeys(models)]
    if not tables:
        raise QueryError("This statement gives the rows of no table, so there is nothing to watch. Use all().")
    identity = (*tables, comparable_copy(source), repr(source))
    return Watcher(lambda: WatchedRead(shared_catalog(tables), tables, read, ordered, identity), shape)
