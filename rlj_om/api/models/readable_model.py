"""The methods of a model that read its table. model.py adds those that write it."""

from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from struct import calcsize
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import pydantic
from redis_om import KNNExpression

from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions import operands
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.expressions.terms import Condition, Expr, node_of, term_of
from rlj_om.api.queries.query import Query, Rows
from rlj_om.api.writes import one_row
from rlj_om.backends import keys
from rlj_om.backends.commands import chunks
from rlj_om.cache import reading
from rlj_om.errors import ImpossibleKeyError, NotFoundError, QueryError
from rlj_om.expr.nodes import In, NearestClause, Predicate, Spec, Value
from rlj_om.read import one_trip
from rlj_om.schema.records.vectors import typecode
from rlj_om.schema.tables.table import Column
from rlj_om.transactions.block import current
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

if TYPE_CHECKING:
    from rlj_om.compat.pydantic_classes import ModelMetaclass

    # redis-om ships no types, so to a checker our models derive from pydantic's.
    # Our Field is not among the specifiers, or a checker would demand a value for an automatic key or timestamp.
    @dataclass_transform(kw_only_default=True, field_specifiers=(pydantic.Field,))
    class _Meta(ModelMetaclass): ...

    class Base(pydantic.BaseModel, metaclass=_Meta):
        pk: Any = None
        Meta: ClassVar[Any]

        def __init_subclass__(cls, *, index: bool = False, **config: Any) -> None: ...
        @classmethod
        def db(cls) -> Any: ...
        @classmethod
        def make_key(cls, part: str) -> str: ...
        @classmethod
        def make_primary_key(cls, pk: Any) -> str: ...

else:
    from rlj_om.api.models.declaration import Base

__all__ = ["Base", "ReadableModel"]


def _nearest(knn: KNNExpression, among: tuple[Predicate, ...]) -> NearestClause:
    """Check redis-om's description of a vector search, and return its clause. `among` limits the rows searched."""
    column = term_of(knn.vector_field)
    options = column.options.vector_options if isinstance(column, Column) else None
    if not isinstance(column, Column) or options is None:
        raise QueryError(f"knn= needs a field declared with vector_options, and {knn.vector_field} is not.")
    size = options.dimension * calcsize(typecode(options))
    if not isinstance(knn.reference_vector, bytes) or len(knn.reference_vector) != size:
        raise QueryError(f"The reference vector for {column} must be {size} bytes: {options.dimension} packed floats.")
    if type(knn.k) is not int or knn.k < 1:
        raise QueryError(f"k must be a whole number, 1 or more, not {knn.k!r}.")
    score = None if knn.score_field is None else term_of(knn.score_field)
    return NearestClause(
        column,
        Value(knn.reference_vector),
        knn.k,
        score.names[0] if isinstance(score, Column) else None,
        among,
    )


class ReadableModel(Base):
    """A model whose rows can be found and read."""

    @classmethod
    def find(cls, *conditions: Condition | bool, knn: KNNExpression | None = None) -> Query[Self]:
        """Return a query for the rows that meet every condition. Nothing is sent until it is run."""
        source, nodes = table_of(cls).source, tuple(map(node_of, conditions))
        return Query(Spec(source, nearest=_nearest(knn, nodes)) if knn else Spec(source, (), nodes))

    @classmethod
    def _get(cls, pk: Any) -> Op[Self]:
        """Read a row through the open transaction, from the table's cache, or else straight from the server."""
        table = table_of(cls)
        try:
            key = operands.key_value(table, pk)
        except QueryError as error:
            raise ImpossibleKeyError(*error.args, model=cls, key=pk) from None
        catalog = catalog_of(table)
        rows: Sequence[Self | None] | None
        if block := current():
            read = block.get(catalog, table, key)
            rows = yield from reading.from_server([table], read) if table.cache else read
        elif table.cache:
            rows = yield from reading.get(catalog, table, key)
        else:
            rows = yield from catalog.with_retries(lambda: one_trip.get(catalog, table, key))
        if rows is None:  # the direct read cannot serve this table, so it takes a query
            rows = yield from cls._get_many([pk])
        for row in rows:
            if row is not None:
                return row
        message = f"There is no {table.name} with {table.key} {pk!r}. Use get_many() where it may be absent."
        raise NotFoundError(message, model=cls, key=key)

    @classmethod
    def _get_many(cls, pks: Iterable[Any]) -> Op[list[Self | None]]:
        """Read the rows in one query, and list them in the order of the keys, with None for each that is absent."""
        table = table_of(cls)
        if isinstance(pks, str | bytes) or not isinstance(pks, Iterable):
            raise QueryError(f"{table.name}.get_many() takes a list of keys. For one key, use get().")
        column, wanted = table.source.key, []
        for some in chunks(list(pks)):
            wanted += [operands.key_value(table, pk) for pk in some]
            yield YIELD_TO_LOOP
        rows = yield from cls.find(Condition(In(column, Value(frozenset(wanted)))))._all()
        found: dict[Any, Self] = {}
        for some in chunks(rows):
            found |= {column.kind.plain(table.key.of(row)): row for row in some}
            yield YIELD_TO_LOOP
        return [found.get(key) for key in wanted]

    @classmethod
    def _pks(cls) -> Rows[Any]:
        """Return a query whose results are the primary keys, as text."""
        key = table_of(cls).source.key
        text, plain = key.kind.text, key.kind.plain
        return cls.find().select(Expr(key))._copy_as(Rows, {"_shape": lambda rows: [text(plain(pk)) for (pk,) in rows]})

    @classmethod
    def get(cls, pk: Any) -> Self:
        """Return the row with this primary key. Raise NotFoundError if there is none."""
        return run(cls._get(pk))

    @classmethod
    async def aget(cls, pk: Any) -> Self:
        """Do as `get` does, without blocking the event loop."""
        return await arun(cls._get(pk))

    @classmethod
    def get_many(cls, pks: Iterable[Any]) -> list[Self | None]:
        """Return the row for each key, in the order given, with None where there is none."""
        return run(cls._get_many(pks))

    @classmethod
    async def aget_many(cls, pks: Iterable[Any]) -> list[Self | None]:
        """Do as `get_many` does, without blocking the event loop."""
        return await arun(cls._get_many(pks))

    @classmethod
    def all_pks(cls) -> Generator[str, None, None]:
        """Yield every primary key, as text."""
        return cls._pks().stream()

    @classmethod
    def aall_pks(cls) -> AsyncGenerator[str, None]:
        """Do as `all_pks` does, without blocking the event loop."""
        return cls._pks().astream()

    def refresh(self) -> None:
        """Read the row again, which drops unsaved changes and loaded relations."""
        run(one_row.refresh(self))

    async def arefresh(self) -> None:
        """Do as `refresh` does, without blocking the event loop."""
        await arun(one_row.refresh(self))

    def ttl(self) -> float | None:
        """Return the seconds that the row has left to live, or None if it will not expire."""
        return run(one_row.ttl(self))

    async def attl(self) -> float | None:
        """Do as `ttl` does, without blocking the event loop."""
        return await arun(one_row.ttl(self))

    def key(self) -> str:
        """Return the row's Redis key on the search backend."""
        table = table_of(type(self))
        kind = table.source.key.kind
        return self.make_primary_key(keys.row_key(kind, table.key_names, kind.plain(self.pk)))
