"""Works out what a grouped query needs of each table's rows, and so whether figures from its indexes could do instead.

A `Source` is a table or an alias as a query names it. A `JoinGraph` has the query's `tables`, the `conditions` that are
left between them, and the operators `above` the joins, lowest first.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rlj_om.expr import aggregates
from rlj_om.expr.nodes import Aggregate, Case, Predicate, SortKey, Term, columns_in, source_in
from rlj_om.plan import logical
from rlj_om.plan.logical import JoinGraph, Scan
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import kinds

_ADDING = (aggregates.COUNT, aggregates.SUM, aggregates.AVG)


class TableUsage(NamedTuple):
    """All that a query wants of a table's rows, beyond the conditions on that table alone."""

    columns: set[Column]  # whose values it needs
    summed: set[Column]  # of which it needs only the sum, and how many are not NULL
    counted: set[Column]  # which are never NULL, and which it only counts
    extremes: dict[Aggregate, Column]  # each MIN or MAX of a column that is not among `columns`
    any_row: bool  # how many rows there are does not matter
    one_row: bool  # the table is all of an `exists`, so one match for each key settles it
    page_order: Sequence[SortKey] = ()  # where each value of `columns` gives one result, and only a page is wanted

    def with_every_value_for_extremes(self) -> TableUsage | None:
        """Return this usage with the columns of MIN and MAX among those that the rows are grouped by.

        That serves where no index gives a group's least or greatest value, as the aggregate then sees each distinct
        one. Return None if such a column is the primary key, since every row would be a group of its own.
        """
        compared = set(self.extremes.values())
        if not compared:
            return self
        if any(column is column.source.key for column in compared):
            return None
        columns, summed, counted = self.columns | compared, self.summed - compared, self.counted - compared
        # A result now draws on several groups, so the first few groups no longer make a page.
        return self._replace(columns=columns, summed=summed, counted=counted, extremes={}, page_order=())


def usages(graph: JoinGraph, only_exists: bool = False, served: Sequence[Predicate] = ()) -> dict[Source, TableUsage]:
    """Return what the query needs of each table for which counts and sums by group could stand in for the rows.

    A table is left out if the query needs its whole models or its primary keys. All are left out unless the query
    groups, counts, drops repeats or is an exists().

    With `only_exists`, the graph is that of an exists(), which asks only whether there is a row. The conditions in
    `served` need not be tested, since an index is to answer for them.
    """
    above = graph.above[0] if graph.above else None
    wanted: Sequence[Aggregate] = ()
    terms: Sequence[Term | Source] = ()
    if isinstance(above, logical.LogicalGroup):
        wanted, terms = above.aggregates, above.keys
    elif isinstance(above, logical.LogicalDistinct):
        terms = above.terms
    elif not (only_exists or isinstance(above, logical.LogicalCount)):
        return {}
    inputs = _AggregateInputs(wanted)
    conditions = itertools.chain(graph.conditions, *(table.on for table in graph.tables))
    read = set(columns_in(([test for test in conditions if test not in served], terms, inputs.evaluated)))
    counts_rows = not all(item.function.ignores_repeats for item in wanted)
    any_row_will_do = not (counts_rows or isinstance(above, logical.LogicalCount))
    one_row_will_do = only_exists and len(graph.tables) == 1
    found = {}
    for source in (table.source for table in graph.tables):
        own = {item for item in read if source_in(item) is source}
        columns = {item for item in own if isinstance(item, Column)}
        # A column whose values are needed anyway is grouped by, and so needs no sum, count or extreme of its own.
        only_added = [(item, c) for item, c in inputs.added if c.source is source and c not in columns]
        summed = {c for item, c in only_added if item.function is not aggregates.COUNT or c.nullable}
        counted = {column for _, column in only_added} - summed
        extremes = {item: c for item, c in inputs.extremes.items() if c.source is source and c not in columns}
        # A summary row gives a counted field a stand-in value, which it cannot do for one in an embedded model.
        counts_top_level_fields = all(len(column.path.steps) == 1 or column is source.key for column in counted)
        tells_rows_apart = own != columns or source.key in columns  # it reads whole models, or their keys
        if counts_top_level_fields and not tells_rows_apart:
            page_order = _page_order(graph) if columns <= set(terms) else ()
            found[source] = TableUsage(columns, summed, counted, extremes, any_row_will_do, one_row_will_do, page_order)
    return found


class _AggregateInputs:
    """Sorts out the terms that some aggregates read, by what is needed of each."""

    def __init__(self, wanted: Sequence[Aggregate]) -> None:
        """File each aggregate's term under one of the three needs."""
        self.added: list[tuple[Aggregate, Column]] = []  # the columns that are counted, summed or averaged
        self.extremes: dict[Aggregate, Column] = {}  # those of which the least or the greatest value is taken
        self.evaluated: list[Term | Predicate] = []  # whatever needs each row's own values
        for item in wanted:
            if item.function in (aggregates.MIN, aggregates.MAX) and isinstance(item.term, Column):
                self.extremes[item] = item.term
            elif item.function in _ADDING and item.term is not None:
                self._note_added(item, item.term)
            else:
                self.evaluated.append(item)

    def _note_added(self, item: Aggregate, term: Term) -> None:
        """Note what is needed of a term that the aggregate counts, sums or averages.

        Of a column, its total will do. A CASE picks one branch for all the rows that agree in what it tests, so only
        its tests need values, and each result is noted in turn. Any other term needs each row's values.
        """
        if isinstance(term, Column):
            self.added.append((item, term))
        elif isinstance(term, Case) and (item.function is aggregates.COUNT or term.kind in kinds.NUMBERS):
            self.evaluated += [test for test, _ in term.branches]
            for result in (*(result for _, result in term.branches), term.otherwise):
                self._note_added(item, result)
        else:
            self.evaluated.append(term)


def _page_order(graph: JoinGraph) -> Sequence[SortKey]:
    """Return the sort keys of a query that gives a page of one table's groups, or none for any other query.

    The sort must come straight after the grouping. A HAVING or a join could drop groups, so that more were needed.
    """
    match graph.above[1:]:
        case [logical.LogicalSort(keys=keys, paged=True), *_] if len(graph.tables) == 1 and not graph.conditions:
            return keys
    return ()


def filtered_columns(scan: Scan) -> set[Column]:
    """Return the columns that the scan's conditions name."""
    return {item for item in columns_in(scan.conditions) if isinstance(item, Column)}
