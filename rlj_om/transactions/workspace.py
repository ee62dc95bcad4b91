"""The tables as a transaction sees them: the stored rows that it has fetched, with its own writes applied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import SchemaError
from rlj_om.schema.document import Doc
from rlj_om.schema.record import Rule
from rlj_om.schema.table import Table
from rlj_om.scripts.write_protocol import Recheck
from rlj_om.transactions import checks, scope
from rlj_om.transactions.checks import Check
from rlj_om.wire.effects import TURN, Op
from rlj_om.write import batches, limits
from rlj_om.write.constraints import children_of
from rlj_om.write.draft import Draft
from rlj_om.write.encoding import encode
from rlj_om.write.intents import Intent
from rlj_om.write.updates import Update

Wanted = Sequence[tuple[Table, Any]]  # rows, by primary key


class Writes(NamedTuple):
    """A transaction's writes at some moment. The list only grows: dropping writes makes a new one."""

    intents: Sequence[Intent]
    length: int


HookScope = Callable[[Writes], AbstractContextManager[None]]  # in which `before_save` sees these writes


def calls_hook(intent: Intent) -> bool:
    """Whether applying it runs `before_save`. A save has run that by the time it is made."""
    return isinstance(intent, Update) and intent.table.triggers.before_save is not None


class Workspace:
    def __init__(self, catalog: Catalog, hook_scope: HookScope) -> None:
        self.catalog = catalog
        self.hook_scope = hook_scope
        self.known: dict[str, dict[str, Doc | None]] = defaultdict(dict)  # by a table's prefix: rows as stored
        self.checks: list[Check] = []  # that they still are
        self.fetched: list[tuple[Table, Any]] = []
        self.bytes_fetched = 0
        self._parents: dict[tuple[str, Rule], set[Any]] = defaultdict(set)  # those whose children are known
        self._draft: Draft | None = None
        self._applied = Writes((), 0)

    def rows(self, writes: Writes, wanted: Wanted = ()) -> Op[list[Doc | None]]:
        """The rows, after these writes. It raises what the writes would, but for constraints, which wait."""
        catalog = self.catalog

        def attempt() -> Op[list[Doc | None]]:
            places = []
            for table, value in wanted:
                store = catalog.bound.get(table) or (yield from catalog.bind(table))
                places.append((store, store.key_text(value), table, value))
            while True:  # other calls in the block may move the draft on whenever this one waits
                pending = self._pending(writes)
                related = (yield from batches.related_to(catalog, pending)) if pending else {}
                if self._draft and any(self._draft.related.get(name, s) is not s for name, s in related.items()):
                    self._draft = None  # a table's record has changed
                elif pending == self._pending(writes):
                    stores = [(related[intent.table.prefix], intent) for intent in pending]
                    touched = [(store, store.key_text(i.value), i.table, i.value) for store, i in stores]
                    if not ((yield from self._fetch(places + touched)) or (yield from self._apply(writes, related))):
                        return [self._row(store, key) for store, key, _, _ in places]

        return catalog.persist(attempt)

    def let_go(self) -> Op[None]:
        """Frees its rows a few at a time."""
        drafted: list[dict[Any, Doc | None]] = [*self._draft.rows.values(), self._draft.seen] if self._draft else []
        for rows in (*self.known.values(), *drafted):
            while rows:
                for _ in range(min(len(rows), batches.BATCH)):
                    rows.popitem()
                yield TURN

    def has(self, store: Store, value: Any) -> bool:
        return store.key_text(value) in self.known[store.record.prefix]

    def take(self, store: Store, table: Table, value: Any, text: bytes | None) -> Check:
        """Notes a row that has been fetched by other means."""
        key = store.key_text(value)
        self.known[store.record.prefix][key] = Doc(text) if text else None
        self.fetched.append((table, value))
        recheck = Recheck(store.by_key([value]), checks.digests([text] if text else []))
        self.checks.append(Check(store.shard_for(value), recheck, [key]))
        return self.checks[-1]

    def written(self, store: Store) -> dict[str, Doc | None]:
        """What the writes that were given last have done to a table."""
        if self._draft and (own := self._draft.related.get(store.record.prefix)):
            return self._draft.rows[own]
        return {}

    def _row(self, store: Store, key: str) -> Doc | None:
        return self.written(store).get(key, self.known[store.record.prefix][key])

    def _pending(self, writes: Writes) -> Sequence[Intent]:
        if self._applied.intents is not writes.intents or self._applied.length > writes.length:
            self._draft = None
        return writes.intents[self._applied.length if self._draft else 0 : writes.length]

    def _fetch(self, places: Iterable[tuple[Store, str, Table, Any]]) -> Op[bool]:
        """Whether any row had to be fetched."""
        missing: dict[Shard, dict[str, Any]] = defaultdict(dict)
        for store, key, table, value in places:
            if key not in self.known[store.record.prefix]:
                self.fetched.append((table, value))
                for shard in store.shards if store.scattered else [store.shard_for(value)]:
                    missing[shard][key] = value
        if not missing:
            return False
        lookups = [(shard, shard.store.by_key(values.values())) for shard, values in missing.items()]
        yield from self._learn(lookups, [list(values) for values in missing.values()])
        for shard, values in missing.items():
            for key in values:
                self.known[shard.store.record.prefix].setdefault(key, None)
        return True

    def _learn(self, lookups: list[tuple[Shard, list[Part]]], keys: Sequence[list[str]] = ()) -> Op[None]:
        found = yield from checks.look(self.catalog.server, lookups, limits.MOST_BYTES)
        self.bytes_fetched += sum([len(text) for texts in found for text in texts])
        for number, ((shard, lookup), texts) in enumerate(zip(lookups, found, strict=True)):
            check = Check(shard, Recheck(lookup, checks.digests(texts)))
            check.keys = keys[number] if keys else check.keys
            self.checks.append(check)
            store = shard.store
            for doc in map(Doc, texts):
                key = check.keys[0] if keys and len(check.keys) == 1 else store.key_of(doc.data)
                if key is not None:
                    self.known[store.record.prefix].setdefault(key, doc)

    def _apply(self, writes: Writes, related: RelatedStores) -> Op[bool]:
        """Whether it must be done again, since a cascade has reached rows that were not known."""
        pending, draft = self._pending(writes), self._draft
        if not pending:
            return False
        draft, self._draft = draft or Draft({}, defaultdict(dict), self.catalog.server.now()), None
        draft.related.update(related)
        draft.known.update({store: self.known[name] for name, store in related.items()})
        for start in range(0, len(pending), batches.BATCH):
            yield from [TURN] if start else ()
            some = pending[start : start + batches.BATCH]
            for intent in some:
                intent.bind(related[intent.table.prefix])
            encode(some)
            try:
                if not self._apply_some(some, draft, Writes(writes.intents, writes.length - len(pending) + start)):
                    break
            except SchemaError:  # a refusal must not outlast the migration, so the records behind it are confirmed
                children = [store for store in draft.related.values() if store.unenforced]
                yield from checks.look(self.catalog.server, [(child.shards[0], []) for child in children])
                raise
        limits.check_size(sum(map(len, draft.rows.values())))
        if not (unexplored := self._unexplored(draft)):
            self._draft, self._applied = draft, writes
            return False
        yield from self._learn(
            [lookup for (c, rule), new in unexplored.items() for lookup in children_of(c, rule, new)]
        )
        for (child, rule), new in unexplored.items():
            self._parents[child.record.prefix, rule] |= new
        return True

    def _apply_some(self, intents: Sequence[Intent], draft: Draft, earlier: Writes) -> bool:
        """False if it has stopped before a hook, which must not see rows that a cascade has yet to reach."""
        with scope.within(None):  # a query in a validator would come back here
            for number, intent in enumerate(intents, earlier.length):
                if not calls_hook(intent):
                    intent.apply(draft)
                    continue
                if self._unexplored(draft):
                    return False
                self._draft, self._applied = draft, Writes(earlier.intents, number)  # for the hook's queries
                try:
                    with self.hook_scope(self._applied):
                        intent.apply(draft)
                finally:
                    self._draft = None
        return True

    def _unexplored(self, draft: Draft) -> dict[tuple[Store, Rule], set[Any]]:
        """The deleted parents whose children are yet to be fetched."""
        return {
            (child, rule): new
            for (child, rule), parents in draft.cascading.items()
            if (new := parents.keys() - self._parents[child.record.prefix, rule])
        }
