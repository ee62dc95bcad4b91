"""A time to live that another library gives a row never makes an index answer wrongly."""

import time

import pytest

import rlj_om
from rlj_om import Field, HashModel, Rollup, func
from tests.support import servers
from tests.support.databases import Database
from tests.support.lookup_tables import ids, model

ROWS = 300


def filled(db, rows=ROWS, **fields):
    db.server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)  # as on a server with so many keys that it takes minutes
    Row = model(db, db.base(), meta={"rollups": [Rollup(by="level")]}, level=(int, Field(index=True)), **fields)
    Row.add([Row(id=n, level=n % 2) for n in range(rows)])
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
@pytest.mark.parametrize("way", ["PEXPIRE", "PEXPIREAT", "removed", "shortened"])
def test_a_row_that_another_library_let_expire_is_not_counted(empty_search, way, first):
    Row, call = filled(empty_search), empty_search.server.call
    name = Row.make_primary_key(1)
    if way == "shortened":
        Row.get(1).expire(600)
    assert answers(Row) == WHOLE
    if way == "PEXPIREAT":
        call("PEXPIREAT", name, int(time.time() * 1000) + 20)
    else:
        call("PEXPIRE", name, 20)
    time.sleep(0.025)
    if way == "removed":
        assert not call("EXISTS", name)
    assert questions(Row)[first]() == WITHOUT_ROW_1[first]
    assert answers(Row) == WITHOUT_ROW_1


def test_nor_a_field_of_a_hash(search_db):
    meta = {"global_key_prefix": search_db.prefix, "rollups": [Rollup(sum="level")]}
    Row = model(search_db, HashModel, meta=meta, level=(int | None, Field(default=None, index=True)))
    Row.add([Row(id=n, level=n) for n in range(10)])
    total, high = Row.find().select(func.sum(Row.level)), Row.find(Row.level > 5)
    assert (total.all(), high.count()) == ([(45,)], 4)
    with search_db.client() as client:
        client.hpexpire(Row.make_primary_key(9), 20, "level")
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


def test_indexes_answer_beside_a_cache_for_a_user_who_may_not_run_info(empty_search, traffic):
    Row, server = filled(empty_search), empty_search.server
    server.call("ACL", "SETUSER", "cloud", "on", ">secret", "~*", "+@all", "-info")
    try:
        with rlj_om.using(server.url.replace("//", "//cloud:secret@")):
            for _ in range(2):
                server.call("INCR", "limiter")
                server.call("PEXPIRE", "limiter", 60_000)
                traffic.rows = 0
                assert (answers(Row), traffic.rows) == (WHOLE, 1)
    finally:
        server.call("ACL", "DELUSER", "cloud")


def test_a_count_asks_only_for_the_rows_that_it_counts(empty_search):
    Row, server = filled(empty_search), empty_search.server
    Row.add([Row(id=ROWS + n, level=7) for n in range(5)])
    for few in (Row.find(Row.level == 7).count, lambda: Row.find().sort_by("id").page(5, 1)):
        few()
        server.call("CONFIG", "RESETSTAT")
        few()
        with server.client() as client:
            assert 5 <= client.info("stats")["keyspace_hits"] < 30


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("gone", [0, 1, ROWS - 2, ROWS - 1])
def test_a_page_among_ties_skips_no_row_that_is_gone(empty_search, descending, gone):
    Row = filled(empty_search)
    empty_search.server.call("PEXPIRE", Row.make_primary_key(gone), 1)
    time.sleep(0.003)
    expected = sorted(set(range(ROWS)) - {gone}, key=lambda n: (-(n % 2) if descending else n % 2, n))
    assert ids(Row.find().sort_by("-level" if descending else "level", "id").page(170, 3)) == expected[170:173]


def test_more_rows_than_one_script_confirms_take_several_steps(empty_search, traffic):
    rows = 10_100
    Row = filled(empty_search, rows, open=(bool, Field(default=True, index=True)))
    by_level = Row.find().group_by(Row.level).select(Row.level, func.count())
    totals = [
        Row.find().count,
        Row.find(Row.level >= 0).count,
        Row.find(Row.open == True).count,
        lambda: sum(count for _, count in by_level.all()),
    ]
    assert ([total() for total in totals], traffic.rows) == ([rows] * 4, 0)
    last = Row.make_primary_key(rows - 1)
    text = empty_search.server.call("JSON.GET", last)
    for total in totals:
        empty_search.server.call("JSON.SET", last, "$", text)
        empty_search.server.call("PEXPIRE", last, 1)
        time.sleep(0.003)
        assert total() == rows - 1
