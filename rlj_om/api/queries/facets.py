"""Counts a query's results by the values of some fields: from an index where one can, and else in one pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from rlj_om.api.expressions.sorting import field_term
from rlj_om.api.expressions.terms import Expr
from rlj_om.api.queries import reads
from rlj_om.api.queries.query_state import QueryState
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import QueryError
from rlj_om.expr import aggregates, wording
from rlj_om.expr.compile import item_converter
from rlj_om.expr.nodes import Aggregate, Term, is_list
from rlj_om.plan.plans import PagedPlan
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op

_ROW_COUNT = Aggregate(aggregates.COUNT, None, kinds.INT)


class _Facet:
    """The counts for one field. Values that compare as equal, as in a field that ignores case, count as one."""

    def __init__(self, term: Term) -> None:
        self.term = term
        self._comparable = item_converter(term) or (lambda value: value)
        self._counts: Counter[Any] = Counter()
        self._shown: dict[Any, Any] = {}

    def _key(self, value: Any) -> Any:
        return None if value is None else self._comparable(value)

    def add_groups(self, groups: Iterable[tuple[Any, int]]) -> None:
        """Add values, each with the number of rows that have it."""
        for value, rows in groups:
            key = self._key(value)
            self._shown.setdefault(key, value)
            self._counts[key] += rows

    def add_rows(self, values: Iterable[Any]) -> None:
        """Add the field's value in each of some rows. A list counts once for each different item."""
        try:
            if is_list(self.term):
                values = [item for items in values for item in {self._key(i): i for i in items or ()}.values()]
            self.add_groups(Counter(values).items())
        except TypeError:
            raise QueryError(f"facets() cannot count by {wording.term(self.term)}, whose values are no keys.") from None

    def groups(self) -> list[tuple[Any, int]]:
        """Return the values in the order in which they came, each with the number of rows that have it."""
        return [(self._shown[key], rows) for key, rows in self._counts.items()]

    def counts(self) -> dict[Any, int]:
        """Return the counts, the highest first. Equal counts go by value, with NULL first."""
        ordered = sorted(self._counts.items(), key=lambda item: (-item[1], item[0] is not None, item[0]))
        return {self._shown[key]: rows for key, rows in ordered}


def _name(field: Any, term: Term) -> str:
    """Return a facet's key in the result: the name or label that was given, or else the field's own name."""
    if isinstance(field, str):
        return field
    label = field._label if isinstance(field, Expr) else None
    return label or (".".join(term.names) if isinstance(term, Column) else wording.term(term))


def _facets_of_rows(terms: Sequence[Term], rows: Sequence[tuple[Any, ...]]) -> list[list[_Facet]]:
    """Count rows whose last columns are the terms. Return the facets as a lone result, so that no row need be kept."""
    facets = list(map(_Facet, terms))
    for place, facet in enumerate(facets, -len(facets)):
        facet.add_rows([row[place] for row in rows])
    return [facets]


def _values_query(query: QueryState[Any], terms: Sequence[Term]) -> QueryState[Any]:
    """Return a query with a row for each of this one's results, whose last columns are the terms."""
    spec = query._spec
    tells_results_apart = (spec.select or spec.group or spec.sources) if spec.distinct or spec.grouped else ()
    return query._copy_as(QueryState, select=(*tells_results_apart, *terms))


def _indexed_groups(query: QueryState[Any], term: Term) -> Op[BoundQuery | None]:
    """Return the query that counts the rows by a field, if an index can answer it."""
    spec = query._spec
    if spec.distinct or spec.grouped or spec.joins or not isinstance(term, Column) or term.many:
        return None
    catalog, bound = query._bound_query(select=(term, _ROW_COUNT), group=(term,))
    plan = yield from answers.plan_without_snapshot(catalog, bound)
    return bound if isinstance(plan, PagedPlan) and plan.candidates[0].root.summary else None


def _count_facets(
    catalog: Catalog, query: QueryState[Any], terms: Sequence[Term], snapshot: Snapshot
) -> Op[list[dict[Any, int]]]:
    """Count each facet from an index where one serves, and all the others in one pass over the rows."""
    facets, unindexed = list(map(_Facet, terms)), []
    for facet in facets:
        groups = yield from _indexed_groups(query, facet.term)
        if groups:
            facet.add_groups((yield from answers.rows(catalog, groups._replace(snapshot=snapshot))))
        else:
            unindexed.append(facet)
    if unindexed:
        terms_to_read = [facet.term for facet in unindexed]
        _, bound = _values_query(query, terms_to_read)._bound_query()
        unsorted = bound.spec._replace(order=())  # counts need no order, and binding sorts a search by relevance
        # `shape` turns each batch of rows into results, so that what comes back is each batch's counts.
        bound = bound._replace(spec=unsorted, snapshot=snapshot, shape=partial(_facets_of_rows, terms_to_read))
        for facets_of_batch in (yield from answers.rows(catalog, bound)):
            for facet, of_batch in zip(unindexed, facets_of_batch, strict=True):
                facet.add_groups(of_batch.groups())
    return [facet.counts() for facet in facets]


def count_values(query: QueryState[Any], fields: Sequence[Any]) -> Op[dict[str, dict[Any, int]]]:
    """Return, for each field, how many of the query's results have each value, whatever its limit and offset."""
    if not fields:
        raise QueryError("Name at least one field, as in facets(Issue.state).")
    terms = [field_term(field, query._spec.sources, query._labels) for field in fields]
    names = list(map(_name, fields, terms))
    if len(set(names)) < len(names):
        raise QueryError(f"Two of the facets {', '.join(names)} have one name. Give one of them a label().")
    whole = {"_offset": 0, "_limit": None, "_after": None, "_shape": None}
    query = query._copy_as(QueryState, whole, order=(), has_limit_or_offset=False, includes=())
    catalog, values = _values_query(query, terms)._bound_query()
    counts = yield from reads.at_one_instant(catalog, values, partial(_count_facets, catalog, query, terms))
    return dict(zip(names, counts, strict=True))
