"""Loads the cached tables of one catalog, and moves them forward together, so that they show one instant.

The follower brings commits as they happen. Only a reader's own round trip proves how recent the copies are, so a
reader makes one whenever the last is older than its table's `max_lag`.
"""

import logging
import math
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary, WeakSet, finalize, ref

from rlj_om.backends.store import Shard, Store
from rlj_om.cache.other_writers import has_unlogged_writes
from rlj_om.cache.shard_copy import ShardCopy
from rlj_om.catalog.tables import Catalog
from rlj_om.follower.following import Subscription, subscribe
from rlj_om.follower.log import Position, ShardChanges, read_changes
from rlj_om.plan.planner import shards_by_slot
from rlj_om.read.measuring import leading_parts, table_sizes
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import Retryable
from rlj_om.scripts.constants import DISTRUST_MS
from rlj_om.scripts.read_protocol import FoundRows, ReadProgram
from rlj_om.wire import horizon
from rlj_om.wire.effects import YIELD_TO_LOOP, Op, Sleep
from rlj_om.wire.forks import after_fork
from rlj_om.wire.server import Server

LOAD_PAGE = 1000  # rows in one step of loading
CHANGE_STEP = 250  # rows that are changed while the lock is held
_PAUSE_BETWEEN_STEPS = 0.0002  # seconds, in which a thread that waits for the lock can take it
_MOST_CHANGED_ROWS = 20_000  # in one catching up. After more, the table is loaded again
_MOST_WRITES = 5 * _MOST_CHANGED_ROWS  # the same, counting a row each time that it was written
_PAUSE_WHEN_TOO_LARGE = 60.0  # seconds
_LONG_LOAD = 0.25  # seconds. A table that took longer to load, and was soon lost, is left on the server for a while
_CLOCK_RATE_MARGIN = 0.999  # the server's clock may run this much faster than ours

log = logging.getLogger("rlj_om.cache")


class TableCopy:
    """The copies of all the shards of one model's table, for one version of its record."""

    def __init__(self, store: Store, table: Table) -> None:
        assert table.cache
        self.store, self.table = store, table
        self.max_lag, self.max_bytes = table.cache.max_lag, table.cache.max_bytes
        self.shards = [ShardCopy(shard, table) for shard in store.shards]
        self.load_models = store.loader(table)
        self.is_loading = False
        self.is_loaded = False
        self.loading_seconds = 0.0
        self.loaded_at = math.inf
        # What is known from the last catching up. The times are by the monotonic clock.
        self.horizon: object = None
        self.confirmed_at = -math.inf
        self.fresh_until = -math.inf
        self._unlogged_write_signs = [shard.unlogged_write_signs for shard in store.shards]
        self._of_all_tenants = _copies.setdefault(table, WeakSet())
        self._of_all_tenants.add(self)

    def is_fresh(self) -> bool:
        """Tell whether the copy may be read without asking the server."""
        return self.horizon is horizon.marker and time.monotonic() < self.fresh_until

    def may_lack_unlogged_writes(self) -> bool:
        """Tell whether rows may have changed with no entry in the change log, as when another library writes them."""
        return any(
            shard.has_other_writer or shard.unlogged_write_signs != signs
            for shard, signs in zip(self.store.shards, self._unlogged_write_signs, strict=True)
        )

    def update_freshness(self, has_backlog: bool) -> None:
        """Work out until when the copy is within its lag, and sure to hold nothing that has expired."""
        until_expiry = min(shard.next_deadline - shard.clock - 1 for shard in self.shards) / 1000
        lifetime = -math.inf if has_backlog else min(self.max_lag, until_expiry * _CLOCK_RATE_MARGIN)
        self.fresh_until = self.confirmed_at + lifetime

    def bytes_left(self) -> int:
        """Return how much more this model's copies, of all tenants, may take. It is negative if they take too much."""
        with lock:
            return self.max_bytes - sum(
                shard.size_with_groups for copy in self._of_all_tenants for shard in copy.shards
            )

    def forget_groups(self) -> None:
        """Free the groups that this model's copies keep, of all tenants. Queries can do without them."""
        with lock:
            for copy in self._of_all_tenants:
                for shard in copy.shards:
                    shard.groups = {}

    def bytes_for_each_row(self) -> float:
        return sum(shard.size for shard in self.shards) / max(sum(len(shard.texts) for shard in self.shards), 1)

    def release(self) -> None:
        """Stop counting the copy's memory, and let no new read use it."""
        self._of_all_tenants.discard(self)
        self.horizon = None


