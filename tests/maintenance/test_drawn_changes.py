"""Drawn sequences of model changes, writes and interrupted migrations, with SQLite holding the logical rows.

Every version of the model stays in use. Each gets SQLite's answers or SchemaError, and the latest gets no SchemaError
once it has been migrated.
"""

import itertools
import random
import sqlite3
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Field, SchemaError, func
from tests.support.maintenance import LONG, Stopped, at_step, hash_base, migrate_stepwise, model, rewrite_stepwise, stop

SEEDS = range(40 if LONG else 2)
# A logical value is a digit, which each type spells in its own way, in the same order.
SPELLINGS = {
    int: int,
    float: float,
    Decimal: Decimal,
    str: str,
    date: lambda n: date(2026, 1, 1) + timedelta(n),
    datetime: lambda n: datetime(2026, 1, 1, tzinfo=UTC) + timedelta(n),
}
WIDER = {int: [float, Decimal, str], float: [Decimal], date: [datetime]}
MADE = 9  # what every factory makes. Until a row has been given it, its value is NULL


def made():
    return MADE


@dataclass(frozen=True)
class Column:
    logical: str
    name: str
    type: type
    default: object  # a digit, or `made`
    index: bool
    was: str | None = None

    def spelt(self, digit):
        return SPELLINGS[self.type](digit)

    def declared(self):
        default = (
            {"default_factory": lambda: self.spelt(made())}
            if self.default is made
            else {"default": self.spelt(self.default)}
        )
        return self.type, Field(index=self.index, was=self.was, **default)


