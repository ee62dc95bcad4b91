"""Moves the hashes that redis-om stored into a HashModel's table on `buckets`, where they can be indexed.

A hash is deleted only after its row is written, and only if it is still as it was read, so this can be run again.
"""

from collections.abc import Iterable
from functools import partial

from rlj_om.backends.commands import chunks
from rlj_om.backends.pages import models_of
from rlj_om.backends.search.hash_rows import HashStore
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import set_up
from rlj_om.catalog.scans import fetch_with_deadlines, scan_row_keys
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import SchemaError
from rlj_om.maintenance.steps.jobs import ROWS_PER_SCRIPT, Progress, ProgressCounter, log, remove_unchanged
from rlj_om.schema.evolution.adapted import AdaptedCodec
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.write.carried_over import with_carried_over
from rlj_om.write.commit import Write
from rlj_om.write.draft import Draft

STEP = "take over the hashes that redis-om stored"


def is_due(store: Store) -> Op[bool]:
    """Return whether the table has redis-om's hashes to take over, or a takeover to finish."""
    record = store.record
    # This concerns only a HashModel's table that is not being converted. With `shares_rows` they are read in place.
    if not record.shape.hashes or store.shares_rows or record.converting_to or record.backend_to_remove:
        return False
    return record.closed_for == "migrate" or bool(
        not record.closed_for and (yield from set_up.find_redis_om_hash(store.server, record))
    )


def with_parents(table: Table) -> list[Table]:
    """Return the table and all the tables that it refers to, directly or not."""
    found = [table]
    for member in found:
        found += dict.fromkeys(ref.parent for ref in member.references if ref.parent not in found)
    return found


def take_over(catalog: Catalog, table: Table, progress: Progress | None) -> Op[list[str]]:
    """Take over the hashes of the table and of those that it refers to, and return the steps taken.

    The parents are included since none of the tables can be used while one is closed.
    """
    steps = []
    for member in (member for member in with_parents(table) if member.hashes):
        if (yield from catalog.with_retries(partial(_take_over, catalog, member, progress))):
            steps.append(f"{member.name}: {STEP}")
            log.info("Took over the hashes of %s", member.name)
    return steps


def _take_over(catalog: Catalog, table: Table, progress: Progress | None) -> Op[bool]:
    """Move one table's hashes into it and open it, and return whether there was anything to do."""
    catalog.forget(table.prefix)
    store = yield from catalog.load_or_set_up(table)
    if store.record.shape != table.shape or not (yield from is_due(store)):
        return False
    mover = _HashMover(catalog, table, store, ProgressCounter(progress, f"Taking over {table.name}"))
    yield from scan_row_keys(mover.source, mover.move)
    while (latest := (yield from catalog.load_or_set_up(table))).record.closed_for == "migrate":
        yield from catalog.change_record(latest, closed_for="")
    return True


class _HashMover:
    """Moves redis-om's hashes into one table."""

    def __init__(self, catalog: Catalog, table: Table, store: Store, counter: ProgressCounter) -> None:
        self.catalog = catalog
        self.store = store
        self.counter = counter
        self.source = HashStore(store.record, store.server)
        self.codec = AdaptedCodec(SchemaComparison(table, store.record), store.document_form, filling=True)

    def move(self, shard: Shard, row_keys: list[str]) -> Op[None]:
        """Insert the hashes with these keys as rows, and then delete the hashes."""
        source, related = self.source, (yield from self.catalog.with_parents(self.store))
        for chunk in chunks(row_keys, ROWS_PER_SCRIPT):
            found = yield from fetch_with_deadlines(shard, chunk)
            # One that names another key than its own is another model's, under a prefix inside this one.
            found = {key: row for key, row in found.items() if source.key_of(row[0].data) == key}
            if not found:
                continue
            yield from _TakeoverInsert(self.catalog, related, self.store, dict(self._rows(found))).run()
            yield from remove_unchanged(source, shard, {key: doc for key, (doc, _) in found.items()})
            self.counter.add(len(found))

    def _rows(self, found: dict[str, tuple[Doc, int]]) -> Iterable[tuple[str, Doc]]:
        """Yield each hash's key and its document for the table, with its deadline and any unknown fields."""
        models = models_of(self.source, self.codec, [doc for doc, _ in found.values()])
        for (key, (old, deadline)), new in zip(found.items(), self.codec.encode(models, "exact"), strict=True):
            yield key, with_carried_over(self.codec, new, old, unknown=True, deadline=max(deadline, 0))


class _TakeoverInsert(Write):
    """One atomic write that inserts taken-over rows, and refuses to overwrite a different row of an open table."""

    def __init__(self, catalog: Catalog, related: RelatedStores, store: Store, rows: dict[str, Doc]) -> None:
        super().__init__(catalog, related)
        self.store, self.rows = store, rows

    def fill_draft(self, draft: Draft) -> None:
        """Put each row into the draft, unless an open table already has a different one under its key."""
        store = self.store
        for key, doc in self.rows.items():
            current = draft.get(store, key)
            if current and current.text != doc.text and not store.record.closed_for:
                raise SchemaError(
                    f"{store.name} {key} is in the table, and redis-om has since stored another at "
                    f"{store.record.rows_prefix}{key}. Delete the one that is wrong, and migrate again."
                )
            draft.put(store, key, doc)