def _load_page(copy: ShardCopy) -> Op[None]:
    """Add the next page of rows to a copy. The changes since its first page will mend what the pages miss."""
    shard, store, sent = copy.shard, copy.shard.store, leading_parts(copy.unread)
    if store.shares_rows and not copy.position:
        [start] = yield from read_changes(store.server, [(shard, None)])
        copy.position, copy.index_version = start.position, start.index_version
    snapshot = Snapshot(store.server, {shard.slot: [shard]})
    request = yield from snapshot.send(shard.slot, [ReadProgram(1, sent, LOAD_PAGE, [])], ahead=False)
    page = FoundRows._make((yield from snapshot.receive(request)).pages[0])
    rows = {store.key_of(doc.data) or "": doc for doc in map(Doc, page.docs)}
    copy.replace(rows, rows)
    copy.position = copy.position or snapshot.positions[shard]
    copy.unread = snapshot.parts_left(shard, page.rest) + copy.unread[len(sent) :]


def _order_of(position: Position) -> tuple[int, ...]:
    return tuple(map(int, position.split(b"-")))


def _merged(earlier: ShardChanges | None, later: ShardChanges) -> ShardChanges:
    """Join two consecutive reports on a shard. If they come to too many rows, the result counts as missed."""
    if earlier is None:
        return later
    rows = {**earlier.rows, **later.rows}
    old_rows = [*earlier.old_rows, *later.old_rows]
    if earlier.has_gap or later.has_gap or len(rows) > _MOST_CHANGED_ROWS or len(old_rows) > _MOST_WRITES:
        return later._replace(rows={}, old_rows=(), has_gap=True)
    return later._replace(rows=rows, old_rows=old_rows)


class _Listener:
    """Passes to a mirror what the follower tells of its copies, whenever that adds up to one instant."""

    def __init__(self, mirror: "Mirror", generation: int) -> None:
        self._mirror = ref(mirror)  # the follower must not keep an idle tenant's rows alive
        self._generation = generation
        self.subscription: Subscription | None = None
        self.since: dict[Shard, Position] = {}
        self._pending: dict[Shard, ShardChanges] = {}
        self._index_versions: dict[Shard, int | None] = {}  # as of `since`, for the shards that have had news

    def __call__(self, news: list[ShardChanges]) -> None:
        """Gather the follower's changes, and hand them to the mirror once the follower has caught up."""
        for change in news:
            self._pending[change.shard] = _merged(self._pending.get(change.shard), change)
        mirror, subscription = self._mirror(), self.subscription
        if not (mirror and subscription) or subscription.is_behind:
            return
        changes = {shard: ShardChanges(shard, position) for shard, position in subscription.positions.items()}
        changes |= self._pending
        for pause in mirror.take_news(self._generation, self.since, self._index_versions, changes):
            time.sleep(pause.seconds)
        self._index_versions |= {shard: change.index_version for shard, change in self._pending.items()}
        self.since, self._pending = dict(subscription.positions), {}


