"""Sorting, paging, shapes and aggregates."""

from decimal import Decimal

import pytest

from rlj_om import NotFoundError, desc, func
from tests.support.small_shop import Address, Status, declare, ids, stocked


def test_pages_over_ties_hold_each_row_once(db):
    Order = declare(db).Order
    Order.add([Order(id=n, total=n % 3) for n in range(30)])
    query, expected = Order.find().sort_by("-total"), sorted(range(30), key=lambda n: -(n % 3))
    assert [key for offset in range(0, 30, 7) for key in ids(query.page(offset, 7))] == expected
    rows = []
    while page := query.after(rows[-1] if rows else None).limit(7).all():
        rows += page
    assert ids(rows) == expected
    assert query.after(rows[9]).count() == 20


def test_every_shape_of_row_can_be_paged_from(each_backend):
    Order = stocked(each_backend).Order
    query = Order.find().sort_by("-total")
    for shaped in (query.values(), query.values("id", "total"), query.only("total"), query.select("total", "id")):
        rows = shaped.all()
        assert shaped.after(rows[1]).all() == rows[2:] != []
    computed = Order.find().sort_by(Order.total * 2).select(Order.total * 2, Order.id)
    assert computed.after(computed.first()).execute() == computed[1:]


def test_sorting_on_several_keys_across_tables(each_backend):
    shop = stocked(each_backend)
    Client, Order = shop.Client, shop.Order
    assert ids(Order.find().sort_by("clientid", "-total")) == [13, 10, 12, 11]
    query = Client.find().left_join(Order).sort_by(Order.status, desc(Client.name), "-total")
    assert ids(query) == [(3, None), (2, 12), (2, 11), (1, 10)]


def test_slices_and_items(db):
    query = stocked(db).Order.find().sort_by("id")
    assert (ids(query[0:3]), ids(query[-2:]), ids(query[::2])) == ([10, 11, 12], [12, 13], [10, 12])
    assert (query[-1].id, query[1].id, query.offset(2).first().id) == (13, 11, 12)
    assert query.page(0, 0) == query[3:1] == query.limit(2).page(2, 5) == []
    assert (query.limit(3).count(), query.offset(3).count(), query.offset(9).count()) == (3, 1, 0)
    for index in (4, -5):
        with pytest.raises(IndexError):
            query[index]
    with pytest.raises(NotFoundError, match="No Order"):
        query.offset(4).first()


def test_queries_are_immutable(each_backend):
    shop = stocked(each_backend)
    query = shop.Client.find()
    query.where(shop.Client.id == 1), query.limit(1), query.join(shop.Order), query.select("id")
    assert sorted(ids(query)) == [1, 2, 3]


def test_get_many_keeps_the_order_asked_for(db):
    Client = stocked(db).Client
    assert [client and client.id for client in Client.get_many([3, 9, "1", 3])] == [3, None, 1, 3]
    assert Client.get_many([]) == []
    with pytest.raises(NotFoundError, match="no Client with id 9"):
        Client.get(9)


def test_values_and_only_are_typed_and_complete(each_backend):
    shop = stocked(each_backend)
    car, vasya = shop.Order.find(shop.Order.id == 10), shop.Client.find(shop.Client.id == 1)
    assert car.values("total", "name").all() == [{"total": Decimal("100.00"), "name": "Car"}]
    assert car.values().first() == car.first().model_dump()
    partial = car.only("total", "status").first()
    assert (partial.id, str(partial.total)) == (10, "100.00") and partial.status is Status.PAID
    with pytest.raises(AttributeError, match="only"):
        _ = partial.name
    assert vasya.only("bill__city").first().bill.city == "Tver"
    assert vasya.values("ship", "tags").first() == {"ship": Address(city="Oslo"), "tags": ["a", "b"]}


def test_aggregates_of_decimals_are_exact(each_backend):
    Order = declare(each_backend).Order
    total = Order.total
    query = Order.find().select(func.count(), func.sum(total), func.avg(total), func.min(total), func.max(total))
    assert query.all() == [(0, None, None, None, None)]
    large, small = Decimal("1234567890123456789012345678901234567.89"), Decimal("0.01")
    Order.add([Order(id=1, total=large), Order(id=2, total=small)])
    assert list(map(str, query.first())) == [
        "2",
        "1234567890123456789012345678901234567.90",
        "617283945061728394506172839450617283.95",
        str(small),
        str(large),
    ]


def test_groups_may_select_whole_models(each_backend):
    shop = stocked(each_backend)
    Client, Order = shop.Client, shop.Order
    spent = func.sum(Order.total)
    query = Client.find().left_join(Order).group_by(Client.id).sort_by(desc(spent)).select(Client, spent)
    assert [(client.name, ids(client.orders), total) for client, total in query.include(Client.orders)] == [
        ("Маша", [11, 12], Decimal("100.10")),
        ("Vasya", [10], Decimal("100.00")),
        ("Petya", [], None),
    ]
    assert query.having(func.count(Order.id) > 1).count() == 1


def test_no_cap_on_rows(each_backend):
    shop = declare(each_backend)
    Client, Order = shop.Client, shop.Order
    Client.add([Client(id=n) for n in range(3000)])
    Order.add([Order(id=n, clientid=n % 3000, total="10.10") for n in range(12_000)])
    for query in (Order.find(), Order.find(Order.status == Status.NEW), Order.find(Order.total > 10)):
        assert sorted(ids(query.all(batch_size=3000))) == list(range(12_000))
        assert query.count() == 12_000
    joined = Client.find().left_join(Order)
    assert joined.where(Order.id == None).all() == []
    assert joined.select(func.sum(Order.total)).all() == [(Decimal("121200.00"),)]
    assert ids(Order.find().sort_by("total").page(11_998, 5)) == [11_998, 11_999]
