"""What the planner runs of a statement: all of it, or whole SELECTs within it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rlj_om.api.expressions.terms import Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.inference import constant, has_affinity, is_constant, is_field
from rlj_om.statements.pushdown.translate import QueryTranslator, require
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, columns_in, conjuncts, outer_sources, tables_in, walk
from rlj_om.statements.tables import TableColumn

_FILTERS = (nodes.ComparisonOperation, nodes.Between, nodes.Membership, nodes.PatternMatch)


@dataclass(eq=False)
class RedisRead:
    """A query whose results SQLite has as a source's rows."""

    source: FromSource
    query: Any
    models: list[Any]  # that it reads; the first is its root
    fields: dict[SourceColumn, Expr]  # what it selects
    # The columns by which it may be kept to fewer rows.
    narrowable: dict[SourceColumn, TableColumn] = field(default_factory=dict)
    filtered: bool = False
    residue: list[Expression] = field(default_factory=list)  # conditions on its rows alone that only SQLite can test
    share: float = 1.0  # a guess at how much of its table it has to fetch


def whole(select: Select) -> Any:
    """The query that answers the statement, or None."""
    [core, *others], translator = select.cores, QueryTranslator()
    with suppress(QueryError):
        require(not (others or _better_staged(core, select)))
        query = _grouped(translator.rows(core), core, translator)
        term = translator.key if core.distinct else translator.term
        query = query.select(*[term(result.node) for result in core.results])
        query = query.having(translator.condition(core.having)) if core.having else query
        query = query.distinct() if core.distinct else query
        # Programs rely on SQLite's groups being in order. And no row leaves a sort until it is sure to fit in memory.
        keys = [result.node for result in core.results] if core.distinct else core.group
        query = query.sort_by(*translator.order(select.order) or map(translator.key, keys))
        limit, offset = _page(select)
        query = query.limit(limit) if limit >= 0 else query
        query = query.offset(offset) if offset else query
        queries.check(query)
        return query
    return None


def lift(select: Select) -> list[RedisRead]:
    """Replaces each SELECT whose rows the planner can group or limit with one that reads the planner's results."""
    reads = []
    for item in walk(select):  # it goes on into what is left of each
        for core in item.cores if isinstance(item, Select) else ():
            with suppress(QueryError):
                reads.append(_lifted(core, Select([core]) if item.operators else item))
            with suppress(QueryError):
                reads.append(_semi_join(core))
    return reads


def is_lookup(node: Expression) -> bool:
    """Say whether a condition asks for particular values, by `=` or IN."""
    if isinstance(node, nodes.ComparisonOperation):
        return node.operator == "="
    return isinstance(node, nodes.Membership)


def has_window(tree: Any) -> bool:
    return any(isinstance(item, nodes.FunctionCall) and item.window for item in walk(tree))


def _better_staged(core: SelectCore, select: Select) -> bool:
    """Whether a parent table has a filter that no index serves. The planner would not start there, and it should."""
    sources = list(tables_in(core))
    if len(sources) < 2 or (select.limit and not core.grouped):
        return False
    tested: set[TableColumn] = set()
    for node in walk([core.where, [source.on for source in core.sources]]):
        used = columns_in(node) if isinstance(node, _FILTERS) else []
        if len(used) == 1 and (own := used[0].own):
            if own.unique and is_lookup(node):
                return False
            tested.add(own)
    parents = {column.own.parent for source in sources for column in source.columns if column.own}
    unindexed = {own.table for own in tested} - {own.table for own in tested if own.indexed}
    if not any(own.indexed for own in tested):
        unindexed.discard(sources[0].table)  # with no index to go by, it starts from the first
    return any(table.model in parents for table in unindexed)


def _grouped(query: Any, core: SelectCore, translator: QueryTranslator) -> Any:
    require(core.aggregates or core.group or not core.having)
    return query.group_by(*map(translator.key, core.group)) if core.group else query


