"""A draft whose changes can be taken back, and indexes that follow its rows."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from rlj_om.backends.commands import DocChange
from rlj_om.backends.store import Store
from rlj_om.catalog.tables import RelatedStores
from rlj_om.schema.records.document import Doc
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write import batches
from rlj_om.write.draft import Draft

_ABSENT: Any = object()
NO_ROW: Any = object()  # the value that takes a key out of a RowIndex


class _JournaledDict(dict[Any, Any]):
    """A dict that notes in a journal what each assignment has replaced."""

    __slots__ = ("journal", "store", "touched")

    def __init__(self, journal: "list[tuple[_JournaledDict, Any, Any]]", store: Store | None = None) -> None:
        self.journal = journal
        self.store = store  # whose rows it holds, if it holds rows by key
        self.touched: list[Any] = []  # a key for each change, undone or not, from which an index catches up

    def __setitem__(self, key: Any, doc: Any) -> None:
        self.journal.append((self, key, self.get(key, _ABSENT)))
        self.touched.append(key)
        super().__setitem__(key, doc)

    def put_back(self, key: Any, doc: Any) -> None:
        """Give a key its earlier value, or remove it if it had none, with no entry in the journal."""
        self.touched.append(key)
        if doc is _ABSENT:
            del self[key]
        else:
            super().__setitem__(key, doc)


class _RowsByStore(defaultdict[Store, Any]):
    """A draft's rows by store, which makes a journaled dict for each store on first use."""

    def __init__(self, journal: list[Any]) -> None:
        self.journal = journal

    def __missing__(self, store: Store) -> _JournaledDict:
        rows = self[store] = _JournaledDict(self.journal, store)
        return rows


class RowIndex:
    """The keys of some rows of a draft, by a value that each has."""

    def __init__(self) -> None:
        self.caught_up_to = 0  # a position in the table's list of touched keys
        self._keys_by_value: dict[Any, dict[str, None]] = {}
        self.keys_without_value: dict[str, None] = {}
        self._value_by_key: dict[str, Any] = {}
        self._sorted_values: list[Any] | None = None  # made when a range is first asked for

    def set(self, key: str, value: Any) -> None:
        """File a key under a value, in place of any that it had."""
        old = self._value_by_key.pop(key, None)
        if old is not None:
            del self._keys_by_value[old][key]
            if not self._keys_by_value[old]:
                self._forget_value(old)
        self.keys_without_value.pop(key, None)
        if value is None:
            self.keys_without_value[key] = None
        if value is None or value is NO_ROW:
            return
        if self._sorted_values is not None and value not in self._keys_by_value:
            insort(self._sorted_values, value)
        self._value_by_key[key] = value
        self._keys_by_value.setdefault(value, {})[key] = None

    def _forget_value(self, value: Any) -> None:
        """Drop a value that no key has any more, so that a walk in order does not pass over it."""
        del self._keys_by_value[value]
        if self._sorted_values is not None:
            del self._sorted_values[bisect_left(self._sorted_values, value)]

    @property
    def size(self) -> int:
        """The number of keys in it."""
        return len(self._value_by_key) + len(self.keys_without_value)

    def groups(self, values: Iterable[Any]) -> list[dict[str, None]]:
        """Return the keys that have each of these values."""
        return [keys for keys in map(self._keys_by_value.get, values) if keys]

    def _all_values(self) -> list[Any]:
        if self._sorted_values is None:
            self._sorted_values = sorted(self._keys_by_value)
        return self._sorted_values

    def values_in_order(self, descending: bool) -> Iterator[Any]:
        """Return the values under which keys have been filed, sorted."""
        return reversed(self._all_values()) if descending else iter(self._all_values())

    def values_between(self, low: Any, high: Any) -> list[Any]:
        """Return the values from one bound to the other, both included. None is no bound."""
        values = self._all_values()
        start = 0 if low is None else bisect_left(values, low)
        return values[start : len(values) if high is None else bisect_right(values, high)]


