"""Follows a subquery's column down to the columns whose values it has.

To narrow is to drop the rows that fail a test of a column. Done inside a subquery, that must change none of its other
results.
"""

from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, flatten_joins, same_expression, walk


def has_simple_joins(core: SelectCore) -> bool:
    """Say whether a core's joins are all inner or left ones, with no brackets."""
    return all(source.join not in ("RIGHT", "FULL") and not source.nested for source in core.sources)


def is_never_padded(source: FromSource, core: SelectCore) -> bool:
    """Say whether a source is one of the core's, and no outer join puts NULLs in the place of its rows."""
    return has_simple_joins(core) and source in core.sources and source.join != "LEFT"


def select_of(source: FromSource) -> Select | None:
    """Return the SELECT that gives a source's rows, if it is a subquery or a table that WITH defines."""
    return source.common_table.select if source.common_table else source.select


def unshared_select_of(source: FromSource) -> Select | None:
    """Return the SELECT that gives a source's rows, if nothing else reads them."""
    return None if source.common_table and source.common_table.uses > 1 else select_of(source)


def result_column(core: SelectCore, position: int) -> SourceColumn | None:
    """Return the column of a core's own sources that one of its results passes on unchanged, if it does."""
    column = None if core.values else column_of(core.results[position].node)
    return column if column and column.source in flatten_joins(core.sources) else None


def narrowable_result(select: Select, core: SelectCore, position: int) -> SourceColumn | None:
    """Return the column that a core's result passes on, if the core may be narrowed by it."""
    column = result_column(core, position)
    if not column or select.limit:
        return None
    node = core.results[position].node
    if select.operators and (node.type is not select.types[position] or node.type.key):
        return None  # the compound may take values for equal that this core's column tells apart
    drops_whole_groups = not core.grouped or any(same_expression(node, key) for key in core.group)
    windows = [item.window for item in walk(select) if isinstance(item, nodes.FunctionCall) and item.window]
    drops_whole_partitions = not windows or (
        not node.type.key and all(any(same_expression(node, key) for key in window.partition) for window in windows)
    )
    return column if drops_whole_groups and drops_whole_partitions else None


def origin(column: SourceColumn) -> SourceColumn:
    """Return the innermost column that has all of this column's values."""
    select = select_of(column.source)
    if not select or select.operators:
        return column
    inner = result_column(select.cores[0], column.source.columns.index(column))
    return origin(inner) if inner else column


def narrowable_origins(column: SourceColumn) -> list[SourceColumn]:
    """Return the innermost columns to which a test of this one can be moved, if it is not true of NULL.

    A compound has one for each of its cores.
    """
    select = unshared_select_of(column.source)
    if not select:
        return [column]
    position = column.source.columns.index(column)
    results = filter(None, (narrowable_result(select, core, position) for core in select.cores))
    return [inner for result in results for inner in narrowable_origins(result)]


def sole_origin(column: SourceColumn | None, core: SelectCore) -> SourceColumn | None:
    """Return the field from whose rows each of a core's rows gets this column, if they may be narrowed by any test."""
    if not (column and is_never_padded(column.source, core)):
        return None
    select = unshared_select_of(column.source)
    if not select:
        return column if column.table_column else None
    [inner, *others] = select.cores
    position = column.source.columns.index(column)
    return None if others else sole_origin(narrowable_result(select, inner, position), inner)
