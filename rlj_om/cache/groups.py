"""Counts and sums by group, which a cached table's copy keeps current as its rows change.

They are what a rollup holds on the server, but nobody declares them: a copy starts to keep those that a query asks
for. Each group is a summary row (see plan/summaries/base.py). It is never changed, so a reader may hold on to it.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal, localcontext
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from rlj_om.plan.summaries.base import ROW_COUNT, values_name
from rlj_om.read.execution import group_by_key
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

PAGE = 2000  # rows that are grouped at once
_MOST_GROUPINGS = 8  # for one shard, since each adds to the work of every change
_IDLE_SECONDS = 60.0  # after which an unused grouping makes way for a new one
_ALWAYS_ALLOWED_GROUPS, _LEAST_ROWS_PER_GROUP = 100, 3  # with more groups, reading the rows is nearly as quick
_GROUP_BYTES, _SUM_BYTES = 200, 350  # estimates of what Python takes

Scales = dict[int, int]  # for each exponent, how many of a group's Decimals have it


class Grouping(NamedTuple):
    """The fields that rows are grouped by, those that are summed, and those that are only counted and never NULL."""

    by: tuple[str, ...]
    summed: tuple[str, ...]
    counted: frozenset[str]


def _scales_name(field: str) -> str:
    return f"rlj_scales_{field}"


def _exponents(values: list[Decimal]) -> Iterable[tuple[Any, int]]:
    """Count the Decimals that have each exponent. Most columns have only one."""
    if values and all(map(values[0].same_quantum, values)):
        return [(values[0].as_tuple().exponent, len(values))]
    return Counter(value.as_tuple().exponent for value in values).items()


def _rescaled(total: Decimal, scales: Scales, removed: list[Decimal], added: list[Decimal]) -> tuple[Decimal, Scales]:
    """Return a total with the digits that adding up its values afresh would give, and the new `scales`."""
    scales = dict(scales)
    for sign, values in ((1, added), (-1, removed)):
        for exponent, count in _exponents(values):
            scales[exponent] = scales.get(exponent, 0) + sign * count
    if removed:
        scales = {exponent: count for exponent, count in scales.items() if count}
        total = total.quantize(Decimal(1).scaleb(min([0, *scales])))
    return total, scales


class KeptGroups:
    """The groups of one shard's rows, for one grouping. The mirror's lock must be held once a copy has them."""

    def __init__(self, grouping: Grouping, table: Table) -> None:
        self._by = grouping.by
        self._key: Callable[[Any], Any] = attrgetter(*grouping.by) if grouping.by else lambda _: None
        self._summed = [(name, table.codec.types[name].kind) for name in grouping.summed]
        fields = [*grouping.by, ROW_COUNT]
        fields += [field for name in grouping.summed for field in (name, values_name(name), _scales_name(name))]
        present = dict.fromkeys(grouping.counted - set(fields), True)
        self._group = msgspec.defstruct("Group", fields, gc=False, namespace=present)
        self._empty: tuple[Any, ...] = (0, *(None, 0, {}) * len(self._summed))
        self._groups: dict[Any, Any] | None = {}  # None once it has given up
        self._rows_at_first = 0
        self.used_at = time.monotonic()

    @property
    def size(self) -> int:
        """Its memory in bytes, as estimated."""
        return len(self._groups or ()) * (_GROUP_BYTES + _SUM_BYTES * len(self._summed))

    def give_up(self) -> None:
        """Free the groups. What is left remembers that they were not worth keeping."""
        self._groups = None

    def deserves_another_try(self, rows: int) -> bool:
        """Tell whether it has given up, and the table has since doubled or halved, to this number of rows."""
        return self._groups is None and not self._rows_at_first / 2 <= rows <= self._rows_at_first * 2

    def fill(self, rows: list[Any]) -> Op[None]:
        """Take in all of a shard's rows, in short steps. Give up if they fall into too many groups."""
        self._rows_at_first = len(rows)
        members: dict[Any, list[Any]] = {}
        for start in range(0, len(rows), PAGE):
            self._sort_into(members, rows[start : start + PAGE])
            if len(members) > max(_ALWAYS_ALLOWED_GROUPS, len(rows) // _LEAST_ROWS_PER_GROUP):
                self.give_up()
                return
            yield YIELD_TO_LOOP
        rows = [row for group in members.values() for row in group]  # so that most groups are made in one go
        for start in range(0, len(rows), PAGE):
            self.change([], rows[start : start + PAGE])
            yield YIELD_TO_LOOP

    def change(self, removed: list[Any], added: list[Any]) -> None:
        """Take some rows out of their groups, and put others in."""
        if self._groups is not None and not self._move(self._groups, removed, added):
            self.give_up()

    def rows_before(self, old: list[Any], present: list[Any]) -> list[Any] | None:
        """Return the groups as they were before the `old` rows became the `present` ones, or None if it cannot."""
        self.used_at, groups = time.monotonic(), self._groups
        if groups is not None and (old or present):
            groups = dict(groups)
            if not self._move(groups, present, old):
                return None
        return None if groups is None else list(groups.values())

    def _sort_into(self, members: dict[Any, list[Any]], rows: list[Any]) -> dict[Any, list[Any]]:
        """Add each row to the list for its group. A key is wrapped in a tuple, since NULL names a group too."""
        return group_by_key(rows, zip(map(self._key, rows)), members)

    def _move(self, groups: dict[Any, Any], removed: list[Any], added: list[Any]) -> bool:
        """Replace the groups that these rows leave or enter. Return False if a total could not be kept exactly."""
        leaving, entering = self._sort_into({}, removed), self._sort_into({}, added)
        try:
            with localcontext(kinds.EXACT):
                for key in entering | leaving:
                    if group := self._changed(groups.get(key), leaving.get(key, []), entering.get(key, [])):
                        groups[key] = group
                    else:
                        groups.pop(key, None)
        except ArithmeticError:
            return False
        return True

    def _changed(self, group: Any, removed: list[Any], added: list[Any]) -> Any:
        """Return a new group that has lost and gained these rows, or None if it has none left."""
        if group is None:
            group = self._group(*(getattr(added[0], name) for name in self._by), *self._empty)
        changes = {ROW_COUNT: getattr(group, ROW_COUNT) + len(added) - len(removed)}
        if not changes[ROW_COUNT]:
            return None
        for name, kind in self._summed:
            lost, gained = _values(removed, name, kind), _values(added, name, kind)
            zero: Any = timedelta(0) if kind is kinds.TIMEDELTA else 0
            before = getattr(group, name)
            total = sum(gained, zero if before is None else before) - sum(lost, zero)
            count = changes[values_name(name)] = getattr(group, values_name(name)) + len(gained) - len(lost)
            if isinstance(total, Decimal) and not total.is_finite():
                raise OverflowError("an infinity could not be taken out of the total again")
            if kind is kinds.DECIMAL:
                scales = getattr(group, _scales_name(name))
                total, changes[_scales_name(name)] = _rescaled(Decimal(total), scales, lost, gained)
            changes[name] = total if count else None
        return msgspec.structs.replace(group, **changes)


def _values(rows: list[Any], name: str, kind: kinds.Kind) -> list[Any]:
    """Return the rows' values of a field, without the NULLs. Floats become Decimals, which add up exactly."""
    values = [value for value in map(attrgetter(name), rows) if value is not None]
    return list(map(Decimal, values)) if kind is kinds.FLOAT else values


def make_room(groupings: dict[Grouping, KeptGroups]) -> bool:
    """Tell whether a shard may keep one more grouping. If it has its fill, first drop those that are idle."""
    if len(groupings) >= _MOST_GROUPINGS:
        idle_before = time.monotonic() - _IDLE_SECONDS
        for grouping in [grouping for grouping, kept in groupings.items() if kept.used_at < idle_before]:
            del groupings[grouping]
    return len(groupings) < _MOST_GROUPINGS