class History:
    def __init__(self, db, seed, hashes):
        self.db, self.Base, self.random = db, db.base(), random.Random(seed)
        if hashes:
            self.Base = hash_base(db)
        self.names, self.ids = (f"f{n}" for n in itertools.count()), itertools.count()
        self.sql = sqlite3.connect(":memory:")
        self.sql.execute("create table thing (id primary key)")
        self.versions, self.story = [], []
        self.defaults = {}  # what a row gets that is inserted without a field
        self.writers = 1  # how many of the latest versions write
        self.declare([self.new_column(), self.new_column()])
        self.migrate()
        for _ in range(5):
            self.write(self.versions[-1])

    def new_column(self):
        pick, name = self.random.choice, next(self.names)
        column = Column(name, name, pick([int, int, float, str, date]), pick([1, 2, made]), pick([True, False]))
        self.sql.execute(f"alter table thing add {name}")
        self.defaults[name] = None if column.default is made else column.default
        self.sql.execute(f"update thing set {name} = ?", [self.defaults[name]])
        return column

    def declare(self, columns):
        fields = {column.name: column.declared() for column in columns}
        self.versions.append((model(self.Base, meta={"partitions": self.db.partitions}, **fields), columns))
        self.story.append(columns)

    def change(self):
        """A new version, and the function that it needs if a migration cannot reach it."""
        pick, columns = self.random.choice, list(self.versions[-1][1])
        old, function = columns.pop(self.random.randrange(len(columns))), None
        kind = pick(["add", "remove", "rename", "widen", "widen", "default", "index", "rewrite"])
        if kind == "add":
            columns += [old, self.new_column()]
        elif kind == "rename":
            columns.append(replace(old, name=next(self.names), was=old.name))
        elif kind == "widen" and old.type in WIDER:
            columns.append(replace(old, type=pick(WIDER[old.type])))
        elif kind == "default":
            columns.append(replace(old, default=pick([3, 4, made])))
        elif kind == "rewrite" and old.type in (str, Decimal, float):
            columns.append(new := replace(old, type=int, was=None))
            version = len(self.versions)

            def function(row, version=version):  # so that each has a name of its own
                return {**row, new.name: int(row[new.name])} if new.name in row else row
        elif kind != "remove" or not columns:
            columns.append(replace(old, index=not old.index))
        self.declare(columns)
        return function

    def migrate(self, function=None):
        Thing, columns = self.versions[-1]
        rlj_om.rewrite(Thing, function, drop=True) if function else rlj_om.migrate(Thing, drop=True)
        assert rlj_om.migrate(Thing, drop=True) == rlj_om.check(Thing) == [], self.story
        for column in columns:
            self.defaults[column.logical] = None if column.default is made else column.default
            filled = MADE if column.default is made else column.default
            self.sql.execute(f"update thing set {column.logical} = ? where {column.logical} is null", [filled])

    def write(self, version):
        (Thing, columns), pick = version, self.random.choice
        ids = [id for (id,) in self.sql.execute("select id from thing")]
        action, column, digit = (
            pick(["insert", "update", "update", "delete"] if len(ids) > 4 else ["insert"]),
            pick(columns),
            pick(range(6)),
        )
        self.story.append((action, self.versions.index(version)))
        if action == "insert":
            id, digits = next(self.ids), {column: pick(range(6)) for column in columns}
            Thing(id=id, **{column.name: column.spelt(digit) for column, digit in digits.items()}).save()
            values = {"id": id} | self.defaults | {column.logical: digit for column, digit in digits.items()}
            self.sql.execute(
                f"insert into thing ({','.join(values)}) values ({','.join('?' * len(values))})", [*values.values()]
            )
        elif action == "update":
            Thing.get(id := pick(ids)).update(**{column.name: column.spelt(digit)})
            self.sql.execute(f"update thing set {column.logical} = ? where id = ?", [digit, id])
        else:
            Thing.delete(id := pick(ids))
            self.sql.execute("delete from thing where id = ?", [id])

    def read(self, version):
        Thing, columns = version
        column, digit = self.random.choice(columns), self.random.randrange(6)
        field, name = getattr(Thing, column.name), column.logical
        rows = self.sql.execute(f"select id, {name} from thing order by id").fetchall()
        for query, where in [
            (Thing.find(field == column.spelt(digit)), "="),
            (Thing.find(field < column.spelt(digit)), "<"),
        ]:
            with self.allowing_refusal(version):
                expected = self.sql.execute(
                    f"select id from thing where {name} {where} ? order by id", [digit]
                ).fetchall()
                assert sorted(query.select(Thing.id)) == expected, self.story
                assert query.count() == len(expected), self.story
        with self.allowing_refusal(version):
            found = [(row.id, getattr(row, column.name)) for row in Thing.find().sort_by("id")]
            assert found == [(id, column.spelt(MADE if value is None else value)) for id, value in rows], self.story
            assert Thing.find().select(func.max(field)).all() == [(max(value for _, value in found),)], self.story

    def allowing_refusal(self, version):
        return nullcontext() if self.settled and version is self.versions[-1] else suppress(SchemaError)

    def traffic(self):
        with suppress(SchemaError):
            self.write(self.random.choice(self.versions[-self.writers :]))
        self.read(self.random.choice(self.versions))
        self.read(self.versions[-1])

    def deploy(self):
        function, before = self.change(), self.versions[-2][1]
        Thing, columns = self.versions[-1]
        self.settled = False
        # Which default a row gets that is inserted without a field, just as that default changes, is a race.
        racing = {c.logical: c.default for c in before}.items() - {c.logical: c.default for c in columns}.items()
        self.traffic()
        self.writers = 2 if racing else len(self.versions)
        for _ in range(2):
            stopping = at_step(self.random.randrange(1, 16), stop)

            def between(stopping=stopping):
                stopping()
                if self.random.random() < 0.3:
                    self.traffic()

            with suppress(Stopped):
                rewrite_stepwise(self.db, Thing, function, between, drop=True) if function else migrate_stepwise(
                    self.db, Thing, between
                )
                function = None
            self.traffic()
        self.migrate(function)
        self.settled, self.writers = True, len(self.versions)
        self.write(self.versions[-1])
        self.read(self.versions[-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_every_version_gets_sqlites_answers_or_is_refused(place, seed):
    history = History(
        place, f"{seed} {place.partitions} {place.backend} {place.cluster}", seed % 2 and place.backend == "search"
    )
    for _ in range(5):
        history.deploy()
