"""Functions, labels, named rows and keys of dicts. The drawn queries cover how they mix with joins."""

import itertools
import pickle
import re
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest

from rlj_om import Field, QueryError, alias, asc, col, desc, func
from rlj_om.expr import functions
from tests.support.small_shop import Status, ids, stocked

TEXTS = ["", " a b ", "abcab", "Маша", "xxaxx", "12.9e1x", "-7up"]
WHOLE = [-7, -2, -1, 0, 1, 2, 9]
NUMBERS = [*WHOLE, 0.5, -0.5, 2.5, -1.25, 1234.5678]
SAMPLES = {
    "length": [[*TEXTS, b"\xff\0"]],
    "substr": [TEXTS, WHOLE, WHOLE],
    "trim": [TEXTS, ["x", " b", ""]],
    "ltrim": [TEXTS, ["x", " a"]],
    "rtrim": [TEXTS, ["x", " b"]],
    "replace": [TEXTS, ["", "ab", "а"], ["", "Z"]],
    "instr": [TEXTS, ["", "b", "ш"]],
    "abs": [NUMBERS],
    "sqrt": [NUMBERS],
    "round": [NUMBERS, [-1, 0, 1, 3]],
}


@pytest.fixture
def sqlite():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield lambda expression, *values: connection.execute(f"select {expression}", values).fetchone()[0]


@pytest.fixture
def shop(each_backend):
    return stocked(each_backend)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_function_agrees_with_sqlites(name, sqlite):
    python = functions.FUNCTIONS[name].python
    for count in range(len(SAMPLES[name]) - len(python.__defaults__ or ()), len(SAMPLES[name]) + 1):
        for values in itertools.product(*SAMPLES[name][:count]):
            assert python(*values) == sqlite(f"{name}({', '.join('?' * count)})", *values), values


def test_an_integer_of_any_length_can_be_cast_to_text():
    assert functions.CAST.python(10**5000, str) == "1" + "0" * 5000


def test_cast_and_mod_agree_with_sqlites(sqlite):
    for value, (to, name) in itertools.product(TEXTS + NUMBERS, {int: "integer", float: "real", str: "text"}.items()):
        assert functions.CAST.python(value, to) == sqlite(f"cast(? as {name})", value), (value, name)
    for values in itertools.product(WHOLE, WHOLE):
        assert functions.mod.python(*values) == sqlite("? % ?", *values)


def test_a_rounded_decimal_is_never_minus_zero():
    assert str(functions.round_.python(Decimal("-0.001"), 2)) == "0.00"


def test_a_registered_function_needs_nothing_else(shop, monkeypatch):
    monkeypatch.setitem(functions.FUNCTIONS, "reverse", None)

    @functions.scalar(functions.TEXT)
    def reverse(text):
        return text[::-1]

    Client, Order = shop.Client, shop.Order
    query = Client.find().left_join(Order).where(func.reverse(Order.name) == "raC").select(func.reverse(Client.name))
    assert query.one().reverse == "aysaV"
    assert "reverse(Order.name) == ?" in query.explain() and "Left join" not in query.explain()
    with pytest.raises(QueryError, match=re.escape("The text of func.reverse() is text, and Order.id is not")):
        func.reverse(Order.id)


def test_results_keep_their_types(shop):
    Order = shop.Order
    row = (
        Order.find(Order.id == 12)
        .select(
            func.upper(Order.name),
            func.lower(Order.name),
            func.round(Order.total / 4, 2),
            func.floor(-Order.total),
            func.ceil(Order.total),
            func.abs(-Order.total),
            func.coalesce(None, Order.status, Status.NEW),
            func.coalesce(func.nullif(Order.total, 50.1), 0),
            func.case((Order.rush == True, 1), else_=0.5),
            func.cast(Order.total, str),
            func.cast(Order.id, Decimal),
            func.substr(Order.name, None),
        )
        .one()
    )
    decimals = map(Decimal, ["12.53", "-51", "51", "50.10"])
    expected = ("МАША", "маша", *decimals, Status.PAID, Decimal(0), 0.5, "50.10", Decimal(12), None)
    assert list(map(repr, row)) == list(map(repr, expected))


def test_a_function_that_takes_nulls_keeps_a_left_join(shop):
    Client, Order = shop.Client, shop.Order
    joined = Client.find().left_join(Order)
    assert ids(joined.where(func.coalesce(Order.total, 0) < 1)) == [(3, None)]
    assert ids(joined.where(func.case((Order.total > 0, "some"), else_="none") == "none")) == [(3, None)]