class Mirror:
    """The copies of one catalog's cached tables."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.copies: dict[Table, TableCopy] = {}
        self.generation = 0  # it changes when a loaded copy joins or leaves
        self.has_backlog = False  # the copies are on their way from one instant to another
        self.is_busy = False  # a caller is applying a long backlog, so the others read from the server
        self._followed_generation = 0
        self._subscriptions: list[Subscription] = []  # at most one
        self._paused_until: dict[Table, float] = {}
        self._row_bytes_when_too_large: dict[Table, float] = {}
        finalize(self, _close_all, self._subscriptions)

    def fresh_copy(self, table: Table, version: int) -> TableCopy | None:
        """Return a table's copy, if it is for this version of the record and need not catch up. Hold the lock."""
        copy = self.copies.get(table)
        return copy if copy and copy.is_fresh() and copy.store.record.version == version else None

    def loaded_copy(self, store: Store, table: Table) -> Op[TableCopy | None]:
        """Return a table's copy, loading it if need be, or None if reads must go to the server for now.

        A load that is cancelled is taken up by the next reader.
        """
        with lock:
            copy = self.copies.get(table)
            if copy and copy.store.record.version != store.record.version:
                self._drop(copy)
                copy = None
            if copy and copy.is_loaded:
                return copy
            is_paused = time.monotonic() < self._paused_until.get(table, 0)
            if is_paused or store.record.converting_to or (copy and copy.is_loading):
                return None
            copy = self.copies[table] = copy or TableCopy(store, table)
            copy.is_loading = True
        started = time.monotonic()
        try:
            yield from self._load(copy)
        except Retryable:
            self._drop(copy)
            raise
        finally:
            copy.is_loading = False
            copy.loading_seconds += time.monotonic() - started
        return copy if copy.is_loaded else None

    def _is_still_too_large(self, copy: TableCopy) -> Op[bool]:
        """Tell by its number of rows whether a table that did not fit would still not, which spares loading it."""
        row_bytes = self._row_bytes_when_too_large.get(copy.table)
        if row_bytes is None:
            return False
        [rows] = yield from table_sizes(Snapshot(self.server, shards_by_slot([copy.store])), [copy.store])
        if rows * row_bytes > copy.bytes_left():
            return True
        self._row_bytes_when_too_large.pop(copy.table, None)
        return False

    def _load(self, copy: TableCopy) -> Op[None]:
        """Load a table page by page. Give it up if it proves too large, or another library writes it."""
        if (yield from self._is_still_too_large(copy)):
            self._drop(copy)
            self._paused_until[copy.table] = time.monotonic() + _PAUSE_WHEN_TOO_LARGE
            return
        for shard in copy.shards:
            while shard.unread:
                yield from _load_page(shard)
                if self._drop_if_too_large(copy) or self._drop_if_written_by_others(copy):
                    return
                yield YIELD_TO_LOOP
        with lock:
            if self.copies.get(copy.table) is copy:
                copy.is_loaded, copy.loaded_at = True, time.monotonic()
                self.generation += 1

    def _drop(self, copy: TableCopy) -> None:
        """Forget a copy. Reads that are under way keep their views of it."""
        with lock:
            copy.release()
            if self.copies.get(copy.table) is copy:
                del self.copies[copy.table]
                if copy.is_loaded:
                    self.generation += 1
                    _close_all(self._subscriptions)

    def _drop_if_too_large(self, copy: TableCopy) -> bool:
        """Drop a copy that is over `max_bytes` even without its kept groups, and pause its loading. Tell if so."""
        if copy.bytes_left() >= 0:
            return False
        copy.forget_groups()
        if copy.bytes_left() >= 0:
            return False
        self._row_bytes_when_too_large[copy.table] = copy.bytes_for_each_row()
        self._drop(copy)
        self._paused_until[copy.table] = time.monotonic() + _PAUSE_WHEN_TOO_LARGE
        log.warning(
            "%s at %s* does not fit in its Cache(max_bytes=%d), so it is read from the server.",
            *(copy.table.name, copy.store.record.prefix, copy.max_bytes),
        )
        return True

    def _drop_if_written_by_others(self, copy: TableCopy) -> bool:
        """Forget a copy that another library may have outdated. If one has, the server answers until the next audit."""
        if not copy.may_lack_unlogged_writes():
            return False
        self._drop_lost(copy)
        if any(shard.has_other_writer for shard in copy.store.shards):
            self._paused_until[copy.table] = time.monotonic() + DISTRUST_MS / 1000
        return True

    def _drop_lost(self, copy: TableCopy) -> None:
        """Forget a copy whose changes are unknown. Under a flood of writes, loading must not take all the time."""
        self._drop(copy)
        now, pause = time.monotonic(), 4 * copy.loading_seconds
        if copy.loading_seconds > _LONG_LOAD and now < copy.loaded_at + pause:
            self._paused_until[copy.table] = now + pause
        log.info("The cached copy of %s has missed some changes, and will be loaded again.", copy.table.name)

    def _members(self) -> list[TableCopy]:
        return [copy for copy in self.copies.values() if copy.is_loaded]

    def _follow(self, members: list[TableCopy], generation: int) -> Op[None]:
        """Have the follower bring the commits to these copies, in place of those that it followed before."""
        self._followed_generation = generation
        listener = _Listener(self, generation)
        try:
            shards = [shard.shard for copy in members for shard in copy.shards]
            subscription = yield from subscribe(self.server, shards, listener)
        except Retryable:  # catching up will find which copy is outdated
            return
        listener.since, listener.subscription = dict(subscription.positions), subscription
        with lock:
            if generation == self.generation:
                _close_all(self._subscriptions)
                self._subscriptions.append(subscription)
            else:
                subscription.close()

    def catch_up(self, catalog: Catalog, others: Sequence[Shard]) -> Op[list[ShardChanges] | None]:
        """Bring every copy up to the present. Return what the same instant is for the other shards, then the copies'.

        Return None if the set of copies has changed meanwhile, so that the caller must look again.
        """
        with lock:
            members, generation = self._members(), self.generation
            shards = [shard for copy in members for shard in copy.shards]
            wanted: list[tuple[Shard, Position | None]] = [(shard, None) for shard in others]
            wanted += [(shard.shard, shard.position) for shard in shards]
            index_versions = [shard.index_version for shard in shards]
        if members and self._followed_generation != generation:
            yield from self._follow(members, generation)
        marker, asked_at = horizon.marker, time.monotonic()
        changes = yield from read_changes(self.server, wanted)
        while not all(change.is_current or change.has_gap for change in changes):
            marker, asked_at = horizon.marker, time.monotonic()
            wanted = [
                (shard, None if since is None or change.has_gap else change.position)
                for (shard, since), change in zip(wanted, changes, strict=True)
            ]
            changes = list(map(_merged, changes, (yield from read_changes(self.server, wanted))))
        for change in changes:
            if change.has_new_record:
                catalog.forget(change.shard.prefix)
        own = dict(zip(shards, changes[len(others) :], strict=True))
        for shard, index_version in zip(shards, index_versions, strict=True):
            if has_unlogged_writes(index_version, own[shard]):
                own[shard] = own[shard]._replace(has_gap=True)
                shard.shard.remember_index_health(b"{}")  # with no clean audit to go by, the next script makes one
        with lock:
            for copy in members:
                if not self._drop_if_written_by_others(copy) and any(own[shard].has_gap for shard in copy.shards):
                    self._drop_lost(copy)
            if generation != self.generation:
                return None
            self._add_to_backlog(members, own)
            for copy in members:
                if asked_at > copy.confirmed_at:
                    for shard in copy.shards:
                        shard.clock = own[shard].clock
                    copy.confirmed_at, copy.horizon = asked_at, marker
            is_done = self._apply_one_step()
        if not is_done:
            yield from self._apply_the_rest()
        return None if generation != self.generation or any(change.has_new_record for change in changes) else changes

    def take_news(
        self,
        generation: int,
        since: Mapping[Shard, Position],
        index_versions: Mapping[Shard, int | None],
        news: Mapping[Shard, ShardChanges],
    ) -> Iterator[Sleep]:
        """Apply the commits that the follower has seen after `since`, when the indexes had these versions.

        If they leave a gap, or another library may have written too, a reader will see to that.
        """
        with lock:
            members = self._members()
            if generation != self.generation:
                return
            if any(change.has_gap for change in news.values()):  # the next reader mends that, and subscribes again
                self._followed_generation = 0
                _close_all(self._subscriptions)
                return
            shards = [shard for copy in members for shard in copy.shards]
            for shard in shards:
                start, change = since[shard.shard], news[shard.shard]
                if _order_of(start) > _order_of(shard.position):
                    return
                if change.index_version is not None and _order_of(change.position) > _order_of(shard.position):
                    version = shard.index_version if start == shard.position else index_versions.get(shard.shard)
                    if version is None or has_unlogged_writes(version, change):
                        return
            self._add_to_backlog(members, {shard: news[shard.shard] for shard in shards})
            if self._apply_one_step():
                return
        yield from self._apply_the_rest()

    def _add_to_backlog(self, members: Iterable[TableCopy], changes: Mapping[ShardCopy, ShardChanges]) -> None:
        """Note what takes each copy to the instant of the changes, unless another thread has taken it further."""
        try:
            for copy in members:
                for shard in copy.shards:
                    change = changes[shard]
                    if change.position != shard.position and _order_of(change.position) > _order_of(shard.position):
                        shard.waiting.update(change.rows)
                        shard.position, shard.index_version = change.position, change.index_version
        except BaseException:  # such as Ctrl-C, which would leave half a commit
            self.clear()
            raise

    def _apply_one_step(self) -> bool:
        """Apply a little of the backlog, and return whether none is left. The lock must be held.

        Until none is left, no new read uses any of the copies, since they may hold half a commit.
        """
        members, left = self._members(), CHANGE_STEP
        try:
            for copy in members:
                growth = 0
                for shard in copy.shards:
                    if left and shard.has_backlog:
                        size = shard.size_with_groups
                        left -= shard.work_off(left)
                        growth += shard.size_with_groups - size
                if growth > 0:
                    self._drop_if_too_large(copy)
        except BaseException:
            self.clear()
            raise
        self.has_backlog = any(shard.has_backlog for copy in members for shard in copy.shards)
        for copy in members:
            copy.update_freshness(self.has_backlog)
        return not self.has_backlog

    def _apply_the_rest(self) -> Generator[Sleep, None, None]:
        """Apply the backlog in steps, unless another caller is doing so. If cancelled, the next reader goes on."""
        with lock:
            if self.is_busy:
                return
            self.is_busy = True
        try:
            is_done = False
            while not is_done:
                yield Sleep(_PAUSE_BETWEEN_STEPS)
                with lock:
                    is_done = self._apply_one_step()
        finally:
            self.is_busy = False

    def clear(self) -> None:
        """Forget every copy."""
        for copy in list(self.copies.values()):
            self._drop(copy)


def _close_all(subscriptions: list[Subscription]) -> None:
    while subscriptions:
        subscriptions.pop().close()


lock = threading.RLock()  # held to change or read any copy, and never during I/O
_mirrors: WeakKeyDictionary[Catalog, Mirror] = WeakKeyDictionary()
_copies: WeakKeyDictionary[Table, WeakSet[TableCopy]] = WeakKeyDictionary()


def mirror_of(catalog: Catalog) -> Mirror:
    """Return the mirror of a catalog's tables, which lasts as long as the catalog."""
    mirror = _mirrors.get(catalog)
    if mirror is None or mirror.server is not catalog.server:
        mirror = _mirrors[catalog] = Mirror(catalog.server)
    return mirror


def _forget_parents_copies() -> None:
    """Start afresh in a forked child, since another thread of the parent may have been changing a copy."""
    global lock
    lock = threading.RLock()
    _mirrors.clear()
    _copies.clear()


after_fork(_forget_parents_copies)
