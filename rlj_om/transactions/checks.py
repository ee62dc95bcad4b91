"""The checks by which the server confirms that a transaction's reads still hold, and the calls that run them."""

import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, Doc
from rlj_om.scripts import sources
from rlj_om.scripts.constants import WHOLE_TABLE
from rlj_om.scripts.write_protocol import Recheck, Ticket, TransactionPart, TransactionRequest, encode
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Script, ScriptCall, Server
from rlj_om.write import batches
from rlj_om.write.reservations import LEASE_MS, MOST_KEYS, keys_to_reserve, release
from rlj_om.write.write_script import outcome_of

_HOLD_MS = LEASE_MS
_HOLDS = 10**12  # tickets below this are holds, which go before every write's turn
MOST_WORK = 5000  # of the rechecks in one script, in small rows
_WORK_OF_A_LOOKUP, BYTES_OF_A_SMALL_ROW = 5, 500


class Check:
    """One thing for the server to confirm. `keys` are the only rows that can change its outcome, if that is known."""

    __slots__ = ("_texts", "deadline", "keys", "recheck", "recheck_cost", "rests_on_unread_rows", "shard")

    def __init__(self, shard: Shard, recheck: Recheck, *, rests_on_unread_rows: bool = False) -> None:
        self.shard = shard
        self.recheck = recheck
        self.keys: Sequence[str] = (WHOLE_TABLE,)
        self.recheck_cost = 0  # what running its lookup again costs the server, in small rows
        self.deadline = 0  # when the first of the lookup's rows or fields expires
        self.rests_on_unread_rows = rests_on_unread_rows  # whose expiry could fail it too
        self._texts: Sequence[bytes] = ()  # the lookup's rows, if they are few

    @classmethod
    def of_lookup(cls, shard: Shard, lookup: list[Part], texts: list[bytes], keys: Sequence[str] = ()) -> "Check":
        """Make the check that a lookup still gives just these rows."""
        check = cls(shard, Recheck(lookup, list(map(digest, texts))))
        check.keys = keys or check.keys
        check.recheck_cost = (
            _WORK_OF_A_LOOKUP + max(len(texts), len(keys)) + sum(map(len, texts)) // BYTES_OF_A_SMALL_ROW
        )
        expiring = [Doc(text) for text in texts if ANY_EXPIRES_MARK in text]
        check.deadline = earliest(at for doc in expiring for at in (doc.deadline, *doc.field_deadlines.values()))
        check._texts = texts if len(texts) <= MOST_KEYS and not keys else ()
        return check

    def likeliest_keys(self) -> Sequence[str]:
        """Return the rows whose change is likeliest to fail it: those that it found, if they are few."""
        return [self.shard.store.key_of(Doc(text).data) or WHOLE_TABLE for text in self._texts] or self.keys


def digest(text: bytes) -> str:
    """Return the digest by which a script recognises a text."""
    return hashlib.sha1(text, usedforsecurity=False).hexdigest()


def earliest(deadlines: Iterable[int | None]) -> int:
    """Return the first of some deadlines, or 0 if there is none."""
    return min(filter(None, deadlines), default=0)


class ChecksFailed(Exception):
    """Some checks have failed. Their reads may still give the same answers."""

    def __init__(self, checks: Collection[Check]) -> None:
        self.checks = set(checks)


def by_shard(checks: Iterable[Check]) -> dict[Shard, list[Check]]:
    """Group the checks by the shard on which each runs."""
    groups = defaultdict(list)
    for check in checks:
        groups[check.shard].append(check)
    return groups


def _run(
    server: Server, script: Script, parts: Sequence[tuple[Shard, TransactionPart]], **options: Any
) -> Op[list[Any]]:
    """Run a script once for each slot, all at the same time, and return its result for each part in order."""
    slots: dict[int, list[int]] = defaultdict(list)
    for number, (shard, _) in enumerate(parts):
        slots[shard.slot].append(number)
    calls = []
    for numbers in slots.values():
        request = TransactionRequest([parts[number][1] for number in numbers], **options)
        calls.append(ScriptCall(script, parts[numbers[0]][0].prefix, [encode(request)]))
    yield from server.start_several(calls)
    results: list[Any] = [None] * len(parts)
    for numbers, call in zip(slots.values(), calls, strict=True):
        outcome = yield from outcome_of(server, call)
        for number, reply in zip(numbers, outcome.results, strict=True):
            results[number] = reply
    return results


