"""Filling SQLite's tables from one instant, the most selective first, so that its keys can narrow the others."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.pushdown.filters import KeyLink, Pushdown
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.sqlite.database import Database
from rlj_om.statements.sqlite.render import Renderer, SqliteNames, key_column, key_of, quoted
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, SourceColumn
from rlj_om.statements.types import each
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op

MAX_LINK_KEYS = 200_000  # that are held for one link; a table with more narrows no other
_WORTH = 0.5  # the largest share of a table that is better looked up than scanned
_PATIENCE = 10  # how much more another read may cost, and go before one that might yet be narrowed


class _Narrowing(NamedTuple):
    target: SourceColumn
    keys: set[Any]
    share: float
    indexed: bool


def table_names(pushdown: Pushdown) -> dict[FromSource, str]:
    names = SqliteNames()
    return {
        source: names.of(source.table, source.name) if source.table else names.of(source, "results")
        for source in pushdown.reads
    }


class TableLoader:
    def __init__(self, pushdown: Pushdown, database: Database) -> None:
        self.reads = pushdown.reads
        self.links = pushdown.links
        self.joined = pushdown.joined
        self.database = database
        self.names = table_names(pushdown)
        self.sizes: dict[Any, int] = {}
        self._waiting = list(self.reads.values())
        self._keys: dict[SourceColumn, set[Any]] = {}
        # For each table, the narrowings of the reads that had no other filter. It has all the rows that they allow.
        self._covered: dict[str, list[set[Any]]] = defaultdict(list)
        for name, read in {self.names[source]: read for source, read in self.reads.items()}.items():
            database.create(name, list(self._definitions(read)))

    def _definitions(self, read: RedisRead) -> Iterator[str]:
        table = read.source.table
        for column in read.fields:
            yield f"{quoted(column.stored)} {column.type.declared}{' PRIMARY KEY' if column.is_rowid else ''}"
        own = [c for c in self.joined if c.type.key and self.names[c.source] == self.names[read.source]]
        yield from {f"{key_column(c)} TEXT AS ({key_of(c)}) STORED" for c in own}
        if table and not table.rowid and sum(source.table is table for source in self.reads) > 1:
            yield f"UNIQUE ({', '.join(quoted(column.stored) + ' COLLATE BINARY' for column in table.key)})"

    def load(self, instant: queries.Instant) -> Op[None]:
        while self._waiting:
            read = min(self._waiting, key=self._cost)
            self._waiting.remove(read)
            yield from self._load(read, instant)

    def index(self) -> None:
        """SQLite does not always make an index by itself, and would then scan a table for each row of another."""
        wanted = {
            (self.names[column.source], key_column(column) if column.type.key else quoted(column.stored))
            for column in self.joined
            if not column.is_rowid
        }
        for number, (table, key) in enumerate(sorted(wanted)):
            self.database.execute(f'CREATE INDEX "rlj index {number}" ON {table} ({key})')
        if self.joined:
            self.database.execute("ANALYZE")

    def _narrowings(self, read: RedisRead) -> list[_Narrowing]:
        found = []
        for link in self.links:
            if link.target.source is read.source and (keys := self._keys.get(link.supplier)) is not None:
                share = len(keys) / max(self._distinct(link), 1)
                if share < _WORTH or not keys:
                    found.append(_Narrowing(link.target, keys, share, read.narrowable[link.target].indexed))
        return found

    def _distinct(self, link: KeyLink) -> float:
        """A guess at how many values the target's column has."""
        own, other = self.reads[link.target.source].narrowable[link.target], link.supplier.own
        size = self.sizes[own.table.model]
        if own.unique:
            return size
        if other and other.unique:
            return self.sizes[other.table.model]
        return self.sizes.get(own.parent, size / 4)

    def _rows(self, read: RedisRead) -> float:
        """A guess at how many it would fetch now."""
        share = min([read.share, *(item.share for item in self._narrowings(read) if item.indexed)])
        return self.sizes.get(read.models[0], 0) * share

    def _is_selective(self, read: RedisRead) -> bool:
        return bool(read.filtered or read.residue or self._narrowings(read))

    def _cost(self, read: RedisRead) -> float:
        """A read waits for one that may narrow it. So does one that could narrow no other yet."""
        for link in self.links:
            supplier = self.reads[link.supplier.source]
            if link.target.source is read.source and supplier in self._waiting:
                parent = link.supplier.own and link.supplier.own.unique and self._is_selective(supplier)
                if parent or self._rows(supplier) < _WORTH * self._distinct(link) or not self._is_selective(read):
                    return self._rows(read) * _PATIENCE
        return self._rows(read)

    def _load(self, read: RedisRead, instant: queries.Instant) -> Op[None]:
        name, narrowings, columns = self.names[read.source], self._narrowings(read), list(read.fields)
        waiting = {other.source for other in self._waiting}
        keys: dict[SourceColumn, set[Any]] = {
            link.supplier: set()
            for link in self.links
            if link.supplier.source is read.source and link.target.source in waiting
        }
        narrow = bool(read.filtered or narrowings)
        allowed = {(read.narrowable[item.target], id(item.keys)) for item in narrowings}
        present = any(earlier <= allowed for earlier in self._covered[name])
        needed = not present and not (narrow and self._will_be_whole(name))
        if not needed and not (keys and (narrow or read.residue)):
            return

        def take(rows: list[Any]) -> Op[None]:
            values = list(zip(*rows, strict=True))
            for column, found in list(keys.items()) if rows else ():
                found.update(values[columns.index(column)])
                if len(found) > MAX_LINK_KEYS:
                    del keys[column]
            if rows and needed:
                self.database.insert(name, values, [column.type for column in columns])
            yield YIELD_TO_LOOP

        if all(item.keys for item in narrowings):
            query = read.query.select(*read.fields.values())
            for item in narrowings:
                with suppress(QueryError):  # a key is not among the values that a Literal field allows
                    yield (test := Compute(partial(Expr.in_, read.fields[item.target], item.keys)))
                    query = query.where(test.result)
            yield from queries.feed(query, take, instant)
        for column, found in keys.items():
            if read.residue and (needed or present):
                yield (kept := Compute(partial(self._values, read, column)))
                found = found if kept.result is None else found & kept.result
            self._keys[column] = found - {None}
        if needed and not read.filtered:
            self._covered[name].append(allowed)

    def _values(self, read: RedisRead, column: SourceColumn) -> set[Any] | None:
        """Those of the rows that also pass the conditions which only SQLite can test."""
        renderer = Renderer(self.names)
        text = renderer.distinct(column, read.source, nodes.Conjunction(read.residue), MAX_LINK_KEYS + 1)
        try:
            rows = self.database.all(*renderer.finished(text))
        except QueryError:  # the statement may never test the row that failed
            return None
        return set(each(column.type.restore, [value for (value,) in rows])) if len(rows) <= MAX_LINK_KEYS else None

    def _will_be_whole(self, name: str) -> bool:
        targets = {link.target.source for link in self.links}
        return any(
            self.names[read.source] == name and not read.filtered and read.source not in targets
            for read in self._waiting
        )


def _sizes(pushdown: Pushdown) -> Op[dict[Any, int]]:
    """How many rows the tables have, where there is an order to choose."""
    found = {}
    for read in pushdown.reads.values() if pushdown.links else ():
        for model in read.models:
            if model not in found:
                found[model] = yield from queries.size(model)
    return found


def load(pushdown: Pushdown, instant: queries.Instant, new_database: Callable[[], Database]) -> Op[TableLoader]:
    counts = yield from _sizes(pushdown)
    loaders = []

    def attempt(instant: queries.Instant) -> Op[None]:
        loaders.append(TableLoader(pushdown, new_database()))
        loaders[-1].sizes = counts
        return loaders[-1].load(instant)

    yield from queries.at_one_instant(pushdown.models, instant, attempt)
    return loaders[-1]
