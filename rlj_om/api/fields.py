"""`Field()`."""

from typing import Any, get_args

import pydantic
from pydantic_core import PydanticUndefined

from rlj_om.api.expressions import Expr
from rlj_om.errors import SchemaError
from rlj_om.schema.record import OnDelete
from rlj_om.schema.table import Column, Options
from rlj_om.schema.words import LANGUAGES


def Field(
    default: Any = PydanticUndefined,
    *,
    primary_key: bool = False,
    index: bool = False,
    sortable: bool = False,
    unique: bool = False,
    foreign_key: Any = None,
    on_delete: OnDelete = "restrict",
    case_sensitive: bool = True,
    full_text_search: bool = False,
    language: str = "english",
    vector_options: Any = None,
    separator: str | None = None,
    expire: None = None,
    **pydantic_options: Any,
) -> Any:
    """Declares a field. Other options are pydantic's.

    `foreign_key` is "Client.id" or `Client.id`. `separator` is accepted from redis-om's models and has
    no effect, since text is never split.
    """
    if expire is not None:
        raise SchemaError("A field of a JsonModel cannot expire by itself. Use save(ttl=...) for the row.")
    if on_delete not in get_args(OnDelete):
        raise SchemaError(f"on_delete is 'restrict', 'cascade' or 'set_null', not {on_delete!r}.")
    if on_delete != "restrict" and foreign_key is None:
        raise SchemaError("on_delete needs foreign_key, as in Field(foreign_key='Client.id', on_delete=...).")
    if language not in LANGUAGES:
        raise SchemaError(f"There is no stemmer for {language!r}. Choose from {', '.join(LANGUAGES)}.")
    target = foreign_key._term if isinstance(foreign_key, Expr) else foreign_key
    if not isinstance(target, str | Column | None):
        raise SchemaError("foreign_key names a primary key, as 'Client.id' or Client.id.")
    info = pydantic.Field(default, **pydantic_options)
    info.metadata.append(
        Options(
            primary_key=primary_key,
            index=index,
            sortable=sortable,
            unique=unique,
            case_sensitive=case_sensitive,
            full_text_search=full_text_search,
            language=language,
            vector_options=vector_options,
            foreign_key=target,
            on_delete=on_delete,
        )
    )
    return info