def _page(select: Select) -> tuple[int, int]:
    """The limit, which is negative if there is none, and the offset."""
    require(all(is_constant(node) for node in (select.limit, select.offset) if node))
    limit, offset = evaluate(select.limit) if select.limit else -1, evaluate(select.offset) if select.offset else 0
    require(type(limit) is type(offset) is int)
    return limit, max(offset, 0)


def _lifted(core: SelectCore, select: Select) -> RedisRead:
    require(not (outer_sources([core, select.order]) or _better_staged(core, select)))
    translator = QueryTranslator()
    query = _grouped(translator.rows(core), core, translator)
    having = []
    for node in conjuncts(core.having):
        try:
            query = query.having(translator.condition(node))
        except QueryError:
            having.append(node)
    limited = False
    with suppress(QueryError):
        limit, offset = _page(select)
        require(limit >= 0 and not (having or core.distinct or has_window([core.results, select.order])))
        query, limited = query.sort_by(*translator.order(select.order)).limit(limit + offset), True
    require(core.grouped or limited)

    rest = [core.results, having, select.order]
    used = [node for node in walk(rest, set(core.aggregates)) if _belongs(node, core)]
    source, columns = FromSource(alias=core.sources[0].alias), dict[Any, SourceColumn]()
    models = models_in([core.sources, core.where, core.having])
    read = RedisRead(source, query, models, {}, filtered=bool(core.where or core.having or limited))
    keys = [] if limited else [node.column for node in core.group if isinstance(node, nodes.ColumnReference)]
    for node in used or core.aggregates[:1] or [core.sources[0].columns[0].node()]:
        if (name := _identity(node)) not in columns:
            column = columns[name] = SourceColumn(source, "", f"column{len(columns) + 1}", node.type)
            column.is_field, column.has_affinity = is_field(node), has_affinity(node)
            read.fields[column] = translator.term(node)
            if name in keys:
                read.narrowable[column] = name.own
    if not (limited and select.order):
        read.query = query.sort_by(*map(translator.key, core.group))
    queries.check(read.query.select(*read.fields.values()))

    for node, column in [(node, columns[_identity(node)]) for node in used]:
        if isinstance(node, nodes.ColumnReference):
            node.column = column
        else:  # an aggregate has neither affinity nor collation, and nor has a function of a column
            node.name, node.arguments = "coalesce", [column.node(), constant(None)]
    source.columns = list(columns.values())
    core.sources, core.where = [source], _all_of(having)
    core.group, core.having, core.aggregates = [], None, []
    return read


def _semi_join(core: SelectCore) -> RedisRead:
    """Has the planner test a lone table's rows with EXISTS, for which it needs only one match of each."""
    require(len(core.sources) == 1 and core.sources[0].table and not _better_staged(core, Select([core])))
    [source], translator = core.sources, QueryTranslator()
    query, tests = translator.rows(SelectCore(sources=[source])), []
    for node in conjuncts(core.where):
        test = node.operand if isinstance(node, nodes.LogicalNot) else node
        if isinstance(test, nodes.ExistsSubquery) and outer_sources(node) == {source}:
            with suppress(QueryError):
                query = query.where(translator.condition(node))
                tests.append(node)
    require(tests)
    queries.check(query)
    read = RedisRead(source, query, models_in([source, tests]), {}, filtered=True)
    core.where = _all_of([node for node in conjuncts(core.where) if node not in tests])
    source.table = None  # its rows are no longer all those that another appearance of the table may need
    return read


def _all_of(conditions: list[Expression]) -> Expression | None:
    return nodes.Conjunction(conditions) if conditions else None


def models_in(tree: Any) -> list[Any]:
    return [table.model for table in tables_in(tree).values()]


def _belongs(node: Any, core: SelectCore) -> bool:
    """Say whether a part of a tree is a column of the core's sources, or an aggregate over its rows."""
    if isinstance(node, nodes.ColumnReference):
        return node.column.source in core.sources
    return isinstance(node, nodes.FunctionCall) and node in core.aggregates


def _identity(node: Expression) -> Any:
    """Return what the uses of one value have in common: its column, or else the node itself."""
    return column_of(node) or node
