"""Adding and dropping every kind of index and constraint while the table is written and read."""

import itertools
import random
import sqlite3
from contextlib import suppress
from functools import partial

import pytest

import rlj_om
from rlj_om import Coordinates, Field, ForeignKeyError, GeoFilter, IntegrityError, SchemaError, UniqueError
from tests.support.maintenance import LONG, Stopped, at_step, migrate_stepwise, model, record_of, stop

NEAR = GeoFilter(longitude=10, latitude=50, radius=5, unit="km")


def models(db):
    """A parent, and a child with no indexes and with one of each kind."""
    Base, whole = db.base(), db.partitions == 1

    class Owner(Base, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            partitions = db.partitions

    def version(indexed):
        class Item(Base, index=True):
            id: int = Field(primary_key=True)
            owner: int = Field(foreign_key=Owner.id if indexed else None)
            code: str = Field(unique=indexed and whole)
            size: int = Field(index=indexed)
            body: str = Field(full_text_search=indexed)
            tags: list[str] = Field(index=indexed)
            at: Coordinates = Field(index=indexed)
            low: int
            high: int

            class Meta:
                partitions = db.partitions
                partition_by = "owner"
                unique_together = [("owner", "code")] if indexed else []
                no_overlap = [("low", "high")] if indexed and whole else []

        return Item

    return Owner, version(False), version(True)


class Traffic:
    """Random writes through either model, and queries whose answers SQLite gives."""

    def __init__(self, db, rows=12):
        self.Owner, self.Plain, self.Indexed = models(db)
        self.random, self.ids = random.Random(7), itertools.count()
        self.sql = sqlite3.connect(":memory:")
        self.sql.execute("create table item (id primary key, owner, code, size, body, tag, longitude, low, high)")
        rlj_om.migrate(self.Plain)  # or a write to its parent may set the table up from the later model
        self.Owner.add([self.Owner(id=n) for n in range(4)])
        self.Plain.add([self.Plain(**self.note(self.values(next(self.ids)))) for _ in range(rows)])

    def values(self, id):
        pick = self.random.choice
        return {
            "id": id,
            "owner": id % 4,
            "code": f"{pick('ab')}{id}",
            "size": pick(range(5)),
            "body": pick(["red fox", "red hen", "blue fox"]),
            "tags": [pick("xy")],
            "at": Coordinates(latitude=50, longitude=pick([10, 20])),
            "low": id * 10,
            "high": id * 10 + pick([2, 8]),
        }

    def note(self, values):
        row = values | {"tags": values["tags"][0], "at": values["at"].longitude}
        self.sql.execute("replace into item values (?, ?, ?, ?, ?, ?, ?, ?, ?)", list(row.values()))
        return values

    def select(self, where):
        return [id for (id,) in self.sql.execute(f"select id from item where {where} order by id")]

    def write(self):
        model, id = self.random.choice([self.Plain, self.Indexed]), self.random.choice(self.select("1"))
        action = self.random.choice(["insert", "replace", "replace", "touch", "delete"])
        try:
            if action == "delete":
                model.delete(id)
                self.sql.execute("delete from item where id = ?", [id])
            elif action == "touch":  # most entries stay as they are, so the writer adds none of them
                model.get(id).update(size=3)
                self.sql.execute("update item set size = 3 where id = ?", [id])
            else:
                values = self.values(next(self.ids) if action == "insert" else id)
                model(**values).save()
                self.note(values)
        except SchemaError as error:
            assert model is self.Indexed and "Run rlj_om.migrate()" in str(error)

    def read(self):
        Item = self.Indexed
        for condition, where in [
            (Item.size == 3, "size = 3"),
            (Item.size < 2, "size < 2"),
            (Item.code.startswith("a"), "code like 'a%'"),
            (Item.body % "fox", "body like '%fox'"),
            (Item.tags << ["x"], "tag = 'x'"),
            (Item.at == NEAR, "longitude = 10"),
            ((Item.low <= 55) & (Item.high >= 55), "55 between low and high"),
        ]:
            assert sorted(item.id for item in Item.find(condition)) == self.select(where), where
        joined = self.Owner.find(self.Owner.id == 1).join(Item).all()
        assert sorted(item.id for _, item in joined) == self.select("owner = 1")

    def step(self):
        self.write()
        self.write()
        self.read()

    def assert_sound(self, model):
        self.read()
        assert rlj_om.check(model) == []
        assert rlj_om.migrate(model, drop=True, dry_run=True) == []


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("rlj_om.maintenance.steps.indexing.ITEMS_PER_STEP", 8)


def test_readers_are_right_between_any_two_steps_of_adding_and_dropping(place):
    traffic = Traffic(place)
    Item = traffic.Indexed
    unindexed = Item.find(Item.body % "fox").explain().partition(" [expects")[0]
    before = set(place.keys())

    migrate_stepwise(place, Item, traffic.step, writes_only=place.cluster)
    traffic.assert_sound(Item)
    assert Item.find(Item.body % "fox").explain().partition(" [expects")[0] != unindexed
    taken = Item.find().first().model_dump() | {"id": 900, "low": 9000, "high": 9001}
    with pytest.raises(UniqueError):
        traffic.Plain(**taken).save()
    with pytest.raises(ForeignKeyError):
        traffic.Plain(**taken | {"owner": 99, "code": "new"}).save()
    if place.partitions == 1:
        with pytest.raises(IntegrityError, match="overlap"):
            traffic.Plain(**taken | {"code": "new", "low": 0}).save()

    migrate_stepwise(place, traffic.Plain, traffic.step)
    traffic.assert_sound(traffic.Plain)
    assert Item.find(Item.body % "fox").explain().partition(" [expects")[0] == unindexed
    left = [key for key in set(place.keys()) - before if "rlj:index" in key or "rlj:sorted" in key or "-by-" in key]
    assert left == []
    traffic.Plain(**taken | {"owner": 99}).save()
    if place.backend == "search":
        assert len(place.server.call("FT._LIST")) == 2


@pytest.mark.parametrize(("kind", "partitions"), [("modules", 1), ("redis8", 2)])
@pytest.mark.parametrize("then", ["resumed", "reversed"])
def test_a_migration_stopped_at_any_step(database, kind, partitions, then):
    db = database(kind, partitions=partitions)
    for step in itertools.count(1, 1 if LONG else 2 if (then, partitions) == ("resumed", 1) else 5):
        traffic, between = Traffic(db, rows=10), at_step(step, stop)
        with suppress(Stopped):
            migrate_stepwise(db, traffic.Indexed, between)
            migrate_stepwise(db, traffic.Plain, between)
        traffic.step()
        model = traffic.Indexed if then == "resumed" else traffic.Plain
        rlj_om.migrate(model, drop=True)
        traffic.assert_sound(model)
        record = record_of(db, model)
        assert not any(record[name] for name in ("building", "unproven", "dropped", "old_searches"))
        if db.backend == "search":
            assert len(db.server.call("FT._LIST")) == 2
        db.server.call("FLUSHALL")  # the server is this test's own
        if not between.reached:
            break
    assert step > 10


@pytest.mark.parametrize("step", range(1, 5))
def test_a_migration_that_is_overtaken_removes_nothing_that_is_in_use_again(lone, step):
    traffic = Traffic(lone, rows=6)
    rlj_om.migrate(traffic.Indexed)
    overtake = at_step(step, lambda: [rlj_om.migrate(model, drop=True) for model in (traffic.Plain, traffic.Indexed)])

    def between():
        overtake()
        traffic.read()

    migrate_stepwise(lone, traffic.Plain, between)
    assert overtake.reached
    traffic.assert_sound(traffic.Plain)


def test_a_resumed_migration_does_not_index_again_what_it_had_done(lone):
    traffic, counts = Traffic(lone, rows=40), []

    def stop_late(_what, rows):
        if rows >= 32:
            stop()

    with pytest.raises(Stopped):
        rlj_om.migrate(traffic.Indexed, progress=stop_late)
    rlj_om.migrate(traffic.Indexed, progress=lambda what, rows: counts.append((what, rows)))
    assert max(rows for what, rows in counts if what == "Indexing Item") == 4
    traffic.assert_sound(traffic.Indexed)


@pytest.mark.parametrize("was", [None, "restrict"])
def test_deleting_a_parent_follows_a_new_foreign_key_or_waits_for_the_migration(place, was):
    Base, meta = place.base(), {"partitions": place.partitions}
    declare = partial(model, module=place.prefix)  # so that no earlier test's models share a scope with these
    Owner, by_owner = declare(Base, "Owner", meta), meta | {"partition_by": "owner"}
    Old = declare(Base, meta=by_owner, owner=(int, Field(foreign_key=Owner.id, on_delete=was) if was else ...))
    Owner.add([Owner(id=n) for n in range(60)])
    Old.add([Old(id=n, owner=n) for n in range(60)])
    Owner = declare(Base, "Owner", meta)
    New = declare(Base, meta=by_owner, owner=(int, Field(foreign_key=Owner.id, on_delete="cascade")))
    with pytest.raises(SchemaError, match=r"does not enforce yet.*migrate"):
        Owner.delete(0)
    Owner(id=99).save()
    turns = itertools.count()

    def delete():
        with suppress(SchemaError, *[ForeignKeyError] * bool(was)):
            Owner.delete(next(turns))
        assert New.find().count() == Owner.find().count() - 1

    migrate_stepwise(place, New, delete)
    assert Owner.delete(59) == 1 and New.find(New.id == 59).count() == 0 and rlj_om.check(New) == []


def test_a_transaction_that_reads_can_delete_a_parent_once_another_process_has_migrated(place):
    Base, declare = place.base(), partial(model, module=place.prefix)
    Owner, Old = declare(Base, "Owner"), declare(Base, owner=(int, ...))
    Owner(id=1).save()
    Old(id=1, owner=1).save()
    Owner = declare(Base, "Owner")
    New = declare(Base, owner=(int, Field(foreign_key=Owner.id, on_delete="cascade")))

    def delete():
        with rlj_om.transaction():
            Owner.delete(1)
            assert Owner.find().count() == 0

    with pytest.raises(SchemaError, match="does not enforce yet"):
        delete()
    migrate_stepwise(place, New, lambda: None)
    delete()
    assert New.find().count() == 0