def test_an_update_computes_with_functions(shop):
    Order = shop.Order
    Order.find().update(name=func.case((Order.total > 50, func.upper(Order.name)), else_=func.substr(Order.name, 1, 2)))
    assert [order.name for order in Order.find().sort_by("id")] == ["CAR", "Dr", "МАША", "Gi"]
    with pytest.raises(QueryError, match="own fields"):
        Order.find().update(total=Order.find().select(func.max(Order.total)).scalar())


def test_dates_in_a_zone(each_backend):
    class Sale(each_backend.base()):
        id: int = Field(primary_key=True)
        at: datetime | None
        day: date = date(2024, 5, 19)
        total: int = 1

    oslo = ZoneInfo("Europe/Oslo")
    moments = ["2024-03-31T22:30Z", "2024-03-31T21:30", "2024-10-27T00:30Z", "2024-10-27T09:30+08:00", None]
    Sale.add([Sale(id=number, at=at) for number, at in enumerate([*moments, datetime.max])])

    def counts(unit, **zone):
        start = func.date_trunc(unit, Sale.at, **zone).label("start")
        rows = Sale.find(Sale.id < 4).group_by(start).select("start", func.count()).sort_by("start")
        return [(row.start.isoformat(timespec="minutes"), row.count) for row in rows]

    assert counts("month") == [("2024-03-01T00:00+00:00", 2), ("2024-10-01T00:00+00:00", 2)]
    assert counts("quarter", tz="Europe/Oslo") == [
        ("2024-01-01T00:00+01:00", 1),
        ("2024-04-01T00:00+02:00", 1),
        ("2024-10-01T00:00+02:00", 2),
    ]
    # Clocks went back that night: the two hours are two groups, and one day.
    assert counts("hour", tz=oslo)[2:] == [("2024-10-27T02:00+02:00", 1), ("2024-10-27T02:00+01:00", 1)]
    assert counts("day", tz=oslo)[2:] == [("2024-10-27T00:00+02:00", 2)]
    assert ids(Sale.find(func.date_trunc("month", Sale.at, oslo) == datetime(2024, 4, 1, tzinfo=oslo))) == [0]
    assert ids(Sale.find(func.date(Sale.at, tz=oslo) == None).sort_by("id")) == [4, 5]

    parts = ["year", "quarter", "month", "week", "day", "dow", "isodow", "doy", "hour", "minute"]
    first = Sale.find(Sale.id == 0)
    assert first.select(*(func.extract(part, Sale.at, oslo) for part in parts)).one() == (
        *(2024, 2, 4, 14, 1, 1, 1, 92, 0, 30),
    )
    assert first.select(
        func.date_trunc("week", Sale.day, tz="Asia/Tokyo"),
        func.extract("dow", Sale.day),
        func.extract("epoch", Sale.at),
        Sale.at - datetime(2024, 3, 31),
        func.coalesce(Sale.at, "2020-01-01T00:00"),
    ).one() == (date(2024, 5, 13), 0, 1711924200, timedelta(hours=22.5), datetime(2024, 3, 31, 22, 30, tzinfo=UTC))


def test_a_result_that_cannot_be_held_is_null(each_backend, sqlite):
    class Lease(each_backend.base()):
        id: int = Field(primary_key=True)
        ends: datetime
        day: date = date.min
        term: timedelta = timedelta(days=600_000_000)
        rate: float = 1.0

    Lease.add([Lease(id=1, ends=datetime(2030, 1, 1)), Lease(id=2, ends=datetime.max, rate=1e308)])
    later, nothing = Lease.ends + timedelta(1) - timedelta(hours=1), Lease.rate * 10 - Lease.rate * 10
    assert sqlite("datetime('9999-12-31', '+1 day')") is sqlite("1e308 * 10 - 1e308 * 10") is None
    assert Lease.find().sort_by(later).select(later, nothing).all() == [(None, None), (datetime(2030, 1, 1, 23), 0)]
    assert ids(Lease.find(later > datetime(2000, 1, 1))) == ids(Lease.find(nothing != 1)) == [1]
    others = Lease.day - timedelta(1), Lease.term + Lease.term, -Lease.term, Lease.rate / 10**400
    assert Lease.find().select(*others).first() == (None, None, timedelta(-600_000_000), 0)


