"""Finds where rows, indexes and constraints disagree, and rebuilds indexes from the rows.

This scans the rows, and hands each page to the checks in the modules beside it. A `Store` knows where a table's rows
and indexes are, and a `Shard` is one partition of it.
"""

from __future__ import annotations

from contextlib import closing

from rlj_om.backends import keys
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index, set_up
from rlj_om.catalog.scans import (
    fetch_rows,
    scan_rows,
)
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import IntegrityError, SchemaError
from rlj_om.maintenance.checking import search_counts
from rlj_om.maintenance.checking.index_entries import EntryCheck
from rlj_om.maintenance.checking.postings import check_postings, clear_postings_of_lost_members
from rlj_om.maintenance.checking.rollups import check_totals
from rlj_om.maintenance.checking.row_checks import RowChecks
from rlj_om.maintenance.steps import takeover
from rlj_om.maintenance.steps.jobs import (
    Problem,
    Progress,
    ProgressCounter,
    decode_together,
    update_rows,
)
from rlj_om.maintenance.steps.scratch import (
    IntervalCollector,
    ScratchDatabase,
)
from rlj_om.maintenance.steps.violations import ViolationFinder, read_together
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.write import expiry


def check(catalog: Catalog, table: Table, repair: bool, progress: Progress | None) -> Op[list[Problem]]:
    """Return the problems of a table's rows, indexes and constraints. With `repair`, fix those that can be fixed."""

    def attempt() -> Op[list[Problem]]:
        """Check the table from the start, then look for redis-om's rows that no query sees, and at the rollups."""
        catalog.forget(table.prefix)
        for reference in table.references:  # redis-om may have stored parents that we have never read
            yield from catalog.bind(reference.parent)
        store = yield from catalog.bind(table)
        if repair:
            yield from clear_postings_of_lost_members(store)
        with closing(ScratchDatabase()) as scratch:
            problems = yield from _TableCheck(catalog, table, store, repair, progress, scratch).run()
        if store.shares_rows and any(problem.repaired for problem in problems):
            store = yield from _outdate_cached_copies(catalog, table)
        if (yield from takeover.is_due(store)):
            message = f"redis-om has stored hashes at {table.rows_prefix}*, which no query sees. Run rlj_om.migrate()"
            problems.append(Problem(table.name, "*", "row", message))
        may_hide_documents = store.server.cluster and not table.hashes and catalog.backend() != "buckets"
        if may_hide_documents and (key := (yield from set_up.find_redis_om_document(store.server, store.record))):
            message = f"redis-om has stored rows such as {key}, which no query on a cluster sees. add() them"
            problems.append(Problem(table.name, "*", "row", message))
        problems += yield from check_postings(catalog, store, repair)
        return problems + (yield from check_totals(catalog, store, repair, progress))

    return catalog.with_retries(attempt)


def _outdate_cached_copies(catalog: Catalog, table: Table) -> Op[Store]:
    """Give the record a new version, since a repair removes the signs by which caches notice another writer."""
    while True:  # until no other process has changed the record first
        catalog.forget(table.prefix)
        store = yield from catalog.change_record((yield from catalog.bind(table)))
        if store:
            return store


