"""Clears away what expired rows and fields leave behind, and tells the feed of them. Queries are right without it."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from rlj_om.backends import expiring_fields, feed, keys
from rlj_om.backends.commands import Commands, DocChange
from rlj_om.backends.search.json_rows import parse_expiry_member
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import deadline_commands, deadline_of, run_on_shard
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import LimitError, RljError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import Retryable, record_server_time, run_commands
from rlj_om.scripts.constants import FEED_EXPIRING, FEED_FIELDS
from rlj_om.wire.effects import Op
from rlj_om.write import limits
from rlj_om.write.attempt import Attempt
from rlj_om.write.commit import PipelineRunner, Write
from rlj_om.write.draft import Draft
from rlj_om.write.origins import origin_of
from rlj_om.write.write_script import Findings

_BATCH = 250
_BATCHES = 4  # after one call
_MIN_SWEEP_INTERVAL = 1.0  # seconds until a table is looked at again, so that rows which expire one by one go together
_PAUSE_AFTER_REFUSAL = 60.0  # seconds before trying again where it was refused, as on a replica

_Sweeper = Callable[[Catalog, Shard, list[str]], Write]  # makes the write for some members of a set of deadlines


class _Sweep(Write):
    """A write that deletes some expired rows, and the index entries that they have left."""

    def __init__(self, catalog: Catalog, shard: Shard, members: list[str]) -> None:
        super().__init__(catalog, {shard.store.record.prefix: shard.store})
        self.may_need_memory, self.most_bytes = False, limits.BATCH_BYTES
        self.shard = shard
        self.members = {member: parse_expiry_member(member) for member in members}
        self.copies: dict[str, bytes] = {}  # of the rows that Redis has removed, if the table has a feed

    def run(self, carrier: PipelineRunner | None = None) -> Op[None]:
        store = self.shard.store
        if store.record.feed_lifetime_ms and store.expires_natively:
            row_keys = [key for key, _ in self.members.values()]
            [texts] = yield from run_on_shard(self.shard, [("HMGET", self.shard.prefix + FEED_EXPIRING, *row_keys)])
            self.copies = {key: text for key, text in zip(row_keys, texts, strict=True) if text}
        yield from super().run(carrier)

    def _attempt(self, is_dry_run: bool) -> Attempt:
        """Build an attempt that needs the copies to be still there, so that of two sweeps only one reports a row."""
        attempt, copies = super()._attempt(is_dry_run), self.shard.prefix + FEED_EXPIRING
        for key, text in self.copies.items() if attempt.writing_script else ():
            attempt.script(self.shard).expect(self.shard, (text.decode(), "HGET", copies, key))
        return attempt

    def _raise_if_parent_missing(self, attempt: Attempt, findings: Findings) -> None:
        if any(finding.unmet for finding in findings.values()):  # a sweep expects nothing but its copies
            raise Retryable("swept", self.shard.prefix)

    def fill_draft(self, draft: Draft) -> None:
        for key, _ in self.members.values():  # a write deletes the expired rows that it knows of
            draft.get(self.shard.store, key)

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """Remove the members of the expiry set that are done with, and the index entries that no row has now."""
        shard, store = self.shard, self.shard.store
        for key, text in self.copies.items():
            doc = draft.get(store, key)
            if not doc:
                feed.add_entries(shard.prefix, [DocChange(key, Doc(text), None)], commands(shard))
            if not (doc and doc.deadline):
                commands(shard).add("HDEL", shard.prefix + FEED_EXPIRING).append(key)
        for member, (key, entries) in self.members.items():
            doc = draft.get(store, key)
            if store.expires_natively or not (doc and doc.deadline):
                commands(shard).add("ZREM", shard.prefix + shard.store.expiry).append(member)
            if store.expires_natively and doc and (doc.deadline or 0) > draft.now:
                store.add_deadline(shard, key, doc, commands(shard))  # it has been written since the member was due
            if store.expires_natively and not doc:
                commands(shard).add("ZREM", shard.prefix + keys.LARGE).append(key)
            kept = store.entries(key, doc) if doc else []
            for name, entry in entries:
                if (name, entry) not in kept:
                    store.sets.remove(shard.prefix, commands(shard), name, entry)


class _FieldSweep(Write):
    """A write that stores some rows as they read now, which is without the fields that have expired."""

    def __init__(self, catalog: Catalog, shard: Shard, row_keys: list[str]) -> None:
        super().__init__(catalog, {shard.store.record.prefix: shard.store})
        self.may_need_memory, self.most_bytes = False, limits.BATCH_BYTES
        self.shard, self.row_keys = shard, row_keys

    def _row(self, draft: Draft, key: str) -> Doc | None:
        """Return a live row of ours in this shard, or None. It may have moved to another partition."""
        store = self.shard.store
        doc = draft.get(store, key)
        return doc if doc and store.is_indexed(doc) and store.shard_of(doc.data) is self.shard else None

    def fill_draft(self, draft: Draft) -> None:
        for key in self.row_keys:
            if doc := self._row(draft, key):
                draft.put(self.shard.store, key, doc)

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """Take the rows off the list, which storing them adds them to again if another field is to expire."""
        shard, store = self.shard, self.shard.store
        commands(shard).add("ZREM", shard.prefix + expiring_fields.set_name(store)).extend(self.row_keys)
        if store.record.feed_lifetime_ms and store.expires_natively:
            gone = [key for key in self.row_keys if not self._row(draft, key)]
            commands(shard).add("HDEL", shard.prefix + FEED_FIELDS).extend(gone)


def _due_members(shard: Shard, name: str, count: int) -> Op[tuple[list[str], float | None]]:
    """Return up to `count` members of a set of deadlines that are due, and the seconds until the next, or None."""
    soonest = ("ZRANGE", shard.prefix + name, 0, count, "WITHSCORES")
    found, time_reply = yield from run_commands(shard.store.server, shard.prefix, [soonest, ("TIME",)])
    now = record_server_time(shard.store.server, time_reply)
    waits = [(float(deadline) + 2 - now) / 1000 for deadline in found[1::2]]  # Redis keeps a key to its last moment
    members = [member.decode() for member, wait in zip(found[: 2 * count : 2], waits, strict=False) if wait <= 0]
    return members, waits[len(members)] if len(waits) > len(members) else None


def sweep_members(catalog: Catalog, shard: Shard, members: list[str], sweeper: _Sweeper = _Sweep) -> Op[None]:
    """Clear away the rows of these members of the expiry set, in batches that are small enough."""
    count = _BATCH
    while batch := members[:count]:
        try:
            yield from sweeper(catalog, shard, batch).run()
            members = members[count:]
        except LimitError as refusal:
            count = limits.smaller_batch_size(len(batch), refusal)


def _sweep_due(catalog: Catalog, shard: Shard, name: str, sweeper: _Sweeper, batches: int) -> Op[int]:
    """Sweep up to `batches` batches of what is due in a set of deadlines, schedule the rest, and return the count."""
    swept, wait = 0, None
    while batches:
        members, wait = yield from _due_members(shard, name, _BATCH)
        yield from sweep_members(catalog, shard, members, sweeper)
        swept, batches = swept + len(members), batches - 1
        if wait is None or wait > 0:
            break
    if wait is not None:
        catalog.expect_expiry(shard.store, max(wait, _MIN_SWEEP_INTERVAL) if wait > 0 else 0)
    return swept


def sweep_fields(catalog: Catalog, shard: Shard, batches: int = sys.maxsize) -> Op[None]:
    """Clear away a shard's expired fields, in up to `batches` batches of rows."""
    if expiring_fields.are_swept(shard.store):
        yield from _sweep_due(catalog, shard, expiring_fields.set_name(shard.store), _FieldSweep, batches)


