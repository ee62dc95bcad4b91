"""Saves rows together with what they need: automatic keys, and the new rows in their relations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any

from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.relations import KeyFields, Rel
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.expressions.terms import Expr
from rlj_om.api.writes import changes, sequences
from rlj_om.api.writes.assigning import refuse_change_of_key
from rlj_om.api.writes.changes import TimeToLive
from rlj_om.api.writes.row_state import is_new, is_stored
from rlj_om.errors import QueryError, UniqueError
from rlj_om.schema.members import Members, added_to, removed_from, stored_members
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values.types import describe
from rlj_om.transactions.block import current
from rlj_om.wire import collector
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write import batches, limits
from rlj_om.write.intents import Intent, Save
from rlj_om.write.origins import refuse_other_tenants_model

_NUMBERED_TOGETHER = 4000  # rows
_TRIES = 5  # for an automatic key, where other programs store keys too


def needs_only_own_values(row: Any) -> bool:
    """Say whether saving the row takes nothing but its own values."""
    table, relations = table_of(type(row)), row.__relations__
    return not (table.triggers.auto_key or (relations and not relations.keys().isdisjoint(row.__dict__)))


class RelatedRows:
    """A row, and what its relations bring along: new rows, rows that move to it or leave it, and many-to-many links."""

    def __init__(self, root: Any) -> None:
        self.rows = {id(root): root}  # those to save
        self.moved: list[tuple[Any, KeyFields, Any]] = []  # a stored child, its foreign key, and its new parent
        self.linked: list[tuple[Rel[Any], Any, list[Any]]] = []
        self.shortened: list[tuple[Rel[Any], Any, list[Any]]] = []  # lists that may lack rows which are stored in them
        self._parents: dict[int, dict[KeyFields, Any]] = defaultdict(dict)  # by row and foreign key
        self._given: dict[int, dict[str, Any]] = defaultdict(dict)  # values that take the place of a row's own
        self._left_behind: dict[int, dict[str, Any]] = {}  # a clone's relations, less the rows of its original
        self._is_numbered = False
        self._queue = [root]
        for row in self._queue:
            for name, relation in row.__relations__.items():
                if (value := row.__dict__.get(name)) is not None:
                    self._visit(row, name, relation, value)

    @property
    def is_single(self) -> bool:
        brings_more = self.moved or self.linked or self.shortened or self._parents or self._left_behind
        return len(self.rows) == 1 and not brings_more

    @property
    def new_rows(self) -> list[Any]:
        """The related rows that are to be inserted."""
        return self._queue[1:]

    def has_new_parent(self, row: Any) -> bool:
        """Say whether the row takes a foreign key from another that is saved with it."""
        return id(row) in self._parents

    def _visit(self, row: Any, name: str, relation: Rel[Any], value: Any) -> None:
        """Note what one loaded relation of a row adds to the save, and whether rows may have left it."""
        if relation.own_key:
            self._follow(row, relation, relation.rows_in(value))
        elif (isinstance(value, Members) or not relation.many) and not is_stored(row):
            self._visit_clone(row, name, relation, value)
        else:
            self._follow(row, relation, relation.rows_in(added_to(value) if relation.many else value))
        if relation.many and row.pk is not None:
            may_have_lost_rows = removed_from(value) if isinstance(value, Members) else not is_new(row)
            if may_have_lost_rows:
                self.shortened.append((relation, row, value))

    def _visit_clone(self, row: Any, name: str, relation: Rel[Any], value: Any) -> None:
        """Visit a relation of a row that is not stored, and may be a copy of the row that it was loaded for.

        Many-to-many links are made anew, but stored children stay with the original.
        """
        others = relation.rows_in(value)
        if not relation.their_key:
            self._follow(row, relation, others)
            return
        added = set(map(id, added_to(value))) if relation.many else set()
        taken = [other for other in others if id(other) in added or is_new(other)]
        self._follow(row, relation, taken)
        held = set(map(id, taken))
        kept = [other for other in others if id(other) in held or relation.their_key.of(other) == row.pk]
        if len(kept) < len(others):
            self._left_behind.setdefault(id(row), {})[name] = stored_members(kept) if relation.many else None

    def _follow(self, row: Any, relation: Rel[Any], others: list[Any]) -> None:
        """Note what the rows in one relation need: an insert, a link row, or a foreign key."""
        if relation.link and others:
            self.linked.append((relation, row, others))
        for other in others:
            needs_insert = is_new(other)
            if needs_insert:
                self._add_new_row(other)
            else:
                refuse_other_tenants_model(other)
            if relation.own_key:
                # A parent's key differs from the row's own once a rollback has taken back its automatic number.
                key_differs = other.pk is None or other.pk != relation.own_key.of(row)
                if key_differs:
                    refuse_change_of_key(row, relation, other.pk)
                if key_differs or needs_insert:
                    self._parents[id(row)][relation.own_key] = other
            elif relation.their_key and needs_insert:
                self._parents[id(other)][relation.their_key] = row
            elif relation.their_key and relation.many:
                self.moved.append((other, relation.their_key, row))

    def _add_new_row(self, row: Any) -> None:
        """Add a new row to those that are saved and visited, unless it is there already."""
        if id(row) not in self.rows:
            self.rows[id(row)] = row
            self._queue.append(row)

    def _key(self, row: Any) -> Any:
        """Return the primary key that the row will have, which may be a new number or a new parent's key."""
        key, values = table_of(type(row)).key, {**row.__dict__, **self._given[id(row)]}
        for foreign_key, parent in self._parents.get(id(row), {}).items():
            is_in_primary_key = not set(foreign_key.names).isdisjoint(key.names)
            # A parent of the same model may be the row itself, and following it would never end.
            if is_in_primary_key and type(parent) is not type(row):
                values |= foreign_key.holding(self._key(parent))
        return key.from_values(values)

    def intents(
        self, nx: bool, xx: bool, force: bool, ttl: TimeToLive, inserted_by_caller: Iterable[Any] = ()
    ) -> Op[list[Intent]]:
        """Return the intents that save all of the rows, with the root's first.

        The other rows may only be inserted. Those in `inserted_by_caller` are left out.
        """
        yield from self.number()
        root, left_out = self._queue[0], set(map(id, inserted_by_caller))
        saves = [self._with_relations(changes.save(root, nx, xx, force, ttl, self._values(root)))]
        saves += [self.insert(row) for row in self.new_rows if id(row) not in left_out]
        intents: list[Intent] = [*saves]
        for child, foreign_key, parent in self.moved:
            if foreign_key.of(child) != self._key(parent):
                intents.append(changes.update(child, foreign_key.holding(self._key(parent))))
        for relation, row, members in self.shortened:
            intents += yield from self._removals(relation, row, members)
        for relation, row, members in self.linked:
            intents += yield from self._links(relation, row, members)
        if len(intents) > 1 and (nx or xx):  # the others cannot do without it
            saves[0].raise_if_skipped = True
        return intents

    def insert(self, row: Any, ttl: TimeToLive = None) -> Save:
        """Return the intent to insert one of the new rows, once they are numbered."""
        save = changes.insert(row, self._values(row))
        changes.set_lifetimes(save, ttl)
        return self._with_relations(save)

    def _with_relations(self, save: Save) -> Save:
        """Make the save also give its model the relations that it holds once it is written."""
        save.changes = (save.changes or {}) | self._relations(save.model) | self._left_behind.get(id(save.model), {})
        return save

    def number(self) -> Op[None]:
        """Reserve the automatic keys that the rows lack."""
        if self._is_numbered:
            return
        self._is_numbered = True
        by_table: dict[Table, list[Any]] = defaultdict(list)
        for row in self.rows.values():
            by_table[table_of(type(row))].append(row)
        for table, rows in by_table.items():
            if name := table.triggers.auto_key:
                numbers = yield from sequences.new_keys(table, [row.pk for row in rows])
                self._given |= {id(row): {name: n} for row, n in zip(rows, numbers, strict=True) if n}

    def _values(self, row: Any) -> dict[str, Any]:
        """Return the values that the save gives to a row: its automatic key and the keys of its new parents."""
        values = dict(self._given[id(row)])
        for foreign_key, parent in self._parents.get(id(row), {}).items():
            values |= foreign_key.holding(self._key(parent))
        return values

    def _relations(self, row: Any) -> dict[str, Any]:
        """Return what the row's relations hold once it is saved. A parent with no key yet stays loaded."""
        loaded = [(name, rel, vars(row)[name]) for name, rel in row.__relations__.items() if name in vars(row)]
        parents = [foreign_key.column for foreign_key in self._parents.get(id(row), ())]
        lists = {name: stored_members([*value]) for name, rel, value in loaded if rel.many}
        return lists | {name: value for name, rel, value in loaded if rel.own_key and rel.own_key.column in parents}

    def _removals(self, relation: Rel[Any], row: Any, members: list[Any]) -> Op[list[Intent]]:
        """Return the intents that take the link, or the foreign key, from each row that has left a list.

        A row that has been deleted, or has moved to another parent, needs none.
        """
        table, ours, theirs = relation.link or (
            relation.target,
            relation.their_key,
            KeyFields(relation.target.source.key),
        )
        assert ours
        model: Any = table.model
        query, removed = model.find(Expr(ours.column) == row.pk), {}
        if isinstance(members, Members):  # rows that were never loaded into it stay
            removed = {other.pk: other for other in removed_from(members)}
            query = query.where(Expr(theirs.column) << list(removed))
        staying = set(map(self._key, members))
        if not relation.link:
            staying |= {
                child.pk for child, key, _ in self.moved if key.names == ours.names and isinstance(child, model)
            }
            staying |= {key for key, child in removed.items() if ours.of(child) not in (row.pk, None)}
        leaving = [other for other in (yield from query._all_without_lag()) if theirs.of(other) not in staying]
        if relation.link:
            return [changes.delete(table, link.pk) for link in leaving]
        cleared = ours.holding(None)
        allows_none = all(describe(model.model_fields[name].annotation).nullable for name in cleared)
        if leaving and not (allows_none and cleared.keys().isdisjoint(table.key.names)):
            raise QueryError(
                f"{table.name} {leaving[0].pk!r} has left {relation}, but its {ours} cannot be None. "
                "Delete it, or save it with another parent, before this save.",
                model=model,
                key=leaving[0].pk,
                fields=ours.names,
            )
        return [changes.update(removed.get(child.pk, child), cleared) for child in leaving]

    def _links(self, relation: Rel[Any], row: Any, members: list[Any]) -> Op[list[Intent]]:
        """Return the inserts of the link rows that a many-to-many relation lacks."""
        assert relation.link
        table, ours, theirs = relation.link
        model: Any = table.model
        missing = dict.fromkeys(map(self._key, members))
        if row.pk is not None:
            known = model.find(Expr(ours.column) == row.pk, Expr(theirs.column) << list(missing))
            for (key,) in (yield from known.select(Expr(theirs.column))._all_without_lag()):
                missing.pop(key, None)
        required = {name for name, info in model.model_fields.items() if info.is_required()} - {
            *ours.names,
            *theirs.names,
        }
        if required and missing:
            raise QueryError(f"{relation} cannot make {table.name} rows, which need {min(required)}. Save those.")
        links = [model.model_construct(**ours.holding(self._key(row)) | theirs.holding(key)) for key in missing]
        return [*(yield from saves_with_keys(table, links))]


