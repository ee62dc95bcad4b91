"""Reserves contended rows for a write that keeps losing races. A reservation is called a turn in the scripts.

The server keeps a turn for a short lease, so a client that dies delays others by less than a second. One that is alive
and needs longer renews the lease from a thread. A ticket names each turn, and the lowest, which is the oldest, wins.
"""

from __future__ import annotations

import hashlib
import os
import random
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from itertools import islice
from typing import Any

from rlj_om.backends.store import Shard
from rlj_om.catalog.scans import unless_refused
from rlj_om.errors import RljError
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.constants import FIRST_PATIENT_TICKET, WHOLE_TABLE
from rlj_om.scripts.write_protocol import Outcome, Ticket, TimeSlot, TransactionPart, TransactionRequest, encode
from rlj_om.wire import blocking
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import MAX_WAIT_SECONDS, ScriptCall, Server

MOST_KEYS = 32  # past these, the whole table is reserved
LEASE_MS = 700  # with a waiting writer's longest pause, this is under a second
_RENEWED_EVERY = 0.2  # seconds
_LONGEST_MS = 20_000  # of a turn, which is less than the other writers will wait
_DEFER_SECONDS = 1.0  # seconds after which a write of one row insists on its place
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_SLOT_MS = 10
_PROCESS = random.SystemRandom().randrange(10**9)  # with the process id, this tells one process from all others

# The turn of the @atomic function that is running. Its autonomous writes must not wait for that.
enclosing_reservation: ContextVar[RowReservation | None] = ContextVar("rlj_om.turn", default=None)


def keys_to_reserve(keys: set[str]) -> set[str]:
    """Return the keys to reserve in a shard for these rows: their own, or the whole table if they are many."""
    return {WHOLE_TABLE} if len(keys) > MOST_KEYS or WHOLE_TABLE in keys else keys


def release(server: Server, prefixes: Iterable[str], ticket: Ticket) -> Op[None]:
    """End a turn in these shards, where no last script of a write does."""
    with suppress(RljError):  # a turn also ends by itself
        for prefix in prefixes:
            yield from _change_turns(server, TransactionPart({"prefix": prefix}), ticket)


def _change_turns(server: Server, part: TransactionPart, ticket: Ticket, waits_for: int | None = None) -> Op[Any]:
    """Run the script that takes, renews or ends a reservation in one shard, and return its result."""
    request = TransactionRequest([part], turn=ticket, holds=waits_for)
    reply = yield from run_script(server, ScriptCall(sources.RESERVE, part.shard["prefix"], [encode(request)]))
    return Outcome._make(reply).results[0]


