"""Once a shared table's deadlines are watched, indexes answer without asking for each row, and are still exact."""

import asyncio
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from uuid import UUID

import pytest

import rlj_om
from rlj_om import Field, HashModel, Rollup, func
from rlj_om.api.connection import shared_catalog
from rlj_om.api.expressions.sources import table_of
from rlj_om.read import deadline_watch
from rlj_om.wire.drivers import run
from tests.support.lookup_tables import ids, model
from tests.support.servers import wait_until

ROWS = 600


@pytest.fixture
def db(empty_search, monkeypatch):
    empty_search.server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)  # as on a server with so many keys that it takes minutes
    monkeypatch.setattr(deadline_watch, "LEAST_ROWS_TO_START", ROWS)
    yield empty_search
    for watch in list(deadline_watch._open_watches.values()):
        watch.end()


def filled(db, hashes=False):
    meta = {"global_key_prefix": db.prefix, "rollups": [Rollup(by="level")]}
    base = db.base()
    Row = model(db, HashModel if hashes else base, meta=meta, level=(int | None, Field(default=None, index=True)))
    Row.add([Row(id=n, level=n % 2) for n in range(ROWS)])
    return Row


def questions(Row):
    return [
        Row.find().count,
        Row.find(Row.level == 1).count,
        Row.find(Row.level > 0).count,
        lambda: ids(Row.find().sort_by("id").page(400, 1)),
        lambda: ids(Row.find().sort_by("-id").page(400, 1)),
        lambda: dict(Row.find().group_by(Row.level).select(Row.level, func.count())),
    ]


def expected(levels):
    keys, values = sorted(levels), list(levels.values())
    by_level = {level: values.count(level) for level in values}
    return [len(keys), by_level[1], by_level[1], [keys[400]], [keys[-401]], by_level]


def answers(Row):
    return [question() for question in questions(Row)]


def keys_asked_for(db, call):
    db.server.call("CONFIG", "RESETSTAT")
    call()
    with db.client() as client:
        return client.info("stats")["keyspace_hits"]


def watched(db, Row):
    """Count until the server is no longer asked for each row."""
    assert any(keys_asked_for(db, Row.find().count) < 50 for _ in range(8))
    return {n: n % 2 for n in range(ROWS)}


def expire(db, name):
    db.server.call("PEXPIRE", name, 1)
    time.sleep(0.003)


def trackers(db):
    return [line for line in db.server.call("CLIENT", "LIST", "TYPE", "pubsub").splitlines() if line]


@pytest.mark.parametrize("hashes", [False, True])
def test_answers_ask_only_for_the_rows_that_have_changed(db, hashes):
    Row = filled(db, hashes)
    levels = watched(db, Row)
    for n, question in enumerate(questions(Row)):
        Row(id=ROWS + n, level=1).save(ttl=600)
        Row.delete(n)
        db.server.call("PEXPIRE", Row.make_primary_key(100 + n), 600_000)
        db.server.call("SET", "limiter", 1, "EX", 60)
        levels[ROWS + n] = 1
        del levels[n]
        assert keys_asked_for(db, question) < 100
        assert question() == expected(levels)[n]
    assert asyncio.run(Row.find().acount()) == ROWS


@pytest.mark.parametrize("first", range(6))
@pytest.mark.parametrize("way", ["now", "set before the watch", "set earlier", "new row", "connection lost"])
def test_a_row_that_another_library_let_expire_is_not_counted(db, way, first):
    Row = filled(db)
    name = Row.make_primary_key(301)
    if way == "set before the watch":
        db.server.call("PEXPIRE", name, 100)
        for _ in range(4):
            Row.find().count()
        levels = {n: n % 2 for n in range(ROWS)}
    else:
        levels = watched(db, Row)
    if way == "new row":
        Row.delete(301)
        Row.find().count()
        Row(id=301, level=1).save()
    elif way == "connection lost":
        db.server.call("CLIENT", "KILL", "TYPE", "pubsub")
    if way == "set earlier":
        db.server.call("PEXPIRE", name, 100)
        Row.find().count()
    if way.startswith("set"):
        time.sleep(0.105)
    else:
        expire(db, name)
    del levels[301]
    assert questions(Row)[first]() == expected(levels)[first]
    assert answers(Row) == expected(levels)


