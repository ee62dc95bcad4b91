"""Looks up what the column names in one SELECT mean."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from rlj_om.errors import QueryError
from rlj_om.statements.syntax.nodes import Expression, FromSource, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of
from rlj_om.statements.tables import in_any_case, matching

ROWID_NAMES = ("rowid", "_rowid_", "oid")

OuterNames = dict[tuple[str, ...], Expression | None]  # what each name means, or None if it is no column


@dataclass
class VisibleColumn:
    """A column as `*` and a bare name find it. After USING, one stands for those of two tables."""

    names: tuple[str, ...]
    node: Expression
    table: str
    hidden: bool = False  # from `*`


def visible_columns(source: FromSource) -> list[VisibleColumn]:
    """Return the columns of one source as names and stars see them."""

    def is_hidden(column: SourceColumn) -> bool:
        if column.table_column:
            return column.table_column.hidden
        is_table_function = source.arguments is not None
        return is_table_function and column.name in ("json", "root")

    return [VisibleColumn(column.names, column.node(), source.alias, is_hidden(column)) for column in source.columns]


def columns_named(name: str, columns: list[VisibleColumn]) -> list[VisibleColumn]:
    """Return the columns that a name may mean. More than one makes the name ambiguous."""
    found = in_any_case(name, columns, lambda column: column.names)
    # Two fields of one model may differ only in case.
    return found if len({column.table for column in found}) > 1 else matching(name, found, lambda column: column.names)


@dataclass(eq=False)
class NameScope:
    """The tables, columns and aliases that names can refer to in one SELECT, and the scope that encloses it."""

    core: SelectCore
    outer: NameScope | None
    sources: list[FromSource] = field(default_factory=list)
    visible: list[VisibleColumn] = field(default_factory=list)
    aliases: dict[str, Expression] = field(default_factory=dict)  # the names given with AS, folded
    merged: dict[SourceColumn, Expression] = field(default_factory=dict)  # what `table.*` gives for a column in USING
    passed_names: OuterNames | None = None  # only round the body of a WITH table: the names that were sought beyond it

    def sources_named(self, name: str) -> list[FromSource]:
        """Return the sources that go by this name or alias."""
        return [source for source in self.sources if source.alias.casefold() == name.casefold()]

    def find(self, parts: list[str]) -> Expression | None:
        """Look up a column, `table.column`, or either followed by the fields of an embedded model."""
        sources, parts = self._split_qualifier(parts)
        name, *field_path = parts
        if sources:
            found = [column for source in sources for column in columns_named(name, visible_columns(source))]
        else:
            found = columns_named(name, self.visible)
        if field_path:  # only an embedded model has fields. Otherwise the first part names an outer table
            found = [column for column in found if _embedded_field(column.node, field_path)]
        if len(found) > 1:
            spellings = list(dict.fromkeys(f"{column.table}.{'.'.join(parts)}" for column in found if column.table))
            advice = f"Write {' or '.join(spellings)}." if len(spellings) > 1 else "Give each table its own alias."
            raise QueryError(f"The column {'.'.join(parts)} is ambiguous. {advice}")
        if found:
            return _embedded_field(found[0].node, field_path)
        if field_path:
            return None
        aliased = None if sources else self.aliases.get(name.casefold())
        if name.lower() in ROWID_NAMES:
            return self._rowid(name, sources or self.sources, aliased)
        return aliased

    def _split_qualifier(self, parts: list[str]) -> tuple[list[FromSource], list[str]]:
        """Return the sources that a name's leading `table.` or `main.table.` means, if any, and the rest of it."""
        if len(parts) > 2 and parts[0].lower() == "main":
            tables = [source for source in self.sources_named(parts[1]) if source.table]
            if tables:
                return tables, parts[2:]
        sources = self.sources_named(parts[0]) if len(parts) > 1 else []
        return sources, parts[1:] if sources else parts

    def _rowid(self, name: str, sources: list[FromSource], aliased: Expression | None) -> Expression | None:
        """Return what `rowid` means here. Where SQLite would give a number that we do not have, refuse."""
        with_row_numbers = [source for source in sources if source.table or source.arguments is not None]
        if len(with_row_numbers) == 1:
            [source] = with_row_numbers
            for column in source.columns:
                if column.is_rowid:
                    return column.node()
            raise QueryError(f"There is no column {name}: {source.alias} has no rowid, as its key is not one integer.")
        is_outer_column = any(columns_named(name, scope.visible) for scope in enclosing_scopes(self.outer))
        if with_row_numbers and not (aliased or is_outer_column):
            raise QueryError(f"The column {name} is ambiguous. Write its table's name before it.")
        return aliased

    def no_such_column(self, parts: list[str]) -> QueryError:
        """Return the error for a name that means nothing, which lists the columns that there are."""
        listings = []
        for source in self.sources:
            names = [column.names[0] for column in visible_columns(source) if not column.hidden]
            listings.append(f"{source.alias or 'a subquery'} has {', '.join(names)}")
        known = "; ".join(listings)
        problem = f"There is no column {'.'.join(parts)}"
        return QueryError(f"{problem}: {known}." if known else f"{problem}.")


def enclosing_scopes(scope: NameScope | None) -> Iterator[NameScope]:
    """Yield a scope and those that enclose it, the innermost first."""
    while scope:
        yield scope
        scope = scope.outer


def look_up(parts: list[str], scope: NameScope | None) -> Expression | None:
    """Return what a name means in the innermost scope that knows it, and note that in each WITH table on the way."""
    found, passed = None, []
    for level in enclosing_scopes(scope):
        found = level.find(parts)
        if found:
            break
        if level.passed_names is not None:
            passed.append(level.passed_names)
    for names in passed:
        names[tuple(parts)] = found
    return found


def _embedded_field(node: Expression, names: list[str]) -> Expression | None:
    """Follow field names down from a column that holds an embedded model. Return None if one is no field.

    A field that is reached for the first time is added to its source's columns.
    """
    for name in names:
        outer = column_of(node)
        embedded = (
            outer.table_column.table.embedded_column(outer.table_column, name) if outer and outer.table_column else None
        )
        if not (outer and embedded):
            return None
        columns = outer.source.columns
        if not any(column.table_column is embedded for column in columns):
            columns.append(SourceColumn.of(outer.source, embedded))
        node = next(column for column in columns if column.table_column is embedded).node()
    return node
