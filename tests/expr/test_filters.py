"""Filters that other Redis mappers answer wrongly, or not at all."""

from datetime import date, datetime
from decimal import Decimal

import pytest

from rlj_om import EmbeddedJsonModel, Field, QueryError, col
from tests.support.small_shop import Status, declare, ids, stocked

AWKWARD = ["a/b", "why?", "why", "x} | @id:[0 9]", "a", "a|b", "b|a", "A", "a ", " a", "", "`", "\t", "a\nb", "a\0b"]
AWKWARD += ["bob", "Bob", "BOB", "иван", "Иван", "a" * 5000, "a" * 5001, "*", "\\", "$p", '"', "a,b", "-", "%a%"]


def found(model, *conditions):
    query = model.find(*conditions)
    keys = sorted(ids(query))
    assert query.count() == len(keys)
    return keys


def test_text_finds_its_own_row_only_and_joins_it_only(db):
    shop = declare(db)
    Client, Order = shop.Client, shop.Order
    Client.add([Client(id=n, name=name, tags=[name]) for n, name in enumerate(AWKWARD)])
    Order.add([Order(id=n, name=name) for n, name in enumerate(AWKWARD)])
    for n, name in enumerate(AWKWARD):
        assert found(Client, Client.name == name) == found(Client, Client.tags << [name]) == [n]
    pairs = Order.find().left_join(Client, on=Order.name == Client.name).sort_by("id")
    assert ids(pairs) == [(n, n) for n in range(len(AWKWARD))]


def test_empty_text_is_not_null(each_backend):
    Client = declare(each_backend).Client
    Client.add([Client(id=1, name=""), Client(id=2, name=None)])
    assert found(Client, Client.name == "") == found(Client, Client.name != None) == [1]
    assert found(Client, Client.name == None) == found(Client, col(Client.name).is_null()) == [2]
    assert found(Client, Client.name != "x") == found(Client, ~(Client.name == "x")) == [1]
    assert found(Client, Client.name << []) == found(Client, Client.name >> ["x", None]) == []
    assert found(Client, Client.name >> []) == [1, 2]
    assert found(Client, Client.name > None) == found(Client, ~(Client.name > None)) == []


def test_integers_that_are_one_double(db):
    shop = declare(db)
    Client, Order, big = shop.Client, shop.Order, 2**53
    Client.add([Client(id=big), Client(id=big + 1)])
    Order.add([Order(id=0, clientid=big), Order(id=1, clientid=big + 1)])
    assert (found(Order, Order.clientid == big), found(Order, Order.clientid > big)) == ([0], [1])
    assert ids(Client.find().join(Order).sort_by("id")) == [(big, 0), (big + 1, 1)]
    assert ids(Order.find().join(Client).sort_by("id")) == [(0, big), (1, big + 1)]


def test_money(db):
    Order = declare(db).Order
    totals = ["12345678901234567.89", "12345678901234567.88", "19.90", "100"]
    Order.add([Order(id=n, total=total) for n, total in enumerate(totals)])
    assert [found(Order, Order.total == Decimal(total)) for total in totals] == [[0], [1], [2], [3]]
    assert (found(Order, Order.total == Decimal("1E+2")), found(Order, Order.total == 19.9)) == ([3], [2])


