"""Named consumers of a feed, which keep their position in Redis.

One of several consumers with a name is the active one, by a lease. That only saves work. What makes an effect happen
once is that a position moves only from where it is believed to be, in the same script as the transaction that has the
effect.
"""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rlj_om.backends.commands import Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import run_on_shard
from rlj_om.catalog.tables import Catalog
from rlj_om.changes import cursors
from rlj_om.changes.feed_reader import IDLE_SECONDS, PAUSE_AFTER_FAILURE, FeedReader, store_with_feed
from rlj_om.changes.lease import Lease, PositionMove
from rlj_om.changes.waiting import Exhausted, ItemSource, Wait
from rlj_om.errors import ConflictError, QueryError, ServerError, SnapshotError, UnreachableError
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.constants import CONSUMERS, FEED, POSITION_OF
from rlj_om.scripts.write_protocol import Expectation
from rlj_om.transactions.block import current
from rlj_om.wire.effects import Op
from rlj_om.write import expiry
from rlj_om.write.row_changes import Change

FROM_OLDEST = "oldest"
_STANDBY_SECONDS = 0.2  # between a standby's tries for the lease
_LONGEST_NAME = 200


class _Acknowledgement:
    """The move of a consumer's position past one change, made by itself or as an attachment to a commit.

    A commit calls `bind`, and then has its script confirm the `conditions` and run what `add_commands` gives. Each
    condition is the value that is expected, and then the read that should find it.
    """

    shard: Shard
    conditions: list[Expectation]

    def __init__(self, catalog: Catalog, table: Table, name: str, move: PositionMove) -> None:
        self.catalog = catalog
        self.table = table
        self.name = name
        self.move = move
        self.is_done = False
        self.is_committed = False  # it was done by a transaction

    def bind(self) -> Op[None]:
        """Find the position's shard, and set the conditions: the position is unmoved, and any required entry exists."""
        self.shard = (yield from self.catalog.bind(self.table)).home_shard
        self.conditions = [(self.move.before, "HGET", self.shard.prefix + CONSUMERS, POSITION_OF + self.name)]
        if entry_id := self.move.required_entry:
            self.conditions.append((entry_id, "XRANGE", self.shard.prefix + FEED, entry_id))

    def add_commands(self, commands: Commands) -> None:
        """Add the command that stores the new position."""
        commands.add("HSET", self.shard.prefix + CONSUMERS).extend((POSITION_OF + self.name, self.move.after))

    def raise_if_unmet(self) -> Op[None]:
        """Raise ConflictError if the position has moved, or the feed has lost the entry that the move requires.

        A commit asks this when its script reports an unmet condition, or when it has no script to run.
        """
        entry_id = self.move.required_entry
        read_position = self.conditions[0][1:]  # without the expected value
        entry_reads = [("XRANGE", self.shard.prefix + FEED, entry_id, entry_id)] if entry_id else []
        position, *entries = yield from run_on_shard(self.shard, [read_position, *entry_reads])
        if (position or b"").decode() != self.move.before or not all(entries):
            raise self.conflict()

    def settle(self) -> None:
        """Note that a commit has made the move."""
        self.is_done = self.is_committed = True

    def conflict(self) -> ConflictError:
        """Return the error for a move whose conditions do not hold."""
        return ConflictError(
            f"Another consumer named {self.name!r} has taken over this change of {self.table.name}, an earlier "
            "transaction has acknowledged it, or the server has lost it, so nothing was written. Go on to the next "
            "change.",
            model=self.table.model,
            stale=True,
        )


def _move_past_change(store: Store, before: str, after: str) -> PositionMove:
    """Return the move of a position past a change, to be made only if the feed still has that change's entry.

    A failover or a restore may have taken the entry away since it was read. It is not required if the stored position
    is inside it already. Nor is it if the feed is in a cluster's other slots, which the move's script cannot read.
    """
    is_feed_beside_position = [place.prefix for place in store.feed_shards] == [store.home_prefix]
    if is_feed_beside_position and (entry_id := cursors.entry_id(after)) != cursors.entry_id(before):
        return PositionMove(before, after, entry_id)
    return PositionMove(before, after)


