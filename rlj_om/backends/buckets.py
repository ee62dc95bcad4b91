"""Plain Redis: a hash of rows for each table, and for each parent a hash with copies of its children."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.commands import FOUR, THREE, Move, Steps, chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Index, Path, TableRecord, column, read_or_none, tokenizer, value_reader
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values.kinds import KINDS
from rlj_om.scripts.constants import EXPIRY
from rlj_om.wire.server import Server


class BucketStore(Store):
    folder = "rlj:index:"
    expiry = EXPIRY
    expires_natively = False

    def __init__(self, record: TableRecord, server: Server) -> None:
        super().__init__(record, server)
        self._buckets = [
            (self.bucket_name(index), index.paths[0], value_reader(index.paths[0]), KINDS[index.paths[0].kind].text)
            for index in record.indexes
            if index.form == "bucket"
        ]
        for shard in self.shards if record.shape.hashes else ():
            shard.wire["fields_expire"] = True

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        return Index("bucket", (column.path,)) if table.is_foreign_key(column) else None

    def bucket_name(self, index: Index) -> str:
        """How the keys of a foreign key's buckets start, as in `order-by-clientid.`."""
        return f"{self.name.lower()}-by-{index.fields}."

    def copy_prefix(self, index: Index) -> str | None:
        return self.bucket_name(index) if index.form == "bucket" else None

    def location(self, shard: Shard, key: str) -> str:
        return f"field {key!r} of {shard.prefix}{keys.ROWS}"

    def fetch_rows_command(self, shard: Shard, row_keys: Sequence[str]) -> tuple[Any, ...]:
        if self.record.shape.hashes:  # without the fields that have expired
            return ("ROWS", shard.packed, *row_keys)
        return ("HMGET", shard.prefix + keys.ROWS, *row_keys)

    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, str]:
        return ("HGET", shard.prefix + keys.ROWS, key)

    def exists_without_ttl(self, shard: Shard, key: str) -> list[tuple[str, ...]]:
        return [("1", "HEXISTS", shard.prefix + keys.ROWS, key), ("", "ZSCORE", shard.prefix + self.expiry, key)]

    def everything(self) -> list[Part]:
        return self.in_key_order()

    def equal_index(self, path: Path) -> Index | None:
        ordered = self.index("order", path)
        return ordered and (self.index("bucket", path) or ordered)

    def has_fast_single_row_lookup(self, path: Path) -> bool:
        return bool(self.index("bucket", path))

    def prefetch_part(self, path: Path) -> Part | None:
        part, bucket = super().prefetch_part(path), self.index("bucket", path)
        if part and bucket and not self.is_key(path):
            return {**part, "op": "bucket", "bucket": self.bucket_name(bucket)}
        return part

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        part = self.prefetch_part(path)
        if not part or part["op"] != "bucket":
            return super().equal(path, values, one)
        text, token = KINDS[path.kind].text, tokenizer(path)
        return [
            {**part, "keys": list(map(text, chunk)), "tokens": list(map(token, chunk)), "one": one}
            for chunk in chunks(list(values))
        ]

    def copies_of(self, rows: Mapping[str, Doc]) -> list[tuple[str, str, bytes]]:
        found, values = [], [doc.data for doc in rows.values()]
        for name, path, _, text in self._buckets:
            parents = zip(column(path, values), rows.items(), strict=True)
            found += [(name + text(parent), key, doc.text) for parent, (key, doc) in parents if parent is not None]
        return found

    def steps(self, shard: Shard, rows: Sequence[Move]) -> Steps:
        prefix = shard.prefix
        put, delete = ("HSET", table := prefix + keys.ROWS), ("HDEL", table)
        steps: Steps = []
        for key, old, new, _changed in rows:
            pair = (key, new.text) if new else ()
            steps += (FOUR, put, pair) if new else (THREE, delete, (key,))
            for name, _, read, text in self._buckets:
                after = read(new.data) if new else None
                if old and (before := read_or_none(read, old.data)) is not None and before != after:
                    steps += (THREE, ("HDEL", prefix + name + text(before)), (key,))
                if after is not None:
                    steps += (FOUR, ("HSET", prefix + name + text(after)), pair)
        return self.sets.move(prefix, rows, steps)