def test_times_may_be_given_as_dates_or_iso_text(each_backend):
    class Visit(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        at: datetime = Field(index=True)

    Visit.add([Visit(id=day, at=datetime(2024, 1, day)) for day in (1, 2, 3)])
    for moment in (date(2024, 1, 2), "2024-01-02", "2024-01-02 00:00", "2024-01-02T03:00:00+03:00"):
        assert found(Visit, Visit.at >= moment) == [2, 3]


def test_booleans_and_enums(each_backend):
    Order = stocked(each_backend).Order
    assert found(Order, Order.rush != True) == found(Order, ~Order.rush) == [11, 13]
    assert found(Order, Order.rush) == [10]
    assert found(Order, Order.status << [Status.PAID]) == found(Order, Order.status == "paid") == [10, 11, 12]
    assert found(Order, Order.status >> [Status.PAID]) == [13]


def test_integer_keys(each_backend):
    Client = stocked(each_backend).Client
    assert found(Client, Client.id << [1, 2, 9]) == found(Client, Client.id != 3) == [1, 2]
    assert found(Client, Client.id >> [1, 2]) == found(Client, Client.id > 2) == [3]
    assert found(Client, Client.id << []) == found(Client, Client.id == 1.5) == []
    assert found(Client, Client.id >> []) == found(Client, Client.id << range(20_000)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("doomed", "left"),
    [
        (lambda Order: Order.id >> [10, 11, 12], [10, 11, 12]),
        (lambda Order: Order.status >> [Status.PAID], [10, 11, 12]),
    ],
)
def test_delete_takes_only_what_matches(each_backend, doomed, left):
    Order = stocked(each_backend).Order
    assert Order.find(doomed(Order)).delete() == 1
    assert found(Order) == left


def test_case_matters_unless_a_field_says_otherwise(each_backend):
    class Account(each_backend.base(), index=True):
        id: str = Field(primary_key=True)
        name: str = Field(index=True, case_sensitive=False)

    Account.add([Account(id="Bob@x.com", name="ИВАН"), Account(id="bob@x.com", name="Иван")])
    assert found(Account, Account.name == "иван") == found(Account, Account.name.startswith("иВ")) == found(Account)
    assert Account.find(Account.id == "bob@x.com").delete() == 1
    assert found(Account) == ["Bob@x.com"]


def test_parts_and_ranges_of_text(each_backend):
    Client = declare(each_backend).Client
    Client.add([Client(id=n, name=f"user{n:04}") for n in range(299)] + [Client(id=-1, name="Bob")])
    for condition in (Client.name.startswith("user"), Client.name.contains("ser"), Client.name > "M"):
        assert found(Client, condition) == list(range(299))
    assert found(Client, Client.name.startswith("B")) == found(Client, Client.name.endswith("b")) == [-1]


def test_unindexed_fields_and_two_fields(each_backend):
    Order = stocked(each_backend).Order
    Order(id=2, clientid=2).save()
    assert found(Order, Order.name == "") == found(Order, Order.clientid == Order.id) == [2]


def test_embedded_fields_are_independent(each_backend):
    Client = stocked(each_backend).Client
    billed = Client.bill.city
    assert found(Client, Client.ship.city == "Oslo") == [1]
    assert found(Client, billed == "Oslo") == [2]
    assert found(Client, Client.ship.city == None) == found(Client, Client.ship == None) == [2, 3]


def test_lists_match_by_any_item(each_backend):
    class Part(EmbeddedJsonModel):
        field: str = Field(index=True)
        contains: int = Field(index=True)

    class Kit(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        parts: list[Part] = []
        sizes: list[int] = Field(default=[], index=True)

    Kit.add([Kit(id=1, parts=[Part(field="a", contains=1), Part(field="b", contains=9)], sizes=[1, 9]), Kit(id=2)])
    assert found(Kit, Kit.parts.field == "a", Kit.parts.contains > 5) == [1]
    assert found(Kit, Kit.sizes > 5, Kit.sizes < 5) == found(Kit, Kit.sizes == [1, 9]) == [1]
    assert found(Kit, Kit.sizes != 1) == found(Kit, Kit.sizes >> [9]) == found(Kit, Kit.sizes == []) == [2]


def test_a_changed_value_leaves_its_index(each_backend):
    Order = stocked(each_backend).Order
    Order.get(13).update(status=Status.PAID)
    assert (found(Order, Order.status == Status.NEW), found(Order, Order.status == Status.PAID)) == ([], found(Order))


def test_nesting_has_a_limit(each_backend):
    class Row(each_backend.base(), index=True):
        id: int = Field(primary_key=True)

    Row.add([Row(id=n) for n in range(30)])
    condition = Row.id == 0
    for n in range(1, 26):
        condition = (condition | (Row.id == n)) & (Row.id != n - 1)
    assert [row.id for row in Row.find(condition)] == [25]
    with pytest.raises(QueryError, match="50 levels"):
        _ = condition | (Row.id == 0)
