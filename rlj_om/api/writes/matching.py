"""What an upsert's `on` names: the primary key or a unique constraint, by which a given row meets a stored one."""

from collections.abc import Collection, Hashable
from typing import Any

from rlj_om.api.expressions.terms import Condition
from rlj_om.errors import QueryError
from rlj_om.expr.compile import column_getter
from rlj_om.expr.logic import membership
from rlj_om.expr.nodes import Compare, IsNull, Value
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.record import Path, Rule, plain_converter, required_value
from rlj_om.schema.tables.table import Column, Table
from rlj_om.wire.effects import Op

Identity = tuple[Hashable, ...]  # a row's plain values of the fields that it is matched by

_PRIMARY_KEY = frozenset(["pk"])


def condition_on(table: Table, path: Path) -> Condition:
    """Return a condition of `Unique(where=...)` as one for a query."""
    column, wanted = table.source.column(*path.steps), required_value(path)
    return Condition(IsNull(column) if wanted is None else Compare("==", column, Value(wanted)))


class RowMatcher:
    """Finds the stored rows that have given values of a unique rule or, with no rule, of the primary key."""

    def __init__(self, table: Table, rule: Rule | None) -> None:
        self.table, self.rule = table, rule
        paths = rule.paths if rule else ()
        self._conditions = [path for path in paths if path.equals]
        self._fields = [table.source.column(*path.steps) for path in paths if not path.equals] or [table.source.key]
        tested = [table.source.column(*path.steps) for path in self._conditions]
        self.columns: list[Column] = [*self._fields, *tested] if rule else []  # those in which a row could change
        self._readers = [(column_getter(column), plain_converter(column.path)) for column in (*self._fields, *tested)]
        self._plain_key = table.source.key.kind.plain
        self._required = list(map(required_value, self._conditions))

    def identity(self, row: Any) -> Identity | None:
        """Return the values by which a valid row is matched, or None if it can match no other."""
        if not self.rule:
            key = self.table.key.of(row)
            return None if key is None else (self._plain_key(key),)
        values = [None if (value := get(row)) is None else plain(value) for get, plain in self._readers]
        if not self._conditions:
            return None if None in values else tuple(values)
        own, tested = values[: len(self._fields)], values[len(self._fields) :]
        return tuple(own) if None not in own and tested == self._required else None

    def stored_rows(self, identities: Collection[Identity]) -> Op[dict[Identity | None, Any]]:
        """Read the rows that have these identities."""
        if not identities:
            return {}
        columns = zip(self._fields, zip(*identities, strict=True), strict=True)
        tests = [Condition(membership(column, set(values))) for column, values in columns]
        tests += [condition_on(self.table, path) for path in self._conditions]
        model: Any = self.table.model
        rows = yield from model.find(*tests)._all_without_lag()
        return {identity: row for row in rows if (identity := self.identity(row)) in identities}


def matcher_for(table: Table, on: Any) -> RowMatcher:
    """Return the matcher for an upsert's `on`. Raise QueryError unless that names the key or a unique constraint."""
    if isinstance(on, str) and on == "pk":
        return _matcher(table, _PRIMARY_KEY)
    names = (on,) if isinstance(on, str) else on
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise QueryError("upsert() takes names in on=, as in on='email' or on=('team', 'slug').")
    return _matcher(table, frozenset(name.replace("__", ".") for name in names))


@cached_on_owner()
def _matcher(table: Table, names: frozenset[str]) -> RowMatcher:
    """Return the matcher for the primary key, or for the one unique constraint on just these fields."""
    if names in ({"pk"}, set(table.key.names)):
        return RowMatcher(table, None)
    rules = [rule for rule in table.own_rules if rule.kind == "unique" and set(rule.field_names) == names]
    rules = [rule for rule in rules if not rule.paths[-1].equals][:1] or rules  # one for all rows covers the others
    if len(rules) != 1:
        listed = ", ".join(sorted(names))
        raise QueryError(
            f"upsert() matches rows by the primary key or by one unique constraint, and {table.name} has "
            f"{'several' if rules else 'none'} on ({listed}). Declare one, or use update_or_create()."
        )
    return RowMatcher(table, rules[0])
