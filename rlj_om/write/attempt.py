"""Turns a draft into scripts: one for each slot, of which only the main one may change rows."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import msgspec

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.errors import ForeignKeyError, PartitionError, RljError, SchemaError, StorageError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS
from rlj_om.scripts.write_protocol import MOST_SUBJECTS
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write.cascades import Explored
from rlj_om.write.constraints import Conditions, no_parent
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation
from rlj_om.write.write_script import WriteScript

_CLAIM_MS = 60_000


class Attempt:
    """One try at a write: the scripts that confirm a draft on the server and apply it."""

    __slots__ = (
        "_changes",
        "_parent_places",
        "_slots",
        "began",
        "checking_scripts",
        "claiming_script",
        "conditions",
        "draft",
        "error",
        "writing_script",
    )

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.began = time.monotonic()
        self.conditions = Conditions(draft)
        self._parent_places: dict[Shard, dict[int, str]] = {}  # each parent's key, by its places in the expectations
        self.error: RljError | None = None  # stands only if the scripts confirm what it was judged on
        self.claiming_script: WriteScript | None = None  # runs first
        self.checking_scripts: list[WriteScript] = []  # then these, together
        self.writing_script: WriteScript | None = None  # and this only if they found nothing
        self._changes: dict[Shard, list[DocChange]] = {}
        self._slots: dict[int, WriteScript] = defaultdict(WriteScript)

    def checked_changes(self) -> dict[Shard, list[DocChange]]:
        """Return the draft's changes by shard, or raise the error for the first constraint that they break."""
        by_shard: dict[Shard, list[DocChange]] = {}
        for store in list(self.draft.known):
            if changes := self.draft.changes(store):
                if store.record.converting_to:
                    raise SchemaError(
                        f"{store.name} is being converted to {store.record.converting_to}, and takes no writes until "
                        f"that is done. If the conversion was stopped, run it again."
                    )
                self.conditions.check(store, changes)
                by_shard |= _changes_by_shard(store, changes)
        self.conditions.check_removed_parents()
        return by_shard

    def write(self, changes: dict[Shard, list[DocChange]]) -> None:
        """Add the commands that make these changes to the scripts of their slots."""
        self._changes = changes
        for shard, rows in changes.items():
            script = self._slots[shard.slot]
            script.change(shard, rows)
            add_commands(shard, rows, script.commands)

    def commands(self, shard: Shard) -> Commands:
        return self.script(shard).commands

    def script(self, shard: Shard) -> WriteScript:
        """Return the script of a shard's slot, which from now on confirms that the shard's record is current."""
        script = self._slots[shard.slot]
        script.part(shard)
        return script

    def guards(self, shard: Shard) -> list[Part]:
        return self._slots[shard.slot].part(shard).guards or []

    def add_preconditions(self, intents: Sequence[Intent], explored: Explored | None = None) -> None:
        """Add to the scripts all that must be true on the server for the draft to stand. Call it after `write`."""
        slots = self._slots
        self.writing_script = next(iter(slots.values()), None)
        for shard, parts in explored.guards(self.draft) if explored else self.conditions.cascades():
            slots[shard.slot].guard(shard, parts)
        if not self.error:  # an error needs only the rows that it was judged on
            self._add_constraint_checks()
        if self.writing_script and len(slots) > 1:
            raise _spans_slots([shard for script in slots.values() for shard in script.shards])
        self._add_unchanged_rows(intents)
        self._add_child_table_records()
        self.checking_scripts = [script for script in slots.values() if script is not self.writing_script]

    def _add_constraint_checks(self) -> None:
        """Have the scripts look for rows that would break a constraint, and see that each parent exists."""
        for shard, parts in self.conditions.guards:
            self._slots[shard.slot].guard(shard, parts)
        for shard, parents in self.conditions.parents.items():
            script, places = self._slots[shard.slot], self._parent_places.setdefault(shard, {})
            for some in chunks(list(parents), MOST_SUBJECTS):
                for expectation in shard.store.exists_without_ttl(shard, some):
                    places.update(enumerate(some, script.expect(shard, expectation) - len(some)))

    def _add_unchanged_rows(self, intents: Sequence[Intent]) -> None:
        """Have the scripts confirm the rows that the draft has relied on and does not change."""
        for store, known in self.draft.known.items():
            for shard, rows in _known_rows_by_shard(store, known, intents):
                changes = self._changes.get(shard, ())
                may_have_unchanged_rows = len(rows) > len(changes) or len(store.shards) > 1
                if may_have_unchanged_rows:
                    changing = {change.key for change in changes}
                    self._slots[shard.slot].believe(shard, [row for row in rows.items() if row[0] not in changing])

    def _add_child_table_records(self) -> None:
        """Have the scripts confirm the records of a deleted row's child tables, which may have gained a foreign key."""
        for parent in self.draft.tables_losing_rows:
            for child in self.draft.child_tables(parent):
                for shard in child.shards:
                    # A refusal must not outlast the migration.
                    if shard.slot in self._slots or child.unenforced_foreign_keys:
                        self._slots[shard.slot].part(shard)

    def missing_parent(self, shard: Shard, unmet: Collection[int]) -> ForeignKeyError | None:
        """Return a ForeignKeyError if any unmet expectation is that a parent exists."""
        places = self._parent_places.get(shard, {})
        for place in sorted(places.keys() & unmet):
            return no_parent(*self.conditions.parents[shard][places[place]], shard.store, places[place])
        return None

    def stamp(self, reservation: RowReservation, clock_tolerance: int) -> None:
        """Give the scripts what depends on the moment of sending: when they are valid, and the rows to reserve."""
        period = self.draft.period(time.monotonic() - self.began, clock_tolerance)
        for script in self._slots.values():
            script.request.after, script.request.before = period
            script.request.most_bytes = self.draft.most_bytes
        ticket = reservation.ticket()
        for script in [self.writing_script] if self.writing_script else self.checking_scripts:
            script.request.turn = ticket
            if ticket:
                for shard, part in script.shards.items():
                    part.turns = list(reservation.wanted.get(shard.prefix, ())) or msgspec.UNSET

    def free_in_steps(self) -> Op[None]:
        """Free a large, finished attempt a part at a time, since freeing all at once would hold an event loop."""
        self.writing_script = None
        for part in (self._slots, self._changes, self.draft.rows_seen_by_models, self.draft.rows):
            part.clear()
            yield YIELD_TO_LOOP

    def keys_to_claim(self) -> list[tuple[Shard, str]]:
        """Return the new primary keys that a row in another slot could take at the same moment."""
        if not (self.writing_script and self.checking_scripts):
            return []
        known = self.draft.known
        scattered = [(shard, changes) for shard, changes in self._changes.items() if shard.store.partitions_ignore_key]
        return [(shard, c.key) for shard, changes in scattered for c in changes if not known[shard.store][c.key]]

    def claim(self, new: list[tuple[Shard, str]], name: str) -> None:
        """Keep primary keys unique across slots, with no lock.

        A writer claims a key in its own partition, then removes every other partition's claim to it while
        seeing that no row is there, then writes if its claim is still there. Of two, at most one gets through.
        """
        claims = self.claiming_script = WriteScript()
        for shard, key in new:
            claims.part(shard)
            claims.commands.add("HSET", shard.prefix + keys.CLAIMS).extend((key, name))
            claims.commands.add("PEXPIREAT", shard.prefix + keys.CLAIMS)[:] = [str(self.draft.now + _CLAIM_MS)]
            self._slots[shard.slot].expect(shard, (name, "HGET", shard.prefix + keys.CLAIMS, key))
            for partition in shard.store.shards:
                self.commands(partition).add("HDEL", partition.prefix + keys.CLAIMS).append(key)