def test_sums_and_means_beyond_a_floats_range(each_backend):
    class Star(each_backend.base()):
        id: int = Field(primary_key=True)
        atoms: int
        charge: float

    Star.add([Star(id=1, atoms=10**400, charge=1e308), Star(id=2, atoms=10**400, charge=-1e308)])
    means = func.avg(Star.atoms), func.avg(-Star.atoms), func.avg(Star.atoms * (3 - 2 * Star.id))
    assert Star.find().select(*means).one() == (float("inf"), float("-inf"), 0)
    infinite = Star.charge * 10
    with closing(sqlite3.connect(":memory:")) as oracle:
        expected = oracle.execute("select sum(column1 * 10), avg(column1 * 10) from (values (1e308), (-1e308))")
        assert Star.find().select(func.sum(infinite), func.avg(infinite)).one() == expected.fetchone() == (None, None)
    assert Star.find().select(func.cast(infinite, Decimal) * 0).all() == [(None,), (None,)]


def test_a_dicts_items_are_cast_as_json(each_backend):
    class Event(each_backend.base()):
        extra: dict[str, Any]

    Event(extra={"size": 2, "who": {"names": ["é", None]}}).save()
    with pytest.raises(QueryError, match=re.escape("func.cast()")):
        Event.extra["size"] + 1
    cast = func.cast(Event.extra["size"], int) + 1, func.cast(Event.extra["who"], str)
    assert Event.find().select(*cast).one() == (3, '{"names":["é",null]}')


