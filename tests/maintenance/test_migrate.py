"""What migrate() reports, rolling deploys, and rows that stock redis-om wrote."""

import asyncio
import itertools
import subprocess
import sys
import time
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
import redis_om

import rlj_om
from rlj_om import Field, ForeignKeyError, IntegrityError, SchemaError, UniqueError
from tests.support.maintenance import (
    at_step,
    dump,
    hash_base,
    migrate_stepwise,
    model,
    prefix_of,
    put_json,
    record_of,
    stock_base,
)
from tests.support.servers import wait_until


def users(Base, **options):
    class User(Base, index=True):
        id: int = Field(primary_key=True)
        email: str | None = Field(**options)

    return User


def test_a_dry_run_lists_the_steps_and_changes_nothing(lone):
    Base = lone.base()
    Old, New = users(Base), users(Base, unique=True)
    assert rlj_om.migrate(Old, dry_run=True) == ["User: set up the table"]
    assert dump(lone) == ({}, [])
    Old(id=1, email="a").save()
    before = dump(lone)
    steps = rlj_om.migrate(New, dry_run=True)
    assert "User: add unique on email" in steps
    assert dump(lone) == before
    assert asyncio.run(rlj_om.amigrate(New)) == steps
    assert rlj_om.migrate(New) == []
    assert "User: drop unique on email" in rlj_om.migrate(Old, drop=True, dry_run=True)


def test_an_older_program_removes_a_constraint_only_when_told_to(lone):
    Base = lone.base()
    Old, New = users(Base), users(Base, unique=True)
    New(id=1, email="a").save()
    assert rlj_om.migrate(Old) == []
    with pytest.raises(UniqueError):
        Old(id=2, email="a").save()
    rlj_om.migrate(Old, drop=True)
    Old(id=2, email="a").save()
    assert Old.find().count() == 2


def test_rows_that_break_a_new_unique_are_listed_and_it_is_not_added(lone):
    Base = lone.base()
    Old, New = users(Base), users(Base, unique=True)
    Old.add([Old(id=n, email=email) for n, email in enumerate(["a", "a", "b", None, None])])
    with pytest.raises(UniqueError, match=r"User [01]: it has the same email as User [01]") as refusal:
        rlj_om.migrate(New)
    assert len(refusal.value.problems) == 1
    Old(id=9, email="b").save()
    assert Old.find(Old.id << [0, 9]).delete() == 2
    rlj_om.migrate(New)
    with pytest.raises(UniqueError):
        Old(id=9, email="b").save()


