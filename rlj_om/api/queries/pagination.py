"""Reads a query's results a page at a time, from a cursor that a client may hold."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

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
    Compare,
    IsNull,
    Param,
    Predicate,
    SortKey,
    Spec,
    Term,
    as_single_value,
    is_list,
    single_value_kind,
    walk,
)
from rlj_om.owned_caches import cached_on_owner
from rlj_om.plan.resolve import resolve
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.records.fields import is_concealed
from rlj_om.schema.tables.table import Column, CompositeKey, Table
from rlj_om.schema.values.kinds import Kind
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
    held: list[int]  # the places, among those values, of the ones that a cursor holds
    held_kinds: list[Kind]
    is_encrypted: bool  # one of those values is concealed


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
    """Return what to select for a sort key. For a relevance that is the row's texts, which each page scores anew."""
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
    # Any write shifts every score a little, so a relevance is left out of the cursor and read again.
    held = [place for place, term in enumerate(terms) if not full_text.is_relevance(term)]
    sort_values = sorting.compile_sort_values(forward.select, spec.order, tuple(spec.sources))
    held_kinds = [single_value_kind(terms[place]) for place in held]
    return _Paging(forward, backward, sort_values, held, held_kinds, any(_is_concealed(terms[at]) for at in held))


def _with_relevance(
    catalog: Catalog, paging: _Paging, params: Sequence[Any], held_values: Sequence[Any]
) -> Op[Sequence[Any]]:
    """Return all the sort values of the row that a cursor names, by reading that row again.

    Its relevance is a PendingScore, which the page's own query works out from the same statistics as every other row's.
    """
    spec, params = paging.forward, list(params)
    tests: list[Predicate] = []
    for place, value in zip(paging.held, held_values, strict=True):
        term = spec.order[place].term
        term = as_single_value(term) if is_list(term) else term
        if value is None:
            tests.append(IsNull(term))
        else:
            tests.append(Compare("==", term, Param(len(params))))
            params.append(value)
    spec = sorting.with_conditions(spec, tests)._replace(includes=(), order=())
    rows = yield from reads.answer_with(
        answers.rows, catalog, BoundQuery(spec, params, gives_single_items=False, limit=1)
    )
    if not rows:
        raise QueryError("The row at this cursor has changed or gone. Start again from the first page.")
    values: Sequence[Any] = paging.sort_values(params)(rows[0])
    return values


def _secret_of(catalog: Catalog, table: Table) -> Op[str]:
    """Return the key for a table's cursors. A table from an older version is given one now."""
    while not (store := (yield from catalog.bind(table))).record.secret:
        try:
            yield from catalog.change_record(store)
        except ServerError as refusal:
            if not forbids_writing(refusal):
                raise
            raise SchemaError(
                f"{table.name} has no key yet for cursors that hold an excluded or secret field, and this connection "
                "cannot store one. Run rlj_om.migrate()."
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

    spec, params = paging.backward if backward else paging.forward, list(bound.params)
    if start is not None:
        if len(start) < len(spec.order):
            start = yield from _with_relevance(catalog, paging, params, start)
        spec = sorting.after_values(spec, params, start)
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
        values = paging.sort_values(params)((rows[place],) if is_bare else rows[place])
        return codec.write(Position(going_backward, [values[held] for held in paging.held]))

    onward = cursor_beside(-1, backward) if has_more else None
    back = None if start is None else cursor_beside(0, not backward)
    if has_extra_columns:
        rows = [row[0] if bound.gives_single_items else row[:width] for row in rows]
    items = bound.shape(rows) if bound.shape else rows
    if backward:
        items, onward, back = items[::-1], back, onward
    page: Page[T] = model_with_values(Page, {"items": items, "next": onward, "previous": back})
    return page
