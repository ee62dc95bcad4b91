"""Lists the rows that deleting some parents would reach, in short steps, and orders them children first.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A `Store` is a table as
Redis holds it, with its indexes, and a `Shard` is one partition of that.

A `Link` says that one `row` refers to a `parent_row` by a foreign key (`rule`). Its `above` is the link by which the
cascade reached that parent. A `Draft` is a write being worked out, which knows the constraints.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from rlj_om.backends.commands import chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import without_expired
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import SchemaError
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule, read_or_none, value_reader
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.read_protocol import FoundRows, ReadProgram
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write.cascade_steps import Link, RowName
from rlj_om.write.constraints import Conditions, children_of
from rlj_om.write.draft import Draft

_PAGE_ROWS = 1000
_PARENTS_PER_LOOKUP = 200


def children_first(catalog: Catalog, table: Table, keys: Collection[Any]) -> Op[list[Link]]:
    """Return the links to act on before these rows are deleted, in order. Raise if a foreign key forbids that."""
    related = yield from catalog.related(table)
    descendants = _Descendants(related, related[table.prefix], list(map(table.source.key.kind.plain, keys)))
    try:
        yield from descendants.explore()
    except SchemaError:  # it stands only if the records are current, which the atomic delete will confirm
        return []
    return (yield from descendants.in_order())


def _name(store: Store, key: Any) -> RowName:
    """Return what identifies a row among all tables: its table's prefix, and its key as text."""
    return store.record.prefix, store.key_text(key)


class _Descendants:
    """The rows below some parents, as they were when each was come across. It keeps their keys, not the rows."""

    def __init__(self, related: RelatedStores, store: Store, keys: Collection[Any]) -> None:
        self._draft = Draft(related, defaultdict(dict), None)  # only to judge by, never to be written
        self._roots = {_name(store, key) for key in keys}
        self._unexplored: dict[Store, list[Any]] = {store: list(keys)}
        self._deleted: dict[RowName, Link] = {}  # each with the link by which the cascade first reached it
        self._links: list[Link] = []
        self._restricting: list[tuple[Link, Doc]] = []

    def explore(self) -> Op[None]:
        """Follow the foreign keys level by level. Raise ForeignKeyError if a row that would remain forbids it all."""
        while level := self._unexplored:
            self._unexplored = defaultdict(list)
            for store, parents in level.items():
                self._draft.end(store, Doc(b"{}"))  # which refuses while a foreign key is not enforced yet
                for child, rule in self._draft.references_to(store):
                    for some in chunks(parents, _PARENTS_PER_LOOKUP):
                        for shard, parts in children_of(child, rule, some):
                            yield from self._read_children(shard, parts, rule, set(some))
        for link, doc in self._restricting:
            if not self._is_deleted(link.row):
                self._refuse(link, doc)

    def _read_children(self, shard: Shard, parts: list[Part], rule: Rule, parents: set[Any]) -> Op[None]:
        """Note the rows of a lookup that refer to these parents. Its pages need not be of one instant."""
        store, parent_store = shard.store, self._draft.related[rule.parent]
        read_key, read_parent = value_reader(store.key_path), value_reader(rule.paths[0])
        while parts:
            snapshot = Snapshot(store.server, {shard.slot: [shard]})
            request = yield from snapshot.send(shard.slot, [ReadProgram(1, parts, _PAGE_ROWS, [])], ahead=False)
            reply = yield from snapshot.receive(request)
            page = FoundRows._make(reply.pages[0])
            for doc in (Doc(text) for text in page.docs if without_expired(store, text, reply.clock)):
                key, parent = read_or_none(read_key, doc.data), read_or_none(read_parent, doc.data)
                if key is not None and parent in parents:
                    row, parent_row = _name(store, key), _name(parent_store, parent)
                    self._note(store, doc, Link(row, key, shard.number, rule, parent, parent_row))
            parts = snapshot.parts_left(shard, page.rest)

    def _note(self, store: Store, doc: Doc, link: Link) -> None:
        """Record a link. If it cascades to a row for the first time, queue that row to have its children read."""
        self._links.append(link)
        if link.rule.on_delete == "restrict":
            self._restricting.append((link, doc))
        elif link.rule.on_delete == "cascade" and not self._is_deleted(link.row):
            self._deleted[link.row] = link._replace(above=self._deleted.get(link.parent_row))
            if store.record.children:
                self._unexplored[store].append(link.key)

    def _is_deleted(self, row: RowName) -> bool:
        return row in self._deleted or row in self._roots

    def _refuse(self, link: Link, doc: Doc) -> None:
        """Raise the error that an atomic delete would give for this row, which restricts its parent's deletion."""
        prefix, key = link.row
        child = self._draft.related[prefix]
        self._draft.known[child][key] = doc
        self._draft.removed_parents[child, link.rule] = {link.parent: None}
        Conditions(self._draft).check_removed_parents()

    def in_order(self) -> Op[list[Link]]:
        """Return the links to act on, so that each row goes only after all the rows that refer to it.

        The parents themselves are left out, as are rows in a cycle, and whatever must wait for those.
        """
        ordered, parents_of, referrers = [], defaultdict(list), Counter[RowName]()
        for links in chunks(self._links):
            for link in links:
                if not self._is_deleted(link.row):  # it stays, and only loses its foreign key
                    ordered.append(link._replace(above=self._deleted.get(link.parent_row)))
                elif link.row != link.parent_row:
                    parents_of[link.row].append(link.parent_row)
                    referrers[link.parent_row] += 1
            yield YIELD_TO_LOOP
        ready = [row for row in self._deleted if row not in referrers]
        for done, row in enumerate(ready, 1):
            ordered.append(self._deleted[row])
            for parent in parents_of.pop(row, ()):
                referrers[parent] -= 1
                if not referrers[parent] and parent in self._deleted:
                    ready.append(parent)
            if done % _PAGE_ROWS == 0:
                yield YIELD_TO_LOOP
        return ordered
