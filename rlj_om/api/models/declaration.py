"""The metaclass and the base class that fit our models onto redis-om's and pydantic's.

redis-om's own class set-up is skipped: it drops class keywords and Annotated options, shares one Meta
between models, and its constructors ask the server for RedisJSON at every row.
"""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from inspect import getattr_static
from types import FunctionType
from typing import Annotated, Any, ClassVar, Self, dataclass_transform, get_args, get_origin

import pydantic
import redis_om
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rlj_om.api.expressions.attributes import MutableAttribute, NoKey, declaring, install_columns
from rlj_om.api.expressions.fields import Field
from rlj_om.api.expressions.relations import Rel
from rlj_om.api.models.settings import declared_settings, install_settings
from rlj_om.api.registry import ModelScope
from rlj_om.api.writes.assigning import accept_relations, finish_copy, watch_cached_fields
from rlj_om.compat import pydantic_classes, redis_om_classes
from rlj_om.compat.annotations import annotations_in, evaluate_annotation, replace_annotations
from rlj_om.compat.dumping import add_relations
from rlj_om.errors import NotLoadedError, SchemaError
from rlj_om.schema import tenants
from rlj_om.schema.documents.keys import Key
from rlj_om.schema.evolution import field_expiry
from rlj_om.schema.records.options import options_of
from rlj_om.schema.records.table_identity import TableIdentity
from rlj_om.schema.tables.table import Column, Table
from rlj_om.transactions import reruns
from rlj_om.wire.generator_blocks import refuse_leaked_block


def _with_options(annotation: Any, module: dict[str, Any], local: Any) -> Any:
    """Evaluate an annotation in quotes if it may hold a field's options. Pydantic evaluates the others."""
    value = evaluate_annotation(annotation, module, local)
    return value if get_origin(value) is Annotated else annotation


def _with_our_fields(body: dict[str, Any], bases: tuple[type, ...], module: Any, local: Any) -> dict[str, Any]:
    """Turn redis-om's declarations of fields into ours, those of plain mixins too. Return the annotations."""
    annotations = annotations_in(body)
    for mixin in (base for base in bases if not isinstance(base, ModelMeta)):
        for name, (annotation, info) in redis_om_classes.redis_om_fields(mixin).items():
            if name not in annotations:
                annotations[name], body[name] = annotation, info
    for name, annotation in annotations.items():
        annotations[name] = redis_om_classes.redeclare_field(_with_options(annotation, module, local), Field)
        if name in body:
            body[name] = redis_om_classes.redeclare_field(body[name], Field)
    replace_annotations(body, annotations)
    return annotations


def _refuse_lost_options(cls: Any) -> None:
    """Raise SchemaError if a constraint was given to pydantic's `Field`, which would only keep it as a note."""
    for name, info in cls.model_fields.items():
        extra = info.json_schema_extra if isinstance(info.json_schema_extra, dict) else {}
        for option in ("primary_key", "unique", "foreign_key"):
            if extra.get(option) and not getattr(options_of(info), option):
                raise SchemaError(f"{cls.__name__}.{name} gives {option} to pydantic's Field. Use rlj_om.Field.")


def _is_method(value: Any) -> bool:
    return isinstance(value, FunctionType | classmethod)


def _has_own_key(namespace: dict[str, Any], bases: tuple[type, ...]) -> bool:
    """Say whether a class declares or inherits a primary key other than `pk`."""
    infos = [item for base in bases for item in getattr(base, "__pydantic_fields__", {}).items()]
    for body in (namespace, *map(vars, bases)):
        for name, annotation in annotations_in(body).items():
            extras = get_args(annotation) if get_origin(annotation) is Annotated else ()
            infos += [(name, info) for info in (body.get(name), *extras) if isinstance(info, FieldInfo)]
    return any(name != "pk" and options_of(info).primary_key for name, info in infos)


