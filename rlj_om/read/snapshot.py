"""Reads any number of pages as of one instant.

The first call to a slot notes where each table's change log stands. Later calls bring the old
versions of the rows changed since. A table as of the instant is its live rows, less those changed,
plus those old versions.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A `Store` is a table as
Redis holds it, with its indexes, and a `Shard` is one partition of that.

A slot is a cluster slot, all of whose shards one script can read. A position is the id of a change log's entry.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import parse_page, without_expired
from rlj_om.backends.store import Shard, Store
from rlj_om.schema.records.document import Doc
from rlj_om.scripts import sources
from rlj_om.scripts.calls import Retryable, run_script
from rlj_om.scripts.read_protocol import ReadProgram, ReadReply, ReadRequest, ShardState, encode
from rlj_om.wire import horizon
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall, Server

BUDGET = 5000  # the work of one script, in small rows


def _offset(position: bytes) -> int:
    """Return the sequence number of a position in a change log."""
    return int(position.partition(b"-")[2])


class PageRequest:
    """One call of the read script, and its reply once that has been received."""

    __slots__ = ("call", "reply", "slot")

    def __init__(self, slot: int, call: ScriptCall) -> None:
        self.slot = slot
        self.call = call
        self.reply: ReadReply | None = None


class Snapshot:
    """A view of some tables as they were when each slot was first read."""

    is_in_transaction = False  # in a transaction, which must recheck what was read: `watch` is to see every page

    def __init__(self, server: Server, slots: dict[int, list[Shard]], distrusts_exclusive_tables: bool = False) -> None:
        self.server = server
        # Whether to look for other libraries' rows even in a table whose model promises that there are none.
        self.distrusts_exclusive_tables = distrusts_exclusive_tables
        self.slots = slots
        self.positions: dict[Shard, bytes] = {}
        self.changed: dict[Shard, set[str]] = {}  # the keys of the changed rows
        self.old_versions: dict[Store, list[bytes]] = {}  # the changed rows as they were at the instant
        self.shards_to_sweep: list[Shard] = []  # those with expired rows to clear away
        # In rows: what looking up scattered keys has cost, and the table's size.
        self.lookup_overhead: dict[Store, tuple[int, int]] = {}
        self._clocks: dict[int, int] = {}
        self._first: dict[int, PageRequest] = {}

    def send(self, slot: int, programs: list[ReadProgram], ahead: bool, **options: Any) -> Op[PageRequest]:
        """Ask the read script for a page. With `ahead` the request is sent now, and otherwise by `receive`.

        Each program is a lookup with its joins. `options` are further fields of the ReadRequest.
        """
        first = self._first.get(slot)
        if first and first.reply is None:  # it fixes the instant, so it must be answered first
            yield from self.receive(first)
        shards = self.slots[slot]
        wires = [dict(shard.wire) if self.distrusts_exclusive_tables else shard.wire_for_reading() for shard in shards]
        if shards[0] in self.positions:  # ask for the changes since the position that is known
            for wire, shard in zip(wires, shards, strict=True):
                wire["since"], wire["changes"] = self.positions[shard].decode(), len(self.changed.get(shard, ()))
        body = ReadRequest(
            wires, programs, options.pop("budget", BUDGET), self.server.is_eviction_check_due(slot), **options
        )
        request = PageRequest(
            slot,
            ScriptCall(
                sources.READ, shards[0].prefix, [encode(body)], brief=False, checks_eviction=body.check_eviction
            ),
        )
        self._first.setdefault(slot, request)
        if ahead:
            yield from self.server.start(request.call)
        return request

    def receive(self, request: PageRequest) -> Op[ReadReply]:
        """Return the script's reply, once every change made before it is known.

        A slot's first reply fixes its instant. A later one brings only so much of the log, so more is asked for until
        the log has been read as far as it stood at that reply.
        """
        if request.reply is not None:
            return request.reply
        slot, shards = request.slot, self.slots[request.slot]
        reply = request.reply = ReadReply._make((yield from run_script(self.server, request.call)))
        states = dict(zip(shards, map(ShardState._make, reply.shards), strict=True))
        for shard, state in states.items():
            shard.remember_index_health(state.health)
            if state.wasted:
                self.lookup_overhead[shard.store] = (
                    self.lookup_overhead.get(shard.store, (0, 0))[0] + state.wasted,
                    state.size or 0,
                )
        if shards[0] not in self.positions:
            if any(shard.store.has_lagging_copy for shard in shards):
                horizon.advance()
            self.positions.update((shard, state.position) for shard, state in states.items())
            self._clocks[slot] = reply.clock
            self.shards_to_sweep += [shard for shard, state in states.items() if state.due]
        else:
            self._record_changes(shards, reply)
        while any(_offset(self.positions[shard]) < _offset(state.position) for shard, state in states.items()):
            more = yield from self.send(slot, [], ahead=False)
            self._record_changes(shards, ReadReply._make((yield from run_script(self.server, more.call))))
        return reply

    def _record_changes(self, shards: list[Shard], reply: ReadReply) -> None:
        """Note the keys that a reply says have changed, and keep the first old version of each.

        `state.changes` has keys and old documents in turn, joined by NUL, up to the position `state.reached`.
        """
        for shard, state in zip(shards, map(ShardState._make, reply.shards), strict=True):
            if state.changes and _offset(state.reached) > _offset(self.positions[shard]):
                self.positions[shard] = state.reached
                changed, old_versions = (
                    self.changed.setdefault(shard, set()),
                    self.old_versions.setdefault(shard.store, []),
                )
                items = state.changes.split(b"\0")
                for key, text in zip(map(bytes.decode, items[::2]), items[1::2], strict=True):
                    if key not in changed:
                        changed.add(key)
                        if without_expired(shard.store, text, self._clocks[shard.slot]):
                            old_versions.append(text)

    def check_covers(self, slots: dict[int, list[Shard]]) -> None:
        """Raise Retryable if a plan has shards that this snapshot lacks, as after a table's record is reloaded."""
        for shard in (shard for shards in slots.values() for shard in shards):
            if shard not in self.slots.get(shard.slot, ()):
                raise Retryable("outdated", shard.prefix)

    def cheaper_plan(self, bound_query: Any, on_server: Any) -> Any:
        """Return the server's plan. A snapshot of cached tables overrides this to offer one that reads from memory."""
        return on_server

    def read_from_memory(self, fetch: Any, tasks: Any, params: Any, take: Any, enough: Any) -> Op[int]:
        """Give the rows of a step whose store `is_in_memory`. Only a snapshot of cached tables has such steps."""
        raise NotImplementedError

    def groups_in_memory(self, fetch: Any, shard: Shard, request: Any) -> Op[list[Any] | None]:
        """Return the summary rows of a step whose store `is_in_memory`, or None if its rows must be read."""
        raise NotImplementedError

    def have_matches_in_memory(self, join: Any, keys: list[Any]) -> list[bool]:
        """Tell for each key whether a join, whose store `is_in_memory`, would find any row by it."""
        raise NotImplementedError

    def watch(self, task: Any, page: bytes, fetch: Any, params: Any) -> None:
        """Do nothing. A transaction's snapshot overrides this to note each page, which its commit must recheck."""

    @property
    def may_summarize(self) -> bool:
        """Whether counts and sums may come from the indexes, in place of rows that `watch` would see."""
        return True

    def watch_summary(self, shard: Shard, request: Any, reply: Any, fetch: Any, params: Any) -> bool:
        """Return True. A transaction's snapshot overrides this to note a summary, and others may refuse it."""
        return True

    def watch_postings(self, shard: Shard, whole_index: Part, parts: list[Part], postings: list[bytes]) -> None:
        """Do nothing. A transaction's snapshot overrides this to note the postings from which a search was counted."""

    def watch_statistics(self, shard: Shard, phrases: Any, totals: Any) -> None:
        """Do nothing. A transaction or a watched query overrides this to note that a search scores rows."""

    @property
    def may_pass_over_rows(self) -> bool:
        """Whether an index's ranks may skip an offset's rows, and sieves drop rows, so that `watch` never sees them."""
        return not self.is_in_transaction

    def limit_sieves(self, program: ReadProgram, fetch: Any, shard: Shard) -> None:
        """Do nothing. A transaction's snapshot overrides this to keep sieves to what its commit can recheck."""

    def watch_verdicts(self, task: Any, fetch: Any, params: Any) -> None:
        """Do nothing. A transaction's snapshot overrides this to note which keys of a page have passed its sieves."""

    def has_replaced_rows(self, fetch: Any, params: Any) -> bool:
        """Tell whether the reader's own transaction has changed or deleted a stored row that this step would find."""
        return False

    def changed_keys(self, shard: Shard) -> list[str] | None:
        """Return the keys of the rows that the indexes do not have as the reader sees them, or None if too many."""
        return list(self.changed.get(shard, ()))

    def changed_keys_for_summary(self, shard: Shard, fetch: Any, params: Any, join_keys: Any) -> list[str] | None:
        """Return `changed_keys`. A transaction's snapshot may leave out rows that the step's summary cannot count."""
        return self.changed_keys(shard)

    def forget(self, task: Any) -> None:
        """Do nothing. A transaction's snapshot overrides this to drop a lookup on which the answer does not rest."""

    def note_unrepeatable_lookup(self) -> None:
        """Do nothing. A transaction's snapshot overrides this, since it may then not recheck by repeating lookups."""

    def own_rows(self, fetch: Any, params: Any, join_keys: Any) -> list[Any]:
        """Return the rows that the reader's own transaction has written, and that this step may want."""
        return []

    def own_changes(self, store: Store) -> list[tuple[Doc | None, Doc | None]]:
        """Return each row that the reader's own transaction has written in a table, as stored and as written."""
        return []

    def parts_left(self, shard: Shard, text: bytes | None) -> list[Part]:
        """Decode the parts of a lookup that the script did not finish.

        The store may replace a part with others, such as a query that has proved to match too many rows.
        """
        parts: list[Part] = msgspec.json.decode(text) if text else []
        return [piece for part in parts for piece in shard.store.resume_parts(part)]

    def rows(self, shard: Shard, page: bytes, parse: Callable[[bytes], list[Any]], key: Any) -> list[Any]:
        """Parse a page, leaving out the rows that had expired by the instant or have changed since."""
        store = shard.store
        rows = parse_page(store, without_expired(store, page, self._clocks.get(shard.slot, 0)), parse)
        if changed := self.changed.get(shard):
            text, plain = store.key_text, store.key_kind.plain
            rows = [row for row in rows if text(plain(key(row))) not in changed]
        return rows
