"""Makes ordinary writes, each of one row, through the table's own script. Those that are waiting share one call.

They are worked out like any other write: intents are applied to a draft, its constraints are checked, and the store
gives the commands. A write that this script cannot finish goes on by itself in commit.py, from what was found here.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import direct_reads
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.constants import LARGE_ROW
from rlj_om.scripts.write_protocol import MOST_SUBJECTS, Expectation, ShardFinding
from rlj_om.wire.effects import Merge, Op
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.write.commit import note_deadlines
from rlj_om.write.constraints import Conditions
from rlj_om.write.draft import Draft, Rows
from rlj_om.write.intents import Intent, Save
from rlj_om.write.reservations import RowReservation
from rlj_om.write.table_script import Guards, TableScript
from rlj_om.write.write_script import Findings, findings_in, with_keys

Setback = tuple[Rows, RowReservation | None]  # what the general write is to go on from

_GROUP_ROWS, _GROUP_ROW_BYTES = 200, 8192  # which keep a shared script to a few milliseconds
_ENOUGH_TO_SEND = 32  # waiting tasks. The server then works on their rows while the event loop prepares the next
_TRIES = range(3)
_NO_GUARDS: Guards = {}


class PendingWrite:
    """One caller's write, and how far it has got."""

    context: Context | None = None  # its caller's, where another caller may work it out
    is_abandoned = False  # its caller was cancelled or interrupted
    is_done = False  # it was written, or refused with `error`
    error: Exception | None = None
    lost_at: int | None = None  # the server's time when another writer was found to have the row
    waits = False  # that writer has reserved it
    found: Sequence[tuple[Store, str, Doc]] = ()  # other rows that a guard has met

    def __init__(self, intent: Intent) -> None:
        self.intent = intent
        self.row = intent.belief()  # what is believed to be stored


def write(
    catalog: Catalog, related: RelatedStores, intent: Intent, reservation: RowReservation | None
) -> Op[Setback | None]:
    """Write one intent, or raise its error. Return None if that is done, or else what the general write needs."""
    store = related[intent.table.prefix]
    intent.bind(store)
    if store.partitions_ignore_key or store.record.converting_to:
        return defaultdict(dict), reservation
    if intent.__class__ is Save:
        [intent.doc] = intent.codec.encode([intent.validated_copy], store.document_form)
    shard, pending = store.shard_for(intent.primary_key), PendingWrite(intent)
    script, is_known_absent = shard.table_script, False
    if not script:
        script = shard.table_script = TableScript(shard)
    if not pending.row and intent.needs_row:
        text = yield from direct_reads.read_row(shard, intent.key)
        pending.row, is_known_absent = Doc(text) if text else None, text == b""

    if not script.is_busy:
        script.is_busy = True
        try:
            yield from _write_group(catalog, related, shard, [pending], is_known_absent)
        finally:
            script.is_busy = False
    elif is_known_absent or intent.size > _GROUP_ROW_BYTES:
        yield from _write_group(catalog, related, shard, [pending], is_known_absent)
    else:
        pending.context, table = context_of_call(), intent.table
        write_waiting = partial(_write_in_groups, catalog, related, shard)
        try:
            yield Merge((shard, table), pending, write_waiting, not table.triggers.before_save, _ENOUGH_TO_SEND)
        finally:
            pending.is_abandoned = True
    if pending.error and pending.is_done:
        if reservation and pending.lost_at:  # a query that picked the row will look for rows again
            _note_loss(reservation, shard, pending)
        raise pending.error
    return None if pending.is_done else (yield from _setback(shard, pending, reservation or RowReservation()))


def _note_loss(reservation: RowReservation, shard: Shard, pending: PendingWrite) -> None:
    reservation.want(shard, [pending.intent.key])
    reservation.note_loss(pending.lost_at or 0)