@dataclass_transform(kw_only_default=True, field_specifiers=(Field, pydantic.Field))
class ModelMeta(redis_om_classes.ModelMeta):
    """The metaclass that turns a class statement into a pydantic model with settings, relations and a table."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        indexed, given_meta = keywords.pop("index", False), namespace.pop("Meta", None)
        caller = sys._getframe(1)
        local = pydantic_classes.local_names(caller)
        annotations = _with_our_fields(namespace, bases, caller.f_globals, local)
        relations = namespace["__relations__"] = _take_relations(namespace, bases, annotations)
        settings = declared_settings(name, bases, given_meta)
        has_own_key = _has_own_key(namespace, bases) or bool(settings["composite_key"])
        embedded = settings["embedded"]

        with _allowing_fields_to_hide_methods(namespace, bases, annotations):
            if "pk" not in annotations and (has_own_key or embedded):
                annotations["pk"] = ClassVar[Any]  # so the inherited `pk` is no field of this model
            token = declaring.set(True)
            try:
                cls: Any = pydantic_classes.new_model(mcs, name, bases, namespace, local, keywords)
            finally:
                declaring.reset(token)

        install_settings(cls, given_meta)
        cls.model_config["index"] = indexed
        cls.__table__ = None
        watch_cached_fields(cls)
        _refuse_lost_options(cls)
        if embedded and "pk" not in cls.model_fields:
            cls.pk = NoKey()
        is_library_class = cls.__module__.partition(".")[0] == "rlj_om"
        if not (embedded or is_library_class):
            _make_table(cls, has_own_key, caller.f_lineno)
            _install_relations(cls, relations)
        elif relations:
            raise SchemaError(f"{name} is embedded, so it cannot have relations. Declare them on its table's model.")
        else:
            field_expiry.check_declared(cls, None)
        return cls


def _take_relations(
    namespace: dict[str, Any], bases: tuple[type, ...], annotations: dict[str, Any]
) -> dict[str, Rel[Any]]:
    """Remove the relations from a class body, so that pydantic makes no fields of them. Add the inherited ones."""
    relations = {name: relation for base in bases for name, relation in getattr(base, "__relations__", {}).items()}
    for name in [name for name, value in namespace.items() if isinstance(value, Rel)]:
        relations[name] = namespace.pop(name)
        relations[name].annotation = annotations.pop(name, None)
    return relations


def _install_relations(cls: Any, relations: dict[str, Rel[Any]]) -> None:
    """Give the model its own copy of each relation, as a class attribute."""
    for name, relation in relations.items():
        bound = relations[name] = relation.bound(cls.__table__, name)
        setattr(cls, name, MutableAttribute(name, bound) if bound.many else bound)
    if relations:
        accept_relations(cls)


@contextmanager
def _allowing_fields_to_hide_methods(
    namespace: dict[str, Any], bases: tuple[type, ...], annotations: dict[str, Any]
) -> Iterator[None]:
    """Let the class that is built in this block have fields named like inherited methods, such as `key` and `ttl`."""
    hiding = [name for name in annotations if any(_is_method(getattr_static(base, name, None)) for base in bases)]
    with warnings.catch_warnings() if hiding else nullcontext():
        for name in hiding:
            namespace.setdefault(name, pydantic.Field())  # or the method would be its default
            warnings.filterwarnings("ignore", f'Field name "{name}" .* shadows', UserWarning)
        yield


def _key_of(cls: Any, has_own_key: bool) -> Key:
    """Return the model's primary key. `has_own_key` says that it declares one other than `pk`."""
    keys = [
        name
        for name, info in cls.model_fields.items()
        if options_of(info).primary_key and not (has_own_key and name == "pk")
    ]
    if composite := cls.Meta.composite_key:
        names = tuple(composite) if isinstance(composite, tuple | list) else ()
        if keys or len(set(names)) != len(names) or len(names) < 2 or not set(names) <= cls.model_fields.keys():
            raise SchemaError(
                f"{cls.__name__}.Meta.composite_key takes the names of two or more of its fields, "
                "in place of Field(primary_key=True)."
            )
        return Key(*names)
    if len(keys) > 1:
        raise SchemaError(
            f"{cls.__name__} has several primary keys ({', '.join(keys)}). Keep one, or use Meta.composite_key."
        )
    [key] = keys or ["pk"]
    if key not in cls.model_fields:
        raise SchemaError(f"{cls.__name__} redeclares its base's primary key. Give it Field(primary_key=True) too.")
    return Key(key)


def _make_table(cls: Any, has_own_key: bool, line: int) -> None:
    """Give the model its table, and register that unless the declaration is refused."""
    key = _key_of(cls, has_own_key)
    scope = ModelScope.for_model(cls.__module__, cls.__qualname__, line)
    table = cls.__table__ = Table(cls, key, cls.Meta, scope)
    install_columns(table)
    cls.Meta.primary_key = redis_om_classes.PrimaryKey(key.names[0], cls.model_fields[key.names[0]])
    scope.add(table)
    try:
        field_expiry.check_declared(cls, table)
        field_expiry.default_ttl(table)
        if cls.__pydantic_complete__ and cls.model_config["index"]:
            _check_declaration(table, scope)
        elif cls.__pydantic_complete__:
            table.refuse_compound_values()
    except SchemaError:
        scope.remove(table)
        raise


