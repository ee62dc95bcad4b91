"""Brings a table's rows, indexes and constraints up to date with its model, while it is in use.

The record holds the state, and each step is chosen from it alone, so a migration that was stopped goes on from
where it was. An index is kept up by writers before it is filled, and used by readers after. A field that is renamed
is written under both names until its indexes and constraints have moved.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import nesting, search_index
from rlj_om.catalog.scans import scan_rows
from rlj_om.catalog.set_up import new_version
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError
from rlj_om.maintenance.migrating import breaking, removed_fields
from rlj_om.maintenance.migrating.differences import Differences, removing, without
from rlj_om.maintenance.steps import indexing, takeover
from rlj_om.maintenance.steps.jobs import Counter, Problem, Progress, log
from rlj_om.maintenance.steps.row_transforms import Resaving, unnoted
from rlj_om.maintenance.steps.violations import broken_constraints, refusal_for
from rlj_om.maintenance.steps.walk import transform_rows
from rlj_om.schema.evolution.fit import SchemaComparison, same_default, with_sparse
from rlj_om.schema.evolution.stored_fields import objects_at, widens
from rlj_om.schema.records.defaults import indexed_default
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import FORMAT, Index
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


def pending(catalog: Catalog, table: Table, drop: bool, dry_run: bool = True) -> Op[list[str]]:
    """What a migration would do, in words. It changes nothing.

    A dry run names the changes that need `drop`, where a migration that is about to begin refuses them.
    """
    steps = yield from catalog.with_retries(lambda: _pending(catalog, table, drop, dry_run))
    return [f"{table.name}: {step}" for step in steps]


def _pending(catalog: Catalog, table: Table, drop: bool, dry_run: bool) -> Op[list[str]]:
    catalog.forget(table.prefix)
    if not (found := (yield from catalog.load(table.prefix))):
        return ["set up the table"]
    if (yield from takeover.is_due(found)):
        return [takeover.STEP]
    store = yield from catalog.ensure_table(table)
    count = yield from search_index.count_foreign_rows(store)
    forgotten = yield from removed_fields.displaced(store, table)
    if forgotten:
        store = catalog.store_of(replace(store.record, **removed_fields.forgetting(store.record, forgotten)))
    record, differences = store.record, Differences(table, store, drop, others_write=count != 0)
    differences.refuse_impossible("migrate")
    _refuse_rewriting(differences)
    yield from _refuse_narrowing(store, differences)
    if not dry_run:
        breaking.refuse_unasked(differences)
    elif any(stored.domain for _, stored in differences.fit.narrowed):
        yield from _try_out(store, differences.fit, Counter(None, ""))
    steps = [f"forget the removed field {field}" for field in forgotten] + differences.in_words()
    if count is None or ((record.old_searches or search_index.replacement_name(store)) and not steps):
        steps.append("rebuild the RediSearch index")
    if count:
        steps.append(f"put {count:,} rows from other writers into the sorted-set indexes")
    return steps + breaking.warnings(differences)


def _try_out(store: Store, fit: SchemaComparison, counter: Counter) -> Op[None]:
    """Raises SchemaError for the first row that a migration could not bring up to date. It changes nothing."""
    resave = Resaving(store, fit)

    def try_out(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        resave(rows)
        counter.add(len(rows))
        yield from ()

    yield from scan_rows(store, try_out)


def _refuse_rewriting(differences: Differences) -> None:
    if differences.record.rewriter and differences.has_row_work:
        raise SchemaError(
            f"A rewrite of {differences.table.name} is unfinished. Wait for rlj_om.rewrite(), or call it again if it "
            "was stopped."
        )


def _refuse_narrowing(store: Store, differences: Differences) -> Op[None]:
    """A type can change freely only while no row has a value of it."""
    narrowed = [(f, stored) for f, stored in differences.converted if not widens(stored.type, f.type)]

    def inspect(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        for field, stored in narrowed:
            found = (holder for doc in rows.values() for holder in objects_at(doc.data, stored.names[:-1]))
            if (indexed_default(stored) != "null" and stored.may_lack) or any(
                holder.get(stored.names[-1]) is not None for holder in found
            ):
                name = differences.table.name
                raise SchemaError(
                    f"{name}.{field} is {field.type}, but the table at {store.record.prefix}* holds {stored.type}, and "
                    f"migrate() only widens types. Say what becomes of each value with rlj_om.rewrite({name}, "
                    "function), or update this program if its models are the older ones."
                )
        yield from ()

    if narrowed:
        yield from scan_rows(store, inspect)


def migrate(catalog: Catalog, table: Table, drop: bool, progress: Progress | None) -> Op[list[str]]:
    steps = yield from takeover.take_over(catalog, table, progress)
    steps += yield from pending(catalog, table, drop, dry_run=False)
    for step in steps:
        log.info("Migrating %s", step)
    if (yield from catalog.load(table.prefix)):  # 0.1.0 did not tell the tables that enclose it
        yield from catalog.with_retries(lambda: nesting.exclude_from_outer_tables(catalog, table))
        yield from catalog.with_retries(lambda: nesting.exclude_inner_tables(catalog, table))
    yield from Migration(catalog, table, drop, progress).run()
    if steps:
        log.info("Migrated %s", table.name)
    return steps


class Migration:
    """Each method that returns a bool does the next thing of its kind, and says whether there was one."""

    call = "migrate"
    store: Store
    differences: Differences

    def __init__(self, catalog: Catalog, table: Table, drop: bool, progress: Progress | None) -> None:
        self.catalog = catalog
        self.table = table
        self.drop = drop
        self.progress = progress
        self.problems: list[Problem] = []
        self.job = 0  # the walk over the rows that this run has taken on
        self.walked = False  # older programs may call for another walk at once, and for ever
        self.adopted = False
        self.rehearsed = False
        self.others_write: bool | None = None
        self.refusal: Exception | None = None
        self.derived: set[tuple[str, ...]] = set()
        self._counters: dict[str, Counter] = {}

    def run(self) -> Op[None]:
        while (yield from self.catalog.with_retries(self._step)):
            continue
        if self.problems:
            raise refusal_for(
                self.problems,
                f"a new constraint of {self.table.name}, so it was not added",
                "Fix those rows, using a model that lacks the constraint, and migrate again.",
            )
        if self.refusal:
            self.refusal.add_note(f"All else of the migration of {self.table.name} is done.")
            raise self.refusal

    def _step(self) -> Op[bool]:
        catalog, table = self.catalog, self.table
        catalog.forget(table.prefix)
        yield from catalog.register_with_parents(table)
        self.store = yield from catalog.ensure_table(table)
        if self.others_write is None:  # asked once, since the migration itself takes their rows in
            self.others_write = (yield from search_index.count_foreign_rows(self.store)) != 0
        if forgotten := (yield from removed_fields.displaced(self.store, table)):
            return (yield from self.change(True, **removed_fields.forgetting(self.store.record, forgotten)))
        self.differences = Differences(table, self.store, self.drop, self.others_write)
        self.differences.refuse_impossible(self.call)
        stages = (
            self._format,
            self._allow_for_others,
            self._clear_away,
            self.rows,
            self._indexes,
            self._fields,
            self._adopt,
            self.finish,
        )
        for stage in stages:
            if (yield from stage()):
                return True
        return False

    def change(self, breaks_reads: bool = False, **fields: Any) -> Op[bool]:
        """If another process changed the record first, the next step starts from what that did."""
        yield from self.catalog.change_record(self.store, breaks_reads, **fields)
        return True

    def counter(self, doing: str) -> Counter:
        return self._counters.setdefault(doing, Counter(self.progress, f"{doing} {self.table.name}"))

    def _format(self) -> Op[bool]:
        """This is first, so that no older program writes beside what it would not keep up."""
        record, fields = self.store.record, self.differences.raised_to_current_format()
        if record.format == FORMAT:
            return False
        if not record.fields:
            return (yield from self.change(format=FORMAT, fields=fields, unverified=True, job=new_version()))
        if not record.rewriter:
            yield from self.rehearse()
        return (yield from self.change(format=FORMAT, fields=fields))

    def _allow_for_others(self) -> Op[bool]:
        """Other writers' rows may lack a field, and must be given its old default before it gets another."""
        fields, pairs = self.store.record.fields, self.differences.fit.pairs
        due = unnoted(stored for field, stored in pairs if stored.default and not same_default(field, stored))
        if not (due := [field for field in due if field in fields]) or not self.others_write or self.walked:
            return False
        return (yield from self.change(fields=with_sparse(fields, due)))

    def _clear_away(self) -> Op[bool]:
        record = self.store.record
        if record.dropped:
            yield from indexing.remove(self.store, record.dropped)
            return (yield from self.change(dropped=()))
        if given_up := without(record.unproven, self.differences.rules):
            return (yield from self.change(**removing(record, rules=given_up)))
        return False

    # Rows

    def rows(self) -> Op[bool]:
        record, differences = self.store.record, self.differences
        _refuse_rewriting(differences)
        if record.job and record.job == self.job:
            return (yield from self.ready_for_rows()) or (yield from self._walk())
        if self.walked and not (record.job or differences.converted or differences.fit.renamed):
            return False
        if not differences.has_row_work:
            return False
        fields = differences.begun()
        if record.job and fields == record.fields:
            self.job = record.job
            return True
        is_converting = not all(stored.becoming for _, stored in differences.converted)
        is_narrowing = not all(stored.checking for _, stored in differences.fit.narrowed) and not record.unverified
        if is_converting or is_narrowing:
            yield from self.rehearse()
        self.job = new_version(record.job)
        return (
            yield from self.change(
                breaks_reads(differences), fields=fields, job=self.job, **differences.retired(fields)
            )
        )

    def rehearse(self) -> Op[None]:
        """Older programs are bound by a change from its start, so it must be known that the change can finish."""
        if not self.rehearsed:
            yield from _refuse_narrowing(self.store, self.differences)
            yield from _try_out(self.store, self.differences.fit, self.counter("Reading"))
            self.rehearsed = True

    def ready_for_rows(self) -> Op[bool]:
        """RediSearch would drop each row whose value no longer has the type that it indexes."""
        return any(field.becoming for field in self.store.record.fields) and (yield from self._build())

    def resaving(self, fit: SchemaComparison) -> Resaving:
        return Resaving(self.store, fit)

    def _walk(self) -> Op[bool]:
        resave = self.resaving(self.differences.fit)
        resave.derived = self.derived
        yield from transform_rows(self.catalog, self.store, self.job, resave, self.counter("Updating"))
        self.walked = True
        return (yield from self.change(fields=self.differences.walked(self.derived), job=0, unverified=False))

    # Indexes and constraints

    def _indexes(self) -> Op[bool]:
        store, record, differences = self.store, self.store.record, self.differences
        if any(field.becoming for field in record.fields):
            return False
        if (fields := differences.settled(types=False)) != record.fields:
            return (yield from self.change(fields=fields))
        # An old constraint stays in force, with its index, until the new ones have been proven.
        guards = [index for index in record.indexes if index.form not in ("bucket", "compound", "rollup")]
        guarding = [index for index in guards if any(rule.paths == index.paths for rule in record.rules)]
        by_key = Index("order", (record.shape.key,))
        if old := without(record.indexes, (*differences.indexes, *guarding, by_key)):
            return (yield from self.change(True, **removing(record, old)))
        indexes, rules = without(differences.indexes, record.indexes), without(differences.rules, record.rules)
        if not self.problems and (indexes or rules):
            differences.refuse_disagreeing((*indexes, *rules))
            return (
                yield from self.change(
                    indexes=record.indexes + indexes,
                    building=record.building + indexes,
                    rules=record.rules + rules,
                    unproven=record.unproven + rules,
                )
            )
        if (yield from self._build()):
            return True
        if (shape := differences.fit.stored_shape(record.shape)) != record.shape:  # every row has both names by now
            unused = [by_key] if shape.key != record.shape.key else []
            return (yield from self.change(True, shape=shape, **removing(record, unused)))
        if record.unproven:
            self.problems = yield from broken_constraints(
                self.catalog, store, record.unproven, self.counter("Checking")
            )
            return (
                yield from self.change(unproven=(), rules=without(record.rules, record.unproven * bool(self.problems)))
            )
        if not self.problems and (old_rules := without(record.rules, differences.rules)):
            # A lookup by interval counts on there being no overlap.
            return (yield from self.change(any(r.kind == "no_overlap" for r in old_rules), rules=differences.rules))
        return False

    def _build(self) -> Op[bool]:
        store, record = self.store, self.store.record
        if (name := search_index.replacement_name(store)) and name not in record.old_searches:
            return (yield from self.change(old_searches=(*record.old_searches, name)))  # so it is not left half built
        if name:  # RediSearch works on it while we fill the sorted sets
            yield from search_index.start_building(store, name)
        if record.building:
            yield from indexing.Filling(self.catalog, store, self.counter("Indexing")).run()
        if name:
            if (yield from search_index.create(store, name)):  # one such row would make every query fail
                yield from search_index.refuse_dropped_rows(store)
            old_searches = (*without(record.old_searches, [name]), record.search)
            return (yield from self.change(True, search=name, old_searches=old_searches, building=()))
        if record.building:
            return (yield from self.change(building=()))
        try:
            for name in without(record.old_searches, [record.search]):
                yield from search_index.drop(store.server, name)
        except search_index.MayNotDrop as refusal:  # an index that is not used does no harm to the other steps
            self.refusal = refusal
            return False
        return bool(record.old_searches) and (yield from self.change(old_searches=()))

    # What waits for them

    def _fields(self) -> Op[bool]:
        record = self.store.record
        if self.problems or record.rewriter:
            return False
        if (fields := self.differences.settled()) != record.fields:
            return (yield from self.change(True, fields=fields))
        if any(field.moving for field in fields):
            self.job = new_version()
            fields = tuple(replace(field, moving="clearing") if field.moving else field for field in fields)
            return (yield from self.change(True, fields=fields, job=self.job))
        return False

    def _adopt(self) -> Op[bool]:
        if not self.adopted:
            yield from indexing.adopt(self.catalog, self.store, self.differences.fit, self.counter("Indexing"))
            self.adopted = True
        return False

    def finish(self) -> Op[bool]:
        """Clears the mark of a rewrite whose rows are all done."""
        finished = self.store.record.rewriting and not self.store.record.rewriter
        return bool(finished) and (yield from self.change(rewriting=0))


def breaks_reads(differences: Differences) -> bool:
    """Whether a read that is under way would misread the rows that are about to be written."""
    return bool(differences.fit.retyped or differences.fit.renamed)
