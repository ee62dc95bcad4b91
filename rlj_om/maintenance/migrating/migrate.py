"""Brings a table's rows, indexes and constraints up to date with its model, while it is in use.

The record holds the state, and each step is chosen from it alone, so a migration that was stopped goes on from
where it was. An index is kept up by writers before it is filled, and used by readers after. A field that is renamed
is written under both names until its indexes and constraints have moved.

The record is the table's stored schema, and its `rules` are the constraints. A change to it that `breaks_reads` makes
the reads that are under way start again. Foreign rows are those that another library, such as redis-om, has written.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from rlj_om.backends.store import Store
from rlj_om.catalog import nesting, search_index
from rlj_om.catalog.feed_start import copy_older_expiring_rows
from rlj_om.catalog.set_up import new_version
from rlj_om.catalog.tables import Catalog
from rlj_om.maintenance import feeds
from rlj_om.maintenance.migrating import removed_fields
from rlj_om.maintenance.migrating.differences import Differences, changes_to_remove, without
from rlj_om.maintenance.migrating.pending import (
    check_rows_can_be_upgraded,
    pending,
    refuse_narrowing,
    refuse_unfinished_rewrite,
)
from rlj_om.maintenance.steps import indexing, takeover
from rlj_om.maintenance.steps.jobs import Problem, Progress, ProgressCounter, log
from rlj_om.maintenance.steps.row_transforms import RowUpgrader, assumed_present_with_default
from rlj_om.maintenance.steps.violations import broken_constraints, constraint_error
from rlj_om.maintenance.steps.walk import transform_rows
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.recorded_fields import same_default, with_sparse
from rlj_om.schema.records.record import FORMAT, Index
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


def migrate(catalog: Catalog, table: Table, drop: bool, progress: Progress | None) -> Op[list[str]]:
    """Bring a table up to date with its model, and return the steps that this took."""
    steps = yield from takeover.take_over(catalog, table, progress)
    steps += yield from pending(catalog, table, drop, dry_run=False)
    for step in steps:
        log.info("Migrating %s", step)
    if (yield from catalog.load(table.prefix)):  # 0.1.0 did not tell the tables that enclose it
        yield from catalog.with_retries(lambda: nesting.exclude_from_outer_tables(catalog, table))
        yield from catalog.with_retries(lambda: nesting.exclude_inner_tables(catalog, table))
    yield from Migration(catalog, table, drop, progress).run()
    if (store := (yield from catalog.load(table.prefix))) and store.record.format < FORMAT:
        log.warning("%s keeps the format of rlj-om 0.2.0. Once none is running, call migrate(drop=True).", table.name)
    if steps:
        log.info("Migrated %s", table.name)
    return steps


class Migration:
    """Runs the stages of a migration until none has anything left to do.

    Each stage does the next step of its kind, and returns whether there was one. After any step, the record is read
    again and the stages start from the first.
    """

    call = "migrate"  # the public function that error messages name
    store: Store
    differences: Differences

    def __init__(self, catalog: Catalog, table: Table, drop: bool, progress: Progress | None) -> None:
        self.catalog = catalog
        self.table = table
        self.drop = drop
        self.progress = progress
        self.problems: list[Problem] = []
        self.row_pass_id = 0  # the walk over the rows that this run has taken on
        self.has_passed_over_rows = False  # one pass is enough: older programs may keep adding rows that lack a field
        self.has_indexed_foreign_rows = False
        self.has_dry_run = False
        self.has_foreign_rows: bool | None = None
        self.refusal: Exception | None = None
        self.derived: set[tuple[str, ...]] = set()
        self._counters: dict[str, ProgressCounter] = {}

    def run(self) -> Op[None]:
        """Take steps until none is left, and then raise for any part that could not be done."""
        while (yield from self.catalog.with_retries(self._step)):
            continue
        if self.problems:
            raise constraint_error(
                self.problems,
                f"a new constraint of {self.table.name}, so it was not added",
                "Fix those rows, using a model that lacks the constraint, and migrate again.",
            )
        if self.refusal:
            self.refusal.add_note(f"All else of the migration of {self.table.name} is done.")
            raise self.refusal

    def _step(self) -> Op[bool]:
        """Read the table's record, do the first step that it calls for, and return whether there was one."""
        catalog, table = self.catalog, self.table
        catalog.forget(table.prefix)
        yield from catalog.register_with_parents(table)
        self.store = yield from catalog.ensure_table(table)
        if self.has_foreign_rows is None:  # asked once, since the migration itself takes their rows in
            self.has_foreign_rows = (yield from search_index.count_foreign_rows(self.store)) != 0
        if forgotten := (yield from removed_fields.displaced(self.store, table)):
            changes = removed_fields.changes_to_forget(self.store.record, forgotten)
            return (yield from self.change(breaks_reads=True, **changes))
        self.differences = Differences(table, self.store, self.drop, self.has_foreign_rows)
        self.differences.refuse_impossible(self.call)
        stages = (
            self._raise_format,
            self._add_cursor_key,
            self._update_feed,
            self._allow_for_foreign_rows,
            self._remove_leftovers,
            self.upgrade_rows,
            self._update_indexes_and_rules,
            self._finalize_fields,
            self._index_foreign_rows,
            self.finish,
        )
        for stage in stages:
            if (yield from stage()):
                return True
        return False

    def change(self, breaks_reads: bool = False, **fields: Any) -> Op[bool]:
        """Try to change the table's record, and return True, since that counts as a step.

        If another process changed the record first, the next step starts from what that process did.
        """
        if "fields" in fields:
            fields["fields"] = yield from feeds.with_earlier_defaults(self.store, fields["fields"])
            fields["retired_names"] = yield from feeds.retired_names(self.store, fields["fields"])
        yield from self.catalog.change_record(self.store, breaks_reads, **fields)
        return True

    def counter(self, doing: str) -> ProgressCounter:
        """Return the progress counter for an activity, which keeps its count from step to step."""
        return self._counters.setdefault(doing, ProgressCounter(self.progress, f"{doing} {self.table.name}"))

    def _raise_format(self) -> Op[bool]:
        """Raise the table to the current storage format.

        This comes first, so that no older program writes beside what it would not keep up.
        """
        record, fields = self.store.record, self.differences.raised_to_current_format()
        if record.format == FORMAT or (self.call == "migrate" and not self.differences.raises_format):
            return False
        # Building the buckets again removes the copies of large rows, which only the older formats have.
        raised = {
            "format": FORMAT,
            "fields": fields,
            "indexes_being_built": (*record.indexes_being_built, *self.store.indexes("bucket")),
        }
        if not record.fields:  # format 1 lists none, so a pass over the rows must confirm the model's
            return (
                yield from self.change(
                    breaks_reads=False, **raised, has_unverified_fields=True, row_pass_id=new_version()
                )
            )
        if not record.rewriting_call_id:
            yield from self.dry_run_rows()
        return (yield from self.change(breaks_reads=False, **raised))

    def _add_cursor_key(self) -> Op[bool]:
        """Give a table from an older version the key that encrypts cursors, which a read-only program cannot do."""
        if self.store.record.secret:
            return False
        return (yield from self.change())  # any change of a record gives it one

    def _update_feed(self) -> Op[bool]:
        """Start or stop the table's feed, or change how long it keeps a change."""
        record = self.store.record
        lifetime = feeds.wanted_lifetime(self.table, record, self.drop and self.call == "migrate")
        if lifetime == record.feed_lifetime_ms:
            return False
        if self.table.feed:
            self.store.require_exclusive(self.table, "Meta.feed")
        changed = yield from self.catalog.change_record(self.store, feed_lifetime_ms=lifetime)
        if changed and not lifetime:
            yield from feeds.remove(changed)
        elif changed:
            yield from copy_older_expiring_rows(changed)
        return True

    def _allow_for_foreign_rows(self) -> Op[bool]:
        """Record that other libraries' rows may lack a field whose default is about to change.

        Those rows must be given the old default before the field gets another.
        """
        fields, pairs = self.store.record.fields, self.differences.comparison.field_pairs
        due = assumed_present_with_default(
            stored for field, stored in pairs if stored.default and not same_default(field, stored)
        )
        due = [field for field in due if field in fields]
        if not due or not self.has_foreign_rows or self.has_passed_over_rows:
            return False
        return (yield from self.change(fields=with_sparse(fields, due)))

    def _remove_leftovers(self) -> Op[bool]:
        """Delete the keys of dropped indexes, and give up unproven constraints that the model no longer has."""
        record = self.store.record
        if record.dropped_indexes:  # indexes that writers no longer keep up
            yield from indexing.remove(self.store, record.dropped_indexes)
            return (yield from self.change(dropped_indexes=()))
        if given_up := without(record.unproven_rules, self.differences.rules):
            return (yield from self.change(**changes_to_remove(record, rules=given_up)))
        return False

    # Rows

    def upgrade_rows(self) -> Op[bool]:
        """Record a pass over the rows if one is needed, or run the pass that this migration has taken on."""
        record, differences = self.store.record, self.differences
        refuse_unfinished_rewrite(differences)
        # `record.row_pass_id` is the id of the unfinished pass over the rows, or 0.
        if record.row_pass_id and record.row_pass_id == self.row_pass_id:
            return (yield from self.prepare_indexes_for_new_types()) or (yield from self._pass_over_rows())
        if self.has_passed_over_rows and not (
            record.row_pass_id or differences.converted or differences.comparison.renamed
        ):
            return False
        if not differences.has_row_work:
            return False
        fields = differences.fields_during_pass()
        if record.row_pass_id and fields == record.fields:
            self.row_pass_id = record.row_pass_id
            return True
        # Before a change of type or a check of narrower values starts, the rows are tried without writing.
        is_converting = not all(stored.changing_to_type for _, stored in differences.converted)
        is_narrowing = (
            not all(stored.is_being_checked for _, stored in differences.comparison.narrowed)
            and not record.has_unverified_fields
        )
        if is_converting or is_narrowing:
            yield from self.dry_run_rows()
        self.row_pass_id = new_version(record.row_pass_id)
        return (
            yield from self.change(
                breaks_reads(differences),
                fields=fields,
                row_pass_id=self.row_pass_id,
                **differences.without_retyped_indexes(fields),
            )
        )

    def dry_run_rows(self) -> Op[None]:
        """Check, once and without writing, that every row can be brought up to date.

        Older programs are bound by a change from its start, so it must be known that the change can finish.
        """
        if not self.has_dry_run:
            yield from refuse_narrowing(self.store, self.differences)
            yield from check_rows_can_be_upgraded(self.store, self.differences.comparison, self.counter("Reading"))
            self.has_dry_run = True

    def prepare_indexes_for_new_types(self) -> Op[bool]:
        """Rebuild the indexes before values change their type, and return whether that took a step.

        RediSearch would drop each row whose value no longer has the type that it indexes.
        """
        return any(field.changing_to_type for field in self.store.record.fields) and (yield from self._build_indexes())

    def row_transform(self, comparison: SchemaComparison) -> RowUpgrader:
        """Return the function that gives rows their new documents during a pass."""
        return RowUpgrader(self.store, comparison)

    def _pass_over_rows(self) -> Op[bool]:
        """Bring every row up to date, and record that the pass is done."""
        upgrade = self.row_transform(self.differences.comparison)
        upgrade.derived = self.derived
        yield from transform_rows(self.catalog, self.store, self.row_pass_id, upgrade, self.counter("Updating"))
        self.has_passed_over_rows = True
        return (
            yield from self.change(
                fields=self.differences.fields_after_pass(self.derived), row_pass_id=0, has_unverified_fields=False
            )
        )

    # Indexes and constraints

    def _update_indexes_and_rules(self) -> Op[bool]:
        """Do the next step towards the model's indexes and constraints."""
        record = self.store.record
        # Indexes and constraints wait while a field's values are being changed to another type.
        if any(field.changing_to_type for field in record.fields):
            return False
        fields = self.differences.final_fields(types=False)
        if fields != record.fields:
            return (yield from self.change(fields=fields))
        return (
            (yield from self._drop_unwanted_indexes())
            or (yield from self._add_indexes_and_rules())
            or (yield from self._build_indexes())
            or (yield from self._rename_key_fields())
            or (yield from self._verify_new_rules())
            or (yield from self._drop_unwanted_rules())
        )

    def _drop_unwanted_indexes(self) -> Op[bool]:
        """Take the indexes that the model lacks out of the record.

        An old constraint stays in force, with its index, until the new ones have been proven.
        """
        record = self.store.record
        # These are the forms of index that a constraint can rest on. The index of primary keys always stays.
        guards = [index for index in record.indexes if index.form not in ("bucket", "compound", "rollup")]
        guarding = [index for index in guards if any(rule.paths == index.paths for rule in record.rules)]
        by_key = Index("order", (record.shape.key,))
        unwanted = without(record.indexes, (*self.differences.indexes, *guarding, by_key))
        if not unwanted:
            return False
        return (yield from self.change(breaks_reads=True, **changes_to_remove(record, unwanted)))

    def _add_indexes_and_rules(self) -> Op[bool]:
        """Record the new indexes as being built and the new constraints as unproven, so that writers keep them up."""
        record, differences = self.store.record, self.differences
        indexes, rules = without(differences.indexes, record.indexes), without(differences.rules, record.rules)
        if self.problems or not (indexes or rules):
            return False
        differences.refuse_disagreeing((*indexes, *rules))
        return (
            yield from self.change(
                indexes=record.indexes + indexes,
                indexes_being_built=record.indexes_being_built + indexes,
                rules=record.rules + rules,
                unproven_rules=record.unproven_rules + rules,
            )
        )

    def _rename_key_fields(self) -> Op[bool]:
        """Record the new name of a renamed primary key or partition field. Every row has both names by now."""
        record = self.store.record
        shape = self.differences.comparison.stored_shape(record.shape)
        if shape == record.shape:
            return False
        unused = [Index("order", (record.shape.key,))] if shape.key != record.shape.key else []
        return (yield from self.change(breaks_reads=True, shape=shape, **changes_to_remove(record, unused)))

    def _verify_new_rules(self) -> Op[bool]:
        """Check the rows against the unproven constraints. If any row breaks one, all of them are given up."""
        record = self.store.record
        if not record.unproven_rules:
            return False
        counter = self.counter("Checking")
        self.problems = yield from broken_constraints(self.catalog, self.store, record.unproven_rules, counter)
        rules = without(record.rules, record.unproven_rules) if self.problems else record.rules
        return (yield from self.change(unproven_rules=(), rules=rules))

    def _drop_unwanted_rules(self) -> Op[bool]:
        """Take the constraints that the model lacks out of the record, unless the new ones have failed."""
        unwanted = without(self.store.record.rules, self.differences.rules)
        if self.problems or not unwanted:
            return False
        # A lookup by interval counts on there being no overlap.
        allows_overlaps = any(rule.kind == "no_overlap" for rule in unwanted)
        return (yield from self.change(breaks_reads=allows_overlaps, rules=self.differences.rules))

    def _build_indexes(self) -> Op[bool]:
        """Do the next step in filling new indexes, switching to a new RediSearch index, and dropping old ones."""
        store, record = self.store, self.store.record
        name = search_index.replacement_name(store)  # None if the RediSearch index in use still fits the record
        if name and name not in record.unused_search_indexes:
            # It is listed first, so that it is never left behind half built.
            return (yield from self.change(unused_search_indexes=(*record.unused_search_indexes, name)))
        if name:  # RediSearch works on it while we fill the sorted sets
            yield from search_index.start_building(store, name)
        if record.indexes_being_built:
            yield from indexing.IndexBuilder(self.catalog, store, self.counter("Indexing")).run()
        if name:
            if (yield from search_index.create(store, name)):  # one such row would make every query fail
                yield from search_index.refuse_dropped_rows(store)
            old_searches = (*without(record.unused_search_indexes, [name]), record.search_index_name)
            return (
                yield from self.change(
                    breaks_reads=True,
                    search_index_name=name,
                    unused_search_indexes=old_searches,
                    indexes_being_built=(),
                )
            )
        if record.indexes_being_built:
            return (yield from self.change(indexes_being_built=()))
        return (yield from self._drop_old_search_indexes())

    def _drop_old_search_indexes(self) -> Op[bool]:
        """Drop the RediSearch indexes that have been replaced. A refusal is kept, to be raised at the end."""
        store, record = self.store, self.store.record
        try:
            for name in without(record.unused_search_indexes, [record.search_index_name]):
                yield from search_index.drop(store.server, name)
        except search_index.MayNotDrop as refusal:  # an index that is not used does no harm to the other steps
            self.refusal = refusal
            return False
        return bool(record.unused_search_indexes) and (yield from self.change(unused_search_indexes=()))

    # The stages that wait for the indexes and constraints

    def _finalize_fields(self) -> Op[bool]:
        """Record the model's types and defaults, and then start the pass that clears renamed fields' old names."""
        record = self.store.record
        if self.problems or record.rewriting_call_id:
            return False
        if (fields := self.differences.final_fields()) != record.fields:
            return (yield from self.change(breaks_reads=True, fields=fields))
        # Rows have a field that is being renamed under both names.
        if any(field.rename_stage for field in fields):
            self.row_pass_id = new_version()
            fields = tuple(replace(field, rename_stage="clearing") if field.rename_stage else field for field in fields)
            return (yield from self.change(breaks_reads=True, fields=fields, row_pass_id=self.row_pass_id))
        return False

    def _index_foreign_rows(self) -> Op[bool]:
        """Put other libraries' rows into the indexes, once. This leaves the record alone, so it counts as no step."""
        if not self.has_indexed_foreign_rows:
            yield from indexing.index_foreign_rows(
                self.catalog, self.store, self.differences.comparison, self.counter("Indexing")
            )
            self.has_indexed_foreign_rows = True
        return False

    def finish(self) -> Op[bool]:
        """Clear the mark of a rewrite whose rows are all done."""
        # A rewrite has a `rewriting_call_id` until it has done every row.
        finished = self.store.record.unfinished_rewrite_id and not self.store.record.rewriting_call_id
        return bool(finished) and (yield from self.change(unfinished_rewrite_id=0))


def breaks_reads(differences: Differences) -> bool:
    """Return whether a read that is under way would misread the rows that are about to be written."""
    return bool(differences.comparison.retyped or differences.comparison.renamed)
