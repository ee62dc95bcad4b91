"""RedisJSON rows under redis-om's keys, found through RediSearch.

RediSearch serves equality and numeric ranges, on the real fields, so it sees what any writer stores.
What it cannot do exactly (order, prefixes, words, places, intervals) uses our sorted sets, together
with a query for the rows that lack our mark and so are not in them.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from rlj_om.backends.commands import FOUR, TWO, Change, Commands, Move, Steps, chunks
from rlj_om.backends.lookups import Counted, Interval, Part
from rlj_om.backends.store import EqualityCommandBuilder, Shard, Store
from rlj_om.errors import StorageError
from rlj_om.schema.evolution.fit import misses_older_rows, with_sparse
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import (
    EACH,
    Data,
    Index,
    Path,
    Rule,
    TableRecord,
    follow_leniently,
    stored_index_name,
    tokenizer,
)
from rlj_om.schema.records.vectors import is_measurable, option
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.scripts.constants import EXPIRING, FOREIGN_QUERY, JSON_TYPE, SEARCH_OPTIONS
from rlj_om.wire.server import Server

FOREIGN_ROWS: Part = {"op": "query", "query": FOREIGN_QUERY}
_LARGEST = 1e308
_RANGES_IN_A_QUERY = 40


def fields_of(indexes: Collection[Index]) -> list[Index]:
    return sorted((index for index in indexes if index.form in ("search", "vector")), key=stored_index_name)


def _steps(index: Index) -> tuple[str, ...]:
    """The way to the values that RediSearch takes. A list of numbers is one vector; a list of lists, several."""
    path = index.paths[0]
    return path.steps[:-1] if index.form == "vector" and path.many and not _is_tag(path) else path.steps


def _json_path(steps: tuple[str, ...]) -> str:
    return "$" + "".join("[*]" if step == EACH else f'["{step}"]' for step in steps)


def _values(index: Index, data: Data) -> list[Any]:
    return follow_leniently(data, _steps(index), lone=False)


def _accepts(index: Index, value: Any) -> bool:
    if index.form == "search":
        return type(value) in ((str, bool) if _is_tag(index.paths[0]) else (int, float))
    sized = isinstance(value, list | tuple) and len(value) == int(option(index, "DIM"))
    return sized and {int, float}.issuperset(map(type, value))


def searchable(path: Path) -> bool:
    """Whether RediSearch, over the field as redis-om stores it, can miss no match."""
    kind = kinds.KINDS[path.kind]
    if kind is kinds.TEXT:
        return not path.fold
    if path.many:
        return kind in kinds.NUMBERS
    return kind is kinds.BOOL or kind.score is not None


def _is_tag(path: Path) -> bool:
    return kinds.KINDS[path.kind].score is None


def _is_exact(value: Any) -> bool:
    """Whether RediSearch, whose numbers are doubles, tells a whole number from its neighbours."""
    return isinstance(value, int) and abs(value) < 2**53


def _bool_tag(value: Any) -> str:
    return "true" if value else "false"


def _exactly(name: str, value: int) -> str:
    return f"@{name}:[{value} {value}]"


def _widened(path: Path, value: Any, direction: int) -> str:
    """A bound a little outside the value, since RedisJSON may change a double's last digit."""
    score = kinds.KINDS[path.kind].score
    assert score
    number = direction * float("inf") if value is None else score(value)
    if abs(number) >= _LARGEST:
        return f"{direction * float('inf'):+}" if number * direction > 0 else repr(-direction * _LARGEST * 0.99)
    bound = number + direction * abs(number) * 2e-15
    return repr(bound if abs(bound) > 1e-300 else direction * 1e-300)


def parse_expiry_member(member: str) -> tuple[str, list[tuple[str, str]]]:
    """Undoes `expiry_member`, of any store: the row's key, and the entries that must go once it has expired."""
    key, _, entries = member.partition("\0")
    return key, [(name, entry) for name, entry in document.loads(entries or "[]")]


