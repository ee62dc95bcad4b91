"""Gives SQLite a statement as it was written, with whole tables, as the last resort.

It serves what the parser cannot follow, such as newer syntax or very deep nesting. Nothing is known of such a
statement's types, so it runs only if all that it reads is the same in SQLite as in Python.
"""

from collections.abc import Collection, Iterator
from typing import Any

from rlj_om.statements import inference, types
from rlj_om.statements.pushdown.filters import push_down
from rlj_om.statements.queries import Parameters
from rlj_om.statements.sqlite.render import RenderedSql
from rlj_om.statements.syntax.nodes import FromSource, ResultColumn, Select, SelectCore, SourceColumn
from rlj_om.statements.syntax.parameters import Placeholders
from rlj_om.statements.syntax.tokens import tokenize, unquoted
from rlj_om.statements.tables import TableDirectory


class VerbatimStatement:
    """A statement's own text, and the reads of every table that one of its words names."""

    def __init__(self, text: str, parameters: Parameters, tables: TableDirectory) -> None:
        self._tokens = tokenize(text)
        self._words = list(dict.fromkeys(unquoted(token.text) for token in self._tokens if token.is_name))
        tables_by_word = {word: tables.named(word) for word in self._words}
        self._sources = [FromSource(word, table=found[0]) for word, found in tables_by_word.items() if len(found) == 1]
        for source in self._sources:
            source.add_table_columns()
        results = [ResultColumn(column.node(), "") for source in self._sources for column in source.columns]
        self.pushdown = push_down(Select([SelectCore(results, sources=self._sources)]), [])
        plain_text, values = self._with_plain_placeholders(text, parameters)
        self._constants = list(map(inference.constant, values))
        self.sql = RenderedSql(plain_text, [node.type.to_sqlite(node.value) for node in self._constants])

    def _with_plain_placeholders(self, text: str, parameters: Parameters) -> tuple[str, list[Any]]:
        """Return the text with `?` for each placeholder, and their values in order."""
        placeholders, numbers, pieces, position = Placeholders(), [], [], 0
        for token in self._tokens:
            if token.kind == "parameter":
                numbers.append(placeholders.add(token.text))
                pieces.append(text[position : token.start])
                position = token.end
        values = placeholders.values(parameters)
        return "?".join([*pieces, text[position:]]), [values[number] for number in numbers]

    def misread(self, columns_read: Collection[tuple[str, str]]) -> Iterator[str]:
        """Name each thing that SQLite would get wrong, given the tables and columns that it reported reading."""
        for node in self._constants:
            if not _is_native(node.type):
                yield f"a parameter of type {type(node.value).__name__}"
        read = {(table.casefold(), column) for table, column in columns_read}
        # SQLite does not report the columns that USING and NATURAL compare.
        joins_naturally = any(token.key == "NATURAL" for token in self._tokens)
        for source in self._sources:
            table = source.name.casefold()
            if (table, "ROWID") in read:  # it would be that of the temporary table
                yield f"the rowid of {source.name}"
            for column in source.columns:
                mentions = self._mentions(column)
                is_used = joins_naturally or mentions or (table, column.sqlite_name) in read
                # A hidden column is an embedded field or `_rowid_`, which `*` leaves out.
                is_plain = _is_native(column.type) and not (column.table_column and column.table_column.hidden)
                # SQLite knows a column by one name, and ignores only the case of ASCII letters.
                is_misnamed = any(word.encode().lower() != column.sqlite_name.encode().lower() for word in mentions)
                if is_misnamed or (is_used and not is_plain):
                    yield f"the column {column.name}"

    def _mentions(self, column: SourceColumn) -> list[str]:
        """Return the words of the statement that could name a column."""
        names = {name.casefold() for name in column.names}
        return [word for word in self._words if word.casefold() in names]


def _is_native(sql_type: types.SqlType) -> bool:
    """Say whether SQLite compares and returns values of this type with no help."""
    return not (sql_type.key or sql_type.restore or sql_type.parse)
