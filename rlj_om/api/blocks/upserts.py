"""Finds a row by some of its fields, and creates it if there is none, as one transaction."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from rlj_om.api.blocks import overrides
from rlj_om.api.blocks.atomic import atomically
from rlj_om.api.blocks.overrides import Procedure, SaveOptions, SaveRequest, Step
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.expressions.terms import Expr
from rlj_om.api.writes import changes, creating, saving
from rlj_om.api.writes.overridden import has_override, inserts_related_with_override
from rlj_om.api.writes.sequences import UNNUMBERED
from rlj_om.compat.core_schemas import partial_validator
from rlj_om.errors import QueryError, StorageError
from rlj_om.wire.effects import Op


class _RowExists(BaseException):
    """The row turned out to exist, so an overridden `save` must not go on as if it had inserted one."""

    def __init__(self, query: Any) -> None:
        self.query = query  # which finds it


class Upsert:
    """One call of `get_or_create` or, with `update`, of `update_or_create`."""

    def __init__(self, model: Any, fields: dict[str, Any], defaults: dict[str, Any] | None, update: bool) -> None:
        if not fields:
            raise QueryError(f"Name the fields that identify the {model.__name__}, as in get_or_create(email=...).")
        self._model, self._table = model, table_of(model)
        given = _by_field(model, fields)
        self._wanted = _normalized(model, given)
        self._query = self._matching(self._wanted)
        self._arguments = creating.constructor_arguments(model, given | (defaults or {}))
        self._changes = defaults if update else None

    def step(self) -> Step[tuple[Any, bool]]:
        """Return the step that does the call's work. Its result is the row, and whether the row was created."""
        related = self._model.__relations__.keys() & self._arguments.keys()
        if related or has_override(self._model):
            return Procedure(self._through_overrides())
        return atomically(self._find_or_insert)

    def _matching(self, values: dict[str, Any]) -> Any:
        return self._model.find(*(_equal(self._model, name, value) for name, value in values.items()))

    def _find(self, query: Any) -> Op[Any]:
        """Return the query's only row, updated if this is `update_or_create`, or None."""
        row = yield from query._one_or_none()
        if row is not None and self._changes:
            yield from changes.write_intents(changes.update(row, self._changes))
        return row

    def _matching_as_stored(self, new: Any) -> Any:
        """Return a query for the values that the new row would be stored with.

        Return None if validators and hooks leave those values as they were given.
        """
        auto_key, stored = self._table.triggers.auto_key, new
        if self._table.triggers.before_save:
            number = {auto_key: UNNUMBERED} if auto_key and new.pk is None else None
            with suppress(StorageError):  # the insert will say so, unless it only lacks the key of a new parent
                stored = changes.save(new, given=number).validated_copy
        values = {name: reduce(_attribute, name.split("__"), stored) for name in self._wanted if name != auto_key}
        return None if self._wanted | values == self._wanted else self._matching(self._wanted | values)

    def _find_or_insert(self) -> Op[tuple[Any, bool]]:
        """Find the row by the values given, or else by those it would be stored with, or else insert it."""
        row = yield from self._find(self._query)
        if row is not None:
            return row, False
        new = creating.new_row(self._model, self._arguments)
        query = self._matching_as_stored(new)
        row = None if query is None else (yield from self._find(query))
        if row is not None:
            return row, False
        return (yield from saving.save(new, *overrides.insert_options(SaveOptions()))), True

    def _through_overrides(self) -> Generator[Step[Any], Any, tuple[Any, bool]]:
        """Find the row, or insert it through the model's overridden `save`.

        The override is called only for a row that seems to be missing. The write inside the override looks again.
        """
        query = self._query
        while True:
            row = yield atomically(partial(self._find, query))
            if row is not None:
                return row, False
            new = creating.new_row(self._model, self._arguments)
            try:
                yield SaveRequest(new, partial(self._insert_if_missing, new))
            except _RowExists as found:  # it is updated out here, since the override may have rolled a transaction back
                query = found.query
            else:
                return new, True

    def _insert_if_missing(self, new: Any, options: SaveOptions) -> Step[Any]:
        """Return the step that inserts the row atomically, or raises _RowExists if a match has appeared."""
        options = overrides.insert_options(options)

        def find_match() -> Op[Any]:
            for query in (self._query, self._matching_as_stored(new)):
                if query is not None and (yield from query._one_or_none()) is not None:
                    return query
            return None

        def insert_alone() -> Op[Any]:
            match = yield from find_match()
            if match is None:
                yield from saving.save(new, *options)
            return match

        def insert_with_related() -> Generator[Step[Any], Any, Any]:
            match = yield find_match()
            if match is None:
                yield from overrides.write_with_related(new, options)
            return match

        def steps() -> Generator[Step[Any], Any, Any]:
            """Insert the new row, with any new related rows. Raise _RowExists if a matching row is found instead."""
            needs_only_own_values = not inserts_related_with_override(new)
            match = (
                yield atomically(insert_alone)
                if needs_only_own_values
                else Procedure(insert_with_related(), is_atomic=True)
            )
            if match is not None:
                raise _RowExists(match)
            return new

        return Procedure(steps())


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _by_field(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with fields in place of `pk` and of relations."""
    return changes.with_foreign_keys(model, creating.with_key_fields(model, values))


def _normalized(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values as the validators of their fields leave them, which is how rows hold them."""
    own = {name: value for name, value in values.items() if name in model.model_fields and value is not None}
    checker = partial_validator(table_of(model).completed, frozenset(own))
    try:
        valid, _, _ = checker.validate_python(own)
    except Exception:  # a validator may need the rest of the row. Building that shows whether the values are wrong
        return values
    return {**values, **valid}


def _equal(model: Any, name: str, value: Any) -> Any:
    """Return the condition that a field, named as in `address__city`, has this value."""
    column = table_of(model).source.column(*name.split("__"))
    if column.many:
        raise QueryError(f"{column} is a list, so it cannot identify a row. Put it in defaults.")
    return Expr(column) == value
