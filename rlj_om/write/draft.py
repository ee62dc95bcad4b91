"""A write being worked out: what the client believes is stored, and what it wants instead.

The write script confirms every belief before it changes anything. Where one is wrong it says so,
and the draft is worked out again.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rlj_om.backends.commands import DocChange
from rlj_om.backends.store import Store
from rlj_om.catalog.tables import RelatedStores
from rlj_om.errors import SchemaError
from rlj_om.schema.records.document import EXPIRES_MARK, Doc
from rlj_om.schema.records.record import Names, Rule, read_or_none, value_reader
from rlj_om.write import limits

Rows = defaultdict[Store, dict[str, Doc | None]]
ParentsByForeignKey = dict[tuple[Store, Rule], dict[Any, None]]  # for a child's foreign key, the keys of parents
ClearKey = Callable[[Store, Doc, Names], Doc]  # gives a child's document with None in these members

_new_tuple = tuple.__new__  # makes a named tuple in half the time


def _clear_key(store: Store, doc: Doc, members: Names) -> Doc:
    return store.edited(doc, dict.fromkeys(members))


class Draft:
    """The rows that a write believes are stored (`known`), and the rows that it will leave (`rows`)."""

    # Few writes change these, so each starts as the class has it.
    size = 0  # the bytes of `rows`
    valid_from = 0  # when the last row that it takes for expired did so
    valid_until = 0  # when the first row that it takes for alive expires, if any does
    shortest_ttl_ms = 0  # the least time to live that it gives, in milliseconds

    def __init__(self, related: RelatedStores, known: Rows, now: int | None) -> None:
        self.related = related
        self.known = known  # a row that is not in it is believed absent
        self.rows: Rows = defaultdict(dict)  # the end state of the rows that were written
        # The tables with a row that ends, each with the foreign keys that refer to it.
        self.tables_losing_rows: dict[Store, list[tuple[Store, Rule]]] = {}
        self.removed_parents: ParentsByForeignKey = {}  # the parents that are deleted or due to expire
        self.cascading_parents: ParentsByForeignKey = {}  # those whose deletion changes their children
        # By a model's id and key: its row as it last saw it.
        self.rows_seen_by_models: dict[tuple[int, str], Doc | None] = {}
        self.keys_saved: dict[int, str] = {}  # by a model's id: the key under which it was last saved
        self.now = now or time.time_ns() // 1_000_000  # the server's time is a belief too
        self.most_bytes = limits.MOST_BYTES
        self._children: dict[Store, dict[Rule, dict[Any, list[str]]]] = {}

    def deadline_in(self, seconds: float) -> int:
        """Return the server's time in milliseconds after some seconds, and note the shortest such lifetime."""
        lifetime = max(round(seconds * 1000), 1)
        self.shortest_ttl_ms = min(self.shortest_ttl_ms or lifetime, lifetime)
        return self.now + lifetime

    def period(self, elapsed: float = 0, clock_tolerance: int = 1) -> tuple[int, int]:
        """Return the server's times between which the draft is valid, if sent `elapsed` seconds after it began.

        0 is no bound. Deadlines stand if the clock is where it was thought to be, to a twentieth of the shortest.
        """
        if not self.shortest_ttl_ms:
            return self.valid_from, self.valid_until
        elapsed_ms = int(elapsed * 1000)
        now = self.now + elapsed_ms
        tolerance = min(max(self.shortest_ttl_ms // 20, 10), 250) * clock_tolerance
        latest = now + tolerance + elapsed_ms  # a write that is slow to work out is slow to send
        return max(self.valid_from, now - tolerance), min(self.valid_until or latest, latest)

    def is_expired(self, store: Store, doc: Doc) -> bool:
        """Return whether a row has expired, and narrow the draft's valid period to when that answer holds."""
        deadline = None if store.expires_natively else doc.deadline
        return deadline is not None and self.has_passed(deadline)

    def has_passed(self, deadline: int) -> bool:
        """Return whether a deadline has passed, and narrow the draft's valid period to when that answer holds.

        A deadline is a time in milliseconds. `now` is only a guess at the server's time, so the write script confirms
        that its own clock is within that period.
        """
        if passed := 0 < deadline <= self.now:
            self.valid_from = max(self.valid_from, deadline)
        else:
            self.valid_until = min(self.valid_until or deadline, deadline)
        return passed

    def get(self, store: Store, key: str) -> Doc | None:
        """Return a row as the draft leaves it so far, or None. An unknown row is from now on believed absent."""
        rows = self.rows[store]
        if key in rows:
            return rows[key]
        doc = self.known[store].setdefault(key, None)
        return None if doc and EXPIRES_MARK in doc.text and self.is_expired(store, doc) else doc

    def every(self, store: Store) -> Iterator[tuple[str, Doc]]:
        """Yield the key and final document of each live row that the draft knows."""
        for key in self.known[store]:
            if doc := self.get(store, key):
                yield key, doc

    def put(self, store: Store, key: str, doc: Doc) -> None:
        """Set a row's new document. Raise LimitError if the row or the whole write is too large."""
        rows, size = self.rows[store], len(doc.text)
        if key in rows:
            before = rows[key]
            self.size -= len(before.text) if before else 0
            was_ttl_cleared = before is None or before.clears_ttl
            if was_ttl_cleared and not doc.deadline and self.known[store][key]:
                doc = Doc(doc.text, doc.data)
                doc.clears_ttl = True  # the stored row's time to live must not outlast it
        if size > limits.ROW_BYTES:
            stored = self.known[store].get(key)
            limits.check_row(store.name, key, size, len(stored.text) if stored else 0)
        if self.size > self.most_bytes:
            raise limits.too_many_bytes()
        self.size += size
        rows[key] = doc
        if store in self._children:
            self._index_by_parent(key, doc, self._children[store])

    def learn(self, store: Store, key: str, doc: Doc) -> None:
        """Add a stored row to the known rows, unless its key is known already."""
        self.known[store].setdefault(key, doc)
        self._index_by_parent(key, doc, self._children.get(store, {}))

    @staticmethod
    def _index_by_parent(key: str, doc: Doc, by_rule: dict[Rule, dict[Any, list[str]]]) -> None:
        """List a row's key under each parent that it refers to, in the draft's own index of children."""
        for rule, by_parent in by_rule.items():
            by_parent.setdefault(read_or_none(value_reader(rule.paths[0]), doc.data), []).append(key)

    def changes(self, store: Store) -> list[DocChange]:
        """Return the draft's changes to a table, which include deleting the expired rows that it knows."""
        known, rows = self.known[store], self.rows[store]
        if len(known) > len(rows):
            for key, doc in known.items():
                if doc and key not in rows and self.is_expired(store, doc):
                    rows[key] = None
        changes = []
        for key, new in rows.items():
            if (old := known[key]) or new:
                changes.append(_new_tuple(DocChange, (key, old, new)))
        if store.record.feed_lifetime_ms and len(changes) > 1:
            changes.sort(key=partial(self._place_in_feed, store))
        return changes

    def _place_in_feed(self, store: Store, change: DocChange) -> int:
        """Return a sort key that puts expired rows first, since another change may take their unique values."""
        if not (change.old and EXPIRES_MARK in change.old.text and self.is_expired(store, change.old)):
            return 2
        return 1 if change.new else 0  # a row that is replaced may itself take such a value

    def child_tables(self, store: Store) -> list[Store]:
        return [self.related[prefix] for prefix in store.record.children if prefix in self.related]

    def references_to(self, store: Store) -> list[tuple[Store, Rule]]:
        """Return each foreign key that refers to a table, with the child table that has it."""
        prefix = store.record.prefix
        return [(child, r) for child in self.child_tables(store) for r in child.record.rules if r.parent == prefix]

    def children(self, store: Store, rule: Rule, parent: Any) -> list[tuple[str, Doc]]:
        """Return the key and document of each known row that refers to a parent through this foreign key."""
        read, by_rule = value_reader(rule.paths[0]), self._children.setdefault(store, {})
        if rule not in by_rule:
            by_rule[rule] = {}
            for key, doc in self.every(store):
                by_rule[rule].setdefault(read_or_none(read, doc.data), []).append(key)
        if parent not in by_rule[rule]:
            return []
        docs = ((key, self.get(store, key)) for key in dict.fromkeys(by_rule[rule][parent]))
        return [(key, doc) for key, doc in docs if doc and read_or_none(read, doc.data) == parent]

    def end(self, store: Store, doc: Doc) -> Any:
        """Note that a row will be gone, so that its children are looked for. Return its primary key."""
        if store not in self.tables_losing_rows:
            self.tables_losing_rows[store] = []
            if store.record.children:
                self.tables_losing_rows[store] = self.references_to(store)
                self._refuse_unenforced(store)
        parent = read_or_none(value_reader(store.key_path), doc.data) if self.tables_losing_rows[store] else None
        if parent is not None:
            for reference in self.tables_losing_rows[store]:
                self.removed_parents.setdefault(reference, {})[parent] = None
        return parent

    def _refuse_unenforced(self, store: Store) -> None:
        """Raise SchemaError if a model declares a foreign key to this table that is not enforced yet."""
        for child in self.child_tables(store):
            for rule in child.unenforced_foreign_keys:
                if rule.parent == store.record.prefix:
                    raise SchemaError(
                        f"{child.name} declares {rule}, which its table does not enforce yet, so no {store.name} can "
                        "be deleted or expire. Run rlj_om.migrate() or wait for it, or update this program if its "
                        "models are the older ones."
                    )

    def delete(self, store: Store, key: str, clear_key: ClearKey = _clear_key) -> None:
        """Delete a row, and do to its children what `on_delete` says."""
        queue = [(store, key)]
        for store, key in queue:
            doc = self.get(store, key)
            if doc is None:
                continue
            self.rows[store][key] = None
            parent = self.end(store, doc)
            if parent is None:  # no table refers to this one
                continue
            for child, rule in self.tables_losing_rows[store]:
                if rule.on_delete != "restrict":
                    self.cascading_parents.setdefault((child, rule), {})[parent] = None
                    queue += self.orphan(child, rule, parent, clear_key)

    def orphan(
        self, child: Store, rule: Rule, parent: Any, clear_key: ClearKey = _clear_key
    ) -> list[tuple[Store, str]]:
        """Apply `on_delete` to a deleted parent's known children: clear their key, or return them to be deleted."""
        children = self.children(child, rule, parent)
        if rule.on_delete == "cascade":
            return [(child, key) for key, _ in children]
        for key, doc in children:
            self.put(child, key, clear_key(child, doc, rule.paths[0].steps))
        return []
