"""Relations, and `include`."""

import copy
import pickle

import pytest

from rlj_om import Field, QueryError, Rel, SchemaError, alias, exists, relation
from tests.support.chinook import Album, Artist
from tests.support.small_shop import ids, stocked


def test_to_many_and_to_one(db):
    shop = stocked(db)
    Client, Order = shop.Client, shop.Order
    clients = Client.find().sort_by("id").include(Client.orders)
    assert [ids(client.orders) for client in clients] == [[10], [11, 12], []]
    orders = Order.find().sort_by("id").include(Order.client)
    assert [order.client and order.client.name for order in orders.stream()] == ["Vasya", "Маша", "Маша", None]


def test_filtered_sorted_cut_short_and_nested(db):
    shop = stocked(db)
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    lines = Order.lines.sort_by("-quantity").limit(1)
    orders = Client.orders.where(Order.total < 100, exists(Line)).sort_by("-total").include(lines, Order.client)
    vasya, masha, petya = Client.find().sort_by("id").include(orders).all()
    assert vasya.orders == petya.orders == []
    assert [(order.id, ids(order.lines), order.client.id) for order in masha.orders] == [(12, [102], 2), (11, [101], 2)]


def test_a_filter_can_name_the_owner(each_backend):
    shop = stocked(each_backend)
    Client, Order = shop.Client, shop.Order
    clients = Client.find().sort_by("id").include(Client.orders.where(Order.name == Client.name))
    assert [ids(client.orders) for client in clients] == [[], [12], []]


def test_a_join_does_not_filter_what_is_included(each_backend):
    shop = stocked(each_backend)
    Client, Order = shop.Client, shop.Order
    query = Client.find(Client.id > 1).left_join(Order, Order.id == 11).sort_by("id")
    (masha, dress), (petya, nothing) = query.include(Client.orders, Order.lines).all()
    assert (ids(masha.orders), ids(dress.lines), petya.orders, nothing) == ([11, 12], [100, 101], [], None)


def test_relations_of_a_table_to_itself(each_backend):
    class Employee(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        managerid: int | None = Field(default=None, foreign_key="Employee.id")
        mentorid: int | None = Field(default=None, foreign_key="Employee.id")
        manager: Rel["Employee | None"] = relation(via="managerid")
        reports: "Rel[list[Employee]]" = relation(via="managerid")
        pupils: Rel[list["Employee"]] = relation(via="mentorid")
        others: Rel[list["Employee"]] = relation()

    Employee.add([Employee(id=1), Employee(id=2, managerid=1), Employee(id=3, managerid=2, mentorid=1)])
    query = Employee.find(Employee.id == 1)
    top = query.include(Employee.manager, Employee.pupils, Employee.reports.include(Employee.reports)).first()
    assert (top.manager, ids(top.pupils), ids(top.reports), ids(top.reports[0].reports)) == (None, [3], [2], [3])

    boss = alias(Employee)
    pairs = Employee.find().join(boss, Employee.managerid == boss.id).sort_by("id").include(boss.pupils)
    assert [ids(manager.pupils) for _, manager in pairs] == [[3], []]
    with pytest.raises(SchemaError, match=r"via='managerid'\) or relation\(via='mentorid'"):
        query.include(Employee.others)


def test_many_to_many_and_one_to_one(each_backend):
    Base = each_backend.base()

    class Person(Base, index=True):
        id: int = Field(primary_key=True)
        clubs: Rel[list["Club"]] = relation(through="Member")
        follows: Rel[list["Person"]] = relation(through="Follow", via="fan")
        passport: Rel["Passport | None"] = relation()

    class Club(Base, index=True):
        id: str = Field(primary_key=True)
        people: Rel[list[Person]] = relation(through="Member")

    class Member(Base, index=True):
        person: int = Field(foreign_key=Person.id)
        club: str = Field(foreign_key=Club.id)
        since: int = 0

    class Follow(Base, index=True):
        fan: int = Field(foreign_key=Person.id)
        idol: int = Field(foreign_key=Person.id)

    class Passport(Base, index=True):
        id: int = Field(primary_key=True, foreign_key=Person.id)

    Person.add([Person(id=n) for n in (1, 2, 3)])
    Club.add([Club(id="a"), Club(id="b")])
    Member.add([Member(person=1, club="a"), Member(person=1, club="b", since=5), Member(person=2, club="a", since=9)])
    Follow.add([Follow(fan=1, idol=3), Follow(fan=3, idol=2)])
    Passport(id=2).save()
    people = Person.find().sort_by("id").include(Person.clubs, Person.follows, Person.passport)
    assert [(ids(p.clubs), ids(p.follows), bool(p.passport)) for p in people] == [
        (["a", "b"], [3], False),
        (["a"], [], True),
        ([], [2], False),
    ]
    newest = Club.find().sort_by("id").include(Club.people.where(Member.since > 1).sort_by("-since"))
    assert [ids(club.people) for club in newest] == [[2], [1]]


def test_a_relation_that_was_not_included_says_so():
    with pytest.raises(QueryError, match=r"include\(Artist.albums\)"):
        _ = Artist(ArtistId=1, Name="a").albums


def test_relations_are_never_stored(each_backend):
    shop = stocked(each_backend)
    Client = shop.Client
    masha = Client.find(Client.id == 2).include(Client.orders).first()
    masha.name = "Maria"
    masha.save()
    masha.update(tags=[])
    assert ids(masha.orders) == [11, 12]
    assert Client.get(2).model_dump() == masha.model_dump(exclude={"orders"})
    with each_backend.client() as client:
        if each_backend.backend == "search":
            stored = client.execute_command("JSON.GET", masha.key())
        else:
            stored = client.hget(Client.make_key("rlj:rows"), "2")
    assert "Maria" in str(stored) and "orders" not in str(stored)
    with pytest.raises(QueryError, match="orders"):
        masha.orders = [{"id": 99}]


def test_loaded_relations_are_copied_but_not_compared():
    bare, loaded = Artist(ArtistId=1, Name="a"), Artist(ArtistId=1, Name="a")
    vars(loaded)["albums"] = albums = [Album(AlbumId=1, Title="t", ArtistId=1)]
    assert (loaded, repr(loaded)) == (bare, repr(bare))
    assert pickle.loads(pickle.dumps(loaded)).albums == copy.deepcopy(loaded).albums == albums
