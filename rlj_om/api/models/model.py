"""The classes that users' models derive from, with the methods that write rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Never, ParamSpec, Self, TypeVar, overload

from rlj_om.api.blocks import overrides
from rlj_om.api.blocks.overrides import SaveOptions, Step, aperform, perform
from rlj_om.api.blocks.upserts import Upsert
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.models.readable_model import Base, ReadableModel
from rlj_om.api.writes import changes, creating, pipelines
from rlj_om.api.writes.changes import Lifetimes, Seconds
from rlj_om.api.writes.overridden import given_options
from rlj_om.api.writes.upserting import FieldNames, NewValues, upsert
from rlj_om.wire.drivers import arun, run
from rlj_om.write.intents import Intent
from rlj_om.write.row_changes import Change

if TYPE_CHECKING:

    class StockJsonModel: ...

    from builtins import classmethod as keyed_method
else:
    from redis_om import JsonModel as StockJsonModel

    from rlj_om.api.writes.one_row import keyed_method

Fields = ParamSpec("Fields")
M = TypeVar("M")


def _now_or_queued(intent: Intent, pipeline: Any) -> Any:
    """Write the intent now or, given a redis-py pipeline, queue it there."""
    if pipeline is None:
        return run(changes.write_intents(intent))
    return pipelines.queue(pipeline, intent)


class RedisModel(ReadableModel):
    """The base class of JsonModel and HashModel. A model's instances are the rows of a table."""

    def before_save(self) -> None:
        """Override this to change or check a row's new state, however it is written. It may run more than once."""

    def on_write(self, change: "Change[Self]") -> None:
        """Override this to act on each insert, update and delete of a row. What it writes commits with the change.

        `self` is the row as the write leaves it or, for a delete, as it was. It may run more than once.
        """

    # To a checker, `create` takes what the constructor does. With `ttl` that cannot be said, and the last overload is
    # for a variable of type `type[Order]`, in which mypy sees no constructor.
    @overload
    @classmethod
    def create(cls: Callable[Fields, M], /, *_: Fields.args, **fields: Fields.kwargs) -> M: ...
    @overload
    @classmethod
    def create(cls, /, *, ttl: Seconds | None, **fields: Any) -> Self: ...
    @overload
    @classmethod
    def create(cls: Callable[[Never], M], /, **fields: Any) -> M: ...
    @classmethod  # type: ignore[misc]
    def create(cls, /, **fields: Any) -> Any:
        """Insert a row, for `ttl=` seconds if that is given. Raise UniqueError if its key is taken."""
        ttl = creating.take_ttl(cls, fields)
        row: Self = creating.new_row(cls, fields)
        perform(overrides.insert(row, ttl))
        return row

    @overload
    @classmethod
    async def acreate(cls: Callable[Fields, M], /, *_: Fields.args, **fields: Fields.kwargs) -> M: ...
    @overload
    @classmethod
    async def acreate(cls, /, *, ttl: Seconds | None, **fields: Any) -> Self: ...
    @overload
    @classmethod
    async def acreate(cls: Callable[[Never], M], /, **fields: Any) -> M: ...
    @classmethod  # type: ignore[misc]
    async def acreate(cls, /, **fields: Any) -> Any:
        """Do as `create` does, without blocking the event loop."""
        ttl = creating.take_ttl(cls, fields)
        row: Self = creating.new_row(cls, fields)
        await aperform(overrides.insert(row, ttl))
        return row

    @classmethod
    def get_or_create(cls, /, defaults: dict[str, Any] | None = None, **fields: Any) -> tuple[Self, bool]:
        """Return the row that has these values and False, or create it with `defaults` and return True.

        It is atomic, so two callers never create the same row twice.
        """
        return perform(Upsert(cls, fields, defaults, update=False).step())

    @classmethod
    async def aget_or_create(cls, /, defaults: dict[str, Any] | None = None, **fields: Any) -> tuple[Self, bool]:
        """Do as `get_or_create` does, without blocking the event loop."""
        return await aperform(Upsert(cls, fields, defaults, update=False).step())

    @classmethod
    def update_or_create(cls, /, defaults: dict[str, Any] | None = None, **fields: Any) -> tuple[Self, bool]:
        """Do as `get_or_create` does, but update a row that is found with `defaults`."""
        return perform(Upsert(cls, fields, defaults, update=True).step())

    @classmethod
    async def aupdate_or_create(cls, /, defaults: dict[str, Any] | None = None, **fields: Any) -> tuple[Self, bool]:
        """Do as `update_or_create` does, without blocking the event loop."""
        return await aperform(Upsert(cls, fields, defaults, update=True).step())

    @overload
    @classmethod
    def upsert(
        cls, rows: Self | Mapping[str, Any], on: FieldNames = "pk", update: NewValues = None, ttl: Seconds | None = None
    ) -> Self: ...
    @overload
    @classmethod
    def upsert(
        cls,
        rows: Iterable[Self | Mapping[str, Any]],
        on: FieldNames = "pk",
        update: NewValues = None,
        ttl: Seconds | None = None,
    ) -> list[Self]: ...
    @classmethod
    def upsert(cls, rows: Any, on: FieldNames = "pk", update: NewValues = None, ttl: Seconds | None = None) -> Any:
        """Insert rows, or update the stored rows that have the same values of `on`. Return the stored rows.

        `on` names the primary key or a unique constraint. `update` says what changes in a stored row, as in
        `{"hits": Rate.hits + 1}`; without it, the fields that were given replace the stored ones. `ttl` is for new
        rows. Given one model or dict in place of a list, it returns one row.
        """
        return run(upsert(cls, rows, on, update, ttl))

    @overload
    @classmethod
    async def aupsert(
        cls, rows: Self | Mapping[str, Any], on: FieldNames = "pk", update: NewValues = None, ttl: Seconds | None = None
    ) -> Self: ...
    @overload
    @classmethod
    async def aupsert(
        cls,
        rows: Iterable[Self | Mapping[str, Any]],
        on: FieldNames = "pk",
        update: NewValues = None,
        ttl: Seconds | None = None,
    ) -> list[Self]: ...
    @classmethod
    async def aupsert(
        cls, rows: Any, on: FieldNames = "pk", update: NewValues = None, ttl: Seconds | None = None
    ) -> Any:
        """Do as `upsert` does, without blocking the event loop."""
        return await arun(upsert(cls, rows, on, update, ttl))

    @overload
    def save(
        self,
        pipeline: None = None,
        nx: Literal[False] = False,
        xx: Literal[False] = False,
        *,
        force: bool = False,
        ttl: Seconds | None = None,
        field_expirations: Mapping[str, Seconds] | None = None,
    ) -> Self: ...
    @overload
    def save(
        self,
        pipeline: Any = None,
        nx: bool = False,
        xx: bool = False,
        *,
        force: bool = False,
        ttl: Seconds | None = None,
        field_expirations: Mapping[str, Seconds] | None = None,
    ) -> Self | None: ...
    def save(
        self,
        pipeline: Any = None,
        nx: bool = False,
        xx: bool = False,
        *,
        force: bool = False,
        ttl: Seconds | None = None,
        field_expirations: Mapping[str, Seconds] | None = None,
    ) -> Self | None:
        """Insert or replace the row, with the new rows in its relations, and return the model.

        If the row has changed since this model was read, it raises ConflictError, unless `force` is given.
        `nx` only inserts and `xx` only replaces, and it returns None if they prevent the write. In a pipeline it always
        returns None, and the pipeline's results have the outcome. `ttl` gives the row a time to live, and
        `field_expirations` does so for fields of a HashModel.
        """
        options = SaveOptions(nx, xx, force, Lifetimes(ttl, field_expirations) if field_expirations else ttl)
        if pipeline is None:
            saved: Self | None = perform(overrides.requested_write(self, options))
        else:
            saved = overrides.queue(pipeline, self, options)
        return saved

    @overload
    async def asave(
        self,
        *,
        nx: Literal[False] = False,
        xx: Literal[False] = False,
        force: bool = False,
        ttl: Seconds | None = None,
        field_expirations: Mapping[str, Seconds] | None = None,
    ) -> Self: ...
    @overload
    async def asave(
        self,
        *,
        nx: bool = False,
        xx: bool = False,
        force: bool = False,
        ttl: Seconds | None = None,
        field_expirations: Mapping[str, Seconds] | None = None,
    ) -> Self | None: ...
    async def asave(
        self,
        *,
        nx: bool = False,
        xx: bool = False,
        force: bool = False,
        ttl: Seconds | None = None,
        field_expirations: Mapping[str, Seconds] | None = None,
    ) -> Self | None:
        """Do as `save` does, without blocking the event loop."""
        # A model that overrides `save` but not `asave` still has its `save` called, unless that call is under way.
        if overrides.skips_override(self):
            arguments = given_options(nx=nx, xx=xx, force=force, ttl=ttl, field_expirations=field_expirations)
            step: Step[Any] = overrides.save(self, **arguments)
        else:
            lives = Lifetimes(ttl, field_expirations) if field_expirations else ttl
            step = overrides.requested_write(self, SaveOptions(nx, xx, force, lives))
        saved: Self | None = await aperform(step)
        return saved

    def update(self, /, **fields: Any) -> None:
        """Write only these fields. A value may be an expression, as in `hits=Order.hits + 1`.

        In a transaction the model gets a computed value at once, which counts as a read. `tx.update` reads nothing.
        """
        run(changes.write_intents(changes.update(self, fields)))

    async def aupdate(self, /, **fields: Any) -> None:
        """Do as `update` does, without blocking the event loop."""
        await arun(changes.write_intents(changes.update(self, fields)))

    @classmethod
    def add(cls, models: Iterable[Self], pipeline: Any = None, pipeline_verifier: Any = None) -> list[Self]:
        """Save many rows, in atomic batches. After a failure, the error's `written` has those that were saved.

        If the model overrides `save`, that is called for each row.
        """
        if pipeline is None:
            return perform(overrides.add(models))
        rows = list(models)
        overrides.queue_all(pipeline, rows)
        return rows

    @classmethod
    async def aadd(cls, models: Iterable[Self]) -> list[Self]:
        """Do as `add` does, without blocking the event loop."""
        return await aperform(overrides.add(models))

    @keyed_method
    def delete(cls, pk: Any = None, pipeline: Any = None) -> int:
        """Delete a row, as `order.delete()` or `Order.delete(pk)`. Return 1, or 0 if there was no such row.

        If the model has outlived its time to live and another row may have taken its key, it raises ConflictError.
        """
        return _now_or_queued(changes.delete(table_of(cls), pk), pipeline) or 0

    @keyed_method
    async def adelete(cls, pk: Any = None) -> int:
        """Do as `delete` does, without blocking the event loop."""
        deleted: int = await arun(changes.write_intents(changes.delete(table_of(cls), pk)))
        return deleted

    @classmethod
    def delete_many(cls, models: Iterable[Any], pipeline: Any = None) -> int:
        """Delete rows in atomic batches, and return how many there were."""
        deletes = list(changes.deletes(table_of(cls), models))
        if pipeline is None:
            return run(changes.delete_all(deletes))
        for delete in deletes:
            pipelines.queue(pipeline, delete)
        return len(deletes)

    @classmethod
    async def adelete_many(cls, models: Iterable[Any]) -> int:
        """Do as `delete_many` does, without blocking the event loop."""
        return await arun(changes.delete_all(list(changes.deletes(table_of(cls), models))))

    def expire(self, num_seconds: Seconds, pipeline: Any = None) -> None:
        """Have the row vanish after this long. A row that has children cannot.

        If the model has outlived its time to live and another row may have taken its key, it raises ConflictError.
        """
        _now_or_queued(changes.expire(self, num_seconds), pipeline)

    async def aexpire(self, num_seconds: Seconds) -> None:
        """Do as `expire` does, without blocking the event loop."""
        await arun(changes.write_intents(changes.expire(self, num_seconds)))

    def persist(self) -> None:
        """Clear the row's time to live. It raises ConflictError where `expire` would."""
        run(changes.write_intents(changes.expire(self, None)))

    async def apersist(self) -> None:
        """Do as `persist` does, without blocking the event loop."""
        await arun(changes.write_intents(changes.expire(self, None)))


class JsonModel(RedisModel, StockJsonModel):
    """A model whose rows are JSON documents. It is a subclass of redis-om's."""


class EmbeddedJsonModel(Base, StockJsonModel):
    """A model that is stored inside another's rows."""

    class Meta:
        embedded = True

    def __getitem__(self, name: str) -> Any:
        """Return a field, as redis-om's programs take it from the dict that `values()` gave them."""
        if name not in type(self).model_fields and name not in (self.model_extra or ()):
            raise KeyError(name)
        return getattr(self, name)
