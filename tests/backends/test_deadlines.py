"""A time to live that another library gives a row never makes an index answer wrongly, nor slowly for ever."""

import time

import pytest

import rlj_om
from rlj_om import Field, HashModel, Rollup, func
from tests.support import servers
from tests.support.databases import Database
from tests.support.lookup_tables import ids, model

ROWS = 300


def filled(db):
    db.server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)  # as on a server with so many keys that it takes minutes
    Row = model(db, db.base(), meta={"rollups": [Rollup(by="level")]}, level=(int, Field(index=True)))
    Row.add([Row(id=n, level=n % 2) for n in range(ROWS)])
    return Row


def questions(Row):
    return [
        Row.find().count,
        Row.find(Row.level == 1).count,
        lambda: ids(Row.find().sort_by("id").offset(250).limit(1)),
        lambda: sorted(Row.find().group_by(Row.level).select(Row.level, func.count())),
    ]


WHOLE = [300, 150, [250], [(0, 150), (1, 150)]]
WITHOUT_ROW_1 = [299, 149, [251], [(0, 150), (1, 149)]]


def answers(Row):
    return [question() for question in questions(Row)]


@pytest.mark.parametrize("first", range(4))
@pytest.mark.parametrize("way", ["PEXPIRE", "PEXPIREAT", "reset", "seen by a survey", "removed", "shortened"])
def test_a_row_that_another_library_let_expire_is_not_counted(empty_search, way, first):
    Row, call = filled(empty_search), empty_search.server.call
    name = Row.make_primary_key(1)
    if first % 2:
        call("SET", "session", "", "EX", 600)
    if way == "shortened":
        Row.get(1).expire(600)
    assert answers(Row) == WHOLE
    if way == "PEXPIREAT":
        call("PEXPIREAT", name, int(time.time() * 1000) + 20)
    else:
        call("PEXPIRE", name, 20)
    if way == "reset":
        call("CONFIG", "RESETSTAT")
    if way in ("seen by a survey", "removed"):
        Row.find().count()
    time.sleep(0.025)
    if way == "removed":
        assert not call("EXISTS", name)
    assert questions(Row)[first]() == WITHOUT_ROW_1[first]
    assert answers(Row) == WITHOUT_ROW_1


@pytest.mark.parametrize("way", ["EXPIRETIME", "count lost", "RENAME", "RENAMENX", "COPY", "MOVE", "reset again"])
def test_no_mix_of_commands_hides_a_deadline(empty_search, way):
    Row, call = filled(empty_search), empty_search.server.call
    name = Row.make_primary_key(1)
    spare, text = name if way == "MOVE" else "spare", call("JSON.GET", name)
    call("SET", "session", "", "EX", 600)
    with empty_search.client() as client, empty_search.client() as elsewhere:
        elsewhere.execute_command("SELECT", int(way == "MOVE"))
        elsewhere.execute_command("JSON.SET", spare, "$", text)
        elsewhere.pexpire(spare, 300)
        if way == "reset again":
            call("CONFIG", "RESETSTAT")
        assert answers(Row) == WHOLE
        together = client.pipeline()
        if way in ("RENAMENX", "MOVE"):
            together.delete(name)
        if way in ("RENAME", "RENAMENX", "COPY"):
            together.execute_command(way, spare, name, *["REPLACE"] * (way == "COPY"))
        elif way != "MOVE":
            together.pexpireat(name, int(time.time() * 1000) + 20).expiretime("session")
        together.execute(raise_on_error=False)  # a machine that is slow enough has let the spare key expire
        if way == "MOVE":
            elsewhere.move(name, 0)
        elif way == "count lost":
            client.delete("rlj:deadlines")
        elif way == "reset again":
            call("CONFIG", "RESETSTAT")
        if client.pexpiretime(name) == -1:
            client.delete(name)
        time.sleep(max(0, client.pttl(name)) / 1000 + 0.005)
    assert answers(Row) == WITHOUT_ROW_1


@pytest.mark.parametrize("surveyed", [False, True])
def test_nor_a_field_of_a_hash(search_db, surveyed):
    meta = {"global_key_prefix": search_db.prefix, "rollups": [Rollup(sum="level")]}
    Row = model(search_db, HashModel, meta=meta, level=(int | None, Field(default=None, index=True)))
    Row.add([Row(id=n, level=n) for n in range(10)])
    total, high = Row.find().select(func.sum(Row.level)), Row.find(Row.level > 5)
    assert (total.all(), high.count()) == ([(45,)], 4)
    with search_db.client() as client:
        client.hpexpire(Row.make_primary_key(9), 20, "level")
    if surveyed:
        total.all()
    time.sleep(0.025)
    for _ in range(2):
        assert (total.all(), high.count(), ids(high.sort_by("-level").limit(1))) == ([(36,)], 3, [8])


def test_nor_after_a_restart(tmp_path):
    options = ("--enable-debug-command", "local", "--hz", "1")
    with servers.start("modules", *options, path=tmp_path) as server, rlj_om.connected(server.url):
        Row = filled(Database(server.url, server, False, 1))
        server.call("SET", "session", "", "EX", 600)
        assert answers(Row) == WHOLE
        server.call("PEXPIRE", Row.make_primary_key(1), 600)
        ends = time.monotonic() + 0.605
        server.restart()
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        time.sleep(max(0, ends - time.monotonic()))
        assert answers(Row) == WITHOUT_ROW_1


def test_a_shared_server_costs_a_survey_and_no_rows(empty_search, traffic, monkeypatch):
    monkeypatch.setattr("rlj_om.read.survey.ROWS_PER_SCRIPT", 70)
    Row, call = filled(empty_search), empty_search.server.call
    call("SET", "session", "")
    call("EXPIRE", "session", 600)
    assert (Row.find().count(), traffic.rows) == (ROWS, 0)

    Row.get(1).expire(600)
    Row.add([Row(id=n, level=0) for n in range(ROWS, 4 * ROWS)])  # enough to give the log a new deadline
    Row.find(Row.id >= ROWS).delete()
    call("SET", "page", "", "PX", 5000)
    traffic.scripts = traffic.rows = 0
    assert (answers(Row), traffic.scripts, traffic.rows) == (WHOLE, 4, 1)


def test_a_survey_outlasts_expire_for_the_second_that_it_takes(empty_search):
    Row, call = filled(empty_search), empty_search.server.call
    call("SET", "session", "", "EX", 600)
    assert answers(Row) == WHOLE
    call("EXPIRE", Row.make_primary_key(1), 1)
    ends = time.monotonic() + 1.005
    while (count := Row.find().count()) == ROWS and time.monotonic() < ends:
        time.sleep(0.1)
    assert (count if count < ROWS else Row.find().count()) == ROWS - 1
