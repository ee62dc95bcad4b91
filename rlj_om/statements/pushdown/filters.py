"""Decides which rows of each table have to be read from Redis for SQLite.

SQLite is given a superset of the rows that count, and applies every condition itself. A table is read through the
conditions on it alone, and through the keys of the tables that it is joined to.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
To narrow a read is to keep it to fewer rows. In a join, the supplier is the column whose values narrow the target.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Condition, Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.inference import is_constant
from rlj_om.statements.pushdown import origins
from rlj_om.statements.pushdown.computed import (
    Comparison,
    ComputedFilter,
    Values,
    computed_filters,
    filters_for,
    listed_columns,
)
from rlj_om.statements.pushdown.origins import narrowable_origins, origin
from rlj_om.statements.pushdown.recursion import Recursion, recursion_by, recursive_step
from rlj_om.statements.pushdown.row_values import implied_tests
from rlj_om.statements.pushdown.split import RedisRead, is_lookup
from rlj_om.statements.pushdown.translate import QueryTranslator, comparable, require
from rlj_om.statements.sqlite.render import RenderedSql
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    column_of,
    columns_in,
    conjuncts,
    flatten_joins,
    has_subquery,
    outer_sources,
    tables_in,
    walk,
)
from rlj_om.statements.tables import TableColumn

# Guesses at the share of a table that an index gives for a condition.
_ONE_ROW, _ONE_VALUE, _RANGE, OPEN_RANGE = 1e-6, 0.1, 0.15, 0.4

_ColumnPairs = Iterable[tuple[SourceColumn | None, SourceColumn | None]]


class KeyLink(NamedTuple):
    """A join by which one table narrows another: the target's rows count only for values that the supplier has."""

    supplier: SourceColumn
    target: SourceColumn
    matches_null: bool = False  # as in EXCEPT and INTERSECT. No key stands for NULL, so the supplier must have none


@dataclass
class Pushdown:
    """The reads that fill SQLite's tables for one statement, and what is known of the joins between them."""

    reads: dict[FromSource, RedisRead]
    links: list[KeyLink]
    joined: list[SourceColumn]  # those of the reads that SQLite will look rows up by
    # Of any source: those that are looked up by a key, which needs a column of its own.
    columns_with_keys: list[SourceColumn]
    # Each with the SELECT of its values, once the call's constants are known.
    computed_filters: dict[ComputedFilter, RenderedSql | None] = field(default_factory=dict)

    @property
    def models(self) -> list[Any]:
        return [model for read in self.reads.values() for model in read.models]


class _SourceCondition(NamedTuple):
    """One condition of WHERE or ON, with the sources that it may filter."""

    node: Expression
    sources: list[FromSource]  # whose rows may be dropped where it fails
    padded: list[FromSource]  # of those, the ones for which an outer join would then put NULLs


def push_down(select: Select, pushed_selects: list[RedisRead]) -> Pushdown:
    """Plan a read for each table of a statement, beside the reads that already stand for whole SELECTs in it."""
    reads = {read.source: read for read in pushed_selects}
    used = columns_in(select)
    sources = tables_in(select)
    for source, table in sources.items():
        reads[source] = RedisRead(source, table.model.find(), [table.model], {})
    for recursion in _recursions(select, reads):
        read = reads[recursion.found_by.source]
        read.recursion, read.filtered = recursion, True
    for source, read in reads.items():
        if not read.fields:
            appearances = [other for other in sources if other.table is source.table] or [source]
            _choose_columns(read, appearances, used)
    pushdown = Pushdown(reads, [], [], [])
    links: list[KeyLink] = []
    for core in (item for item in walk(select) if isinstance(item, SelectCore)):
        for condition in source_conditions(core):
            _add_filters(condition, reads)
            links += _links(_joined_columns(condition), reads)
            pushdown.computed_filters |= dict.fromkeys(computed_filters(condition.node, core, condition.sources, reads))
            compared = [origin(column) for pair in equalities(condition.node) for column in pair]
            pushdown.joined += [column for column in compared if column.source in reads and not column.type.key]
        links += [link for link in _links(_tested_columns(core), reads) if link not in links]
        pushdown.columns_with_keys += _compared_by_key(core)
    pushdown.joined += [column for column in pushdown.columns_with_keys if column.source in reads]
    for compound in (item for item in walk(select) if isinstance(item, Select)):
        _narrow_matched_results(compound, pushdown, links)
    _add_transitive_links(links)
    for link in links:
        supplier = _supplying_column(link.supplier, reads)
        if supplier and supplier.source is not link.target.source:
            pushdown.links.append(link._replace(supplier=supplier))
    return pushdown


