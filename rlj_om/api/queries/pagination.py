"""Reads a query's results a page at a time, from a cursor that a client may hold.

A search's order by relevance rests on its table's statistics, which every write changes. So the cursor also holds the
statistics of the first page, and the later pages are ranked by those.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from pydantic import BaseModel

from rlj_om.api.expressions import sorting
from rlj_om.api.queries import reads
from rlj_om.api.queries.cursors import CursorCodec, Position
from rlj_om.api.queries.query_state import QueryState
from rlj_om.catalog.set_up import forbids_writing
from rlj_om.catalog.tables import Catalog
from rlj_om.compat.pydantic_classes import model_with_values
from rlj_om.errors import QueryError, SchemaError, ServerError
from rlj_om.expr import full_text
from rlj_om.expr.compile import Bind
from rlj_om.expr.nodes import (
    SortKey,
    Spec,
    Term,
    single_value_kind,
    walk,
)
from rlj_om.owned_caches import cached_on_owner
from rlj_om.plan.resolve import resolve
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.records.fields import is_concealed
from rlj_om.schema.tables.table import Column, CompositeKey, Table
from rlj_om.schema.text.search import Statistics
from rlj_om.schema.values.kinds import TEXT, Kind
from rlj_om.wire.effects import Op

T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    """One page of a query's results, as `paginate` returns it. `Page[Order]` can be a FastAPI response model.

    `next` and `previous` are the cursors of the pages on each side, or None where there is no such page.
    """

    items: list[T]
    next: str | None = None
    previous: str | None = None


class _Paging(NamedTuple):
    """What `paginate` works out once for each query."""

    forward: Spec  # the query, which also selects the sort terms that its results do not give
    backward: Spec  # the same, in the opposite order
    sort_values: Bind  # from one of their rows to its sort values
    searches: list[int]  # the numbers of the parameters that hold the searches by whose relevance it is sorted
    held_kinds: list[Kind]  # of the values in a cursor: the sort values, and a text for each search's statistics
    is_encrypted: bool  # clients may not see one of those values


def _is_concealed(term: Term) -> bool:
    """Tell whether a term reads a field that is excluded or secret, and so must not be legible in a cursor."""
    columns = [item for item in walk(term) if isinstance(item, Column)]
    columns += [part for column in columns if isinstance(column, CompositeKey) for part in column.parts]
    return any(is_concealed(column.source.table.model, column.names) for column in columns)


def _gives_value(spec: Spec, sort: SortKey) -> bool:
    """Tell whether a sort key's value follows from what the query selects."""
    try:
        sorting.compile_sort_values(spec.select, (sort,), tuple(spec.sources))
    except QueryError:
        return False
    return True


def _column_for(sort: SortKey) -> Term:
    """Return what to select for a sort key. For a relevance that is the row's texts, from which its score follows."""
    return full_text.texts_of(sort.term) if full_text.is_relevance(sort.term) else sort.term


@cached_on_owner()
def _paging(spec: Spec) -> _Paging:
    """Work out how to page a resolved query. Raise QueryError if no cursor could say where one of its rows is."""
    if not spec.order:
        raise QueryError("paginate() needs results that have an order. Add sort_by(), or use all().")
    terms = [sort.term for sort in spec.order]
    missing = [_column_for(sort) for sort in spec.order if not _gives_value(spec, sort)]
    forward = spec._replace(select=(*spec.select, *missing))
    backward = forward._replace(order=tuple(SortKey(term, not descending) for term, descending in spec.order))
    searches = [full_text.parameter_of(term) for term in terms if full_text.is_relevance(term)]
    sort_values = sorting.compile_sort_values(forward.select, spec.order, tuple(spec.sources))
    held_kinds = [*map(single_value_kind, terms), *[TEXT] * len(searches)]
    # Statistics tell how common a word is in all the rows, including those that the query keeps from the client.
    is_encrypted = bool(searches) or any(map(_is_concealed, terms))
    return _Paging(forward, backward, sort_values, searches, held_kinds, is_encrypted)


def _ranked_as_cursor_says(paging: _Paging, params: Sequence[Any], held_texts: Sequence[str]) -> list[Any]:
    """Return a page's parameters, in which each search has the statistics from the cursor, if there is one."""
    ranked = list(params)
    for place, text in zip_longest(paging.searches, held_texts):
        statistics = msgspec.json.decode(text, type=Statistics) if text else None
        ranked[place] = replace(params[place], statistics=statistics, statistics_used=[])
    return ranked


