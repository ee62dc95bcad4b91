"""Every kind of URL and client, and passwords kept out of errors."""

import asyncio
import traceback

import pytest
import redis
import redis.asyncio

import rlj_om
from rlj_om import Field, QueryError, ServerError, UnreachableError
from tests.support import servers
from tests.support.busy_shop import Shop, using

PASSWORD = "hunter2" + "-secret"  # in two parts, since a traceback quotes source lines


def works(shop):
    """Reads and writes, sync and async."""
    before = shop.Order.get(1).total
    shop.Order.get(1).update(total=before + 1)
    order = asyncio.run(shop.Order.aget(1))
    seen = order.total
    asyncio.run(order.aupdate(total=before))
    return seen == before + 1 and sum(o.total for _, o in shop.join().all() if o) == shop.total


def failure(target, kind=ServerError):
    """All that is printed about the error that using this server gives."""

    class Note(rlj_om.JsonModel, index=True):
        id: int = Field(primary_key=True)

    with pytest.raises(kind) as caught, rlj_om.connected(target):
        Note(id=1).save()
    return "".join(traceback.format_exception(caught.value))


def test_any_nodes_url_or_client(cluster):
    shop = Shop(cluster, orders=60)
    for node in cluster.server.nodes:
        for target in (node.url, node.client(), redis.asyncio.Redis.from_url(node.url)):
            rlj_om.connect(target)
            assert works(shop)


@pytest.mark.parametrize("library", [redis, redis.asyncio])
@pytest.mark.parametrize("options", [{}, {"decode_responses": True, "protocol": 3}])
def test_cluster_clients(cluster, library, options):
    shop = Shop(cluster, orders=60)
    rlj_om.connect(library.RedisCluster.from_url(cluster.url, **options))
    assert works(shop)


def test_a_cluster_client_as_a_models_database(cluster):
    class Note(cluster.base(), index=True):
        id: int = Field(primary_key=True)

        class Meta:
            database = cluster.server.client()
            partitions = 4

    Note.add([Note(id=n) for n in range(20)])
    assert Note.find().count() == 20


def test_db_is_a_cluster_client_once_the_cluster_is_known(cluster):
    class Note(cluster.base(), index=True):
        id: int = Field(primary_key=True)

    assert Note.db().ping()
    Note(id=1).save()
    assert isinstance(Note.db(), redis.RedisCluster)


def test_the_first_startup_node_may_be_down(cluster):
    shop, node = Shop(cluster, orders=60), redis.asyncio.cluster.ClusterNode
    down, up = node(servers.HOST, servers.free_port()), node(servers.HOST, cluster.server.nodes[1].port)
    rlj_om.connect(redis.asyncio.RedisCluster(startup_nodes=[down, up]))
    assert works(shop)


def test_a_cluster_with_users():
    with servers.start_cluster() as nodes, using(nodes, partitions=6) as db:
        for node in nodes.nodes:
            node.call("ACL", "SETUSER", "app", "on", f">{PASSWORD}", "~*", "+@all")
            node.call("ACL", "SETUSER", "blind", "on", f">{PASSWORD}", "~*", "+@all", "-cluster")
            node.call("ACL", "SETUSER", "default", "-@scripting")
        rlj_om.connect(nodes.url.replace("//", f"//app:{PASSWORD}@"))
        assert works(Shop(db, orders=60))
        assert "+cluster|slots" in failure(nodes.url.replace("//", f"//blind:{PASSWORD}@"))


def test_unix_sockets_passwords_and_databases():
    with servers.start("redis8") as server, using(server) as db:
        path = server.call("CONFIG", "GET", "unixsocket")[1]
        server.call("CONFIG", "SET", "requirepass", PASSWORD)
        url = server.url.replace("//", f"//:{PASSWORD}@")
        rlj_om.connect(f"{url}/3")
        shop = Shop(db, orders=60)
        for target in (
            f"unix://{path}?db=3&password={PASSWORD}",
            redis.Redis(unix_socket_path=path, db=3, password=PASSWORD),
            redis.asyncio.Redis(unix_socket_path=path, db=3, password=PASSWORD),
            redis.asyncio.Redis(host=servers.HOST, port=server.port, db=3, password=PASSWORD),
        ):
            rlj_om.connect(target)
            assert works(shop)
        rlj_om.connect(url)
        assert shop.join().all() == []

        assert "user name or password" in failure(server.url)
        wrong = failure(url.replace("@", "x@"))
        assert "user name or password" in wrong
        assert PASSWORD not in wrong
        assert "DB index is out of range" in failure(f"{url}/99")


def test_a_server_that_quotes_the_password():
    with servers.start("redis8", "--rename-command", "AUTH", "") as server:
        assert PASSWORD not in failure(server.url.replace("//", f"//:{PASSWORD}@"))


def test_a_server_that_is_down():
    address = f"{servers.HOST}:{servers.free_port()}"
    printed = failure(f"redis://:{PASSWORD}@{address}", UnreachableError)
    assert f"Cannot reach Redis at {address}" in printed
    assert PASSWORD not in printed


@pytest.mark.parametrize("form", ["http://:{}@h", "redis://:{}@h:port", "redis://:1/{}@h", "redis://u:1#{}@h", "{}"])
def test_a_malformed_url(form):
    with pytest.raises(ServerError, match="A Redis URL looks like") as caught:
        rlj_om.connect(form.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_something_that_is_no_client():
    with pytest.raises(QueryError, match="URL or a redis-py client"):
        rlj_om.connect(6379)
