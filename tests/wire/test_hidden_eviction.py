"""Hosts whose scripts may not call INFO, and hosts that tell nobody their eviction policy."""

import asyncio
import io

import pytest

import rlj_om
from rlj_om import Field, HashModel, NotFoundError, Rollup, ServerError, bulk
from rlj_om.wire import server as wire_server
from tests.support.hosts import shop, uses
from tests.support.maintenance import hash_base, model, prefix_of
from tests.support.proxy import proxy

# Under this name a script does not find it, and a client finds it only through a proxy that translates.
RENAMED = ("--rename-command", "INFO", "OFNI", "--rename-command", "CONFIG", "GIFNOC")


@pytest.fixture(autouse=True)
def _ask_at_every_call(monkeypatch):
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 0)


def deny(db, *commands):
    db.server.call("ACL", "SETUSER", "app", "on", ">word", "~*", "+@all", *(f"-{command}" for command in commands))
    return rlj_om.connected(db.url.replace("//", "//app:word@"))


def filled(db):
    Client, Order = shop(db)
    Client.add([Client(id=n, name=str(n)) for n in range(1, 6)])
    Order.add([Order(id=n, clientid=n % 5 + 1) for n in range(20)])
    return Client, Order


def assert_refused(Client, words):
    for use in uses(Client):
        with pytest.raises(ServerError, match=words):
            use()


def test_the_policy_is_read_from_the_settings_where_info_is_denied(lone):
    with deny(lone, "info"):
        Client, _ = filled(lone)
        lone.server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
        assert_refused(Client, "allkeys-lru")
        assert_refused(shop(lone)[0], "allkeys-lru")
        assert lone.keys() == []
        lone.server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
        assert Client.find().count() == 5


@pytest.mark.parametrize("kind", ["modules", "redis8"])
@pytest.mark.parametrize("tells_its_limit", [True, False])
def test_info_is_asked_outside_a_script_that_may_not_call_it(database, kind, tells_its_limit):
    db = database(kind, *RENAMED)
    with proxy(db.server, delay=0) as between, rlj_om.connected(between.url):
        between.rewrite_request = lambda request: request.replace(b"*1\r\n$4\r\nINFO\r\n", b"*1\r\n$4\r\nOFNI\r\n")
        if not tells_its_limit:
            between.rewrite = lambda reply: reply.replace(b"\nmaxmemory:", b"\nnot_given:")
        Client, _ = filled(db)
        Client.get(1), Client(id=8, name="8").save()  # the server learns the scripts
        with rlj_om.trace() as calls:
            Client.get(1)
            Client(id=9, name="9").save()
        assert [call.round_trips for call in calls] == [2, 2]
        db.server.call("GIFNOC", "SET", "maxmemory", "100mb", "maxmemory-policy", "allkeys-lfu")
        assert_refused(Client, "allkeys-lfu")


def test_lost_rows_are_noticed_although_the_record_went_with_them(lone):
    with deny(lone, "info", "config"):
        _, Order = filled(lone)
        lone.server.call("DEL", *(Order.make_key(name) for name in ("rlj:meta", "rlj:rows", "3")))
        with pytest.raises(ServerError, match="of its rows"):
            Order.find().count()


def test_the_loss_of_any_one_key_raises_or_changes_no_answer(lone):
    with deny(lone, "info", "config"), lone.client() as client:
        Client, Order = filled(lone)
        questions = [
            Order.find().count,
            lambda: [row.id for row in Order.find().sort_by("id")],
            lambda: Order.get(3).clientid,
            lambda: sorted(row.id for row in asyncio.run(Order.find(Order.clientid == 2).aall())),
            lambda: sorted((one.id, other.id) for one, other in Client.find().join(Order)),
            lambda: [row.id for row in Client.find().sort_by("name").limit(3)],
            lambda: Client.find(Client.name == "3").first().id,
        ]
        answers, refusals = [ask() for ask in questions], 0
        for key in [key for key in lone.keys() if not key.endswith("rlj:meta")]:  # noqa: SIM118
            saved = client.dump(key)
            client.delete(key)
            for ask, answer in zip(questions, answers, strict=True):
                try:
                    assert ask() == answer, key
                except ServerError as error:
                    assert "may be evicting" in str(error)
                    refusals += 1
            client.restore(key, 0, saved)
        assert refusals and [ask() for ask in questions] == answers


