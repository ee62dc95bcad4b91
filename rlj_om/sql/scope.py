"""What the names in a statement mean."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp

from rlj_om.api.expressions import Expr, alias, source_of
from rlj_om.errors import QueryError
from rlj_om.sql.syntax import Tree, only, unsupported, written


def matching(name: str, names: Iterable[str]) -> str | None:
    """The name as it was declared, given it in any letter case."""
    found = [known for known in names if known.casefold() == name.casefold()]
    if len(found) > 1 and name not in found:
        raise QueryError(f"{name} could be {' or '.join(found)}. Write it in the same letter case as one of them.")
    return name if name in found else next(iter(found), None)


@dataclass(eq=False)
class Entry:
    """A table in a FROM clause."""

    name: str
    model: Any
    source: Any  # the model, or an alias of it
    merged: set[str] = field(default_factory=set)  # by USING, with those of an earlier table

    def column(self, path: Sequence[str]) -> Expr | None:
        model, names = self.model, []
        for part in path:
            name = matching(part, model.model_fields) if model else None
            if name is None:
                return None
            names.append(name)
            column = source_of(self.source).column(*names)
            model = column.type.model
        return Expr(column)


class Scope:
    """The tables of one SELECT. A subquery also sees those of the queries round it."""

    def __init__(self, models: Sequence[Any], outer: "Scope | None" = None) -> None:
        self.models = models
        self.outer = outer
        self.entries: list[Entry] = []
        self.results: dict[str, Expr] = {}  # the names given with AS, folded
        self.reach = 0  # the position of the last table that a name has referred to
        self._taken: set[Any] = outer._taken if outer else set()

    def add(self, table: Tree) -> Entry:
        if not isinstance(table, exp.Table) or not isinstance(table.this, exp.Identifier):
            raise unsupported(table, "A subquery, bracket or function in FROM")
        only(table, "this", "alias")
        if table.alias:
            only(table.args["alias"], "this")
        names = sorted({model.__name__ for model in self.models})
        declared = matching(table.name, names)
        found = [model for model in self.models if model.__name__ == declared]
        if not found:
            raise QueryError(f"There is no table {table.name}. The tables are {', '.join(names)}.")
        if len(found) > 1:
            raise QueryError(f"Several models are named {declared}. Choose a module that has only one of them.")
        [model], name = found, table.alias_or_name
        if self.entry(name):
            raise QueryError(f"{name} is in FROM twice. Give one an alias, as in {table.name} AS other.")
        self.entries.append(Entry(name, model, alias(model, name) if model in self._taken else model))
        self._taken.add(model)
        return self.entries[-1]

    def entry(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.name.casefold() == name.casefold()), None)

    def starred(self, star: Tree) -> Entry | None:
        """The table of `table.*`, or None for `*`."""
        only(star, "this", "table")
        only(star.this or star)
        table = star.text("table")
        named = self.entry(table)
        if table and not named:
            raise QueryError(f"{written(star)} names no table in FROM. A table that has an alias goes by that.")
        return named

    def column(self, tree: exp.Column) -> Expr:
        path = [part.name for part in tree.parts]
        scope: Scope | None = self
        while scope:
            if (found := scope.find(path)) is not None:
                return found
            scope = scope.outer
        known = "; ".join(f"{entry.name} has {', '.join(entry.model.model_fields)}" for entry in self.entries)
        hint = " Text goes in single quotes." if len(path) == 1 and tree.this.args.get("quoted") else ""
        raise QueryError(f"There is no column {written(tree)}: {known}.{hint}")

    def find(self, path: Sequence[str]) -> Expr | None:
        """A column, `table.column`, or either followed by the fields of an embedded model."""
        if len(path) > 1 and (named := self.entry(path[0])):
            candidates, path = [named], path[1:]
        else:
            candidates = [entry for entry in self.entries if not matching(path[0], entry.merged)]
            named = None
        found = [(entry, column) for entry in candidates if (column := entry.column(path)) is not None]
        if len(found) > 1:
            choices = " or ".join(f"{entry.name}.{'.'.join(path)}" for entry, _ in found)
            raise QueryError(f"The column {'.'.join(path)} is ambiguous. Write {choices}.")
        for entry, column in found:
            self.reach = max(self.reach, self.entries.index(entry))
            return column
        if len(path) == 1 and not named and path[0].casefold() in self.results:
            self.reach = len(self.entries) - 1
            return self.results[path[0].casefold()]
        return None
