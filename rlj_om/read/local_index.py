"""An index that one query builds for itself, where the server's is slow and the table is too large to hold."""

import sqlite3
from collections.abc import Iterable
from typing import Any

import msgspec

from rlj_om.scratch_file import temporary_database


class LocalIndex:
    """An index in a temporary file, from whole numbers to the primary keys, as text, of the rows that have them."""

    def __init__(self) -> None:
        self._disk: sqlite3.Connection = temporary_database()
        self._disk.execute("create table entries (value text, key text)")

    def add(self, values: Iterable[Any], keys: Iterable[str]) -> None:
        """Add an entry for each row. `values` and `keys` have the rows in the same order."""
        self._disk.executemany("insert into entries values (?, ?)", zip(map(str, values), keys, strict=True))

    def finish(self) -> None:
        """Index the entries, once all have been added."""
        self._disk.execute("create index by_value on entries (value, key)")

    def keys(self, values: Iterable[Any]) -> list[str]:
        """Return the primary keys of the rows that have any of these values."""
        wanted = msgspec.json.encode(list(map(str, values))).decode()
        found = self._disk.execute("select key from entries where value in (select value from json_each(?))", [wanted])
        return [key for (key,) in found]

    def __del__(self) -> None:
        self._disk.close()
