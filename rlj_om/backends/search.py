"""RedisJSON rows under redis-om's keys, found through RediSearch.

RediSearch serves equality and numeric ranges, on the real fields, so it sees what any writer stores.
What it cannot do exactly (order, prefixes, words, places, intervals) uses our sorted sets, together
with a query for the rows that lack our mark and so are not in them.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from rlj_om.backends.store import Change, Commands, Part, Shard, Store, chunks
from rlj_om.schema import document, kinds
from rlj_om.schema.document import Doc
from rlj_om.schema.record import EACH, Data, Index, Path, Record, name_of
from rlj_om.wire.server import Server

STRANGERS: Part = {"op": "query", "query": "ismissing(@ours)"}
_LARGEST = 1e308
_RANGES_IN_A_QUERY = 40


def fields_of(indexes: Collection[Index]) -> list[Index]:
    return sorted((index for index in indexes if index.form in ("search", "vector")), key=name_of)


def index_name(record: Record) -> str:
    """The name of the RediSearch index that has the record's fields. redis-om never touches it."""
    digest = hashlib.sha256(" ".join(map(name_of, fields_of(record.indexes))).encode()).hexdigest()
    return f"{record.prefix}rlj:search:{digest[:8]}"


def _json_path(path: Path) -> str:
    return "$" + "".join("[*]" if step == EACH else f'["{step}"]' for step in path.steps)


def _is_tag(path: Path) -> bool:
    return kinds.KINDS[path.kind].score is None


def _widened(path: Path, value: Any, direction: int) -> str:
    """A bound a little outside the value, since RedisJSON may change a double's last digit."""
    score = kinds.KINDS[path.kind].score
    assert score
    number = direction * float("inf") if value is None else score(value)
    if abs(number) >= _LARGEST:
        return f"{direction * float('inf'):+}" if number * direction > 0 else repr(-direction * _LARGEST * 0.99)
    bound = number + direction * abs(number) * 2e-15
    return repr(bound if abs(bound) > 1e-300 else direction * 1e-300)


