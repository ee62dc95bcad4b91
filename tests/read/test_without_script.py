"""Small reads by plain commands, and scripts whose index is checked beside them, answer as the general read does."""

import asyncio
import json
import random
import time

import pytest

import rlj_om
from rlj_om import Field, SchemaError
from rlj_om.catalog import search_index
from rlj_om.read import without_script
from rlj_om.wire import server as wire_server
from tests.support.lookup_tables import id_set, ids, model
from tests.support.maintenance import record_of


@pytest.fixture(autouse=True)
def _no_scripts_by_the_clock(monkeypatch):
    monkeypatch.setattr(without_script, "SECONDS_BETWEEN_SCRIPTS", 3600)
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 3600)


@pytest.fixture
def plain_answers(monkeypatch):
    """For each attempt at plain commands, whether they answered."""
    outcomes = []

    def recording(*arguments, run=without_script.ScriptlessRead.run):
        found = yield from run(*arguments)
        outcomes.append(bool(found))
        return found

    monkeypatch.setattr(without_script.ScriptlessRead, "run", recording)
    return outcomes


def farms(db, **goat_fields):
    base = db.base()
    Farm = model(db, base, "Farm", meta={}, name=(str, Field(unique=True)))
    kg = (int, Field(default=0, index=True))
    Goat = model(
        db, base, "Goat", meta={}, farmid=(int, Field(foreign_key=Farm.id)), kg=kg, note=(str, ""), **goat_fields
    )
    Farm.add([Farm(id=n, name=f"farm {n}") for n in range(4)])
    Goat.add([Goat(id=n, farmid=n % 3, kg=n) for n in range(9)])
    return Farm, Goat


def queries(Farm, Goat, key):
    return [
        Farm.find(Farm.id == key),
        Farm.find(Farm.name == f"farm {key}"),
        Goat.find(Goat.farmid == key).sort_by("-id"),
        Farm.find(Farm.id == key).left_join(Goat).sort_by(Goat.id),
        Goat.find().sort_by("kg", "id").offset(key).limit(3),
    ]


def check(Farm, Goat, key):
    for query in queries(Farm, Goat, key):
        assert query.all() == list(query.stream())


def test_a_row_with_its_children_takes_no_script(db, plain_answers):
    Farm, Goat = farms(db)
    for key in (0, 1, 3, 7):
        query = Farm.find(Farm.id == key).left_join(Goat).sort_by(Goat.id)
        assert query.all() == asyncio.run(query.aall()) == list(query.stream())
    assert plain_answers == [True] * 7


def test_a_row_that_was_read_so_can_be_saved_in_one_trip(db, plain_answers):
    _, Goat = farms(db)
    for _ in range(2):
        goat = Goat.find(Goat.farmid == 1).first()
        goat.kg += 1
        with rlj_om.trace() as calls:
            goat.save()
    assert (plain_answers, calls[0].round_trips) == ([True], 1)


def test_drawn_writes(db, plain_answers):
    Farm, Goat = farms(db)
    chance = random.Random(3)
    for _ in range(40):
        key, way = chance.randrange(4), chance.choice(["small"] * 6 + ["large", "brief", "herd", "clear"])
        if way == "herd":
            Goat.add([Goat(id=100 + n, farmid=key) for n in range(260)])
        elif way == "clear":
            Goat.find(Goat.farmid == key).delete()
        else:
            goat = Goat(id=chance.randrange(20), farmid=key, kg=chance.randrange(5), note="x" * 500 * (way == "large"))
            goat.save(ttl=0.001 if way == "brief" else None)
            time.sleep(0.003 * (way == "brief"))
        check(Farm, Goat, chance.choice([key, 9]))
    assert set(plain_answers) == {True, False}


def test_attempts_stop_while_they_are_wasted(db, plain_answers):
    _, Goat = farms(db)
    Goat.add([Goat(id=100 + n, farmid=3) for n in range(260)])
    for key in [0] + [3] * 40:
        assert len(Goat.find(Goat.farmid == key).all()) == (260 if key else 3)
    assert 0 < len(plain_answers) <= 10


def test_wide_rows_are_left_to_the_script(search_db, plain_answers):
    _, Goat = farms(search_db)
    Goat(id=20, farmid=3, note="x" * 200_000).save()
    assert [ids(Goat.find(Goat.farmid == 3)) for _ in range(3)] == [[20]] * 3
    assert not plain_answers


def test_other_writers_rows_are_seen(search_db):
    Farm, Goat = farms(search_db)
    call = search_db.server.call
    writes = [
        ("JSON.SET", Goat.make_primary_key(20), "$", json.dumps({"id": 20, "farmid": 1, "kg": 0})),
        ("JSON.SET", Goat.make_primary_key(21), "$", json.dumps({"farmid": 1, "kg": 0})),  # it lacks its key
        ("DEL", Goat.make_primary_key(0)),
        ("JSON.SET", Goat.make_primary_key(1), "$", json.dumps({"id": 1, "farmid": 2, "kg": 50})),
        ("PEXPIRE", Goat.make_primary_key(4), 1),
    ]
    for write in writes:
        check(Farm, Goat, 1), check(Farm, Goat, 1)
        call(*write)
        time.sleep(0.003)
        check(Farm, Goat, 1)
        rlj_om.check(Goat, repair=True)
    assert id_set(Goat.find(Goat.farmid == 1)) == [7, 20, 21]


@pytest.mark.parametrize("number", [2, 3, 4])
def test_a_row_that_the_index_has_dropped_is_not_passed_over(search_db, number):
    Farm, Goat = farms(search_db)
    query = queries(Farm, Goat, 1)[number]
    query.all(), query.all(), query.all()
    search_db.server.call("JSON.SET", Goat.make_primary_key(20), "$", json.dumps({"id": 20, "farmid": 1, "kg": "a"}))
    with pytest.raises(SchemaError, match="20"):
        query.all()


def test_a_lost_index_is_built_again(search_db):
    Farm, Goat = farms(search_db)
    for number in range(1, 5):
        query = queries(Farm, Goat, 1)[number]
        expected = query.all()
        for table in (Farm, Goat):
            search_db.server.call("FT.DROPINDEX", record_of(search_db, table)["search"])
        assert query.all() == expected
        check(Farm, Goat, 1)


def test_an_empty_answer_of_a_newer_engine_is_left_to_the_script(search_db, plain_answers, monkeypatch):
    monkeypatch.setattr(search_index, "_BUILD_STATUS", b"indexing failures")  # which this engine does report
    monkeypatch.setattr(search_index, "_is_abandoned", lambda _: False)
    _, Goat = farms(search_db)
    assert [len(Goat.find(Goat.farmid == key).all()) for key in (0, 1, 3)] == [3, 3, 0]
    assert plain_answers == [True, False]


def test_a_user_who_may_not_run_multi_tries_it_once(search_db, plain_answers):
    Farm, Goat = farms(search_db)
    user, call = f"no-multi-{search_db.prefix}", search_db.server.call
    call("ACL", "SETUSER", user, "on", ">secret", "~*", "+@all", "-@transaction")
    try:
        with rlj_om.using(search_db.url.replace("//", f"//{user}:secret@")):
            for _ in range(4):
                assert id_set(Goat.find(Goat.farmid == 1)) == [1, 4, 7]
            check(Farm, Goat, 1)
    finally:
        call("ACL", "DELUSER", user)
    assert plain_answers == [False]
