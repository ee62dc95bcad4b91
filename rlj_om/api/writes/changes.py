"""Turns the arguments of write calls into intents, each a change wanted in one row, and writes those."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from datetime import timedelta
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import BaseModel

from rlj_om.api.connection import catalog_of, shared_catalog
from rlj_om.api.expressions import operands
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.expressions.terms import Expr
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import QueryError, RljError
from rlj_om.expr.compile import Bind, CodeBuilder
from rlj_om.expr.nodes import aggregates_in, has_subquery, parametrize, sources_in
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.evolution.field_expiry import in_seconds, lifetime_of, why_field_cannot_expire
from rlj_om.schema.tables.computed import forget_computed
from rlj_om.schema.tables.table import Column, Source, Table
from rlj_om.schema.tables.triggers import now
from rlj_om.transactions.block import Block, current
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write import batches, limits
from rlj_om.write.commit import PipelineRunner
from rlj_om.write.intents import Delete, Expire, Intent, Save, before_save, differences
from rlj_om.write.origins import origin_of
from rlj_om.write.updates import Assignments, Update

Seconds = float | timedelta
Values = dict[str, Any]
_CONTAINERS = (BaseModel, list, dict, set, tuple, deque)


class Lifetimes(NamedTuple):
    """The times to live that a save gives to its row, and to some of the row's fields."""

    row: Seconds | None
    fields: Mapping[str, Seconds]


TimeToLive = Seconds | Lifetimes | None


def catalog_for(intents: Sequence[Intent]) -> Catalog:
    """Return the one catalog that the tables of these intents use."""
    return catalog_of(intents[0].table) if len(intents) == 1 else shared_catalog({i.table: None for i in intents})


def commit(intents: Sequence[Intent], carrier: PipelineRunner | None = None) -> Op[None]:
    """Write the intents as one, outside any transaction."""
    if intents:
        yield from batches.write_atomically(catalog_for(intents), intents, carrier)


def write_intents(first: Intent, *others: Intent) -> Op[Any]:
    """Write the intents as one, or add them to the transaction that is open. Return the result of the first."""
    catalog = catalog_for((first, *others)) if others else catalog_of(first.table)
    if block := current():
        yield from block.write(catalog, list(map(with_copied_values, (first, *others))))
    elif others or first.__class__ is not Update:
        yield from batches.write_atomically(catalog, (first, *others))
    else:
        yield from batches.write_update(catalog, first)
    return first.result


def saves_for_table(table: Table, models: Sequence[Any], given: Sequence[Values] = ()) -> list[Save]:
    """Validate models of one table, and return a Save for each.

    `given` has, for each model, values that take the place of its own. The model gets them once it is written.
    """
    codec, triggers = table.codec, table.triggers
    if table.model.__cached_fields__:  # type: ignore[attr-defined]
        for model in models:
            forget_computed(model)  # a list in it may have been changed in place
    own = values = [*map(codec.values, models)]
    if given:
        values = [row | more for row, more in zip(own, given, strict=True)]
    if triggers.change_rows:
        values = _with_automatic_times(table, models, values)
        if triggers.before_save:  # it may change a list that the model holds
            values = list(map(_copied, values))
    checked_rows, saves = codec.check(values), []
    for place, checked in enumerate(before_save(table, checked_rows) if triggers.before_save else checked_rows):
        saves.append(save := Save(table, models[place], checked))
        if own[place] != checked.__dict__:
            save.changes = differences(own[place], checked)
        if triggers.at_insert:
            save.insert_time_fields = _stamped_at_insert(table, save.model)
    if given:
        for save, more in zip(saves, given, strict=True):
            # A row with a new automatic key is only inserted, since another program may have stored that number.
            save.nx = save.raise_if_skipped = triggers.auto_key in more
    return saves


def _stamped_at_insert(table: Table, model: Any) -> list[str]:
    """Name the `auto_now_add` fields that this save is to fill. A row that was read has none."""
    return [] if origin_of(model) else table.triggers.to_stamp_at_insert(model)


def _with_automatic_times(table: Table, models: Sequence[Any], values: list[Values]) -> list[Values]:
    """Return each model's values, with the present time in the `auto_now` and `auto_now_add` fields that need it."""
    moment, stamped = now(), []
    for model, row in zip(models, values, strict=True):
        names = (*table.triggers.to_stamp(model, is_new=not origin_of(model)), *_stamped_at_insert(table, model))
        stamped.append(row | dict.fromkeys(names, moment))
    return stamped


