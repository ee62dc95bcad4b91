"""A write's turn at busy rows; lua/turns.lua keeps the turns."""

import random
import time
from collections.abc import Iterable
from contextlib import suppress

from rlj_om.backends.store import Shard
from rlj_om.errors import RljError
from rlj_om.scripts import sources
from rlj_om.scripts.calls import ask
from rlj_om.scripts.constants import PATIENT, WHOLE_TABLE
from rlj_om.scripts.write_protocol import Ticket, TransactionPart, TransactionRequest, encode
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import Call, Server

_MOST_KEYS = 32  # past these, the whole table is reserved
_LONGEST_MS = 10_000
_PATIENCE = 1.0  # seconds after which a write of one row insists on its place
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25


def reserved(keys: set[str]) -> set[str]:
    """What to reserve in a shard for these rows."""
    return {WHOLE_TABLE} if len(keys) > _MOST_KEYS or WHOLE_TABLE in keys else keys


def release(server: Server, prefixes: Iterable[str], ticket: Ticket) -> Op[None]:
    """Ends a turn in these shards, where no last script of a write does."""
    with suppress(RljError):  # a turn also ends by itself
        for prefix in prefixes:
            request = TransactionRequest([TransactionPart({"prefix": prefix})], turn=ticket)
            yield from ask(server, Call(sources.HOLD, prefix, [encode(request)]))


class Turn:
    """What a write has lost to other writers so far. One that starts over keeps its turn, and so its place."""

    __slots__ = ("_began", "_number", "_pace", "_patient_until", "_pause", "_stand_in", "losses", "wanted")

    _latest = (0.0, 0.0)  # this process's last pause for one row, and when it began

    def __init__(self) -> None:
        self._stand_in = ""  # the ticket of a write that is being patient
        self._patient_until = 0.0
        self.wanted: dict[str, set[str]] = {}  # by a shard's prefix
        self.losses = 0
        self._number = ""
        self._pause = 0.0
        self._began = time.monotonic()  # the latest attempt
        self._pace = 0.0  # how long an attempt takes

    def want(self, shard: Shard, keys: Iterable[str]) -> None:
        """Has these rows reserved whenever the write must be tried again."""
        if wanted := reserved({*self.wanted.get(shard.prefix, ()), *keys}):
            self.wanted[shard.prefix] = wanted

    def be_patient(self) -> None:
        """For a write of one row, which cannot be in a deadlock: for a while it interrupts no other's turn."""
        if not self._patient_until:
            self._patient_until = time.monotonic() + _PATIENCE
            self._stand_in = str(PATIENT + random.randrange(10**12))

    def lost(self, clock: int) -> None:
        """Notes that an attempt has failed at this time, by the server's clock."""
        self._number = self._number or f"{clock}{random.randrange(1000):03}"
        self.losses += 1
        self._pace, self._began = time.monotonic() - self._began, time.monotonic()

    def wait(self) -> Sleep:
        """Longer each time, so that however many rivals there are, few of them ask at once."""
        now = time.monotonic()
        self.losses -= 1  # its turns were not too short
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE if self._patient_until else 0.03)
        if self._patient_until:  # it goes on from the process's last pause, since the row is likely to be as busy still
            latest, then = Turn._latest
            self._pause = max(self._pause, latest * 0.5 ** (1 + now - then))
            Turn._latest = (self._pause, now)
            self._stand_in = self._stand_in if now < self._patient_until else ""
        pause = random.uniform(0.5, 1) * self._pause
        self._began += pause
        return Sleep(pause)

    def ticket(self) -> Ticket | None:
        if not self._number:
            return None
        lasts = int(50 + 2000 * self._pace) << min(self.losses // 3, 8)
        return Ticket(self._stand_in or self._number, min(lasts, _LONGEST_MS))
