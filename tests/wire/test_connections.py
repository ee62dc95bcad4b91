"""A client's settings, and servers that are crowded, busy, hung or not quite Redis."""

import asyncio
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
from redis.backoff import ConstantBackoff
from redis.multidb.client import MultiDBClient
from redis.multidb.config import DatabaseConfig, MultiDbConfig
from redis.retry import Retry

import rlj_om
from rlj_om import Field, JsonModel, QueryError, ServerError, UnreachableError
from rlj_om.wire import failures
from tests.support import servers
from tests.support.busy_shop import Shop, connections, frozen, using
from tests.support.proxy import proxy
from tests.support.twins import async_calls

HOST = servers.HOST
pytestmark = pytest.mark.filterwarnings("ignore:MultiDBClient is an exp", "ignore:A synchronous redis.retry")


class Item(JsonModel):
    id: int = Field(primary_key=True)


@pytest.fixture
def server():
    with servers.start("redis8") as started, using(started):
        Item(id=1).save()
        yield started


def opened(server):
    """How many connections the server has accepted, apart from the one that asks."""
    stats = server.call("INFO", "stats")
    opened.asked += 1
    return int(stats.partition("total_connections_received:")[2].split()[0]) - opened.asked


opened.asked = 0


def from_threads(count):
    together = threading.Barrier(count)

    def work(number):
        together.wait(30)
        Item(id=number).save()
        return Item.get(number).id

    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(work, range(count))) == list(range(count))


def test_threads_keep_to_max_connections(server):
    before = opened(server)
    with rlj_om.connected(server.client(max_connections=4)):
        from_threads(200)
    assert opened(server) - before <= 4


def test_a_loop_keeps_to_max_connections(server):
    async def main():
        await Item.aadd([Item(id=n) for n in range(2000)])
        return await asyncio.gather(Item.aget(1), Item.find().acount(), Item.find().aall())

    before = opened(server)
    with rlj_om.connected(server.client(max_connections=1)):
        assert asyncio.run(main())[1] == 2000
    assert opened(server) - before == 1


def test_a_server_with_few_clients_to_spare(server):
    server.call("CONFIG", "SET", "maxclients", 5)
    from_threads(200)


def test_a_loop_makes_do_with_the_connection_that_it_has(server):
    async def main():
        await Item.aget(1)
        server.call("CONFIG", "SET", "maxclients", connections(server))
        await Item.aadd([Item(id=n) for n in range(2000)])
        return await Item.find().aall()

    assert len(asyncio.run(main())) == 2000


def test_a_turns_commands_go_together(server):
    async def main():
        await Item.aget(1)
        between.round_trips = 0
        assert len(await asyncio.gather(*(Item.aget(1) for _ in range(500)))) == 500

    with proxy(server) as between, rlj_om.connected(between.url):
        asyncio.run(main())
        assert between.round_trips <= 20


def test_a_hung_server_does_not_delay_a_healthy_one(server, shared_server):
    async def main():
        with frozen(server):
            stuck = [asyncio.create_task(Item.aget(1)) for _ in range(500)]
            await asyncio.sleep(0.01)
            with rlj_om.using(shared_server("redis8").url, prefix="healthy"):
                assert await Item.aget_many([1]) == [None]
            assert not any(task.done() for task in stuck)
        assert len(await asyncio.gather(*stuck)) == 500

    asyncio.run(main())


@pytest.mark.parametrize("twins", [False, True])
def test_a_timeout_before_the_server_says_that_it_is_busy(server, twins, monkeypatch):
    monkeypatch.setattr("rlj_om.wire.endpoint._USUAL_TIMEOUT", 0.3)
    server.call("CONFIG", "SET", "busy-reply-threshold", 400)
    with rlj_om.connected(server.client(socket_timeout=0.3)), async_calls(twins):
        Item.get(1)
        other = redis.Connection(HOST, server.port, protocol=2)
        other.send_command("EVAL", "local start = os.clock() while os.clock() - start < 0.5 do end", 0)
        time.sleep(0.02)
        assert Item.get(1).id == 1
        other.disconnect()


def test_a_clients_retry_outlasts_a_restart(tmp_path):
    with servers.start("redis8", path=tmp_path) as server, using(server):
        Item(id=1).save()
        server.kill()
        with pytest.raises(UnreachableError):
            Item.get(1)
        with rlj_om.connected(redis.Redis(HOST, server.port, retry=Retry(ConstantBackoff(0.05), 400))):
            restart = threading.Timer(0.1, server.restart)
            restart.start()
            assert Item.get(1).id == 1
            restart.join()


@pytest.mark.parametrize("twins", [False, True])
def test_a_connection_idle_past_the_health_check_interval_is_replaced(server, twins):
    with rlj_om.connected(server.client(health_check_interval=0.1)), async_calls(twins):
        Item.get(1)
        before = opened(server)
        time.sleep(0.15)
        Item.get(1)
        assert opened(server) == before + 1


