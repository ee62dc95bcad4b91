"""Remembers which rows a lookup has given, so that none is given twice."""

import marshal
import sqlite3
from collections.abc import Sequence
from itertools import chain, compress
from operator import eq
from typing import Any

from rlj_om.scratch_file import temporary_database


def _storable(keys: list[Any]) -> list[int | str]:
    """Return the keys as values that SQLite can hold."""
    return [key if key.__class__ is int and abs(key) < 2**63 else str(key) for key in keys]


def _value_hashes(keys: list[Any], values: list[Any] | None) -> list[int]:
    """Return the hash of each key's value, or -1 for each key if there are no values."""
    return [-1] * len(keys) if values is None else list(map(hash, values))


def _packed(keys: list[Any], values: list[Any] | None) -> bytes:
    """Serialise a page of keys, with their values' hashes, for the temporary file."""
    try:
        return marshal.dumps((keys, _value_hashes(keys, values)), 2)  # this version does not look for repeated objects
    except ValueError:  # such as dates
        return marshal.dumps((_storable(keys), _value_hashes(keys, values)))


class SeenKeys:
    """A set of keys that moves to a temporary file past `in_memory` rows, to keep a stream's memory constant.

    Each key is kept with a stamp from when it first came: its serial number, or the hash of its value.
    """

    __slots__ = ("_cache", "_disk", "_in_memory", "_next", "_noted", "_noted_count", "_stamps")

    def __init__(self, in_memory: int, cache_kilobytes: int = 16_000) -> None:
        self._cache = cache_kilobytes
        self._in_memory = in_memory
        self._stamps: dict[Any, int] = {}
        self._next = 0
        self._noted: list[tuple[list[Any], list[Any] | None]] = []  # keys and values that are not entered yet
        self._noted_count = 0  # how many those are, with the ones in the file
        self._disk: sqlite3.Connection | None = None

    def only_new(self, rows: list[Any], keys: list[Any]) -> list[Any]:
        """Return the rows whose keys have not come before, and remember those keys."""
        self.enter_noted()
        start, self._next = self._next, self._next + len(keys)
        return self._keep_first_seen(rows, keys, range(start, self._next))

    def only_consistent(self, rows: list[Any], keys: list[Any], values: list[Any], known_consistent: bool) -> list[Any]:
        """Return the rows whose keys are new, or come with the value that they first came with.

        Rows that are `known_consistent` are only noted, which is much cheaper, and entered if others come.
        """
        if not known_consistent:
            self.enter_noted()
            return self._keep_first_seen(rows, keys, list(map(hash, values)))
        self.note(keys, values)
        return rows

    def note(self, keys: list[Any], values: list[Any] | None = None) -> None:
        """Put aside keys that need no check. They are entered in the set only if others come that do."""
        self._noted.append((keys, values))
        self._noted_count += len(keys)
        if self._noted_count > self._in_memory:
            self._file().executemany("insert into noted values (?)", [(_packed(*page),) for page in self._noted])
            self._noted = []

    @property
    def has_notes(self) -> bool:
        return self._noted_count > 0

    def enter_noted(self, last: list[Any] | None = None) -> None:
        """Enter the noted keys in the set. If only the keys in `last` will be asked about, enter just those."""
        if not self._noted_count:
            return
        wanted = set(_storable(last or []))
        filed = self._disk.execute("select page from noted") if self._disk else ()
        pages = chain((marshal.loads(page) for (page,) in filed), ((k, _value_hashes(k, v)) for k, v in self._noted))
        for keys, stamps in pages:
            if last is not None:
                chosen = list(map(wanted.__contains__, _storable(keys)))
                keys, stamps = list(compress(keys, chosen)), list(compress(stamps, chosen))
            self._keep_first_seen(keys, keys, stamps)
        if self._disk:
            self._disk.execute("delete from noted")
        self._noted, self._noted_count = [], 0

    def _keep_first_seen(self, rows: list[Any], keys: list[Any], stamps: Sequence[int]) -> list[Any]:
        """Enter the keys, and return the rows whose stamps are the ones that their keys first came with."""
        if self._disk or len(self._stamps) > self._in_memory:
            first = self._enter(_storable(keys), stamps)
        else:
            first = list(map(self._stamps.setdefault, keys, stamps))
        return rows if first == list(stamps) else list(compress(rows, map(eq, first, stamps)))

    def _file(self) -> sqlite3.Connection:
        """Return the temporary file, making it and moving the keys into it on first use."""
        if self._disk is None:
            self._disk = temporary_database(self._cache)
            self._disk.execute("create table seen (key primary key, stamp) without rowid")
            self._disk.execute("create table noted (page)")
            self._enter(_storable(list(self._stamps)), list(self._stamps.values()))
            self._stamps.clear()
        return self._disk

    def _enter(self, names: list[int | str], stamps: Sequence[int]) -> list[int]:
        """Add the keys to the file, and return the stamp that each first came with."""
        disk = self._file()
        added = disk.executemany("insert or ignore into seen values (?, ?)", zip(names, stamps, strict=True))
        if added.rowcount == len(names):
            return list(stamps)
        return [disk.execute("select stamp from seen where key = ?", (name,)).fetchone()[0] for name in names]

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    __del__ = close  # for a stream that is abandoned
