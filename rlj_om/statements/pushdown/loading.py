"""Fills SQLite's tables from one snapshot. The most selective is read first, so that its keys can narrow the others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import ge, gt, itemgetter, le, lt
from typing import Any, NamedTuple

from rlj_om.api.expressions.terms import Expr
from rlj_om.errors import QueryError
from rlj_om.statements import queries
from rlj_om.statements.pushdown import paging
from rlj_om.statements.pushdown.computed import ComputedFilter
from rlj_om.statements.pushdown.filters import OPEN_RANGE, KeyLink, Pushdown
from rlj_om.statements.pushdown.recursion import FirstValues
from rlj_om.statements.pushdown.split import FirstRows, RedisRead
from rlj_om.statements.sqlite.constants import evaluate
from rlj_om.statements.sqlite.database import Database
from rlj_om.statements.sqlite.names import SqliteNames, key_column, key_of, quoted
from rlj_om.statements.sqlite.render import RenderedSql, Renderer
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import FromSource, SourceColumn
from rlj_om.statements.tables import TableColumn
from rlj_om.statements.types import SqlType, convert_column
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op

MAX_LINK_KEYS = 200_000  # that are held for one link; a table with more narrows no other
_MAX_LOOKUP_SELECTIVITY = 0.5  # the largest share of a table that is better looked up than scanned
_WAITING_PENALTY = 10  # how much more another read may cost, and go before one that might yet be narrowed
_ROWS_WORTH_MEASURING = 50  # a read that is thought to be smaller costs about what the round trip to measure it would
_BOUNDS = {"<": lt, "<=": le, ">": gt, ">=": ge}

_KeysByField = list[tuple[TableColumn, str, Collection[Any]]]  # key filters, each as a field, an operator and its keys


class _KeyFilter(NamedTuple):
    """The values that a column must have, as learnt from a table that is already read."""

    target: SourceColumn
    keys: Collection[Any]
    selectivity: float
    indexed: bool
    operator: str = "="  # by which the column compares with one of the keys. Any other has just one key


def table_names(pushdown: Pushdown) -> dict[FromSource, str]:
    """Return the quoted name of the SQLite table for each read. The appearances of one table share a name."""
    names = SqliteNames()

    def name(read: RedisRead) -> str:
        source = read.source
        if not source.table:
            return names.of(source, "results")
        return names.of(source if read.has_own_table else source.table, source.name)

    return {source: name(read) for source, read in pushdown.reads.items()}


class TableLoader:
    """Creates the SQLite tables for a statement's reads, and fills them in the order that seems cheapest."""

    def __init__(self, pushdown: Pushdown, database: Database) -> None:
        self.reads = pushdown.reads
        self.links = pushdown.links
        self.joined = pushdown.joined
        self._pending_filters = dict(pushdown.computed_filters)
        self._computed_values: dict[ComputedFilter, set[Any]] = {}
        self.database = database
        self.names = table_names(pushdown)
        self.sizes: dict[Any, float] = {}
        self._measured_rows: dict[FromSource, float] = {}  # that the indexes name for the reads' own conditions
        self.cut_short: set[FromSource] = set()  # the reads that may have more rows than their first
        self._waiting = list(self.reads.values())
        self._rows_fetched: Counter[FromSource] = Counter()
        self._unwanted_targets: set[SourceColumn] = set()  # the columns that no key filter is to narrow
        self._keys: dict[SourceColumn, set[Any]] = {}
        self._columns_with_null: set[SourceColumn] = set()  # of those in `_keys`
        # For each table, the key filters of the reads that had no other filter. It has all the rows that they allow.
        self._loaded_under_filters: dict[str, list[_KeysByField]] = defaultdict(list)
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
        if self.links or self._pending_filters:  # with none, the order of the reads does not matter
            self.sizes = yield from queries.sizes((model for read in self._waiting for model in read.models), snapshot)
            yield from self._measure_filtered_reads(snapshot)
        while self._waiting:
            waiting = {read.source for read in self._waiting}
            yield from self._compute_filters(waiting)
            ready = [read for read in self._waiting if waiting.isdisjoint(self._prerequisites(read))]
            read = min(ready or self._waiting, key=self._cost)
            self._waiting.remove(read)
            yield from self._load(self._at_extremes(read), snapshot)

    def _at_extremes(self, read: RedisRead) -> RedisRead:
        """Return a read narrowed to the rows that have their group's `max` or `min`, or else the read as it is.

        A read has `at_extremes` under a test like `(meter, at) in (select meter, max(at) ... group by meter)`. The
        narrower query takes a seek for each group, so it is used only if the groups are already read, and are few.
        """
        if not read.at_extremes or read.first_rows or read.recursion:
            return read
        query, groups, compared = read.at_extremes
        if not 0 < self._rows_fetched[groups] <= queries.most_groups_to_seek(self.sizes.get(read.models[0], 0)):
            return read
        # A key filter on the compared column would then have each of its values sought in every group.
        if not read.narrowable_columns[compared].leads_an_index:
            self._unwanted_targets.add(compared)
        return replace(read, query=read.query.where(*queries.conditions_of(query)), filtered=True)

    def _measure_filtered_reads(self, snapshot: queries.OptionalSnapshot) -> Op[None]:
        """Ask how many rows each filtered table has, if there are several to start from. A guess is often far out."""
        # `selectivity` is the guessed share of the table to fetch. It is below 1 if an index serves some condition.
        reads = [read for read in self._waiting if read.selectivity < 1 and read.source.table and not read.recursion]
        if len(reads) > 1 and min(map(self._estimated_rows, reads)) >= _ROWS_WORTH_MEASURING:
            sizes = yield from queries.rows_at_start([r.query.select(*r.fields.values()) for r in reads], snapshot)
            self._measured_rows = {
                read.source: rows for read, rows in zip(reads, sizes, strict=True) if rows is not None
            }

    def _prerequisites(self, read: RedisRead) -> Iterator[FromSource]:
        """Yield the reads that have to come before this one: for a recursion's first rows, or for one value."""
        yield from (column.source for column in _first_columns(read))
        for computed in self._pending_filters:
            if computed.target.source is read.source and computed.is_of_one_value:
                yield from computed.needs

    def _compute_filters(self, waiting: set[FromSource]) -> Op[None]:
        """Have SQLite work out each filter of a waiting read whose values come from finished ones."""
        for computed, sql in list(self._pending_filters.items()):
            if sql and computed.target.source in waiting and waiting.isdisjoint(computed.needs):
                del self._pending_filters[computed]
                values = Compute(partial(self._filter_values, computed, sql))
                yield values
                if values.result is not None:
                    self._computed_values[computed] = values.result

    def _filter_values(self, computed: ComputedFilter, sql: RenderedSql) -> set[Any] | None:
        """Return a computed filter's values, or None if they are of no use."""
        self.database.start_watchdog()
        if len(computed.needs) > 1:
            self.index(computed.needs)
        try:
            return computed.field_values(self.database.all(*sql))
        except QueryError:  # the statement may never come to the row that failed
            return None

    def index(self, sources: Collection[FromSource] | None = None) -> None:
        """Index the joined columns of some sources, or of all. SQLite does not always, and would then scan them."""
        wanted = {
            (self.names[column.source], key_column(column) if column.type.key else quoted(column.sqlite_name))
            for column in self.joined
            if not column.is_rowid and (sources is None or column.source in sources)
        }
        if self.joined:
            self.database.index(wanted)

    def _key_filters(self, read: RedisRead) -> list[_KeyFilter]:
        """Return the filters that the keys of finished reads put on a read, where they are few enough to help."""
        filters = []
        known: list[tuple[SourceColumn, SourceColumn | None, str, set[Any] | None]]
        usable = [link for link in self.links if not (link.matches_null and link.supplier in self._columns_with_null)]
        known = [(link.target, link.supplier, "=", self._keys.get(link.supplier)) for link in usable]
        known += [(item.target, None, item.operator, values) for item, values in self._computed_values.items()]
        for target, supplier, operator, keys in known:
            if target.source is read.source and keys is not None and target not in self._unwanted_targets:
                selectivity = len(keys) / max(self._estimated_distinct_values(target, supplier), 1)
                if operator != "=" and keys:
                    selectivity = OPEN_RANGE
                if selectivity < _MAX_LOOKUP_SELECTIVITY or not keys:
                    indexed = read.narrowable_columns[target].leads_an_index
                    filters.append(_KeyFilter(target, keys, selectivity, indexed, operator))
        return filters

    def _estimated_distinct_values(self, target: SourceColumn, supplier: SourceColumn | None) -> float:
        """Guess how many distinct values a column has, from the supplier of its keys if it has one."""
        column, supplying = self.reads[target.source].narrowable_columns[target], supplier and supplier.table_column
        size = self.sizes[column.table.model]
        if column.unique:
            return size
        if supplying and supplying.unique:
            return self.sizes[supplying.table.model]
        return self.sizes.get(column.parent, size / 4)

    def _estimated_rows(self, read: RedisRead) -> float:
        """Guess how many rows a read would fetch if it ran now."""
        if read.recursion:
            return 0
        size = self.sizes.get(read.models[0], 0)
        by_keys = [size * item.selectivity for item in self._key_filters(read) if item.indexed]
        rows = min([self._measured_rows.get(read.source, size * read.selectivity), *by_keys])
        if any(other.at_extremes and other.at_extremes.groups is read.source for other in self._waiting):
            rows = min(rows, queries.most_groups_to_seek(size))  # an index gives it a row for each group
        most = read.first_rows.most if read.first_rows and not read.first_rows.group else read.most_rows
        return min(rows, most or rows)

    def _is_selective(self, read: RedisRead) -> bool:
        """Say whether any condition or link restricts a read."""
        return bool(read.filtered or read.sqlite_conditions or self._key_filters(read))

    def _cost(self, read: RedisRead) -> float:
        """Return the cost by which reads are ordered: their rows, with a penalty for one that had better wait."""
        for link in self.links:
            if link.target.source is read.source and self._should_wait_for_supplier(read, link):
                return self._estimated_rows(read) * _WAITING_PENALTY
        is_awaiting_values = any(computed.target.source is read.source for computed in self._pending_filters)
        return self._estimated_rows(read) * (_WAITING_PENALTY if is_awaiting_values else 1)

    def _should_wait_for_supplier(self, read: RedisRead, link: KeyLink) -> bool:
        """Say whether a link's unread supplier may narrow a read, or that read could narrow no other yet."""
        supplier = self.reads[link.supplier.source]
        if supplier not in self._waiting:
            return False
        is_filtered_parent = (
            link.supplier.table_column and link.supplier.table_column.unique and self._is_selective(supplier)
        )
        distinct_values = self._estimated_distinct_values(link.target, link.supplier)
        has_few_keys = self._estimated_rows(supplier) < _MAX_LOOKUP_SELECTIVITY * distinct_values
        return bool(is_filtered_parent or has_few_keys or not self._is_selective(read))

    def _load(self, read: RedisRead, snapshot: queries.OptionalSnapshot) -> Op[None]:
        """Copy one read's rows into SQLite, and keep the keys with which it can narrow the reads that are left.

        If another read of the same table brings these rows too, they are fetched only when their keys are of use.
        """
        name, key_filters, columns = self.names[read.source], self._key_filters(read), list(read.fields)
        keys: dict[SourceColumn, set[Any]] = {column: set() for column in self._wanted_keys(read)}
        is_restricted = bool(read.filtered or key_filters)
        allowed = [(read.narrowable_columns[item.target], item.operator, item.keys) for item in key_filters]
        already_loaded = any(_allows_all_of(earlier, allowed) for earlier in self._loaded_under_filters[name])
        gives_values = any(read.source in computed.needs for computed in self._pending_filters)
        can_wait = is_restricted and not gives_values and self._will_be_read_whole(name)
        must_insert = not (already_loaded or can_wait)
        has_useful_keys = keys and (is_restricted or read.sqlite_conditions)
        if not (must_insert or has_useful_keys):
            return

        def take_page(rows: list[Any]) -> Op[None]:
            """Collect the keys in a page of rows, and insert the rows if they are needed."""
            self._rows_fetched[read.source] += len(rows)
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
        if read.rows_to_pass:
            yield from self._fetch_in_batches(read, key_filters, take_page, snapshot)
        elif start is None:
            if (yield from _fetch(read, key_filters, take_page, snapshot)):
                self.cut_short.add(read.source)
        else:
            yield from _fetch_recursively(read, start, key_filters, take_page, snapshot)
        for column, collected in keys.items():
            if None in collected or column.type.kind == "float":  # SQLite takes NaN as NULL
                self._columns_with_null.add(column)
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
            self._loaded_under_filters[name].append(allowed)

    def _fetch_in_batches(
        self, read: RedisRead, key_filters: list[_KeyFilter], sink: queries.Sink, snapshot: queries.OptionalSnapshot
    ) -> Op[None]:
        """Fill a read's own table with ever more of its first rows, until enough pass SQLite's conditions."""
        assert read.first_rows and read.rows_to_pass
        first_batch, batch = read.first_rows.most, read
        while (yield from _fetch(batch, key_filters, sink, snapshot)) and batch.first_rows:
            passing = Compute(partial(self._count_passing, read))
            yield passing
            if passing.result >= read.rows_to_pass:
                return
            self.database.execute(f"DELETE FROM {self.names[read.source]}")
            # Each batch starts again from the first row. Once batches grow too long this is None, and all are read.
            rows = paging.next_batch(first_batch, batch.first_rows.most, passing.result / read.rows_to_pass)
            batch = replace(read, first_rows=read.first_rows._replace(most=rows) if rows else None)

    def _count_passing(self, read: RedisRead) -> int:
        """Return how many of a read's loaded rows pass the conditions that only SQLite can test, or 0 on an error."""
        self.database.start_watchdog()
        renderer = Renderer(self.names)
        text = renderer.count(read.source, nodes.Conjunction(read.sqlite_conditions))
        try:
            return int(self.database.all(*renderer.with_parameters(text))[0][0])
        except QueryError:  # the statement may never test the row that failed
            return 0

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
        targets = {item.target.source for item in self.links}
        targets |= {item.target.source for item in (*self._pending_filters, *self._computed_values)}
        return any(
            self.names[read.source] == name and not (read.filtered or read.at_extremes) and read.source not in targets
            for read in self._waiting
        )


