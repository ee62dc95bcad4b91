"""Reading a table as groups of rows, where a query only counts and sums them.

A summary row has the fields that its group shares, the sums of others under their own names, and how many rows it
stands for. An ordinary row is the same thing with a weight of 1, so a plan can mix the two: wherever the indexes
cannot be relied on, it reads the rows.

A plan is cached without the query's constants. Each run supplies them as `params`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.expr import aggregates
from rlj_om.expr.compile import CodeBuilder, Params, tuple_of
from rlj_om.expr.nodes import Aggregate, Case, Term, columns_in
from rlj_om.plan.table_usage import TableUsage
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import kinds

SummaryRequest = dict[str, Any]  # see summarize in lua/read/summary.lua
Parse = Callable[[bytes], list[Any]]

ROW_COUNT = "rlj_rows"  # the attribute of a summary row that says how many rows it stands for


class Weights(NamedTuple):
    """Python source for how an aggregate takes in a joined row, one of whose items may stand for a group."""

    rows: str = "1"  # how many values the row gives
    times: str = "1"  # how often its value counts in a sum
    applies: str | None = None  # the condition on which the row is taken in at all, if there is one


def row_type(fields: list[tuple[str, Any]], usage: TableUsage) -> Any:
    """Define the class of a summary's rows. A column that is only counted reads as True, since it is never NULL."""
    present = {name: True for column in usage.counted for name in column.fields if name not in dict(fields)}
    return msgspec.defstruct("Group", fields, array_like=True, gc=False, namespace=present)


def attribute_type(column: Column) -> Any:
    """Return the type to which a summary row decodes a column that it is grouped by, or None if it cannot.

    The stored value must give just what the model would have. It does not if the kind spells equal values in several
    ways, if the index ignores case (`fold`), or if a serializer decides the stored form (`reshaped`). Nor has a summary
    row a place for a field of an embedded model, whose path has several steps.
    """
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

        `keys` are the values that a join looks up, if the summary is `keyed`.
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

        This is for rows that the indexes count but the query must not, such as those changed since its read began.
        A row whose group is not among them is passed over. A subclass returns None if its totals prove to be damaged.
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
        """Return Python source for how many values a term gives in the row at `place`, and how often it is added.

        A summed column holds its group's total, so it is added once, and stands for the values that are not NULL. Any
        other term has one value for the whole group, which counts once for each row. A CASE takes the weights of the
        branch that it picks. An ordinary row lacks these attributes, and so gets `getattr`'s default of 1.
        """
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
        """Return Python source that reads each wanted aggregate straight from the summary row at `place`.

        Return None unless the query's group `keys` are just the summary's, and the row holds every aggregate.
        """

        def result(item: Aggregate) -> str:
            """Return the source for COUNT(*) or for a stored sum, or "" if the aggregate has to be worked out."""
            if item.function is aggregates.COUNT and item.term is None:
                return f"{place}.{ROW_COUNT}"
            # A rollup holds a sum of floats as a Decimal, which is yet to be rounded.
            is_exact_sum = item.function is aggregates.SUM and item.kind is not kinds.FLOAT
            column = item.term if is_exact_sum and isinstance(item.term, Column) and item.term in self.sums else None
            return f"getattr({place}, {column.names[0]!r})" if column else ""

        found = list(map(result, wanted))
        return found if keys and set(keys) == self._groups and all(found) else None


def values_name(field: str) -> str:
    """Return the name of a summary row's attribute that counts the field's values which are not NULL."""
    return f"rlj_values_{field}"


class SampledSummary(Summary):
    """A summary for which the script sends one row of each group, with the group's size."""

    def _keep_fields(self, columns: Iterable[Column], usage: TableUsage) -> None:
        """Define the summary's rows to have these columns' fields, and then the group's size."""
        self._names = list({name for column in columns for name in column.fields})
        self._row = row_type([(name, Any) for name in (*self._names, ROW_COUNT)], usage)

    def rows(self, docs: bytes, counts: list[int], keys: Sequence[Any], parse: Parse) -> list[Any]:
        found = zip(parse(docs), counts, strict=True)
        return [self._row(*[getattr(row, name) for name in self._names], count) for row, count in found]
