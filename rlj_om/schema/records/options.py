"""What `Field()` adds to pydantic's. It rides in the field's metadata."""

from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from rlj_om.compat.pydantic_classes import model_being_built
from rlj_om.compat.redis_om_classes import is_redis_om_model
from rlj_om.errors import SchemaError
from rlj_om.schema.records.record import OnDelete


@dataclass(frozen=True, eq=False)
class FieldOptions:
    """The arguments of one `Field()` that concern storage."""

    primary_key: bool = False
    auto: bool = False  # the key is a number that is given at save
    index: bool = False
    sortable: bool = False
    unique: bool = False
    case_sensitive: bool = True
    full_text_search: bool = False
    language: str = "english"  # as words.analysis_of gives it
    weight: float = 1  # of its words in the ranking of a search
    separator: str | None = None  # between the items of a text
    vector_options: Any = None
    foreign_key: Any = None  # "Client.id", or that column
    on_delete: OnDelete = "restrict"
    auto_now: bool = False
    auto_now_add: bool = False
    expire: float | None = None  # the seconds that a value lives
    expires_to_none: bool = False  # then None is valid, whatever its type
    was: str | None = None  # its name in older rows
    stored: bool | None = None  # None: unless it is excluded from dumps
    column: str | None = None  # its name in SQL, besides its own
    computed: bool = False  # it is a `computed_field`

    @property
    def fold(self) -> bool | str:
        """Return how its text loses case: False for not at all, True by Unicode's default, or else a language."""
        if self.case_sensitive:
            return False
        _, _, case_rule = self.language.partition(" ")
        return case_rule or True

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        """Refuse these options on a model of redis-om's, and allow None in a field that expires to it."""
        model = model_being_built(handler)
        if is_redis_om_model(model) and vars(self) != vars(FieldOptions()):
            raise SchemaError(
                f"{model.__name__} derives from a model of redis-om's, which would ignore the options of rlj_om.Field. "
                "Import its base class from rlj_om too, or use redis_om.Field."
            )
        return core_schema.nullable_schema(handler(source)) if self.expires_to_none else handler(source)


def options_of(info: FieldInfo) -> FieldOptions:
    """Return a field's storage options, or the defaults if it was declared without any."""
    return next((item for item in reversed(info.metadata) if isinstance(item, FieldOptions)), FieldOptions())


def is_stored(info: FieldInfo) -> bool:
    """Tell whether a field is written to Redis."""
    stored = options_of(info).stored
    return not info.exclude if stored is None else stored


def is_ambiguously_excluded(info: FieldInfo) -> bool:
    """Tell whether it has `exclude=True` alone, which may mean "keep it from clients" or "keep it from Redis"."""
    return bool(info.exclude) and options_of(info).stored is None
