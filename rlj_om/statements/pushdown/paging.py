"""Works out how many rows are wanted of each SELECT, by following LIMIT down through unions and subqueries."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rlj_om.errors import QueryError
from rlj_om.statements.inference import is_constant
from rlj_om.statements.pushdown.origins import unshared_select_of
from rlj_om.statements.pushdown.translate import require
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression, OrderingTerm, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of, conjuncts, flatten_joins, walk

# Where it is not known how many rows will fill a limit, they are read in growing batches, each from the start.
MOST_RESULTS_FROM_BATCHES = 1000
_SPARE_ROWS_IN_A_BATCH = 10
_LONGEST_BATCH = 64  # times the first


class WantedRows(NamedTuple):
    """All that a statement can use of a core's results: the first `most`, in this order or else in any."""

    most: int
    order: list[OrderingTerm]


def limit_and_offset(limit: Expression | None, offset: Expression | None) -> tuple[int, int]:
    """Return the value of a constant limit, which is negative if there is none, and that of the offset."""
    require(all(is_constant(node) for node in (limit, offset) if node))
    count, skipped = evaluate(limit) if limit else -1, evaluate(offset) if offset else 0
    require(type(count) is type(skipped) is int)
    return count, max(skipped, 0)


def first_batch(wanted: int) -> int:
    """Return how many rows to read first for this many results, where some rows give none."""
    return 2 * wanted + _SPARE_ROWS_IN_A_BATCH


def next_batch(first: int, last: int, share_found: float) -> int | None:
    """Return the size of the batch after one that gave only a share of the results. None means all the rows."""
    rows = int(last * (min(max(2, 1.5 / share_found), 8) if share_found else 8))
    return rows if rows <= first * _LONGEST_BATCH else None


def is_in_index_order(core: SelectCore, column: SourceColumn | None) -> bool:
    """Say whether an index has a core's rows in the order of a column, perhaps after fields that WHERE holds fixed."""
    if not (column and column.table_column):
        return False
    fixed = []  # the fields that `=`, IS or IN compares with constants
    for node in conjuncts(core.where):
        match node:
            case nodes.ComparisonOperation("=") | nodes.IsOperation() | nodes.Membership():
                varying = [column_of(operand) for operand in node.operands if not is_constant(operand)]
                if len(varying) == 1 and varying[0] and varying[0].source is column.source:
                    fixed.append(varying[0].table_column)
    return column.table_column.is_indexed_after({own.path for own in fixed if own})


def has_window(tree: Any) -> bool:
    """Say whether a tree calls a window function."""
    return any(isinstance(item, nodes.FunctionCall) and item.window for item in walk(tree))


def has_a_result_for_each_row(core: SelectCore, order: list[OrderingTerm]) -> bool:
    """Say whether a core's results are its rows one for one, and none depends on the other rows."""
    return not (core.grouped or core.distinct or has_window([core.results, order]))


def wanted_rows(statement: Select) -> dict[SelectCore, WantedRows]:
    """Return what is wanted of each core of which only the first results can count."""
    wanted: dict[SelectCore, WantedRows] = {}
    for item in walk(statement):
        with suppress(QueryError):
            match item:
                case nodes.ExistsSubquery(select) if not select.limit:
                    _pass_down(select, WantedRows(1, []), wanted)
                case nodes.ScalarSubquery(select) if select.order and not select.limit:
                    _pass_down(select, WantedRows(1, select.order), wanted)
                case Select():
                    limit, offset = limit_and_offset(item.limit, item.offset)
                    if limit >= 0:
                        _pass_down(item, WantedRows(limit + offset, item.order), wanted)
    return wanted


def _pass_down(select: Select, rows: WantedRows, wanted: dict[SelectCore, WantedRows]) -> None:
    """Note what is wanted of each core of a SELECT, and of the subqueries whose rows those merely pass on."""
    sources = [source for core in select.cores for source in flatten_joins(core.sources)]
    is_recursive = any(source.common_table and source.common_table.select is select for source in sources)
    drops_repeats = "UNION" in select.operators
    if is_recursive or set(select.operators) - {"UNION ALL", "UNION"} or (drops_repeats and not rows.order):
        return
    first_results = [result.node for result in select.cores[0].results]
    for core in select.cores:
        with suppress(QueryError):
            order = rows.order
            if select.operators:
                require(not drops_repeats or _has_no_repeats(core, select))
                require(all(term.node in first_results for term in order))
                order = [_on_result(term, select, core, first_results.index(term.node)) for term in order]
            wanted[core] = WantedRows(rows.most, order)
            _pass_to_subquery(core, wanted)


def _has_no_repeats(core: SelectCore, select: Select) -> bool:
    """Say whether UNION would keep all of a core's results, because they hold the rowid of its only table."""
    results = zip(core.results, select.types, strict=True)
    columns = [column_of(result.node) for result, sql_type in results if sql_type is result.node.type]
    own = [column for column in columns if column and [column.source] == core.sources]
    return any(column.is_rowid for column in own)


def _pass_to_subquery(core: SelectCore, wanted: dict[SelectCore, WantedRows]) -> None:
    """Pass on what is wanted of a core to the one subquery that it reads, if it keeps all of that one's rows."""
    count, order = wanted[core]
    inner = unshared_select_of(core.sources[0]) if len(core.sources) == 1 else None
    if not inner or inner.limit or core.where or not has_a_result_for_each_row(core, order):
        return
    columns = core.sources[0].columns
    positions = [columns.index(column) for term in order if (column := column_of(term.node)) in columns and column]
    require(len(positions) == len(order))
    terms = [_on_result(term, inner, inner.cores[0], place) for term, place in zip(order, positions, strict=True)]
    require(not (terms and inner.order))  # that order may settle the ties of this one
    _pass_down(inner, WantedRows(count, terms or inner.order), wanted)


def _on_result(term: OrderingTerm, select: Select, core: SelectCore, position: int) -> OrderingTerm:
    """Return a term that sorts a core by one of its results, if that compares as the whole SELECT's column does."""
    node = core.results[position].node
    require(not core.values and node.type is select.types[position])
    return replace(term, node=node)
