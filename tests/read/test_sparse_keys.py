"""RediSearch is slow at many separate numbers, so joins on them take other ways, with the same answer."""

import itertools
import random
import threading
from collections import Counter

import pytest

from rlj_om import Field, exists
from rlj_om.read import answers
from rlj_om.read.local_index import LocalIndex


def shop(db, ids, orders):
    base = db.base()

    class Client(base, index=True):
        id: int = Field(primary_key=True)

    class Order(base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key="Client.id")

    owners = random.Random(1).choices(ids, k=orders)
    Client.add([Client(id=key) for key in ids])
    Order.add([Order(id=n, clientid=key) for n, key in enumerate(owners)])
    pairs = {(key, n) for n, key in enumerate(owners)} | {(key, None) for key in set(ids) - set(owners)}
    return Client, Order, pairs


def searches(db):
    with db.client() as client:
        return sum(stats["calls"] for name, stats in client.info("commandstats").items() if "FT.AGGREGATE" in name)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_join_on_keys_with_gaps(each_backend, shuffled):
    ids = list(range(7, 3_000_000, 1000))
    if shuffled:
        random.Random(2).shuffle(ids)
    Client, Order, pairs = shop(each_backend, ids, orders=2500)
    before = searches(each_backend)
    rows = Client.find().left_join(Order).all()
    assert searches(each_backend) - before < 40  # a query for every 40 keys would be 75
    assert len(rows) == len(pairs)
    assert {(client.id, order and order.id) for client, order in rows} == pairs

    late = {key for key, n in pairs if n is not None and n % 2}
    assert {client.id for client in Client.find(exists(Order, Order.id / 2 * 2 != Order.id))} == late


def test_a_stream_indexes_a_table_that_it_cannot_hold(search_db, monkeypatch):
    Client, Order, pairs = shop(search_db, list(range(7, 3_000_000, 1000)), orders=600)
    # These lie between the clients that are wanted, so no one range of keys will do.
    Client.add([Client(id=8), Client(id=2_000_008)])
    Order.add([Order(id=-n, clientid=8 + n % 2 * 2_000_000) for n in range(1, 4200)])
    monkeypatch.setattr(answers, "_KEYS_IN_MEMORY_WHEN_STREAMING", 900)
    finish = LocalIndex.finish

    def finish_then_write(index):
        finish(index)
        (thread := threading.Thread(target=Order.find(Order.id << range(50)).update, kwargs={"clientid": 7})).start()
        thread.join()

    monkeypatch.setattr(LocalIndex, "finish", finish_then_write)
    rows = list(Client.find(Client.id / 1000 * 1000 + 7 == Client.id).left_join(Order).stream())
    assert Order.find(Order.clientid == 7).count() >= 50
    assert len(rows) == len(pairs)
    assert {(client.id, order and order.id) for client, order in rows} == pairs


def test_children_are_found_by_the_start_of_their_key(each_backend):
    class Page(each_backend.base(), index=True):
        book: str = Field(index=True)
        number: int

        class Meta:
            composite_key = ("book", "number")

    books = ["a", "ab", "a\1", "a\1\3", "", "b\0", "b"]
    Page.add([Page(book=book, number=number) for book in books for number in range(-1, 40)])
    for wanted in itertools.combinations(books, 2):
        assert Counter(page.book for page in Page.find(Page.book << wanted)) == dict.fromkeys(wanted, 41)
