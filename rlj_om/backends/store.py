"""A table on a server: where its rows are, and the commands that keep them and their indexes."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from rlj_om.backends import keys
from rlj_om.backends.commands import Change, Commands, Move, Steps
from rlj_om.backends.lookups import StoreLookups
from rlj_om.backends.sorted_sets.upkeep import SortedSets
from rlj_om.errors import SchemaError
from rlj_om.owned_caches import OwnedCache
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.evolution.adapted import codec_for
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records import document
from rlj_om.schema.records.document import ANY_EXPIRES_MARK, EXPIRES_MARK, Doc, DocumentForm
from rlj_om.schema.records.entries import SORTED_SETS
from rlj_om.schema.records.record import (
    Data,
    Index,
    Path,
    Rule,
    TableRecord,
    members_read,
    read_or_none,
    tokenizer,
    value_reader,
)
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.scripts.constants import LARGE_ROW
from rlj_om.wire.server import Server

EqualityCommandBuilder = Callable[["Shard", Any], tuple[Any, ...] | None]
_AT_ONCE = 50  # rows, whose steps are then freed before the collector has looked at them


class Shard:
    """One partition of a table, or all of an unpartitioned one."""

    def __init__(self, store: "Store", number: int, prefix: str, slot: int) -> None:
        self.store = store
        self.number = number
        self.prefix = prefix  # how its keys start
        self.slot = slot
        version, layout = (str(n or "") for n in (store.record.version, store.record.layout))
        self.wire: dict[str, Any] = {"prefix": prefix, "version": version, "layout": layout}
        self.version_expectation = (version, "HGET", prefix + keys.META, "version")  # an expectation
        self._health = msgspec.Raw(b"{}")  # what a script last found of the backend's own index
        self.survey: msgspec.Raw | bool = False  # of its rows' times to live; see read/survey.py
        self.fallback_rows_read = 0  # rows read since, for want of one that holds

    @cached_property
    def packed(self) -> bytes:
        """For a script that only reads rows by key."""
        return msgspec.json.encode({k: v for k, v in self.wire.items() if k not in ("search_index", "all_rows_index")})

    def wire_for_reading(self) -> dict[str, Any]:
        return {**self.wire, "health": self._health, "survey": self.survey}

    def remember_index_health(self, health: bytes | None) -> None:
        if health:
            self._health = msgspec.Raw(health)


class Store(StoreLookups):
    """A table on a server, as one version of its record describes it."""

    expiry: str  # the sorted set of rows by the time they expire. It differs between backends, as `folder` does

    # What a backend can do. Callers ask these, and never which backend it is.
    shares_rows = False  # other libraries can write its rows. They keep up none of our indexes
    expires_natively: bool  # Redis removes an expired row itself
    has_vectors = False
    has_partitions = True
    document_form: DocumentForm = "exact"
    # Where each row is a key of its own: its type, as TYPE gives it, and what stands round the row's key in its name.
    row_type = head = tail = ""
    prefers_scan_to_child_lookups = False  # than it looks up the children of every parent
    supports_blind_writes = True  # a script may replace or delete a row that the client has not read
    _model: weakref.ref[type] | None = None
    unenforced: Sequence[Rule] = ()  # that model's foreign keys by which the table cannot find children yet

    def __init__(self, record: TableRecord, server: Server) -> None:
        partitions = record.shape.partitions if self.has_partitions else 1
        super().__init__(record)
        self.server = server
        self.name = record.model
        self.partition_path = record.shape.partition_by or self.key_path
        self.scattered = partitions > 1 and record.shape.partition_by is not None  # keys don't give the shard
        self.home = keys.home(record.prefix, server.cluster)
        places = [record.prefix + tag for tag in keys.partition_tags(partitions)] if partitions > 1 else []
        self.shards = [Shard(self, n, prefix, server.slot(prefix)) for n, prefix in enumerate(places or [self.home])]
        self._codecs: OwnedCache[Table, Codec] = OwnedCache()
        names = {index: self.set_name(index) for index in record.indexes if index.form in SORTED_SETS}
        self.sets = SortedSets(names, [index for index in names if self.index("interval", *index.paths) == index])

    @property
    def model(self) -> type | None:
        """The class to name in errors, once a write has met it. The store does not keep that class alive."""
        return self._model() if self._model else None

    @model.setter
    def model(self, model: type) -> None:
        self._model = weakref.ref(model)

    @classmethod
    def index_name(cls, record: TableRecord) -> str:
        """The name of the RediSearch index that the record calls for, if the backend has one."""
        return ""

    @property
    def all_rows_index(self) -> str:
        """The RediSearch index that holds every row, if there is one."""
        return ""

    def create_index_commands(self, name: str) -> list[list[str]]:
        """The commands that create the record's RediSearch indexes under this name."""
        return []

    def deferrable_indexes(self, wanted: Collection[Index], rules: Collection[Rule]) -> list[Index]:
        """Those of the indexes that only other libraries' rows have need of, and that would take long to add."""
        return []

    def codec(self, table: Table) -> Codec:
        """The model's codec, adapted where the model differs from the record."""
        codec = self._codecs.get(table)
        return codec or self._codecs.setdefault(
            table, codec_for(SchemaComparison(table, self.record), self.document_form)
        )

    def loader(self, table: Table) -> Callable[[bytes], list[Any]]:
        """From a page of documents to models that remember them."""
        load, form, birth = self.codec(table).load, self.document_form, self.record.birth
        return lambda page: load(page, form, birth)

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        """A structure that only this backend has, for a column that is looked up or has vectors."""
        return None

    def unindexable_field(self, text: bytes) -> Path | None:
        """The field, if any, for which the backend's own index leaves this document out."""
        return None

    def reads_as_indexed(self, table: Table) -> bool:
        """Whether the model reads the values that the indexes hold, so that an index can answer by itself."""
        return not self.codec(table).adapts

    # Names and places

    def key_of(self, data: Data) -> str | None:
        value = read_or_none(value_reader(self.key_path), data)
        if value is None and self.new_names:
            value = read_or_none(value_reader(self.key_path), self._under_new_names(data))
        return None if value is None else self.key_text(value)

    def _under_new_names(self, data: Data) -> Data:
        """Adds the present names of renamed fields, since a model may remember its row from before the renaming."""
        return {self.new_names[name]: value for name, value in data.items() if name in self.new_names} | data

    def shard_for(self, value: Any) -> Shard:
        """Where rows with this value of the partition key are."""
        if len(self.shards) == 1 or value is None:
            return self.shards[0]
        text = kinds.KINDS[self.partition_path.kind].text(value)
        return self.shards[keys.partition_of(text, len(self.shards))]

    def is_partitioned_by(self, path: Path) -> bool:
        return len(self.shards) > 1 and self.is_same_field(path, self.partition_path)

    def routes(self, path: Path, values: Collection[Any], among: Sequence[Shard]) -> Mapping[Shard, Collection[Any]]:
        """The shards in which to look for each value of a field: its own if it has one, or else all of `among`."""
        if not self.is_partitioned_by(path):
            return dict.fromkeys(among if values else (), values)
        routed: dict[Shard, list[Any]] = {}
        for value in values:
            routed.setdefault(self.shard_for(value), []).append(value)
        return routed

    def shard_of(self, data: Data) -> Shard:
        if len(self.shards) == 1:
            return self.shards[0]
        return self.shard_for(
            value_reader(self.partition_path)(self._under_new_names(data) if self.new_names else data)
        )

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
    def fetch_rows_command(self, shard: Shard, row_keys: Sequence[str]) -> tuple[str, ...]:
        """The command that gives these rows' texts."""

    @abstractmethod
    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, str]:
        """The command that gives one row's text."""

    @abstractmethod
    def exists_without_ttl(self, shard: Shard, key: str) -> list[tuple[str, ...]]:
        """Commands, each after the reply that it gives if the row is there and has no time to live."""

    def equality_command_builder(self, path: Path) -> EqualityCommandBuilder | None:
        """From a shard and a value to the command that names its rows, if they are few; see lua/read/equal.lua."""
        if self.is_key(path):
            return None
        name, token = self.set_name(self._order(path)), tokenizer(path)
        return lambda shard, value: (
            "ZRANGEBYLEX", shard.prefix + name, f"[{(held := token(value))}", f"({held}\1", b"LIMIT", b"0", b"33"
        )  # fmt: skip

    # Upkeep

    def is_indexed(self, doc: Doc) -> bool:
        """Whether the row is in the sorted sets."""
        return True

    def unmark_foreign_rows(self, shard: Shard, rows: Mapping[str, Doc], commands: Commands) -> None:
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

    def add_deadline(self, shard: Shard, key: str, doc: Doc, commands: Commands) -> None:
        commands.add("ZADD", shard.prefix + self.expiry).extend((str(doc.deadline), self.expiry_member(key, doc)))

    def refuse_indexed_deadlines(self, key: str, doc: Doc | None) -> None:
        """No index would hear that a field had expired."""
        for name in doc.field_deadlines if doc and self.record.shape.hashes else ():
            if any(name in members_read(index.paths) for index in self.record.indexes):
                raise SchemaError(
                    f"{self.name}.{name} is indexed, so it cannot expire as it would in {self.name} {key}. "
                    f"Clear its time to live with persist_field({name!r}), or do without the index."
                )

    @abstractmethod
    def steps(self, shard: Shard, rows: Sequence[Move]) -> Steps:
        """The commands that store or delete these rows, with their copies and entries."""

    def write(self, shard: Shard, changes: list[Change], commands: Commands) -> None:
        """Adds `steps`, and what rows need that are large or have a time to live."""
        rows: list[Move] = []
        for key, old, new in changes:
            changed = (document.changed_members(old, new) if new else set()) if old and self.is_indexed(old) else None
            rows.append((key, old, new, changed))
            if old and len(old.text) > LARGE_ROW // 2:  # the server may have respelt it
                commands.add("ZREM", shard.prefix + keys.LARGE).append(key)
            if new and len(new.text) > LARGE_ROW:
                commands.add("ZADD", shard.prefix + keys.LARGE).extend((str(len(new.text)), key))
                commands.add("HSET", shard.prefix + keys.META)[:] = ("large", "1")
            if old and EXPIRES_MARK in old.text and old.deadline:
                commands.add("ZREM", shard.prefix + self.expiry).append(self.expiry_member(key, old))
            if new and ANY_EXPIRES_MARK in new.text:
                self.refuse_indexed_deadlines(key, new)
                if new.deadline:
                    self.add_deadline(shard, key, new, commands)
        for start in range(0, len(rows), _AT_ONCE):
            commands.merge(self.steps(shard, rows[start : start + _AT_ONCE]))

    def copies_of(self, rows: Mapping[str, Doc]) -> list[tuple[str, str, bytes]]:
        """The bucket, key and text of each copy of these rows."""
        return []

    def edited(self, doc: Doc, values: Data, without: str = "") -> Doc:
        """A document with some top-level values replaced, made without its model."""
        values = self.record.with_both_names(values)
        kept = {
            k: v for k, v in document.loads(doc.text).items() if k != without and k.rstrip(document.COPY) not in values
        }
        return Doc(document.dumps(self._formed(kept | values)))

    def _formed(self, raw: Data) -> Data:
        return raw