def test_orphans_are_listed(place):
    Base = place.base()

    class Team(Base, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            partitions = place.partitions

    def players(**options):
        class Player(Base, index=True):
            id: int = Field(primary_key=True)
            team: int | None = Field(**options)

            class Meta:
                partitions = place.partitions
                partition_by = "team"

        return Player

    Old = players()
    Team(id=1).save()
    Team(id=2).save(ttl=600)
    Old.add([Old(id=n, team=team) for n, team in enumerate([None, 1, 2, 3])])
    with pytest.raises(ForeignKeyError) as refusal:
        rlj_om.migrate(players(foreign_key=Team.id))
    assert sorted(map(str, refusal.value.problems)) == [
        "Player 2: its team refers to Team 2, which will expire",
        "Player 3: its team refers to Team 3, which does not exist",
    ]
    players()  # the program goes back to the model without the key
    assert Team.delete(1) == 1


def test_overlapping_and_reversed_intervals_are_listed(lone):
    Base = lone.base()

    def blocks(*rules):
        class Block(Base, index=True):
            id: int = Field(primary_key=True)
            low: int
            high: int

            class Meta:
                no_overlap = list(rules)

        return Block

    Old = blocks()
    Old.add([Old(id=n, low=a, high=b) for n, (a, b) in enumerate([(0, 5), (5, 6), (9, 8), (20, 30)])])
    with pytest.raises(IntegrityError) as refusal:
        rlj_om.migrate(blocks(("low", "high")))
    assert sorted(map(str, refusal.value.problems)) == [
        "Block 1: it overlaps Block 0 in low, high",
        "Block 2: its low is after its high",
    ]


@pytest.mark.parametrize("leaver", range(3))
def test_duplicates_are_found_although_a_third_is_mended_during_the_search(lone, leaver):
    Base = lone.base()
    Old = users(Base)
    Old.add([Old(id=n, email="same") for n in range(3)])

    def mend(what, _rows):
        if what == "Checking User":
            Old(id=leaver, email="other").save()

    with pytest.raises(UniqueError) as refusal:
        rlj_om.migrate(users(Base, unique=True), progress=mend)
    assert [problem.key != str(leaver) for problem in refusal.value.problems] == [True]


def test_a_duplicate_written_at_any_step_is_refused_or_reported(lone):
    outcomes = set()
    for step in itertools.count(1, 2):
        Base = lone.base()
        Old, refused = users(Base), []
        Old(id=1, email="a").save()

        def duplicate(Old=Old, refused=refused):
            try:
                Old(id=2, email="a").save()
            except UniqueError:
                refused.append("write")

        between = at_step(step, duplicate)
        try:
            migrate_stepwise(lone, users(Base, unique=True), between, writes_only=False)
        except UniqueError:
            refused.append("migration")
        if not between.reached:
            break
        assert len(refused) == 1
        outcomes.update(refused)
    assert outcomes == {"write", "migration"}


def test_on_delete_can_be_changed(lone):
    Base = lone.base()

    class Team(Base, index=True):
        id: int = Field(primary_key=True)

    def players(on_delete):
        class Player(Base, index=True):
            team: int = Field(foreign_key=Team.id, on_delete=on_delete)

        return Player

    Old, New = players("restrict"), players("cascade")
    rlj_om.migrate(Old)
    Team(id=1).save()
    Old(team=1).save()
    with pytest.raises(SchemaError, match="cannot write while they declare foreign_key on team"):
        rlj_om.migrate(New)
    rlj_om.migrate(New, drop=True)
    with pytest.raises(SchemaError, match="update this program"):
        Old(team=1).save()
    assert Team.delete(1) == 1
    assert New.find().count() == 0


def test_an_older_model_keeps_up_an_index_on_a_field_that_it_lacks(lone):
    Base = lone.base()
    Old = users(Base)

    class User(Base, index=True):
        id: int = Field(primary_key=True)
        email: str | None
        city: str = Field(default="Omsk", index=True)

        class Meta:
            model_key_prefix = Old.Meta.model_key_prefix

    Old(id=1, email="before").save()
    rlj_om.migrate(User)
    User(id=2, email="new", city="Tver").save()
    Old(id=3, email="after").save()
    Old.get(2).update(email="changed")
    Old.get(2).save()
    assert sorted(user.id for user in User.find(User.city == "Omsk")) == [1, 3]
    assert [user.email for user in User.find(User.city.startswith("T"))] == ["changed"]
    assert rlj_om.check(User) == []


def test_a_newer_model_reads_before_the_migration_but_may_not_write(lone):
    Base = lone.base()
    Old, New = users(Base), users(Base, unique=True)
    Old(id=1, email="a").save()
    assert New.find(New.email == "a").count() == 1
    with pytest.raises(SchemaError, match=r"User declares unique on email.*rlj_om.migrate\(\)"):
        New(id=2, email="a").save()
    assert Old.find().count() == 1


def test_a_changed_key_or_partition_count_is_refused(lone):
    Base = lone.base()

    def things(key, count):
        class Thing(Base, index=True):
            id: key = Field(primary_key=True)

            class Meta:
                partitions = count

        return Thing

    things(int, 1)(id=1).save()
    for changed, remedy in [(things(str, 1), "rlj export"), (things(int, 2), "rlj dump")]:
        with pytest.raises(SchemaError, match=remedy):
            rlj_om.migrate(changed)


PARENT_ONLY = """
import sys, rlj_om
class Team(rlj_om.JsonModel, index=True):
    id: int = rlj_om.Field(primary_key=True)
    class Meta:
        global_key_prefix, model_key_prefix = sys.argv[2], "team"
rlj_om.connect(sys.argv[1])
print(Team.delete(1))
try:
    Team.delete(2)
except rlj_om.ForeignKeyError as error:
    print(error)
"""


def test_a_process_that_never_imported_the_child_honours_its_foreign_keys(lone):
    Base = lone.base()

    class Team(Base, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            model_key_prefix = "team"

    class Match(Base, index=True):
        id: int = Field(primary_key=True)
        home: int | None = Field(default=None, foreign_key=Team.id, on_delete="cascade")
        away: int | None = Field(default=None, foreign_key=Team.id, on_delete="set_null")
        host: int | None = Field(default=None, foreign_key=Team.id)

    Team.add([Team(id=1), Team(id=2)])
    Match.add([Match(id=1, home=1), Match(id=2, away=1, host=2)])
    said = subprocess.check_output([sys.executable, "-c", PARENT_ONLY, lone.url, lone.prefix], text=True)
    assert said.startswith("1\nTeam 2 cannot be deleted: rows refer to it through Match.host")
    assert Match.find().all() == [Match(id=2, host=2)]
    assert rlj_om.check(Team, Match) == []


def test_entries_that_a_migration_gave_an_expiring_row_are_reclaimed(lone):
    Base = lone.base()
    Old, New = users(Base), users(Base, index=True)
    Old(id=1, email="a").save(ttl=0.5)
    rlj_om.migrate(New)
    wait_until(lambda: New.find().count() == 0, "the row to expire")
    time.sleep(0.01)
    assert rlj_om.check(New, repair=True) == []
    assert [key for key in lone.keys() if "email" in key] == []  # noqa: SIM118


def test_stock_rows_are_adopted_and_stay_readable_by_both(modules):
    Base = modules.base()

    class Item(Base, index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)
        price: Decimal = Field(index=True)

        class Meta:
            model_key_prefix = "item"

    class Theirs(stock_base(modules), index=True):
        id: int = redis_om.Field(primary_key=True)
        name: str
        price: Decimal
        note: str = "only theirs"

        class Meta:
            model_key_prefix = "item"

    for n in range(6):
        Theirs(id=n, name=f"n{n}", price=Decimal(n) / 4).save()
    Theirs.get(5).expire(600)
    query = Item.find(Item.name.startswith("n")).sort_by("-price")
    before = query.all()
    assert [item.id for item in before] == [5, 4, 3, 2, 1, 0]
    assert rlj_om.migrate(Item) == ["Item: put 6 rows from other writers into the sorted-set indexes"]
    assert rlj_om.migrate(Item) == [] and rlj_om.check(Item) == []
    assert query.all() == before
    assert (Theirs.get(1).price, Theirs.get(1).note) == (Decimal("0.25"), "only theirs")
    assert 500 < modules.server.call("TTL", prefix_of(Item) + "5") <= 600
    assert modules.server.call("TTL", prefix_of(Item) + "4") == -1


def test_an_index_that_would_lose_a_row_is_not_switched_to(modules):
    Base = modules.base()

    def items(index):
        class Item(Base, index=True):
            id: int = Field(primary_key=True)
            size: int = Field(index=index)

        return Item

    Old, New = items(False), items(True)
    Old(id=1, size=5).save()
    put_json(modules, Old, 2, {"id": 2, "size": "5"})
    with pytest.raises(SchemaError, match=rf"{prefix_of(Old)}2 holds a value of the wrong type in Item.size"):
        rlj_om.migrate(New)
    assert Old.find(Old.size == 5).count() == New.find(New.size == 5).count() == 2
    assert [problem.repaired for problem in rlj_om.check(New, repair=True)] == [True]
    rlj_om.migrate(New)
    assert New.find(New.size == 5).count() == 2
    assert modules.server.call("FT._LIST") == [record_of(modules, New)["search"]]


def test_a_new_index_rebuilds_redisearch_only_for_other_writers_rows(modules):
    Base = modules.base()
    Old, New = (model(Base, size=(int, Field(index=index))) for index in (False, True))
    Old.add([Old(id=n, size=n % 3) for n in range(9)])
    before, ones = record_of(modules, Old)["search"], New.find(New.size == 1).sort_by("id")
    assert rlj_om.migrate(New) == ["Thing: add the order index on size"]
    assert (record_of(modules, New)["search"], rlj_om.migrate(New), rlj_om.check(New)) == (before, [], [])
    assert "index on size" in New.find(New.size == 1).explain()
    put_json(modules, New, 9, {"id": 9, "size": 1})
    assert [row.id for row in ones] == [1, 4, 7, 9]
    assert "Thing: add the search index on size" in rlj_om.migrate(New)
    assert "RediSearch index on size" in New.find(New.size == 1).explain()
    assert [row.id for row in ones] == [1, 4, 7, 9]


def test_a_table_whose_new_index_is_a_sorted_set_alone_can_be_converted(modules):
    Base = modules.base()
    Old, New = (model(Base, size=(int, Field(index=index))) for index in (False, True))
    Old(id=1, size=5).save()
    rlj_om.migrate(New)
    rlj_om.convert("buckets", New)
    assert (New.find(New.size == 5).one().id, rlj_om.check(New)) == (1, [])


@pytest.mark.parametrize("form", ["json", "hash"])
def test_another_writers_row_that_lacks_a_factorys_field_gets_it_once(modules, form):
    base = modules.base()
    Thing = model(base if form == "json" else hash_base(modules), token=(UUID, Field(default_factory=uuid4)))
    Thing(id=1).save()
    if form == "json":
        put_json(modules, Thing, 2, {"id": 2})
    else:
        modules.server.call("HSET", Thing(id=2).key(), "id", 2)
    modules.server.call("EXPIRE", Thing(id=2).key(), 600)
    assert sorted(Thing.find().select(Thing.id).all()) == [(1,), (2,)]
    token = Thing.get(2).token
    assert (token,) in Thing.find().select(Thing.token).all() and 500 < Thing.get(2).ttl() <= 600
    rlj_om.migrate(Thing)
    assert Thing.get(2).token == token != Thing.get(1).token
    assert rlj_om.check(Thing) == []


@pytest.mark.parametrize("taken_in", [False, True])
def test_another_writers_row_that_lacks_a_field_keeps_its_first_default(modules, taken_in):
    Base = modules.base()
    Old = model(Base, size=(int, Field(5, index=True)))
    Old(id=1).save()
    put_json(modules, Old, 2, {"id": 2})
    if taken_in:
        rlj_om.migrate(Old)
    New = model(Base, size=(int, Field(6, index=True)))
    for _ in range(2):
        assert (New.get(2).size, New.find(New.size == 5).count(), New.find(New.size == 6).count()) == (5, 2, 0)
        rlj_om.migrate(New)
    assert rlj_om.check(New) == rlj_om.migrate(New) == []


def test_a_conversion_names_the_field_that_another_writers_row_lacks(modules):
    Thing = model(modules.base(), token=(UUID, Field(default_factory=uuid4)))
    Thing(id=1).save()
    put_json(modules, Thing, 2, {"id": 2})
    with pytest.raises(SchemaError, match=r"older than token.*migrate"):
        rlj_om.convert("buckets", Thing)
    rlj_om.migrate(Thing)
    rows = Thing.get_many([1, 2])
    assert rlj_om.convert("buckets", Thing) == 2 and Thing.get_many([1, 2]) == rows
