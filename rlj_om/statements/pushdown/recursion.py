"""Recognises the usual recursive table, each step of which joins the rows so far to one model's table by an equality.

That table is then read by the fixpoint operator, from the values of the first rows, and not whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from rlj_om.statements import types
from rlj_om.statements.inference import is_constant
from rlj_om.statements.pushdown.translate import comparable
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import CommonTable, Expression, FromSource, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, flatten_joins
from rlj_om.statements.variables import Bindings


class FirstValues(NamedTuple):
    """Where one column of a recursive table gets the values of its first rows."""

    columns: list[SourceColumn]
    constants: list[Expression]


@dataclass(eq=False)
class Recursion:
    """How the rows of the model's table in a recursive step lead to each other."""

    common_table: CommonTable
    found_by: SourceColumn  # the step takes the rows where this has a value that `leads_to` had in earlier rows
    leads_to: SourceColumn
    carried: dict[int, SourceColumn]  # the table's columns that the step gives unchanged, by their place in its results
    first_values: dict[SourceColumn, FirstValues]  # for each of those
    most_levels: int | None  # where the step counts its depth, and stops at some number

    def with_values(self, bindings: Bindings) -> "Recursion":
        """Return this recursion for one call's values of the statement's variables."""
        first_values = {
            column: FirstValues(values.columns, list(map(bindings.substituted, values.constants)))
            for column, values in self.first_values.items()
        }
        return replace(self, first_values=first_values)


def recursive_step(common_table: CommonTable) -> tuple[SelectCore, FromSource] | None:
    """Return a table's last core and its source for the rows so far, if no other core is recursive."""
    cores = common_table.select.cores
    uses = [
        (core, source)
        for core in cores
        for source in flatten_joins(core.sources)
        if source.common_table is common_table
    ]
    return uses[0] if len(uses) == 1 and uses[0][0] is cores[-1] else None


def recursion_by(
    earlier: SourceColumn,
    found_by: SourceColumn,
    conditions: list[Expression],
    copies: Mapping[SourceColumn, SourceColumn],
) -> Recursion | None:
    """Return the recursion that a step's equality makes, between a column of the rows so far and a table's.

    `conditions` are those that the rows so far must meet for the step to go on from them. `copies` gives the table's
    column for each column of another source that is joined to it, as a node's key is to the far end of an edge.
    """
    common_table = earlier.source.common_table
    if not (common_table and found_by.table_column and found_by.table_column.indexed):
        return None
    carried, first_values = {}, {}
    results, joined_position = common_table.select.cores[-1].results, earlier.source.columns.index(earlier)
    for position in (joined_position, *range(len(results))):  # a column that is given twice counts where it is joined
        column = column_of(results[position].node)
        column = column and copies.get(column, column)
        if column and column.source is found_by.source and column not in first_values:
            values = _first_values(common_table, position, column.type)
            if values:
                carried[position], first_values[column] = column, values
    leads_to = carried.get(joined_position)
    if not (leads_to and leads_to.type is found_by.type and comparable(found_by.type)):
        return None
    bounds = [_most_levels(earlier.source, common_table, condition) for condition in conditions]
    most_levels = min((bound for bound in bounds if bound is not None), default=None)
    return Recursion(common_table, found_by, leads_to, carried, first_values, most_levels)


def _most_levels(rows_so_far: FromSource, common_table: CommonTable, condition: Expression) -> int | None:
    """Return how many steps a condition such as `depth < 3` allows, if each step adds a constant to that column."""
    if not (isinstance(condition, nodes.ComparisonOperation) and condition.operator in ("<", "<=")):
        return None
    depth = column_of(condition.left)
    if not depth or depth.source is not rows_so_far or depth.type is not types.INT:
        return None
    position = rows_so_far.columns.index(depth)
    following = common_table.select.cores[-1].results[position].node
    first = _first_values(common_table, position, types.INT)
    adds_to_depth = isinstance(following, nodes.ArithmeticOperation) and following.operator == "+"
    if not (adds_to_depth and column_of(following.operands[0]) is depth and first and not first.columns):
        return None
    numbers = [condition.right, following.operands[1], *first.constants]
    values = [evaluate(node) if is_constant(node) else None for node in numbers]
    if not (first.constants and all(type(value) is int for value in values)):
        return None
    bound, increase, *starts = cast(list[int], values)
    greatest = bound if condition.operator == "<=" else bound - 1
    return max((greatest - min(starts)) // increase + 1, 0) if increase > 0 else None


def _first_values(common_table: CommonTable, position: int, sql_type: types.SqlType) -> FirstValues | None:
    """Return what the cores before the step give at one place, if that is all columns and constants of this type."""
    values = FirstValues([], [])
    for core in common_table.select.cores[:-1]:
        for row in core.values or [[result.node for result in core.results]]:
            node = row[position]
            column = column_of(node)
            if node.type is types.NULL:
                continue
            if node.type is sql_type and is_constant(node):
                values.constants.append(node)
            elif node.type is sql_type and column and column.source in flatten_joins(core.sources):
                values.columns.append(column)
            else:
                return None
    return values
