"""Lists the steps that a migration would take, and refuses one that could not finish. Nothing here changes a table.

A table's record is its stored schema. `drop` says that no program with an older model is running, so that a migration
may remove what only such a program uses, or make a change that would break it. Foreign rows are those that other
libraries wrote.
"""

from msgspec.structs import replace

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import scan_rows
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError
from rlj_om.maintenance import feeds
from rlj_om.maintenance.migrating import breaking, removed_fields
from rlj_om.maintenance.migrating.differences import Differences
from rlj_om.maintenance.steps import takeover
from rlj_om.maintenance.steps.jobs import ProgressCounter
from rlj_om.maintenance.steps.row_transforms import RowUpgrader
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.stored_fields import objects_at, widens
from rlj_om.schema.records.defaults import indexed_default
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Names
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op


def pending(catalog: Catalog, table: Table, drop: bool, dry_run: bool = True) -> Op[list[str]]:
    """Describe the steps that a migration of the table would take. This changes nothing.

    A dry run names the changes that need `drop`, where a migration that is about to begin refuses them.
    """
    steps = yield from catalog.with_retries(lambda: _pending(catalog, table, drop, dry_run))
    return [f"{table.name}: {step}" for step in steps]


def _pending(catalog: Catalog, table: Table, drop: bool, dry_run: bool) -> Op[list[str]]:
    """Make one attempt to list a migration's steps and warnings, or raise SchemaError if it would be refused."""
    catalog.forget(table.prefix)  # the cached record may be out of date
    if not (found := (yield from catalog.load(table.prefix))):
        return ["set up the table"]
    if (yield from takeover.is_due(found)):  # redis-om has stored hashes that are yet to become rows
        return [takeover.STEP]
    store = yield from catalog.ensure_table(table)
    foreign_row_count = yield from search_index.count_foreign_rows(store)
    is_search_index_gone = foreign_row_count is None
    # These are removed fields that no row holds, and whose names the model gives to other fields. The other steps are
    # worked out from a copy of the record without them.
    forgotten = yield from removed_fields.displaced(store, table)
    if forgotten:
        store = catalog.store_of(replace(store.record, **removed_fields.changes_to_forget(store.record, forgotten)))
    record, differences = store.record, Differences(table, store, drop, has_foreign_rows=foreign_row_count != 0)
    differences.refuse_impossible("migrate")
    refuse_unfinished_rewrite(differences)
    yield from refuse_narrowing(store, differences)
    # Every row is tried out only if the model allows fewer values than a field's recorded `domain`, or if the migration
    # may break running programs: by forbidding a value, or by indexing a field that a validator derives from others.
    is_narrowing = any(stored.domain for _, stored in differences.comparison.narrowed)
    may_be_refused = not drop and (breaking.indexed_if_derived(differences) or breaking.removed_values(differences))
    derived: set[Names] = set()  # the fields that validators would make from other fields
    if may_be_refused or (dry_run and is_narrowing):  # rows that do not fit are the first thing to mend
        derived = yield from check_rows_can_be_upgraded(store, differences.comparison, ProgressCounter(None, ""))
    if not dry_run:
        breaking.refuse_unasked(differences, derived)
    steps = [f"forget the removed field {field}" for field in forgotten] + differences.describe_steps()
    steps += feeds.describe_steps(table, record, drop)
    # Any migration also replaces an outdated RediSearch index and drops unused ones, so that is named only if alone.
    has_only_search_index_work = (record.unused_search_indexes or search_index.replacement_name(store)) and not steps
    if is_search_index_gone or has_only_search_index_work:
        steps.append("rebuild the RediSearch index")
    if foreign_row_count:
        steps.append(f"put {foreign_row_count:,} rows from other writers into the sorted-set indexes")
    return steps + breaking.warnings(differences, derived)


def check_rows_can_be_upgraded(store: Store, comparison: SchemaComparison, counter: ProgressCounter) -> Op[set[Names]]:
    """Raise SchemaError for the first row that a migration could not bring up to date. This changes nothing.

    Return the fields that validators would make from other fields.
    """
    upgrade = RowUpgrader(store, comparison)

    def try_out(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        upgrade(rows)
        counter.add(len(rows))
        yield from ()

    yield from scan_rows(store, try_out)
    return upgrade.derived


def refuse_unfinished_rewrite(differences: Differences) -> None:
    """Raise SchemaError if the migration has to change rows while a rewrite is unfinished."""
    # The record has the id of a call to rewrite() until that has been through every row.
    if differences.record.rewriting_call_id and differences.has_row_work:
        raise SchemaError(
            f"A rewrite of {differences.table.name} is unfinished. Wait for rlj_om.rewrite(), or call it again if it "
            "was stopped."
        )


def refuse_narrowing(store: Store, differences: Differences) -> Op[None]:
    """Raise SchemaError if a field gets a type that is not wider, while some row has a value for it."""
    # `converted` pairs each model field whose values must change type with that field as the record has it.
    narrowed = [(f, stored) for f, stored in differences.converted if not widens(stored.type, f.type)]

    def inspect(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Raise SchemaError if one of these rows has a value in a field whose type would be narrowed."""
        for field, stored in narrowed:
            found = (holder for doc in rows.values() for holder in objects_at(doc.data, stored.names[:-1]))
            # A row that lacks the field is read as having its default.
            default_is_a_value = stored.may_lack and indexed_default(stored) != "null"
            if default_is_a_value or any(holder.get(stored.names[-1]) is not None for holder in found):
                name = differences.table.name
                raise SchemaError(
                    f"{name}.{field} is {field.type}, but the table at {store.record.prefix}* holds {stored.type}, and "
                    f"migrate() only widens types. Say what becomes of each value with rlj_om.rewrite({name}, "
                    "function), or update this program if its models are the older ones."
                )
        yield from ()

    if narrowed:
        yield from scan_rows(store, inspect)
