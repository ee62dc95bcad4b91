"""Which rows of each table SQLite needs.

It is given a superset of those that count, and applies every condition itself. A table is read through the conditions
on it alone, and through the keys of the tables that it is joined to.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Condition, Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.inference import is_constant
from rlj_om.statements.pushdown.split import RedisRead, has_window, is_lookup
from rlj_om.statements.pushdown.translate import QueryTranslator, comparable, require
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    column_of,
    columns_in,
    conjuncts,
    has_subquery,
    leaves,
    outer_sources,
    same,
    tables_in,
    walk,
)
from rlj_om.statements.tables import TableColumn

# Guesses at the share of a table that an index gives for a condition.
_ONE_ROW, _ONE_VALUE, _RANGE, _OPEN_RANGE = 1e-6, 0.1, 0.15, 0.4


class KeyLink(NamedTuple):
    """The target's rows count only where its column holds a value that the supplier's does."""

    supplier: SourceColumn
    target: SourceColumn


@dataclass
class Pushdown:
    reads: dict[FromSource, RedisRead]
    links: list[KeyLink]
    joined: list[SourceColumn]  # those of the reads that SQLite will look rows up by
    with_keys: list[SourceColumn]  # of any source: those that are looked up by a key, which needs a column of its own

    @property
    def models(self) -> list[Any]:
        return [model for read in self.reads.values() for model in read.models]


class _Test(NamedTuple):
    node: Expression
    sources: list[FromSource]  # whose rows may be dropped where it fails
    padded: list[FromSource]  # of those, the ones for which an outer join would then put NULLs


def push_down(select: Select, lifted: list[RedisRead]) -> Pushdown:
    reads = {read.source: read for read in lifted}
    used = columns_in(select)
    sources = tables_in(select)
    for source, table in sources.items():
        reads[source] = RedisRead(source, table.model.find(), [table.model], {})
    for source, read in reads.items():
        if not read.fields:
            _choose_columns(read, [s for s in sources if s.table is source.table] or [source], used)
    found = Pushdown(reads, [], [], [])
    for core in (item for item in walk(select) if isinstance(item, SelectCore)):
        for test in _tests(core):
            _filter(test, reads)
            found.links += _links(test, reads)
            compared = [_origin(column) for pair in _equalities(test.node) for column in pair]
            found.joined += [column for column in compared if column.source in reads and not column.type.key]
        found.with_keys += _compared_by_key(core)
    found.joined += [column for column in found.with_keys if column.source in reads]
    for link in found.links:  # a supplier also narrows whatever its target would, by the same column
        onward = (KeyLink(link.supplier, other.target) for other in found.links if other.supplier is link.target)
        found.links += [
            new for new in onward if new not in found.links and new.supplier.source is not new.target.source
        ]
    return found


def _choose_columns(read: RedisRead, twins: list[FromSource], used: list[SourceColumn]) -> None:
    """The appearances of a table share one in SQLite, so each reads all the columns that any of them uses."""
    source, table = read.source, next(column.own.table for column in read.source.columns if column.own)
    wanted = [column.own for column in used if column.source in twins and column.own]
    key = table.key if len(twins) > 1 or table.rowid or not wanted else []
    own = {column.own: column for column in source.columns}
    columns = {own.get(c) or SourceColumn.of(source, c): c for c in dict.fromkeys([*key, *wanted])}
    read.fields, read.narrowable = {column: field.of(table.model) for column, field in columns.items()}, columns


def _tests(core: SelectCore) -> Iterator[_Test]:
    sources = leaves(core.sources)
    simple = all(source.join not in ("RIGHT", "FULL") and not source.nested for source in core.sources)
    padded = [source for source in sources if source.join == "LEFT" or not simple]
    for node in _parts(core.where):
        yield _Test(node, sources, padded)
    for source in sources if simple else ():
        for node in _parts(source.on):
            yield _Test(node, [source], []) if source.join == "LEFT" else _Test(node, sources, padded)


def _parts(condition: Expression | None) -> Iterator[Expression]:
    """Its conjuncts, and what all the arms of an OR among them have in common."""
    for node in conjuncts(condition):
        yield node
        yield from queries.in_every_arm(node)


# Columns of subqueries


def _passed_on(select: Select, position: int, narrowing: bool) -> SourceColumn | None:
    """The column that a result is. With `narrowing`, only if dropping rows by it first changes no other result."""
    [core, *others] = select.cores
    node = core.results[position].node
    column = column_of(node)
    if others or core.values or not column or column.source not in leaves(core.sources):
        return None
    by_it = not core.grouped or any(same(node, key) for key in core.group)
    return column if not narrowing or (by_it and not select.limit and not has_window(select)) else None


def _origin(column: SourceColumn, narrowing: bool = False) -> SourceColumn:
    """The innermost column whose values it has."""
    source = column.source
    select = source.common.select if source.common else source.select
    if not select or (narrowing and source.common and source.common.uses > 1):
        return column
    inner = _passed_on(select, source.columns.index(column), narrowing)
    return _origin(inner, narrowing) if inner else column


# Conditions on one table


def _filter(test: _Test, reads: dict[FromSource, RedisRead]) -> None:
    columns = [column for column in columns_in(test.node) if column.source in test.sources]
    for source, outer in dict.fromkeys((_origin(column, True).source, column.source) for column in columns):
        if read := reads.get(source):
            origins = {column: _origin(column, True) for column in columns if column.source is outer}
            usable = {column: origin for column, origin in origins.items() if origin in read.narrowable}
            fields = {column: read.fields[origin] for column, origin in usable.items()}
            strict = outer in test.padded or outer is not source
            if (condition := queries.implied(test.node, partial(_translated, fields, strict))) is not None:
                read.query, read.filtered = read.query.where(condition), True
                own = {column: read.narrowable[origin] for column, origin in usable.items()}
                read.share = _shares(read.share, _share(test.node, own))
            elif not strict and is_constant(test.node, given=source.columns):
                read.residue.append(test.node)


def _translated(fields: dict[SourceColumn, Expr], strict: bool, node: Expression) -> Condition | None:
    """The node as a condition on these fields alone, if it is one. If `strict`, it must never hold of NULLs."""
    try:
        require(not has_subquery(node))
        condition = QueryTranslator(fields.get).condition(node)
    except QueryError:
        return None
    return condition if not strict or queries.rejects_null(condition) else None


def _share(node: Expression, own: dict[SourceColumn, TableColumn]) -> float:
    """Guess what share of its table an index gives for a condition."""
    match node:
        case nodes.Conjunction(parts):
            return min(_share(part, own) for part in parts)
        case nodes.Disjunction(parts):
            return min(sum(_share(part, own) for part in parts), 1)
    column, *others = [own.get(column) for column in columns_in(node)] or [None]
    if others or not (column and column.indexed):
        return 1
    if is_lookup(node):
        return min((_ONE_ROW if column.unique else _ONE_VALUE) * (len(node.operands) - 1), 1)
    match node:
        case nodes.Between():
            return _RANGE
        case nodes.ComparisonOperation("<" | "<=" | ">" | ">="):
            return _OPEN_RANGE
    return 1


def _shares(a: float, b: float) -> float:
    return _RANGE if a == b == _OPEN_RANGE else min(a, b)


# Conditions between tables


def _equalities(node: Expression) -> list[tuple[SourceColumn, SourceColumn]]:
    """Return the two columns, if a condition says that those of two sources are equal."""
    match node:
        case nodes.ComparisonOperation("=", nodes.ColumnReference(left), nodes.ColumnReference(right)):
            return [(left, right)] if left.source is not right.source else []
    return []


def _compared_by_key(core: SelectCore) -> Iterator[SourceColumn]:
    """Where sources meet. SQLite would call a key's function for every pair of rows, and could use no index."""
    conditions = [core.where, *(source.on for source in leaves(core.sources))]
    for node in (part for condition in conditions for part in _parts(condition)):
        if isinstance(node, nodes.ComparisonOperation | nodes.Between) and not has_subquery(node):
            columns = [column for column in map(column_of, node.operands) if column and column.type.key]
            if columns and len(outer_sources(node)) > 1:
                yield from (c for c in columns if not (c.source.common and c.source.common.recursive))


