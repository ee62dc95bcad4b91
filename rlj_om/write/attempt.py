"""Turns a draft into scripts: one for each slot, of which only the main one may change rows."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from rlj_om.backends import keys
from rlj_om.backends.commands import Change, Commands
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.errors import ForeignKeyError, PartitionError, RljError, SchemaError, StorageError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS
from rlj_om.write.constraints import Conditions, no_parent
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation
from rlj_om.write.write_script import WriteScript

_CLAIM_MS = 60_000


class Attempt:
    __slots__ = (
        "_changes",
        "_parents_from",
        "_slots",
        "began",
        "claims",
        "conditions",
        "draft",
        "error",
        "main",
        "others",
    )

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.began = time.monotonic()
        self.conditions = Conditions(draft)
        self._parents_from: dict[Shard, int] = {}  # where the expectations about parents start
        self.error: RljError | None = None  # stands only if the scripts confirm what it was judged on
        self.claims: WriteScript | None = None  # runs first
        self.others: list[WriteScript] = []  # then these, together
        self.main: WriteScript | None = None  # and this only if they found nothing
        self._changes: dict[Shard, list[Change]] = {}
        self._slots: dict[int, WriteScript] = defaultdict(WriteScript)

    def judge(self) -> dict[Shard, list[Change]]:
        """The draft's changes. Raises the first constraint that they break."""
        by_shard: dict[Shard, list[Change]] = {}
        for store in list(self.draft.known):
            if changes := self.draft.changes(store):
                if store.record.converting:
                    raise SchemaError(
                        f"{store.name} is being converted to {store.record.converting}, and takes no writes until "
                        f"that is done. If the conversion was stopped, run it again."
                    )
                self.conditions.check(store, changes)
                by_shard |= _placed(store, changes)
        self.conditions.check_endings()
        return by_shard

    def write(self, changes: dict[Shard, list[Change]]) -> None:
        self._changes = changes
        for shard, rows in changes.items():
            script = self._slots[shard.slot]
            script.change(shard, rows)
            add_commands(shard, rows, script.commands)

    def commands(self, shard: Shard) -> Commands:
        return self.script(shard).commands

    def script(self, shard: Shard) -> WriteScript:
        """The script of the shard's slot, which from now on confirms the shard's record."""
        script = self._slots[shard.slot]
        script.part(shard)
        return script

    def guards(self, shard: Shard) -> list[Part]:
        return self._slots[shard.slot].part(shard).guards

    def confirm(self, intents: Sequence[Intent]) -> None:
        """Adds all that must be true for the draft to stand. It comes after the commands."""
        draft, slots = self.draft, self._slots
        self.main = next(iter(slots.values()), None)
        for shard, parts in self.conditions.cascades():
            slots[shard.slot].guard(shard, parts)
        if not self.error:  # an error needs only the rows that it was judged on
            for shard, parts in self.conditions.guards:
                slots[shard.slot].guard(shard, parts)
            for shard, parents in self.conditions.parents.items():
                expected, lasting = slots[shard.slot].part(shard).expected, shard.store.exists_without_ttl
                self._parents_from[shard] = len(expected)
                for key in parents:
                    expected += lasting(shard, key)
        if self.main and len(slots) > 1:
            raise _spans_slots([shard for script in slots.values() for shard in script.shards])
        for store, known in draft.known.items():
            for shard, rows in _places(store, known, intents):
                changes = self._changes.get(shard, ())
                if len(rows) > len(changes) or len(store.shards) > 1:
                    changing = {change.key for change in changes}
                    slots[shard.slot].believe(shard, [row for row in rows.items() if row[0] not in changing])
        for parent in draft.ended:  # a child may have gained a foreign key since its record was read
            for shard in (shard for child in draft.child_tables(parent) for shard in child.shards):
                if shard.slot in slots or shard.store.unenforced:  # a refusal must not outlast the migration
                    slots[shard.slot].part(shard)
        self.others = [script for script in slots.values() if script is not self.main]

    def missing_parent(self, shard: Shard, unmet: Collection[int]) -> ForeignKeyError | None:
        """The error, if any of these expectations, numbered from 1, is about a parent."""
        parents = self.conditions.parents[shard] if shard in self._parents_from else {}
        about = [key for key in parents for _ in shard.store.exists_without_ttl(shard, key)]
        for number, key in enumerate(about, self._parents_from.get(shard, 0) + 1):
            if number in unmet:
                return no_parent(*parents[key], shard.store, key)
        return None

    def stamp(self, reservation: RowReservation, leeway: int) -> None:
        """Adds what depends on the moment of sending."""
        period = self.draft.period(time.monotonic() - self.began, leeway)
        for script in self._slots.values():
            script.request.after, script.request.before = period
            script.request.most_bytes = self.draft.most_bytes
        ticket = reservation.ticket()
        for script in [self.main] if self.main else self.others:
            script.request.turn = ticket
            for shard, part in script.shards.items() if ticket else ():
                part.turns = list(reservation.wanted.get(shard.prefix, ()))

    def unclaimed(self) -> list[tuple[Shard, str]]:
        """The new keys that a row in another slot could take at the same moment."""
        if not (self.main and self.others):
            return []
        known = self.draft.known
        scattered = [(shard, changes) for shard, changes in self._changes.items() if shard.store.scattered]
        return [(shard, c.key) for shard, changes in scattered for c in changes if not known[shard.store][c.key]]

    def claim(self, new: list[tuple[Shard, str]], name: str) -> None:
        """Keeps primary keys unique across slots, with no lock.

        A writer claims a key in its own partition, then removes every other partition's claim to it while
        seeing that no row is there, then writes if its claim is still there. Of two, at most one gets through.
        """
        claims = self.claims = WriteScript()
        for shard, key in new:
            claims.part(shard)
            claims.commands.add("HSET", shard.prefix + keys.CLAIMS).extend((key, name))
            claims.commands.add("PEXPIREAT", shard.prefix + keys.CLAIMS)[:] = [str(self.draft.now + _CLAIM_MS)]
            self._slots[shard.slot].expect(shard, (name, "HGET", shard.prefix + keys.CLAIMS, key))
            for partition in shard.store.shards:
                self.commands(partition).add("HDEL", partition.prefix + keys.CLAIMS).append(key)


def add_commands(shard: Shard, changes: list[Change], commands: Commands) -> None:
    try:
        shard.store.write(shard, changes, commands)
    except StorageError:
        raise
    except WRONG_TYPE_ERRORS as error:
        raise SchemaError(
            f"A {shard.store.name} does not fit the indexes recorded at {shard.store.home}{keys.META} "
            f"({error}). Run rlj_om.migrate(), or update this program if its models are the older ones."
        ) from None


def _placed(store: Store, changes: list[Change]) -> dict[Shard, list[Change]]:
    """A row whose partition key changes leaves one shard and enters another."""
    if len(store.shards) == 1:
        return {store.shards[0]: changes}
    by_shard = defaultdict(list)
    for key, old, new in changes:
        source, target = (doc and store.shard_of(doc.data) for doc in (old, new))
        if source and source is not target:
            by_shard[source].append(Change(key, old, None))
        if target:
            by_shard[target].append(Change(key, old if source is target else None, new))
    return by_shard


def _places(
    store: Store, known: dict[str, Doc | None], intents: Sequence[Intent]
) -> Iterable[tuple[Shard, dict[str, Doc | None]]]:
    """Where each belief is confirmed. That a row is absent may have to be seen in every partition."""
    if len(store.shards) == 1:
        return [(store.shards[0], known)]
    values = {} if store.scattered else {intent.key: intent.value for intent in intents if intent.store is store}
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
