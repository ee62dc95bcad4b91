"""What `unique` and `no_overlap` mean. Writes, `check` and the loader all judge rows by this.

Both forbid two rows' closed intervals to meet: a value that must be unique is an interval that ends where it starts.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import repeat
from operator import call
from typing import Any, TypeVar

from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, Rule, tokenizer, value_reader
from rlj_om.schema.values.kinds import joined_tokens

T = TypeVar("T")
Values = tuple[Any, ...]  # plain


@lru_cache(maxsize=4096)
def new_values_reader(rule: Rule) -> Callable[[Doc | None, Doc], Values | None]:
    """Return a function from a row's old and new versions to the values that the constraint must check, or None.

    Values that the row had already need no check. Nor do any with a NULL, which breaks no constraint.
    """
    first, *others = map(value_reader, rule.paths)

    def new_values(old: Doc | None, new: Doc) -> Values | None:
        """Return the row's values for the rule, or None if one is NULL or unreadable, or the old row had the same."""
        data = new.data
        try:
            values = (first(data), *map(call, others, repeat(data))) if others else (first(data),)
        except WRONG_TYPE_ERRORS:  # another writer stored something of the wrong type
            return None
        if None in values:
            return None
        is_unchanged = old and new_values(None, old) == values
        return None if is_unchanged else values

    return new_values


def values_of(rule: Rule, doc: Doc | None) -> Values | None:
    """Return a row's values of a constraint's fields, or None if there is no row or one of them is NULL."""
    return new_values_reader(rule)(None, doc) if doc else None


def span(rule: Rule, values: Values) -> tuple[str, str]:
    """Return a row's interval, as texts that are in the order of the values, so that a database can sort them."""
    tokens = [tokenizer(path)(value) for path, value in zip(rule.paths, values, strict=True)]
    if rule.kind == "unique":
        point = joined_tokens(tokens)
        return point, point
    low, high = tokens
    return low, high


def overlapping_pairs(spans: Iterable[tuple[Any, Any, T]]) -> Iterator[tuple[T, T]]:
    """Yield pairs of a later and an earlier row that meet, given (low, high, row) in the order of `low`.

    Each row that meets any is in a pair. One whose interval is back to front is paired with itself.
    """
    furthest = None
    for current in spans:
        low, high, row = current
        if low > high:
            yield row, row
            continue
        if furthest and low <= furthest[1]:
            yield row, furthest[2]
        if not furthest or high > furthest[1]:
            furthest = current


def conflicting_rows(rule: Rule, rows: Iterable[tuple[T, Values]]) -> Iterator[tuple[T, T]]:
    """Yield the pairs of rows that break a constraint, among rows that are in memory and in any order."""
    return overlapping_pairs(sorted([(*span(rule, values), row) for row, values in rows], key=lambda found: found[0]))
