"""The first use of a table: choosing its backend, recording it, and never answering from a bad index."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, QueryError, SchemaError, UniqueError
from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.sources import table_of
from tests.support import servers
from tests.support.databases import Database
from tests.support.maintenance import prefix_of, put_json, record_of
from tests.support.proxy import proxy


def shop(db):
    Base = db.base()

    class Client(Base, index=True):
        id: int = Field(primary_key=True)
        name: str = Field(default="", index=True)

        class Meta:
            partitions = db.partitions

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)

        class Meta:
            partitions = db.partitions
            partition_by = "clientid"

    return Client, Order


def chosen(db):
    """The backend that a new table gets, once it has been seen to work."""
    Client, Order = shop(db)
    client, order = Client(id=1).save(), Order(id=1, clientid=1).save()
    assert Client.find().join(Order).all() == [(client, order)]
    return record_of(db, Client)["backend"]


@pytest.mark.parametrize(
    ("kind", "backend"), [("modules", "search"), ("redis8", "buckets"), ("valkey", "buckets"), ("json-only", "buckets")]
)
def test_auto_picks_search_only_where_it_works(database, kind, backend):
    db = database(kind)
    assert chosen(db) == backend
    assert kind != "modules" or [name for name in db.server.call("FT._LIST") if "probe" in name] == []


@pytest.mark.parametrize("command", ["FT.CREATE", "FT.AGGREGATE", "JSON.MGET"])
def test_auto_picks_buckets_where_part_of_search_is_refused(modules, command):
    modules.server.call("ACL", "SETUSER", "default", f"-{command}")
    assert chosen(modules) == "buckets"


def test_auto_picks_buckets_where_the_schema_is_rejected(database):
    db = database("json-only", "--rename-command", "LPOS", "FT.CREATE")  # it exists, and gives a syntax error
    assert chosen(db) == "buckets"


def test_another_database_uses_buckets(start):
    server = start("modules")
    db = Database(f"{server.url}/1", server, False, 1)
    with rlj_om.connected(db.url):
        assert chosen(db) == "buckets"
    assert server.call("DBSIZE") == 0


def test_a_lost_reply_during_the_probe_is_no_verdict(start):
    server = start("modules")
    with proxy(server, delay=0) as lossy, rlj_om.connected(lossy.url):
        lossy.drop_next_reply(b"FT.CREATE")
        assert chosen(Database(server.url, server, False, 1)) == "search"
        assert lossy.dropped == 1


def test_the_environment_chooses_unless_the_program_does(modules, monkeypatch):
    monkeypatch.setenv("RLJ_BACKEND", "buckets")
    assert chosen(modules) == "buckets"
    with rlj_om.connected(modules.url, "search"):
        assert chosen(modules) == "search"
    monkeypatch.setenv("RLJ_BACKEND", "bucket")
    with pytest.raises(QueryError, match=r"RLJ_BACKEND.*'bucket'"):
        chosen(modules)


def test_search_is_refused_where_it_cannot_work(database):
    db = database("redis8", backend="search")
    with pytest.raises(SchemaError, match=r"search backend cannot be used.*FT\.CREATE"):
        chosen(db)
    assert db.server.call("DBSIZE") == 0


def test_buckets_would_hide_redis_oms_rows_so_auto_refuses(database):
    db = database("json-only")
    Client, _ = shop(db)
    put_json(db, Client, 1, {"id": 1})
    with pytest.raises(SchemaError, match=f"rows from redis-om, such as {prefix_of(Client)}1"):
        Client.find().all()


def test_the_recorded_backend_wins_after_the_server_gains_modules(database, tmp_path):
    with servers.start("redis8", path=tmp_path) as plain, rlj_om.connected(plain.url):
        Client, _ = shop(Database(plain.url, plain, False, 1))
        Client(id=1).save()
    upgraded = database("modules", path=tmp_path, backend="search")
    Client(id=2).save()
    assert Client.find().count() == 2
    assert record_of(upgraded, Client)["backend"] == "buckets"
    assert chosen(upgraded) == "search"


@pytest.mark.parametrize(
    ("record", "message"),
    [('{"format": 4}', "has format 4, and the latest known is 3. Upgrade rlj-om"), ("[", "does not hold")],
)
def test_a_record_that_cannot_be_understood_is_refused(lone, record, message):
    Client, _ = shop(lone)
    Client(id=1).save()
    lone.server.call("HSET", prefix_of(Client) + "rlj:meta", "record", record, "version", 2**60)
    for use in (Client.find().all, Client(id=2).save, lambda: rlj_om.migrate(Client)):
        with pytest.raises(SchemaError, match=f"{prefix_of(Client)}rlj:meta {message}"):
            use()


def test_an_index_is_never_read_half_built(modules):
    Client, _ = shop(modules)
    with modules.client().pipeline(transaction=False) as pipeline:
        for n in range(5000):
            pipeline.execute_command("JSON.SET", f"{prefix_of(Client)}{n}", "$", json.dumps({"id": n, "name": "x"}))
        pipeline.execute()
    named = Client.find(Client.name == "x")
    assert named.count() == 5000
    name = record_of(modules, Client)["search"]
    modules.server.call("FT.DROPINDEX", name)
    assert named.count() == 5000
    creation = catalog_of(table_of(Client)).bound_stores[table_of(Client)].create_index_commands(name)[0]
    modules.server.call("FT.DROPINDEX", name)
    modules.server.call(*creation)  # as another process would
    assert named.count() == 5000


def test_a_write_does_not_trust_a_dropped_index(modules):
    Client, Order = shop(modules)
    Client(id=1).save()
    Order(id=1, clientid=1).save()
    modules.server.call("FT.DROPINDEX", record_of(modules, Order)["search"])
    with pytest.raises(ForeignKeyError):
        Client.delete(1)


@pytest.mark.parametrize("remedy", ["save", "delete", "repair"])
def test_an_ill_typed_row_is_named_and_each_remedy_works(modules, remedy):
    class User(modules.base(), index=True):
        id: int = Field(primary_key=True)
        number: int = Field(unique=True)

    User(id=1, number=1).save()
    put_json(modules, User, 2, {"id": 2, "number": "2"})
    for use in (User.find().all, User(id=3, number=2).save):
        with pytest.raises(SchemaError, match=rf"{prefix_of(User)}2 holds a value of the wrong type in User\.number"):
            use()
    remedies = {
        "save": lambda: User.get(2).save(),
        "delete": lambda: User.delete(2),
        "repair": lambda: rlj_om.check(User, repair=True),
    }
    remedies[remedy]()
    assert User.find(User.number > 0).count() == (1 if remedy == "delete" else 2)
    assert rlj_om.check(User) == []


def test_an_ill_typed_row_is_noticed_after_the_index_was_rebuilt(modules):
    Client, _ = shop(modules)
    Client(id=1).save()
    put_json(modules, Client, 2, {"id": 2, "name": 2})
    Client.delete(2)
    assert Client.find().count() == 1
    modules.server.call("FT.DROPINDEX", record_of(modules, Client)["search"])
    put_json(modules, Client, 2, {"id": 2, "name": 2})
    with pytest.raises(SchemaError, match="wrong type"):
        Client.find().all()


def test_first_use_from_many_threads(place):
    for _ in range(3):
        (Client, Order), together = shop(place), threading.Barrier(8)

        def use(n, Client=Client, Order=Order, together=together):
            together.wait()
            if n % 2:
                Order.find().all()
            Client(id=n).save()
            Order(id=n, clientid=n).save()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(use, range(8)))
        assert Client.find().join(Order).count() == 8
        assert record_of(place, Client)["children"] == [prefix_of(Order)]
        assert rlj_om.check(Client, Order) == []


RACERS = """
import os, sys, rlj_om
class Base(rlj_om.JsonModel):
    class Meta:
        global_key_prefix = "race"