def _allows_all_of(wider: _KeysByField, narrower: _KeysByField) -> bool:
    """Say whether every row that passes the second key filters passes the first."""
    return all(
        any(test == other_test and set(other_keys) <= set(keys) for *other_test, other_keys in narrower)
        for *test, keys in wider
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
            yield from _fetch(
                read,
                [*key_filters, _KeyFilter(found_by, frontier.values, selectivity=0, indexed=True)],
                take_page,
                snapshot,
            )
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
) -> Op[bool]:
    """Hand `sink` the rows of a read that pass the key filters. A filter with no keys passes no row.

    Return whether the read was kept to its first rows in all, and may have more.
    """
    if not all(item.keys for item in key_filters):
        return False
    query = read.query
    for item in key_filters:
        with suppress(QueryError):  # a key is not among the values that a Literal field allows
            field = read.fields[item.target]
            if item.operator in _BOUNDS:
                query = query.where(_BOUNDS[item.operator](field, *item.keys))
            else:
                condition = Compute(partial(Expr.in_, field, item.keys))
                yield condition
                query = query.where(condition.result)
    first = read.first_rows
    if first and not first.group:
        return (yield from _fetch_first_rows(read, query, first, sink, snapshot))
    if first and read.source.table:
        fields, other_name = [read.fields[column] for column in first.group], read.source.table.appearance(1)
        is_first = yield from queries.first_of_each_group(query, fields, first.order, first.most, other_name, snapshot)
        query = query.where(is_first)
    yield from queries.feed(query.select(*read.fields.values()), sink, snapshot, frontier)
    return False