def saves_with_keys(table: Table, rows: Sequence[Any]) -> Op[Iterator[Save]]:
    """Return the saves of rows of one table, with new keys for those that have none."""
    name = table.triggers.auto_key
    numbers = (yield from sequences.new_keys(table, [row.pk for row in rows])) if name else ()
    return changes.saves(rows, [{name: n} if name and n else {} for n in numbers])


def intents(row: Any, nx: bool = False, xx: bool = False, force: bool = False, ttl: Any = None) -> Op[list[Intent]]:
    """Return the intents that save a row and what its relations bring along. The row's own comes first."""
    if needs_only_own_values(row):
        return [changes.save(row, nx, xx, force, ttl)]
    return (yield from RelatedRows(row).intents(nx, xx, force, ttl))


def save(row: Any, nx: bool, xx: bool, force: bool, ttl: TimeToLive, raise_if_skipped: bool = False) -> Op[Any]:
    """Save a row and return it. If `nx` or `xx` holds it back, return None or, with `raise_if_skipped`, raise."""
    if needs_only_own_values(row):
        intent = changes.save(row, nx, xx, force, ttl)
        intent.raise_if_skipped = raise_if_skipped
        return (yield from changes.write_intents(intent))
    needs_only_a_key = row.pk is None and row.__relations__.keys().isdisjoint(row.__dict__)
    if needs_only_a_key and not (xx or current()) and (yield from _insert_with_guessed_key(row, ttl)):
        return row
    return (yield from _save_graph(row, nx, xx, force, ttl, raise_if_skipped))


