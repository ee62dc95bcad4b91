"""Reading a table as groups of rows, where a query only counts and sums them.

A summary row has the fields that its group shares, the sums of others under their own names, and how many rows it
stands for. An ordinary row is the same thing with a weight of 1, so a plan can mix the two: wherever the indexes
cannot be relied on, it reads the rows.

A `Scan` is a table with the conditions on that table alone. A span is a stretch of a sorted index, given by its low and
high ends. A plan is cached without the query's constants. Each run supplies them as `params`, and a `Param` has the
number of one. A seek finds a left row's matches in a sorted index, between bounds made from that row's values.

A rollup is an index that stores counts and sums by group. In the constructors, `key` is the column by which a join
looks the table up, if one does.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal, localcontext
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Protocol, cast
from uuid import UUID

import msgspec

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.store import Store
from rlj_om.expr import aggregates
from rlj_om.expr.compile import CodeBuilder, Params, tuple_of
from rlj_om.expr.nodes import Aggregate, Case, Param, Term, columns_in
from rlj_om.plan import access
from rlj_om.plan.counting import index_counter
from rlj_om.plan.logical import Scan
from rlj_om.plan.matching import countable_matches, index_label
from rlj_om.plan.restrictions import AllowedValues, allowed_values
from rlj_om.plan.seeks import Seek
from rlj_om.plan.table_usage import TableUsage, filtered_columns
from rlj_om.schema.records.entries import group_name
from rlj_om.schema.records.record import Index, Path, rollup_paths
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import geo, kinds

SummaryRequest = dict[str, Any]  # see summarize in lua/read/summary.lua
Parse = Callable[[bytes], list[Any]]

ROW_COUNT = "rlj_rows"  # the attribute of a summary row that says how many rows it stands for
_PREFIXES_AT_ONCE = 100  # of a join's keys, where each has several groups in a rollup


class Weights(NamedTuple):
    """Python source for how an aggregate takes in a joined row, one of whose items may stand for a group."""

    rows: str = "1"  # how many values the row gives
    times: str = "1"  # how often its value counts in a sum
    applies: str | None = None  # the condition on which the row is taken in at all, if there is one


def row_type(fields: list[tuple[str, Any]], usage: TableUsage) -> Any:
    """Define the class of a summary's rows. A column that is only counted reads as True, since it is never NULL."""
    present = {name: True for column in usage.counted for name in column.fields if name not in dict(fields)}
    return msgspec.defstruct("Group", fields, array_like=True, gc=False, namespace=present)


def _attribute_type(column: Column) -> Any:
    """Return the type of a group's attribute, or None unless the stored value gives it as a row would have it."""
    python, plain = column.type.python, kinds.GROUPABLE_KINDS.get(column.kind)
    if not plain or column.path.fold or column.reshaped or len(column.path.steps) > 1:
        return None
    if isinstance(python, type) and issubclass(python, Enum):
        return plain if column.source.table.model.model_config.get("use_enum_values") else python
    return python if python in (plain, UUID) else None


