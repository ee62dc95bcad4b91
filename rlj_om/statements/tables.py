"""Presents models as SQL tables, and finds tables and columns by name."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

from rlj_om.api.expressions.sources import alias, source_of, table_of
from rlj_om.api.expressions.terms import Expr
from rlj_om.api.registry import all_models, is_base
from rlj_om.api.rows import UniqueNames
from rlj_om.errors import QueryError
from rlj_om.statements import types

T = TypeVar("T")


def in_any_case(name: str, items: Iterable[T], names: Callable[[T], Sequence[str]]) -> list[T]:
    """Return the items that have this name in any letter case. `names` gives an item's names."""
    folded = name.casefold()
    return [item for item in items if any(candidate.casefold() == folded for candidate in names(item))]


def matching(name: str, items: Iterable[T], names: Callable[[T], Sequence[str]]) -> list[T]:
    """Return the items that have this name exactly or, if there are none, in any letter case."""
    found = in_any_case(name, items, names)
    if len(found) <= 1:
        return found
    return [item for item in found if name in names(item)] or found


def number_duplicates(names: list[str]) -> Iterator[str]:
    """Number the names that repeat an earlier one in any letter case, as SQLite does: id, ID:1."""
    return map(UniqueNames(first=1, fold=str.casefold), names)


class TableColumn:
    """A model's field as a SQL column. A `path` of several names leads into an embedded model."""

    def __init__(self, table: "ModelTable", path: tuple[str, ...]) -> None:
        field = table_of(table.model).source.column(*path)
        self.table = table
        self.path = path
        self.names = tuple(dict.fromkeys((field.sql_name, path[-1]))) if len(path) == 1 else (".".join(path),)
        self.name = self.names[0]
        self.sqlite_name = self.name  # in SQLite
        self.nullable = field.nullable
        self.embedded = None if field.many else field.type.model
        self.type = types.JSON if field.many else types.of_class(field.type.python, field.kind.name, field.path.fold)
        options, key = field.options, table_of(table.model).key.names
        self.unique = options.unique or path == key
        self.hidden = len(path) > 1 or self.name == "_rowid_"  # from `*`
        self.parent = None
        if len(path) == 1 and options.foreign_key is not None:
            self.parent = table_of(table.model).reference(field).parent.model
        self.indexed = bool(self.unique or self.parent or options.index or options.sortable)
        self.leads_an_index = self.is_indexed_after(set())

    @property
    def is_declared_as_category(self) -> bool:
        """Whether its type, a foreign key, a rollup or its place in an index suggests that many rows share a value."""
        python = table_of(self.table.model).source.column(*self.path).type.python
        has_few_values = self.type.kind in ("bool", "date") or (isinstance(python, type) and issubclass(python, Enum))
        # One groups by a rollup's fields, and the fields before an index's last are those within which it sorts.
        leading_fields = [*(by for by, _ in self.table.rollups), *(paths[:-1] for paths in self.table.compound_indexes)]
        return has_few_values or bool(self.parent) or any(self.path in paths for paths in leading_fields)

    def is_indexed_after(self, fixed: set[tuple[str, ...]]) -> bool:
        """Say whether an index has this column first, or after only fields whose paths are among `fixed`."""
        having_it = [paths for paths in self.table.compound_indexes if self.path in paths]
        return self.indexed or any(set(paths[: paths.index(self.path)]) <= fixed for paths in having_it)

    def of(self, model: Any) -> Expr:
        """Return the query API's expression for this column, on the model or on an alias of it."""
        return Expr(source_of(model).column(*self.path))


