"""Plain Redis: a hash of rows for each table, and for each parent a hash with copies of its children."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rlj_om.backends import keys
from rlj_om.backends.commands import Change, Commands, chunks
from rlj_om.backends.store import Part, Shard, Store
from rlj_om.schema.document import Doc
from rlj_om.schema.kinds import KINDS
from rlj_om.schema.record import Index, Path, TableRecord, column, leniently, reader, tokenizer
from rlj_om.schema.table import Column, Table
from rlj_om.wire.server import Server


class BucketStore(Store):
    folder = "rlj:index:"
    expiry = "rlj:expiry"
    expires_natively = False

    def __init__(self, record: TableRecord, server: Server) -> None:
        super().__init__(record, server)
        self._buckets = [
            (self.bucket_name(index), reader(index.paths[0]), KINDS[index.paths[0].kind].text)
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

    def fetching(self, shard: Shard, row_keys: Sequence[str]) -> tuple[Any, ...]:
        if self.record.shape.hashes:  # without the fields that have expired
            return ("ROWS", shard.packed, *row_keys)
        return ("HMGET", shard.prefix + keys.ROWS, *row_keys)

    def reading(self, shard: Shard, key: str) -> tuple[str, str, str]:
        return ("HGET", shard.prefix + keys.ROWS, key)

    def putting(self, shard: Shard, key: str, old: Doc | None, new: Doc) -> Sequence[Any]:
        return (b"4", b"HSET", shard.prefix + keys.ROWS, key, new.text)

    def lasting(self, shard: Shard, key: str) -> list[tuple[str, ...]]:
        return [("1", "HEXISTS", shard.prefix + keys.ROWS, key), ("", "ZSCORE", shard.prefix + self.expiry, key)]

    def everything(self) -> list[Part]:
        return self.in_key_order()

    def equal_index(self, path: Path) -> Index | None:
        ordered = self.index("order", path)
        return ordered and (self.index("bucket", path) or ordered)

    def picks_one_quickly(self, path: Path) -> bool:
        return bool(self.index("bucket", path))

    def prefetch(self, path: Path) -> Part | None:
        part, bucket = super().prefetch(path), self.index("bucket", path)
        if part and bucket and not self.is_key(path):
            return {**part, "op": "bucket", "bucket": self.bucket_name(bucket)}
        return part

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        part = self.prefetch(path)
        if not part or part["op"] != "bucket":
            return super().equal(path, values, one)
        text, token = KINDS[path.kind].text, tokenizer(path)
        return [
            {**part, "keys": list(map(text, chunk)), "tokens": list(map(token, chunk)), "one": one}
            for chunk in chunks(list(values))
        ]

    def copies(self, doc: Doc) -> list[str]:
        values = [(name, text, leniently(read, doc.data)) for name, read, text in self._buckets]
        return [name + text(value) for name, text, value in values if value is not None]

    def copies_of(self, rows: Mapping[str, Doc]) -> list[tuple[str, str, bytes]]:
        found, values = [], [doc.data for doc in rows.values()]
        for index in (index for index in self.record.indexes if index.form == "bucket"):
            name, text = self.bucket_name(index), KINDS[index.paths[0].kind].text
            parents = zip(column(index.paths[0], values), rows.items(), strict=True)
            found += [(name + text(parent), key, doc.text) for parent, (key, doc) in parents if parent is not None]
        return found

    def write(self, shard: Shard, changes: list[Change], commands: Commands) -> None:
        prefix = shard.prefix
        removed, added = commands.remove("HDEL", prefix + keys.ROWS), commands.add("HSET", prefix + keys.ROWS)
        for key, _, new in changes:
            if new:
                added += (key, new.text)
            else:
                removed.append(key)
        for name, read, text in self._buckets:
            for key, old, new in changes:
                before = leniently(read, old.data) if old else None
                after = read(new.data) if new else None
                if before is not None and before != after:
                    commands.remove("HDEL", prefix + name + text(before)).append(key)
                if new and after is not None:
                    commands.add("HSET", prefix + name + text(after)).extend((key, new.text))
        super().write(shard, changes, commands)
