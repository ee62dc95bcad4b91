"""Cached tables give SQLite's answers, and keep their promises beside a writer in another process."""

import multiprocessing
import time
from collections import Counter
from contextlib import closing, contextmanager
from random import Random

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import rlj_om
from rlj_om import Cache, func
from rlj_om.cache import groups, mirror, snapshot
from rlj_om.wire import horizon
from tests.read import test_against_sqlite
from tests.support import drawn_statements, drawn_tables
from tests.support.cached_shop import HOUR, cache_every_table, declare
from tests.support.drawn_transactions import interleaved, play, racing
from tests.support.statements import same_as_sqlite


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(snapshot, "PAGE", 3)
    monkeypatch.setattr(snapshot, "_FEW_ROWS", 1)
    monkeypatch.setattr(mirror, "LOAD_PAGE", 7)
    monkeypatch.setattr(mirror, "CHANGE_STEP", 2)
    monkeypatch.setattr(groups, "PAGE", 3)


def test_drawn_queries(any_db, tiny_pages, monkeypatch, request):
    cache_every_table(any_db, monkeypatch, HOUR if any_db.backend == "search" else 0)
    monkeypatch.setattr(test_against_sqlite, "CASES", test_against_sqlite.CASES // 3)
    test_against_sqlite.check_drawn(any_db, request)


def _commit_what_is_sent(tables, pipe):
    while commits := pipe.recv():
        for commit in commits:
            with rlj_om.transaction():
                for table, key, name, value in commit:
                    model = tables[table].model
                    model.find(model.id == key).update(**{name: value})
        pipe.send("done")


@contextmanager
def writer_process(tables):
    """Gives a pipe to another process, which makes each list of commits that it is sent, and then answers."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    writer = context.Process(target=_commit_what_is_sent, args=(tables, theirs))
    writer.start()
    theirs.close()
    try:
        yield ours
    finally:
        writer.kill()
        writer.join()


def draw_commit(tables, keys, oracle, random):
    """Makes a few changes in SQLite, and returns them as the writer takes them."""
    changes = []
    for number in random.choices([number for number in keys if keys[number]], k=3):
        table, key = tables[number], random.choice(keys[number])
        column = random.choice([column for column in table.columns if column.name in "xyz"])
        value = random.choice(column.type.values)
        statement = f"update {table.name} set {column.name} = ? where id = ?"
        oracle.execute(statement, (column.type.sql(value), table.key.type.sql(key)))
        changes.append((number, key, column.name, value))
    return changes


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("lag", [0, HOUR])
def test_drawn_queries_beside_another_process(each_backend, tiny_pages, monkeypatch, request, lag):
    """While commits are being made, an answer is SQLite's after some number of them. Afterwards it is the last."""
    cache_every_table(each_backend, monkeypatch, lag)

    def check_one_query(tables, keys, oracle, pipe, random):
        drawer, case, first = test_against_sqlite.telling_case(tables, oracle, random)
        arrange = list if case.ordered else Counter

        def answer():
            return arrange([test_against_sqlite.as_in_sqlite(case, row) for row in case.query.all()])

        commits, expected = [], [arrange(first)]
        for _ in range(3):
            commits.append(draw_commit(tables, keys, oracle, random))
            expected.append(arrange(oracle.execute(case.sql, drawer.params).fetchall()))
        assert answer() == expected[0], case.sql
        pipe.send(commits)
        for _ in range(20):
            seen = answer()
            assert seen in expected, case.sql
            del expected[: expected.index(seen)]  # it never goes back
            if pipe.poll():
                break
        assert pipe.recv() == "done"
        if lag:
            horizon.advance()
        assert answer() == expected[-1], case.sql

    @seed(request.node.name)
    @settings(max_examples=3, phases=[Phase.generate], report_multiple_bugs=False)
    @given(st.integers(0, 2**32).map(Random), drawn_tables.schemas(False))
    def compare(random, tables):
        with closing(drawn_tables.load(tables, each_backend, random)) as oracle, writer_process(tables) as pipe:
            keys = {number: sorted(row.id for row in table.model.find()) for number, table in enumerate(tables)}
            for _ in range(test_against_sqlite.CASES // 6):
                check_one_query(tables, keys, oracle, pipe, random)

    compare()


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
