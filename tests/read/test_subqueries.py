"""Subqueries spelt out, and what they cost. The drawn queries cover how they mix with the rest."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlj_om import Field, QueryError, alias, col, exists, func, trace, transaction
from rlj_om.read.snapshot import Snapshot
from tests.support.skewed_forum import Forum
from tests.support.small_shop import ids, stocked


@pytest.fixture
def shop(each_backend):
    return stocked(each_backend)


def test_a_subquery_on_the_same_table(shop):
    Order, other = shop.Order, alias(shop.Order)
    assert ids(Order.find(Order.total > Order.find().select(func.avg(Order.total)).scalar()).sort_by("id")) == [10, 12]
    dearest = other.find(other.clientid == Order.clientid).select(func.max(other.total)).scalar()
    assert ids(Order.find(Order.total == dearest).sort_by("id")) == [10, 12]
    with pytest.raises(QueryError, match=re.escape("other = alias(Order)")):
        Order.find(Order.id << Order.find(Order.clientid == Order.clientid).select(func.max(Order.id))).all()
    assert other.find(other.id == 13).update(name=Order.name + "s") == Order.find(Order.name == "Gifts").count() == 1


def test_not_in_allows_for_nulls(shop):
    Client, Order = shop.Client, shop.Order
    buyers = Order.find().select(Order.clientid)
    assert ids(Client.find(Client.id >> buyers)) == []
    assert ids(Client.find(Client.id >> buyers.where(Order.clientid != None))) == [3]
    assert Order.find(Order.clientid >> buyers.limit(0)).count() == 4


def test_a_few_rows_are_looked_up_in_place_of_a_long_list(each_backend):
    forum = Forum(each_backend, 600, boards=12)
    Board, Topic, Label = forum.models
    boards = Board.find().left_join(Label, on=Label.id == Board.id * 40).select(Board.id, Label.id)
    rows = "select board.id, label.id from board left join label on label.id = board.id * 40"
    for subject, name in ((Board.id, "board.id"), (Board.seen, "seen"), (Label.topic, "topic")):
        for listed in ("board", "score", "id"):
            values = Topic.find().select(getattr(Topic, listed))
            for test, keyword in ((col(subject).in_(values), "in"), (col(subject).not_in(values), "not in")):
                sql = f"{rows} where {name} {keyword} (select {listed} from topic) or kind = 3"
                assert set(boards.where(test | (Board.kind == 3)).all()) == set(forum.oracle.execute(sql)), sql
    with trace() as calls:
        assert ids(Board.find(Board.id >> Topic.find().select(Topic.board)).sort_by("id")) == [9, 10, 11]
    assert sum(call.rows_read for call in calls) <= 2 * 12


def test_subqueries_beside_groups(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    name = Client.find(Client.id == Order.clientid).select(Client.name).scalar()
    grouped = Order.find().group_by(Order.clientid)
    assert grouped.select(name, func.count()).sort_by(name).all() == [(None, 1), ("Vasya", 1), ("Маша", 2)]
    assert grouped.having(func.count() > Line.find(Line.quantity > 1).select(func.count()).scalar()).all() == [(2,)]
    assert grouped.having(exists(Client, Client.tags == "a")).all() == [(1,)]
    with pytest.raises(QueryError, match=re.escape("Order.clientid has many values in a group")):
        Order.find().group_by(Order.status).select(name).all()


def test_one_subquerys_result_leaves_another_uncorrelated(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    most = Line.find(Line.id < 0).select(func.max(Line.quantity)).scalar()  # NULL, so no row's id is compared with it
    cheap = Order.find((Client.id < most) | (Order.total < 1)).select(func.count()).scalar()
    query = Client.find(Client.id > cheap).sort_by("id")
    assert ids(query) == [2, 3]
    assert [line.startswith("First work out") for line in query.explain().splitlines()].count(True) == 2


def test_a_count_leaves_out_the_tables_of_a_selected_subquery(shop):
    assert shop.Client.find().select(shop.Order.find().select(func.count()).scalar()).count() == 3


def test_an_include_with_a_subquery(shop):
    Client, Order, Line = shop.Client, shop.Order, shop.Line
    lines = Line.find(Line.orderid == Order.id).select(func.count()).scalar()
    orders = Client.orders.where(Order.id << Line.find().select(Line.orderid)).sort_by(lines)
    assert [ids(client.orders) for client in Client.find().include(orders).sort_by("id")] == [[], [12, 11], []]


def test_a_query_and_its_subqueries_see_one_instant(shop, monkeypatch):
    Order, receive = shop.Order, Snapshot.receive

    def receive_then_write(self, request):
        reply = yield from receive(self, request)
        monkeypatch.setattr(Snapshot, "receive", receive)
        changes.append(pool.submit(lambda: Order.get(10).update(total=1)).result())
        return reply

    dearest, changes = Order.find(Order.total == Order.find().select(func.max(Order.total)).scalar()), []
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(Snapshot, "receive", receive_then_write)
        assert [(order.id, order.total) for order in dearest] == [(10, 100)]
    assert changes and ids(dearest) == [12]


@pytest.mark.parametrize("each_backend", ["redis8"], indirect=True)  # it is all in the client
def test_pairs_are_made_in_bounded_batches(each_backend):
    class Score(each_backend.base()):
        id: int = Field(primary_key=True)

    Score.add([Score(id=n) for n in range(600)])
    other = alias(Score)
    ranks = Score.find().select("id", other.find(other.id != Score.id).select(func.max(other.id)).scalar())
    tracemalloc.start()
    try:
        assert dict(ranks.all()) == {n: 599 - (n == 599) for n in range(600)}
        assert tracemalloc.get_traced_memory()[1] < 10_000_000  # all the pairs take three times that
    finally:
        tracemalloc.stop()


def test_explain_can_run_the_query(shop):
    Client, Order = shop.Client, shop.Order
    others = ~Client.name.endswith("Vasya")  # which no index serves, so that there is one plan
    query = Client.find().left_join(Order).where(others).group_by(Client.id).sort_by("-id").limit(1)
    query = query.select(func.max(Order.name))
    planned, analyzed = query.explain().splitlines(), query.explain(analyze=True).splitlines()
    notes = [re.fullmatch(r"(.*) \[(\d+) rows?, ([\d.]+) ms\]", line).groups() for line in analyzed]
    assert [words for words, _, _ in notes] == [*(line.split(" [")[0] for line in planned), "In all"]
    assert [int(rows) for _, rows, _ in notes] == [2, 1, 1, 1, 1, 1]
    assert 0 < sum(float(ms) for _, _, ms in notes[:-1]) <= float(notes[-1][2]) + 0.05
    assert "Vasya" not in "".join(analyzed)


def test_explain_sees_a_transactions_writes_and_causes_no_conflict(shop):
    Order = shop.Order
    query = Order.find(Order.total > Order.find(Order.id == 11).select(Order.total).scalar())
    with ThreadPoolExecutor(1) as pool, transaction():
        Order(id=14, total=70).save()
        assert "In all [3 rows" in query.explain(analyze=True)
        pool.submit(Order(id=15, total=80).save).result()
    assert "In all [4 rows" in query.explain(analyze=True)