class Summary(ABC):
    """A way to get groups of a table's rows from its indexes, without reading the rows."""

    usable: bool  # it can serve the query; if not, nothing else is set
    description: str
    keyed = False  # it gives the groups of a join's keys, and not all
    needs_filtering = True  # its rows are yet to be tested against the table's conditions
    batch = KEYS_IN_A_PART  # keys in one request
    sums: Iterable[Column] = ()
    _groups: Collection[Column | None] = ()  # what it groups by, if no two of its rows are of one group
    _shared_columns: Sequence[Column] = ()  # those in which a summary row agrees with the rows that it stands for

    @abstractmethod
    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        """Return what to ask the script for, or None where the indexes cannot serve these values.

        `groups_wanted` says that only so many groups are needed, from the start of the query's page order.
        """

    @abstractmethod
    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        """Return summary rows from the script's `docs` and `counts` for these `keys`. `parse` reads ordinary rows."""

    def end_rows(self, rows: list[Any]) -> list[Any]:
        """Return summary rows for the ordinary ones that the script has sent for MIN and MAX."""
        return []

    def without(self, groups: list[Any], rows: list[Any]) -> list[Any] | None:
        """Take ordinary rows out of the summary rows that stand for them, and return those that are not emptied.

        A row whose group is not among them is passed over. The result is None if the totals prove to be damaged.
        """
        leaving = Counter(self._shared_values(rows))
        for group, values in zip(groups, self._shared_values(groups), strict=True):
            if taken := min(leaving[values], getattr(group, ROW_COUNT)):
                setattr(group, ROW_COUNT, getattr(group, ROW_COUNT) - taken)
                leaving[values] -= taken
        return [group for group in groups if getattr(group, ROW_COUNT)]

    @cached_property
    def _shared_values(self) -> Callable[[list[Any]], list[tuple[Any, ...]]]:
        """The function from rows, ordinary or summary, to their values of `_shared_columns` as those compare."""
        code = CodeBuilder({column.source: "row" for column in self._shared_columns})
        return code.function("rows", f"return [{tuple_of(map(code.plain, self._shared_columns))} for row in rows]")(())

    def weights(self, code: CodeBuilder, place: str, aggregate: Aggregate | None) -> Weights:
        """Return how the aggregate takes in a joined row. `place` is the Python source that gives the summary row."""
        return self._weights_of(code, place, aggregate.term if aggregate else None)

    def _weights_of(self, code: CodeBuilder, place: str, term: Term | None) -> Weights:
        """Return the weights of a term's value. That of a summed column is a total already, and any other is shared."""
        if isinstance(term, Column) and term in self.sums:
            return Weights(f"getattr({place}, {values_name(term.names[0])!r}, 1)")
        if isinstance(term, Case) and not set(columns_in(term)).isdisjoint(self.sums):
            rows, times, _ = self._weights_of(code, place, term.otherwise)
            for test, result in reversed(term.branches):
                own, is_picked = self._weights_of(code, place, result), code.test(test)
                rows, times = f"{own.rows} if {is_picked} else {rows}", f"{own.times} if {is_picked} else {times}"
            return Weights(f"({rows})", f"({times})")
        rows = f"getattr({place}, {ROW_COUNT!r}, 1)"
        return Weights(rows, rows)

    def results(self, place: str, keys: Sequence[Term], wanted: Sequence[Aggregate]) -> list[str] | None:
        """Return Python source for each aggregate, if a summary row is a whole group and holds them as they are."""

        def result(item: Aggregate) -> str:
            if item.function is aggregates.COUNT and item.term is None:
                return f"{place}.{ROW_COUNT}"
            exact = item.function is aggregates.SUM and item.kind is not kinds.FLOAT
            column = item.term if exact and isinstance(item.term, Column) and item.term in self.sums else None
            return f"getattr({place}, {column.names[0]!r})" if column else ""

        found = list(map(result, wanted))
        return found if keys and set(keys) == self._groups and all(found) else None


def values_name(field: str) -> str:
    """Return the name of a summary row's attribute that counts the field's values which are not NULL."""
    return f"rlj_values_{field}"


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
    return max(values_by_places - Counter(max(-int(value.as_tuple().exponent), 0) for value in leaving))


