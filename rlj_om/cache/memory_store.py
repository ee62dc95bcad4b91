"""A cached table as the planner sees it: rows by key, by the value of an indexed field, or all of them."""

from collections.abc import Callable, Collection, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NoReturn
from uuid import UUID

from msgspec.structs import replace

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Store
from rlj_om.compat import core_schemas
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.records.record import Index, Path
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds

_IMMUTABLE = (int, float, bool, str, bytes, Decimal, date, datetime, time, timedelta, UUID)


def indexed_paths(store: Store, table: Table) -> list[Path]:
    """List the fields by which a copy finds rows: those by which the server does, other than the primary key."""
    if not store.reads_as_indexed(table):
        return []
    paths = dict.fromkeys(index.paths[0] for index in store.record.indexes if len(index.paths) == 1)
    has_tokens = [path for path in paths if kinds.KINDS[path.kind].token and not path.equals]
    return [path for path in has_tokens if store.equal_index(path) and not store.is_key(path)]


def shareable_fields(store: Store, table: Table) -> set[str]:
    """Name the fields whose values can be parsed once for all callers, since nobody can change them."""
    simple, types = core_schemas.simple_fields(table.completed), table.codec.types
    names = {name for name in simple if any(types[name].python is cls for cls in _IMMUTABLE)}
    return names if names >= set(table.key.names) and store.reads_as_indexed(table) else set()


class SharedFieldsParser:
    """The parser of a step that reads only shareable fields, and so can take the rows that a copy has parsed."""

    def __init__(self, parse: Callable[[bytes], list[Any]]) -> None:
        self._parse = parse

    def __call__(self, page: bytes) -> list[Any]:
        return self._parse(page)


class MemoryStore(Store):
    """The lookups that a table's copy serves. It has the shards and the codec of the table on the server."""

    is_in_memory = True

    def __init__(self, stored: Store, table: Table) -> None:
        super().__init__(replace(stored.record, indexes=()), stored.server)
        self.stored = stored
        self.shards, self.document_form = stored.shards, stored.document_form
        self.shareable = shareable_fields(stored, table)
        self._indexed = indexed_paths(stored, table)

    def codec(self, table: Table) -> Codec:
        return self.stored.codec(table)

    def projector(self, table: Table, names: set[str]) -> Callable[[bytes], list[Any]]:
        parse = super().projector(table, names)
        return SharedFieldsParser(parse) if names <= self.shareable else parse

    def reads_as_indexed(self, table: Table) -> bool:
        """Return False, since a copy's indexes only name rows, and give no counts or ranks."""
        return False

    def everything(self) -> list[Part]:
        return [{"op": "scan"}]

    def by_key(self, values: Iterable[Any]) -> list[Part]:
        return [{"op": "get", "keys": list(map(self.key_text, values))}]

    def equal_index(self, path: Path) -> Index | None:
        return Index("order", (path,)) if path in self._indexed else None

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        if self.is_key(path):
            return self.by_key(values)
        return [{"op": "equal", "path": path, "values": values, "one": one}]

    def prefetch_part(self, path: Path) -> None:
        return None

    def equality_command_builder(self, path: Path) -> None:
        return None

    def _refuse_command(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("Commands are made by the table's store on the server.")

    location = fetch_rows_command = read_row_command = exists_without_ttl = write_rows = _refuse_command
