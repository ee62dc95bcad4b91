"""What the two backends share: partitions, and indexes kept in sorted sets.

A lookup is a list of parts, which the scripts run (see lua/page.lua). It names a superset of the
matching rows. The planner asks for one only after `index` and its kin have named a complete index.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from rlj_om.backends import keys
from rlj_om.backends.commands import Change, Commands, chunks
from rlj_om.backends.sorted_sets import SortedSets
from rlj_om.errors import SchemaError
from rlj_om.schema import document, kinds
from rlj_om.schema.adapted import codec_for
from rlj_om.schema.codec import Codec
from rlj_om.schema.document import Doc, DocumentForm
from rlj_om.schema.entries import SORTED_SETS
from rlj_om.schema.fit import Fit
from rlj_om.schema.record import (
    Data,
    Form,
    Index,
    Path,
    Rule,
    TableRecord,
    leniently,
    members_read,
    name_of,
    reader,
    token_of,
    tokenizer,
)
from rlj_om.schema.table import Column, Table
from rlj_om.wire.server import Server

Part = dict[str, Any]
Counted = dict[str, Any]  # see count_rows in lua/exact.lua
Naming = Callable[["Shard", Any], tuple[Any, ...] | None]
Span = tuple[Any, Any]  # both ends are included
_MOST_WORDS = 16  # that a lookup intersects; the evaluator checks any others


def by_key_text(row_keys: Sequence[str]) -> list[Part]:
    return [{"op": "get", "keys": chunk} for chunk in chunks(row_keys)]


class Shard:
    """One partition of a table, or all of an unpartitioned one."""

    def __init__(self, store: "Store", number: int, prefix: str, slot: int) -> None:
        self.store = store
        self.number = number
        self.prefix = prefix  # how its keys start
        self.slot = slot
        version, layout = (str(n or "") for n in (store.record.version, store.record.layout))
        self.wire: dict[str, Any] = {"prefix": prefix, "version": version, "layout": layout}
        self._health = msgspec.Raw(b"{}")  # what a script last found of the backend's own index
        self.survey: msgspec.Raw | bool = False  # of its rows' times to live; see read/survey.py
        self.doubted = 0  # rows read since, for want of one that holds

    @cached_property
    def packed(self) -> bytes:
        """For a script that only reads rows by key."""
        return msgspec.json.encode({k: v for k, v in self.wire.items() if k not in ("search", "census")})

    def for_reading(self) -> dict[str, Any]:
        return {**self.wire, "health": self._health, "survey": self.survey}

    def note_health(self, health: bytes | None) -> None:
        if health:
            self._health = msgspec.Raw(health)


class Store(ABC):
    """A table on a server, as one version of its record describes it."""

    # The backends' names differ, so that a conversion can hold both.
    folder: str  # of its sorted-set indexes
    expiry: str  # the sorted set of rows by the time they expire

    # What a backend can do. Callers ask these, and never which backend it is.
    shares_rows = False  # other libraries can write its rows. They keep up none of our indexes
    expires_natively: bool  # Redis removes an expired row itself
    has_vectors = False
    has_partitions = True
    document_form: DocumentForm = "exact"
    # Where each row is a key of its own: its type, as TYPE gives it, and what stands round the row's key in its name.
    row_type = head = tail = ""
    scans_faster = False  # than it looks up the children of every parent
    guesses_entries = True  # a script may replace or delete a row that the client has not read
    model: type | None = None  # for errors, once a write has met it

    def __init__(self, record: TableRecord, server: Server) -> None:
        partitions = record.shape.partitions if self.has_partitions else 1
        self.record = record
        self.server = server
        self.name = record.model
        self.key_path = record.shape.key
        self.key_kind = kinds.KINDS[self.key_path.kind]
        self.partition_path = record.shape.partition_by or self.key_path
        self.scattered = partitions > 1 and record.shape.partition_by is not None  # keys don't give the shard
        self.home = keys.home(record.prefix, server.cluster)
        places = [record.prefix + tag for tag in keys.partition_tags(partitions)] if partitions > 1 else []
        self.shards = [Shard(self, n, prefix, server.slot(prefix)) for n, prefix in enumerate(places or [self.home])]
        self._ready = {(i.form, i.paths): i for i in record.indexes if i not in record.building}
        self._codecs: dict[Table, Codec] = {}
        self._proven = set(record.rules) - set(record.unproven)
        names = {index: self.set_name(index) for index in record.indexes if index.form in SORTED_SETS}
        self.sets = SortedSets(names, [index for index in names if self.index("interval", *index.paths)])

    @classmethod
    def index_name(cls, record: TableRecord) -> str:
        """The name of the RediSearch index that the record calls for, if the backend has one."""
        return ""

    @property
    def census(self) -> str:
        """The RediSearch index that holds every row, if there is one."""
        return ""

    def creations(self, name: str) -> list[list[str]]:
        """The commands that create the record's RediSearch indexes under this name."""
        return []

    def deferrable(self, wanted: Collection[Index], rules: Collection[Rule]) -> list[Index]:
        """Those of the indexes that only other libraries' rows have need of, and that would take long to add."""
        return []

    def codec(self, table: Table) -> Codec:
        """The model's codec, adapted where the model differs from the record."""
        codec = self._codecs.get(table)
        return codec or self._codecs.setdefault(table, codec_for(Fit(table, self.record), self.document_form))

    def loader(self, table: Table) -> Callable[[bytes], list[Any]]:
        """From a page of documents to models that remember them."""
        load, form, birth = self.codec(table).load, self.document_form, self.record.birth
        return lambda page: load(page, form, birth)

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        """A structure that only this backend has, for a column that is looked up or has vectors."""
        return None

    def unindexable(self, text: bytes) -> Path | None:
        """The field, if any, for which the backend's own index leaves this document out."""
        return None

    def reads_as_indexed(self, table: Table) -> bool:
        """Whether the model reads the values that the indexes hold, so that an index can answer by itself."""
        return not self.codec(table).adapts

    # Names and places

    def key_text(self, value: Any) -> str:
        if value.__class__ is int and not self.record.key_names:
            return str(value)
        return keys.row_key(self.key_kind, self.record.key_names, value)

    def key_of(self, data: Data) -> str | None:
        value = leniently(reader(self.key_path), data)
        return None if value is None else self.key_text(value)

    def shard_for(self, value: Any) -> Shard:
        """Where rows with this value of the partition key are."""
        if len(self.shards) == 1 or value is None:
            return self.shards[0]
        text = kinds.KINDS[self.partition_path.kind].text(value)
        return self.shards[keys.partition_of(text, len(self.shards))]

    def is_partitioned_by(self, path: Path) -> bool:
        return len(self.shards) > 1 and path.steps == self.partition_path.steps

    def shard_of(self, data: Data) -> Shard:
        return self.shards[0] if len(self.shards) == 1 else self.shard_for(reader(self.partition_path)(data))

    def set_name(self, index: Index) -> str:
        return f"{self.folder}{name_of(index)}"

    def index_keys(self, index: Index) -> list[str]:
        """An index's keys in each shard, to be removed together. Buckets have none, but a `copy_prefix`."""
        name = self.set_name(index)
        return [name, name + keys.TOTALS] if index.form == "rollup" else [name] * (index.form in SORTED_SETS)

    def copy_prefix(self, index: Index) -> str | None:
        """How the names of the hashes start in which an index keeps copies of rows, if it does."""
        return None

    @abstractmethod
    def location(self, shard: Shard, key: str) -> str:
        """Where a row is, for a message."""

    @abstractmethod
    def fetching(self, shard: Shard, row_keys: Sequence[str]) -> tuple[str, ...]:
        """The command that gives these rows' texts."""

    @abstractmethod
    def reading(self, shard: Shard, key: str) -> tuple[str, str, str]:
        """The command that gives one row's text."""

    @property
    def puts_plainly(self) -> bool:
        """Whether `putting` is all it takes to store a row with no deadline, besides its copies and entries."""
        return True

    @abstractmethod
    def putting(self, shard: Shard, key: str, old: Doc | None, new: Doc) -> Sequence[Any]:
        """The commands that store one row, each after its length."""

    @abstractmethod
    def lasting(self, shard: Shard, key: str) -> list[tuple[str, ...]]:
        """Commands, each after the reply that it gives if the row is there and has no time to live."""

    # Lookups

    def index(self, form: Form, *paths: Path) -> Index | None:
        """The complete index of this form on these fields."""
        if form == "interval" and Rule("no_overlap", paths) not in self._proven:
            return None
        if form == "order" and paths[0].steps == self.key_path.steps and len(paths) == 1:
            paths = (self.key_path,)
        return self._ready.get((form, paths))

    def indexes(self, *forms: Form) -> list[Index]:
        """The complete indexes of these forms."""
        return [i for i in self.record.indexes if i.form in forms and i not in self.record.building]

    def sorted_sets(self) -> list[str]:
        return list(map(self.set_name, self.indexes(*SORTED_SETS)))

    def is_key(self, path: Path) -> bool:
        return path.steps == self.key_path.steps

    @abstractmethod
    def everything(self) -> list[Part]: ...

    def foreign_rows(self) -> list[Part]:
        """The rows that other libraries wrote, which are in none of our sorted sets."""
        return []

    def has_foreign_rows(self, page: bytes, count: int) -> bool:
        return False

    def resumed(self, part: Part) -> list[Part]:
        """What to send next for a part that a script has left unfinished."""
        return [part]

    def by_key(self, values: Iterable[Any]) -> list[Part]:
        return by_key_text(list(map(self.key_text, values)))

    def equal_index(self, path: Path) -> Index | None:
        return self.index("order", path)

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        """The rows with any of these values; with `one`, it may leave out all but one of each."""
        if self.is_key(path):
            return self.by_key(values)
        return self.foreign_rows() + self._tokens(Index("order", (path,)), list(map(tokenizer(path), values)), one=one)

    def naming(self, path: Path) -> Naming | None:
        """From a shard and a value to the command that names its rows, if they are few; see lua/equal.lua."""
        if self.is_key(path):
            return None
        name, token = self.set_name(self._order(path)), tokenizer(path)
        return lambda shard, value: (
            "ZRANGEBYLEX", shard.prefix + name, f"[{(held := token(value))}", f"({held}\1", b"LIMIT", b"0", b"33"
        )  # fmt: skip

    def counter(self, path: Path) -> Callable[[list[Collection[Any]]], Counted | None] | None:
        """Counts the rows with any of each item's values, if an index that is not a sorted set can do so exactly."""
        return None

    def batches_faster(self, path: Path) -> bool:
        """Whether `equal` finds the rows of many values much faster than `prefetch` does."""
        return False

    def picks_one_quickly(self, path: Path) -> bool:
        """Whether any one row of a value costs as little to find as their number."""
        return False

    def prefetch(self, path: Path) -> Part | None:
        """The part that does `equal` once the read script has put in the keys that it found."""
        if self.is_key(path):
            return None if self.record.key_names else {"op": "get"}
        index = self.index("order", path)
        return {"op": "equal", "index": self.set_name(index)} if index and not self.foreign_rows() else None

    def range_index(self, path: Path) -> Index | None:
        return self.index("order", path)

    def between(self, index: Index, limits: Iterable[tuple[str, Any]], if_wide: list[Part]) -> list[Part]:
        """The rows that meet limits such as ("<", 5), in a `range_index` that is the backend's own.

        `if_wide` is the same lookup in a sorted set, where there is one.
        """
        raise NotImplementedError

    def within(self, path: Path, spans: Sequence[Span]) -> list[Part]:
        """The rows in any of these spans."""
        token = tokenizer(path)
        return self.foreign_rows() + self._spans(self._order(path), [(token(a), token(b)) for a, b in spans])

    def in_key_order(self) -> list[Part]:
        name = self.set_name(self._order(self.key_path))
        return [*self.foreign_rows(), {"op": "range", "index": name, "start": "-", "stop": "+"}]

    def with_words(self, index: Index, stems: Iterable[str]) -> list[Part]:
        """The rows that have every one of the stems."""
        tokens = list(map(kinds.text_token, stems))[:_MOST_WORDS]
        return [*self.foreign_rows(), {"op": "all", "index": self.set_name(index), "tokens": tokens}]

    def in_cells(self, path: Path, cells: Sequence[Span]) -> list[Part]:
        """The rows whose points are in these runs of cells, as `geo.cover` gives them."""
        return self.foreign_rows() + self._spans(self._order(path), cells)

    def holding(self, paths: tuple[Path, ...], points: Iterable[Any]) -> list[Part]:
        """Intervals never overlap, so only the first that ends at or after a point can hold it."""
        tokens = sorted(map(tokenizer(paths[1]), points))
        return self.foreign_rows() + self._tokens(Index("interval", paths), tokens, one=True, onward=True)

    def overlapping(self, paths: tuple[Path, ...], spans: list[tuple[Any, ...]]) -> list[Part]:
        """The intervals that end inside a span, and the first that ends beyond it."""
        index, token = Index("interval", paths), tokenizer(paths[1])
        inside = self._spans(index, [(token(start), token(end)) for start, end in spans])
        beyond = self._tokens(index, [token(end) + "\1" for _, end in spans], one=True, onward=True)
        return self.foreign_rows() + inside + beyond

    def nearest(self, index: Index, vector: bytes, count: int) -> list[Part]:
        """The rows whose vectors are nearest to one. Only a backend that `has_vectors` is asked."""
        raise NotImplementedError

    def guard(self, paths: tuple[Path, ...], values: list[tuple[Any, ...]]) -> list[Part]:
        """`equal` for a constraint's fields. A writer must use the index even while it is being built."""
        if len(paths) == 1:
            return self.equal(paths[0], [value[0] for value in values])
        return self.foreign_rows() + self._tokens(Index("order", paths), [token_of(paths, value) for value in values])

    def _order(self, path: Path) -> Index:
        index = self.index("order", path)
        assert index, "the planner asks only for indexes that exist"
        return index

    def _tokens(self, index: Index, tokens: list[str], **flags: bool) -> list[Part]:
        part = {"op": "equal", "index": self.set_name(index), **flags}
        return [{**part, "tokens": chunk} for chunk in chunks(tokens)]

    def _spans(self, index: Index, spans: Sequence[Span]) -> list[Part]:
        parts = self._tokens(index, [first for first, _ in spans])
        return [{**part, "lasts": lasts} for part, lasts in zip(parts, chunks([b for _, b in spans]), strict=True)]

    # Upkeep

    def is_indexed(self, doc: Doc) -> bool:
        """Whether the row is in the sorted sets."""
        return True

    def disown(self, shard: Shard, rows: Mapping[str, Doc], commands: Commands) -> None:  # noqa: B027
        """For a job that changes the sorted sets: those of the rows that are not in them must not pass for it later."""

    def entries(self, key: str, doc: Doc) -> list[tuple[str, str]]:
        """A stored row's sorted sets and its members in them."""
        return self.sets.entries(key, doc) if self.is_indexed(doc) else []

    def members(self, rows: Mapping[str, Doc], sets: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """As `entries`, for many rows: each of these sorted sets, and their members in it."""
        if self.shares_rows:
            rows = {key: doc for key, doc in rows.items() if self.is_indexed(doc)}
        return self.sets.members(rows, sets)

    def expiry_member(self, key: str, doc: Doc) -> str:
        return key

    def refuse_indexed_deadlines(self, key: str, doc: Doc | None) -> None:
        """No index would hear that a field had expired."""
        for name in doc.field_deadlines if doc else ():
            if any(name in members_read(index.paths) for index in self.record.indexes):
                raise SchemaError(
                    f"{self.name}.{name} is indexed, so it cannot expire as it would in {self.name} {key}. "
                    f"Clear its time to live with persist_field({name!r}), or do without the index."
                )

    def write(self, shard: Shard, changes: list[Change], commands: Commands) -> None:
        """Adds the commands that change these rows and all that indexes them."""
        for key, _, new in changes if self.record.shape.hashes else ():
            self.refuse_indexed_deadlines(key, new)
        indexed = [c._replace(old=None) if c.old and not self.is_indexed(c.old) else c for c in changes]
        self.sets.write(shard.prefix, indexed, commands)
        for key, old, new in changes:
            if old and len(old.text) > keys.LARGE_ROW // 2:  # the server may have respelt it
                commands.remove("ZREM", shard.prefix + keys.LARGE).append(key)
            if new and len(new.text) > keys.LARGE_ROW:
                commands.add("ZADD", shard.prefix + keys.LARGE).extend((str(len(new.text)), key))
                commands.add("HSET", shard.prefix + keys.META)[:] = ("large", "1")
            if old and old.deadline:
                commands.remove("ZREM", shard.prefix + self.expiry).append(self.expiry_member(key, old))
            if new and new.deadline:
                commands.add("ZADD", shard.prefix + self.expiry).extend(
                    (str(new.deadline), self.expiry_member(key, new))
                )

    def copies(self, doc: Doc) -> list[str]:
        """The buckets that hold a row."""
        return []

    def copies_of(self, rows: Mapping[str, Doc]) -> list[tuple[str, str, bytes]]:
        """As `copies`, for many rows: each copy's bucket, key and text."""
        return []

    def edited(self, doc: Doc, values: Data, without: str = "") -> Doc:
        """A document with some top-level values replaced, made without its model."""
        values = self.record.with_twins(values)
        kept = {k: v for k, v in document.loads(doc.text).items() if k != without and k.rstrip("~") not in values}
        return Doc(document.dumps(self._formed(kept | values)))

    def _formed(self, raw: Data) -> Data:
        return raw