def _fetch_first_rows(
    read: RedisRead, query: Any, first: FirstRows, sink: queries.Sink, snapshot: queries.OptionalSnapshot
) -> Op[bool]:
    """Hand `sink` a query's first rows, less any that tie with rows beyond. Return whether it may have more."""
    keys = [(list(read.fields).index(column), _sort_key_of(column.type)) for column in first.tie_columns]
    count, last_ties = 0, list[Any]()

    def take_page(page: list[Any]) -> Op[None]:
        """Pass a page on, but hold back its last rows that tie in the sort's columns, as more of them may follow."""
        nonlocal count, last_ties
        count += len(page)
        rows = last_ties + page
        end = len(rows)
        while keys and end and all(key(rows[end - 1][place]) == key(rows[-1][place]) for place, key in keys):
            end -= 1
        last_ties = rows[end:]
        return sink(rows[:end])

    page = query.sort_by(*first.order).limit(first.most).select(*read.fields.values())
    yield from queries.feed(page, take_page, snapshot)
    if count < first.most:
        yield from sink(last_ties)
    return count == first.most


def _sort_key_of(sql_type: SqlType) -> Callable[[Any], Any]:
    """Return a function of a field's values whose results are equal where SQLite sorts those alike."""
    key = sql_type.key
    return lambda value: key(sql_type.to_sqlite(value)) if key and value is not None else value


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
