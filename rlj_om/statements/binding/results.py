"""Works out the names, positions and types of a SELECT's results."""

from rlj_om.errors import QueryError
from rlj_om.statements import inference, types
from rlj_om.statements.inference import literal_value
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    Expression,
    FromSource,
    ResultColumn,
    Select,
    SourceColumn,
)
from rlj_om.statements.tables import number_duplicates


def add_result_columns(source: FromSource, select: Select, declared_names: list[str]) -> None:
    """Give a source a column for each result of its SELECT. `declared_names` are those of `WITH name(a, b)`."""
    if declared_names and len(declared_names) != len(select.types):
        raise QueryError(
            f"{source.name} names {len(declared_names)} columns, and its SELECT gives {len(select.types)}."
        )
    names = declared_names or [result.name for result in select.cores[0].results]
    # SQLite lets no column of a subquery hide TRUE or FALSE.
    names = [f"column{n}" if name.lower() in ("true", "false") else name for n, name in enumerate(names, 1)]
    for position, name in enumerate(number_duplicates(names)):
        column = SourceColumn(source, name, f"column{position + 1}", select.types[position])
        result = select.cores[0].results[position]
        if not declared_names and name == result.name:  # one that repeats an earlier name has only its numbered name
            column.names += result.other_names
        column.has_affinity = inference.has_affinity(result.node)
        column.is_field = any(inference.is_field(core.results[position].node) for core in select.cores)
        source.columns.append(column)


def result_position(parsed: Expression) -> int | None:
    """Return the small integer that an expression is, under any signs, which SQLite takes for a result's position."""
    sign = 1
    while isinstance(parsed, nodes.UnaryPlus | nodes.UnaryMinus):
        if isinstance(parsed, nodes.UnaryMinus):
            sign = -sign
        parsed = parsed.operand
    number = literal_value(parsed.text) if isinstance(parsed, nodes.LiteralValue) else None
    return sign * number if type(number) is int and abs(number) < 2**31 else None


def name_in_subquery(item: ResultColumn) -> tuple[str, ...]:
    """Return the name by which an outer query knows a result that is a column, perhaps with COLLATE, as written."""
    node = item.node
    while isinstance(node, nodes.Collate):
        node = node.operand
    return (node.parts[-1],) if isinstance(node, nodes.Identifier) and not item.aliased else ()


def result_types(select: Select, assumed: list[types.SqlType]) -> list[types.SqlType]:
    """Return the type of each result over all the cores, widened by any types that were `assumed`."""
    rows = [row for core in select.cores for row in core.values or [[result.node for result in core.results]]]
    if len(set(map(len, rows))) > 1:
        raise QueryError("The parts of a UNION, INTERSECT, EXCEPT or VALUES must have the same number of columns.")
    column_types = []
    for column in zip(*rows, strict=True):
        column_type = types.common_type([node.type for node in inference.exact_beside_decimals(list(column))])
        # In SQLite a subquery's column has the collation of its first row.
        column_types.append(column_type if column[0].type.collation else column_type.uncollated)
    return (
        [types.common_type(list(pair)) for pair in zip(column_types, assumed, strict=True)] if assumed else column_types
    )
