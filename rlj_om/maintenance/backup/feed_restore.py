"""Puts a dumped feed and its consumers' positions into a restored table, so that replaying it gives that table.

A feed has one Redis stream for each of its `feed_shards`, and a consumer's cursor has a position in each stream. An
entry holds the changes of one write, so a position is an entry's id, with a count if only some of them were read.
`cursors.rank` turns a position or an id into a pair of numbers that can be compared.
"""

from collections.abc import Iterator
from contextlib import closing

import msgspec

from rlj_om.backends import feed
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.store import Shard, Store
from rlj_om.changes import cursors
from rlj_om.maintenance.backup.feed_copies import DumpedEntry, FeedState
from rlj_om.maintenance.steps.jobs import ROWS_PER_SCRIPT, log
from rlj_om.schema.records.document import EXPIRES_MARK, Doc
from rlj_om.scratch_file import temporary_database
from rlj_om.scripts.constants import CONSUMERS, FEED, FEED_TRIMMED, META, POSITION_OF

Batches = Iterator[tuple[Shard, Commands]]

_READ, _PARTLY_READ, _UNREAD = range(3)  # how far a consumer has come with an entry
_BATCH_BYTES = 200_000
_CACHE_KIB = 8000


class FeedFiller:
    """Turns one table's dumped feed into commands. It must be given the table's rows before the feed's entries."""

    def __init__(self, store: Store, state: FeedState) -> None:
        self._store = store
        self._state = state
        self._merger = _StreamMerger(state) if len(state.starts) != len(store.feed_shards) else None
        self._restored_expiring: set[str] = set()
        self._expired: dict[str, tuple[int, Doc]] = {}  # the rows that were left out, each with its dumped stream

    def note_row(self, key: str, doc: Doc, is_restored: bool) -> None:
        """Note a dumped row that has a deadline."""
        if is_restored:
            self._restored_expiring.add(key)
        else:
            self._expired[key] = (0, doc)

    def batches(self, lines: list[bytes]) -> Batches:
        """Yield the commands that put back a page of dumped entries, which are all of one stream."""
        entries = [msgspec.json.decode(line, type=DumpedEntry) for line in lines]
        for entry in entries:
            self._note_expired_rows(entry)
        if self._merger:
            self._merger.add(entries)
        else:
            yield self._batch_of(entries)

    def last_batches(self) -> Batches:
        """Yield the commands for any merged entries, the streams' starts, the consumers and the expired rows."""
        store, places = self._store, self._store.feed_shards
        starts, consumers = self._state.starts, self._state.consumers
        if self._merger:
            yield from map(self._batch_of, self._merger.pages())
            starts, consumers = [cursors.START] * len(places), self._merger.consumers(len(places))
            for name in sorted(self._merger.repeating):
                log.warning("The consumer %r of %s will get some acknowledged changes again.", name, store.name)
        for place, start in zip(places, starts, strict=True):
            commands = Commands()
            commands.add("HSET", place.prefix + META).extend((FEED_TRIMMED, start))
            yield place, commands
        commands = Commands()
        for name, cursor in consumers.items():
            commands.add("HSET", store.home_prefix + CONSUMERS).extend((POSITION_OF + name, cursor))
        yield store.home_shard, commands
        yield from self._deletes_of_expired_rows()

    def _batch_of(self, entries: list[DumpedEntry]) -> tuple[Shard, Commands]:
        """Return the shard of these entries' stream, and the commands that add them under their own ids."""
        commands, place = Commands(), self._store.feed_shards[entries[0].stream]
        for entry in entries:
            commands.add("XADD", place.prefix + FEED, entry.id).extend((entry.key, entry.rows))
        return place, commands

    def _note_expired_rows(self, entry: DumpedEntry) -> None:
        """Follow the rows that the feed leaves with a deadline, since a dump lacks those that Redis had removed."""
        # An entry has three items for each change: the row's key, its old document and its new one.
        items = entry.rows.encode().split(b"\0")
        for key, text in zip(map(bytes.decode, items[::3]), items[2::3], strict=True):
            if EXPIRES_MARK in text and Doc(text).deadline and key not in self._restored_expiring:
                self._expired[key] = (entry.stream, Doc(text))
            elif key in self._expired and self._expired[key][0] == entry.stream:
                del self._expired[key]

    def _deletes_of_expired_rows(self) -> Batches:
        """Yield the commands that add a delete to the feed for each expired row, in the stream that last had it."""
        for number, place in enumerate(self._store.feed_shards):
            deletes = [
                DocChange(key, doc, None)
                for key, (stream, doc) in self._expired.items()
                if number == (0 if self._merger else stream)
            ]
            for some in chunks(deletes, ROWS_PER_SCRIPT):
                commands = Commands()
                feed.add_entries(place.prefix, some, commands)
                yield place, commands


