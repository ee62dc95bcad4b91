"""Cached tables give SQLite's answers, and keep their promises beside a writer in another process."""

import multiprocessing
import time
from contextlib import closing
from random import Random

import pytest

import rlj_om
from rlj_om import Cache, func
from rlj_om.cache import mirror, snapshot
from tests.read import test_against_sqlite
from tests.support import drawn_statements
from tests.support.cached_shop import HOUR, cache_every_table, declare
from tests.support.drawn_transactions import interleaved, play, racing
from tests.support.statements import same_as_sqlite


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(snapshot, "PAGE", 3)
    monkeypatch.setattr(snapshot, "_FEW_ROWS", 1)
    monkeypatch.setattr(mirror, "LOAD_PAGE", 7)


def test_drawn_queries(any_db, tiny_pages, monkeypatch, request):
    cache_every_table(any_db, monkeypatch, HOUR if any_db.backend == "search" else 0)
    monkeypatch.setattr(test_against_sqlite, "CASES", test_against_sqlite.CASES // 3)
    test_against_sqlite.check_drawn(any_db, request)


def test_drawn_statements(each_backend, monkeypatch):
    cache_every_table(each_backend, monkeypatch, HOUR)
    random = Random(each_backend.backend)
    models, sqlite = drawn_statements.tables(each_backend, random)
    with closing(sqlite):
        statements = [drawn_statements.Drawer(random).statement() for _ in range(50)]
        with_rows = [same_as_sqlite(text, models, sqlite) for text in statements if "having" not in text.lower()]
    assert sum(map(bool, with_rows)) > 10


@pytest.mark.parametrize("run", [interleaved, racing])
def test_drawn_transactions(each_backend, run, monkeypatch):
    cache_every_table(each_backend, monkeypatch, HOUR)
    assert play(each_backend, run, rounds=6) >= 6  # each round commits at least one, in whatever order


def _transfer_until_stopped(plain, committed, stop):
    """Each commit takes 1 from a client and adds it to an order, so the orders' sum is the number of commits."""
    random = Random(1)
    while not stop.is_set():
        with rlj_om.transaction():
            client, order = plain.Client.get(random.randrange(5)), plain.Order.get(random.randrange(20))
            client.update(credit=client.credit - 1)
            order.update(total=order.total + 1, clientid=random.randrange(5))
        committed.value += 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("lag", "caches_orders"), [(0, True), (0, False), (0.03, True), (0.03, False)])
def test_each_promise_beside_another_process(each_backend, tiny_pages, lag, caches_orders):
    shop, plain = declare(each_backend, Cache(max_lag=lag), Cache(max_lag=lag) if caches_orders else None)
    Client, Order = shop.Client, shop.Order
    Client.add([Client(id=n) for n in range(5)])
    Order.add([Order(id=n) for n in range(20)])
    context = multiprocessing.get_context("fork")
    committed, stop = context.Value("i", 0), context.Event()
    writer = context.Process(target=_transfer_until_stopped, args=(plain, committed, stop))

    def joined():
        rows = Client.find().left_join(Order, on=Order.clientid == Client.id).all()
        commits = sum(order.total for _, order in rows if order)
        assert sum({client.id: client.credit for client, _ in rows}.values()) == -commits
        assert sorted(order.id for _, order in rows if order) == list(range(20))
        return commits

    def in_a_transaction():
        return rlj_om.atomic(joined)()

    reads = [
        joined,
        joined,
        lambda: -Client.find().select(func.sum(Client.credit)).all()[0][0],
        lambda: -sum(client.credit for client in Client.find().stream()),
        lambda: -sum(client.credit for client in Client.get_many(range(5))),
    ]
    random, history, latest = Random(2), [], 0
    writer.start()
    try:
        while len(history) < 60 or latest < 40:
            assert writer.is_alive()
            history.append((committed.value, time.monotonic()))
            due = max((count for count, at in history if at <= history[-1][1] - lag), default=0)
            seen = random.choice(reads)()
            assert seen >= max(due, latest)
            latest = seen
    finally:
        stop.set()
        writer.join()
    assert in_a_transaction() == joined() == committed.value
