"""Stores rows on `search`, as RedisJSON documents under redis-om's keys, and defines their RediSearch index."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from rlj_om.backends import feed, keys
from rlj_om.backends.commands import Commands, DocChange
from rlj_om.backends.search.fields import (
    accepts_value,
    indexed_steps,
    indexed_values,
    is_tag,
    json_path,
    search_fields_of,
    searchable,
)
from rlj_om.backends.search.lookups import SearchLookups
from rlj_om.backends.store import Shard
from rlj_om.errors import StorageError
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import (
    Data,
    Index,
    Path,
    Rule,
    TableRecord,
    stored_index_name,
    tokenizer,
)
from rlj_om.schema.records.vectors import is_measurable, option
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.scripts.constants import EXPIRING, JSON_TYPE
from rlj_om.wire.server import Server


def spell_expiry_member(key: str, entries: list[tuple[str, str]]) -> str:
    """Return the member of the sorted set of deadlines for a row's key and its index entries."""
    return f"{key}\0{document.dumps(entries).decode()}"


def parse_expiry_member(member: str) -> tuple[str, list[tuple[str, str]]]:
    """Split a member of any store's set of deadlines into the row's key and the entries that must go with it."""
    key, _, entries = member.partition("\0")
    return key, [(name, entry) for name, entry in document.loads(entries or "[]")]