class _StreamMerger:
    """Joins a dump's streams into one, for a table that has another number of them.

    A consumer's one position there must part what it has read from the rest. So the entries that the most consumers
    have read come first, and after that the earliest. That keeps the order within each dumped stream.
    """

    def __init__(self, state: FeedState) -> None:
        self._state = state
        self._dumped = {name: cursors.positions_in(cursor) for name, cursor in state.consumers.items()}
        self._reached = dict.fromkeys(self._dumped, cursors.START)
        self._stopped: set[str] = set()  # the consumers whose first unread change has been passed
        self.repeating: set[str] = set()  # those that have read a later one too
        self._database = temporary_database(_CACHE_KIB)
        self._database.execute("create table entries (unread, milliseconds, number, stream, id, key, rows)")

    def _progress(self, name: str, entry: DumpedEntry) -> int:
        """Return _READ, _PARTLY_READ or _UNREAD: how far the named consumer had come with an entry."""
        position = self._dumped[name][entry.stream]
        if cursors.entry_id(position) == entry.id:
            return _PARTLY_READ if cursors.changes_read(position) else _READ
        return _READ if cursors.rank(entry.id) < cursors.rank(position) else _UNREAD

    def add(self, entries: list[DumpedEntry]) -> None:
        """Set entries aside on disk, each with a measure of how many consumers have yet to read it."""
        for entry in entries:
            unread = sum(self._progress(name, entry) for name in self._dumped)
            values = (unread, *cursors.rank(entry.id), *msgspec.structs.astuple(entry))
            self._database.execute("insert into entries values (?, ?, ?, ?, ?, ?, ?)", values)

    def pages(self) -> Iterator[list[DumpedEntry]]:
        """Yield all the entries for the first stream, with ids that rise, and move the consumers along."""
        page, size, last = list[DumpedEntry](), 0, cursors.rank(cursors.START)
        in_order = "select stream, id, key, rows from entries order by unread, milliseconds, number, stream"
        with closing(self._database):
            for values in self._database.execute(in_order):
                entry = DumpedEntry(*values)
                last = max(cursors.rank(entry.id), (last[0], last[1] + 1))
                new_id = f"{last[0]}-{last[1]}"
                self._move_consumers(entry, new_id)
                page.append(DumpedEntry(0, new_id, entry.key, entry.rows))
                size += len(entry.rows)
                if size > _BATCH_BYTES:
                    yield page
                    page, size = [], 0
        if page:
            yield page

    def _move_consumers(self, entry: DumpedEntry, new_id: str) -> None:
        """Move each consumer past an entry that it has read, unless it has stopped at an earlier, unread one."""
        for name, positions in self._dumped.items():
            progress = self._progress(name, entry)
            if progress != _UNREAD and name in self._stopped:
                self.repeating.add(name)
            elif progress == _READ:
                self._reached[name] = new_id
            elif progress == _PARTLY_READ:  # it keeps its count of the changes read
                self._reached[name] = positions[entry.stream].replace(entry.id, new_id, 1)
            if progress != _READ:
                self._stopped.add(name)

    def consumers(self, streams: int) -> dict[str, str]:
        """Return each consumer's new cursor. One that had missed trimmed changes keeps its own, which is refused."""
        found = {}
        for name, positions in self._dumped.items():
            has_missed_changes = any(
                position != start and cursors.rank(position) <= cursors.rank(start)
                for position, start in zip(positions, self._state.starts, strict=True)
            )
            moved = [self._reached[name], *[cursors.START] * (streams - 1)]
            found[name] = cursors.cursor_of(positions if has_missed_changes else moved)
        return found
