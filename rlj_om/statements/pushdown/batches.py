"""Reads a limited SELECT's rows in growing batches, until enough have passed the conditions that only SQLite can test.

This serves a SELECT of one table anywhere in a statement, and a page of groups under HAVING. Where a read cannot be
made in batches, `require` raises a QueryError. That is caught here, and the read stays whole.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
"""

from contextlib import suppress

from rlj_om.errors import QueryError
from rlj_om.statements.inference import is_constant
from rlj_om.statements.pushdown import paging
from rlj_om.statements.pushdown.filters import Pushdown, exact_filter
from rlj_om.statements.pushdown.paging import WantedRows
from rlj_om.statements.pushdown.split import FirstRows, RedisRead
from rlj_om.statements.pushdown.translate import QueryTranslator, require
from rlj_om.statements.syntax.nodes import SelectCore
from rlj_om.statements.syntax.tree import column_of, conjuncts


def read_in_batches(pushdown: Pushdown, wanted: dict[SelectCore, WantedRows]) -> None:
    """Mark for reading in batches the read of each core that only filters, sorts and limits one source.

    `wanted` gives, for each limited core, how many of its first results can count (`most`), and in what order.
    """
    for core, rows in wanted.items():
        read = pushdown.reads.get(core.sources[0]) if len(core.sources) == 1 else None
        if read and core.where:
            with suppress(QueryError):
                _read_in_batches(core, read, rows)


def _read_in_batches(core: SelectCore, read: RedisRead, wanted: WantedRows) -> None:
    """Limit a read to its first batch, in place, and note how many rows must pass which conditions.

    The loader then fetches longer batches until `rows_to_pass` of the rows meet the `sqlite_conditions`.
    """
    source = read.source
    require(
        0 < wanted.most <= paging.MOST_RESULTS_FROM_BATCHES and paging.has_a_result_for_each_row(core, wanted.order)
    )
    is_limited_in_another_way = read.recursion or read.first_rows or read.has_own_table
    require(not is_limited_in_another_way)
    if wanted.order:  # unless an index has that order, each batch would read and sort every row
        require(read.is_page_of_groups or paging.is_in_index_order(core, column_of(wanted.order[0].node)))
    else:  # SQLite must take the rows as they are read, or pages would overlap. With one integer key (`rowid`) it does
        require(source.table and (source.table.rowid or wanted.most == 1))
    order = QueryTranslator(read.fields.get).order(wanted.order)
    require(all(column_of(term.node) for term in wanted.order))  # an expression's constants may differ in the next call
    # These depend on the row alone, so SQLite can count the rows of a batch that pass. Redis must apply all the others.
    row_tests = [node for node in conjuncts(core.where) if is_constant(node, given=source.columns)]
    for node in conjuncts(core.where):
        if node not in row_tests:
            require(source.table and exact_filter(read.fields, must_reject_null=False, node=node) is not None)
    require(row_tests)
    read.first_rows, read.rows_to_pass = FirstRows(paging.first_batch(wanted.most), order), wanted.most
    read.sqlite_conditions, read.filtered = row_tests, True
    read.has_own_table = True  # in SQLite, since that table is emptied before each longer batch
