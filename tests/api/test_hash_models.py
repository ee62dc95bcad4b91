"""A HashModel does all that a JsonModel does, and shares its hashes with redis-om or takes them over."""

import dataclasses
import random
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from struct import pack
from typing import Any, Optional

import pytest
import redis
import redis_om

import rlj_om
from rlj_om import (
    ConflictError,
    Field,
    ForeignKeyError,
    HashModel,
    JsonModel,
    Rel,
    Rollup,
    SchemaError,
    UniqueError,
    func,
    relation,
)
from tests.support import lookup_tables, servers
from tests.support.databases import require
from tests.support.drawn_models import MODELS, check_model
from tests.support.hash_models import base, stock_twin


def people(db):
    class Person(base(db)):
        name: str = Field(index=True)
        age: int = Field(default=0, sortable=True)
        active: bool = True
        born: datetime | None = None
        owed: Decimal = Decimal(0)

        class Meta:
            rollups = [Rollup(by="name", sum="age")]

    Stock = stock_twin(
        db,
        Person,
        name=(str, redis_om.Field(index=True)),
        age=(int, 0),
        active=(bool, True),
        born=(Optional[datetime], None),  # noqa: UP045 - redis-om knows only this spelling
        owed=(Decimal, Decimal(0)),
    )
    return Person, Stock


def test_joins_constraints_and_transactions(any_db):
    Base = base(any_db)

    class Client(Base):
        id: int = Field(primary_key=True, auto=True)
        email: str | None = Field(default="none", unique=True)
        orders: Rel[list["Order"]] = relation()

    class Order(Base):
        clientid: int = Field(foreign_key="Client.id", on_delete="cascade")
        total: Decimal = Field(index=True)

    with rlj_om.transaction():
        Client.add([Client(email="a"), Client(email=None), Client(email="")])
        Order.add([Order(clientid=1, total="19.90"), Order(clientid=1, total="0.10"), Order(clientid=2, total=5)])
    sums = Client.find().left_join(Order).group_by(Client.email).select(Client.email, func.sum(Order.total))
    assert sums.sort_by(Client.email).all() == [(None, 5), ("", None), ("a", Decimal("20.00"))]
    with pytest.raises(UniqueError):
        Client(email="a").save()
    with pytest.raises(ForeignKeyError):
        Order(clientid=99, total=1).save()
    stale = Client.get(2)
    Client.get(2).update(email="b")
    with pytest.raises(ConflictError):
        stale.save()
    Client.delete(1)
    [order] = Order.find()
    order.expire(100)
    order.update(total=Order.total + 1)
    assert (Order.get(order.pk).total, 90 < order.ttl() <= 100) == (6, True)
    order.persist()
    assert (order.ttl(), rlj_om.check(Client, Order), rlj_om.migrate(Client, Order)) == (None, [], [])
    rlj_om.drop(Client, Order)
    assert any_db.keys() == []


@dataclasses.dataclass
class Point:
    x: int


class Place(rlj_om.EmbeddedJsonModel): ...


@pytest.mark.parametrize("annotation", [list[str], set[int] | None, dict, tuple[int, int], Point, Place | None])
def test_a_field_that_a_hash_cannot_hold_is_refused(annotation):
    with pytest.raises(redis_om.RedisModelError, match=r"Wrong\.value .*JsonModel"):

        class Wrong(HashModel):
            value: annotation


def test_the_nearest_vectors_are_found(each_backend):
    options = rlj_om.VectorFieldOptions
    flat = options.flat(type=options.TYPE.FLOAT32, dimension=2, distance_metric=options.DISTANCE_METRIC.L2)

    class Song(base(each_backend)):
        sound: list[float] | None = Field(vector_options=flat)

    Song.add([Song(pk=str(n), sound=[n / 10, 0] if n else None) for n in range(5)])
    knn = rlj_om.KNNExpression(k=2, vector_field=Song.sound, score_field=None, reference_vector=pack("2f", 0.29, 0))
    assert [song.sound for song in Song.find(knn=knn)] == [[0.3, 0], [0.2, 0]]


