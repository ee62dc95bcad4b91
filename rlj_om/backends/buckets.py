"""The `buckets` backend, which needs only plain Redis."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands, DocChange, chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Index, Path, TableRecord, column, read_or_none, tokenizer, value_reader
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values.kinds import KINDS
from rlj_om.scripts.constants import EXPIRY
from rlj_om.wire.server import Server

# The bytes of the largest row that a bucket keeps a copy of. For a larger one it has the key and an empty value.
# Copies make a join of small rows faster, but for large rows they would only multiply the table's memory.
MAX_COPY_BYTES = 400
_FIRST_FORMAT_WITH_BOUNDED_COPIES = 3  # the programs that use older tables expect a copy of every row


class BucketStore(Store):
    """A table kept as one hash of rows, with a hash (a bucket) for each parent that lists its children."""

    folder = "rlj:index:"
    expiry = EXPIRY
    expires_natively = False

    def __init__(self, record: TableRecord, server: Server) -> None:
        super().__init__(record, server)
        self._bucket_names = {index: self.bucket_name(index) for index in record.indexes if index.form == "bucket"}
        # For each foreign key: how its buckets' names start, its path, and how to read and spell its value.
        self._buckets = [
            (name, index.paths[0], value_reader(index.paths[0]), KINDS[index.paths[0].kind].text)
            for index, name in self._bucket_names.items()
        ]
        if record.format >= _FIRST_FORMAT_WITH_BOUNDED_COPIES:
            self.max_copy_bytes = MAX_COPY_BYTES
        if record.shape.hashes:
            for shard in self.shards:
                shard.wire["fields_expire"] = True

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        """Return the bucket index for a foreign key, and None for any other column."""
        return Index("bucket", (column.path,)) if table.is_foreign_key(column) else None

    def bucket_name(self, index: Index) -> str:
        """Return how the keys of a foreign key's buckets start, as in `order-by-clientid.`."""
        return f"{self.name.lower()}-by-{index.fields}."

    def copy_prefix(self, index: Index) -> str | None:
        """Return how the names of an index's buckets start, or None if it has none."""
        return self.bucket_name(index) if index.form == "bucket" else None

    def location(self, shard: Shard, key: str) -> str:
        """Describe where a row is, for a message."""
        return f"field {key!r} of {shard.prefix}{keys.ROWS}"

    def fetch_rows_command(self, shard: Shard, row_keys: Sequence[str]) -> tuple[Any, ...]:
        """Return the command that gives these rows' documents."""
        if self.record.shape.hashes:  # without the fields that have expired
            return ("ROWS", shard.packed, *row_keys)
        return ("HMGET", shard.prefix + keys.ROWS, *row_keys)

    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, str]:
        """Return the command that gives one row's document."""
        return ("HGET", shard.prefix + keys.ROWS, key)

    def exists_without_ttl(self, shard: Shard, row_keys: Collection[str]) -> list[tuple[str, ...]]:
        """Return expectations, each with a subject for every key, that show that rows exist and will not expire."""
        rows, deadlines = shard.prefix + keys.ROWS, shard.prefix + self.expiry
        return [("1", "HEXISTS", rows, *row_keys), ("", "ZSCORE", deadlines, *row_keys)]

    def everything(self) -> list[Part]:
        """Return the lookup of all rows."""
        return self.in_key_order()

    def equal_index(self, path: Path) -> Index | None:
        """Return the index that finds rows by this field. A bucket serves only together with a sorted set."""
        ordered = self.index("order", path)
        return ordered and (self.index("bucket", path) or ordered)

    def has_fast_single_row_lookup(self, path: Path) -> bool:
        """Tell whether the field has buckets, from which any one child is quick to take."""
        return bool(self.index("bucket", path))

    def prefetch_part(self, path: Path) -> Part | None:
        """Return the part that looks up this field inside the read script, through buckets if it has them."""
        part, bucket = super().prefetch_part(path), self.index("bucket", path)
        if part and bucket and not self.is_key(path):
            return {**part, "op": "bucket", "bucket": self._bucket_names[bucket]}
        return part

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        """Return the lookup of the rows with any of these values, through buckets if the field has them."""
        part = self.prefetch_part(path)
        # A part is a dict that tells the read script what to look up. `keys` name the buckets, and `tokens` are the
        # same values as the field's sorted set spells them. With `one`, a single row for each value will do.
        if not part or part["op"] != "bucket":
            return super().equal(path, values, one)
        text, token = KINDS[path.kind].text, tokenizer(path)
        parts = [{**part, "keys": list(map(text, chunk)), "one": one} for chunk in chunks(list(values))]
        # The script spells a whole number's token itself, and does so only for a large bucket.
        if path.kind != "int" or not all(value.__class__ is int and 0 <= value < 10**15 for value in values):
            for each, chunk in zip(parts, chunks(list(values)), strict=True):
                each["tokens"] = list(map(token, chunk))
        return parts

    def _copy_of(self, doc: Doc) -> bytes:
        """Return what a bucket holds for a row: its text, or nothing if it is large."""
        return doc.text if len(doc.text) <= self.max_copy_bytes else b""

    def copies_of(self, rows: Mapping[str, Doc]) -> list[tuple[str, str, bytes]]:
        """Return the bucket, key and text of each copy that these rows should have."""
        found, values = [], [doc.data for doc in rows.values()]
        for name, path, _, text in self._buckets:
            parents = zip(column(path, values), rows.items(), strict=True)
            found += [
                (name + text(parent), key, self._copy_of(doc)) for parent, (key, doc) in parents if parent is not None
            ]
        return found

    def write_rows(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add the commands that store or delete these rows and their copies in buckets."""
        prefix, arguments_of = shard.prefix, commands.merged
        table = prefix + keys.ROWS
        # `old` is None for an insert, and `new` is None for a deletion.
        for key, old, new in changes:
            if new:
                arguments_of["HSET", table].extend((key, new.text))
            else:
                arguments_of["HDEL", table].append(key)
            for name, _, read, text in self._buckets:
                new_parent = read(new.data) if new else None
                if old:
                    old_parent = read_or_none(read, old.data)
                    if old_parent is not None and old_parent != new_parent:
                        arguments_of["HDEL", prefix + name + text(old_parent)].append(key)
                if new and new_parent is not None:
                    arguments_of["HSET", prefix + name + text(new_parent)].extend((key, self._copy_of(new)))