class UndoableDraft(Draft):
    """The draft in which a transaction tries its writes. Going back to a `mark()` costs only what was done since."""

    def __init__(self, now: int | None) -> None:
        super().__init__(RelatedStores(), defaultdict(dict), now)
        self._journal: list[tuple[_JournaledDict, Any, Any]] = []
        self._journaled_rows = self.rows = _RowsByStore(self._journal)
        self.rows_seen_by_models, self.keys_saved = _JournaledDict(self._journal), _JournaledDict(self._journal)
        self._indexes: dict[tuple[Store, Hashable], RowIndex] = {}
        self.tests_made: set[Hashable] = set()  # of its rows by queries. One that is made again is given an index
        self._checked_marks = [0]  # those at which every constraint was found to hold

    def mark(self) -> int:
        """Return a position in the journal, to which `undo_to` can go back."""
        return len(self._journal)

    def rows_changed_between(self, start: int, end: int) -> list[tuple[Store, str]]:
        """Return the store and key of each row that was changed from one mark to another."""
        return [(held.store, key) for held, key, _ in self._journal[start:end] if held.store is not None]

    def undo_to(self, mark: int) -> None:
        """Take back every change that was made since a mark, latest first."""
        while len(self._journal) > mark:
            held, key, before = self._journal.pop()
            undone = held[key]
            held.put_back(key, before)
            if held.store is None:
                continue
            # `size` is the bytes of the drafted rows, and `known` has the rows as stored. A row that is back must be
            # found under its parents again, for cascades.
            self.size += _size(before) - _size(undone)
            if restored := held.get(key, self.known[held.store].get(key)):
                self._index_by_parent(key, restored, self._children.get(held.store, {}))
        while self._checked_marks[-1] > mark:
            self._checked_marks.pop()

    def learn(self, store: Store, key: str, doc: Doc) -> None:
        """Note a stored row that has just been fetched, and have the indexes catch up with it."""
        super().learn(store, key, doc)
        self._journaled_rows[store].touched.append(key)

    def index(self, store: Store, name: Hashable, values_of: Callable[[list[str]], Iterable[Any]]) -> RowIndex:
        """Return the index with this name, brought up to date. `values_of` gives a value for each of some keys."""
        touched = self._journaled_rows[store].touched
        index = self._indexes.get((store, name))
        keys = list(dict.fromkeys(touched[index.caught_up_to :] if index else [*self.known[store], *self.rows[store]]))
        index = index or RowIndex()
        for key, value in zip(keys, values_of(keys), strict=True):
            index.set(key, value)
        index.caught_up_to = len(touched)
        self._indexes[store, name] = index
        return index

    def unchecked_changes(self) -> dict[Store, list[DocChange]]:
        """Return what has changed since the constraints were last found to hold."""
        changes: dict[Store, dict[str, DocChange]] = defaultdict(dict)
        for held, key, before in self._journal[self._checked_marks[-1] :]:
            if held.store is not None and key not in changes[held.store]:
                old = self.known[held.store][key] if before is _ABSENT else before
                changes[held.store][key] = DocChange(key, old, held[key])
        return {store: list(by_key.values()) for store, by_key in changes.items()}

    def note_constraints_hold(self) -> None:
        """Note that every constraint holds for the draft as it is now."""
        self._checked_marks.append(self.mark())

    def free_in_chunks(self) -> Op[None]:
        """Free its rows a few at a time, since freeing many at once would hold an event loop."""
        yield from batches.free_in_chunks(self._journal)
        held: list[dict[Any, Doc | None]] = [*self.known.values(), *self.rows.values(), self.rows_seen_by_models]
        for rows in held:
            while rows:
                for _ in range(min(len(rows), batches.BATCH)):
                    rows.popitem()
                yield YIELD_TO_LOOP
            if isinstance(rows, _JournaledDict):
                yield from batches.free_in_chunks(rows.touched)


def _size(doc: Any) -> int:
    return len(doc.text) if isinstance(doc, Doc) else 0
