"""Reads a table's feed from a cursor on, a page at a time, and waits for more."""

import time
from collections import deque
from typing import Any, NamedTuple

from rlj_om.backends import feed, keys
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import StepSizer, start_on_shard
from rlj_om.catalog.tables import Catalog
from rlj_om.changes import cursors
from rlj_om.changes.entries import EntryReader
from rlj_om.changes.waiting import Exhausted, ItemSource, Wait
from rlj_om.errors import SchemaError, SnapshotError, UnreachableError
from rlj_om.follower.following import Subscription, subscribe
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import FORMAT
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.constants import FEED, FEED_TRIMMED
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write import expiry
from rlj_om.write.row_changes import Change

IDLE_SECONDS = 1.0  # between a waiting reader's looks for expired rows, whose deletes come only once they are swept
PAUSE_AFTER_FAILURE = 0.25
_MOST_ENTRIES = 500  # in a page


class _StoredChange(NamedTuple):
    """One change as the feed has it."""

    stream: int
    position: str  # just after it
    old: bytes
    new: bytes


def store_with_feed(catalog: Catalog, table: Table) -> Op[Store]:
    """Return the table's store, with the feed that its model declares started. Raise SchemaError if it has none."""
    store = yield from catalog.bind(table)
    # Another thread may put a record from before the feed's start back into the catalog, so once may not be enough.
    while not store.record.feed_lifetime_ms:
        catalog.forget(table.prefix)
        if table.feed:
            yield from catalog.related(table)
        store = yield from catalog.bind(table)
        can_start_feed = table.feed and store.record.format == FORMAT
        if not can_start_feed:
            break
    if not store.record.feed_lifetime_ms:
        remedy = "Run rlj_om.migrate()" if table.feed else f"Declare {table.name}.Meta.feed = timedelta(days=7)"
        raise SchemaError(f"{table.name} keeps no feed. {remedy}, and it will have the changes from then on.")
    store.require_exclusive(table, "Meta.feed")
    return store