def _insert_with_guessed_key(row: Any, ttl: TimeToLive) -> Op[bool]:
    """Insert a row under the number that its sequence is thought to give next. Return False if that did not work."""
    table = row.__table__
    catalog = catalog_of(table)
    store = catalog.bound_stores.get(table)
    number = sequences.guess_next_key(store) if store else None
    if not (store and number):
        return False
    was_inserted = False
    try:
        intent = changes.save(row, ttl=ttl, given={table.triggers.auto_key: number})
        was_inserted = yield from batches.write_with_guessed_key(catalog, intent)
    finally:
        if not was_inserted:
            sequences.stop_guessing(store)
    return was_inserted


def _save_graph(row: Any, nx: bool, xx: bool, force: bool, ttl: TimeToLive, raise_if_skipped: bool) -> Op[Any]:
    """Save a row with what its relations bring. If an automatic key turns out to be taken, try again with another."""
    collisions = 0
    while True:
        first, *others = yield from intents(row, nx, xx, force, ttl)
        assert isinstance(first, Save)
        first.raise_if_skipped |= raise_if_skipped
        try:
            return (yield from changes.write_intents(first, *others))
        except UniqueError as error:
            refused = _intent_with_taken_key(error, [first, *others])
            if refused is None:
                raise
            collisions += 1
            has_automatic_key = refused.model.pk is None
            if has_automatic_key and collisions < _TRIES:
                sequences.forget_position(refused.table)
            elif refused is first and nx and not (raise_if_skipped or current()):
                return None
            else:
                raise


