"""Finds the conditions that compare a column with values which SQLite can work out before that column's table is read.

In `created > (select max(created) from topic) - 7`, the subquery's read goes first. SQLite then gives the bound, and
only the rows above it are read. The statement works the bound out again, so it has to come out the same both times.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
A source is an item of FROM. A row is padded if an outer join has put NULLs in the place of a source.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlj_om.statements import types
from rlj_om.statements.inference import is_aggregate, is_volatile
from rlj_om.statements.pushdown import computed_values
from rlj_om.statements.pushdown.origins import is_never_padded, narrowable_origins, origin, select_of
from rlj_om.statements.pushdown.outer_joins import is_null_when_padded
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.pushdown.translate import names_one_row
from rlj_om.statements.queries import SWAPPED_OPERATORS
from rlj_om.statements.sqlite.render import RenderedSql, Renderer
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import CommonTable, Expression, FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import (
    column_of,
    columns_in,
    conjuncts,
    has_subquery,
    outer_sources,
    same_expression,
    walk,
)

MOST_VALUES = 50_000  # that one comparison may narrow a read by

Reads = Mapping[FromSource, RedisRead]

_INCLUSIVE = {"<": "<=", ">": ">="}


class Values(NamedTuple):
    """An expression's values: its only one, one for each row of `source`, or a subquery's results at `position`."""

    node: Expression
    source: FromSource | None = None
    position: int | None = None

    @property
    def type(self) -> types.SqlType:
        if isinstance(self.node, nodes.SubqueryExpression) and self.position is not None:
            return self.node.select.types[self.position]
        return self.node.type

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
        if len(rows) > MOST_VALUES:
            return None
        return computed_values.field_values({value for (value,) in rows}, self.operator, self.target.type)


class Comparison(NamedTuple):
    """What a condition says of one column: it compares by `operator` with one of some values."""

    column: SourceColumn
    operator: str
    values: list[Values]


def computed_filters(
    condition: Expression, core: SelectCore, sources: list[FromSource], reads: Reads
) -> Iterator[ComputedFilter]:
    """Yield the filters that follow from one of a core's conditions.

    `sources` are those whose rows may be dropped where the condition fails. Only their reads are filtered.
    """
    for comparison in _comparisons(condition, core):
        if comparison.column.source in sources:
            yield from filters_for(comparison, reads)


def filters_for(comparison: Comparison, reads: Reads) -> Iterator[ComputedFilter]:
    """Yield a filter for each read that gives a compared column, if the values can be worked out before that read."""
    column, operator, values = comparison
    # A plain join needs no computed filter: the other read's keys narrow this one already.
    is_plain_join = operator == "=" and len(values) == 1 and _is_column_of_a_read(values[0], column.type, reads)
    if is_plain_join or not all(computed_values.can_convert(each.type, operator, column.type) for each in values):
        return
    parts = [part for each in values for part in each.parts()]
    if not (_is_self_contained(parts, values) and all(_is_repeatable(part, reads) for part in parts)):
        return
    if any(each.type is not column.type for each in values):
        # SQLite would then match texts, such as '05' with 5, that a lookup of the values' own text would miss.
        if column.type.kind == "text" and computed_values.makes_numbers_of_text(_results_in(parts, values)):
            return
        if column.type is types.DATETIME:  # as text, '2026-03-04' is less than that day's midnight
            operator = _INCLUSIVE.get(operator, operator)
    needs = {part for part in parts if isinstance(part, FromSource) and part in reads}
    # The column may be a subquery's. The targets are then the columns inside it to which the test can be moved.
    for target in narrowable_origins(column):
        if target.source in reads and target.source not in needs and target in reads[target.source].narrowable_columns:
            yield ComputedFilter(target, operator, values, needs)


def _results_in(parts: list[Any], values: list[Values]) -> Iterator[Expression]:
    """Yield every expression whose SQLite affinity the values might inherit.

    Those are the values' own expressions, and the results of each SELECT or VALUES among their `parts`.
    """
    yield from (each.node for each in values if each.position is None)
    for core in (part for part in parts if isinstance(part, SelectCore)):
        yield from (result.node for result in core.results)
        yield from (node for row in core.values for node in row)


def _comparisons(node: Expression, core: SelectCore) -> Iterator[Comparison]:
    """Yield the comparisons that must hold if a condition does, each of a column with values that are not constants."""
    match node:
        case nodes.ComparisonOperation(operator, left, right) if operator != "!=":
            yield from _comparison(left, operator, right, core)
            yield from _comparison(right, SWAPPED_OPERATORS.get(operator, operator), left, core)
        case nodes.Between(subject, low, high):
            yield from _comparison(subject, ">=", low, core)
            yield from _comparison(subject, "<=", high, core)
        case nodes.Membership(subject, [nodes.SubqueryRows(select) as rows]):
            for position, column in listed_columns(subject, select):
                yield Comparison(column, "=", [Values(rows, position=position)])
        # A grouped subquery may give a row although its WHERE passes none. One with a model's table is not followed.
        case nodes.ExistsSubquery(Select([inner])) if not (inner.grouped or any(s.table for s in inner.sources)):
            for part in conjuncts(inner.where):  # an outer row counts only if the subquery has a row for it
                yield from _comparisons(part, inner)
        case nodes.Disjunction(parts):  # `a = x or a = y` gives `a in (x, y)`, if every arm equates that column
            first, *others = [{c: values for c, op, values in _comparisons(part, core) if op == "="} for part in parts]
            for column, values in first.items():
                if all(column in other for other in others):
                    yield Comparison(column, "=", [*values, *(each for other in others for each in other[column])])


def listed_columns(subject: Expression, select: Select) -> list[tuple[int, SourceColumn]]:
    """Return the columns that are compared with a subquery, alone or in a row, with the positions of their results."""
    values = subject.operands if isinstance(subject, nodes.RowValue) else [subject]
    if len(values) != len(select.types):  # SQLite will refuse it
        return []
    return [(position, column) for position, value in enumerate(values) if (column := column_of(value))]


def _comparison(subject: Expression, operator: str, other: Expression, core: SelectCore) -> Iterator[Comparison]:
    """Yield the comparisons for `subject <operator> other`, if SQLite can list the values of `other` beforehand.

    It can where `other` comes from subqueries that name no outer row, or is worked out from each row of one source.
    """
    column, sources = column_of(subject), list(outer_sources(other))
    if isinstance(subject, nodes.RowValue) and isinstance(other, nodes.ScalarSubquery):
        for position, part in listed_columns(subject, other.select):
            if operator == "=" or position == 0:  # `(a, b) < (x, y)` implies only `a <= x`
                yield Comparison(part, _INCLUSIVE.get(operator, operator), [Values(other, position=position)])
    elif column and has_subquery(other):
        if not sources:
            yield Comparison(column, operator, [Values(other)])
    elif column and len(sources) == 1 and _has_no_padded_value(other, sources[0], core):
        yield Comparison(column, operator, [Values(other, sources[0])])


def _has_no_padded_value(node: Expression, source: FromSource, core: SelectCore) -> bool:
    """Say whether a source's own rows give all of an expression's values. A row that an outer join pads may add one."""
    return is_never_padded(source, core) or is_null_when_padded(node, source)


def _is_column_of_a_read(values: Values, sql_type: types.SqlType, reads: Reads) -> bool:
    """Say whether the values are a read's keys of this type, or a recursive step's. Those narrow reads with no SQL."""
    node = values.node
    if isinstance(node, nodes.SubqueryRows) and not node.select.operators:
        node = node.select.cores[0].results[values.position or 0].node
    column = column_of(node)
    if not column or column.type is not sql_type:
        return False
    source = origin(column).source
    recursive_tables = [read.recursion.common_table for read in reads.values() if read.recursion]
    return source in reads or source.common_table in recursive_tables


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
    if others or len(core.values) > 1:
        return False
    if not core.sources or (core.grouped and not core.group) or _most_rows(select, reads) == 1:
        return True
    inner = select_of(core.sources[0]) if len(core.sources) == 1 else None
    return _has_one_row(inner, reads) if inner else names_one_row(core)


def _has_no_bare_column(core: SelectCore) -> bool:
    """Say whether a grouped core uses only aggregates and keys. Any other column comes from any row of its group."""
    uses = [core.results, core.having]
    keys = [item for item in walk(uses) if any(same_expression(item, key) for key in core.group)]
    outside = [item for item in walk(uses, {*core.aggregates, *keys}) if isinstance(item, nodes.ColumnReference)]
    return not columns_in([item for item in outside if item not in keys])
