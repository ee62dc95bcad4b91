"""Restarts, failovers and lost replies."""

import threading
from contextlib import ExitStack

import pytest
import redis.asyncio.sentinel
import redis.sentinel

import rlj_om
from rlj_om import SnapshotError, UnreachableError
from rlj_om.wire import server as wire_server
from tests.support import servers
from tests.support.busy_shop import Shop, using
from tests.support.proxy import proxy
from tests.support.twins import async_calls

pytestmark = pytest.mark.usefixtures("small_pages")


def total(shop):
    return sum(order.total for _, order in shop.join().all() if order)


def replica_of(primary, running):
    primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    replica = running.enter_context(servers.start(primary.kind, "--replicaof", servers.HOST, str(primary.port)))
    servers.wait_until(lambda: replica.call("ROLE")[3] == "connected", "the replica")
    return replica


@pytest.mark.parametrize(("kind", "twins"), [("modules", False), ("redis8", True)])
def test_a_restart(kind, twins, tmp_path):
    with servers.start(kind, path=tmp_path) as server, using(server) as db, async_calls(twins):
        shop = Shop(db)
        stream = shop.Order.find().stream()
        filtered = shop.Order.find(shop.Order.clientid >= 0).stream()
        first, other = next(stream), next(filtered)
        server.restart()
        assert total(shop) == shop.total
        shop.Order.get(399).update(total=-1000)
        assert sum(order.total for order in [other, *filtered]) == shop.total
        assert sum(order.total for order in [first, *stream]) == shop.total
        server.kill()
        with pytest.raises(UnreachableError, match=f"Cannot reach Redis at {servers.HOST}:{server.port}"):
            shop.Order.get(1)


def test_a_restart_that_loses_the_data():
    with servers.start("redis8") as server, using(server) as db:
        shop = Shop(db)
        stream = shop.Order.find().stream()
        next(stream)
        server.restart()
        assert shop.join().all() == []
        shop.Client(id=1, name="again").save()
        assert shop.Client.find().count() == 1
        with pytest.raises(SnapshotError):
            list(stream)


def test_a_server_that_is_loading_is_waited_for():
    slowly = ("--key-load-delay", "10000", "--loading-process-events-interval-bytes", "1024")
    with servers.start("redis8", "--enable-debug-command", "yes", *slowly) as server, using(server) as db:
        shop = Shop(db)
        reload = threading.Thread(target=server.call, args=("DEBUG", "RELOAD"))
        reload.start()
        servers.wait_until(lambda: "loading:1" in server.call("INFO", "persistence"), "loading")
        rlj_om.connect(server.url)
        assert total(shop) == shop.total
        reload.join()


@pytest.mark.parametrize("page", [b'"programs"', b'"since"'])
def test_a_lost_page_is_read_again(each_backend, page):
    shop = Shop(each_backend)
    with proxy(each_backend.server, delay=0) as between, rlj_om.connected(between.url):
        assert total(shop) == shop.total
        between.drop_next_reply(page)
        assert total(shop) == shop.total
        assert between.dropped == 1


@pytest.mark.parametrize("twins", [False, True])
def test_an_address_that_moves_to_the_new_primary(twins):
    with ExitStack() as running:
        old = running.enter_context(servers.start("redis8"))
        new, address = replica_of(old, running), running.enter_context(proxy(old, delay=0))
        db = running.enter_context(using(old))
        running.enter_context(rlj_om.connected(address.url))
        running.enter_context(async_calls(twins))
        shop = Shop(db)
        old.call("FAILOVER")
        servers.wait_until(lambda: "no-failover" in old.call("INFO", "replication"), "the failover")
        address.lead_to(new)
        shop.Order.get(1).update(total=shop.Order.total + 5)
        assert total(shop) == shop.total + 5


@pytest.mark.parametrize(("kind", "library"), [("modules", redis.sentinel), ("redis8", redis.asyncio.sentinel)])
def test_failover_with_sentinel(kind, library, tmp_path):
    with ExitStack() as running:
        primary = running.enter_context(servers.start(kind))
        replica = replica_of(primary, running)
        port = running.enter_context(servers.start_sentinel(primary, "shop", tmp_path))
        db = running.enter_context(using(primary))
        running.enter_context(rlj_om.connected(library.Sentinel([(servers.HOST, port)]).master_for("shop")))
        running.enter_context(async_calls(library is not redis.sentinel))
        shop = Shop(db)
        offset = primary.call("ROLE")[1]
        servers.wait_until(lambda: replica.call("ROLE")[4] >= offset, "the replica to catch up")
        primary.kill()
        shop.Order.get(1).update(total=shop.Order.total + 5)
        assert total(shop) == shop.total + 5
        assert replica.call("ROLE")[0] == "master"


def test_a_get_waits_for_a_silent_server_only_once(each_backend, monkeypatch):
    shop = Shop(each_backend)
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 600)
    with proxy(each_backend.server, delay=0) as link, rlj_om.connected(f"{link.url}?socket_timeout=0.5"):
        shop.Order.get(1)
        link.rewrite = lambda _: b""
        with pytest.raises(UnreachableError), rlj_om.trace() as calls:
            shop.Order.get(1)
        assert calls[0].round_trips == 1
