"""redis-om's rows are spread over all the shards, and must not read as an empty table."""

import pytest

import rlj_om
from rlj_om import Field, HashModel, JsonModel, SchemaError
from rlj_om.wire.server import slot_of
from tests.support import servers
from tests.support.databases import Database, require
from tests.support.proxy import proxy


@pytest.fixture(scope="module")
def cluster():
    require("json-only")
    with servers.start_cluster(kind="json-only") as started:
        yield started


def note_model(cluster):
    class Note(Database(cluster.url, cluster, True, 1).base()):
        id: int = Field(primary_key=True)

    return Note


def store_row(cluster, Note, node):
    """Stores one row as redis-om does, on this node."""
    number = next(n for n in range(1000) if cluster.node_for(slot_of(Note.make_primary_key(n))) is node)
    node.call("JSON.SET", key := Note.make_primary_key(number), "$", f'{{"id":{number}}}')
    return key


@pytest.mark.parametrize("place", range(3))
def test_a_json_row_on_any_node_is_named(cluster, place):
    Note = note_model(cluster)
    key = store_row(cluster, Note, cluster.nodes[place])
    with rlj_om.connected(cluster.url):
        for use in (Note.find().count, Note(id=-1).save, lambda: rlj_om.migrate(Note)):
            with pytest.raises(SchemaError, match=f"rows from redis-om, such as {key},"):
                use()


def test_a_reader_who_cannot_set_the_table_up_does_not_find_it_empty(cluster):
    Note = note_model(cluster)
    store_row(cluster, Note, cluster.nodes[1])
    for node in cluster.nodes:
        node.call("ACL", "SETUSER", "reader", "on", ">word", "~*", "+@all", "-@write")
    with rlj_om.connected(cluster.url.replace("//", "//reader:word@")), pytest.raises(SchemaError):
        Note.find().all()


def test_rows_beside_a_table_that_exists_are_reported(cluster):
    Note = note_model(cluster)
    with rlj_om.connected(cluster.url):
        Note(id=-1).save()
        assert rlj_om.check(Note) == []
        key = store_row(cluster, Note, cluster.nodes[2])
        assert [key in problem.message for problem in rlj_om.check(Note)] == [True]


@pytest.mark.parametrize("model", [JsonModel, HashModel])
def test_behind_a_proxy_the_scan_is_the_proxys_and_not_one_shards(model):
    class Spread(model): ...

    require("json-only")
    # Scripts lack SCAN, as they would lack the other shards' keys. Only the proxy knows its name.
    options = ("--cluster-enabled", "yes", "--cluster-port", str(servers.free_port()))
    with servers.start("json-only", *options, "--rename-command", "SCAN", "NACS") as node:
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, servers.SLOTS - 1)
        node.call("ACL", "SETUSER", "app", "on", ">word", "~*", "+@all", "-cluster")
        servers.wait_until(lambda: "cluster_state:ok" in node.call("CLUSTER", "INFO"), "the node")
        key = Spread.make_primary_key("a")
        node.call(*(("HSET", key, "pk", "a") if model is HashModel else ("JSON.SET", key, "$", '{"pk":"a"}')))
        with proxy(node, delay=0) as between, rlj_om.connected(between.url.replace("//", "//app:word@")):
            between.rewrite_request = lambda request: request.replace(b"*8\r\n$4\r\nSCAN", b"*8\r\n$4\r\nNACS")
            with pytest.raises(SchemaError, match=f"such as {key},"):
                Spread.find().all()