def _setback(shard: Shard, pending: PendingWrite, reservation: RowReservation) -> Op[Setback]:
    """Return what was learnt of a write that the script declined, after a pause if its row is reserved."""
    known: Rows = defaultdict(dict, {shard.store: {pending.intent.key: pending.row}})
    for store, key, doc in pending.found:
        known[store].setdefault(key, doc)
    if pending.lost_at:
        _note_loss(reservation, shard, pending)
    if pending.waits:
        reservation.defer_to_others()
        yield reservation.wait()
    return known, reservation


def _write_in_groups(catalog: Catalog, related: RelatedStores, shard: Shard, waiting: list[PendingWrite]) -> Op[None]:
    """Write in as few groups as can be. A group has one write for each row, so no outcome rests on another's."""
    rounds: dict[int, list[PendingWrite]] = defaultdict(list)
    writes_of_row: dict[str, int] = {}
    for pending in waiting:
        earlier = writes_of_row.get(pending.intent.key, 0)
        writes_of_row[pending.intent.key] = earlier + 1
        rounds[earlier].append(pending)
    refers_to_itself = any(rule.parent == shard.store.record.prefix for rule in shard.store.record.rules)
    for writes in rounds.values():
        for group in chunks(writes, 1 if refers_to_itself else _GROUP_ROWS):
            try:
                yield from _write_group(catalog, related, shard, list(group))
            except UnicodeError:  # one caller's text could not be sent, so each goes on by itself
                return
            except Exception as error:  # it may have been applied. Those not yet sent go on by themselves
                for pending in group:
                    pending.error, pending.is_done = error, True
                return


def _write_group(
    catalog: Catalog, related: RelatedStores, shard: Shard, group: list[PendingWrite], are_rows_confirmed: bool = False
) -> Op[None]:
    """Try to finish writes of different rows in one call of the script, and again if some rows were not as believed.

    It never waits for a reserved row, since other callers may be waiting for it.
    """
    store, script, clock = shard.store, shard.table_script, catalog.server.now()
    for _ in _TRIES:
        if group[0].context is not None:  # the callers are waiting elsewhere
            group = [pending for pending in group if not pending.is_abandoned]
            if not group:
                return
        draft = _draft(related, store, group, clock)
        changes = draft.changes(store)
        if draft.tables_losing_rows and any(pending.error for pending in group):
            return  # such an error may rest on the records of other tables
        if changes or not are_rows_confirmed:
            must_take_turn = are_rows_confirmed and (group[0].waits or (len(group) == 1 and group[0].lost_at))
            call = None if must_take_turn else _script_call(script, draft, shard, group, changes)
            if not call:
                return
            laid_out, guards = call
            outcome = yield from script.run(laid_out, guards, draft.period(), len(group) > 1)
            if outcome and outcome.status != b"ok":
                if not _learn(findings_in(outcome, [*guards] or [shard]), outcome.clock, shard, group):
                    return
                are_rows_confirmed, clock = True, outcome.clock
                continue
            if outcome and outcome.results:  # there are expired rows to clear away
                catalog.expect_expiry(store, 0)
            if draft.shortest_ttl_ms:
                note_deadlines(catalog, draft)
        for pending in group:
            pending.is_done = True
            if not pending.error:
                pending.intent.settle()
        return


def _draft(related: RelatedStores, store: Store, group: list[PendingWrite], clock: int | None) -> Draft:
    """Apply each intent to a new draft, in its caller's context. An error stands once its row has been confirmed."""
    draft = Draft(related, defaultdict(dict), clock)
    known = draft.known[store]
    for pending in group:
        known[pending.intent.key], pending.error = pending.row, None
        try:
            if pending.context is None:  # a context with no variables is false too
                pending.intent.apply(draft)
            else:
                pending.context.run(pending.intent.apply, draft)
        except Exception as error:
            pending.error = error
            draft.rows[store].pop(pending.intent.key, None)  # it may have got that far
    return draft


