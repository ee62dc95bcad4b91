"""Fills SQLite's tables from one snapshot. The most selective is read first, so that its keys can narrow the others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.pushdown.filters import KeyLink, Pushdown
from rlj_om.statements.pushdown.recursion import FirstValues
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.sqlite.database import Database
from rlj_om.statements.sqlite.names import SqliteNames, key_column, key_of, quoted
from rlj_om.statements.sqlite.render import Renderer
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, SourceColumn
from rlj_om.statements.types import convert_column
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op

MAX_LINK_KEYS = 200_000  # that are held for one link; a table with more narrows no other
_MAX_LOOKUP_SELECTIVITY = 0.5  # the largest share of a table that is better looked up than scanned
_WAITING_PENALTY = 10  # how much more another read may cost, and go before one that might yet be narrowed


class _KeyFilter(NamedTuple):
    """The values that a column must have, as learnt from a table that is already read."""

    target: SourceColumn
    keys: Collection[Any]
    selectivity: float
    indexed: bool


def table_names(pushdown: Pushdown) -> dict[FromSource, str]:
    """Return the quoted name of the SQLite table for each read. The appearances of one table share a name."""
    names = SqliteNames()
    return {
        source: names.of(source.table, source.name) if source.table else names.of(source, "results")
        for source in pushdown.reads
    }


class TableLoader:
    """Creates the SQLite tables for a statement's reads, and fills them in the order that seems cheapest."""

    def __init__(self, pushdown: Pushdown, database: Database) -> None:
        self.reads = pushdown.reads
        self.links = pushdown.links
        self.joined = pushdown.joined
        self.database = database
        self.names = table_names(pushdown)
        self.sizes: dict[Any, float] = {}
        self.rows_fetched: Counter[FromSource] = Counter()
        self._waiting = list(self.reads.values())
        self._keys: dict[SourceColumn, set[Any]] = {}
        # For each table, the key filters of the reads that had no other filter. It has all the rows that they allow.
        self._loaded_under_filters: dict[str, list[set[Any]]] = defaultdict(list)
        for name, read in {self.names[source]: read for source, read in self.reads.items()}.items():
            if name not in database.tables:  # an earlier run of the plan may have left it
                database.create(name, list(self._column_definitions(read)))

    def _column_definitions(self, read: RedisRead) -> Iterator[str]:
        """Yield the columns and constraints for the CREATE TABLE of a read."""
        table, name = read.source.table, self.names[read.source]
        for column in read.fields:
            yield f"{quoted(column.sqlite_name)} {column.type.declared}{' PRIMARY KEY' if column.is_rowid else ''}"
        columns_with_keys = [column for column in self.joined if column.type.key and self.names[column.source] == name]
        yield from {f"{key_column(column)} TEXT AS ({key_of(column)}) STORED" for column in columns_with_keys}
        may_bring_a_row_twice = read.recursion or sum(source.table is table for source in self.reads) > 1
        if table and not table.rowid and may_bring_a_row_twice:
            yield f"UNIQUE ({', '.join(quoted(column.sqlite_name) + ' COLLATE BINARY' for column in table.key)})"

    def load(self, snapshot: queries.OptionalSnapshot) -> Op[None]:
        """Run every read, each time choosing the cheapest of those that are left."""
        if self.links:  # with none, the order of the reads does not matter
            self.sizes = yield from queries.sizes((model for read in self._waiting for model in read.models), snapshot)
        while self._waiting:
            waiting = {read.source for read in self._waiting}
            ready = [read for read in self._waiting if not any(c.source in waiting for c in _first_columns(read))]
            read = min(ready or self._waiting, key=self._cost)
            self._waiting.remove(read)
            yield from self._load(read, snapshot)

    def index(self) -> None:
        """Index the joined columns. SQLite does not always, and would then scan a table for each row of another."""
        wanted = {
            (self.names[column.source], key_column(column) if column.type.key else quoted(column.sqlite_name))
            for column in self.joined
            if not column.is_rowid
        }
        if self.joined:
            self.database.index(wanted)

    def _key_filters(self, read: RedisRead) -> list[_KeyFilter]:
        """Return the filters that the keys of finished reads put on a read, where they are few enough to help."""
        filters = []
        for link in self.links:
            keys = self._keys.get(link.supplier)
            if link.target.source is read.source and keys is not None:
                selectivity = len(keys) / max(self._estimated_distinct_values(link), 1)
                if selectivity < _MAX_LOOKUP_SELECTIVITY or not keys:
                    filters.append(_KeyFilter(link.target, keys, selectivity, read.narrowable[link.target].indexed))
        return filters

    def _estimated_distinct_values(self, link: KeyLink) -> float:
        """Guess how many distinct values the target column of a link has."""
        target, supplier = self.reads[link.target.source].narrowable[link.target], link.supplier.table_column
        size = self.sizes[target.table.model]
        if target.unique:
            return size
        if supplier and supplier.unique:
            return self.sizes[supplier.table.model]
        return self.sizes.get(target.parent, size / 4)

    def _estimated_rows(self, read: RedisRead) -> float:
        """Guess how many rows a read would fetch if it ran now."""
        if read.recursion:
            return 0
        selectivity = min([read.selectivity, *(item.selectivity for item in self._key_filters(read) if item.indexed)])
        return self.sizes.get(read.models[0], 0) * selectivity

    def _is_selective(self, read: RedisRead) -> bool:
        """Say whether any condition or link restricts a read."""
        return bool(read.filtered or read.sqlite_conditions or self._key_filters(read))

    def _cost(self, read: RedisRead) -> float:
        """Return the cost by which reads are ordered: their rows, with a penalty for one that had better wait."""
        for link in self.links:
            if link.target.source is read.source and self._should_wait_for_supplier(read, link):
                return self._estimated_rows(read) * _WAITING_PENALTY
        return self._estimated_rows(read)

    def _should_wait_for_supplier(self, read: RedisRead, link: KeyLink) -> bool:
        """Say whether a link's unread supplier may narrow a read, or that read could narrow no other yet."""
        supplier = self.reads[link.supplier.source]
        if supplier not in self._waiting:
            return False
        is_filtered_parent = (
            link.supplier.table_column and link.supplier.table_column.unique and self._is_selective(supplier)
        )
        has_few_keys = self._estimated_rows(supplier) < _MAX_LOOKUP_SELECTIVITY * self._estimated_distinct_values(link)
        return bool(is_filtered_parent or has_few_keys or not self._is_selective(read))

    def _load(self, read: RedisRead, snapshot: queries.OptionalSnapshot) -> Op[None]:
        """Copy one read's rows into SQLite, and keep the keys with which it can narrow the reads that are left.

        If another read of the same table brings these rows too, they are fetched only when their keys are of use.
        """
        name, key_filters, columns = self.names[read.source], self._key_filters(read), list(read.fields)
        keys: dict[SourceColumn, set[Any]] = {column: set() for column in self._wanted_keys(read)}
        is_restricted = bool(read.filtered or key_filters)
        filter_identities = {(read.narrowable[item.target], id(item.keys)) for item in key_filters}
        already_loaded = any(earlier <= filter_identities for earlier in self._loaded_under_filters[name])
        must_insert = not already_loaded and not (is_restricted and self._will_be_read_whole(name))
        has_useful_keys = keys and (is_restricted or read.sqlite_conditions)
        if not (must_insert or has_useful_keys):
            return

        def take_page(rows: list[Any]) -> Op[None]:
            """Collect the keys in a page of rows, and insert the rows if they are needed."""
            self.rows_fetched[read.source] += len(rows)
            if rows:
                values = list(zip(*rows, strict=True))
                for column, collected in list(keys.items()):
                    collected.update(values[columns.index(column)])
                    if len(collected) > MAX_LINK_KEYS:
                        del keys[column]
                if must_insert:
                    self.database.insert(name, values, [column.type for column in columns])
            yield YIELD_TO_LOOP

        start = self._known_values(read.recursion.first_values[read.recursion.leads_to]) if read.recursion else None
        if start is None:
            yield from _fetch(read, key_filters, take_page, snapshot)
        else:
            yield from _fetch_recursively(read, start, key_filters, take_page, snapshot)
        for column, collected in keys.items():
            if read.sqlite_conditions and (must_insert or already_loaded):
                passing = Compute(partial(self._passing_values, read, column))
                yield passing
                if passing.result is not None:
                    collected = collected & passing.result
            # A column that a recursive step carries also stands for the recursive table's, so it needs the first rows.
            first_values = read.recursion.first_values.get(column) if read.recursion else None
            more = self._known_values(first_values) if first_values else set()
            if more is not None:
                self._keys[column] = (collected | more) - {None}
        if must_insert and not read.filtered:
            self._loaded_under_filters[name].append(filter_identities)

    def _wanted_keys(self, read: RedisRead) -> list[SourceColumn]:
        """Return the columns of a read whose values can narrow a read that is still to come."""
        waiting = {other.source for other in self._waiting}
        suppliers = [link.supplier for link in self.links if link.target.source in waiting]
        suppliers += [column for other in self._waiting for column in _first_columns(other)]
        return [column for column in suppliers if column.source is read.source]

    def _known_values(self, values: FirstValues) -> set[Any] | None:
        """Return the values that a recursive table's first rows may have, or None if too many were read to keep."""
        if not all(column in self._keys for column in values.columns):
            return None
        return set(map(evaluate, values.constants)).union(*(self._keys[column] for column in values.columns))

    def _passing_values(self, read: RedisRead, column: SourceColumn) -> set[Any] | None:
        """Return a column's values in the loaded rows that pass the conditions which only SQLite can test.

        Return None if there are too many, or a condition fails with an error.
        """
        renderer = Renderer(self.names)
        text = renderer.distinct(column, read.source, nodes.Conjunction(read.sqlite_conditions), MAX_LINK_KEYS + 1)
        try:
            rows = self.database.all(*renderer.with_parameters(text))
        except QueryError:  # the statement may never test the row that failed
            return None
        return (
            set(convert_column(column.type.restore, [value for (value,) in rows]))
            if len(rows) <= MAX_LINK_KEYS
            else None
        )

    def _will_be_read_whole(self, name: str) -> bool:
        """Say whether a read that is still to come will fetch every row of this table."""
        targets = {link.target.source for link in self.links}
        return any(
            self.names[read.source] == name and not read.filtered and read.source not in targets
            for read in self._waiting
        )


