"""Runs a bound query, by itself or in the transaction that is open."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from rlj_om.cache import reading
from rlj_om.catalog.tables import Catalog
from rlj_om.plan.resolve import tables_in
from rlj_om.read import answers, explaining
from rlj_om.read.answers import BoundQuery
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text import counting
from rlj_om.transactions.answers import as_multiset, comparable_copy
from rlj_om.transactions.block import Block, current
from rlj_om.transactions.footprints import Footprint
from rlj_om.transactions.own_rows import SortedLimit
from rlj_om.wire.effects import Emit, Op

T = TypeVar("T")


def identity_of(bound_query: BoundQuery) -> Hashable:
    """Return something that is equal for the same query with the same constants, or None if there is nothing such."""
    identity = (bound_query.spec, tuple(bound_query.params), bound_query.offset, bound_query.limit)
    return identity if is_hashable(identity) else None


def is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except (TypeError, RecursionError):
        return False
    return True


def answer_with(answer: Callable[[Catalog, BoundQuery], Op[T]], catalog: Catalog, bound_query: BoundQuery) -> Op[T]:
    """Return the operation that answers a query with the function given, inside the open transaction if any."""
    block = current()
    if block is None:
        return reading.answer_with(answer, catalog, bound_query)
    return _in_block(block, answer, catalog, bound_query)


def _in_block(
    block: Block,
    answer: Callable[[Catalog, BoundQuery], Op[T]],
    catalog: Catalog,
    bound_query: BoundQuery,
    summary: Callable[[T], Any] | None = None,
) -> Op[T]:
    """Answer a query in a transaction, whose commit fails if the answer would then differ.

    `summary` gives the part of the answer that matters for that. By default all of it does.
    """

    def query(footprint: Footprint) -> Op[T]:
        footprint.first_rows = SortedLimit.of(bound_query.spec, bound_query.offset, bound_query.limit)
        return answer(catalog, bound_query._replace(snapshot=footprint))

    whole = comparable_copy if bound_query.spec.order else as_multiset
    return block.query(catalog, tables_in(bound_query.spec), query, summary or whole, identity_of(bound_query))


def at_one_instant(catalog: Catalog, covering: BoundQuery, read: Callable[[Snapshot], Op[T]]) -> Op[T]:
    """Call `read` with one snapshot for all its queries, which read only tables that the `covering` query does.

    In a transaction they are one read, whose commit fails if the result would then differ.
    """
    block, tables = current(), tables_in(covering.spec)
    if block is None:
        return answers.at_one_instant(catalog, tables, read)
    # The commit may call `read` again, and compare the two results by `comparable_copy`.
    # `from_server` keeps a later read from a cache from showing these tables as they were before this one.
    return reading.from_server(tables, block.query(catalog, tables, read, comparable_copy, identity_of(covering)))


def count(catalog: Catalog, bound_query: BoundQuery) -> Op[int]:
    """Return the operation that counts a query's results. In a transaction it uses an index where it can."""
    block = current()
    if block is None or bound_query.offset or bound_query.limit is not None:
        return answer_with(answers.count, catalog, bound_query)

    def query(footprint: Footprint) -> Op[int]:
        plans = yield from answers.plan_without_snapshot(catalog, bound_query)
        total = (yield from footprint.count(catalog, plans, bound_query.params)) if plans else None
        if not plans and counting.is_lone_search(bound_query.spec):
            total = yield from footprint.count_matches(catalog, bound_query)
        return (yield from answers.count(catalog, bound_query._replace(snapshot=footprint))) if total is None else total

    tables = tables_in(bound_query.spec)
    return reading.from_server(tables, block.query(catalog, tables, query, int, identity_of(bound_query)))


def explain_plan(catalog: Catalog, bound_query: BoundQuery, analyze: bool) -> Op[str]:
    """Return the operation that describes a query's plan. In a transaction it can cause no conflict."""
    block, explain = current(), partial(explaining.explain, analyze=analyze)
    return (
        reading.answer_with(explain, catalog, bound_query)
        if block is None
        else _in_block(block, explain, catalog, bound_query, lambda _: None)
    )


def stream(catalog: Catalog, bound_query: BoundQuery) -> Op[Any]:
    """Emit a query's results in batches.

    In a transaction the whole answer is read first, since it is the whole answer that the commit rechecks.
    """
    block = current()
    if block is None:
        return (yield from reading.answer_with(answers.stream, catalog, bound_query))
    yield Emit((yield from _in_block(block, answers.rows, catalog, bound_query)))
