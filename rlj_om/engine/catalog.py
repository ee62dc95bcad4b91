"""The records of a server's tables: loading them, setting a table up at first use, and changing them."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from rlj_om.backends import keys, search
from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.search import SearchStore
from rlj_om.backends.store import SORTED_SETS, Store
from rlj_om.engine import search_index
from rlj_om.engine.calls import Trouble, ask, direct, run_commands
from rlj_om.engine.scans import STEP, starting_with
from rlj_om.errors import SchemaError, ServerError, SnapshotError, UnreachableError
from rlj_om.schema.record import FORMAT, Backend, Record
from rlj_om.schema.table import Table
from rlj_om.wire import scripts
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import PATIENCE, Call, Server

T = TypeVar("T")
Family = dict[str, Store]  # by key prefix: a table and all that a write to it may have to consult

_MOST_CACHED = 1000
_RESTARTS = 3


def _stamp(after: int = 0) -> int:
    """A version that also differs from those of a table that was deleted and made again."""
    return max(after + 1, time.time_ns() // 1000)


class Catalog:
    def __init__(self, server: Server, backend: Callable[[], str]) -> None:
        self.server = server
        self.backend = backend  # for new tables: auto, search or buckets
        self.sweep_after = 0.0  # when expired rows may next be cleared away
        self._stores: dict[str, Store] = {}
        # All derived from the records, so all dropped when one of them changes.
        self.bound: dict[Table, Store] = {}
        self.families: dict[Table, Family] = {}
        self.plans: dict[Any, Any] = {}

    def forget(self, at: str = "") -> None:
        self._stores = {p: s for p, s in list(self._stores.items()) if at and not at.startswith(p)}
        self.bound, self.families, self.plans = {}, {}, {}

    def store_of(self, record: Record) -> Store:
        return (SearchStore if record.backend == "search" else BucketStore)(record, self.server)

    def persist(self, attempt: Callable[[], Op[T]], final: Callable[[], bool] = bool) -> Op[T]:
        """Runs an operation, starting it again after trouble that can be mended, unless `final()`."""
        deadline, troubles, restarts = 0.0, 0, 0
        while True:
            try:
                return (yield from attempt())
            except Trouble as trouble:
                troubles += 1
                deadline = deadline or time.monotonic() + PATIENCE
                restarts += trouble.status == "lost"
                yield from self._mend(trouble)
                if final() or restarts > _RESTARTS or (time.monotonic() > deadline and troubles > 10):
                    raise SnapshotError(
                        f"The read of {trouble.at}* cannot go on from the instant at which it began: it paused "
                        "for over a minute, too much was written meanwhile, or the table was migrated. "
                        "Run it again, and take the rows sooner, or use all()."
                    ) from None
                if troubles > 2:
                    yield Sleep(0.02)
            except SnapshotError:
                restarts += 1
                if final() or restarts > _RESTARTS:
                    raise

    def _mend(self, trouble: Trouble) -> Op[None]:
        store = next((s for s in list(self._stores.values()) if s.shards[0].at == trouble.at), None)
        if trouble.status == "dropped" and isinstance(store, SearchStore):
            # The count of failures never falls, so once no row is at fault, remember that it is old.
            try:
                yield from search_index.refuse_dropped_rows(store)
            except Trouble:
                self.forget(trouble.at)
            else:
                store.shards[0].wire["failures"] = trouble.detail
        elif trouble.status == "noindex" and isinstance(store, SearchStore):
            yield from search_index.create(store, store.record.search)
            self.forget(trouble.at)  # its count of failures starts again
        elif trouble.status != "lost":
            self.forget(trouble.at)

    # Loading

    def load(self, prefix: str) -> Op[Store | None]:
        """The table with this key prefix, if it has been set up."""
        if prefix in self._stores:
            return self._stores[prefix]
        if not self.server.known:
            yield from self.server.open(prefix)
        home = keys.home(prefix, self.server.cluster)
        [text] = yield from run_commands(self.server, home, [("HGET", home + keys.META, "record")])
        if text is None:
            return None
        try:
            found = msgspec.json.decode(text)["format"]
            if found != FORMAT:
                raise SchemaError(f"{home}{keys.META} has format {found}, not {FORMAT}. Upgrade rlj-om.")
            record = msgspec.json.decode(text, type=Record)
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            raise SchemaError(f"{home}{keys.META} does not hold a table's record: {error}") from None
        return (yield from self.adopt(record))

    def adopt(self, record: Record) -> Op[Store]:
        store = self.store_of(record)
        # Whoever changed the record may not have told every partition, nor those that a conversion empties.
        partitioned = BucketStore(record, self.server) if record.converting or record.leaving else store
        for shard in partitioned.shards:
            if shard.at != store.home:
                [version] = yield from run_commands(self.server, shard.at, [("HGET", shard.at + keys.META, "version")])
                if int(version or 0) < record.version:
                    args = [shard.at, "", record.version, record.layout]
                    yield from ask(self.server, Call(scripts.RECORD, shard.at, args))
        if len(self._stores) > _MOST_CACHED:
            self.forget()
        self._stores[record.prefix] = store
        return store

    def bind(self, table: Table) -> Op[Store]:
        """The store to read a model from."""
        if table in self.bound:
            return self.bound[table]
        try:
            store = yield from self.ensure(table)
        except UnreachableError:
            raise
        except ServerError as refusal:
            store = yield from self._unwritable(table, refusal)
        if len(self.bound) + len(self.plans) > _MOST_CACHED:
            self.forget()
        self.bound[table] = store
        return store

    def _unwritable(self, table: Table, refusal: ServerError) -> Op[Store]:
        """A table that was never set up is empty, also on a replica or for a user who may only read."""
        cause = f"{getattr(refusal.__cause__, 'status_code', '')} {refusal}"
        if not re.search(r"\b(READONLY|OOM|NOPERM|ACL)\b", cause):
            raise refusal
        if (yield from self.load(table.prefix)) or (yield from self._has_bucket_rows(table)):
            raise refusal
        if (yield from self._json_row(table)):
            raise refusal
        return self._unrecorded(table)

    def _unrecorded(self, table: Table) -> Store:
        """A store that is current for as long as the table has no record."""
        return self.store_of(replace(self._new_record(table, "buckets"), version=0, layout=0))

    def ensure(self, table: Table) -> Op[Store]:
        """The model's store, set up now if this is its first use."""
        store = yield from self.load(table.prefix)
        while store is None:
            yield from self._set_up(table)
            store = yield from self.load(table.prefix)
        if store.record.shape != table.shape:
            self.forget(store.home)
            raise SchemaError(
                f"{table.name} is stored at {table.prefix}* with {_describe(store.record.shape)}, but the model "
                f"has {_describe(table.shape)}. To change that: `rlj export` the rows with the old model, give "
                "the new model another Meta.model_key_prefix, and `rlj load` them."
            )
        return store

    def family(self, table: Table) -> Op[Family]:
        """The stores that a write to the model needs."""
        if table in self.families:
            return self.families[table]
        cache = self.families
        store = yield from self.ensure(table)
        for rule in table.rules:
            if rule not in store.record.rules:
                self.forget(store.home)
                raise SchemaError(
                    f"{table.name} declares {rule}, which the table at {table.prefix}* does not have. "
                    "Run rlj_om.migrate(), or update this program if its models are the older ones."
                )
        if store.record.backend == "search":  # redis-om may have stored children that we have never read
            for child in _descendants(table):
                yield from self.link(child)
        yield from self.link(table)
        family: Family = {}
        queue = [table.prefix]
        for prefix in queue:
            if prefix not in family and (member := (yield from self.load(prefix))):
                family[prefix] = member
                queue += member.record.children
        for rule in family[table.prefix].record.rules if table.prefix in family else ():
            if rule.parent and (parent := (yield from self.load(rule.parent))):
                family.setdefault(rule.parent, parent)
        if table.prefix not in family or cache is not self.families:  # something changed meanwhile
            return (yield from self.family(table))
        cache[table] = family
        return family

    def link(self, table: Table) -> Op[None]:
        """Tells each parent of its child, so that any process that deletes a parent knows to look there."""
        yield from self.ensure(table)
        for reference in table.references:
            while table.prefix not in (parent := (yield from self.ensure(reference.parent))).record.children:
                yield from self.change(parent, children=(*parent.record.children, table.prefix))

    # Setting up and changing

    def _new_record(self, table: Table, backend: Backend) -> Record:
        stamp = _stamp()
        record = Record(FORMAT, backend, table.name, table.prefix, table.shape, stamp, stamp, stamp)
        record = replace(record, key_names=table.key_names, indexes=table.indexes(backend), rules=table.rules)
        return replace(record, search=search.index_name(record)) if backend == "search" else record

    def _set_up(self, table: Table) -> Op[None]:
        has_rows = yield from self._has_bucket_rows(table)
        record = self._new_record(table, "buckets" if has_rows else (yield from self._choose(table)))
        store = self.store_of(record)
        if isinstance(store, SearchStore):
            _refuse_nesting(table)
            yield from search_index.create(store, record.search)
            ours = ("FT.AGGREGATE", record.search, "-ismissing(@ours)", "LIMIT", 0, 1, *search_index.EXACTLY)
            has_rows = len((yield from run_commands(self.server, store.home, [ours]))[0]) > 1
        if has_rows:  # they were restored without their record, so nothing is known of their indexes
            trusted = record.indexes[:1] if record.backend == "buckets" else ()
            building = [i for i in record.indexes if i.form in (*SORTED_SETS, "bucket") and i not in trusted]
            record = replace(record, building=tuple(building), unproven=record.rules)
        yield from self._store(record, expected="")
        if isinstance(store, SearchStore):  # it may have rows from redis-om, though nothing was written here
            yield from self.link(table)

    def _has_bucket_rows(self, table: Table) -> Op[bool]:
        for shard in self._unrecorded(table).shards:
            if (yield from run_commands(self.server, shard.at, [("EXISTS", shard.at + keys.ROWS)])) == [1]:
                return True
        return False

    def _choose(self, table: Table) -> Op[Backend]:
        wanted = self.backend()
        if wanted == "buckets":
            return "buckets"
        obstacle = yield from search_index.probe(self.server, table.prefix)
        if obstacle is None:
            return "search"
        if wanted == "search":
            raise SchemaError(f"The search backend cannot be used at {self.server}: {obstacle}. Use 'auto'.")
        if key := (yield from self._json_row(table)):
            raise SchemaError(
                f"{table.name} has rows from redis-om, such as {key}, that the buckets backend would not see, "
                f"and the search backend cannot be used: {obstacle}. Use a server with RediSearch 2.10 or later."
            )
        return "buckets"

    def _json_row(self, table: Table) -> Op[str | None]:
        """The key of a row that redis-om stored for this model, if there is one."""
        if self.server.cluster:
            return None
        error = (yield from direct(self.server, "JSON.TYPE", table.prefix + "rlj:a")).error
        if error and "unknown command" in str(error):
            return None
        cursor, pattern = b"0", starting_with(table.prefix)
        while True:
            page = ("SCAN", cursor, "MATCH", pattern, "TYPE", "ReJSON-RL", "COUNT", STEP)
            [(cursor, names)] = yield from run_commands(self.server, table.prefix, [page])
            if names or cursor == b"0":
                return names[0].decode(errors="replace") if names else None

    def _store(self, record: Record, expected: int | str) -> Op[bool]:
        home = keys.home(record.prefix, self.server.cluster)
        args = [home, expected, record.version, record.layout, msgspec.json.encode(record)]
        reply = yield from ask(self.server, Call(scripts.RECORD, home, args))
        self.forget(home)
        return bool(reply[1])

    def change(self, store: Store, breaks_reads: bool = False, **fields: Any) -> Op[Store | None]:
        """The store after changing its record; None if another process changed the record first."""
        old = store.record
        version = _stamp(old.version)
        record = replace(old, version=version, layout=version if breaks_reads else old.layout, **fields)
        return (yield from self.adopt(record)) if (yield from self._store(record, old.version)) else None


def _describe(shape: Any) -> str:
    by = f" by {shape.partition_by}" if shape.partition_by else ""
    return f"key {shape.key} ({shape.key.kind}, as '{shape.pattern}') and {shape.partitions} partition(s){by}"


def _descendants(table: Table) -> list[Table]:
    known, found = table.others.tables(), [table]
    for parent in found:
        for child in known:
            try:
                if child not in found and any(reference.parent is parent for reference in child.references):
                    found.append(child)
            except SchemaError:  # it will say so when it is used
                continue
    return found[1:]


def _refuse_nesting(table: Table) -> None:
    for other in table.others.tables():
        if other.prefix != table.prefix and (
            other.prefix.startswith(table.prefix) or table.prefix.startswith(other.prefix)
        ):
            raise SchemaError(
                f"The key prefixes of {table.name} ({table.prefix}) and {other.name} ({other.prefix}) nest, so "
                "RediSearch would mix their rows. Change one Meta.model_key_prefix."
            )
