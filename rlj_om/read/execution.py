"""The state that the operators share during one run of a plan.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A lookup is a list of
parts, each a dict that tells the read script one way to find rows. A step's compiled fields take the query's parameters
and give a function, as in `step.make_filter(params)(rows)`. If a snapshot `is_in_transaction`, the commit must
repeat each lookup.

A plan's root reads its first table. A sink takes batches of rows. The snapshot keeps the run to one instant: rows that
have changed since are left out of pages, and their old versions are read in their place.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from rlj_om.backends.pages import parse_page
from rlj_om.expr.compile import Params
from rlj_om.plan.bands import RowsByKey
from rlj_om.plan.steps import JoinStep, ReadStep, Step
from rlj_om.read.allowance import TRIAL_ROWS, Allowance
from rlj_om.read.local_index import LocalIndex
from rlj_om.read.lookup import LookupReader, RowConsumer, ShardLookup
from rlj_om.read.seen import SeenKeys
from rlj_om.schema.records.document import join_page
from rlj_om.wire.effects import Op

Row = tuple[Any, ...]
Sink = Callable[[list[Row]], Op[None]]
NO_CUTOFF: Any = object()


def collector(into: list[Any]) -> Sink:
    """Return a sink that adds each batch to the list."""

    def collect(rows: list[Any]) -> Op[None]:
        into.extend(rows)
        yield from ()

    return collect


def group_by_key(rows: list[Any], keys: Iterable[Any], groups: RowsByKey) -> RowsByKey:
    """Add each row to `groups` under its key, leaving out NULL keys, and return `groups`."""
    get = groups.get
    for key, row in zip(keys, rows, strict=True):
        group = get(key)
        if group is None:
            groups[key] = [row]
        else:
            group.append(row)
    groups.pop(None, None)  # NULL matches nothing
    return groups


class TooManyRows(Exception):
    """A step would hold more rows than the caller has allowed, who can answer otherwise."""


class Execution(ABC):
    """One run of a plan: its parameters, its snapshot, and what each step holds between batches."""

    def __init__(self, lookups: LookupReader, params: Params, offset: int = 0, limit: int | None = None) -> None:
        self.lookups = lookups
        self.snapshot = lookups.snapshot
        self.params = lookups.params = params
        self.offset = offset
        self.rows_needed = None if limit is None else offset + limit
        self.cutoff = NO_CUTOFF  # the first sort keys of the last row that is needed, so far
        self.from_summary = False  # its first rows are groups of the root's
        self.may_sweep = False  # it can start again once expired rows are cleared away
        self.steps_without_summary: set[ReadStep] = set()  # the steps whose indexes have turned out not to be exact
        self.keeps_results = False  # every row that it joins will be in memory at the end anyway
        self.local_indexes: dict[JoinStep, LocalIndex] = {}
        self.most_groups: int | None = None  # a summary by an index's values gives up if it has more
        self.listed_values: frozenset[Any] | None = None  # of a field that the query leaves free, if they are few
        self.most_held: int | None = None
        self.state_by_step: dict[Step, Any] = {}  # what each step keeps from one batch to the next
        self.found_by_probes: dict[Step, set[int]] = {}  # the numbers of the rows whose exists() is known to hold
        self.seen: dict[Any, SeenKeys] = {}
        self._old_versions: dict[ReadStep, tuple[int, list[Any], RowsByKey]] = {}

    @abstractmethod
    def push(self, steps: Sequence[Step], rows: list[Row], sink: Sink) -> Op[None]:
        """Run a batch through the steps. The sink gets what comes out, in any number of batches."""

    @abstractmethod
    def finish(self, steps: Sequence[Step], started_from: list[Row], sink: Sink) -> Op[None]:
        """Send on the rows that the steps held back, now that no more will come."""

    def begin(self, root: ReadStep, steps: Sequence[Step], found: list[Any], sink: Sink) -> Op[None]:
        """Push the first table's rows through the steps, each as a tuple of one item."""
        return self.push(steps, list(zip(found)), sink)

    def start_again(self) -> Op[None]:
        """Drop all that the running plan has read and holds, so that another can run as of the same instant."""
        abandoned = self.lookups
        yield from abandoned.abandon()
        self.lookups = LookupReader(abandoned.catalog, self.snapshot, abandoned.in_memory)
        self.lookups.params, self.lookups.allowance = self.params, Allowance()
        for seen_keys in self.seen.values():
            seen_keys.close()
        self.cutoff, self.state_by_step, self.seen, self.local_indexes = NO_CUTOFF, {}, {}, {}

    def skip(self, rows: int) -> None:
        """Reduce the offset by the number of rows that an index has passed over."""
        self.offset -= rows
        self.rows_needed = self.rows_needed and self.rows_needed - rows

    def is_past_cutoff(self, lookup: ShardLookup) -> bool:
        """Tell whether all that is left of an ordered lookup sorts after the last row that is needed.

        If not, the lookup may be narrowed to leave out some rows that do. A transaction could not repeat that lookup,
        so there it is done only once the pages have grown long.
        """
        ordered = lookup.ordered
        if self.cutoff is NO_CUTOFF or not (ordered and ordered.is_past):
            return False
        if ordered.is_past(self.cutoff, lookup.parts):
            return True
        # A part with a "tie" reads rows that are equal in the index's sort keys. `most` is the size of the next page.
        is_among_ties = any("tie" in part for part in lookup.parts)
        if ordered.narrowed and (is_among_ties or not self.snapshot.is_in_transaction or lookup.most > 2 * TRIAL_ROWS):
            rest = ordered.narrowed(self.cutoff, lookup.parts)
            if rest is not lookup.parts:
                lookup.parts = rest
                if not is_among_ties:  # the ties come in the query's order, so the page need not be a longer one
                    lookup.most = min(lookup.most, max(lookup.most // 4, (self.rows_needed or 0) + 1))
                self.snapshot.note_unrepeatable_lookup()
        return False

    def check_rows_held(self, rows: int) -> None:
        """Raise TooManyRows if a step holds more rows than the caller allows."""
        if self.most_held and rows > self.most_held:
            raise TooManyRows

    def seen_keys(self, owner: Any) -> SeenKeys:
        """Return the set of keys that this step has met so far in the run."""
        if owner not in self.seen:
            self.seen[owner] = self.lookups.seen_keys()
        return self.seen[owner]

    def tasks(self, fetch: ReadStep, parts: list[Any]) -> list[ShardLookup]:
        """Return a lookup of these parts for each shard that the step reads."""
        return [self.lookups.task(fetch, shard, list(parts)) for shard in fetch.shards(self.params)]

    def read(self, fetch: ReadStep, parts: list[Any], take: RowConsumer, seen_keys: SeenKeys | None = None) -> Op[None]:
        """Hands `take` all the rows of a lookup."""
        return self.lookups.read(fetch, self.tasks(fetch, parts), lambda: self.old_versions(fetch), take, seen_keys)

    def old_versions(self, fetch: ReadStep, keys: Collection[Any] | None = None) -> list[Any]:
        """Return the old versions of changed rows, and a transaction's own rows: all, or those with these join keys."""
        texts = self.snapshot.old_versions.get(fetch.store, [])
        count, rows, groups = self._old_versions.get(fetch) or (0, [], {})
        if count < len(texts):
            new = parse_page(fetch.store, join_page(texts[count:]), fetch.parse)
            rows += new
            if isinstance(fetch, JoinStep) and fetch.method == "equal":
                group_by_key(new, fetch.right_keys(self.params)(new), groups)
            self._old_versions[fetch] = (len(texts), rows, groups)
        old = rows if keys is None else [row for key in keys for row in groups.get(key, ())]
        return old + self.snapshot.own_rows(fetch, self.params, keys)
