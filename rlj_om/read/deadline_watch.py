"""Knows when the rows of a shared table will expire, so that a count need not ask for each row that it rests on.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.

Another library can give a row a time to live, and Redis has no list of such rows. So a watch surveys the table's
deadlines once, and has the server name each key that changes from then on. Only the "suspects" can then have expired:
the rows that have changed since they were last looked at, and those whose deadline has come.

A watch costs the server a little for each write. So it starts only when confirming rows has cost as much as a survey
would, and ends when writes have cost that much more than it has saved. Costs are counted in confirmed rows.
"""

import heapq
import itertools
import math
import threading
import time

from rlj_om.backends.commands import chunks
from rlj_om.backends.store import Shard
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.constants import ROW_IS_GONE
from rlj_om.scripts.read_protocol import DeadlinesArguments, DeadlinesReply, UnreadRows, encode
from rlj_om.wire.effects import Compute, Op
from rlj_om.wire.forks import after_fork
from rlj_om.wire.key_tracking import KeyTracker, TrackingLost
from rlj_om.wire.server import ScriptCall, Server

LEAST_ROWS_TO_START = 10_000  # confirmed by this process, however small the table is
IDLE_SECONDS = 60.0  # after which an unused watch ends
MOST_DEADLINES = 50_000  # that a watch remembers; it ends when the first of the others comes
_KEY_COST = 3  # of hearing that one key has changed
_MOST_CREDIT = 600_000  # which also bounds the suspects
_MOST_GONE_ROWS = _MOST_OTHER_KEYS = 1000
_ROWS_PER_SCRIPT = 2500
_MOST_WATCHES = 8  # in a process, each with a connection and a thread
_LISTEN_SECONDS = 0.5
_SECONDS_AFTER_REFUSAL = 600.0
_WIRE_FIELDS = ("prefix", "version", "key_set", "row_prefix", "row_suffix", "hash_layout")  # what deadlines.lua reads

_open_watches: dict[tuple[Server, str], "DeadlineWatch"] = {}  # by server, and the prefix of the table