def check_expirable(table: Table, name: str) -> None:
    """Raise QueryError if the field cannot have a time to live."""
    if reason := why_field_cannot_expire(table, name):
        raise QueryError(f"{table.name}.{name} cannot expire: {reason}")


def save(
    model: Any,
    nx: bool = False,
    xx: bool = False,
    force: bool = False,
    ttl: TimeToLive = None,
    given: Values | None = None,
) -> Save:
    """Validate a model, and return the intent to save it. `given` has values that take the place of its own."""
    if nx and xx:
        raise ValueError("Cannot specify both nx and xx.")
    [intent] = saves_for_table(table_of(type(model)), [model], [given] if given else ())
    if nx or xx:
        intent.nx, intent.xx, intent.raise_if_skipped = nx, xx, intent.raise_if_skipped and nx
    intent.force = force
    if ttl is not None:
        for name in ttl.fields if isinstance(ttl, Lifetimes) else ():
            check_expirable(intent.table, name)
        set_lifetimes(intent, ttl)
    return intent


def set_lifetimes(intent: Save, ttl: TimeToLive) -> None:
    """Set the times to live that a save gives to its row and its fields."""
    if isinstance(ttl, Lifetimes):
        intent.field_ttls = {name: lifetime_of(seconds) for name, seconds in ttl.fields.items()}
        ttl = ttl.row
    intent.ttl = None if ttl is None else lifetime_of(ttl)


def insert(model: Any, given: Values) -> Save:
    """Return the intent to insert a model, which fails if the key is taken."""
    intent = save(model, nx=True, given=given)
    intent.raise_if_skipped = True
    return intent


def by_table(models: Iterable[Any]) -> Iterator[tuple[Table, list[Any]]]:
    """Yield the models in order, in batches that each belong to one table."""
    for cls, group in groupby(models, type):
        table = table_of(cls)
        while batch := list(islice(group, batches.BATCH)):
            yield table, batch


def saves(models: Iterable[Any], given: Iterable[Values] = ()) -> Iterator[Save]:
    """Yield a Save for each model, validating a batch at a time. `given` has replacement values for each."""
    values = iter(given)
    for table, batch in by_table(models):
        yield from saves_for_table(table, batch, list(islice(values, len(batch))))


def _copied(values: Values) -> Values:
    """Return the values, with a deep copy of each one that could be changed in place."""
    return {name: deepcopy(value) if isinstance(value, _CONTAINERS) else value for name, value in values.items()}


def with_copied_values(intent: Intent) -> Intent:
    """Give a Save its own copy of the values, so that later changes inside the model do not reach it."""
    if isinstance(intent, Save):
        for values in (intent.validated_copy.__dict__, intent.validated_copy.__pydantic_extra__ or {}):
            values.update(_copied(values))
    return intent


def delete(table: Table, key: Any) -> Delete:
    """Return the intent to delete a row, which is given by its key or as a model."""
    if key is None:
        raise QueryError(f"Say which row to delete: row.delete(), or {table.name}.delete(pk).")
    return Delete(table, operands.key_value(table, key), key if isinstance(key, table.model) else None)


def deletes(table: Table, rows: Iterable[Any]) -> Iterator[Delete]:
    """Yield the intent to delete each row. A model names its own table, and a key is one of `table`."""
    return (delete(getattr(type(row), "__table__", None) or table, row) for row in rows)


def expire(model: Any, lifetime: Seconds | None) -> Expire:
    """Return the intent to set a row's time to live, or to clear it if `lifetime` is None."""
    return Expire(table_of(type(model)), model, None if lifetime is None else in_seconds(lifetime))


@cached_on_owner(argument=1)
def _computation(term: Any, source: Source) -> Bind:
    """Compile the expression of an update. It may use only the row's own fields."""
    if sources_in(term) - {source} or aggregates_in(term) or has_subquery(term):
        raise QueryError(f"An update can compute only from the row's own fields, as in {source.name}.hits + 1.")
    code = CodeBuilder({source: "row"})
    return code.function("row", f"return {code.value(term)}")


