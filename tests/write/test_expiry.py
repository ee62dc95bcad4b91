"""Rows with a time to live."""

import math
import time
from datetime import timedelta

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, NotFoundError, QueryError, UniqueError, exists, func, transaction
from rlj_om.api.connection import catalog_of
from tests.support.orders import declare, ids

SHORT = 0.02


def outlive():
    time.sleep(2 * SHORT)


def is_expiring(shop, client):
    """Only a parent that lasts may gain a child."""
    try:
        shop.Order.delete(shop.Order(id=99, clientid=client.id).save())
    except ForeignKeyError:
        return True
    return False


def test_an_expired_row_is_gone_from_everything(shop):
    Client, Order = shop.Client, shop.Order
    Client(id=1).save()
    gone = Client(id=2, email="a", tags=["t"]).save(ttl=100)
    with pytest.raises(UniqueError):
        Client(id=3, email="a").save()
    gone.expire(timedelta(seconds=SHORT))
    Order(id=1, clientid=1).save(ttl=SHORT)
    outlive()
    assert (Client.find().count(), Client.get_many([2]), list(Client.all_pks())) == (1, [None], ["1"])
    assert Client.find().left_join(Order).all() == [(Client(id=1), None)]
    assert Client.find(exists(Order)).all() == Client.find(Client.tags << ["t"]).all() == []
    assert Order.find().select(func.count(Order.id)).all() == [(0,)]
    for write in (gone.save, gone.persist, lambda: gone.update(email="b")):
        with pytest.raises(NotFoundError):
            write()
    assert Client(id=3, email="a").save()
    assert Client.delete(1) == 1


def test_the_key_of_an_expired_row_is_free(shop):
    shop.Client(id=1, email="a").save(ttl=SHORT)
    outlive()
    client = shop.Client(id=1, email="b").save(nx=True)
    assert shop.Client.find().sort_by("email").all() == [client]
    assert not is_expiring(shop, client)


def test_a_write_does_not_trust_its_own_clock(lone_shop):
    client = lone_shop.Client(id=1).save(ttl=SHORT)
    outlive()
    server = catalog_of(lone_shop.Client.__table__).server
    server.set_clock(server.now() - 1000)  # as after a reply that was slow to be read
    with pytest.raises(NotFoundError):
        client.update(email="lost")


@pytest.mark.parametrize("step", [3_600_000, -3_600_000])
def test_deadlines_follow_a_clock_that_was_just_set(lone_shop, step):
    Client = lone_shop.Client
    Client(id=1, email="a").save(ttl=600)
    second, server = Client(id=2).save(), catalog_of(Client.__table__).server

    def in_a_transaction():
        with transaction():
            Client(id=4).save(ttl=600)
            Client(id=5).save()

    for write in (lambda: Client(id=3).save(ttl=600), lambda: second.expire(600), in_a_transaction):
        server.set_clock(server.now() - step)  # what the client believes once the server's clock has been set
        write()
    server.set_clock(server.now() - step)
    assert Client(id=1).save(nx=True) is None
    server.set_clock(server.now() - step)
    with pytest.raises(UniqueError):
        Client(id=6, email="a").save()
    assert all(590 < Client.get(key).ttl() < 601 for key in (1, 2, 3, 4))


def test_writes_keep_the_time_to_live_until_persist(shop):
    Client = shop.Client
    client = Client(id=1).save(ttl=100)
    client.save()
    client.update(email="a")
    Client.find().update(email="b")
    Client(id=1).save()
    assert is_expiring(shop, client)
    client.persist()
    assert not is_expiring(shop, client)


def test_a_row_deleted_and_saved_in_one_transaction_starts_afresh(shop):
    client = shop.Client(id=1).save(ttl=100)
    with transaction() as tx:
        tx.delete(client)
        tx.save(client)
        tx.update(client, email="a")
    assert not is_expiring(shop, client)


def test_a_parent_cannot_expire(shop):
    client, order = shop.Client(id=1).save(), shop.Order(id=1, clientid=1).save()
    shop.Line(id=1, orderid=1).save()
    for write in (lambda: client.expire(9), lambda: client.save(ttl=9), lambda: order.expire(9)):
        with pytest.raises(ForeignKeyError, match="cannot expire"):
            write()
    with pytest.raises(ForeignKeyError), transaction() as tx:
        tx.save(shop.Client(id=2), ttl=9)
        tx.save(shop.Order(id=2, clientid=2))
    order.expire(0)  # which deletes it
    assert ids(shop.Line.find()) == ids(shop.Order.find()) == []


def test_a_time_to_live_from_another_writer_is_kept(search_db):
    shop = declare(search_db.base())
    client = shop.Client(id=1).save()
    shop.Client.db().expire(client.key(), 100)
    client.update(email="a")
    assert is_expiring(shop, client)
    client.persist()
    assert shop.Client.db().ttl(client.key()) == -1


@pytest.mark.parametrize("prompt", ["read", "write", "another table's get", "another table's add", "sql", "sweep"])
def test_what_expired_rows_leave_is_reclaimed(lone_shop, prompt):
    Order = lone_shop.Order
    lone_shop.Client(id=1).save()
    catalog = catalog_of(Order.__table__)
    catalog.sweep_after = math.inf  # or a slow commit would clear its own rows away
    with transaction() as tx:
        for n in range(300):
            tx.save(Order(id=n, clientid=1, hits=n), ttl=SHORT)
    catalog.sweep_after = 0
    outlive()
    if prompt == "read":
        assert Order.find().all() == []
    elif prompt == "write":
        Order.delete(Order(id=1000).save())
    elif prompt == "sweep":
        assert (rlj_om.sweep(Order), rlj_om.sweep(Order)) == (300, 0)
    elif prompt == "another table's add":
        lone_shop.Client.add([lone_shop.Client(id=2), lone_shop.Client(id=3)])
    elif prompt == "sql":
        rlj_om.sql("select sum(id) over () from client", models=[lone_shop.Client])
    else:
        lone_shop.Client.get(1)
    names = lone_shop.db.keys()
    left = {key.rpartition(":")[2] for key in names if ".Order:" in key}
    assert left == {"meta", "log", "writers"}


def test_status_and_a_count_both_leave_out_rows_that_are_yet_to_be_cleared_away(each_backend):
    class Note(each_backend.base()):
        id: int = Field(primary_key=True)

    with transaction() as tx:
        for n, ttl in enumerate([SHORT, SHORT, 60, None]):
            tx.save(Note(id=n), ttl=ttl)
    outlive()
    each_backend.server.call("EXISTS", *map(Note.make_primary_key, range(4)))  # on search, Redis then removes them
    assert rlj_om.status(Note)[0].rows == Note.find().count() == 2


@pytest.mark.parametrize("ttl", [0, -1, True, "5", float("nan"), float("inf")])
def test_a_senseless_time_to_live_is_refused(lone_shop, ttl):
    with pytest.raises(QueryError):
        lone_shop.Client(id=1).save(ttl=ttl)