class DeadlineWatch:
    """One shard's suspects and deadlines, for as long as one tracking connection lasts.

    A row is named by its member in the sorted set of primary keys.
    """

    def __init__(self, shard: Shard, table_rows: int) -> None:
        """Open the connection, which blocks. Raise TrackingLost if that cannot be done."""
        self.shard = shard
        self._wire = encode({name: shard.wire.get(name, False) for name in _WIRE_FIELDS})
        self._place = (shard.store.server, shard.prefix)
        self._tracker = KeyTracker(shard.store.server.owner(shard.prefix), shard.store.row_key_prefix)
        self._connection_lock = threading.Lock()
        self._other_keys: set[bytes] = set()  # under the table's prefix, and known to be no rows
        self._lock = threading.Lock()  # for all that follows. It is never held during I/O
        self._ended = threading.Event()
        self._suspects: dict[bytes, int] = {}  # each with a number that changes whenever it is suspected again
        self._suspicions = itertools.count()
        self._deadlines: dict[bytes, int] = {}  # never later than a row's real one
        self._soonest: list[tuple[int, bytes]] = []  # the same, as a heap
        self._known_until = math.inf  # the first deadline that there was no room for
        self._survey_from: bytes | None = b"-"  # a bound for ZRANGEBYLEX, or None once every row has been seen
        self._credit = self._full_credit = min(2 * max(table_rows, LEAST_ROWS_TO_START), _MOST_CREDIT)
        self._used_at = time.monotonic()
        if _open_watches.setdefault(self._place, self) is not self:  # another thread has just started one
            self._ended.set()
        try:
            threading.Thread(target=self._listen_until_ended, name="rlj-om deadlines", daemon=True).start()
        except RuntimeError as error:  # no more threads can be started
            self.end()
            self._tracker.close()
            raise TrackingLost from error

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def end(self) -> None:
        """Stop vouching for rows. The watch's thread then closes the connection."""
        self._ended.set()
        if _open_watches.get(self._place) is self:
            _open_watches.pop(self._place, None)
            self.shard.are_deadlines_known = False

    def _listen_until_ended(self) -> None:
        """Take the server's notices between queries, so that they do not pile up there."""
        while not self._ended.wait(_LISTEN_SECONDS) and time.monotonic() - self._used_at < IDLE_SECONDS:
            self._listen()
        self.end()
        with self._connection_lock:
            self._tracker.close()

    def _listen(self) -> None:
        """Suspect each row that has changed up to now, or else end the watch. It blocks."""
        with self._connection_lock:
            if self.has_ended:
                return
            try:
                names = self._tracker.changed_keys(most=self._credit / _KEY_COST)
                members = self._members_of(names)
                with self._lock:
                    self._credit -= _KEY_COST * len(names)
                    self._suspects.update(zip(members, self._suspicions, strict=False))
            except BaseException as error:  # after an interrupt too, some notices may be lost
                self.end()
                if not isinstance(error, TrackingLost):
                    raise

    def _members_of(self, names: list[bytes]) -> list[bytes]:
        """Return the rows among these Redis keys. The table's other keys, which every write changes, are remembered."""
        members = []
        for name in set(names) - self._other_keys:
            if member := self.shard.store.key_set_member(name):
                members.append(member)
            elif len(self._other_keys) < _MOST_OTHER_KEYS:
                self._other_keys.add(name)
        return members

    def _note(self, member: bytes, deadline: int) -> None:
        """Remember what a script has found of a row: that it is gone, or its deadline, or 0 for none."""
        if deadline == ROW_IS_GONE:
            self._suspects[member] = next(self._suspicions)
        elif 0 < deadline < self._deadlines.get(member, self._known_until):
            self._deadlines[member] = deadline
            heapq.heappush(self._soonest, (deadline, member))
            if len(self._soonest) > MOST_DEADLINES:
                self._soonest.sort()  # a sorted list is still a heap
                self._known_until = min(self._known_until, self._soonest[MOST_DEADLINES // 2][0])
                del self._soonest[MOST_DEADLINES // 2 :]
                self._deadlines = {name: due for due, name in reversed(self._soonest)}

    def _suspects_at(self, clock: int) -> list[tuple[bytes, int]]:
        """Return the rows that may have expired by this time of the server's, each with its number."""
        with self._lock:
            while self._soonest and self._soonest[0][0] <= clock:
                _, member = heapq.heappop(self._soonest)
                self._deadlines.pop(member, None)
                self._suspects[member] = next(self._suspicions)
            return list(self._suspects.items())

    def _look_up(self, members: list[bytes], survey_from: bytes = b"", survey_rows: int = 0) -> Op[DeadlinesReply]:
        """Ask for the deadlines of these rows, or else of the survey's next rows."""
        shard = self.shard
        arguments = [
            *DeadlinesArguments(self._wire, survey_from, survey_rows),
            *members,
        ]
        call = ScriptCall(sources.DEADLINES, shard.prefix, arguments, brief=len(members) + survey_rows < 100)
        reply = DeadlinesReply._make((yield from run_script(shard.store.server, call)))
        if reply.server_mark != self._tracker.server_mark:
            self.end()
        return reply

    def _survey(self, rows: int) -> Op[None]:
        """Learn the deadlines of about so many more rows."""
        while rows > 0 and (start := self._survey_from) and not self.has_ended:
            reply = yield from self._look_up([], start, min(rows, _ROWS_PER_SCRIPT))
            with self._lock:
                for member, deadline in zip(reply.members, reply.deadlines, strict=True):
                    self._note(member, deadline)
                if self._survey_from == start:  # or else another caller has gone further
                    self._survey_from = reply.survey_from
            if len(self._suspects) > self._full_credit / _KEY_COST:
                self.end()
            rows -= _ROWS_PER_SCRIPT

    def _count_gone_rows(self, clock: int) -> Op[int]:
        """Look at each suspect, and return how many are gone. The rest are cleared, unless they have changed again."""
        gone = 0
        for suspects in chunks(self._suspects_at(clock), _ROWS_PER_SCRIPT):
            reply = yield from self._look_up([member for member, _ in suspects])
            with self._lock:
                for member, deadline in zip(reply.members, reply.deadlines, strict=True):
                    self._note(member, deadline)
                for member, number in suspects:
                    if self._suspects.get(member) == number:
                        del self._suspects[member]
            gone += reply.deadlines.count(ROW_IS_GONE)
        return gone

    def finds_every_row(self, unread: UnreadRows) -> Op[bool]:
        """Tell whether it is sure that no row in the sorted set of keys had expired when `unread` was counted.

        Until the survey is complete it is not, and each call takes that further, in proportion to its own rows.
        """
        yield from self._survey(2 * unread.rows)
        self._used_at = time.monotonic()
        if self._survey_from:
            return False
        yield Compute(self._listen)
        gone = yield from self._count_gone_rows(unread.clock)
        if (
            gone > _MOST_GONE_ROWS
            or unread.clock >= self._known_until
            or unread.server_mark != self._tracker.server_mark
        ):
            self.end()
        if self.has_ended:
            return False
        self.shard.are_deadlines_known = not gone
        if not gone:
            self._credit = min(self._credit + unread.rows, self._full_credit)
        return not gone


def finds_every_row(shard: Shard, unread: UnreadRows) -> Op[bool]:
    """Ask the shard's watch, as the method of this name does. One is started if the time has come."""
    server, record = shard.store.server, shard.store.record
    watch = _open_watches.get((server, shard.prefix))
    if watch and watch.shard is not shard:  # the catalog has read the table's record again
        if watch.shard.store.record == record:
            watch.shard = shard
        else:
            watch.end()
    if not watch or watch.has_ended:
        shard.are_deadlines_known = False
        has_paid = shard.rows_confirmed_unwatched >= max(unread.table_rows, LEAST_ROWS_TO_START)
        shard.rows_confirmed_unwatched += unread.rows
        is_allowed = time.monotonic() >= server.may_track_keys_from and "key_set" in shard.wire
        if not (has_paid and is_allowed and len(_open_watches) < _MOST_WATCHES):
            return False
        shard.rows_confirmed_unwatched = 0
        yield Compute(lambda: _start(shard, unread.table_rows))
        watch = _open_watches.get((server, shard.prefix))
    return watch is not None and (yield from watch.finds_every_row(unread))


def _start(shard: Shard, table_rows: int) -> None:
    """Start a watch of the shard, or note that the server allows none. It blocks."""
    try:
        DeadlineWatch(shard, table_rows)  # which lists itself
    except TrackingLost:
        shard.store.server.may_track_keys_from = time.monotonic() + _SECONDS_AFTER_REFUSAL


after_fork(_open_watches.clear)
