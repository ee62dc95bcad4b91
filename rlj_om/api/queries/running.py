"""The methods that run a query: those that read its results, and those that update or delete its rows."""

from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Any, NoReturn, Self, overload

from typing_extensions import TypeVar

from rlj_om.api.expressions.sorting import checked_count
from rlj_om.api.queries import by_query, facets, reads
from rlj_om.api.queries.arrow import to_arrow
from rlj_om.api.queries.pagination import Page, paginate
from rlj_om.api.queries.query_state import QueryState
from rlj_om.api.queries.watching import watcher_of
from rlj_om.changes.waiting import async_items_of, items_of
from rlj_om.errors import NotFoundError, QueryError
from rlj_om.wire.drivers import aiterate, arun, iterate, run
from rlj_om.wire.effects import Op

R = TypeVar("R")


def _checked_use_transaction(use_transaction: object) -> bool:
    """Return the flag as a bool. Refuse a condition or a dict in its place, which would be dropped in silence."""
    if not isinstance(use_transaction, int):
        raise QueryError(
            f"use_transaction is True or False, not a {type(use_transaction).__name__}. "
            "Give conditions to find(), and fields as keywords."
        )
    return bool(use_transaction)


class RunnableQuery(QueryState[R]):
    """A query that can be run, and whose results are of type R. `Rows` adds the methods that build one."""

    def _count(self) -> Op[int]:
        return reads.count(*self._bound_query(wants_only_count=True))

    def _slice(self, start: int, count: int | None) -> Self:
        """Return a query for `count` of this query's results, or for all of them, from position `start` on."""
        start = checked_count(start, "offset")
        limit = None if count is None else checked_count(count, "limit")
        if self._limit is not None:
            remaining = max(0, self._limit - start)
            limit = remaining if limit is None else min(limit, remaining)
        return self._copy_as(type(self), {"_offset": self._offset + start, "_limit": limit}, has_limit_or_offset=True)

    def _first(self) -> Op[R]:
        rows = yield from self._slice(0, 1)._all()
        if not rows:
            raise NotFoundError(f"No {self._spec.root.name} matches the query. Use all() where there may be none.")
        return rows[0]

    def _exists(self) -> Op[bool]:
        return bool((yield from self._slice(0, 1)._count()))

    def _one_or_none(self) -> Op[R | None]:
        rows = yield from self._slice(0, 2)._all()
        if len(rows) > 1:
            raise QueryError(f"More than one {self._spec.root.name} matches the query. Use first() or all().")
        return rows[0] if rows else None

    def _one(self) -> Op[R]:
        row = yield from self._one_or_none()
        if row is None:
            raise NotFoundError(
                f"No {self._spec.root.name} matches the query. Use one_or_none() where there may be none."
            )
        return row

    def _item(self, index: int) -> Op[R]:
        if index < 0:
            index += yield from self._count()
        if index >= 0:
            rows = yield from self._slice(index, 1)._all()
            if rows:
                return rows[0]
        raise IndexError("The query has too few rows for that index.")

    def all(self, batch_size: int | None = None) -> list[R]:
        """Return every result, from one instant. redis-om's `batch_size` is accepted, and has no effect."""
        return run(self._all())

    async def aall(self, batch_size: int | None = None) -> list[R]:
        """Do as `all` does, without blocking the event loop."""
        return await arun(self._all())

    def execute(self) -> list[R]:
        """Return every result. This is redis-om's other name for `all()`."""
        return self.all()

    async def aexecute(self) -> list[R]:
        """Do as `execute` does, without blocking the event loop."""
        return await self.aall()

    def stream(self) -> Generator[R, None, None]:
        """Yield the results as they come, from one instant. An unsorted query takes constant memory."""
        return iterate(reads.stream(*self._bound_query()))

    def astream(self) -> AsyncGenerator[R, None]:
        """Do as `stream` does, without blocking the event loop."""
        return aiterate(reads.stream(*self._bound_query()))

    def watch(self) -> Generator[list[R], None, None]:
        """Yield the results as a list, and again whenever a commit or an expiry has changed them. It never ends.

        Each list is from one instant. A slow reader gets the latest, and none of those in between.
        """
        return items_of(watcher_of(self._bound_query))

    def awatch(self) -> AsyncGenerator[list[R], None]:
        """Do as `watch` does, without blocking the event loop."""
        return async_items_of(watcher_of(self._bound_query))

    def to_arrow(self) -> Any:
        """Return every result as a `pyarrow.Table`, in which a model is a column for each field. It needs pyarrow."""
        return run(to_arrow(self))

    async def ato_arrow(self) -> Any:
        """Do as `to_arrow` does, without blocking the event loop."""
        return await arun(to_arrow(self))

    def first(self) -> R:
        """Return the first result. Raise NotFoundError if there is none."""
        return run(self._first())

    async def afirst(self) -> R:
        """Do as `first` does, without blocking the event loop."""
        return await arun(self._first())

    def one(self) -> R:
        """Return the only result. Raise NotFoundError if there is none, and QueryError if there are more."""
        return run(self._one())

    async def aone(self) -> R:
        """Do as `one` does, without blocking the event loop."""
        return await arun(self._one())

    def one_or_none(self) -> R | None:
        """Return the only result, or None if there is none. Raise QueryError if there are more."""
        return run(self._one_or_none())

    async def aone_or_none(self) -> R | None:
        """Do as `one_or_none` does, without blocking the event loop."""
        return await arun(self._one_or_none())

    def exists(self) -> bool:
        """Say whether there is any result."""
        return run(self._exists())

    async def aexists(self) -> bool:
        """Do as `exists` does, without blocking the event loop."""
        return await arun(self._exists())

    def count(self) -> int:
        """Return how many results `all()` would give."""
        return run(self._count())

    async def acount(self) -> int:
        """Do as `count` does, without blocking the event loop."""
        return await arun(self._count())

    def facets(self, *fields: Any) -> dict[str, dict[Any, int]]:
        """Count the matching rows by each field's values, the commonest first, as in `{"state": {"open": 12}}`.

        A list field counts a row under each of its items. The query's limit and offset play no part.
        """
        return run(facets.count_values(self, fields))

    async def afacets(self, *fields: Any) -> dict[str, dict[Any, int]]:
        """Do as `facets` does, without blocking the event loop."""
        return await arun(facets.count_values(self, fields))

    def page(self, offset: int = 0, limit: int = 10) -> list[R]:
        """Return `limit` results, from position `offset` on."""
        return self._slice(offset, limit).all()

    async def apage(self, offset: int = 0, limit: int = 10) -> list[R]:
        """Do as `page` does, without blocking the event loop."""
        return await self._slice(offset, limit).aall()

    def paginate(self, size: int, cursor: str | None = None) -> Page[R]:
        """Return a page of at most `size` results, with the cursors of the pages before and after it.

        With no cursor it is the first page. A cursor that is damaged, or is another query's, raises QueryError.
        """
        return run(paginate(self, size, cursor))

    async def apaginate(self, size: int, cursor: str | None = None) -> Page[R]:
        """Do as `paginate` does, without blocking the event loop."""
        return await arun(paginate(self, size, cursor))

    def get_item(self, item: int) -> R:
        """Return the result at this position, as `query[item]` does. A negative one counts from the end."""
        return run(self._item(item))

    async def aget_item(self, item: int) -> R:
        """Do as `get_item` does, without blocking the event loop."""
        return await arun(self._item(item))

    def explain(self, analyze: bool = False) -> str:
        """Describe the plan, with each index and each scan, in words. `analyze` runs it, and adds rows and times."""
        return run(reads.explain_plan(*self._bound_query(), analyze))

    async def aexplain(self, analyze: bool = False) -> str:
        """Do as `explain` does, without blocking the event loop."""
        return await arun(reads.explain_plan(*self._bound_query(), analyze))

    @overload
    def __getitem__(self, item: int) -> R: ...
    @overload
    def __getitem__(self, item: slice) -> list[R]: ...
    def __getitem__(self, item: int | slice) -> R | list[R]:
        if not isinstance(item, slice):
            return self.get_item(item)
        start, stop = item.start or 0, item.stop
        if start < 0 or (stop or 0) < 0 or item.step:
            return self._slice(0, None).all()[item]
        return self._slice(start, None if stop is None else max(0, stop - start)).all()

    def __bool__(self) -> NoReturn:
        raise QueryError("A query has no truth value, since it has not been run. Use .exists(), or `is not None`.")

    def __iter__(self) -> Iterator[R]:
        """Read every result, and then iterate over them. To take them as they come, use `stream()`."""
        return iter(self.all())

    def __aiter__(self) -> AsyncGenerator[R, None]:
        """Yield the results as they come. To read them all first, use `aall()`."""
        return self.astream()

    def update(self, use_transaction: bool = True, **fields: Any) -> int:
        """Set fields of the root model's matching rows, atomically, and return their number.

        With `use_transaction=False` it works in batches, each atomic, and has no limit on rows.
        """
        return run(by_query.update(self, fields, _checked_use_transaction(use_transaction)))

    async def aupdate(self, use_transaction: bool = True, **fields: Any) -> int:
        """Do as `update` does, without blocking the event loop."""
        return await arun(by_query.update(self, fields, _checked_use_transaction(use_transaction)))

    def delete(self, use_transaction: bool = True) -> int:
        """Delete the root model's matching rows, as `update` changes them."""
        return run(by_query.delete(self, _checked_use_transaction(use_transaction)))

    async def adelete(self, use_transaction: bool = True) -> int:
        """Do as `delete` does, without blocking the event loop."""
        return await arun(by_query.delete(self, _checked_use_transaction(use_transaction)))
