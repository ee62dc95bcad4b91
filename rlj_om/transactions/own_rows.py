"""Finds, among the rows that a transaction has written, those that a step of a query may want.

The server's indexes do not have these rows. Going through them all for each query would make a loop quadratic.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import chain, islice, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from rlj_om.backends.pages import parse_page
from rlj_om.backends.store import Store
from rlj_om.expr.compile import CodeBuilder, Params
from rlj_om.expr.nodes import Spec, has_subquery
from rlj_om.plan.restrictions import RANGES, Restriction, by_column, restrictions
from rlj_om.plan.steps import JoinStep, ReadStep
from rlj_om.schema.records.document import Doc, page_of
from rlj_om.schema.tables.table import Column, CompositeKey
from rlj_om.transactions.undoable import NO_ROW, RowIndex, UndoableDraft

_FEW_ROWS = 8  # which are quicker to go through than to index

KeyGroups = list[dict[str, Any]]


class SortedLimit(NamedTuple):
    """Says that a query of one table gives only its first rows, in the order of a column."""

    column: Column
    descending: bool
    needed: int  # the offset and the limit together

    @classmethod
    def of(cls, spec: Spec, offset: int, limit: int | None) -> "SortedLimit | None":
        """Return what a query says of that, if nothing but tests of single rows can keep a row out of its result."""
        column = spec.order[0].term if spec.order else None
        if limit is None or not isinstance(column, Column) or column.many or isinstance(column, CompositeKey):
            return None
        drops_rows = (
            spec.joins or spec.grouped or spec.distinct or spec.nearest or spec.includes or has_subquery(spec.where)
        )
        return (
            None
            if drops_rows or has_subquery((spec.select, spec.order))
            else cls(column, spec.order[0].descending, offset + limit)
        )


class OwnRows:
    """The rows of one table as a transaction has written them: a document for each key, or None if it is deleted."""

    _version = "written"  # of the rows, which names their indexes

    def __init__(self, draft: UndoableDraft, store: Store) -> None:
        self._draft, self._store = draft, store
        self.docs = draft.rows[store]

    def _doc(self, key: str) -> Doc | None:
        return self.docs.get(key)

    def candidates(
        self, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None, first: SortedLimit | None
    ) -> list[Doc]:
        """Return every row that the step may need, and perhaps others."""
        size, fewest = self._narrowest(fetch, params, join_keys)
        # A step with a summary, such as one that lists a field's values for the query, does not read in its order.
        if first and first.column.source is fetch.source and not fetch.summary and size > first.needed + _FEW_ROWS:
            index = self._matches(fetch, params, first.column) or self._column_index(fetch, first.column)
            return self._first_rows(fetch, params, first, index)
        if size > _FEW_ROWS and join_keys is None and (matches := self._matches(fetch, params)):
            return self._docs_in([matches.keys_without_value])
        return self._docs_in(fewest)

    def replaced_keys(self, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None) -> list[str]:
        """Return the keys of the written rows whose stored versions meet a step's conditions and have a join key."""
        docs = _ReplacedRows(self._draft, self._store).candidates(fetch, params, join_keys, None)
        rows = fetch.filter_rows(params, parse_page(fetch.store, page_of(docs), fetch.parse))
        # `plain` gives a key's value as it is compared, and `text` the name under which its row is stored.
        text, plain = self._store.key_text, self._store.key_kind.plain
        return [text(plain(fetch.key(row))) for row in with_join_keys(fetch, params, rows, join_keys)]

    def changes(self) -> list[tuple[Doc | None, Doc | None]]:
        """Return each row as it is stored and as it has been written. None stands for no row."""
        stored = self._draft.known[self._store]
        return [(stored.get(key), written) for key, written in self.docs.items()]

    def change_in_count(self, fetch: ReadStep, params: Params) -> int:
        """Return how many more rows meet a step's conditions after these writes than before them."""
        return self._count(fetch, params) - _ReplacedRows(self._draft, self._store)._count(fetch, params)

    def _count(self, fetch: ReadStep, params: Params) -> int:
        """Return the number of these rows that meet the step's conditions."""
        size, fewest = self._narrowest(fetch, params, None)
        if size > _FEW_ROWS and (matches := self._matches(fetch, params)):
            return matches.size
        return len(fetch.filter_rows(params, parse_page(fetch.store, page_of(self._docs_in(fewest)), fetch.parse)))

    def _narrowest(self, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None) -> tuple[int, KeyGroups]:
        """Return the fewest keys that one index shows to include all that the step needs, after their number."""
        choices = [[self.docs], *(self._narrowings(fetch, params, join_keys) if len(self.docs) > _FEW_ROWS else ())]
        return min(((sum(map(len, groups)), groups) for groups in choices), key=itemgetter(0))

    def _matches(self, fetch: ReadStep, params: Params, column: Column | None = None) -> RowIndex | None:
        """Return an index of just the rows that meet the step's conditions, by a column or with no values.

        It pays only for a query that is repeated with the same constants, so the first call returns None.
        """
        name = (self._version, fetch, column, tuple(params))
        try:
            if name not in self._draft.tests_made:
                self._draft.tests_made.add(name)
                return None
        except TypeError:  # a constant cannot be hashed
            return None

        def values_of(rows: list[Any]) -> list[Any]:
            matching = set(map(id, fetch.filter_rows(params, rows)))
            values = _plain_values(fetch, column)(rows) if column else repeat(None)
            return [value if id(row) in matching else NO_ROW for row, value in zip(rows, values, strict=False)]

        return self._index(fetch, name, values_of)

    def _docs_in(self, groups: Iterable[Iterable[str]]) -> list[Doc]:
        """Return the written rows with the keys in these groups, leaving out those that are deleted."""
        return [doc for doc in map(self._doc, chain.from_iterable(groups)) if doc]

    def _first_rows(self, fetch: ReadStep, params: Params, first: SortedLimit, index: RowIndex) -> list[Doc]:
        """Return the rows in a column's order until enough have met the step's conditions, and those with no value."""
        values = index.values_in_order(first.descending)
        docs, matches, batch = self._docs_in([index.keys_without_value]), 0, first.needed + 1
        while matches < first.needed and (some := list(islice(values, batch))):
            found = self._docs_in(index.groups(some))
            matches += len(fetch.filter_rows(params, parse_page(fetch.store, page_of(found), fetch.parse)))
            docs += found
            batch *= 2
        return docs

    def _narrowings(self, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None) -> Iterator[KeyGroups]:
        """Yield the candidate keys that each usable index gives: one for the join key, one for each tested column."""
        if (
            join_keys is not None
            and isinstance(fetch, JoinStep)
            and fetch.method == "equal"
            and not fetch.has_tuple_keys
        ):
            yield self._index(fetch, None, lambda rows: fetch.right_keys(params)(rows)).groups(join_keys)
        tests = [test for test in restrictions(fetch.conditions, "==", "in", *RANGES) if not test.column.many]
        for column, own_tests in by_column(tests).items():
            index = self._column_index(fetch, column)
            yield index.groups(_allowed_values(index, own_tests, params))

    def _column_index(self, fetch: ReadStep, column: Column) -> RowIndex:
        """Return an up-to-date index of the written rows by their values of a column."""

        def values_of(rows: list[Any]) -> list[Any]:
            return list(_plain_values(fetch, column)(rows))

        return self._index(fetch, column, values_of)

    def _index(self, fetch: ReadStep, name: Hashable, values_of: Callable[[list[Any]], list[Any]]) -> RowIndex:
        """Return an up-to-date index of the written rows, by the values that `values_of` gives for parsed rows."""

        def values_by_key(keys: list[str]) -> Iterator[Any]:
            docs = {key: doc for key in keys if (doc := self._doc(key))}
            rows = parse_page(fetch.store, page_of(docs.values()), fetch.parse)
            return map(dict(zip(docs, values_of(rows) if rows else (), strict=True)).get, keys, repeat(NO_ROW))

        return self._draft.index(self._store, (self._version, fetch, name), values_by_key)


