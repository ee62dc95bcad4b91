"""What the names in one SELECT mean."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from rlj_om.errors import QueryError
from rlj_om.statements.syntax.nodes import Expression, FromSource, SelectCore, SourceColumn
from rlj_om.statements.syntax.tree import column_of
from rlj_om.statements.tables import in_any_case, matching

ROWID_NAMES = ("rowid", "_rowid_", "oid")


@dataclass
class VisibleColumn:
    """A column as `*` and a bare name find it. After USING, one stands for those of two tables."""

    names: tuple[str, ...]
    node: Expression
    table: str
    hidden: bool = False  # from `*`


def visible_in(source: FromSource) -> list[VisibleColumn]:
    def hidden(column: SourceColumn) -> bool:
        return column.own.hidden if column.own else source.arguments is not None and column.name in ("json", "root")

    return [VisibleColumn(column.names, column.node(), source.alias, hidden(column)) for column in source.columns]


def named(name: str, columns: list[VisibleColumn]) -> list[VisibleColumn]:
    found = in_any_case(name, columns, lambda c: c.names)
    # Two fields of one model may differ only in case.
    return found if len({column.table for column in found}) > 1 else matching(name, found, lambda c: c.names)


@dataclass(eq=False)
class NameScope:
    core: SelectCore
    outer: NameScope | None
    sources: list[FromSource] = field(default_factory=list)
    visible: list[VisibleColumn] = field(default_factory=list)
    aliases: dict[str, Expression] = field(default_factory=dict)  # the names given with AS, folded
    merged: dict[SourceColumn, Expression] = field(default_factory=dict)  # what `table.*` gives for a column in USING

    def called(self, name: str) -> list[FromSource]:
        return [source for source in self.sources if source.alias.casefold() == name.casefold()]

    def find(self, parts: list[str]) -> Expression | None:
        """Look up a column, `table.column`, or either followed by the fields of an embedded model."""
        in_main = len(parts) > 2 and parts[0].lower() == "main" and any(s.table for s in self.called(parts[1]))
        if in_main:
            parts = parts[1:]
        sources = [source for source in self.called(parts[0]) if source.table or not in_main] if len(parts) > 1 else []
        if sources:
            parts, found = parts[1:], [column for source in sources for column in named(parts[1], visible_in(source))]
        else:
            found = named(parts[0], self.visible)
        if len(parts) > 1:  # only an embedded model has fields. Otherwise the first part names an outer table
            found = [column for column in found if _inside(column.node, parts[1:])]
        if len(found) > 1:
            choices = list(dict.fromkeys(f"{column.table}.{'.'.join(parts)}" for column in found if column.table))
            advice = f"Write {' or '.join(choices)}." if len(choices) > 1 else "Give each table its own alias."
            raise QueryError(f"The column {'.'.join(parts)} is ambiguous. {advice}")
        if found:
            return _inside(found[0].node, parts[1:])
        if len(parts) > 1:
            return None
        aliased = None if sources else self.aliases.get(parts[0].casefold())
        if parts[0].lower() in ROWID_NAMES:
            return self._rowid(parts[0], sources or self.sources, aliased)
        return aliased

    def _rowid(self, name: str, sources: list[FromSource], aliased: Expression | None) -> Expression | None:
        """Return what `rowid` means here. Where SQLite would give a number that we do not have, refuse."""
        numbered = [source for source in sources if source.table or source.arguments is not None]
        if len(numbered) == 1:
            [source] = numbered
            for column in source.columns:
                if column.is_rowid:
                    return column.node()
            raise QueryError(f"There is no column {name}: {source.alias} has no rowid, as its key is not one integer.")
        is_outer_column = any(named(name, scope.visible) for scope in outwards(self.outer))
        if numbered and not (aliased or is_outer_column):
            raise QueryError(f"The column {name} is ambiguous. Write its table's name before it.")
        return aliased

    def missing(self, parts: list[str]) -> QueryError:
        known = "; ".join(
            f"{source.alias or 'a subquery'} has {', '.join(c.names[0] for c in visible_in(source) if not c.hidden)}"
            for source in self.sources
        )
        return QueryError(f"There is no column {'.'.join(parts)}{known and ': '}{known}.")


def outwards(scope: NameScope | None) -> Iterator[NameScope]:
    """Yield a scope and those that enclose it, the innermost first."""
    while scope:
        yield scope
        scope = scope.outer


def _inside(node: Expression, names: list[str]) -> Expression | None:
    for name in names:
        outer = column_of(node)
        own = outer.own.table.inside(outer.own, name) if outer and outer.own else None
        if not (outer and own):
            return None
        columns = outer.source.columns
        if not any(column.own is own for column in columns):
            columns.append(SourceColumn.of(outer.source, own))
        node = next(column for column in columns if column.own is own).node()
    return node