def _intent_with_taken_key(error: UniqueError, written: list[Intent]) -> Intent | None:
    """Return the intent whose primary key the error is about, or None if it is about another constraint."""
    for intent in written:
        if (intent.table.model, intent.primary_key, intent.table.key.names) == (error.model, error.key, error.fields):
            return intent
    return None


def add(models: Sequence[Any]) -> Op[list[Any]]:
    """Save rows in atomic batches. One that brings related rows is saved with them, by itself."""
    done: list[Any] = []
    with collector.fewer_collections():
        if len(models) > 1:
            yield from _validate(models)
            yield from _move_sequences_past_given_keys(models)
        with changes.reporting_written_rows(done):
            yield from add_in_batches(models, done)
    return done


def add_in_batches(models: Iterable[Any], done: list[Any]) -> Op[None]:
    """Save rows as `add` does, but read them only once. Append each to `done` when it is written."""
    if current() and not isinstance(models, Sequence):
        models = limits.for_one_write(models)
    with collector.fewer_collections():
        for cls, group in groupby(models, type):
            table, related = table_of(cls), cls.__relations__  # type: ignore[attr-defined]
            if not related:
                yield from _add_singles(table, group, done)
                continue
            for single, rows in groupby(group, is_single):
                if single:
                    yield from _add_singles(table, rows, done)
                else:
                    yield from _add_graphs(rows, done)


