"""Finds the exists() conditions that the script can test on the root's primary keys, before it fetches any row.

A plan's root is the step that reads its first table. A part is a dict that tells the read script one way to find rows.
A plan is cached without the query's constants, and each run supplies them as `params`. A `Restriction` tests one column
against a parameter, or for NULL. lua/read/sieve.lua has the script's half.
"""

from collections.abc import Sequence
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

_EQUALITY_TESTS = ("==", "!=", "in", "null", "not null")
# Lua orders text by the server's locale, and holds other numbers inexactly.
_OPERATORS = {kinds.INT: (*_EQUALITY_TESTS, *RANGES), kinds.TEXT: _EQUALITY_TESTS, kinds.BOOL: _EQUALITY_TESTS}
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
    return SieveLink(step, {**part, "text": by.kind is kinds.TEXT}, by.names[0], tests, needs_any_row)


def is_exact_in_lua(value: Any, column: Column) -> bool:
    """Tell whether a constant reaches the script unchanged, and has the type of the column's values."""
    is_exact = value.isprintable() if isinstance(value, str) else isinstance(value, int) and abs(value) < 2**53
    return is_exact and value.__class__ is _TYPES[column.kind]


def tests_for_script(link: SieveLink, params: Params) -> list[dict[str, Any]] | None:
    """Return a link's tests with this run's constants, or None if the script could not apply one exactly."""
    tests = []
    for test in link.tests:
        values = [] if test.number < 0 else list(params[test.number]) if test.op == "in" else [params[test.number]]
        if len(values) > _MOST_VALUES or not all(is_exact_in_lua(value, test.column) for value in values):
            return None
        tests.append(
            {"field": test.column.names[0], "operator": "==" if test.op == "in" else test.op, "values": values}
        )
    return tests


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
    return {**link.part, "filter": narrowing[0]} if narrowing else link.part
