"""What the server must find unchanged for a read to stand, and lua/transaction.lua, which looks without writing."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.scripts import sources
from rlj_om.scripts.constants import WHOLE_TABLE
from rlj_om.scripts.write_protocol import Recheck, Ticket, TransactionPart, TransactionRequest, encode
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Call, Script, Server
from rlj_om.write.turns import release, reserved
from rlj_om.write.write_script import outcome_of

_HOLD_MS = 1000
_HOLDS = 10**12  # tickets below this are holds, which go before every write's turn


class Check:
    """`keys` are the only rows that can change its outcome, where that is known."""

    __slots__ = ("keys", "recheck", "shard")

    def __init__(self, shard: Shard, recheck: Recheck, keys: Sequence[str] = (WHOLE_TABLE,)) -> None:
        self.shard = shard
        self.recheck = recheck
        self.keys = keys


class Moved(Exception):
    """These checks have failed. Their reads may still give the same answers."""

    def __init__(self, checks: Collection[Check]) -> None:
        self.checks = set(checks)


def digests(texts: Iterable[bytes]) -> list[str]:
    return [hashlib.sha1(text, usedforsecurity=False).hexdigest() for text in texts]


def by_shard(checks: Iterable[Check]) -> dict[Shard, list[Check]]:
    groups = defaultdict(list)
    for check in checks:
        groups[check.shard].append(check)
    return groups


def _run(
    server: Server, script: Script, parts: Sequence[tuple[Shard, TransactionPart]], **options: Any
) -> Op[list[Any]]:
    """What the script gives for each part. The slots are asked together."""
    slots: dict[int, list[int]] = defaultdict(list)
    for number, (shard, _) in enumerate(parts):
        slots[shard.slot].append(number)
    calls = []
    for numbers in slots.values():
        request = TransactionRequest([parts[number][1] for number in numbers], **options)
        calls.append(Call(script, parts[numbers[0]][0].prefix, [encode(request)]))
    yield from server.start_several(calls)
    results: list[Any] = [None] * len(parts)
    for numbers, call in zip(slots.values(), calls, strict=True):
        outcome = yield from outcome_of(server, call)
        for number, reply in zip(numbers, outcome.results, strict=True):
            results[number] = reply
    return results


def look(server: Server, lookups: Sequence[tuple[Shard, list[Part]]], most_bytes: int = 2**53) -> Op[list[list[bytes]]]:
    """All the live rows of each lookup. LimitError if those of one take over `most_bytes`."""
    parts = [(shard, TransactionPart(shard.wire, lookup=lookup)) for shard, lookup in lookups]
    return _run(server, sources.LOOK, parts, most_bytes=most_bytes)


def _failed(groups: dict[Shard, list[Check]], replies: list[Any]) -> list[Check]:
    return [checks[n - 1] for checks, numbers in zip(groups.values(), replies, strict=True) for n in numbers or ()]


def recheck(server: Server, checks: Iterable[Check]) -> Op[None]:
    groups = by_shard(checks)
    parts = [
        (shard, TransactionPart(shard.wire, rechecks=[check.recheck for check in own])) for shard, own in groups.items()
    ]
    if failed := _failed(groups, (yield from _run(server, sources.LOOK, parts))):
        raise Moved(failed)


class Hold:
    """Keeps every writer away from what some checks read, for a time. It ends by itself if its holder dies."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._ticket = ""
        self._prefixes: set[str] = set()
        self._takings = 0

    def take(self, checks: Iterable[Check]) -> Op[int]:
        """For how many milliseconds, which is longer each time. 0 if another transaction holds any of it."""
        self._ticket = self._ticket or str(secrets.randbelow(_HOLDS))
        turn, parts = Ticket(self._ticket, _HOLD_MS * min(self._takings + 1, 10)), []
        for shard, own in by_shard(checks).items():
            keys = {key for check in own for key in check.keys}
            parts.append((shard, TransactionPart(shard.wire, hold=list(reserved(keys)))))
        taken = yield from _run(self._server, sources.HOLD, parts, turn=turn, holds=_HOLDS)
        self._prefixes.update(shard.prefix for (shard, _), held in zip(parts, taken, strict=True) if held)
        if all(taken):
            self._takings += 1
            return turn.lasts
        yield from self.release()
        return 0

    def release(self) -> Op[None]:
        prefixes, self._prefixes = self._prefixes, set()
        if prefixes:
            yield from release(self._server, prefixes, Ticket(self._ticket, 0))