def _check_declaration(table: Table, scope: ModelScope) -> None:
    """Refuse now what can be judged now. A foreign key to a model that is yet to come waits for first use."""
    _ = table.triggers, table.shape, table.own_rules, table.meta_indexes
    for column in filter(table.is_foreign_key, table.columns):
        target = column.options.foreign_key
        if isinstance(target, Column) or str(target).partition(".")[0] in scope.own:
            table.reference(column)


class Base(redis_om.RedisModel, metaclass=ModelMeta):
    """The base class of both tables' models and embedded models."""

    # The document that the row was read from, and which table that was. Writes detect conflicts by it.
    __slots__ = ("_birth", "_origin")

    model_config = pydantic.ConfigDict(validate_by_name=True)  # as in redis-om, an alias leaves the name usable

    pk: str | None = Field(default=None, primary_key=True, validate_default=True)

    __init__ = BaseModel.__init__  # pydantic's own, so that it builds rows without calling Python

    def __setattr__(self, name: str, value: Any) -> None:
        reruns.note_assignment(self, name, value)
        super().__setattr__(name, value)

    @property
    def model_fields_set(self) -> set[str]:
        """The names of the fields that the model was given or has been assigned, as in pydantic."""
        return pydantic_classes.own_fields_set(self)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super(redis_om.RedisModel, cls).__init_subclass__(**keywords)

    @classmethod
    def redisearch_schema(cls) -> str:
        """Raise NotImplementedError: redis-om's method knows nothing of our options, and would omit every index."""
        raise NotImplementedError("rlj-om sets up its own indexes. A query's explain() shows those that it uses.")

    @classmethod
    def make_key(cls, part: str) -> str:
        """Return a Redis key under the model's prefix, and under that of the tenant in force."""
        refuse_leaked_block()
        return tenants.prefixed(super().make_key(part))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        schema = handler(source)
        if relations := vars(cls)["__relations__"]:
            with suppress(LookupError):  # the model holds itself, and this is the inner mention
                add_relations(handler.resolve_ref_schema(schema), relations)
        return schema

    @pydantic.field_validator("pk", check_fields=False)
    @classmethod
    def validate_pk(cls, value: Any) -> Any:
        """Make a new primary key where `pk` is the model's key and was not given."""
        info, table = cls.model_fields["pk"], vars(cls)["__table__"]
        absent = value is None or (value == "" and not info.is_required())
        if absent and table and table.key.names == ("pk",) and not options_of(info).auto:
            return table.meta.primary_key_creator_cls().create_pk()
        return value

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        try:
            return list(super().__repr_args__())
        except NotLoadedError:  # from a computed field
            fields = type(self).model_fields
            return [(name, value) for name, value in self if name in fields and fields[name].repr]

    def _stored_state(self) -> dict[str, Any]:
        """Return what the model remembers of the stored row that it was read from."""
        return {name: getattr(self, name) for name in Base.__slots__ if hasattr(self, name)}

    def _with_stored_state(self, state: dict[str, Any]) -> Self:
        """Give a copy of a model what the original remembers of its stored row."""
        for name, value in state.items():
            object.__setattr__(self, name, value)
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the model as pydantic does, but let `update` change relations and their keys as assignments do."""
        relations = type(self).__dict__["__relations__"]
        values = {name: value for name, value in (update or {}).items() if name not in relations}
        copied: Self = super().model_copy(update=values, deep=deep)
        if update:
            finish_copy(copied, update)
        return copied

    def __copy__(self) -> Self:
        return super().__copy__()._with_stored_state(self._stored_state())

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        memo = {} if memo is None else memo
        copied = memo[id(self)] = type(self).__new__(type(self))  # first, since related rows may refer back to it
        BaseModel.__setstate__(copied, deepcopy(BaseModel.__getstate__(self), memo))
        return copied._with_stored_state(self._stored_state())

    def __getstate__(self) -> dict[Any, Any]:
        return {**super().__getstate__(), "rlj_memory": self._stored_state()}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        memory = state.get("rlj_memory", {})
        if isinstance(memory.get("_birth"), int):  # as 0.2.0 pickled it
            memory = memory | {"_birth": TableIdentity(memory["_birth"])}
        self._with_stored_state(memory)
