"""The kinds of plan that the planner returns. Each kind is run in its own way by `read/answers.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlj_om.backends.store import Shard
from rlj_om.expr import nodes, wording
from rlj_om.plan.counting import IndexCounter
from rlj_om.plan.steps import GroupStep, JoinStep, ReadStep, SortStep, Step, lines
from rlj_om.schema.tables.table import Column

_LONGEST_PAUSE = 256  # in runs, before a shortcut that has missed is tried again


@dataclass(frozen=True, eq=False)
class PhysicalPlan:
    """One way to answer a query: the table to read first, and the steps that its rows go through."""

    root: ReadStep
    steps: list[Step]
    may_drop_rows: bool  # some of the root's rows may give no result

    @cached_property
    def groups_rows(self) -> bool:
        """Whether the results are groups, so that every row of the root must be read."""
        return any(isinstance(step, GroupStep) for step in self.steps)

    @cached_property
    def _keeps_only_first(self) -> bool:
        return any(isinstance(step, SortStep) and step.only_first for step in self.steps)

    def results_needed(self, for_page: int | None) -> int | None:
        """Return after how many joined rows an ordered read could stop, given what the offset and limit come to."""
        return 1 if self._keeps_only_first else for_page


@dataclass(frozen=True, eq=False)
class OrderedScanPlan(PhysicalPlan):
    """A plan that reads its root in the order of the first sort key, and so can stop early."""


@dataclass(frozen=True, eq=False)
class VectorSearchPlan(PhysicalPlan):
    """A plan whose steps start from the root's rows with the nearest vectors."""

    search: nodes.NearestClause
    filters: list[Step]  # a row must pass these to count as a neighbour


@dataclass(frozen=True)
class QueryPlan:
    """The base of everything that planning a query can give."""

    slots: dict[int, list[Shard]]  # the shards of all the query's tables, by cluster slot


@dataclass(frozen=True)
class RowByRowRival:
    """A form of a query that looks each row up in its subqueries' tables, in place of listing all their values."""

    spec: nodes.Spec
    candidates: list[PhysicalPlan]
    subquery_candidates: list[list[PhysicalPlan]]  # those of each subquery that it does not run
    stops_as_early: bool  # it only has NOT IN, for which the listed values would lead to no row sooner


@dataclass(frozen=True)
class SubqueriesFirstPlan(QueryPlan):
    """A plan to run the uncorrelated subqueries, and then to plan the query again with their results."""

    subqueries: Sequence[nodes.Subquery]
    rival: RowByRowRival | None = None  # each run takes it if it is the cheaper


@dataclass(slots=True)
class RunNotes:
    """What the runs of a plan keep for the next ones, about a shortcut that may miss."""

    scriptless_read: Any = None  # read/without_script.py's
    runs_to_skip: int = 0  # that do not try the shortcut
    last_pause: int = 0  # the runs that were skipped after the last miss, or 0 if one has succeeded since

    def note_miss(self) -> None:
        """Skip the next runs, and twice as many after each further miss, so that misses cost little."""
        self.runs_to_skip = self.last_pause = min(max(2 * self.last_pause, 2), _LONGEST_PAUSE)

    def take_turn(self) -> bool:
        """Count a run, and tell whether it is to try the shortcut."""
        if self.runs_to_skip <= 0:
            return True
        self.runs_to_skip -= 1
        return False


@dataclass(frozen=True)
class FieldSkip:
    """A way to list the values of an index's field that a query leaves free, so that the next field can serve it."""

    column: Column
    listing: ReadStep  # its summary gives a row for each value
    values_of: Callable[[list[Any]], frozenset[Any]]  # of those rows, as they compare
    least_rows: int  # that the query must otherwise read, for it to be worth its round trips
    notes: RunNotes = field(default_factory=RunNotes, init=False, compare=False)  # it misses if the values are many


@dataclass(frozen=True)
class PagedPlan(QueryPlan):
    """The general plan, which reads any number of pages under a snapshot.

    Each subclass adds a shortcut. Where the shortcut cannot answer, it is run like any other paged plan.
    """

    candidates: list[PhysicalPlan]  # each run takes the one that is cheapest for its constants
    skip: FieldSkip | None = field(default=None, kw_only=True)  # to be tried if they all prove costly


@dataclass(frozen=True)
class RewritablePlan(PagedPlan):
    """A plan that gives way to another form of its query, unless one of its candidates proves cheap."""


@dataclass(frozen=True)
class ListingFallbackPlan(RewritablePlan):
    """A plan for an OR across tables, an exists() or an exclusion. The other form first lists the values they allow."""

    spec: nodes.Spec
    subqueries: Sequence[nodes.Subquery]  # of that form, which are run first
    lookup_candidates: list[list[PhysicalPlan]]  # of each subquery that reads rows, and each branch that needs none


@dataclass(frozen=True)
class GroupsFallbackPlan(ListingFallbackPlan):
    """A plan for the rows that a subquery picks in each group. The other form costs a few rows for each group."""

    groups: ReadStep  # its summary gives a page of them


@dataclass(frozen=True)
class SegmentsFallbackPlan(RewritablePlan):
    """A plan for a page that is sorted by a left-joined column. The other form asks for its NULLs separately."""

    segments: Sequence[nodes.Spec]  # queries whose results follow each other


@dataclass(frozen=True)
class IndexCountPlan(PagedPlan):
    """A count that an index gives without reading rows, if the index is known to be exact."""

    counter: IndexCounter


@dataclass(frozen=True)
class SinglePagePlan(PagedPlan):
    """A plan that expects one script to return all its rows, which need only be sorted and projected."""

    # The plan to run instead for a while after the lookup has named too many rows. None if it is always small.
    fallback: PagedPlan | None = None
    notes: RunNotes = field(default_factory=RunNotes, init=False, compare=False)

    def plan_to_try(self) -> PagedPlan:
        """Return this plan, or its fallback if its rows have lately been too many."""
        if not self.fallback or self.notes.take_turn():
            return self
        return self.fallback.plan_to_try() if isinstance(self.fallback, SinglePagePlan) else self.fallback


@dataclass(frozen=True)
class EqualityPlan(SinglePagePlan):
    """A single-page plan whose rows one Redis command can name: its access path's `equality_command`."""


@dataclass(frozen=True, kw_only=True)
class ParentAndChildrenPlan(SinglePagePlan):
    """A single-page plan for one row by its key and the rows that refer to it, which are looked up together."""

    join: JoinStep
    key_parameter: int  # the number of the parameter that holds the parent's key


def explain(plan: PagedPlan, chosen: PhysicalPlan, note: Callable[[Step], str] = lambda _: "") -> list[str]:
    """Return the lines of `explain()` for the chosen candidate. `note` gives text to add to a step's line."""
    text = list(lines([chosen.root], note))
    if isinstance(chosen, VectorSearchPlan):
        text += [*lines(chosen.filters, note), wording.nearest(chosen.search)]
    text += lines(chosen.steps, note)
    if len(plan.candidates) > 1:
        text.append(f"(Of {len(plan.candidates)} ways to start, this is expected to read the fewest rows.)")
    return text
