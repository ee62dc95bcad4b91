"""Two versions of a program serve requests through each kind of change, and no request fails.

docs/guides/deploying.md comes from `ROLLOUTS`. Each deploy follows it: migrate beside the running version, run both
versions, stop the older one, and migrate with `drop=True`. Requests come between the migration's round trips, so
every state of a table meets both versions, and again from threads, which race it.
"""

import itertools
import random
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal
from uuid import UUID, uuid4

import pytest

import rlj_om
from rlj_om import Field
from tests.support.maintenance import migrate_stepwise, model, rewrite_stepwise

ROWS = 12


@dataclass
class Version:
    """A release: its fields, what it writes into them for a number, and the rewrite that must come before it."""

    fields: dict
    writes: object
    rewrite: object = None


def writing(*names, spelt=int):
    return lambda number: dict.fromkeys(names, spelt(number))


def nothing(_):
    return {}


def now():
    return datetime.now(UTC)


def in_both_types(number):
    return {"a": number, "text": str(number)}


NO_FIELD = Version({}, nothing)
REQUIRED = Version({"a": (int, ...)}, writing("a"))
OPTIONAL = Version({"a": (int | None, None)}, lambda number: {"a": number if number % 2 else None})
INDEXED = Version({"a": (int, Field(index=True))}, writing("a"))
UNIQUE = Version({"a": (int, Field(unique=True))}, writing("a"))
BOTH_MEMBERS = {"a": (Literal["new", "lost"], ...)}

ROLLOUTS = {
    "add a field with a default": [NO_FIELD, Version({"a": (int, Field(5, index=True))}, writing("a"))],
    "add a field with a factory": [
        NO_FIELD,
        Version({"a": (UUID, Field(default_factory=uuid4, unique=True))}, nothing),
    ],
    "add an indexed time": [NO_FIELD, Version({"a": (datetime, Field(default_factory=now, index=True))}, nothing)],
    "add a required field": [
        NO_FIELD,
        Version({"a": (int | None, None)}, writing("a")),
        Version(REQUIRED.fields, writing("a"), rewrite=lambda old: {**old, "a": old["a"] or 0}),
    ],
    "change a default": [Version({"a": (int, 1)}, nothing), Version({"a": (int, 2)}, nothing)],
    "change the default of an indexed field that older rows lack": [
        NO_FIELD,
        Version({"a": (int, Field(1, index=True))}, nothing),
        Version({"a": (int, Field(2, index=True))}, nothing),
    ],
    "index a field that older rows lack, and change its default": [
        NO_FIELD,
        Version({"a": (int, 1)}, nothing),
        Version({"a": (int, Field(2, index=True))}, nothing),
    ],
    "forbid None in an indexed field that older rows lack": [
        NO_FIELD,
        Version({"a": (int | None, Field(None, index=True))}, OPTIONAL.writes),
        Version({"a": (int, Field(0, index=True))}, writing("a")),
    ],
    "allow fractions in an indexed field that older rows lack": [
        NO_FIELD,
        Version({"a": (int, Field(1, index=True))}, nothing),
        Version({"a": (Decimal, Field(Decimal("1.00"), index=True))}, nothing),
    ],
    "rename an indexed field that older rows lack": [
        NO_FIELD,
        Version({"a": (int, Field(1, index=True))}, nothing),
        Version({"b": (int, Field(1, index=True, was="a"))}, nothing),
    ],
    "remove a field that has a default": [Version({"a": (int, Field(0, index=True))}, writing("a")), NO_FIELD],
    "remove a field that has a factory": [Version({"a": (UUID, Field(default_factory=uuid4))}, nothing), NO_FIELD],
    "remove a required field": [REQUIRED, Version({"a": (int, 0)}, writing("a")), NO_FIELD],
    "rename a field": [UNIQUE, Version({"b": (int, Field(unique=True, was="a"))}, writing("b"))],
    "forbid None": [OPTIONAL, Version({"a": (int, Field(0, index=True))}, writing("a"))],
    "allow None": [REQUIRED, Version(OPTIONAL.fields, writing("a")), OPTIONAL],
    "add a member": [
        Version({"a": (Literal["new"], ...)}, lambda _: {"a": "new"}),
        Version(BOTH_MEMBERS, lambda _: {"a": "new"}),
        Version(BOTH_MEMBERS, lambda _: {"a": "lost"}),
    ],
    "remove a member": [
        Version(BOTH_MEMBERS, lambda _: {"a": "lost"}),
        Version(BOTH_MEMBERS, lambda _: {"a": "new"}),
        Version({"a": (Literal["new"], ...)}, lambda _: {"a": "new"}, rewrite=lambda old: {**old, "a": "new"}),
    ],
    "allow fractions": [
        INDEXED,
        Version({"a": (Decimal, Field(index=True))}, writing("a")),
        Version({"a": (Decimal, Field(index=True))}, writing("a", spelt=lambda number: Decimal(number) / 4)),
    ],
    "change a type": [
        REQUIRED,
        Version({"a": (int, 0), "text": (str, "")}, in_both_types),
        Version({"text": (str, "")}, writing("text", spelt=str), rewrite=lambda old: {**old, "text": str(old["a"])}),
    ],
    "add and remove an index": [REQUIRED, INDEXED, REQUIRED],
    "add and remove a constraint": [REQUIRED, UNIQUE, REQUIRED],
}


