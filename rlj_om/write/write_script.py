"""One run of lua/write/write.lua: what it is to confirm and do, and what it found."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from rlj_om.backends.commands import KEYS_IN_A_PART, CommandArguments, Commands, DocChange
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.schema.records.document import Doc
from rlj_om.scripts import sources, write_protocol
from rlj_om.scripts.calls import Retryable, run_script
from rlj_om.scripts.write_protocol import (
    DoneReply,
    Expectation,
    LogBudget,
    Outcome,
    RoomArguments,
    ShardFinding,
    ShardPart,
    WriteArguments,
    WriteRequest,
)
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op, PackedArguments, TextCommand
from rlj_om.wire.server import Script, ScriptCall, Server, hash_tag
from rlj_om.write import limits
from rlj_om.write.writers import Writer

Findings = dict[Shard, ShardFinding]

_FROM_DIGIT_0 = bytes.maketrans(bytes(range(80)), bytes(range(48, 128)))


def log_budget(shard: Shard) -> str:
    """Return the encoded argument that tells a script which change logs share a shard's memory budget."""
    store = shard.store
    slots, feed_ms = len(store.shards) if store.server.cluster else 0, store.record.feed_lifetime_ms
    return _log_budget(shard.prefix, slots, store.feed_prefix(shard) if feed_ms else "", feed_ms)


@lru_cache(maxsize=1024)
def _log_budget(prefix: str, slots: int, feed_prefix: str, feed_ms: int) -> str:
    """Encode a log budget. A script can reach only its own slot, so on a cluster each slot has its own."""
    tag = "{" + hash_tag(prefix) + "}" if slots else ""
    places = [tag, f"{prefix.partition(':')[0]}:{tag}", prefix]
    return write_protocol.encode(LogBudget(places, slots or 1, feed_prefix, feed_ms)).decode()