class SearchStore(Store):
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
        self.head, self.tail = record.row_affixes
        # Another writer's row may lack any field, and these indexes do not know what it then reads as.
        lacking = with_sparse(record.fields, record.fields)
        self._blind = {index.paths[0] for index in fields_of(record.indexes) if misses_older_rows(index, lacking)}
        self._vectors = [index for index in record.indexes if index.form == "vector"]
        self.shards[0].wire |= {"row_prefix": self.head, "row_suffix": self.tail, "search_index": record.search}
        if not (self.key_path.composite or record.key_names):  # for the rows that have it only in their key's name
            self.shards[0].wire |= {"key_field": self.key_path.steps[0], "key_is_integer": self.key_kind is kinds.INT}
        if record.nested:
            self.supports_blind_writes = False
            self.shards[0].wire["nested_prefixes"] = record.nested

    @classmethod
    def index_name(cls, record: TableRecord) -> str:
        definition = " ".join([*map(stored_index_name, fields_of(record.indexes)), *record.nested])
        return f"{record.prefix}rlj:search:{hashlib.sha256(definition.encode()).hexdigest()[:8]}"

    @property
    def all_rows_index(self) -> str:
        return self.record.search

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        if vectors := column.options.vector_options:
            return Index("vector", (column.path,), vectors.schema)
        return Index("search", (column.path,)) if searchable(column.path) else None

    def _creation(self, name: str, kind: str, *conditions: str) -> list[str]:
        quoted = (prefix.replace("\\", "\\\\").replace('"', '\\"') for prefix in self.record.nested)
        admitted = " && ".join([*(f'!startswith(@__key, "{prefix}")' for prefix in quoted), *conditions])
        chosen = ["PREFIX", "1", self.head, *(["FILTER", admitted] if admitted else [])]
        return ["FT.CREATE", name, "ON", kind, *chosen, "NOOFFSETS", "NOFREQS", "STOPWORDS", "0"]

    def create_index_commands(self, name: str) -> list[list[str]]:
        command = [*self._creation(name, "JSON"), "SCHEMA", f"$.{document.OURS}", "AS", "ours", "TAG", "INDEXMISSING"]
        for index in fields_of(self.record.indexes):
            path = index.paths[0]
            command += [_json_path(_steps(index)), "AS", stored_index_name(index)]
            if index.form == "vector":
                command += index.options.split()
            else:
                command += ["TAG", "CASESENSITIVE", "INDEXEMPTY"] if _is_tag(path) else ["NUMERIC"]
                command += ["INDEXMISSING"] if path.defaults else []
        return [command]

    def deferrable_indexes(self, wanted: Collection[Index], rules: Collection[Rule]) -> list[Index]:
        """RediSearch can add a field only by indexing every row anew, and a sorted set finds our own rows as fast."""
        record, constrained = self.record, {rule.paths for rule in rules}
        new = [index for index in fields_of(wanted) if index not in record.indexes]
        served = all(Index("order", index.paths) in wanted and index.paths not in constrained for index in new)
        rebuilt_anyway = self.index_name(record) != record.search or not set(fields_of(record.indexes)) <= set(wanted)
        return new if served and not rebuilt_anyway else []

    def unindexable_field(self, text: bytes) -> Path | None:
        """The field, if any, for which RediSearch leaves this document out of the index."""
        data = document.loads(text)
        for index in fields_of(self.record.indexes):
            if not all(_accepts(index, value) for value in _values(index, data)):
                return index.paths[0]
        return None

    def _check_vectors(self, key: str, doc: Doc) -> None:
        for index in self._vectors:
            for vector in _values(index, doc.data):
                if not (_accepts(index, vector) and is_measurable(index, vector)):
                    raise StorageError(
                        f"{self.name}.{index.fields} of {self.name} {key} must be {option(index, 'DIM')} numbers that "
                        f"fit {option(index, 'TYPE')}, and for COSINE not all zero. Use None where there is no vector."
                    )

    def location(self, shard: Shard, key: str) -> str:
        return self.head + key + self.tail

    def fetch_rows_command(self, shard: Shard, row_keys: Sequence[str]) -> tuple[Any, ...]:
        return ("ROWS", shard.packed, *(self.location(shard, key) for key in row_keys))

    def expectation(self, shard: Shard, key: str, doc: Doc) -> tuple[Any, ...]:
        """The command that stops a script unless the row is still this."""
        return ("EXPECT", doc.text, "ROW", self.location(shard, key), shard.packed)

    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, Any]:
        name = self.head + key + self.tail
        return ("JSON.GET", name, ".") if self.supports_blind_writes else ("ROW", name, shard.packed)

    def exists_without_ttl(self, shard: Shard, key: str) -> list[tuple[str, ...]]:
        name = self.head + key + self.tail
        return [("" if name.startswith(self.record.nested) else self.row_type, "TYPE", name), ("-1", "PTTL", name)]

    def everything(self) -> list[Part]:
        if not self.index("order", self.key_path):
            return [{"op": "query", "query": "*"}]
        return [{"op": "everything", "by_key": self.in_key_order()[-1]}]

    def foreign_rows(self) -> list[Part]:
        return [FOREIGN_ROWS]

    def has_foreign_rows(self, page: bytes, count: int) -> bool:
        return page.count(document.OURS_MARK) != count

    def equal_index(self, path: Path) -> Index | None:
        return self.index("search", path) or self.index("order", path)

    def range_index(self, path: Path) -> Index | None:
        return self.index("order", path) if _is_tag(path) else self.equal_index(path)

    def prefetch_part(self, path: Path) -> Part | None:
        index = self.index("search", path)
        if index and not (path.defaults or path in self._blind):
            return {"op": "match", "field": stored_index_name(index)}
        return super().prefetch_part(path)

    def has_fast_batch_lookup(self, path: Path) -> bool:
        """The sorted set of a composite key has the rows that start alike side by side, and needs no RediSearch."""
        leads = self.key_kind.parts and path.steps == self.key_path.steps[:1]
        return bool(leads and self.index("order", self.key_path))

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        index = self.index("search", path)
        if not index:
            return super().equal(path, values)  # not `one`: an entry may have outlived its row
        if len(values) > 1 and not one and self.has_fast_batch_lookup(path):
            starts = [kinds.joined_tokens([token, ""]) for token in map(tokenizer(path), values)]
            return self.in_spans(self._order(self.key_path), [start + end for start in starts for end in ("", "\x7f")])
        inexact = []
        if path.kind == "bool":
            keys = list(map(_bool_tag, values))
        elif _is_tag(path):
            keys = [value.partition("\0")[0] for value in values]  # the index cuts a tag at NUL
        else:
            exact = path.kind == "int"
            keys = [str(value) for value in sorted(values) if exact and _is_exact(value)]
            inexact = [(value, value) for value in values if not (exact and _is_exact(value))]
        part = {"op": "match", "field": stored_index_name(index), "text": _is_tag(path), "one": one}
        return [{**part, "keys": chunk} for chunk in chunks(keys)] + self._numeric(index, inexact)

    def equality_command_builder(self, path: Path) -> EqualityCommandBuilder | None:
        index = self.index("search", path)
        if not index or path.defaults or path in self._blind or Rule("unique", (path,)) not in self._proven:
            return None
        search, name = ("FT.SEARCH", self.record.search), stored_index_name(index)
        options = (b"NOCONTENT", b"LIMIT", b"0", b"2", *map(str.encode, SEARCH_OPTIONS))
        by_tag = (*search, f"@{name}:{{$v}}", *options, b"PARAMS", b"2", b"v")

        def of_text(_: Shard, text: str) -> tuple[Any, ...] | None:
            return None if "\\" in text or "\0" in text else (*by_tag, text)  # those need the care of `equal`

        def of_number(_: Shard, number: int) -> tuple[Any, ...] | None:
            return (*search, _exactly(name, number), *options) if _is_exact(number) else None

        return of_text if path.kind == "text" else of_number if path.kind == "int" else None

    def count_request_builder(self, path: Path) -> Callable[[list[Collection[Any]]], Counted | None] | None:
        index = self.index("search", path)
        if not index or path in self._blind:
            return None
        if path.kind not in ("int", "bool") or len(path.steps) > 1:  # a tag is cut at NUL
            return None
        name, default = stored_index_name(index), document.loads(path.defaults[0]) if path.defaults else None

        def query(values: Collection[Any]) -> str | None:
            if not 0 < len(values) <= _RANGES_IN_A_QUERY or not all(map(_is_exact, values)):
                return None
            terms = [f"@{name}:{{{_bool_tag(v)}}}" if path.kind == "bool" else _exactly(name, v) for v in values]
            return "|".join(terms + [f"ismissing(@{name})"] * (default in values))

        def counted(items: list[Collection[Any]]) -> Counted | None:
            queries = list(map(query, items))
            return None if None in queries else {"queries": queries}

        return counted

    def between(self, index: Index, limits: Iterable[tuple[str, Any]], if_wide: list[Part]) -> list[Part]:
        kind = kinds.KINDS[index.paths[0].kind]
        lows: list[Any] = []
        highs: list[Any] = []
        for op, given in limits:
            value = kinds.nearest(kind, given)
            if kind is kinds.INT and isinstance(value, int) and value == given:  # both ends of a query are included
                value += {">": 1, "<": -1}.get(op, 0)
            (lows if op[0] == ">" else highs).append(value)
        parts = self._numeric(index, [(max(lows, default=None), min(highs, default=None))])
        if if_wide and if_wide[-1] is not FOREIGN_ROWS:
            parts[0]["if_wide"] = if_wide[-1]
        return parts

    def within(self, path: Path, spans: Sequence[Interval]) -> list[Part]:
        index = self.index("search", path)
        return self._numeric(index, spans) if index and not _is_tag(path) else super().within(path, spans)

    def nearest(self, index: Index, vector: bytes, count: int) -> list[Part]:
        return [{"op": "nearest", "field": stored_index_name(index), "vector": vector.hex(), "count": count}]

    def _numeric(self, index: Index, spans: Sequence[Interval]) -> list[Part]:
        path, name = index.paths[0], stored_index_name(index)
        parts: list[Part] = []
        for chunk in chunks(spans, _RANGES_IN_A_QUERY):
            params: list[str] = []
            for n, (low, high) in enumerate(chunk):
                params += (f"a{n}", _widened(path, low, -1), f"b{n}", _widened(path, high, 1))
            query = "|".join(f"@{name}:[$a{n} $b{n}]" for n in range(len(chunk)))
            parts.append({"op": "query", "query": query, "params": params, "terms": len(chunk)})
        if path.defaults:  # an old row that lacks the field reads as its default
            parts.append({"op": "query", "query": f"ismissing(@{name})"})
        if self._blind and path in self._blind:
            parts.append(FOREIGN_ROWS)
        return parts

    def resume_parts(self, part: Part) -> list[Part]:
        if part.get("named"):  # so that the names do not all travel with every page
            names = part["keys"][part["from"] - 1 :]
            return [{"op": "get", "keys": chunk, "named": True, "from": 1} for chunk in chunks(names)]
        if not part.get("wide"):
            return [part]
        query: Part = {name: part[name] for name in ("query", "params", "terms") if name in part}
        by_key, foreign = self.index("order", self.key_path), FOREIGN_QUERY
        if not by_key or query["query"].endswith(foreign):
            return [{**query, "op": "scan"}]
        theirs = foreign if query["query"] == "*" else f"({query['query']}) {foreign}"
        ours = self._in_sorted_set(part) or {**query, "op": "sift", "index": self.set_name(by_key)}
        return [{**query, "op": "query", "query": theirs}, ours]

    def _in_sorted_set(self, wide: Part) -> Part | None:
        """The part that finds our rows among a query's matches in a sorted set, if there is such a set."""
        if wide["query"] == "*":
            return self.in_key_order()[-1]
        for index in fields_of(self.record.indexes):
            if stored_index_name(index) == wide.get("field") and self.index("order", path := index.paths[0]):
                key = wide["key"]
                return super().within(path, [(key, key + "\1") if _is_tag(path) else (int(key), int(key))])[-1]
        return wide.get("if_wide")

    def is_indexed(self, doc: Doc) -> bool:
        return document.OURS_MARK in doc.text or document.OURS in doc.data

    def expiry_member(self, key: str, doc: Doc) -> str:
        # Redis removes the row itself, so what else must go has to be written down.
        return f"{key}\0{document.dumps(self.entries(key, doc)).decode()}"

    def steps(self, shard: Shard, rows: Sequence[Move]) -> Steps:
        steps: Steps = []
        for key, old, new, _ in rows:
            name = self.head + key + self.tail
            if name.startswith(self.record.nested):
                raise StorageError(f"{self.name} cannot have the key {key!r}: {name} is inside another table's prefix.")
            if not new or new.persist:  # a time to live outlasts a write, but not the key
                steps += (TWO, ("DEL",), (name,))
            if new:
                steps += self._putting(name, key, old, new)
        return self.sets.move(shard.prefix, rows, steps)

    def _putting(self, name: str, key: str, old: Doc | None, new: Doc) -> Sequence[Any]:
        if self._vectors:
            self._check_vectors(key, new)
        return (FOUR, ("JSON.MSET",), (name, b"$", new.text))

    def write(self, shard: Shard, changes: list[Change], commands: Commands) -> None:
        super().write(shard, changes, commands)
        for key, old, new in changes:
            if new and new.deadline and not (new.persist or (old and old.deadline == new.deadline)):
                commands.add("PEXPIREAT", self.location(shard, key)).append(str(new.deadline))

    def _formed(self, raw: Data) -> Data:
        # Parsing a number again may move it again, so those that could move get exact copies.
        uncopied = [k for k in raw if not (document.is_bookkeeping(k) or document.has_copy(raw, k))]
        return document.shared_form(raw, uncopied)