def _pairs(test: _Test) -> Iterator[tuple[SourceColumn | None, SourceColumn | None]]:
    """Suppliers and targets."""

    def targets(pairs: list[tuple[SourceColumn, SourceColumn]]) -> Iterator[tuple[SourceColumn, SourceColumn]]:
        for a, b in pairs:
            yield from ((supplier, target) for supplier, target in ((a, b), (b, a)) if target.source in test.sources)

    node = test.node
    yield from targets(_equalities(node))
    match node:
        case nodes.Membership(nodes.ColumnReference(subject), [nodes.SubqueryRows(select)]):
            yield subject, _passed_on(select, 0, narrowing=True)
            yield _passed_on(select, 0, narrowing=False), subject if subject.source in test.sources else None
        case nodes.ExistsSubquery():
            select = node.select
        case _:
            return
    # An outer row counts only if the subquery has a row for it.
    if not select.operators and not select.cores[0].grouped:
        inner = [pair for part in _parts(select.cores[0].where) for pair in _equalities(part)]
        yield from targets(inner)


def _links(test: _Test, reads: dict[FromSource, RedisRead]) -> Iterator[KeyLink]:
    for supplier, target in _pairs(test):
        if supplier and target and supplier.type is target.type and comparable(target.type):
            link = KeyLink(_origin(supplier), _origin(target, narrowing=True))
            ours, theirs = reads.get(link.target.source), reads.get(link.supplier.source)
            if ours and theirs and ours is not theirs and link.target in ours.narrowable:
                yield link
