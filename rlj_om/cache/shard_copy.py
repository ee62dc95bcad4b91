"""The rows of one shard in memory, with their indexes, and views of them that later changes leave alone."""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.cache.memory_store import indexed_paths, shareable_fields
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, Doc, join_page, without_fields
from rlj_om.schema.records.record import Path, column, tokenizer
from rlj_om.schema.tables.table import Table

# Estimates of what Python takes, in bytes, beyond the text of a row and of its key.
_ROW_BYTES, _FIELD_BYTES, _INDEX_ENTRY_BYTES = 200, 30, 80


class _ValueIndex:
    """The keys of the rows that have each value of a field. A lone key is kept without a container."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = None if path.kind in ("int", "text") else tokenizer(path)
        self._keys: dict[Any, str | dict[str, None]] = {}

    def _entries(self, rows: Mapping[str, Doc]) -> Iterable[tuple[str, Any]]:
        """Return each row's key with each of its values."""
        found = zip(rows, column(self._path, [doc.data for doc in rows.values()]), strict=True)
        if self._path.many:
            entries = [(key, value) for key, values in found for value in values or ()]
        else:
            entries = [entry for entry in found if entry[1] is not None]
        return [(key, self._token(value)) for key, value in entries] if self._token else entries

    def add(self, rows: Mapping[str, Doc]) -> None:
        for key, value in self._entries(rows):
            held = self._keys.setdefault(value, key)
            if isinstance(held, dict):
                held[key] = None
            elif held != key:
                self._keys[value] = {held: None, key: None}

    def remove(self, rows: Mapping[str, Doc]) -> None:
        for key, value in self._entries(rows):
            held = self._keys.get(value)
            if isinstance(held, dict):
                held.pop(key, None)
            if held == key or held == {}:
                del self._keys[value]

    def keys(self, values: Iterable[Any], one: bool) -> list[str]:
        """Return the keys of the rows with these values. With `one`, a single row for each will do."""
        found: list[str] = []
        for held in map(self._keys.get, map(self._token, values) if self._token else values):
            if isinstance(held, str):
                found.append(held)
            elif held:
                found += (next(iter(held)),) if one else held
        return found


class _Undo:
    """The rows as they were before one change of a copy. Only views keep the older links of the chain alive."""

    __slots__ = ("next", "texts")

    def __init__(self) -> None:
        self.texts: dict[str, bytes | None] = {}
        self.next: _Undo | None = None