def run_lookups(
    server: Server, lookups: Sequence[tuple[Shard, list[Part]]], most_bytes: int = 2**53
) -> Op[list[list[bytes]]]:
    """Return the texts of each lookup's live rows. Raise LimitError if those of one take over `most_bytes`."""
    parts = [(shard, TransactionPart(shard.wire, lookup=lookup)) for shard, lookup in lookups]
    return _run(server, sources.TRANSACTION_READ, parts, most_bytes=most_bytes)


def _failed(groups: dict[Shard, list[Check]], replies: list[Any]) -> list[Check]:
    """Return the checks that the replies name, by their numbers from 1 within each shard."""
    return [checks[n - 1] for checks, numbers in zip(groups.values(), replies, strict=True) for n in numbers or ()]


def recheck(server: Server, checks: Iterable[Check]) -> Op[None]:
    """Run checks on the server, and raise ChecksFailed if any fails."""
    groups = by_shard(checks)
    parts = [
        (shard, TransactionPart(shard.wire, rechecks=[check.recheck for check in own])) for shard, own in groups.items()
    ]
    if failed := _failed(groups, (yield from _run(server, sources.TRANSACTION_READ, parts))):
        raise ChecksFailed(failed)


def fit_in_one_script(server: Server, checks: list[Check], most_work: float) -> Op[list[Check]]:
    """Return checks that prove as much as these, and that one short script can run. Raise ChecksFailed if one fails.

    If the lookups are too many, they are run now, a few at a time. What is left is that their tables have not been
    written to since before the first of them, and that none of their rows has expired.
    """
    lookups = [check for check in checks if check.recheck_cost]
    if sum([check.recheck_cost for check in lookups]) <= most_work:
        return checks
    groups = by_shard(lookups)
    # For a part that asks nothing, the script gives the shard's position in its change log, and its first deadline.
    states = yield from _run(
        server, sources.TRANSACTION_READ, [(shard, TransactionPart(shard.wire)) for shard in groups]
    )
    failed: set[Check] = set()
    for some in batches.split_into_batches(lookups, attrgetter("recheck_cost"), len(lookups), MOST_WORK):
        try:
            yield from recheck(server, some)
        except ChecksFailed as failure:
            failed |= failure.checks
    if failed:
        raise ChecksFailed(failed)
    unwritten = []
    for (shard, own), (position, first_deadline) in zip(groups.items(), states, strict=True):
        deadlines = [check.deadline for check in own]
        if any(check.rests_on_unread_rows for check in own):
            deadlines.append(first_deadline)
        unwritten.append(Check(shard, Recheck(position=position.decode(), before=earliest(deadlines))))
    return [check for check in checks if not check.recheck_cost] + unwritten


class ReadLock:
    """A short lock that keeps every writer away from what some checks read. It ends by itself if its holder dies."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._ticket = ""
        self._prefixes: set[str] = set()
        self._lasts = _HOLD_MS
        self._taken_at = 0.0

    def take(self, checks: Iterable[Check]) -> Op[int]:
        """Take the lock, and return for how many milliseconds, or 0 if another transaction holds any part of it."""
        usable_seconds = 0.9 * self._lasts / 1000
        if self._prefixes and time.monotonic() > self._taken_at + usable_seconds:  # the last lock was too short
            self._lasts = min(2 * self._lasts, 16 * _HOLD_MS)
        self._taken_at = time.monotonic()
        self._ticket = self._ticket or str(secrets.randbelow(_HOLDS))
        # A ticket names its holder, and has the milliseconds for which it `lasts`.
        reservation, parts = Ticket(self._ticket, self._lasts), []
        for shard, own in by_shard(checks).items():
            keys = {key for check in own for key in check.keys}
            parts.append((shard, TransactionPart(shard.wire, hold=list(keys_to_reserve(keys)))))
        taken = yield from _run(self._server, sources.RESERVE, parts, turn=reservation, holds=_HOLDS)
        self._prefixes.update(shard.prefix for (shard, _), held in zip(parts, taken, strict=True) if held)
        if all(taken):
            return reservation.lasts
        yield from self.release()
        return 0

    def release(self) -> Op[None]:
        """Give up the lock on every shard where it is held."""
        prefixes, self._prefixes = self._prefixes, set()
        if prefixes:
            yield from release(self._server, prefixes, Ticket(self._ticket, 0))
