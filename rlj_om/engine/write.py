"""Applies intents atomically: work out a draft, have the script confirm and apply it, and repeat if it cannot."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import msgspec

from rlj_om.backends import keys
from rlj_om.backends.store import Change, Commands, Shard, Store
from rlj_om.engine import intents
from rlj_om.engine.calls import ask, clock
from rlj_om.engine.catalog import Catalog, Family
from rlj_om.engine.constraints import Conditions, no_parent
from rlj_om.engine.draft import Draft, NeedsClock, Rows
from rlj_om.engine.intents import Intent, Save
from rlj_om.errors import ConflictError, LimitError, PartitionError, RljError, SchemaError
from rlj_om.schema.document import Doc
from rlj_om.schema.record import ILL_TYPED
from rlj_om.wire import scripts
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import PATIENCE, Call

MOST_ROWS = 100_000  # in one atomic write, cascades included
Carrier = Callable[[Call], bool]  # runs the script in a user's pipeline; true if it was applied

_CLAIM_MS = 60_000
_encode = msgspec.json.Encoder().encode


class _Writer:
    """A name under which writes are numbered. One write uses it at a time."""

    free: list["_Writer"] = []

    def __init__(self) -> None:
        self.name = os.urandom(9).hex()
        self.number = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Writer.free.clear)


def too_many() -> LimitError:
    return LimitError(
        f"One atomic write may touch at most {MOST_ROWS:,} rows, those that a cascade reaches included. "
        "Nothing was written. Write in batches: add(rows), update(use_transaction=False), or "
        "delete(use_transaction=False), children first."
    )


class _Script:
    """What one run of the write script is to confirm and do."""

    def __init__(self) -> None:
        self.shards: dict[Shard, dict[str, Any]] = {}
        self.texts: dict[Shard, list[bytes]] = {}
        self.commands = Commands()
        self.call: Call

    def entry(self, shard: Shard) -> dict[str, Any]:
        if shard not in self.shards:
            self.shards[shard], self.texts[shard] = {**shard.wire, "keys": [], "changed": 0}, []
        return self.shards[shard]

    def believe(self, shard: Shard, rows: Sequence[tuple[Any, ...]]) -> None:
        """Each row starts with its key and the document that is believed to be there."""
        self.entry(shard)["keys"] += [row[0] for row in rows]
        self.texts[shard] += [row[1].text if row[1] else b"" for row in rows]

    def seal(self, only_deletes: bool, **options: Any) -> Call:
        args = [_encode({"shards": list(self.shards.values()), **options})]
        for texts in self.texts.values():
            args += texts
        script = scripts.DELETE if only_deletes else scripts.WRITE
        self.call = Call(script, next(iter(self.shards)).at, args + self.commands.flat())
        return self.call


class Write:
    """One atomic write. `prepare` does no I/O, so the next write can be made ready while one is applied."""

    def __init__(self, catalog: Catalog, family: Family, asked: Sequence[Intent] = ()) -> None:
        if len(asked) > MOST_ROWS:
            raise too_many()
        self.server = catalog.server
        self.family = family
        self.intents = asked
        self.known: Rows = defaultdict(dict)
        self.due: list[Shard] = []  # those with expired rows to clear away
        self._most = 200  # unknown rows that the guards may return
        self._main: _Script | None = None
        self._writer: _Writer | None = None
        for intent in asked:
            intent.bind(family[intent.table.prefix])
            if intent.origin:
                self.known[intent.store].setdefault(intent.key, intent.origin)
        for _, saves in groupby((i for i in asked if isinstance(i, Save)), key=lambda save: save.table):
            intents.encode(list(saves))

    def work_out(self, draft: Draft) -> None:
        for intent in self.intents:
            intent.apply(draft)

    def also(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """For maintenance: more commands, to run if the beliefs hold."""

    def prepare(self, rehearse: bool = False) -> None:
        draft = Draft(self.family, self.known, self.server.now())
        conditions = self._conditions = Conditions(draft)
        self._error: RljError | None = None
        changes: dict[Shard, list[Change]] = {}
        try:
            self.work_out(draft)
            changes = self._changes(draft, conditions)
            conditions.check_endings()
        except RljError as error:
            self._error = error
        self._error = self._error or conditions.error
        if sum(map(len, self.known.values())) > MOST_ROWS:
            raise too_many()
        self._applies = not (self._error or rehearse)
        self._scripts = self._assemble(draft, conditions, changes if self._applies else {})

    def _changes(self, draft: Draft, conditions: Conditions) -> dict[Shard, list[Change]]:
        by_shard: dict[Shard, list[Change]] = {}
        for store, known in list(self.known.items()):
            rows = draft.rows[store]
            for key, doc in known.items() if any(known.values()) else ():
                if doc and key not in rows and draft.is_expired(store, doc):
                    rows[key] = None
            changes = [Change(key, known[key], new) for key, new in rows.items() if new or known[key]]
            if not changes:
                continue
            if store.record.converting:
                raise SchemaError(
                    f"{store.name} is being converted to {store.record.converting}, and takes no writes until "
                    f"that is done. If the conversion was stopped, run it again."
                )
            conditions.check(store, changes)
            if len(store.shards) == 1:
                by_shard[store.shards[0]] = changes
                continue
            for key, old, new in changes:
                source, target = (doc and store.shard_of(doc.data) for doc in (old, new))
                if source and source is not target:
                    by_shard.setdefault(source, []).append(Change(key, old, None))
                if target:
                    by_shard.setdefault(target, []).append(Change(key, old if source is target else None, new))
        return by_shard

    def _assemble(self, draft: Draft, conditions: Conditions, changes: dict[Shard, list[Change]]) -> list[_Script]:
        """A script for each slot. Only one may change rows; it comes last."""
        slots: dict[int, _Script] = defaultdict(_Script)
        for shard, rows in changes.items():
            script = slots[shard.slot]
            script.believe(shard, rows)
            script.entry(shard)["changed"] = len(rows)
            try:
                shard.store.write(shard, rows, script.commands)
            except ILL_TYPED as error:
                raise SchemaError(
                    f"A {shard.store.name} does not fit the indexes recorded at {shard.store.home}{keys.META} "
                    f"({error}). Run rlj_om.migrate(), or update this program if its models are the older ones."
                ) from None
        if self._applies:
            self.also(draft, lambda shard: (slots[shard.slot].entry(shard), slots[shard.slot].commands)[1])
        writing = list(slots)
        # An error stands only once cascades are fully known, and needs nothing else confirmed.
        for guards in (conditions.cascades, {} if self._error else conditions.guards):
            for shard, parts in guards.items():
                slots[shard.slot].entry(shard).setdefault("guards", []).extend(parts)
        for shard, parents in {} if self._error else conditions.parents.items():
            slots[shard.slot].entry(shard)["parents"] = list(parents)
        if writing and len(slots) > 1:
            raise _spans_slots([shard for script in slots.values() for shard in script.shards])
        self._main = slots[writing[0]] if writing else None
        self._claims: _Script | None = None
        for store, known in self.known.items():
            self._confirm(store, known, changes, slots)
        return sorted(slots.values(), key=lambda script: script is self._main)

    def _confirm(
        self,
        store: Store,
        known: dict[str, Doc | None],
        changes: dict[Shard, list[Change]],
        slots: dict[int, _Script],
    ) -> None:
        """Adds the beliefs about rows that are not being changed."""
        if len(store.shards) == 1:
            shard = store.shards[0]
            if len(changes.get(shard, ())) < len(known):
                changing = {change.key for change in changes.get(shard, ())}
                slots[shard.slot].believe(shard, [row for row in known.items() if row[0] not in changing])
            return
        homes = {intent.key: intent.value for intent in self.intents if intent.store is store}
        places = defaultdict(list)
        for key, doc in known.items():
            certain = (
                store.shard_of(doc.data)
                if doc
                else None
                if store.scattered or key not in homes
                else store.shard_for(homes[key])
            )
            for shard in [certain] if certain else store.shards:
                places[shard].append((key, doc))
        new = [(s, c.key) for s in store.shards for c in changes.get(s, ()) if store.scattered and not known[c.key]]
        for shard, rows in places.items():
            changing = {change.key for change in changes.get(shard, ())}
            slots[shard.slot].believe(shard, [row for row in rows if row[0] not in changing])
        if new and len({shard.slot for shard in store.shards}) > 1:
            self._claim(store, new, slots)

    def _claim(self, store: Store, new: list[tuple[Shard, str]], slots: dict[int, _Script]) -> None:
        """Keeps primary keys unique across slots, with no lock.

        A writer claims a key in its own partition, then removes every other partition's claim to it while
        seeing that no row is there, then writes if its claim is still there. Of two, at most one gets through.
        """
        claims, name, main = self._claims or _Script(), self._take_writer().name, slots[new[0][0].slot]
        self._claims = claims
        for shard, key in new:
            claims.entry(shard)
            claims.commands.add("HSET", shard.at + keys.CLAIMS).extend((key, name))
            claims.commands.add("PEXPIRE", shard.at + keys.CLAIMS)[:] = [_CLAIM_MS]
            main.entry(shard).setdefault("claims", []).append(key)
        for shard in store.shards:
            slots[shard.slot].commands.remove("HDEL", shard.at + keys.CLAIMS).extend([key for _, key in new])

    def _take_writer(self) -> _Writer:
        if not self._writer:
            try:
                self._writer = _Writer.free.pop()
            except IndexError:
                self._writer = _Writer()
        return self._writer

    def _seal(self, script: _Script) -> Call:
        options: dict[str, Any] = {"most": self._most}
        slot = next(iter(script.shards)).slot
        if self.server.audit_due(slot):
            options["audit"] = True
        if script is self._main:
            writer = self._take_writer()
            writer.number += 1
            options |= {"writer": writer.name, "number": writer.number}
        grows = script is self._claims or (script is self._main and not self._only_deletes())
        return script.seal(not grows, **options)

    def _only_deletes(self) -> bool:
        return all(isinstance(intent, intents.Delete) for intent in self.intents)

    def start(self) -> Op[None]:
        """Sends a prepared write without waiting, if it is a single script."""
        if self._scripts == [self._main] and self._main:
            yield from self.server.start(self._seal(self._main))

    def run(self, prepared: bool = False, carrier: Carrier | None = None) -> Op[None]:
        deadline, attempts, rehearse = time.monotonic() + PATIENCE, 0, bool(carrier)
        while True:
            try:
                if attempts or not prepared:
                    self.prepare(rehearse)
            except NeedsClock:
                yield from clock(self.server, next(iter(self.family.values())).home)
                continue
            attempts += 1
            if carrier and self._main and len(self._scripts) == 1:
                carried, carrier = carrier(self._seal(self._main)), None
                if carried:
                    break
                continue
            if (yield from self._send()):
                if self._error:
                    raise self._error
                if not rehearse:
                    break
                rehearse = False
            elif attempts > 20 and time.monotonic() > deadline:
                raise ConflictError("Other writers kept changing the rows of this write. Nothing was written.")
            elif attempts > 3:
                yield Sleep(random.random() * min(attempts, 40) * 0.0005)
        if self._writer:  # after an error it is not used again: its last write may still be on its way
            _Writer.free.append(self._writer)
        for intent in self.intents:
            intent.settle()

    def _send(self) -> Op[bool]:
        """Whether every belief held, in which case the write, if any, is done."""
        if self._claims:
            yield from ask(self.server, self._seal(self._claims))
        others = [script for script in self._scripts if script is not self._main]
        for script in others:
            yield from self.server.start(self._seal(script))
        replies = []
        for script in others:
            replies.append((script, (yield from ask(self.server, script.call))))
        if self._main and all(reply[0] == b"ok" for _, reply in replies):
            call = getattr(self._main, "call", None) or self._seal(self._main)
            replies.append((self._main, (yield from ask(self.server, call))))
        for script, reply in replies:
            self.server.set_clock(reply[1])
            shards = list(script.shards)
            if self.server.audit_due(shards[0].slot) and b'"audit"' in script.call.args[0]:
                self.server.audited(shards[0].slot)
            if reply[0] == b"ok":
                self.due += [shards[number - 1] for number in reply[2]]
        findings = [pair for s, reply in replies if reply[0] != b"ok" for pair in zip(s.shards, reply[2], strict=True)]
        if findings:
            self._learn(findings)
        return not findings

    def _learn(self, findings: list[tuple[Shard, list[list[bytes]]]]) -> None:
        found: list[tuple[Store, str, Doc]] = []
        news = False
        for shard, (wrong, unknown, _) in findings:
            store, news = shard.store, news or bool(wrong or unknown)
            for key, text in zip(map(bytes.decode, wrong[::2]), wrong[1::2], strict=True):
                self.known[store][key] = None
                found += [(store, key, Doc(text))] if text else []
            for doc in map(Doc, unknown):
                own = store.key_of(doc.data)
                if own is None or self._misplaced(store, own, doc):
                    raise SchemaError(
                        f"A row at {store.home}* is not stored under its own primary key, or an index disagrees "
                        f"with it; it begins {doc.text[:40]!r}. Run rlj_om.check(repair=True)."
                    )
                found.append((store, own, doc))
            self._most *= 4 if len(unknown) >= self._most else 1
        for store, key, doc in found:  # after the absences: a row may have moved between partitions
            self.known[store][key] = doc
        self._most = min(self._most, MOST_ROWS + 1)
        for shard, (_, _, missing) in () if news else findings:
            for key in map(bytes.decode, missing):
                raise no_parent(*self._conditions.parents[shard][key], shard.store, key)

    def _misplaced(self, store: Store, key: str, doc: Doc) -> bool:
        """Whether a guard keeps finding a document that its key does not hold."""
        self._sightings: dict[bytes, int] = getattr(self, "_sightings", {})
        self._sightings[doc.text] = self._sightings.get(doc.text, 0) + 1
        return self._sightings[doc.text] > 20


def _spans_slots(shards: list[Shard]) -> PartitionError:
    places = ", ".join(f"{shard.store.name} partition {shard.number}" for shard in shards[:4])
    return PartitionError(
        f"This write spans cluster slots ({places}), so it cannot be atomic, and nothing was written. Keep it to "
        "one partition key, or write in batches: add(rows), update(use_transaction=False) or "
        "delete(use_transaction=False). To change a row's partition key, delete the row and save it anew."
    )
