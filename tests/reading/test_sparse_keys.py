"""RediSearch is slow at many separate numbers, so joins on them take other ways, with the same answer."""

import random

import pytest

from rlj_om import Field, exists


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
