"""The plain save of a row with no deadline, with all that does not depend on the row worked out once for its table.

It judges nothing. Where the row or the server's answer is not the usual one, the save goes on as an intent.
"""

from collections import defaultdict
from itertools import chain
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import RljError
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, Doc, changed_members
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, members_read
from rlj_om.schema.records.rules import new_values_reader
from rlj_om.schema.tables.computed import cached_fields
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.constants import LARGE_ROW
from rlj_om.wire.effects import Op
from rlj_om.write import batches, expiry, limits, one_row
from rlj_om.write.draft import Rows
from rlj_om.write.intents import Save, assign, differences, origin_of, with_carried_over
from rlj_om.write.row_script import END, Declined, RowScript

_PREPARED_SAVES = CacheKind[Table, "PreparedSave | None"]()  # None for a table whose saves cannot be prepared


def prepared_save(catalog: Catalog, table: Table) -> "PreparedSave | None":
    """None until a write has met the table, and for one whose saves take more."""
    prepared = catalog.caches.of(_PREPARED_SAVES)
    found = prepared.get(table)
    if found or table in prepared or not (related := catalog.related_cache.get(table)):
        return found
    fits = _is_plain(table, related[table.prefix], related)
    found = prepared[table] = PreparedSave(catalog, table, related) if fits else None
    return found


def _is_plain(table: Table, store: Store, related: RelatedStores) -> bool:
    record, triggers = store.record, table.triggers
    if triggers.change_rows or triggers.lifetimes or record.converting or store.codec(table).guards_writes:
        return False
    if cached_fields(table.model):
        return False
    stores = [store, *(related.get(rule.parent) for rule in record.rules if rule.parent)]
    together = all(s and len(s.shards) == 1 and s.shards[0].slot == store.shards[0].slot for s in stores)
    sets = [index for index in record.indexes if index.form in SORTED_SETS]
    single = not any(index.form in ("words", "interval") or index.paths[0].many for index in sets)
    return together and single and all(rule.kind != "no_overlap" for rule in record.rules)


def _as_intent(catalog: Catalog, intent: Save) -> Op[Any]:
    yield from batches.write_atomically(catalog, [intent])
    return intent.result


class PreparedSave:
    def __init__(self, catalog: Catalog, table: Table, related: RelatedStores) -> None:
        store = self._store = related[table.prefix]
        shard = self._shard = store.shards[0]
        self._table, self._related, self._codec = table, related, store.codec(table)
        self._plain = table.source.key.kind.plain
        self._script = RowScript.of(catalog, shard)
        self._key_members = members_read((store.key_path,))
        rules = store.record.rules
        parents = [RowScript.of(catalog, related[rule.parent].shards[0]) if rule.parent else None for rule in rules]
        self._rules = [
            (r, members_read(r.paths), new_values_reader(r), parent) for r, parent in zip(rules, parents, strict=True)
        ]

    def run(self, catalog: Catalog, model: Any, create: bool) -> Op[Any]:
        """With `create`, the model is new and its key must be free."""
        table, store = self._table, self._store
        own, codec = table.codec.values(model), table.codec
        [checked] = codec.check([own])
        changes = None if own == checked.__dict__ else differences(own, checked)
        value, origin, birth = table.key.of(checked), origin_of(model) or b"", store.record.birth
        if value is None or (
            origin and (model._birth != birth or ANY_EXPIRES_MARK in origin or len(origin) > LARGE_ROW)
        ):
            return (yield from _as_intent(catalog, self._intent(model, checked, changes, create)))
        [doc] = self._codec.encode([checked], store.document_form)
        old = Doc(origin) if origin else None
        guards: list[tuple[Shard, list[Part]]] = []
        try:
            key, new = (
                store.key_text(self._plain(value)),
                with_carried_over(self._codec, doc, old, True) if old else doc,
            )
            steps = self._steps(key, old, new, guards)
        except (RljError, *WRONG_TYPE_ERRORS):
            steps = None
        if not steps:
            return (yield from _as_intent(catalog, self._intent(model, checked, changes, create)))
        recipe = b"" if old or create or not store.supports_blind_writes else self._script.recipes[0]
        if declined := (yield from self._script.run(catalog, key, origin, len(new.text), recipe, steps, guards)):
            return (yield from self._after(declined, catalog, self._intent(model, checked, changes, create), old, doc))
        if changes:
            assign(model, changes)
        codec.remember(model, new.text, birth)
        if catalog.expiring:
            yield from expiry.sweep(catalog, [])
        return model

    def _steps(self, key: str, old: Doc | None, new: Doc, guards: list[tuple[Shard, list[Part]]]) -> list[Any] | None:
        """The script's expectations and commands; it adds to `guards`. None if this is no plain save."""
        store, text = self._store, new.text
        changed = changed_members(old, new) if old else set()
        if len(text) > min(LARGE_ROW, limits.ROW_BYTES) or ANY_EXPIRES_MARK in text:
            return None
        if old and not (changed.isdisjoint(self._key_members) and store.is_indexed(old)):
            return None

        steps: list[Any] = []
        for rule, members, gained, script in self._rules:
            if (old and changed.isdisjoint(members)) or not (values := gained(old, new)):
                continue
            if not script:
                guards.append((self._shard, store.constraint_lookup(rule.paths, [values])))
                continue
            parent = script.shard.store.key_text(values[0])
            if parent == key and script is self._script:
                return None
            steps += script.version
            script.expect_lasting(parent, steps)

        steps.append(END)
        steps += chain.from_iterable(store.steps(self._shard, ((key, old, new, changed if old else None),)))
        return steps

    def _intent(self, model: Any, checked: Any, changes: dict[str, Any] | None, create: bool) -> Save:
        intent = Save(self._table, model, checked)
        intent.changes, intent.nx, intent.raise_if_skipped = changes, create, create
        return intent

    def _after(self, declined: Declined, catalog: Catalog, intent: Save, old: Doc | None, doc: Doc) -> Op[Any]:
        intent.bind(self._store)
        intent.origin, intent.is_from_other_table, intent.doc = old, False, doc  # as the model was when the call began
        known: Rows = defaultdict(dict, {self._store: {intent.key: old} if old else {}})
        if setback := (yield from one_row.after(declined, self._related, known, intent, self._shard, None)):
            yield from batches.write_many_rows(catalog, [intent], *setback)
        return intent.result