class FeedReader(ItemSource[Change[Any]]):
    """The source of a table's changes after a cursor. With no cursor it starts at the oldest that is kept."""

    def __init__(self, catalog: Catalog, table: Table, since: str | None, follow: bool) -> None:
        self.catalog = catalog
        self.table = table
        self._follow = follow
        self._store: Store | None = None
        self._subscription: Subscription | None = None
        self._waiting: deque[_StoredChange] = deque()
        self._page_size = StepSizer(_MOST_ENTRIES, first=4)
        self._next_sweep = 0.0
        self.cursor_before_last_change = ""
        self.move_to(since)

    def move_to(self, cursor: str | None) -> None:
        """Go on from another place."""
        self._positions = [] if cursor is None else cursors.positions_in(cursor)
        self._waiting.clear()

    @property
    def cursor(self) -> str:
        """The place up to which it has read, which is empty until it has found the feed's start."""
        return cursors.cursor_of(self._positions)

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()

    def poll(self) -> Op[Change[Any] | Wait]:
        """Return the next change. Past the last one, end or wait."""
        try:
            change = yield from self.next_change()
        except UnreachableError:
            if not (self._follow and self._store):
                raise
            return Wait(PAUSE_AFTER_FAILURE)
        if change is None and not self._follow:
            raise Exhausted
        return change or Wait(IDLE_SECONDS)

    def next_change(self) -> Op[Change[Any] | None]:
        """Return the next change, or None if there is none yet. Entries that change no field are passed over."""
        while True:
            if not self._waiting:
                yield from self.catalog.with_retries(self._read_page)
            if not self._waiting:
                return None
            entry = self._waiting.popleft()
            self.cursor_before_last_change = self.cursor
            self._positions[entry.stream] = entry.position
            if change := self._change_in(entry):
                return change
            yield YIELD_TO_LOOP

    def _change_in(self, entry: _StoredChange) -> Change[Any] | None:
        """Build an entry's change. Raise SchemaError, with the cursor after it, if the model cannot read its rows."""
        assert self._store
        table, reader = self.table, EntryReader(self.table, self._store, cursors.rank(entry.position)[0])
        try:
            return reader.change(entry.old, entry.new, self.cursor)
        except UnreadableDocument as error:
            raise SchemaError(
                f"A change in the feed of {table.name}, from {reader.at:%Y-%m-%d %H:%M:%S} UTC, no longer fits the "
                f"model: {error}. Read it with the model that wrote it, or go on after it, from the cursor "
                f"{self.cursor}.",
                model=table.model,
                value=self.cursor,
            ) from None

    def _read_page(self) -> Op[None]:
        """Fetch the next entries of each stream. A follower first makes sure that it is woken by any later ones."""
        store = yield from store_with_feed(self.catalog, self.table)
        if self._follow:
            if not (self._subscription and self._subscription.is_active):
                self._subscription = yield from subscribe(store.server, store.shards, lambda _: self.wake())
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + IDLE_SECONDS
                yield from expiry.sweep(self.catalog, store.shards)
        places = store.feed_shards
        if self._positions and len(self._positions) != len(places):
            raise self._lost_error()
        positions = self._positions or (yield from self._starts(places))
        replies, count = [], self._page_size.size + 1
        for place, position in zip(places, positions, strict=True):
            page = ("XRANGE", place.prefix + FEED, cursors.entry_id(position), "+", "COUNT", count)
            replies.append((yield from start_on_shard(place, [_trimmed_command(place), page])))
        entries: list[_StoredChange] = []
        ends_of_full_pages = []
        for stream, (position, reply) in enumerate(zip(positions, replies, strict=True)):
            trimmed, page = yield from reply
            entries += self._changes_after(stream, position, trimmed, page)
            if len(page) > 1:
                self._page_size.observe([value for _, (_, value) in page])
            if len(page) == count:
                ends_of_full_pages.append(cursors.rank(page[-1][0].decode()))
        if ends_of_full_pages:  # later changes wait, so that none overtakes an earlier one of a busier stream
            last = min(ends_of_full_pages)
            entries = [entry for entry in entries if cursors.rank(entry.position) <= last]
        self._waiting.extend(sorted(entries, key=lambda entry: cursors.rank(entry.position)))
        self._store, self._positions = store, positions

    def _starts(self, places: list[Shard]) -> Op[list[str]]:
        """Return, for each stream, the position before the oldest entry that it keeps."""
        starts = []
        for place in places:
            [trimmed] = yield from (yield from start_on_shard(place, [_trimmed_command(place)]))
            starts.append(trimmed.decode() if trimmed else cursors.START)
        return starts

    def _changes_after(self, stream: int, position: str, trimmed: bytes | None, page: list[Any]) -> list[_StoredChange]:
        """Return what follows a position in a page that starts there. Raise SnapshotError if some of that is lost."""
        start, last_read = trimmed.decode() if trimmed else cursors.START, cursors.entry_id(position)
        is_in_page = bool(page) and page[0][0].decode() == last_read
        if position != start and not (is_in_page and cursors.rank(position) > cursors.rank(start)):
            raise self._lost_error()
        entries = []
        for raw_id, (_, value) in page:
            entry_id = raw_id.decode()
            if entry_id != position:
                already_read = cursors.changes_read(position) if entry_id == last_read else 0
                entries += _changes_in_entry(stream, entry_id, value)[already_read:]
        return entries

    def _lost_error(self) -> SnapshotError:
        return SnapshotError(
            f"The feed of {self.table.name} no longer reaches back to the cursor {self.cursor}: it is older than "
            "Meta.feed, or is from another table or from writes that the server has lost. Read the table afresh, "
            "and follow the feed from its start.",
            model=self.table.model,
        )


def _changes_in_entry(stream: int, entry_id: str, value: bytes) -> list[_StoredChange]:
    """List an entry's changes. Replacing a row that had expired, and was not yet swept, is a delete and an insert."""
    committed_at = cursors.rank(entry_id)[0]
    pairs = []
    for old, new in feed.documents_in(value):
        pairs += [(old, b""), (b"", new)] if old and new and Doc(old).has_expired(committed_at) else [(old, new)]
    positions = [*(f"{entry_id}.{number}" for number in range(1, len(pairs))), entry_id]
    return [_StoredChange(stream, position, *pair) for position, pair in zip(positions, pairs, strict=True)]


def _trimmed_command(place: Shard) -> tuple[str, ...]:
    return ("HGET", place.prefix + keys.META, FEED_TRIMMED)