class RollupSummary(Summary):
    """A summary from a rollup: all of its groups, or those that equalities on its first fields name."""

    def __init__(self, store: Store, index: Index, scan: Scan, usage: TableUsage, key: Column | None) -> None:
        by, summed = rollup_paths(index)
        read = {column.path: column for column in (*usage.columns, *filtered_columns(scan))}
        sums = {column.path: column for column in usage.summed if column.path not in by}
        read |= {column.path: column for column in usage.summed if column.path in by}
        self.usable = (
            read.keys() <= set(by)
            and sums.keys() <= set(summed)
            and all(map(_attribute_type, read.values()))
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
        """
        fields: list[tuple[str, Any] | None] = [
            (read[path].names[0], _attribute_type(read[path]) | None) if path in read else None for path in by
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
        """Ask for the groups that equalities name, or else for all, unless the `rival` lookup is far cheaper."""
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
                held = [None if value is None else kinds.nearest(kind, value) for kind, value in pairs]
                names[group_name(held)] = None
                if len(names) > 5 * KEYS_IN_A_PART:
                    return None
        return list(names)

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        return self._decode(b"[%b]" % docs)

    def without(self, groups: list[Any], rows: list[Any]) -> list[Any] | None:
        """Take the rows out of their groups' counts and sums."""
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


class _CachedTable(Protocol):
    """A store that `is_in_memory`."""

    shareable: set[str]  # the fields that it keeps parsed


class KeptGroupsSummary(Summary):
    """A summary from the counts and sums that a cached table keeps by group, once a query has asked for them."""

    description = "the groups that are kept in this process"

    def __init__(self, store: Store, scan: Scan, usage: TableUsage) -> None:
        by = usage.columns | filtered_columns(scan)
        self.sums, parsed = usage.summed - by, cast(_CachedTable, store).shareable
        self.usable = (
            all(parsed.issuperset(column.fields) and len(column.path.steps) == 1 for column in (*by, *self.sums))
            and all(_attribute_type(column) and not store.is_key(column.path) for column in by)
            and all(column.type.native and not column.reshaped for column in self.sums)
            and not access.access_paths(store, scan.conditions)  # an index names fewer rows than there are groups
        )
        self._groups = by if len(store.shards) == 1 else ()
        self._request = {
            "by": tuple(sorted(column.names[0] for column in by)),
            "summed": tuple(sorted(column.names[0] for column in self.sums)),
            "counted": frozenset(name for column in usage.counted for name in column.fields),
        }

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        return self._request

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        raise NotImplementedError("No script is asked. The snapshot of the cached table gives the rows.")


class CountSummary(Summary):
    """A summary that counts in an index the rows that meet the conditions, in all or for each of a join's keys."""

    needs_filtering = False

    def __init__(self, store: Store, scan: Scan, usage: TableUsage, key: Column | None) -> None:
        counter = index_counter(store, scan, key)
        self.usable = (
            bool(counter) and not usage.summed and usage.columns <= {key} and (not key or bool(_attribute_type(key)))
        )
        if not (counter and self.usable):
            return
        self.keyed, self.batch, self.description = key is not None, counter.batch, counter.description
        self._counter, self._any, self._shared_columns = counter, usage.any_row, [key] if key else []
        fields = [(key.names[0], _attribute_type(key))] if key else []
        self._rows = list[row_type([*fields, (ROW_COUNT, int)], usage)]  # type: ignore[misc]

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        counted = self._counter.counted(params, keys if self.keyed else [None])
        return None if counted is None else {**counted, "any": self._any}

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        groups = zip(keys, counts, strict=True) if self.keyed else zip(counts)
        rows: list[Any] = msgspec.convert([group for group in groups if group[-1]], self._rows)
        return rows


class SeekCountSummary(Summary):
    """A summary that counts the rows in each left row's spans. Its keys are the values that left rows give a seek."""

    needs_filtering = False
    keyed = True

    def __init__(self, seek: Seek, usage: TableUsage) -> None:
        self.usable = seek.is_exact and not (usage.columns or usage.summed or usage.extremes)
        if self.usable:
            self._seek, self._row = seek, row_type([("rlj_values", Any), (ROW_COUNT, int)], usage)
            self.description = f"counts in {index_label(seek.match.index.store, seek.match.index.index)}"

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        if not self._seek.has_exact_spans(params):
            return None
        return self._seek.match.count_request([self._seek.spans(params, values) for values in keys])

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        return [self._row(values, count) for values, count in zip(keys, counts, strict=True) if count]

    def merged(self, values: Any, groups: list[Any], more_rows: int) -> list[Any]:
        """Return one summary row for a left row's `groups` and so many rows more or fewer, or none if none is left."""
        count = sum(getattr(group, ROW_COUNT) for group in groups) + more_rows
        return [self._row(values, count)] if count > 0 else []


class _SampledSummary(Summary):
    """A summary for which the script sends one row of each group, with the group's size."""

    def _keep_fields(self, columns: Iterable[Column], usage: TableUsage) -> None:
        """Define the summary's rows to have these columns' fields, and then the group's size."""
        self._names = list({name for column in columns for name in column.fields})
        self._row = row_type([(name, Any) for name in (*self._names, ROW_COUNT)], usage)

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        found = zip(parse(docs), counts, strict=True)
        return [self._row(*[getattr(row, name) for name in self._names], count) for row, count in found]


class CircleSummary(_SampledSummary):
    """A summary of the rows in a circle: one group that is well inside, and each row that is near the edge."""

    def __init__(self, store: Store, scan: Scan, usage: TableUsage) -> None:
        self.usable = False
        is_only_counted = len(scan.conditions) == 1 and not (usage.summed or usage.columns)
        for column, centre, radius in access.circle_tests(scan.conditions[0]) if is_only_counted else ():
            index = None if column.many else store.index("order", column.path)
            if index and isinstance(centre, Param) and isinstance(radius, Param):
                self.usable, self._index, self._centre, self._radius = True, store.set_name(index), centre, radius
                self._keep_fields([column], usage)
                self.description = f"the cells in {index_label(store, index)}"

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        """Ask for the index's cells that cover the circle, whose centre and radius are sent in radians."""
        centre, metres = params[self._centre.number], params[self._radius.number]
        if not 0 < metres < geo.HALF_WAY_ROUND / 2:  # towards the far side, rounding blurs distances
            return None
        spans = [end for first, last in geo.cover(centre, metres) for end in (first, f"{last}\1")]
        circle = [*map(math.radians, centre), float(metres) / geo.EARTH_RADIUS]
        return {"index": self._index, "spans": spans, "circle": circle}


class DistinctValuesSummary(_SampledSummary):
    """A summary with one row for each value of an index's leading fields, and the number of rows that share it."""

    def __init__(self, store: Store, scan: Scan, usage: TableUsage) -> None:
        self.usable = False
        if usage.summed or not usage.columns:
            return
        for match in countable_matches(store, scan.source, scan.conditions):
            needed = usage.columns | filtered_columns(
                Scan(scan.source, tuple(set(scan.conditions) - set(match.serves)))
            )
            columns = match.columns[
                : max(match.equality_count, len(needed | set(match.columns[: match.equality_count])))
            ]
            if needed <= set(columns) and not any(column.kind is kinds.GEO for column in columns):
                self.usable, self._match = True, match
                depth = match.index.tie_depth(len(columns))
                self._request = {"index": match.index.name, "depth": depth, "any": usage.any_row}
                self._keep_fields([*needed, *filtered_columns(scan)], usage)
                self._shared_columns = [column for column in columns if not column.many]  # lists share only an item
                order = match.order(usage.page_order)
                is_one_run = match.serves_all_conditions and not match.has_several_spans
                is_in_page_order = (
                    is_one_run
                    and order.agreeing_fields >= len(columns)
                    and needed >= set(columns[match.equality_count :])
                )
                self._page_direction = {"reverse": order.reverse} if usage.page_order and is_in_page_order else None
                self.description = f"counts in {index_label(store, match.index.index)}"
                break

    def request(self, params: Params, keys: Sequence[Any], groups_wanted: int | None = None) -> SummaryRequest | None:
        spans = self._match.spans(params)
        is_usable = len(spans) <= 2 * KEYS_IN_A_PART and self._match.has_exact_spans(params)
        page = {**self._page_direction, "most": groups_wanted} if groups_wanted and self._page_direction else {}
        return {**self._request, **page, "spans": spans} if is_usable else None


def best_totals(store: Store, scan: Scan, usage: TableUsage, key: Column | None, whole: bool) -> Summary | None:
    """Return the cheapest summary that has the query's groups, counts and sums, if there is one.

    `key` is the column by which a join looks the table up. With `whole`, reading every group will do.
    """
    if store.is_in_memory:
        kept = KeptGroupsSummary(store, scan, usage)
        return kept if whole and kept.usable else None
    if not store.reads_as_indexed(scan.source.table):
        return None
    coarsest_first = sorted(store.indexes("rollup"), key=_grouping_field_count)
    rollups = [RollupSummary(store, index, scan, usage, key) for index in coarsest_first]
    counts = CountSummary(store, scan, usage, key)
    if key:
        keyed = [rollup for rollup in rollups if rollup.usable and rollup.keyed]
        by_name = [rollup for rollup in keyed if rollup.names_whole_groups]
        # Seeking each key's several groups pays only where the join wants few of all the groups, and not just any row.
        for summary in (*by_name, counts, *(() if whole or usage.one_row else keyed)):
            if summary.usable and summary.keyed:
                return summary
        rollups = [RollupSummary(store, index, scan, usage, None) for index in coarsest_first]
    elif counts.usable:
        return counts
    if not whole:
        return None
    of_whole_table = (*rollups, DistinctValuesSummary(store, scan, usage), CircleSummary(store, scan, usage))
    return next((summary for summary in of_whole_table if summary.usable), None)


def _grouping_field_count(rollup: Index) -> int:
    return len(rollup_paths(rollup)[0])