def test_nor_another_librarys_own_row(db):
    Row = filled(db)
    watched(db, Row)
    db.server.call("JSON.SET", Row.make_primary_key(ROWS), "$", json.dumps({"id": ROWS, "level": 1}))
    assert keys_asked_for(db, Row.find().count) < 50
    assert Row.find().count() == ROWS + 1
    expire(db, Row.make_primary_key(ROWS))
    assert Row.find().count() == ROWS


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize("way", ["COPY", "RESTORE"])
def test_nor_a_row_of_ours_that_another_client_put_back(db, way, is_watched):
    Row = filled(db)
    rows = ROWS if is_watched else 10_500  # which are too many for RediSearch to name
    Row.add([Row(id=n) for n in range(ROWS, rows)])
    if is_watched:
        watched(db, Row)
    name = Row.make_primary_key(rows)
    if way == "COPY":
        db.server.call("COPY", Row.make_primary_key(1), name)
    else:
        Row(id=rows).save()
        with db.client() as client:
            dump = client.dump(name)
            Row.delete(rows)
            client.restore(name, 0, dump)
    expire(db, name)
    assert Row.find().count() == rows


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize("others", ["replaced", "deleted"])
def test_nor_when_another_library_has_also_changed_a_row(db, others, is_watched):
    Row = filled(db)
    rows = ROWS if is_watched else 10_500
    Row.add([Row(id=n, level=n % 2) for n in range(ROWS, rows)])
    if is_watched:
        watched(db, Row)
    levels = {n: n % 2 for n in range(rows)}
    if others == "replaced":
        db.server.call("JSON.SET", Row.make_primary_key(3), "$", json.dumps({"id": 3, "level": 1}))
    else:
        db.server.call("DEL", Row.make_primary_key(3))
        del levels[3]
    for question, answer in zip(questions(Row), expected(levels), strict=True):
        db.server.call("COPY", Row.make_primary_key(1), Row.make_primary_key(rows))
        expire(db, Row.make_primary_key(rows))
        assert question() == answer


def test_another_librarys_row_with_a_text_key_is_told_from_a_replaced_one(db):
    class Row(db.base()):
        name: str = Field(primary_key=True)

    Row.add([Row(name=f"n{n}") for n in range(ROWS)])
    watched(db, Row)
    db.server.call("JSON.SET", Row.make_primary_key("added"), "$", json.dumps({"name": "added"}))
    assert keys_asked_for(db, Row.find().count) < 50
    db.server.call("JSON.SET", Row.make_primary_key("n3"), "$", json.dumps({"name": "n3"}))
    db.server.call("COPY", Row.make_primary_key("n1"), Row.make_primary_key("copy"))
    expire(db, Row.make_primary_key("copy"))
    assert Row.find().count() == ROWS + 1


def test_nor_a_field_of_a_hash(db):
    Row = filled(db, hashes=True)
    levels = watched(db, Row)
    db.server.call("HPEXPIRE", Row.make_primary_key(1), 100, "FIELDS", 1, "level")
    Row.find().count()
    time.sleep(0.105)
    assert Row.find(Row.level == 1).count() == expected(levels)[1] - 1


def test_nor_one_whose_deadline_there_was_no_room_for(db, monkeypatch):
    monkeypatch.setattr(deadline_watch, "MOST_DEADLINES", 4)
    Row = filled(db)
    watched(db, Row)
    for key in range(5):
        db.server.call("PEXPIRE", Row.make_primary_key(key), 100)
    Row.find().count()
    for key in range(4):
        db.server.call("PERSIST", Row.make_primary_key(key))
    time.sleep(0.105)
    with db.client() as client:  # it is the deadlines that PERSIST came too late for, if any, that count
        counted, left = Row.find().count(), client.exists(*map(Row.make_primary_key, range(5)))
    assert counted == ROWS - 5 + left < ROWS


class Colour(Enum):
    RED = "r"


