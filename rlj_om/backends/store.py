"""Defines a table on a server: where its rows are, and the commands that keep them and their indexes."""

import logging
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from rlj_om.backends import feed, keys
from rlj_om.backends.commands import Commands, DocChange, RowChange
from rlj_om.backends.index_upkeep import SortedSets
from rlj_om.backends.lookups import StoreLookups
from rlj_om.errors import SchemaError
from rlj_om.owned_caches import OwnedCache
from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.evolution.adapted import codec_for
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.remembered_rows import defaults_of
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
from rlj_om.schema.records.rules import Values, new_values_reader
from rlj_om.schema.records.table_identity import TableIdentity
from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds
from rlj_om.scripts.constants import LARGE_ROW
from rlj_om.wire import horizon
from rlj_om.wire.server import Server

EqualityCommandBuilder = Callable[["Shard", Any], tuple[Any, ...] | None]
_ONLY_FOR_LOOKUPS = ("search_index", "all_rows_index", "key_set", "exclusive")  # of a shard's `wire`

log = logging.getLogger("rlj_om.catalog")


class Shard:
    """One partition of a table, or all of an unpartitioned one."""

    def __init__(self, store: "Store", number: int, prefix: str, slot: int) -> None:
        self.store = store
        self.number = number
        self.prefix = prefix  # how its keys start
        self.slot = slot
        version, layout = (str(n or "") for n in (store.record.version, store.record.layout_version))
        # What every script is told of the shard; lua/lib/shard.lua describes the fields.
        self.wire: dict[str, Any] = {"prefix": prefix, "version": version, "layout": layout}
        self.version_expectation = (version, "HGET", prefix + keys.META, "version")  # the reply, then the command
        self.version_reply, self.version_command = version.encode(), self.version_expectation[1:]
        self.table_script: Any = None  # write/table_script.py's, once a row has been written here
        self._health = msgspec.Raw(b"{}")  # what a script last found of the backend's own index
        self.are_deadlines_known = False  # by read/deadline_watch.py, so scripts need not confirm that rows are there
        self.rows_confirmed_unwatched = 0  # since the last watch began
        self.calls_before_index_is_assumed = 0  # see read/index_checks.py
        self.unlogged_write_signs = 0  # how often a script has found that rows may have changed with no log entry

    @property
    def has_other_writer(self) -> bool:
        """Whether the last audit found that another library has written here, in spite of `Meta.exclusive`."""
        return b"other_writer_at" in bytes(self._health)

    @property
    def expects_other_writers(self) -> bool:
        """Whether other libraries may write here: they can, and `Meta.exclusive` is not set or has proved untrue."""
        return self.store.shares_rows and (self.has_other_writer or not self.wire.get("exclusive"))

    @property
    def has_wide_rows(self) -> bool:
        """Whether a script has found rows so large that only a few may be fetched at once."""
        return b"has_wide_rows" in bytes(self._health)

    def note_unlogged_writes(self) -> None:
        """Make the cached copies of this shard be dropped before they are next read."""
        self.unlogged_write_signs += 1
        horizon.advance()

    @cached_property
    def packed(self) -> bytes:
        """The shard as JSON, for a script that only reads rows by key."""
        return msgspec.json.encode({k: v for k, v in self.wire.items() if k not in _ONLY_FOR_LOOKUPS})

    def wire_for_reading(self) -> dict[str, Any]:
        """Return what a reading script is told of the shard, with what earlier scripts have found out."""
        wire = {**self.wire, "health": self._health}
        if self.are_deadlines_known:
            wire["known_deadlines"] = True
        return wire

    def wire_for_one_script(self, check_eviction: bool) -> dict[str, Any]:
        """Return `wire_for_reading` for a read of one script, without the long inventory if it cannot need that."""
        wire = self.wire_for_reading()
        if not (check_eviction or wire.get("exclusive") or self.store.server.eviction.state):
            wire.pop("inventory", None)
        return wire

    def remember_index_health(self, health: bytes | None) -> None:
        """Keep what a script has newly found of the RediSearch index, so that the next need not check."""
        if not health:
            return
        self._health = msgspec.Raw(health)
        if self.has_other_writer:
            self.note_unlogged_writes()
            log.warning(
                "%s has Meta.exclusive, but another library has written its rows at %s*, so reads check for that "
                "again. Stop that writer and run rlj_om.check(repair=True), or remove the setting.",
                self.store.name,
                self.prefix,
            )


