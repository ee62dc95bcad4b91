"""The results of `select()`, `values()` and `only()`, made from selected tuples."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from rlj_om.api.connection import catalog_of
from rlj_om.api.rows import Fields, UniqueNames, row_type
from rlj_om.api.writes import changes, one_row
from rlj_om.errors import ConflictError, QueryError
from rlj_om.expr.compile import column_getter
from rlj_om.expr.nodes import Aggregate, ScalarCall, Term
from rlj_om.schema.records.table_identity import TableIdentity
from rlj_om.schema.tables.table import Column, Source, Table
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Op
from rlj_om.write.origins import refuse_other_server, refuse_other_tenant


def model_dumps(rows: list[Any]) -> list[Any]:
    """Turn rows that each hold one model into that model's `model_dump()`."""
    return [model.model_dump() for (model,) in rows]


def _attribute(item: Term | Source, position: int) -> str:
    """Return the name that a selected item without a label has in a named tuple."""
    if isinstance(item, Column):
        return "__".join(item.names)
    if isinstance(item, Source):
        return (item.name if item.name.isidentifier() else item.table.name).lower()
    return item.function.name if isinstance(item, Aggregate | ScalarCall) else f"column_{position}"


def named_tuple_maker(labels: Sequence[str | None], items: Sequence[Term | Source]) -> Callable[[list[Any]], list[Any]]:
    """Return a function that makes named tuples of rows. Of two items that want one name, a labelled one gets it."""
    names = [label or _attribute(items[position], position + 1) for position, label in enumerate(labels)]
    if len(set(names)) < len(names):
        make_unique = UniqueNames("_")
        labelled_first = sorted(range(len(names)), key=lambda position: not labels[position])
        for position in labelled_first:
            names[position] = make_unique(names[position])
    row_class = row_type(tuple(names))
    return lambda rows: list(map(row_class, rows))


class DictMaker:
    """Turns selected tuples into dicts with these names, made unique."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(map(UniqueNames(), names))

    def __call__(self, rows: list[Any]) -> list[Any]:
        return [dict(zip(self.names, row, strict=True)) for row in rows]


class Partial(Fields):
    """A row with only some of its fields. It can be updated, but not saved."""

    __slots__ = ("_read_from", "_shape", "_title")

    def __init__(self, shape: "PartialMaker", read_from: TableIdentity) -> None:
        self._read_from = read_from
        self._shape = shape
        self._title = f"Partial{shape.table.name}"

    def __getattr__(self, name: str) -> Any:
        return self._shape.table.key.of(self) if name == "pk" else super().__getattr__(name)

    def _update(self, fields: dict[str, Any]) -> Op[None]:
        """Read the whole row and update it, unless a field that is set has changed since this was read."""
        table, loaded = self._shape.table, self._shape.columns
        refuse_other_tenant(table, self._read_from.prefix, table.prefix)
        row = yield from one_row.read_again(table.model, self.pk)
        refuse_other_server(table, self._read_from, row._birth)
        intent = changes.update(row, fields)
        for name, column in loaded.items():
            if _touches(column, intent.watched) and column_getter(column)(row) != vars(self)[name]:
                message = f"{column} changed after it was read. Read it again, or compute it in place."
                raise ConflictError(message, **intent.about(str(column.path)), stale=True)
        yield from changes.write_intents(intent)
        for name, column in loaded.items():
            if _touches(column, intent.assignments):
                self._set(name, column_getter(column)(row))

    def update(self, /, **fields: Any) -> None:
        """Write these fields, as a whole row's `update` does."""
        run(self._update(fields))

    async def aupdate(self, /, **fields: Any) -> None:
        """Do as `update` does, without blocking the event loop."""
        await arun(self._update(fields))

    def save(self, *_arguments: Any, **_options: Any) -> NoReturn:
        """Raise QueryError, since a row that lacks fields cannot be saved."""
        raise QueryError("A row from only() lacks fields, so it cannot be saved. Use update(), or read it whole.")

    asave = save


def _touches(column: Column, written: Iterable[Column]) -> bool:
    """Say whether the column is one of those, or holds one, or is inside one."""
    return any(all(a == b for a, b in zip(column.names, other.names, strict=False)) for other in written)


class PartialMaker:
    """Turns selected tuples into Partials. With `relations`, a tuple ends in the model that holds those."""

    def __init__(self, table: Table, columns: dict[str, Column], relations: Sequence[str] = ()) -> None:
        self.table = table
        self.columns = columns
        self.relations = relations

    def __call__(self, rows: list[Any]) -> list[Any]:
        """Return a Partial for each tuple. Each notes the table, tenant and server that it was read from."""
        catalog = catalog_of(self.table)
        # There is no store if the table's record has just changed. Its id is then not known, and is given as 0.
        store = catalog.bound_stores.get(self.table)
        read_from = store.identity if store else TableIdentity(0, self.table.prefix, catalog.server.database)
        return [self._partial(row, read_from) for row in rows]

    def _partial(self, row: tuple[Any, ...], read_from: TableIdentity) -> Partial:
        partial = Partial(self, read_from)
        for name, value in zip(self.columns, row, strict=False):
            partial._set(name, value)
        for name in self.relations:
            vars(partial)[name] = vars(row[-1])[name]
        return partial
