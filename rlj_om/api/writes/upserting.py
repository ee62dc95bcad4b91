"""Does `upsert`: inserts rows, or updates the stored rows that have their key or their unique values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from pydantic import BaseModel

from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.writes import changes, creating, saving
from rlj_om.api.writes.changes import Seconds
from rlj_om.api.writes.matching import Identity, RowMatcher, matcher_for
from rlj_om.api.writes.overridden import has_override
from rlj_om.api.writes.sequences import UNNUMBERED
from rlj_om.backends.commands import chunks
from rlj_om.backends.pages import models_of
from rlj_om.backends.store import Store
from rlj_om.catalog import direct_reads
from rlj_om.catalog.caches import CacheKind
from rlj_om.errors import ConflictError, QueryError, UniqueError
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.evolution.field_expiry import lifetime_of
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.transactions.block import current
from rlj_om.wire import collector
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write import batches
from rlj_om.write.intents import Intent, RowNoLongerMatches, Save
from rlj_om.write.origins import origin_of
from rlj_om.write.updates import Assignments, Update
from rlj_om.write.upsert_intent import InsertOrUpdate

FieldNames = str | Sequence[str]
NewValues = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None  # what an upsert's `update` takes

_MAPPINGS = (dict, Mapping)  # the first is much the quicker to test
_ROWS_READ_TOGETHER = 2000
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 4096, 1024  # rows of one table, and the size of each
_MOST_RACES = 100  # that some rows may lose to writers who insert or delete those very rows

_WRONG_GUESSES_BEFORE_READING = 8  # in a row


class _RecentUpserts:
    """The rows that this process upserted last. Each is only a guess, which saves a round trip when it is right."""

    def __init__(self) -> None:
        self.texts: dict[Identity, bytes] = {}  # a row that is not here is guessed to be new
        self.wrong_guesses = 0  # since the last right one

    def remember(self, identity: Identity, text: bytes) -> None:
        if len(text) <= _MOST_REMEMBERED_BYTES:
            if len(self.texts) >= _MOST_REMEMBERED:
                self.texts.clear()
            self.texts[identity] = text


_RECENT_UPSERTS = CacheKind[tuple[Table, RowMatcher], _RecentUpserts]()

# A row that an upsert was given: the save that would insert it, and the values by which it meets a stored one.
_GivenRow = tuple[Save, Identity | None]


def upsert(model: Any, rows: Any, on: Any, update: NewValues, ttl: Seconds | None) -> Op[Any]:
    """Upsert one row or many, each a model or a dict of fields. Return the stored row, or the list of them."""
    call = _UpsertCall(model, on, update, ttl)
    is_one_row = hasattr(rows, "__table__") or isinstance(rows, _MAPPINGS)
    if not (is_one_row or isinstance(rows, Iterable)):
        raise QueryError(f"upsert() takes a {model.__name__} or a dict of its fields, or a list of those.")
    given = call.as_models([rows] if is_one_row else rows)
    # A transaction, or an `on_write` hook, must know whether a row is new before the commit, so those read first.
    if len(given) == 1 and not (current() or call.table.triggers.on_write):
        stored = [(yield from call.write_one(given[0]))]
    else:
        stored = yield from call.write_many(given)
    return stored[0] if is_one_row else stored


@cached_on_owner()
def _mutable_defaults(table: Table) -> dict[str, Any]:
    """Return the fixed defaults that can be edited in place. Pydantic does not count such a field as given."""
    defaults = {
        name: info.get_default(call_default_factory=True) if info.default_factory in (list, set, dict) else info.default
        for name, info in table.completed.model_fields.items()
    }
    return {name: value for name, value in defaults.items() if isinstance(value, list | set | dict | BaseModel)}


class _UpsertCall:
    """The checked options of one call of `upsert`, and its two ways to write."""

    def __init__(self, model: Any, on: Any, update: NewValues, ttl: Seconds | None) -> None:
        self.model, self.table = model, table_of(model)
        if has_override(model):
            raise QueryError(
                f"upsert() would bypass {model.__name__}'s own save(). Use update_or_create(), or move that code to "
                "before_save()."
            )
        if not (update is None or callable(update) or isinstance(update, _MAPPINGS)):
            raise QueryError("upsert() takes a dict in update=, as in update={'hits': Rate.hits + 1}.")
        self.catalog = catalog_of(self.table)
        self.matcher = matcher_for(self.table, on)
        self.update = update
        self.ttl = None if ttl is None else lifetime_of(ttl)
        self.shared_assignments = self._checked_assignments(update) if isinstance(update, _MAPPINGS) else None

    def as_models(self, rows: Iterable[Any]) -> list[Any]:
        """Return the given rows as models. Raise QueryError if one is another table's, or brings new rows with it."""
        model, models = self.model, []
        for row in rows:
            if row.__class__ is not model:
                if not isinstance(row, _MAPPINGS):
                    name = type(row).__name__
                    raise QueryError(f"{self.table.name}.upsert() takes its own rows or dicts, not a {name}.")
                row = creating.new_row(model, dict(row))
            if self.update is None and row.model_extra:
                raise QueryError(
                    f"upsert() cannot replace {', '.join(row.model_extra)}, which {self.table.name} does not declare. "
                    "Use save(force=True), or say in update= what is to change."
                )
            models.append(row)
        if model.__relations__ and not all(map(saving.is_single, models)):
            raise QueryError("upsert() does not save the rows in a relation. Save those by themselves.")
        return models

    def _checked_assignments(self, fields: Mapping[str, Any]) -> Assignments:
        return changes.assignments_of(self.table, dict(fields))[0] if fields else {}

    def _assignments(self, row: Any) -> Assignments:
        """Return what is to change in the stored row that a given one meets."""
        if self.shared_assignments is not None:
            return self.shared_assignments
        if callable(self.update):
            return self._checked_assignments(self.update(row))
        edited = (name for name, default in _mutable_defaults(self.table).items() if row.__dict__[name] != default)
        names = row.model_fields_set.union(edited).intersection(self.model.model_fields) - set(self.table.key.names)
        return self._checked_assignments({name: row.__dict__[name] for name in names})

    def _validated(self, rows: Sequence[Any]) -> list[_GivenRow]:
        """Validate rows, and find the values by which each is matched, as its validators and hook leave them."""
        auto_key = self.table.triggers.auto_key
        stand_ins = [{auto_key: UNNUMBERED} if row.pk is None else {} for row in rows] if auto_key else []
        saves, identity = changes.saves_for_table(self.table, rows, stand_ins), self.matcher.identity
        if auto_key and not self.matcher.rule:  # a row with no key yet is new
            return [(save, None if save.model.pk is None else identity(save.validated_copy)) for save in saves]
        return [(save, identity(save.validated_copy)) for save in saves]

    def _inserts(self, given: Sequence[_GivenRow]) -> Op[list[Save]]:
        """Return the intents to insert rows, with new keys for those that have none."""
        saves = [save for save, _ in given]
        if saves and self.table.triggers.auto_key:
            saves = list((yield from saving.saves_with_keys(self.table, [save.model for save in saves])))
        for save in saves:
            save.nx = save.raise_if_skipped = True
            save.ttl = self.ttl
        return saves

    def _parsed(self, store: Store, docs: list[Doc]) -> list[Any]:
        """Return models that remember these documents, as rows that are read do."""
        codec = store.codec(self.table)
        rows = models_of(store, codec.with_factory_defaults, docs)
        for row, doc in zip(rows, docs, strict=True):
            codec.remember(row, doc.text, store.identity)
        return rows

    def write_one(self, row: Any) -> Op[Any]:
        """Upsert a row from a guess at it. That is one round trip if it is new, or is as this process last left it."""
        cache, cache_key = self.catalog.caches.of(_RECENT_UPSERTS), (self.table, self.matcher)
        recent = cache.get(cache_key) or cache.setdefault(cache_key, _RecentUpserts())
        [(save, identity)], assignments = self._validated([row]), self._assignments(row)
        related, update = self.catalog.related_cache.get(self.table), None
        guess = recent.texts.get(identity) if identity else None
        if identity and assignments and related:
            store, text = related[self.table.prefix], guess
            # Other processes keep writing these rows. A plain read costs much less than a write that is declined.
            if recent.wrong_guesses >= _WRONG_GUESSES_BEFORE_READING and not (
                self.matcher.rule or store.partitions_ignore_key
            ):
                text = yield from direct_reads.read_row(
                    store.shard_for(save.primary_key), store.key_text(save.primary_key)
                )
                text = guess if text is None else text
            if text:
                update = yield from self._update_believed_row(store, text, assignments)
        if update:
            stored, was_right = self._parsed(update.store, [update.doc])[0], update.replaced_text == guess
        else:
            try:
                stored = yield from self._insert_or_update((save, identity), assignments)
            except UniqueError:  # the insert may have been refused before the row that it should update was found
                if not (identity and self.matcher.rule):
                    raise
                [stored] = yield from self.write_many([row])
            was_right = stored is row
        recent.wrong_guesses = 0 if was_right else recent.wrong_guesses + 1
        if identity and (text := origin_of(stored)) and self.matcher.identity(stored) == identity:
            recent.remember(identity, text)
        return stored

    def _update_believed_row(self, store: Store, text: bytes, assignments: Assignments) -> Op[Update | None]:
        """Update the row that is thought to have this document. Return None if it no longer matches."""
        [believed] = self._parsed(store, [Doc(text)])
        update = Update(self.table, believed, assignments, self.matcher.columns, by_query=True, as_read=True)
        try:
            yield from batches.write_atomically(self.catalog, [update])
        except RowNoLongerMatches:
            return None
        return update

    def _insert_or_update(self, given: _GivenRow, assignments: Assignments) -> Op[Any]:
        """Try to insert a row, and update the one that turns out to be in its way. Return the stored row."""
        [insert] = yield from self._inserts([given])
        intent = InsertOrUpdate(insert, self.matcher.rule, assignments)
        yield from batches.write_atomically(self.catalog, [intent])
        return self._parsed(intent.store, [intent.stored])[0] if intent.result is None else intent.model

    def write_many(self, rows: list[Any]) -> Op[list[Any]]:
        """Upsert rows in atomic batches, or in the open transaction. Every row is validated before any is written."""
        given: list[_GivenRow] = []
        stored: dict[int, Any] = {}  # by each row's place among those given
        written: list[Any] = []
        with collector.fewer_collections():
            for some in chunks(rows, batches.BATCH):
                given += self._validated(some)
                yield YIELD_TO_LOOP
            with changes.reporting_written_rows(written):
                try:
                    for places in chunks(range(len(rows)), _ROWS_READ_TOGETHER):
                        yield from self._write_despite_races({place: given[place] for place in places}, stored)
                finally:
                    written += [stored[place] for place in sorted(stored)]
        return written

    def _write_despite_races(self, given: dict[int, _GivenRow], stored: dict[int, Any]) -> Op[None]:
        """Read the rows that the given ones meet, and write. Go again if another writer inserts or deletes one."""
        failure: Exception | None = None
        matched_before: set[int] = set()
        for _ in range(_MOST_RACES):
            waiting = {place: row for place, row in given.items() if place not in stored}
            matches = yield from self.matcher.stored_rows({identity for _, identity in waiting.values() if identity})
            matched = {place for place, (_, identity) in waiting.items() if identity in matches}
            if failure and matched <= matched_before:  # no new row explains it, so it is the caller's own
                raise failure
            try:
                intents, unchanged = yield from self._intents(waiting, matches)
                yield from self._write(intents, stored)
            except UniqueError as error:
                failure, matched_before = error, matched
            except RowNoLongerMatches:
                failure = None
            else:
                return stored.update(unchanged)
        raise ConflictError(f"Other writers keep inserting and deleting these {self.table.name} rows. Try again.")

    def _intents(
        self, given: dict[int, _GivenRow], matches: dict[Identity | None, Any]
    ) -> Op[tuple[dict[int, Intent], dict[int, Any]]]:
        """Return, by place, the intents that insert or update rows, and the rows that were met but are to stay."""
        first_places: dict[Identity | None, int] = {}
        new = []
        for place, (_, identity) in given.items():
            is_first = identity is None or first_places.setdefault(identity, place) == place
            if is_first and identity not in matches:
                new.append(place)
        inserts = dict(zip(new, (yield from self._inserts([given[place] for place in new])), strict=True))
        intents: dict[int, Intent] = {}
        unchanged, by_query = {}, not current()
        for place, (save, identity) in given.items():
            if place in inserts:
                intents[place] = inserts[place]
                continue
            assert identity
            assignments, first = self._assignments(save.model), first_places[identity]
            if not assignments:
                unchanged[place] = inserts[first].model if first in inserts else matches[identity]
            elif first in inserts:  # it repeats a new row of this same call
                intents[place] = Update(self.table, copy(inserts[first].validated_copy), assignments, ())
            else:
                as_read = by_query and first == place
                match, watched = matches[identity], self.matcher.columns
                intents[place] = Update(self.table, match, assignments, watched, by_query, as_read)
        return intents, unchanged

    def _write(self, intents: dict[int, Intent], stored: dict[int, Any]) -> Op[None]:
        """Write the intents, and put each row that is written in `stored`, under its intent's place."""
        place_of = {id(intent): place for place, intent in intents.items()}

        def note(batch: Sequence[Intent]) -> None:
            updates = [intent for intent in batch if isinstance(intent, Update)]
            stored.update({place_of[id(intent)]: intent.model for intent in batch})
            if updates:  # their models lack whatever other writers have changed since the read
                rows = self._parsed(updates[0].store, [update.doc for update in updates])
                stored.update(zip([place_of[id(update)] for update in updates], rows, strict=True))

        if intents and current():
            yield from changes.write_intents(*intents.values())
            keys = [self.table.key.of(intent.model) for intent in intents.values()]
            stored.update(zip(intents, (yield from self.model._get_many(keys)), strict=True))
        elif intents:
            yield from batches.write_in_batches(self.catalog, self.table, intents.values(), note)
