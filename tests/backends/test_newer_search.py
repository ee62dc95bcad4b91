"""Where Redis 8's own search engine differs. It has no build to run here, so a real server's replies are rewritten:
in the proxy for the client, and by a function put in front of the scripts for them.
"""

import logging

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, SchemaError, ServerError, func
from rlj_om.scripts import generated, sources
from rlj_om.wire.server import Script, Server
from tests.support.maintenance import model, prefix_of, put_json, record_of
from tests.support.proxy import proxy

REWRITING = """
local real = redis
local redis = setmetatable({ pcall = function(command, ...)
  local reply = real.pcall(command, ...)
  local query = command == 'FT.SEARCH' or command == 'FT.AGGREGATE'
  if command:sub(1, 3) == 'FT.' and real.call('EXISTS', 'rewriting') == 1 then %s end
  return reply
end }, { __index = real })
"""
ABANDONED = """if command == 'FT.INFO' then
  table.insert(reply, 1, { 'background indexing status', 'OOM failure' })
  table.insert(reply, 1, 'Index Errors')
end"""
EMPTY = "if query then return { 0 } end"
FAILING = "if query then return { err = 'Not enough memory available to execute the query' } end"
WORKERS = "if query then return { err = 'ERR Blocking module command called from Lua script' } end"


@pytest.fixture
def rewriting(modules, monkeypatch):
    """Has the scripts see other replies, for as long as the key `rewriting` exists."""

    def start(lua):
        def rewritten(script):
            flags, body = script.source.removeprefix("#!lua flags=").split("\n", 1)
            return Script(REWRITING % lua + body, flags)

        def table_script(*arguments, generate=generated.table_script):
            script, *layout = generate(*arguments)
            return rewritten(script), *layout

        monkeypatch.setattr(generated, "table_script", table_script)
        for script in (item for item in vars(sources).values() if isinstance(item, Script)):
            for name, value in vars(rewritten(script)).items():
                monkeypatch.setattr(script, name, value)
        never = property(lambda _: False, lambda *_: None)  # as a newer engine's FT.INFO would tell the client
        monkeypatch.setattr(Server, "is_empty_search_sure", never, raising=False)
        modules.server.call("SET", "rewriting", 1)

    return start


def shop(db, **foreign_key):
    Base = db.base()
    Client = model(Base, "Client", name=(str, Field(unique=True)))
    clientid = Field(foreign_key=Client.id, **foreign_key)
    Order = model(Base, "Order", clientid=(int, clientid), size=(int, Field(index=True)))
    Client.add([Client(id=n, name=f"n{n}") for n in range(4)])
    Order.add([Order(id=n, clientid=n % 3, size=n % 2) for n in range(9)])
    return Client, Order


def abandoning(reply):
    return reply.replace(b"last indexing error key", b"background indexing status").replace(
        b"$23\r\nback", b"$26\r\nback"
    )


def test_an_index_whose_scan_is_abandoned_is_never_used(modules):
    Base = modules.base()
    Old, New = (model(Base, size=(int, Field(unique=unique))) for unique in (False, True))
    Old(id=1, size=1).save()
    before = record_of(modules, Old)["search"]
    with proxy(modules.server, delay=0) as relay, rlj_om.connected(relay.url):
        relay.rewrite = abandoning
        for use in (lambda: rlj_om.migrate(New), model(Base, "Other").find().all):
            with pytest.raises(ServerError, match=r"gave up building.*Raise maxmemory"):
                use()
    assert modules.server.call("FT._LIST") == [before] == [record_of(modules, Old)["search"]]
    rlj_om.migrate(New)
    assert New.find(New.size == 1).count() == 1


def test_an_index_that_another_process_left_abandoned_is_built_again(modules, rewriting):
    Client, Order = shop(modules)
    rewriting(ABANDONED)
    seen = []

    def abandoned_until_dropped(reply):
        seen.append(b"Index Errors" in reply)
        if not seen[-1] or sum(seen) > 1:
            return reply
        modules.server.call("DEL", "rewriting")
        return abandoning(reply)

    with proxy(modules.server, delay=0) as relay, rlj_om.connected(relay.url):
        relay.rewrite = abandoned_until_dropped
        modules.server.call("CONFIG", "RESETSTAT")
        with pytest.raises(ForeignKeyError):
            Client.delete(1)
    assert "cmdstat_FT.DROPINDEX:calls=1," in modules.server.call("INFO", "commandstats")
    assert Order.find(Order.size == 1).count() == 4


