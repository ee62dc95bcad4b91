"""Reads a limited SELECT's rows in growing batches, until enough have passed the conditions that only SQLite can test.

This serves a SELECT of one table anywhere in a statement, and a page of groups under HAVING. Where a read cannot be
made in batches, `require` raises a QueryError. That is caught here, and the read stays whole.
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
    """Have the read of each core that only filters, sorts and limits one source made in batches."""
    for core, rows in wanted.items():
        read = pushdown.reads.get(core.sources[0]) if len(core.sources) == 1 else None
        if read and core.where:
            with suppress(QueryError):
                _read_in_batches(core, read, rows)


def _read_in_batches(core: SelectCore, read: RedisRead, wanted: WantedRows) -> None:
    """Keep a read to its first batch, and note the conditions that the wanted number of its rows must pass."""
    source = read.source
    require(
        0 < wanted.most <= paging.MOST_RESULTS_FROM_BATCHES and paging.has_a_result_for_each_row(core, wanted.order)
    )
    require(not (read.recursion or read.first_rows or read.has_own_table))
    if wanted.order:
        require(read.is_page_of_groups or paging.is_in_index_order(core, column_of(wanted.order[0].node)))
    else:  # SQLite must take the rows as they are read, or pages would overlap
        require(source.table and (source.table.rowid or wanted.most == 1))
    order = QueryTranslator(read.fields.get).order(wanted.order)
    require(all(column_of(term.node) for term in wanted.order))  # an expression's constants may differ in the next call
    own = [node for node in conjuncts(core.where) if is_constant(node, given=source.columns)]
    for node in conjuncts(core.where):
        require(
            node in own or (source.table and exact_filter(read.fields, must_reject_null=False, node=node) is not None)
        )
    require(own)
    read.first_rows, read.rows_to_pass = FirstRows(paging.first_batch(wanted.most), order), wanted.most
    read.sqlite_conditions, read.filtered, read.has_own_table = own, True, True
