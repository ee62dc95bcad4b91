"""Judges a draft's end state, and says what the server must confirm for that judgement to stand."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from rlj_om.backends.commands import DocChange, chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import ITEMS_PER_STEP, run_on_shard
from rlj_om.errors import ForeignKeyError, IntegrityError, UniqueError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule, read_or_none, value_reader
from rlj_om.schema.records.rules import Values, conflicting_rows, values_of
from rlj_om.wire.effects import Op
from rlj_om.write.draft import Draft


def children_of(
    child: Store, rule: Rule, parents: Collection[Any], again: bool = False
) -> list[tuple[Shard, list[Part]]]:
    """Return the lookups, by shard, that find the rows which refer to these parents.

    With `again`, the write cannot end until they have been run once more and found no other row.
    """
    routes = child.routes(rule.paths[0], parents, child.shards)
    return [
        (shard, [{**part, "again": again} for part in child.constraint_lookup(rule.paths, list(zip(wanted)))])
        for shard, wanted in routes.items()
    ]


def missing_parents(parent: Store, values: Collection[Any]) -> Op[set[Any]]:
    """Return those of the keys that a write could not refer to now: no row has them, or it is due to expire."""
    missing = set()
    for shard, wanted in parent.routes(parent.key_path, values, parent.shards).items():
        for chunk in chunks(list(wanted), ITEMS_PER_STEP):
            asked = [
                (value, found)
                for value in chunk
                for found in parent.exists_without_ttl(shard, [parent.key_text(value)])
            ]
            replies = yield from run_on_shard(shard, [("HOLDS", *expectation) for _, expectation in asked])
            missing |= {value for (value, _), holds in zip(asked, replies, strict=True) if not holds}
    return missing


class Conditions:
    """The checks of a draft's constraints, and what they leave for the server to confirm.

    A check raises if the rows that the draft knows break a constraint. For the rows that it does not know, it adds a
    lookup to `guards`, or a key that must exist to `parents`.
    """

    __slots__ = ("draft", "guards", "parents")

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.guards: list[tuple[Shard, list[Part]]] = []  # may find only rows that the draft knows
        self.parents: dict[Shard, dict[str, tuple[Store, Rule, Doc]]] = defaultdict(dict)  # must exist and last

    def cascades(self) -> list[tuple[Shard, list[Part]]]:
        """Return the lookups for the children that a cascade changes. Even a refusal must wait for these."""
        return [
            guard
            for (child, rule), parents in self.draft.cascading_parents.items()
            for guard in children_of(child, rule, parents, again=True)
        ]

    def check(self, store: Store, changes: list[DocChange]) -> None:
        """Check a table's changes against each of its rules, and note what the server must still confirm."""
        for rule, read_new_values in store.rule_readers:
            new = {}
            for key, old, doc in changes:
                if not doc:
                    continue
                trusted_old = old if old and self._is_known_to_obey(store, rule, old) else None
                if values := read_new_values(trusted_old, doc):
                    new[key] = (values, doc)
            if new and rule.parent:
                self._check_foreign_key(store, rule, new)
            elif new:
                self._check_no_clashes(store, rule, new)

    def _is_known_to_obey(self, store: Store, rule: Rule, old: Doc) -> bool:
        """Whether a stored row's values are known to keep the rule."""
        unchecked = rule.kind == "no_overlap" and not store.is_indexed(old)  # the index relies on this rule
        return not (unchecked or self.draft.is_expired(store, old))

    def _check_foreign_key(self, store: Store, rule: Rule, new: dict[str, tuple[Values, Doc]]) -> None:
        """Check the parents that the draft itself writes, and note the others for the server to confirm."""
        parent, wanted = self.draft.related.get(rule.parent), dict(new.values())
        if parent is None:
            message = f"{store.name}.{rule.fields} refers to {rule.parent}*, which has no rows."
            raise ForeignKeyError(message, **_error_attributes(store, rule, next(iter(wanted.values()))))
        drafted = self.draft.rows[parent]
        only_shard = parent.shards[0] if len(parent.shards) == 1 else None
        for (value,), child in wanted.items():
            key = parent.key_text(value)
            if key in drafted:
                doc = drafted[key]
                if doc is None or doc.deadline:
                    raise no_parent(store, rule, child, parent, key)
                # Only a key that stays can have a time to live that another writer gave it.
                if doc.clears_ttl or not (parent.expires_natively and self.draft.known[parent][key]):
                    continue
            self.parents[only_shard or parent.shard_for(value)][key] = (store, rule, child)

    def possible_rivals(self, store: Store, rule: Rule, wanted: Collection[Values]) -> Iterable[tuple[str, Doc]]:
        """Return the known rows that may hold any of these values of a rule."""
        return self.draft.every(store)

    def _check_no_clashes(self, store: Store, rule: Rule, new: dict[str, tuple[Values, Doc]]) -> None:
        """Check a `unique` or `no_overlap` rule among the known rows, and add lookups for clashes with others.

        `new` has the rows that gain values of the rule, by key.
        """
        wanted = dict(new.values())
        if rule.kind != "unique" or len(self.draft.known[store]) > len(wanted):
            rivals = self.possible_rivals(store, rule, wanted)
            held = [(key, values) for key, doc in rivals if (values := values_of(rule, doc))]
            for one, other in conflicting_rows(rule, held):
                if one in new:
                    raise _clash_error(store, rule, one, other, new[one][1])
                if other in new:
                    raise _clash_error(store, rule, other, one, new[other][1])
        if rule.kind != "unique":
            self.guards.append((store.shards[0], store.overlapping(rule.paths, list(wanted))))
            return
        by_shard = defaultdict(list)
        for values, doc in wanted.items():
            by_shard[store.shard_of(doc.data)].append(values)
        self.guards += [(shard, store.constraint_lookup(rule.paths, found)) for shard, found in by_shard.items()]

    def check_removed_parents(self) -> None:
        """Raise if a known row is left with a deleted or expiring parent, and add lookups for other such rows."""
        for (child, rule), parents in self.draft.removed_parents.items():
            store, cascading = self.draft.related[rule.parent], self.draft.cascading_parents.get((child, rule), ())
            unguarded = []
            for parent in parents:
                key = store.key_text(parent)
                end = self.draft.rows[store].get(key)
                if end and not end.deadline:
                    continue  # it was put back
                if left := self.draft.children(child, rule, parent):
                    remedy = "." if end or rule.on_delete != "restrict" else ", or declare on_delete."
                    raise ForeignKeyError(
                        f"{store.name} {key} cannot {'expire' if end else 'be deleted'}: rows refer to it through "
                        f"{child.name}.{rule.fields}, such as {child.name} {left[0][0]}. "
                        f"Delete or move them first{remedy}",
                        **_error_attributes(child, rule, left[0][1]),
                    )
                if parent not in cascading:
                    unguarded.append(parent)
            self.guards += children_of(child, rule, unguarded)


