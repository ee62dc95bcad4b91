"""Queries whose meaning could be mistaken either give the right answer or are refused."""

import re
from enum import Enum, Flag
from ipaddress import IPv4Network
from pathlib import Path
from typing import Literal

import pytest
from pydantic import HttpUrl

from rlj_om import ConflictError, DeletedError, Field, NotFoundError, QueryError, alias, exists, func, sql
from tests.support.small_shop import Status, ids, stocked


@pytest.fixture
def shop(each_backend):
    return stocked(each_backend)


def test_nested_exists_keeps_every_foreign_key(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    large = exists(Line, Line.quantity > 1)
    assert ids(Client.find(exists(Order, large))) == [2]
    assert sorted(ids(Client.find(~exists(Order, large)))) == [1, 3]
    assert sorted(ids(Client.find(exists(Order, ~large | (Order.total < 0))))) == [1, 2]
    assert ids(Client.find().join(Order, large)) == [(2, 11)]
    assert ids(Client.find().left_join(Order, large).sort_by("id")) == [(1, None), (2, 11), (3, None)]
    assert Client.find(exists(Order, large)).update(name="x") == 1


def test_an_equality_beside_a_foreign_key_must_say_which_is_meant(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    same = Order.name == Client.name
    for query in (
        Client.find().join(Order, same),
        Client.find().left_join(Order, same | (Order.total > 5)),
        Client.find(exists(Order, same)),
        Client.find().join(Order).join(Line, Line.quantity == Client.id),
    ):
        with pytest.raises(QueryError, match=r"For both, write .* For it alone, write .*on="):
            query.all()
    Order(id=14, clientid=1, name="Petya").save()
    assert ids(Client.find().join(Order, Client.id == Order.clientid, same)) == [(2, 12)]
    assert sorted(ids(Client.find().join(Order, on=same))) == [(2, 12), (3, 14)]


def test_a_write_by_query_never_changes_another_model_than_the_selected_one(shop):
    Client, Order = shop.Client, shop.Order
    joined = Client.find().join(Order).where(Order.id == 11)
    for query in (joined.select(Order), joined.values(Order.id), joined.select(Client, Order.total)):
        for write in (query.delete, lambda query=query: query.update(use_transaction=False, name="x")):
            with pytest.raises(QueryError, match=re.escape("Order.find().join(Client)")):
                write()
    assert joined.select(Client).update(name="x") == Client.find(Client.name == "x").count() == 1


def test_a_query_is_asked_whether_it_has_rows(shop):
    Order = shop.Order
    none, one, two = Order.find(Order.id == 0), Order.find(Order.id == 10), Order.find(Order.clientid == 2)
    with pytest.raises(QueryError, match=re.escape("exists()")):
        bool(none)
    assert [query.exists() for query in (none, one, two, two.offset(1), two.offset(2), two.limit(0))] == [
        *(False, True, True, True, False, False)
    ]
    assert none.select(func.count()).exists() and not two.select("clientid").distinct().offset(1).exists()
    assert (none.one_or_none(), one.one().id, one.one_or_none().id, two.limit(1).one().id) == (None, 10, 10, 11)
    with pytest.raises(NotFoundError):
        none.one()
    for call in (two.one, two.one_or_none):
        with pytest.raises(QueryError, match="More than one"):
            call()


def test_a_value_that_the_field_never_holds(each_backend):
    Other, Rights = Enum("Other", {"NEW": "new"}), Flag("Rights", ["READ", "WRITE"])

    class Job(each_backend.base()):
        status: Status | None = Status.NEW
        past: list[Status] = Field(default=[Status.PAID])
        size: Literal["s"] | Literal["m"] | None = "s"
        note: Literal["a"] | str = "b"
        rights: Rights = Rights.READ | Rights.WRITE

    for mistake in (
        lambda: Job.status == "nwe",
        lambda: Job.status != "nwe",
        lambda: Job.status << ["new", "nwe"],
        lambda: Job.status == Other.NEW,
        lambda: Job.past.contains("nwe"),
        lambda: Job.size == "xl",
    ):
        with pytest.raises(QueryError, match="is never"):
            mistake()
    Job().save()
    fine = (Job.status == "new", Job.status > "a", Job.past == Status.PAID, Job.size << ["s"], Job.rights == 3)
    assert Job.find(*fine, Job.size != "m", Job.note == "b").count() == 1
    assert sql("select count(*) from Job where size = 'xl' or status != 'nwe'", models=[Job]) == [(1,)]


def test_includes_of_one_relation_merge(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    dear, masha = Client.orders.where(Order.total > 50), Client.find(Client.id == 2)
    for query in (
        masha.include(dear).include(Client.orders.include(Order.lines)),
        masha.include(Client.orders.include(Order.lines), dear, Client.orders.where(Order.total > 50)),
    ):
        assert [(order.id, ids(order.lines)) for order in query.one().orders] == [(12, [102])]
    nested = Client.orders.include(Order.lines.where(Line.quantity > 1))
    order = masha.include(nested, Client.orders.limit(1).include(Order.lines, Order.client)).one().orders[0]
    assert (ids(order.lines), order.client.id) == ([101], 2)
    for other in (Client.orders.where(Order.total > 51), dear.limit(2), dear.sort_by("name")):
        with pytest.raises(QueryError, match="included twice"):
            masha.include(dear.limit(1).sort_by("total"), other)


def test_no_value_is_lost_to_a_clash_of_names(shop):
    Order = shop.Order
    a, b = alias(Order), alias(Order)
    pairs = Order.find(Order.id == 10).join(a, on=a.id == 11).join(b, on=b.id == 13)
    assert list(map(float, pairs.values(func.sum(a.total), func.sum(b.total)).one().values())) == [50, 0.2]
    assert pairs.values(Order.id + 1, Order.id + 2).one() == {"Order.id + ?": 11, "Order.id + ?:2": 12}


def test_only_with_include(shop):
    Client = shop.Client
    for query in (Client.find().include(Client.orders).only("name"), Client.find().only("name").include(Client.orders)):
        first = query.sort_by("id").first()
        assert (first.name, ids(first.orders)) == ("Vasya", [10])
        assert ids(query.sort_by("id").after(first).first().orders) == [11, 12]
    with pytest.raises(QueryError, match="Select Client itself"):
        Client.find().include(Client.orders).values("name").all()


def test_a_row_from_only_is_updated_as_a_whole_one_is(shop):
    Order = shop.Order
    row, stale = (Order.find(Order.id == 13).only("total").one() for _ in range(2))
    row.update(total=Order.total * 10, name="Toy")
    assert (row.total, Order.get(13).total, Order.get(13).name) == (2, 2, "Toy")
    with pytest.raises(ConflictError) as changed:
        stale.update(total=stale.total + 1)
    assert changed.value.fields == ("total",)
    with pytest.raises(QueryError, match="cannot be saved"):
        row.save()
    Order.delete(13)
    with pytest.raises(DeletedError) as deleted:
        row.update(name="x")
    for error in (changed.value, deleted.value):
        assert (error.model, error.key, error.stale) == (Order, 13, True)


def test_not_equal_on_a_list_means_that_no_item_is(shop):
    Client = shop.Client
    for condition in (Client.tags != "a", Client.tags >> ["a"], ~(Client.tags == "a")):
        assert sorted(ids(Client.find(condition))) == [2, 3]


def test_the_text_that_a_row_was_saved_with_finds_it(each_backend):
    class Site(each_backend.base()):
        url: HttpUrl = Field(primary_key=True)
        mirrors: list[HttpUrl] = Field(index=True)
        folder: Path = Field(index=True)
        network: IPv4Network

    given = {"url": "https://Example.com", "folder": "/srv//www/", "network": "10.0.0.0/255.0.0.0"}
    site = Site(**given, mirrors=["http://a.example:80"]).save()
    for name, text in (*given.items(), ("mirrors", "http://a.example:80")):
        field = getattr(Site, name)
        assert Site.find(field == text).all() == Site.find(field << [text, "?"]).all() == [site]
        assert Site.find(field != text).all() == []
    assert Site.get(given["url"]) == site
    assert Site.get_or_create(**given) == (site, False)