class User(Base, index=True):
    id: int = rlj_om.Field(primary_key=True)
    email: str = rlj_om.Field(unique=True)
rlj_om.connect(sys.argv[1])
gate, opener = os.pipe()
for n in range(8):
    if not os.fork():
        os.close(opener)
        os.read(gate, 1)
        User(id=n, email=str(n)).save()
        try:
            User(id=100 + n, email="wanted").save()
        except rlj_om.UniqueError:
            pass
        os._exit(0)
os.close(opener)
print([os.wait()[1] for _ in range(8)], User.find().count(), rlj_om.check(User))
"""


def test_first_use_from_many_processes(lone):
    said = subprocess.check_output([sys.executable, "-c", RACERS, lone.url], text=True)
    assert said == f"{[0] * 8} 9 []\n"
    assert lone.backend != "search" or len(lone.server.call("FT._LIST")) == 1


@pytest.mark.parametrize("wipe", ["flush", "keys"])
@pytest.mark.parametrize(("kind", "partitions"), [("modules", 1), ("redis8", 1), ("redis8", 3)])
def test_tables_that_are_wiped_are_set_up_again(database, kind, partitions, wipe):
    db = database(kind, partitions=partitions)
    Client, Order = shop(db)
    Client(id=1).save()
    Order(id=1, clientid=1).save()
    assert Client.find().join(Order).count() == 1
    db.server.call(*(["FLUSHALL"] if wipe == "flush" else ["DEL", *db.keys()]))  # the server is this test's own
    assert Client.find().left_join(Order).all() == []
    with pytest.raises(ForeignKeyError):
        Order(id=2, clientid=1).save()
    Client(id=1).save()
    Order(id=2, clientid=1).save()
    with pytest.raises(ForeignKeyError):
        Client.delete(1)
    assert rlj_om.check(Client, Order) == []


@pytest.mark.parametrize(("backend", "count"), [("search", 1), ("buckets", 1), ("buckets", 3)])
def test_rows_that_have_lost_their_record_are_found_again(database, backend, count):
    db = database("modules", backend=backend)

    class User(db.base(), index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)

        class Meta:
            partitions = count
            unique_together = [("id", "name")] if count > 1 else [("name",)]

    User.add([User(id=n, name=f"n{n}") for n in range(9)])
    db.server.call("DEL", *(key for key in db.keys() if "rlj:meta" in key or ":name_" in key))  # noqa: SIM118
    with rlj_om.connected(db.url):
        assert User.find(User.name.startswith("n")).count() == 9
        assert record_of(db, User)["backend"] == backend
        assert rlj_om.migrate(User)
        assert rlj_om.check(User) == []
        if count == 1:
            with pytest.raises(UniqueError):
                User(id=50, name="n1").save()


def test_a_user_who_may_only_read_sees_a_new_table_as_empty_and_then_its_rows(lone):
    Client, _ = shop(lone)
    rules = ["on", ">secret", "~*", "+@all", "-@write", *(["-FT.CREATE"] if lone.backend == "search" else [])]
    lone.server.call("ACL", "SETUSER", "reader", *rules)
    with rlj_om.connected(lone.url.replace("//", "//reader:secret@")):
        assert Client.find().all() == []
        with rlj_om.connected(lone.url):
            Client(id=1).save()
        assert Client.find().count() == 1
    assert record_of(lone, Client)["backend"] == lone.backend
