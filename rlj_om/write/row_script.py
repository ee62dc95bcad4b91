"""Runs of lua/write/row.lua on one shard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlj_om.backends.commands import LENGTHS
from rlj_om.backends.lookups import Part
from rlj_om.backends.sorted_sets import recipes
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ServerError
from rlj_om.schema.records.document import Doc
from rlj_om.scripts import sources, write_protocol
from rlj_om.scripts.calls import check_eviction_policy
from rlj_om.scripts.write_protocol import RowArguments, RowOutcome, ShardPart, WriteRequest
from rlj_om.wire.effects import Exchange, Op, TextCommand
from rlj_om.wire.eviction import ASKED_OUTSIDE
from rlj_om.wire.failures import is_out_of_memory
from rlj_om.wire.server import ScriptCall
from rlj_om.write.write_script import log_budget, with_keys
from rlj_om.write.writers import Writer

Guards = Sequence[tuple[Shard, list[Part]]]

ANY_ROW = b"?"
END = b"0"  # of the expectations

_SCRIPTS = CacheKind[Shard, "RowScript"]()  # one for each shard


class Declined(NamedTuple):
    """The script has changed nothing."""

    clock: int | None
    text: bytes | None  # of the row, if it could be read
    waits: bool  # another write has the turn at it
    found: list[tuple[Store, str, Doc]]  # other rows that a guard has met


class RowScript:
    """What is the same in every run is encoded once."""

    __slots__ = ("_call", "_fixed", "recipes", "shard", "version")

    def __init__(self, shard: Shard) -> None:
        store, version = shard.store, str(shard.store.record.version)
        self.shard = shard
        self._call = ScriptCall(sources.ROW, shard.prefix, ()).command()
        self._fixed = [text.encode() for text in (shard.prefix, version, log_budget(shard), store.expiry)]
        self.recipes = [recipes.recipe(store, deadline) for deadline in (False, True)]
        self.version = (LENGTHS[len(shard.version_expectation)], *map(str.encode, shard.version_expectation))

    @classmethod
    def of(cls, catalog: Catalog, shard: Shard) -> "RowScript":
        scripts = catalog.caches.of(_SCRIPTS)
        return scripts.get(shard) or scripts.setdefault(shard, cls(shard))

    def expect_lasting(self, key: str, steps: list[Any]) -> None:
        """Adds the expectations that a row is there, and has no time to live."""
        for expectation in self.shard.store.exists_without_ttl(self.shard, key):
            steps.append(LENGTHS[len(expectation)])
            steps += expectation

    def run(
        self,
        catalog: Catalog,
        key: str,
        believed: bytes,
        written: int,
        recipe: bytes,
        steps: list[Any],
        guards: Guards,
        period: tuple[int, int] | None = None,
    ) -> Op[Declined | None]:
        """None if that has done the write. `steps` has the expectations, END and the commands."""
        server, shard, writer = catalog.server, self.shard, Writer.take()
        checks_eviction = server.begin_eviction_check(shard.slot)
        if checks_eviction and server.eviction.state == ASKED_OUTSIDE:
            yield from check_eviction_policy(server, shard.prefix)
            server.note_eviction_check_passed(shard.slot)
            checks_eviction = False
        extra_checks = _rare(guards, period or (0, 0), checks_eviction) if guards or period or checks_eviction else b""
        writer.number += 1
        (prefix, version, budget, expiry), (read, read_key, read_field) = (
            self._fixed,
            shard.store.read_row_command(shard, key),
        )
        size, number = b"%d" % written, b"%d" % writer.number
        args = RowArguments(
            prefix,
            version,
            budget,
            expiry,
            read,
            read_key,
            read_field,
            key,
            believed,
            size,
            recipe,
            extra_checks,
            writer.name,
            number,
        )
        yield (exchange := Exchange(server.owner(shard.prefix), TextCommand((*self._call, *args, *steps))))
        try:
            reply = (yield from server.finish(self._failed(exchange))) if exchange.error else exchange.reply
        except ServerError as error:
            if not is_out_of_memory(error):
                raise
            outcome = RowOutcome(b"stale", server.now())
        else:
            outcome = RowOutcome._make(reply)
            server.set_clock(outcome.clock or 0)
        writer.release()
        if outcome.status != b"ok":
            if checks_eviction:
                server.forget_eviction_checks()
            guarded = guards[outcome.guard - 1][0] if outcome.guard else shard
            found = [
                (guarded.store, name, doc)
                for name, doc in with_keys(guarded, outcome.unknown or [])
                if name is not None
            ]
            return Declined(outcome.clock, outcome.text, bool(outcome.waits), found)
        if checks_eviction:
            server.note_eviction_check_passed(shard.slot)
        if outcome.due:
            catalog.expect_expiry(shard.store, 0)
        return None

    def _failed(self, exchange: Exchange) -> ScriptCall:
        """The call that goes on from it."""
        call = ScriptCall(sources.ROW, self.shard.prefix, exchange.args[len(self._call) :])
        call.exchange = exchange
        return call


def _rare(guards: Guards, period: tuple[int, int], audit: bool) -> bytes:
    parts = [ShardPart(shard.wire, guards=lookup) for shard, lookup in guards]
    return write_protocol.encode(WriteRequest(parts, 0, 0, after=period[0], before=period[1], check_eviction=audit))