def _move_sequences_past_given_keys(models: Sequence[Any]) -> Op[None]:
    """Move each sequence past the keys that the rows bring, so that no earlier row is given one of those."""
    for cls in set(map(type, models)):
        table = table_of(cls)
        rows = [row for row in models if row.__class__ is cls] if table.triggers.auto_key else []
        keys = set(map(table.key.of, rows))
        if None in keys and len(keys) > 1:
            yield from sequences.new_keys(table, list(keys - {None}))


def saves_in_groups(rows: Iterable[Any]) -> Iterator[Op[Sequence[Intent]]]:
    """Yield operations that each give the saves of some rows. A row that brings related rows comes by itself."""
    for cls, group in groupby(rows, type):
        while chunk := list(islice(group, _NUMBERED_TOGETHER)):
            for single, same in groupby(chunk, is_single):
                batch = list(same)
                if single:
                    yield _listed(saves_with_keys(table_of(cls), batch))
                else:
                    yield from map(intents, batch)


def _listed(saves: Op[Iterator[Save]]) -> Op[Sequence[Intent]]:
    return list((yield from saves))


def add_expiring(table: Table, rows: Sequence[Any], ttls: Sequence[changes.Lifetimes]) -> Op[None]:
    """Save rows of one table in batches, each with its own times to live."""
    done: list[Any] = []
    with changes.reporting_written_rows(done):
        saves = list((yield from saves_with_keys(table, rows)))
        for save, ttl in zip(saves, ttls, strict=True):
            changes.set_lifetimes(save, ttl)
        yield from changes.in_batches(saves, done)


def is_single(row: Any) -> bool:
    """Say whether the row's relations add nothing to its save."""
    return row.__relations__.keys().isdisjoint(row.__dict__) or RelatedRows(row).is_single


def _add_singles(table: Table, rows: Iterator[Any], done: list[Any]) -> Op[None]:
    """Save rows that bring no others in batches, and number them first if the table has automatic keys."""
    if not table.triggers.auto_key:
        yield from changes.in_batches(changes.saves(rows), done)
    while chunk := list(islice(rows, _NUMBERED_TOGETHER)):
        yield from changes.in_batches((yield from saves_with_keys(table, chunk)), done)


def _add_graphs(rows: Iterator[Any], done: list[Any]) -> Op[None]:
    """Save each row with its related rows, in one atomic write for each."""
    for row in rows:
        done.append((yield from save(row, nx=False, xx=False, force=False, ttl=None)))


def _validate(models: Iterable[Any]) -> Op[None]:
    """Validate every row, so that an invalid one stops `add` before it writes.

    Validating them again later is cheaper than keeping the results.
    """
    for table, batch in changes.by_table(models):
        rows = filter(is_single, batch) if table.model.__relations__ else batch  # type: ignore[attr-defined]
        values_of = partial(_values_with_stand_in_key, table) if table.triggers.auto_key else table.codec.values
        table.codec.check(list(map(values_of, rows)))
        yield YIELD_TO_LOOP


def _values_with_stand_in_key(table: Table, row: Any) -> dict[str, Any]:
    """Return the row's values, with a stand-in for the automatic key that it is yet to be given."""
    values, name = table.codec.values(row), table.triggers.auto_key
    return {**values, name: sequences.UNNUMBERED} if name and row.pk is None else values
