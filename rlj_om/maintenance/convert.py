"""Moves a table to the other backend: stop its writes, copy, verify, switch, and remove the source.

Other libraries do not stop writing. So each row that is copied gets a receipt, which says what the
source held, and a JSON key is removed only if it still holds just that.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import Any

from msgspec.structs import replace

from rlj_om.backends import expiring_fields, keys
from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.choice import indexes_for, optional_indexes
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.pages import models_of
from rlj_om.backends.search.json_rows import SearchStore, parse_expiry_member
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import (
    fetch_rows,
    fetch_with_deadlines,
    remove_keys,
    run_on_shard,
    scan_items,
    scan_row_keys,
    write_guarded,
)
from rlj_om.catalog.set_up import find_bucket_rows_key, on_backend
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError, ServerError, UnreachableError
from rlj_om.maintenance.migrating.differences import Differences
from rlj_om.maintenance.steps import indexing
from rlj_om.maintenance.steps.jobs import KEYS_IN_MEMORY, ROWS_PER_SCRIPT, Progress, ProgressCounter, remove_unchanged
from rlj_om.maintenance.steps.scratch import ScratchDatabase
from rlj_om.maintenance.steps.violations import ViolationFinder
from rlj_om.read.seen import SeenKeys
from rlj_om.schema.documents.reasons import same
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import FORMAT, Backend, Data, Index, TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import read_server_time
from rlj_om.scripts.constants import FEED_EXPIRING
from rlj_om.wire.effects import Op
from rlj_om.write.carried_over import with_carried_over
from rlj_om.write.expiry import sweep_fields, sweep_members

_RECEIPTS = "rlj:copied"


def convert(catalog: Catalog, table: Table, backend: Backend, progress: Progress | None) -> Op[int]:
    """Move a table to a backend, and return the number of rows moved.

    Each step follows from the table's record, so a conversion that was stopped can be run again.
    """
    conversion = _Conversion(catalog, table, backend, progress)
    while (yield from catalog.with_retries(conversion.step)):
        continue
    if conversion.failure:
        raise conversion.failure
    if changed := sorted(conversion.changed_by_others):
        raise SchemaError(
            f"{table.name} is now on {backend}, but another program wrote or deleted {len(changed):,} of its JSON "
            f"keys during the conversion, such as {', '.join(changed[:5])}. The table does not show those changes, "
            "and the keys were left alone. Make the changes again through rlj_om, and delete the keys."
        )
    return conversion.moved


def _stable_part(store: Store, doc: Doc) -> Doc:
    """Return the part of a row that cannot change while writes are refused, which leaves out fields that expire."""
    # `shape.hashes` means that the table is a HashModel's, the only kind whose single fields can expire.
    return document.without_expiring_fields(doc) if store.record.shape.hashes else doc


def _receipt(store: Store, doc: Doc, deadline: int) -> bytes:
    """Return the receipt for a copied row: its backend, a digest of its contents, and its deadline."""
    return (
        f"{store.record.backend} {hashlib.sha256(_stable_part(store, doc).text).hexdigest()[:24]} {deadline}".encode()
    )


def _cannot_have_expired(receipt: bytes, now: int) -> bool:
    """Return whether the row that a receipt is for cannot have expired yet."""
    # Both times are in milliseconds by the server's clock. A row that never expires has the deadline -1.
    deadline = int(receipt.rpartition(b" ")[2])
    return deadline <= 0 or deadline > now + 1000


def _search_index_names(record: TableRecord) -> tuple[str, ...]:
    """Return the name of the record's RediSearch index in a tuple, which is empty if it has none."""
    return (record.search_index_name,) if record.search_index_name else ()


