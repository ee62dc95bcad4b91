"""A write being worked out: what the client believes is stored, and what it wants instead.

The write script confirms every belief before it changes anything. Where one is wrong it says so,
and the draft is worked out again.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rlj_om.backends.store import Store
from rlj_om.engine.catalog import Family
from rlj_om.schema.document import Doc
from rlj_om.schema.record import Rule, leniently, reader

Rows = defaultdict[Store, dict[str, Doc | None]]


class NeedsClock(Exception):
    """The draft depends on the server's time, which has not been heard lately."""


class Draft:
    def __init__(self, family: Family, known: Rows, now: int | None) -> None:
        self.family = family
        self.known = known  # a row that is not in it is believed absent
        self.rows: Rows = defaultdict(dict)  # the end state of the rows that were written
        self.ending: dict[tuple[Store, Rule], list[Any]] = {}  # for a foreign key, the parents that end
        self.memory: dict[Any, Any] = {}  # for intents about the same model
        self._now = now
        self._children: dict[Store, dict[Rule, dict[Any, list[str]]]] = {}

    @property
    def now(self) -> int:
        if self._now is None:
            raise NeedsClock
        return self._now

    def is_expired(self, store: Store, doc: Doc) -> bool:
        return not store.expires_natively and doc.deadline is not None and doc.deadline <= self.now

    def get(self, store: Store, key: str) -> Doc | None:
        rows = self.rows[store]
        if key in rows:
            return rows[key]
        doc = self.known[store].setdefault(key, None)
        return None if doc is None or self.is_expired(store, doc) else doc

    def every(self, store: Store) -> Iterator[tuple[str, Doc]]:
        """The end state of the rows that the draft knows of."""
        for key in self.known[store]:
            if doc := self.get(store, key):
                yield key, doc

    def put(self, store: Store, key: str, doc: Doc | None) -> None:
        self.rows[store][key] = doc
        if doc and store in self._children:
            for rule, by_parent in self._children[store].items():
                by_parent.setdefault(leniently(reader(rule.paths[0]), doc.data), []).append(key)

    def references_to(self, store: Store) -> list[tuple[Store, Rule]]:
        children = (self.family[prefix] for prefix in store.record.children if prefix in self.family)
        return [(child, r) for child in children for r in child.record.rules if r.parent == store.record.prefix]

    def children(self, store: Store, rule: Rule, parent: Any) -> list[tuple[str, Doc]]:
        read, by_rule = reader(rule.paths[0]), self._children.setdefault(store, {})
        if rule not in by_rule:
            by_rule[rule] = {}
            for key, doc in self.every(store):
                by_rule[rule].setdefault(leniently(read, doc.data), []).append(key)
        docs = ((key, self.get(store, key)) for key in dict.fromkeys(by_rule[rule].get(parent, ())))
        return [(key, doc) for key, doc in docs if doc and leniently(read, doc.data) == parent]

    def end(self, store: Store, doc: Doc) -> Iterator[tuple[Store, Rule, Any]]:
        """Notes that a row will be gone, so that its children are looked for."""
        parent = leniently(reader(store.key_path), doc.data)
        for child, rule in self.references_to(store) if parent is not None else ():
            self.ending.setdefault((child, rule), []).append(parent)
            yield child, rule, parent

    def delete(self, store: Store, key: str) -> None:
        """Deletes a row, and does to its children what `on_delete` says."""
        queue = [(store, key)]
        for store, key in queue:
            doc = self.get(store, key)
            if doc is None:
                continue
            self.put(store, key, None)
            for child, rule, parent in self.end(store, doc) if store.record.children else ():
                for child_key, child_doc in self.children(child, rule, parent) if rule.on_delete != "restrict" else ():
                    if rule.on_delete == "cascade":
                        queue.append((child, child_key))
                    else:
                        self.put(child, child_key, child.edited(child_doc, {rule.paths[0].steps[0]: None}))