def _cursor_values(paging: _Paging, params: Sequence[Any], row: Any) -> list[Any]:
    """Return what the cursor beside a row holds: its sort values, and then the statistics that have ranked the page."""
    ranked, held_texts = list(params), []
    for place in paging.searches:
        statistics = params[place].statistics_used[-1]  # any earlier run was given up
        ranked[place] = replace(params[place], statistics=statistics)
        held_texts.append(msgspec.json.encode(statistics).decode())
    return [*paging.sort_values(ranked)(row), *held_texts]


def _secret_of(catalog: Catalog, table: Table) -> Op[str]:
    """Return the key for a table's cursors. A table from an older version is given one now."""
    while not (store := (yield from catalog.bind(table))).record.secret:
        try:
            yield from catalog.change_record(store)
        except ServerError as refusal:
            if not forbids_writing(refusal):
                raise
            raise SchemaError(
                f"{table.name} has no key yet for the cursors of a search, or of a sort by an excluded or secret "
                "field, and this connection cannot store one. Run rlj_om.migrate()."
            ) from refusal
    return store.record.secret


def _cursor_codec(catalog: Catalog, bound: BoundQuery, paging: _Paging) -> Op[CursorCodec]:
    """Return the codec of a query's cursors, with the key that the catalog now has for its first table."""
    secret = ""
    if paging.is_encrypted:
        secret = yield from catalog.with_retries(lambda: _secret_of(catalog, bound.spec.root.table))
    return CursorCodec(bound.spec, bound.params, paging.held_kinds, secret)


def _position_of(catalog: Catalog, bound: BoundQuery, paging: _Paging, cursor: str) -> Op[Position]:
    """Read an encrypted cursor. Another process may have written it after the table was made anew, with a new key."""
    codec = yield from _cursor_codec(catalog, bound, paging)
    with suppress(QueryError):
        return codec.read(cursor)
    any_row = BoundQuery(
        resolve(Spec(bound.spec.root, has_limit_or_offset=True, wants_only_count=True)),
        [],
        gives_single_items=True,
        limit=1,
    )
    yield from answers.count(catalog, any_row)  # which makes the catalog notice a new record
    return (yield from _cursor_codec(catalog, bound, paging)).read(cursor)


def paginate(query: QueryState[T], size: int, cursor: str | None) -> Op[Page[T]]:
    """Return the page of at most `size` results that a cursor names, or the first page."""
    if type(size) is not int or size < 1:
        raise QueryError(f"paginate() takes a size of 1 or more, not {size!r}.")
    if query._offset or query._limit is not None or query._after:
        raise QueryError("paginate() chooses the rows itself. Leave out limit(), offset() and after().")
    catalog, bound = query._bound_query(has_limit_or_offset=True, matches_terms=True)
    paging = _paging(bound.spec)
    codec, position = (yield from _cursor_codec(catalog, bound, paging)), Position()
    if cursor is not None and cursor != "":
        position = (
            (yield from _position_of(catalog, bound, paging, cursor)) if paging.is_encrypted else codec.read(cursor)
        )
    backward, start = position

    spec = paging.backward if backward else paging.forward
    params = _ranked_as_cursor_says(paging, bound.params, (start or ())[len(spec.order) :])
    if start is not None:
        spec = sorting.after_values(spec, params, start[: len(spec.order)])
    width = len(bound.spec.select)
    has_extra_columns = len(spec.select) > width
    is_bare = bound.gives_single_items and not has_extra_columns
    rows = yield from reads.answer_with(answers.rows, catalog, BoundQuery(spec, params, is_bare, 0, size + 1))
    has_more, rows = len(rows) > size, rows[:size]
    if paging.is_encrypted:  # the read may have met a new record
        codec = yield from _cursor_codec(catalog, bound, paging)

    def cursor_beside(place: int, going_backward: bool) -> str:
        if not rows:  # there is nothing beyond the cursor now, so the way back starts from that end
            return codec.write(Position(going_backward))
        row = (rows[place],) if is_bare else rows[place]
        return codec.write(Position(going_backward, _cursor_values(paging, params, row)))

    onward = cursor_beside(-1, backward) if has_more else None
    back = None if start is None else cursor_beside(0, not backward)
    if has_extra_columns:
        rows = [row[0] if bound.gives_single_items else row[:width] for row in rows]
    items = bound.shape(rows) if bound.shape else rows
    if backward:
        items, onward, back = items[::-1], back, onward
    page: Page[T] = model_with_values(Page, {"items": items, "next": onward, "previous": back})
    return page
