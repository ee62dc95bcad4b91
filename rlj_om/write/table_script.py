"""Runs a table's own generated script on one of its shards."""

from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from typing import Any

from rlj_om.backends.commands import Commands
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ServerError
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.scripts import generated, write_protocol
from rlj_om.scripts.calls import check_eviction_policy, run_commands
from rlj_om.scripts.constants import WRITERS
from rlj_om.scripts.write_protocol import Expectation, ShardPart, TableArguments, TableOutcome, WriteRequest
from rlj_om.wire import failures
from rlj_om.wire.effects import Exchange, Op, TextCommand
from rlj_om.wire.server import ScriptCall
from rlj_om.write.write_script import log_budget
from rlj_om.write.writers import Writer

Guards = Sequence[tuple[Shard, list[Part]]]

_MOST_ARGUMENTS = 4000  # of one command, well within Lua's unpack()
_ARGUMENTS_BEFORE_SECTIONS = len(TableArguments._fields)
_NO_ARGUMENTS = repeat(())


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
        plain_sets = [i for i in store.record.indexes if i.form in SORTED_SETS and i.form not in ("rollup", "text")]
        sets = list(map(store.set_name, plain_sets))
        self._script, commands, layout = generated.table_script(_row_form(shard), tuple(sets), store.expiry)
        self.is_busy = False  # a write is under way, so that later ones had better wait and share a call
        self._shard, self._pack_layout = shard, layout.pack
        self._command_heads = [(command, shard.prefix + name) if name else (command,) for command, name in commands]
        self._call = ScriptCall(self._script, shard.prefix, ()).command()
        texts = (shard.prefix, str(store.record.version), log_budget(shard), store.head, store.tail)
        self._shard_arguments = (*map(str.encode, texts), shard.packed)

    def lay_out(
        self, changed: list[Any], unchanged: list[Any], expected: list[Expectation], commands: Commands, written: int
    ) -> list[Any] | None:
        """Return the arguments from `layout` on, or None if a command is too long. It uses `commands` up.

        `changed` and `unchanged` have keys and believed texts in turn. `written` is the bytes of the new rows.
        """
        key_checks: list[Any] = []
        field_checks: list[Any] = []
        for expectation in expected:
            (key_checks if len(expectation) == 3 else field_checks).extend(expectation)
        own_commands = map(commands.merged.pop, self._command_heads, _NO_ARGUMENTS)
        sections = [changed, unchanged, key_checks, field_checks, *own_commands]
        removals, others = commands.removals_and_others() if commands.merged else ((), ())
        sections.append(removals)
        _, *ends = accumulate(map(len, sections), initial=_ARGUMENTS_BEFORE_SECTIONS)
        if ends[-1] > _MOST_ARGUMENTS and max(map(len, sections)) > _MOST_ARGUMENTS:
            return None
        return [self._pack_layout(written, *ends), *chain.from_iterable(sections), *others]

    def run(
        self, catalog: Catalog, laid_out: list[Any], guards: Guards, period: tuple[int, int], is_shared: bool
    ) -> Op[TableOutcome | None]:
        """Run the script. Return None if it has done the write, and otherwise what it found.

        A call that `is_shared` by several callers is not kept waiting for a server that has not run it: it is declined,
        so that each caller waits by itself and can be cancelled.
        """
        server, shard, writer = catalog.server, self._shard, Writer.take()
        checks_eviction, call = server.begin_eviction_check(shard.slot), self._call
        if server.eviction.state:  # scripts cannot see the policy
            if checks_eviction:
                yield from check_eviction_policy(server, shard.prefix)
                server.note_eviction_check_passed(shard.slot)
                checks_eviction = False
            call = ScriptCall(self._script, shard.prefix, ()).command(eviction_state=server.eviction.state)
        has_extra_checks = guards or checks_eviction or period != (0, 0)
        extra_checks = _extra_checks(guards, period, checks_eviction) if has_extra_checks else b""
        writer.number += 1
        own_arguments = (extra_checks, writer.name, b"%d" % writer.number)
        command = TextCommand((*call, *self._shard_arguments, *own_arguments, *laid_out))
        yield (exchange := Exchange(server.owner(shard.prefix), command))
        reply = exchange.reply
        if exchange.error:
            reply = yield from self._recover(exchange, command[len(call) :], writer, is_shared)
        writer.release()
        outcome = None if reply.__class__ is int else TableOutcome._make(reply)
        if clock := outcome.clock if outcome else reply:
            server.set_clock(clock)
        if outcome and outcome.status != b"ok":
            if checks_eviction:
                server.forget_eviction_checks()
            return outcome
        if checks_eviction:
            server.note_eviction_check_passed(shard.slot)
        if outcome and outcome.due:
            catalog.expect_expiry(shard.store, 0)
        return None

    def _recover(self, exchange: Exchange, arguments: Sequence[Any], writer: Writer, is_shared: bool) -> Op[Any]:
        """Return the reply to a call that has failed, after sending it again. A full server's refusal is `stale`."""
        assert exchange.error
        if is_shared and (not exchange.sent or failures.is_transient(exchange.error)):
            return TableOutcome(b"stale", None)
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
        return TableOutcome(b"ok" if was_applied else b"stale", None)

    def _has_applied(self, writer: Writer) -> Op[bool]:
        """Ask the server whether it has applied a writer's latest write."""
        server, prefix = self._shard.store.server, self._shard.prefix
        [noted] = yield from run_commands(server, prefix, [("HGET", prefix + WRITERS, writer.name)])
        return bool(noted) and int(noted.split()[0]) == writer.number


def _extra_checks(guards: Guards, period: tuple[int, int], check_eviction: bool) -> bytes:
    """Encode the checks that few writes need."""
    parts = [ShardPart(shard.wire, guards=lookup) for shard, lookup in guards]
    request = WriteRequest(parts, 0, 0, after=period[0], before=period[1], check_eviction=check_eviction)
    return write_protocol.encode(request)