def _first_columns(read: RedisRead) -> list[SourceColumn]:
    """Return the columns that give the first rows of the recursive table whose step a read is for, if it is."""
    first_values = read.recursion.first_values.values() if read.recursion else ()
    return [column for values in first_values for column in values.columns]


def _fetch_recursively(
    read: RedisRead,
    start: set[Any],
    key_filters: list[_KeyFilter],
    sink: queries.Sink,
    snapshot: queries.OptionalSnapshot,
) -> Op[None]:
    """Hand `sink` the rows that a recursive step can reach from these values, a level at a time."""
    assert read.recursion
    found_by, columns = read.recursion.found_by, list(read.fields)
    link_of = itemgetter(columns.index(found_by), columns.index(read.recursion.leads_to))

    def links_from(frontier: queries.Frontier | None) -> Op[list[queries.Link]]:
        links: list[queries.Link] = []

        def take_page(rows: list[Any]) -> Op[None]:
            links.extend(map(link_of, rows))
            return sink(rows)

        if frontier is None:  # SQLite will have every row, so there is nothing left to follow
            yield from _fetch(read, key_filters, sink, snapshot)
        elif queries.can_grow(frontier):
            yield from _fetch(read, key_filters, take_page, snapshot, frontier)
        else:
            yield from _fetch(read, [*key_filters, _KeyFilter(found_by, frontier.values, 0, True)], take_page, snapshot)
        return links

    def count_rows() -> Op[float]:
        return sum((yield from queries.sizes(read.models, snapshot)).values())

    origin, destination = (queries.stored_column(read.fields[end]) for end in (found_by, read.recursion.leads_to))
    yield from queries.reach(start, origin, destination, links_from, count_rows, most_levels=read.recursion.most_levels)


