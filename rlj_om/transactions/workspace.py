"""The tables as a transaction sees them: the stored rows that it has fetched, with its own writes applied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import SchemaError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule
from rlj_om.schema.tables.table import Table
from rlj_om.transactions import checks, scope
from rlj_om.transactions.checks import Check
from rlj_om.transactions.history import NO_WRITES, WriteHistory
from rlj_om.transactions.own_rows import OwnRows
from rlj_om.transactions.undoable import UndoableDraft
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write import batches, limits
from rlj_om.write.cascade_steps import CascadeStep
from rlj_om.write.constraints import children_of
from rlj_om.write.encoding import encode
from rlj_om.write.intents import Delete, Intent
from rlj_om.write.updates import Update

WantedRows = Sequence[tuple[Table, Any]]  # rows, by primary key
HookScope = Callable[[WriteHistory], AbstractContextManager[None]]  # in which `before_save` sees these writes


def hook_test(related: RelatedStores) -> Callable[[Intent], bool]:
    """Return the test of whether applying a write may run `before_save`. A save has run that when it was made."""
    orphans_have_hook = any(
        rule.on_delete == "set_null" and store.model and vars(store.model)["__table__"].triggers.before_save
        for store in related.values()
        for rule in store.record.rules
    )

    def calls_hook(intent: Intent) -> bool:
        if isinstance(intent, Update):
            return intent.table.triggers.before_save is not None
        return orphans_have_hook and isinstance(intent, Delete)

    return calls_hook


class Workspace:
    """The rows that a transaction has fetched, and a draft in which its writes are applied to them.

    It moves from one moment of the transaction to another by undoing and applying only the writes between.
    """

    def __init__(self, catalog: Catalog, hook_scope: HookScope, earlier_time: int | None = None) -> None:
        self.catalog = catalog
        self.hook_scope = hook_scope
        self.known: dict[str, dict[str, Doc | None]] = defaultdict(dict)  # by a table's prefix: rows as stored
        self.checks: list[Check] = []  # that they still are
        self.fetched: list[tuple[Table, Any]] = []
        self.bytes_fetched = 0
        self._explored: dict[tuple[str, Rule], set[Any]] = defaultdict(set)  # the parents whose children are known
        self._start_draft(earlier_time)

    def _start_draft(self, earlier_time: int | None) -> None:
        """Begin an empty draft, with no writes applied. `earlier_time` is that of the draft which it replaces.

        Keeping that time gives the block's own rows the deadlines that they had, so that a repeated read finds them
        unchanged. No expired row is shown for it, since only live ones are fetched.
        """
        # The server's time wins if it is less: the earlier draft then went by a client's clock that runs fast.
        self.draft = UndoableDraft(checks.earliest((earlier_time, self.catalog.server.now())))
        self._applied = [NO_WRITES]  # each moment that the draft has passed through, up to its present one
        self._marks = [0]  # the draft's mark at each of those

    def rows(self, writes: WriteHistory, wanted: WantedRows = ()) -> Op[list[Doc | None]]:
        """Return the rows as these writes leave them. It raises what the writes would, but for constraints."""
        catalog = self.catalog

        def attempt() -> Op[list[Doc | None]]:
            """Fetch the rows that are wanted or written, and apply the writes, until no cascade needs more rows."""
            places = []
            for table, value in wanted:
                store = catalog.bound_stores.get(table) or (yield from catalog.bind(table))
                places.append((store, store.key_text(value), table, value))
            while len(self._applied) > writes.length + 2 * batches.BATCH:  # undoing many at once would hold a loop
                self._undo_to(len(self._applied) - batches.BATCH)
                yield YIELD_TO_LOOP
            while True:
                # A moment is the history up to one write, which is its `last`.
                pending = self._undo_all_but(writes)
                intents = [moment.last for moment in pending]
                related = (yield from batches.related_stores(catalog, intents)) if intents else RelatedStores()
                if any(self.draft.related.get(prefix, store) is not store for prefix, store in related.items()):
                    self._start_draft(self.draft.now)  # a table's record has changed
                    continue
                written = []
                for intent in intents:
                    store = related[intent.table.prefix]
                    written.append((store, store.key_text(intent.primary_key), intent.table, intent.primary_key))
                    if isinstance(intent, CascadeStep):
                        yield from self.fetch_by_key(intent.rows_needed(related))
                yield from self._fetch(places + written)
                if not pending or (yield from self._apply(pending, related)):
                    return [self.row(store, key) for store, key, _, _ in places]

        return catalog.with_retries(attempt)

    def last_writes(self) -> dict[tuple[str, str], Intent]:
        """Return, by a changed row's table prefix and key, the write that last changed it, perhaps by a cascade."""
        return {
            (store.record.prefix, key): moment.last
            for moment, (start, end) in zip(self._applied[1:], pairwise(self._marks), strict=True)
            for store, key in self.draft.rows_changed_between(start, end)
        }

    def free_in_chunks(self) -> Op[None]:
        """Free its rows a few at a time, since freeing many at once would hold an event loop."""
        yield from self.draft.free_in_chunks()
        for held in (self._applied, self._marks, self.checks, self.fetched):
            yield from batches.free_in_chunks(held)

    def has(self, store: Store, value: Any) -> bool:
        """Return whether the row with this primary key has been fetched, or found absent."""
        return store.key_text(value) in self.known[store.record.prefix]

    def take(self, store: Store, table: Table, value: Any, text: bytes | None) -> Check:
        """Note a row that has been fetched by other means."""
        key = store.key_text(value)
        self.known[store.record.prefix][key] = Doc(text) if text else None
        self.fetched.append((table, value))
        texts = [text] if text else []
        self.checks.append(Check.of_lookup(store.shard_for(value), store.by_key([value]), texts, [key]))
        return self.checks[-1]

    def own_rows(self, store: Store) -> OwnRows | None:
        """Return what the writes that were given last have done to a table, if anything."""
        drafted = self.draft.related.get(store.record.prefix)
        return OwnRows(self.draft, drafted) if drafted and self.draft.rows[drafted] else None

    def row(self, store: Store, key: str) -> Doc | None:
        """Return a row that has been fetched, as the writes that were given last leave it."""
        stored, drafted = self.known[store.record.prefix][key], self.draft.related.get(store.record.prefix)
        return self.draft.rows[drafted].get(key, stored) if drafted else stored

    @property
    def rows_written(self) -> int:
        """The number of rows that the applied writes have stored or deleted."""
        return sum(map(len, self.draft.rows.values()))

    def _undo_all_but(self, writes: WriteHistory) -> list[WriteHistory]:
        """Undo the applied writes that are not among these. Return the moments that are left to pass through."""
        pending = []
        # A history is a linked list. Walk back along it to the latest moment that the draft has passed through.
        while writes.length >= len(self._applied) or self._applied[writes.length] is not writes:
            pending.append(writes)
            writes = writes.previous
        if writes is not self._applied[-1]:  # else this may be a hook's query, in the middle of a write
            self._undo_to(writes.length)
        return pending[::-1]

    def _undo_to(self, length: int) -> None:
        """Take back all but the first `length` writes."""
        self.draft.undo_to(self._marks[length])
        del self._applied[length + 1 :], self._marks[length + 1 :]

    def _fetch(self, places: Iterable[tuple[Store, str, Table, Any]]) -> Op[None]:
        """Fetch those of the rows that are not known yet. Each is given as store, key text, table and key value."""
        missing: dict[Shard, dict[str, Any]] = defaultdict(dict)
        for store, key, table, value in places:
            if key not in self.known[store.record.prefix]:
                self.fetched.append((table, value))
                # In such a table the primary key does not tell the partition.
                for shard in store.shards if store.partitions_ignore_key else [store.shard_for(value)]:
                    missing[shard][key] = value
        yield from self.fetch_by_key(missing)

    def fetch_by_key(self, values_by_key: dict[Shard, dict[str, Any]]) -> Op[None]:
        """Fetch the rows with these primary keys, and note those that are absent too."""
        lookups = [(shard, shard.store.by_key(values.values())) for shard, values in values_by_key.items()]
        yield from self.fetch(lookups, [list(values) for values in values_by_key.values()])
        for shard, values in values_by_key.items():
            for key in values:
                self.known[shard.store.record.prefix].setdefault(key, None)

    def fetch(self, lookups: list[tuple[Shard, list[Part]]], keys: Sequence[list[str]] = ()) -> Op[None]:
        """Fetch the rows of some lookups. `keys` has those of each, if they are lookups by primary key."""
        found = (yield from checks.run_lookups(self.catalog.server, lookups, limits.MOST_BYTES)) if lookups else []
        self.bytes_fetched += sum([len(text) for texts in found for text in texts])
        for number, ((shard, lookup), texts) in enumerate(zip(lookups, found, strict=True)):
            own_keys = keys[number] if keys else []
            self.checks.append(Check.of_lookup(shard, lookup, texts, own_keys))
            prefix = shard.store.record.prefix
            drafted = self.draft.related.get(prefix)
            for doc in map(Doc, texts):
                key = own_keys[0] if len(own_keys) == 1 else shard.store.key_of(doc.data)
                if key is not None and drafted:
                    self.draft.learn(drafted, key, doc)
                elif key is not None:
                    self.known[prefix].setdefault(key, doc)

    def _apply(self, pending: list[WriteHistory], related: RelatedStores) -> Op[bool]:
        """Apply the last write of each moment. Return False if some are left, as a cascade had rows to fetch first."""
        draft = self.draft
        draft.related.update(related)
        draft.known.update({store: self.known[prefix] for prefix, store in related.items()})
        self._complete_writes = len(self._applied) - 1  # how many of the applied writes have had their whole effect
        try:
            yield from self._apply_until_hook_needs_cascade(pending, related)
        except BaseException as error:
            unexplored = self._parents_with_unfetched_children()
            self._undo_to(self._complete_writes if unexplored else len(self._applied) - 1)
            if not (unexplored and isinstance(error, Exception)):  # the cascade may delete the row that was in the way
                if isinstance(error, SchemaError):
                    yield from self._confirm_records()
                raise
        else:
            unexplored = self._parents_with_unfetched_children()
            if not unexplored:
                limits.check_size(self.rows_written)
                return True
            written = self.rows_written
            self._undo_to(self._complete_writes)
            limits.check_size(written)
        yield from self.fetch(
            [one for (child, rule), new in unexplored.items() for one in children_of(child, rule, new)]
        )
        for (child, rule), new in unexplored.items():
            self._explored[child.record.prefix, rule] |= new
        return False

    def _apply_until_hook_needs_cascade(self, pending: list[WriteHistory], related: RelatedStores) -> Op[None]:
        """Apply writes in order, but stop before a hook that would see rows which a cascade has yet to reach."""
        draft, calls_hook = self.draft, hook_test(related)
        for start in range(0, len(pending), batches.BATCH):
            if start:
                yield YIELD_TO_LOOP
            moments = pending[start : start + batches.BATCH]
            for moment in moments:
                moment.last.bind(related[moment.last.table.prefix])
            encode([moment.last for moment in moments])
            with scope.within(None):  # a query in a validator would come back here
                for moment in moments:
                    if not calls_hook(moment.last):
                        moment.last.apply(draft)
                    elif self._parents_with_unfetched_children(forget=False):
                        return
                    else:
                        self._complete_writes, draft.cascading_parents = moment.length - 1, {}
                        with self.hook_scope(moment.previous):
                            moment.last.apply(draft)
                    self._applied.append(moment)
                    self._marks.append(draft.mark())

    def _confirm_records(self) -> Op[None]:
        """Check that the records with unenforced rules are current, so that a refusal ends with its migration."""
        # Even an empty lookup checks the record.
        children = [store for store in self.draft.related.values() if store.unenforced_foreign_keys]
        yield from checks.run_lookups(self.catalog.server, [(child.shards[0], []) for child in children])

    def _parents_with_unfetched_children(self, forget: bool = True) -> dict[tuple[Store, Rule], set[Any]]:
        """Return the newly deleted parents whose children are yet to be fetched."""
        # This maps a child table and its foreign key to the keys of the deleted parents. `forget` empties it.
        cascading = self.draft.cascading_parents
        if forget:
            self.draft.cascading_parents = {}
        unexplored = {
            (child, rule): {key for key in parents if key not in self._explored[child.record.prefix, rule]}
            for (child, rule), parents in cascading.items()
        }
        return {reference: parents for reference, parents in unexplored.items() if parents}
