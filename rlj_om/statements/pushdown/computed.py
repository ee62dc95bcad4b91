"""Finds the conditions that compare a column with values which SQLite can work out before that column's table is read.

In `created > (select max(created) from topic) - 7`, the subquery's read goes first. SQLite then gives the bound, and
only the rows above it are read. The statement works the bound out again, so it has to come out the same both times.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlj_om.statements import types
from rlj_om.statements.inference import is_aggregate, is_constant, is_volatile
from rlj_om.statements.pushdown.origins import narrowable_origins, origin
from rlj_om.statements.pushdown.outer_joins import KEEPING_NULL
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.pushdown.translate import comparable, names_one_row
from rlj_om.statements.queries import SWAPPED_OPERATORS
from rlj_om.statements.sqlite.render import RenderedSql, Renderer
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import CommonTable, Expression, FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    column_of,
    columns_in,
    has_subquery,
    outer_sources,
    same_expression,
    walk,
)

MOST_VALUES = 50_000  # that one comparison may narrow a read by

Reads = Mapping[FromSource, RedisRead]

_PLAIN_NUMBERS = (types.INT, types.FLOAT)


class Values(NamedTuple):
    """An expression's values: for each row of `source` if there is one, or the rows of the subquery after an IN."""

    node: Expression
    source: FromSource | None = None

    def parts(self) -> list[Any]:
        """Return every part of the statement that they are worked out from, with the tables that WITH defines."""
        source = self.source
        trees: list[Any] = [self.node, *([source.select, source.common_table, source.arguments] if source else [])]
        found: list[Any] = [source] if source else []
        for tree in trees:  # the loop also visits the tables that it adds
            for item in walk(tree):
                found.append(item)
                if isinstance(item, FromSource) and item.common_table and item.common_table not in trees:
                    trees.append(item.common_table)
        return found


@dataclass(eq=False)
class ComputedFilter:
    """Says that a read's rows count only where `target` compares by `operator` with one of some values."""

    target: SourceColumn
    operator: str
    values: list[Values]
    needs: set[FromSource]  # the reads that the values are worked out from

    @property
    def is_of_one_value(self) -> bool:
        """Whether it compares with one value, whose reads no other table's keys could narrow."""
        return not any(each.source or isinstance(each.node, nodes.SubqueryRows) for each in self.values)

    def rendered(self, renderer: Renderer) -> Callable[[Any], RenderedSql]:
        """Return the SELECT of the values, as a function of what replaces the statement's variables."""
        parts = [part for each in self.values for part in each.parts()]
        defined = {table for part in parts if isinstance(part, Select) for table in part.common_tables}
        tables = list(dict.fromkeys(part for part in parts if isinstance(part, CommonTable) and part not in defined))
        text = renderer.values(tables, self.values, MOST_VALUES + 1)
        return lambda substituted: renderer.with_parameters(text, substituted)

    def field_values(self, rows: list[Any]) -> set[Any] | None:
        """Return SQLite's results as the target's field has them, or None if they cannot be compared with it."""
        values, sql_type = {value for (value,) in rows} - {None}, self.target.type
        if len(rows) > MOST_VALUES or (sql_type in _PLAIN_NUMBERS and not set(map(type, values)) <= {int, float}):
            return None
        if self.operator != "=" and values:
            values = {(min if self.operator[0] == ">" else max)(values, key=sql_type.key)}  # the loosest bound
        return set(types.convert_column(sql_type.restore, list(values)))


def computed_filters(condition: Expression, sources: list[FromSource], reads: Reads) -> Iterator[ComputedFilter]:
    """Yield the filters that a condition puts on the reads of these sources, whose rows may be dropped by it."""
    for column, operator, values in _comparisons(condition):
        is_linked = operator == "=" and len(values) == 1 and _is_column_of_a_read(values[0], reads)
        if is_linked or column.source not in sources or not all(_fits(column, each.node.type) for each in values):
            continue
        parts = [part for each in values for part in each.parts()]
        if _is_self_contained(parts, values) and all(_is_repeatable(part, reads) for part in parts):
            needs = {part for part in parts if isinstance(part, FromSource) and part in reads}
            for target in narrowable_origins(column):
                if (
                    target.source in reads
                    and target.source not in needs
                    and target in reads[target.source].narrowable_columns
                ):
                    yield ComputedFilter(target, operator, values, needs)


def _comparisons(node: Expression) -> Iterator[tuple[SourceColumn, str, list[Values]]]:
    """Yield each column that a condition compares with other values than constants, with its operator and those."""
    match node:
        case nodes.ComparisonOperation(operator, left, right) if operator != "!=":
            yield from _comparison(left, operator, right)
            yield from _comparison(right, SWAPPED_OPERATORS.get(operator, operator), left)
        case nodes.Between(subject, low, high):
            yield from _comparison(subject, ">=", low)
            yield from _comparison(subject, "<=", high)
        case nodes.Membership(nodes.ColumnReference(column), [nodes.SubqueryRows() as rows]):
            yield column, "=", [Values(rows)]
        case nodes.Disjunction(parts):
            first, *others = [{c: values for c, op, values in _comparisons(part) if op == "="} for part in parts]
            for column, values in first.items():
                if all(column in other for other in others):
                    yield column, "=", [*values, *(each for other in others for each in other[column])]


