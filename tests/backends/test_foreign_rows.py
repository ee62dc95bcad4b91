"""Indexes still answer when another library has added a few rows, which are read beside them."""

import json
import random
import sqlite3

import pytest

import rlj_om
from rlj_om import Field, Rollup, func
from tests.support.lookup_tables import ids, model

ROWS = 200


def rows_and_statements(Row, chance):
    """Yield functions that ask the table, each with the same question in SQL."""
    state, low, offset = chance.choice("abc"), chance.randrange(9), chance.choice([0, 1, 5, 60, ROWS - 3, ROWS + 5])
    in_state, page = Row.find(Row.state == state), f"limit 4 offset {offset}"
    by_state, by_size = Row.find().group_by(Row.state), Row.find().group_by(Row.size)
    yield lambda: [(in_state.count(),)], f"select count(*) from t where state = '{state}'"
    yield (
        lambda: [(in_state.where(Row.size > low).count(),)],
        f"select count(*) from t where state = '{state}' and size > {low}",
    )
    yield lambda: [(Row.find(Row.state == "d").exists(),)], "select count(*) > 0 from t where state = 'd'"
    yield (
        by_state.select(Row.state, func.count(), func.sum(Row.size), func.count(Row.size)).sort_by("state").all,
        "select state, count(*), sum(size), count(size) from t group by 1 order by 1",
    )
    yield (
        by_size.select(Row.size, func.count()).sort_by("-size").limit(3).all,
        "select size, count(*) from t group by 1 order by 1 desc limit 3",
    )
    for query, rest in [
        (Row.find().sort_by("id"), "order by id"),
        (Row.find().sort_by("-size", "id"), "order by size desc, id"),
        (in_state.sort_by("size", "id"), f"where state = '{state}' order by size, id"),
    ]:
        yield lambda query=query: list(zip(ids(query.page(offset, 4)))), f"select id from t {rest} {page}"


@pytest.mark.parametrize("seed", range(3))
def test_drawn_rows_of_another_library(search_db, seed):
    meta = {"indexes": [("state", "size")], "rollups": [Rollup(by="state", sum="size")]}
    Row = model(search_db, search_db.base(), meta=meta, state=str, size=(int | None, Field(index=True)))
    chance, oracle = random.Random(seed), sqlite3.connect(":memory:")
    oracle.execute("create table t (id integer primary key, state, size)")

    def drawn(key, states):
        row = {"id": key, "state": chance.choice(states), "size": chance.choice([None, *range(9), 10 + key])}
        oracle.execute("replace into t values (:id, :state, :size)", row)
        return row

    def check(reads_few_rows):
        for ask, statement in rows_and_statements(Row, chance):
            with rlj_om.trace() as calls:
                assert ask() == oracle.execute(statement).fetchall(), statement
            assert calls[0].rows_read < 60 or not reads_few_rows, statement

    Row.add([Row(**drawn(2 * n, "abc")) for n in range(ROWS)])
    added = chance.sample(range(-1, 2 * ROWS + 3, 2), 8)
    for key in [*added, 0]:  # the last replaces one of ours, and leaves its entries behind
        search_db.server.call("JSON.SET", Row.make_primary_key(key), "$", json.dumps(drawn(key, "abcd")))
        check(reads_few_rows=key != 0)
    rlj_om.check(Row, repair=True)
    search_db.server.call("DEL", Row.make_primary_key(2))
    oracle.execute("delete from t where id = 2")
    for key in (1001, 1003):
        search_db.server.call("JSON.SET", Row.make_primary_key(key), "$", json.dumps(drawn(key, "abcd")))
        check(reads_few_rows=False)
    oracle.close()