def _recursions(select: Select, reads: dict[FromSource, RedisRead]) -> Iterator[Recursion]:
    """Yield a recursion for each recursive table whose step can be followed from the values of its first rows."""
    for common_table in (item for item in walk(select) if isinstance(item, nodes.CommonTable) and item.recursive):
        step = recursive_step(common_table)
        recursion = _recursion_in(*step) if step else None
        if recursion:
            for values in recursion.first_values.values():
                values.columns[:] = map(origin, values.columns)
            if all(column.source in reads for column in recursion.first_values[recursion.leads_to].columns):
                yield recursion


def _recursion_in(step: SelectCore, rows_so_far: FromSource) -> Recursion | None:
    """Find an equality by which a recursive step joins a table, which can then be read level by level, not whole."""
    # A condition on the rows so far may limit the number of levels, as `depth < 3` does.
    required = [condition.node for condition in source_conditions(step) if rows_so_far in condition.sources]
    joins = [
        (supplier, target)
        for condition in source_conditions(step)
        for supplier, target in _joined_by_equality(equalities(condition.node), condition)
    ]
    for earlier, found_by in joins:
        if earlier.source is rows_so_far and found_by.source.table:
            # The table's column for each column that a join makes identical to it. With a `type.key`, equal values
            # may be spelt apart, as 1.0 and 1.00 are.
            copies = {b: a for a, b in joins if a.source is found_by.source and a.type is b.type and not a.type.key}
            if recursion := recursion_by(earlier, found_by, required, copies):
                return recursion
    return None


def _supplying_column(column: SourceColumn, reads: dict[FromSource, RedisRead]) -> SourceColumn | None:
    """Return the column of a read whose keys will include all of this column's values, if there is one."""
    if column.source in reads:
        return column
    for read in reads.values():
        if read.recursion and read.recursion.common_table is column.source.common_table:
            return read.recursion.carried.get(column.source.columns.index(column))
    return None


def _add_transitive_links(links: list[KeyLink]) -> None:
    """Add to the list a link from column A to C wherever A narrows B and B narrows C, so C need not wait for B."""
    for link in links:  # the loop also visits the links that it adds
        onward = [
            KeyLink(link.supplier, other.target, link.matches_null and other.matches_null)
            for other in links
            if other.supplier is link.target
        ]
        links += [new for new in onward if new not in links and new.supplier.source is not new.target.source]


def _choose_columns(read: RedisRead, appearances: list[FromSource], used: list[SourceColumn]) -> None:
    """Set the columns that a read selects.

    The appearances of one table share a table in SQLite, so each reads all the columns that any of them uses.
    """
    source = read.source
    table = next(column.table_column.table for column in source.columns if column.table_column)
    wanted = [column.table_column for column in used if column.source in appearances and column.table_column]
    needs_key = len(appearances) > 1 or read.recursion or table.rowid or not wanted
    if needs_key:
        wanted = [*table.key, *wanted]
    existing = {column.table_column: column for column in source.columns}
    columns = {existing.get(own) or SourceColumn.of(source, own): own for own in dict.fromkeys(wanted)}
    read.fields = {column: own.of(table.model) for column, own in columns.items()} | read.subquery_fields()
    read.narrowable_columns = columns


def source_conditions(core: SelectCore) -> Iterator[_SourceCondition]:
    """Yield the conditions of a core that are safe to filter its sources by."""
    sources = flatten_joins(core.sources)
    has_simple_joins = origins.has_simple_joins(core)
    padded = [source for source in sources if source.join == "LEFT" or not has_simple_joins]
    for node in _required_conditions(core.where):
        yield _SourceCondition(node, sources, padded)
    if not has_simple_joins:
        return
    for source in sources:
        for node in _required_conditions(source.on):
            if source.join == "LEFT":  # its ON drops no row of the tables before it
                yield _SourceCondition(node, [source], [])
            else:
                yield _SourceCondition(node, sources, padded)


def _required_conditions(condition: Expression | None) -> Iterator[Expression]:
    """Yield tests that must hold if a condition does: its conjuncts, and what all the arms of an OR have in common.

    A test of row values, such as `(a, b) = (1, 2)`, is given as tests of single values.
    """
    for node in conjuncts(condition):
        for required in (node, *queries.in_every_arm(node)):
            yield from implied_tests(required)


# Conditions on one table