class _ReplacedRows(OwnRows):
    """The stored versions of the rows that a transaction has written."""

    _version = "stored"

    def _doc(self, key: str) -> Doc | None:
        return self._draft.known[self._store].get(key) if key in self.docs else None


def with_join_keys(fetch: ReadStep, params: Params, rows: list[Any], join_keys: Collection[Any] | None) -> list[Any]:
    """Return the rows that have one of a join's keys, or all of them if no keys are given."""
    if not rows or join_keys is None or not isinstance(fetch, JoinStep):
        return rows
    return [row for row, key in zip(rows, fetch.right_keys(params)(rows), strict=True) if key in join_keys]


def _plain_values(fetch: ReadStep, column: Column) -> Callable[[list[Any]], list[Any]]:
    """Compile the function from rows to their values of a column, as the step's conditions compare them."""
    code = CodeBuilder({fetch.source: "row"})
    return code.function("rows", f"return [{code.plain(column)} for row in rows]")(())


def _allowed_values(index: RowIndex, tests: list[Restriction], params: Params) -> Collection[Any]:
    """Return the values of one column that can pass these tests of it."""
    # `params` has the query's constants, and a test's `number` is the position of its own.
    low = high = None
    for test in tests:
        if test.op in ("==", "in"):
            allowed: Collection[Any] = test.values()(params, None)
            return allowed
        if test.op in (">", ">="):
            low = params[test.number]
        else:
            high = params[test.number]
    return index.values_between(low, high)
