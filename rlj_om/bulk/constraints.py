"""Checks that a file's rows would keep a table's constraints, before any row is written.

What must be remembered of each row goes into a temporary SQLite database, which sorts on disk.
"""

import operator
import sqlite3
from collections.abc import Iterator
from functools import reduce
from itertools import starmap
from typing import Any

from rlj_om.api.connection import with_store
from rlj_om.api.expressions.terms import Expr
from rlj_om.api.writes.matching import condition_on
from rlj_om.bulk.errors import BadFile
from rlj_om.expr.compile import column_getter, item_converter
from rlj_om.maintenance.steps.violations import ParentLookup
from rlj_om.schema.records import rules
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule, tokenizer, value_reader
from rlj_om.schema.tables.table import Reference, Table
from rlj_om.schema.values import kinds
from rlj_om.wire.drivers import run
from rlj_om.wire.effects import Op

_MOST_PARENTS = 20_000


class _IntervalRuleCheck:
    """Checks one `unique` or `no_overlap` rule, by looking for intervals that meet.

    A unique value is an interval that ends where it starts. One SQLite table holds the file's intervals, and another
    holds those of the stored rows that could meet them.

    A path of the rule that has `equals` is a condition, as in `Unique(where=)`: only the rows that meet it take part.
    """

    def __init__(self, table: Table, rule: Rule, name: str, scratch: sqlite3.Connection) -> None:
        self.table, self.rule, self.name, self.scratch = table, rule, name, scratch
        self.columns = [table.source.column(*path.steps) for path in rule.paths if not path.equals]
        self.conditions = [path for path in rule.paths if path.equals]
        self.unique = rule.kind == "unique"
        self.bounds: list[Any] = []  # of all the file's intervals
        scratch.execute(f"create table {name} (low, high, line)")
        scratch.execute(f"create table {name}_stored (key primary key, shown, low, high)")

    def add(self, lines: list[int], rows: list[Any], docs: list[Doc], table_has_rows: bool) -> None:
        """Remember the intervals of a batch of rows, and which stored rows could clash with them.

        Stored rows with the same unique values are read at once. For intervals, only the lowest and highest ends so far
        are noted, and `finish` reads the stored rows between them.
        """
        held = [(line, rules.values_of(self.rule, doc)) for line, doc in zip(lines, docs, strict=True)]
        # A row has no values if one is NULL or it fails the rule's condition.
        found = [(*rules.span(self.rule, values), line) for line, values in held if values]
        self.scratch.executemany(f"insert into {self.name} values (?, ?, ?)", found)
        if not (table_has_rows and found):
            return
        present = [
            [value for value in map(column_getter(column), rows) if value is not None] for column in self.columns
        ]
        if self.unique:
            tests = [Expr.in_(Expr(column), wanted) for column, wanted in zip(self.columns, present, strict=True)]
            self._remember_stored_rows(reduce(operator.and_, tests))
        else:
            ends, order = [*self.bounds, *present[0], *present[1]], self.columns[0].kind.plain
            self.bounds = [min(ends, key=order), max(ends, key=order)]

    def _remember_stored_rows(self, condition: Any) -> None:
        """Read the stored rows that match a condition, and remember their intervals."""
        model: Any = self.table.model
        key = self.table.source.key
        key_as_text = tokenizer(key.path)
        converters = [item_converter(column) or kinds.unwrap for column in self.columns]  # from a model's values
        for path in self.conditions:
            condition &= condition_on(self.table, path)
        conditions_met = [True] * len(self.conditions)  # as the query has just made sure

        def entry(pk: Any, *values: Any) -> tuple[Any, ...]:
            """Return a stored row's key as it is compared and as it is shown, and the ends of its interval."""
            low, high = rules.span(self.rule, (*map(operator.call, converters, values), *conditions_met))
            return key_as_text(key.kind.plain(pk)), str(pk), low, high

        found = starmap(entry, model.find(condition).select(Expr(key), *map(Expr, self.columns)).stream())
        self.scratch.executemany(f"insert or ignore into {self.name}_stored values (?, ?, ?, ?)", found)

    def _refusal(self, other: str, line: int) -> BadFile:
        """Return the error for a line that clashes with the row that `other` describes."""
        if self.unique:
            return BadFile(f"It has the same value as {other}, but that must be unique.", line, self.rule.fields)
        return BadFile(f"It overlaps {other}, which Meta.no_overlap forbids.", line, self.rule.fields)

    def finish(self) -> None:
        """Raise BadFile if two of the file's rows clash, or if one clashes with a stored row."""
        name, scratch = self.name, self.scratch
        for line, other in rules.overlapping_pairs(scratch.execute(f"select * from {name} order by low, line")):
            if line == other:  # how `overlapping_pairs` reports an interval that is back to front
                raise BadFile("The interval starts after it ends.", line, self.rule.fields)
            raise self._refusal(f"line {min(line, other)}", max(line, other))
        if self.bounds:
            self._remember_stored_rows(
                (Expr(self.columns[0]) <= self.bounds[1]) & (Expr(self.columns[1]) >= self.bounds[0])
            )
        if first := min(self._clashes_with_stored_rows(), default=None):
            raise self._refusal(f"the stored {self.table.name} {first[1]}", first[0])

    def _clashes_with_stored_rows(self) -> Iterator[tuple[int, str]]:
        """Yield each line that clashes with a stored row, with that row's primary key.

        Rows are written in the file's order, so a stored row is in the way until its own line replaces it.
        """
        if not self.scratch.execute(f"select 1 from {self.name}_stored").fetchone():
            return
        both = self.scratch.execute(f"""
            select low, high, line, null from {self.name} union all
            select low, high, (select line from keys where key = old.key), shown from {self.name}_stored old
            order by low""")
        for pair in rules.overlapping_pairs((low, high, row) for low, high, *row in both):
            # Only a stored row has a key to show, so a row of the file sorts first.
            (line, first_key), (replacing_line, stored_key) = sorted(pair, key=lambda row: row[1] is not None)
            is_new_against_stored = first_key is None and stored_key is not None
            if is_new_against_stored and (replacing_line is None or replacing_line > line):
                yield line, stored_key