def _add_filters(condition: _SourceCondition, reads: dict[FromSource, RedisRead]) -> None:
    """Add to each read whatever a condition implies about the rows of that read alone."""
    columns = [column for column in columns_in(condition.node) if column.source in condition.sources]
    # For each read, and each source that the condition names, the read's columns in place of that source's. The two
    # differ where `outer` is a subquery, with `source` inside it.
    replacements: dict[tuple[FromSource, FromSource], dict[SourceColumn, SourceColumn]] = {}
    for column in columns:
        for inner in narrowable_origins(column):
            if inner.source in reads and inner in reads[inner.source].narrowable_columns:
                replacements.setdefault((inner.source, column.source), {})[column] = inner
    for (source, outer), usable in replacements.items():
        read = reads[source]
        fields = {column: read.fields[inner] for column, inner in usable.items()}
        must_reject_null = outer in condition.padded or outer is not source
        implied = queries.implied(condition.node, partial(exact_filter, fields, must_reject_null))
        if implied is not None:
            read.query, read.filtered = read.query.where(implied), True
            table_columns = {column: read.narrowable_columns[inner] for column, inner in usable.items()}
            read.selectivity = _combined_selectivity(read.selectivity, _selectivity(condition.node, table_columns))
        elif not must_reject_null and is_constant(condition.node, given=source.columns):
            read.sqlite_conditions.append(condition.node)


def exact_filter(fields: dict[SourceColumn, Expr], must_reject_null: bool, node: Expression) -> Condition | None:
    """Return an expression as a query's condition on these fields alone, or None if it cannot be one."""
    try:
        require(not has_subquery(node))
        condition = QueryTranslator(fields.get).condition(node)
    except QueryError:
        return None
    return condition if not must_reject_null or queries.rejects_null(condition) else None


def _selectivity(node: Expression, table_columns: dict[SourceColumn, TableColumn]) -> float:
    """Guess what share of its table an index gives for a condition."""
    match node:
        case nodes.Conjunction(parts):
            return min(_selectivity(part, table_columns) for part in parts)
        case nodes.Disjunction(parts):
            return min(sum(_selectivity(part, table_columns) for part in parts), 1)
    column, *others = [table_columns.get(column) for column in columns_in(node)] or [None]
    if others or not (column and column.leads_an_index):
        return 1
    if is_lookup(node):
        return min((_ONE_ROW if column.unique else _ONE_VALUE) * (len(node.operands) - 1), 1)
    match node:
        case nodes.Between():
            return _RANGE
        case nodes.ComparisonOperation("<" | "<=" | ">" | ">="):
            return OPEN_RANGE
    return 1


def _combined_selectivity(a: float, b: float) -> float:
    """Guess the selectivity of two conditions together. Two open ranges are taken for the two ends of one."""
    return _RANGE if a == b == OPEN_RANGE else min(a, b)


# Conditions between tables


def equalities(node: Expression) -> list[tuple[SourceColumn, SourceColumn]]:
    """Return the two columns, if a condition says that those of two sources are equal."""
    match node:
        case nodes.ComparisonOperation("=", nodes.ColumnReference(left), nodes.ColumnReference(right)):
            return [(left, right)] if left.source is not right.source else []
    return []


def _compared_by_key(core: SelectCore) -> Iterator[SourceColumn]:
    """Yield the columns that are compared with another source's through a key function.

    Their keys are stored. Otherwise SQLite would call the function for every pair of rows, and could use no index.
    """
    conditions = [core.where, *(source.on for source in flatten_joins(core.sources))]
    for node in (part for condition in conditions for part in _required_conditions(condition)):
        if isinstance(node, nodes.ComparisonOperation | nodes.Between) and not has_subquery(node):
            columns = [column for column in map(column_of, node.operands) if column and column.type.key]
            if columns and len(outer_sources(node)) > 1:
                yield from (
                    column
                    for column in columns
                    if not (column.source.common_table and column.source.common_table.recursive)
                )


def _joined_by_equality(
    pairs: list[tuple[SourceColumn, SourceColumn]], condition: _SourceCondition
) -> Iterator[tuple[SourceColumn, SourceColumn]]:
    """Yield each equality as (supplier, target) in both directions, where the condition may drop the target's rows."""
    for a, b in pairs:
        yield from ((supplier, target) for supplier, target in ((a, b), (b, a)) if target.source in condition.sources)


