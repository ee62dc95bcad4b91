"""A cached table notices that another library has written it, in spite of Meta.exclusive."""

import time
from datetime import datetime
from decimal import Decimal
from random import Random

import pytest

import rlj_om
from rlj_om import Cache, Field, HashModel
from tests.backends.test_exclusive import store_foreign_row
from tests.support.cached_shop import HOUR
from tests.support.lookup_tables import model


def cached_table(db, name, lag, hashes=False, **fields):
    base = db.base()
    meta = {"global_key_prefix": db.prefix, "exclusive": True, "cache": Cache(max_lag=lag)}
    Row = model(db, HashModel if hashes else base, name, meta=meta, level=(int, Field(index=True)), **fields)
    Row.add([Row(id=n, level=0) for n in range(3)])
    assert levels(Row) == levels(Row) == {0: 0, 1: 0, 2: 0}
    return Row


def levels(Row):
    return {row.id: row.level for row in Row.find()}


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("lag", [0, HOUR])
def test_each_kind_of_foreign_write_sends_reads_to_the_server(search_db, lag, caplog):
    writes = [(hashes, key, level) for hashes in (False, True) for key, level in ((3, 1), (2, 1), (2, None))]
    tables = [cached_table(search_db, f"Row{n}", lag, hashes) for n, (hashes, _, _) in enumerate(writes)]
    for Row, (_, key, level) in zip(tables, writes, strict=True):
        if level is None:
            search_db.server.call("DEL", Row.make_primary_key(key))
        else:
            store_foreign_row(search_db, Row, key, level)
    for Row, (_, key, level) in zip(tables, writes, strict=True):
        wait_until(lambda: levels(Row).get(key) == level)  # noqa: B023
        store_foreign_row(search_db, Row, 100, 7)
        assert Row.get(100).level == levels(Row)[100] == 7
        assert f"{Row.__name__} has Meta.exclusive" in caplog.text


@pytest.mark.parametrize("hashes", [False, True])
def test_a_change_in_place_and_a_delete_show_in_the_next_read(search_db, hashes):
    Row = cached_table(search_db, "Row", 0, hashes)
    for level in (5, 6, 7):
        command = ("HSET", "level") if hashes else ("JSON.SET", "$.level")
        search_db.server.call(command[0], Row.make_primary_key(1), command[1], level)
        if level == 6:  # our own writes must not hide it
            Row.create(id=9, level=0).delete()
            Row.get(0).update(level=0)
        assert Row.get(1).level == levels(Row)[1] == level
    search_db.server.call("DEL", Row.make_primary_key(2))
    assert levels(Row) == {0: 0, 1: 7}


@pytest.mark.parametrize("hashes", [False, True])
def test_our_own_writes_are_not_taken_for_another_librarys(search_db, hashes, caplog):
    caplog.set_level("INFO", "rlj_om.cache")
    Row, random = cached_table(search_db, "Row", 0, hashes), Random(1)
    writes = [
        lambda key: Row.upsert(Row(id=key, level=random.randrange(3))),
        lambda key: Row(id=key, level=1).save(force=True, ttl=HOUR),
        lambda key: Row.find(Row.id <= key).update(level=Row.level + 1),
        lambda key: [row.persist() for row in Row.find(Row.id == key)],
        lambda key: Row.delete(key),
    ]
    for _ in range(60):
        random.choice(writes)(random.randrange(4))
        if random.random() < 0.3:
            assert levels(Row) == rlj_om.atomic(levels)(Row)
    assert "missed" not in caplog.text


@pytest.mark.parametrize("hashes", [False, True])
def test_no_write_of_ours_hides_another_librarys(search_db, hashes, caplog):
    class Row(HashModel if hashes else search_db.base()):
        id: int = Field(primary_key=True)
        level: int | None = Field(None, index=True)
        note: str | None = None
        price: Decimal | None = None
        seen: datetime | None = None

        class Meta:
            global_key_prefix, exclusive, cache = search_db.prefix, True, Cache()

    caplog.set_level("INFO", "rlj_om.cache")
    random = Random(2)
    values = {
        "level": [1, 2],
        "note": ["", "a"],
        "price": [Decimal("1.10"), 2],
        "seen": [datetime(2020, 1, 1, 0, 0, 1)],
    }

    def drawn():
        return {name: random.choice([None, *values[name]]) for name in random.sample(sorted(values), 2)}

    writes = [
        lambda key: Row.upsert(Row(id=key, **drawn())),
        lambda key: Row(id=key, **drawn()).save(force=True, ttl=random.choice([None, HOUR])),
        lambda key: Row.find(Row.id <= key, Row.id > 0).update(**drawn()),
        lambda key: [row.update(**drawn()) for row in Row.find(Row.id == key)],
        lambda key: [row.expire(HOUR) for row in Row.find(Row.id == key)],
        lambda key: [row.persist() for row in Row.find(Row.id == key)],
        lambda key: Row.delete(key),
        rlj_om.atomic(lambda key: [(row.update(**drawn()), row.persist()) for row in Row.find(Row.id == key)]),
    ]
    Row.create(id=0, note="")
    for turn in range(120):
        Row.get(0)
        caplog.clear()
        for write in random.choices(writes, k=2):
            write(random.randint(1, 2))
        if turn % 2:
            command = ("HSET", "note", f"n{turn}") if hashes else ("JSON.SET", "$.note", f'"n{turn}"')
            search_db.server.call(command[0], Row.make_primary_key(0), *command[1:])
            assert Row.get(0).note == f"n{turn}"
        else:
            Row.get(0)
            assert "missed" not in caplog.text


def _replace_in_transaction(row):
    with rlj_om.transaction():
        row.delete()
        type(row).create(id=row.id)


def _let_changed_field_expire(row):
    row.note = "changed"
    row.save(field_expirations={"note": 0.001})
    time.sleep(0.003)


@pytest.mark.parametrize("ttl", [None, HOUR])
@pytest.mark.parametrize("write", [HashModel.persist, _replace_in_transaction, _let_changed_field_expire])
def test_nor_does_one_that_changes_a_hashs_time_to_live(search_db, write, ttl):
    search_db.base()
    meta = {"global_key_prefix": search_db.prefix, "exclusive": True, "cache": Cache()}
    Row = model(search_db, HashModel, meta=meta, note=(str | None, None))
    Row.create(id=0, note="old")
    row = Row.create(id=1, note="old", ttl=ttl)
    assert Row.get(0).note == Row.get(0).note == "old"
    search_db.server.call("HSET", Row.make_primary_key(0), "note", "new")
    write(row)
    assert Row.get(0).note == "new"


def test_nor_one_that_replaces_another_librarys_empty_text(search_db):
    Row = cached_table(search_db, "Row", 0, hashes=True, stock=(int | None, 0))
    search_db.server.call("HSET", Row.make_primary_key(1), "stock", "")  # as old releases of redis-om stored None
    row = Row.get(1)
    assert row.stock is Row.get(1).stock is None
    search_db.server.call("HSET", Row.make_primary_key(0), "stock", 7)
    row.update(stock=5)
    assert Row.get(0).stock == 7


def test_a_repair_reaches_a_copy_that_has_not_noticed_the_writer_yet(search_db):
    Row = cached_table(search_db, "Row", 0)
    search_db.server.call("DEL", Row.make_primary_key(1))
    store_foreign_row(search_db, Row, 2, 5)
    rlj_om.check(Row, repair=True)
    assert levels(Row) == {0: 0, 2: 5}
