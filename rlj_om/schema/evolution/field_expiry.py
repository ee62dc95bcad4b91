"""Which fields can expire by themselves. No script hears of it when one does, so no index may hold it."""

from datetime import timedelta

from pydantic import BaseModel

from rlj_om.errors import QueryError, SchemaError
from rlj_om.schema.evolution.stored_fields import declared_fields
from rlj_om.schema.records.options import options_of
from rlj_om.schema.tables.table import Table

MAX_TTL_SECONDS = 10**10  # seconds, of a row too
REMEDY = "Put the value in a model of its own, and use save(ttl=...)."
_ONLY_HASHES = "only the fields of a HashModel can. Use save(ttl=...) for the row."


def in_seconds(value: float | timedelta) -> float:
    """Check a time to live, of a row or a field, and return it in seconds."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < MAX_TTL_SECONDS:
        raise QueryError(f"A time to live is a timedelta or seconds, up to {MAX_TTL_SECONDS:,}; not {value!r}.")
    return number


def lifetime_of(ttl: float | timedelta) -> float:
    """Return in seconds a time to live that is given with a new value, and so must be more than zero."""
    lifetime = in_seconds(ttl)
    if lifetime <= 0:
        raise QueryError("ttl must be more than 0. To remove a row, delete it.")
    return lifetime


def default_ttl(table: Table) -> float | None:
    """Return the seconds that `Meta.ttl` gives a new row, if it is set. Raise SchemaError if it is no time to live."""
    try:
        return None if table.meta.ttl is None else lifetime_of(table.meta.ttl)
    except QueryError:
        limits = f"above 0 and up to {MAX_TTL_SECONDS:,}"
        raise SchemaError(f"{table.name}.Meta.ttl is a timedelta or seconds, {limits}.") from None


def why_field_cannot_expire(table: Table, name: str) -> str | None:
    """Return the reason that a field cannot be given a time to live, or None if it can."""
    if not table.hashes:
        return _ONLY_HASHES
    field = next((field for field in declared_fields(table) if field.names == (name,)), None)
    if field is None:
        return "there is no such stored field. Check its spelling."
    options = table.source.column(name).options
    is_indexed = options.index or options.sortable or options.full_text_search or options.foreign_key is not None
    is_constrained = any(name in path.steps for rule in table.own_rules for path in rule.paths)
    is_constrained |= any(name in key.fields for key in table.composite_foreign_keys)
    is_in_meta_index = any(name in path.steps for index in table.meta_indexes for path in index.paths)
    is_in_a_key = name in (*table.key.names, *table.partition_key.fields)
    if is_indexed or is_constrained or is_in_meta_index or is_in_a_key:
        return f"a key, an index, a constraint or a rollup reads it. {REMEDY}"
    if not field.default:
        return "it would then read as its default, and has none that is constant. Give it one, such as None."
    return None


def check_declared(model: type[BaseModel], table: Table | None) -> None:
    """Raise SchemaError for a `Field(expire=)` that could not be kept."""
    for name in (name for name, info in model.model_fields.items() if options_of(info).expire):
        if table and table.hashes:
            reason = why_field_cannot_expire(table, name) if model.__pydantic_complete__ else None
        else:
            reason = _ONLY_HASHES
        if reason:
            raise SchemaError(f"{model.__name__}.{name} cannot expire: {reason}")