def _joined_columns(condition: _SourceCondition) -> _ColumnPairs:
    """Yield each (supplier, target) pair of columns that a condition joins, by `=`, IN or EXISTS.

    Either is None where a subquery's result is no plain column, or the target's rows may not be dropped.
    """
    node = condition.node
    yield from _joined_by_equality(equalities(node), condition)
    match node:
        case nodes.Membership(subjects, [nodes.SubqueryRows(select)]):
            for position, subject in listed_columns(subjects, select):
                yield from ((subject, origins.narrowable_result(select, core, position)) for core in select.cores)
                if subject.source in condition.sources and not select.operators:
                    yield origins.result_column(select.cores[0], position), subject
        case nodes.ExistsSubquery():
            select = node.select
        case _:
            return
    # An outer row counts only if the subquery has a row for it.
    if not select.operators and not select.cores[0].grouped:
        inner = [pair for part in _required_conditions(select.cores[0].where) for pair in equalities(part)]
        yield from _joined_by_equality(inner, condition)


def _tested_columns(core: SelectCore) -> _ColumnPairs:
    """Yield each (supplier, target) pair of an IN whose false results count too, as among results or under a NOT.

    The subquery's other rows make no difference only if neither column can be NULL.
    """

    def is_never_null(column: SourceColumn | None, owner: SelectCore) -> bool:
        return bool(
            column and not _may_be_null(column) and origins.is_never_padded(column.source, owner) and not owner.grouped
        )

    for node in walk([core.results, core.where]):
        match node:
            case nodes.Membership(nodes.ColumnReference(subject), [nodes.SubqueryRows(select)]) if not select.operators:
                listed = origins.narrowable_result(select, select.cores[0], 0)
                if is_never_null(subject, core) and is_never_null(listed, select.cores[0]):
                    yield subject, listed


def _narrow_matched_results(compound: Select, pushdown: Pushdown, links: list[KeyLink]) -> None:
    """Let the cores of an EXCEPT or INTERSECT narrow each other's reads.

    Where the supplying result is a plain field, this adds to `links`. Otherwise it adds a computed filter, for which
    SQLite runs the supplying core first. That cannot find NULLs, which these operators take for equal.
    """
    has_two_cores = len(compound.cores) == 2  # a third might bring a collation
    for supplying, position, target in _matched_results(compound):
        supplier, matches_null = _result_field(compound, supplying, position), _may_be_null(target)
        links += [link._replace(matches_null=matches_null) for link in _links([(supplier, target)], pushdown.reads)]
        if has_two_cores and not (supplier or matches_null):
            rows = nodes.SubqueryRows(Select([supplying], types=compound.types))
            comparison = Comparison(target, "=", [Values(rows, position=position)])
            pushdown.computed_filters |= dict.fromkeys(filters_for(comparison, pushdown.reads))


def _matched_results(select: Select) -> Iterator[tuple[SelectCore, int, SourceColumn]]:
    """Yield (core, position, field) for each field whose rows count only if they match that result of that core.

    A later core's row counts only if the first core has it, and the reverse holds for INTERSECT.
    """
    if not select.operators or not set(select.operators) <= {"EXCEPT", "INTERSECT"}:
        return
    first, *others = select.cores
    pairs = [(first, core) for core in others]
    pairs += [(core, first) for core, operator in zip(others, select.operators, strict=True) if operator == "INTERSECT"]
    for position in range(len(select.types)):
        for supplying, core in pairs:
            target = _result_field(select, core, position)
            if target and not target.type.key:  # with a key function, values that are spelt apart may be equal
                yield supplying, position, target


def _result_field(compound: Select, core: SelectCore, position: int) -> SourceColumn | None:
    """Return the field that gives a result of one of a compound's cores, if that core may be narrowed by it."""
    # The compound's limit applies to the matched rows, which stay as they are.
    alone = replace(compound, cores=[core], operators=[], limit=None)
    return origins.sole_origin(origins.narrowable_result(alone, core, position), core)


def _may_be_null(column: SourceColumn) -> bool:
    """Say whether SQLite may have NULL in a field's column. It takes NaN as NULL."""
    return not column.table_column or column.table_column.nullable or column.type.kind in ("float", "any")


def _links(pairs: _ColumnPairs, reads: dict[FromSource, RedisRead]) -> Iterator[KeyLink]:
    """Yield the links by which the suppliers of these pairs narrow the reads of their targets."""
    for supplier, outer_target in pairs:
        if supplier and outer_target and supplier.type is outer_target.type and comparable(supplier.type):
            for target in narrowable_origins(outer_target):
                link, read = KeyLink(origin(supplier), target), reads.get(target.source)
                if read and link.supplier.source is not target.source and target in read.narrowable_columns:
                    yield link
