"""The summary that a rollup gives. A rollup is an index that stores counts and sums by group.

A summary reads a table as groups of rows, where each summary row says how many rows it stands for. A `Scan` is a table
with the conditions on that table alone. A plan is cached without the query's constants. Each run supplies them as
`params`. `key` is the column by which a join looks the table up, if one does.

A `TableUsage` is what the query needs of the table: the values of its `columns`, and the sums of the `summed`. A `Path`
is a field as it is stored. A group's name is its grouping values as JSON, joined by commas.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal, localcontext
from typing import Any

import msgspec

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.store import Store
from rlj_om.expr.compile import Params
from rlj_om.plan import access
from rlj_om.plan.logical import Scan
from rlj_om.plan.restrictions import AllowedValues, allowed_values
from rlj_om.plan.summaries.base import (
    ROW_COUNT,
    Parse,
    Summary,
    SummaryRequest,
    attribute_type,
    row_type,
    values_name,
)
from rlj_om.plan.table_usage import TableUsage, filtered_columns
from rlj_om.schema.records.entries import group_name
from rlj_om.schema.records.record import Index, Path, rollup_paths
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import kinds

_PREFIXES_AT_ONCE = 100  # of a join's keys, where each has several groups in a rollup
_MOST_NAMES = 5 * KEYS_IN_A_PART  # of groups, or of their beginnings, in one request


def _places_name(field: str) -> str:
    """Return the name of a rollup group's attribute that counts a Decimal field's values by their decimal places."""
    return f"rlj_places_{field}"


def _sum_without(column: Column, groups: list[Any], rows: list[Any]) -> tuple[int | Decimal | None, int]:
    """Return a column's exact sum over some groups of a rollup less some of their rows, and its number of values.

    Raise ValueError if the groups cannot have held those rows.
    """
    name = column.names[0]
    leaving = [value for row in rows if (value := getattr(row, name)) is not None]
    values_left = sum(getattr(group, values_name(name)) for group in groups) - len(leaving)
    if values_left < 0:
        raise ValueError(f"The rollup lacks values of {name}.")
    if not values_left:
        return None, 0
    with localcontext(kinds.EXACT):
        total = sum(getattr(group, name) or 0 for group in groups) - sum(map(Decimal, leaving))
        if column.kind is kinds.DECIMAL:
            total = round(Decimal(total), _most_places_left(name, groups, leaving))
    return int(total) if column.kind is kinds.INT else total, values_left


def _most_places_left(field: str, groups: list[Any], leaving: list[Decimal]) -> int:
    """Return the decimal places of the most precise value that stays in the groups. Their sum has just as many."""
    values_by_places = Counter[int]()
    for group in groups:
        for item in getattr(group, _places_name(field)).split():  # such as "2:150", for 150 values with 2 places
            places, count = map(int, item.split(":"))
            values_by_places[places] += count
    # Subtracting Counters drops the numbers of places that no value has any more.
    return max(values_by_places - Counter(max(-int(value.as_tuple().exponent), 0) for value in leaving))


class RollupSummary(Summary):
    """A summary from a rollup: all of its groups, or those that equalities on its first fields name."""

    def __init__(self, store: Store, index: Index, scan: Scan, usage: TableUsage, key: Column | None) -> None:
        """Be `usable` if the rollup groups by each column that the query reads or tests, and has its other sums.

        A summed value must need no conversion (`native`), and have no serializer of the user's (`reshaped`). The
        `rival` is the best lookup of the rows themselves, which the script weighs against reading every group.
        """
        by, summed = rollup_paths(index)
        read = {column.path: column for column in (*usage.columns, *filtered_columns(scan))}
        sums = {column.path: column for column in usage.summed if column.path not in by}
        read |= {column.path: column for column in usage.summed if column.path in by}
        self.usable = (
            read.keys() <= set(by)
            and sums.keys() <= set(summed)
            and all(map(attribute_type, read.values()))
            and all(column.type.native and not column.reshaped for column in sums.values())
        )
        if not self.usable:
            return
        self.sums, self._shared_columns = sums.values(), list(read.values())
        named = [allowed_values(read[path], scan.conditions, key) if path in read else None for path in by]
        # Equalities on the first fields name the groups, or else the beginnings of their names.
        self._named: list[AllowedValues] = [values for values in itertools.takewhile(bool, named) if values]
        self.names_whole_groups, named_paths = len(self._named) == len(by), by[: len(self._named)]
        self.keyed = key is not None and key.path in named_paths
        if not (self.keyed or all(column.path in named_paths for column in filtered_columns(scan))):
            self._named = []  # a condition on a later field may have an index that names far fewer rows
        self.batch = KEYS_IN_A_PART if self.names_whole_groups else _PREFIXES_AT_ONCE
        self._kinds = [kinds.KINDS[path.kind] for path in named_paths]
        self._request = {"rollup": store.set_name(index)}
        self._rival = next(iter(access.access_paths(store, scan.conditions)), None)
        self._decode = self._decoder(by, summed, read, sums, usage)
        # Each summary row is a whole group, unless several partitions (`shards`) each give a row for it.
        self._groups = {read.get(path) for path in by} if len(store.shards) == 1 else set()
        self.description = f"the {index}"

    @staticmethod
    def _decoder(
        by: Sequence[Path],
        summed: Sequence[Path],
        read: dict[Path, Column],
        sums: dict[Path, Column],
        usage: TableUsage,
    ) -> Parse:
        """Build the parser of the script's groups.

        Each has the grouping values, the row count, the sums, their counts, and their counts by decimal places.
        `by` and `summed` are the rollup's fields, and `read` and `sums` those of them that the query uses. A group is
        a JSON array, so an unused item still needs a place, where it is left unparsed.
        """
        fields: list[tuple[str, Any] | None] = [
            (read[path].names[0], attribute_type(read[path]) | None) if path in read else None for path in by
        ]
        fields.append((ROW_COUNT, int))
        if sums:
            exact: dict[str, Any] = {"int": int | None, "float": Decimal | None, "decimal": Decimal | None}
            fields += [(sums[path].names[0], exact[path.kind]) if path in sums else None for path in summed]
            fields += [(values_name(sums[path].names[0]), int) if path in sums else None for path in summed]
        if any(path.kind == "decimal" for path in sums):
            fields += [(_places_name(sums[path].names[0]), str) if path in sums else None for path in summed]
        row = row_type([field or (f"rlj_unused_{at}", msgspec.Raw) for at, field in enumerate(fields)], usage)
        return msgspec.json.Decoder(list[row]).decode  # type: ignore[valid-type]

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        """Ask for the `groups` that equalities name, or for those whose names have the `prefixes` that they give.

        If they give neither and no join's keys are looked up, `all_will_do`, unless the script finds the `rival` lookup
        far cheaper. Return None where names are needed, but there are none or too many.
        """
        names = self._names(params, keys) if self._named or self.names_whole_groups else None
        if self.names_whole_groups:
            return {**self._request, "groups": names} if names else None
        prefixes = {"prefixes": [f"{name}," for name in names]} if names else {}
        if self.keyed:
            return self._request | prefixes if prefixes else None
        return (
            self._request
            | prefixes
            | {"all_will_do": True}
            | ({"rival": self._rival.parts(params)} if self._rival else {})
        )

    def _names(self, params: Params, keys: Sequence[Any]) -> list[str] | None:
        """Return each combination of the values that equalities allow, spelt as in a group's name. None if too many."""
        names: dict[str, None] = {}
        for key in keys if self.keyed else [None]:
            for values in itertools.product(*(values(params, key) for values in self._named)):
                pairs = zip(self._kinds, values, strict=True)
                # A number is spelt as its field would hold it, so that 2.0 names the group of the integer 2.
                held = [None if value is None else kinds.nearest(kind, value) for kind, value in pairs]
                names[group_name(held)] = None
                if len(names) > _MOST_NAMES:
                    return None
        return list(names)

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        return self._decode(b"[%b]" % docs)

    def without(self, groups: list[Any], rows: list[Any]) -> list[Any] | None:
        """Take rows that the query must not count out of their groups' counts and sums, and drop the emptied groups.

        Return None if the groups cannot have held those rows, which means that the rollup is damaged.
        """
        leaving: dict[Any, list[Any]] = defaultdict(list)
        for row, values in zip(rows, self._shared_values(rows), strict=True):
            leaving[values].append(row)
        # Several groups agree in the shared columns if the rollup also groups by a field that the query ignores.
        kept: list[Any] = []
        touched: dict[Any, list[Any]] = defaultdict(list)
        for group, values in zip(groups, self._shared_values(groups), strict=True):
            (touched[values] if values in leaving else kept).append(group)
        try:
            merged = [self._merged_without(alike, leaving[values]) for values, alike in touched.items()]
        except ValueError:
            return None
        return kept + [group for group in merged if getattr(group, ROW_COUNT)]

    def _merged_without(self, groups: list[Any], rows: list[Any]) -> Any:
        """Return one summary row for some groups less some of their rows. Raise ValueError if they lack those."""
        figures: dict[str, Any] = {ROW_COUNT: sum(getattr(group, ROW_COUNT) for group in groups) - len(rows)}
        if figures[ROW_COUNT] < 0:
            raise ValueError("The rollup lacks rows.")
        for column in self.sums:
            figures[column.names[0]], figures[values_name(column.names[0])] = _sum_without(column, groups, rows)
        return msgspec.structs.replace(groups[0], **figures)