def test_a_join_on_a_computed_key(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line

    def pairs(query):
        return ids(query.sort_by("id"))

    assert pairs(Client.find().left_join(Order, on=Order.id == Client.id + 11)) == [(1, 12), (2, 13), (3, None)]
    assert pairs(Client.find().join(Order, on=Order.id - 11 == Client.id)) == [(1, 12), (2, 13)]
    assert pairs(Client.find().join(Order, on=func.upper(Order.name) == func.upper(Client.name))) == [(2, 12)]
    assert pairs(Order.find().join(Client, on=Client.id == func.coalesce(Order.clientid, 3)))[-1] == (13, 3)
    assert pairs(Order.find().join(Line, on=Line.id == Order.total * 2)) == [(11, 100)]  # and 100.20 is no line's
    assert (
        "primary key"
        in Client.find(Client.id == 1).join(Order, on=Order.id == Client.id + 11).explain().split("Join")[1]
    )


def test_rows_have_names(shop):
    Client, Order = shop.Client, shop.Order
    paid = func.sum(Order.total).where(Order.rush == True).label("name")
    query = Client.find().join(Order).group_by(Client.id)
    row = query.select(Client, Client.name, Client.bill.city, paid, func.count(), Client.id + 1).sort_by("-name")[0]
    assert row._fields == ("client", "name_2", "bill__city", "name", "count", "column_6")
    assert (row.client.id, row.name_2, row.bill__city, row.name, row.count, row[5]) == (1, "Vasya", "Tver", 100, 1, 2)
    assert query.values("id", paid).sort_by("name").first() == {"id": 2, "name": None}
    row = Order.find(Order.id == 10).select("id", col(Order.name).label("what is it")).one()
    assert row._replace(id=5) == (5, "Car")
    copy = pickle.loads(pickle.dumps(row))
    assert (copy, copy.id, copy._asdict()) == ((10, "Car"), 10, {"id": 10, "what is it": "Car"})


def test_a_condition_is_also_a_value(shop):
    Order = shop.Order
    mashas = (Order.clientid == 2).label("mashas")
    groups = Order.find().group_by(mashas).sort_by(mashas.nulls_last())
    assert [row.mashas for row in groups] == [False, True, None]
    assert groups.select(func.sum(Order.total > 50)).all() == [(1,), (1,), (0,)]
    assert ids(Order.find(Order.clientid << [Order.id - 10, 1]).sort_by("id")) == [10, 12]


def test_a_lists_items_are_converted_one_by_one(each_backend):
    class Post(each_backend.base()):
        id: int = Field(primary_key=True)
        topic: str = Field(case_sensitive=False)
        tags: list[str]
        best: float = 0.1
        marks: list[Decimal] = [Decimal("0.1")]

    Post.add([Post(id=1, topic="GO", tags=["a", "Go"]), Post(id=2, topic="b", tags=["c"], marks=[])])
    for condition in (Post.topic == Post.tags, Post.tags << Post.find().select("topic"), Post.marks == Post.best):
        assert (ids(Post.find(condition)), ids(Post.find(~condition))) == ([1], [2])


def test_nulls_go_where_they_are_sent(shop):
    Order = shop.Order
    for key, expected in (
        (asc(Order.clientid).nulls_last(), [10, 11, 12, 13]),
        (asc(Order.clientid).nulls_first(), [13, 10, 11, 12]),
        (desc(Order.clientid).nulls_last(), [11, 12, 10, 13]),
        (desc(Order.clientid).nulls_first(), [13, 11, 12, 10]),
    ):
        rows = (query := Order.find().sort_by(key)).all()
        assert [ids(query.after(row).limit(9)) for row in (None, *rows)] == [expected[n:] for n in range(5)]


def test_keys_of_dicts(each_backend):
    class Item(each_backend.base()):
        id: int = Field(primary_key=True)
        names: dict[str, str] = {}
        prices: dict[int, dict[str, Decimal]] | None = None
        extra: dict[str, Any] = {}
        tags: list[str] = []

    Item.add(
        [
            Item(id=1, names={"en": "Red", "a.b'": "x"}, prices={2024: {"eur": "0.10"}}, extra={"n": 5, "l": [1, 2]}),
            Item(id=2, names={"en": "Blue"}, prices={2024: {"eur": "0.20"}}, extra={"n": "5", "l": "ab"}, tags=["t"]),
            Item(id=3, extra={"n": None, "l": {"deep": True}}),
        ]
    )
    for condition, expected in (
        (Item.names["en"] != "Red", [2]),
        (Item.names["en"] == None, [3]),
        (Item.names["a.b'"].startswith("x"), [1]),
        (Item.prices[2024]["eur"] > 0.1, [2]),
        (Item.extra["n"] == 5, [1]),
        (Item.extra["n"] << ["5", 6], [2]),
        (func.cast(Item.extra["n"], int) + 1 == 6, [1, 2]),
        (Item.extra["l"][-1] != None, [1]),
        (Item.extra["l"]["deep"] == True, [3]),
        (Item.tags[0] == "t", [2]),
    ):
        assert ids(Item.find(condition).sort_by("id")) == expected, condition
    assert Item.find().select(func.sum(Item.prices[2024]["eur"])).one() == (Decimal("0.30"),)
    assert ids(Item.find().sort_by(Item.names["en"])) == [3, 2, 1]
    for mistake in (lambda: Item.id["a"], lambda: Item.tags["a"], lambda: Item.names["en"] == 1):
        with pytest.raises(QueryError):
            mistake()


@pytest.mark.parametrize("each_backend", ["redis8"], indirect=True)  # it is all in the client
def test_long_chains_work_and_deep_trees_are_refused(shop):
    Order = shop.Order
    one, leftward, deep = Order.find(Order.id == 13), Order.id, Order.id
    for _ in range(1000):
        leftward, deep = Order.id + leftward, func.abs(deep)
    total = sum(Order.total * 2 for _ in range(1000)) - Order.id
    assert one.where(total > 0).select(total, leftward, total + Order.clientid).one() == (387, 13013, None)
    one.update(total=total)
    assert one.one().total == 387
    for run in (one.select(deep).all, lambda: one.update(total=deep)):
        with pytest.raises(QueryError, match="too deeply"):
            run()


def test_mistakes_name_their_fix(shop):
    Order = shop.Order
    for mistake, message in (
        (lambda: func.lower(Order.id), "is text, and Order.id is not"),
        (lambda: func.lower(shop.Client.tags), "is text, and Client.tags"),
        (lambda: func.substr(Order.name), "func.substr(text, start, count): missing"),
        (lambda: func.round(Order.total, "2"), "The digits of func.round() is int"),
        (lambda: func.extract("eon", date.min), "is one of year, month"),
        (lambda: func.date(date.min, tz="../Oslo"), "a time zone, such as"),
        (lambda: func.coalesce(Order.name, 0), "one type, not text and int"),
        (lambda: Order.total > Order.find().select(func.avg(Order.total)), "Add .scalar()"),
        (lambda: Order.find().select(Order.find().select(func.count())), "Add .scalar()"),
        (lambda: Order.name << shop.Client.find().select("tags"), "is a list, not one value"),
        (lambda: Order.find().select(shop.Line.find().select(func.max(Order.id)).scalar()).all(), "outer query"),
        (lambda: func.case(Order.id > 1, 0), "takes pairs"),
        (lambda: func.cast(Order.id, "int"), "int, float, Decimal or str"),
        (lambda: Order.total.where(Order.id > 1), "needs an aggregate"),
        (lambda: Order.find().select(Order.id, Order.name).scalar(), "selects one column"),
        (lambda: Order.id << Order.find().select(Order.name), "Compare fields of one type"),
        (lambda: Order.find(Order.id << Order.find().select(alias(Order).id)).all(), "is not in this query"),
    ):
        with pytest.raises(QueryError, match=re.escape(message)):
            mistake()
    with pytest.raises(AttributeError, match="Did you mean lower"):
        func.lowr(Order.name)