class SearchStore(SearchLookups):
    """A table whose rows are RedisJSON documents, which other libraries may read and write too."""

    folder = "rlj:sorted:"
    expiry = EXPIRING
    shares_rows = expires_natively = True
    row_type = JSON_TYPE
    has_vectors = True
    has_partitions = False
    document_form = "shared"
    prefers_scan_to_child_lookups = True

    def __init__(self, record: TableRecord, server: Server) -> None:
        super().__init__(record, server)
        self.row_key_prefix, self.row_key_suffix = record.row_affixes
        self._vectors = [index for index in record.indexes if index.form == "vector"]
        self.shards[0].wire |= {
            "row_prefix": self.row_key_prefix,
            "row_suffix": self.row_key_suffix,
            "search_index": record.search_index_name,
        }
        if not (self.key_path.composite or record.key_names):  # for the rows that have it only in their key's name
            self.shards[0].wire |= {"key_field": self.key_path.steps[0], "key_is_integer": self.key_kind is kinds.INT}
            if self.key_kind is kinds.TEXT:
                self.shards[0].wire["key_is_text"] = True
        if by_key := self.index("order", self.key_path):
            self.shards[0].wire["key_set"] = self.set_name(by_key)
        if record.nested_prefixes:
            self.shards[0].wire["nested_prefixes"] = record.nested_prefixes
        if self.adds_to_feed:
            self.shards[0].wire["feed_has_expiry"] = True

    @classmethod
    def index_name(cls, record: TableRecord) -> str:
        """Return the name of the record's RediSearch index, which changes with the index's definition."""
        definition = " ".join([*map(stored_index_name, search_fields_of(record.indexes)), *record.nested_prefixes])
        return f"{record.prefix}rlj:search:{hashlib.sha256(definition.encode()).hexdigest()[:8]}"

    @property
    def all_rows_index(self) -> str:
        return self.record.search_index_name

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        """Return the RediSearch field for a column, or None if RediSearch could miss a match in it."""
        vectors = column.options.vector_options
        if vectors:
            return Index("vector", (column.path,), vectors.schema)
        return Index("search", (column.path,)) if searchable(column.path) else None

    def _create_command_start(self, name: str, kind: str, *conditions: str) -> list[str]:
        """Return FT.CREATE up to its schema, for this table's keys of type `kind` that meet the FILTER conditions."""
        quoted = (prefix.replace("\\", "\\\\").replace('"', '\\"') for prefix in self.record.nested_prefixes)
        admitted = " && ".join([*(f'!startswith(@__key, "{prefix}")' for prefix in quoted), *conditions])
        chosen = ["PREFIX", "1", self.row_key_prefix, *(["FILTER", admitted] if admitted else [])]
        return ["FT.CREATE", name, "ON", kind, *chosen, "NOOFFSETS", "NOFREQS", "STOPWORDS", "0"]

    def create_index_commands(self, name: str) -> list[list[str]]:
        """Return the FT.CREATE command for the record's index, under this name."""
        command = [
            *self._create_command_start(name, "JSON"),
            "SCHEMA",
            f"$.{document.OURS}",
            "AS",
            "ours",
            "TAG",
            "INDEXMISSING",
        ]
        for index in search_fields_of(self.record.indexes):
            path = index.paths[0]
            command += [json_path(indexed_steps(index)), "AS", stored_index_name(index)]
            if index.form == "vector":
                command += index.options.split()
            else:
                command += ["TAG", "CASESENSITIVE", "INDEXEMPTY"] if is_tag(path) else ["NUMERIC"]
                command += ["INDEXMISSING"] if path.defaults else []
        return [command]

    def deferrable_indexes(self, wanted: Collection[Index], rules: Collection[Rule]) -> list[Index]:
        """Return the new RediSearch fields that can wait, because a sorted set finds our own rows as fast.

        RediSearch can add a field only by indexing every row anew.
        """
        record, constrained = self.record, {rule.paths for rule in rules}
        new = [index for index in search_fields_of(wanted) if index not in record.indexes]
        served = all(Index("order", index.paths) in wanted and index.paths not in constrained for index in new)
        rebuilt_anyway = self.index_name(record) != record.search_index_name or not set(
            search_fields_of(record.indexes)
        ) <= set(wanted)
        return new if served and not rebuilt_anyway else []

    def unindexable_field(self, text: bytes) -> Path | None:
        """Return the field, if any, for which RediSearch leaves this document out of the index."""
        data = document.loads(text)
        for index in search_fields_of(self.record.indexes):
            if not all(accepts_value(index, value) for value in indexed_values(index, data)):
                return index.paths[0]
        return None

    def _check_vectors(self, key: str, doc: Doc) -> None:
        """Raise StorageError if a document has a vector that RediSearch could not index or compare."""
        for index in self._vectors:
            for vector in indexed_values(index, doc.data):
                if not (accepts_value(index, vector) and is_measurable(index, vector)):
                    raise StorageError(
                        f"{self.name}.{index.fields} of {self.name} {key} must be {option(index, 'DIM')} numbers that "
                        f"fit {option(index, 'TYPE')}, and for COSINE not all zero. Use None where there is no vector."
                    )

    def location(self, shard: Shard, key: str) -> str:
        """Return the Redis key of a row."""
        return self.row_key_prefix + key + self.row_key_suffix

    def key_set_member(self, name: bytes) -> bytes | None:
        """Return a row's member in the sorted set of primary keys, from its Redis key, or None if that is no row's."""
        text = name.decode(errors="replace")
        if not text.endswith(self.row_key_suffix) or text.startswith(self.record.nested_prefixes):
            return None
        key = text.removeprefix(self.row_key_prefix).removesuffix(self.row_key_suffix)
        value = keys.value_of_row_key(self.key_kind, self.record.key_names, key)
        return None if value is None else f"{tokenizer(self.key_path)(value)}\0{key}".encode()

    def fetch_rows_command(self, shard: Shard, row_keys: Sequence[str]) -> tuple[Any, ...]:
        """Return the command, for lua/maintenance/commands.lua, that gives these rows' documents."""
        return ("ROWS", shard.packed, *(self.location(shard, key) for key in row_keys))

    def expectation(self, shard: Shard, key: str, doc: Doc) -> tuple[Any, ...]:
        """Return the command that stops a script unless the row is still this document."""
        return ("EXPECT", doc.text, "ROW", self.location(shard, key), shard.packed)

    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, Any]:
        """Return the command that gives one row's document. `ROW` asks the script to put it together."""
        name = self.row_key_prefix + key + self.row_key_suffix
        return ("ROW", name, shard.packed) if self.record.nested_prefixes else ("JSON.GET", name, ".")

    def exists_without_ttl(self, shard: Shard, row_keys: Collection[str]) -> list[tuple[str, ...]]:
        """Return expectations, each with a subject for every key, that show that rows exist and will not expire."""
        names = []
        for key in row_keys:
            name = self.row_key_prefix + key + self.row_key_suffix
            # A key inside another table's prefix is no row of this one, so one that never exists takes its place.
            names.append(shard.prefix + "rlj:a" if name.startswith(self.record.nested_prefixes) else name)
        return [(self.row_type, "TYPE", *names), ("-1", "PTTL", *names)]

    def is_indexed(self, doc: Doc) -> bool:
        """Tell whether the row has our mark, and so is in the sorted sets."""
        return document.OURS_MARK in doc.text or document.OURS in doc.data

    def expiry_member(self, key: str, doc: Doc) -> str:
        """Return a row's member in the sorted set of deadlines: its key, NUL and its index entries as JSON."""
        # Redis removes the row itself, so what else must go has to be written down.
        return spell_expiry_member(key, self.entries(key, doc))

    def write_rows(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add the commands that store or delete these rows, and give Redis each deadline that it lacks."""
        # `nested_prefixes` has the prefixes of other tables inside this one's, and `clears_ttl` marks a write that
        # clears the row's time to live.
        for key, old, new in changes:
            name = self.row_key_prefix + key + self.row_key_suffix
            if name.startswith(self.record.nested_prefixes):
                raise StorageError(f"{self.name} cannot have the key {key!r}: {name} is inside another table's prefix.")
            if not new:
                commands.add("DEL").append(name)
            else:
                self._store_row(name, key, old, new, commands)
                if new.deadline and not (new.clears_ttl or (old and old.deadline == new.deadline)):
                    commands.add("PEXPIREAT", name).append(str(new.deadline))

    def _store_row(self, name: str, key: str, old: Doc | None, new: Doc, commands: Commands) -> None:
        """Add the commands that store one row at the Redis key `name`.

        A document is replaced whole. `old` is for the override in hash_rows.py, which must remove a hash's lost fields.
        """
        if self._vectors:
            self._check_vectors(key, new)
        if new.clears_ttl:  # a time to live outlasts a write, but not the key
            commands.add("DEL").append(name)
        commands.merged[("JSON.MSET",)].extend((name, b"$", new.text))

    def write(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add all the commands for these changes, after those that tell the feed of rows which have expired."""
        if self.adds_to_feed:
            feed.add_deletes_of_expired_rows(shard.prefix, changes, commands)
        super().write(shard, changes, commands)

    def _in_stored_form(self, raw: Data) -> Data:
        """Return a document's members in the form that is shared with redis-om."""
        # Parsing a number again may move it again, so those that could move get exact copies.
        uncopied = [k for k in raw if not (document.is_bookkeeping(k) or document.has_copy(raw, k))]
        return document.shared_form(raw, uncopied)
