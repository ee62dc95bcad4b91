"""Moves a table to the other backend: stop its writes, copy, verify, switch, and remove the source."""

from collections import defaultdict

from msgspec.structs import replace

from rlj_om.backends import keys, search
from rlj_om.backends.buckets import BucketStore
from rlj_om.backends.search import SearchStore
from rlj_om.backends.store import Change, Commands, Shard, Store, chunks
from rlj_om.engine import search_index
from rlj_om.engine.calls import ask, run_commands
from rlj_om.engine.catalog import Catalog
from rlj_om.engine.scans import fetch_rows, remove_keys, scan_rows
from rlj_om.engine.snapshot import Snapshot
from rlj_om.errors import SchemaError
from rlj_om.maintenance.jobs import Counter, Progress
from rlj_om.schema import document
from rlj_om.schema.codec import same
from rlj_om.schema.document import Doc
from rlj_om.schema.record import Backend, Index, Record
from rlj_om.schema.table import Table
from rlj_om.wire import scripts
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Call


def convert(catalog: Catalog, table: Table, backend: Backend, progress: Progress | None) -> Op[int]:
    """Returns the number of rows moved. Each step follows from the record, so it can be run again."""
    moved = 0
    while True:
        catalog.forget(table.prefix)
        store = yield from catalog.ensure(table)
        record = store.record
        if record.leaving:
            yield from _remove(catalog.store_of(_as(record, table, record.leaving)), record.old_searches)
            yield from catalog.change(store, leaving=None, old_searches=())
        elif record.backend == backend and record.converting:  # the other conversion is called off
            yield from catalog.change(store, converting=None, leaving=record.converting)
        elif record.backend == backend:
            return moved
        elif not record.converting:
            target = catalog.store_of(_as(record, table, backend))
            yield from _refuse_unready(table, store, target)
            searches = (target.record.search,) if target.record.search else ()
            yield from catalog.change(store, converting=backend, old_searches=searches)
        else:
            target = catalog.store_of(_as(record, table, backend))
            try:
                moved = yield from _copy(table, store, target, progress)
            except SchemaError:  # the table must not stay closed to writes
                yield from convert(catalog, table, record.backend, None)
                raise
            new = target.record
            searches = (record.search,) if record.search else ()
            switch = {
                "backend": backend,
                "indexes": new.indexes,
                "search": new.search,
                "old_searches": searches,
            }
            yield from catalog.change(store, True, converting=None, leaving=record.backend, **switch)


def _as(record: Record, table: Table, backend: Backend) -> Record:
    record = replace(record, backend=backend, indexes=table.indexes(backend), search="")
    return replace(record, search=search.index_name(record)) if backend == "search" else record


def _refuse_unready(table: Table, source: Store, target: Store) -> Op[None]:
    record = source.record
    if (
        set(record.rules) != set(table.rules)
        or record.building
        or record.unproven
        or record.dropped
        or record.old_searches
    ):
        raise SchemaError(f"{table.name} has a migration to finish. Run rlj_om.migrate() first.")
    if isinstance(target, SearchStore):
        if obstacle := (yield from search_index.probe(source.server, table.prefix)):
            raise SchemaError(f"The search backend cannot be used at {source.server}: {obstacle}.")

        def refuse(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
            for key in rows:
                raise SchemaError(
                    f"{target.location(shard, key)} holds a row that is not part of {table.name}'s table, and "
                    "would be mixed with it or overwritten. Move such rows away first."
                )
            yield from ()

        yield from scan_rows(target, refuse)


def _copy(table: Table, source: Store, target: Store, progress: Progress | None) -> Op[int]:
    codec, server = table.codec, source.server
    counter, seen = Counter(progress, f"Copying {table.name}"), set[str]()

    def models(store: Store, docs: list[Doc]) -> list[object]:
        page = b",\n".join(doc.text for doc in docs)
        return Snapshot.parse(store, page, lambda text: codec.parse(text, store.record.backend))

    def placed(rows: dict[str, Doc]) -> dict[Shard, list[str]]:
        places = defaultdict(list)
        for key, doc in rows.items():
            places[target.shard_of(doc.data)].append(key)
        return places

    def copy(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        docs = dict(zip(rows, codec.encode(models(source, list(rows.values())), target.record.backend), strict=True))
        asking = [("PEXPIRETIME", source.location(shard, key)) for key in rows if source.expires_natively]
        deadlines = (yield from run_commands(server, shard.at, asking)) or [doc.deadline or -1 for doc in rows.values()]
        for (key, old), deadline in zip(rows.items(), deadlines, strict=True):
            extra = {name: value for name, value in old.data.items() if name not in codec.own and not codec.open}
            extra |= {document.EXPIRES: deadline} if deadline > 0 else {}
            docs[key] = target.edited(docs[key], extra) if extra else docs[key]
        for place, row_keys in placed(docs).items():
            for chunk in chunks(row_keys, 250):
                commands = Commands()
                target.write(place, [Change(key, None, docs[key]) for key in chunk], commands)
                yield from ask(server, Call(scripts.COPY, place.at, commands.flat()))
        seen.update(key for key, deadline in zip(rows, deadlines, strict=True) if deadline == -1)
        counter.add(len(rows))

    def verify(_: Shard, rows: dict[str, Doc]) -> Op[None]:
        for place, row_keys in placed(rows).items():
            copies = yield from fetch_rows(place, row_keys)
            pairs = zip(
                models(source, [rows[key] for key in copies]),
                models(target, list(copies.values())),
                strict=True,
            )
            differing = [key for key, pair in zip(copies, pairs, strict=True) if not same(*pair)]
            for key in differing + [key for key in row_keys if key not in copies and not rows[key].deadline]:
                raise _changed(table, key)
        seen.difference_update(rows)
        counter.add(len(rows))

    if isinstance(target, SearchStore):
        yield from search_index.create(target, target.record.search)
    else:  # other writers may have changed the source since an earlier try
        yield from _remove(target, ())
    yield from scan_rows(source, copy)
    moved, counter = counter.count, Counter(progress, f"Verifying {table.name}")
    yield from scan_rows(source, verify)
    for key in seen:
        raise _changed(table, key)
    return moved


def _changed(table: Table, key: str) -> SchemaError:
    return SchemaError(
        f"{table.name} {key} differs from its copy, so the table was left as it was. "
        "Stop the programs that write to it without rlj_om, and convert again."
    )


def _remove(store: Store, searches: tuple[str, ...]) -> Op[None]:
    """Removes all that one backend holds of a table."""
    server = store.server

    def unlink(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        if rows:
            yield from run_commands(server, shard.at, [("UNLINK", *(store.location(shard, key) for key in rows))], True)

    for name in searches:
        yield from search_index.drop(server, name)
    for shard in store.shards:
        yield from remove_keys(shard, store.folder, "zset")
        yield from run_commands(server, shard.at, [("UNLINK", shard.at + store.expiry)], write=True)
        if isinstance(store, BucketStore):
            for rule in (rule for rule in store.record.rules if rule.parent):
                yield from remove_keys(shard, store.bucket_name(Index("bucket", rule.paths)), "hash")
            yield from run_commands(server, shard.at, [("UNLINK", shard.at + keys.ROWS)], write=True)
    if isinstance(store, SearchStore):
        yield from scan_rows(store, unlink)