def _constant(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


@cached_on_owner()
def _assignable(table: Table, name: str) -> Column:
    """Return the column that a keyword of `update` names. Raise QueryError if it cannot be assigned."""
    names = name.split("__")
    column = table.source.named(*names)
    if column.options.computed:
        raise QueryError(f"{column} is computed. Update the fields that it is computed from.")
    if column.fields[0] in table.key.names:
        raise QueryError(f"{column} is the primary key, and cannot be updated. Save a new row and delete this one.")
    if len(names) > 1 and table.source.column(*names[:-1]).many:
        raise QueryError(f"{column} is inside a list. Assign the whole list.")
    return column


def with_foreign_keys(model: Any, values: Values) -> Values:
    """Return the values with the fields of a foreign key in place of each relation."""
    relations = model.__relations__
    if relations.keys().isdisjoint(values):
        return values
    fields: Values = {}
    for name, value in values.items():
        fields |= relations[name].assignment(value) if name in relations else {name: value}
    return fields


def assignments_of(table: Table, fields: dict[str, Any]) -> tuple[Assignments, list[Column]]:
    """Return a function for each column that gives its new value, and the columns that are set to constants."""
    assignments: dict[Column, Callable[[Any], Any]] = {}
    given = []
    for name, value in with_foreign_keys(table.model, fields).items():
        column = _assignable(table, name)
        if isinstance(value, Expr):
            params: list[Any] = []
            assignments[column] = _computation(parametrize((value._term,), params, None)[0], table.source)(params)
        else:
            assignments[column] = _constant(deepcopy(value) if isinstance(value, _CONTAINERS) else value)
            given.append(column)
    for name in table.triggers.at_write:
        assignments.setdefault(table.source.column(name), _constant(now()))
    return assignments, given


def update(model: Any, fields: dict[str, Any]) -> Update:
    """Return the intent to set these fields of a model's row. A key field that keeps its value is ignored."""
    table = table_of(type(model))
    for name in table.key.names:
        if name in fields and not isinstance(fields[name], Expr) and fields[name] == getattr(model, name):
            fields = {other: value for other, value in fields.items() if other != name}
    return Update(table, model, *assignments_of(table, fields))


@contextmanager
def reporting_written_rows(written: list[Any]) -> Iterator[None]:
    """Make an error that stops a batched write say which rows were written before it."""
    try:
        yield
    except RljError as error:
        if current():  # nothing is written before the commit
            raise
        error.written = written
        told = f"{len(written):,} rows of earlier batches were written; they are in the error's `written`."
        error.args = (f"{error} {told if written else 'No earlier batch was written.'}",)
        raise
    except Exception as error:  # such as one from the caller's own generator
        error.add_note(f"{len(written):,} rows were written before this.")
        raise


def in_batches(intents: Iterable[Intent], done: list[Any]) -> Op[int]:
    """Write the intents in atomic batches, or add them to the open transaction. Return the number of rows deleted.

    Each model, or else key, is appended to `done` once it is written.
    """
    count = 0

    def note(batch: Sequence[Intent]) -> None:
        nonlocal count
        done.extend([intent.primary_key if intent.model is None else intent.model for intent in batch])
        count += sum([intent.result for intent in batch if intent.__class__ is Delete])

    for table, group in groupby(intents, attrgetter("table")):
        if block := current():
            note((yield from _add_to_block(block, table, group)))
        else:
            yield from batches.write_in_batches(catalog_of(table), table, group, note)
    return count


def _add_to_block(block: Block, table: Table, intents: Iterator[Intent]) -> Op[list[Intent]]:
    """Add one table's intents to a transaction as one call, and return them. Stop reading once they are too many."""
    joining: list[Intent] = []
    while len(joining) <= limits.MOST_ROWS:
        batch = list(map(with_copied_values, islice(intents, batches.BATCH)))
        if not batch:
            break
        joining += batch
        block.expect_rows(len(joining))
        yield YIELD_TO_LOOP
    yield from block.write(catalog_of(table), joining)
    return joining


def delete_all(intents: Iterable[Delete]) -> Op[int]:
    """Delete rows in atomic batches, and return how many of them existed."""
    done: list[Any] = []
    with reporting_written_rows(done):
        return (yield from in_batches(intents, done))
