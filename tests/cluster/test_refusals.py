"""What cannot be atomic across partitions is refused, with the way out, before anything is written."""

import pytest

import rlj_om
from rlj_om import Field, PartitionError, SchemaError, transaction
from rlj_om.backends.keys import partition_of
from tests.support.busy_shop import Shop

ELSEWHERE = next(n for n in range(1, 40) if partition_of(str(n), 6) != partition_of("0", 6))


@pytest.mark.parametrize(
    ("parents", "count", "by", "on_delete", "way_out"),
    [
        (6, 1, None, "restrict", "Partition Parent by its primary key and Child by 'parentid'"),
        (1, 6, "parentid", "restrict", "with the same count"),
        (6, 4, "parentid", "restrict", "with the same count"),
        (6, 6, None, "restrict", "index=True in place of foreign_key"),
        (6, 6, "parentid", "set_null", "'cascade' or 'restrict'"),
        (1, 0, None, "restrict", "from 1 to 256"),
        (6, 6, "nothing", "restrict", "nothing"),
    ],
)
def test_foreign_keys_and_partition_keys(parents, count, by, on_delete, way_out):
    class Parent(rlj_om.JsonModel, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            partitions = parents

    with pytest.raises(SchemaError, match=way_out):

        class Child(rlj_om.JsonModel, index=True):
            parentid: int | None = Field(foreign_key=Parent.id, on_delete=on_delete)

            class Meta:
                partitions = count
                partition_by = by


def test_a_unique_field():
    with pytest.raises(SchemaError, match=r"User\.email.*Partition by it.*unique_together"):

        class User(rlj_om.JsonModel, index=True):
            email: str = Field(unique=True)

            class Meta:
                partitions = 6


def test_no_overlap():
    with pytest.raises(SchemaError, match="Leave the table unpartitioned"):

        class Block(rlj_om.JsonModel, index=True):
            start: int
            end: int

            class Meta:
                partitions = 6
                no_overlap = [("start", "end")]


def two_clients(shop):
    with transaction() as tx:
        tx.update(shop.Client.get(0), name="x")
        tx.update(shop.Client.get(ELSEWHERE), name="x")


WRITES = {
    "transaction": (two_clients, "one partition key"),
    "update": (lambda shop: shop.Order.find().update(total=0), r"update\(use_transaction=False\)"),
    "delete": (lambda shop: shop.Client.find().delete(), r"delete\(use_transaction=False\)"),
    "move": (lambda shop: shop.Order.get(0).update(clientid=ELSEWHERE), "delete the row and save it anew"),
    "replace": (lambda shop: shop.Order(id=0, clientid=ELSEWHERE, total=1).save(), "delete the row and save it anew"),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_that_span_slots(cluster, name):
    shop, (write, way_out) = Shop(cluster, orders=40), WRITES[name]
    everything = shop.join().sort_by(shop.Client.id)
    before = everything.all()
    with pytest.raises(PartitionError, match=way_out):
        write(shop)
    assert everything.all() == before


def test_the_ways_out_work(cluster):
    shop = Shop(cluster, orders=40)
    Client, Order = shop.Client, shop.Order
    Order.delete(0)
    Order(id=0, clientid=ELSEWHERE, total=1).save()
    assert Order.get(0).clientid == ELSEWHERE
    assert Order.find().update(use_transaction=False, total=7) == 40
    assert Order.find(Order.total == 7).count() == 40
    assert Client.find().delete(use_transaction=False) == shop.clients
    assert Order.find().count() == 0


@pytest.mark.parametrize(("before", "after"), [(6, 3), (1, 6), (6, 1)])
def test_a_changed_partition_count(cluster, before, after):
    base = cluster.base()

    def declare(count):
        class Item(base, index=True):
            id: int = Field(primary_key=True)

            class Meta:
                partitions = count

        return Item

    Old = declare(before)
    Old.add([Old(id=n) for n in range(20)])
    New = declare(after)
    for use in (New.find().all, lambda: New.get(1), New(id=1).save, lambda: rlj_om.migrate(New)):
        with pytest.raises(SchemaError, match=rf"{before} partition.*{after} partition.*dump.*drop.*restore"):
            use()
    assert Old.find().count() == 20
