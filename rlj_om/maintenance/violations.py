"""Finds the stored rows that break constraints."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rlj_om.backends.store import Shard, Store
from rlj_om.engine.calls import clock, run_commands
from rlj_om.engine.catalog import Family
from rlj_om.engine.constraints import overlapping, values_of
from rlj_om.engine.scans import fetch_rows
from rlj_om.maintenance.jobs import Problem
from rlj_om.schema.document import Doc
from rlj_om.schema.record import Rule
from rlj_om.wire.effects import Op

Place = tuple[Shard, str]


class Violations:
    """Rows change while they are scanned, so each suspect is read again, at one instant with its counterpart."""

    def __init__(self, store: Store, family: Family, rules: Sequence[Rule]) -> None:
        self.store = store
        self.family = family
        self.rules = rules
        self._holders: dict[Rule, dict[tuple[Any, ...], Place]] = defaultdict(dict)
        self._spans: dict[Rule, dict[str, tuple[Any, ...]]] = defaultdict(dict)
        self._suspects: dict[tuple[Rule, Place, Place | None], None] = {}

    def see(self, shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        for rule in self.rules:
            held = {key: values for key, doc in rows.items() if (values := values_of(rule, doc))}
            if rule.kind == "no_overlap":
                self._spans[rule] |= held
                self._suspects |= {(rule, (shard, k), None): None for k, (start, end) in held.items() if start > end}
            elif rule.kind == "unique":
                for key, values in held.items():
                    first = self._holders[rule].setdefault(values, (shard, key))
                    if first != (shard, key):
                        self._suspects[rule, (shard, key), first] = None
            else:
                yield from self._see_children(shard, rule, held)

    def _see_children(self, shard: Shard, rule: Rule, held: dict[str, tuple[Any, ...]]) -> Op[None]:
        parent = self.family.get(rule.parent)
        wanted: dict[Shard, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, (value,) in held.items():
            if parent:
                wanted[parent.shard_for(value)][parent.key_text(value)].append(key)
            else:
                self._suspects[rule, (shard, key), None] = None
        for place, children in wanted.items():
            found = yield from fetch_rows(place, list(children))
            for parent_key, keys in children.items():
                if parent_key not in found or found[parent_key].deadline:
                    self._suspects |= {(rule, (shard, key), (place, parent_key)): None for key in keys}

    def problems(self) -> Op[list[Problem]]:
        only = self.store.shards[0]
        for rule, spans in self._spans.items():
            for earlier, later in overlapping([(span, key) for key, span in spans.items()]):
                self._suspects[rule, (only, later), (only, earlier)] = None
        found = []
        for rule, place, counterpart in self._suspects:
            row, other = yield from self._read(place, counterpart)
            if message := self._fault(rule, row, other, counterpart):
                found.append(Problem(self.store.name, place[1], rule.kind, message))
        return found

    def _read(self, place: Place, counterpart: Place | None) -> Op[list[Doc | None]]:
        server, at = self.store.server, place[0].at
        places = [place, counterpart or place]
        replies = yield from run_commands(server, at, [s.store.fetching(s, [key]) for s, key in places])
        docs = [Doc(text) if text else None for [text] in replies]
        now = (yield from clock(server, at)) if any(doc and doc.deadline for doc in docs) else 0
        return [None if doc and doc.deadline and doc.deadline <= now else doc for doc in docs]

    def _fault(self, rule: Rule, row: Doc | None, other: Doc | None, counterpart: Place | None) -> str | None:
        values = values_of(rule, row)
        if not values:
            return None
        if rule.kind == "foreign_key":
            if counterpart is None:
                return f"its {rule.fields} refers to {rule.parent}*, which has no rows"
            parent, key = counterpart[0].store, counterpart[1]
            if parent.key_text(values[0]) != key or (other and not other.deadline):
                return None
            return (
                f"its {rule.fields} refers to {parent.name} {key}, which {'will expire' if other else 'does not exist'}"
            )
        if counterpart is None:
            return f"its {rule.paths[0]} is after its {rule.paths[1]}" if values[0] > values[1] else None
        theirs, name = values_of(rule, other), f"{self.store.name} {counterpart[1]}"
        if rule.kind == "unique":
            return f"it has the same {rule.fields} as {name}" if values == theirs else None
        return (
            f"it overlaps {name} in {rule.fields}"
            if theirs and values[0] <= theirs[1] and theirs[0] <= values[1]
            else None
        )