class ModelTable:
    """A model as a SQL table."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = table_of(model).sql_name
        self.names = (self.name, model.__name__)
        self._appearances = [model]
        self._embedded: dict[tuple[str, ...], TableColumn] = {}

    @cached_property
    def columns(self) -> list[TableColumn]:
        """The table's columns, in the order of the model's fields."""
        columns = [TableColumn(self, (name,)) for name in table_of(self.model).completed.model_fields]
        for column, name in zip(columns, number_duplicates([column.name for column in columns]), strict=True):
            column.sqlite_name = name
        return columns

    @cached_property
    def key(self) -> list[TableColumn]:
        """The columns of the primary key."""
        return [column for column in self.columns if column.path[0] in table_of(self.model).key.names]

    @cached_property
    def rowid(self) -> TableColumn | None:
        """The primary key, where it is one integer."""
        return self.key[0] if [column.type.kind for column in self.key] == ["int"] else None

    @cached_property
    def compound_indexes(self) -> list[list[tuple[str, ...]]]:
        """For each index on several fields, the paths of those fields in order. A composite primary key is one."""
        table = table_of(self.model)
        declared = [[path.steps for path in index.paths] for index in table.meta_indexes if index.form == "compound"]
        return [*declared, [(name,) for name in table.key.names]] if len(table.key.names) > 1 else declared

    @cached_property
    def rollups(self) -> list[list[set[tuple[str, ...]]]]:
        """For each rollup, the paths of the fields that it groups by, and of those that it sums."""
        return [[{path.steps for path in paths} for paths in fields] for fields in table_of(self.model).rollup_fields]

    def is_identified_by(self, columns: Sequence[TableColumn]) -> bool:
        """Say whether no two rows have the same values in these columns, which hold a unique field or the whole key."""
        return any(column.unique for column in columns) or (bool(self.key) and set(self.key) <= set(columns))

    def has_index_in_order(self, columns: Sequence[TableColumn]) -> bool:
        """Say whether an index has the rows by the last column, among those with equal values in the others."""
        *fixed, last = columns
        if not fixed:
            return last.leads_an_index
        for paths in self.compound_indexes:
            if last.path in paths and all(column.path in paths[: paths.index(last.path)] for column in fixed):
                return True
        return False

    def has_totals(self, by: Collection[TableColumn], summed: Collection[TableColumn]) -> bool:
        """Say whether the counts of groups `by` some columns, and their sums of `summed`, can be had without the rows.

        A rollup (stored totals by group) will do if it groups by at least those columns and has the sums. An index that
        begins with just those columns gives only counts, and so the sums of no other column.
        """
        grouping, needed = {column.path for column in by}, {column.path for column in (*by, *summed)}
        if any(grouping <= own_by and needed <= own_by | own_summed for own_by, own_summed in self.rollups):
            return True
        indexes = [*([column.path] for column in by if column.indexed), *self.compound_indexes]
        return needed == grouping and any(set(paths[: len(grouping)]) == grouping for paths in indexes)

    def appearance(self, number: int) -> Any:
        """Return the model for 0, and otherwise an alias of it. Aliases are kept, so that cached plans are found."""
        while len(self._appearances) <= number:
            self._appearances.append(alias(self.model, f"{self.model.__name__}{len(self._appearances) + 1}"))
        return self._appearances[number]

    def embedded_column(self, column: TableColumn, name: str) -> TableColumn | None:
        """Return the column for a field of the embedded model that `column` holds, or None if there is none."""
        for field in matching(name, column.embedded.model_fields if column.embedded else (), lambda field: (field,)):
            path = (*column.path, field)
            return self._embedded.get(path) or self._embedded.setdefault(path, TableColumn(self, path))
        return None


def _table_for(model: Any) -> ModelTable:
    """Return a model's SQL table, which is made on first use."""
    state = vars(table_of(model))  # so that it is worked out once, and goes when the model does
    found: ModelTable = state.get("in_sql") or state.setdefault("in_sql", ModelTable(model))
    return found


class TableDirectory:
    """The tables that a statement may name: those of the models given, or else of all that are defined."""

    def __init__(self, models: Iterable[Any] | None, namespaces: Callable[[], list[dict[str, Any]]] = list) -> None:
        chosen = all_models(bases=True) if models is None else models
        self._nameable = [_table_for(model) for model in dict.fromkeys(chosen)]
        # A base class may have rows of its own, so it can be named. Most have none, so it is listed only if given.
        self.all = [table for table in self._nameable if models is not None or not is_base(table.model)]
        self.found: dict[str, ModelTable] = {}  # what `find` has given for each name
        self._namespaces = namespaces  # the caller's variables, which settle a name that several models have
        self._caller_variable_ids: list[set[int]] | None = None

    def named(self, name: str) -> list[ModelTable]:
        """Return the tables that a name may mean. Of several, prefer models that the caller's variables hold."""
        found = matching(name, self._nameable, lambda table: table.names)
        found = [table for table in found if not is_base(table.model)] or found
        if len(found) > 1 and self._caller_variable_ids is None:
            self._caller_variable_ids = [set(map(id, list(namespace.values()))) for namespace in self._namespaces()]
        for variable_ids in self._caller_variable_ids or ():
            found = [table for table in found if id(table.model) in variable_ids] or found
        return found

    def find(self, name: str) -> ModelTable:
        """Return the one table that a name means, or raise QueryError."""
        found = self.named(name)
        if not found:
            names = ", ".join(sorted({table.name for table in self.all if not is_base(table.model)}))
            known = f"The tables are {names}." if names else "Import the module with your models first."
            raise QueryError(f"There is no table {name}. {known}")
        if len(found) > 1:
            names = " and ".join(sorted(f"{table.model.__module__}.{table.model.__qualname__}" for table in found)[:5])
            raise QueryError(f"Several models are named {name}: {names}. Choose with models=, or set Meta.table_name.")
        self.found[name] = found[0]
        return found[0]