def _script_call(
    script: TableScript, draft: Draft, shard: Shard, group: list[PendingWrite], changes: list[DocChange]
) -> tuple[list[Any], Guards] | None:
    """Return the script's arguments and guards for a draft, or None if the general write must judge or send it."""
    store = shard.store
    rows: list[Any] = []
    written, most_bytes = 0, LARGE_ROW if len(group) == 1 else 2 * _GROUP_ROW_BYTES
    for key, old, new in changes:
        believed, size = old.text if old else b"", len(new.text) if new else 0
        if size > most_bytes or len(believed) > most_bytes:
            return None
        rows += (key, believed)
        written += size
    if len(changes) < len(group):
        for key in draft.known[store].keys() - rows[::2]:
            row = draft.known[store][key]
            rows += (key, row.text if row else b"")
    if len(changes) > 1 and _may_swap_values(store, changes):
        return None

    conditions, commands = Conditions(draft), Commands()
    expected: list[Expectation] = []
    try:
        conditions.check(store, changes)
        if draft.tables_losing_rows and store.record.children:
            # A row that has children is for the general write, so the guards must find none.
            conditions.check_removed_parents()
            conditions.guards += conditions.cascades()
            places = [place for child in draft.child_tables(store) for place in child.shards]
            expected += [place.version_expectation for place in places if place.slot == shard.slot]
        store.write(shard, changes, commands)
    except Exception:  # the general write raises it, for the one caller whose fault it is
        return None
    for place, parents in conditions.parents.items():
        if place.slot != shard.slot:
            return None
        expected.append(place.version_expectation)
        for some in (parents,) if len(parents) <= MOST_SUBJECTS else chunks([*parents], MOST_SUBJECTS):
            expected += place.store.exists_without_ttl(place, some)
    guards = _guards_by_shard(shard, conditions.guards) if conditions.guards else _NO_GUARDS
    if group[0].intent.table.triggers.auto_key and (
        guessed := [p.intent.primary_key for p in group if p.intent.has_guessed_key]
    ):
        if max(guessed) - min(guessed) >= len(set(guessed)):  # another thread holds a key between, which would be lost
            return None
        # The sequence must stand just before those keys, and is moved past them.
        expected.append((str(min(guessed) - 1), "HGET", shard.prefix + keys.META, "sequence"))
        commands.add("HSET", shard.prefix + keys.META).extend(("sequence", str(max(guessed))))
    laid_out = script.lay_out(rows, len(changes), written, expected, commands)
    return None if laid_out is None or guards is None else (laid_out, guards)


def _guards_by_shard(shard: Shard, lookups: list[tuple[Shard, list[Part]]]) -> Guards | None:
    """Return each shard's guards, with this shard first. Return None if one is in another slot."""
    guards: dict[Shard, list[Part]] = {shard: []}
    for place, lookup in lookups:
        if place.slot != shard.slot:
            return None
        guards.setdefault(place, []).extend(lookup)
    return guards


def _may_swap_values(store: Store, changes: list[DocChange]) -> bool:
    """Tell whether several stored rows take new unique values, which could be valid together but in no order."""
    readers = [read for rule, read in store.rule_readers if not rule.parent]
    if not readers:
        return False
    return sum(any(read(old, new) for read in readers) for _, old, new in changes if old and new) > 1


def _learn(findings: Findings, clock: int, shard: Shard, group: list[PendingWrite]) -> bool:
    """Give each write what the script that declined it has found. Return whether it was about their own rows."""
    own = findings.get(shard) or ShardFinding()
    texts = dict(zip(map(bytes.decode, own.wrong[::2]), own.wrong[1::2], strict=True))
    for pending in group:
        text = texts.get(pending.intent.key)
        pending.waits = bool(own.waits)
        has_lost_race = text is not None and pending.row is not None  # one that had not read its row has lost none
        if has_lost_race or (own.waits and len(group) == 1):
            pending.lost_at = clock
        if text is not None:
            pending.row = Doc(text) if text else None
    if len(group) == 1:
        found = [
            (place.store, *row) for place, finding in findings.items() for row in with_keys(place, finding.unknown)
        ]
        group[0].found = [(store, key, doc) for store, key, doc in found if key is not None]
    return bool(own.wrong or own.waits)