class Store(StoreLookups):
    """A table on a server, as one version of its record describes it."""

    expiry: str  # the sorted set of rows by the time they expire. It differs between backends, as `folder` does

    # What a backend can do. Callers ask these, and never which backend it is.
    shares_rows = False  # other libraries can write its rows. They keep up none of our indexes
    expires_natively: bool  # Redis removes an expired row itself
    has_vectors = False
    has_partitions = True
    is_in_memory = False  # its rows are a cached table's, which the snapshot gives
    has_copy = False  # a model reads it from memory
    has_lagging_copy = False  # a model reads it from memory, with a lag
    max_copy_bytes = math.inf  # of a row, above which an index with a `copy_prefix` keeps only its key
    document_form: DocumentForm = "exact"
    # Where each row is a key of its own: its type, as TYPE gives it, and what stands round the row's key in its name.
    row_type = row_key_prefix = row_key_suffix = ""
    prefers_scan_to_child_lookups = False  # reading a whole table beats looking up the children of every parent
    _has_shared_reader = False  # a model without Meta.exclusive reads through it
    _model: weakref.ref[type] | None = None
    # That model's foreign keys by which the table cannot find children yet.
    unenforced_foreign_keys: Sequence[Rule] = ()

    def __init__(self, record: TableRecord, server: Server) -> None:
        partitions = record.shape.partitions if self.has_partitions else 1
        super().__init__(record)
        self.server = server
        self.name = record.model
        self.identity = TableIdentity(record.table_id, record.prefix, server.database, defaults_of(record.fields))
        self.partition_path = record.shape.partition_by or self.key_path
        # Whether a row's partition cannot be told from its primary key.
        self.partitions_ignore_key = partitions > 1 and record.shape.partition_by is not None
        self.home_prefix = keys.home(record.prefix, server.cluster)
        places = [record.prefix + tag for tag in keys.partition_tags(partitions)] if partitions > 1 else []
        self.shards = [
            Shard(self, n, prefix, server.slot(prefix)) for n, prefix in enumerate(places or [self.home_prefix])
        ]
        self._codecs: OwnedCache[Table, Codec] = OwnedCache()
        names = {index: self.set_name(index) for index in record.indexes if index.form in SORTED_SETS}
        self.sets = SortedSets(names, [index for index in names if self.index("interval", *index.paths) == index])

    @cached_property
    def home_shard(self) -> Shard:
        """The shard that has the record. A partitioned table keeps no rows there."""
        first = self.shards[0]
        return (
            first
            if first.prefix == self.home_prefix
            else Shard(self, 0, self.home_prefix, self.server.slot(self.home_prefix))
        )

    @cached_property
    def rule_readers(self) -> list[tuple[Rule, Callable[[Doc | None, Doc], Values | None]]]:
        """Each of the table's rules, with its function from a row's old and new versions to the values to check."""
        return [(rule, new_values_reader(rule)) for rule in self.record.rules]

    @property
    def feed_shards(self) -> list[Shard]:
        """The shards with the feed's streams: one, but on a cluster each partition, as a script reaches one slot."""
        return self.shards if self.server.cluster else [self.home_shard]

    @property
    def adds_to_feed(self) -> bool:
        """Whether writes go into a feed. Rows that a restore or a conversion copies are no changes."""
        return bool(self.record.feed_lifetime_ms) and not (self.record.closed_for or self.record.converting_to)

    def feed_prefix(self, shard: Shard) -> str:
        """Return how the keys start of the feed's stream that gets a shard's changes."""
        return shard.prefix if self.server.cluster else self.home_prefix

    @property
    def model(self) -> type | None:
        """The class to name in errors, once a write has met it. The store does not keep that class alive."""
        return self._model() if self._model else None

    @model.setter
    def model(self, model: type) -> None:
        self._model = weakref.ref(model)

    @classmethod
    def index_name(cls, record: TableRecord) -> str:
        """Return the name of the RediSearch index that the record needs, or "" if the backend has none."""
        return ""

    @property
    def all_rows_index(self) -> str:
        """The name of the RediSearch index that holds every row, or "" if there is none."""
        return ""

    def create_index_commands(self, name: str) -> list[list[str]]:
        """Return the commands that create the record's RediSearch indexes under this name."""
        return []

    def deferrable_indexes(self, wanted: Collection[Index], rules: Collection[Rule]) -> list[Index]:
        """Return the wanted indexes that only other libraries' rows need, and that would take long to add."""
        return []

    def codec(self, table: Table) -> Codec:
        """Return the model's codec, adapted where the model differs from the record."""
        codec = self._codecs.get(table)
        return codec or self._codecs.setdefault(
            table, codec_for(SchemaComparison(table, self.record), self.document_form)
        )

    def loader(self, table: Table) -> Callable[[bytes], list[Any]]:
        """Return a function that turns a page of documents into models, each of which remembers its document."""
        load, form, birth = self.codec(table).load, self.document_form, self.identity
        return lambda page: load(page, form, birth)

    def projector(self, table: Table, names: set[str]) -> Callable[[bytes], list[Any]]:
        """Return a function that turns a page of documents into rows that need only have these fields."""
        return self.codec(table).projection(names, self.document_form)

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        """Return the index that only this backend has for a column that is looked up or has vectors, or None."""
        return None

    def unindexable_field(self, text: bytes) -> Path | None:
        """Return the field, if any, for which the backend's own index leaves this document out."""
        return None

    def is_exclusive(self, table: Table) -> bool:
        """Tell whether only this library writes the rows: the model says so, or the backend lets no other."""
        return table.exclusive or not self.shares_rows

    def require_exclusive(self, table: Table, feature: str) -> None:
        """Raise SchemaError, naming the feature that needs it, unless only this library writes the rows."""
        if not self.is_exclusive(table):
            raise SchemaError(
                f"{feature} would miss what other libraries write to {table.name}. "
                f"If only rlj-om writes that table, set {table.name}.Meta.exclusive = True."
            )

    def note_reader(self, table: Table) -> None:
        """Let reads skip the checks for other writers, for as long as every model that reads here is exclusive."""
        if table.cache:
            self.require_exclusive(table, "Meta.cache")
            self.has_copy = True
            self.has_lagging_copy |= table.cache.max_lag > 0
        self._has_shared_reader |= not self.is_exclusive(table)
        for shard in self.shards:
            if "key_set" in shard.wire:  # which then stands in for the backend's own count of rows
                shard.wire["exclusive"] = not self._has_shared_reader

    def reads_as_indexed(self, table: Table) -> bool:
        """Tell whether the model reads the values that the indexes hold, so that an index can answer by itself."""
        # A codec adapts rows if the model differs from the record, so that stored values are changed as they are read.
        return not self.codec(table).adapts_rows

    # Names and places

    def key_of(self, data: Data) -> str | None:
        """Return the text of a document's primary key, or None if it has none that can be read."""
        value = read_or_none(value_reader(self.key_path), data)
        if value is None and self.new_names:
            value = read_or_none(value_reader(self.key_path), self._under_new_names(data))
        return None if value is None else self.key_text(value)

    def key_set_member(self, name: bytes) -> bytes | None:
        """Return a row's member in the sorted set of primary keys, from its Redis key, or None if that is no row's."""
        return None

    def _under_new_names(self, data: Data) -> Data:
        """Add the present names of renamed fields, since a model may remember its row from before the renaming."""
        return {self.new_names[name]: value for name, value in data.items() if name in self.new_names} | data

    def shard_for(self, value: Any) -> Shard:
        """Return the shard for rows with this value of the partition key."""
        if len(self.shards) == 1 or value is None:
            return self.shards[0]
        text = kinds.KINDS[self.partition_path.kind].text(value)
        return self.shards[keys.partition_of(text, len(self.shards))]

    def is_partitioned_by(self, path: Path) -> bool:
        """Tell whether this field decides which of several shards a row is in."""
        return len(self.shards) > 1 and self.is_same_field(path, self.partition_path)

    def routes(self, path: Path, values: Collection[Any], among: Sequence[Shard]) -> Mapping[Shard, Collection[Any]]:
        """Map each shard to the values to look for there. Unless the field decides the shard, all go to `among`."""
        if not self.is_partitioned_by(path):
            return dict.fromkeys(among if values else (), values)
        routed: dict[Shard, list[Any]] = {}
        for value in values:
            routed.setdefault(self.shard_for(value), []).append(value)
        return routed

    def shard_of(self, data: Data) -> Shard:
        """Return the shard that a document belongs in."""
        if len(self.shards) == 1:
            return self.shards[0]
        return self.shard_for(
            value_reader(self.partition_path)(self._under_new_names(data) if self.new_names else data)
        )

    def index_keys(self, index: Index) -> list[str]:
        """Return the names of an index's keys in each shard. A bucket index lists none: it has a key for each value."""
        name = self.set_name(index)
        if index.form == "rollup":
            return [name, name + keys.TOTALS]
        if index.form == "text":
            return [name, name + keys.POSTINGS, name + keys.TERMS]
        return [name] if index.form in SORTED_SETS else []

    def copy_prefix(self, index: Index) -> str | None:
        """Return how the names of the hashes start in which an index keeps copies of rows, or None."""
        return None

    @abstractmethod
    def location(self, shard: Shard, key: str) -> str:
        """Say where a row is, as for a message. Where each row is a Redis key of its own, this is that key."""

    @abstractmethod
    def fetch_rows_command(self, shard: Shard, row_keys: Sequence[str]) -> tuple[str, ...]:
        """Return the command that gives these rows' documents."""

    @abstractmethod
    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, str]:
        """Return the command that gives one row's document."""

    @abstractmethod
    def exists_without_ttl(self, shard: Shard, row_keys: Collection[str]) -> list[tuple[str, ...]]:
        """Return expectations, each with a subject for every key, that show that rows exist and will not expire."""

    def equality_command_builder(self, path: Path) -> EqualityCommandBuilder | None:
        """Return a function from a shard and a value to the command that names the rows with that value.

        It serves values with few rows; see lua/read/equal.lua. Return None if the field has no such command.
        """
        if self.is_key(path):
            return None
        name, token = self.set_name(self._order_index(path)), tokenizer(path)

        def command(shard: Shard, value: Any) -> tuple[Any, ...]:
            # A member is the value's token, NUL and a row's key, so this range holds just that value's rows.
            start = token(value)
            return ("ZRANGEBYLEX", shard.prefix + name, f"[{start}", f"({start}\1", b"LIMIT", b"0", b"33")

        return command

    # Upkeep

    def is_indexed(self, doc: Doc) -> bool:
        """Tell whether the row is in the sorted sets, as it is unless another library wrote it."""
        return True

    def unmark_foreign_rows(self, shard: Shard, rows: Mapping[str, Doc], commands: Commands) -> None:
        """Add commands that keep other libraries' rows from passing for ours after the sorted sets have changed."""

    def entries(self, key: str, doc: Doc) -> list[tuple[str, str]]:
        """Return each sorted set that a stored row is in, with its member there."""
        return self.sets.entries(key, doc) if self.is_indexed(doc) else []

    def members(self, rows: Mapping[str, Doc], sets: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each of these sorted sets, with the members that the rows have in it."""
        if self.shares_rows:
            rows = {key: doc for key, doc in rows.items() if self.is_indexed(doc)}
        return self.sets.members(rows, sets)

    def expiry_member(self, key: str, doc: Doc) -> str:
        """Return a row's member in the sorted set of deadlines."""
        return key

    def add_deadline(self, shard: Shard, key: str, doc: Doc, commands: Commands) -> None:
        """Add the command that lists a row in the sorted set of deadlines."""
        commands.add("ZADD", shard.prefix + self.expiry).extend((str(doc.deadline), self.expiry_member(key, doc)))

    def refuse_indexed_deadlines(self, key: str, doc: Doc | None) -> None:
        """Raise SchemaError if an indexed field has a time to live, since no index would hear of its end."""
        if not (doc and self.record.shape.hashes):  # only a HashModel's fields can expire
            return
        for name in doc.field_deadlines:
            if any(name in members_read(index.paths) for index in self.record.indexes):
                raise SchemaError(
                    f"{self.name}.{name} is indexed, so it cannot expire as it would in {self.name} {key}. "
                    f"Clear its time to live with persist_field({name!r}), or do without the index."
                )

    @abstractmethod
    def write_rows(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add the commands that store or delete these rows and their copies."""

    def write(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add all the commands for these changes: rows, index entries, and the lists of large and expiring rows."""
        rows: list[RowChange] = []
        for key, old, new in changes:
            changed = None
            if old:
                if self.is_indexed(old):
                    changed = document.changed_members(old, new) if new else set()
                if len(old.text) > LARGE_ROW // 2:  # the server may have respelt it
                    commands.add("ZREM", shard.prefix + keys.LARGE).append(key)
                # Looking for a mark in the text saves parsing it.
                if EXPIRES_MARK in old.text and old.deadline:
                    commands.add("ZREM", shard.prefix + self.expiry).append(self.expiry_member(key, old))
            if new:
                if len(new.text) > LARGE_ROW:
                    commands.add("ZADD", shard.prefix + keys.LARGE).extend((str(len(new.text)), key))
                    commands.add("HSET", shard.prefix + keys.META)[:] = ("large", "1")
                if ANY_EXPIRES_MARK in new.text:  # which also finds the deadline of a field
                    self.refuse_indexed_deadlines(key, new)
                    if new.deadline:
                        self.add_deadline(shard, key, new, commands)
            rows.append((key, old, new, changed))
        if self.record.feed_lifetime_ms:
            self._write_feed(shard, changes, commands)
        self.write_rows(shard, changes, commands)
        self.sets.move(shard.prefix, rows, commands)

    def _write_feed(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add the commands that keep the table's feed."""
        if self.expires_natively:
            feed.copy_expiring_rows(shard.prefix, changes, commands)
        if self.adds_to_feed:
            rows_may_move = self.partitions_ignore_key and not self.server.cluster
            feed.add_entries(self.feed_prefix(shard), changes, commands, rows_may_move)

    def copies_of(self, rows: Mapping[str, Doc]) -> list[tuple[str, str, bytes]]:
        """Return the bucket, key and text of each copy that these rows should have."""
        return []

    def edited(self, doc: Doc, values: Data, without: str = "") -> Doc:
        """Return a document with some top-level values replaced and the member `without` removed, using no model."""
        # A field that is being renamed is set under both its names. A member whose name ends in `COPY` is a second
        # spelling of a field's value, and goes when that value is replaced.
        values = self.record.with_both_names(values)
        kept = {
            k: v for k, v in document.loads(doc.text).items() if k != without and k.rstrip(document.COPY) not in values
        }
        return Doc(document.dumps(self._in_stored_form(kept | values)))

    def _in_stored_form(self, raw: Data) -> Data:
        """Return a document's members in the form in which this backend stores them."""
        return raw