class ShardCopy:
    """One shard's documents by key. Its mirror's lock must be held to use it, except while it is being loaded."""

    def __init__(self, shard: Shard, table: Table) -> None:
        store = shard.store
        self.shard = shard
        self.position = b""  # in the change log
        self.unread: list[Part] = store.everything()  # what is left of the lookup that loads it
        self.texts: dict[str, bytes] = {}
        self.size = 0  # in bytes, as estimated
        self.clock = 0  # the server's time when it last caught up, in milliseconds
        self.undo = _Undo()
        self.indexes = {path: _ValueIndex(path) for path in indexed_paths(store, table)}
        fields = shareable_fields(store, table)
        self.parse_shared: Callable[[bytes], list[Any]] = store.projector(table, fields)
        self.shared_rows: dict[str, Any] | None = {} if fields else None  # the shareable fields, in the order of texts
        self._overhead = _ROW_BYTES + _FIELD_BYTES * len(fields) + _INDEX_ENTRY_BYTES * len(self.indexes)
        self._deadlines: list[tuple[int, str]] = []  # a heap, which may have entries that no longer hold

    @property
    def next_deadline(self) -> float:
        """The server's time before which no row or field expires."""
        return self._deadlines[0][0] if self._deadlines else math.inf

    def change(self, rows: Mapping[str, bytes | None]) -> None:
        """Store these documents, and remove the rows that have None."""
        self.replace({key: Doc(text) for key, text in rows.items() if text}, rows)

    def replace(self, new: Mapping[str, Doc], keys: Iterable[str]) -> None:
        """Remove the rows with these keys, and store the new ones."""
        before = {key: self.texts.get(key) for key in keys}
        self.undo.texts, self.undo.next = before, _Undo()
        self.undo = self.undo.next
        old = {key: Doc(text) for key, text in before.items() if text}
        for index in self.indexes.values():
            index.remove(old)
            index.add(new)
        for key in old.keys() - new.keys():
            del self.texts[key]
            if self.shared_rows:
                del self.shared_rows[key]
        self.texts.update({key: doc.text for key, doc in new.items()})
        self.size += self._size_of(new) - self._size_of(old)
        self._parse_shared_fields(new)
        self._note_deadlines(new)

    def _size_of(self, rows: Mapping[str, Doc]) -> int:
        """Estimate the memory of some rows. Most of a document's text is held again in its parsed fields."""
        return sum(2 * len(doc.text) + len(key) + self._overhead for key, doc in rows.items())

    def _parse_shared_fields(self, rows: Mapping[str, Doc]) -> None:
        if self.shared_rows is not None and rows:
            try:
                parsed = self.parse_shared(join_page([doc.text for doc in rows.values()]))
            except Exception:  # a row does not fit the model. Only the queries that meet it should fail
                self.shared_rows = None
            else:
                self.shared_rows.update(zip(rows, parsed, strict=True))

    def _note_deadlines(self, rows: Mapping[str, Doc]) -> None:
        for key, doc in rows.items():
            if ANY_EXPIRES_MARK in doc.text and (deadline := _first_deadline(doc)):
                heapq.heappush(self._deadlines, (deadline, key))
        if len(self._deadlines) > 2 * len(self.texts) + 100:  # most are of rows that have changed since
            expiring = {key: Doc(text) for key, text in self.texts.items() if ANY_EXPIRES_MARK in text}
            self._deadlines = []
            self._note_deadlines(expiring)

    def expire(self, clock: int) -> None:
        """Remove the rows and fields that have expired by this time of the server's."""
        self.clock = clock
        left: dict[str, bytes | None] = {}
        while self.next_deadline <= clock:
            _, key = heapq.heappop(self._deadlines)
            doc = Doc(self.texts.get(key, b""))
            if doc.has_expired(clock):
                left[key] = None
            elif fields := [name for name, deadline in doc.field_deadlines.items() if deadline <= clock]:
                left[key] = without_fields(doc, fields).text
        if left:
            self.change(left)


def _first_deadline(doc: Doc) -> int | None:
    return min(filter(None, (doc.deadline, *doc.field_deadlines.values())), default=None)


class CopyView:
    """A copy as it was when the view was made: its rows, less those changed since, plus their old versions."""

    __slots__ = ("_old", "_undo", "copy")

    def __init__(self, copy: ShardCopy) -> None:
        self.copy = copy
        self._undo = copy.undo
        self._old: dict[str, bytes | None] = {}

    def _old_versions(self) -> dict[str, bytes | None]:
        while self._undo.next:
            for key, text in self._undo.texts.items():
                self._old.setdefault(key, text)
            self._undo = self._undo.next
        return self._old

    def keys(self, parts: Sequence[Part]) -> list[str] | None:
        """Return the keys of the unchanged rows that a lookup names, or None if it names every row of the copy."""
        copy, old = self.copy, self._old_versions()
        keys: list[str] = []
        may_repeat = len(parts) > 1
        for part in parts:
            if part["op"] == "scan":
                return [key for key in copy.texts if key not in old] if old else None
            if part["op"] == "get":
                keys += filter(copy.texts.__contains__, part["keys"])
            else:
                keys += copy.indexes[part["path"]].keys(part["values"], part["one"] and not old)
            may_repeat |= len(part.get("keys") or part.get("values") or ()) > 1
        if may_repeat:
            keys = list(dict.fromkeys(keys))
        return [key for key in keys if key not in old] if old else keys

    def old_texts(self) -> list[bytes]:
        """Return the documents that the rows which have changed since had. Any lookup may name them."""
        return list(filter(None, self._old.values()))
