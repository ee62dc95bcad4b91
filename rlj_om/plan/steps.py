"""The steps of a physical plan. Rows flow through them as tuples, which grow by one item at most steps.

A `Store` is a table as Redis holds it, with its indexes, and a `Shard` is one partition of that. A summary is counts
and sums by group that the indexes give, in place of the rows.

A join's left rows are the rows that reach it. `params` are the values of the query's constants in one run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.expr import nodes
from rlj_om.expr.compile import Bind, Params
from rlj_om.plan.access import AccessPath
from rlj_om.plan.bands import BandProbe
from rlj_om.plan.restrictions import Restriction
from rlj_om.plan.seeks import Seek
from rlj_om.plan.summaries.base import Summary
from rlj_om.schema.records.record import Path
from rlj_om.schema.tables.table import Source

Sorter = list[tuple[Bind, bool]]  # stable sorts to apply in turn: key, and whether descending


@dataclass(eq=False, kw_only=True)
class Step:
    """One stage of a plan. A field of type `Bind` is compiled code, which takes the parameters and gives a function."""

    description: str = ""  # its line in explain(), if it has one
    steps: list[Step] = field(default_factory=list)  # those that it runs from its rows


@dataclass(eq=False, kw_only=True)
class ReadStep(Step):
    """A step that reads a table."""

    source: Source
    conditions: Sequence[nodes.Predicate]  # those on this table alone
    store: Store
    parse: Callable[[bytes], list[Any]]
    key: Callable[[Any], Any]  # a row's primary key
    make_filter: Bind | None  # the rows of a page that meet the conditions
    access: AccessPath
    partitions: Callable[[Params], list[Shard]] | None
    summary: Summary | None = None  # groups of its rows will do for the query, where the indexes can give them
    prefetches: list[Prefetch] = field(default_factory=list)  # joins that the server can run from these rows
    sieves: list[Sieve] = field(default_factory=list)  # conditions that the server can test on these rows' keys
    screening_tests: Sequence[Restriction] = ()  # the server may drop the rows that meet none of these
    # For a plan's root: what the last run expected the whole plan to cost for each of these rows. It is only a hint.
    cost_per_row: float = 1

    def shards(self, params: Params) -> list[Shard]:
        """Return the shards that can hold the rows that the step wants."""
        return self.partitions(params) if self.partitions else self.store.shards

    def filter_rows(self, params: Params, rows: list[Any]) -> list[Any]:
        """Return the rows that meet the conditions on this table alone."""
        return self.make_filter(params)(rows) if self.make_filter else rows

    @cached_property
    def prefetches_eagerly(self) -> bool:
        """Whether a page's matches are fetched with it, however many rows it has."""
        return any(prefetch.eager for prefetch in self.prefetches)


@dataclass(eq=False, kw_only=True)
class JoinStep(ReadStep):
    """Adds to each left row each of its matches in a table."""

    outer: bool
    # "equal" and "band" look rows up by the left rows' keys, and "seek" by other values of theirs.
    # "load" reads through `access`, once.
    method: Literal["equal", "band", "seek", "load"]
    paths: tuple[Path, ...]
    left_keys: Bind
    right_keys: Bind
    has_tuple_keys: bool  # keys are tuples, looked up by their first item
    band: type[BandProbe] | None  # how rows are matched where there is no equality
    make_match_filter: Bind | None  # the candidates for a left row that meet the remaining conditions
    converts_left_keys: bool  # the left keys are numbers of another kind
    seek: Seek | None = None  # it finds them in a sorted index, with bounds from each left row
    # For the first of several steps in an exists(): a seek that takes a few matches at a time, until one gets through.
    probe: Seek | None = None
    sort_values: Bind | None = None  # from its table's rows to their values in the order of that index
    loaded_order: Sorter | None = None  # of the rows that it loads, if only those that can be on the page are wanted
    is_to_one: bool = False  # a left row has at most one match
    parent: Store | None = None  # the table whose primary keys it looks up
    needs_only_one_match: bool = False  # it only matters whether there is a match
    looked_up_term: nodes.Term | None = None  # what it looks up, if that is one value of the same kind
    prefers_full_read: bool = False  # it would look up every parent's children, and reading them all at once is faster

    def routes(self, params: Params, values: Collection[Any]) -> Mapping[Shard, Collection[Any]]:
        """Group join keys by the shard in which to look each one up."""
        return self.store.routes(self.paths[0], values, self.shards(params))

    def shard_beside(self, left_shard: Shard) -> Shard:
        """Return the shard with the matches of a shard's left rows, for a join that their script can run."""
        shards = self.store.shards
        return shards[left_shard.number if len(shards) > 1 else 0]


