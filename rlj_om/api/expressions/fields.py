"""Declares a model's fields: `Field()`."""

import inspect
from datetime import timedelta
from typing import Any, get_args

import pydantic
from pydantic_core import PydanticUndefined

from rlj_om.api.expressions.spelling import refuse_unknown
from rlj_om.api.expressions.terms import Expr
from rlj_om.errors import QueryError, SchemaError
from rlj_om.schema.evolution.field_expiry import MAX_TTL_SECONDS, lifetime_of
from rlj_om.schema.records.options import FieldOptions
from rlj_om.schema.records.record import OnDelete
from rlj_om.schema.tables import triggers
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values.words import LANGUAGES, analysis_of

# Pydantic still takes these, or explains what replaced them.
_OLDER_OPTIONS = ("min_items", "max_items", "unique_items", "allow_mutation", "const", "regex", "include", "example")


def Field(
    default: Any = PydanticUndefined,
    *,
    primary_key: bool = False,
    auto: bool = False,
    index: bool = False,
    sortable: bool = False,
    unique: bool = False,
    foreign_key: Any = None,
    on_delete: OnDelete = "restrict",
    case_sensitive: bool = True,
    full_text_search: bool = False,
    language: str = "english",
    weight: float = 1,
    vector_options: Any = None,
    auto_now: bool = False,
    auto_now_add: bool = False,
    was: str | None = None,
    stored: bool | None = None,
    column: str | None = None,
    separator: str | None = None,
    expire: float | timedelta | None = None,
    **pydantic_options: Any,
) -> Any:
    """Declare a field of a model. Options that are not listed here are pydantic's.

    - `primary_key` makes the field the row's key, in place of `pk`. With `auto`, new rows are numbered.
    - `index` and `sortable` index the field for conditions and for sorting. `unique` refuses duplicates.
    - `foreign_key` is "Client.id" or `Client.id`. `on_delete` says what deleting the parent does to this row.
    - `case_sensitive=False` makes comparisons ignore case. With `separator`, `==` looks for items in the text.
    - `full_text_search` indexes the words for `search()` and `%`, as `language` stems them. Each of them counts
      `weight` times in a search's ranking. `vector_options` allows `find(knn=...)`.
    - `auto_now` sets the time at each write, and `auto_now_add` at the insert.
    - `was` gives the field's former name, for migrations. `column` gives its name in SQL.
    - `stored` says whether the value is kept in the row. `expire` gives a HashModel's field a time to live.
    """
    flags: tuple[Any, ...] = (primary_key, index, sortable, full_text_search)
    # redis-om's programs may give PydanticUndefined, which is true, for "not set".
    primary_key, index, sortable, full_text_search = (flag is not PydanticUndefined and bool(flag) for flag in flags)
    refuse_unknown(pydantic_options, _OPTIONS, "Field() has no option", "Put data of your own in json_schema_extra.")
    if auto and not primary_key:
        raise SchemaError("auto=True numbers a primary key, as in Field(primary_key=True, auto=True).")
    if not all(name is None or (isinstance(name, str) and name) for name in (was, column, separator)):
        raise SchemaError("was=, column= and separator= each take a text that is not empty.")
    try:
        lifetime = None if expire is None else lifetime_of(expire)
    except QueryError:
        limits = f"above 0 and up to {MAX_TTL_SECONDS:,}"
        raise SchemaError(f"expire is a timedelta or seconds, {limits}; not {expire!r}.") from None
    if on_delete not in get_args(OnDelete):
        raise SchemaError(f"on_delete is 'restrict', 'cascade' or 'set_null', not {on_delete!r}.")
    if on_delete != "restrict" and foreign_key is None:
        raise SchemaError("on_delete needs foreign_key, as in Field(foreign_key='Client.id', on_delete=...).")
    if language not in LANGUAGES:
        raise SchemaError(f"There is no stemmer for {language!r}. Choose from {', '.join(LANGUAGES)}.")
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0.001 <= weight <= 1000:
        raise SchemaError(f"weight is a number from 0.001 to 1000, not {weight!r}.")
    if weight != 1 and not full_text_search:
        raise SchemaError("weight needs full_text_search, as in Field(full_text_search=True, weight=3).")
    target = foreign_key._term if isinstance(foreign_key, Expr) else foreign_key
    if not isinstance(target, str | Column | None):
        raise SchemaError("foreign_key names a primary key, as 'Client.id' or Client.id.")
    if default is PydanticUndefined and "default_factory" not in pydantic_options:
        if auto or lifetime:
            default = None
        elif auto_now or auto_now_add:
            pydantic_options["default_factory"] = triggers.now
    info = pydantic.Field(default, **pydantic_options)
    info.metadata.append(
        FieldOptions(
            primary_key=primary_key,
            auto=auto,
            index=index,
            sortable=sortable,
            unique=unique,
            case_sensitive=case_sensitive,
            full_text_search=full_text_search,
            language=analysis_of(language),
            weight=weight,
            separator=None if primary_key or target is not None else separator,
            vector_options=vector_options,
            foreign_key=target,
            on_delete=on_delete,
            auto_now=auto_now,
            auto_now_add=auto_now_add,
            expire=lifetime,
            expires_to_none=bool(lifetime) and default is None,
            was=was,
            stored=stored,
            column=column,
        )
    )
    return info


_OPTIONS = [
    *(name for function in (Field, pydantic.Field) for name in inspect.getfullargspec(function).kwonlyargs),
    *_OLDER_OPTIONS,
]
