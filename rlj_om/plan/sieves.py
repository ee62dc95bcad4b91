"""Finds the exists() conditions that the script can test on the root's primary keys, before it fetches any row.

A plan's root is the step that reads its first table. A part is a dict that tells the read script one way to find rows.
A plan is cached without the query's constants, and each run supplies them as `params`. A `Restriction` tests one column
against a parameter, or for NULL. lua/read/sieve.lua has the script's half.
"""

from collections.abc import Sequence
from datetime import date
from typing import Any

from rlj_om.backends.lookups import FieldTest, FieldTests, Part
from rlj_om.expr import full_text
from rlj_om.expr.compile import Params
from rlj_om.expr.nodes import Not, Predicate, Term
from rlj_om.plan.access import ALL
from rlj_om.plan.pipeline import is_lookup_key, is_within_reach
from rlj_om.plan.restrictions import RANGES, Restriction, restrictions
from rlj_om.plan.steps import JoinStep, ReadStep, SemiJoinStep, Sieve, SieveLink, Step
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import kinds

_NULL_TESTS = ("null", "not null")
_EQUALITY_TESTS = ("==", "!=", "in", *_NULL_TESTS)
# Lua orders text by the server's locale, and holds other numbers inexactly. A float's stored null may be a NaN.
_OPERATORS = {
    **dict.fromkeys((kinds.INT, kinds.DATE), (*_EQUALITY_TESTS, *RANGES)),
    **dict.fromkeys((kinds.TEXT, kinds.BOOL), _EQUALITY_TESTS),
    **dict.fromkeys((kinds.DECIMAL, kinds.DATETIME, kinds.TIMEDELTA), _NULL_TESTS),
}
_TYPES = {kinds.INT: int, kinds.TEXT: str, kinds.BOOL: bool}
_MOST_VALUES = 50  # in a list, each of which is tried on each row


def add_sieves(root: ReadStep, steps: Sequence[Step], conditions: Sequence[Predicate]) -> None:
    """Give the root a sieve for each condition that is an exists(), or its negation, which a script can test.

    `steps` are those that join the query's tables and test the conditions.
    """
    if root.store.is_in_memory or root.store.record.key_names or full_text.searches_in(root.conditions):
        return
    for step in (step for step in steps if isinstance(step, SemiJoinStep)):
        is_negated = Not(step.subquery) in conditions
        if (is_negated or step.subquery in conditions) and (links := _links(root, step.steps)):
            if _is_better_filtered_first(root, links[0]):
                continue
            root.sieves.append(Sieve(step, links, is_negated))
            step.description += ", inside Redis where it can tell"


def _is_better_filtered_first(root: ReadStep, link: SieveLink) -> bool:
    """Tell whether the root has a filter, and on `search` each key would cost as much to test as its row to read.

    A RediSearch query or term is several rows' work, and a seek in a sorted set is about one row's in a scan.
    """
    part = link.part
    is_costly = root.access.rank == ALL if "in_set" in part else link.needs_any_row or not part["text"]
    return (
        part["op"] == "match"
        and is_costly
        and any(condition not in root.access.serves for condition in root.conditions)
    )


def _links(root: ReadStep, steps: Sequence[Step]) -> list[SieveLink] | None:
    """Return the steps as links, if each looks its table up by a field of the one before, from the root's key on."""
    links: list[SieveLink] = []
    leader = root
    for step in steps:
        if (
            not isinstance(step, JoinStep)
            or step.outer
            or step.make_match_filter
            or not isinstance(step.looked_up_term, Column)
        ):
            return None
        is_chained = step.looked_up_term.source is leader.source and (
            leader is not root or step.looked_up_term is root.source.key
        )
        if not (
            is_chained and is_lookup_key(step.looked_up_term) and is_within_reach(step, leader, step.looked_up_term)
        ):
            return None
        link = _link(step, step.looked_up_term, is_last=step is steps[-1])
        if not link:
            return None
        links.append(link)
        leader = step
    return links


def _is_stored_as_compared(column: Term) -> bool:
    """Tell whether a term is a top-level field whose value in a document is the one that conditions see."""
    return isinstance(column, Column) and len(column.path.steps) == 1 and not (column.path.fold or column.separator)


