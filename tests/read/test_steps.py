"""Each script does a bounded amount of work, and a small query needs only one."""

import pytest

import rlj_om
from rlj_om import SchemaError, exists
from rlj_om.read.snapshot import Snapshot
from rlj_om.scripts.read_protocol import FoundRows
from tests.support.busy_shop import Shop, open_cursors
from tests.support.proxy import proxy


def test_no_script_reads_much_more_than_its_budget(each_backend, small_pages, monkeypatch):
    shop, receive, sizes = Shop(each_backend, clients=200, orders=2400), Snapshot.receive, []
    Client, Order = shop.Client, shop.Order

    def receive_and_measure(self, request):
        reply = yield from receive(self, request)
        sizes.append(sum(len(page.docs) for page in map(FoundRows._make, reply.pages)))
        return reply

    monkeypatch.setattr(Snapshot, "receive", receive_and_measure)
    for query, rows in [
        (Client.find().join(Order), 2400),
        (Client.find(Client.id == 0).join(Order), 1208),
        (Order.find(Order.payer < 0), 0),
        (Client.find(exists(Order, Order.payer < 0)), 0),
    ]:
        sizes.clear()
        assert len(query.all()) == rows
        assert sum(sizes) > 1200
        assert max(sizes) <= 150


def test_a_small_join_is_one_round_trip(each_backend):
    shop = Shop(each_backend)
    query = shop.join().where(shop.Client.id == 7)
    with proxy(each_backend.server) as between, rlj_om.connected(between.url):
        expected = query.all()
        between.round_trips = 0
        assert query.all() == expected
        assert between.round_trips == 1


def test_a_script_that_fails_in_a_hop_names_the_cause(search_db, small_pages):
    shop = Shop(search_db)
    search_db.server.call("SET", shop.Client.make_primary_key(0), "not JSON")
    with pytest.raises(SchemaError, match="wrong type"):
        shop.Order.find().left_join(shop.Client).all()
    assert open_cursors(search_db) == 0
