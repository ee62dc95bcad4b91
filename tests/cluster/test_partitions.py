"""Where partitioned rows live, and what queries and writes do there."""

import multiprocessing
import time
from collections import Counter

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, NotFoundError, PartitionError, UniqueError, func, transaction
from rlj_om.backends.keys import partition_of, partition_tags
from rlj_om.wire.server import SLOTS, slot_of
from tests.support.busy_shop import Shop


def nodes_used(cluster, action):
    def scripts():
        counts = []
        for node in cluster.server.nodes:
            with node.client() as client:
                counts.append(sum(v["calls"] for k, v in client.info("commandstats").items() if "eval" in k))
        return counts

    action()  # the first call also loads the tables' records
    before = scripts()
    action()
    return sum(a != b for a, b in zip(before, scripts(), strict=True))


def test_a_row_goes_by_the_crc32_of_its_key(cluster):
    class Document(cluster.base(), index=True):
        name: str = Field(primary_key=True)

        class Meta:
            partitions = 6

    Document(name="my-cool-document").save()
    assert partition_of("my-cool-document", 6) == 5
    keys = cluster.keys()
    assert [key for key in keys if key.endswith("rlj:rows")] == [Document.make_key(f"{partition_tags(6)[5]}rlj:rows")]


@pytest.mark.parametrize("count", [2, 3, 6, 16, 100, 256])
def test_tags_spread_evenly_over_any_number_of_nodes(count):
    slots = [slot_of(tag) for tag in partition_tags(count)]
    assert len(set(slots)) == count
    for nodes in (2, 3, 4, 5, 8):
        shares = Counter(slot * nodes // SLOTS for slot in slots)
        assert all(abs(shares[node] - count / nodes) < 1.25 for node in range(nodes))


def test_slots_are_the_servers(cluster):
    for key in ("plain", "a{b}c", "{}x{y}", "a{b", "a}b{c}", "{{a}}", "é{ü}"):
        assert slot_of(key) == cluster.server.nodes[0].call("CLUSTER", "KEYSLOT", key)


def test_unpartitioned_tables_share_a_slot(cluster):
    cluster.partitions = 1
    Shop(cluster, orders=50)
    assert len(set(map(slot_of, cluster.keys()))) == 1


def test_work_for_one_client_touches_one_node(cluster):
    shop = Shop(cluster)
    Client, Order = shop.Client, shop.Order
    assert nodes_used(cluster, shop.join().all) == 3
    for action in (
        shop.join().where(Client.id == 7).all,
        Client.find(Client.id == 7).include(Client.orders).all,
        Order.find(Order.clientid == 7).join(Client).all,
        Order.find(Order.clientid == 7).count,
        lambda: Client.get(7).update(name="x"),
        lambda: Order.find(Order.clientid == 7).update(total=1),
    ):
        assert nodes_used(cluster, action) == 1


def test_partitions_merge_to_the_answers_of_one_table(cluster, small_pages):
    def answers(shop):
        Client, Order = shop.Client, shop.Order
        queries = [
            shop.join().select(Client.id, Order.id).sort_by(Client.id, Order.id),
            Client.find().left_join(Order, on=Order.payer == Client.id).select(Client.id, Order.id).limit(1000),
            Order.find().join(Client, on=Order.payer == Client.id).select(Order.id, Client.name).limit(1000),
            Order.find().sort_by("-total").select(Order.id).offset(30).limit(40),
            Order.find(Order.total > 90, Order.state.startswith("o")).select(Order.id).sort_by("id"),
            Order.find().select(func.avg(Order.total), func.count_distinct(Order.total), func.max(Order.id)),
            Order.find().group_by(Order.total).select(Order.total, func.count(Order.id)).sort_by(Order.total),
        ]
        return [query.all() for query in queries] + [Order.find().count(), sorted(Order.all_pks())]

    spread = answers(Shop(cluster))
    cluster.partitions = 1
    assert spread == answers(Shop(cluster))


def test_joins_between_tables_that_do_not_live_together(cluster, small_pages):
    shop, base = Shop(cluster), cluster.base()
    Order = shop.Order

    class Note(base, index=True):
        id: int = Field(primary_key=True)
        orderid: int = Field(index=True)

        class Meta:
            partitions = 4

    class Label(base, index=True):
        id: int = Field(primary_key=True)

    Note.add([Note(id=n, orderid=n * 3) for n in range(200)])
    Label.add([Label(id=n) for n in range(10)])
    pairs = [(n, n * 3) for n in range(134)]
    on = Note.orderid == Order.id
    assert sorted(Note.find().join(Order, on).select(Note.id, Order.id).all()) == pairs
    assert sorted(Order.find().join(Note, on).select(Note.id, Order.id).all()) == pairs
    assert Note.find().left_join(Order, on).where(Order.id == None).count() == 66
    assert Label.find().join(Order, Order.clientid == Label.id).count() == Order.find(Order.clientid < 10).count()
    assert Order.find().join(Label, Order.total == Label.id).count() == Order.find(Order.total < 10).count()


def test_a_row_is_found_by_its_key_alone(cluster):
    Order = Shop(cluster, orders=40).Order
    assert [Order.get(n).id for n in range(40)] == list(range(40))
    assert [order and order.id for order in Order.get_many([3, 99, 5])] == [3, None, 5]
    assert (Order.delete(3), Order.delete(3)) == (1, 0)
    with pytest.raises(NotFoundError):
        Order.get(3)


def test_foreign_keys_cascades_and_transactions_within_a_partition(cluster):
    shop = Shop(cluster, orders=40)
    Client, Order = shop.Client, shop.Order
    with pytest.raises(ForeignKeyError, match="Client 500"):
        Order(id=100, clientid=500, total=1).save()
    with transaction() as tx:
        tx.save(Order(id=100, clientid=500, total=1))
        tx.save(Client(id=500, name="new"))
    neighbour = next(n for n in range(501, 600) if partition_of(str(n), 6) == partition_of("500", 6))
    with pytest.raises(ForeignKeyError), transaction() as tx:
        tx.update(Client.get(500), name="changed")
        tx.save(Order(id=101, clientid=neighbour, total=1))
    assert Client.get(500).name == "new"
    others = Order.find(Order.clientid != 0).count()
    assert Client.delete(0) == 1
    assert Order.find().count() == others == 20
    assert rlj_om.check(Client, Order) == []


def test_unique_together_with_the_partition_key(cluster):
    class Seat(cluster.base(), index=True):
        hall: int
        number: int

        class Meta:
            partitions = 6
            partition_by = "hall"
            unique_together = [("hall", "number")]

    Seat.add([Seat(hall=hall, number=1) for hall in range(10)])
    with pytest.raises(UniqueError):
        Seat(hall=3, number=1).save()


def test_a_key_stays_unique_under_racing_processes(cluster):
    shop, context = Shop(cluster, orders=0), multiprocessing.get_context("fork")
    Order, keys = shop.Order, range(40)
    clients = list({partition_of(str(n), 6): n for n in range(40)}.values())[:3]
    Order(id=-1, clientid=0, total=0).save()
    barrier, won = context.Barrier(len(clients), timeout=60), context.SimpleQueue()

    def race(client):
        saved = []
        for key in keys:
            barrier.wait()
            try:
                if Order(id=key, clientid=client, total=0).save(nx=key % 2 == 0):
                    saved.append((key, client))
            except PartitionError:  # replacing the winner's row would move it
                continue
        won.put(saved)

    processes = [context.Process(target=race, args=[client]) for client in clients]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(clients)
    winners = sorted(pair for _ in processes for pair in won.get())
    assert [key for key, _ in winners] == list(keys)
    assert sorted(Order.find(Order.id >= 0).select(Order.id, Order.clientid).all()) == winners
    assert Order.find().count() == len(keys) + 1


def test_migrate_and_check(cluster):
    base = cluster.base()

    def declare(indexed):
        class Item(base, index=True):
            id: int = Field(primary_key=True)
            size: int = Field(index=indexed)

            class Meta:
                partitions = 6

        return Item

    Item = declare(False)
    Item.add([Item(id=n, size=n % 10) for n in range(200)])
    Item = declare(True)
    assert rlj_om.migrate(Item)
    assert rlj_om.check(Item) == []
    keys = cluster.keys()
    indexes = [key for key in keys if "rlj:index:" in key and "size" in key]
    assert len(indexes) == 6
    with cluster.client() as client:
        client.delete(indexes[2])
    assert rlj_om.check(Item, repair=True)
    assert rlj_om.check(Item) == []
    assert Item.find(Item.size == 3).count() == 20


@pytest.mark.parametrize("way", ["create", "save", "upsert", "transaction"])
def test_an_expired_rows_key_is_free_in_another_partition(cluster, way):
    class Hold(cluster.base(), index=True):
        id: int = Field(primary_key=True)
        depot: int = Field(index=True)

        class Meta:
            partitions, partition_by = 6, "depot"

    elsewhere = next(depot for depot in range(2, 99) if partition_of(str(depot), 6) != partition_of("1", 6))
    Hold.create(id=1, depot=1, ttl=0.05)
    time.sleep(0.1)
    writes = {
        "create": lambda: Hold.create(id=1, depot=elsewhere),
        "save": Hold(id=1, depot=elsewhere).save,
        "upsert": lambda: Hold.upsert({"id": 1, "depot": elsewhere}),
        "transaction": rlj_om.atomic(lambda: Hold.create(id=1, depot=elsewhere)),
    }
    writes[way]()
    assert [(hold.depot, hold.ttl()) for hold in Hold.find()] == [(elsewhere, None)]
    assert rlj_om.check(Hold) == []
    with pytest.raises(PartitionError):  # a live row still cannot move
        Hold(id=1, depot=1).save()
