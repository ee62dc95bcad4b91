"""A cached table as the planner sees it: rows by key, by the value of an indexed field, or all of them."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from msgspec.structs import replace

from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import parse_page
from rlj_om.backends.store import Shard, Store
from rlj_om.cache.shared_rows import SharedRow, documents_of, model_copier, shareable_fields
from rlj_om.schema.documents.codec import Codec, UnreadableDocument
from rlj_om.schema.records.document import join_page
from rlj_om.schema.records.record import Index, Path
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds


def indexed_paths(store: Store, table: Table) -> list[Path]:
    """List the fields by which a copy finds rows: those by which the server does, other than the primary key."""
    if not store.reads_as_indexed(table):
        return []
    paths = dict.fromkeys(index.paths[0] for index in store.record.indexes if len(index.paths) == 1)
    has_tokens = [path for path in paths if kinds.KINDS[path.kind].token and not path.equals]
    return [path for path in has_tokens if store.equal_index(path) and not store.is_key(path)]


class SharedFieldsParser:
    """The parser of a step that reads only shareable fields, and so can take the rows that a copy has parsed."""

    def __init__(self, parse: Callable[[bytes], list[Any]]) -> None:
        self._parse = parse

    def __call__(self, page: bytes) -> list[Any]:
        return self._parse(page)


class ModelParser:
    """The parser of a step that returns models. It can also make them from the rows that a copy has parsed."""

    def __init__(self, stored: Store, table: Table) -> None:
        self._load = stored.loader(table)
        self._store = stored
        self._copy_values = model_copier(stored, table)

    def __call__(self, page: bytes) -> list[Any]:
        return self._load(page)

    def from_shared(self, rows: list[Any]) -> list[Any]:
        """Return a new model for each of these shared rows."""
        models = self._copy_values(rows) if self._copy_values else None
        if models is not None:
            return models
        try:
            return self._load(join_page(documents_of(rows))) if rows else []
        except UnreadableDocument:  # parsed again, to name the row
            return parse_page(self._store, join_page(documents_of(rows)), self._load)

    def in_place_of_shared(self, rows: list[Any]) -> list[Any]:
        """Do as `from_shared` does, for rows of which some may be models already, or None."""
        shared = [row for row in rows if isinstance(row, SharedRow)]
        if len(shared) == len(rows):
            return self.from_shared(rows)
        models = iter(self.from_shared(shared))
        return [next(models) if isinstance(row, SharedRow) else row for row in rows]


class MemoryStore(Store):
    """The lookups that a table's copy serves. It has the shards and the codec of the table on the server."""

    is_in_memory = True
    prefers_scan_to_child_lookups = True  # the processor's caches make rows quicker to take in their own order

    def __init__(self, stored: Store, table: Table) -> None:
        super().__init__(replace(stored.record, indexes=()), stored.server)
        self.stored = stored
        self.shards, self.document_form = stored.shards, stored.document_form
        self.shareable = shareable_fields(stored, table)
        self._indexed = set(indexed_paths(stored, table))

    def codec(self, table: Table) -> Codec:
        return self.stored.codec(table)

    def loader(self, table: Table) -> ModelParser:
        return ModelParser(self.stored, table)

    def projector(self, table: Table, names: set[str]) -> Callable[[bytes], list[Any]]:
        parse = super().projector(table, names)
        return SharedFieldsParser(parse) if names <= self.shareable else parse

    def has_fast_single_row_lookup(self, path: Path) -> bool:
        return path in self._indexed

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
        if path not in self._indexed and self.is_key(path):
            return self.by_key(values)
        return [{"op": "equal", "path": path, "values": values, "one": one}]

    def prefetch_part(self, path: Path) -> None:
        return None

    def equality_command_builder(self, path: Path) -> None:
        return None

    def location(self, shard: Shard, key: str) -> str:
        """Describe where the row is on the server, for a message."""
        return self.stored.location(shard, key)

    def _refuse_command(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("Commands are made by the table's store on the server.")

    fetch_rows_command = read_row_command = exists_without_ttl = write_rows = _refuse_command
