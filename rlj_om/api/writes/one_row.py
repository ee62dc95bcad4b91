"""Reads a model's own row again, to refresh the model or to give a time to live."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from rlj_om.api.connection import catalog_of, with_store
from rlj_om.api.expressions.sources import table_of
from rlj_om.backends.store import Store
from rlj_om.compat.pydantic_classes import copy_state
from rlj_om.errors import DeletedError, NotFoundError
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.calls import read_server_time
from rlj_om.transactions.block import current
from rlj_om.wire import horizon
from rlj_om.wire.effects import Op
from rlj_om.write import expiry
from rlj_om.write.field_expiry import NO_DEADLINE, NO_FIELD, members_holding
from rlj_om.write.origins import lapsed_error, origin_of, refuse_other_server, refuse_other_tenants_model


class keyed_method(classmethod):  # type: ignore[type-arg]
    """A class method whose first argument is a primary key. Called on a row with none, it gets that row."""

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Any]:
        """Return the class's method. Called on a row, it takes that row unless it is given a key."""
        method: Callable[..., Any] = super().__get__(instance, owner)
        if instance is None:
            return method

        @wraps(method)
        def on_row(pk: Any = instance, *arguments: Any, **options: Any) -> Any:
            return method(pk, *arguments, **options)

        return on_row


def read_again(model: Any, pk: Any, was_read: bool = True) -> Op[Any]:
    """Return the row with this key. If it is missing but was read before, raise DeletedError."""
    if table_of(model).cache:
        horizon.advance()  # a caller who reads a row again wants it as it is now
    try:
        return (yield from model._get(pk))
    except NotFoundError as error:
        if not was_read:
            raise
        message = f"{model.__name__} {pk!r} was deleted, or expired, after it was read."
        raise DeletedError(message, model=error.model, key=error.key, stale=True) from None


def _stored(row: Any) -> Op[Any]:
    """Read a fresh copy of a model's row. Raise ConflictError if that is another tenant's, or on another server."""
    if row.pk is None:
        raise NotFoundError(f"This {type(row).__name__} has no key yet. Save it first.", model=type(row))
    refuse_other_tenants_model(row)
    fresh = yield from read_again(type(row), row.pk, bool(origin_of(row)))
    if origin_of(row):
        refuse_other_server(row.__table__, row._birth, fresh._birth)
    return fresh


def refresh(row: Any) -> Op[None]:
    """Replace the model's values with the stored ones."""
    fresh = yield from _stored(row)
    if block := current():
        table = table_of(type(row))
        block.refresh(catalog_of(table), table, row, fresh)
    else:
        copy_state(row, fresh)


def ttl(row: Any) -> Op[float | None]:
    """Return the seconds that the row has left, by the server's clock, or None if it will not expire.

    Raise ConflictError if the model's own deadline has passed, since the stored row may then be another.
    """
    stored = yield from _stored(row)
    block, origin = current(), origin_of(row)
    # `origin` is the row as the model last saw it. Its deadline is out of date if this transaction wrote the row.
    own_deadline = Doc(origin).deadline if origin and not (block and block.has_written(row)) else None

    def attempt(store: Store) -> Op[float | None]:
        """Return the seconds left until the row's deadline. Deadlines are the server's times, in milliseconds."""
        # A transaction goes by the deadline in the row's document, since it may have set one that the server lacks.
        recorded = Doc(stored._origin).deadline
        [deadline] = [recorded] if block else (yield from expiry.deadlines(store, [stored]))
        if deadline is None and own_deadline is None:
            return None
        now = yield from read_server_time(store.server, store.home_prefix)
        if own_deadline and own_deadline != recorded and own_deadline <= now:
            raise lapsed_error(row.__table__, row.pk)
        return None if deadline is None else max(deadline - now, 0) / 1000

    return (yield from with_store(table_of(type(row)), attempt))


def field_ttl(row: Any, name: str) -> Op[int]:
    """Return the whole seconds that a field has left, or NO_DEADLINE, or NO_FIELD if it has no value."""
    try:
        doc = Doc((yield from _stored(row))._origin)
    except NotFoundError:
        return NO_FIELD
    table = table_of(type(row))

    def attempt(store: Store) -> Op[int]:
        held = next(iter(members_holding(store.codec(table), doc, name)), None)
        if held not in doc.field_deadlines:
            return NO_DEADLINE if held else NO_FIELD
        return max(
            round((doc.field_deadlines[held] - (yield from read_server_time(store.server, store.home_prefix))) / 1000),
            1,
        )

    return (yield from with_store(table, attempt))
