"""The rows of one shard in memory, with their indexes, and views of them that later changes leave alone."""

import heapq
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.cache.groups import Grouping, KeptGroups
from rlj_om.cache.memory_store import indexed_paths
from rlj_om.cache.shared_rows import SharedRows
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, Doc, without_fields
from rlj_om.schema.records.record import Path, column, tokenizer
from rlj_om.schema.tables.table import Table

# Estimates of what Python takes, in bytes.
_ROW_BYTES = 220  # beyond the text of the row and of its key
_FIELD_BYTES, _LARGE_FIELD_BYTES = 40, 110  # for a parsed field, beyond its text
_LARGE_KINDS = ("decimal", "uuid")
_INDEX_ENTRY_BYTES, _INDEXED_VALUE_BYTES, _KEY_SET_BYTES = 30, 80, 130
_DEADLINE_BYTES = 100


class _ValueIndex:
    """The keys of the rows that have each value of a field. A lone key is kept without a container."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = None if path.kind in ("int", "text") else tokenizer(path)
        self._keys: dict[Any, str | dict[str, None]] = {}
        self._entry_count = 0  # a row has one for each value, so a list may give it many
        self._key_set_count = 0  # the values whose keys are in a container

    @property
    def size(self) -> int:
        """Its memory in bytes, as estimated."""
        values = len(self._keys) * _INDEXED_VALUE_BYTES + self._key_set_count * _KEY_SET_BYTES
        return values + self._entry_count * _INDEX_ENTRY_BYTES

    def _entries(self, rows: Mapping[str, Doc]) -> list[tuple[str, Any]]:
        """Return each row's key with each of its values."""
        found = zip(rows, column(self._path, [doc.data for doc in rows.values()]), strict=True)
        if self._path.many:
            entries = [(key, value) for key, values in found for value in values or ()]
        else:
            entries = [entry for entry in found if entry[1] is not None]
        return [(key, self._token(value)) for key, value in entries] if self._token else entries

    def add(self, rows: Mapping[str, Doc]) -> None:
        """List each row's key under its values. A value's only key is held as it is, and several in a dict."""
        entries = self._entries(rows)
        self._entry_count += len(entries)
        for key, value in entries:
            held = self._keys.setdefault(value, key)
            if isinstance(held, dict):
                held[key] = None
            elif held != key:
                self._keys[value] = {held: None, key: None}
                self._key_set_count += 1

    def remove(self, rows: Mapping[str, Doc]) -> None:
        """Take each row's key from under its values, and forget a value that has no key left."""
        entries = self._entries(rows)
        self._entry_count -= len(entries)
        for key, value in entries:
            held = self._keys.get(value)
            if isinstance(held, dict):
                held.pop(key, None)
                if not held:
                    del self._keys[value]
                    self._key_set_count -= 1
            elif held == key:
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

    def have_rows(self, values: list[Any], present: Mapping[str, Doc], old: Mapping[str, Doc]) -> list[bool]:
        """Tell for each value whether a row would have it, if the `present` rows were replaced by the `old` ones."""
        if self._token:
            values = [None if value is None else self._token(value) for value in values]
        answers = list(map(self._keys.__contains__, values))
        corrections = {}
        for _, value in self._entries(present):
            held = self._keys.get(value, ())
            corrections[value] = any(key not in present for key in ([held] if isinstance(held, str) else held))
        corrections |= {value: True for _, value in self._entries(old)}
        return list(map(corrections.get, values, answers)) if corrections else answers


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
        self.index_version: int | None = None  # as `ShardChanges` gave it with that position
        self.unread: list[Part] = store.everything()  # what is left of the lookup that loads it
        self.texts: dict[str, bytes] = {}
        self._size_of_rows = 0
        self.clock = 0  # the server's time when it last caught up, in milliseconds
        self.undo = _Undo()
        self.indexes = {path: _ValueIndex(path) for path in indexed_paths(store, table)}
        self.shared = SharedRows(store, table)
        self.shared_rows: dict[str, Any] | None = {} if self.shared.names else None  # in the order of `texts`
        self.groups: dict[Grouping, KeptGroups] = {}
        self.waiting: dict[str, bytes | None] = {}  # the changes up to `position` that are yet to be applied
        self._bytes_beside_text = _ROW_BYTES + sum(
            _LARGE_FIELD_BYTES if table.codec.types[name].kind.name in _LARGE_KINDS else _FIELD_BYTES
            for name in self.shared.names
        )
        self._deadlines: list[tuple[int, str]] = []  # a heap, which may have entries that no longer hold

    @property
    def next_deadline(self) -> float:
        """The server's time before which no row or field expires."""
        return self._deadlines[0][0] if self._deadlines else math.inf

    def keys(self, parts: Sequence[Part], needs_all: bool = False) -> list[str] | None:
        """Return the keys that a lookup names, or None if it names every row.

        With `needs_all`, it gives every row with a value even where the lookup says that one will do.
        """
        keys: list[str] = []
        lookups = 0
        for part in parts:
            if part["op"] == "scan":
                return None
            if part["op"] == "get":
                keys += filter(self.texts.__contains__, part["keys"])
                lookups += len(part["keys"])
            else:
                keys += self.indexes[part["path"]].keys(part["values"], part["one"] and not needs_all)
                lookups += len(part["values"])
        return list(dict.fromkeys(keys)) if lookups > 1 else keys

    @property
    def size(self) -> int:
        """The memory of its rows, indexes and deadlines in bytes, as estimated."""
        of_indexes = sum(index.size for index in self.indexes.values())
        return self._size_of_rows + of_indexes + len(self._deadlines) * _DEADLINE_BYTES

    @property
    def size_with_groups(self) -> int:
        return self.size + sum(kept.size for kept in self.groups.values())

    @property
    def has_backlog(self) -> bool:
        """Whether there are changes to apply, or expired rows to remove, before the copy may be read."""
        return bool(self.waiting) or self.next_deadline <= self.clock

    def work_off(self, most: int) -> int:
        """Apply up to `most` rows of the backlog, and return how many."""
        if len(self.waiting) <= most:
            rows, self.waiting = self.waiting, {}
        else:
            rows = {key: self.waiting.pop(key) for key in list(islice(self.waiting, most))}
        self._change(rows)
        return len(rows) + self._expire(most - len(rows))

    def _change(self, rows: Mapping[str, bytes | None]) -> None:
        """Store these documents, and remove the rows that have None."""
        if rows:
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
        gone = old.keys() - new.keys()
        for key in gone:
            del self.texts[key]
        self.texts.update({key: doc.text for key, doc in new.items()})
        self._size_of_rows += self._size_of(new) - self._size_of(old)
        self._replace_shared_rows(old, gone, new)
        self._note_deadlines(new)

    def _size_of(self, rows: Mapping[str, Doc]) -> int:
        """Estimate the memory of some rows. Most of a document's text is held again in its parsed fields."""
        texts = [doc.text for doc in rows.values()]
        of_texts = sum(map(len, texts)) + sum(map(_size_as_str, texts))
        return of_texts + sum(map(len, rows)) + len(rows) * self._bytes_beside_text

    def _replace_shared_rows(self, old: Iterable[str], gone: Iterable[str], new: Mapping[str, Doc]) -> None:
        """Parse the new rows, and move each changed row to its new groups. The `gone` keys are among the `old`."""
        if self.shared_rows is None:
            return
        try:
            added = self.shared.parse([doc.text for doc in new.values()])
        except Exception:  # a row does not fit the model. Only the queries that meet it should fail
            self.shared_rows, self.groups = None, {}
            return
        removed = [self.shared_rows[key] for key in old]
        for kept in self.groups.values():
            kept.change(removed, added)
        for key in gone:
            del self.shared_rows[key]
        self.shared_rows.update(zip(new, added, strict=True))

    def _note_deadlines(self, rows: Mapping[str, Doc]) -> None:
        for key, doc in rows.items():
            if ANY_EXPIRES_MARK in doc.text and (deadline := _first_deadline(doc)):
                heapq.heappush(self._deadlines, (deadline, key))
        if len(self._deadlines) > 2 * len(self.texts) + 100:  # most are of rows that have changed since
            expiring = {key: Doc(text) for key, text in self.texts.items() if ANY_EXPIRES_MARK in text}
            self._deadlines = []
            self._note_deadlines(expiring)

    def _expire(self, most: int) -> int:
        """Remove what has expired by `clock` from up to `most` rows, and return how many it looked at."""
        left: dict[str, bytes | None] = {}
        count = 0
        while self.next_deadline <= self.clock and count < most:
            _, key = heapq.heappop(self._deadlines)
            doc, count = Doc(self.texts.get(key, b"")), count + 1
            if doc.has_expired(self.clock):
                left[key] = None
            elif fields := [name for name, deadline in doc.field_deadlines.items() if deadline <= self.clock]:
                left[key] = without_fields(doc, fields).text
        self._change(left)
        return count


