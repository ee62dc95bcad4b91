"""Each way to test a boolean column gives SQLite's answer, and uses an index as an equality does."""

import sqlite3
from contextlib import closing

import rlj_om
from rlj_om import Field
from tests.support.statements import same_as_sqlite

TESTS = ["{}", "not {}", "{} is true", "{} is false", "{} is not true", "{} is not false", "not ({} is not true)"]
WITH_NULLS = [
    "select id, {} from bill where id < 9",
    "select a.id from bill a left join bill b on b.id = a.id + 295 where {} and a.id < 9",
    "select count(*) filter (where {}) from bill",
    "select id from bill where not (id > 5 or {})",
    "select id from bill a where id < 9 and not exists (select 1 from bill where id = a.id and {})",
]


def test_a_boolean_column_is_tested_by_an_equality(db):
    class Bill(db.base()):
        id: int = Field(primary_key=True)
        paid: bool
        sent: bool | None

        class Meta:
            indexes = [("paid", "id"), ("sent", "id")]

    rows = [(n, n % 20 == 0, {0: True, 1: False, 2: None}[n % 3]) for n in range(300)]
    Bill.add([Bill(id=n, paid=paid, sent=sent) for n, paid, sent in rows])
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table bill (id integer primary key, paid, sent)")
        sqlite.executemany("insert into bill values (?, ?, ?)", rows)
        for test in TESTS:
            for column in ("paid", "sent"):
                page = f"select id from bill where {test.format(column)} order by id limit 5"
                count = f"select count(*) from bill where {test.format(column)}"
                for statement, most_rows in ((page, 12), (count, 0)):
                    same_as_sqlite(statement, [Bill], sqlite)
                    with rlj_om.trace() as calls:
                        rlj_om.sql(statement, models=[Bill])
                    assert calls[0].rows_read <= most_rows, statement
                for statement in WITH_NULLS:
                    name = f"b.{column}" if "join" in statement else column
                    same_as_sqlite(statement.format(test.format(name)), [Bill], sqlite)