@pytest.mark.parametrize("lua", [EMPTY, FAILING], ids=["return", "fail"])
def test_reads_and_deletes_work_when_a_full_server_answers_no_query(modules, rewriting, lua):
    Client, Order = shop(modules)
    put_json(modules, Order, 8, {"id": 8, "clientid": 2, "size": 7})
    put_json(modules, Order, 20, {"id": 20, "clientid": 0, "size": 1})
    queries = [
        Order.find(Order.size == 1).count,
        Order.find().count,
        Order.find(Order.size > 0).sort_by("-size", "id").limit(3).all,
        Client.find(Client.name == "n2").all,
        Client.find(Client.name == "nobody").exists,
        Client.find().left_join(Order).sort_by(Client.id, Order.id).all,
        Order.find().group_by(Order.size).select(Order.size, func.count()).sort_by("size").all,
    ]
    before = [query() for query in queries]
    rewriting(lua)
    modules.server.call("CONFIG", "SET", "maxmemory", 1)
    assert [query() for query in queries] == before
    with pytest.raises(ForeignKeyError):
        Client.delete(1)
    assert Client.delete(3) == 1 and Order.find(Order.size == 1).delete() == 5


@pytest.mark.parametrize("lua", [EMPTY, FAILING], ids=["return", "fail"])
def test_a_cascade_reaches_every_child_when_a_full_server_answers_no_query(modules, rewriting, lua):
    Client, Order = shop(modules, on_delete="cascade")
    rewriting(lua)
    modules.server.call("CONFIG", "SET", "maxmemory", 1)
    assert Client.delete(1) == 1 and Client.delete_many([2, 3]) == 2
    assert sorted(order.id for order in Order.find().all()) == [0, 3, 6]


def test_a_cascade_does_not_pass_over_a_child_that_the_index_has_dropped(modules):
    Client, Order = shop(modules, on_delete="cascade")
    put_json(modules, Order, 20, {"id": 20, "clientid": 1, "size": "large"})
    with pytest.raises(SchemaError, match="Order:20"):
        Client.delete(1)
    assert Client.get(1) and Order.get(4)


def test_a_server_with_room_is_not_asked_whether_it_answers(modules):
    Client, _ = shop(modules)
    Client(id=8, name="warm").save()
    modules.server.call("CONFIG", "RESETSTAT")
    Client(id=9, name="new").save()
    with modules.client() as client:
        calls = client.info("commandstats")
    assert sum(calls.get(f"cmdstat_FT.{name}", {}).get("calls", 0) for name in ("AGGREGATE", "SEARCH")) == 1


def test_a_server_with_search_workers_is_told_the_setting(modules, rewriting, caplog):
    _, Order = shop(modules)
    rewriting(WORKERS)
    with pytest.raises(ServerError, match="search-workers 0"):
        Order.find(Order.size == 1).all()
    with rlj_om.connected(modules.url, "search"), pytest.raises(SchemaError, match="search-workers 0"):
        shop(modules)
    with caplog.at_level(logging.WARNING):
        Client, _ = shop(modules)
    assert record_of(modules, Client)["backend"] == "buckets" and "search-workers 0" in caplog.text


def test_a_user_who_may_not_drop_an_index_is_told_what_is_left(modules):
    modules.server.call("ACL", "SETUSER", "default", "-FT.DROPINDEX", "-INFO")
    Base = modules.base()
    Old, New = (model(Base, size=(int, Field(unique=unique))) for unique in (False, True))
    Old(id=1, size=1).save()
    [probe] = [name for name in modules.server.call("FT._LIST") if "probe" in name]
    for use in (lambda: rlj_om.migrate(New), lambda: rlj_om.drop(New)):
        with pytest.raises(ServerError, match=r"\+ft.dropindex"):
            use()
    New(id=2, size=2).save()
    assert record_of(modules, New)["building"] == [] and New.find(New.size == 1).count() == 1
    modules.server.call("ACL", "SETUSER", "default", "+FT.DROPINDEX", "+INFO")
    rlj_om.migrate(New)
    assert set(modules.server.call("FT._LIST")) == {probe, record_of(modules, New)["search"]}


def test_an_index_whose_rows_have_all_just_expired_is_not_taken_for_a_full_server(modules, rewriting):
    modules.server.call("ACL", "SETUSER", "default", "-INFO")
    Thing = model(modules.base(), size=(int, Field(index=True)))
    Thing(id=1, size=1).save()
    rewriting(EMPTY)
    modules.server.call("PEXPIRE", prefix_of(Thing) + "1", 1)
    assert Thing.find(Thing.size == 2).all() == []
