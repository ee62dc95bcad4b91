"""Judges a draft's end state, and says what the server must confirm for that judgement to stand."""

from collections import defaultdict
from typing import Any

from rlj_om.backends.store import Change, Part, Shard, Store
from rlj_om.engine.draft import Draft
from rlj_om.errors import ForeignKeyError, IntegrityError, UniqueError
from rlj_om.schema.document import Doc
from rlj_om.schema.record import Rule, leniently, reader


def values_of(rule: Rule, doc: Doc | None) -> tuple[Any, ...] | None:
    """The rule's fields. None if any is NULL, which breaks no constraint."""
    values = doc and tuple([leniently(reader(path), doc.data) for path in rule.paths])
    return None if not values or None in values else values


def overlapping(spans: list[tuple[tuple[Any, ...], str]]) -> list[tuple[str, str]]:
    """Pairs of keys whose closed intervals overlap; each interval that overlaps any is in a pair."""
    pairs = []
    furthest = None
    for (start, end), key in sorted(spans):
        if furthest and start <= furthest[0]:
            pairs.append((furthest[1], key))
        if not furthest or end > furthest[0]:
            furthest = (end, key)
    return pairs


class Conditions:
    """What must hold on the server, and the first constraint that is broken if it does."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.guards: dict[Shard, list[Part]] = defaultdict(list)  # may find only rows that the draft knows
        self.cascades: dict[Shard, list[Part]] = defaultdict(list)  # the same, but they change the end state
        self.parents: dict[Shard, dict[str, tuple[Store, Rule]]] = defaultdict(dict)  # must exist and last
        self.error: IntegrityError | None = None

    def _refuse(self, error: IntegrityError) -> None:
        self.error = self.error or error

    def check(self, store: Store, changes: list[Change]) -> None:
        for rule in store.record.rules:
            if rule.kind == "foreign_key":
                self._parents(store, rule, changes)
                continue
            new = {}
            for key, old, doc in changes:
                values = values_of(rule, doc)
                if doc and values and not self._held(store, rule, old, values):
                    new[key] = (values, doc)
            if new:
                (self._unique if rule.kind == "unique" else self._no_overlap)(store, rule, new)

    def _held(self, store: Store, rule: Rule, old: Doc | None, values: tuple[Any, ...]) -> bool:
        """Whether the row had these values already."""
        if not old or self.draft.is_expired(store, old) or values_of(rule, old) != values:
            return False
        return rule.kind != "no_overlap" or store.is_indexed(old)  # the index relies on this rule

    def _parents(self, store: Store, rule: Rule, changes: list[Change]) -> None:
        parent, read = self.draft.family.get(rule.parent), reader(rule.paths[0])
        wanted: dict[Any, None] = {}
        for _, old, doc in changes:
            value = leniently(read, doc.data) if doc else None
            if value is not None and not (old and self._held(store, rule, old, (value,))):
                wanted[value] = None
        if wanted and parent is None:
            self._refuse(ForeignKeyError(f"{store.name}.{rule.fields} refers to {rule.parent}*, which has no rows."))
        for value in wanted if parent else ():
            assert parent
            key, drafted = parent.key_text(value), self.draft.rows[parent]
            if key in drafted:
                doc = drafted[key]
                if doc is None or doc.deadline:
                    self._refuse(no_parent(store, rule, parent, key))
                if doc is None or doc.persist or not (parent.expires_natively and self.draft.known[parent][key]):
                    continue
            self.parents[parent.shard_for(value)][key] = (store, rule)

    def _unique(self, store: Store, rule: Rule, new: dict[str, tuple[tuple[Any, ...], Doc]]) -> None:
        holders = {values: key for key, (values, _) in new.items()}
        if len(self.draft.known[store]) > len(holders):
            for key, doc in self.draft.every(store):
                holder = holders.get(values_of(rule, doc) or (), key)
                if holder != key:
                    self._refuse(
                        UniqueError(
                            f"{store.name} {holder} would have the same {rule.fields} as {store.name} {key}, "
                            "but that must be unique. Use another value, or change that row."
                        )
                    )
                    break
        by_shard = defaultdict(list)
        for values, doc in new.values():
            by_shard[store.shard_of(doc.data)].append(values)
        for shard, wanted in by_shard.items():
            self.guards[shard] += store.guard(rule.paths, wanted)

    def _no_overlap(self, store: Store, rule: Rule, new: dict[str, tuple[tuple[Any, ...], Doc]]) -> None:
        for key, ((start, end), _) in new.items():
            if start > end:
                self._refuse(IntegrityError(f"{store.name} {key} has its {rule.paths[0]} after its {rule.paths[1]}."))
                return
        spans = [(values, key) for key, doc in self.draft.every(store) if (values := values_of(rule, doc))]
        for one, other in overlapping(spans):
            if one in new or other in new:
                self._refuse(
                    IntegrityError(
                        f"{store.name} {one} and {store.name} {other} would overlap in {rule.fields}, "
                        "which Meta.no_overlap forbids. Both ends of an interval are part of it."
                    )
                )
                break
        self.guards[store.shards[0]] += store.overlapping(rule.paths, [values for values, _ in new.values()])

    def check_endings(self) -> None:
        """No row may be left with a parent that is deleted, or due to expire."""
        for (child, rule), parents in self.draft.ending.items():
            store = self.draft.family[rule.parent]
            by_shard, routed = defaultdict(list), child.partition_path.steps == rule.paths[0].steps
            for parent in dict.fromkeys(parents):
                key = store.key_text(parent)
                end = self.draft.rows[store].get(key)
                if end and not end.deadline and rule.on_delete == "restrict":
                    continue  # it was put back
                for shard in [child.shard_for(parent)] if routed else child.shards:
                    by_shard[shard].append((parent,))
                if (not end or end.deadline) and (left := self.draft.children(child, rule, parent)):
                    remedy = "Delete or move them first" + ("." if end else ", or declare on_delete.")
                    self._refuse(
                        ForeignKeyError(
                            f"{store.name} {key} cannot {'expire' if end else 'be deleted'}: rows refer to it "
                            f"through {child.name}.{rule.fields}, such as {child.name} {left[0][0]}. {remedy}"
                        )
                    )
            acts = rule.on_delete != "restrict" and None in self.draft.rows[store].values()
            for shard, wanted in by_shard.items():
                (self.cascades if acts else self.guards)[shard] += child.guard(rule.paths, wanted)


def no_parent(store: Store, rule: Rule, parent: Store, key: str) -> ForeignKeyError:
    return ForeignKeyError(
        f"{store.name}.{rule.fields} refers to {parent.name} {key}, which does not exist or is due to expire. "
        f"Save that {parent.name} first, or in the same transaction."
    )