class FileConstraints:
    """Checks a file's primary keys, foreign keys, and `unique` and `no_overlap` rules.

    Call `add` with each batch of the file's rows, and then `finish`. Either raises BadFile.
    """

    def __init__(self, table: Table, scratch: sqlite3.Connection) -> None:
        self.table, self.scratch = table, scratch
        scratch.execute("create table keys (key, line)")
        scratch.execute("create table wanted (line, field, key, shown)")  # parents that can only be in the file
        self.rule_checks = [
            _IntervalRuleCheck(table, rule, f"rule{number}", scratch) for number, rule in enumerate(table.own_rules)
        ]
        model: Any = table.model
        self.table_has_rows = bool(self.rule_checks and model.find().count())
        self.parents = {reference: ParentLookup(_MOST_PARENTS) for reference in table.references}

    def add(self, lines: list[int], rows: list[Any], docs: list[Doc]) -> None:
        """Remember a batch of rows, and refuse one whose parent is missing from another table."""
        path = self.table.shape.key
        read_key, token = value_reader(path), tokenizer(path)
        keys = [token(read_key(doc.data)) for doc in docs]
        self.scratch.executemany("insert into keys values (?, ?)", zip(keys, lines, strict=True))
        for check in self.rule_checks:
            check.add(lines, rows, docs, self.table_has_rows)
        for reference in self.parents:
            self._check_parents(reference, lines, docs)

    def _check_parents(self, reference: Reference, lines: list[int], docs: list[Doc]) -> None:
        """Refuse a row whose parent is not stored, unless that parent could be in this same file."""
        column = reference.column
        read_value = value_reader(column.path)
        values = [read_value(doc.data) for doc in docs]
        missing = run(self._missing(reference, values))
        if not missing:
            return
        token = tokenizer(self.table.shape.key)
        for line, value in zip(lines, values, strict=True):
            if value not in missing:
                continue
            if reference.parent.prefix != self.table.prefix:
                raise _no_parent(reference.parent, column.kind.text(value), line, str(column.path))
            wanted = (line, str(column.path), token(value), column.kind.text(value))
            self.scratch.execute("insert into wanted values (?, ?, ?, ?)", wanted)

    def _missing(self, reference: Reference, values: list[Any]) -> Op[set[Any]]:
        """Return those values of a foreign key whose parent is not stored, or is due to expire."""
        return with_store(reference.parent, lambda store: self.parents[reference].missing(store, values))

    def finish(self) -> None:
        """Run the checks that need the whole file: repeated keys, clashes, and parents within the file."""
        scratch = self.scratch
        scratch.execute("create index keys_order on keys (key, line)")
        for (key,) in scratch.execute("select key from keys group by key having count(*) > 1 limit 1"):
            (first,), (second,) = scratch.execute("select line from keys where key = ? order by line limit 2", [key])
            raise BadFile(
                f"It has the same primary key as line {first}. Keep one of the two.", second, str(self.table.key)
            )
        for check in self.rule_checks:
            check.finish()
        orphans = "select shown, line, field from wanted w where not exists (select 1 from keys where key = w.key)"
        for shown, line, field in scratch.execute(f"{orphans} order by line limit 1"):
            raise _no_parent(self.table, shown, line, field)
        scratch.execute("create index wanted_order on wanted (line)")

    def forward_references(self, first: int, last: int) -> list[tuple[int, str]]:
        """Return the line and field of each reference, from these lines, to a row later in the file."""
        query = "select w.line, field from wanted w cross join keys k using (key) where w.line between ? and ?"
        return self.scratch.execute(f"{query} and k.line > w.line", (first, last)).fetchall()


def _no_parent(parent: Table, key: str, line: int, field: str) -> BadFile:
    return BadFile(f"There is no {parent.name} {key}. Load that row first, with no time to live.", line, field)
