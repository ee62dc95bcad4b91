"""Remembers which rows a lookup has given, so that none is given twice."""

import sqlite3
from collections.abc import Sequence
from itertools import compress
from operator import eq
from typing import Any


class Ledger:
    """Past `in_memory` rows it moves to a temporary file, which keeps a stream's memory constant."""

    __slots__ = ("_disk", "_in_memory", "_next", "_noted", "_stamps", "_waiting")

    def __init__(self, in_memory: int) -> None:
        self._in_memory = in_memory
        self._stamps: dict[Any, int] = {}
        self._next = 0
        self._noted: list[tuple[list[Any], list[Any]]] = []
        self._waiting = 0  # rows in those
        self._disk: sqlite3.Connection | None = None

    def fresh(self, rows: list[Any], keys: list[Any]) -> list[Any]:
        """The rows whose keys are new."""
        start, self._next = self._next, self._next + len(keys)
        return self._admit(rows, keys, range(start, self._next))

    def consistent(self, rows: list[Any], keys: list[Any], values: list[Any], sure: bool) -> list[Any]:
        """The rows whose keys are new, or come with the value that they first came with.

        Rows that are `sure` to be so are only noted, and entered when others come.
        """
        if sure and self._waiting < self._in_memory // 4:
            self._noted.append((keys, values))
            self._waiting += len(keys)
            return rows
        for earlier_keys, earlier_values in self._noted:
            self._admit(earlier_keys, earlier_keys, list(map(hash, earlier_values)))
        self._noted, self._waiting = [], 0
        return self._admit(rows, keys, list(map(hash, values)))

    def _admit(self, rows: list[Any], keys: list[Any], stamps: Sequence[int]) -> list[Any]:
        if self._disk is None and len(self._stamps) > self._in_memory:
            # An empty name is a private file that SQLite removes, even after a crash.
            self._disk = sqlite3.connect("", check_same_thread=False)
            self._disk.execute("pragma journal_mode = off")
            self._disk.execute("create table seen (key primary key, stamp) without rowid")
            self._on_disk(self._disk, list(self._stamps), list(self._stamps.values()))
            self._stamps.clear()
        if self._disk is None:
            first = list(map(self._stamps.setdefault, keys, stamps))
        else:
            first = self._on_disk(self._disk, keys, stamps)
        return rows if first == list(stamps) else list(compress(rows, map(eq, first, stamps)))

    @staticmethod
    def _on_disk(disk: sqlite3.Connection, keys: list[Any], stamps: Sequence[int]) -> list[int]:
        names = [key if key.__class__ is int and abs(key) < 2**63 else str(key) for key in keys]
        added = disk.executemany("insert or ignore into seen values (?, ?)", zip(names, stamps, strict=True))
        if added.rowcount == len(keys):
            return list(stamps)
        return [disk.execute("select stamp from seen where key = ?", (name,)).fetchone()[0] for name in names]

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    __del__ = close  # for a stream that is abandoned