class Prefetch(NamedTuple):
    """A join whose first lookup is made by the script that reads its left rows."""

    join: JoinStep
    field: str
    part: Part
    eager: bool  # no filter lies between, so all that it fetches will be wanted


@dataclass(eq=False, kw_only=True)
class FilterStep(Step):
    """Keeps the rows that meet some conditions."""

    make_filter: Bind


@dataclass(eq=False, kw_only=True)
class NarrowStep(Step):
    """Keeps just one item of the rows, each value once."""

    position: int
    key: Callable[[Any], Any]


@dataclass(eq=False, kw_only=True)
class SemiJoinStep(Step):
    """Adds to each row whether the steps give any from it. They get it with its number added."""

    subquery: nodes.Exists


class SieveLink(NamedTuple):
    """A table inside an exists(), as the script looks it up."""

    join: JoinStep
    part: Part  # the script puts the keys in
    by: str  # the field of the table before, whose values those keys are
    tests: Sequence[Restriction]  # all the conditions on its rows
    needs_any_row: bool  # one row for each key settles the exists()
    is_tested_in_index: bool  # its join's seek has just the rows that pass, so the script need decode none


class Sieve(NamedTuple):
    """An exists() that a row must pass, or with `negated` fail, and that the script can test on its primary key."""

    step: SemiJoinStep
    links: Sequence[SieveLink]
    negated: bool


@dataclass(eq=False, kw_only=True)
class NestedLeftJoinStep(Step):
    """A left join whose conditions need steps of their own."""

    padding: int


@dataclass(eq=False, kw_only=True)
class SubqueryStep(Step):
    """Adds to each row the result of a correlated subquery, whose steps give pairs: a row's number, and a value."""

    key: Bind  # what the subquery reads of a row
    window: slice
    result: Callable[[list[Any]], Any]


@dataclass(eq=False, kw_only=True)
class FixpointStep(Step):
    """Replaces the last item of each row, a list of values, with those to which a table's links lead from them.

    Its steps take rows of one value, and give the links from it, as pairs. The result has each value by its comparable
    form.
    """

    reachable: nodes.Reachable


@dataclass(eq=False, kw_only=True)
class UnnestStep(Step):
    """Gives each row once for each value that a FixpointStep has reached from it, with that value added."""

    position: int


@dataclass(eq=False, kw_only=True)
class CutoffStep(Step):
    """Passes rows on to a grouping, and notes at which of its keys a page of groups ends, so that reading can stop."""

    order: Sorter
    leading_sort_key: Bind  # the first sort keys, which are among the grouping's, and in whose order the rows come


@dataclass(eq=False, kw_only=True)
class GroupStep(Step):
    """Holds its rows until there are no more. A group becomes its first row followed by its aggregates."""

    add: Bind  # (rows, groups)
    finish: Bind  # (groups, the rows that the steps started from) to rows
    from_whole_groups: Bind | None = None  # the same from the rows of the root's summary, if each is a whole group


@dataclass(eq=False, kw_only=True)
class DistinctStep(Step):
    """Keeps one row for each value of `key`."""

    key: Bind


@dataclass(eq=False, kw_only=True)
class SortStep(Step):
    """Holds its rows until there are no more. If `paged`, only those that the run's offset and limit can want."""

    order: Sorter
    paged: bool
    leading_sort_key: Bind | None  # where rows come in the order of the first keys, so that reading can stop
    only_first: bool = False  # it keeps one row, whatever the offset and the limit
    skips_offset: bool = True  # if not, the rows before the page go on too, and a later sort skips them


@dataclass(eq=False, kw_only=True)
class IncludeStep(Step):
    """Loads a relation into the rows' models."""

    name: str
    many: bool
    owner: int  # its position in the rows
    target: int  # the position of a related model in the rows of its steps
    order: Sorter
    limit: int | None
    includes: list[IncludeStep]


@dataclass(eq=False, kw_only=True)
class ProjectStep(Step):
    """Turns rows into the query's results."""

    results: Bind


def lines(steps: Sequence[Step], note: Callable[[Step], str] = lambda _: "") -> Iterator[str]:
    """Yield each step's line in `explain()`, with the steps nested in it indented below."""
    for step in steps:
        if step.description:
            yield step.description + note(step)
        nested = [*step.steps, *step.includes] if isinstance(step, IncludeStep) else step.steps
        for line in lines(nested, note):
            yield f"  {line}"
