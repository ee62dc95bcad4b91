"""Reads a row, a value's rows or a row with its children by plain commands, in a third of a script's time in Redis.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A `Shard` is one
partition of a table. A plan's root is the step that reads its first table.

Several commands go in one MULTI, so they see one instant. Only the plainest outcome is accepted. Anything else, such
as a changed schema, a row that will expire or a refusal, is left to the script, which is run next. A plan also runs its
script twice a second, since that is what notices expired rows, wide rows and an exclusive table's other writers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlj_om.backends.direct_lookups import Command, DirectLookup, direct_lookup
from rlj_om.backends.store import Shard
from rlj_om.catalog import direct_reads, search_index
from rlj_om.expr.compile import Params
from rlj_om.plan import access
from rlj_om.plan.plans import ParentAndChildrenPlan, SinglePagePlan
from rlj_om.plan.restrictions import restrictions
from rlj_om.schema.records.document import ANY_EXPIRES_MARK
from rlj_om.schema.values import kinds
from rlj_om.scripts.constants import TRUST_MS
from rlj_om.wire.effects import Op
from rlj_om.wire.eviction import POLICY_UNKNOWN

SECONDS_BETWEEN_SCRIPTS = TRUST_MS / 1000
_FULL_CREDIT, _COST_OF_MISS = 24, 6  # a hit earns 1, so the attempts stop if more than one in seven is wasted
_SCRIPTS_AFTER_GIVING_UP = 200


class _Lookup(NamedTuple):
    """One table's part in a read."""

    direct: DirectLookup
    shard: Shard | None  # None for the root's, which the query's constants choose


class ScriptlessRead:
    """The commands that answer one plan, and how they have fared lately."""

    def __init__(self, plan: SinglePagePlan) -> None:
        self.allowed_until = 0.0  # a monotonic time
        self._credit = _FULL_CREDIT
        self._lookups: list[_Lookup] = []
        self._expects_row = False  # the lookup is of a unique value, and the last one did not miss
        self._is_index_whole = False  # as FT.INFO has shown since the last script
        root = plan.candidates[0].root
        tests = restrictions(root.access.serves, "==")
        if root.access.ranked_parts or len(root.access.serves) != 1 or not tests:
            return
        self._parameter, column = tests[0].number, tests[0].column
        self._kind = column.kind
        self._is_unique = self._expects_row = root.access.rank == access.ONE
        found: list[tuple[DirectLookup | None, Shard | None]] = [(direct_lookup(root.store, column.path), None)]
        if isinstance(plan, ParentAndChildrenPlan):
            found.append((direct_lookup(plan.join.store, plan.join.paths[0]), plan.join.store.shards[0]))
            self._is_unique = self._expects_row = False
        lookups = [_Lookup(direct, shard) for direct, shard in found if direct]
        if len(lookups) == len(found):
            self._lookups = lookups

    def note_script(self, shard: Shard, sent_at: float) -> None:
        """Allow plain commands for a while after the plan's script has answered, unless they have not been paying."""
        server, self._is_index_whole = shard.store.server, False
        self._credit = min(self._credit + 1, _FULL_CREDIT)
        is_possible = self._lookups and server.allows_multi and server.eviction.state != POLICY_UNKNOWN
        if not is_possible or self._credit < _FULL_CREDIT:
            return
        last = self._lookups[-1]  # any before it is of one row, by its key
        table = last.shard or shard
        is_too_large = last.direct.may_be_large and not self._is_unique and table.has_wide_rows
        if not (is_too_large or (last.direct.search_index and "failures" in table.wire)):
            self.allowed_until = sent_at + SECONDS_BETWEEN_SCRIPTS

    def run(self, shard: Shard, params: Params) -> Op[list[list[bytes]] | None]:
        """Return the documents of the root's rows and then of any children, or None if the script must be run."""
        commands: list[Command] = []
        value = kinds.nearest(self._kind, params[self._parameter])
        for direct, own_shard in self._lookups:
            table = own_shard or shard
            command = direct.command(table, value)
            if command is None:
                return None
            commands += (table.version_command, command)
        # Only the last lookup can be through RediSearch. A unique row that it finds is right however the index stands.
        is_trusted = self._is_index_whole and bool(table.wire.get("exclusive"))
        if direct.search_index and not (self._expects_row or is_trusted):
            commands.append((b"FT.INFO", direct.search_index))
        # One command is one instant by itself, except that RediSearch may hand a query outside MULTI to another thread.
        # That does no harm to a row that is found, and only the newer engines do it unasked.
        is_safe_alone = not direct.search_index or (self._expects_row and shard.store.server.is_empty_search_sure)
        if len(commands) == 2 and is_safe_alone:
            read = yield from direct_reads.before_version(shard, commands[1])
            replies = read and [shard.version_reply, read.error or read.reply]
            is_trusted = False
        else:
            replies = (yield from direct_reads.at_one_instant(shard, commands)).reply
        found = self._documents(shard, replies, is_trusted) if replies else None
        if found:
            self._credit = min(self._credit + 1, _FULL_CREDIT)
        else:
            self._credit -= _COST_OF_MISS + 1  # the script that follows earns 1
            if self._credit <= 0 or not shard.store.server.allows_multi:
                self._credit, self.allowed_until = -_SCRIPTS_AFTER_GIVING_UP, 0.0
        return found

    def _documents(self, shard: Shard, replies: Sequence[Any], is_index_whole: bool) -> list[list[bytes]] | None:
        """Return each lookup's documents from the commands' replies, or None unless all is as usual."""
        found: list[list[bytes]] = []
        for direct, own_shard in self._lookups:
            table, place = own_shard or shard, 2 * len(found)
            if replies[place] != table.version_reply or isinstance(replies[place + 1], Exception):
                return None
            texts, store = direct.documents(replies[place + 1]), table.store
            if texts is None or not direct_reads.have_their_keys(store, texts):
                return None
            if not store.expires_natively and ANY_EXPIRES_MARK in b"".join(texts):
                return None
            found.append(texts)
        if not direct.search_index:
            return found
        if len(replies) % 2:  # the last is FT.INFO's
            is_index_whole = search_index.rows_if_whole(store.server, replies[-1]) is not None
            self._is_index_whole = is_index_whole and not table.has_other_writer
        self._expects_row = self._is_unique and bool(found[-1])
        if found[-1]:
            return found if is_index_whole or self._is_unique else None
        return found if is_index_whole and store.server.is_empty_search_sure else None


def scriptless_read(plan: SinglePagePlan) -> ScriptlessRead:
    """Return the plan's one ScriptlessRead."""
    read: ScriptlessRead | None = plan.notes.scriptless_read
    if read is None:
        read = plan.notes.scriptless_read = ScriptlessRead(plan)
    return read