def add_commands(shard: Shard, changes: list[DocChange], commands: Commands) -> None:
    """Add the commands that store some changes and their index entries. Raise SchemaError if a row does not fit."""
    try:
        shard.store.write(shard, changes, commands)
    except StorageError:
        raise
    except WRONG_TYPE_ERRORS as error:
        raise SchemaError(
            f"A {shard.store.name} does not fit the indexes recorded at {shard.store.home_prefix}{keys.META} "
            f"({error}). Run rlj_om.migrate(), or update this program if its models are the older ones."
        ) from None


def _changes_by_shard(store: Store, changes: list[DocChange]) -> dict[Shard, list[DocChange]]:
    """Group changes by shard. A row whose partition key changes leaves one shard and enters another."""
    if len(store.shards) == 1:
        return {store.shards[0]: changes}
    by_shard = defaultdict(list)
    for key, old, new in changes:
        source = store.shard_of(old.data) if old else None
        target = store.shard_of(new.data) if new else None
        if source and source is not target:
            by_shard[source].append(DocChange(key, old, None))
        if target:
            by_shard[target].append(DocChange(key, old if source is target else None, new))
    return by_shard


def _known_rows_by_shard(
    store: Store, known: dict[str, Doc | None], intents: Sequence[Intent]
) -> Iterable[tuple[Shard, dict[str, Doc | None]]]:
    """Group the known rows by the shard that confirms them. An absent row may have to be confirmed in every shard."""
    if len(store.shards) == 1:
        return [(store.shards[0], known)]
    values = (
        {}
        if store.partitions_ignore_key
        else {intent.key: intent.primary_key for intent in intents if intent.store is store}
    )
    places: dict[Shard, dict[str, Doc | None]] = defaultdict(dict)
    for key, doc in known.items():
        if doc:
            places[store.shard_of(doc.data)][key] = doc
        else:
            for shard in [store.shard_for(values[key])] if key in values else store.shards:
                places[shard][key] = None
    return places.items()


def _spans_slots(shards: list[Shard]) -> PartitionError:
    places = ", ".join(f"{shard.store.name} partition {shard.number}" for shard in shards[:4])
    return PartitionError(
        f"This write spans cluster slots ({places}), so it cannot be atomic, and nothing was written. Keep it to "
        "one partition key, or write in batches: add(rows), update(use_transaction=False) or "
        "delete(use_transaction=False). To change a row's partition key, delete the row and save it anew."
    )
