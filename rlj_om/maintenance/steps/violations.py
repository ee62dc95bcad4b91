"""Finds the stored rows that break constraints."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from rlj_om.backends.pages import without_expired
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import expect_current_record, fetch_rows, run_on_shard, scan_rows
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import ForeignKeyError, IntegrityError, UniqueError
from rlj_om.maintenance.steps.jobs import Problem, ProgressCounter, decode_together
from rlj_om.maintenance.steps.scratch import IntervalCollector, ScratchDatabase
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule, column
from rlj_om.schema.records.rules import conflicting_rows, span, values_of
from rlj_om.scripts.calls import record_server_time
from rlj_om.wire.effects import Op
from rlj_om.write.constraints import missing_parents

RowLocation = tuple[Shard, str]
RuleValues = dict[RowLocation, tuple[Any, ...]]  # each row's values of a rule's fields

_MOST_PARENTS = 200_000
_ERRORS = {"unique": UniqueError, "foreign_key": ForeignKeyError, "no_overlap": IntegrityError}


def read_together(*places: RowLocation) -> Op[list[Doc | None]]:
    """Return the row at each place, or None if it is missing or expired. One slot is read at one instant."""
    first = places[0][0]
    if any(shard.slot != first.slot for shard, _ in places):  # no script can read two slots of a cluster
        docs = []
        for place in places:
            docs += yield from read_together(place)
        return docs
    # An expectation gives no reply. It stops the script if the table's schema has changed.
    requests = [
        command
        for shard, key in places
        for command in (expect_current_record(shard), shard.store.fetch_rows_command(shard, [key]))
    ]
    *replies, told = yield from run_on_shard(first, [*requests, ("TIME",)])
    now = record_server_time(first.store.server, told)
    return [
        Doc(text) if text and without_expired(shard.store, text, now) else None
        for [text], (shard, _) in zip(replies, places, strict=True)
    ]


class ParentLookup:
    """Looks for the parents that rows refer to, and remembers up to `most` of those that it has found."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._found: set[Any] = set()

    def missing(self, parent: Store, values: Iterable[Any]) -> Op[set[Any]]:
        """Return those of the foreign key values whose parent does not exist or will expire."""
        if len(self._found) > self._most:
            self._found.clear()
        unknown = set(values) - self._found - {None}
        missing = yield from missing_parents(parent, unknown)
        self._found |= unknown - missing
        return missing


class ViolationFinder:
    """Finds the rows that break constraints. Call `check_page` with each page of a scan, and then `problems`.

    Rows change while they are scanned, so each suspect is read again, at one instant with its counterpart.
    """

    def __init__(self, store: Store, related: RelatedStores, rules: Sequence[Rule], scratch: ScratchDatabase) -> None:
        self.store = store
        self.related = related
        self._spans = {rule: IntervalCollector(scratch) for rule in rules if rule.kind != "foreign_key"}
        self._parents = {rule: ParentLookup(_MOST_PARENTS) for rule in rules if rule.kind == "foreign_key"}
        self._found: dict[tuple[Rule, RowLocation], str] = {}

    def check_page(self, shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Remember a page of rows for the `unique` and `no_overlap` rules, and check its foreign keys now."""
        for rule, spans in self._spans.items():
            held = [(values, key) for key, doc in rows.items() if (values := values_of(rule, doc))]
            if rule.kind == "unique":  # a hash is enough to name suspects, and quicker to sort
                spans.add([(digest := hash(values), digest, shard.number, key) for values, key in held])
            else:
                spans.add([(*span(rule, values), shard.number, key) for values, key in held])
        for rule in self._parents:
            yield from self._find_orphans(rule, shard, rows)

    def problems(self) -> Op[list[Problem]]:
        """Confirm the suspected clashes, and return every violation that was found."""
        for rule, spans in self._spans.items():
            by_shard: dict[Shard, list[str]] = defaultdict(list)
            for number, key in (yield from spans.suspects()):
                by_shard[self.store.shards[number]].append(key)
            held: RuleValues = {}
            for shard, row_keys in by_shard.items():
                rows = yield from fetch_rows(shard, row_keys)
                held |= {(shard, key): values for key, doc in rows.items() if (values := values_of(rule, doc))}
            yield from self._find_clashes(rule, held)
        return [Problem(self.store.name, key, rule.kind, fault) for (rule, (_, key)), fault in self._found.items()]

    def _find_orphans(self, rule: Rule, shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        """Record each row whose parent is missing or will expire, after a second look at both."""
        parent = self.related.get(rule.parent)  # None if that table has never been set up
        values = column(rule.paths[0], [doc.data for doc in rows.values()])
        missing = (yield from self._parents[rule].missing(parent, values)) if parent else set(values) - {None}
        for place, value in [((shard, k), v) for k, v in zip(rows, values, strict=True) if v in missing]:
            if parent is None:
                self._found[rule, place] = f"its {rule.fields} refers to {rule.parent}*, which has no rows"
                continue
            key = parent.key_text(value)
            row, other = yield from read_together(place, (parent.shard_for(value), key))
            if values_of(rule, row) == (value,) and (not other or (yield from missing_parents(parent, [value]))):
                fault = "will expire" if other else "does not exist"
                self._found[rule, place] = f"its {rule.fields} refers to {parent.name} {key}, which {fault}"

    def _find_clashes(self, rule: Rule, held: RuleValues) -> Op[None]:
        """Record each clash among the suspects that is still there when both rows are read together."""
        # A row that has changed may have hidden a clash between two others, so the search is repeated.
        while pairs := [pair for pair in conflicting_rows(rule, held.items()) if (rule, pair[0]) not in self._found]:
            for pair in pairs:
                now = dict(zip(pair, (yield from read_together(*pair)), strict=True))
                fresh = {place: values for place, doc in now.items() if (values := values_of(rule, doc))}
                if all(place in fresh and fresh[place] == held.get(place) for place in pair):
                    self._found[rule, pair[0]] = self._describe_clash(rule, *pair)
                for place in now.keys() - fresh:
                    held.pop(place, None)
                held |= fresh

    def _describe_clash(self, rule: Rule, place: RowLocation, other: RowLocation) -> str:
        """Describe how a row clashes with another. A row clashes with itself if its interval is back to front."""
        if place == other:
            return f"its {rule.paths[0]} is after its {rule.paths[1]}"
        name = f"{self.store.name} {other[1]}"
        return (
            f"it has the same {rule.fields} as {name}"
            if rule.kind == "unique"
            else f"it overlaps {name} in {rule.fields}"
        )


def broken_constraints(
    catalog: Catalog, store: Store, rules: Sequence[Rule], counter: ProgressCounter
) -> Op[list[Problem]]:
    """Scan a table, and return a problem for each row that breaks one of these rules."""
    with closing(ScratchDatabase()) as scratch:
        violations = ViolationFinder(store, (yield from catalog.with_parents(store)), rules, scratch)

        def check_page(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
            counter.add(len(rows))
            decode_together(rows)
            return violations.check_page(shard, rows)

        yield from scan_rows(store, check_page)
        return (yield from violations.problems())


def constraint_error(problems: list[Problem], what: str, remedy: str) -> IntegrityError:
    """Return the error that lists the first few problems, of the class that suits the first one."""
    listed = "; ".join(map(str, problems[:10])) + (f"; and {len(problems) - 10:,} more" if problems[10:] else "")
    error = _ERRORS[problems[0].kind](f"{len(problems):,} stored rows break {what}: {listed}. {remedy}")
    error.problems = problems
    return error
