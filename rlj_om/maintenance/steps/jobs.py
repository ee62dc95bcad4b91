"""What the long operations share: reports, and steps that are safe beside live writers."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rlj_om.backends.commands import Commands, chunks
from rlj_om.backends.search.json_rows import SearchStore
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import Command, run_on_shard
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import SchemaError
from rlj_om.schema import tenants
from rlj_om.schema.records.document import COPY_MARK, Doc
from rlj_om.schema.records.record import Data, read_or_none
from rlj_om.wire.effects import Op
from rlj_om.write.commit import Write
from rlj_om.write.draft import Draft

Progress = Callable[[str, int], None]  # what is being done, and to how many rows so far
Rewrite = Callable[[str, Doc], Doc | None]  # a row's new document, or None to leave it
Reindex = Callable[[str, Doc | None, Commands], None]

ROWS_PER_SCRIPT = 100  # rows in one script
KEYS_IN_MEMORY = 20_000  # of the rows that a job has seen; the others go to a file

log = logging.getLogger("rlj_om.maintenance")

_decode_objects = msgspec.json.Decoder(list[Data]).decode


@dataclass
class Problem:
    """A fault that `check` found in a row, an index or a constraint. Its key is "*" if no single row has it."""

    model: str
    """The model's name."""
    key: str
    """The row's primary key, as text."""
    kind: str
    """What is at fault: "row", "index", "unique", "no_overlap" or "foreign_key"."""
    message: str
    """The fault, in words."""
    repaired: bool = False
    """Whether `check(repair=True)` has mended it."""
    tenant: str = field(default_factory=tenants.current.get)
    """The tenant whose table it is in. It is empty outside any tenant."""

    def __str__(self) -> str:
        text = f"{self.model} {self.key}: {self.message}{' (repaired)' if self.repaired else ''}"
        return text if self.tenant == tenants.current.get() else tenants.labelled(self.tenant, text)


class ProgressCounter:
    """Counts the rows that a job has handled, and reports each new count to a progress callback."""

    def __init__(self, progress: Progress | None, what: str) -> None:
        self.progress = progress
        self.what = what
        self.count = 0

    def add(self, rows: int) -> None:
        self.count += rows
        if self.progress:
            self.progress(self.what, self.count)


class _RowUpdate(Write):
    """One atomic write that rewrites or reindexes a batch of rows.

    A row that has changed since it was seen goes into `deferred`, for the caller to write by itself.
    """

    def __init__(
        self,
        catalog: Catalog,
        related: RelatedStores,
        shard: Shard,
        rows: Mapping[str, Doc | None],
        rewrite: Rewrite | None,
        reindex: Reindex | None,
    ) -> None:
        super().__init__(catalog, related)
        self.shard, self.rows, self.rewrite, self.reindex = shard, rows, rewrite, reindex
        # `known` has the rows as the write believes them to be stored. A retry replaces those that have changed.
        self.known[shard.store].update(rows)
        self.deferred: dict[str, Doc | None] = {}

    def _undeferred_rows(self) -> Iterable[tuple[str, Doc | None]]:
        """Return the key and the latest known document of each row that has not been deferred."""
        known = self.known[self.shard.store]
        return [(key, known[key]) for key in self.rows if key not in self.deferred]

    def fill_draft(self, draft: Draft) -> None:
        """Defer each row that has changed since it was seen, and put the others' new documents into the draft."""
        store = self.shard.store
        for key, doc in self._undeferred_rows():
            if doc is not self.rows[key] and len(self.rows) > 1:  # a busy row must not hold up the others
                self.deferred[key] = self.known[store].pop(key)
            elif self.rewrite and doc and draft.get(store, key) and (new := self.rewrite(key, doc)):
                draft.put(store, key, new)

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """Append the commands that reindex each row which this write does not store again."""
        store = self.shard.store
        for key, doc in self._undeferred_rows():
            if self.reindex and key not in draft.rows[store]:
                self.reindex(key, doc if doc and belongs_in_shard(self.shard, doc) else None, commands(self.shard))
                store.unmark_foreign_rows(self.shard, {key: doc} if doc else {}, commands(self.shard))


def decode_together(rows: dict[Any, Doc]) -> None:
    """Replace the rows' documents with decoded ones, in one call, which is quicker than one for each.

    If any row is malformed, all are left to be decoded singly when they are used.
    """
    # A document with `COPY_MARK` has second, exact spellings of some values, so it cannot be decoded as plain JSON.
    plain = {key: doc.text for key, doc in rows.items() if COPY_MARK not in doc.text}
    try:
        values = _decode_objects(b"[%b]" % b",".join(plain.values()))
    except msgspec.DecodeError:
        return
    if len(values) == len(plain):
        rows.update(zip(plain, map(Doc, plain.values(), values), strict=True))


def refuse_converting(store: Store) -> None:
    """Raise SchemaError if the table's conversion to another backend is unfinished."""
    record = store.record
    if record.converting_to or record.backend_to_remove:
        target = record.converting_to or record.backend
        raise SchemaError(f"The conversion of {store.name} to {target} is unfinished. Run it again first.")


def belongs_in_shard(shard: Shard, doc: Doc) -> bool:
    """Return whether the row's partition key puts it in this shard."""
    return read_or_none(shard.store.shard_of, doc.data) is shard


def remove_unchanged(store: SearchStore, shard: Shard, rows: Mapping[str, Doc], *also: Command) -> Op[None]:
    """Remove the keys of rows that have been copied elsewhere. The job starts again if one has changed since."""
    unchanged = [store.expectation(shard, key, doc) for key, doc in rows.items()]
    yield from run_on_shard(
        shard, [*unchanged, ("UNLINK", *(store.location(shard, key) for key in rows)), *also], write=True
    )


def update_rows(
    catalog: Catalog,
    shard: Shard,
    rows: Mapping[str, Doc | None],
    rewrite: Rewrite | None = None,
    reindex: Reindex | None = None,
) -> Op[None]:
    """Rewrite or reindex each row as it is at that moment. `rows` has the rows as they were last seen."""
    related = yield from catalog.with_parents(shard.store)
    for batch in chunks(list(rows.items()), ROWS_PER_SCRIPT):
        step = _RowUpdate(catalog, related, shard, dict(batch), rewrite, reindex)
        yield from step.run()
        for key, doc in step.deferred.items():
            yield from _RowUpdate(catalog, related, shard, {key: doc}, rewrite, reindex).run()
