"""Lays out the steps that read tables: the first, and each join, with the access path that it takes.

A `Scan` is a table with the conditions on that table alone. An access path is a way to find a table's rows. Its rank
says how few it should name: from the best, ONE, FEW, EQUAL, RANGE, ORDERED and ALL. A summary is counts and sums by
group that the indexes give, in place of the rows. A seek finds a left row's matches in a sorted index, between bounds
made from that row's values. A `reshaped` column's stored form may not be its value, so no index serves it.

A band is a join on an interval or a distance. A join's `method` is "equal", "band" or "seek" if it looks rows up in
that way, and "load" if it reads its table once. A wish (`WantedMatches`) says that only the first `most` matches in the
order of its `keys` are used: of each left row, or `in_all`.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rlj_om.backends.store import Store
from rlj_om.expr import wording
from rlj_om.expr.compile import CodeBuilder, tuple_of
from rlj_om.expr.nodes import Predicate, Term, has_subquery, kind_of, sources_in
from rlj_om.plan import access, bands, output, seeks, table_usage
from rlj_om.plan.access import AccessPath
from rlj_om.plan.logical import JoinGraph, Scan
from rlj_om.plan.matching import index_matches, is_unique
from rlj_om.plan.seeks import Seek, WantedMatches, join_comparisons
from rlj_om.plan.steps import JoinStep, Prefetch, ReadStep, Sorter, Step
from rlj_om.plan.summaries.choice import best_summary
from rlj_om.plan.summaries.counts import SeekCountSummary
from rlj_om.plan.table_usage import TableUsage
from rlj_om.schema.records.record import Index
from rlj_om.schema.tables.table import Column, Source, Table
from rlj_om.schema.values import kinds

Parsers = Callable[[Source], Callable[[bytes], list[Any]]]


def lookup_rank(store: Store, term: Term) -> int:
    """Return the rank of looking a table up by this term. A lower rank means fewer rows for each value."""
    if not isinstance(term, Column) or term.reshaped:
        return access.ALL
    if store.is_key(term.path):
        return access.ONE
    if not (store.equal_index(term.path) or any(index_matches(store, term.source, (), term))):
        return access.ALL
    return access.FEW if is_unique(store, term.path) else access.EQUAL


def is_lookup_key(column: Column) -> bool:
    """Tell whether a script can look rows up by this column: a top-level integer or text, stored as it is compared."""
    return (
        len(column.names) == 1 and column.kind in (kinds.INT, kinds.TEXT) and not (column.path.fold or column.reshaped)
    )


def is_within_reach(join: JoinStep, leader: ReadStep, key: Column) -> bool:
    """Tell whether a join's matches are in the cluster slot of their left rows, which `leader` reads.

    They are then in the table's only shard, or else in the partition with the same number. `key` is the left rows' side
    of the equality.
    """
    ours, theirs = join.store, leader.store
    if len(ours.shards) == 1:
        return {shard.slot for shard in theirs.shards} == {ours.shards[0].slot}
    is_by_same_value = ours.is_partitioned_by(join.paths[0]) and theirs.is_partitioned_by(key.path)
    return is_by_same_value and len(ours.shards) == len(theirs.shards)


def _describe_access(fetch: ReadStep) -> str:
    """Return the words in `explain()` for a step's backend, partitions and access path."""
    if fetch.store.is_in_memory:
        return f"(cached in this process) through {fetch.access.description}"
    count = len(fetch.store.shards)
    where = "the partitions that the filter names" if fetch.partitions else f"all {count} partitions"
    return f"({fetch.store.record.backend}{f', {where}' if count > 1 else ''}) through {fetch.access.description}"


def _describe_with_summary(fetch: ReadStep, description: str) -> str:
    """Return the description of how a step reads, preceded by that of its summary if it has one."""
    return (
        f"from {fetch.summary.description}, or where that is not exact {description}" if fetch.summary else description
    )


