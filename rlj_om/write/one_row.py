"""A write of one row, through lua/write/row.lua. It is worked out like any other, but sent with far less around it."""

from collections import defaultdict
from typing import Any

from rlj_om.backends.commands import Change, Commands
from rlj_om.backends.store import Shard
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import RljError
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.constants import LARGE_ROW
from rlj_om.wire.effects import Op
from rlj_om.write.attempt import add_commands
from rlj_om.write.commit import note_deadlines
from rlj_om.write.constraints import Conditions, children_of
from rlj_om.write.draft import Draft, Rows
from rlj_om.write.encoding import encode
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation
from rlj_om.write.row_script import ANY_ROW, END, Declined, RowScript

Setback = tuple[Rows, RowReservation | None]  # what the general script is to go on from

_UNREAD = Doc(b"{}")  # stands for a row that must be there, whatever it holds


def attempt(
    catalog: Catalog, related: RelatedStores, intent: Intent, reservation: RowReservation | None
) -> Op[Setback | None]:
    """None if that has done the write."""
    store = related[intent.table.prefix]
    intent.bind(store)
    known: Rows = defaultdict(dict)
    if belief := intent.belief():
        known[store][intent.key] = belief
    if store.scattered or store.record.converting:
        return known, reservation
    encode((intent,))
    shard = store.shard_for(intent.value)
    try:
        run = _run(catalog, Draft(related, known, catalog.server.now()), intent, shard)
    except RljError:  # it stands only once the row is confirmed
        run = None
    if not run:
        return known, reservation
    if declined := (yield from run):
        return (yield from after(declined, related, known, intent, shard, reservation))
    intent.settle()
    return None


def _run(catalog: Catalog, draft: Draft, intent: Intent, shard: Shard) -> Op[Declined | None] | None:
    """None if the script cannot do this write."""
    store, key, script = intent.store, intent.key, RowScript.of(catalog, shard)
    old = draft.known[store].get(key)
    believed = old.text if old else b""
    unread = not old and intent.ignores_row and script.recipes[0] and (store.supports_blind_writes or not intent.grows)
    if unread and intent.needs_row:
        believed, draft.known = ANY_ROW, defaultdict(dict, {store: {key: _UNREAD}})
    intent.apply(draft)
    new = draft.rows[store].get(key, old)
    if new is old and believed is not ANY_ROW:
        return None
    written = len(new.text) if new else 0
    if written > LARGE_ROW or len(believed) > LARGE_ROW:
        return None
    changes, conditions, commands = [Change(key, old, new)], Conditions(draft), Commands()
    if new:
        conditions.check(store, changes)
    add_commands(shard, changes, commands)

    steps: list[Any] = []
    guards, others = conditions.guards, list(conditions.parents)
    if draft.tables_losing_rows:  # its children, if it has any, are for the general script
        note_deadlines(catalog, draft)
        others += [place for child in draft.child_tables(store) for place in child.shards if place.slot == shard.slot]
        for child, rule in draft.tables_losing_rows[store]:
            guards += children_of(child, rule, [intent.value], again=not new and rule.on_delete != "restrict")
    for place in others:
        if place.slot != shard.slot:
            return None
        steps += (theirs := RowScript.of(catalog, place)).version
        for parent in conditions.parents.get(place, ()):
            theirs.expect_lasting(parent, steps)
    if guards and any(place.slot != shard.slot for place, _ in guards):
        return None
    period = draft.period() if draft.shortest_ttl_ms or draft.valid_from or draft.valid_until else None
    recipe = script.recipes[not new or bool(draft.shortest_ttl_ms)] if unread else b""
    return script.run(catalog, key, believed, written, recipe, [*steps, END, *commands.flat()], guards, period)


def after(
    declined: Declined,
    related: RelatedStores,
    rows: Rows,
    intent: Intent,
    shard: Shard,
    reservation: RowReservation | None,
) -> Op[Setback | None]:
    """The row that the script saw may settle the write, as one that is refused or has nothing to do."""
    (clock, text, waits, found), reservation = declined, reservation or RowReservation()
    draft, known, key = Draft(related, rows, clock), rows[intent.store], intent.key
    believed = known.get(key)
    other = text != (believed.text if believed else b"")
    if text is not None and (waits or other or intent.needs_row):
        known[key] = Doc(text) if text else None
        if waits or (believed and other):  # it has lost no race for a row that it had not read, or that is as it was
            reservation.want(shard, [key])
            reservation.note_loss(draft.now)
        intent.apply(draft)
        if not any(map(draft.changes, list(draft.rows))):
            intent.settle()
            return None
    for store, name, doc in found:
        rows[store].setdefault(name, doc)
    if waits:
        reservation.defer_to_others()
        yield reservation.wait()
    return draft.known, reservation