@pytest.mark.parametrize(
    "key",
    [
        *(-7, "a b", "rlj:meta", "nul\0", "", 1.5, Decimal("1.50"), True, b"\xff", UUID(int=7), Colour.RED),
        *(date(2024, 2, 29), datetime(2024, 1, 1, 9, 0, 0, 1, tzinfo=UTC), timedelta(-3, 5, 1), time_of_day(9, 30)),
        IPv4Address("10.0.0.9"),
    ],
    ids=repr,
)
def test_a_changed_key_is_traced_to_its_row(search_db, key):
    Row = model(search_db, search_db.base(), id=(type(key), Field(primary_key=True)))
    row = Row(id=key).save()
    table = table_of(Row)
    store = run(shared_catalog([table]).bind(table))
    with search_db.client() as client:
        [member] = client.zrange(store.home_prefix + store.shards[0].wire["key_set"], 0, -1)
    assert store.key_set_member(row.key().encode()) == member
    assert store.key_set_member(f"{store.home_prefix}rlj:meta".encode()) is None


def test_drawn_writes_and_deadlines(db):
    Row, chance = filled(db), random.Random(1)
    levels = watched(db, Row)
    for _ in range(60):
        key, way = chance.randrange(ROWS + 50), chance.choice(["save"] * 4 + ["delete", "lasting", "ours", "theirs"])
        if way == "save":
            levels[key] = Row(id=key, level=chance.randrange(2)).save().level
        elif way == "lasting":
            db.server.call("PEXPIRE", Row.make_primary_key(key), 600_000)
        elif levels.pop(key, None) is None:
            continue
        elif way == "delete":
            Row.delete(key)
        elif way == "ours":
            Row.get(key).expire(0.001)
            time.sleep(0.003)
        else:
            expire(db, Row.make_primary_key(key))
        number = chance.randrange(6)
        assert questions(Row)[number]() == expected(levels)[number]
        if way == "theirs":
            rlj_om.check(Row, repair=True)
            watched(db, Row)


def test_threads_and_tasks_share_a_watch_beside_a_writer(db):
    Row = filled(db)
    watched(db, Row)

    def move_rows():
        for key in range(40):
            with rlj_om.transaction():
                Row.delete(key)
                Row(id=ROWS + key, level=key % 2).save()

    async def count_in_tasks():
        return await asyncio.gather(*(Row.find().acount() for _ in range(8)))

    with ThreadPoolExecutor(5) as pool:

        def counts():
            jobs = [pool.submit(copy_context().run, Row.find().count) for _ in range(24)]
            return {*asyncio.run(count_in_tasks()), *(job.result() for job in jobs)}

        writing = pool.submit(copy_context().run, move_rows)
        assert counts() == {ROWS}
        writing.result()
        expire(db, Row.make_primary_key(100))
        assert counts() == {ROWS - 1}


@pytest.mark.parametrize("why", ["idle", "writes", "flush"])
def test_a_watch_that_does_not_pay_closes_its_connection(db, monkeypatch, why):
    Row = filled(db)
    wait_until(lambda: not trackers(db), "earlier watches to close")
    watched(db, Row)
    assert len(trackers(db)) == 1
    if why == "idle":
        monkeypatch.setattr(deadline_watch, "IDLE_SECONDS", 0)
    elif why == "writes":
        Row.find().update(level=3)
    else:
        db.server.call("FLUSHALL")
    wait_until(lambda: not trackers(db), "the watch to close")


@pytest.mark.parametrize("denied", ["-client|tracking", "resetchannels", "-pexpiretime"])
def test_a_user_who_may_not_watch_gets_the_same_answers(db, denied):
    Row = filled(db)
    db.server.call("ACL", "SETUSER", "cloud", "on", ">secret", "~*", "&*", "+@all", denied)
    try:
        with rlj_om.using(db.server.url.replace("//", "//cloud:secret@")):
            assert [Row.find().count() for _ in range(5)] == [ROWS] * 5
            expire(db, Row.make_primary_key(1))
            assert Row.find().count() == ROWS - 1
    finally:
        db.server.call("ACL", "DELUSER", "cloud")
