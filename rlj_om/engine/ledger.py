"""Remembers which rows a lookup has given, so that none is given twice."""

import sqlite3
from collections.abc import Sequence
from itertools import compress
from operator import eq
from typing import Any


class Ledger:
    """Past `in_memory` rows it moves to a temporary file, which keeps a stream's memory constant."""

    __slots__ = ("_disk", "_in_memory", "_next", "_stamps")

    def __init__(self, in_memory: int) -> None:
        self._in_memory = in_memory
        self._stamps: dict[Any, int] = {}
        self._next = 0
        self._disk: sqlite3.Connection | None = None

    def fresh(self, rows: list[Any], keys: list[Any]) -> list[Any]:
        """The rows whose keys are new."""
        start, self._next = self._next, self._next + len(keys)
        return self.consistent(rows, keys, range(start, self._next))

    def consistent(self, rows: list[Any], keys: list[Any], stamps: Sequence[int]) -> list[Any]:
        """The rows whose keys are new, or come with the stamp that they first came with."""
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
        if disk.executemany(
            "insert or ignore into seen values (?, ?)", zip(names, stamps, strict=True)
        ).rowcount == len(keys):
            return list(stamps)
        return [disk.execute("select stamp from seen where key = ?", (name,)).fetchone()[0] for name in names]

    def close(self) -> None:
        if self._disk:
            self._disk.close()
