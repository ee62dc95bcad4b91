"""What queries cost: round trips, the rows that are fetched, and `explain()`."""

from collections import Counter

import pytest

import rlj_om
from rlj_om import Field, alias, asc, desc, exists, func
from rlj_om.backends.pages import parse_page
from rlj_om.read import one_trip
from rlj_om.read.snapshot import Snapshot
from tests.support.proxy import proxy
from tests.support.small_shop import declare, ids, stocked


def filled(db, clients):
    shop = declare(db)
    shop.Client.add([shop.Client(id=n, name=f"c{n}") for n in range(clients)])
    shop.Order.add([shop.Order(id=n, clientid=n // 3, name=f"c{n}", total=n) for n in range(3 * clients)])
    shop.Line.add([shop.Line(id=n, orderid=n) for n in range(clients)])
    return shop


@pytest.fixture
def trips(each_backend):
    """Counts the round trips of a call's second run: the first may connect, and look the tables up."""

    def count(call, delay=0.002):
        with proxy(each_backend.server, delay) as wire, rlj_om.connected(wire.url):
            call()
            wire.round_trips = 0
            call()
            return wire.round_trips

    return count


@pytest.fixture
def fetched(monkeypatch):
    """Counts, by table, the rows that a call gets from the server."""
    rows, original = Counter(), Snapshot.rows

    def counted(self, shard, *others):
        page = original(self, shard, *others)
        rows[shard.store.name] += len(page)
        return page

    def counted_in_one_trip(store, *others):
        page = parse_page(store, *others)
        rows[store.name] += len(page)
        return page

    def count(call):
        rows.clear()
        call()
        return dict(+rows)

    monkeypatch.setattr(Snapshot, "rows", counted)
    monkeypatch.setattr(one_trip, "parse_page", counted_in_one_trip)
    return count


def test_small_questions_take_one_round_trip(each_backend, trips):
    shop = filled(each_backend, 400)
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    one = Client.find(Client.id == 7)
    calls = {
        "get": lambda: Client.get(7),
        "get_many": lambda: Client.get_many(range(100)),
        "include": one.include(Client.orders).first,
        "nested": one.include(Client.orders.sort_by("-total").limit(2).include(Order.lines)).all,
        "by name": Client.find(Client.name == "c7").include(Client.orders).all,
        "chain": one.left_join(Order).left_join(Line).all,
        "to one": Order.find(Order.total == 7).include(Order.client).all,
        "from the far side": Client.find().join(Order).where(Order.total == 7).all,
        "exists": Client.find(exists(Order, Order.total == 7)).all,
        "top": Order.find().sort_by("-total").limit(10).include(Order.client).all,
        "sum": one.join(Order).select(func.sum(Order.total)).all,
        "count": Order.find().count,
    }
    assert {name: trips(call) for name, call in calls.items()} == dict.fromkeys(calls, 1)


def test_round_trips_do_not_grow_row_by_row(each_backend, trips):
    shop = filled(each_backend, 1500)
    Client, Order = shop.Client, shop.Order
    queries = {
        "join": Client.find().left_join(Order),
        "unindexed key": Client.find().left_join(Order, on=Client.name == Order.name),
        "anti": Client.find(~exists(Order, Order.name == "x")),
        "top of each": Client.find().include(Client.orders.sort_by("-total").limit(2).include(Order.lines)),
    }
    # Requests that are sent ahead share a trip only if the client is not held up between them.
    for name, query in queries.items():
        assert any(trips(query.all, delay) <= 12 for delay in (0.002, 0.01, 0.05)), name


def test_no_more_is_fetched_than_a_query_needs(each_backend, fetched):
    shop = filled(each_backend, 1000)
    Client, Order = shop.Client, shop.Order
    joined = Client.find().left_join(Order)
    assert fetched(joined.where(Client.id == 7).all) == {"Client": 1, "Order": 3}
    assert fetched(joined.where(Order.total >= 2997).all) == {"Client": 1, "Order": 3}
    assert fetched(joined.where(Order.total >= 2997, Client.name > "c").all) == {"Client": 1, "Order": 3}
    assert fetched(joined.where(Order.total >= 0, Client.name == "c7").all) == {"Client": 1, "Order": 3}
    assert fetched(Client.find(exists(Order, Order.total == 5)).all) == {"Client": 1, "Order": 1}
    last = Order.find(Order.id == 1500).first()
    for page in (Order.find(), Order.find().sort_by("-total").after(last), joined.sort_by(Client.name)):
        assert sum(fetched(page.limit(5).all).values()) < 60


def test_subqueries_and_moved_nulls_fetch_what_they_need(each_backend, fetched):
    class Run(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        job: int
        took: int | None = Field(index=True)
        note: str = ""

        class Meta:
            indexes = [("job", "id")]

    Run.add([Run(id=n, job=n % 10, took=None if n in (5, 6) else n) for n in range(600)])
    other = alias(Run)
    latest = other.find(other.job == Run.job).sort_by("-id").select(other.took).scalar()
    for query, expected in (
        (Run.find().sort_by(asc(Run.took).nulls_last()).limit(3).select("id"), [0, 1, 2]),
        (Run.find().sort_by(desc(Run.took).nulls_first()).limit(3).select("id"), [5, 6, 599]),
        (Run.find(Run.id < 3).sort_by("id").select(latest), [590, 591, 592]),
        (Run.find(Run.took == Run.find().select(func.max(Run.took)).scalar()).select("id"), [599]),
        (Run.find(Run.took << Run.find(Run.id == 17).select(Run.job)).select("id"), [7]),
    ):
        assert [value for (value,) in query] == expected
        assert fetched(query.all)["Run"] < 15
    assert fetched(Run.find(Run.note == "").exists)["Run"] <= 100


def expectation(rows):
    return f" [expects to bring about {rows} rows to Python]"


def test_explain_names_each_index_and_scan(each_backend):
    shop = stocked(each_backend)
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    index = {"search": "RediSearch index", "buckets": "buckets"}[each_backend.backend]
    read, join, group = (
        Client.find().left_join(Order).group_by(Client.id).select(func.max(Order.id)).explain().splitlines()
    )
    assert read == f"Read Client ({each_backend.backend}) through a scan of every row{expectation(3)}"
    heading = "Left join Order on Order.clientid == Client.id"
    assert join == f"{heading}, through the {index} on clientid, inside Redis{expectation(4)}"
    assert group == "Group by Client.id"

    query = Client.find().left_join(Order).where(Order.total > 60).left_join(Line, on=Line.quantity == Client.id)
    read, join, scan = query.explain().splitlines()
    assert read.startswith("Read Order") and "index on total" in read
    assert join.startswith("Join Client") and "the primary key" in join
    assert scan.startswith("Left join Line") and "a scan of every row" in scan
    assert sorted(ids(query)) == [(1, 10, 100), (1, 10, 102)]

    words = Client.find().include(Client.orders.sort_by("-total").limit(3)).explain()
    assert "Include Client.orders, sorted by Order.total descending, Order.id, at most 3 for each" in words