class _TableCheck:
    """Compares one table's rows with its model, its indexes and its constraints, beside live writers."""

    def __init__(
        self,
        catalog: Catalog,
        table: Table,
        store: Store,
        repair: bool,
        progress: Progress | None,
        scratch: ScratchDatabase,
    ) -> None:
        self.catalog = catalog
        self.table = table
        self.store = store
        self.repair = repair
        self.scratch = scratch
        self.counter = ProgressCounter(progress, f"Checking {table.name}")
        self.problems: dict[tuple[str, str], Problem] = {}
        self.rows = RowChecks(table, store)
        self.entries = EntryCheck(catalog, table, store, repair, progress, scratch, self._report)
        self.row_keys = IntervalCollector(scratch)  # where a key could be in two partitions

    def _report(self, key: str, kind: str, message: str, repaired: bool = False) -> None:
        self.problems[key, message] = Problem(self.table.name, key, kind, message, repaired)

    def run(self) -> Op[list[Problem]]:
        """Scan the rows and then the indexes, and return the problems that a second look confirms."""
        store, record = self.store, self.store.record
        yield from self.entries.begin()
        if self.repair:
            for shard in store.shards:
                yield from expiry.sweep_shard(self.catalog, shard, batches=10**6)
        rules = [rule for rule in record.rules if rule not in record.unproven_rules]
        violations = ViolationFinder(store, (yield from self.catalog.with_parents(store)), rules, self.scratch)
        before = yield from search_counts.read_state(store)
        may_have_unindexed_rows = yield from search_index.may_leave_rows_out(store)

        def check_page(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
            decode_together(rows)
            yield from self._check_rows(shard, rows, may_have_unindexed_rows)
            self.entries.add_expected_entries(shard, rows)
            yield from violations.check_page(shard, rows)
            self.counter.add(len(rows))

        yield from scan_rows(store, check_page)
        yield from self._check_duplicate_keys()
        yield from self._check_search(before)
        yield from self.entries.compare()
        broken = yield from violations.problems()
        yield from self._check_parents_list_table()
        return [*self.problems.values(), *broken]

    def _check_parents_list_table(self) -> Op[None]:
        """Check that each parent's record names this table, or else deleting a parent would not look here."""
        prefix = self.table.prefix
        if not self.counter.count:  # a table without rows need not be listed
            return
        # A rule's `parent` is the key prefix of the table that it refers to. Only a foreign key has one.
        for rule in self.store.record.rules:
            if not rule.parent:
                continue
            self.catalog.forget(rule.parent)
            while (parent := (yield from self.catalog.load(rule.parent))) and prefix not in parent.record.children:
                self._report("*", "index", f"{parent.home_prefix}{keys.META} does not list it as a child", self.repair)
                if not self.repair:
                    break
                yield from self.catalog.change_record(parent, children=(*parent.record.children, prefix))

    def _check_rows(self, shard: Shard, rows: dict[str, Doc], may_have_unindexed_rows: bool) -> Op[None]:
        """Report the faults of a page of rows, and update `rows` with those that a repair has stored again."""
        if not rows:
            return
        # Where another field than the primary key picks the partition, each key is noted as an interval of one point,
        # its hash. A key that is in two partitions then shows as an overlap.
        if self.store.partitions_ignore_key:
            self.row_keys.add([(digest := hash(key), digest, shard.number, key) for key in rows])
        for key, (fault, repairable) in self.rows.faults(shard, rows, may_have_unindexed_rows).items():
            repaired = self.repair and repairable and (yield from self._store_again(shard, key, rows[key]))
            self._report(key, "row", f"the row at {self.store.location(shard, key)} {fault}", repaired)
            if repaired:
                rows |= yield from fetch_rows(shard, [key])

    def _store_again(self, shard: Shard, key: str, seen: Doc) -> Op[bool]:
        """Repair a row by storing it as its model reads it, and return whether that succeeded."""
        if self.rows.retyped:  # the table's indexes could not hold what this model writes
            return False
        try:
            yield from update_rows(self.catalog, shard, {key: seen}, rewrite=self.rows.repaired_document)
        except (IntegrityError, SchemaError, *WRONG_TYPE_ERRORS):
            return False
        return True

    def _check_duplicate_keys(self) -> Op[None]:
        """Report each primary key that is in two partitions at once."""
        homes: dict[str, Shard] = {}
        # A suspect is a shard's number and a key whose hash came twice. Reading the first shard before and after
        # the second rules out a row that merely moved between them.
        for number, key in (yield from self.row_keys.suspects()):
            shard = self.store.shards[number]
            other = homes.setdefault(key, shard)
            if other is not shard and all((yield from read_together((other, key), (shard, key), (other, key)))):
                self._report(key, "row", f"its primary key is in partitions {other.number} and {shard.number}")

    def _check_search(self, before: search_counts.SearchState | None) -> Op[None]:
        """Report a RediSearch index that is missing or has the wrong number of rows, and rebuild it in a repair.

        `before` is the index's state before the rows were scanned. The problem's key is "*", since it is no one row's.
        """
        store, name = self.store, self.store.record.search_index_name
        has_faulty_rows = any(problem.kind == "row" for problem in self.problems.values())
        # With faulty rows, the counts may rightly differ.
        if fault := (yield from search_counts.fault(store, before, None if has_faulty_rows else self.counter.count)):
            self._report("*", "index", f"the RediSearch index {name} {fault}", self.repair)
            if self.repair:
                yield from search_index.drop(store.server, name)
                yield from search_index.create(store, name)