class _Conversion:
    """Takes a table through the stages of a conversion, one step at a time."""

    def __init__(self, catalog: Catalog, table: Table, backend: Backend, progress: Progress | None) -> None:
        self.catalog = catalog
        self.table = table
        self.backend = backend
        self.progress = progress
        self.moved = 0
        self.failure: Exception | None = None
        self.changed_by_others: set[str] = set()

    def step(self) -> Op[bool]:
        """Do the next step that the table's record calls for, and return whether there was one."""
        catalog, table, backend = self.catalog, self.table, self.backend
        catalog.forget(table.prefix)
        store = yield from catalog.ensure_table(table)
        record = store.record
        other = catalog.store_of(on_backend(record, table, "search" if record.backend == "buckets" else "buckets"))
        if record.backend_to_remove:
            yield from self._remove(other)
            yield from catalog.change_record(store, backend_to_remove=None, unused_search_indexes=())
        elif record.converting_to and (self.failure or record.backend == backend):  # it is called off
            yield from catalog.change_record(store, converting_to=None, backend_to_remove=record.converting_to)
        elif self.failure or record.backend == backend:
            return False
        elif not record.converting_to:
            self._refuse_unmigrated(store, record.unused_search_indexes)
            yield from self._refuse_target(store, other)
            yield from catalog.change_record(
                store, converting_to=backend, unused_search_indexes=_search_index_names(other.record)
            )
        else:
            self._refuse_unmigrated(store, ())
            try:
                with closing(ScratchDatabase()) as scratch, closing(SeenKeys(KEYS_IN_MEMORY)) as seen:
                    self.moved = yield from _TableCopier(table, store, other, self.progress, scratch, seen).run()
                if record.feed_lifetime_ms:
                    yield from self._report_rows_left_behind(store)
            except UnreachableError:
                raise
            except (SchemaError, ServerError) as error:  # the table must not stay closed to writes
                self.failure = error
                return True
            new = other.record
            switch = {
                "backend": backend,
                "indexes": new.indexes,
                "search_index_name": new.search_index_name,
                "converting_to": None,
            }
            yield from catalog.change_record(
                store,
                breaks_reads=True,
                backend_to_remove=record.backend,
                unused_search_indexes=_search_index_names(record),
                **switch,
            )
        return True

    def _report_rows_left_behind(self, source: Store) -> Op[None]:
        """Sweep the rows and fields that expired before they could be copied, so that the feed has their changes.

        The target reports each row that it was given. No other call sweeps a table while it is being converted.
        """
        writable = self.catalog.store_of(replace(source.record, converting_to=None))

        def sweep_uncopied(shard: Shard, deadlines: dict[str, bytes]) -> Op[None]:
            row_keys = [parse_expiry_member(member)[0] for member in deadlines]
            if row_keys:
                [receipts] = yield from run_on_shard(shard, [("HMGET", source.home_prefix + _RECEIPTS, *row_keys)])
                uncopied = [member for member, receipt in zip(deadlines, receipts, strict=True) if not receipt]
                yield from sweep_members(self.catalog, shard, uncopied)

        for shard in writable.shards:
            yield from sweep_fields(self.catalog, shard)
            yield from scan_items(shard, "ZSCAN", source.expiry, partial(sweep_uncopied, shard))

    def _refuse_unmigrated(self, store: Store, old_searches: tuple[str, ...]) -> None:
        """Raise SchemaError if the table differs from its model, or has a migration to finish."""
        table, record = self.table, store.record
        differences = Differences(table, store, drop=True, has_foreign_rows=False)
        # These are the constraints and indexes that the table would have after `migrate(drop=True)`.
        rules, wanted = set(differences.rules), set(differences.indexes)
        wanted -= set(optional_indexes(table, record.backend)) - set(record.indexes)
        # `fit.stored` spells an index with the field names in the table's record, rather than the model's.
        if any(differences.comparison.stored(item) != item for item in indexes_for(table, self.backend)):
            raise SchemaError(
                f"{table.name} has other names for indexed fields than its table. Run rlj_om.migrate() first, or "
                "update this program if its models are the older ones."
            )
        indexes_differ = set(record.rules) != rules or set(record.indexes) != wanted
        rows_differ = differences.comparison.retyped or (record.fields and differences.has_row_work)
        is_half_migrated = (
            record.unfinished_rewrite_id
            or record.indexes_being_built
            or record.unproven_rules
            or record.dropped_indexes
            or old_searches
        )
        if indexes_differ or rows_differ or is_half_migrated:
            extra = set(record.rules) - rules or set(record.indexes) - wanted or record.format < FORMAT
            command = f"rlj_om.migrate({'drop=True' if extra or differences.with_new_inner_defaults else ''})"
            raise SchemaError(f"{table.name} has a migration to finish. Run {command} first.")

    def _refuse_target(self, source: Store, target: Store) -> Op[None]:
        """Raise SchemaError if the target backend cannot be used, or its keys already hold something."""

        def refuse(shard: Shard, row_keys: list[str]) -> Op[None]:
            raise _occupied_key_error(self.table, target.location(shard, row_keys[0]))

        if isinstance(target, SearchStore):
            if obstacle := (yield from search_index.probe(source.server, self.table.prefix)):
                raise SchemaError(f"The search backend cannot be used at {source.server}: {obstacle}.")
            yield from scan_row_keys(target, refuse)
            return
        if name := (yield from find_bucket_rows_key(source.server, self.table)):
            raise _occupied_key_error(self.table, name)

    def _remove(self, store: Store) -> Op[None]:
        """Remove all that the backend which is being left holds of the table."""
        foreign_keys = [rule for rule in store.record.rules if rule.parent]
        for name in store.record.unused_search_indexes:
            yield from search_index.drop(store.server, name)
        yield from indexing.remove(store, [Index("bucket", rule.paths) for rule in foreign_keys])
        for shard in store.shards:
            yield from remove_keys(shard, store.folder, kind=None)  # its sorted-set indexes
            deadlines = (shard.prefix + store.expiry, shard.prefix + expiring_fields.set_name(store))
            yield from run_on_shard(shard, [("UNLINK", *deadlines)], write=True)
            # `LARGE` is the sorted set that lists large rows, and `store.expiry` the one that lists rows by deadline.
            if store.record.shape.partitions > 1:  # otherwise the backends share it
                yield from run_on_shard(shard, [("UNLINK", shard.prefix + keys.LARGE)], write=True)
            if isinstance(store, BucketStore):
                yield from run_on_shard(shard, [("UNLINK", shard.prefix + keys.ROWS)], write=True)
        if isinstance(store, SearchStore):
            yield from self._remove_json_rows(store)
            yield from run_on_shard(store.shards[0], [("UNLINK", store.home_prefix + FEED_EXPIRING)], write=True)
        yield from run_on_shard(store.shards[0], [("UNLINK", store.home_prefix + _RECEIPTS)], write=True)

    def _remove_json_rows(self, store: SearchStore) -> Op[None]:
        """Remove the JSON keys that match their receipts, and note those that another program changed."""
        receipts = store.home_prefix + _RECEIPTS

        def remove(shard: Shard, row_keys: list[str]) -> Op[None]:
            """Remove those of the keys that are our own copies, or unchanged since they were copied."""
            rows = yield from fetch_with_deadlines(shard, row_keys)
            [stored_receipts] = yield from run_on_shard(shard, [("HMGET", receipts, *row_keys)])
            ours = {}
            for key, receipt in zip(row_keys, stored_receipts, strict=True):
                if key not in rows:
                    continue
                doc, name = rows[key][0], store.location(shard, key)
                # A receipt starts with the backend that the row was copied from. `is_indexed` means that we wrote it.
                is_copy = receipt and receipt.startswith(b"buckets") and store.is_indexed(doc)
                if is_copy or receipt == _receipt(store, *rows[key]):
                    ours[key] = doc
                elif (yield from run_on_shard(shard, [("EXISTS", name)])) == [1]:  # not if a second convert removed it
                    self.changed_by_others.add(name)
            if ours:
                yield from remove_unchanged(store, shard, ours, ("HDEL", receipts, *ours))

        def note_deleted(left: dict[str, bytes]) -> Op[None]:
            """Note the rows whose receipts are left over, since another program deleted their keys."""
            now = yield from read_server_time(store.server, store.home_prefix)
            gone = [
                key
                for key, receipt in left.items()
                if receipt.startswith(b"search") and _cannot_have_expired(receipt, now)
            ]
            self.changed_by_others.update(store.location(store.shards[0], key) for key in gone)

        yield from scan_row_keys(store, remove)
        yield from scan_items(store.shards[0], "HSCAN", _RECEIPTS, note_deleted)


