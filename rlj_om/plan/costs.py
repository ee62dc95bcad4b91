"""Estimates how many rows a whole plan reads, from sizes that the server has measured for the constants at hand.

A plan's root is the step that reads its first table, and `access.serves` lists the conditions that its index answers. A
candidate is one of the plans among which a query chooses.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlj_om.backends.store import Store
from rlj_om.expr.nodes import Predicate
from rlj_om.plan import steps
from rlj_om.plan.plans import PhysicalPlan, VectorSearchPlan
from rlj_om.plan.steps import JoinStep, ReadStep, Step
from rlj_om.schema.tables.table import Source
from rlj_om.schema.values import kinds

_UNMEASURED_SHARE = 0.3  # of the rows, that pass a condition which no index has measured
SIFTED_KEY_COST = 0.25  # of testing a key or a row inside Redis, in rows brought to Python
CHOSEN_KEY_COST = 0.1  # of looking at a key inside Redis, to choose the least or the greatest
_MATCHES_OF_A_VALUE = 10  # where a join's key is neither table's primary key


class Sizes(NamedTuple):
    """What the server has measured."""

    tables: Mapping[Store, float]
    roots: Mapping[ReadStep, float]  # the rows that each candidate's first lookup names

    def is_measured(self, source: Source, conditions: Iterable[Predicate]) -> bool:
        """Tell whether a lookup for just these conditions has been measured."""
        return any(root.source is source and set(root.access.serves) == set(conditions) for root in self.roots)

    def share(self, source: Source, conditions: Iterable[Predicate]) -> float:
        """Return the share of a table's rows that meet the conditions, taking them to be independent."""
        left, share = set(conditions), 1.0
        for root, rows in sorted(self.roots.items(), key=lambda item: -len(item[0].access.serves)):
            served = set(root.access.serves)
            if root.source is source and served and served <= left:
                left -= served
                share *= min(1, max(rows, 0.5) / max(self.tables[root.store], 1))
        return share * _UNMEASURED_SHARE ** len(left)


def reading_steps(among: Sequence[Step]) -> Iterator[ReadStep]:
    """Yield the steps that read tables, nested ones too."""
    for step in among:
        if isinstance(step, ReadStep):
            yield step
        yield from reading_steps([*step.steps, *step.includes] if isinstance(step, steps.IncludeStep) else step.steps)


def _most_root_rows(plan: PhysicalPlan, rows_needed: int | None) -> int | None:
    """Return how many rows the root gives if it takes just those that are needed, however many its index has.

    A path that has `ranked_parts` picks rows by their ranks in an index. A table of `hashes` has no vector index.
    """
    if isinstance(plan, VectorSearchPlan) and not plan.root.source.table.hashes:
        return plan.search.k
    if plan.root.access.ranked_parts:
        return 1 if plan.groups_rows else rows_needed  # the end of an index, or a page
    return None


def looks_at_every_key(root: ReadStep) -> bool:
    """Tell whether the root's first rows are known only once a script has compared all its whole-number keys."""
    return root.access.chooses_keys and root.store.key_kind is kinds.INT


