"""Reads need no right to write: they work on a replica, for a read-only user, and with no memory left."""

import pytest

import rlj_om
from rlj_om import Field, ServerError, exists, func
from tests.support import servers
from tests.support.busy_shop import Shop, using
from tests.support.databases import require

pytestmark = pytest.mark.usefixtures("small_pages")

COMMON = "+evalsha_ro +eval_ro +hget +hmget +zrange +zcount +zrangebylex +zrevrangebylex +zlexcount +xrange +time"
READER = {
    "redis8": f"{COMMON} +hlen +hvals +hrandfield",
    "modules": f"{COMMON} +exists +type +json.mget +ft.info +ft.aggregate +ft.search +scan",
}


@pytest.fixture(params=list(READER))
def own(request):
    require(request.param)
    with servers.start(request.param, "--repl-diskless-sync-delay", "0") as server, using(server) as db:
        yield db


def answers(shop):
    Client, Order = shop.Client, shop.Order
    return [
        sorted(map(repr, shop.join().stream())),
        Order.find().count(),
        Order.get(3),
        Order.get_many([1, 9999]),
        Order.find(Order.state == "open", Order.total > 90).sort_by("-total").limit(5).all(),
        Order.find(Order.state.startswith("op")).count(),
        Client.find(~exists(Order)).count(),
        shop.join().select(func.sum(Order.total)).all(),
    ]


def paused_stream(shop):
    """A call that finishes a stream begun now, and gives the total of its orders."""
    stream = shop.Order.find().stream()
    first = next(stream)
    return lambda: sum(order.total for order in [first, *stream])


def test_on_a_replica(own):
    shop, primary = Shop(own), own.server
    expected = answers(shop)

    def catch_up():
        offset = primary.call("ROLE")[1]
        servers.wait_until(lambda: replica.call("ROLE")[3] == "connected" and replica.call("ROLE")[4] >= offset, "sync")

    with servers.start(primary.kind, "--replicaof", servers.HOST, str(primary.port)) as replica:
        catch_up()
        with rlj_om.connected(replica.url):
            assert answers(shop) == expected
            finish = paused_stream(shop)
            with pytest.raises(ServerError, match=r"read.?only"):
                shop.Order.get(1).update(total=5)
        shop.Order.find().update(total=0)
        catch_up()
        assert finish() == shop.total


@pytest.mark.parametrize("rights", ["least", "categories"])
def test_for_a_user_who_may_only_read(own, rights):
    shop, server = Shop(own), own.server
    shop.Order(id=9000, clientid=1, total=0).save(ttl=1000)
    expected = answers(shop)
    commands = READER[server.kind].split()
    if rights == "categories":
        commands = ["+@read", "+evalsha_ro", "+eval_ro", "+time", *(word for word in commands if "." in word)]
    # The modules claim to write the keys that they read. The user still has no command that writes.
    keys = f"~{own.prefix}:*" if own.backend == "search" else f"%R~{own.prefix}:*"
    server.call("ACL", "SETUSER", "reader", "on", ">secret", keys, *commands)
    with rlj_om.connected(server.url.replace("//", "//reader:secret@")):
        assert answers(shop) == expected
        finish = paused_stream(shop)
        with pytest.raises(ServerError, match="refused"):
            shop.Order.get(1).update(total=5)
    shop.Order.find().update(total=0)
    assert finish() == shop.total


def test_out_of_memory(own):
    shop = Shop(own)
    expected = answers(shop)

    class Unused(own.base(), index=True):
        id: int = Field(primary_key=True)

    own.server.call("CONFIG", "SET", "maxmemory", 1)
    rlj_om.connect(own.url)
    assert answers(shop) == expected
    assert Unused.find().all() == []
    finish = paused_stream(shop)
    with pytest.raises(ServerError, match="out of memory"):
        shop.Order(id=9000, clientid=1, total=1).save()
    assert finish() == shop.total

    # Logging the deleted rows would use up what deleting them frees, so a stream loses its instant.
    finish = paused_stream(shop)
    assert shop.Order.find(shop.Order.id > 300).delete() == 99
    with pytest.raises(rlj_om.SnapshotError):
        finish()