class RowReservation:
    """The rows that a write has lost to other writers, and its place in the queue for them.

    A write that starts over keeps its reservation, and so its place.
    """

    _last_pause = (0.0, 0.0)  # this process's last pause for one row, and when it began

    def __init__(self) -> None:
        self._deferring_ticket = ""  # the ticket of a write that is being patient
        self._defers_until = 0.0
        self.wanted: dict[str, set[str]] = {}  # by a shard's prefix
        self.losses = 0
        self._servers: dict[str, Server] = {}  # of each shard that it has wanted
        self._may_hold_rows = False
        self._kept_until = 0.0  # while its lease is being renewed, when that is to stop
        self._enclosing = enclosing_reservation.get()
        self._ticket_number = ""
        self._pause = 0.0
        self._began = time.monotonic()  # the latest attempt
        self._attempt_seconds = 0.0  # how long an attempt takes

    def want(self, shard: Shard, keys: Iterable[str]) -> None:
        """Have the rows with these distinct keys reserved whenever the write must be tried again."""
        enough = islice(keys, MOST_KEYS + 1)  # with more, the whole table is reserved
        if wanted := keys_to_reserve({*self.wanted.get(shard.prefix, ()), *enough}):
            self.wanted[shard.prefix] = wanted
            self._servers[shard.prefix] = shard.store.server

    def defer_to_others(self) -> None:
        """Let other writers' turns finish for a while. This is safe for a write of one row, which cannot deadlock."""
        if not self._defers_until:
            self._defers_until = time.monotonic() + _DEFER_SECONDS
            self._deferring_ticket = str(FIRST_PATIENT_TICKET + random.randrange(10**12))

    def note_loss(self, clock: int) -> None:
        """Note that an attempt has failed at this time, by the server's clock."""
        had_ticket = bool(self._ticket_number)
        self._take_number(clock)
        self.losses += 1
        self._attempt_seconds, self._began = time.monotonic() - self._began, time.monotonic()
        if had_ticket:  # the script that failed has reserved what was wanted
            self._note_reserved(self._needed_ms())

    def _take_number(self, clock: int) -> None:
        """Take a ticket number from the server's clock, unless the write has one already."""
        self._ticket_number = self._ticket_number or f"{clock}{random.randrange(1000):03}"

    def wait(self) -> Sleep:
        """Return the pause before the next attempt. It grows each time, so that few rivals ask at once."""
        now = time.monotonic()
        self.losses -= 1  # its turns were not too short
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE if self._defers_until else 0.03)
        if self._defers_until:  # it goes on from the process's last pause, since the row is likely to be as busy still
            latest, then = RowReservation._last_pause
            self._pause = max(self._pause, latest * 0.5 ** (1 + now - then))
            RowReservation._last_pause = (self._pause, now)
            if now >= self._defers_until:
                self._deferring_ticket = ""
        pause = random.uniform(0.5, 1) * self._pause
        self._began += pause
        return Sleep(pause)

    def _needed_ms(self) -> int:
        """Return for how long to reserve the rows, which doubles after every third loss."""
        two_attempts_ms = int(50 + 2000 * self._attempt_seconds)
        doublings = min(self.losses // 3, 8)
        return min(two_attempts_ms * 2**doublings, _LONGEST_MS)

    def _borrowed_ticket(self) -> Ticket | None:
        """Return the ticket of the enclosing @atomic call, if that may be holding rows."""
        lending = self._enclosing
        return Ticket(lending._ticket_number, 0, borrowed=True) if lending and lending._may_hold_rows else None

    def ticket(self) -> Ticket | None:
        """Return the ticket to send with the next attempt, or None if there is nothing to reserve or borrow."""
        if not self._ticket_number:
            return self._borrowed_ticket()
        return self._borrowed_ticket() or Ticket(
            self._deferring_ticket or self._ticket_number, min(self._needed_ms(), LEASE_MS)
        )

    def reserve(self, seconds: float, take_slot: bool) -> Op[None]:
        """Wait until the wanted rows are reserved for about this long, for a function that is to read them again.

        With `take_slot` it first lets the processes that lost the same rows before it have a few milliseconds each.
        Otherwise they would all keep interrupting whichever of them is getting work done.
        """
        if not self.wanted or self._borrowed_ticket():
            return
        first = min(self.wanted)
        self._take_number(self._servers[first].now() or 0)
        self.losses = max(self.losses, 1)
        if take_slot:
            begins_in_ms = yield from unless_refused(self._book_slot(first))
            yield Sleep(min((begins_in_ms or 0) / 1000, _DEFER_SECONDS))
        lasts, began, pause = min(int(50 + 1000 * seconds), _LONGEST_MS), time.monotonic(), _FIRST_PAUSE / 2
        while time.monotonic() < began + MAX_WAIT_SECONDS:
            # At first it waits for any other turn. Then it waits only for older ones, so that the oldest always wins.
            waits_for = (
                FIRST_PATIENT_TICKET
                if time.monotonic() < began + _DEFER_SECONDS + seconds
                else int(self._ticket_number)
            )
            if (yield from unless_refused(self._try_to_reserve(lasts, waits_for))) is not False:
                break
            yield from self.release()
            yield Sleep(random.uniform(0.5, 1) * pause)
            pause = min(2 * pause, 0.03)
        self._began = time.monotonic()

    def _book_slot(self, prefix: str) -> Op[int]:
        """Return in how many milliseconds the slot begins."""
        rows = hashlib.sha256(encode(sorted(self.wanted[prefix]))).hexdigest()[:16]
        part = TransactionPart(
            {"prefix": prefix}, slot=TimeSlot(f"rlj:slot:{rows}", f"{_PROCESS}{os.getpid()}", _SLOT_MS)
        )
        begins_in: int = yield from _change_turns(self._servers[prefix], part, Ticket(self._ticket_number, 0))
        return begins_in

    def _try_to_reserve(self, lasts: int, waits_for: int) -> Op[bool]:
        """Reserve the wanted rows shard by shard, and return False if another writer holds any of them."""
        ticket = Ticket(self._ticket_number, min(lasts, LEASE_MS))
        for prefix, keys in sorted(self.wanted.items()):
            part = TransactionPart({"prefix": prefix}, hold=list(keys))
            if not (yield from _change_turns(self._servers[prefix], part, ticket, waits_for)):
                return False
            self._may_hold_rows = True
        self._note_reserved(lasts)
        return True

    def release(self) -> Op[None]:
        """End the turn in every shard, where no last script of a write has."""
        self.stop_renewing()
        may_hold_rows, self._may_hold_rows = self._may_hold_rows, False
        if may_hold_rows and not self._borrowed_ticket():
            for prefix, server in list(self._servers.items()):
                yield from release(server, [prefix], Ticket(self._deferring_ticket or self._ticket_number, 0))

    def stop_renewing(self) -> None:
        self._kept_until = 0.0

    def _note_reserved(self, milliseconds: int) -> None:
        """Note that rows have been reserved, and have their lease renewed if they are needed for longer than that."""
        self._may_hold_rows = True
        self.stop_renewing()
        if milliseconds > LEASE_MS and not self._borrowed_ticket():
            self._kept_until = time.monotonic() + milliseconds / 1000
            arguments = (weakref.ref(self), self._kept_until)
            with suppress(RuntimeError):  # no more threads can be started
                threading.Thread(target=_keep_renewing, args=arguments, name="rlj-om lease", daemon=True).start()

    def _renew(self, until: float) -> Op[bool]:
        """Return whether the lease has been renewed, and will need that again."""
        left = int(1000 * (until - time.monotonic()))
        if until != self._kept_until or left <= 0:
            return False
        ticket, renewed = Ticket(self._deferring_ticket or self._ticket_number, min(left, LEASE_MS)), 0
        for prefix, server in list(self._servers.items()):
            renewed += yield from _change_turns(server, TransactionPart({"prefix": prefix}, renew=True), ticket)
        return renewed > 0 and left > LEASE_MS


def _keep_renewing(reference: weakref.ref[RowReservation], until: float) -> None:
    """Renew a reservation's lease from this thread, until it ends or its owner has been freed."""
    with suppress(RljError):  # the write then finds out for itself that it has lost its turn, or its server
        while True:
            time.sleep(_RENEWED_EVERY)
            turn = reference()
            if turn is None or not blocking.advance(turn._renew(until)):
                return
            del turn