class SearchStore(Store):
    folder = "rlj:sorted:"
    expiry = "rlj:expiring"
    expires_natively = True

    def __init__(self, record: Record, server: Server) -> None:
        super().__init__(record, server, partitions=1)
        head, _, self.tail = record.shape.pattern.partition("{pk}")
        self.head = record.prefix + head
        self.shards[0].wire |= {"head": self.head, "tail": self.tail, "search": record.search}

    def creation(self, name: str) -> list[str]:
        """The command that creates a RediSearch index with the record's fields."""
        command = ["FT.CREATE", name, "ON", "JSON", "PREFIX", "1", self.head, "NOOFFSETS", "NOFREQS"]
        command += ["STOPWORDS", "0", "SCHEMA", f"$.{document.OURS}", "AS", "ours", "TAG", "INDEXMISSING"]
        for index in fields_of(self.record.indexes):
            path = index.paths[0]
            if index.form == "vector":
                command += [
                    _json_path(path).removesuffix("[*]"),
                    "AS",
                    name_of(index),
                    *index.options.split(),
                ]
                continue
            command += [_json_path(path), "AS", name_of(index)]
            command += ["TAG", "CASESENSITIVE", "INDEXEMPTY"] if _is_tag(path) else ["NUMERIC"]
            command += ["INDEXMISSING"] if path.defaults else []
        return command

    def unindexable(self, text: bytes) -> Path | None:
        """The field, if any, for which RediSearch leaves this document out of the index."""
        data = document.loads(text)
        for index in fields_of(self.record.indexes):
            path, values = index.paths[0], [data]
            for step in path.steps:
                if step == EACH:
                    values = [item for value in values if isinstance(value, list) for item in value]
                else:
                    values = [value.get(step) for value in values if isinstance(value, dict)]
            allowed = (str, bool) if _is_tag(path) and index.form == "search" else (int, float)
            if any(value is not None and type(value) not in allowed for value in values):
                return path
            if index.form == "vector" and values and f" DIM {len(values)} " not in f"{index.options} ":
                return path
        return None

    def location(self, shard: Shard, key: str) -> str:
        return self.head + key + self.tail

    def fetching(self, shard: Shard, row_keys: Sequence[str]) -> tuple[str, ...]:
        return ("JSON.MGET", *(self.location(shard, key) for key in row_keys), ".")

    def everything(self) -> list[Part]:
        return [{"op": "query", "query": "*"}]

    def strangers(self) -> list[Part]:
        return [STRANGERS]

    def equal_index(self, path: Path) -> Index | None:
        return self.index("search", path) or self.index("order", path)

    def range_index(self, path: Path) -> Index | None:
        return self.index("order", path) if _is_tag(path) else self.equal_index(path)

    def hop(self, path: Path) -> Part | None:
        index = self.index("search", path)
        if index and not path.defaults:
            return {"op": "match", "field": name_of(index)}
        return super().hop(path)

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        index = self.index("search", path)
        if not index:
            return super().equal(path, values)  # not `one`: an entry may have outlived its row
        inexact = []
        if path.kind == "bool":
            keys = ["true" if value else "false" for value in values]
        elif _is_tag(path):
            keys = [value.partition("\0")[0] for value in values]  # the index cuts a tag at NUL
        else:
            exact = path.kind == "int"
            keys = [str(value) for value in sorted(values) if exact and abs(value) < 2**53]
            inexact = [(value, value) for value in values if not exact or abs(value) >= 2**53]
        part = {"op": "match", "field": name_of(index), "text": _is_tag(path), "one": one}
        return [{**part, "keys": chunk} for chunk in chunks(keys)] + self._numeric(index, inexact)

    def between(self, path: Path, low: Any, high: Any) -> list[Part]:
        index = self.index("search", path)
        if not index or _is_tag(path):
            return super().between(path, low, high)
        return self._numeric(index, [(low, high)])

    def nearest(self, index: Index, vector: bytes, count: int) -> list[Part]:
        return [{"op": "nearest", "field": name_of(index), "vector": vector.hex(), "count": count}]

    def _numeric(self, index: Index, spans: list[tuple[Any, Any]]) -> list[Part]:
        path, name = index.paths[0], name_of(index)
        parts: list[Part] = []
        for chunk in chunks(spans, _RANGES_IN_A_QUERY):
            params: list[str] = []
            for n, (low, high) in enumerate(chunk):
                params += (f"a{n}", _widened(path, low, -1), f"b{n}", _widened(path, high, 1))
            query = "|".join(f"@{name}:[$a{n} $b{n}]" for n in range(len(chunk)))
            parts.append({"op": "query", "query": query, "params": params, "terms": len(chunk)})
        if path.defaults:  # an old row that lacks the field reads as its default
            parts.append({"op": "query", "query": f"ismissing(@{name})"})
        return parts

    def is_indexed(self, doc: Doc) -> bool:
        return document.OURS_MARK in doc.text or document.OURS in doc.data

    def expiry_member(self, key: str, doc: Doc) -> str:
        # Redis removes the row itself, so what else must go has to be written down.
        return f"{key}\0{document.dumps(self.entries(key, doc)).decode()}"

    def write(self, shard: Shard, changes: list[Change], commands: Commands) -> None:
        removed, added = commands.remove("DEL"), commands.add("JSON.MSET")
        for key, old, new in changes:
            name = self.head + key + self.tail
            if not new:
                removed.append(name)
                continue
            added += (name, b"$", new.text)
            if new.persist:  # a time to live outlasts JSON.MSET, but not the key
                removed.append(name)
            elif new.deadline and not (old and old.deadline == new.deadline):
                commands.add("PEXPIREAT", name).append(new.deadline)
        super().write(shard, changes, commands)

    def _formed(self, raw: Data) -> Data:
        # Parsing a number again may move it again, so those that could move get exact copies.
        uncopied = [k for k in raw if not (document.is_bookkeeping(k) or f"{k}~" in raw or f"{k}~~" in raw)]
        return document.shared_form(raw, uncopied)
