"""Filling and removing indexes, and putting other writers' rows into them.

An index is a sorted set, or a bucket: a hash that lists one parent's children. A row `is_indexed` if it has our
mark, and so has its entries in those. Foreign rows are those that another library, such as redis-om, has written.
"""

from collections.abc import Iterable

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands
from rlj_om.backends.search.json_rows import spell_expiry_member
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import (
    ITEMS_PER_STEP,
    StepSizer,
    fetch_with_deadlines,
    primary_key_set,
    remove_keys,
    run_on_shard,
    scan_rows,
    write_guarded,
)
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import IntegrityError, SchemaError
from rlj_om.maintenance.steps.jobs import ProgressCounter, decode_together, update_rows
from rlj_om.maintenance.steps.row_transforms import RowUpgrader, assumed_present_with_default
from rlj_om.maintenance.steps.walk import ResumableWalk
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.stored_fields import lacks_field
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import SORTED_SETS, key_in
from rlj_om.schema.records.record import Index
from rlj_om.scripts.calls import Retryable
from rlj_om.wire.effects import Op


class IndexBuilder:
    """Adds the older rows to the indexes that are being built. Writers keep those up already."""

    def __init__(self, catalog: Catalog, store: Store, counter: ProgressCounter) -> None:
        self.catalog = catalog
        self.store = store
        self.counter = counter
        building = store.record.indexes_being_built
        self.sets = [store.set_name(index) for index in building if index.form in SORTED_SETS]
        self.buckets = tuple(filter(None, map(store.copy_prefix, building)))

    def run(self) -> Op[None]:
        """Add every row to the indexes that are being built, in key order where there is an index of primary keys."""
        store = self.store
        if store.index("order", store.key_path) is None:
            yield from scan_rows(store, self._add_with_checked_write)
        elif self.sets or self.buckets:
            for shard in store.shards:
                yield from self._fill_in_key_order(shard)

    def _append_entries(self, shard: Shard, rows: dict[str, Doc], commands: Commands) -> None:
        """Append the commands that put these rows into the indexes that are being built."""
        store = self.store
        store.unmark_foreign_rows(shard, rows, commands)
        if store.record.shape.hashes:  # a HashModel's single fields can expire, which an indexed one must not
            for key, doc in rows.items():
                store.refuse_indexed_deadlines(key, doc if store.is_indexed(doc) else None)
        for name, members in store.members(rows, self.sets):
            store.sets.add_all(shard.prefix, commands, name, members)
        if self.buckets:
            for name, key, text in store.copies_of(rows):
                if name.startswith(self.buckets):
                    commands.add("HSET", shard.prefix + name).extend((key, text))
        if store.expires_natively:  # Redis removes the row, so the set of deadlines lists its entries for a sweep
            for key, doc in rows.items():
                if doc.deadline and store.is_indexed(doc):  # so that the new entries are reclaimed too
                    earlier = [entry for entry in store.entries(key, doc) if entry[0] not in self.sets]
                    commands.add("ZREM", shard.prefix + store.expiry).append(spell_expiry_member(key, earlier))
                    store.add_deadline(shard, key, doc, commands)

    def _add_with_checked_write(self, shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Index the rows through a checked write, which reads again any row that has changed."""

        def reindex(key: str, doc: Doc | None, commands: Commands) -> None:
            self._append_entries(shard, {key: doc} if doc else {}, commands)

        yield from update_rows(self.catalog, shard, rows, reindex=reindex)
        self.counter.add(len(rows))

    def _fill_in_key_order(self, shard: Shard) -> Op[None]:
        """Index a shard's rows page by page, and note the place so that a stopped job can go on.

        While nobody writes, the log's position shows that the rows are unchanged, and they need not be sent back.
        """
        store, log = self.store, ("HGET", shard.prefix + keys.META, "log")
        walk = ResumableWalk([(shard, primary_key_set(store))], field="filled", job=store.record.version)
        sizer = StepSizer(ITEMS_PER_STEP)
        yield from walk.start()
        [before] = yield from run_on_shard(shard, [log])
        while members := (yield from walk.page(sizer.size - 1)):
            row_keys = [key_in(member.decode()) for member in members]
            position, texts = yield from run_on_shard(shard, [log, store.fetch_rows_command(shard, row_keys)])
            rows = {key: Doc(text) for key, text in zip(row_keys, texts, strict=True) if text}
            sizer.observe(texts)
            decode_together(rows)
            walk.reached = next(reversed(members))
            # EXPECT is our script's own command. It stops the script unless the command after it gives this reply.
            log_unchanged = ("EXPECT", position or "", *log)
            is_indexed = position == before and (yield from self._add_if_unchanged(walk, rows, log_unchanged))
            if not is_indexed:
                yield from self._add_with_checked_write(shard, rows)
                commands = Commands()
                walk.save_position(commands, walk.reached)
                yield from write_guarded(shard, commands)
            before = position

    def _add_if_unchanged(self, walk: ResumableWalk, rows: dict[str, Doc], unchanged: tuple[object, ...]) -> Op[bool]:
        """Index the rows in one script if the expectation `unchanged` still holds, and return whether it did."""
        commands = Commands()
        self._append_entries(walk.shard, rows, commands)
        walk.save_position(commands, walk.reached)
        try:
            yield from write_guarded(walk.shard, commands, unchanged)
        except Retryable:
            return False
        self.counter.add(len(rows))
        return True


def remove(store: Store, indexes: Iterable[Index]) -> Op[None]:
    """Delete the sorted sets and buckets of these indexes."""
    for index in indexes:
        for shard in store.shards:
            if names := store.index_keys(index):
                yield from run_on_shard(shard, [("UNLINK", *(shard.prefix + name for name in names))], write=True)
            if start := store.copy_prefix(index):
                yield from remove_keys(shard, start, "hash")


def index_foreign_rows(
    catalog: Catalog, store: Store, comparison: SchemaComparison, counter: ProgressCounter
) -> Op[None]:
    """Put other libraries' rows into the sorted sets, so that queries need not read them all."""
    # `optional` has the fields with defaults that the record says every row has, though these rows may lack them.
    optional, fill = (
        assumed_present_with_default(stored for _, stored in comparison.field_pairs),
        RowUpgrader(store, comparison),
    )

    def index_page(shard: Shard, found: dict[str, Doc]) -> Op[None]:
        """Store again those of the rows that are not indexed, which indexes them."""
        unindexed = [k for k, doc in found.items() if not store.is_indexed(doc) and store.key_of(doc.data) == k]
        timed = yield from fetch_with_deadlines(shard, unindexed)
        rows = {key: doc for key, (doc, _) in timed.items()}

        def prepared_document(key: str, doc: Doc) -> Doc | None:
            """Return the row with its defaults and its deadline, or None if it has changed since it was read."""
            seen, deadline = timed[key]
            if doc.text != seen.text:  # its time to live may have changed too
                return None
            if any(lacks_field(doc.data, field) for field in optional):
                doc = fill({key: doc}).get(key, doc)
            return store.edited(doc, {document.EXPIRES: deadline} if deadline > 0 else {})

        try:
            yield from update_rows(catalog, shard, rows, rewrite=prepared_document)
            counter.add(len(rows))
        except (IntegrityError, SchemaError):  # such a row stays as it is, and check() reports it
            if len(rows) > 1:
                for key in rows:
                    yield from index_page(shard, {key: rows[key]})

    if (yield from search_index.count_foreign_rows(store)) is None:
        yield from search_index.create(store, store.record.search_index_name)
    if (yield from search_index.count_foreign_rows(store)):
        yield from scan_rows(store, index_page)