class Consumer(ItemSource[Change[Any]]):
    """The source of the changes that a named consumer has yet to acknowledge."""

    def __init__(self, catalog: Catalog, table: Table, name: str, follow: bool, move_to: str | None) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise QueryError(f"A consumer's name is 1 to {_LONGEST_NAME} printable characters, not {name!r:.60}.")
        if move_to not in (None, FROM_OLDEST):
            cursors.positions_in(move_to)
        self._reader = FeedReader(catalog, table, None, follow)
        self._reader.wake = lambda: self.wake()
        self._name = name
        self._follow = follow
        self._move_to = move_to
        self._needs_sweep = not follow  # a reader that follows sweeps as it waits
        self._lease: Lease | None = None
        self._stored: str | None = None  # the position in Redis, while this consumer is the active one
        self._outstanding: _Acknowledgement | None = None  # that of the change which was given last
        self._lease_checked_at = 0.0

    def close(self) -> None:
        self._reader.close()
        if self._lease and not self._lease.is_from_parent_process:
            self._lease.end()

    def before_poll(self) -> None:
        """Refuse to acknowledge the last change from inside a transaction, which could yet drop its effects."""
        if self._outstanding and not self._outstanding.is_done and current():
            raise QueryError(
                "Asking a consumer for its next change acknowledges the last one, and this transaction could not "
                "take that back. Put the transaction inside the loop, and call change.ack() in it."
            )

    def poll(self) -> Op[Change[Any] | Wait]:
        """Acknowledge the last change and return the next, or wait for one, or for the lease."""
        try:
            return (yield from self._reader.catalog.with_retries(self._next))
        except UnreachableError:
            if not (self._follow and self._lease):
                raise
            return Wait(PAUSE_AFTER_FAILURE)

    def _next(self) -> Op[Change[Any] | Wait]:
        """Make one attempt at `poll`."""
        reader = self._reader
        store = yield from store_with_feed(reader.catalog, reader.table)
        home = store.home_prefix
        if not self._lease or self._lease.is_from_parent_process:
            self._lease, self._stored, self._outstanding = Lease(reader.catalog, home, self._name), None, None
        yield from self._settle_position(self._lease)
        if self._stored is None:
            return Wait(_STANDBY_SECONDS)
        if self._needs_sweep:  # an expired row's delete comes only once it is swept, and the table may be idle
            with suppress(ServerError):  # a server that refuses this can still give the other changes
                yield from expiry.sweep_table(reader.catalog, reader.table)
            self._needs_sweep = False
        try:
            change = yield from reader.next_change()
        except SnapshotError:
            believed, self._stored = self._stored, None
            if (yield from self._lease.hold()) == believed:
                raise
            return Wait(0)  # a failover has taken the position back, with the feed
        is_at_new_start = not self._stored or self._move_to is not None
        if change and is_at_new_start:
            # Store the start first. If this change fails, the next run then gets it again, and `status` shows the lag.
            start = reader.cursor_before_last_change
            believed, self._stored = self._stored, None  # so that a failed call is followed by a look at the position
            self._go_on_from((yield from self._lease.hold(PositionMove(believed, start))), start)
            if self._stored != start:
                return Wait(0)
        self._move_to = None
        if change:
            move = _move_past_change(store, self._stored, change.cursor)
            acknowledgement = _Acknowledgement(reader.catalog, reader.table, self._name, move)
            self._outstanding = acknowledgement
            return replace(change, _acknowledge=partial(self._acknowledge, self._lease, acknowledgement))
        if reader.cursor != self._stored:  # it is new, or has passed over entries that changed no field
            self._go_on_from((yield from self._lease.hold(PositionMove(self._stored, reader.cursor))), reader.cursor)
            return Wait(0)
        if not self._follow:
            yield from self._lease.release()  # the process may end before the thread has done so
            raise Exhausted
        return Wait(IDLE_SECONDS)

    def _settle_position(self, lease: Lease) -> Op[None]:
        """Acknowledge the last change if that is left to do, and learn whether this consumer is the active one."""
        last = self._outstanding
        if last and not last.is_done:
            position = yield from lease.hold(last.move)
            last.is_done = position == last.move.after
            self._go_on_from(position, last.move.after)
        elif self._stored is None or time.monotonic() > self._lease_checked_at + IDLE_SECONDS:
            self._go_on_from((yield from lease.hold()), last.move.after if last else self._stored)
        elif last:
            self._stored = last.move.after
        self._outstanding = None
        if self._move_to and self._stored is not None:
            self._reader.move_to(None if self._move_to == FROM_OLDEST else self._move_to)

    def _go_on_from(self, position: str | None, expected: str | None) -> None:
        """Take the stored position, and move the reader there unless that is where it has got to."""
        self._stored, self._lease_checked_at = position, time.monotonic()
        if position is not None and position != expected:
            self._reader.move_to(position or None)

    @staticmethod
    def _acknowledge(lease: Lease, acknowledgement: _Acknowledgement) -> Op[None]:
        """Move the position past a change: now, or with the commit of the transaction that is open."""
        block = current()
        if block and acknowledgement.is_done and not acknowledgement.is_committed:
            raise QueryError(
                "This change has been acknowledged outside any transaction, by ack() or by asking for the next one. "
                "So it would not come again if this transaction failed. Deal with each change before taking the next."
            )
        if block:  # if an earlier transaction has dealt with the change, this one's commit is refused
            block.attach(acknowledgement.catalog, acknowledgement)
            return
        if acknowledgement.is_done:
            return
        move = partial(lease.hold, acknowledgement.move)
        if (yield from acknowledgement.catalog.with_retries(move)) != acknowledgement.move.after:
            raise acknowledgement.conflict()
        acknowledgement.is_done = True
