"""Runs a table's own generated script on one of its shards."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, repeat
from typing import Any

import msgspec

from rlj_om.backends.commands import Commands
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.errors import ServerError
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.scripts import generated, write_protocol
from rlj_om.scripts.calls import check_eviction_policy, run_commands
from rlj_om.scripts.constants import WRITERS
from rlj_om.scripts.write_protocol import Expectation, Outcome, ShardPart, WriteRequest
from rlj_om.wire import failures
from rlj_om.wire.effects import Exchange, Op, TextCommand
from rlj_om.wire.server import ScriptCall
from rlj_om.write.write_script import lengths_of, log_budget
from rlj_om.write.writers import Writer

Guards = Mapping[Shard, list[Part]]  # the script's own shard comes first, unless there are none at all

_MOST_ARGUMENTS = 4000  # of one command, well within Lua's unpack()
_NO_ARGUMENTS = repeat(())
_DECLINED = Outcome(b"stale", 0, [])
# Rollups and postings have commands of their own, and a span of intervals is cleared before its entry is added.
_PLAIN_SETS = set(SORTED_SETS) - {"rollup", "text", "interval"}


def _row_form(shard: Shard) -> generated.RowForm:
    """Return how a script reads the shard's rows."""
    command = shard.store.read_row_command(shard, "")[0]
    if command == "HGET":
        return "expiring fields" if shard.store.record.shape.hashes else "field"
    return "json" if command == "JSON.GET" else "assembled"


class TableScript:
    """A table's script for one shard, with all that is the same in every call encoded once."""

    __slots__ = ("_call", "_command_heads", "_pack_layout", "_script", "_shard", "_shard_arguments", "is_busy")

    def __init__(self, shard: Shard) -> None:
        store = shard.store
        sets = dict.fromkeys(store.set_name(index) for index in store.record.indexes if index.form in _PLAIN_SETS)
        self._script, commands, layout = generated.table_script(_row_form(shard), tuple(sets))
        self.is_busy = False  # a write is under way, so that later ones had better wait and share a call
        self._shard, self._pack_layout = shard, layout.pack
        self._command_heads = [(command, shard.prefix + name) if name else (command,) for command, name in commands]
        self._call = ScriptCall(self._script, shard.prefix, ()).command()
        texts = (shard.prefix, shard.wire["version"], log_budget(shard), store.row_key_prefix, store.row_key_suffix)
        for_fetching = msgspec.json.decode(shard.packed)
        for_fetching.pop("inventory", None)  # which is long, and comes in the request where it is needed
        self._shard_arguments = (*map(str.encode, texts), write_protocol.encode(for_fetching))

    def lay_out(
        self, rows: list[Any], changed: int, written: int, expected: list[Expectation], commands: Commands
    ) -> list[Any] | None:
        """Return the arguments from `expected` on, or None if a command is too long. It uses up what it is given.

        `rows` has keys and believed texts in turn, of which the first `changed` pairs are to change. `written` is the
        bytes of the new rows.
        """
        row_count, lengths = len(rows) // 2, lengths_of(expected) if expected else b""
        rows += chain.from_iterable(expected)
        sections = [rows, *map(commands.merged.pop, self._command_heads, _NO_ARGUMENTS)]
        _, *ends = accumulate(map(len, sections), initial=generated.FIXED_ARGUMENTS)
        if ends[-1] > _MOST_ARGUMENTS and max(map(len, sections[1:])) > _MOST_ARGUMENTS:
            return None
        listed = commands.flat() if commands.merged else ()
        return [lengths, self._pack_layout(*ends, row_count, changed, written), *chain.from_iterable(sections), *listed]

    def run(self, laid_out: list[Any], guards: Guards, period: tuple[int, int], is_shared: bool) -> Op[Outcome | None]:
        """Run the script. Return None if it has done the write and found nothing, and otherwise its outcome.

        An error status comes back as `stale` with no findings, since the general write will meet it too and raise it.
        A call that `is_shared` by several callers is not kept waiting for a server that has not run it: it is declined,
        so that each caller waits by itself and can be cancelled.
        """
        shard, call, request = self._shard, self._call, b""
        server = shard.store.server
        checks_eviction = server.begin_eviction_check(shard.slot)
        if server.eviction.state:  # scripts cannot see the policy
            if checks_eviction:
                yield from check_eviction_policy(server, shard.prefix)
                server.note_eviction_check_passed(shard.slot)
                checks_eviction = False
            call = ScriptCall(self._script, shard.prefix, ()).command(eviction_state=server.eviction.state)
            guards = guards or {shard: []}  # the whole shard names the keys that may have been lost
        if guards or checks_eviction or period != (0, 0):
            request = self._request(guards, period, checks_eviction)
        writer = Writer.take()
        writer.number += 1
        command = TextCommand((*call, request, writer.name, b"%d" % writer.number, *self._shard_arguments, *laid_out))
        yield (exchange := Exchange(server.owner(shard.prefix), command))
        reply = exchange.reply
        if exchange.error:
            reply = yield from self._recover(exchange, command[len(call) :], writer, is_shared)
        writer.release()
        if reply.__class__ is int:
            server.set_clock(reply)
            outcome = None
        else:
            outcome = Outcome._make(reply) if reply[0] in (b"ok", b"stale") else _DECLINED
            if outcome.clock:
                server.set_clock(outcome.clock)
        if checks_eviction and outcome is _DECLINED:
            server.forget_eviction_checks()
        elif checks_eviction:
            server.note_eviction_check_passed(shard.slot)
        return outcome

    def _request(self, guards: Guards, period: tuple[int, int], check_eviction: bool) -> bytes:
        """Encode the checks that few writes need."""
        # Much of a shard's JSON is its inventory, which only a script that looks for lost keys reads.
        unread = {} if self._shard.store.server.eviction.state else {"inventory": "{}"}
        parts = [ShardPart(shard.wire | unread, guards=lookup or msgspec.UNSET) for shard, lookup in guards.items()]
        return write_protocol.encode(
            WriteRequest(parts, after=period[0], before=period[1], check_eviction=check_eviction)
        )

    def _recover(self, exchange: Exchange, arguments: Sequence[Any], writer: Writer, is_shared: bool) -> Op[Any]:
        """Return the reply to a call that has failed, after sending it again. A full server's refusal declines it."""
        assert exchange.error
        if is_shared and (not exchange.sent or failures.is_transient(exchange.error)):
            return [b"not run"]
        call = ScriptCall(self._script, self._shard.prefix, arguments)
        call.exchange = exchange
        try:
            return (yield from self._shard.store.server.finish(call))
        except ServerError as error:
            if not failures.is_out_of_memory(error):
                raise
            is_in_doubt = failures.OUTCOME_UNKNOWN in str(error)
        # A full server refuses the script before it can tell that it has applied an attempt whose reply was lost.
        was_applied = is_in_doubt and (yield from self._has_applied(writer))
        return Outcome(b"ok", 0, []) if was_applied else [b"not run"]

    def _has_applied(self, writer: Writer) -> Op[bool]:
        """Ask the server whether it has applied a writer's latest write."""
        server, prefix = self._shard.store.server, self._shard.prefix
        [noted] = yield from run_commands(server, prefix, [("HGET", prefix + WRITERS, writer.name)])
        return bool(noted) and int(noted.split()[0]) == writer.number
