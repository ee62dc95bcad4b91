"""Names the tables, columns and key functions in the text that SQLite runs."""

import re
from typing import Any

from rlj_om.api.rows import UniqueNames
from rlj_om.statements.sqlite.comparing import key_kind
from rlj_om.statements.syntax.nodes import (
    SourceColumn,
)


def quoted(name: str) -> str:
    """Return a name as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def through_key(text: str, kind: str | None) -> str:
    """Wrap an expression's text in the key function of this kind, if there is one."""
    return f"rlj_{kind}_key({text})" if kind else text


def key_column(column: SourceColumn) -> str:
    """Return the name of the extra column that holds a column's keys, so that they can be indexed.

    An index on an expression would not do, since SQLite 3.40 joins wrongly through one.
    """
    return quoted(f"{column.sqlite_name} (key)")


def key_of(column: SourceColumn) -> str:
    """Return the expression that fills a column's `key_column`."""
    return through_key(quoted(column.sqlite_name), key_kind([column.type]))


class SqliteNames:
    """Gives each thing a name of its own, as near as can be to the one it asks for."""

    def __init__(self) -> None:
        self._given: dict[Any, str] = {}
        self._free = UniqueNames(" ", fold=str.casefold)

    def of(self, thing: Any, wanted: str) -> str:
        """Return a thing's quoted name, choosing it on the first call. SQLite reserves names that start `sqlite_`."""
        if thing not in self._given:
            self._given[thing] = quoted(self._free(re.sub(r"(?i)^sqlite_", r"_\g<0>", wanted)))
        return self._given[thing]