class WriteScript:
    """One run of the write script in one slot: the rows to confirm, the lookups to make and the commands to run."""

    __slots__ = (
        "_expected",
        "_lengths",
        "_packed",
        "_rows",
        "_writer_arguments",
        "call",
        "commands",
        "request",
        "shards",
        "shards_to_sweep",
    )

    def __init__(self) -> None:
        self.shards: dict[Shard, ShardPart] = {}  # all in one slot
        self.request = WriteRequest(most_bytes=limits.MOST_BYTES)
        self.commands = Commands()
        self.call: ScriptCall | None = None
        self.shards_to_sweep: list[Shard] = []  # once it is applied, the shards with expired rows to clear away
        self._rows: dict[Shard, CommandArguments] = {}  # keys and believed texts, in turn
        self._expected: dict[Shard, CommandArguments] = {}
        self._lengths: dict[Shard, bytearray] = {}  # of those expectations
        self._writer_arguments = ("", b"0")
        self._packed: PackedArguments | None = None

    def part(self, shard: Shard) -> ShardPart:
        """Return the request's part for a shard, adding one if there is none."""
        part = self.shards.get(shard)
        if part is None:
            part = self.shards[shard] = ShardPart(shard.wire)
            self.request.parts.append(part)
            self._rows[shard], self._expected[shard], self._lengths[shard] = [], [], bytearray()
        return part

    def believe(self, shard: Shard, rows: list[Any]) -> None:
        """Add rows for the script to confirm. Each starts with its key and the document believed to be there."""
        self.part(shard).rows += len(rows)
        arguments = self._rows[shard]
        for row in rows:
            arguments += (row[0], row[1].text if row[1] else b"")

    def change(self, shard: Shard, changes: list[DocChange]) -> None:
        """Add the rows that the script changes. Call it before `believe` for the same shard."""
        self.believe(shard, changes)
        part = self.part(shard)
        part.changed, part.budget = len(changes), log_budget(shard)
        part.written = sum([len(new.text) for _, _, new in changes if new])

    def guard(self, shard: Shard, lookup: Iterable[Part]) -> None:
        """Add a lookup that stops the script if it finds a row which is not among the believed ones."""
        part = self.part(shard)
        part.guards = [*(part.guards or ()), *lookup] or msgspec.UNSET

    def expect(self, shard: Shard, *expectations: Expectation) -> int:
        """Add commands, each with the reply that it must give. Return how many such arguments the part now has."""
        self.part(shard)
        self._lengths[shard] += lengths_of(expectations)
        self._expected[shard] += chain.from_iterable(expectations)
        return len(self._expected[shard])

    def build_call(
        self, server: Server, most: int, writer: Writer | None = None, needs_room: bool = False
    ) -> ScriptCall:
        """Finish the request, and return the call that sends it.

        `most` is how many unknown rows to return. A full server refuses only a script that `needs_room`.
        """
        request = self.request
        request.most_rows = most
        for shard, part in self.shards.items():
            part.expected = self._lengths[shard].decode()
        request.check_eviction = server.is_eviction_check_due(next(iter(self.shards)).slot)
        if writer:
            writer.number += 1
            self._writer_arguments = (writer.name, b"%d" % writer.number)
        return self._pack(sources.WRITE if needs_room else sources.DELETE)

    def make_room(self, server: Server, grows: bool) -> Op[bool]:
        """Prepare to send the script again after a full server refused it, and return whether that is worthwhile.

        A write that `grows` has the change logs trimmed. Any other is sent again without logging the old rows.
        """
        if not grows:  # logging the old rows would use up what deleting them frees
            self.request.full = True
            self._pack(sources.DELETE)
            return True
        shard = next(iter(self.shards))
        self._pack(sources.WRITE)
        call = ScriptCall(sources.TRIM_LOGS, shard.prefix, RoomArguments(log_budget(shard)))
        return bool(DoneReply._make((yield from run_script(server, call))).done)

    def _pack(self, script: Script) -> ScriptCall:
        """Encode the request as it now stands into a call, keep that as `self.call`, and return it.

        `script` is WRITE or DELETE. Both are write.lua, but DELETE has the flag that lets it run on a full server.
        The request is followed by the believed rows and the commands, which `pack_ahead` may have encoded already.
        """
        head = WriteArguments(write_protocol.encode(self.request), *self._writer_arguments)
        args = (*head, self._packed) if self._packed else TextCommand((*head, *self._after_request()))
        self.call = ScriptCall(
            script, next(iter(self.shards)).prefix, args, checks_eviction=self.request.check_eviction
        )
        return self.call

    def _after_request(self) -> CommandArguments:
        arguments: CommandArguments = []
        for shard, rows in self._rows.items():
            arguments += rows
            arguments += self._expected[shard]
        arguments += self.commands.flat()
        return arguments

    def pack_ahead(self) -> None:
        """Encode the rows and commands now, so that sending is quick. None may be added afterwards."""
        self._packed = PackedArguments.of(self._after_request())

    def count_believed_rows(self) -> int:
        """Return how many rows the script is to confirm are stored as the client believes."""
        return sum([part.rows for part in self.shards.values()])

    def finish(self, server: Server) -> Op[Findings]:
        """Wait for the script, and return what stopped it. An empty result means that its commands were run."""
        assert self.call, "it must be sealed first"
        outcome = yield from outcome_of(server, self.call)
        findings = findings_in(outcome, list(self.shards))
        if outcome.status != b"ok":
            return findings
        self.shards_to_sweep = list(findings)
        return {}


def lengths_of(expectations: Iterable[Expectation]) -> bytes:
    """Return the length of each expectation as one character, counted from "0", by which the script parts them."""
    return bytes(map(len, expectations)).translate(_FROM_DIGIT_0)


def findings_in(outcome: Outcome, shards: Sequence[Shard]) -> Findings:
    """Return a write's findings by shard. `shards` are those of its parts, in their order."""
    findings: Findings = {}
    for number, name, value in outcome.results:
        setattr(findings.setdefault(shards[number - 1], ShardFinding()), name.decode(), value)
    return findings


def outcome_of(server: Server, call: ScriptCall) -> Op[Outcome]:
    """Run a write or transaction script, note the server's clock, and return the outcome."""
    try:
        outcome = Outcome._make((yield from run_script(server, call)))
    except Retryable as setback:
        if setback.status == "large":
            raise limits.too_many_bytes() from None
        raise
    server.set_clock(outcome.clock)
    return outcome


def run_together(server: Server, several: Iterable[WriteScript], most: int) -> Op[Findings]:
    """Run scripts that change no row, each in its own slot."""
    started, findings = list(several), Findings()
    for script in started:
        if script.count_believed_rows() > KEYS_IN_A_PART:
            yield from run_in_thread(script.pack_ahead)
    yield from server.start_several([script.build_call(server, most) for script in started])
    for script in started:
        findings |= yield from script.finish(server)
    return findings


def with_keys(shard: Shard, texts: list[bytes]) -> list[tuple[str | None, Doc]]:
    """Return each row's document with the primary key that it holds, or None if it holds none."""
    return [(shard.store.key_of(doc.data), doc) for doc in map(Doc, texts)]
