"""Slots that move and primaries that die, under writers and joins."""

import itertools
import time

import pytest

import rlj_om
from rlj_om import ServerError, transaction
from rlj_om.wire.server import slot_of
from tests.support import servers
from tests.support.busy_shop import Shop, using, writers

pytestmark = pytest.mark.usefixtures("small_pages")


class Traffic:
    """Writes that keep each client's total as it is, and joins that check those totals."""

    def __init__(self, shop):
        self.shop = shop
        self.totals = self._totals()
        self.acknowledged = []
        self._ids = itertools.count(10_000)
        self._orders = shop.Order.find().all()

    def _totals(self):
        rows = self.shop.join().all()
        ids = [order.id for _, order in rows if order]
        assert len(set(ids)) == len(ids)
        totals = dict.fromkeys((client.id for client, _ in rows), 0)
        for client, order in rows:
            totals[client.id] += order.total if order else 0
        return totals

    def write(self, chance):
        Order, source, amount = self.shop.Order, chance.choice(self._orders), chance.randrange(1, 50)
        new = Order(id=next(self._ids), clientid=source.clientid, total=amount)
        with transaction() as tx:
            tx.update(source.model_copy(), total=Order.total - amount)
            tx.save(new)
        self.acknowledged.append(new.id)

    def join(self, _chance=None):
        assert self._totals() == self.totals

    def lost(self):
        return set(self.acknowledged) - {order.id for order in self.shop.Order.find().all()}


def progress(*lists):
    """Waits until each list has grown."""
    marks = [len(calls) + 2 for calls in lists]
    servers.wait_until(lambda: all(len(calls) > mark for calls, mark in zip(lists, marks, strict=True)), "traffic")


@pytest.mark.parametrize("partitions", [1, 3])
def test_moving_slots(partitions):
    with servers.start_cluster() as cluster, using(cluster, partitions) as db:
        shop = Shop(db, clients=15, orders=150)
        traffic, stream = Traffic(shop), shop.Order.find().stream()
        first = next(stream)
        with writers(traffic.write) as writes, writers(traffic.join, 1) as joins:
            for slot in sorted(set(map(slot_of, db.keys()))):
                progress(writes, joins)
                target = cluster.nodes[(cluster.nodes.index(cluster.node_for(slot)) + 1) % 3]
                cluster.move_slot(slot, target, after_key=lambda: time.sleep(0.002))
            progress(writes, joins)
        assert traffic.lost() == set()
        assert shop.Order.find().count() == shop.orders + len(traffic.acknowledged)
        assert sum(order.total for order in [first, *stream]) == shop.total
        traffic.join()
        assert rlj_om.check(shop.Client, shop.Order) == []


def test_a_move_that_never_ends_is_an_error_not_a_short_answer(monkeypatch):
    monkeypatch.setattr("rlj_om.wire.server.MAX_WAIT_SECONDS", 0.2)
    with servers.start_cluster() as cluster, using(cluster) as db:
        shop = Shop(db, clients=2, orders=10)
        slot, tries = slot_of(db.keys()[0]), []

        def try_to_use():
            if len(tries) < 2:
                for use in (shop.join().all, shop.Client(id=50, name="x").save):
                    with pytest.raises(ServerError, match="being moved") as caught:
                        use()
                tries.append(caught)

        target = next(node for node in cluster.nodes if node is not cluster.node_for(slot))
        cluster.move_slot(slot, target, after_key=try_to_use)
        assert len(tries) == 2
        assert (shop.Client.find().count(), shop.Order.find().count()) == (2, 10)


def test_killing_a_primary():
    with servers.start_cluster(1) as cluster, using(cluster, 3) as db:
        shop = Shop(db, clients=15, orders=150)
        traffic, doomed = Traffic(shop), cluster.nodes[0]  # the node whose URL was given
        with writers(traffic.write) as writes, writers(traffic.join, 1) as joins:
            progress(writes, joins)
            replicated = set(traffic.acknowledged)
            offset = doomed.call("ROLE")[1]
            servers.wait_until(lambda: cluster.nodes[3].call("ROLE")[4] >= offset, "the replica")
            doomed.kill()
            cluster.settle()
            progress(writes, joins)
        traffic.join()
        assert not traffic.lost() & replicated  # later writes may not have reached the replica
        assert rlj_om.check(shop.Client, shop.Order) == []