def _describe_join_method(step: JoinStep, index: Index | None, is_prefetched: bool) -> str:
    """Return the words in `explain()` for how a join finds its matches."""
    if step.method == "load":
        method = f"reading it once {_describe_access(step)}, and matching in the client"
    elif step.seek and step.seek.first:
        manner = "taking the first rows of each"
        if step.seek.first.in_all:
            manner = "merging the rows of each in order, until there are enough"
        method = f"through {access.describe_index(step.store, index)}, {manner}"
    else:
        where = "inside Redis" if is_prefetched else "in this process" if step.store.is_in_memory else "in batches"
        method = f"through {access.describe_index(step.store, index)}, {where}"
    return _describe_with_summary(step, method)


def _order_of_loaded_rows(source: Source, wishes: Sequence[WantedMatches]) -> Sorter | None:
    """Return the order in which only a table's first rows for each key can reach the page, if there is one."""
    for wish in wishes:
        is_for_page = wish.most is None and not wish.in_all
        if is_for_page and all(sources_in(key) == {source} and not has_subquery(key) for key in wish.keys):
            return output.compile_sort(CodeBuilder({source: "r"}), wish.keys)
    return None


class TableStepBuilder:
    """Lays out the steps that read tables, and tracks what each position of their rows holds."""

    def __init__(self, stores: Mapping[Table, Store], parsers: Parsers) -> None:
        self.stores = stores
        self.parsers = parsers
        self.steps: list[Step] = []
        self.width = 0
        self.positions: dict[Any, int] = {}
        self.outer: set[Source] = set()
        self.fetches: dict[Source, ReadStep] = {}
        self.filtered = False  # rows may have been dropped since they were fetched
        self.root_rank = access.ALL
        self.reads_whole_root = True
        self.usages: dict[Source, TableUsage] = {}  # the tables that could be read as groups of rows
        self.summarized: ReadStep | None = None  # the one that is
        self.graph: JoinGraph | None = None  # whose usages those are
        self.merged_by: Sequence[Column] = ()  # the columns in whose order a join gives its rows, if one does

    def allow_summaries(self, graph: JoinGraph, only_exists: bool = False) -> None:
        """Let one of the graph's tables be read as groups of rows, where the query does not tell its rows apart."""
        self.usages, self.graph = table_usage.usages(graph, only_exists), None if only_exists else graph

    def branch(self) -> Self:
        """Return a builder for nested steps, which get this one's rows with each row's number added."""
        other = copy.copy(self)
        other.steps, other.outer, other.width = [], set(self.outer), self.width + 1
        other.usages, other.summarized, other.graph = {}, None, None
        other.positions, other.fetches = dict(self.positions), dict(self.fetches)
        return other

    def code(self, extra: Mapping[Any, str] | None = None) -> CodeBuilder:
        """Return a code builder that finds each placed item at its position in the row `r`."""
        return CodeBuilder({**{item: f"r[{n}]" for item, n in self.positions.items()}, **(extra or {})}, self.outer)

    def place(self, item: Any, fetch: ReadStep | None = None) -> None:
        """Give a table, subquery or aggregate the next position in the rows."""
        self.positions[item] = self.width
        self.width += 1
        if fetch:
            self.fetches[item] = fetch

    def _read_step_fields(self, scan: Scan, lookup: AccessPath | None = None) -> dict[str, Any]:
        """Return the fields that every step that reads a table has. By default it takes the best path."""
        source, conditions = scan.source, scan.conditions
        store, code = self.stores[source.table], CodeBuilder({source: "x"})
        keep = code.function("xs", f"return [x for x in xs if {code.all_of(conditions)}]") if conditions else None
        return {
            "source": source,
            "conditions": conditions,
            "store": store,
            "parse": self.parsers(source),
            "key": source.table.key.of,
            "make_filter": keep,
            "access": lookup or next(iter(access.access_paths(store, conditions)), access.full_scan(store)),
            "partitions": access.partition_selector(store, conditions),
        }

    def start(self, scan: Scan, lookup: AccessPath) -> ReadStep:
        """Return the step that reads the first table through this path, and place that table."""
        root = ReadStep(**self._read_step_fields(scan, lookup))
        self.root_rank = lookup.rank
        if lookup.rank > access.FEW and not lookup.ranked_parts:
            self._summarize(root, scan, key=None, whole=True)
        method = _describe_with_summary(root, _describe_access(root))
        root.description = f"Read {scan.source.name} {method}{wording.keeping(scan.conditions)}"
        self.place(scan.source, root)
        self.filtered = any(condition not in lookup.serves for condition in scan.conditions)
        self.reads_whole_root = lookup.reads_every_row
        return root

    def _summarize(self, fetch: ReadStep, scan: Scan, key: Column | None, whole: bool) -> None:
        """Have the step read groups of rows from the indexes, if it can and no other step does.

        `key` is the column by which a join looks the table up. With `whole`, reading every group will do.
        """
        if not self.summarized and (usage := self.usages.get(scan.source)):
            fetch.summary = best_summary(fetch.store, scan, usage, key, whole)
            self.summarized = fetch if fetch.summary else None

    def _is_better_sought(self, step: JoinStep, seek: Seek, column: Term | None, on: Sequence[Predicate]) -> bool:
        """Decide whether a seek beats the join's plain way, which looks up `column`, a band, or nothing."""
        if step.method != "equal":
            return bool(seek.first) or any(link.op == "==" for link in seek.comparisons)
        assert isinstance(column, Column)
        store = step.store
        if store.is_key(column.path):
            return False
        if not store.equal_index(column.path):
            return True
        if is_unique(store, column.path) or all(link.own is not column for link in seek.comparisons):
            return False
        has_other_conditions = len(on) > 1 or bool(step.conditions)
        return len(seek.match.serves) > 1 or bool(seek.first and (seek.first.keys or has_other_conditions))

    def _use_seek(self, step: JoinStep, seek: Seek) -> None:
        """Have the join find its matches by the seek."""
        code = CodeBuilder({step.source: "x"})
        step.seek, step.method = seek, "equal" if step.method == "equal" else "seek"
        step.sort_values = code.function("xs", f"return [{tuple_of(map(code.plain, seek.sorted_by))} for x in xs]")
        if seek.first and seek.first.in_all:
            assert seek.order
            self.merged_by = [*seek.sorted_by, *seek.match.tie_breakers(seek.order)]

    def _counts_by_seek(self, step: JoinStep, seek: Seek, on: Sequence[Predicate]) -> bool:
        """Have the join count each left row's matches in the seek's index, if that will do. Return whether it does."""
        usage = table_usage.usages(self.graph, served=on).get(step.source) if self.graph and on else None
        summary = SeekCountSummary(seek, usage) if usage and not self.summarized else None
        if summary and summary.usable:
            step.summary, self.summarized = summary, step
        return self.summarized is step

    def join(self, scan: Scan, on: Sequence[Predicate], outer: bool, wishes: Sequence[WantedMatches] = ()) -> None:
        """Add the step that joins a table: by looking up an equality or a band, by a seek, or by reading it once.

        Each of the `wishes` names a few matches that would do in place of all, the most useful first.
        `ours` and `theirs` are the terms that are matched, of this table and of the rows so far. In the compiled code
        `r` is a left row and `x` a row of this table.
        """
        source, store = scan.source, self.stores[scan.source.table]
        compared = join_comparisons(source, on)
        equalities = sorted(
            (link for link in compared if link.op == "=="), key=lambda link: lookup_rank(store, link.own)
        )
        rest = [condition for condition in on if all(condition is not link.condition for link in equalities)]
        ours, theirs = [link.own for link in equalities], [link.other for link in equalities]

        how: Any = "load"
        index = None
        seek = seeks.best_seek(store, scan, on, wishes, self.code())
        band = None if equalities or (seek and seek.first) else bands.find_band(store, source, rest, compared)
        if band:
            ours, theirs, index = band.joined_columns, band.left_terms, band.index
            how = "band" if index else how
        elif equalities and isinstance(ours[0], Column) and lookup_rank(store, ours[0]) < access.ALL:
            how = "equal"

        left, right, both = self.code(), CodeBuilder({source: "x"}), self.code({source: "x"})
        step = JoinStep(
            **self._read_step_fields(scan),
            outer=outer,
            method=how,
            paths=tuple(term.path for term in ours if isinstance(term, Column)),
            left_keys=left.function("rs", f"return [{left.key(theirs)} for r in rs]"),
            right_keys=right.function("xs", f"return [{right.key(ours)} for x in xs]"),
            has_tuple_keys=len(theirs) > 1,
            band=band.probe if band else None,
            make_match_filter=both.function("r, xs", f"return [x for x in xs if {both.all_of(rest)}]")
            if rest
            else None,
            converts_left_keys=bool(ours) and kind_of(ours[0]) is not kind_of(theirs[0]),
        )
        if len(equalities) == 1 and how == "equal" and not step.converts_left_keys:
            step.looked_up_term = theirs[0]
        column = ours[0] if equalities and isinstance(ours[0], Column) else None
        if column:
            step.is_to_one = is_unique(store, *step.paths)
            if isinstance(theirs[0], Column) and theirs[0] is theirs[0].source.key:
                step.parent = self.stores[theirs[0].source.table]
        key = column if len(equalities) == 1 and not step.converts_left_keys else None
        if column and how == "equal" and not store.is_key(column.path):
            index = store.equal_index(column.path)
        is_sought = bool(seek and not band and self._is_better_sought(step, seek, column, on))
        if seek and not is_sought and not band and step.method == "equal" and not step.is_to_one:
            by_keys = seeks.choosing_keys(seek, wishes)
            seek, is_sought = by_keys or seek, bool(by_keys)
        if seek and not band and len(on) > bool(key) and self._counts_by_seek(step, seek, on):
            is_sought = True
        self._summarize_join(step, scan, key, seek if is_sought else None)
        if seek and is_sought:
            self._use_seek(step, seek)
            index = seek.match.index.index
        elif how == "load" and not rest:
            step.loaded_order = _order_of_loaded_rows(source, wishes)
        step.prefers_full_read = bool(key and how == "equal" and self._wants_every_child(step, key, theirs[0]))
        is_plain_lookup = how == "equal" and not (step.seek or step.summary)
        is_prefetched = is_plain_lookup and self._prefetch(step, theirs[0])
        heading = f"{'Left join' if outer else 'Join'} {source.name} on {wording.conditions(on) or 'nothing'}"
        method = _describe_join_method(step, index, is_prefetched)
        step.description = f"{heading}, {method}{wording.keeping(scan.conditions)}"
        self.steps.append(step)
        self.place(source, step)
        self.filtered |= bool(scan.conditions or rest)

    def _wants_every_child(self, step: JoinStep, key: Column, parent_key: Term) -> bool:
        """Return whether the join would look up every parent's children, where reading them all at once is faster."""
        reads_every_parent = self.reads_whole_root and not self.filtered and len(self.positions) == 1
        if not (reads_every_parent and step.store.prefers_scan_to_child_lookups) or step.seek or step.summary:
            return False
        references = [link for link in step.source.table.references if link.column.names == key.names]
        return isinstance(parent_key, Column) and any(parent_key.names == r.parent.source.key.names for r in references)

    def _summarize_join(self, step: JoinStep, scan: Scan, key: Column | None, seek: Seek | None) -> None:
        """Have a join read a summary, unless fetching one match for each row is cheaper.

        A usage has `any_row` if the number of rows does not matter, and `one_row` if one match settles an exists().
        `seek` is the one that the join uses, if any.
        """
        usage = self.usages.get(scan.source)
        if usage and usage.extremes and seek and seek.first:  # that stops at the one row which is needed
            return
        if usage and usage.any_row and not (scan.conditions or usage.extremes):
            # Whether each row has a match is found in the script that reads them: for a few, or where that is cheap.
            cheap = usage.one_row and key and usage.columns == {key} and step.store.has_fast_single_row_lookup(key.path)
            if cheap or self.root_rank <= access.FEW:
                return
        reads_most_rows = (step.method == "load" or self.root_rank == access.ALL) and not (
            seek and step.make_match_filter
        )
        self._summarize(step, scan, key, whole=reads_most_rows)

    def _prefetch(self, join: JoinStep, key: Term) -> bool:
        """Have the script that fetches the left rows fetch their matches too. Return whether it can.

        `key` is the left rows' side of the equality.
        """
        if not (isinstance(key, Column) and is_lookup_key(key)) or join.converts_left_keys:
            return False
        leader, part = self.fetches.get(key.source), join.store.prefetch_part(join.paths[0])
        if not (leader and part and is_within_reach(join, leader, key)) or leader.store.is_in_memory:
            return False
        part = {**part, "text": key.kind is kinds.TEXT}
        leader.prefetches.append(Prefetch(join, key.names[0], part, not self.filtered))
        return True