def _error_attributes(store: Store, rule: Rule, doc: Doc) -> dict[str, Any]:
    """Return the attributes of a constraint's error: the model, the fields, the row's key and its value."""
    held = values_of(rule, doc)
    values = held and held[: len(rule.field_names)]  # without those of its conditions
    return {
        "model": store.model,
        "fields": rule.field_names,
        "key": read_or_none(value_reader(store.key_path), doc.data),
        "value": values[0] if values and len(values) == 1 else values,
    }


def _clash_error(store: Store, rule: Rule, key: str, other: str, doc: Doc) -> IntegrityError:
    """Return the error for two rows that break a rule together, or for one whose interval is reversed."""
    about, name = _error_attributes(store, rule, doc), f"{store.name} {key}"
    if key == other:
        return IntegrityError(f"{name} has its {rule.paths[0]} after its {rule.paths[1]}.", **about)
    if rule.kind == "unique":
        return UniqueError(
            f"{name} would have the same {rule.fields} as {store.name} {other}, "
            "but that must be unique. Use another value, or change that row.",
            **about,
        )
    return IntegrityError(
        f"{store.name} {other} and {name} would overlap in {rule.fields}, "
        "which Meta.no_overlap forbids. Both ends of an interval are part of it.",
        **about,
    )


def no_parent(store: Store, rule: Rule, child: Doc, parent: Store, key: str) -> ForeignKeyError:
    """Return the error for a child whose parent does not exist."""
    return ForeignKeyError(
        f"{store.name}.{rule.fields} refers to {parent.name} {key}, which does not exist or is due to expire. "
        f"Save that {parent.name} first, or in the same transaction.",
        **_error_attributes(store, rule, child),
    )