def test_a_repair_rebuilds_an_index_that_was_lost(lone):
    with deny(lone, "info", "config"):
        Client, _ = filled(lone)
        for key in [key for key in lone.keys() if ":rlj:index:" in key or ":rlj:sorted:" in key]:  # noqa: SIM118
            lone.server.call("DEL", key)
        with pytest.raises(ServerError, match="has lost its index"):
            Client.find().all()
        rlj_om.check(Client, repair=True)
        assert [client.id for client in Client.find().sort_by("name")] == [1, 2, 3, 4, 5]


def test_rows_that_expire_or_are_deleted_are_no_loss_and_a_repair_accepts_one(modules):
    class Note(HashModel, index=True):
        id: int = Field(primary_key=True)
        text: str = Field(index=True)

    with deny(modules, "info", "config"):
        Note.add([Note(id=n, text="a") for n in range(4)])
        Note.delete(0)
        Note(id=1, text="b").save(force=True, ttl=600)
        modules.server.call("DEL", Note.make_primary_key(1))  # as a volatile-* policy may
        assert Note.find().count() == 2
        modules.server.call("DEL", Note.make_primary_key(2))
        with pytest.raises(ServerError, match="lost 1 of its rows"):
            Note.get(2)
        rlj_om.check(Note, repair=True)
        assert [note.id for note in Note.find()] == [3]
        with pytest.raises(NotFoundError):
            Note.get(2)


def test_every_write_looks_for_lost_keys_where_the_policy_is_unknown(lone, monkeypatch):
    with deny(lone, "info", "config"):

        class Member(lone.base()):
            id: int = Field(primary_key=True)
            email: str = Field(unique=True)

        Member(id=1, email="a").save()
        monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 600)
        Member(id=2, email="b").save()
        lone.server.call("DEL", *(key for key in lone.keys() if ":rlj:index:" in key or ":rlj:sorted:" in key))  # noqa: SIM118
        with pytest.raises(ServerError, match="may be evicting"):
            Member(id=3, email="a").save()


def with_sparse_indexes(Base, **fields):
    settings = {"no_overlap": [("start", "end")], "unique_together": [("start", "seat")], "rollups": [Rollup(by="day")]}
    numbers = dict.fromkeys(["start", "end", "seat"], (int | None, None))
    texts = {"text": (str, Field("", full_text_search=True)), "items": (str, Field("", index=True, separator=","))}
    return model(Base, meta=settings | {"model_key_prefix": "talk"}, day=(int, 0), **numbers, **texts, **fields)


@pytest.mark.parametrize("hashes", [False, True])
def test_the_loss_of_any_kind_of_index_is_noticed_and_repaired(lone, hashes):
    with deny(lone, "info", "config"):
        Base, tags = lone.base(), {} if hashes else {"tags": (list[str], Field([], index=True))}
        Talk = with_sparse_indexes(hash_base(lone) if hashes else Base, **tags)
        Talk.add([Talk(id=n, text="...", items=",") for n in range(5)])  # which leave those indexes empty
        Talk(id=9, text="a word", items="a,b", start=1, end=2, seat=3, **{name: ["x"] for name in tags}).save()
        indexes = [key for key in lone.keys() if ":rlj:index:" in key or ":rlj:sorted:" in key]  # noqa: SIM118
        assert len(indexes) >= 8
        for key in indexes:
            lone.server.call("DEL", key)
            with pytest.raises(ServerError, match="has lost its index"):
                Talk.find().search("word").all()
            rlj_om.check(Talk, repair=True)
            assert Talk.find().search("word").count() == 1 and rlj_om.check(Talk) == [], key
        assert Talk.delete(9) == 1 and Talk.find().count() == 5


@pytest.mark.parametrize("settings", [{}, {"model_key_prefix": "thing"}])
def test_the_loss_of_a_whole_table_is_noticed_until_it_is_dropped_or_restored(lone, settings):
    with deny(lone, "info", "config"):
        Thing = model(lone.base(), meta=settings)
        Thing.create(id=1)
        bulk.dump(backup := io.BytesIO(), Thing)
        for recover, rows in (
            (lambda: bulk.restore(io.BytesIO(backup.getvalue()), Thing), 1),
            (lambda: rlj_om.drop(Thing), 0),
        ):
            lone.server.call("DEL", *(key for key in lone.keys() if key.startswith(prefix_of(Thing))))  # noqa: SIM118
            for use in (Thing.find().count, lambda: Thing.get(1), Thing(id=2).save):
                with pytest.raises(ServerError, match="all of its rows"):
                    use()
            recover()
            assert Thing.find().count() == rows