def _size_as_str(text: bytes) -> int:
    """Return about how much a text takes once decoded. One wide character makes all of a `str`'s take 2 or 4 bytes."""
    return len(text) if text.isascii() else sys.getsizeof(text.decode(errors="replace"))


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
        old = self._old_versions()
        keys = self.copy.keys(parts, needs_all=bool(old))
        return [key for key in (self.copy.texts if keys is None else keys) if key not in old] if old else keys

    def have_rows(self, path: Path, values: list[Any]) -> list[bool]:
        """Tell for each value whether a row had it, in the primary key or in an indexed field."""
        copy, old = self.copy, self._old_versions()
        store = copy.shard.store
        if store.is_key(path):
            keys = [None if value is None else store.key_text(value) for value in values]
            return [key is not None and bool(old.get(key, key in copy.texts)) for key in keys]
        present = {key: Doc(copy.texts[key]) for key in old if key in copy.texts}
        return copy.indexes[path].have_rows(values, present, {key: Doc(text) for key, text in old.items() if text})

    def changed_rows(self) -> tuple[list[Any], list[Any]] | None:
        """Return the shared rows that have changed since, as they were and as they are. None if none are shared."""
        rows, old = self.copy.shared_rows, self._old_versions()
        if rows is None:
            return None
        return self.copy.shared.parse(self.old_texts()), [rows[key] for key in old if key in rows]

    def old_texts(self) -> list[bytes]:
        """Return the documents that the rows which have changed since had. Any lookup may name them."""
        return list(filter(None, self._old.values()))