def _comparison(
    subject: Expression, operator: str, other: Expression
) -> Iterator[tuple[SourceColumn, str, list[Values]]]:
    """Yield the subject if it is a column, and `other` is one value from subqueries or one for each row of a source."""
    column, sources = column_of(subject), outer_sources(other)
    if column and not sources and has_subquery(other):
        yield column, operator, [Values(other)]
    elif column and len(sources) == 1 and _is_null_without_row(other):
        yield column, operator, [Values(other, *sources)]


def _is_null_without_row(node: Expression) -> bool:
    """Say whether an expression is sure to be NULL where an outer join has found no row for its source."""
    if isinstance(node, KEEPING_NULL):
        return all(is_constant(operand) or _is_null_without_row(operand) for operand in node.operands)
    return isinstance(node, nodes.ColumnReference)


def _is_column_of_a_read(values: Values, reads: Reads) -> bool:
    """Say whether the values are a read's keys, or a recursive step's. Those narrow other reads with no SQL."""
    node = values.node
    if isinstance(node, nodes.SubqueryRows) and not node.select.operators:
        node = node.select.cores[0].results[0].node
    column = column_of(node)
    if not column:
        return False
    source = origin(column).source
    recursive_tables = [read.recursion.common_table for read in reads.values() if read.recursion]
    return source in reads or source.common_table in recursive_tables


def _fits(column: SourceColumn, sql_type: types.SqlType) -> bool:
    """Say whether a query compares values of this type with a column as SQLite does. Numbers are checked later."""
    if column.type in _PLAIN_NUMBERS:
        return sql_type in (*_PLAIN_NUMBERS, types.ANY)
    return sql_type is column.type and comparable(sql_type) and not sql_type.collation


def _is_self_contained(parts: list[Any], values: list[Values]) -> bool:
    """Say whether the parts name no outer row, and will end. Only a recursive table's own rows can be limited."""
    sources = {part for part in parts if isinstance(part, FromSource)}
    named = {part.column.source for part in parts if isinstance(part, nodes.ColumnReference)}
    recursive = {part for part in parts if isinstance(part, CommonTable) and part.recursive}
    is_in_a_step = any(each.source in walk(list(recursive)) for each in values)
    read_directly = {each.source.common_table for each in values if each.source}
    may_not_end = recursive - read_directly and not all(isinstance(each.node, nodes.SubqueryRows) for each in values)
    return named <= sources and not (is_in_a_step or may_not_end)


def _is_repeatable(part: Any, reads: Reads) -> bool:
    """Say whether a part of a statement gives the same values, in whatever order SQLite comes upon the rows."""
    match part:
        case nodes.FunctionCall(name, arguments) if is_aggregate(part):
            is_exact_sum = name in ("sum", "avg") and arguments[0].type.kind in ("decimal", *types.INTEGER_KINDS)
            return is_exact_sum or name in ("count", "min", "max")
        case nodes.FunctionCall():
            return not (part.window or is_volatile(part))
        case nodes.ScalarSubquery(select):
            return _has_one_row(select, reads)
        case Select() if part.limit:
            is_limited_already = _most_rows(part, reads) is not None and not part.offset
            return is_limited_already or _has_one_row(part, reads)
        case SelectCore() if part.grouped:
            return _has_no_bare_column(part)
        case Expression():
            return not (isinstance(part, nodes.Collate) or part.type.collation)
    return True


def _most_rows(select: Select, reads: Reads) -> int | None:
    """Return how many rows a SELECT has at most, if a query of Redis has done its limit or its aggregates."""
    sources = select.cores[0].sources
    is_pushed_down = not select.operators and len(sources) == 1 and sources[0] in reads
    return reads[sources[0]].most_rows if is_pushed_down else None


def _has_one_row(select: Select, reads: Reads) -> bool:
    """Say whether a SELECT cannot give several rows, of which the first would be a matter of chance."""
    [core, *others] = select.cores
    if others or core.values:
        return False
    if not core.sources or (core.grouped and not core.group) or _most_rows(select, reads) == 1:
        return True
    return names_one_row(core)


def _has_no_bare_column(core: SelectCore) -> bool:
    """Say whether a grouped core uses only aggregates and keys. Any other column comes from any row of its group."""
    uses = [core.results, core.having]
    keys = [item for item in walk(uses) if any(same_expression(item, key) for key in core.group)]
    outside = [item for item in walk(uses, {*core.aggregates, *keys}) if isinstance(item, nodes.ColumnReference)]
    return not columns_in([item for item in outside if item not in keys])
