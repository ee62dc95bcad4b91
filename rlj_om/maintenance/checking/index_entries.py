"""Compares the entries that a table's indexes hold with those that its rows call for, and corrects them in a repair.

A `Store` knows where a table's rows and indexes are, and a `Shard` is one partition of it. An index is a sorted set, or
a bucket: a hash that lists one parent's children, with a copy of each small one. Every member ends with a row's key.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from rlj_om.backends.commands import Commands, chunks
from rlj_om.backends.search.json_rows import parse_expiry_member
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import (
    PendingCalls,
    StepSizer,
    run_on_shard,
    scan_items,
    scan_keys,
    scan_members,
    start_on_shard,
)
from rlj_om.catalog.tables import Catalog
from rlj_om.maintenance.steps.jobs import (
    Progress,
    ProgressCounter,
    belongs_in_shard,
    update_rows,
)
from rlj_om.maintenance.steps.scratch import (
    EXCUSED,
    EXPECTED,
    FOUND,
    CollectionComparison,
    ScratchDatabase,
)
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import key_in
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import read_server_time
from rlj_om.scripts.constants import REPORTED_SCORE
from rlj_om.wire.effects import Op

IndexEntry = tuple[str, str]  # the name of a sorted set or bucket, and a member or field of it
Report = Callable[[str, str, str, bool], None]  # takes a row's key, a kind, a message, and whether it was repaired

_SLACK_MS = 2000  # our idea of the server's time is that close
_BUCKETS = ""  # they are compared together, under this name


def _entries_listed_for_expiry(members: Iterable[str]) -> set[IndexEntry]:
    """Return the index entries that members of the search backend's expiry set list.

    Those entries are removed only some time after their rows expire.
    """
    return {entry for member in members for entry in parse_expiry_member(member)[1]}


class EntryCheck:
    """Checks one table's sorted sets and buckets, beside live writers.

    Rows change while they are scanned, so each suspect is read again, at one instant with its index entry.

    What is compared of an entry is its member if its score is 0, and otherwise (name, member, a hash of what it holds).
    """

    def __init__(
        self,
        catalog: Catalog,
        table: Table,
        store: Store,
        repair: bool,
        progress: Progress | None,
        scratch: ScratchDatabase,
        report: Report,
    ) -> None:
        self.catalog = catalog
        self.store = store
        self.repair = repair
        self._report = report
        self.entry_counter = ProgressCounter(progress, f"Checking the indexes of {table.name}")
        self.began = 0  # when the check began, in milliseconds by the server's clock
        # The names of the sorted sets, with that of the rows' deadlines, and the prefixes of the buckets' names.
        self.sets = {*store.sorted_sets(), store.expiry}
        self.buckets = tuple(filter(None, map(store.copy_prefix, store.indexes("bucket"))))
        # Each finds where the entries EXPECTED from the rows differ from those FOUND, unless they are EXCUSED.
        self.comparisons: dict[tuple[Shard, str], CollectionComparison] = defaultdict(
            lambda: CollectionComparison(scratch)
        )

    def begin(self) -> Op[None]:
        """Note the time, before any row is scanned. A row that expires after it may leave entries behind."""
        self.began = yield from read_server_time(self.store.server, self.store.home_prefix)

    def compare(self) -> Op[None]:
        """Read the indexes, once every row has been added, and report each entry that a second look finds wrong."""
        for shard in self.store.shards:
            yield from self._read_indexes(shard)
        for (shard, name), comparison in self.comparisons.items():
            yield from comparison.differences(partial(self._recheck_differences, shard, name))

    def _entries_with_values(self, rows: dict[str, Doc]) -> Iterator[tuple[str, list[tuple[str, str, bytes]]]]:
        """Yield the name of a comparison and the rows' entries that hold a value: a bucket's copy, or a deadline."""
        store = self.store
        if self.buckets:
            yield _BUCKETS, [copy for copy in store.copies_of(rows) if copy[0].startswith(self.buckets)]
        if not store.expires_natively:  # the set of deadlines then lists plain row keys, scored by deadline
            # Looking for the mark in the text spares parsing the rows that have no deadline.
            timed = [(key, doc) for key, doc in rows.items() if document.EXPIRES_MARK in doc.text]
            yield store.expiry, [(store.expiry, key, b"%d" % doc.deadline) for key, doc in timed if doc.deadline]

    def add_expected_entries(self, shard: Shard, rows: dict[str, Doc]) -> None:
        """Add the index entries that these rows should have to the comparisons."""
        for name, members in self.store.members(rows, self.sets):
            self.comparisons[shard, name].add(EXPECTED, members)
        for name, entries in self._entries_with_values(rows):
            self.comparisons[shard, name].add(EXPECTED, [(n, member, hash(held)) for n, member, held in entries])

    def _read_indexes(self, shard: Shard) -> Op[None]:
        """Add the entries that a shard's sorted sets and buckets really hold to the comparisons."""
        for name in self.sets:
            key = shard.prefix + name
            size, zero_scores = yield from run_on_shard(shard, [("ZCARD", key), ("ZCOUNT", key, 0, 0)])
            # Reading by range is quicker than a scan, but is right only if every score is 0.
            if size == zero_scores and name != self.store.expiry:
                yield from self._read_in_order(shard, name)
            else:
                yield from self._scan_entries(shard, "ZSCAN", name)
        yield from self._read_buckets(shard)

    def _scan_entries(self, shard: Shard, command: str, name: str) -> Op[None]:
        """Add the entries of one sorted set or bucket to its comparison, reading them with ZSCAN or HSCAN."""
        # Where Redis removes expired rows itself, a member of the set of deadlines lists its row's index entries.
        lists_expiring_entries = name == self.store.expiry and self.store.expires_natively

        def take(items: dict[str, bytes]) -> Op[None]:
            """Record one page, which maps each member to its score, or to what its bucket holds for it."""
            if lists_expiring_entries:
                self._excuse(shard, _entries_listed_for_expiry(items))
            else:
                found = [member if held == b"0" else (name, member, hash(held)) for member, held in items.items()]
                self.comparisons[shard, name if name in self.sets else _BUCKETS].add(FOUND, found)
            self.entry_counter.add(len(items))
            yield from ()

        return scan_items(shard, command, name, take)

    def _excuse(self, shard: Shard, entries: Iterable[IndexEntry]) -> None:
        """Allow these entries to be in their sorted sets even if their rows are gone."""
        members_by_set: dict[str, list[str]] = defaultdict(list)
        for name, member in entries:
            members_by_set[name].append(member)
        for name, members in members_by_set.items():
            self.comparisons[shard, name].add(EXCUSED, members)

    def _read_buckets(self, shard: Shard) -> Op[None]:
        """Add the entries of a shard's buckets to their comparison. Most are small, so many are read in one call."""
        # A chunk starts at 200 buckets, and follows the size of the replies. One call at a time is left in flight.
        sizer, pending = StepSizer(200), PendingCalls(1)

        def request_first_pages(names: list[bytes]) -> Op[None]:
            """Ask for the first page of each bucket, a chunk at a time, and take in the last chunk's meanwhile."""
            while names:
                chunk, names = names[: sizer.size], names[sizer.size :]
                replies = yield from start_on_shard(shard, [("HSCAN", name, 0, "COUNT", 32) for name in chunk])
                yield from pending.add(take_first_pages(chunk, replies))

        def take_first_pages(names: list[bytes], replies: Op[list[Any]]) -> Op[None]:
            """Record the buckets that fit in one page, and scan the others whole."""
            pages = yield from replies
            sizer.observe([b"".join(items) for _, items in pages])
            found: list[Any] = []
            for full_name, (cursor, items) in zip(names, pages, strict=True):
                name = full_name.decode().removeprefix(shard.prefix)
                if cursor == b"0":  # that page is the whole bucket
                    found += zip(repeat(name), map(bytes.decode, items[::2]), map(hash, items[1::2]))
                else:
                    yield from self._scan_entries(shard, "HSCAN", name)
            self.comparisons[shard, _BUCKETS].add(FOUND, found)
            self.entry_counter.add(len(found))

        for start in self.buckets:
            yield from scan_keys(shard, shard.prefix + start, "hash", request_first_pages)
        yield from pending.finish()

    def _read_in_order(self, shard: Shard, name: str) -> Op[None]:
        """Add the members of a sorted set whose scores are all 0 to its comparison, reading them by range."""

        def take(members: list[bytes]) -> Op[None]:
            self.comparisons[shard, name].add(FOUND, list(map(bytes.decode, members)))
            self.entry_counter.add(len(members))
            yield from ()

        [last] = yield from run_on_shard(shard, [("ZRANGE", shard.prefix + name, -1, -1)])
        if last:  # any later members are from writers
            yield from scan_members(shard, name, (b"-", b"[" + last[0]), StepSizer(2500), take)

    def _expected_entries(self, key: str, doc: Doc | None) -> dict[IndexEntry, bytes]:
        """Return what the indexes should hold for a row, by entry: a member's score, or a bucket's copy."""
        rows = {key: doc} if doc else {}
        entries = {(name, member): b"0" for name, members in self.store.members(rows, self.sets) for member in members}
        return entries | {
            (name, member): held for _, own in self._entries_with_values(rows) for name, member, held in own
        }

    def _recheck_differences(self, shard: Shard, name: str, items: list[Any]) -> Op[None]:
        """Take a second look, in chunks, at the items in which a comparison's two sides differ."""
        # An item is a member of the set `name`, or a tuple that starts with its own set's name and its member.
        suspects = dict.fromkeys((name, item) if isinstance(item, str) else item[:2] for item in items)
        for chunk in chunks(list(suspects), 200):
            yield from self._report_and_repair_entries(shard, chunk)

    def _wrong_entries(
        self, shard: Shard, suspects: Sequence[IndexEntry], excuse_expired: bool
    ) -> Op[dict[IndexEntry, tuple[Any, str]]]:
        """Read entries together with their rows, and return the row and the fault for each entry that is wrong.

        `excuse_expired` passes over the entries of expired rows, which are due to be removed.
        """
        store, faults = self.store, {}
        requests: list[Any] = [store.fetch_rows_command(shard, [key_in(member) for _, member in suspects])]
        requests += [
            ("ZSCORE" if name in self.sets else "HGET", shard.prefix + name, member) for name, member in suspects
        ]
        if excuse_expired:
            now = yield from read_server_time(store.server, shard.prefix)
            # Ask for the rows that expired during the check, and for those whose expiry the feed has reported.
            scores = [(self.began - _SLACK_MS, now + _SLACK_MS), (REPORTED_SCORE, REPORTED_SCORE)]
            requests += [("ZRANGEBYSCORE", shard.prefix + store.expiry, low, high) for low, high in scores]
        texts, *held = yield from run_on_shard(shard, requests)
        reclaimed = _entries_listed_for_expiry(map(bytes.decode, held.pop() + held.pop())) if excuse_expired else ()
        for entry, text, found in zip(suspects, texts, held, strict=True):
            doc = Doc(text) if text else None
            wanted = self._expected_entries(key_in(entry[1]), doc).get(entry)
            # A HashModel's fields can expire singly. They then leave the row, but not its copy in a bucket.
            if found and doc and wanted is doc.text and store.record.shape.hashes:
                found, wanted = (document.without_expiring_fields(copy).text for copy in (Doc(found), doc))
            if found != wanted and not (found and entry in reclaimed):
                faults[entry] = (doc, "lacks it" if found is None else "has a stale entry for it")
        return faults

    def _report_and_repair_entries(self, shard: Shard, suspects: Sequence[IndexEntry]) -> Op[None]:
        """Report the suspect entries that are still wrong, and correct them if this is a repair."""
        faults = yield from self._wrong_entries(shard, suspects, excuse_expired=False)
        if faults and self.store.expires_natively:
            faults = yield from self._wrong_entries(shard, list(faults), excuse_expired=True)
        wrong: dict[str, list[IndexEntry]] = defaultdict(list)
        rows = {}
        for entry, (doc, fault) in faults.items():
            key = key_in(entry[1])
            # Indexing a row that is in the wrong partition would not mend it.
            repairable = self.repair and (doc is None or belongs_in_shard(shard, doc))
            self._report(key, "index", f"{shard.prefix}{entry[0]} {fault}", repairable)
            if repairable:
                wrong[key].append(entry)
                rows[key] = doc

        def reindex(key: str, doc: Doc | None, commands: Commands) -> None:
            wanted = self._expected_entries(key, doc)
            for name, member in wrong[key]:
                self._correct_entry(shard, commands, name, member, wanted.get((name, member)))

        if rows:
            yield from update_rows(self.catalog, shard, rows, reindex=reindex)

    def _correct_entry(self, shard: Shard, commands: Commands, name: str, member: str, value: bytes | None) -> None:
        """Append the command that gives an index entry this value, or that removes the entry if the value is None."""
        key = shard.prefix + name
        if name == self.store.expiry:
            if value is None:
                commands.add("ZREM", key).append(member)
            else:
                commands.add("ZADD", key).extend((value, member))
        elif name in self.sets:
            change = self.store.sets.remove if value is None else self.store.sets.add
            change(shard.prefix, commands, name, member)
        elif value is None:
            commands.add("HDEL", key).append(member)
        else:
            commands.add("HSET", key).extend((member, value))