def sweep_shard(catalog: Catalog, shard: Shard, batches: int) -> Op[int]:
    """Clear away up to `batches` batches of a shard's expired fields and rows. Return the number of those rows."""
    if shard.store.record.converting_to:  # a row may have a copy, whose delete would reach the feed a second time
        return 0
    yield from sweep_fields(catalog, shard, batches)
    return (yield from _sweep_due(catalog, shard, shard.store.expiry, _Sweep, batches))


def sweep_table(catalog: Catalog, table: Table) -> Op[int]:
    """Clear away all of a table's expired rows, and return their number."""
    swept = 0

    def attempt() -> Op[None]:
        nonlocal swept
        for shard in (yield from catalog.bind(table)).shards:
            swept += yield from sweep_shard(catalog, shard, batches=sys.maxsize)

    yield from catalog.with_retries(attempt)
    return swept


def sweep(catalog: Catalog, shards: list[Shard]) -> Op[None]:
    """Clear away a few expired rows after a read or a write, without ever making that call fail.

    `shards` are those in which the call noticed the need. With none, it turns to a table whose time has come.
    """
    now = time.monotonic()
    if now < catalog.sweep_after:
        return
    prefix = (
        None
        if shards
        else next((prefix for prefix, when in list(catalog.next_expiry_by_table.items()) if when <= now), None)
    )
    if not (shards or prefix):
        return
    # Meanwhile other threads and tasks leave it to this one.
    catalog.sweep_after, rest = (
        now + _PAUSE_AFTER_REFUSAL,
        0.0,
    )
    try:
        if prefix and catalog.next_expiry_by_table.pop(prefix, None):
            store = yield from catalog.load(prefix)
            shards = store.shards if store else []
        for shard in dict.fromkeys(shards):
            yield from sweep_shard(catalog, shard, batches=max(_BATCHES // len(shards), 1))
    except Retryable as setback:
        catalog.forget(setback.prefix)
    except RljError:
        rest = _PAUSE_AFTER_REFUSAL
    finally:
        catalog.sweep_after = time.monotonic() + rest


def deadlines(store: Store, rows: Sequence[Any]) -> Op[list[int | None]]:
    """Return when each model's row expires, in the server's milliseconds, or None for one that does not."""
    docs = [Doc(text or b"") for text in map(origin_of, rows)]
    if not (store.expires_natively and rows):
        return list(map(deadline_of, docs))
    [shard], values = store.shards, map(store.key_kind.plain, map(rows[0].__table__.key.of, rows))
    [times] = yield from run_on_shard(shard, deadline_commands(shard, list(map(store.key_text, values))))
    return list(map(deadline_of, docs, times))
