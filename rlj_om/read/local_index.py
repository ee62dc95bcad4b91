"""An index that one query builds for itself, where the server's is slow and the table is too large to hold."""

import sqlite3
from collections.abc import Iterable
from typing import Any

import msgspec

from rlj_om.scratch_file import temporary_database


class LocalIndex:
    """From whole numbers to the primary keys, as text, of the rows that have them. It is in a temporary file."""

    def __init__(self) -> None:
        self._disk: sqlite3.Connection = temporary_database()
        self._disk.execute("create table entries (value text, key text)")

    def add(self, values: Iterable[Any], keys: Iterable[str]) -> None:
        self._disk.executemany("insert into entries values (?, ?)", zip(map(str, values), keys, strict=True))

    def finish(self) -> None:
        self._disk.execute("create index by_value on entries (value, key)")

    def keys(self, values: Iterable[Any]) -> list[str]:
        wanted = msgspec.json.encode(list(map(str, values))).decode()
        found = self._disk.execute("select key from entries where value in (select value from json_each(?))", [wanted])
        return [key for (key,) in found]

    def __del__(self) -> None:
        self._disk.close()