class Program:
    """A running version. Its requests count hits, so a lost write shows, and it notes the values that it reads."""

    def __init__(self, application, version):
        self.application, self.version = application, version
        self.Thing = model(application.Base, hits=(int, 0), **version.fields)

    def insert(self):
        key = next(self.application.numbers)
        self.Thing.create(id=key, **self.version.writes(key))
        self.application.keys.append(key)

    def serve(self, pick):
        Thing, application = self.Thing, self.application
        self.insert()
        application.note([Thing.get(application.keys[-2])])
        key = pick(application.keys)
        Thing.find(Thing.id == key).update(hits=Thing.hits + 1, **self.version.writes(next(application.numbers)))
        application.hits.append(key)
        self.count_hit(key := pick(application.keys[-3:]))
        application.hits.append(key)
        known = set(application.keys)
        rows = Thing.find().all()
        application.note(rows)
        assert {row.id for row in rows} >= known

    @rlj_om.atomic
    def count_hit(self, key):
        row = self.Thing.get(key)
        row.hits += 1
        row.save()


class Application:
    def __init__(self, db):
        self.Base, self.numbers = db.base(), itertools.count(1)
        self.keys, self.hits, self.made = [], [], {}

    def note(self, rows):
        for row in rows:
            if isinstance(value := getattr(row, "a", None), UUID | datetime):
                assert self.made.setdefault(row.id, value) == value

    def roll_out(self, versions, migrate, rewrite, run):
        """`run(programs, job)` has these programs serve requests while the job goes on."""
        running = Program(self, versions[0])
        for _ in range(ROWS):
            running.insert()
        for version in versions[1:]:
            new = Program(self, version)
            if version.rewrite:
                run([running], lambda between, new=new: rewrite(new.Thing, new.version.rewrite, between))
            run([running], lambda between, new=new: migrate(new.Thing, between, drop=False))
            run([running, new], lambda between: [between() for _ in range(6)])
            run([new], lambda between, new=new: migrate(new.Thing, between, drop=True))
            running = new
        Thing = running.Thing
        assert {row.id: row.hits for row in Thing.find()} == {key: self.hits.count(key) for key in self.keys}
        rlj_om.migrate(Thing)
        assert rlj_om.check(Thing) == rlj_om.migrate(Thing) == []


@pytest.mark.parametrize("change", ROLLOUTS)
def test_no_request_fails_at_any_step(lone, change):
    pick = random.Random(change).choice

    def run(programs, job):
        turns = itertools.cycle(programs)
        job(lambda: next(turns).serve(pick))

    def migrate(Thing, between, drop):
        migrate_stepwise(lone, Thing, between, drop=drop)

    def rewrite(Thing, function, between):
        rewrite_stepwise(lone, Thing, function, between)

    Application(lone).roll_out(ROLLOUTS[change], migrate, rewrite, run)


@pytest.mark.parametrize("change", ROLLOUTS)
def test_no_request_fails_under_load(lone, change):
    def run(programs, job):
        done, failures = threading.Event(), []

        def serve(program, pick):
            try:
                for served in itertools.count():
                    if served >= 5 and done.is_set():
                        break
                    program.serve(pick)
            except BaseException as error:
                failures.append(error)

        threads = [
            threading.Thread(target=serve, args=(p, random.Random(n).choice)) for n, p in enumerate(programs * 2)
        ]
        for thread in threads:
            thread.start()
        try:
            job(lambda: None)
        finally:
            done.set()
            for thread in threads:
                thread.join()
        if failures:
            raise failures[0]

    def migrate(Thing, _, drop):
        rlj_om.migrate(Thing, drop=drop)

    Application(lone).roll_out(
        ROLLOUTS[change], migrate, lambda Thing, function, _: rlj_om.rewrite(Thing, function), run
    )