def logged_in(server, user, how):
    if how == "provider":
        return redis.Redis(HOST, server.port, credential_provider=redis.UsernamePasswordCredentialProvider(user, "pw"))

    def log_in(connection):
        connection.on_connect()
        connection.send_command("AUTH", user, "pw")
        connection.read_response()

    return redis.Redis(HOST, server.port, redis_connect_func=log_in)


@pytest.mark.parametrize("how", ["provider", "function"])
def test_a_reader_cannot_write_with_anothers_login(server, how):
    server.call("ACL", "SETUSER", "writer", "on", ">pw", "~*", "+@all")
    server.call("ACL", "SETUSER", "reader", "on", ">pw", "%R~*", "+@all")
    with rlj_om.connected(logged_in(server, "writer", how)):
        Item(id=2).save()
        with rlj_om.using(logged_in(server, "reader", how)):
            assert Item.get(2).id == 2
            with pytest.raises(ServerError, match=r"(?i)permission"):
                Item(id=3).save()
        assert Item.get_many([3]) == [None]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")
def test_clients_with_different_certificates_share_no_connection(tmp_path):
    def certificate(name):
        path = str(tmp_path / f"{name}.pem")
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", path + ".key"]
        about = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"]
        subprocess.run(["openssl", "req", "-x509", *key, *about, "-out", path], check=True, capture_output=True)
        return path

    def client(path):
        return redis.Redis(HOST, port, ssl=True, ssl_ca_certs=known, ssl_certfile=path, ssl_keyfile=path + ".key")

    known, unknown, port = certificate("known"), certificate("unknown"), servers.free_port()
    files = ("--tls-cert-file", known, "--tls-key-file", known + ".key", "--tls-ca-cert-file", known)
    with servers.start("redis8", "--tls-port", str(port), *files), rlj_om.connected(client(known)):
        Item(id=1).save()
        assert asyncio.run(Item.aget(1)).id == 1
        with rlj_om.using(client(unknown)), pytest.raises(ServerError):
            Item.get(1)


def test_a_multidb_client_is_followed_to_its_healthy_database(server):
    with servers.start("redis8") as standby:
        with rlj_om.using(standby.url):
            Item(id=2).save()
        databases = [DatabaseConfig(weight=1, from_url=server.url), DatabaseConfig(weight=0.5, from_url=standby.url)]
        config = MultiDbConfig(databases, health_check_interval=0.05, health_check_probes=1)
        client = MultiDBClient(config)
        try:
            with rlj_om.connected(client):
                assert [item.id for item in Item.find()] == [1]
                primary = client.command_executor.active_database
                server.kill()
                servers.wait_until(lambda: primary.circuit.state.name == "OPEN", "the health check")
                assert [item.id for item in Item.find()] == [2]
                assert asyncio.run(Item.aget(2)).id == 2
        finally:
            client.close()


def test_an_async_multidb_client_must_be_initialized(server):
    from redis.asyncio.multidb import client, config

    async def main():
        several = client.MultiDBClient(
            config.MultiDbConfig([config.DatabaseConfig(from_url=server.url)], health_check_probes=1)
        )
        with pytest.raises(QueryError, match="initialize"):
            rlj_om.connect(several)
        async with several:
            with rlj_om.using(several):
                assert (await Item.aget(1)).id == 1

    asyncio.run(main())


def test_shards_behind_a_proxy_get_the_clusters_layout():
    # One node with every slot, which will not list them, answers as such a proxy does.
    with servers.start("redis8", "--cluster-enabled", "yes", "--cluster-port", str(servers.free_port())) as node:
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, servers.SLOTS - 1)
        node.call("ACL", "SETUSER", "app", "on", ">pw", "~*", "+@all", "-cluster")
        servers.wait_until(lambda: "cluster_state:ok" in node.call("CLUSTER", "INFO"), "the node")
        with using(node, partitions=3) as db:
            with rlj_om.connected(node.url.replace("//", "//app:pw@")):
                shop = Shop(db, orders=40)
                Item(id=1).save()
                assert Item.db().exists(f"{Item.make_key('')}{{rlj}}rlj:rows")
                assert sum(order.total for _, order in shop.join().all() if order) == shop.total
                assert rlj_om.check(shop.Client, shop.Order) == []
            assert shop.Order.find().count() == 40  # the same keys, for a client that sees the slots


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (("--rename-command", "TIME", ""), "need the TIME command"),
        (("--user", "default", "on", "nopass", "~*", "+@all", "-time"), r"\+time"),
        (("--rename-command", "EVALSHA_RO", "", "--rename-command", "EVAL_RO", ""), "Redis 7.0 or later"),
    ],
)
def test_a_host_that_lacks_something_says_what(options, remedy):
    with servers.start("redis8", *options) as server, using(server), pytest.raises(ServerError, match=remedy):
        Item(id=1).save()


@pytest.mark.parametrize(
    "words",
    [
        "script tried accessing undeclared key",
        "attempt to call field 'acl_check_cmd'",
        "syntax error: @user_script:2: unexpected symbol near '#'",
    ],
)
def test_dragonflys_refusals_are_explained(words):
    assert "Valkey" in str(failures.explain("host", redis.ResponseError(words), "", unsure=False))
