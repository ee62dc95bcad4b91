"""Reads of a table with Meta.exclusive skip the checks for other writers, and notice one that writes anyway."""

import contextvars
import json
import time

import pytest

import rlj_om
from rlj_om import Field, HashModel, Rollup, bulk, func
from rlj_om.scripts.constants import TRUST_MS
from tests.support.lookup_tables import ids, model

ROWS = 40


def table(db, hashes=False, name="Row", exclusive=True):
    base = db.base()
    meta = {"global_key_prefix": db.prefix, "exclusive": exclusive, "rollups": [Rollup(by="level")]}
    Row = model(db, HashModel if hashes else base, name, meta=meta, level=(int, Field(index=True)))
    Row.add([Row(id=n, level=n % 2) for n in range(ROWS)])
    return Row


def answers(Row):
    return [
        Row.find().count(),
        Row.find(Row.level == 1).count(),
        ids(Row.find().sort_by("-id").page(2, 1)),
        sorted(Row.find().group_by(Row.level).select(Row.level, func.count())),
        sorted(ids(Row.find(Row.level == 1))),
    ]


def expected(levels):
    odd = sorted(key for key, level in levels.items() if level == 1)
    return [len(levels), len(odd), [sorted(levels)[-3]], [(0, len(levels) - len(odd)), (1, len(odd))], odd]


def store_foreign_row(db, Row, key, level):
    name = Row.make_primary_key(key)
    if issubclass(Row, HashModel):
        db.server.call("HSET", name, "id", key, "level", level)
    else:
        db.server.call("JSON.SET", name, "$", json.dumps({"id": key, "level": level}))


def checks_in(db, call):
    """How many times a call inspects the index."""
    db.server.call("CONFIG", "RESETSTAT")
    call()
    with db.client() as client:
        return client.info("commandstats").get("cmdstat_FT.INFO", {"calls": 0})["calls"]


@pytest.mark.parametrize("hashes", [False, True])
def test_reads_skip_the_checks_beside_our_own_writes_and_expiry(search_db, hashes, caplog):
    Row, levels = table(search_db, hashes), {n: n % 2 for n in range(ROWS)}
    Row(id=ROWS, level=1).save(ttl=0.001)
    Row(id=3, level=0).save()
    Row.delete(5)
    levels[3] = 0
    del levels[5]
    time.sleep(0.005)
    assert answers(Row) == expected(levels)
    began = time.monotonic()
    checks = checks_in(search_db, lambda: [answers(Row) for _ in range(3)])
    audits = 1 + (time.monotonic() - began) * 1000 // TRUST_MS
    assert checks <= audits * (2 if hashes else 1)
    assert not caplog.records


def test_each_kind_of_foreign_write_is_noticed_and_brings_the_checks_back(search_db, caplog):
    tables = []
    for hashes in (False, True):
        for way in ("insert", "replace", "delete", "replace, and we save it again"):
            Row, levels = table(search_db, hashes, f"Row{len(tables)}"), {n: n % 2 for n in range(ROWS)}
            assert answers(Row) == expected(levels)
            if way == "delete":
                search_db.server.call("DEL", Row.make_primary_key(1))
                del levels[1]
            else:
                key = ROWS if way == "insert" else 2
                store_foreign_row(search_db, Row, key, 1)
                levels[key] = 1
            if way.endswith("again"):
                Row.get(2).save()
            tables.append((Row, levels))
    time.sleep(TRUST_MS / 1000)
    for Row, levels in tables:
        caplog.clear()
        assert answers(Row) == expected(levels)
        store_foreign_row(search_db, Row, 100, 1)
        assert answers(Row) == expected(levels | {100: 1})
        [record] = caplog.records
        assert (record.levelname, f"{Row.__name__} has Meta.exclusive" in record.getMessage()) == ("WARNING", True)


def test_upkeep_does_not_go_by_the_promise(search_db, tmp_path):
    Row = table(search_db)
    Row.find().count()
    store_foreign_row(search_db, Row, 100, 1)
    bulk.dump(tmp_path / "dump", Row)
    rlj_om.drop(Row)
    bulk.restore(tmp_path / "dump", Row)
    assert Row.find().count() == ROWS + 1


def test_a_second_model_of_the_table_that_makes_no_promise_keeps_the_checks(search_db):
    Row = table(search_db)
    meta = {"global_key_prefix": search_db.prefix, "model_key_prefix": Row.Meta.model_key_prefix}
    Shared = model(search_db, rlj_om.JsonModel, "Shared", meta=meta, level=(int, Field(index=True)))
    assert Row.find().count() == Shared.find().count() == Row.find().count() == ROWS
    store_foreign_row(search_db, Row, 100, 1)
    assert Shared.find().count() == ROWS + 1


def test_a_transaction_rechecks_a_count(db):
    Row = table(db)
    with pytest.raises(rlj_om.ConflictError), rlj_om.transaction():
        Row(id=100, level=Row.find(Row.level == 1).count()).save()
        contextvars.Context().run(lambda: Row.delete(1))


def test_the_setting_is_true_or_false(db):
    with pytest.raises(rlj_om.SchemaError, match="must be True or False"):
        table(db, exclusive="yes").find().count()