def _link(step: JoinStep, by: Column, is_last: bool) -> SieveLink | None:
    """Return the link for a join, or None if the script cannot find its rows or test all of its conditions."""
    store, [path], tests = step.store, step.paths, restrictions(step.conditions)
    part = store.prefetch_part(path)
    is_readable = store.reads_as_indexed(step.source.table) and not (store.new_names or store.is_in_memory)
    if not (part and is_readable) or len(path.steps) > 1 or path.fold or path.defaults:
        return None
    are_testable = [_is_stored_as_compared(t.column) and t.op in _OPERATORS.get(t.column.kind, ()) for t in tests]
    if sum(are_testable) < len(step.conditions):
        return None
    needs_any_row = is_last and not tests and not store.has_fast_batch_lookup(path)
    is_tested_in_index = is_last and _has_seek_for(step, tests)
    part = {**part, "text": by.kind is kinds.TEXT}
    return SieveLink(step, part, by.names[0], tests, needs_any_row, is_tested_in_index)


def _has_seek_for(step: JoinStep, tests: Sequence[Restriction]) -> bool:
    """Tell whether a join seeks in an index that starts with its key, in ascending order, and serves all the tests."""
    # A field of a hash may expire, which no sorted set would show.
    if not (tests and step.seek and step.seek.is_exact) or step.source.table.hashes:
        return False
    first, [key_path] = step.seek.match.index.fields[0], step.paths
    return first.path == key_path and not first.descending and all(test.column.path != key_path for test in tests)


def is_exact_in_lua(value: Any, column: Column) -> bool:
    """Tell whether a constant reaches the script unchanged, and has the type of the column's values."""
    is_exact = value.isprintable() if isinstance(value, str) else isinstance(value, int) and abs(value) < 2**53
    return is_exact and value.__class__ is _TYPES.get(column.kind)


def tests_for_script(link: SieveLink, params: Params) -> list[dict[str, Any]] | None:
    """Return a link's tests with this run's constants, or None if the script could not apply one exactly."""
    tests = []
    for test in link.tests:
        values = [] if test.number < 0 else list(params[test.number]) if test.op == "in" else [params[test.number]]
        if len(values) > _MOST_VALUES:
            return None
        sent: dict[str, Any] = {"field": test.column.names[0], "operator": "==" if test.op == "in" else test.op}
        if test.column.kind is kinds.DATE and all(value.__class__ is date for value in values):
            sent["values"] = [int(kinds.midnight_seconds(day)) for day in values]
            sent["date_digits"] = [int(day.isoformat().replace("-", "")) for day in values]
        elif all(is_exact_in_lua(value, test.column) for value in values):
            sent["values"] = values
        else:
            return None
        tests.append(sent)
    return tests


def _span_of_passing_rows(link: SieveLink, params: Params) -> Part | None:
    """Return the sorted set in which each key's rows that pass a link's tests are one span, if there is one.

    That is its name, and the `ends` that follow a key's token in the span's two bounds.
    """
    seek = link.join.seek
    if not (seek and link.is_tested_in_index and seek.has_exact_spans(params)):
        return None
    index = seek.match.index
    any_key = "k" if link.part["text"] else 1
    bounds = seek.spans(params, (any_key,))
    ends = [bound.removeprefix(index.fields[0].token(any_key)) for bound in bounds]
    return {"index": index.name, "ends": ends} if len(ends) == 2 else None


def part_for_script(link: SieveLink, params: Params) -> Part:
    """Return the part that finds a link's rows, narrowed by those of its tests that the same index can serve."""
    store = link.join.store
    served: list[Restriction] = [
        test
        for test in link.tests
        if test.op in ("==", "in", *RANGES) and store.can_combine(test.column.path, test.op in RANGES)
    ]
    tests = [FieldTest(test.column.path, test.op, params[test.number]) for test in served]
    narrowing = store.combined_lookup(FieldTests(needs_all=True, tests=tests)) if tests else None
    part = {**link.part, "filter": narrowing[0]} if narrowing else link.part
    passing = _span_of_passing_rows(link, params)
    return {**part, "passing_in_set": passing} if passing else part
