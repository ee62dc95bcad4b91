"""What an @atomic call does about its rivals, so that every call finishes and few runs are wasted.

In one process, the calls that keep losing the same read queue up, and make it one at a time. Between processes, a call
that keeps losing reserves what it read before it runs again.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from rlj_om.schema.records.document import ANY_EXPIRES_MARK
from rlj_om.transactions.checks import Check
from rlj_om.wire.effects import Acquire, Op
from rlj_om.wire.forks import after_fork
from rlj_om.wire.locks import SharedLock
from rlj_om.write.reservations import RowReservation

# The queue only saves work, so nobody waits long for one caller, who may be waiting for them in turn.
_LONGEST_WAIT_FOR_ONE_CALLER = 1.0  # seconds
_CONTENDED_FOR = 1.0  # seconds after a loss for which more are expected
_TIME_SLICE = 0.005  # seconds for which a caller in a loop keeps its place
_HANDED_ROW_LASTS = 0.005  # seconds


class Loss(NamedTuple):
    """Why a run of a transaction could not commit."""

    subject: Hashable  # the row or the query whose answer had changed; it is equal for callers that make the same read
    failed: Collection[Check]
    all_checks: Collection[Check]  # the checks of all that the run read


class _Queue:
    """The calls of this process that want to make one contended read."""

    def __init__(self, subject: Hashable) -> None:
        self.subject = subject
        self.lock = SharedLock(_TIME_SLICE)
        self.contended_until = 0.0
        self.row: bytes | None = None  # the contended row, as the last caller committed it
        self.row_written_at = 0.0
        self.row_is_reliable = False  # a caller has since the last loss read just what the one before had written

    @property
    def is_over(self) -> bool:
        return self.lock.is_idle and time.monotonic() > self.contended_until


_queues: dict[Hashable, _Queue] = {}
after_fork(_queues.clear)


class Contender:
    """The standing of one @atomic call among its rivals, from its first run to its last."""

    def __init__(self) -> None:
        self.reservation = RowReservation()
        self.was_handed_row = False  # in this run
        self._losses = 0
        self._queue: _Queue | None = None  # the one whose lock it holds
        self._has_waited = False
        self._lost_checks: list[Check] = []
        self._longest_run = 0.0
        self._reservations = 0

    def before_reading(self, subject: Hashable) -> Op[None]:
        """Wait behind the other calls of this process, if the read is a contended one."""
        queue = _queues.get(subject) if _queues else None
        if queue is None or self._has_waited:  # a call that waited twice could be waiting for its own waiter
            return
        if queue.is_over:
            _queues.pop(subject, None)
        else:
            yield from self._wait_in(queue)

    def wait_only_after_losses(self) -> None:
        """Have `before_reading` never wait from now on."""
        self._has_waited = True

    def _wait_in(self, queue: _Queue) -> Op[None]:
        """Wait for a queue's lock, and go on without it if one caller keeps it for too long."""
        self._has_waited = True
        if not queue.lock.try_acquire():
            yield (waiting := Acquire(queue.lock, _LONGEST_WAIT_FOR_ONE_CALLER))
            if not waiting.acquired:
                return
        if _queues.get(queue.subject) is queue:
            self._queue = queue
        else:
            queue.lock.release()

    def handed_row(self, subject: Hashable) -> bytes | None:
        """Return the row that the caller before has just committed, which saves fetching it. The commit rechecks it."""
        queue = self._own_queue(subject)
        if (
            queue
            and queue.row
            and queue.row_is_reliable
            and time.monotonic() < queue.row_written_at + _HANDED_ROW_LASTS
        ):
            self.was_handed_row = True
            return queue.row
        return None

    def note_fetched(self, subject: Hashable, text: bytes | None) -> None:
        """Note whether the fetched row is the one that the last caller committed, so that it can be handed on."""
        if queue := self._own_queue(subject):
            queue.row_is_reliable = text == queue.row

    def _own_queue(self, subject: Hashable) -> _Queue | None:
        """Return the queue whose lock this call holds, if it is the queue for this read."""
        return self._queue if self._queue and self._queue.subject == subject else None

    @property
    def queued_for(self) -> Hashable:
        """The subject of the queue at whose head it stands, if any."""
        return self._queue and self._queue.subject

    def note_commit(self, wrote_subject: bool, row: bytes | None) -> None:
        """Tell the next caller what has become of the contended read."""
        queue = self._queue
        if queue is None:
            return
        if not wrote_subject:  # callers that only read it are not each other's rivals
            _queues.pop(queue.subject, None)
        may_expire = row is not None and ANY_EXPIRES_MARK in row
        queue.row = None if may_expire else row
        queue.row_written_at = time.monotonic()

    def after_loss(self, loss: Loss, run_seconds: float) -> Op[None]:
        """Wait until running the function again is likely to succeed.

        After its first loss, a call waits in this process's queue. If it loses again, or lost at the head of that
        queue, it reserves rows in Redis, which makes other writers of them wait. It asks for twice its longest run,
        and the multiple doubles with each further reservation.
        """
        self._losses += 1
        self._longest_run = max(self._longest_run, run_seconds)
        # The first reservation covers the reads that failed. Any later one covers all that the run read.
        self._lost_checks += loss.all_checks if self._reservations else loss.failed
        self.was_handed_row = False
        rival_is_outside_queue = self._own_queue(loss.subject) is not None
        queue = _queue_for(loss.subject)
        if self._queue is None and not self._reservations:
            yield from self._wait_in(queue)
        if self._losses > 1 or rival_is_outside_queue:
            self._has_waited = True  # those in a queue may be waiting for its reservation
            self._want(self._lost_checks, exactly=self._reservations > 0)
            # The second argument is true only for the first reservation, which lets the processes that lost these
            # rows earlier go first for a few milliseconds each.
            yield from self.reservation.reserve(
                self._longest_run * 2 ** (self._reservations + 1), not self._reservations
            )
            self._reservations += 1

    def _want(self, checks: Sequence[Check], exactly: bool) -> None:
        """Choose the rows to reserve: with `exactly`, all that could fail the checks, else only those they found."""
        self.reservation.wanted.clear()
        for check in checks:
            self.reservation.want(check.shard, check.keys if exactly else check.likeliest_keys())

    def leave(self) -> None:
        """Let the next caller go, once the call has committed or failed for good."""
        self.reservation.stop_renewing()
        queue, self._queue = self._queue, None
        if queue:
            queue.lock.release()


def _queue_for(subject: Hashable) -> _Queue:
    """Return the queue for a read that has just been lost."""
    if subject not in _queues:
        for old in [queue for queue in list(_queues.values()) if queue.is_over]:
            _queues.pop(old.subject, None)
    queue = _queues.setdefault(subject, _Queue(subject))
    queue.contended_until, queue.row_is_reliable = time.monotonic() + _CONTENDED_FOR, False
    return queue