class _TableCopier:
    """Copies a table's rows to the other backend, and verifies the copies.

    One of the backends is search, so all the keys are on one server.
    """

    def __init__(
        self,
        table: Table,
        source: Store,
        target: Store,
        progress: Progress | None,
        scratch: ScratchDatabase,
        seen: SeenKeys,
    ) -> None:
        self.table = table
        self.source = source
        self.target = target
        self.searched = source if isinstance(source, SearchStore) else target
        self.receipts = source.home_prefix + _RECEIPTS
        self.copying = ProgressCounter(progress, f"Copying {table.name}")
        self.verifying = ProgressCounter(progress, f"Verifying {table.name}")
        self.verified = seen
        # An interval index is right only if none overlap, and another library's rows were never checked.
        self.overlaps = ViolationFinder(source, {}, [r for r in source.record.rules if r.kind == "no_overlap"], scratch)

    def run(self) -> Op[int]:
        """Copy and verify every row, and return their number."""
        if isinstance(self.target, SearchStore):
            yield from search_index.create(self.target, self.target.record.search_index_name)
        yield from scan_row_keys(self.source, self._copy)
        yield from scan_row_keys(self.source, self._verify)
        yield from scan_items(self.searched.shards[0], "HSCAN", _RECEIPTS, self._verify_none_deleted)
        for problem in (yield from self.overlaps.problems()):
            raise SchemaError(f"{problem}, so the table was left as it was. Fix that row, and convert again.")
        return self.verifying.count

    def _models(self, store: Store, docs: list[Doc]) -> list[Any]:
        return models_of(store, store.codec(self.table), docs)

    def _keys_by_target_shard(self, rows: dict[str, Doc]) -> dict[Shard, list[str]]:
        """Group the rows' keys by the target's shard that each row goes to."""
        places = defaultdict(list)
        for key, doc in rows.items():
            places[self.target.shard_of(doc.data)].append(key)
        return places

    def _copy(self, shard: Shard, row_keys: list[str]) -> Op[None]:
        """Copy those of the rows that have no receipt yet, and write their receipts in the same script."""
        source, target = self.source, self.target
        in_use = [("EXISTS", target.location(shard, key)) for key in row_keys if target is self.searched]
        stored_receipts, *taken = yield from run_on_shard(shard, [("HMGET", self.receipts, *row_keys), *in_use])
        for key, receipt, exists in zip(row_keys, stored_receipts, taken, strict=False):
            if exists and not receipt:
                raise _occupied_key_error(self.table, target.location(shard, key))
        rows = yield from fetch_with_deadlines(
            shard, [key for key, receipt in zip(row_keys, stored_receipts, strict=True) if not receipt]
        )
        for key, (doc, _) in rows.items():
            if source.key_of(doc.data) != key:
                raise _occupied_key_error(self.table, source.location(shard, key))
        models = self._models(source, [doc for doc, _ in rows.values()])
        encoded = target.codec(self.table).encode(models, target.document_form)
        docs = {
            key: self._with_deadlines_and_unknown_fields(new, *rows[key])
            for key, new in zip(rows, encoded, strict=True)
        }
        for place, placed in self._keys_by_target_shard(docs).items():
            for chunk in chunks(placed, ROWS_PER_SCRIPT):
                commands = Commands()
                target.write(place, [DocChange(key, None, docs[key]) for key in chunk], commands)
                for key in chunk:
                    commands.add("HSET", self.receipts).extend((key, _receipt(source, *rows[key])))
                yield from write_guarded(place, commands)
        self.copying.add(len(row_keys))

    def _with_deadlines_and_unknown_fields(self, new: Doc, old: Doc, deadline: int) -> Doc:
        """Return the copy, with the old row's deadlines and the fields that this model lacks."""
        # The backends spell a document differently, so the old row is first put into the target's form.
        reformed = document.document_in_form(document.fields_in(old), self.target.document_form)
        new = with_carried_over(self.target.codec(self.table), new, reformed, unknown=True)
        if old.field_deadlines:
            new = document.with_field_deadlines(new, old.field_deadlines)
        return self.target.edited(new, {document.EXPIRES: deadline}) if deadline > 0 else new

    def _unknown_members(self, doc: Doc) -> Data:
        """Return the members of a stored row that the model has no field for."""
        codec = self.table.codec
        # An `open` model takes extra fields, so no member is unknown to it. `own` has the names that it stores.
        return (
            {}
            if codec.allows_extra_fields
            else {name: value for name, value in doc.data.items() if name not in codec.own}
        )

    def _verify(self, shard: Shard, row_keys: list[str]) -> Op[None]:
        """Raise SchemaError if one of these rows has changed since it was copied, or differs from its copy."""
        source, target = self.source, self.target
        timed = yield from fetch_with_deadlines(shard, row_keys)
        [stored_receipts] = yield from run_on_shard(shard, [("HMGET", self.receipts, *row_keys)])
        for key, receipt in zip(row_keys, stored_receipts, strict=True):
            if key in timed and receipt != _receipt(source, *timed[key]):
                raise self._changed_row_error(key)
        rows = {key: _stable_part(source, doc) for key, (doc, _) in timed.items()}
        for place, placed in self._keys_by_target_shard(rows).items():
            copies = {key: _stable_part(target, doc) for key, doc in (yield from fetch_rows(place, placed)).items()}
            now = yield from read_server_time(source.server, shard.prefix)
            for key in placed:
                if key not in copies and _cannot_have_expired(_receipt(source, *timed[key]), now):
                    raise self._changed_row_error(key)
            originals = self._models(source, [rows[key] for key in copies])
            for key, original, copy in zip(copies, originals, self._models(target, list(copies.values())), strict=True):
                if not same(original, copy) or self._unknown_members(rows[key]) != self._unknown_members(copies[key]):
                    raise self._changed_row_error(key)
        yield from self.overlaps.check_page(shard, rows)
        self.verifying.add(len(self.verified.only_new(list(rows), list(rows))))

    def _verify_none_deleted(self, receipts: dict[str, bytes]) -> Op[None]:
        """Raise SchemaError if a row that has a receipt has left the source without having expired."""
        now = yield from read_server_time(self.source.server, self.source.home_prefix)
        # `only_new` leaves the keys that `_verify` did not meet in the source.
        for key in self.verified.only_new(list(receipts), list(receipts)):
            if _cannot_have_expired(receipts[key], now):
                raise self._changed_row_error(key)

    def _changed_row_error(self, key: str) -> SchemaError:
        return SchemaError(
            f"{self.table.name} {key} differs from its copy, so the table was left as it was. "
            "Stop the programs that write to it without rlj_om, and convert again."
        )


def _occupied_key_error(table: Table, where: str) -> SchemaError:
    return SchemaError(
        f"{where} holds something that is not one of {table.name}'s rows, and would be mixed with them or "
        "overwritten, so the table was left as it was. Move it away, and convert again."
    )