class Estimate:
    """The rows that each step of a plan is expected to bring from the server."""

    def __init__(
        self, plan: PhysicalPlan, sizes: Sizes, rows_needed: int | None, stops_early: bool, sifts: bool
    ) -> None:
        """`stops_early` says that the root is read only until there are `rows_needed` results.

        `sifts` says that the script may use the root's sieves, which test exists() before rows are fetched.
        """
        self._sieves = {sieve.step: sieve for sieve in plan.root.sieves if sifts}
        self._share_sifted_through = 1.0
        self._rows_sifted = 0.0
        self._rows_decoded = 0.0  # by a sieve, to test their fields. Each takes as long as to bring one to Python
        self._sizes, self._rows_needed = sizes, rows_needed
        root = plan.root
        self._handicap = root.access.handicap
        self.rows_read: dict[Step, float] = {root: sizes.roots[root]}
        self._keys_looked_at = sizes.roots[root] if stops_early and looks_at_every_key(root) else 0
        self._stoppable: list[Step] = [root] if stops_early else []  # the steps that a limit cuts short
        if most := _most_root_rows(plan, rows_needed):
            self.rows_read[root], self._stoppable = min(sizes.roots[root], most), []
        unserved = [condition for condition in root.conditions if condition not in root.access.serves]
        kept = sizes.roots[root] * sizes.share(root.source, unserved)
        if sizes.is_measured(root.source, root.conditions):
            kept = min(sizes.roots[root], sizes.tables[root.store] * sizes.share(root.source, root.conditions))
        self._cut_short(rows_needed, self._follow(plan.steps, min(kept, most or kept)))
        if self._sieves:
            self._leave_sifted_rows_in_redis(root)

    def _leave_sifted_rows_in_redis(self, root: ReadStep) -> None:
        """Count the rows that the sieves drop, and those that they look at, as tested by the script and not read."""
        self._rows_sifted = self.rows_read[root]
        self.rows_read[root] *= self._share_sifted_through
        for link in (link for sieve in self._sieves.values() for link in sieve.links):
            if link.tests and not link.is_tested_in_index:
                self._rows_decoded += self.rows_read.get(link.join, 0)
            else:
                self._rows_sifted += self.rows_read.get(link.join, 0)
            self.rows_read[link.join] = 0

    @property
    def cost(self) -> float:
        """The rows that the whole plan reads, and as many more as its work on keys inside Redis costs."""
        in_redis = SIFTED_KEY_COST * self._rows_sifted + CHOSEN_KEY_COST * self._keys_looked_at
        return sum(self.rows_read.values()) + self._rows_decoded + in_redis + self._handicap

    def _cut_short(self, needed: int | None, results: float) -> None:
        """Reduce the reading that can stop early to the share that gives the needed results."""
        if needed and results > needed:
            for step in self._stoppable:
                self.rows_read[step] *= (needed + 1) / (results + 1)
        self._stoppable = []

    def _follow(self, among: Sequence[Step], rows: float) -> float:
        """Estimate the steps for this many rows, and return how many rows come out."""
        for step in among:
            match step:
                case JoinStep():
                    rows = self._join(step, rows)
                case steps.FilterStep():
                    rows *= _UNMEASURED_SHARE
                case steps.SemiJoinStep() if rows:
                    share = min(1, self._follow(step.steps, rows) / rows)
                    if sieve := self._sieves.get(step):
                        share = max(1 - share, _UNMEASURED_SHARE) if sieve.negated else share
                        self._share_sifted_through *= share
                    # The filter that follows is taken to keep the unmeasured share, which this corrects.
                    rows *= share / _UNMEASURED_SHARE
                case steps.SortStep() if step.paged or step.only_first:
                    needed = 1 if step.only_first else self._rows_needed
                    self._cut_short(needed, rows)
                    rows = min(rows, needed or rows)
                case steps.IncludeStep():
                    self._follow(step.includes, self._follow(step.steps, rows))
                case _:
                    stoppable, self._stoppable = self._stoppable, []  # a nested sort is not the query's own
                    self._follow(step.steps, rows)
                    lookups = [s for s in reading_steps(step.steps) if isinstance(s, JoinStep) and s.method != "load"]
                    self._stoppable = stoppable and [*stoppable, *filter(self.rows_read.__contains__, lookups)]
        return rows

    def _matches_of_each(self, step: JoinStep) -> float:
        """Return how many of the table's rows a left row finds by the join's equalities alone.

        `step.parent` is the table whose primary keys the join looks up, and `step.paths` are the fields that it
        matches.
        """
        size = self._sizes.tables[step.store]
        if step.is_to_one:
            return min(size, 1)
        if step.parent:
            return size / max(self._sizes.tables.get(step.parent, 0), 1)
        return min(size, _MATCHES_OF_A_VALUE) if step.paths else size

    def _join(self, step: JoinStep, left: float) -> float:
        """Estimate a join for this many left rows, and return how many rows it gives.

        `found` is the rows that are fetched for each left row, and `kept` those that then pass the conditions. A `seek`
        reads a sorted index between bounds from each left row. With `seek.first` it stops after the first matches: of
        each left row, or `in_all`. A `summary` brings totals and no rows, and "load" reads the table once.
        """
        sizes, seek = self._sizes, step.seek
        size, found = sizes.tables[step.store], self._matches_of_each(step)
        kept = found * sizes.share(step.source, step.conditions) * (_UNMEASURED_SHARE if step.make_match_filter else 1)
        if seek:
            found *= sizes.share(step.source, set(seek.match.serves) & set(step.conditions))
            found *= _UNMEASURED_SHARE if any(link.op != "==" for link in seek.comparisons) else 1
        if seek and seek.first and not seek.first.in_all and (count := seek.first.most or self._rows_needed):
            found, kept = found * min(1, count / max(kept, 1e-9)), min(kept, count)
        if step.needs_only_one_match:
            found = min(found, 1)
        if step.summary:
            self.rows_read[step] = 0
        elif step.method == "load":
            self.rows_read[step] = size * sizes.share(step.source, step.access.serves) if left else 0
        else:
            self.rows_read[step] = min(left * found, size)
        is_merged = bool(seek and seek.first and seek.first.in_all)
        if is_merged or (self._stoppable and step.method != "load"):
            self._stoppable.append(step)
        return left * (max(kept, 1) if step.outer else kept)

    def note(self, step: Step) -> str:
        """Return what `explain()` adds to a step's line."""
        if not isinstance(step, ReadStep) or step not in self.rows_read:
            return ""
        if step.summary:
            return " [expects totals from Redis, and no rows]"
        rows = float(f"{self.rows_read[step]:.2g}")
        return f" [expects to bring {'1 row' if round(rows) == 1 else f'about {rows:,.0f} rows'} to Python]"