def test_drawn_models(each_backend):
    Base, outcomes = base(each_backend), Counter()
    for seed in range(MODELS // 2):
        outcomes.update(check_model(random.Random(seed), Base, flat=True))
    assert outcomes["saved"] > outcomes["refused"] > 0


def test_a_table_cannot_change_its_form_in_silence(each_backend):
    Base = base(each_backend)

    class Note(Base): ...

    Note().save()

    class Note(JsonModel):
        Meta = Base.Meta

    with pytest.raises(SchemaError, match="Note is a JsonModel, but the table"):
        Note.find().all()


def test_redis_om_reads_and_finds_our_rows(search_db):
    Person, Stock = people(search_db)
    born = datetime(2000, 1, 2, 3, tzinfo=UTC)
    ours = Person(name="Bo", age=7, active=False, born=born, owed="19.90").save()
    assert Stock.get(ours.pk).model_dump() == ours.model_dump()
    assert list(Stock.all_pks()) == [ours.pk]
    Stock.db().execute_command("FT.CREATE", Stock.Meta.index_name, *Stock.redisearch_schema().split())
    ours.update(name="Al", born=None)
    assert [row.model_dump() for row in Stock.find(Stock.name == "Al").all()] == [ours.model_dump()]

    Stock.get(ours.pk).update(active=True)  # what it leaves as it was stays exact
    assert (str(Person.get(ours.pk).owed), Person.get(ours.pk).active) == ("19.90", True)
    Stock.get(ours.pk).update(owed=Decimal("5.5"), born=born)
    assert (Person.get(ours.pk).owed, Person.get(ours.pk).born) == (Decimal("5.5"), born)
    with pytest.raises(ConflictError):
        ours.save()


def test_queries_are_right_whoever_wrote_last(search_db):
    Person, Stock = people(search_db)
    pick, rows = random.Random(1), {}
    for _ in range(120):
        writer, key, name, age = (
            pick.choice([Person, Stock]),
            pick.choice("abcdef"),
            pick.choice("xyz"),
            pick.randrange(4),
        )
        if pick.random() < 0.15:
            writer.delete(key)
            rows.pop(key, None)
        else:
            writer(pk=key, name=name, age=age).save()
            rows[key] = (name, age)
        if pick.random() < 0.15:
            rlj_om.migrate(Person) if pick.random() < 0.5 else rlj_om.check(Person, repair=True)
        by_age = sorted(rows, key=lambda key: (rows[key][1], key))
        assert [row.pk for row in Person.find().sort_by("age", "pk").limit(3)] == by_age[:3]
        for wanted in "xyz":
            ages = [age for name, age in rows.values() if name == wanted]
            query = Person.find(Person.name == wanted)
            assert (query.count(), query.select(func.sum(Person.age)).one()[0] or 0) == (len(ages), sum(ages))
            assert sorted(row.age for row in query) == sorted(ages)
    rlj_om.migrate(Person)
    rlj_om.check(Person, repair=True)
    assert rlj_om.check(Person) == rlj_om.migrate(Person) == []


def test_changing_a_hash_leaves_what_inserting_it_would(search_db):
    class Row(base(search_db)):
        name: str | None = Field(default="a", index=True)
        owed: Decimal | None = None
        other: Any = None

    choices = {
        "name": [None, "", 'q"/\n'],
        "owed": [None, Decimal(1), Decimal("1.0"), Decimal("1.00")],
        "other": [None, 1, "1", True, 1.0, 0.1 + 0.2],
    }
    pick, row, client = random.Random(1), Row(pk="changed").save(), search_db.client()
    for _ in range(60):
        name = pick.choice(list(choices))
        setattr(row, name, pick.choice(choices[name]))
        row.save() if pick.random() < 0.5 else row.update(**{name: getattr(row, name)})
        inserted = Row(**row.model_dump(exclude={"pk"})).save()
        assert client.hgetall(row.key()) | {b"pk": b""} == client.hgetall(inserted.key()) | {b"pk": b""}
        assert repr(Row.get("changed")) == repr(row)


def test_an_equality_is_right_whether_its_rows_are_few_or_many(each_backend):
    class Row(base(each_backend)):
        id: int = Field(primary_key=True)
        group: int = Field(index=True)

    groups = [0] * 12 + [1] * 32 + [2] * 33
    Row.add([Row(id=number, group=group) for number, group in enumerate(groups)])
    for wanted in (3, 0, 1, 2, 0):
        ids, query = [n for n, group in enumerate(groups) if group == wanted], Row.find(Row.group == wanted)
        assert (sorted(row.id for row in query.all()), [row.id for row in query.page(2, 9)]) == (ids, ids[2:11])


def test_a_row_that_is_changed_and_changed_back_is_still_found(search_db):
    Person, Stock = people(search_db)
    Person(pk="a", name="Bo").save()
    Stock(pk="a", name="Al").save()
    rlj_om.check(Person, repair=True)
    Stock(pk="a", name="Bo").save()
    assert [person.pk for person in Person.find(Person.name == "Bo")] == ["a"]


def test_a_new_index_and_a_conversion_keep_every_row(search_db):
    Base = base(search_db)

    class Note(Base):
        day: date | None

    days = [None, date(2020, 1, 1), date(1900, 1, 1)]
    Note.add([Note(pk=str(number), day=day) for number, day in enumerate(days)])

    class Note(Base):
        day: date | None = Field(index=True)

    for step in (rlj_om.migrate, lambda m: rlj_om.convert("buckets", m), lambda m: rlj_om.convert("search", m)):
        step(Note)
        assert [note.pk for note in Note.find().sort_by("day").limit(5)] == ["0", "2", "1"]
        assert rlj_om.check(Note) == rlj_om.migrate(Note) == []


@pytest.fixture
def plain_redis(each_backend):
    with rlj_om.connected(each_backend.url, backend="buckets"):
        yield each_backend


def test_migrate_takes_over_the_hashes_on_plain_redis(plain_redis):
    Base = base(plain_redis)

    class Team(Base):
        id: int = Field(primary_key=True)

    class Player(Base):
        teamid: int = Field(foreign_key="Team.id")
        joined: date
        active: bool

    with plain_redis.client() as client:
        client.hset(Team.make_key("1"), mapping={"pk": "stray", "id": 1})
        for number in range(300):
            client.hset(Player.make_key(f"p{number}"), mapping={"teamid": 1, "joined": "86400.0", "active": 0, "x": 1})
        client.expire(Player.make_key("p0"), 100)
        for use in (Player.find().all, lambda: Team.get(1), Team(id=2).save):
            with pytest.raises(SchemaError, match=r"redis-om's hashes .*migrate\(\)"):
                use()
        assert "take over" in rlj_om.migrate(Player, dry_run=True)[0]
        rlj_om.migrate(Player, Team)
        assert Team.find().join(Player, Player.active == False, Player.joined == date(1970, 1, 2)).count() == 300
        assert (90 < Player.get("p0").ttl() <= 100, Player.get("p1").ttl()) == (True, None)
        assert client.keys(Player.make_key("*")) == rlj_om.check(Team, Player) == rlj_om.migrate(Team, Player) == []
        with pytest.raises(ForeignKeyError):
            Team.delete(1)

        client.hset(Team.make_key("2"), "id", 2)  # from a program that has yet to move over
        assert ["no query sees" in problem.message for problem in rlj_om.check(Team)] == [True]
        rlj_om.migrate(Team)
        client.hset(Team.make_key("2"), "newer", 1)
        with pytest.raises(SchemaError, match="redis-om has since stored another"):
            rlj_om.migrate(Team)
        assert (sorted(Team.all_pks()), client.exists(Team.make_key("2"))) == (["1", "2"], 1)


def test_a_hash_that_does_not_fit_stops_the_takeover(plain_redis):
    Person, Stock = people(plain_redis)
    rows = [Stock(name="Bo", age=age).save() for age in range(3)]
    Stock.db().hset(rows[1].key(), "age", "old")
    with pytest.raises(SchemaError, match=f"{rows[1].pk}.*age"):
        rlj_om.migrate(Person)
    with pytest.raises(SchemaError, match="migrate"):
        Person.find().count()
    rows[1].save()
    rlj_om.migrate(Person)
    assert [row.model_dump() for row in Person.find().sort_by("age")] == [row.model_dump() for row in rows]


def test_hashes_on_a_cluster_are_never_hidden(db):
    if not db.cluster:
        pytest.skip("only a cluster spreads them")

    class Note(base(db)): ...

    with redis.RedisCluster.from_url(db.url) as client:
        client.hset(Note.make_key("a"), "pk", "a")
    with pytest.raises(SchemaError, match="on a cluster they cannot be taken over"):
        Note.find().all()


@pytest.mark.parametrize("model", [JsonModel, HashModel])
def test_a_row_with_no_key_member_has_it_from_its_name(search_db, model):
    Base = base(search_db, model)

    class Note(Base):
        text: str = Field(index=True)

    class Page(Base):
        id: int = Field(primary_key=True)
        text: str

    with search_db.client() as client:
        for name in (Note.make_key('a"b'), Page.make_key("7")):
            client.hset(name, "text", "x") if model is HashModel else client.json().set(name, "$", {"text": "x"})
    assert Note.find(Note.text == "x").all() == [Note.get('a"b')] == [Note(pk='a"b', text="x")]
    Page.get(7).update(text="y")
    rlj_om.migrate(Note, Page)
    assert (Page.find().all(), rlj_om.check(Note, Page)) == ([Page(id=7, text="y")], [])


def test_another_writers_changes_are_seen_where_redisearch_skips_fields_that_it_does_not_index():
    class Pet(HashModel, index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)

    require("modules")
    with servers.start("modules", search_arguments=("PARTIAL_INDEXED_DOCS", "1")) as server, rlj_om.using(server.url):
        Pet.add([Pet(id=1, name="Rex"), Pet(id=2, name="Tom")])
        server.call("HSET", Pet.make_primary_key(1), "name", "Max")
        server.call("HSET", Pet.make_primary_key(3), "id", 3, "name", "Max")
        assert sorted(pet.id for pet in Pet.find(Pet.name == "Max")) == [1, 3]
        assert (Pet.find(Pet.name == "Rex").count(), Pet.find().count()) == (0, 3)
        Pet.get(1).update(name="Bo")
        assert [pet.name for pet in Pet.find().sort_by("name")] == ["Bo", "Max", "Tom"]


@pytest.mark.parametrize(
    ("name", "alias"), [("first", "first-name"), ("first-name", None), ("first name", None), ("a,b", None)]
)
def test_an_indexed_field_may_have_any_name_or_alias(each_backend, name, alias):
    each_backend.base()
    field = (str, Field(index=True, alias=alias))
    Row = lookup_tables.model(each_backend, HashModel, meta={"global_key_prefix": each_backend.prefix}, **{name: field})
    Row.add([Row(id=n, **{alias or name: "a"}) for n in (1, 2)])
    query = Row.find(getattr(Row, name) == "b")
    if each_backend.backend == "search":
        each_backend.server.call("HSET", Row.make_primary_key(1), name, "b")
    else:
        Row.get(1).update(**{name: "b"})
    assert (lookup_tables.ids(query), query.count()) == ([1], 1)
    rlj_om.migrate(Row)
    assert lookup_tables.ids(query) == [1]


def test_an_alias_finds_the_field_that_is_stored_under_it(each_backend):
    each_backend.base()
    meta = {"global_key_prefix": each_backend.prefix, "exclusive": True, "cache": rlj_om.Cache()}
    Old = lookup_tables.model(each_backend, HashModel, meta=meta, **{"first-name": (str, Field(index=True))})
    Old(id=1, **{"first-name": "a"}).save()
    assert getattr(Old.get(1), "first-name") == "a"
    New = lookup_tables.model(each_backend, HashModel, meta=meta, first=(str, Field(index=True, alias="first-name")))
    for key in (2, 3):
        New.create(id=key, first="a")
        assert lookup_tables.id_set(New.find(New.first == "a")) == list(range(1, key + 1))
        rlj_om.migrate(New)