def _fetch(
    read: RedisRead,
    key_filters: list[_KeyFilter],
    sink: queries.Sink,
    snapshot: queries.OptionalSnapshot,
    frontier: queries.Frontier | None = None,
) -> Op[None]:
    """Hand `sink` the rows of a read that pass the key filters. A filter with no keys passes no row."""
    if not all(item.keys for item in key_filters):
        return
    query = read.query
    for item in key_filters:
        with suppress(QueryError):  # a key is not among the values that a Literal field allows
            condition = Compute(partial(Expr.in_, read.fields[item.target], item.keys))
            yield condition
            query = query.where(condition.result)
    if read.first_rows and read.source.table:
        count, order, group = read.first_rows
        if group:
            fields, other_name = [read.fields[column] for column in group], read.source.table.appearance(1)
            query = query.where(
                (yield from queries.first_of_each_group(query, fields, order, count, other_name, snapshot))
            )
        else:
            query = query.sort_by(*order).limit(count)
    yield from queries.feed(query.select(*read.fields.values()), sink, snapshot, frontier)


def load(
    pushdown: Pushdown, snapshot: queries.OptionalSnapshot, new_database: Callable[[], Database]
) -> Op[TableLoader]:
    """Fill a new database from one snapshot, and return its loader. If the snapshot is lost, start on another."""
    loaders = []

    def attempt(snapshot: queries.OptionalSnapshot) -> Op[None]:
        loaders.append(TableLoader(pushdown, new_database()))
        return loaders[-1].load(snapshot)

    yield from queries.at_one_instant(pushdown.models, snapshot, attempt)
    return loaders[-1]
